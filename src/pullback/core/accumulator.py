"""Cotangents that cost the elements touched and not the whole array, for eager backward passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.trace import Tracer, thread
from pullback.core.types import LONG_SUM, DType, Type, Value, accumulator

SMALL = 64  # elements: up to here a dense array is as cheap as a part of one
_BLOCK = 1 << 16  # elements whose positions are listed at once


def is_eager(*values: Value) -> bool:
    """Whether a primitive on these would go straight to NumPy."""
    return thread.staging is None and not any(isinstance(x, Tracer) for x in values)


def most_repeats(index: Sequence[Any], dtype: DType) -> int:
    """A bound on how often a NumPy index names one position. It is close only where that matters to sums of `dtype`."""
    count = getattr(index[0], "size", 1) if index else 1
    if count <= LONG_SUM or accumulator(dtype, count) == dtype:
        return count
    return min(int(np.bincount(np.ravel(positions)).max()) for positions in index)


def add_in_place(out: Value, index: tuple[Any, ...], values: Value) -> None:
    """`np.add.at` for a row-major array. That is several times quicker on a vector, so rows become its elements."""
    values, length = values.astype(out.dtype, copy=False), math.prod(out.shape[1:])
    if len(index) == 1 and 1 < length <= _BLOCK and SMALL < values.size == np.size(index[0]) * length:
        rows, lines, step = np.asarray(index[0]).reshape(-1, 1), values.reshape(-1, length), _BLOCK // length
        if -len(out) <= rows.min() and rows.max() < len(out):  # or else the error names the row
            for start in range(0, len(rows), step):
                positions = rows[start : start + step].astype(np.int64) * length + np.arange(length)
                np.add.at(out.reshape(-1), positions.ravel(), lines[start : start + step].ravel())
            return
    np.add.at(out, index, values)


class Accumulator:
    """A sum of cotangents: a `base`, which is absent, borrowed or owned, plus values at NumPy indices.

    A pullback may return one in place of an array. Only `backpropagate` ever sees it.
    """

    __slots__ = ("base", "erased", "owned", "parts", "pending", "terms", "type")

    def __init__(self, type: Type, base: Value = None, erased: Any = None) -> None:
        self.type, self.base, self.owned = type, base, False
        self.erased = erased  # an index at which the base counts as zero
        self.parts: list[tuple[Any, Value]] = []
        self.pending = 0  # how many elements the parts have
        self.terms = 0  # at least as many as any one element has been given

    def add_at(self, index: tuple[Any, ...], values: Value) -> Accumulator:
        self.terms += most_repeats(index, self.type.dtype)
        return self._append(index, values)

    def _append(self, index: tuple[Any, ...], values: Value) -> Accumulator:
        self.parts.append((index, values))
        self.pending += values.size
        if self.pending > self.type.size:  # waiting any longer would save no memory
            self._add_parts()
        return self

    def add(self, term: Value) -> Accumulator:
        """`term` is a NumPy value or another accumulator, which is spent."""
        if type(term) is not Accumulator:
            term = Accumulator(self.type, term)
        if term.base is not None and (self.base is None or (term.owned and not self.owned)):
            self, term = term, self
        self.terms += term.terms + (term.base is not None)
        for index, values in term.parts:
            self._append(index, values)
        if term.base is not None:
            term.parts = []
            np.add(own := self._widened(), term.base if term.erased is None else term.total(), out=own)
        return self

    def _own(self) -> Value:
        if not self.owned:
            shape, dtype, _ = self.type
            self.base = np.zeros(shape, dtype) if self.base is None else np.array(self.base, order="C")
            self.owned = True
        if self.erased is not None:
            self.base[self.erased], self.erased = 0, None
        return self.base

    def _widened(self) -> Value:
        self.base = self._own().astype(accumulator(self.type.dtype, self.terms), copy=False)
        return self.base

    def _add_parts(self) -> None:
        wide = self._widened()
        for index, values in self.parts:
            if all(type(item) is slice for item in index):
                wide[index] += values
            else:
                add_in_place(wide, index, values)
        self.parts, self.pending = [], 0

    def total(self) -> Value:
        """The sum, as an array that nobody else holds."""
        if self.parts:
            self._add_parts()
        self.base = self._own().astype(self.type.dtype, copy=False)
        return self.base
