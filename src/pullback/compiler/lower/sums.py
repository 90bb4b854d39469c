"""Sums of derivatives, some of whose terms are cheaper to add in place than to form.

A slice's cotangent is zero outside the slice, so adding it should cost the slice. And a reduction that goes straight
into a loop's running total leaves the iterations inside the loop independent of each other.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pullback.compiler.ir import Access, Buffer, Expr, Indices
from pullback.compiler.lower import matmul
from pullback.compiler.lower.operations import in_window, products
from pullback.compiler.lower.tensors import Tensor, Writer, domain, filled, stored
from pullback.core.program import Atom, Op, Program
from pullback.core.types import Type, accumulator
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import add_terms, convert
from pullback.primitives.shape import embed, reduce_sum
from pullback.transforms.control_flow.loop import Loop

_SMALL = 64  # elements of the padded axes; fewer are unrolled, and their zeros folded away
_LONG = 16  # terms of a reduction
_MAX_DEPTH = 16


class Sum(NamedTuple):
    """`base`, with each of the `updates` added to it in place."""

    base: Tensor | None
    updates: Sequence[Callable[[Buffer], None]] = ()

    def plus(self, other: Sum, writer: Writer, type: Type) -> Sum:
        a, b, updates = self.base, other.base, [*self.updates, *other.updates]
        if a is None or b is None:
            return Sum(a or b, updates)

        def element(indices: Indices) -> Expr:
            return Expr("add_terms", (a.broadcast_at(indices), b.broadcast_at(indices)), type.dtype)

        base = Tensor(type, element, 1 + a.cost + b.cost, 1 + max(a.depth, b.depth))
        return Sum(writer.copy(base) if base.depth > _MAX_DEPTH else base, updates)

    def finished(self, writer: Writer, type: Type) -> Tensor:
        base = self.base or filled((), 0, type.dtype)
        result = writer.materialise(base if base.type == type else Tensor(type, base.broadcast_at))
        for update in self.updates:
            update(result)
        return stored(result)


def _as_update(writer: Writer, op: Op, args: Sequence[Tensor], accumulates: bool) -> Sum | None:
    """The operation as a term to add in place, if that pays. It `accumulates` if it adds to a loop's running total."""
    type = op.outputs[0].type
    if op.primitive is embed:
        window = op.params["window"]
        padded = math.prod(n for n, inner in zip(type.shape, args[0].shape, strict=True) if n != inner)
        if padded <= _SMALL or (4 * args[0].type.size > type.size and all(abs(step) == 1 for _, step in window)):
            return None
        part = writer.copy(args[0])  # which may read the array that is about to change
        axes, indices = domain(part.shape)
        target = tuple(in_window(window, indices))
        return Sum(None, [lambda buffer: writer.assign(Access(buffer, target), part.at(indices), axes, "add")])
    if not accumulates or accumulator(type.dtype) != type.dtype:
        return None
    if op.primitive is reduce_sum:
        terms, summed = args[0], op.params["axes"]
    elif op.primitive is contract and not matmul.is_tiled(op):
        terms = products(op, *args)
        summed = range(len(type.shape), len(terms.shape))
    else:
        return None
    if math.prod(terms.shape[d] for d in summed) < _LONG:
        return None
    return Sum(None, [lambda buffer: writer.reduce_into(buffer, terms, summed, "add")])


def addends(program: Program) -> dict[Atom, Op]:
    """The variables whose only use is as a whole term of a sum of derivatives, each with that sum."""
    uses = Counter([*program.outputs, *(x for op in program.ops for x in op.inputs)])
    sums = (op for op in program.ops if op.primitive is add_terms)
    return {x: op for op in sums for x in op.inputs if uses[x] == 1 and x.type == op.outputs[0].type}


class OpenSums:
    """The sums of one program that have a term to add in place, for as long as further terms may join them."""

    def __init__(self, writer: Writer, program: Program, tensors: dict[Atom, Tensor], totals: Collection[Op]) -> None:
        self._writer, self._tensors, self._totals, self._terms = writer, tensors, totals, addends(program)
        self._open: dict[Atom, Sum] = {}

    def take(self, op: Op) -> bool:
        """Whether the operation opens such a sum or adds to one. A sum that is complete joins the `tensors`."""
        writer, tensors, out = self._writer, self._tensors, op.outputs[0]
        if any(x in self._open for x in op.inputs):
            a, b = (self._open.pop(x) if x in self._open else Sum(tensors[x]) for x in op.inputs)
            self._open[out] = a.plus(b, writer, out.type)
            if out not in self._terms:
                tensors[out] = self._open.pop(out).finished(writer, out.type)
            return True
        is_term = out in self._terms and out.type.size > 0
        if is_term and (update := _as_update(writer, op, [tensors[x] for x in op.inputs], op in self._totals)):
            self._open[out] = update
        return out in self._open


def accumulations(spec: Loop) -> Iterator[tuple[int, Op]]:
    """The operations whose results are only widened and added to a carry that nothing else reads, with its number."""
    terms, next_carry = addends(spec.body), spec.results(spec.body.outputs).carry
    totals: dict[Atom, Atom] = {}
    for x, op in reversed(terms.items()):
        totals[x] = totals.get(op.outputs[0], op.outputs[0])
    uses = Counter([*spec.body.outputs, *(x for op in spec.body.ops for x in op.inputs)])
    carries = enumerate(zip(spec.operands(spec.body.inputs).carry, next_carry, strict=True))
    numbers = {after: n for n, (before, after) in carries if uses[after] == 1 and totals.get(before) is after}
    widened = {
        op.inputs[0]: op.outputs[0] for op in spec.body.ops if op.primitive is convert and uses[op.inputs[0]] == 1
    }
    for op in spec.body.ops:
        out = op.outputs[0]
        if not op.primitive.multiple and (total := totals.get(widened.get(out, out))) in numbers:
            yield numbers[total], op
