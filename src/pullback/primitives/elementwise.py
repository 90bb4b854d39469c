"""Elementwise primitives: how partial derivatives become rules, then arithmetic, comparisons and logic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core._native import guarded_product
from pullback.core.errors import error
from pullback.core.primitive import INTEGERS, NEVER, Params, Primitive, Pullback, Work
from pullback.core.program import Op
from pullback.core.trace import thread
from pullback.core.types import BOOL, FLOAT64, DType, Shape, Type, Value, is_float
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import align_batched, broadcast_to, sized, unbroadcast
from pullback.primitives.truncation import truncated

# `partial(out, *args)` gives an array, a Python number, or booleans for a derivative that is 1 or 0.
# One that is a constant integer may be given as such.
Partial = Callable[..., Value] | int


class Elementwise(Primitive):
    """Broadcasts its operands, which have one dtype, of one of the `kinds`. Rules may pass Python numbers too.

    `cost` is the price of one element in simple operations, by which the compiler chooses what to keep and to thread.
    `libm` is its name in C's maths library, if it has one. The back ends then need no code of their own for it.
    """

    work, fails_on, keeps_zeros = Work.ELEMENTWISE, NEVER, True

    def __init__(
        self,
        name: str,
        compute: Rule,
        partials: Partial | Sequence[Partial | None] = (),
        kinds: str = "f",
        result: DType | None = None,
        *,
        cost: int,
        libm: str | None = None,
    ) -> None:
        super().__init__(name)
        self.compute, self.kinds, self.result, self.cost, self.libm = compute, kinds, result, cost, libm
        self.partials = tuple(partials) if isinstance(partials, Sequence) else (partials,)
        self.linear = all(type(partial) is int for partial in self.partials)
        self.chained = bool(self.partials) and type(self).vjp is Elementwise.vjp
        if isinstance(compute, np.ufunc) and type(self).eagerly is Primitive.eagerly:
            self.ufunc = compute

    def typed(self, args: tuple[Value, ...]) -> tuple[Value, ...]:
        scalar = [x for x in args if type(x) not in (float, int)][-1].dtype.type
        return tuple([scalar(x) if type(x) in (float, int) else x for x in args])

    def infer(self, *types: Type, **params: Any) -> Type:
        shape = types[0].shape
        if any(x.shape != shape for x in types):
            try:
                shape = sized(np.broadcast_shapes(*(x.shape for x in types)), BOOL).shape
            except ValueError:
                cause = f"{self.name}: the shapes {' and '.join(str(x.shape) for x in types)} do not broadcast"
                remedy = "From the last axis back, lengths must match or be 1: reshape, or add an axis with x[:, None]."
                raise error(ValueError, cause, remedy) from None
        return Type(shape, params.get("dtype", self.result or types[-1].dtype))

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        out, total = self(*args), None
        for partial, tangent in zip(self.partials, tangents, strict=False):
            if partial and tangent is not None:
                term = _chain(tangent, _at(partial, (out, *args)))
                total = term if total is None else add_terms(total, term)
        return out, None if total is None else broadcast_to(total, out.shape)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback | None]:
        out, shapes = self(*args), [x.shape if wanted else None for x, wanted in zip(args, active, strict=True)]
        saved = () if self.linear else (out, *args)

        def pullback(ct: Value) -> list[Value]:
            return [
                None if shape is None or not partial else self.term(ct, _at(partial, saved), shape)
                for partial, shape in zip(self.partials, shapes, strict=True)
            ]

        return out, pullback if self.partials else None

    @staticmethod
    def term(ct: Value, partial: Value, shape: Shape) -> Value:
        """The cotangent of an operand with this partial derivative and shape."""
        return unbroadcast(_chain(ct, partial), shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        lanes = list(zip(args, batched, strict=True))
        ndim = len(self.infer(*(Type(x.shape[flag:], x.dtype) for x, flag in lanes), **params).shape)
        return self(*(align_batched(x, ndim) if flag else x for x, flag in lanes), **params), True

    def differentiable(self, active: Sequence[bool], op: Op) -> Sequence[bool]:
        return [bool(self.partials)]

    def nonlinear_step(self, active: Sequence[bool], params: Params) -> Primitive | None:
        if not self.partials or not is_float(params.get("dtype", FLOAT64)):  # it is constant in pieces
            return self
        return None if self is where else super().nonlinear_step(active, params)


def _at(partial: Partial, values: Sequence[Value]) -> Value:
    return partial if isinstance(partial, int) else partial(*values)


def _chain(derivative: Value, partial: Value) -> Value:
    if type(partial) is int:
        return derivative if partial == 1 else negative(derivative) if partial == -1 else multiply(derivative, partial)
    if partial.dtype.kind == "b":
        return where(partial, derivative, 0)
    return scale(derivative, partial)


def _guarded_product(a: Value, b: Value) -> Value:
    if a.dtype.kind == "c":
        product = np.multiply(a, b)
        return np.where(np.isnan(product) & ((a == 0) | (b == 0)), 0, product)
    return guarded_product(a, b).astype(a.dtype, copy=False)


def _convert(x: Value, dtype: DType) -> Value:
    """From complex to real, it takes the real part."""
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        x = x.real
    return truncated(x, dtype) if dtype.kind in "iu" and is_float(x.dtype) else x.astype(dtype)


class _Convert(Elementwise):
    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return self(*args, **params), self(*tangents, **params) if is_float(params["dtype"]) else None

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback | None]:
        source = args[0].dtype
        return self(*args, **params), lambda ct: [self(ct, dtype=source)]


class _Power(Elementwise):
    fails_on = INTEGERS

    def eagerly(self, args: Sequence[Value], params: Params) -> Any:
        if args[1].dtype.kind == "i" and np.any(args[1] < 0):
            raise negative_power(thread.place)
        return super().eagerly(args, params)


def negative_power(place: Any) -> Exception:
    return error(ValueError, "integers cannot be raised to negative powers", "Convert the base to a float.", place)


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        raise error(
            TypeError, f"converting {x.dtype} to {dtype} would drop the imaginary part", "Take .real or abs() first."
        )
    return convert(x, dtype=dtype)


def _share(wins: Value, x: Value, y: Value) -> Value:
    """1 where `x` wins and 0 where it loses. A tie is shared, and a NaN passes the derivative on."""
    return where(equal(x, y), 0.5, cast(bitwise_or(wins, not_equal(x, x)), x.dtype))


def _power_by_base(out: Value, x: Value, y: Value) -> Value:
    return scale(y, power(x, y - 1))  # guarded, as x**0 is constant even at 0


def _power_by_exponent(out: Value, x: Value, y: Value) -> Value:
    return scale(out, log(x))  # guarded, as 0**y is constant for y > 0


_ANY, _NUMBER, _BITS = "biuf", "iuf", "biu"
_PRODUCT_RULE = (lambda out, x, y: y, lambda out, x, y: x)

convert = _Convert("convert", _convert, 1, _ANY, cost=1)
stop_gradient = Elementwise("stop_gradient", lambda x: x, kinds=_ANY, cost=1)
where = Elementwise(
    "where", np.where, (None, lambda out, c, x, y: c, lambda out, c, x, y: bitwise_not(c)), kinds=_ANY, cost=1
)

add = Elementwise("add", np.add, (1, 1), _ANY, cost=1)
# The sum of two derivatives. Unlike `add` it promises nothing about the sign of a zero, so zeros can be dropped.
add_terms = Elementwise("add_terms", np.add, add.partials, cost=1)
subtract = Elementwise("subtract", np.subtract, (1, -1), _NUMBER, cost=1)
negative = Elementwise("negative", np.negative, -1, _NUMBER, cost=1)
multiply = Elementwise("multiply", np.multiply, _PRODUCT_RULE, _ANY, cost=1)
# The zero rule: a product that is 0 when either factor is, even if the other is infinite or NaN.
scale = Elementwise("scale", _guarded_product, _PRODUCT_RULE, cost=4)
scale.ufunc = guarded_product
divide = Elementwise("divide", np.divide, (lambda out, x, y: 1 / y, lambda out, x, y: -(out / y)), cost=4)
multiply.linear_in = scale.linear_in = (0, 1)
divide.linear_in = (0,)
floor_divide = Elementwise("floor_divide", np.floor_divide, kinds=_NUMBER, cost=40)
remainder = Elementwise("remainder", np.remainder, (1, lambda out, x, y: -floor_divide(x, y)), _NUMBER, cost=40)
power = _Power("power", np.power, (_power_by_base, _power_by_exponent), _NUMBER, cost=80, libm="pow")
log = Elementwise("log", np.log, lambda out, x: 1 / x, cost=20, libm="log")

maximum = Elementwise(
    "maximum",
    np.maximum,
    (lambda out, x, y: _share(less(y, x), x, y), lambda out, x, y: _share(less(x, y), y, x)),
    _ANY,
    cost=1,
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    (lambda out, x, y: _share(less(x, y), x, y), lambda out, x, y: _share(less(y, x), y, x)),
    _ANY,
    cost=1,
)
maximum.selects = minimum.selects = scale.selects = True
absolute = Elementwise("absolute", np.absolute, lambda out, x: sign(x), _ANY, cost=1)
sign: Elementwise = Elementwise("sign", np.sign, kinds=_NUMBER, cost=1)
sign.compute = lambda x: np.sign(x) + x.dtype.type(0)  # bfloat16's own keeps the sign of a zero
floor = Elementwise("floor", np.floor, cost=1, libm="floor")
ceil = Elementwise("ceil", np.ceil, cost=1, libm="ceil")
trunc = Elementwise("trunc", np.trunc, cost=1, libm="trunc")
rint = Elementwise("rint", np.rint, cost=1, libm="rint")

equal = Elementwise("equal", np.equal, kinds=_ANY, result=BOOL, cost=1)
not_equal = Elementwise("not_equal", np.not_equal, kinds=_ANY, result=BOOL, cost=1)
less: Elementwise = Elementwise("less", np.less, kinds=_ANY, result=BOOL, cost=1)
less_equal = Elementwise("less_equal", np.less_equal, kinds=_ANY, result=BOOL, cost=1)

# As `where`, with no derivative, for a condition that hardly ever holds. A CPU goes on before it knows the condition.
seldom = Elementwise("seldom", np.where, cost=1)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, kinds=_BITS, cost=1)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, kinds=_BITS, cost=1)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, kinds=_BITS, cost=1)
bitwise_not: Elementwise = Elementwise("bitwise_not", np.invert, kinds=_BITS, cost=1)
left_shift = Elementwise("left_shift", np.left_shift, kinds="iu", cost=1)
right_shift = Elementwise("right_shift", np.right_shift, kinds="iu", cost=1)
