"""The linear systems of a stiff step: `shift @ x - h * x @ J.T == b`, where J is the Jacobian of the rates.

`shift` is a small constant matrix, and `x` has a row for each of its rows. How a system is factorised follows from its
size and from the pattern of J. Nothing here is differentiated: `methods` gives a solution its derivative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.program import Program
from pullback.core.trace import unstaged
from pullback.core.types import INDEX, Value, type_of
from pullback.primitives import linalg
from pullback.primitives.elementwise import absolute, cast, equal, where
from pullback.primitives.indexing import gather
from pullback.primitives.linalg import as_column, as_row, flipped
from pullback.primitives.reduction import argmax
from pullback.primitives.shape import concatenate, full, permute, reduce_sum, reshape_to, slice_axis
from pullback.scipy.integrate.values import finite_or_zero, row
from pullback.sparsity.evaluation import Derivative
from pullback.sparsity.facts import everywhere
from pullback.sparsity.graph import FIXED
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.callbacks import call_for_result
from pullback.transforms.control_flow.loop import Values, run_loop

_INLINE = 8  # unknowns, up to which a call of LAPACK would cost more than the arithmetic
_DENSE = 24  # states, up to which no pattern is sought
_BAND = 64  # diagonals on each side, beyond which SuperLU is quicker


class Jacobian:
    """Of `rates(t, *operands, y)`. Its entries are a matrix, or those of a csr `pattern`."""

    def __init__(self, rates: Program) -> None:
        self._rates, (self.size,) = rates, rates.input_types[-1].shape
        self.pattern: Any = None
        if self.size > _DENSE:
            import scipy.sparse

            active = [False] * (len(rates.inputs) - 1) + [True]
            with unstaged():
                self._plan = Derivative(rates, active, False).plan([everywhere(FIXED, x) for x in rates.input_types])
            starts, columns = self._plan.pattern
            if 4 * len(columns) < self.size**2:  # each entry holds its own position, counted from 1
                self.pattern = scipy.sparse.csr_array((np.arange(len(columns)) + 1, columns, starts), self._plan.shape)

    def entries(self, *inputs: Value) -> Value:
        """One that is infinite, as for a root at 0, is left out. The error estimate then chooses a short step."""
        if self.pattern is not None:
            return finite_or_zero(self._plan.program(*inputs)[0])
        seeds = np.eye(self.size, dtype=inputs[-1].dtype)
        columns = batch_flat(lambda seed: [self.times(inputs, seed)], [seeds], [True])
        return finite_or_zero(flipped(with_lanes(*columns, self.size)[0]))

    def times(self, inputs: Sequence[Value], vector: Value, transposed: bool = False) -> Value:
        rates = lambda y: self._rates(*inputs[:-1], y)
        if transposed:
            return or_zeros(vjp_flat(rates, inputs[-1:], [True])[1]([vector])[0], vector)
        return or_zeros(jvp_flat(rates, inputs[-1:], [vector])[1][0], vector)

    def system(self, shift: Any) -> System:
        if self.pattern is None:
            return (_Inverse if self.size * len(shift) <= _INLINE else System)(shift)
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        rows, columns = self.pattern.nonzero()

        def width(order: Any) -> int:
            return int(abs(np.argsort(order)[rows] - np.argsort(order)[columns]).max(initial=1))

        order = min(np.arange(self.size), reverse_cuthill_mckee(self.pattern + self.pattern.T, True), key=width)
        band = (width(order) + 1) * len(shift) - 1
        return _Banded(shift, self.pattern, order, band) if band <= _BAND else _Sparse(shift, self.pattern)


class System:
    """A dense one, for LAPACK. Compiled solves with one matrix share its factorisation."""

    def __init__(self, shift: Any) -> None:
        self.shift = shift

    def factors(self, entries: Value, h: Value) -> Values:
        blocks, size = len(self.shift), entries.shape[0]
        spread = np.eye(blocks, dtype=h.dtype)[:, None, :, None] * reshape_to(h * entries, (size, 1, size))
        return [np.kron(self.shift, np.eye(size)).astype(h.dtype) - reshape_to(spread, (blocks * size,) * 2)]

    def solve(self, factors: Values, b: Value, transposed: bool) -> Value:
        (x,) = linalg.solve(*factors, reshape_to(b, (math.prod(b.shape), 1)), transposed=transposed, lenient=True)
        return reshape_to(x, b.shape)


class _Inverse(System):
    """Gauss-Jordan elimination with partial pivoting, written out."""

    def factors(self, entries: Value, h: Value) -> Values:
        (matrix,) = super().factors(entries, h)
        size = matrix.shape[0]
        both, numbers = concatenate(matrix, np.eye(size, dtype=h.dtype), axis=1), np.arange(size)[:, None]
        for k in range(size):  # each pass drops the column that it clears
            best = argmax(absolute(slice_axis(row(flipped(both), 0), 0, k, size - k)), axis=0) + k
            pivot, both = gather(both, best), where(equal(numbers, best), row(both, k), both)
            pivot = slice_axis(pivot, 0, 1, 2 * size - k - 1) * (1 / row(pivot, 0))
            cleared = slice_axis(both, 1, 1, 2 * size - k - 1) - slice_axis(both, 1, 0, 1) * pivot
            both = where(numbers == k, pivot, cleared)
        return [both]

    def solve(self, factors: Values, b: Value, transposed: bool) -> Value:
        inverse = flipped(factors[0]) if transposed else factors[0]
        return reshape_to(reduce_sum(inverse * reshape_to(b, inverse.shape[:1]), axes=(1,)), b.shape)


class _Banded(System):
    """L D U of the reordered matrix, without pivoting: a short enough step makes the diagonal dominate.

    The unknowns of one state are neighbours. Each trip takes one more row and column into a square window.
    """

    def __init__(self, shift: Any, pattern: Any, order: Any, width: int) -> None:
        super().__init__(shift)
        self._order, self._width, blocks = order.astype(INDEX), width, len(shift)
        size, ordered = blocks * len(order), pattern[order][:, order].tocsr()

        def places(i: Any, j: Any) -> tuple[Any, Any]:
            """Of these entries, the constant parts and the positions in J. An identity continues the matrix."""
            i, j = np.broadcast_arrays(i, j)
            inside, (p, a), (q, b) = (i < size) & (j < size), divmod(i % size, blocks), divmod(j % size, blocks)
            positions = ordered[p.ravel(), q.ravel()].reshape(i.shape) * (inside & (a == b))
            return np.where(inside, shift[a, b] * (p == q), i == j), positions.astype(np.int32)

        first, k = np.arange(width), np.arange(size)[:, None]
        self._parts = (
            places(first[:, None], first),
            places(k + first, k + width),
            places(k + width, k + np.arange(width + 1)),
        )

    def factors(self, entries: Value, h: Value) -> Values:
        table, width = concatenate(np.zeros(1, h.dtype), entries, axis=0), self._width
        window, *borders = (own.astype(h.dtype) - h * gather(table, cast(at, INDEX)) for own, at in self._parts)

        def step(_: Value, carry: Values, border: Values) -> tuple[Value, Values, Values]:
            square = concatenate(concatenate(carry[0], as_column(border[0]), axis=1), as_row(border[1]), axis=0)
            top, rest = row(square, 0), slice_axis(square, 0, 1, width)
            reciprocal, upper = 1 / row(top, 0), slice_axis(top, 0, 1, width)
            lower = row(flipped(rest), 0) * reciprocal
            remaining = slice_axis(rest, 1, 1, width) - as_column(lower) * upper
            return np.True_, [remaining], [lower, reciprocal, upper * reciprocal]

        size = borders[0].shape[0]
        return run_loop(step, np.int64(size), [window], borders, size).ys

    def solve(self, factors: Values, b: Value, transposed: bool) -> Value:
        lower, reciprocal, upper = reversed(factors) if transposed else factors
        (size,), width = reciprocal.shape, self._width

        def down(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            x = entries[1] - row(carry[0], 0)
            owed = concatenate(slice_axis(carry[0], 0, 1, width - 1), np.zeros(1, b.dtype), axis=0)
            return np.True_, [owed + entries[0] * x], [x]

        def up(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            x = entries[1] - reduce_sum(entries[0] * carry[0], axes=(0,))
            return np.True_, [concatenate(reshape_to(x, (1,)), slice_axis(carry[0], 0, 0, width - 1), axis=0)], [x]

        x, start = reshape_to(gather(flipped(b), self._order), (size,)), [full((width,), 0, b.dtype)]
        (x,) = run_loop(down, np.int64(size), start, [lower, x], size).ys
        (x,) = run_loop(up, np.int64(size), start, [upper, x * reciprocal], size, True).ys
        return permute(gather(reshape_to(x, b.shape[::-1]), np.argsort(self._order)), (1, 0))


class _Sparse(System):
    """By SuperLU, which finds its factorisation again by the entries."""

    def __init__(self, shift: Any, pattern: Any) -> None:
        import scipy.sparse

        from pullback.scipy.sparse.superlu import Solver

        def build(entries: Any) -> Any:
            scaled = scipy.sparse.csr_array((entries, pattern.indices, pattern.indptr), pattern.shape)
            return fixed - scipy.sparse.block_diag([scaled] * len(shift))

        super().__init__(shift)
        fixed = scipy.sparse.kron(shift, scipy.sparse.eye_array(pattern.shape[0]))
        self._solver = Solver(build, {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01})

    def factors(self, entries: Value, h: Value) -> Values:
        return [h * entries]

    def solve(self, factors: Values, b: Value, transposed: bool) -> Value:
        return call_for_result(functools.partial(self._solve, transposed), [type_of(b)], *factors, b)[0]

    def _solve(self, transposed: bool, entries: Any, b: Any) -> Values:
        x = self._solver.factorisation([entries]).solve(b.reshape(-1, 1), transposed)
        return [np.full_like(b, math.nan) if x is None else x.reshape(b.shape).astype(b.dtype)]
