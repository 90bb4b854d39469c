"""Runs a program on one block of its arrays at a time, with the blocks shared among the threads.

`rewrite/chains` makes such operations. Each task has its own copy of what the program computes on the way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from pullback.compiler.ir import Access, Axis, Buffer, For, Index, Indices
from pullback.compiler.lower.batches import width_for
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.programs import lower_program
from pullback.compiler.lower.tensors import Tensor, Writer, digits, domain, filled, stored
from pullback.core.primitive import NEVER, Primitive, Work
from pullback.core.program import Op, Program
from pullback.core.types import INDEX, Shape, Type

Dimensions = tuple[int | None, ...]  # where an array has each of the cut axes, if it has it


class Grid(NamedTuple):
    """Each cut axis has `counts` blocks of these `sizes`. A task takes `trips` neighbours along the last, in turn."""

    counts: Shape
    sizes: Shape
    trips: int

    @property
    def tasks(self) -> Shape:
        return (*self.counts[:-1], self.counts[-1] // self.trips)

    def block_of(self, whole: Type, dimensions: Dimensions) -> Type:
        cut = dict(zip(dimensions, self.sizes, strict=True))
        return Type(tuple(cut.get(d, n) for d, n in enumerate(whole.shape)), whole.dtype)

    def whole_of(self, block: Type, dimensions: Dimensions) -> Type:
        cut = dict(zip(dimensions, self.counts, strict=True))
        return Type(tuple(cut.get(d, 1) * n for d, n in enumerate(block.shape)), block.dtype)


class _InBlocks(Primitive):
    """Runs `body` on each block of a `grid`. `operands` and `results` have the `Dimensions` of each.

    An operand that lacks a cut axis is the same for the blocks along it, and a result that lacks one is their sum.
    """

    work, fails_on, keeps_zeros, multiple, transformable = Work.PROGRAM, NEVER, False, True, False

    def infer(self, *types: Type, body: Program, grid: Grid, results: Sequence[Dimensions], **_: Any) -> list[Type]:
        return list(map(grid.whole_of, body.output_types, results))


in_blocks = _InBlocks("in_blocks")


def _computed(writer: Writer, index: Index) -> Index:
    """The same index, computed here instead of wherever it is used."""
    if all(isinstance(term, Axis) for term, _ in index.terms):
        return index
    writer.assign(saved := Access(Buffer((), INDEX), ()), index.expr(), [])
    return Index.of(saved.load())


def _moved(dimensions: Dimensions, corner: Indices, element: Indices) -> list[Index]:
    starts = dict(zip(dimensions, corner, strict=True))
    return [index.plus(starts.get(d, 0)) for d, index in enumerate(element)]


class _Result:
    """Its buffer starts with a dimension for each cut axis that it lacks and that has several tasks."""

    def __init__(self, writer: Writer, whole: Type, dimensions: Dimensions, grid: Grid) -> None:
        self.writer, self.dimensions = writer, dimensions
        self.summed = [cut for cut, d in enumerate(dimensions) if d is None and grid.tasks[cut] > 1]
        self.is_total = dimensions[-1] is None and grid.trips > 1  # of a task's blocks
        self.buffer = Buffer((*(grid.tasks[cut] for cut in self.summed), *whole.shape), whole.dtype)

    def store(self, task: Indices, corner: Indices, block: Tensor, combine: str | None = None) -> None:
        """The loops come scheduled, since fusion cannot tell that the elements of a shifted block are distinct."""
        writer, (axes, at) = self.writer, domain(block.shape)
        target = Access(self.buffer, (*(task[cut] for cut in self.summed), *_moved(self.dimensions, corner, at)))
        with ExitStack() as loops:
            for axis in axes:
                width = width_for(axis.length, block.dtype, writer.machine) if axis is axes[-1] else 1
                loops.enter_context(
                    writer.inside(For([axis], axis.length, [], slot=Axis(width) if width > 1 else None))
                )
            writer.assign(target, block.at(at), [], combine)

    def whole(self) -> Tensor:
        parts = stored(self.buffer)
        return self.writer.reduce(parts, range(len(self.summed)), "add") if self.summed else parts


@lowers(in_blocks)
def _in_blocks(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    body, grid = op.params["body"], op.params["grid"]
    operands = [writer.as_view(x) for x in args]
    results = [_Result(writer, y.type, own, grid) for y, own in zip(op.outputs, op.params["results"], strict=True)]
    number, trip = Axis(math.prod(grid.tasks)), Axis(grid.trips)
    place, writer.place, writer.in_task = writer.place, None, True
    with writer.inside(For([number], number.length, [], parallel=True, scheduled=False)):
        task = tuple(_computed(writer, digit) for digit in digits(Index.of(number), grid.tasks))
        block = (*task[:-1], Index.of(trip).plus(task[-1], grid.trips))
        corner = tuple(Index().plus(index, size) for index, size in zip(block, grid.sizes, strict=True))
        for result, type in zip(results, body.output_types, strict=True):
            if result.is_total:
                result.store(task, corner, filled(type.shape, 0, type.dtype))
        with writer.inside(For([trip], trip.length, [], scheduled=False)):
            given = zip(operands, body.input_types, op.params["operands"], strict=True)
            inputs = [x.view(type.shape, functools.partial(_moved, own, corner)) for x, type, own in given]
            for result, y in zip(results, lower_program(writer, body, inputs), strict=True):
                result.store(task, corner, writer.as_view(y), "add" if result.is_total else None)
    writer.place, writer.in_task = place, False
    return [result.whole() for result in results]
