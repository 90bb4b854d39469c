"""What the kernels share: the layout of the two formats, access to their bits, and polynomial evaluation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from pullback.backends.cpu.builder import Function, Operand, Value, type_suffix


class Format(NamedTuple):
    integer: str  # the kind of the same width
    width: int
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a number to an integer, which can then be read from the low bits of the sum."""
        return math.ldexp(1.5, self.fraction_bits)


FORMATS = {"float": Format("i32", 32, 23, 127), "double": Format("i64", 64, 52, 1023)}

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")


def split_constant(number: Fraction, *widths: int) -> list[float]:
    """Positive floats with these numbers of significant bits, whose sum falls just short of `number`."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        pieces.append(float(number // unit * unit))
        number %= unit
    return pieces


def call_helper(
    name: str, body: Callable[..., Value], operands: Sequence[Value], attributes: str, structure: str = ""
) -> Value:
    """Calls a pure function of operands of one type. `body` writes it, once per module and type.

    The result has that type too, unless `structure` names another.
    """
    caller, kind, lanes = operands[0].function, operands[0].kind, operands[0].lanes
    symbol = f"maths.{name}.{type_suffix(kind, lanes)}"
    if symbol not in caller.module.symbols:
        helper = Function(caller.module)
        result = body(*(helper.parameter(kind, lanes) for _ in operands))
        helper.effect(f"ret {result}")
        helper.define(symbol, result.type, f"{attributes} willreturn memory(none)")
    return caller.call(symbol, structure or kind, 1 if structure else lanes, operands, pure=True)


def replace_rare(rare: Value, usual: Sequence[Value], replacements: Callable[[], Sequence[Value]]) -> list[Value]:
    """The `usual` values, with their replacements in the `rare` lanes. Those are computed only if there is such a lane."""
    function = rare.function
    direct = function.block
    with function.when(function.any(rare), rare=True):
        mixed = [function.select(rare, *choices) for choices in zip(replacements(), usual, strict=True)]
        detour = function.block
    return [function.phi((a, direct), (b, detour)) for a, b in zip(usual, mixed, strict=True)]


def to_bits(x: Value) -> Value:
    return x.function.cast("bitcast", x, FORMATS[x.kind].integer)


def from_bits(bits: Value) -> Value:
    return bits.function.cast("bitcast", bits, "float" if bits.kind == "i32" else "double")


def shift_down(bits: Value, places: int) -> Value:
    """A logical shift: AVX2 has no arithmetic one for 64 bits."""
    return bits.function.binary("lshr", bits, places)


def absolute(x: Value) -> Value:
    return x.function.intrinsic("fabs", x)


def square_root(x: Value) -> Value:
    return x.function.intrinsic("sqrt", x)


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return sign.function.intrinsic("copysign", magnitude, sign)


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN, and is one instruction on x86, as `llvm.minimum` is not."""
    return x.function.select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return x.function.select(x < limit, limit, x)


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """a b + c, rounded once or twice as the CPU prefers. The caller must be accurate either way."""
    return a.function.intrinsic("fmuladd", a, b, c)


def fused(a: Value, b: Operand, c: Operand) -> Value:
    """a b + c, rounded once. On a CPU without the instruction this is a slow call of the C library."""
    return a.function.intrinsic("fma", a, b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, lowest power first.

    A long one is evaluated in x^2 with linear coefficients, which halves the chain of dependent operations for one more
    product. The constant term, which dominates, is always added last, so that the sum is rounded at full size once.
    """
    terms = x.function.unify(x, *coefficients)[1:]
    if len(terms) <= 5:
        return _horner(x, terms)
    pairs = [_horner(x, terms[i : i + 2]) for i in range(1, len(terms), 2)]
    return multiply_add(_horner(x * x, pairs), x, terms[0])


def _horner(x: Value, terms: Sequence[Value]) -> Value:
    total = terms[-1]
    for term in reversed(terms[:-1]):
        total = multiply_add(total, x, term)
    return total
