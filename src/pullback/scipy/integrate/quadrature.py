"""Integrals of functions and of samples."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import error, user_place
from pullback.core.staging import stage
from pullback.core.types import FLOAT64, Value, accumulator, is_complex
from pullback.functional.control import require_functions
from pullback.numpy.arguments import extremes, integer, to_axis, untraced
from pullback.numpy.curves import trapezoid
from pullback.numpy.promotion import floating
from pullback.primitives.elementwise import scale
from pullback.scipy.arguments import refuse_given
from pullback.scipy.integrate.integrals import POSITION, Integral
from pullback.transforms.random_state import Split

__all__ = ["cumulative_trapezoid", "dblquad", "fixed_quad", "quad", "simpson", "trapezoid"]


def _number(given: Any, name: str, or_complex: bool = False) -> Array:
    """A float without axes, which is weak if a Python number was given."""
    if not is_array_like(given) or to_array(given).size != 1:
        found = f"of shape {to_array(given).shape}" if is_array_like(given) else f"a {type(given).__name__}"
        raise error(TypeError, f"quad: {name} must be one number, but is {found}", "pb.vmap integrates several.")
    value, weak = floating(given, or_complex=True)
    if is_complex(value.dtype) and not or_complex:
        raise error(TypeError, f"quad: {name} is complex", "Only the integrand may be, with complex_func=True.")
    return Array(xp.reshape(Array(value), ())._read(), weak)


def _mapped(a: Array, b: Array, points: Sequence[Array], position: Array) -> tuple[Array, Array]:
    """The user's variable at a position, and its derivative. The position is a whole number at each limit and point."""
    low, high = xp.where(b < a, b, a), xp.where(b < a, a, b)
    segment = xp.clip(xp.floor(position), 0, len(points))
    if points:
        inner = xp.sort(xp.stack(points))
        edges = xp.concatenate([low[None], xp.where(inner < low, low, xp.where(inner > high, high, inner)), high[None]])
        low, high = edges[segment.astype(xp.int64)], edges[segment.astype(xp.int64) + 1]
    t, endless = position - segment, xp.isinf(low) | xp.isinf(high)
    slope = xp.where(endless, 0, high - low)
    x = xp.where(xp.isinf(low), xp.where(xp.isinf(high), 0, high), low) + slope * t
    for way, limit, distance in ((-1, low, t), (1, high, 1 - t)):
        if extremes(xp.isinf(limit)._read()) is not np.False_:
            stretch = xp.where(xp.isinf(limit) & (low < high), 1 / distance, 0)
            x, slope = x + way * stretch * (1 - distance), slope + stretch * stretch
    return x, xp.where(b < a, -slope, slope)


def quad(
    func: Callable[..., Any], a: ArrayLike, b: ArrayLike, args: Any = (), full_output: int = 0,
    epsabs: float = 1.49e-08, epsrel: float = 1.49e-08, limit: int = 50, points: Any = None, weight: str | None = None,
    wvar: Any = None, wopts: Any = None, maxp1: int = 50, limlst: int = 50, complex_func: bool = False,
) -> tuple[Array, Array]:  # fmt: skip
    """The integral of `func(x, *args)` from `a` to `b`, which may be infinite, and an estimate of its error.

    It is differentiable by the limits, `points`, `args` and all that `func` closes over. Each derivative is an adaptive
    integral of its own, to the same tolerances. If `limit` subintervals are too few, it gives SciPy's
    `IntegrationWarning`, in compiled code too. The integrand may be singular at the limits and at `points`.

    A derivative raises if it shifts a jump of the integrand against the limits, unless that jump is among the `points`.
    So does a second derivative that shifts a kink. SciPy's `full_output` and `weight` are refused.

    >>> def area(rate):
    ...     return pb.scipy.integrate.quad(lambda x: pb.exp(-rate * x), 0, np.inf)[0]
    >>> print(area(2.0).round(9), pb.grad(area)(2.0).round(9))
    0.5 -0.25
    """
    require_functions("quad", "The order is (func, a, b).", func)
    refuse_given("quad", full_output=bool(full_output))
    refuse_given("quad", "Multiply the integrand by the weight.", weight=weight)
    absolute, relative = float(untraced(epsabs, "epsabs")), float(untraced(epsrel, "epsrel"))
    if absolute <= 0 and relative < 50 * np.finfo(FLOAT64).eps:
        raise error(ValueError, "quad: if epsabs <= 0, epsrel must be greater than 50 times the machine epsilon")
    limits = _number(a, "the lower limit"), _number(b, "the upper limit")
    breaks = [] if points is None else [_number(point, "each of the points") for point in points]
    if all((end := extremes(x._read())) is not None and math.isinf(end) for x in limits):
        breaks.append(xp.asarray(0.0))
    if (limit := integer(limit, "limit")) <= len(breaks):
        raise error(ValueError, f"quad: limit is {limit}", "It must exceed the number of points.")
    dtype, weak = accumulator(xp.result_type(*limits)), all(x._weak for x in limits)
    split = Split("quad", "Compute it outside the integrand.")

    def integrand(position: Value) -> list[Value]:
        with split.scope(np.int64(0)):
            start, end, *inner = (x.astype(FLOAT64) for x in (*limits, *breaks))
            x, slope = _mapped(start, end, inner, Array(position))
            y = func(Array(x.astype(dtype)._read(), weak), *(args if isinstance(args, tuple) else (args,)))
            height = _number(y, "the value of the integrand", complex_func)
            parts = [height.real, height.imag] if complex_func else [height]
            own = accumulator(xp.result_type(parts[0], *limits))
            return [x._read(), *(scale(slope.astype(own)._read(), part.astype(own)._read()) for part in parts)]

    with split:
        program, operands = stage(integrand, [POSITION], "quad")
    variable, heights = program.extract(program.inputs, program.outputs[:1], keep=()), program.outputs[1:]
    goals = [np.float64(max(absolute, 0))] * len(heights)
    integral = Integral(
        program.extract(program.inputs, heights),
        variable,
        len(breaks) + 1,
        limit,
        lambda _: goals,
        relative,
        user_place(),
    )
    found = list(map(Array, integral.of(operands)))
    return (found[0] + 1j * found[1], found[2] + 1j * found[3]) if complex_func else (found[0], found[1])


def dblquad(
    func: Callable[..., Any], a: ArrayLike, b: ArrayLike, gfun: Any, hfun: Any, args: Sequence[Any] = (),
    epsabs: float = 1.49e-08, epsrel: float = 1.49e-08,
) -> tuple[Array, Array]:  # fmt: skip
    """The integral of `func(y, x, *args)` for `x` from `a` to `b` and `y` from `gfun(x)` to `hfun(x)`, by `quad`.

    Either of those may be a number. The error that it returns is that of the outer integral alone.

    >>> from pullback.scipy.integrate import dblquad
    >>> print(f"{dblquad(lambda y, x: x * y, 0, 1, 0, 2)[0]:.6f}")
    1.000000
    """

    def inner(x: Array) -> Array:
        low, high = (end(x) if callable(end) else end for end in (gfun, hfun))
        return quad(func, low, high, (x, *args), epsabs=epsabs, epsrel=epsrel)[0]

    return quad(inner, a, b, epsabs=epsabs, epsrel=epsrel)


def fixed_quad(
    func: Callable[..., Any], a: ArrayLike, b: ArrayLike, args: Sequence[Any] = (), n: int = 5
) -> tuple[Array, None]:
    """Gauss's rule of `n` points. `func` takes them all at once, and its result has them along its last axis."""
    if (n := integer(n, "n")) < 1:
        raise error(ValueError, f"fixed_quad: n is {n}", "Give at least one point.")
    start, end = (Array(*floating(x)) for x in (a, b))
    if any(np.any(extremes(xp.isinf(x)._read())) for x in (start, end)):
        raise error(ValueError, "fixed_quad: a limit is infinite", "Use quad.")
    half = (end - start) / 2
    nodes, weights = (xp.asarray(x, half.dtype) for x in np.polynomial.legendre.leggauss(n))
    return half * (weights * xp.asarray(func(start + half * (nodes + 1), *args))).sum(-1), None


def _sampled(who: str, y: ArrayLike, x: ArrayLike | None, dx: ArrayLike, axis: int) -> tuple[Array, Array]:
    """The samples and the steps between them, along the last axis."""
    heights = Array(floating(y, or_complex=True)[0])
    heights = xp.moveaxis(heights, to_axis(axis, heights.ndim), -1)
    if not (count := heights.shape[-1]):
        raise error(ValueError, f"{who}: at least one point is required along the axis")
    if x is None:
        return heights, xp.ones(count - 1, heights.real.dtype) * dx
    points = Array(floating(x, or_complex=True)[0])
    if points.ndim not in (1, heights.ndim) or points.shape[axis if points.ndim > 1 else 0] != count:
        cause = f"{who}: x has the shape {points.shape}, but y has {count} samples along an axis of {heights.ndim}"
        raise error(ValueError, cause, "Give x as a vector of that length, or in the shape of y.")
    return heights, xp.diff(xp.moveaxis(points, axis, -1) if points.ndim > 1 else points)


def cumulative_trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1, initial: float | None = None
) -> Array:
    """`trapezoid` up to each sample after the first; with `initial=0`, up to the first too."""
    if initial is not None and (np.ndim(initial) or initial != 0):
        raise error(ValueError, "cumulative_trapezoid: `initial` must be None or 0", "Add the constant afterwards.")
    heights, steps = _sampled("cumulative_trapezoid", y, x, dx, axis)
    areas = steps * (heights[..., 1:] + heights[..., :-1]) / 2
    return xp.moveaxis(xp.cumulative_sum(areas, axis=-1, include_initial=initial is not None), -1, axis)


def simpson(y: ArrayLike, x: ArrayLike | None = None, *, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The area under parabolas through samples that lie at `x`, or `dx` apart, each parabola over two steps.

    A step that is left over takes the parabola through the last three samples. Where two of three positions are
    equal there is no parabola, and it takes straight lines.

    >>> print(pb.scipy.integrate.simpson([0, 1, 4, 9]))
    9.0
    """
    heights, h = _sampled("simpson", y, x, dx, axis)
    area = (h * (heights[..., 1:] + heights[..., :-1])).sum(-1) / 2
    if (steps := h.shape[-1]) < 2:
        return area

    # Over a step of h, a parabola with the leading coefficient c has c h^3 / 6 less area than its chord.
    # It is written in ratios of steps, whose own cubes could leave the range of a float.
    rises, first, second = xp.diff(heights), h[..., :-1], h[..., 1:]
    spans = first + second
    turns = spans / second * rises[..., 1:] - spans / first * rises[..., :-1]  # c times the span squared
    distinct = (first != 0) & (second != 0) & (spans != 0)
    early, late = (xp.where(distinct, turns * step * (step / spans) ** 2, 0) for step in (first, second))
    excess = (early + late)[..., ::2].sum(-1)
    return area - (excess + late[..., -1] if steps % 2 else excess) / 6
