"""Eigenvalues and singular values of small square matrices by Jacobi's rotations, a matrix in each slot of a vector.

The vectors need not have LAPACK's signs. So they serve the derivative of the values, which does not depend on the
signs, and LAPACK still computes those that a user sees.

The work is done on a *table*: the matrix, and to its right an identity for each basis, whose rows become its vectors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from pullback.compiler.ir import Expr, Index, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.lower import lapack, operations
from pullback.compiler.lower.batches import width_for
from pullback.compiler.lower.sheets import Entries, LoopSheet, Sheet, blemish_of, less_product
from pullback.compiler.lower.tensors import Tensor, Writer, domain
from pullback.core.primitive import Primitive
from pullback.core.program import Op
from pullback.core.types import BOOL
from pullback.primitives import linalg

# By rows: well above what tight clusters of values need.
_SWEEPS: dict[Primitive, dict[int, int]] = {
    linalg.eigh: {2: 1, 3: 6, 4: 8, 5: 10, 6: 13},
    linalg.svd: {2: 1, 3: 7, 4: 10},
}
_LEAST_WIDTH = 4  # with fewer matrices at a time, LAPACK is as quick


class _Table:
    def __init__(self, s: Sheet, matrix: Entries, n: int, bases: int) -> None:
        self.s, self.n, self.bases, self.a = s, n, bases, s.array(n, n + bases * n)
        self.zero, self.half, self.one = (constant(number, s.dtype) for number in (0, 0.5, 1))
        self.epsilon = constant(np.finfo(s.dtype).eps, s.dtype)
        s.fill(self.a, matrix, (n, n))
        for number in range(bases):
            s.fill(
                self.basis(number), lambda i, j: e("where", e("equal", i.expr(), j.expr()), self.one, self.zero), (n, n)
            )
        self.rounding = e("multiply", self.epsilon, self._largest())

    def basis(self, number: int) -> Entries:
        return lambda i, j: self.a(i, j.plus(self.n * (1 + number)))

    def _kept(self, value: Expr) -> Expr:
        self.s.set(entry := self.s.array()(), value)
        return entry

    def _largest(self) -> Expr:
        s, largest = self.s, self._kept(self.zero)
        s.set(largest, e("absolute", self.a(s.span(0, self.n), s.span(0, self.n))), "maximum")
        return largest

    def _matters(self, entry: Expr, p: Index, q: Index) -> Expr:
        """Whether it is more than the rounding of the diagonal."""
        beside = e("minimum", e("absolute", self.a(p, p)), e("absolute", self.a(q, q)))
        return e("less", e("multiply", self.epsilon, e("maximum", beside, self.rounding)), e("absolute", entry))

    def _turn(self, x: Entries, p: Index, q: Index, cosine: Expr, sine: Expr) -> None:
        s, n, held = self.s, self.n, self.s.array(self.n)
        s.fill(held, functools.partial(x, p), (n,))
        j = s.span(0, n)
        s.set(x(p, j), less_product(e("multiply", cosine, held(j)), sine, x(q, j)))
        j = s.span(0, n)
        s.set(x(q, j), e("add", e("multiply", sine, held(j)), e("multiply", cosine, x(q, j))))

    def symmetrise(self, p: Index, q: Index) -> None:
        """Turns the rows `p` and `q`, so that the four entries where they meet those columns become symmetric."""
        a, half = self.a, self.half
        skew = self._kept(less_product(e("multiply", half, a(p, q)), half, a(q, p)))
        mean = e("add", e("multiply", half, a(p, p)), e("multiply", half, a(q, q)))
        size, matters = e("maximum", e("absolute", skew), e("absolute", mean)), self._matters(skew, p, q)
        x = self._kept(e("where", matters, e("divide", mean, size), self.one))
        y = self._kept(e("where", matters, e("divide", skew, size), self.zero))
        length = self._kept(_hypotenuse(x, y))
        cosine, sine = (self._kept(e("divide", side, length)) for side in (x, y))
        for rows in (a, self.basis(0))[: 1 + self.bases]:
            self._turn(rows, p, q, cosine, sine)

    def rotate(self, p: Index, q: Index) -> None:
        """Turns the rows and the columns `p` and `q` alike, to put zeros where they cross."""
        a, zero, half, one = self.a, self.zero, self.half, self.one
        ratio = self._kept(e("divide", less_product(e("multiply", half, a(q, q)), half, a(p, p)), a(p, q)))
        root = _hypotenuse(one, ratio)
        cotangent = e("add", ratio, e("where", e("less", ratio, zero), e("negative", root), root))
        tangent = self._kept(e("where", self._matters(a(p, q), p, q), e("divide", one, cotangent), zero))
        cosine = self._kept(e("divide", one, _hypotenuse(one, tangent)))
        sine = self._kept(e("multiply", tangent, cosine))
        first = self._kept(less_product(a(p, p), tangent, a(p, q)))
        second = self._kept(e("add", a(q, q), e("multiply", tangent, a(p, q))))
        for rows in (a, lambda i, j: a(j, i), *map(self.basis, range(self.bases))):
            self._turn(rows, p, q, cosine, sine)
        for entry, value in ((a(p, p), first), (a(q, q), second), (a(p, q), zero), (a(q, p), zero)):
            self.s.set(entry, value)

    def take_diagonal(self) -> Expr:
        """Moves it to the first column, and tells whether more than rounding was left beside it."""
        s, n, a, diagonal = self.s, self.n, self.a, self.s.array(self.n)
        s.fill(diagonal, lambda i: a(i, i), (n,))
        s.fill(lambda i: a(i, i), lambda _: self.zero, (n,))
        slack, tiny = (constant(number, s.dtype) for number in (4 * n, np.finfo(s.dtype).tiny))
        is_left = e("less", e("add", e("multiply", slack, self.rounding), tiny), self._largest())
        s.fill(lambda i: a(i, 0), diagonal, (n,))
        return is_left

    def make_positive(self) -> None:
        """A negative value gives its sign to its vector in the first basis."""
        s, n, a, left = self.s, self.n, self.a, self.basis(0)
        if self.bases:
            s.fill(
                left,
                lambda i, j: e("where", e("less", a(i, 0), self.zero), e("negative", left(i, j)), left(i, j)),
                (n, n),
            )
        s.fill(lambda i: a(i, 0), lambda i: e("absolute", a(i, 0)), (n,))

    def sort(self, rising: bool) -> None:
        """Orders the rows by their first entries."""
        s, n, a, columns = self.s, self.n, self.a, self.n * (1 + self.bases)
        held, swaps = s.array(columns), s.array(dtype=BOOL)
        for p in s.steps(0, n - 1):
            for q in s.steps(p.plus(1), n):
                s.set(swaps(), e("less", a(q, 0), a(p, 0)) if rising else e("less", a(p, 0), a(q, 0)))
                s.fill(held, functools.partial(a, p), (columns,))
                j = s.span(0, columns)
                s.set(a(p, j), e("where", swaps(), a(q, j), held(j)))
                j = s.span(0, columns)
                s.set(a(q, j), e("where", swaps(), held(j), a(q, j)))


def _hypotenuse(x: Expr, y: Expr) -> Expr:
    return e("sqrt", e("add", e("multiply", x, x), e("multiply", y, y)))


def _by_rotations(writer: Writer, op: Op, matrices: Tensor) -> Sequence[Tensor]:
    s, n = LoopSheet(writer, matrices.shape[:-2], matrices.dtype), matrices.shape[-1]
    symmetric, zero, nan = op.primitive is linalg.eigh, constant(0, s.dtype), constant(math.nan, s.dtype)

    def mirrored(i: Index, j: Index) -> Expr:
        return e("where", e("less", i.expr(), j.expr()), given(j, i), given(i, j))

    def finished(x: Entries, *shape: int) -> Tensor:
        s.fill(result := s.array(*shape), lambda *at: e("subtract", x(*at), flaw()), shape)
        return s.result(result)

    with s.running():
        given, flaw = s.read(matrices), s.array()
        blemish, bases = blemish_of(s, given, n), (1 if symmetric else 2) if op.params["vectors"] else 0
        table = _Table(s, mirrored if symmetric else given, n, bases)
        for _ in s.steps(0, _SWEEPS[op.primitive][n]):
            for p in s.steps(0, n - 1):
                for q in s.steps(p.plus(1), n):
                    if not symmetric:
                        table.symmetrise(p, q)
                    table.rotate(p, q)
        s.set(flaw(), e("where", table.take_diagonal(), nan, blemish()))
        if not symmetric:
            table.make_positive()
        table.sort(rising=symmetric)
        values, flaws, blemishes = finished(lambda i: table.a(i, 0), n), s.result(flaw), s.result(blemish)
        vectors = [finished(table.basis(number), n, n) for number in range(bases)]
    if not lapack.is_lenient(op):
        axes, at = domain(flaws.shape)
        holds = e("bitwise_or", e("not_equal", blemishes.at(at), zero), e("equal", flaws.at(at), zero))
        lapack.require(writer, op, holds, axes)
    if not vectors:
        return [values]
    left, right = lapack.flipped(vectors[0]), vectors[-1]
    return [values, left, left] if symmetric else [left, values, right, left, right]


def lower(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    """Each basis is a result twice: first as users get it, and then as derivatives use it."""
    *batch, m, n = a.shape
    shown = op.params["read"][1:2] if op.primitive is linalg.eigh else op.params["read"][0:3:2]
    is_shown = op.params["vectors"] and any(shown)
    width = width_for(max(batch), a.dtype, writer.machine) if batch and a.type.size else 1
    if is_shown or m != n or n not in _SWEEPS[op.primitive] or width < _LEAST_WIDTH:
        return list(operations.RULES[op.primitive](writer, op, a))
    return _by_rotations(writer, op, writer.as_view(a))
