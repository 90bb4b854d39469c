"""The elementwise primitives as instructions, with NumPy's results at the edges. None of them traps."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

from pullback.backends.cpu.builder import Register
from pullback.core.types import DType
from pullback.primitives.threefry import encrypt

Operation = Callable[..., Register]


def _select(condition: Register, a: Register | float, b: Register | float) -> Register:
    return condition.function.select(condition, a, b)


def _intrinsic(name: str) -> Operation:
    return lambda *operands: cast(Register, operands[0].function.intrinsic(name, *operands))


def _unsigned(predicate: str) -> Operation:
    return lambda a, b: cast(Register, a.function.compare(predicate, a, b))


def _scale(a: Register, b: Register) -> Register:
    return _select(a.differs(0) & b.differs(0), a * b, 0.0)


def _float_or(a: Register, b: Register) -> Register:
    f, bits = a.function, "i64" if a.kind == "double" else "i32"
    return f.cast("bitcast", f.cast("bitcast", a, bits) | f.cast("bitcast", b, bits), a.kind)


def _float_sign(x: Register) -> Register:
    return _select(x > 0, 1.0, _select(x < 0, -1.0, x + 0.0))


def float_divmod(a: Register, b: Register, truncated: Register) -> tuple[Register, Register]:
    """Python's `divmod`, given C's `fmod(a, b)`."""
    f = a.function
    crosses = truncated.differs(0) & ((b < 0) ^ (truncated < 0))
    divides, zero = truncated.equals(0), f.intrinsic("copysign", 0.0, b)
    remainder = _select(divides, zero, _select(crosses, truncated + b, truncated))
    exact = (a - truncated) / b
    whole = f.intrinsic("rint", _select(crosses, exact - 1, exact))
    return _select(b.equals(0), a / b, _select(whole.equals(0), f.intrinsic("copysign", 0.0, a / b), whole)), remainder


def _divided(a: Register, divisor: int) -> Register:
    """Rounded down, for a positive divisor. For a negative `a`, that is `~(~a // divisor)`."""
    if divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1
    sign = a >> int(a.kind[1:]) - 1
    return a.function.binary("udiv", a ^ sign, divisor) ^ sign


def _left_over(a: Register, divisor: int) -> Register:
    return a & divisor - 1 if divisor.bit_count() == 1 else a - _divided(a, divisor) * divisor


def _signed_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    f = a.function
    if b.number is not None and b.number > 0:
        return _divided(a, int(b.number)), _left_over(a, int(b.number))
    divisor = _select(b.equals(0) | b.equals(-1), 1, b)  # the two divisors that can trap
    quotient, remainder = f.binary("sdiv", a, divisor), f.binary("srem", a, divisor)
    crosses = remainder.differs(0) & ((remainder ^ divisor) < 0)
    quotient = _select(b.equals(-1), -a, _select(crosses, quotient - 1, quotient))
    return _select(b.equals(0), 0, quotient), _select(crosses, remainder + divisor, remainder)


def _unsigned_division(opcode: str) -> Operation:
    return lambda a, b: _select(b.equals(0), 0, a.function.binary(opcode, a, _select(b.equals(0), 1, b)))


def _integer_power(base: Register, exponent: Register) -> Register:
    """By squaring, for as many bits as the exponent has if it is a constant, else for all."""
    f, bits = base.function, int(base.kind[1:])
    result = f.constant(base.kind, 1)
    for bit in range(bits if exponent.number is None else (int(exponent.number) % 2**bits).bit_length()):
        result, base = _select((exponent >> bit & 1).differs(0), result * base, result), base * base
    return result


def _shift(opcode: str) -> Operation:
    def shift(a: Register, count: Register) -> Register:
        f, last = a.function, int(a.kind[1:]) - 1
        shifted = f.binary(opcode, a, f.intrinsic("umin", count, last))
        return shifted if opcode == "ashr" else _select(f.compare("ugt", count, last), 0, shifted)

    return shift


def _xor(a: Register, b: Register | int) -> Register:
    """Without `freeze`, instruction selection takes seconds to follow known bits through the rounds of a hash."""
    result = a ^ b
    return a.function.pure(result.kind, result.width, f"freeze {result}")


def _threefry(key: Register, counter: Register) -> Register:
    f = key.function
    words = SimpleNamespace(
        add=Register.__add__,
        bitwise_or=Register.__or__,
        bitwise_xor=_xor,
        left_shift=Register.__lshift__,
        right_shift=lambda x, count: f.binary("lshr", x, count),
    )

    def resize(x: Register, dtype: DType) -> Register:
        return f.cast("trunc", x, "i32") if x.kind == "i64" else f.cast("zext", x, "i64")

    return cast(Register, encrypt(words, resize, key, counter))


_ANY: dict[str, Operation] = {
    "add": Register.__add__,
    "subtract": Register.__sub__,
    "multiply": Register.__mul__,
    "negative": Register.__neg__,
    "equal": Register.equals,
    "not_equal": Register.differs,
    "less": Register.__lt__,
    "less_equal": Register.__le__,
    "bitwise_and": Register.__and__,
    "bitwise_or": Register.__or__,
    "bitwise_xor": _xor,
    "bitwise_not": Register.__invert__,
}
_FLOAT: dict[str, Operation] = _ANY | {
    "add_terms": lambda a, b: a.function.binary("fadd contract", a, b),
    "scale": _scale,
    "divide": Register.__truediv__,
    # The inner choice is one instruction, which yields its second operand if either is NaN.
    "maximum": lambda a, b: _select(b.differs(b), b, _select(b > a, b, a)),
    "minimum": lambda a, b: _select(b.differs(b), b, _select(b < a, b, a)),
    "absolute": _intrinsic("fabs"),
    "copysign": _intrinsic("copysign"),
    "sign": _float_sign,
    "bitwise_or": _float_or,
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
}
_SIGNED: dict[str, Operation] = _ANY | {
    "maximum": _intrinsic("smax"),
    "minimum": _intrinsic("smin"),
    "absolute": lambda x: _select(x < 0, -x, x),
    "sign": lambda x: x.function.intrinsic("smax", x.function.intrinsic("smin", x, 1), -1),
    "floor_divide": lambda a, b: _signed_divmod(a, b)[0],
    "remainder": lambda a, b: _signed_divmod(a, b)[1],
    "power": _integer_power,
    "left_shift": _shift("shl"),
    "right_shift": _shift("ashr"),
}
_UNSIGNED: dict[str, Operation] = _SIGNED | {
    "less": _unsigned("ult"),
    "less_equal": _unsigned("ule"),
    "maximum": _intrinsic("umax"),
    "minimum": _intrinsic("umin"),
    "absolute": lambda x: x,
    "sign": lambda x: x.function.intrinsic("umin", x, 1),
    "floor_divide": _unsigned_division("udiv"),
    "remainder": _unsigned_division("urem"),
    "right_shift": _shift("lshr"),
    "threefry": _threefry,
}
_BOOLEAN = _UNSIGNED | {
    "add": Register.__or__,
    "multiply": Register.__and__,
    "maximum": Register.__or__,
    "minimum": Register.__and__,
}
_BY_KIND = {"f": _FLOAT, "V": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _BOOLEAN}


def instructions_for(name: str, dtype: DType) -> Operation | None:
    """The operation on operands of `dtype`; None for those that need the maths library."""
    return _BY_KIND[dtype.kind].get(name)
