"""Arithmetic and the elementary functions. Each borrows its promotion from the NumPy ufunc of the same name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import refuse_mixing
from pullback.core.types import FLOAT64, Value, accumulator, finfo, is_complex, is_float
from pullback.numpy import kinks, squares
from pullback.numpy.arguments import integer, refuse_out
from pullback.numpy.conversion import read, scalar
from pullback.numpy.promotion import binary, category, floating, is_weak, loop_dtype, operand, promoted, unary, widened
from pullback.numpy.shapes import view
from pullback.primitives import elementary
from pullback.primitives import elementwise as ops
from pullback.primitives.activations import less_peak
from pullback.primitives.complex_numbers import compose, conjugated, parts, phase, real_part, require_real
from pullback.primitives.kinds import Rule
from pullback.primitives.placement import beside

# Each multiplication adds half a unit in the last place, so these stay within four.
_MULTIPLIED_EXPONENTS = frozenset(range(-4, 9)) - {0}


def _on_floats(rule: Rule) -> Rule:
    return lambda x: rule(x) if is_float(x.dtype) else x


def _reciprocal(x: Value) -> Value:
    return ops.divide(1, x) if is_float(x.dtype) else ops.where(ops.equal(ops.absolute(x), 1), x, 0)


def _logaddexp(x: Value, y: Value, exp: Rule = elementary.exp, unit: float = 1) -> Value:
    # Either ordering is the whole smooth function, so derivatives of every order are right at a tie.
    first = ops.less(y, x)
    high, low = ops.where(first, x, y), ops.where(first, y, x)
    excess = elementary.log1p(exp(less_peak(low, high)))
    total = ops.add(high, excess if unit == 1 else ops.multiply(excess, unit))
    return ops.where(ops.equal(ops.maximum(x, y), -math.inf), ops.stop_gradient(high), total)


def _logaddexp2(x: Value, y: Value) -> Value:
    return _logaddexp(x, y, elementary.exp2, 1 / math.log(2))


def _unless_nan(rule: Rule) -> Rule:
    return lambda x, y: ops.where(ops.not_equal(y, y), x, ops.where(ops.not_equal(x, x), y, rule(x, y)))


def _fmod(x: Value, y: Value) -> Value:
    if not is_float(x.dtype):
        rest = ops.remainder(x, y)
        crossed = ops.bitwise_and(ops.not_equal(rest, 0), ops.not_equal(ops.sign(rest), ops.sign(x)))
        return ops.where(crossed, ops.subtract(rest, y), rest)
    sign = elementary.copysign(1, x)
    return ops.multiply(ops.remainder(ops.multiply(x, sign), ops.absolute(y)), sign)


def _heaviside(x: Value, at_zero: Value) -> Value:
    return ops.where(ops.equal(x, 0), at_zero, ops.maximum(ops.sign(x), 0))


def _nextafter(x: Value, y: Value) -> Value:
    """Adding a little over half a unit in the last place rounds to the neighbour. Small numbers are scaled up first."""
    limits, up = finfo(x.dtype), ops.less(x, y)
    factor = ops.where(ops.less(ops.absolute(x), 1), 4 / limits.eps, 1)
    scaled = ops.multiply(x, factor)
    half = ops.multiply(ops.absolute(scaled), limits.eps / 2 * (1 + limits.eps))
    step = ops.stop_gradient(ops.maximum(half, ops.multiply(factor, limits.smallest_subnormal)))
    moved = ops.divide(ops.add(scaled, ops.where(up, step, ops.negative(step))), factor)
    moved = ops.where(ops.equal(moved, 0), elementary.copysign(0, x), moved)
    moved = ops.where(ops.equal(ops.absolute(x), math.inf), elementary.copysign(limits.max, x), moved)
    return ops.where(ops.bitwise_or(up, ops.less(y, x)), moved, ops.where(ops.equal(x, x), y, x))


def _sinc(x: Value) -> Value:
    """Near 0 a series, whose derivatives do not cancel."""
    angle = ops.multiply(x, math.pi)
    series = elementary.polynomial(
        [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)], ops.multiply(angle, angle)
    )
    return ops.where(ops.less(ops.absolute(angle), 1), series, ops.divide(elementary.sin(angle), angle))


add = binary(np.add, ops.add, "`x1 + x2`.")
subtract = binary(np.subtract, ops.subtract, "`x1 - x2`.")
multiply = binary(np.multiply, ops.multiply, "`x1 * x2`.", on_roots=squares.multiply)
divide = binary(np.divide, ops.divide, "`x1 / x2`, as floats.", on_roots=squares.divide)
floor_divide = binary(np.floor_divide, ops.floor_divide, "`x1 // x2`: the quotient, rounded down.")
remainder = binary(np.remainder, ops.remainder, "`x1 % x2`, which has the sign of `x2`.")
maximum = binary(np.maximum, ops.maximum, "The larger of each pair, or NaN. A tie shares the gradient equally.")
minimum = binary(np.minimum, ops.minimum, "The smaller of each pair, or NaN. A tie shares the gradient equally.")
hypot = binary(np.hypot, squares.hypot, "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
arctan2 = binary(np.arctan2, elementary.atan2, "The angle of the point (x2, x1), from -pi to pi.")
logaddexp = binary(np.logaddexp, widened(_logaddexp), "`log(exp(x1) + exp(x2))`, without overflow on the way.")
logaddexp2 = binary(np.logaddexp2, widened(_logaddexp2), "`log2(2**x1 + 2**x2)`, without overflow on the way.")
fmax = binary(np.fmax, _unless_nan(ops.maximum), "The larger of each pair, or the one that is not NaN.")
fmin = binary(np.fmin, _unless_nan(ops.minimum), "The smaller of each pair, or the one that is not NaN.")
fmod = binary(np.fmod, _fmod, "The remainder that has the sign of `x1`.")
copysign = binary(np.copysign, elementary.copysign, "The size of `x1` with the sign of `x2`.")
nextafter = binary(np.nextafter, _nextafter, "The float next to `x1` on the side of `x2`.")
heaviside = binary(np.heaviside, _heaviside, "0 where `x1` is below 0, 1 where it is above, and else `x2`.")
float_power = binary(np.float_power, ops.power, "`x1 ** x2` in float64.")
_power = binary(np.power, ops.power, "", on_roots=squares.power)

negative = unary(np.negative, ops.negative, "`-x`.")
positive = unary(np.positive, lambda x: x, "`+x`.")
conjugate = unary(np.conjugate, conjugated, "The complex conjugate.")
absolute = unary(np.absolute, kinks.absolute, "The absolute value. Its derivative at 0 is 0.")
fabs = unary(np.fabs, kinks.absolute, "The absolute value, as a float.")
sign = unary(np.sign, phase, "`x / abs(x)`, or 0 for 0.")
square = unary(np.square, lambda x: squares.multiply(x, x), "`x * x`.")
reciprocal = unary(np.reciprocal, _reciprocal, "`1 / x`, rounded towards 0 for integers.")
floor = unary(np.floor, _on_floats(ops.floor), "The largest whole number that is not above `x`.")
ceil = unary(np.ceil, _on_floats(ops.ceil), "The smallest whole number that is not below `x`.")
trunc = unary(np.trunc, _on_floats(ops.trunc), "`x` rounded towards 0.")
rint = unary(np.rint, ops.rint, "The nearest whole number, as a float. Halves go to the even one.")

sqrt = unary(np.sqrt, squares.sqrt, "The square root.")
cbrt = unary(np.cbrt, elementary.cbrt, "The cube root.")
exp = unary(np.exp, elementary.exp, "`e ** x`.")
exp2 = unary(np.exp2, elementary.exp2, "`2 ** x`.")
expm1 = unary(np.expm1, elementary.expm1, "`exp(x) - 1`, accurate near 0.")
log = unary(np.log, ops.log, "The natural logarithm.")
log2 = unary(np.log2, elementary.log2, "The logarithm to base 2.")
log10 = unary(np.log10, elementary.log10, "The logarithm to base 10.")
log1p = unary(np.log1p, elementary.log1p, "`log(1 + x)`, accurate near 0.")
sin = unary(np.sin, elementary.sin, "The sine of an angle in radians.")
cos = unary(np.cos, elementary.cos, "The cosine of an angle in radians.")
tan = unary(np.tan, elementary.tan, "The tangent of an angle in radians.")
arcsin = unary(np.arcsin, elementary.asin, "The inverse sine, from -pi/2 to pi/2.")
arccos = unary(np.arccos, elementary.acos, "The inverse cosine, from 0 to pi.")
arctan = unary(np.arctan, elementary.atan, "The inverse tangent, from -pi/2 to pi/2.")
sinh = unary(np.sinh, elementary.sinh, "The hyperbolic sine.")
cosh = unary(np.cosh, elementary.cosh, "The hyperbolic cosine.")
tanh = unary(np.tanh, elementary.tanh, "The hyperbolic tangent.")
arcsinh = unary(np.arcsinh, elementary.asinh, "The inverse hyperbolic sine.")
arccosh = unary(np.arccosh, elementary.acosh, "The inverse hyperbolic cosine.")
arctanh = unary(np.arctanh, elementary.atanh, "The inverse hyperbolic tangent.")
deg2rad = unary(np.deg2rad, widened(lambda x: ops.multiply(x, math.pi / 180)), "Degrees as radians.")
rad2deg = unary(np.rad2deg, widened(lambda x: ops.multiply(x, 180 / math.pi)), "Radians as degrees.")


def sinc(x: ArrayLike) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0."""
    value, weak = floating(x)
    return Array(kinks.apply(widened(_sinc), value), weak)


def real(val: ArrayLike) -> Array:
    """The real part."""
    return _part(real_part(read(val)), val, np.real)


def imag(val: ArrayLike) -> Array:
    """The imaginary part."""
    x = read(val)
    return _part(beside(parts(x)[1], x), val, np.imag)


def _part(value: Value, whole: ArrayLike, function: Callable[..., Value]) -> Array:
    result = view(value, whole, function)
    result._weak = is_weak(operand(whole))
    return result


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The angle from the positive real axis, from -pi to pi or in degrees."""
    radians = arctan2(imag(z), real(z))
    return rad2deg(radians) if deg else radians


def _by_squaring(x: Value, n: int) -> Value:
    if n == 1:
        return x
    half = _by_squaring(x, n // 2)
    even = squares.multiply(half, half)
    return ops.multiply(even, x) if n % 2 else even


def _whole_power(n: int, base: Value) -> Value:
    x = squares.cast(base, accumulator(base.dtype))
    # Inverting first overflows and underflows only where the result does.
    return ops.cast(_by_squaring(x if n > 0 else ops.divide(1, x), abs(n)), base.dtype)


def power(x1: ArrayLike, x2: ArrayLike, /, out: None = None) -> Array:
    """`x1 ** x2`. A Python exponent that is 0.5 or a small whole number costs only a root or multiplications."""
    if type(x2) is not int and type(x2) is not float:
        return _power(x1, x2, out)
    refuse_out(out)
    base = operand(x1)
    exponent = float(x2) if x2 < 0 and is_weak(base) else x2  # as Python's `2 ** -1` is a float
    dtype = loop_dtype(np.power, category(base), type(exponent))
    if exponent == 0.5:
        return Array(squares.sqrt(read(base, dtype)), is_weak(base))
    if exponent not in _MULTIPLIED_EXPONENTS or (exponent < 0 and not is_float(dtype)):
        return _power(base, exponent)
    return Array(kinks.apply(functools.partial(_whole_power, int(exponent)), read(base, dtype)), is_weak(base))


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`(x1 // x2, x1 % x2)`."""
    return floor_divide(x1, x2), remainder(x1, x2)


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """`a` rounded to that many decimal places. Halves go to the even neighbour."""
    refuse_out(out)
    (x,), weak = promoted(a)
    decimals = integer(decimals, "decimals")
    if x.dtype.kind in "iu" and decimals >= 0:
        return Array(x, weak)
    if decimals == 0:
        return rint(a)
    y = x if is_float(x.dtype) else ops.cast(x, FLOAT64)
    there, back = (ops.multiply, ops.divide) if decimals > 0 else (ops.divide, ops.multiply)
    factor = scalar(float(f"1e{abs(decimals)}"), y.dtype)
    return Array(ops.cast(back(ops.rint(there(y, factor)), factor), x.dtype), weak)


def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Array:
    """`minimum(maximum(a, min), max)`, where a bound of None is no bound."""
    refuse_out(out)
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise error(ValueError, "clip got the same bound twice", "Pass either a_min and a_max, or min and max.")
    x, low, high = operand(a), min if a_min is None else a_min, max if a_max is None else a_max
    if isinstance(x, Array) and x.dtype.kind in "iu":  # a Python bound beyond the dtype's range binds nothing
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    steps = [(rule, bound) for rule, bound in ((ops.maximum, low), (ops.minimum, high)) if bound is not None]
    (value, *bounds), weak = promoted(a, *(bound for _, bound in steps))
    for (rule, _), bound in zip(steps, bounds, strict=True):
        value = kinks.apply(rule, require_real(value, "clip"), bound)
    return Array(value, weak)


def nan_to_num(
    x: ArrayLike, copy: bool = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """`x` with NaN replaced by `nan`, and the infinities by the given or else the extreme finite numbers."""
    if not copy:
        raise error(ValueError, "nan_to_num does not work in place", "Write x[...] = pb.nan_to_num(x).")
    refuse_mixing(x, nan, posinf, neginf)
    (value,), weak = promoted(x)
    result = value
    if is_complex(value.dtype):
        result = compose(*(read(nan_to_num(Array(part), True, nan, posinf, neginf)) for part in parts(value)))
    elif is_float(value.dtype):
        limits = finfo(value.dtype)
        for found, replacement in (
            (ops.not_equal(value, value), nan),
            (ops.equal(value, math.inf), limits.max if posinf is None else posinf),
            (ops.equal(value, -math.inf), limits.min if neginf is None else neginf),
        ):
            result = ops.where(found, read(replacement, value.dtype), result)
    return Array(result, weak)
