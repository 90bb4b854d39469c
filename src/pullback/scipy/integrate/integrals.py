"""An integral as one call, whose derivative is the integral of a derivative, with panels of its own.

The limits are fixed, at 0 and a whole number: where the user's limits move, that is part of the integrand. Such a
derivative is wrong only if the integrand has a jump that moves. `_has_moving_jump` looks for one.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import Place, error
from pullback.core.primitive import Pullback, Work
from pullback.core.program import Op, Program
from pullback.core.sequences import partition, pick, spread
from pullback.core.staging import stage_closed
from pullback.core.trace import thread
from pullback.core.types import FLOAT64, Derivative, Type, Value, finfo, is_complex, is_float, real_dtype, type_of
from pullback.functional.convergence import size
from pullback.primitives import elementary
from pullback.primitives import elementwise as ops
from pullback.primitives.checks import Refusal, require
from pullback.primitives.probes import probe
from pullback.primitives.shape import reduce_sum
from pullback.scipy.integrate import kronrod
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.callbacks import call_for_effect, silenced
from pullback.transforms.control_flow.branch import run_branch
from pullback.transforms.control_flow.custom_call import SolutionRule, Values, call_custom

POSITION = Type((), FLOAT64)

_ROUNDINGS = 100  # that the arithmetic of an integrand may lose
_MORE_PANELS = 4  # for a derivative, since a kink has become a jump
_STEPS = {ops.sign, ops.floor, ops.ceil, ops.trunc, ops.rint, ops.remainder, ops.floor_divide, elementary.copysign}
_MOVING_JUMP = Refusal(
    ValueError,
    "quad: the integrand, or a derivative of it, has a jump that shifts with what is being differentiated",
    "List where it is in `points`, computed from the same values, or split the integral there.",
)


@dataclass(frozen=True)
class _Warning:
    text: str
    place: Place

    def __call__(self) -> None:
        from scipy.integrate import IntegrationWarning

        warnings.warn_explicit(self.text, IntegrationWarning, *self.place)


def _count(type: Type) -> int:
    return type.size * (1 + is_complex(type.dtype))


def _packed(values: Values) -> Value:
    """All their real and imaginary parts, as one vector of float64."""
    parts = [part for x in map(Array, values) for part in ((x.real, x.imag) if is_complex(x.dtype) else (x,))]
    return xp.concatenate([xp.ravel(part).astype(FLOAT64) for part in parts])._read()


def _unpacked(vector: Array, types: Sequence[Type]) -> list[Value]:
    values = []
    for type, end in zip(types, itertools.accumulate(map(_count, types)), strict=True):
        own = vector[end - _count(type) : end]
        own = own[: type.size] + 1j * own[type.size :] if is_complex(type.dtype) else own
        values.append(xp.reshape(own, type.shape).astype(type.dtype)._read())
    return values


def _at_each(program: Program, operands: Values, positions: Array) -> Array:
    """A row of packed results for each position."""
    found = batch_flat(lambda at: [_packed(program(*operands, at))], [positions._read()], [True])
    return Array(with_lanes(*found, len(positions))[0])


def _may_jump(op: Op) -> bool:
    discrete = not all(is_float(y.type.dtype) for y in op.outputs)
    return discrete or op.primitive.work is Work.PROGRAM or op.primitive in _STEPS or op.primitive is elementary.atan2


@dataclass(frozen=True)
class Integral(SolutionRule):
    """Its results are the integral of each output of the integrand, and then their errors, which have no derivative."""

    integrand: Program  # of the operands and a position
    variable: Program  # the user's, from the same position and the first operands
    segments: int
    limit: int
    absolute: Callable[[Values], list[Value]]  # from the operands, the tolerance of each output
    relative: float
    place: Place
    is_derivative: bool = False

    def of(self, operands: Values) -> Values:
        return call_custom(self._solve, self, operands, len(operands))

    @property
    def _epsilon(self) -> float:
        return max(float(finfo(real_dtype(y.dtype)).eps) for y in self.integrand.output_types)

    def _solve(self, *operands: Value) -> Values:
        types, limit = self.integrand.output_types, self.limit * (_MORE_PANELS if self.is_derivative else 1)
        goals = [xp.full(_count(y), Array(goal)) for y, goal in zip(types, self.absolute(operands), strict=True)]
        tolerance = kronrod.Tolerance(xp.concatenate(goals), self.relative, _ROUNDINGS * self._epsilon)
        found = kronrod.integrate(
            functools.partial(_at_each, self.integrand, operands), self.segments, limit, tolerance
        )
        text = (
            f"The maximum number of subdivisions ({limit}) did not bring {'a derivative of ' * self.is_derivative}the "
            "integral within its tolerance, or the integrand is not finite. It may diverge. If it does not, raise "
            "`limit`, or list the integrand's jumps and singularities in `points`."
        )

        def warn() -> Values:
            call_for_effect(_Warning(text, self.place))
            return [np.False_]

        run_branch(found.converged._read(), lambda: [np.True_], warn)
        return [*_unpacked(found.values, types), *_unpacked(found.errors, types)]

    def _may_have_moving_jump(self, active: Sequence[bool]) -> bool:
        integrand = self.integrand
        moving, varying = (
            integrand.dependents(x) for x in (pick(integrand.inputs[:-1], active), integrand.inputs[-1:])
        )
        return any(_may_jump(op) and op.outputs[0] in moving and op.outputs[0] in varying for op in integrand.ops)

    def _has_moving_jump(self, operands: Values, active: Sequence[bool]) -> Value:
        """Closes in on every jump, then nudges the operands. Only at a jump is a small nudge as good as a large one.

        A jump at a limit is taken to move with it, and so is one at an end of a segment that moves.
        """
        integrand, nudge = silenced(self.integrand), self._epsilon**0.44
        columns = sum(map(_count, integrand.output_types))
        tolerance = kronrod.Tolerance(xp.zeros(columns), 0, max(nudge**1.5, _ROUNDINGS * self._epsilon))
        heights = functools.partial(_at_each, integrand, operands)
        at = kronrod.integrate(heights, self.segments, self.limit * _MORE_PANELS, tolerance).bounds[:, 0]

        def nudged(step: float) -> Values:
            moved = (
                x + step * probe(x, n / 8) * ops.where(ops.equal(x, 0), 1, x) if moves else x
                for n, (x, moves) in enumerate(zip(operands, active, strict=True))
            )
            return list(moved)

        ends, own = xp.rint(at), len(self.variable.inputs) - 1
        before, after = (_at_each(self.variable, given[:own], ends)[:, 0] for given in (operands, nudged(nudge)))
        excused = (abs(at - ends) < 300 * nudge) & ((before != after) | (ends == 0) | (ends == self.segments))
        at = xp.where(excused, 0.382, at)
        still = heights(at)
        small, large = (
            sum(abs(_at_each(integrand, nudged(way * step), at) - still) for way in (-1, 1))
            for step in (nudge, 32 * nudge)
        )
        noise = nudge ** (2 / 3) * xp.where(xp.isfinite(still), abs(still), 0).max(0)
        jumps: Array = ~excused[:, None] & (small > large / 2) & (small > noise)
        return jumps.any()._read()

    def _derivative(
        self, operands: Values, active: Sequence[bool], direction: Values, derive: Callable[[Values, Value], Values]
    ) -> Values:
        """Integrates `derive(operands + direction, position)`, beside the integrand so that no feature is missed."""
        if any(type_of(x).stacked for x in pick(operands, active)):
            cause = "quad has no derivative by the dense output of a compiled solve_ivp"
            remedy = "Make the integral a further state of the equation, or apply fixed_quad or simpson to sol(t)."
            raise error(NotImplementedError, cause, remedy, place=self.place)
        count, integrand = len(self.integrand.outputs), silenced(self.integrand)

        def both(*values: Value) -> Values:
            return [*integrand(*values[: len(operands)], values[-1]), *derive(values[:-1], values[-1])]

        def absolute(values: Values) -> list[Value]:
            """A direction may be tiny or huge, and the tolerance goes with it."""
            own, extent = self.absolute(values[: len(operands)]), size(values[len(operands) :])
            return [*own, *[own[-1] * extent] * (len(program.outputs) - count)]

        program = stage_closed(both, [*map(type_of, [*operands, *direction]), POSITION])
        derived = replace(self, integrand=program, absolute=absolute, is_derivative=True)
        results = derived.of([*operands, *direction])[count : len(program.outputs)]

        if not self._may_have_moving_jump(active):
            return results
        sound = ops.bitwise_not(self._has_moving_jump(list(map(ops.stop_gradient, operands)), active))
        before, thread.place = thread.place, self.place
        try:
            (sound,) = require(sound, refusal=_MOVING_JUMP)
        finally:
            thread.place = before
        return [ops.where(sound, y, 0) for y in results]

    def tangents(self, outs: Values, operands: Values, tangents: Sequence[Derivative]) -> Sequence[Derivative]:
        active = [t is not None for t in tangents]
        moved = self.integrand.differentiable([*active, False])
        if self._may_have_moving_jump(active):  # which changes an integral even if its integrand has no tangent
            moved = [True] * len(moved)
        if not any(moved):
            return [None] * len(outs)

        def derive(values: Values, at: Value) -> Values:
            own, direction = partition(values, len(operands))
            ys, changes = jvp_flat(silenced(self.integrand), [*own, at], [*spread(direction, active), None])
            return pick(list(map(or_zeros, changes, ys)), moved)

        return [
            *spread(self._derivative(operands, active, pick(tangents, active), derive), moved),
            *[None] * len(moved),
        ]

    def pullback(self, outs: Values, operands: Values, active: Sequence[bool]) -> Pullback:
        def pull(cotangents: Sequence[Derivative]) -> Sequence[Derivative]:
            given = [ct is not None for ct in cotangents[: len(self.integrand.outputs)]]
            if not any(given):
                return [None] * len(operands)

            def derive(values: Values, at: Value) -> Values:
                own, direction = partition(values, len(operands))
                back = vjp_flat(lambda *moved: silenced(self.integrand)(*moved, at), own, active)[1]
                return pick(list(map(or_zeros, back(spread(direction, given)), own)), active)

            return spread(self._derivative(operands, active, pick(cotangents[: len(given)], given), derive), active)

        return pull

    def batched(self, flags: Sequence[bool], size: int) -> SolutionRule:
        return _ByLane(self, flags, size)


@dataclass(frozen=True)
class _ByLane(SolutionRule):
    """Each lane has its own panels, for its derivatives too."""

    rule: SolutionRule
    flags: Sequence[bool]
    size: int

    def _mapped(
        self, derive: Callable[..., Sequence[Derivative]], outs: Values, operands: Values,
        direction: Sequence[Derivative], lanes: Sequence[bool],
    ) -> Sequence[Derivative]:  # fmt: skip
        given = [d is not None for d in direction]
        found: list[bool] = []

        def lane(*values: Value) -> Values:
            ys, xs, own = partition(values, len(outs), len(operands))
            results = derive(ys, xs, spread(own, given))
            found.extend(d is not None for d in results)
            return pick(results, found)

        flags = [*[True] * len(outs), *self.flags[: len(operands)], *pick(lanes, given)]
        return spread(
            with_lanes(*batch_flat(lane, [*outs, *operands, *pick(direction, given)], flags), self.size), found
        )

    def tangents(self, outs: Values, operands: Values, tangents: Sequence[Derivative]) -> Sequence[Derivative]:
        return self._mapped(self.rule.tangents, outs, operands, tangents, self.flags[: len(operands)])

    def pullback(self, outs: Values, operands: Values, active: Sequence[bool]) -> Pullback:
        def pull(cotangents: Sequence[Derivative]) -> Sequence[Derivative]:
            derive = lambda ys, xs, cts: self.rule.pullback(ys, xs, active)(cts)
            each = zip(self._mapped(derive, outs, operands, cotangents, [True] * len(outs)), self.flags, strict=False)
            return [ct if flag or ct is None else reduce_sum(ct, axes=(0,)) for ct, flag in each]

        return pull

    def batched(self, flags: Sequence[bool], size: int) -> SolutionRule:
        return _ByLane(self, flags, size)
