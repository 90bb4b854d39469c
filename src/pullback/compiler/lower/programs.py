"""Walks a program, and has each operation lowered by its rule.

Every buffer is written once, except a loop's carry, which changes only at the end of a trip. So an
unstored element may be read at any later point, and the copies this costs are left to `coalesce`.
"""

from __future__ import annotations

from collections.abc import Collection

from pullback.compiler.lower.demand import with_parts_read
from pullback.compiler.lower.materialise import Materialiser
from pullback.compiler.lower.operations import lower_elementwise
from pullback.compiler.lower.shelves import shelves_of
from pullback.compiler.lower.sums import OpenSums
from pullback.compiler.lower.tensors import Tensor, Writer, filled, known
from pullback.core.errors import within
from pullback.core.program import Atom, Constant, Op, Program


def lower_program(
    writer: Writer, program: Program, given: list[Tensor], totals: Collection[Op] = (), in_branch: bool = False
) -> list[Tensor]:
    """The operations among `totals` only add to a running total of the loop whose body this is."""
    atoms = [*program.outputs, *(x for op in program.ops for x in op.inputs)]
    tensors: dict[Atom, Tensor] = {x: known(x.value) for x in dict.fromkeys(atoms) if isinstance(x, Constant)}
    tensors.update(zip(program.inputs, given, strict=True))
    sums, materialiser = OpenSums(writer, program, tensors, totals), Materialiser(program, in_branch)
    outer, informed = writer.place, with_parts_read(program)
    with shelves_of(writer, program):
        for op in program.ops:
            writer.place, out = within(outer, op.place), op.outputs[0]
            materialiser.before(writer, op, tensors)
            if sums.take(op):
                materialiser.after(op, tensors)
                continue
            rule, args = writer.rules.get(op.primitive, lower_elementwise), [tensors[x] for x in op.inputs]
            if op.primitive.multiple:
                tensors.update(zip(op.outputs, rule(writer, informed.get(op, op), *args), strict=True))
            elif out.type.size == 0:
                tensors[out] = filled(out.type.shape, 0, out.type.dtype)
            else:
                tensors[out] = materialiser.settled(writer, op, rule(writer, informed.get(op, op), *args))
            materialiser.after(op, tensors)
    writer.place = outer or writer.place
    return [tensors[x] for x in program.outputs]
