"""Finds the operations of a right-hand side that have a jump or a kink.

Each is a *switch*. It has a *level*, which is constant on either side, and a *mark*, which has another smooth formula
on each side, as a maximum has. The difference of those formulas, the *gap*, has a fixed value wherever the level
changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.core.program import Atom, Constant, Op, Program
from pullback.core.staging import stage_closed
from pullback.core.types import FLOAT64, Value
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import parts
from pullback.primitives.elementwise import absolute, cast, less, stop_gradient, where
from pullback.primitives.indexing import gather
from pullback.primitives.reduction import argmax, argmin, record_holders
from pullback.primitives.shape import broadcast_to, concatenate, kept, reduce_sum, reshape_to
from pullback.primitives.sorting import argsort
from pullback.primitives.windows import tap_axes
from pullback.scipy.integrate.values import finite_or_zero
from pullback.transforms.control_flow.branch import branch, run_branch
from pullback.transforms.control_flow.loop import Loop, Values, loop

Switch = tuple[Value, Value]  # a level and a mark, which is NaN if it is not known
_UNKNOWN = np.float64(math.nan)


def _threshold(level: Value, x: Value) -> Switch:
    """For a level that changes at fixed values of `x`."""
    return level, stop_gradient(cast(level, x.dtype)) * x


def _at_zero(x: Value) -> Switch:
    return _threshold(less(x, 0), x)


def _in_table(found: Value, table: Value, x: Value, side: str) -> Switch:
    last = table.shape[0] - 1
    below, above = (x - gather(table, ops.minimum(ops.maximum(found - k, 0), last)) for k in (1, 0))
    return _threshold(found, where(less(absolute(below), absolute(above)), below, above))


def _extreme(out: Value, x: Value, axes: tuple[int, ...]) -> Switch:
    """Elements that tie share the derivative, so each set of them has its own level. Whole numbers add exactly."""
    labels = np.random.default_rng(0).integers(1, 2**30, x.shape).astype(FLOAT64)
    return reduce_sum(where(ops.equal(x, reshape_to(out, kept(x.shape, axes))), labels, 0), axes=axes), out


# By the name of a primitive on real numbers: from its result, its operands and its parameters to its switch.
_KINDS: dict[str, Callable[..., Switch]] = {
    "less less_equal": lambda out, a, b: _threshold(out, a - b),
    "sign floor ceil trunc rint convert": lambda out, x, **_: _threshold(out, x),
    "floor_divide remainder": lambda out, a, b: _threshold(ops.floor_divide(a, b), a / b),
    "copysign": lambda out, x, sign: _at_zero(sign),
    "atan2": lambda out, y, x: _at_zero(y),
    "search": _in_table,
    "maximum minimum": lambda out, a, b: (ops.sign(a - b), out),
    "absolute relu": lambda out, x: (ops.sign(x), out),
    "max min": _extreme,
    "window_max": lambda out, x, rank: _extreme(out, x, tap_axes(x, rank)),
    "cummax cummin": lambda out, x, axis: (record_holders(out, x, axis), out),
    "sort": lambda out, x: (argsort(x), out),
    "argmax argmin argsort": lambda out, x, **_: (out, _UNKNOWN),
}
_BRANCH_CUTS: dict[str, Callable[..., Switch]] = {  # the same, on complex numbers
    "sqrt power log log2 log10 log1p asin acos acosh atanh": lambda out, z, *_: _at_zero(parts(z)[1]),
    "atan asinh": lambda out, z: _at_zero(parts(z)[0]),
}
_SWITCHES = {
    (name, kind): find
    for kind, table in (("f", _KINDS), ("c", _BRANCH_CUTS))
    for names, find in table.items()
    for name in names.split()
}


def _switch_of(op: Op) -> Callable[..., Switch] | None:
    if op.primitive.name == "convert" and op.outputs[0].type.dtype.kind not in "iu":
        return None
    if not op.inputs or any(x.type.stacked or not math.prod(x.type.shape) for x in op.inputs):
        return None
    return _SWITCHES.get((op.primitive.name, op.inputs[0].type.dtype.kind))


def has_switches(op: Op) -> bool:
    return any(map(_switch_of, Program([], [op], []).walk()))


def has_unknown_mark(op: Op) -> bool:
    return op.primitive in (argmax, argmin, argsort) or (op.primitive is loop and op.params["length"] is None)


def _joined(switches: Sequence[Switch]) -> Values:
    """A vector of all the levels, and one of the marks."""

    def flat(x: Value, like: Value) -> Value:
        return reshape_to(broadcast_to(cast(x, FLOAT64), like.shape), (math.prod(like.shape),))

    if not switches:
        return [np.zeros(0), np.zeros(0)]
    return [concatenate(*(flat(switch[k], switch[0]) for switch in switches), axis=0) for k in range(2)]


def watched(program: Program) -> Program:
    """The program, with its levels and its marks as two more results. A cause comes before its effects."""

    def run(*args: Value) -> Values:
        values: dict[Atom, Value] = dict(zip(program.inputs, args, strict=True))
        unstopped: dict[Atom, Value] = {}  # `searchsorted` stops the derivatives that its mark needs
        read = lambda x: x.value if isinstance(x, Constant) else values[x]
        switches: list[Switch] = []
        for op in program.ops:
            operands = list(map(read, op.inputs))
            if op.primitive is stop_gradient:
                unstopped[op.outputs[0]] = operands[0]
            outs = _inside(op, operands) if has_switches(op) else None
            if outs is None:
                outs = Program(op.inputs, [op], op.outputs)(*operands)  # type: ignore[arg-type]
            else:
                switches.append((outs[-2], outs[-1]))
            if find := _switch_of(op):
                given = map(unstopped.get, op.inputs, operands) if op.primitive.name == "search" else operands
                switches.append(find(outs[0], *given, **op.params))
            values.update(zip(op.outputs, outs, strict=False))
        return [*map(read, program.outputs), *_joined(switches)]

    return program.derive("watched", lambda: stage_closed(run, program.input_types))


def _inside(op: Op, operands: Values) -> Values | None:
    """The results of a call, a branch or a loop, followed by the levels and the marks within it."""
    if (called := op.primitive.called(op.params)) is not None:
        return watched(called)(*operands)
    if op.primitive is loop:
        return _inside_loop(Loop(**op.params), operands)
    if op.primitive is not branch:
        return None
    sides = [watched(op.params[name]) for name in ("yes", "no")]

    def take(chosen: int) -> Values:
        *outs, levels, marks = sides[chosen](*operands[1:])
        both: list[Switch] = [(np.zeros(side.output_types[-1].shape),) * 2 for side in sides]
        both[chosen] = levels, marks
        return [*outs, *_joined(both)]

    return run_branch(operands[0], lambda: take(0), lambda: take(1))


def _inside_loop(spec: Loop, operands: Values) -> Values:
    """If the number of trips varies, there is only one level for them all."""
    (trips, invariants, carry, xs), body = spec.operands(operands), watched(spec.body)

    def trip(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
        *outs, levels, marks = body(index, *invariants, *carry[1:], *entries)
        again, following, ys = spec.results(outs)
        total = carry[0] + 1 + reduce_sum(finite_or_zero(levels), axes=(0,))
        return again, [total, *following], [*ys, levels, marks]

    count, (total, *final), (*ys, levels, marks) = spec.run(trip, trips, [np.float64(0), *carry], xs)
    return [count, *final, *ys, *((total, _UNKNOWN) if spec.length is None else (levels, marks))]
