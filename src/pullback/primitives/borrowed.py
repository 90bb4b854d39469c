"""Elementwise primitives whose values come from the compiled routines of `scipy.special`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pullback.core.types import Value
from pullback.primitives.elementwise import Elementwise, Partial, equal, where
from pullback.primitives.kinds import Rule


def _nan_with_value(partial: Any) -> Rule:
    """Outside a function's domain, the formula for its derivative often still gives a number."""
    return lambda out, *args: partial(out, *args) * where(equal(out, out), np.float64(1), math.nan)


class Borrowed(Elementwise):
    """One float64 result of a SciPy routine. Eager code calls the ufunc, and the CPU's code the C function behind it.

    `takes` has a letter for each argument in C: "d" for a double, "n" for an integer, which the operand holds as a
    float, "z" for a complex number, whose parts are two operands, and "o" for a pointer to a result. `result` says
    which of those to keep, or which part of a complex one.
    """

    def __init__(self, routine: str, *partials: Partial, takes: str = "", result: int = 0) -> None:
        self.routine, self.takes, self.kept = routine, takes or "d" * len(partials), result
        self.symbol = f"scipy.special.{routine}.{self.takes}"
        name = f"{routine}_{result}" if result else routine
        super().__init__(name, self._by_ufunc, list(map(_nan_with_value, partials)), cost=400)

    def _by_ufunc(self, *args: Value) -> Value:
        import scipy.special

        ufunc = getattr(scipy.special, self.routine)
        if self.takes == "z":
            value = ufunc(np.stack(np.broadcast_arrays(*args), -1).view(np.complex128)[..., 0])
            return value.imag if self.kept else value.real
        value = ufunc(*(x.astype(np.int64) if kind == "n" else x for x, kind in zip(args, self.takes, strict=False)))
        return value[self.kept] if "o" in self.takes else value
