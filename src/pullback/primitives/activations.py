"""`relu` and `softmax`. Their derivatives read only the result, so a network need not keep what went in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.primitive import NEVER, Params, Pullback, Work
from pullback.core.types import Type, Value
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import (
    Elementwise,
    divide,
    equal,
    log,
    maximum,
    not_equal,
    scale,
    stop_gradient,
    subtract,
    where,
)
from pullback.primitives.kinds import Composite, Rule
from pullback.primitives.reduction import reduce_max
from pullback.primitives.shape import kept, reduce_sum, reshape_to


class _Relu(Elementwise):
    def expand(self, x: Value) -> Value:
        return maximum(x, 0)


relu = _Relu("relu", lambda x: np.maximum(x, 0), lambda out, x: not_equal(out, 0), "iuf", cost=1)


def _less_peak(x: Value, peak: Value) -> Value:
    difference = np.subtract(x, peak)
    return np.where(x == math.inf, x.dtype.type(0), difference) if np.count_nonzero(peak == math.inf) else difference


class _LessPeak(Elementwise):
    """`x - peak`, where no element is above the peak. Infinities count as equal, so they share what a tie shares."""

    def expand(self, x: Value, peak: Value) -> Value:
        return where(equal(x, math.inf), 0, subtract(x, peak))


less_peak = _LessPeak("less_peak", _less_peak, subtract.partials, cost=2)


def along(reduction: Rule, x: Value, *axes: int) -> Value:
    """A reduction that keeps its axes, with length 1."""
    return reshape_to(reduction(x, axes=axes), kept(x.shape, axes))


def _times_jacobian(out: Value, v: Value, axis: int) -> Value:
    """The Jacobian is symmetric. The guarded products keep an unused row of NaNs out of the derivative."""
    return scale(subtract(v, along(reduce_sum, scale(v, out), axis)), out)


class _Softmax(Composite):
    work, fails_on, keeps_zeros = Work.SWEEP, NEVER, True

    def expand(self, x: Value, axis: int) -> Value:
        powers = exp(less_peak(x, along(reduce_max, x, axis)))
        return divide(powers, along(reduce_sum, powers, axis))

    def infer(self, x: Type, axis: int) -> Type:
        return x

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        out = self(*args, **params)
        return out, _times_jacobian(out, tangents[0], **params)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        out = self(*args, **params)
        return out, lambda ct: [_times_jacobian(out, ct, **params)]

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        return self(*args, axis=params["axis"] + 1), True


softmax = _Softmax("softmax")


def log_softmax(x: Value, axis: int) -> Value:
    # Any constant shift gives the same function, so no derivative need pass through the maximum.
    shifted = less_peak(x, along(reduce_max, stop_gradient(x), axis))
    return subtract(shifted, log(along(reduce_sum, exp(shifted), axis)))
