"""Has a large product write its result in the order that its one reader wants, which spares a transposing copy."""

from __future__ import annotations

from collections import Counter

from pullback.compiler.lower import matmul
from pullback.core.program import Op, Program
from pullback.primitives.contraction import contract
from pullback.primitives.shape import transpose


def in_wanted_order(program: Program) -> Program:
    transposes = {op.inputs[0]: op for op in program.ops if op.primitive is transpose}
    found = [op for op in program.ops if op.primitive is contract and op.outputs[0] in transposes]
    uses = Counter([*program.outputs, *(x for op in program.ops for x in op.inputs)] if found else ())
    replaced: dict[Op, Op | None] = {}
    for op in found:
        if uses[op.outputs[0]] == 1 and matmul.pays(matmul.sides(op)):
            reader, (left, right, out) = transposes[op.outputs[0]], op.params["labels"]
            labels = left, right, tuple(out[axis] for axis in reader.params["axes"])
            replaced |= {op: Op(contract, op.inputs, reader.outputs, {"labels": labels}, op.place), reader: None}
    ops = [new for op in program.ops if (new := replaced.get(op, op))]
    return Program(program.inputs, ops, program.outputs) if replaced else program
