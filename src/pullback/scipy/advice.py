"""Tells users what to call instead, when SciPy's own code has been handed a traced value."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import is_ours, is_refusal
from pullback.core.sparse import is_transformed
from pullback.core.tracebacks import entries
from pullback.counterparts import scipy_counterpart
from pullback.scipy.adoption import distribution_name


def _is_scipys(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("scipy."))


def _scipys_frames() -> Iterator[FrameType]:
    """From the innermost outwards, as far as the transform that made the traced value."""
    frame: FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    while frame and not is_ours(frame.f_code.co_filename):
        if _is_scipys(frame):
            yield frame
        frame = frame.f_back


def _is_ode(x: Any) -> bool:
    return type(x).__module__ == "scipy.integrate._ode" and hasattr(x, "f_params")


def _function_name(frame: FrameType) -> str:
    """A decorator's inner function goes by the name of what it wraps."""
    wrapped = (frame.f_locals.get(name) for name in frame.f_code.co_freevars)
    return next((f.__name__ for f in wrapped if isinstance(f, FunctionType)), frame.f_code.co_name)


def _our_name(frame: FrameType) -> str | None:
    """For the function, or the class of the method, that is running in it."""
    owner = frame.f_locals.get("self")
    if name := distribution_name(owner):
        return f"stats.{name}"
    function: Any = frame.f_globals.get(_function_name(frame)) if owner is None else type(owner)
    if not hasattr(function, "__name__") or scipy_counterpart(function) is None:
        return None
    package = frame.f_globals["__name__"].partition("._")[0].removeprefix("scipy.")
    return f"{package}.{function.__name__}"


def remedy() -> str:
    """It is empty unless SciPy is running."""
    return _remedy(list(_scipys_frames())[::-1])


def _within_reach(objects: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """The leaves of these trees, and of all that the functions among them close over."""
    for leaf in tree.flatten(list(objects))[0]:
        yield leaf
        if _is_ode(leaf):
            yield from _within_reach([leaf.f, leaf.f_params], seen)
        if isinstance(leaf, FunctionType) and id(leaf) not in seen:
            seen.add(id(leaf))
            for cell in leaf.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    yield from _within_reach([cell.cell_contents], seen)


def remedy_after(failure: BaseException) -> str:
    """For an error in other words than ours. It is empty unless SciPy held a traced value, or a function of one.

    The C code of `brentq` and its kin goes on after our refusal, so that some unrelated error takes its place.
    """
    frames = [entry.tb_frame for entry in entries(failure) if _is_scipys(entry.tb_frame)]
    if is_refusal(failure.__cause__):
        return _remedy(frames)
    held = _within_reach((x for frame in frames for x in frame.f_locals.values()), set())
    is_traced = any(isinstance(x, Array) and is_transformed(x._value) for x in held)
    return f"The cause may be a traced value. {_remedy(frames)}" if is_traced else ""


def _remedy(frames: Sequence[FrameType]) -> str:
    """They are SciPy's, from the outermost inwards."""
    if name := next(filter(None, map(_our_name, frames)), None):
        return (
            f"SciPy cannot take traced values. Call pb.scipy.{name}, or put @pb.script on the function that calls it."
        )
    if any(_is_ode(frame.f_locals.get("self")) for frame in frames):
        return "scipy.integrate.ode cannot take traced values. Call pb.scipy.integrate.solve_ivp."
    return "SciPy cannot take traced values, and pb.scipy lacks this function: see docs/scipy.md." if frames else ""
