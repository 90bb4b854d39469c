"""Walks a program, deciding which results are stored, and lowers its loops and branches.

Every buffer is written once, except a loop's carry, which changes only at the end of a trip. So an
unstored element may be read at any later point, and the copies this costs are left to `coalesce`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from pullback.compiler import library_calls, lists, sorting  # noqa: F401  (add to the rules)
from pullback.compiler.ir import Access, Axis, Buffer, Commit, Grow, If, Index, Machine, Repeat, Routine
from pullback.compiler.motion import accumulations, addends
from pullback.compiler.operations import RULES, VIEWS, Rule, lower_elementwise
from pullback.compiler.sums import Sum, as_update
from pullback.compiler.tensors import Tensor, Writer, filled, known, scalar
from pullback.compiler.versions import origins, updates_of
from pullback.core.primitive import Primitive
from pullback.core.program import Atom, Constant, Op, Program, Var
from pullback.core.types import BOOL, INDEX, Type
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import Elementwise, multiply
from pullback.primitives.indexing import gather, scatter_add, scatter_set
from pullback.primitives.shape import take_window, transpose
from pullback.transforms.batching import can_fail
from pullback.transforms.branch import branch
from pullback.transforms.loop import Loop, loop, stack_length
from pullback.transforms.residuals import partition

_MAX_DEPTH = 32  # bounds the recursion of `Tensor.at` and of the emitters
_REORDERED = 1 << 20  # elements
_CHEAP = 2  # a recipe of at most this cost is repeated instead of stored


def _reads(program: Program) -> Counter[Atom]:
    """How many element reads each variable will get, counting those through views."""
    reads: Counter[Atom] = Counter()
    for atom in program.outputs:
        reads[atom] += atom.type.size
    for op in reversed(program.ops):
        for x in op.inputs:
            if op.primitive in VIEWS:
                reads[x] += reads[op.outputs[0]]
            elif isinstance(op.primitive, Elementwise) or op.primitive is gather:
                reads[x] += op.outputs[0].type.size
            else:
                reads[x] += x.type.size * (8 if op.primitive in (contract, loop) else 1)
    return reads


def _lower_program(
    writer: Writer, program: Program, inputs: Sequence[Tensor], accumulating: Collection[Op] = ()
) -> list[Tensor]:
    tensors: dict[Atom, Tensor] = dict(zip(program.inputs, inputs, strict=True))
    reads = _reads(program)
    versions = origins(program)
    updated = {
        versions[var] for op in program.ops if op.primitive not in VIEWS for var in op.outputs if var in versions
    }
    loops = (op for op in program.ops if op.primitive is loop)
    invariants = {x for op in loops for x in Loop(**op.params).operands(op.inputs)[1]}
    terms = addends(program)
    sums: dict[Atom, Sum] = {}

    def tensor(atom: Atom) -> Tensor:
        if atom not in tensors and isinstance(atom, Constant):
            tensors[atom] = known(atom.value)
        return tensors[atom]

    def keeps(op: Op, result: Tensor) -> bool:
        size, wanted = result.type.size, reads[op.outputs[0]]
        if op.primitive in (gather, take_window) and versions.get(op.inputs[0], op.inputs[0]) in updated:
            return True  # read before the update, which can then be in place
        if op.primitive is transpose and op.outputs[0] in invariants:
            return size <= _REORDERED  # so that every trip reads it in order
        repeated = wanted > size and (result.cost > _CHEAP or wanted > 4 * size)
        return result.depth > _MAX_DEPTH or (repeated and result.cost > 0 and op.primitive not in VIEWS)

    for op in program.ops:
        writer.place, out = op.place, op.outputs[0]
        if not sums.keys().isdisjoint(op.inputs):
            a, b = (sums.pop(x) if x in sums else Sum(tensor(x)) for x in op.inputs)
            sums[out] = a.plus(b, writer, out.type)
            if out not in terms:
                tensors[out] = sums.pop(out).stored(writer, out.type)
            continue
        args = [tensor(x) for x in op.inputs]
        if out in terms and out.type.size and (update := as_update(writer, op, args, op in accumulating)):
            sums[out] = update
            continue
        if op.primitive is loop:
            results = _lower_loop(writer, Loop(**op.params), args, [var.type for var in op.outputs])
        elif op.primitive is branch:
            results = _lower_branch(writer, op, args)
        elif op.primitive is stack_length:
            assert args[0].length
            results = [args[0].length]
        elif op.primitive.multiple:
            results = writer.rules[op.primitive](writer, op, *args)
        elif op.outputs[0].type.size == 0:
            results = [filled(op.outputs[0].type.shape, 0, op.outputs[0].type.dtype)]
        else:
            result = writer.rules.get(op.primitive, lower_elementwise)(writer, op, *args)
            if keeps(op, result):
                result = writer.copy(result)
            elif op.primitive is multiply and reads[op.outputs[0]] > result.type.size:
                result = result.converted(result.dtype, always=True)  # every reader must see it rounded, not fused
            results = [result]
        tensors.update(zip(op.outputs, results, strict=True))
    return [tensor(x) for x in program.outputs]


def _lower_loop(writer: Writer, spec: Loop, args: Sequence[Tensor], types: Sequence[Type]) -> list[Tensor]:
    trips, invariants, start, xs = spec.operands(args)
    counted, counter = trips.dtype != BOOL, Axis(spec.length)
    index = Index.of(counter)
    carry = [writer.copy(x) for x in start]
    ys = [writer.allocate(type) for type in spec.results(types)[2]]
    if counted:
        count = control = writer.as_view(trips) if spec.length is None else filled((), spec.length, INDEX)
    else:
        count, control = writer.copy(filled((), 0, INDEX)), writer.copy(trips)
    if spec.length == 0:
        return [count, *carry, *ys]

    def grow(entries: Tensor) -> None:
        writer.statements.extend(Grow(Access(y.buffer, ()), entries.at(())) for y in ys if y.buffer and y.length)

    if counted:
        grow(count)
    with writer.block() as body:
        inputs = [scalar(index.expr()), *invariants, *carry, *(x.entry(index) for x in xs)]
        again, next_carry, entries = spec.results(
            _lower_program(writer, spec.body, inputs, {op for _, op in accumulations(spec)})
        )
        if not counted:
            writer.overwrite(count, scalar(index.plus(1).expr()))
            grow(count)
        for y, entry in zip(ys, entries, strict=True):
            assert y.buffer
            writer.write(y.buffer, entry, lambda rest: (index, *rest))
        updates = list(zip(carry, next_carry, strict=True)) + [(control, again)] * (not counted)
        writer.overwrite_together(updates)
    writer.statements.append(Repeat(counter, control.at(()), body, spec.reverse))
    for y in ys:
        y.length = y.length and count
    return [count, *carry, *ys]


def _lower_branch(writer: Writer, op: Op, args: Sequence[Tensor]) -> list[Tensor]:
    """A result that is an update of an operand starts as a copy of it, like a loop's carry, and changes in place."""
    results, operands = [writer.allocate(var.type) for var in op.outputs], list(args[1:])
    for result, position in updates_of(op).items():
        operands[position] = results[result] = writer.copy(operands[position])
    blocks = []
    for side in ("yes", "no"):
        with writer.block() as block:
            writer.overwrite_together(
                list(zip(results, _lower_program(writer, op.params[side], operands), strict=True))
            )
        blocks.append(block)
    writer.statements.append(If(args[0].at(()), *blocks))
    return results


def _split_off_updates(program: Program, returned: Sequence[Atom], written: Sequence[Atom]) -> tuple[Program, Program]:
    """The program up to its last chance to fail, and the quick steps that then make the `written` values.

    The first gives the `returned` values, followed by the operands of the second.
    """
    early, late, needed_early = [], [], set(returned)
    for op in reversed(program.ops):
        plain = isinstance(op.primitive, Elementwise) or op.primitive in (*VIEWS, gather, scatter_add, scatter_set)
        safe = getattr(op.primitive, "total", False) or (plain and not can_fail(op.primitive, op.outputs[0].type.dtype))
        if safe and needed_early.isdisjoint(op.outputs):
            late.append(op)
        else:
            early.append(op)
            needed_early.update(op.inputs)
    made = {var for op in late for var in op.outputs}
    read = dict.fromkeys([*written, *(x for op in late for x in op.inputs)])
    passed = [x for x in read if isinstance(x, Var) and x not in made]
    return Program(program.inputs, early[::-1], [*returned, *passed]), Program(passed, late[::-1], written)


def lower(
    program: Program, machine: Machine, donated: Mapping[int, int], rules: Mapping[Primitive, Rule] = RULES
) -> Routine:
    """`donated` maps inputs to the outputs that overwrite them."""
    writer = Writer(machine, rules)
    routine = Routine([], [], {}, writer.statements)

    def passed(type: Type, role: str, buffers: list[Buffer]) -> Tensor:
        tensor = writer.allocate(type)
        buffer = (tensor.length or tensor).buffer
        assert buffer
        assert tensor.buffer
        buffer.role = role
        buffers.append(buffer)
        if type.stacked:
            routine.stacks[buffer] = tensor.buffer
        return tensor

    inputs = [passed(type, "input", routine.inputs) for type in program.input_types]
    written = [program.outputs[position] for position in donated.values()]
    returned = [x for position, x in enumerate(program.outputs) if position not in donated.values()]
    main, updates = _split_off_updates(program, returned, written)
    results, operands = partition(_lower_program(writer, main, inputs), len(returned))
    for result in results:
        output = passed(result.type, "output", routine.outputs)
        if result.buffer and result.length and output.length:  # the caller copies a stack from where it is
            routine.stacks[routine.outputs[-1]], output, result = result.buffer, output.length, result.length
        writer.overwrite(output, result)
    if donated:
        operands = [writer.as_view(x) for x in operands]  # a recipe may hold a check
        writer.statements.append(Commit([Access(routine.inputs[position], ()) for position in donated]))
        new_values = _lower_program(writer, updates, operands)
        writer.overwrite_together(list(zip([inputs[position] for position in donated], new_values, strict=True)))
    return routine
