"""Finds the user's line, so that errors can name it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NamedTuple, TypeVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_HOSTS = frozenset(["scipy", "matplotlib"])  # written for NumPy, but handed our arrays and functions
_LIBRARIES = _HOSTS | {"pullback", "numpy"}
_E = TypeVar("_E", bound=Exception)

# Each is shown the variables of the function that the user called, and may return a line to add to its error.
REMARKS: list[Callable[[Iterable[object]], str]] = []


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_host(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _HOSTS


def user_place() -> Place:
    """The innermost line on the call stack that is outside this package and the libraries that call it."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


def error(kind: type[_E], cause: str, remedy: str = "", place: Place | None = None) -> _E:
    """An exception that reads "cause (file, line N).", with the remedy on the next line."""
    frame = sys._getframe()
    while frame.f_back and is_ours(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    lines = [f"{cause} ({place or user_place()}).", remedy, *(remark(frame.f_locals.values()) for remark in REMARKS)]
    return kind("\n".join(filter(None, lines)))
