"""Tells users what to call instead, when SciPy's own code has been handed a traced value."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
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


def remedy_after(failure: BaseException) -> str:
    """For an error that SciPy or NumPy raised in words of their own. It is empty unless SciPy held a traced value."""
    frames = [entry.tb_frame for entry in entries(failure) if _is_scipys(entry.tb_frame)]
    held = tree.flatten([list(frame.f_locals.values()) for frame in frames])[0]
    is_traced = any(isinstance(x, Array) and is_transformed(x._value) for x in held)
    return _remedy(frames) if is_traced or is_refusal(failure.__cause__) else ""


def _remedy(frames: Sequence[FrameType]) -> str:
    """They are SciPy's, from the outermost inwards."""
    if name := next(filter(None, map(_our_name, frames)), None):
        return (
            f"SciPy cannot take traced values. Call pb.scipy.{name}, or put @pb.script on the function that calls it."
        )
    return "SciPy cannot take traced values, and pb.scipy lacks this function: see docs/scipy.md." if frames else ""
