"""Sparse arrays from their diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.errors import error
from pullback.core.sparse import CSR, check_stype
from pullback.core.types import FLOAT64
from pullback.numpy.arguments import Integers, integers, to_shape
from pullback.scipy.sparse.arrays import coo_array, sparray
from pullback.scipy.sparse.matrices import coo_matrix, csr_matrix


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: Any = 0,
    shape: Integers | None = None,
    format: str | None = None,
    dtype: DTypeLike | None = None,
) -> sparray:
    """The matrix with `diagonals[n]` at the elements `[i, i + offsets[n]]`, by default as csr.

    With one offset, `diagonals` is that diagonal. A scalar fills its diagonal, and a longer vector is cut.
    """
    steps = integers(offsets, "an offset")
    lines = [xp.atleast_1d(xp.asarray(x)) for x in (diagonals if np.ndim(offsets) else [diagonals])]
    if not lines or len(lines) != len(steps) or len(set(steps)) != len(steps):
        raise error(ValueError, f"diags_array: {len(lines)} diagonals need as many different offsets, not {steps}")
    lengths = (len(lines[0]) + abs(steps[0]),) * 2 if shape is None else to_shape(shape)
    check_stype(CSR, lengths)
    values, rows, columns = [], [], []
    for line, step in zip(lines, steps, strict=True):
        count = min(lengths[0] + min(step, 0), lengths[1] - max(step, 0))
        if count < 0 or line.ndim != 1 or (len(line) < count and len(line) != 1):
            cause = f"diags_array: a diagonal of shape {line.shape} does not fit the offset {step} of {lengths}"
            raise error(ValueError, cause)
        values.append(xp.broadcast_to(line[:count], (count,)))
        rows.append(np.arange(count) - min(step, 0))
        columns.append(rows[-1] + step)
    data = xp.concatenate(values)
    dtype = FLOAT64 if dtype is None and data.dtype.kind in "biu" else dtype
    return coo_array((data, (np.concatenate(rows), np.concatenate(columns))), lengths, dtype).asformat(format or "csr")


def eye_array(
    m: int, n: int | None = None, *, k: int = 0, dtype: DTypeLike = float, format: str | None = None
) -> sparray:
    """The matrix with ones at the elements `[i, i + k]`, by default as csr."""
    return diags_array(1, offsets=k, shape=(m, m if n is None else n), format=format, dtype=dtype)


def diags(
    diagonals: Any, offsets: Any = 0, shape: Integers | None = None, format: str | None = None,
    dtype: DTypeLike | None = None,
) -> sparray:  # fmt: skip
    """`diags_array`, as a `csr_matrix`."""
    return csr_matrix(diags_array(diagonals, offsets=offsets, shape=shape, dtype=dtype)).asformat(format)


def eye(m: int, n: int | None = None, k: int = 0, dtype: DTypeLike = float, format: str | None = None) -> sparray:
    """`eye_array`, as a `csr_matrix`."""
    return csr_matrix(eye_array(m, n, k=k, dtype=dtype)).asformat(format)


def identity(n: int, dtype: DTypeLike = "d", format: str | None = None) -> sparray:
    """`eye(n)`."""
    return eye(n, dtype=dtype, format=format)


def spdiags(
    data: ArrayLike, diags: Any, m: Integers | None = None, n: int | None = None, format: str | None = None
) -> sparray:
    """The `csr_matrix` with `data[k, j]` at the element `[j - diags[k], j]`. What falls outside it is ignored."""
    lines, steps = xp.atleast_2d(xp.asarray(data)), integers(diags, "an offset")
    if lines.ndim != 2 or len(lines) != len(steps) or len(set(steps)) != len(steps):
        raise error(ValueError, f"spdiags: data of shape {lines.shape} needs a different offset for each row: {steps}")
    given: Any = (lines.shape[1],) * 2 if m is None and n is None else m if n is None else (m, n)
    check_stype(CSR, shape := to_shape(given))
    line, columns = np.indices(lines.shape)
    rows = columns - np.array(steps)[line]
    inside = (rows >= 0) & (rows < shape[0]) & (columns < shape[1])
    entries = lines[line[inside], columns[inside]], (rows[inside], columns[inside])
    return coo_matrix(entries, shape).asformat(format or "csr")
