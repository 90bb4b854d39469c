"""Reads a stack at any positions, where a loop reads it only in order.

    entries = read_entries(stack, positions, lanes=k)
    stack   = add_entries(length, entries, positions, lanes=k)

Each is the other's transpose: the second adds the entries to a stack of zeros. The stack must not be empty, and
positions must be in range. The first `lanes` axes of the positions are also those of an entry, and each lane reads its
own part. Where a loop has run eagerly and left an array, these are a gather and a scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.core.primitive import ALWAYS, NEVER, Params, Primitive, Pullback, Work
from pullback.core.trace import Tracer
from pullback.core.types import Derivative, Type, Value, type_of
from pullback.primitives.indexing import gather, scatter_add
from pullback.primitives.shape import align_batched, all_batched, broadcast_to, full, iota, move_axis
from pullback.transforms.control_flow.loop import Values, stack_length


def _indices(positions: Value, lanes: int) -> Values:
    own = (align_batched(iota(count=positions.shape[axis]), positions.ndim - 1 - axis) for axis in range(lanes))
    return [positions, *(broadcast_to(index, positions.shape) for index in own)]


class _ReadEntries(Primitive):
    work, fails_on, keeps_zeros, linear, multiple, takes_stacks = Work.INDEXED, NEVER, True, True, True, True

    def __call__(self, *args: Value, **params: Any) -> Any:
        return super().__call__(*args, **params) if type_of(args[0]).stacked else self.compute(*args, **params)

    def compute(self, stack: Value, positions: Value, lanes: int) -> Values:
        return [gather(stack, *_indices(positions, lanes))]

    def infer(self, stack: Type, positions: Type, lanes: int) -> list[Type]:
        return [Type(positions.shape + stack.shape[lanes:], stack.dtype)]

    def jvp(self, args: Sequence[Value], tangents: Sequence[Derivative], params: Params) -> tuple[Any, Any]:
        return self(*args, **params), self(tangents[0], args[1], **params)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        (length,), positions = stack_length(args[0]), args[1]
        return self(*args, **params), lambda cts: add_entries(length, cts[0], positions, **params)

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        (stack, positions), lanes = args, params["lanes"]
        if batched[0]:
            positions = positions if batched[1] else broadcast_to(positions, (stack.shape[0], *positions.shape))
            return self(stack, positions, lanes=lanes + 1), [True]
        return [move_axis(self(stack, move_axis(positions, 0, lanes), lanes=lanes)[0], lanes, 0)], [True]


class _AddEntries(Primitive):
    work, fails_on, keeps_zeros, linear, multiple, takes_stacks = Work.SWEEP, ALWAYS, True, True, True, True

    def __call__(self, *args: Value, **params: Any) -> Any:
        return super().__call__(*args, **params) if isinstance(args[0], Tracer) else self.compute(*args, **params)

    def compute(self, length: Value, entries: Value, positions: Value, lanes: int) -> Values:
        (stack,) = self.infer(type_of(length), type_of(entries), type_of(positions), lanes)
        return [scatter_add(full((int(length), *stack.shape), 0, stack.dtype), entries, *_indices(positions, lanes))]

    def infer(self, length: Type, entries: Type, positions: Type, lanes: int) -> list[Type]:
        return [Type(positions.shape[:lanes] + entries.shape[len(positions.shape) :], entries.dtype, stacked=True)]

    def jvp(self, args: Sequence[Value], tangents: Sequence[Derivative], params: Params) -> tuple[Any, Any]:
        return self(*args, **params), self(args[0], tangents[1], args[2], **params)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        positions = args[2]
        return self(*args, **params), lambda cts: [None, *read_entries(cts[0], positions, **params)]

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        """In lock step, all lanes have stacks of one length."""
        return self(args[0], *all_batched(args[1:], batched[1:]), lanes=params["lanes"] + 1), [True]


read_entries = _ReadEntries("read_entries")
add_entries = _AddEntries("add_entries")


def entries_at(stack: Value, positions: Value) -> Value:
    return read_entries(stack, positions, lanes=0)[0]
