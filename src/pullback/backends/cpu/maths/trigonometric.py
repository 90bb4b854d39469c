"""sin and cos.

With x = n pi/2 + r, each is plus or minus sin(r) or cos(r), and a vector needs all of these. So one function returns
both: the builder shares the call between a value and its derivative, and LLVM drops the half that is not used.
"""

from __future__ import annotations

import math
from fractions import Fraction

from pullback.backends.cpu.builder import Value
from pullback.backends.cpu.maths import coefficients, libm
from pullback.backends.cpu.maths.floats import (
    FORMATS,
    absolute,
    call_helper,
    from_bits,
    fused,
    polynomial,
    split_constant,
    to_bits,
)

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")

# All pieces are positive, so subtracting zero times each keeps the sign of -0.
_HALF_PI_PIECES = {"float": split_constant(_HALF_PI, 24, 24, 24), "double": split_constant(_HALF_PI, 53, 53, 53)}

# Beyond this, the rounding of 2/pi could take r outside the interval that the polynomials were fitted on.
_LIMIT = {"float": 1e5, "double": 1e12}


def pair_type(x: Value) -> str:
    return f"{{{x.type}, {x.type}}}"


def sin_and_cos(x: Value) -> Value:
    """The structure {sin(x), cos(x)}."""
    function = x.function
    sine, cosine = _moderate(x)
    huge = absolute(x) > _LIMIT[x.kind]
    direct = function.block
    with function.when(function.any(huge), rare=True):
        any_sine = function.select(huge, _from_libm("sin", x), sine)
        any_cosine = function.select(huge, _from_libm("cos", x), cosine)
        detour = function.block
    sine = function.phi((sine, direct), (any_sine, detour))
    cosine = function.phi((cosine, direct), (any_cosine, detour))
    pair = pair_type(x)
    first = function.pure(pair, 1, f"insertvalue {pair} poison, {sine}, 0")
    return function.pure(pair, 1, f"insertvalue {first}, {cosine}, 1")


def _moderate(x: Value) -> tuple[Value, Value]:
    """sin(x) and cos(x) for |x| up to `_LIMIT`."""
    select, form = x.function.select, FORMATS[x.kind]
    rounded = fused(x, 2 / math.pi, form.rounder)
    r = x
    for piece in _HALF_PI_PIECES[x.kind]:
        r = fused(rounded - form.rounder, -piece, r)
    sine = r * polynomial(r * r, (1, *coefficients.SIN[x.kind]))
    cosine = polynomial(r * r, (1, *coefficients.COS[x.kind]))
    # The two low bits of n, each moved to the place of the sign.
    quarter_turn, half_turn = (to_bits(rounded) << (form.width - place) for place in (1, 2))
    return (
        _flip_sign(select(quarter_turn < 0, cosine, sine), half_turn),
        _flip_sign(select(quarter_turn < 0, sine, cosine), half_turn ^ quarter_turn),
    )


def _flip_sign(x: Value, bits: Value) -> Value:
    """-x where the top bit of `bits` is set."""
    return from_bits(to_bits(x) ^ (bits & (1 << (FORMATS[x.kind].width - 1))))


def _from_libm(name: str, x: Value) -> Value:
    return call_helper(f"{name}.libm", lambda value: libm.each_lane(name, value), [x], "noinline")
