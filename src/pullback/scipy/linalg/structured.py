"""Matrices that are laid out from vectors or blocks."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.numpy.arguments import broadcast_shapes


def block_diag(*arrs: ArrayLike) -> Array:
    """The matrix with these along its diagonal. A vector is a row, and leading axes broadcast."""
    blocks = [xp.atleast_2d(xp.asarray(x)) for x in arrs or (np.zeros(0),)]
    batch = broadcast_shapes("block_diag, on the leading axes", *(x.shape[:-2] for x in blocks))
    ends = np.cumsum([x.shape[-1] for x in blocks]).tolist()
    rows = [
        xp.pad(
            xp.broadcast_to(x, batch + x.shape[-2:]),
            [(0, 0)] * (len(batch) + 1) + [(end - x.shape[-1], ends[-1] - end)],
        )
        for x, end in zip(blocks, ends, strict=True)
    ]
    return xp.concatenate(rows, -2)


def _joined(who: str, first: Array, second: Array) -> Array:
    batch = broadcast_shapes(f"{who}, on the leading axes", first.shape[:-1], second.shape[:-1])
    return xp.concatenate([xp.broadcast_to(x, batch + x.shape[-1:]) for x in (first, second)], -1)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant along each diagonal, with the first column `c`, and the first row `r`: by default `c.conj()`."""
    column = xp.atleast_1d(xp.asarray(c))
    row = column.conj() if r is None else xp.atleast_1d(xp.asarray(r))
    m, n = column.shape[-1], row.shape[-1]
    return _joined("toeplitz", column[..., ::-1], row[..., 1:])[..., xp.arange(m - 1, -1, -1)[:, None] + xp.arange(n)]


def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant along each antidiagonal, with the first column `c`, and the last row `r`: by default zeros."""
    column = xp.ravel(c)
    row = xp.zeros_like(column) if r is None else xp.ravel(r)
    return _joined("hankel", column, row[1:])[xp.arange(len(column))[:, None] + xp.arange(len(row))]


def circulant(c: ArrayLike) -> Array:
    """The matrix whose column `j` is `roll(c, j)`."""
    column = xp.atleast_1d(xp.asarray(c))
    positions = xp.arange(column.shape[-1])
    return xp.take(column, positions[:, None] - positions, -1)
