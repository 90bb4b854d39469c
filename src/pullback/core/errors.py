"""Finds the user's line, so that errors can name it."""

from __future__ import annotations

import os
import sys
from types import FrameType
from typing import NamedTuple, TypeVar

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_E = TypeVar("_E", bound=Exception)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}, line {self.line}"


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def user_place() -> Place:
    """The innermost line on the call stack that is outside this package."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


def error(kind: type[_E], cause: str, remedy: str = "", place: Place | None = None) -> _E:
    """An exception that reads "cause (file, line N).", with the remedy on the next line."""
    return kind(f"{cause} ({place or user_place()}).\n{remedy}".rstrip())
