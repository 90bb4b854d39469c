"""Arrays during lowering: recipes for an element, which are stored only when someone asks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from pullback.compiler.ir import (
    Access,
    Assign,
    Axis,
    Buffer,
    Expr,
    Failure,
    Grow,
    Index,
    Indices,
    Invoke,
    Machine,
    Repeat,
    Routine,
    Statement,
    Swap,
    constant,
    expression,
)
from pullback.compiler.loops.reductions import identity
from pullback.core.errors import Place
from pullback.core.primitive import Primitive
from pullback.core.staging import FOLD_LIMIT
from pullback.core.types import INDEX, DType, Shape, Type, Value


class Tensor:
    """`at(indices)` is the expression for one element. A stack takes one more index, and has a `length`."""

    def __init__(self, type: Type, element: Callable[[Indices], Expr], cost: int = 0, depth: int = 0) -> None:
        self.type, self.shape, self.dtype = type, type.shape, type.dtype
        self.cost = cost  # 0 for a view: a bare load, constant or index
        self.depth = depth
        self.buffer: Buffer | None = None  # if it is exactly this buffer
        self.length: Tensor | None = None
        self.beginning: tuple[Buffer, Index] | None = None  # if it is the entries of a stack from there on
        self._element = element
        self._elements: dict[Indices, Expr] = {}

    def at(self, indices: Sequence[Index]) -> Expr:
        key = tuple(indices)
        if key not in self._elements:
            self._elements[key] = self._element(key)
        return self._elements[key]

    @property
    def sample(self) -> Expr:
        """An element at no position in particular."""
        return self.at(domain(self.shape)[1])

    @property
    def is_load(self) -> bool:
        """Whether each element is just read from a buffer."""
        return not self.cost and self.type.size > 0 and self.sample.op == "load"

    def broadcast_at(self, indices: Indices) -> Expr:
        own = indices[len(indices) - len(self.shape) :]
        return self.at([Index() if n == 1 else index for n, index in zip(self.shape, own, strict=True)])

    def view(self, shape: Shape, mapping: Callable[[Indices], Sequence[Index]]) -> Tensor:
        return Tensor(Type(shape, self.dtype), lambda indices: self.at(mapping(indices)), self.cost, self.depth + 1)

    def permuted(self, labels: Sequence[int], wanted: Sequence[int]) -> Tensor:
        """A view in which the axes, which have these `labels`, are in the `wanted` order."""
        shape = tuple(self.shape[labels.index(label)] for label in wanted)
        return self.view(shape, lambda indices: [indices[wanted.index(label)] for label in labels])

    def entry(self, index: Index) -> Tensor:
        """One entry of a stack, or along the first axis of an array."""
        return self.view(self.shape if self.type.stacked else self.shape[1:], lambda indices: (index, *indices))

    def converted(self, dtype: DType, always: bool = False) -> Tensor:
        if dtype == self.dtype and not always:
            return self
        type = Type(self.shape, dtype)
        return Tensor(type, lambda indices: Expr("convert", (self.at(indices),), dtype), self.cost + 1, self.depth + 1)


def stored(buffer: Buffer, lanes: Indices = (), length: Tensor | None = None) -> Tensor:
    """What a buffer holds. With a `length`, it is a stack: the one of those `lanes`, if the buffer has several."""
    stacked = length is not None
    type = Type(buffer.shape[stacked + len(lanes) :], buffer.dtype, stacked)
    tensor = Tensor(type, lambda at: Access(buffer, (*at[:1], *lanes, *at[1:])).load())
    tensor.buffer, tensor.length = buffer, length
    return tensor


def scalar(expr: Expr) -> Tensor:
    return Tensor(Type((), expr.dtype), lambda _: expr)


def filled(shape: Shape, number: float, dtype: DType) -> Tensor:
    return Tensor(Type(shape, dtype), lambda _: constant(number, dtype))


def combination(start: int, steps: Sequence[int], indices: Sequence[Index]) -> Index:
    total = Index(start)
    for step, index in zip(steps, indices, strict=True):
        total = total.plus(index, step)
    return total


def applied(op: str, index: Index, number: int) -> Index:
    return Index.of(expression(op, index.expr(), number))


def digits(number: Index, bases: Sequence[int]) -> list[Index]:
    """The position in an array of that shape, from its number in row-major order."""
    found = []
    for place, base in enumerate(bases):
        below = math.prod(bases[place + 1 :])
        digit = applied("floor_divide", number, below) if below > 1 else number
        wraps = math.prod(bases[:place]) > 1
        found.append(Index() if base == 1 else applied("remainder", digit, base) if wraps else digit)
    return found


def known(value: Value) -> Tensor:
    """A constant. Evenly spaced integers become index arithmetic, which fusion can see through."""
    value = np.asarray(value)
    if value.size <= 1:
        return filled(value.shape, value.flat[0] if value.size else 0, value.dtype)
    if value.dtype == INDEX and 0 < value.size <= FOLD_LIMIT and -(2**31) < value.min() <= value.max() < 2**31:
        start = int(value.flat[0])
        steps = [int(value.take(min(1, n - 1), axis).flat[0]) - start for axis, n in enumerate(value.shape)]
        if np.array_equal(value, start + np.tensordot(steps, np.indices(value.shape), 1)):
            return Tensor(Type(value.shape, INDEX), lambda indices: combination(start, steps, indices).expr())
    return stored(Buffer(value.shape, value.dtype, "constant", value))


def domain(shape: Shape) -> tuple[list[Axis], Indices]:
    """Fresh axes for a shape, and its indices. An axis of length 1 needs none."""
    axes = [Axis(n) for n in shape]
    return [axis for axis in axes if axis.extent != 1], tuple(Index() if a.extent == 1 else Index.of(a) for a in axes)


class Writer:
    """Collects the statements of one program."""

    def __init__(
        self, machine: Machine, rules: Mapping[Primitive | str, Callable[..., Any]], swaps: bool = False
    ) -> None:
        self.machine, self.rules = machine, rules
        self.swaps = swaps  # whether it may write a `Swap`
        self.statements: list[Statement] = []
        self.routines: dict[Hashable, Routine] = {}  # of the functions that are called
        self.place: Place | None = None  # of the operation being lowered
        self.in_task = False  # whether the statements run on one thread of the pool
        self.invariants: Sequence[Tensor] = ()  # of the innermost loop around the statements
        self.lanes: list[Axis] = []  # of the `Lanes` around it, which all keep their entries in one stack
        self.shelves: dict[object, list[Tensor]] = {}  # the stacks of each
        self.destinations: dict[object, Tensor] = {}  # the stack of a shelf on which a variable will end up

    @contextmanager
    def block(self, statements: list[Statement]) -> Iterator[list[Statement]]:
        """Has the enclosed code add to these statements instead."""
        outer, self.statements = self.statements, statements
        yield statements
        self.statements = outer

    def inside(self, statement: Statement) -> AbstractContextManager[object]:
        """Adds a loop or a branch, whose first block the enclosed code writes."""
        self.statements.append(statement)
        return self.block(statement.blocks[0])

    @contextmanager
    def for_each(self, shape: Shape) -> Iterator[Indices]:
        """Repeats the enclosed statements for each position in `shape`, in order."""
        axes, at = domain(shape)
        with self.block([]) as body:
            yield at
        for axis in reversed(axes):
            body = [Repeat(axis, constant(axis.length, INDEX), body)]
        self.statements += body

    @contextmanager
    def repeat(self, trips: Expr) -> Iterator[Index]:
        """Repeats the enclosed statements as often as only the run can tell."""
        with self.inside(Repeat(counter := Axis(None), trips, [])):
            yield Index.of(counter)

    def assign(
        self, target: Access, value: Expr, axes: list[Axis], combine: str | None = None, starts: bool = False
    ) -> None:
        if all(axis.extent for axis in axes):
            self.statements.append(Assign(target, value, axes, combine, starts, self.place))

    def require(self, holds: Expr, axes: list[Axis], failure: Failure) -> None:
        """Stops the program unless the condition holds at every point of the axes."""
        checked = Expr("require", (constant(0, INDEX), holds), INDEX, failure)
        self.assign(Access(Buffer((), INDEX), ()), checked, axes, "maximum", starts=True)

    def write(self, buffer: Buffer, source: Tensor, where: Callable[[Indices], Sequence[Index]] = tuple) -> None:
        """Stores every element of `source`, at the position that `where` makes of its own."""
        axes, indices = domain(source.shape)
        self.assign(Access(buffer, tuple(where(indices))), source.at(indices), axes)

    def materialise(self, source: Tensor) -> Buffer:
        """A new buffer with the elements of an array."""
        self.write(buffer := Buffer(source.shape, source.dtype), source)
        return buffer

    def reduce(self, x: Tensor, axes: Sequence[int], combine: str) -> Tensor:
        buffer = Buffer(tuple(n for d, n in enumerate(x.shape) if d not in axes), x.dtype)
        if x.type.size == 0:
            return filled(buffer.shape, identity(combine, x.dtype).detail, x.dtype)
        self.reduce_into(buffer, x, axes, combine, starts=True)
        return stored(buffer)

    def reduce_into(self, buffer: Buffer, x: Tensor, axes: Sequence[int], combine: str, starts: bool = False) -> None:
        loops, indices = domain(x.shape)
        target = Access(buffer, tuple(index for d, index in enumerate(indices) if d not in axes))
        self.assign(target, x.at(indices), loops, combine, starts)

    def allocate(self, type: Type) -> Tensor:
        if not type.stacked:
            return stored(Buffer(type.shape, type.dtype))
        buffer = Buffer((1, *(lane.length for lane in self.lanes), *type.shape), type.dtype, "stack")
        return self.stack_in(buffer, stored(Buffer((), INDEX)))

    def stack_in(self, buffer: Buffer, length: Tensor) -> Tensor:
        """The present lane's part of a buffer of entries."""
        return stored(buffer, tuple(map(Index.of, self.lanes)), length)

    def grow(self, stack: Tensor, entries: Tensor) -> None:
        """Makes room for so many. The stack comes from `allocate`, or has a `beginning` in one that does."""
        buffer, end = stack.buffer, entries.at(())
        if stack.beginning:
            buffer, end = stack.beginning[0], stack.beginning[1].plus(Index.of(end)).expr()
        assert buffer
        self.statements.append(Grow(Access(buffer, ()), end))

    def write_entry(self, destination: Tensor, index: Index, source: Tensor) -> None:
        """`destination` comes from `allocate`."""
        axes, at = domain(source.shape)
        self.assign(destination.at((index, *at)).detail, source.at(at), axes)

    def overwrite(self, destination: Tensor, source: Tensor) -> None:
        """`destination` comes from `allocate`."""
        assert destination.buffer
        if destination.length is None or source.length is None:
            self.write(destination.buffer, source)
            return
        length = source.length.at(())
        self.overwrite(destination.length, source.length)
        self.statements.append(Grow(Access(destination.buffer, ()), length))
        with self.repeat(length) as k:
            self.write_entry(destination, k, source.entry(k))

    def overwrite_together(self, updates: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each source may read any of the destinations."""
        updates = [(destination, source) for destination, source in updates if source is not destination]
        changing = {destination.buffer for destination, _ in updates}
        sources = [x if x.buffer and x.buffer not in changing and not x.length else self.copy(x) for _, x in updates]
        for (destination, _), source in zip(updates, sources, strict=True):
            self.overwrite(destination, source)

    def overwrite_swapping(self, updates: Sequence[tuple[Tensor, Tensor]], cycles: Sequence[Sequence[int]]) -> None:
        """The same, where the source of each update in a cycle is a version of the next one's destination.

        It is written there, which is in place, and the buffers then trade their contents.
        """
        homes, swaps = list(range(len(updates))), []
        for cycle in cycles if self.swaps and not self.lanes else ():
            for own, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
                homes[own] = following
            buffers = filter(None, (updates[n][0].buffer for n in cycle))
            swaps += [
                Swap([Access(x, (Index(),) * len(x.shape)) for x in pair]) for pair in itertools.pairwise(buffers)
            ]
        self.overwrite_together([(updates[home][0], source) for home, (_, source) in zip(homes, updates, strict=True)])
        self.statements += swaps

    def copy(self, source: Tensor) -> Tensor:
        result = self.allocate(source.type)
        self.overwrite(result, source)
        return result

    def invoke(self, routine: Routine, args: Sequence[Tensor], types: Sequence[Type]) -> list[Tensor]:
        """Calls a routine whose results have these types."""
        results = list(map(self.allocate, types))
        buffers = [x.buffer or self.materialise(x) for x in (*args, *results)]
        pointers = [Access(buffer, (Index(),) * len(buffer.shape)) for buffer in buffers]
        self.statements.append(Invoke("", pointers, sum(statement.work for statement in routine.body), routine))
        return results

    def as_view(self, source: Tensor) -> Tensor:
        """The same values, stored unless reading one is already a bare load."""
        return self.copy(source) if source.cost else source
