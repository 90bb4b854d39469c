"""Makes a whole program a `Routine`: its inputs, its outputs, and the updates in place that follow a `Commit`."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence

from pullback.compiler.ir import Access, Buffer, Commit, Machine, Routine

# These imports add to the rules.
from pullback.compiler.lower import callbacks, control_flow, fourier, lapack, lists, scatters, small_matrices, sorting  # noqa: F401
from pullback.compiler.lower.operations import RULES, Rule, lowers
from pullback.compiler.lower.programs import lower_program
from pullback.compiler.lower.tensors import Tensor, Writer
from pullback.core.primitive import Primitive, Work
from pullback.core.program import Atom, Op, Program, Var
from pullback.core.sequences import partition
from pullback.core.types import Type
from pullback.transforms.control_flow.call import shared_call

_CPU_RULES = ChainMap(small_matrices.RULES, RULES)


def _split_off_updates(program: Program, returned: Sequence[Atom], written: Sequence[Atom]) -> tuple[Program, Program]:
    """The program up to its last chance to fail, and the quick steps that then make the `written` values.

    The first gives the `returned` values, followed by the operands of the second.
    """
    early, late, needed_early = [], [], set(returned)
    for op in reversed(program.ops):
        quick = op.primitive.work in (Work.VIEW, Work.ELEMENTWISE, Work.INDEXED)
        if quick and not op.can_fail and needed_early.isdisjoint(op.outputs):
            late.append(op)
        else:
            early.append(op)
            needed_early.update(op.inputs)
    made = {var for op in late for var in op.outputs}
    read = dict.fromkeys([*written, *(x for op in late for x in op.inputs)])
    passed = [x for x in read if isinstance(x, Var) and x not in made]
    return Program(program.inputs, early[::-1], [*returned, *passed]), Program(passed, late[::-1], written)


def lower(
    program: Program,
    machine: Machine,
    donated: Mapping[int, int],
    rules: Mapping[Primitive | str, Rule] = _CPU_RULES,
    swaps: bool = False,
) -> Routine:
    """`donated` maps inputs to the outputs that overwrite them. `swaps` allows `Swap` statements."""
    return _routine(Writer(machine, rules, swaps), program, donated)


@lowers(shared_call)
def _call(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    program: Program = op.params["program"]
    if program not in writer.routines:
        inner = Writer(writer.machine, writer.rules, writer.swaps)
        inner.routines = writer.routines
        writer.routines[program] = _routine(inner, program, {})
    return writer.invoke(writer.routines[program], args, [var.type for var in op.outputs])


def _routine(writer: Writer, program: Program, donated: Mapping[int, int]) -> Routine:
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
    results, operands = partition(lower_program(writer, main, inputs), len(returned))
    for result in results:
        output = passed(result.type, "output", routine.outputs)
        if result.buffer and result.length and output.length:  # the caller copies a stack from where it is
            routine.stacks[routine.outputs[-1]], output, result = result.buffer, output.length, result.length
        writer.overwrite(output, result)
    if donated:
        operands = [writer.as_view(x) for x in operands]  # a recipe may hold a check
        writer.statements.append(Commit([Access(routine.inputs[position], ()) for position in donated]))
        new_values = lower_program(writer, updates, operands)
        writer.overwrite_together(list(zip([inputs[position] for position in donated], new_values, strict=True)))
    return routine
