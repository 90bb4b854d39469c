"""Complex Fourier transforms for a CPU, with a whole transform in each slot of a vector, so that slots never mix.

The slots run `Across` the lines of an array if there are enough. Or they run `Along` one line, which is read as a
matrix: one pass transforms its columns, and another its rows (Bailey's four steps, 1990).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pullback.compiler.ir import Access, Axis, Buffer, Expr, Index, Machine, expression
from pullback.compiler.loops.vectorise import FIRST_CACHE_BYTES, INTERLEAVED, power_of_two_below
from pullback.compiler.lower.batches import BatchLoop, width_for
from pullback.compiler.lower.butterflies import Butterflies, Complex, table
from pullback.compiler.lower.tensors import Writer, combination
from pullback.core.types import DType, Shape, complex_dtype
from pullback.primitives.fourier import radices, roots

T = TypeVar("T")
Reals: TypeAlias = Callable[[Index], Expr]  # a line of numbers, by position; loads, if it is written to
Line: TypeAlias = Callable[[Index], Complex]


def line_of(x: Reals, y: Reals) -> Line:
    return lambda j: Complex(x(j), y(j))


def store(writer: Writer, target: Complex, value: Complex) -> None:
    for place, part in zip(target, value, strict=True):
        writer.assign(place.detail, part, [])


def _radices(n: int, machine: Machine) -> tuple[int, ...]:
    return radices(n, machine.registers // 2)


def _reals_in(buffer: Buffer, *rest: int) -> Reals:
    return lambda j: Access(buffer, (j, *map(Index, rest))).load()


class Across:
    """Writes passes over a line, in a loop whose every slot has a line of its own."""

    def __init__(self, loop: BatchLoop) -> None:
        self.loop, self.writer, self.dtype = loop, loop.writer, loop.dtype

    def reals(self, n: int) -> Reals:
        return _reals_in(self.loop.scratch((n,)))

    def line(self, n: int) -> Line:
        buffer = self.loop.scratch((n, 2))
        return line_of(_reals_in(buffer, 0), _reals_in(buffer, 1))

    @contextmanager
    def points(self, n: int) -> Iterator[Index]:
        with self.writer.for_each((n,)) as (j,):
            yield j

    def copy_in_blocks(self, n: int, targets: Sequence[Reals], sources: Sequence[Reals]) -> None:
        """For lines that lie in order in memory. The back end moves a run from each as a vector, and transposes."""
        run = Axis(min(self.loop.width, power_of_two_below(n)))
        with self.points(-(-n // run.length)) as block:
            start = Index().plus(block, run.length)
            if n % run.length:
                start = Index.of(expression("minimum", start.expr(), n - run.length))
            j = start.plus(Index.of(run))
            for target, source in zip(targets, sources, strict=True):
                self.writer.assign(target(j).detail, source(j), [run])

    def transform(self, n: int, source: Line, target: Line, turn: Line | None = None) -> None:
        """Each stage turns a digit of the position into one of the frequency, in place, which reverses their order.

        The results are multiplied by `turn`.
        """
        butterflies, factors, held = Butterflies(self.loop), _radices(n, self.writer.machine), self.line(n)
        for stage, radix in enumerate(factors):
            done, rest = factors[:stage], math.prod(factors[stage + 1 :])
            places = [math.prod(done[:digit]) for digit in range(stage + 1)]
            twiddle = table(roots(np.outer(range(rest), range(radix)), rest * radix, complex_dtype(self.dtype)))
            with self.writer.for_each((*done, rest)) as (*digits, low):
                start = combination(0, [n // place for place in places[1:]], digits).plus(low)
                points = [(held if stage else source)(start.plus(j * rest)) for j in range(radix)]
                for k, z in butterflies.transform(points):
                    if rest > 1:
                        store(self.writer, held(start.plus(k, rest)), z if k == Index() else z.times(twiddle(low, k)))
                    else:
                        frequency = combination(0, places, [*digits, k])
                        store(self.writer, target(frequency), z.times(turn(frequency)) if turn else z)

    def transform_to_pairs(self, n: int, source: Line, target: Reals) -> None:
        """Each result takes two places: its imaginary part, and then its real part."""
        self.transform(n, source, lambda k: Complex(target(Index(1).plus(k, 2)), target(Index().plus(k, 2))))


class Along:
    """Writes the same passes for one line, as vector loops. `rows` is the length of a transform's first pass."""

    def __init__(self, writer: Writer, dtype: DType, rows: int, allocate: Callable[[Shape], Buffer]) -> None:
        self.writer, self.dtype, self._rows, self._allocate = writer, dtype, rows, allocate

    def reals(self, n: int) -> Reals:
        return _reals_in(self._allocate((n,)))

    def line(self, n: int) -> Line:
        return line_of(self.reals(n), self.reals(n))

    @contextmanager
    def points(self, n: int) -> Iterator[Index]:
        with self._pass(n) as (_, j):
            yield j

    @contextmanager
    def _pass(self, count: int) -> Iterator[tuple[Across, Index]]:
        loop = BatchLoop(self.writer, (count,), 0, self.dtype)
        with loop.running():
            yield Across(loop), loop.at[0]

    def transform(self, n: int, source: Line, target: Line) -> None:
        rows, columns, between = self._rows, n // self._rows, (self.reals(n), self.reals(n))
        twiddle = table(roots(np.outer(range(rows), range(columns)), n, complex_dtype(self.dtype)))
        with self._pass(columns) as (across, j):
            column, turned = (_every(z, j, columns) for z in (source, line_of(*between)))
            across.transform(rows, column, turned, lambda k: twiddle(k, j))
        with self._pass(rows) as (across, k):
            row = across.reals(columns), across.reals(columns)
            across.copy_in_blocks(columns, row, [_every(part, Index().plus(k, columns), 1) for part in between])
            across.transform(columns, line_of(*row), _every(target, k, rows))

    def transform_to_pairs(self, n: int, source: Line, target: Reals) -> None:
        """The two parts are interleaved in a pass of their own, which can then store whole vectors."""
        self.transform(n, source, results := self.line(n))
        with self.points(n) as k:
            odd = Index.of(parity := Axis(2))
            value = expression("where", expression("equal", odd.expr(), 1), *results(k))
            self.writer.assign(target(odd.plus(k, 2)).detail, value, [parity])


def _every(line: Callable[[Index], T], start: Index, step: int) -> Callable[[Index], T]:
    return lambda j: line(start.plus(j, step))


class Plan(NamedTuple):
    price: float  # in vector operations, for one point
    across: int  # the axis of the slots, which is that of the lines if they run along one, or if there is only one slot
    rows: int  # 1 unless they run along a line


def plan(shape: Shape, axis: int, dtype: DType, machine: Machine) -> Plan:
    n, strides = shape[axis], [math.prod(shape[d + 1 :]) for d in range(len(shape))]

    def price(length: int, members: int, *layouts: tuple[int, int]) -> float:
        """Of a pass. The layouts of its source and target are the steps from slot to slot and from point to point."""
        width, factors = width_for(members, dtype, machine), _radices(length, machine)
        distance = max(0, math.log(2 * length * width * dtype.itemsize / FIRST_CACHE_BYTES, 8))  # in levels of cache
        total = sum(8 + 8 * distance + (3 * math.log2(radix) if radix <= 16 else radix) for radix in factors)
        for slots, points in layouts:
            total += 0 if slots == 1 or width == 1 else 12 if points == 1 or slots <= INTERLEAVED else 5 * width
        return total * -(-members // width) / members

    plans, step = [], strides[axis]
    for across, members in enumerate(shape):
        plans.append(Plan(price(n, 1 if across == axis else members, *[(strides[across], step)] * 2), across, 1))
    for low in (d for d in range(2, math.isqrt(n) + 1) if n % d == 0):
        for rows, columns in (low, n // low), (n // low, low):
            first = price(rows, columns, (step, step * columns))
            plans.append(Plan(first + price(columns, rows, (columns, 1), (step, step * rows)), axis, rows))
    return min(plans, key=lambda plan: plan.price)
