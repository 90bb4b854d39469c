"""Lowers loops, branches and the loops of a `vmap` whose lanes run apart."""

from __future__ import annotations

from pullback.compiler.ir import Axis, If, Index, Lanes, Repeat
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.programs import lower_program
from pullback.compiler.lower.shelves import room_on
from pullback.compiler.lower.sums import accumulations
from pullback.compiler.lower.tensors import Tensor, Writer, filled, scalar
from pullback.compiler.lower.versions import cycles, reads_first, updates_of
from pullback.core.program import Op
from pullback.core.types import BOOL, INDEX, Type
from pullback.transforms.control_flow.branch import branch
from pullback.transforms.control_flow.loop import Loop, loop, stack_length
from pullback.transforms.control_flow.ragged import each_lane


@lowers(stack_length)
def _stack_length(writer: Writer, op: Op, stack: Tensor) -> list[Tensor]:
    assert stack.length
    return [stack.length]


@lowers(loop)
def _loop(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    spec = Loop(**op.params)
    trips, invariants, start, xs = spec.operands(args)
    counted, counter = trips.dtype != BOOL, Axis(spec.length)
    index = Index.of(counter)
    carry = [writer.copy(x) for x in start]
    ys = [
        room_on(writer, writer.destinations[var]) if var in writer.destinations else writer.allocate(var.type)
        for var in spec.results(op.outputs).ys
    ]
    if counted:
        count = control = writer.as_view(trips) if spec.length is None else filled((), spec.length, INDEX)
    else:
        count, control = writer.copy(filled((), 0, INDEX)), writer.copy(trips)
    if spec.length == 0:
        return [count, *carry, *ys]

    def grow(entries: Tensor) -> None:
        for y in ys:
            if y.length:
                writer.grow(y, entries)

    if counted:
        grow(count)
    with writer.inside(Repeat(counter, control.at(()), [], spec.reverse)):
        inputs = [scalar(index.expr()), *invariants, *carry, *(x.entry(index) for x in xs)]
        totals = {term for _, term in accumulations(spec)}
        outer, writer.invariants = writer.invariants, invariants
        again, next_carry, entries = spec.results(lower_program(writer, reads_first(spec.body), inputs, totals))
        writer.invariants = outer
        if not counted:
            writer.overwrite(count, scalar(index.plus(1).expr()))
            grow(count)
        for y, entry in zip(ys, entries, strict=True):
            writer.write_entry(y, index, entry)
        updates = list(zip(carry, next_carry, strict=True)) + [(control, again)] * (not counted)
        before, after = spec.operands(spec.body.inputs).carry, spec.results(spec.body.outputs).carry
        writer.overwrite_swapping(updates, cycles(spec.body, dict(enumerate(before)), after))
    for y in ys:
        y.length = y.length and count
    return [count, *carry, *ys]


@lowers(branch)
def _branch(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    """A result that is an update of an operand starts as a copy of it, like a loop's carry, and changes in place."""
    results, operands = [writer.allocate(var.type) for var in op.outputs], list(args[1:])
    for result, position in updates_of(op).items():
        operands[position] = results[result] = writer.copy(operands[position])
    writer.statements.append(statement := If(args[0].at(()), [], []))
    for side, block in zip(("yes", "no"), statement.blocks, strict=True):
        with writer.block(block):
            program = op.params[side]
            outs = lower_program(writer, reads_first(program), operands, in_branch=True)
            before = {result: program.inputs[position] for result, position in updates_of(op).items()}
            writer.overwrite_swapping(list(zip(results, outs, strict=True)), cycles(program, before, program.outputs))
    return results


def _in_lane(x: Tensor, lane: Index) -> Tensor:
    if not x.length:
        return x.entry(lane)
    stack = Tensor(x.type._replace(shape=x.shape[1:]), lambda at: x.at((at[0], lane, *at[1:])))
    stack.length = x.length.entry(lane)
    return stack


@lowers(each_lane)
def _each_lane(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    """A stack with lanes has a length for each, so it can pass only from one such operation to another."""
    axis = Axis(op.outputs[0].type.shape[0])
    inputs = [_in_lane(x, Index.of(axis)) if own else x for x, own in zip(args, op.params["batched"], strict=True)]

    def gathered(y: Tensor) -> Tensor:
        whole = writer.allocate(Type((axis.length, *y.shape), y.dtype))
        writer.write_entry(whole, Index.of(axis), y)
        return whole

    writer.lanes.append(axis)
    with writer.inside(Lanes(axis, [])):
        outs = lower_program(writer, op.params["body"], inputs)
        outs = [writer.copy(y) if y.length and y in inputs else y for y in outs]
        results = [gathered(y.length or y) for y in outs]
    writer.lanes.pop()
    return [writer.stack_in(y.buffer, x) if y.length and y.buffer else x for y, x in zip(outs, results, strict=True)]
