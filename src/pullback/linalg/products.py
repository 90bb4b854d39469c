"""Products and diagonals, with the arguments that the array API standard gives them in `linalg`."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.tracebacks import user_facing
from pullback.numpy.arguments import check_ndim


@user_facing
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of the vectors of three elements along an axis."""
    return xp.cross(x1, x2, axis=axis)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of the last two axes."""
    return xp.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Array:
    """The sum of a diagonal of the last two axes."""
    return xp.trace(x, offset, -2, -1, dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of every element of one vector times every element of another."""
    for vector in (x1, x2):
        check_ndim("linalg.outer", xp.asarray(vector), 1, 1)
    return xp.outer(x1, x2)


@combines("arrays")
def multi_dot(arrays: Sequence[ArrayLike]) -> Array:
    """The product of two or more matrices, in a cheap order. The first and the last may be vectors."""
    factors = list(map(xp.asarray, arrays))
    if len(factors) < 2:
        raise error(ValueError, "multi_dot needs at least two arrays")
    for position, x in enumerate(factors):
        check_ndim("multi_dot", x, 2 - (position in (0, len(factors) - 1)), 2)

    def saving(i: int) -> int:
        """How many fewer elements the product of a pair has than the pair."""
        left, right = factors[i : i + 2]
        return left.size + right.size - left.size * right.size // max(1, right.shape[0]) ** 2

    while len(factors) > 1:
        i = max(range(len(factors) - 1), key=saving)
        factors[i : i + 2] = [factors[i] @ factors[i + 1]]
    return factors[0]
