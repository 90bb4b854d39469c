"""An algorithm for one small matrix is written on a sheet, and then runs with a matrix in each slot of a vector."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from pullback.compiler.ir import Access, Axis, Buffer, Expr, Index, Indices, Repeat, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.lower.batches import BatchLoop
from pullback.compiler.lower.tensors import Tensor, Writer, domain, stored
from pullback.core.types import INDEX, DType, Shape, Type
from pullback.primitives import linalg

_LINE = 16  # elements that fill a cache line or two

Entries: TypeAlias = Callable[..., Expr]  # the load of an entry of one member of the batch, from its indices


def _index(position: Index | int) -> Index:
    return Index(position) if isinstance(position, int) else position


class Sheet:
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
            return e("equal", other(), pivot_of(i))

        self.fill(held, lambda j: x(k, j), (columns,))
        for i in self.steps(k.plus(1), n):
            j = self.span(0, columns)
            self.set(held(j), e("where", is_chosen(i), x(i, j), held(j)))
        i, j = self.span(k.plus(1), n), self.span(0, columns)
        self.set(x(i, j), e("where", is_chosen(i), x(k, j), x(i, j)))
        self.fill(lambda j: x(k, j), held, (columns,))


class LoopSheet(Sheet):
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


def pivot_of(row: Index) -> Expr:
    return Expr("convert", (row.plus(1).expr(),), linalg.PIVOT)


def less_product(x: Expr, a: Expr, b: Expr) -> Expr:
    return e("subtract", x, e("multiply", a, b))


def blemish_of(s: Sheet, a: Entries, n: int) -> Entries:
    """0 if the matrix is finite, and else NaN. Subtracting it from a result changes nothing, or spoils that."""
    sums, total, zero = s.array(n), s.array(), constant(0, s.dtype)
    s.fill(sums, lambda _: zero, (n,))
    i, j = s.span(0, n), s.span(0, n)
    s.set(sums(j), e("multiply", a(i, j), zero), "add")
    s.set(total(), zero)
    s.set(total(), sums(s.span(0, n)), "add")
    return total
