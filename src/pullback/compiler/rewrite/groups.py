"""Takes the many lanes of a search under `vmap` in small groups, each of which runs to its own end.

In lock step, every lane waits for the slowest of all, in the outer loop and again in each inner one, and each trip
passes through the state of all lanes. A group waits only for its own lanes, and its state stays in the cache. The
groups are the trips of a counted loop, which `loops/trips` gives to the threads.
"""

from __future__ import annotations

import numpy as np

from pullback.core.primitive import Work
from pullback.core.program import Op, Program
from pullback.core.sequences import pick, spread
from pullback.core.staging import stage_closed
from pullback.core.types import BOOL, Value
from pullback.primitives.shape import concatenate, reshape_to, slice_axis
from pullback.transforms.control_flow.call import shared_call
from pullback.transforms.control_flow.loop import Values, loop, run_loop
from pullback.transforms.control_flow.ragged import each_lane

_GROUP = 16  # lanes
_FEWEST_GROUPS = 16
_MOST_STEPS = 2000  # operations in a lane, so that `loops/trips` still looks at the loop
_MOST_ELEMENTS = 4096  # in an array of one lane, so that those of a group stay in the cache


def _is_search(op: Op) -> bool:
    return op.primitive is loop and op.inputs[0].type.dtype == BOOL


def _suits(op: Op) -> bool:
    """Whether it has one search inside another, and nothing that would keep the groups from the threads."""
    if op.primitive is not each_lane or op.outputs[0].type.shape[0] < _GROUP * _FEWEST_GROUPS:
        return False
    steps = list(op.params["body"].walk())
    types = [x.type for step in steps for x in (*step.inputs, *step.outputs)]
    large = len(steps) > _MOST_STEPS or any(x.stacked or x.size > _MOST_ELEMENTS for x in types)
    fails = any(step.can_fail for step in steps if step.primitive.work is not Work.PROGRAM)
    calls_out = any(step.primitive.work is Work.FACTORISATION for step in steps)
    nested = any(_is_search(step) and any(map(_is_search, step.params["body"].walk())) for step in steps)
    return nested and not (large or fails or calls_out)


def _in_groups(op: Op) -> Op:
    batched, lanes = op.params["batched"], op.outputs[0].type.shape[0]
    groups, spare = -(-lanes // _GROUP), -lanes % _GROUP

    def cut(x: Value) -> Value:
        """The last group is filled up with the first lanes again."""
        whole = concatenate(x, slice_axis(x, 0, 0, spare), axis=0) if spare else x
        return reshape_to(whole, (groups, _GROUP, *x.shape[1:]))

    def run(*args: Value) -> Values:
        def step(index: Value, carry: Values, own: Values) -> tuple[Value, Values, Values]:
            operands = (x if y is None else y for x, y in zip(args, spread(own, batched), strict=True))
            return np.True_, [], each_lane(*operands, **op.params)

        ys = run_loop(step, np.int64(groups), [], list(map(cut, pick(args, batched))), groups).ys
        return [slice_axis(reshape_to(y, (lanes + spare, *y.shape[2:])), 0, 0, lanes) for y in ys]

    program = stage_closed(run, [x.type for x in op.inputs])
    return Op(shared_call, op.inputs, op.outputs, {"program": program}, op.place)


def group_lanes(program: Program) -> Program:
    ops = [_in_groups(op) if _suits(op) else op for op in program.ops]
    return program if ops == program.ops else Program(program.inputs, ops, program.outputs)
