"""Small operations on values, which the solvers of differential equations share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pullback.core.types import FlatFunction, Value
from pullback.primitives.elementary import expm1
from pullback.primitives.elementwise import absolute, cast, less, scale, stop_gradient, where
from pullback.primitives.shape import concatenate, reshape_to, slice_axis
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.control_flow.implicit import Equation, Matrix
from pullback.transforms.control_flow.loop import Values


def finite_or_zero(x: Value) -> Value:
    return where(less(absolute(x), math.inf), x, 0)


def displacement(x: Value) -> Value:
    """Zeros, with the derivatives of `x`."""
    return finite_or_zero(x) - stop_gradient(finite_or_zero(x))


def nan_slope(x: Value, condition: Value, order: int = 1) -> Value:
    """Zeros. If the condition holds, their derivatives by `x` are NaN from that order on."""
    zero = functools.reduce(scale, [expm1(displacement(x))] * order)  # unlike a power of x, it has all higher orders
    return scale(zero, cast(where(condition, np.float64(math.nan), 0), x.dtype))


def root_in_time(function: Callable[[Value, Sequence[Value]], Value], solver: FlatFunction, given: Values) -> Value:
    """The time that `solver(*given)` finds, with the derivatives that keep `function(time, given)` constant."""

    def rate(t: Sequence[Value], given: Sequence[Value]) -> Value:
        return or_zeros(jvp_flat(lambda t: [function(t, given)], t, [np.float64(1)])[1][0], t[0])

    matrix = Matrix(lambda t, given, v: [rate(t, given) * v[0]], lambda t, given, v: [scale(v[0], 1 / rate(t, given))])
    return Equation(1, lambda t, given: [function(t[0], given)], matrix, matrix).solved_by(solver, given)[0]


def row(x: Value, number: int) -> Value:
    return reshape_to(slice_axis(x, 0, number, 1), x.shape[1:])


def rows_of(parts: Sequence[Value]) -> Value:
    return concatenate(*(reshape_to(x, (1, *x.shape)) for x in parts), axis=0)
