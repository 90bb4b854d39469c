"""Cotangents that cost the elements touched and not the whole array, for eager backward passes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback.core.trace import Tracer, thread
from pullback.core.types import Type, Value, accumulator

SMALL = 64  # elements: up to here a dense array is as cheap as a part of one


def is_eager(*values: Value) -> bool:
    """Whether a primitive on these would go straight to NumPy."""
    return thread.staging is None and not any(isinstance(x, Tracer) for x in values)


class Accumulator:
    """A sum of cotangents: a `base`, which is absent, borrowed or owned, plus values at NumPy indices.

    A pullback may return one in place of an array. Only `backpropagate` ever sees it.
    """

    __slots__ = ("base", "erased", "owned", "parts", "pending", "type")

    def __init__(self, type: Type, base: Value = None, erased: Any = None) -> None:
        self.type, self.base, self.owned = type, base, False
        self.erased = erased  # an index at which the base counts as zero
        self.parts: list[tuple[Any, Value]] = []
        self.pending = 0  # how many elements the parts have

    def add_at(self, index: tuple[Any, ...], values: Value) -> Accumulator:
        self.parts.append((index, values))
        self.pending += values.size
        if self.pending > self.type.size:  # waiting any longer would save no memory
            self.total()
        return self

    def add(self, term: Value) -> Accumulator:
        """`term` is a NumPy value or another accumulator, which is spent."""
        if type(term) is not Accumulator:
            term = Accumulator(self.type, term)
        if term.base is not None and (self.base is None or (term.owned and not self.owned)):
            self, term = term, self
        for index, values in term.parts:
            self.add_at(index, values)
        if term.base is not None:
            term.parts = []
            np.add(own := self._own(), term.base if term.erased is None else term.total(), out=own)
        return self

    def _own(self) -> Value:
        if not self.owned:
            shape, dtype, _ = self.type
            self.base = np.zeros(shape, dtype) if self.base is None else np.array(self.base, order="C")
            self.owned = True
        if self.erased is not None:
            self.base[self.erased], self.erased = 0, None
        return self.base

    def total(self) -> Value:
        """The sum, as an array that nobody else holds."""
        total = self._own()
        if self.parts:
            wide = total.astype(accumulator(total.dtype), copy=False)
            for index, values in self.parts:
                if all(type(item) is slice for item in index):
                    wide[index] += values
                else:
                    np.add.at(wide, index, values)
            self.base, self.parts, self.pending = wide.astype(total.dtype, copy=False), [], 0
        return self.base
