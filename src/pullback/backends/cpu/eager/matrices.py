"""Products of float32 matrices, on our own threads.

Those of BLAS spin long after a product has ended, and so take the cores from the kernels that a network runs next.
A chunk copies a *panel* of the right matrix, one *stretch* of its rows at a time, and takes some rows of the left one
through it. A tile that would reach past the last row repeats that one, and stores the same numbers twice.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from pullback.backends.cpu import _runtime, llvm
from pullback.backends.cpu.addressing import slot_numbers
from pullback.backends.cpu.builder import Register
from pullback.backends.cpu.eager.tasks import Kernel, Task
from pullback.backends.cpu.formats import register_kind
from pullback.core.types import FLOAT32, Value

_KIND = register_kind(FLOAT32)
_STRETCH = 256  # terms
_MOST_ROWS = 1024  # of a chunk
_SHORTEST_SIDE, _MOST_TERMS = 8, 1 << 15
_LONG_SIDE = 1024  # if all three are so long, BLAS repays its copies of both matrices
_LARGEST_LEFT = 1 << 22  # elements of a matrix; each panel reads it again


class _Product(Task):
    """Strides count elements. `starts` has a pair for each matrix of the batch."""

    def __init__(self, height: int, vectors: int, width: int) -> None:
        super().__init__()
        self.height, self.vectors, self.width, self.span = height, vectors, width, vectors * width
        rows, self.columns, terms, share, shares, panels = self.arguments("i64", 6)
        self.a_strides, self.b_strides = self.arguments("i64", 2), self.arguments("i64", 2)
        a, b, out, starts = self.arguments("ptr", 4)
        part, panel = self.divided(self.chunk, panels)
        matrix, part = self.divided(part, shares)
        a, b = (self.offset(x, _KIND, self.entry(starts, "i64", matrix * 2 + n)) for n, x in enumerate((a, b)))
        b = self.offset(b, _KIND, panel * self.span * self.b_strides[1])
        self.out = self.offset(out, _KIND, matrix * rows * self.columns + panel * self.span)
        self.inside = self.intrinsic("smin", self.columns - panel * self.span, self.span)  # of the panel's columns
        slots, inside = slot_numbers(self, "i32", width), self.cast("trunc", self.inside, "i32")
        self.masks = [slots < inside - n * width for n in range(vectors)]
        self.packed = self.alloca(_KIND, _STRETCH * self.span, align=64)
        start, stop = self.part(part, share, rows)
        with self.each(0, terms, _STRETCH) as first:
            depth = self.intrinsic("smin", terms - first, _STRETCH)
            self._pack(self.offset(b, _KIND, first * self.b_strides[0]), depth)
            with self.each(start, stop, height) as row:
                own = self.clamped(row, height, stop)
                sums = self._tile(self.offset(a, _KIND, first * self.a_strides[1]), own, depth)
                choices = (functools.partial(self._store, sums, own, first, m) for m in ([None] * vectors, self.masks))
                self.either(self.inside.equals(self.span), *choices)

    def _in_panel(self, term: Register, column: Register | int) -> Register:
        return self.offset(self.packed, _KIND, term * self.span + column)

    def _pack(self, b: Register, depth: Register) -> None:
        """Columns past the end are zeros."""
        down, across = self.b_strides
        in_rows = across.equals(1)
        with self.when(in_rows | (self.inside < self.span)), self.each(0, depth) as term:
            for n, mask in enumerate(self.masks):
                source = self.offset(b, _KIND, term * down + n * self.width)
                vector = self.load_where(mask & in_rows, source, _KIND, self.width)
                self.store(self._in_panel(term, n * self.width), vector)
        with self.when(~in_rows), self.each(0, self.inside, 4) as first:
            columns = self.clamped(first, 4, self.inside)
            with self.each(0, depth) as term:
                for column in columns:
                    self.store(self._in_panel(term, column), self.entry(b, _KIND, term * down + column * across))

    def _tile(self, a: Register, rows: list[Register], depth: Register) -> list[Register]:
        """The sums over one stretch, row by row."""
        places = list(itertools.product(range(self.height), range(self.vectors)))
        sums = {place: self.cell(self.constant(_KIND, 0, self.width)) for place in places}
        lines = [self.pinned(self.offset(a, _KIND, row * self.a_strides[0])) for row in rows]
        with self.loop(self.constant("i64", 0), depth) as term:
            right = [self.load(self._in_panel(term, n * self.width), _KIND, self.width) for n in range(self.vectors)]
            for row, line in enumerate(lines):
                left = self.entry(line, _KIND, term * self.a_strides[1])
                for n, vector in enumerate(right):
                    total = self.load(sums[row, n], _KIND, self.width)
                    self.store(sums[row, n], self.intrinsic("fmuladd", left, vector, total))
        return [self.load(sums[place], _KIND, self.width) for place in places]

    def _store(
        self, sums: list[Register], rows: list[Register], first: Register, masks: list[Register] | list[None]
    ) -> None:
        """Reads all the earlier totals before it writes any, since a row may be there twice."""
        targets = [
            (masks[n], self.offset(self.out, _KIND, row * self.columns + n * self.width))
            for row, n in itertools.product(rows, range(self.vectors))
        ]

        def write(adds: bool) -> None:
            pairs = zip(sums, targets, strict=True)
            totals = [x + self.load_where(*target, _KIND, self.width) for x, target in pairs] if adds else sums
            for total, target in zip(totals, targets, strict=True):
                self.store_where(*target, total)

        self.either(first > 0, lambda: write(True), lambda: write(False))


@functools.cache
def _kernel(height: int, vectors: int, width: int) -> Kernel:
    return _Product(height, vectors, width).compiled()


def _starts(a: Value, b: Value) -> Value:
    steps = np.array([a.strides[:-2], b.strides[:-2]], np.int64) // a.itemsize
    return np.indices(a.shape[:-2]).reshape(a.ndim - 2, -1).T @ steps.T if a.ndim > 2 else np.zeros(2, np.int64)


def suits(rows: int, columns: int, terms: int) -> bool:
    """Whether `multiply` serves these lengths and this processor as well as BLAS does. It needs loads under a mask."""
    sides = min(rows, columns) >= _SHORTEST_SIDE and min(rows, columns, terms) < _LONG_SIDE
    return sides and terms <= _MOST_TERMS and rows * terms <= _LARGEST_LEFT and llvm.host_target().vector_bytes >= 32


def multiply(a: Value, b: Value) -> Value:
    """`a @ b` for float32 with the same batch axes."""
    a, b = (np.require(x, requirements="A") for x in (a, b))
    (rows, terms), columns, target = a.shape[-2:], b.shape[-1], llvm.host_target()
    width = target.vector_bytes // a.itemsize
    height, vectors = (6, 2) if target.registers < 32 else (6, 4) if columns > 2 * width else (8, 2)
    out = _runtime.empty((*a.shape[:-1], columns), a.dtype)
    matrices, panels = out.size // (rows * columns), -(-columns // (vectors * width))
    shares = max(-(-rows // _MOST_ROWS), -(-2 * _runtime.threads() // (matrices * panels)))
    share = -(-rows // (shares * height)) * height
    shares = -(-rows // share)
    strides = (n // a.itemsize for x in (a, b) for n in x.strides[-2:])
    lengths = rows, columns, terms, share, shares, panels
    _kernel(height, vectors, width)(matrices * shares * panels, *lengths, *strides, a, b, out, _starts(a, b))
    return out
