"""LU, Cholesky and triangular solves of small real matrices as generated code, with a matrix in each slot of a vector.

Each algorithm is written once, for one matrix, on a `_Sheet`. The smallest become straight statements, which fuse with
their neighbours. The rest become loops in a kernel of their own, whose code hardly grows with the size. The factors
and pivots are laid out as LAPACK's, so either may solve with what the other has factorised.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

import numpy as np

from pullback.compiler.ir import Access, Axis, Buffer, Expr, Index, Indices, Repeat, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.lower import lapack, operations
from pullback.compiler.lower.batches import BatchLoop, width_for
from pullback.compiler.lower.tensors import Tensor, Writer, domain, stored
from pullback.core.primitive import Primitive
from pullback.core.program import Op
from pullback.core.types import INDEX, DType, Shape, Type
from pullback.primitives import linalg

_STRAIGHT = 4  # rows, up to which the steps are written out
_LARGEST = {1: 10, 2: 20, 4: 32, 8: 48, 16: 48}  # rows, by the width of the vectors; beyond these LAPACK is quicker
_COLUMNS = 32  # of a right-hand side, up to which a row is written out
_LINE = 16  # elements that fill a cache line or two

Entries: TypeAlias = Callable[..., Expr]  # the load of an entry of one member of the batch, from its indices


def _index(position: Index | int) -> Index:
    return Index(position) if isinstance(position, int) else position


class _Sheet:
    """Writes statements about one member of a batch, which then hold for all. This one writes straight code."""

    def __init__(self, writer: Writer, batch: Shape, dtype: DType) -> None:
        self.writer, self.batch, self.dtype = writer, batch, dtype
        self._axes, self._at = domain(batch)
        self._spans: list[tuple[Axis, Index, Index]] = []
        self._results: dict[Entries, Tensor] = {}

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def steps(self, start: Index | int, stop: int) -> Iterator[Index]:
        """The body of a `for` over this runs for each position in turn."""
        yield from map(Index, range(_index(start).constant, stop))

    def span(self, start: Index | int, stop: Index | int) -> Index:
        """A position that runs through a range in the next call of `set`."""
        start, stop = _index(start), _index(stop)
        count = stop.plus(start, -1)
        if not count.terms and count.constant == 1:
            return start
        axis = Axis(max(count.constant, 0) if not count.terms else self._longest(start, stop))
        self._spans.append((axis, start, count))
        return start.plus(Index.of(axis))

    @staticmethod
    def _longest(start: Index, stop: Index) -> int:
        count = stop.plus(start, -1)
        return count.constant + sum(max(n, 0) * (axis.length - 1) for axis, n in count.terms if isinstance(axis, Axis))

    def set(self, entry: Expr, value: Expr, combine: str | None = None) -> None:
        self.writer.assign(entry.detail, value, [*self._axes, *(axis for axis, _, _ in self._spans)], combine)
        (self._axes, self._at), self._spans = domain(self.batch), []

    def array(self, *shape: int, dtype: DType | None = None) -> Entries:
        """The longest axis of the batch is last in memory, in case the array does not stay in registers."""
        order = sorted(range(len(self.batch)), key=self.batch.__getitem__)
        lengths = [self.batch[d] for d in order]
        if lengths and lengths[-1] % (4 * _LINE) == 0:
            lengths[-1] += _LINE  # or else all entries would compete for a few sets of the cache
        buffer = Buffer((*shape, *lengths), dtype or self.dtype)

        def element(at: Indices) -> Expr:
            return Access(buffer, (*at[len(order) :], *(at[d] for d in order))).load()

        whole = Tensor(Type((*self.batch, *shape), buffer.dtype), element)
        self._results[entries := self.entries(whole)] = whole
        return entries

    def entries(self, x: Tensor) -> Entries:
        return lambda *at: x.at((*self._at, *map(_index, at)))

    def fill(self, target: Entries, source: Entries, shape: Shape) -> None:
        at = [self.span(0, n) for n in shape]
        self.set(target(*at), source(*at))

    def copy(self, x: Tensor) -> Entries:
        shape = x.shape[len(self.batch) :]
        self.fill(own := self.array(*shape, dtype=x.dtype), self.entries(x), shape)
        return own

    def read(self, x: Tensor) -> Entries:
        """For an operand that is not written to."""
        return self.entries(x)

    def result(self, x: Entries) -> Tensor:
        return self._results[x]

    def exchange(self, x: Entries, shape: Shape, k: Index, other: Entries) -> None:
        """Swaps row `k` with the `other`, which is no earlier and is counted from 1. Each slot chooses its own."""
        (n, columns), held = shape, self.array(shape[1])

        def is_chosen(i: Index) -> Expr:
            return e("equal", other(), _pivot(i))

        self.fill(held, lambda j: x(k, j), (columns,))
        for i in self.steps(k.plus(1), n):
            j = self.span(0, columns)
            self.set(held(j), e("where", is_chosen(i), x(i, j), held(j)))
        i, j = self.span(k.plus(1), n), self.span(0, columns)
        self.set(x(i, j), e("where", is_chosen(i), x(k, j), x(i, j)))
        self.fill(lambda j: x(k, j), held, (columns,))


class _LoopSheet(_Sheet):
    """Writes loops, which work on copies of a few matrices at a time."""

    def __init__(self, writer: Writer, batch: Shape, dtype: DType) -> None:
        super().__init__(writer, batch, dtype)
        across = max(range(len(batch)), key=batch.__getitem__, default=0)
        self._loop = BatchLoop(writer, batch or (1,), across, dtype)
        self._at = self._loop.at[: len(batch)]
        self._arrays: dict[Entries, Buffer] = {}

    def running(self) -> AbstractContextManager[None]:
        return self._loop.running()

    def steps(self, start: Index | int, stop: int) -> Iterator[Index]:
        with self.writer.inside(Repeat(axis := Axis(stop), constant(stop, INDEX), [], start=_index(start).expr())):
            yield Index.of(axis)

    def set(self, entry: Expr, value: Expr, combine: str | None = None) -> None:
        """Only the last span is written out, and only if its length is fixed."""
        spans, self._spans = self._spans, []
        unrolled = [spans.pop()[0]] if spans and not spans[-1][2].terms else []
        with self.writer.block([]) as body:
            self.writer.assign(entry.detail, value, unrolled, combine)
        for axis, _, count in reversed(spans):
            body = [Repeat(axis, count.expr(), body)]
        self.writer.statements += body

    def array(self, *shape: int, dtype: DType | None = None) -> Entries:
        buffer = self._loop.scratch(shape, dtype)

        def entries(*at: Index | int) -> Expr:
            return Access(buffer, tuple(map(_index, at))).load()

        self._arrays[entries] = buffer
        return entries

    def fill(self, target: Entries, source: Entries, shape: Shape, by_columns: bool = False) -> None:
        at = [self.span(0, n) for n in shape[:: -1 if by_columns else 1]][:: -1 if by_columns else 1]
        self.set(target(*at), source(*at))

    def copy(self, x: Tensor) -> Entries:
        """Neighbours in memory are read together, as whole vectors."""
        shape, (axes, at) = x.shape[len(self.batch) :], domain(x.shape)
        by_columns = shape[-1] > 1 and len(shape) == 2 and x.is_load and x.at(at).detail.stride(axes[-1:]) > 1
        self.fill(own := self.array(*shape, dtype=x.dtype), self.entries(x), shape, by_columns)
        return own

    read = copy

    def result(self, x: Entries) -> Tensor:
        own = self._arrays[x]
        whole = stored(Buffer((*self.batch, *own.shape), own.dtype))
        self.fill(self.entries(whole), x, own.shape)
        return whole

    def exchange(self, x: Entries, shape: Shape, k: Index, other: Entries) -> None:
        if self._loop.width > 1:
            super().exchange(x, shape, k, other)
            return
        held, i = self.array(shape[1]), Index.of(Expr("convert", (other(),), INDEX)).plus(-1)
        self.fill(held, lambda j: x(i, j), shape[1:])
        self.fill(lambda j: x(i, j), lambda j: x(k, j), shape[1:])
        self.fill(lambda j: x(k, j), held, shape[1:])


def _pivot(row: Index) -> Expr:
    return Expr("convert", (row.plus(1).expr(),), linalg.PIVOT)


def _less_product(x: Expr, a: Expr, b: Expr) -> Expr:
    return e("subtract", x, e("multiply", a, b))


def _blemish(s: _Sheet, a: Entries, n: int) -> Entries:
    """0 if the matrix is finite, and else NaN. Subtracting it from a result changes nothing, or spoils that."""
    sums, total, zero = s.array(n), s.array(), constant(0, s.dtype)
    s.fill(sums, lambda _: zero, (n,))
    i, j = s.span(0, n), s.span(0, n)
    s.set(sums(j), e("multiply", a(i, j), zero), "add")
    s.set(total(), zero)
    s.set(total(), sums(s.span(0, n)), "add")
    return total


def _factorise(s: _Sheet, a: Entries, pivots: Entries, n: int) -> None:
    """Crout's elimination with partial pivoting, in place.

    Whether a singular matrix gives a pivot of exactly 0 depends on the rounding, so that follows OpenBLAS's: products
    are not fused, they are summed before they are subtracted, and a column is multiplied by its pivot's reciprocal.
    """
    largest, boost, reciprocal, sums = s.array(), s.array(), s.array(), s.array(n)
    chosen, last, limits = s.array(dtype=linalg.PIVOT), _pivot(Index(n - 1)), np.finfo(s.dtype)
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
        s.set(chosen(), e("where", e("less", e("absolute", a(i, k)), largest()), last, _pivot(i)), "minimum")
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


def _substitute(s: _Sheet, a: Entries, x: Entries, shape: Shape, lower: bool, unit: bool = False) -> None:
    """Overwrites `x` with the solution for one triangle of `a`."""
    (n, columns), known = shape, s.array(shape[1])
    for step in s.steps(0, n):
        k = step if lower else Index(n - 1).plus(step, -1)
        j = s.span(0, columns)
        s.set(known(j), x(k, j) if unit else e("divide", x(k, j), a(k, k)))
        if not unit:
            s.fill(functools.partial(x, k), known, (columns,))
        i, j = s.span(k.plus(1), n) if lower else s.span(0, k), s.span(0, columns)
        s.set(x(i, j), _less_product(x(i, j), a(i, k), known(j)))


def _transposed(a: Entries) -> Entries:
    return lambda i, j: a(j, i)


def _sheet(writer: Writer, a: Tensor) -> _Sheet:
    return (_Sheet if a.shape[-1] <= _STRAIGHT else _LoopSheet)(writer, a.shape[:-2], a.dtype)


def _lu(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    s, n = _sheet(writer, a), a.shape[-1]
    with s.running():
        factors, pivots = s.copy(a), s.array(n, dtype=linalg.PIVOT)
        blemish = _blemish(s, factors, n)
        _factorise(s, factors, pivots, n)
        by_columns = s.array(n, n)
        s.fill(by_columns, lambda j, i: e("subtract", factors(i, j), blemish()), (n, n))
        return [s.result(by_columns), s.result(pivots)]


def _cholesky(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    """A matrix that is not positive definite leaves a NaN or a zero at the end of its diagonal."""
    s, n, zero, nan = _sheet(writer, a), a.shape[-1], constant(0, a.dtype), constant(math.nan, a.dtype)
    with s.running():
        factor, accepted = s.copy(a), s.array(dtype=a.dtype)
        blemish = _blemish(s, factor, n)
        for k in s.steps(0, n):
            j, i = s.span(0, k), s.span(k, n)
            s.set(factor(i, k), _less_product(factor(i, k), factor(i, j), factor(k, j)))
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
            blemish = _blemish(s, given, n)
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
    linalg.lu: functools.partial(_lower, _lu),
    linalg.cholesky: functools.partial(_lower, _cholesky),
    linalg.lu_solve: functools.partial(_lower, _solve),
    linalg.solve_lower: functools.partial(_lower, _solve),
}
