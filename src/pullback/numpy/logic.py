"""Comparisons, logic, bit operations and `where`."""

from __future__ import annotations

import math
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.types import BOOL, Value, is_complex, is_float
from pullback.numpy import kinks
from pullback.numpy.arguments import is_traced
from pullback.numpy.conversion import asarray, read
from pullback.numpy.positions import nonzero
from pullback.numpy.promotion import Binary, binary, comparison, floating, is_weak, operand, promoted, unary
from pullback.numpy.reductions import all
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import parts
from pullback.primitives.elementary import copysign
from pullback.primitives.kinds import Rule
from pullback.primitives.placement import gpu_of, moved


def _logical(ufunc: np.ufunc, rule: Rule, doc: str) -> Binary:
    def on_truths(x: Value, y: Value) -> Value:
        return rule(ops.cast(x, BOOL), ops.cast(y, BOOL))

    return binary(ufunc, on_truths, doc, lambda x, y: rule(read(x, BOOL), read(y, BOOL)))


def _float_test(rule: Rule, ordinary: bool) -> Rule:
    """A complex number gives the `ordinary` answer, that of an integer, only if both its parts do."""

    def test(x: Value) -> Value:
        if is_complex(x.dtype):
            return (ops.bitwise_and if ordinary else ops.bitwise_or)(*map(rule, parts(x)))
        return rule(x) if is_float(x.dtype) else (ops.equal if ordinary else ops.not_equal)(x, x)

    return test


def finite(x: Value) -> Value:
    return ops.less(ops.absolute(x), math.inf)


equal = comparison(np.equal, ops.equal, "`x1 == x2`.")
not_equal = comparison(np.not_equal, ops.not_equal, "`x1 != x2`.")
less = comparison(np.less, ops.less, "`x1 < x2`.")
less_equal = comparison(np.less_equal, ops.less_equal, "`x1 <= x2`.")
greater = comparison(np.greater, lambda x, y: ops.less(y, x), "`x1 > x2`.")
greater_equal = comparison(np.greater_equal, lambda x, y: ops.less_equal(y, x), "`x1 >= x2`.")

logical_and = _logical(np.logical_and, ops.bitwise_and, "Whether both are nonzero.")
logical_or = _logical(np.logical_or, ops.bitwise_or, "Whether either is nonzero.")
logical_xor = _logical(np.logical_xor, ops.bitwise_xor, "Whether exactly one is nonzero.")
logical_not = unary(np.logical_not, lambda x: ops.bitwise_not(ops.cast(x, BOOL)), "Whether `x` is zero.")

bitwise_and = binary(np.bitwise_and, ops.bitwise_and, "`x1 & x2`.")
bitwise_or = binary(np.bitwise_or, ops.bitwise_or, "`x1 | x2`.")
bitwise_xor = binary(np.bitwise_xor, ops.bitwise_xor, "`x1 ^ x2`.")
left_shift = binary(np.left_shift, ops.left_shift, "`x1 << x2`.")
right_shift = binary(np.right_shift, ops.right_shift, "`x1 >> x2`.")
invert = unary(np.invert, ops.bitwise_not, "`~x`.")

isnan = unary(np.isnan, _float_test(lambda x: ops.not_equal(x, x), False), "Whether `x` is NaN.")
isinf = unary(np.isinf, _float_test(lambda x: ops.equal(ops.absolute(x), math.inf), False), "Whether `x` is infinite.")
isfinite = unary(np.isfinite, _float_test(finite, True), "Whether `x` is neither infinite nor NaN.")
signbit = unary(np.signbit, lambda x: ops.less(copysign(1, x), 0), "Whether `x` has a minus sign, as -0.0 has.")


def isposinf(x: ArrayLike) -> Array:
    """Whether `x` is `inf`."""
    return equal(x, math.inf)


def isneginf(x: ArrayLike) -> Array:
    """Whether `x` is `-inf`."""
    return equal(x, -math.inf)


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the dtype is complex, whatever the elements are."""
    return is_complex(x.dtype if isinstance(x, Array) else read(x).dtype)


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def iscomplex(x: ArrayLike) -> Array:
    """Whether each element has an imaginary part other than 0."""
    return not_equal(Array(read(x)).imag, 0)


def isreal(x: ArrayLike) -> Array:
    """Whether each element has the imaginary part 0."""
    return ~iscomplex(x)


@combines("a")
def real_if_close(a: ArrayLike, tol: float = 100) -> Array:
    """The real part if every imaginary one is below `tol` (if over 1, in machine epsilons), and else `a`."""
    if not iscomplexobj(x := asarray(a)):
        return x
    close = all(abs(x.imag) < (tol * np.finfo(x.dtype).eps if tol > 1 else tol))
    if is_traced(close):
        cause = "real_if_close of a traced array would have a dtype that depends on its values"
        raise error(TypeError, cause, "Take .real, or keep it complex.")
    return x.real if close else x


@overload
def where(condition: ArrayLike, /) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array: ...
def where(condition: ArrayLike, x: ArrayLike | None = None, y: ArrayLike | None = None, /) -> Any:
    """`x` where `condition` holds and `y` elsewhere. The side not taken adds nothing to a derivative, even if NaN.

    With neither, it is `nonzero(condition)`.
    """
    if x is None or y is None:
        if x is not y:
            raise error(ValueError, "where got only one of x and y", "Pass both, or neither for the indices.")
        return nonzero(condition)
    refuse_mixing(condition, x, y)
    test = operand(condition)
    values, weak = promoted(x, y)
    return Array(kinks.apply(ops.where, read(test, BOOL), *values), weak and is_weak(test))


@combines("a", "b", "rtol", "atol")
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. Infinities are close only to themselves."""
    x, y = operand(a), Array(*floating(b, or_complex=True))
    close = (less_equal(abs(x - y), abs(y) * rtol + atol) & isfinite(y)) | equal(x, y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere, as a boolean scalar array."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@combines("a1", "a2")
@any_length
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Whether the shapes and all the elements are equal, as a boolean scalar array."""
    x, y = Array(read(a1)), Array(read(a2))
    if x._value.shape != y._value.shape:
        return Array(moved(np.False_, gpu_of(x._read(), y._read())))
    return all(equal(x, y) | (isnan(x) & isnan(y)) if equal_nan else equal(x, y))
