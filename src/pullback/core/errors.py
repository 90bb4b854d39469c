"""Finds the user's line, so that errors and warnings can name it."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HOSTS = frozenset(["scipy", "matplotlib"])  # written for NumPy, but handed our arrays and functions
_LIBRARIES = _HOSTS | {"pullback", "numpy", "copy", "importlib"}
_E = TypeVar("_E", bound=Exception)

# It is shown the variables of the function that the user called, and may return a line to add to its error.
Remark = Callable[[Iterable[object]], str]
_remarks: list[Remark] = []


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


class Backward(Place):
    """The line whose derivative reverse mode is computing."""


def within(outer: Place | None, place: Place) -> Place:
    """For an operation in the program that another one runs. On the way back, all of that is backward."""
    return Backward(*place) if type(outer) is Backward and type(place) is Place else place


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_host(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _HOSTS


@functools.cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def user_frame(frame: FrameType) -> FrameType:
    """The innermost one, from this outwards, that is outside this package and the libraries that call it."""
    while (outer := frame.f_back) and _is_library(frame.f_globals.get("__name__", "")):
        frame = outer
    return frame


def is_called_by(library: str) -> bool:
    """Whether the innermost code on the call stack, apart from ours and NumPy's, is that library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (package := frame.f_globals.get("__name__", "").partition(".")[0]) in ("pullback", "numpy"):
        frame = frame.f_back
    return bool(package == library)


def user_place() -> Place:
    frame = user_frame(sys._getframe(1))
    return Place(frame.f_code.co_filename, frame.f_lineno)


def provide_remark(remark: Remark) -> None:
    """For `wiring`. It is not among the `services`, whose module needs this one."""
    _remarks[:] = [remark]


def error(kind: type[_E], cause: str, remedy: str = "", place: Place | None = None) -> _E:
    """An exception that reads "cause (file, line N).", with the remedy on the next line."""
    frame = sys._getframe()
    while frame.f_back and is_ours(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    lines = [f"{cause} ({place or user_place()}).", remedy, *(remark(frame.f_locals.values()) for remark in _remarks)]
    made = kind("\n".join(filter(None, lines)))
    vars(made)["_place"] = place  # for a traceback to show, if that line is not running
    return made


def is_refusal(failure: BaseException | None) -> bool:
    """Whether `error` made it."""
    return "_place" in getattr(failure, "__dict__", ())


def remedy_for(use: str) -> str:
    """A line for a `use` of a traced array as a Python number or a NumPy array, if there is more to say than usual."""
    if "NumPy" in use:
        return (
            "Use pullback's functions on it: pb.array([x, y]) to build an array, pb.zeros for one to fill, and "
            "pb.asarray(table)[i] to look up. Under @pb.script, NumPy code works unchanged.\n"
        )
    if use in ("item()", "tolist()"):
        return "Return the value and convert it outside (grad passes it on with has_aux=True), or use pb.debug_print.\n"
    if use in ("float()", "complex()"):
        return "Use pullback's functions on it, as pb.exp for math.exp. Under @pb.script, `math` works unchanged.\n"
    return ""


class SurpriseWarning(UserWarning):
    """A result is as documented, but not what NumPy or the mathematics would lead you to expect."""

    __module__ = "pullback"


_registries: dict[str, dict[Any, Any]] = {}  # by file: the lines that `warnings` has seen under the present filters


def surprise(cause: str, remedy: str, place: Place | None = None) -> None:
    """Warns once for each line and text, even under the filter "always". `remedy` names the spelling that works."""
    place = place or user_place()
    message, registry = f"{cause} ({place}).\n{remedy}", _registries.setdefault(place.file, {})
    try:
        warnings.warn_explicit(message, SurpriseWarning, place.file, place.line, registry=registry)
    except SurpriseWarning:  # the filters make it an error, which it must be every time
        registry.pop((message, SurpriseWarning, place.line), None)
        raise
    registry[message, SurpriseWarning, place.line] = True
