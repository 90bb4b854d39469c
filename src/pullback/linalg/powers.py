"""Whole powers of a matrix, and its exponential."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64, INDEX
from pullback.functional.control import fori_loop
from pullback.linalg.operands import check_matrices, matrices
from pullback.linalg.systems import inv, solve
from pullback.numpy.arguments import integer
from pullback.primitives.elementwise import cast, stop_gradient
from pullback.primitives.linalg import identity_like
from pullback.primitives.placement import beside

# The numerator of the Padé approximant of degree 13, and the norm up to which it and its derivative are exact in
# float64: Al-Mohy and Higham, "Computing the Fréchet derivative of the matrix exponential" (2009).
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_REACH = 4.74


def matrix_power(a: ArrayLike, n: int) -> Array:
    """`a` multiplied by itself `n` times, or its inverse `-n` times."""
    x, n = xp.asarray(a), integer(n, "the power of a matrix")
    check_matrices("matrix_power", x, square=True)
    if n <= 0:
        return matrix_power(inv(x), -n) if n else Array(beside(identity_like(x._read()), x._read()))
    result = Array(x._read())
    for bit in f"{n:b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


def _log2_growth(a: Array) -> Array:
    """A bound on how fast the high powers of `a` grow, as in Al-Mohy and Higham's scaling algorithm of 2009.

    The norm is one too. But for a matrix such as `[[1, 1e17], [0, -1]]` it would halve the diagonal below rounding.
    """
    sizes = abs(a)
    sums, logs = sizes.sum(-2, keepdims=True), []  # of the columns of each power, over the norm of the one before
    for power in range(1, 6):
        logs.append(xp.log2(ratio := xp.maximum(sums.max(-1, keepdims=True), np.finfo(FLOAT64).tiny)))
        sums = (sums / ratio) @ sizes if power < 5 else sums
    return xp.maximum(sum(logs[:4]) / 4, sum(logs) / 5)


@combines("A")
def expm(A: ArrayLike) -> Array:
    """The matrix exponential, by scaling and squaring."""
    given, finish = matrices("expm", A, square=True)
    if 0 in given.shape:
        return finish(given)
    value = cast(given, np.promote_types(given.dtype, FLOAT64))  # each squaring doubles the rounding error
    excess = _log2_growth(Array(stop_gradient(value))) - math.log2(_REACH)
    halvings = xp.where(xp.isfinite(excess), xp.ceil(xp.maximum(excess, 0)), 0)
    a = Array(value) * xp.exp2(-halvings)
    a2 = a @ a
    a4 = a2 @ a2
    a6 = a4 @ a2

    def even_polynomial(c: list[float]) -> Array:
        low = c[0] * np.eye(a.shape[-1]) + c[1] * a2 + c[2] * a4 + c[3] * a6
        return xp.add(low, a6 @ (c[4] * a2 + c[5] * a4 + c[6] * a6))

    even, odd = even_polynomial(_PADE[::2]), a @ even_polynomial(_PADE[1::2])
    ratio = solve(below := even - odd, above := even + odd)
    ratio = ratio + solve(below, above - below @ ratio)  # pivoting mixes rows of very different sizes

    def square(i: Array, x: Array) -> Array:
        return xp.where(i < halvings, x @ x, x)

    result = fori_loop(0, halvings.max().astype(INDEX), square, ratio)
    return finish(cast(result._read(), given.dtype))
