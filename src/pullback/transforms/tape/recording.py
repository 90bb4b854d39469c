"""The tape: reverse mode that is switched on and off, where `grad` and `vjp` wrap a function.

Each trace has its own tape, just above it and below all that start later. So a step that records under `jit`
is differentiated while it is staged, and a compiled call or a loop under `record` is one step.

A variable's handle holds a plain value, which a `Recording` turns into a leaf of the tape when it is read.
"""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from pullback.core.array import Array, Variable
from pullback.core.errors import user_place
from pullback.core.lengths import Varying
from pullback.core.primitive import Params, Primitive, Pullback
from pullback.core.program import Atom, Op, Program, Var
from pullback.core.sparse import ROW_SPARSE, TABLE
from pullback.core.trace import Scope, TapeTracer, Trace, Tracer, thread, untaped
from pullback.core.types import DENSE, Derivative, Type, Value, is_float, stype_of, type_of
from pullback.primitives.elementwise import stop_gradient, where
from pullback.primitives.shape import zeros_like
from pullback.primitives.sparse import store
from pullback.transforms.autodiff.reverse import Node, Source, Step, at_this_line, vjp_flat
from pullback.transforms.tape.leaks import Leak, Leaks, is_differentiable, reentered, upstream


class Leaf(Node):
    """A variable or, if that is None, an array that was recorded outside the trace that this tape belongs to."""

    __slots__ = ("variable",)

    def __init__(self, variable: Variable | None) -> None:
        super().__init__((), None)
        self.variable = variable


def _nothing(cotangent: Any) -> Sequence[Value]:
    return ()


class Tape(Trace):
    """Records steps without a derivative too, such as comparisons, or a symbol would take them for constants."""

    def __init__(self, above: float) -> None:
        super().__init__("record")
        self.level = above + 0.5

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        primals, active = [], []
        sources: list[Source | None] = []
        for x in args:
            source = x.source if type(x) is TapeTracer and x.trace is self else None
            sources.append(source)
            primals.append(x.primal if source else x)
            active.append(source[0].active if source else False)
        out, pullback = derive(primitive, primals, active, params)
        if pullback and thread.staging:
            pullback = at_this_line(pullback)
        step = Step(sources, pullback or _nothing, len(out) if primitive.multiple else None)
        step.primitive, step.params, step.active, step.operands = primitive, params, pullback is not None, primals
        if primitive.linear or pullback is None:
            step.operands = list(map(_kept, primals, sources))
        if not primitive.multiple:
            return TapeTracer(self, out, (step, 0))
        step.outputs = list(map(type_of, out))
        return _results(self, step, out, _reach_of_call(primitive, active, step.outputs, params))


def _kept(operand: Value, source: Source | None) -> Value:
    return type_of(operand) if source and is_float(operand.dtype) else operand


def _results(tape: Tape, step: Step, outs: Sequence[Value], reach: Sequence[int]) -> list[Value]:
    tracers = [TapeTracer(tape, x, (step, position)) for position, x in enumerate(outs)]
    return [x if bits or not step.active else stop_gradient(x) for x, bits in zip(tracers, reach, strict=True)]


def derive(
    primitive: Primitive, args: Sequence[Value], active: Sequence[bool], params: Params
) -> tuple[Any, Pullback | None]:
    """The result and its pullback, which gives None for just those operands that the cotangents do not reach."""
    if True not in active or primitive is stop_gradient:
        return primitive(*args, **params), None
    rules = thread.watch.rules(primitive) if thread.watch else primitive
    out, pullback = rules.vjp(args, active, params) or _transposed_jvp(primitive, args, active, params)
    if primitive.multiple:
        reach = _reach_of_call(primitive, active, list(map(type_of, out)), params)
        return out, functools.partial(_pull_reached, pullback or _nothing, reach) if any(reach) else None
    if not is_float(out.dtype):
        return out, None
    if pullback is None:  # piecewise constant, as `floor` is
        return out, functools.partial(_zeros, list(map(type_of, args)), active)
    return out, pullback


def _zeros(types: Sequence[Type], active: Sequence[bool], cotangent: Value) -> list[Value]:
    return [zeros_like(x) if wanted else None for x, wanted in zip(types, active, strict=True)]


def _transposed_jvp(
    primitive: Primitive, args: Sequence[Value], active: Sequence[bool], params: Params
) -> tuple[Any, Pullback]:
    if primitive.multiple:
        return vjp_flat(lambda *xs: primitive(*xs, **params), args, active)
    (out,), pullback = vjp_flat(lambda *xs: [primitive(*xs, **params)], args, active)
    return out, lambda ct: pullback([ct])


# A compiled call is one step, yet must reach the variables that its operations would, and no others.
# What a value reaches is an integer with one bit for each operand of the call.


def _union(reach: Iterable[int]) -> int:
    return functools.reduce(operator.or_, reach, 0)


def _reach_of_op(op: Op, inputs: Sequence[int]) -> list[int]:
    flags: Sequence[bool] = [op.primitive is not stop_gradient] * len(op.outputs)
    if op.primitive.multiple:
        flags = op.primitive.differentiable([bits != 0 for bits in inputs], op)
    return [_union(inputs) * (flag and is_float(y.type.dtype)) for flag, y in zip(flags, op.outputs, strict=True)]


def _reach_of_program(program: Program, inputs: Sequence[int]) -> list[int]:
    reach: dict[Atom, int] = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        reach.update(zip(op.outputs, _reach_of_op(op, [reach.get(x, 0) for x in op.inputs]), strict=True))
    return [reach.get(y, 0) for y in program.outputs]


def _reach_of_call(primitive: Primitive, active: Sequence[bool], outputs: Sequence[Type], params: Params) -> list[int]:
    inputs = [wanted << position for position, wanted in enumerate(active)]
    program: Program | None = primitive.called(params)
    if program:
        return program.derive(("reach", *active), lambda: _reach_of_program(program, inputs))
    return _reach_of_op(Op(primitive, (), list(map(Var, outputs)), params, user_place()), inputs)


def _pull_reached(pullback: Pullback, reach: Sequence[int], cotangents: Sequence[Derivative]) -> list[Value]:
    reached = _union(bits for bits, ct in zip(reach, cotangents, strict=True) if ct is not None)
    return [ct if reached >> position & 1 else None for position, ct in enumerate(pullback(cotangents))]


_OUTERMOST = Tape(0)


def current_tape() -> Tape:
    trace = thread.trace
    if trace is None:
        return _OUTERMOST
    if not isinstance(trace.tape, Tape):
        trace.tape = Tape(trace.level)
    return trace.tape


def _outside(tape: Tape) -> Scope | None:
    """The current scope, unless it is a mode of this tape, which a new mode replaces."""
    scope = thread.scope
    return scope.parent if isinstance(scope, _Mode) and scope.tape is tape else scope


class _Mode(Scope):
    """Sees every handle, however young."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.parent = tape, _outside(tape)
        self.stamp, self.horizon = self.parent.stamp if self.parent else 0, math.inf


class Recording(_Mode):
    """A block directly inside another shares what that knows. Unless `wary`, it does not look for leaks."""

    def __init__(self, tape: Tape, wary: bool) -> None:
        super().__init__(tape)
        around = thread.scope
        self._around = around if isinstance(around, Recording) and around.tape is tape else None
        # What each variable reads as, for as long as its handle holds that value; and by id, what `lend` was given.
        self.views: dict[Variable, TapeTracer] = self._around.views if self._around else {}
        self.loans: dict[int, tuple[Array, TapeTracer]] = self._around.loans if self._around else {}
        self._leaks: Leaks = self._around._leaks if self._around and wary else Leaks()
        self.recording = None if self._leaks.trails else tape  # after a leak, every read must come here

    def read(self, handle: Array) -> Value:
        value = handle._read_in(self.parent)
        if type(value) is not TapeTracer or value.trace is not self.tape:
            value = self._joined(handle, value)
        return self._leaks.checked(value) if self.recording is None and type(value) is TapeTracer else value

    def _joined(self, handle: Array, value: Value) -> Value:
        variable = handle._get_in(self.parent, "_variable")
        if variable is None:
            if self.loans and (loan := self.loans.get(id(handle))) and loan[1].primal is value:
                return loan[1]
            foreign = self.tape is not _OUTERMOST and handle._get_in(self.parent, "_recorded")
            return TapeTracer(self.tape, value, (Leaf(None), 0)) if foreign else value
        if isinstance(value, Tracer) and value.trace.level > self.tape.level:  # assigned in a transform inside
            return value
        view = self.views.get(variable)
        if view is None or view.primal is not value:
            view = self.views[variable] = TapeTracer(self.tape, value, (Leaf(variable), 0))
        return store(view, TABLE) if stype_of(variable.grad._value) == ROW_SPARSE and handle.stype == DENSE else view

    def write(self, handle: Array, value: Value) -> None:
        if self.tape.owns(value) and (variable := handle._get_in(self.parent, "_variable")):
            self.views[variable], value = value, value.primal
        handle._write_in(self.parent, value)

    def lend(self, handle: Array, value: TapeTracer) -> None:
        """The handle holds a constant, but reads as the recorded value until the block ends or a pass frees it.

        A variable gets its own gradient as well, unless the value was computed from it.
        """
        handle._write_in(self.parent, value.primal)
        variable = handle._get_in(self.parent, "_variable")
        if variable is None:
            self.loans[id(handle)] = handle, value
        elif any(type(node) is Leaf and node.variable is variable for node, _ in upstream([value.source], set())):
            self.views[variable] = value
        else:
            step = Step([None, value.source, (Leaf(variable), 0)], lambda ct: [None, ct, ct])
            step.primitive, step.params, step.operands = where, {}, [np.True_, type_of(value), type_of(value)]
            self.views[variable] = TapeTracer(self.tape, value.primal, (step, 0))

    def note_conversion(self, value: TapeTracer) -> None:
        if value.trace is not self.tape:
            super().note_conversion(value)
        elif is_differentiable(value):
            self._leaks.follow((value.source,), sys._getframe(2))
            block: Recording | None = self
            while block and self._leaks.trails:
                block.recording, block = None, block._around

    def note_cut(self, twin: Array, value: TapeTracer, who: str) -> None:
        if value.trace is not self.tape:
            super().note_cut(twin, value, who)
        elif is_differentiable(value) and (variable := twin._variable):
            cause = f"{who} made a new variable from a recorded array, which gets no gradient through it"
            remedy = "Use the array itself, or x.copy(). If the two are to be independent, copy under autograd.pause()."
            leaf = TapeTracer(self.tape, twin._value, (Leaf(variable), 0))
            self.views[variable] = reentered(leaf, Leak((value.source,), cause, remedy, user_place()))


class _Pause(_Mode):
    """A staged body cannot tell the tape from any other derivative, so a pause stops all that enclose it."""

    def read(self, handle: Array) -> Value:
        value = untaped(handle._read_in(self.parent))
        enclosing = isinstance(value, Tracer) and value.trace.level < self.tape.level
        stopped = enclosing or isinstance(value, Varying)  # whose elements are yet to be read from recorded values
        return stop_gradient(value) if stopped and is_float(value.dtype) else value


@contextmanager
def switched(scope: Scope | None, tapes: tuple[Trace, ...], training: bool) -> Iterator[None]:
    before = thread.scope, thread.tapes, thread.training
    try:
        thread.scope, thread.tapes, thread.training = scope, tapes, training
        yield
    finally:
        thread.scope, thread.tapes, thread.training = before


def recording(training: bool, wary: bool = True) -> AbstractContextManager[None]:
    tape = current_tape()
    return switched(Recording(tape, wary), (*thread.tapes, tape), training)


def paused(training: bool) -> AbstractContextManager[None]:
    tape = current_tape()
    return switched(_outside(tape) if tape is _OUTERMOST else _Pause(tape), (), training)


def switch_recording(on: bool) -> None:
    """Outside all transforms: until the next switch, or the end of the block that this is in."""
    if on != bool(thread.tapes):
        thread.scope = Recording(_OUTERMOST, wary=True) if on else _outside(_OUTERMOST)
        thread.tapes = (_OUTERMOST,) if on else ()


def unrecorded(training: bool) -> AbstractContextManager[None]:
    """For a backward pass, which enclosing transforms and their tapes still differentiate."""
    tape = current_tape()
    return switched(_outside(tape), tuple(other for other in thread.tapes if other is not tape), training)
