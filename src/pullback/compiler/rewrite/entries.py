"""Makes the way back through a loop that indexes a stack cost its reads, and not the stack's length on every trip.

Reverse mode carries the stack's cotangent as a total, and each trip adds to it whole stacks of zeros with a few entries
in them. Here the trips only list those entries and their positions, which are added to the total after the loop.
"""

from __future__ import annotations

import functools

import numpy as np

from pullback.core.program import Atom, Constant, Op, Program, Var, with_inner_programs
from pullback.core.staging import stage_closed
from pullback.core.types import Value, type_of
from pullback.primitives import lists
from pullback.primitives.elementwise import add_terms
from pullback.transforms.control_flow.branch import branch
from pullback.transforms.control_flow.loop import Loop, Values, loop
from pullback.transforms.control_flow.stacks import add_entries

Terms = list[Atom]  # entries and their positions, by turns


def _maker(program: Program, x: Atom) -> Op | None:
    return next((op for op in program.ops if x in op.outputs), None)


def _summands(program: Program, stack: Atom) -> list[Atom] | None:
    """The two stacks whose sum it is, or none if it is all zeros. None if it is neither."""
    op = _maker(program, stack)
    if op is None or op.primitive is not loop or op.params["carries"] or len(op.outputs) != 2:
        return None
    spec = Loop(**op.params)
    entry = spec.body.outputs[-1]
    if isinstance(entry, Constant):
        return None if np.any(entry.value) else []
    if not (step := _maker(spec.body, entry)) or step.primitive is not add_terms:
        return None
    return spec.operands(op.inputs).xs if list(step.inputs) == spec.operands(spec.body.inputs).xs else None


def _terms(program: Program, stack: Atom, ops: list[Op]) -> Terms | None:
    """Those that make up the stack, if it is a sum of such. The operations that they need are appended to `ops`."""
    if (summands := _summands(program, stack)) is not None:
        found = [_terms(program, x, ops) for x in summands]
        return None if None in found else [x for terms in found for x in terms or ()]
    op = _maker(program, stack)
    if op and op.primitive is add_entries and not op.params["lanes"]:
        return list(op.inputs[1:])
    return _terms_of_branch(op, op.outputs.index(stack), ops) if op and op.primitive is branch else None


def _terms_of_branch(op: Op, position: int, ops: list[Op]) -> Terms | None:
    """The side that is not taken adds zeros to the first entry."""
    sides = []
    for side in op.params["yes"], op.params["no"]:
        steps = list(side.ops)
        if (terms := _terms(side, side.outputs[position], steps)) is None:
            return None
        sides.append(Program(side.inputs, steps, terms).extract(side.inputs, terms, keep=()))
    yes, no = sides
    zeros = [[Constant(np.zeros(x.shape, x.dtype)) for x in side.output_types] for side in sides]
    yes, no = (
        Program(yes.inputs, yes.ops, [*yes.outputs, *zeros[1]]),
        Program(no.inputs, no.ops, [*zeros[0], *no.outputs]),
    )
    results = [Var(x) for x in yes.output_types]
    ops.append(Op(branch, op.inputs, results, {"yes": yes, "no": no}, op.place))
    return list(results)


def _added(total: Value, *terms: Value) -> Values:
    for entries, positions in zip(terms[::2], terms[1::2], strict=True):
        listed = *lists.flatten(entries, ndim=len(type_of(total).shape)), *lists.flatten(positions, ndim=0)
        (total,) = lists.put(total, *listed, how="add")
    return [total]


def _without_total(op: Op, number: int) -> list[Op] | None:
    """The loop without that carry, and the operations that compute it afterwards. None if it is no such total."""
    spec = Loop(**op.params)
    body, ops, operand, result = spec.body, list(spec.body.ops), 1 + spec.invariants + number, 1 + number
    total = body.inputs[operand]
    summands = _summands(body, body.outputs[result]) if total.type.stacked else None
    if not summands or summands[0] is not total or not (terms := _terms(body, summands[1], ops)):
        return None
    outputs = [*body.outputs[:result], *body.outputs[result + 1 :], *terms]
    body = Program(body.inputs, ops, outputs).pruned()
    if total in body.used:
        return None
    body = Program([x for x in body.inputs if x is not total], body.ops, body.outputs)
    params = spec._replace(body=body, carries=spec.carries - 1)._asdict()
    inputs = [*op.inputs[:operand], *op.inputs[operand + 1 :]]
    listed = [Var(x) for x in loop.infer(*(x.type for x in inputs), **params)[-len(terms) :]]
    shorter = Op(loop, inputs, [*op.outputs[:result], *op.outputs[result + 1 :], *listed], params, op.place)

    adding = stage_closed(_added, [total.type, *(x.type for x in listed)])
    names: dict[Atom, Atom] = dict(zip(adding.inputs, [op.inputs[operand], *listed], strict=True))
    *steps, last = (
        Op(s.primitive, [names.get(x, x) for x in s.inputs], s.outputs, s.params, op.place) for s in adding.ops
    )
    return [*_rewritten(shorter), *steps, Op(last.primitive, last.inputs, [op.outputs[result]], last.params, op.place)]


def _rewritten(op: Op) -> list[Op]:
    carries = range(op.params["carries"] if op.primitive is loop else 0)
    if ops := next(filter(None, map(functools.partial(_without_total, op), carries)), None):
        return ops
    return [with_inner_programs(op, list_entries)]


def list_entries(program: Program) -> Program:
    if not any(op.primitive is add_entries for op in program.walk()):
        return program
    build = lambda: Program(program.inputs, [new for op in program.ops for new in _rewritten(op)], program.outputs)
    return program.derive("entries listed", build)
