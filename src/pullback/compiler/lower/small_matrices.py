"""LU, Cholesky and triangular solves of small real matrices as generated code, with a matrix in each slot of a vector.

Each algorithm is written once, for one matrix, on a `Sheet`. The smallest become straight statements, which fuse with
their neighbours. The rest become loops in a kernel of their own, whose code hardly grows with the size. The factors
and pivots are laid out as LAPACK's, so either may solve with what the other has factorised.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from pullback.compiler.ir import Expr, Index, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.lower import lapack, operations, small_spectra
from pullback.compiler.lower.batches import width_for
from pullback.compiler.lower.sheets import Entries, LoopSheet, Sheet, blemish_of, less_product, pivot_of
from pullback.compiler.lower.tensors import Tensor, Writer, domain
from pullback.core.primitive import Primitive
from pullback.core.program import Op
from pullback.core.types import Shape
from pullback.primitives import linalg

_STRAIGHT = 4  # rows, up to which the steps are written out
_LARGEST = {1: 10, 2: 20, 4: 32, 8: 48, 16: 48}  # rows, by the width of the vectors; beyond these LAPACK is quicker
_COLUMNS = 32  # of a right-hand side, up to which a row is written out


def _factorise(s: Sheet, a: Entries, pivots: Entries, n: int) -> None:
    """Crout's elimination with partial pivoting, in place.

    Whether a singular matrix gives a pivot of exactly 0 depends on the rounding, so that follows OpenBLAS's: products
    are not fused, they are summed before they are subtracted, and a column is multiplied by its pivot's reciprocal.
    """
    largest, boost, reciprocal, sums = s.array(), s.array(), s.array(), s.array(n)
    chosen, last, limits = s.array(dtype=linalg.PIVOT), pivot_of(Index(n - 1)), np.finfo(s.dtype)
    zero, one, tiny, huge = (constant(x, s.dtype) for x in (0, 1, limits.tiny, 1 / limits.eps))

    def eliminate(x: Entries, k: Index, start: Index) -> None:
        """Takes what the earlier steps owe from column `k`, from the row `start` on."""
        s.set(sums(s.span(start, n)), zero)
        j, i = s.span(0, k), s.span(start, n)
        s.set(sums(i), Expr("convert", (e("multiply", x(i, j), x(j, k)),), s.dtype), "add")
        i = s.span(start, n)
        s.set(x(i, k), e("subtract", x(i, k), sums(i)))

    for k in s.steps(0, n):
        eliminate(a, k, k)
        s.set(largest(), e("absolute", a(k, k)))
        s.set(largest(), e("absolute", a(s.span(k.plus(1), n), k)), "maximum")
        s.set(chosen(), last)
        i = s.span(k, n - 1)
        s.set(chosen(), e("where", e("less", e("absolute", a(i, k)), largest()), last, pivot_of(i)), "minimum")
        s.set(pivots(k), chosen())
        s.exchange(a, (n, n), k, chosen)
        s.set(boost(), e("where", e("less", largest(), tiny), huge, one))  # or else the reciprocal would overflow
        s.set(
            reciprocal(),
            e("divide", one, e("where", e("equal", largest(), zero), one, e("multiply", a(k, k), boost()))),
        )
        i = s.span(k.plus(1), n)
        s.set(a(i, k), e("multiply", e("multiply", a(i, k), boost()), reciprocal()))
        eliminate(_transposed(a), k, k.plus(1))


def _substitute(s: Sheet, a: Entries, x: Entries, shape: Shape, lower: bool, unit: bool = False) -> None:
    """Overwrites `x` with the solution for one triangle of `a`."""
    (n, columns), known = shape, s.array(shape[1])
    for step in s.steps(0, n):
        k = step if lower else Index(n - 1).plus(step, -1)
        j = s.span(0, columns)
        s.set(known(j), x(k, j) if unit else e("divide", x(k, j), a(k, k)))
        if not unit:
            s.fill(functools.partial(x, k), known, (columns,))
        i, j = s.span(k.plus(1), n) if lower else s.span(0, k), s.span(0, columns)
        s.set(x(i, j), less_product(x(i, j), a(i, k), known(j)))


def _transposed(a: Entries) -> Entries:
    return lambda i, j: a(j, i)


def _sheet(writer: Writer, a: Tensor) -> Sheet:
    return (Sheet if a.shape[-1] <= _STRAIGHT else LoopSheet)(writer, a.shape[:-2], a.dtype)


def _lu(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    s, n = _sheet(writer, a), a.shape[-1]
    with s.running():
        factors, pivots = s.copy(a), s.array(n, dtype=linalg.PIVOT)
        blemish = blemish_of(s, factors, n)
        _factorise(s, factors, pivots, n)
        by_columns = s.array(n, n)
        s.fill(by_columns, lambda j, i: e("subtract", factors(i, j), blemish()), (n, n))
        return [s.result(by_columns), s.result(pivots)]


def _cholesky(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    """A matrix that is not positive definite leaves a NaN or a zero at the end of its diagonal."""
    s, n, zero, nan = _sheet(writer, a), a.shape[-1], constant(0, a.dtype), constant(math.nan, a.dtype)
    with s.running():
        factor, accepted = s.copy(a), s.array(dtype=a.dtype)
        blemish = blemish_of(s, factor, n)
        for k in s.steps(0, n):
            j, i = s.span(0, k), s.span(k, n)
            s.set(factor(i, k), less_product(factor(i, k), factor(i, j), factor(k, j)))
            s.set(factor(k, k), e("sqrt", factor(k, k)))
            i = s.span(k.plus(1), n)
            s.set(factor(i, k), e("divide", factor(i, k), factor(k, k)))
            s.set(factor(k, s.span(k.plus(1), n)), zero)
        s.set(accepted(), e("where", e("less", zero, factor(n - 1, n - 1)), blemish(), nan))
        s.fill(factor, lambda i, j: e("subtract", factor(i, j), accepted()), (n, n))
        result, flaws, refusals = map(s.result, (factor, blemish, accepted))
    if not lapack.is_lenient(op):
        axes, at = domain(flaws.shape)
        holds = e("bitwise_or", e("not_equal", flaws.at(at), zero), e("equal", refusals.at(at), zero))
        lapack.require(writer, op, holds, axes)
    return [result]


def _solve(writer: Writer, op: Op, a: Tensor, *others: Tensor) -> Sequence[Tensor]:
    """For `solve_lower`, and for `lu_solve`, whose `a` holds the factors by columns."""
    s, (*pivots, b), transposed = _sheet(writer, a), others, op.params["transposed"]
    shape, n, zero = b.shape[-2:], a.shape[-1], constant(0, a.dtype)

    def exchange_rows(order: Entries, backwards: bool) -> None:
        for step in s.steps(0, n - 1):
            k = Index(n - 2).plus(step, -1) if backwards else step
            s.exchange(x, shape, k, functools.partial(order, k))

    with s.running():
        given, x, least = s.read(a), s.copy(b), s.array()
        matrix = _transposed(given) if transposed != bool(pivots) else given
        if pivots:
            order = s.read(pivots[0])
            if not transposed:
                exchange_rows(order, backwards=False)
            _substitute(s, matrix, x, shape, lower=True, unit=not transposed)
            _substitute(s, matrix, x, shape, lower=False, unit=transposed)
            if transposed:
                exchange_rows(order, backwards=True)
            s.set(least(), constant(1, a.dtype))
        else:
            _substitute(s, matrix, x, shape, lower=not transposed)
            blemish = blemish_of(s, given, n)
            s.set(least(), e("subtract", constant(1, a.dtype), blemish()))
        k = s.span(0, n)
        s.set(least(), e("absolute", given(k, k)), "minimum")  # 0 if it is singular, and NaN if it is not finite
        if lapack.is_lenient(op) or not pivots:
            nan = constant(math.nan, a.dtype)
            s.fill(x, lambda i, j: e("where", e("less", zero, least()), x(i, j), nan), shape)
        result, smallest = s.result(x), s.result(least)
    if not lapack.is_lenient(op):
        axes, at = domain(smallest.shape)
        lapack.require(writer, op, e("not_equal", smallest.at(at), zero), axes)
    return [result]


def _by_columns(writer: Writer, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    """Solves for each column of the right-hand side as if it were one more member of the batch."""
    *shared, b = operands
    *batch, n, columns = b.shape
    rank = len(batch)
    repeated = [x.view((*batch, columns, *x.shape[rank:]), lambda at: (*at[:rank], *at[rank + 1 :])) for x in shared]
    (x,) = _solve(writer, op, *repeated, b.view((*batch, columns, n, 1), lambda at: (*at[:rank], at[-2], at[rank])))
    return [x.view(b.shape, lambda at: (*at[:rank], at[-1], at[-2], Index()))]


def _lower(rule: operations.Rule, writer: Writer, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    a, members = operands[0], max(operands[0].shape[:-2], default=1)
    columns = operands[-1].shape[-1] if rule is _solve else 1
    if columns > min(members, _COLUMNS):
        rule, members = _by_columns, max(members, columns)
    if not operands[-1].type.size or a.shape[-1] > _LARGEST[width_for(members, a.dtype, writer.machine)]:
        return list(operations.RULES[op.primitive](writer, op, *operands))
    read_once = a.shape[-1] <= _STRAIGHT and len(operands) == 1
    return list(rule(writer, op, *(operands if read_once else map(writer.as_view, operands))))


RULES: dict[Primitive | str, operations.Rule] = {
    linalg.eigh: small_spectra.lower,
    linalg.svd: small_spectra.lower,
    linalg.lu: functools.partial(_lower, _lu),
    linalg.cholesky: functools.partial(_lower, _cholesky),
    linalg.lu_solve: functools.partial(_lower, _solve),
    linalg.solve_lower: functools.partial(_lower, _solve),
}
