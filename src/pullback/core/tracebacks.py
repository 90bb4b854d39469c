"""Prepares an exception for the user: hides this package's frames, and explains what Python or NumPy raised for us.

Transforms and most array functions do that as the exception leaves them, so it shows in a notebook or a log too.
For the others it happens when nothing catches the exception.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar, cast

from pullback.core import habits
from pullback.core.errors import Place, is_host, is_ours, is_refusal, user_frame, user_place
from pullback.core.services import services
from pullback.core.spellings import keyword_advice

_FULL = "PULLBACK_FULL_TRACEBACK"
_F = TypeVar("_F", bound=Callable[..., Any])

# Any other class may keep data in its `args`, or make its message in its own way.
_PLAIN = TypeError, ValueError, AttributeError, SystemError, RuntimeError, ModuleNotFoundError

_NOT_STORABLE = (
    "a NumPy array cannot hold a value that is being differentiated or traced ({}).\n"
    "Make the array with pb.zeros, pb.empty or pb.asarray. Under @pb.script, NumPy code works unchanged."
)


def are_full() -> bool:
    return os.environ.get(_FULL, "0") not in ("", "0")


def entries(failure: BaseException) -> Iterator[TracebackType]:
    entry = failure.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def linked(chosen: Sequence[TracebackType]) -> TracebackType | None:
    traceback = None
    for entry in reversed(chosen):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _is_ours(entry: TracebackType) -> bool:
    return is_ours(entry.tb_frame.f_code.co_filename)


def _users_entries(failure: BaseException) -> list[TracebackType]:
    return [entry for entry in entries(failure) if user_frame(entry.tb_frame) is entry.tb_frame]


def _users_place(failure: BaseException) -> Place:
    own = _users_entries(failure)
    return Place(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno) if own else user_place()


def _in_place_of_scipy(failure: BaseException) -> str:
    passed_scipy = any(is_host(entry.tb_frame) for entry in entries(failure))
    return services().scipy_remedy(failure) if passed_scipy and "pb.scipy" not in str(failure) else ""


def explain(failure: BaseException) -> None:
    """Adds the cause and the remedy to an error whose message we did not write."""
    if type(failure) in _PLAIN and not is_refusal(failure):
        with suppress(Exception):  # it looks into users' objects, and no trouble with those may replace their error
            _reword(failure)


def _is_failed_call(failure: BaseException) -> bool:
    """Whether the wrapper that caught it could not even enter the function that it wraps."""
    passed = list(entries(failure))
    return type(failure) is TypeError and len(passed) == 1 and _is_ours(passed[0])


def _reword(failure: BaseException) -> None:
    if _is_failed_call(failure) and (advice := keyword_advice(str(failure))):
        failure.args = (f"{failure} ({user_place()}).\n{advice}",)
    elif remedy := _in_place_of_scipy(failure):
        failure.args = (f"{str(failure).rstrip('.')} ({_users_place(failure)}).\n{remedy}",)
    elif str(failure).startswith("setting an array element") and is_refusal(failure.__cause__):
        failure.args = (_NOT_STORABLE.format(_users_place(failure)),)
        failure.__cause__ = failure.__context__ = None
    elif (own := _users_entries(failure)) and (remedy := habits.remedy(failure, own[-1])):
        failure.args = (f"{failure} ({_users_place(failure)}).\n{remedy}",)
        if isinstance(failure, ImportError):  # which shows this instead
            failure.msg = failure.args[0]


def hide_frames(failure: BaseException | None) -> None:
    """Leaves the frames outside this package, in it and in the exceptions that led to it."""
    if are_full():
        return
    seen = set()
    while failure is not None and id(failure) not in seen:
        seen.add(id(failure))
        users = linked([entry for entry in entries(failure) if not _is_ours(entry)])
        failure.with_traceback(users)  # a frozen dataclass would refuse an assignment
        failure = failure.__cause__ or failure.__context__


def present(failure: BaseException) -> None:
    """For the `except` block of a function that users call. A bare `raise` after it adds no frame."""
    explain(failure)
    caller = sys._getframe(1).f_back  # None if C code is the only caller, as for `atexit`
    if caller is None or not is_ours(caller.f_code.co_filename):
        hide_frames(failure)


def user_facing(function: _F) -> _F:
    """Presents the errors that leave the function."""

    @functools.wraps(function)
    def presenting(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as failure:
            present(failure)
            raise

    return cast(_F, presenting)


def present_uncaught() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], failure: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(failure, Exception) and failure.__traceback__ is traceback:
            explain(failure)
            hide_frames(failure)
            traceback = failure.__traceback__
        show(kind, failure, traceback)

    sys.excepthook = hook
