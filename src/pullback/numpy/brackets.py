"""`r_[...]` and `c_[...]`, which join what stands between their brackets."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.numpy.conversion import asarray
from pullback.numpy.creation import arange, linspace
from pullback.numpy.joining import concatenate
from pullback.numpy.promotion import operand, result_type


def _spelt_out(span: slice) -> Array:
    """An imaginary step is a count of points, which then include the stop."""
    start = 0 if span.start is None else span.start
    if isinstance(span.step, complex | np.complexfloating):
        return asarray(linspace(start, span.stop, int(abs(complex(span.step)))))
    step = 1 if span.step is None else span.step
    return arange(0, start, step) if span.stop is None else arange(start, span.stop, step)


class Joiner:
    """Joins arrays, numbers and the ranges that slices stand for: `r_[0, x, 1:4]`, or as columns `c_[x, y]`.

    A first item such as "0,2,1" sets the axis, the least number of axes, and where an item with fewer puts its own.
    """

    def __init__(self, *layout: int) -> None:
        self._layout = layout

    def _directed(self, text: str) -> tuple[int, ...]:
        try:
            numbers = tuple(map(int, text.split(",")))[:3]
        except ValueError:
            remedy = 'Give up to three integers, as in "0,2". There is no np.matrix for "r" or "c" to make.'
            raise error(ValueError, f"r_ and c_ do not know the directive {text!r}", remedy) from None
        return numbers + self._layout[len(numbers) :]

    @combines("key")
    def __getitem__(self, key: Any) -> Array:
        items = list(key) if isinstance(key, tuple) else [key]
        axis, least, place = self._directed(items.pop(0)) if items and isinstance(items[0], str) else self._layout
        operands = [operand(_spelt_out(item) if isinstance(item, slice) else item) for item in items]
        dtype, parts = result_type(bool, *operands), []
        for item in operands:
            missing = max(least - (part := asarray(item, dtype)).ndim, 0)
            before = min(place, missing) if place >= 0 else max(missing + place + 1, 0)
            parts.append(part[(None,) * before + (...,) + (None,) * (missing - before)] if missing else part)
        return concatenate(parts, axis)


r_, c_ = Joiner(0, 1, -1), Joiner(-1, 2, 0)
