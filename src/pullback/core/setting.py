"""Python state that `jit` keeps track of."""

from __future__ import annotations

import numpy as np

from pullback.core.array import Array


class Setting:
    """Holds True, False or None. A function compiles once for each value that it gets, and repeats what it sets.

    It is the flag of a handle, so `jit` finds it, and loop bodies protect it, as they do any outside array.
    """

    __slots__ = ("_handle",)

    def __init__(self, value: bool | None) -> None:
        self._handle = Array(np.False_)
        self._handle._flag = value

    def get(self) -> bool | None:
        value: bool | None = self._handle._get("_flag")
        return value

    def set(self, value: bool | None) -> None:
        self._handle._set("_flag", value)

    def __reduce__(self) -> tuple[type[Setting], tuple[bool | None]]:
        return Setting, (self.get(),)
