"""From a user's functions and options to a solve. The functions are traced once, whatever the method."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.program import Program
from pullback.core.sequences import partition
from pullback.core.staging import stage
from pullback.core.trace import Tracer, thread
from pullback.core.types import (
    FLOAT64,
    DType,
    Type,
    Value,
    accumulator,
    finfo,
    is_complex,
    is_float,
    real_dtype,
    type_of,
)
from pullback.numpy.arguments import known
from pullback.numpy.conversion import read
from pullback.primitives.checks import Refusal, require
from pullback.primitives.complex_numbers import compose, deinterleave, interleave, parts, require_real
from pullback.primitives.elementwise import cast, less, less_equal, maximum, stop_gradient, where
from pullback.primitives.shape import broadcast_to, reshape_to
from pullback.scipy.arguments import advice_on_tracing
from pullback.scipy.integrate.control import Inputs, Path, Problem
from pullback.scipy.integrate.curve import Curve
from pullback.scipy.integrate.methods import METHODS
from pullback.scipy.integrate.moduli import with_plain_moduli
from pullback.scipy.integrate.trajectory import Solve, integrate
from pullback.scipy.integrate.values import rows_of
from pullback.transforms.control_flow.loop import Values
from pullback.transforms.control_flow.outside_jit import has_custom_rules, structure, with_data_as_inputs
from pullback.transforms.random_state import Split

Function = Callable[[Array, Array], Any]

_KEPT = 32  # problems, with their compiled code


class Event(NamedTuple):
    function: Function
    direction: int
    limit: float


def checked(x: Value, holds: Value, cause: str, remedy: str = "") -> Value:
    """`x`, if that holds everywhere. Otherwise this raises, or compiled code does when it computes `x`."""
    refusal = Refusal(ValueError, cause, remedy)
    if (verdict := known(holds)) is None:
        return where(require(holds, refusal=refusal)[0], x, math.nan)
    if not verdict.all():
        raise refusal.at(None)
    return x


def as_times(x: Any) -> Value:
    return cast(require_real(read(x), "a time"), FLOAT64)


def as_state(y0: Any) -> Value:
    y = read(y0)
    return cast(y, accumulator(y.dtype) if is_float(y.dtype) else FLOAT64)


def as_real(y: Value) -> Value:
    """The solver sees each complex number of a state as two real ones."""
    return reshape_to(interleave(*parts(y)), (2 * y.shape[0],)) if is_complex(y.dtype) else y


def from_real(y: Value, dtype: DType) -> Value:
    return compose(*deinterleave(reshape_to(y, (*y.shape[:-1], y.shape[-1] // 2, 2)))) if is_complex(dtype) else y


def tolerances(who: str, rtol: Any, atol: Any, y0: Value, warns: bool = True) -> tuple[Value, Value]:
    """As wide as the real state, or single numbers. `rtol` is raised to what the dtype can give."""
    found, dtype = [], real_dtype(y0.dtype)
    for name, given in (("rtol", rtol), ("atol", atol)):
        x = stop_gradient(cast(read(given), dtype))
        if x.shape not in ((), y0.shape):
            raise error(
                ValueError, f"{who}: `{name}` has wrong shape {x.shape}", "Give a number, or one for each state."
            )
        found.append(reshape_to(interleave(x, x), (2 * x.shape[0],)) if x.shape and is_complex(y0.dtype) else x)
    least = 100 * float(finfo(dtype).eps)
    if warns and (value := known(found[0])) is not None and (value < least).any():
        message = f"{who}: At least one element of `rtol` is too small for {dtype}. It is raised to {least:.3g}."
        warnings.warn_explicit(message, UserWarning, *user_place())
    return maximum(found[0], least), checked(found[1], less_equal(0, found[1]), f"{who}: `atol` must be positive")


def _traced(who: str, fun: Function, events: Sequence[Event], y0: Value) -> tuple[Program, Values]:
    """The program from `(t, *operands, y)` to the slope and the events' values, and those operands."""
    split = Split(who, "The right-hand side and the events must only return their values.")

    def both(t: Value, y: Value) -> Values:
        def call(function: Function) -> Value:
            return read(function(Array(cast(t, y.dtype)), Array(from_real(y, y0.dtype))))

        with split.scope(np.int64(0)):
            slope, values = call(fun), [require_real(call(event.function), "an event") for event in events]
        if is_complex(slope.dtype) and not is_complex(y0.dtype):
            raise error(TypeError, f"{who}: the right-hand side is complex, but `y0` is real", "Give a complex `y0`.")
        if (size := math.prod(slope.shape)) not in (1, *y0.shape) or max(slope.shape, default=size) < size:
            cause = f"{who}: the right-hand side has the shape {slope.shape}, but the state has {y0.shape}"
            raise error(ValueError, cause, "Return one rate for each element of the state.")
        if any(math.prod(x.shape) != 1 for x in values):
            raise error(ValueError, f"{who}: an event must return one number", "Give a list of events for several.")
        slope = broadcast_to(reshape_to(cast(slope, y0.dtype), (size,)), y0.shape)
        values = [reshape_to(cast(x, FLOAT64), ()) for x in values]
        return [as_real(slope), rows_of(values) if values else np.zeros(0)]

    with advice_on_tracing(), split:
        program, captured = stage(both, [Type((), FLOAT64), type_of(as_real(y0))], f"the functions of {who}")
    split.closure.refuse_mixing([y0, *captured])
    outer, (t, y) = partition(program.inputs, len(captured))
    program, data = Program([t, *outer, y], program.ops, program.outputs), list[Value]()
    if not thread.staging:
        program, data = with_data_as_inputs(program, _may_change)
    return program, [*data, *captured]


def _may_change(x: Value) -> bool:
    """Whether the next call may well have another value here. Indices and mostly empty arrays make the pattern."""
    return not isinstance(x, Tracer) and is_float(x.dtype) and 2 * np.count_nonzero(x) >= x.size


@dataclass(frozen=True)
class _Request:
    """Equal to another if their solves can share programs."""

    key: Hashable
    method: str
    events: tuple[tuple[int, float], ...]
    keeps_pieces: bool
    types: tuple[Type, ...]
    program: Program = field(compare=False)


@functools.lru_cache(_KEPT)
def _solve_for(request: _Request) -> Solve:
    program = with_plain_moduli(request.program)
    rates, events = (program.extract(program.inputs, [x]) for x in program.outputs)
    events = events if request.events else Program(program.inputs, [], program.outputs[1:])
    directions, limits = tuple(way for way, _ in request.events), tuple(limit for _, limit in request.events)
    problem = Problem(METHODS[request.method](rates), events, directions, limits, request.keeps_pieces)
    return Solve(problem, request.types)


class Solved(NamedTuple):
    curve: Curve
    y0: Value  # as the solver sees it

    def counts(self) -> tuple[Value, Value, Value]:
        """Of evaluations, Jacobians and factorisations."""
        evaluations, jacobians, factorisations = (
            self.curve.path.attempts * cost for cost in self.curve.problem.method.costs
        )
        return evaluations + 2, jacobians, factorisations


def solved(
    who: str, method: str, fun: Function, events: Sequence[Event], given: Inputs, keeps_pieces: bool = True
) -> Solved:
    program, operands = _traced(who, fun, events, given.y0)
    given = Inputs(given.t0, as_real(given.y0), *map(stop_gradient, given[2:]))
    args, settings = [*given, *operands], tuple(event[1:] for event in events)
    key = None if has_custom_rules(program) else (structure(program), user_place())
    request = _Request(key, method, settings, keeps_pieces, tuple(map(type_of, args)), program)
    solve = (_solve_for.__wrapped__ if key is None else _solve_for)(request)
    sense = where(less(given.end, given.t0), np.float64(-1), np.float64(1))
    return Solved(Curve(Path(*integrate(solve, args)), given.t0, sense, solve.problem, operands), given.y0)
