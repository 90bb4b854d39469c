"""Eigenvalues of batches of small symmetric matrices by Jacobi's rotations, with a matrix in each slot of a vector.

The eigenvectors need not have LAPACK's signs. So they serve the derivative of the eigenvalues, which does not depend on
the signs, and LAPACK still computes those that a user sees.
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
from pullback.core.program import Op
from pullback.core.types import BOOL

_SWEEPS = {2: 1, 3: 6, 4: 8, 5: 10, 6: 13}  # by rows: well above what tight clusters of eigenvalues need
_LEAST_WIDTH = 4  # with fewer matrices at a time, LAPACK is as quick


def _epsilon(s: Sheet) -> Expr:
    return constant(np.finfo(s.dtype).eps, s.dtype)


def _rotate(s: Sheet, a: Entries, shape: tuple[int, int], p: Index, q: Index, rounding: Expr) -> None:
    """Turns the axes `p` and `q` to put a zero where they meet. Columns beyond the square only follow the rows.

    An entry that is lost in the rounding of the diagonal is just dropped. `rounding` is that of the largest entry.
    """
    (n, columns), (zero, half, one) = shape, (constant(number, s.dtype) for number in (0, 0.5, 1))
    ratio, tangent, cosine, sine, first, second = (s.array() for _ in range(6))

    def secant(x: Expr) -> Expr:
        return e("sqrt", e("add", one, e("multiply", x, x)))

    beside = e("minimum", e("absolute", a(p, p)), e("absolute", a(q, q)))
    matters = e("less", e("multiply", _epsilon(s), e("maximum", beside, rounding)), e("absolute", a(p, q)))
    s.set(ratio(), e("divide", less_product(e("multiply", half, a(q, q)), half, a(p, p)), a(p, q)))
    root = secant(ratio())
    cotangent = e("add", ratio(), e("where", e("less", ratio(), zero), e("negative", root), root))
    s.set(tangent(), e("where", matters, e("divide", one, cotangent), zero))
    s.set(cosine(), e("divide", one, secant(tangent())))
    s.set(sine(), e("multiply", tangent(), cosine()))
    s.set(first(), less_product(a(p, p), tangent(), a(p, q)))
    s.set(second(), e("add", a(q, q), e("multiply", tangent(), a(p, q))))

    upper, lower = s.array(columns), s.array(columns)
    s.fill(upper, lambda j: less_product(e("multiply", cosine(), a(p, j)), sine(), a(q, j)), (columns,))
    s.fill(lower, lambda j: e("add", e("multiply", sine(), a(p, j)), e("multiply", cosine(), a(q, j))), (columns,))
    for k, row in ((p, upper), (q, lower)):
        s.fill(functools.partial(a, k), row, (columns,))
        j = s.span(0, n)
        s.set(a(j, k), row(j))
    for entry, value in ((a(p, p), first()), (a(q, q), second()), (a(p, q), zero), (a(q, p), zero)):
        s.set(entry, value)


def _sort_rows(s: Sheet, a: Entries, shape: tuple[int, int]) -> None:
    """By their first entries."""
    (n, columns), held, swaps = shape, s.array(shape[1]), s.array(dtype=BOOL)
    for p in s.steps(0, n - 1):
        for q in s.steps(p.plus(1), n):
            s.set(swaps(), e("less", a(q, 0), a(p, 0)))
            s.fill(held, functools.partial(a, p), (columns,))
            j = s.span(0, columns)
            s.set(a(p, j), e("where", swaps(), a(q, j), held(j)))
            j = s.span(0, columns)
            s.set(a(q, j), e("where", swaps(), held(j), a(q, j)))


def _largest(s: Sheet, a: Entries, n: int) -> Expr:
    largest = s.array()
    s.set(largest(), constant(0, s.dtype))
    s.set(largest(), e("absolute", a(s.span(0, n), s.span(0, n))), "maximum")
    return largest()


def _by_rotations(writer: Writer, op: Op, matrices: Tensor) -> Sequence[Tensor]:
    """The table starts as the matrix beside the identity, and ends as the eigenvalues beside the eigenvectors."""
    s, n, vectors = LoopSheet(writer, matrices.shape[:-2], matrices.dtype), matrices.shape[-1], op.params["vectors"]
    zero, one, nan, tiny = (constant(number, s.dtype) for number in (0, 1, math.nan, np.finfo(s.dtype).tiny))
    shape = n, n + n * vectors
    with s.running():
        given, table, values, flaw = s.read(matrices), s.array(*shape), s.array(n), s.array()
        s.fill(table, lambda i, j: e("where", e("less", i.expr(), j.expr()), given(j, i), given(i, j)), (n, n))
        if vectors:
            identity = lambda i, j: e("where", e("equal", i.expr(), j.expr()), one, zero)
            s.fill(lambda i, j: table(i, j.plus(n)), identity, (n, n))
        blemish, rounding = blemish_of(s, given, n), e("multiply", _epsilon(s), _largest(s, table, n))
        for _ in s.steps(0, _SWEEPS[n]):
            for p in s.steps(0, n - 1):
                for q in s.steps(p.plus(1), n):
                    _rotate(s, table, shape, p, q, rounding)
        s.fill(values, lambda i: table(i, i), (n,))
        s.fill(lambda i: table(i, i), lambda _: zero, (n,))
        tolerance = e("add", e("multiply", constant(4 * n, s.dtype), rounding), tiny)
        s.set(flaw(), e("where", e("less", tolerance, _largest(s, table, n)), nan, blemish()))
        s.fill(lambda i: table(i, 0), values, (n,))
        _sort_rows(s, table, shape)
        s.fill(values, lambda i: e("subtract", table(i, 0), flaw()), (n,))
        results, flaws, blemishes = [s.result(values)], s.result(flaw), s.result(blemish)
        if vectors:
            basis = s.array(n, n)
            s.fill(basis, lambda i, k: e("subtract", table(k, i.plus(n)), flaw()), (n, n))
            results += [s.result(basis)] * 2
    if not lapack.is_lenient(op):
        axes, at = domain(flaws.shape)
        holds = e("bitwise_or", e("not_equal", blemishes.at(at), zero), e("equal", flaws.at(at), zero))
        lapack.require(writer, op, holds, axes)
    return results


def eigh(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    """The second result is the basis that users get, and the third the one that derivatives use."""
    is_shown = op.params["vectors"] and op.params["read"][1] is not None
    width = width_for(max(a.shape[:-2]), a.dtype, writer.machine) if a.shape[:-2] and a.type.size else 1
    if is_shown or a.shape[-1] not in _SWEEPS or width < _LEAST_WIDTH:
        return list(operations.RULES[op.primitive](writer, op, a))
    return _by_rotations(writer, op, writer.as_view(a))
