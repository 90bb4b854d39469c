"""The determinant as a primitive, and its gradient, the matrix of cofactors, which exists at singular matrices too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.primitive import Params
from pullback.core.trace import unstaged
from pullback.core.types import Value, is_complex
from pullback.primitives import elementwise as ops
from pullback.primitives.complex_numbers import conjugated, magnitude
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import cast, equal, less, stop_gradient, where
from pullback.primitives.linalg import (
    Determinant,
    OnMatrices,
    adjoint,
    as_matrix,
    as_row,
    columns_of,
    flipped,
    identity_like,
    inner,
    inverse,
    mask,
    product,
    reduced_along,
    rows_of,
    slogdet,
    svd,
)
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.primitives.shape import concatenate, embed, full, iota, reduce_sum
from pullback.transforms.autodiff.forward import jvp_flat
from pullback.transforms.control_flow.branch import run_branch

_POLYNOMIAL = 3  # rows, up to which the cofactors are written out


def _small_cofactors(a: Value) -> Value:
    n = a.shape[-1]

    def turned(down: int, across: int) -> Value:
        rows = concatenate(rows_of(a, down, n), rows_of(a, 0, down), axis=a.ndim - 2)
        return concatenate(columns_of(rows, across, n), columns_of(rows, 0, across), axis=a.ndim - 1)

    if n == 3:
        return turned(1, 1) * turned(2, 2) - turned(1, 2) * turned(2, 1)
    return where(mask(equal, a), turned(1, 1), -turned(1, 1)) if n == 2 else full(a.shape, 1, a.dtype)


def _balance(a: Value, axis: int) -> Value:
    """Constants by which to divide the rows or columns to make them equally large. Their product is 1."""
    size = reduced_along(reduce_max, magnitude(stop_gradient(a)), axis)
    logarithm = ops.log(where(equal(size, 0), 1, size))
    return cast(exp(logarithm - reduced_along(reduce_sum, logarithm, -3 - axis) / a.shape[-1]), a.dtype)


def _smooth_cofactors(a: Value) -> Value:
    """By a formula that is smooth at singular matrices too.

    Constant rotations gather the three smallest singular values in a corner, whose cofactors are polynomials. Only
    the rest is inverted, so derivatives up to the fourth are accurate at any rank.
    """
    n, k = a.shape[-1], a.shape[-1] - _POLYNOMIAL
    weights = _balance(a, -1)
    weights = weights * _balance(a / weights, -2)
    a = a / weights
    u, s, vt = svd(stop_gradient(a), vectors="reduced")[:3]
    s, largest = as_row(s), columns_of(as_row(s), 0, 1)
    floor = where(less(iota(count=n), k), where(equal(largest, 0), 1, largest) * float(np.finfo(a.dtype).eps), 0)
    b = identity_like(a) * cast(ops.maximum(s, floor), a.dtype) + product(adjoint(u), a - stop_gradient(a), adjoint(vt))
    top, bottom = rows_of(b, 0, k), rows_of(b, k, n)
    regular, corner = columns_of(top, 0, k), columns_of(bottom, k, n)
    inverted = inverse(regular)
    right = concatenate(-product(inverted, columns_of(top, k, n)), identity_like(corner), axis=a.ndim - 2)
    left = concatenate(-product(columns_of(bottom, 0, k), inverted), identity_like(corner), axis=a.ndim - 1)
    complement = product(bottom, right)
    minors = _small_cofactors(complement)
    volume = as_matrix(inner(complement, minors) / 3)
    padded = embed(volume * inverted, window=((0, 1),) * a.ndim, shape=a.shape)
    adjugate = padded + product(right, flipped(minors), left)
    factor = as_matrix(slogdet(product(u, vt))[0] * det(regular)[0])
    return factor * product(conjugated(u), flipped(adjugate), conjugated(vt)) / weights


class _Cofactors(OnMatrices):
    """Of real matrices. Their value is usually the determinant times the transposed inverse, which is far quicker.

    Near a singular matrix the errors of those two cancel, since compiled code takes both from one factorisation. Their
    derivatives would not, so those always come from the smooth formula.
    """

    def expand(self, a: Value) -> list[Value]:
        (volume,), inverted, limits = det(a), inverse(a, lenient=True), np.finfo(a.dtype)
        quick, axes = as_matrix(volume) * flipped(inverted), (a.ndim - 2, a.ndim - 1)
        condition = reduce_max(magnitude(a), axes=axes) * reduce_max(magnitude(inverted), axes=axes)
        in_range = ops.bitwise_and(
            less(float(limits.tiny), magnitude(volume)), less(magnitude(volume), float(limits.max))
        )
        sound = ops.bitwise_and(in_range, less(condition, 0.1 / float(limits.eps)))
        all_sound = reduce_min(sound, axes=tuple(range(sound.ndim))) if sound.ndim else sound
        return run_branch(all_sound, lambda: [quick], lambda: [_smooth_cofactors(a)])

    def eagerly(self, args: Sequence[Value], params: Params) -> list[Value]:
        with unstaged():
            return [_smooth_cofactors(*args)]

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return jvp_flat(lambda a: [_smooth_cofactors(a)], args, tangents)


cofactors = _Cofactors("cofactors", NotImplemented, lambda m, n: [(n, n)], NotImplemented)


def _det_tangent(out: list[Value], args: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    (a,) = args
    if a.shape[-1] <= _POLYNOMIAL:
        return [inner(tangents[0], _small_cofactors(a))]
    return [inner(tangents[0], _smooth_cofactors(a) if is_complex(a.dtype) or 0 in a.shape else cofactors(a)[0])]


det: OnMatrices = Determinant("det", lambda a: [np.linalg.det(a)], lambda m, n: [()], _det_tangent)
