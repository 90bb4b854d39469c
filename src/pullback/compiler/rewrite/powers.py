"""Powers with known exponents, as products and roots. The general routine costs as much as eighty multiplications."""

from __future__ import annotations

import functools
import math

import numpy as np

from pullback.compiler.rewrite.definitions import known_number
from pullback.core.trace import Tracer
from pullback.core.types import FLOAT32, FLOAT64, Value
from pullback.primitives import elementwise as ew
from pullback.primitives.elementary import sqrt

_LARGEST_MULTIPLIED = 14  # multiplying out `x ** n` costs about as much accuracy as one rounding of `x` would


def cheaper_power(x: Value, y: Value) -> Value:
    """`x ** y`, with the same signs, infinities and NaNs, or None."""
    number = known_number(y)
    if number == 0.5:
        return sqrt(x)  # as NumPy does, which shows at -inf and -0.0
    if number in (1, 2):
        return _by_squaring(x, int(number))
    if x.dtype not in (FLOAT32, FLOAT64) or isinstance(y, Tracer):
        return None
    if number is None:
        return _table(x, y)
    if 0 < abs(number) <= _LARGEST_MULTIPLIED and 2 * number % 1 == 0:
        return _half_power(x, float(number)) if number % 1 else _whole_power(x, int(number))
    return None


def _by_squaring(x: Value, n: int) -> Value:
    if n == 1:
        return x
    half = _by_squaring(x, n // 2)
    even = ew.multiply(half, half)
    return ew.multiply(even, x) if n % 2 else even


def _whole_power(x: Value, n: int) -> Value:
    """Inverting first overflows and underflows only where the result does."""
    return _by_squaring(x if n > 0 else ew.divide(1, x), abs(n))


def _half_power(x: Value, exponent: float) -> Value:
    x = ew.where(ew.equal(x, -math.inf), math.inf, ew.add(x, 0))  # such a power ignores the sign of -inf and -0.0
    if exponent == -0.5:
        return ew.divide(1, sqrt(x))
    base = x if exponent > 0 else ew.divide(1, x)
    return ew.multiply(_by_squaring(base, int(abs(exponent))), sqrt(base))


def _table(x: Value, exponents: Value) -> Value:
    """For whole exponents that each meet many bases, as in `t[:, None] ** arange(n)`.

    Each base is raised to 1, 2, 4 and so on, and each result is the product of those that its exponent's bits choose.
    """
    if 0 in x.shape or not np.all((np.abs(exponents) < 2**20) & (exponents == np.rint(exponents))):
        return None
    whole = exponents.astype(int)
    choices = {
        sign << bit: chosen
        for sign in (1, -1)
        for bit in range(int(np.abs(whole).max(initial=0)).bit_length())
        if (chosen := (np.maximum(sign * whole, 0) >> bit) % 2 == 1).any()
    }
    results_per_base = math.prod(np.broadcast_shapes(x.shape, whole.shape)) // math.prod(x.shape)
    if not choices or sum(abs(n) > _LARGEST_MULTIPLIED for n in choices) >= results_per_base:
        return None
    factors = [ew.where(chosen, ew.power(x, x.dtype.type(n)), 1) for n, chosen in choices.items()]
    return functools.reduce(ew.multiply, factors)
