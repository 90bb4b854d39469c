"""Norms of vectors and matrices. They overflow only where the result does, and their gradient at 0 is 0."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.tracebacks import user_facing
from pullback.core.types import Value, accumulator, is_complex, real_dtype
from pullback.linalg.factorisations import svdvals
from pullback.linalg.operands import check_matrices, matrices
from pullback.numpy import squares
from pullback.numpy.arguments import Integers, check_option, to_axes, untraced
from pullback.numpy.promotion import floating
from pullback.numpy.reductions import as_root_of_squares, root_of_squares
from pullback.primitives import elementwise as ops
from pullback.primitives import linalg
from pullback.primitives.complex_numbers import magnitude
from pullback.primitives.corners import stirred, with_corner_at_zero
from pullback.primitives.placement import beside
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.primitives.shape import full, kept, reduce_sum, reduced, reshape_to


def _p_norm(x: Value, axes: tuple[int, ...], p: float) -> Value:
    if any(x.shape[axis] == 0 for axis in axes) and p >= 0:
        return beside(full(reduced(x, axes).shape, 0, real_dtype(x.dtype)), x)
    if p == 2:
        return root_of_squares(x, axes)
    sizes = magnitude(x)
    x = sizes if is_complex(x.dtype) else x
    if p in (0, 1):
        return reduce_sum(sizes if p else ops.cast(ops.not_equal(x, 0), x.dtype), axes=axes)
    extreme = (reduce_max if p > 0 else reduce_min)(sizes, axes=axes)
    if math.isinf(p):
        return extreme
    unit = ops.stop_gradient(extreme)
    unit = ops.where(ops.bitwise_and(ops.less(0, unit), ops.less(unit, math.inf)), unit, 1)
    scaled = ops.divide(x, reshape_to(unit, kept(x.shape, axes)))
    powers = ops.power(scaled if p % 2 == 0 else ops.absolute(scaled), p)  # an even power is smooth at 0
    length = ops.multiply(ops.power(reduce_sum(powers, axes=axes), 1 / p), unit)
    return with_corner_at_zero(length, lambda: stirred(x, axes))


@any_length
def vector_norm(x: ArrayLike, /, *, axis: Integers | None = None, keepdims: bool = False, ord: float = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over the axes, by default all. `ord` may be `inf`, or 0 to count nonzeros."""
    if isinstance(ord, str):
        raise error(ValueError, f"ord={ord!r} is not a norm of vectors", "Pass a number, or two axes for matrices.")
    value = floating(x, or_complex=True)[0]
    axes = tuple(sorted(to_axes(axis, value.ndim)))
    wide, p = squares.cast(value, accumulator(value.dtype)), float(untraced(ord, "ord"))
    result = _p_norm(wide, axes, p)
    result = ops.cast(reshape_to(result, kept(value.shape, axes)) if keepdims else result, real_dtype(value.dtype))
    return as_root_of_squares(result, wide, axes, 1, squares.Origin("norm", [value])) if p == 2 else Array(result)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The Frobenius or nuclear ("nuc") norm, or the extreme column sum (±1), singular value (±2) or row sum (±inf)."""
    check_option("ord", untraced(ord, "ord"), "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    a = Array(floating(x, or_complex=True)[0])
    check_matrices("matrix_norm", a)
    if isinstance(ord, str):
        result = xp.sum(svdvals(a), -1) if ord == "nuc" else vector_norm(a, axis=(-2, -1))
    else:
        sizes = svdvals(a) if abs(ord) == 2 else xp.sum(abs(a), -2 if abs(ord) == 1 else -1)
        result = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
        if abs(ord) == 2:
            result = Array(with_corner_at_zero(result._read(), lambda: stirred(a._read(), (a.ndim - 2, a.ndim - 1))))
    return xp.reshape(result, (*result.shape, 1, 1), copy=True) if keepdims else result


@user_facing
def norm(x: ArrayLike, ord: float | str | None = None, axis: Integers | None = None, keepdims: bool = False) -> Array:
    """`vector_norm` over one axis or `matrix_norm` over two. By default, the Euclidean length of all the elements."""
    a = xp.asarray(x)
    axes = to_axes(axis, a.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise error(ValueError, f"norm runs over one axis or two, not {len(axes)}", "Use pb.linalg.vector_norm.")
    if ord is None or len(axes) == 1:
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)  # type: ignore[arg-type]
    result = matrix_norm(xp.moveaxis(a, axes, (-2, -1)), ord=ord)
    return xp.reshape(result, kept(a.shape, axes), copy=True) if keepdims else result


def cond(x: ArrayLike, p: float | str | None = None) -> Array:
    """The condition number in the matrix norm `p`, by default 2. That of a singular matrix is infinite."""
    by_values = p is None or p in (2, -2)
    a, finish = matrices("cond", x, square=not by_values)
    if 0 in a.shape[-2:]:
        raise error(np.linalg.LinAlgError, "an empty matrix has no condition number")
    if p is None or by_values:
        s = svdvals(Array(a))
        singular, ratio = s[..., 0] == 0, (s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1])
    else:
        singular = Array(linalg.slogdet(ops.stop_gradient(a))[0]) == 0
        inverse = linalg.inverse(ops.where(linalg.as_matrix(singular._read()), linalg.identity_like(a), a))
        ratio = matrix_norm(Array(a), ord=p) * matrix_norm(Array(inverse), ord=p)
    return finish(xp.where(singular, math.inf, ratio)._read())
