"""The primitive that solves an initial value problem, and its rules.

    *Path = integrate(*Inputs, *operands, solve=..., probes=...)

A rule solves again with further probes, so that the steps suit its derivative. It then differentiates those steps,
whose ends stay where they are, from the states that the solve has kept. The rule of a further derivative meets the
primitive again, and adds probes for the second order. So a value under `grad` may differ within the tolerance.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from pullback.core.native_code import run_native
from pullback.core.primitive import Params, Primitive, Pullback
from pullback.core.program import Op, Program
from pullback.core.sequences import partition, pick, spread
from pullback.core.staging import stage_closed
from pullback.core.trace import TapeTracer, Tracer, thread
from pullback.core.types import Derivative, FlatFunction, Type, Value, type_of
from pullback.primitives.elementwise import add_terms, bitwise_and, bitwise_or, cast, equal, not_equal, where
from pullback.primitives.kinds import HoldsPrograms
from pullback.primitives.shape import batch_size, concatenate, move_axis, reduce_sum, reshape_to
from pullback.scipy.integrate.control import FAILED, Inputs, Path, Probes, Problem, search
from pullback.scipy.integrate.methods import Method
from pullback.scipy.integrate.values import row
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.loop import Values, run_loop

_FIXED = len(Inputs._fields)
_STACKS = 4  # the last fields of a `Path`


def advance(method: Method, start: Value, end: Value, y: Value, operands: Sequence[Value]) -> Values:
    """The state at the end of an accepted step, and the step's entry in `Path.pieces`."""
    step = method.step(start, end - start, y, method.slope(start, y, operands), list(operands))
    y_end = method.switches.shifted(start, end, y, step.y, list(operands))
    return [y_end, concatenate(reshape_to(y, (1, *y.shape)), step.piece, axis=0)]


def spoiled(x: Value, condition: Value) -> Value:
    """NaN where the condition holds, and so is its derivative."""
    return x * cast(where(condition, np.float64(math.nan), 1), x.dtype)


def _moving(args: Sequence[Any]) -> list[Any]:
    """Of the primitive's operands, those with derivatives: `t0`, `y0` and the operands of the rates."""
    return [*args[:2], *args[_FIXED:]]


class Solve:
    """The search and the derivatives of a problem, as programs that are staged once.

    The derivatives take the primitive's operands, a `Path`, and then the tangents, or the cotangent of the pieces.
    """

    __slots__ = ("__programs", "problem", "types")  # `jit` does not search behind two underscores

    def __init__(self, problem: Problem, types: Sequence[Type]) -> None:
        self.problem, self.types = problem, types
        self.__programs: dict[Hashable, Any] = {}

    def kept(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if key not in self.__programs:
            self.__programs[key] = build()
        return self.__programs[key]

    def search(self, probes: Probes) -> Program:
        program: Program = self.kept(probes, lambda: stage_closed(self._search(probes), self.types))
        return program

    def tangent(self, active: tuple[bool, ...]) -> Program:
        return self._rule(("jvp", active), self._tangent(active), pick(self.types, active))

    def pullback(self, active: tuple[bool, ...]) -> Program:
        return self._rule(("vjp", active), self._pullback(active), self._path_types()[-1:])

    def _rule(self, key: Hashable, function: FlatFunction, last: Sequence[Type]) -> Program:
        program: Program = self.kept(
            key, lambda: silenced(stage_closed(function, [*self.types, *self._path_types(), *last]))
        )
        return program

    def _path_types(self) -> list[Type]:
        return self.search(()).output_types

    def _search(self, probes: Probes) -> FlatFunction:
        return functools.partial(search, self.problem, probes)

    def _step(self, index: Value, start: Value, end: Value) -> FlatFunction:
        """As a function of what is `_moving`. Step 0 has no length, but its start moves with `t0`."""
        return lambda t0, y, *operands: advance(
            self.problem.method, where(equal(index, 0), t0, start), end, y, operands
        )

    def _tangent(self, active: Sequence[bool]) -> FlatFunction:
        def run(*values: Value) -> Values:
            args, outs, tangents = partition(values, len(active), len(Path._fields))
            (t0, y0, *operands), (dt0, dy0, *d_operands) = _moving(args), _moving(spread(tangents, active))
            path = Path(*outs)

            def step(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
                point = [t0, row(entries[2], 0), *operands]
                outs, d_outs = jvp_flat(self._step(index, *entries[:2]), point, [dt0, *carry, *d_operands])
                dy, d_piece = map(or_zeros, d_outs, outs)
                return np.True_, [dy], [spoiled(d_piece, equal(path.status, FAILED))]

            return run_loop(step, path.count, [or_zeros(dy0, y0)], [path.starts, path.ends, path.pieces], None).ys

        return run

    def _pullback(self, active: Sequence[bool]) -> FlatFunction:
        """A failed solve gives NaN, unless nothing of it was used: a masked lane must not spoil the rest."""

        def run(*values: Value) -> Values:
            args, outs, (ct_pieces,) = partition(values, len(active), len(Path._fields))
            (t0, _, *operands), (by_t0, _, *by_operands), path = _moving(args), _moving(active), Path(*outs)
            wanted = [by_t0, True, *by_operands]

            def step(index: Value, totals: Values, entries: Values) -> tuple[Value, Values, Values]:
                start, end, piece, ct_piece = entries
                pull = vjp_flat(self._step(index, start, end), [t0, row(piece, 0), *operands], wanted)[1]
                terms = list(map(or_zeros, pick(pull([totals[by_t0], ct_piece]), wanted), totals))
                return np.True_, [new if k == by_t0 else add_terms(totals[k], new) for k, new in enumerate(terms)], []

            def note_use(index: Value, used: Values, entries: Values) -> tuple[Value, Values, Values]:
                return np.True_, [bitwise_or(used[0], reduce_sum(not_equal(entries[0], 0), axes=(0, 1)))], []

            start = [or_zeros(None, x) for x in pick(_moving(args), wanted)]
            entries = [path.starts, path.ends, path.pieces, ct_pieces]
            totals = run_loop(step, path.count, start, entries, None, True).carry
            failed = equal(path.status, FAILED)
            (used,) = run_loop(note_use, where(failed, path.count, 0), [np.False_], [ct_pieces], None).carry
            totals = [where(failed, where(used, spoiled(x, bitwise_and(failed, used)), 0), x) for x in totals]
            return pick(spread(totals, wanted), _moving(active))

        return run


class _InLanes(Solve):
    """Each lane has steps of its own. They go in lock step, so their stacks are as long as the longest."""

    __slots__ = ("_batched", "_lane", "_size")

    def __init__(self, lane: Solve, batched: Sequence[bool], size: int) -> None:
        types = [x._replace(shape=(size, *x.shape)) if flag else x for x, flag in zip(lane.types, batched, strict=True)]
        super().__init__(lane.problem, types)
        self._lane, self._batched, self._size = lane, batched, size

    def _for_all(self, program: Program, others: Sequence[bool], *values: Value) -> Values:
        return with_lanes(*batch_flat(program, values, [*self._batched, *others]), self._size)

    def _search(self, probes: Probes) -> FlatFunction:
        return lambda *values: self._for_all(self._lane.search(probes), [], *values)

    def _tangent(self, active: Sequence[bool]) -> FlatFunction:
        others = [*[True] * len(Path._fields), *pick(self._batched, active)]
        return lambda *values: self._for_all(self._lane.tangent(tuple(active)), others, *values)

    def _pullback(self, active: Sequence[bool]) -> FlatFunction:
        def run(*values: Value) -> Values:
            each = self._for_all(self._lane.pullback(tuple(active)), [True] * (len(Path._fields) + 1), *values)
            pairs = zip(each, pick(self._batched, active), strict=True)
            return [ct if flag else reduce_sum(ct, axes=(0,)) for ct, flag in pairs]

        return run


def _call(program: Program, args: Sequence[Value]) -> Values:
    """As native code, unless it is part of something larger."""
    return program(*args) if thread.staging or any(isinstance(x, Tracer) for x in args) else run_native(program, args)


class _Memory:
    """The `Path` that a tape has recorded. To record a gradient it runs the rule again, which must keep those steps."""

    outs: Values | None = None


class _Integrate(HoldsPrograms):
    def __call__(self, *args: Value, **params: Any) -> Any:
        params["memory"] = _Memory() if any(type(x) is TapeTracer for x in args) else None
        return super().__call__(*args, **params)

    def eagerly(self, args: Sequence[Value], params: Params) -> Any:
        return run_native(params["program"], args)

    def infer(self, *types: Type, program: Program, **params: Any) -> list[Type]:
        return program.output_types

    def expand(self, *args: Value, program: Program, **params: Any) -> Values:
        return program(*args)

    def differentiable(self, active: Sequence[bool], op: Op) -> Sequence[bool]:
        return [*[False] * (len(op.outputs) - 1), any(_moving(active)) and op.params["solve"].problem.keeps_pieces]

    def nonlinear_step(self, active: Sequence[bool], params: Params) -> Primitive:
        return self

    def _probed(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> Values:
        """A change of `t0` acts as one of `y0` does."""
        memory, (by_t0, by_y0, *by_operands) = params["memory"], _moving(active)
        if memory and memory.outs:
            is_recorded = any(type(x) is TapeTracer for x in args)
            return list(super().__call__(*args, **params) if is_recorded else memory.outs)
        flags = (by_t0 or by_y0, *by_operands)
        has_probes = any(flag and math.prod(x.shape) for flag, x in zip(flags, _moving(args)[1:], strict=True))
        outs = integrate(params["solve"], args, (*params["probes"], *[flags] * has_probes))
        if memory:
            memory.outs = outs
        return outs

    def jvp(self, args: Sequence[Value], tangents: Sequence[Derivative], params: Params) -> tuple[Any, Any]:
        solve, active = params["solve"], _only_moving([t is not None for t in tangents])
        outs, d_pieces = self._probed(args, active, params), None
        if any(active) and solve.problem.keeps_pieces:
            (d_pieces,) = _call(solve.tangent(active), [*args, *outs, *pick(tangents, active)])
        return outs, [*[None] * (len(outs) - 1), d_pieces]

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        solve, active = params["solve"], _only_moving(active)
        outs = self._probed(args, active, params)

        def pullback(cotangents: Sequence[Derivative]) -> Sequence[Derivative]:
            if cotangents[-1] is None or not any(active) or not solve.problem.keeps_pieces:
                return [None] * len(args)
            return spread(_call(solve.pullback(active), [*args, *outs, cotangents[-1]]), active)

        return outs, pullback

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        lane, size = params["solve"], batch_size(args, batched)
        solve = lane.kept(("vmap", size, *batched), lambda: _InLanes(lane, batched, size))
        numbers, stacks = partition(integrate(solve, args, params["probes"]), len(Path._fields) - _STACKS)
        outs = [*numbers, *(x if type_of(x).stacked else move_axis(x, 0, 1) for x in stacks)]
        return outs, [True] * len(outs)


def _only_moving(active: Sequence[bool]) -> tuple[bool, ...]:
    return tuple(flag and not 2 <= position < _FIXED for position, flag in enumerate(active))


_integrate = _Integrate("integrate")


def integrate(solve: Solve, args: Sequence[Value], probes: Probes = ()) -> Values:
    outs: Values = _integrate(*args, program=solve.search(probes), solve=solve, probes=probes)
    return outs
