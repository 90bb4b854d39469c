"""Least squares and linear systems, by the triangle R of a QR factorisation.

With few unknowns they are straight arithmetic, which vectorises across the lanes of a `vmap`. With more, LAPACK does
them. A matrix is given by its columns, as the rows of an array.
"""

from __future__ import annotations

import numpy as np

import pullback.numpy as xp
from pullback import linalg
from pullback.core.array import Array
from pullback.functional.failures import with_leniency
from pullback.scipy.optimize.problems import epsilon

FEW = 6  # unknowns


def norm(x: Array) -> Array:
    return xp.sqrt(xp.sum(x * x, -1))


def factorise(columns: Array, right: Array) -> tuple[Array, Array]:
    """R, and `Q.T @ right`. Modified Gram-Schmidt is as stable for these two as reflections are (Björck, 1967)."""
    n, m = columns.shape
    if n > FEW:
        matrix = xp.pad(xp.concatenate([columns, right[None]]).T, ((0, max(n - m, 0)), (0, 0)))
        with with_leniency(True):
            both = xp.asarray(linalg.qr(matrix, mode="r"))
        return both[:n, :n], both[:n, n]
    rest, zero = [*xp.unstack(columns), right], xp.zeros((), right.dtype)
    rows: list[list[Array]] = []
    for j in range(n):
        column, *rest = rest
        square, *products = (xp.sum(column * other) for other in (column, *rest))
        noise = (2 * epsilon(right)) ** 2 * sum(row[j] * row[j] for row in rows)
        inverse = xp.where(square <= noise, 0, 1 / square)  # a column that earlier ones explain gets a row of zeros
        rest = [other - product * inverse * column for other, product in zip(rest, products, strict=True)]
        root = xp.sqrt(inverse)
        rows.append([zero] * j + [product * root for product in (square, *products)])
    return xp.stack([xp.stack(row[:n]) for row in rows]), xp.stack([row[n] for row in rows])


def substitute(triangle: Array, right: Array, transposed: bool = False) -> Array:
    """Solves with R or its transpose, along the first axis of `right`. An unknown with no pivot is left at zero."""
    n = len(triangle)
    if n > FEW:
        lacking = xp.diagonal(triangle) == 0
        regular = xp.where(lacking | lacking[:, None], xp.eye(n, dtype=triangle.dtype), triangle)
        with with_leniency(True):
            return linalg.solve_triangular(regular, xp.where(lacking, 0, right.T).T, trans=int(transposed))
    matrix, found = triangle.T if transposed else triangle, dict[int, Array]()
    for i in range(n) if transposed else reversed(range(n)):
        rest = right[i] - sum(matrix[i, j] * x for j, x in found.items())
        found[i] = rest * xp.where(matrix[i, i] == 0, 0, 1 / matrix[i, i])
    return xp.stack([found[i] for i in range(n)])


def is_regular(triangle: Array, rows: int) -> Array:
    """Whether each column has more of its own than rounding could have given it."""
    return xp.all(abs(xp.diagonal(triangle)) > 4 * rows * epsilon(triangle) * norm(triangle.T))


def solve(columns: Array, right: Array) -> Array:
    """For a square matrix, whose rows and columns may have any scales. NaN if it is singular to working precision."""
    widths = xp.max(abs(columns), 1)
    columns = columns / widths[:, None]
    heights = xp.max(abs(columns), 0)
    triangle, rotated = factorise(columns / heights, right / heights)
    return xp.where(is_regular(triangle, len(right)), substitute(triangle, rotated) / widths, np.nan)
