"""Sparse matrices that are put together from others.

As in SciPy, the result is of the `csr_array` family if any part is, and otherwise of that of `csr_matrix`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.core.sparse import is_matrix_class
from pullback.core.types import Shape
from pullback.primitives.shape import sized
from pullback.scipy.sparse.arrays import coo_array, issparse, sparray
from pullback.scipy.sparse.diagonals import eye
from pullback.scipy.sparse.matrices import coo_matrix, spmatrix
from pullback.scipy.sparse.patterns import Pattern

Entries = tuple[Array, Any, Any]  # values, rows and columns


def _part(x: Any) -> sparray:
    return x if isinstance(x, sparray) else coo_array(x if issparse(x) else xp.atleast_2d(xp.asarray(x)))


def _entries(x: sparray) -> Entries:
    """Known indices stay in NumPy, so that what is computed from them is known under `jit` too."""
    values, rows, columns = x._entries()
    return (values, rows, columns) if isinstance(x._pattern, Pattern) else (values, Array(rows), Array(columns))


def _result(given: Sequence[Any], entries: Entries, shape: Shape, format: str | None, dtype: Any = None) -> Any:
    values, rows, columns = entries
    has_array = any(issparse(x) and not (isinstance(x, spmatrix) or is_matrix_class(x)) for x in given)
    made = (coo_array if has_array else coo_matrix)((values, (rows, columns)), sized(shape, values.dtype).shape, dtype)
    has_no_family = any(isinstance(x, Array) and issparse(x) for x in given)
    return to_array(made) if has_no_family else made.asformat(format)


def _placed(parts: Iterable[tuple[sparray, int, int]]) -> Entries:
    """Each is given with the row and the column of its first element."""
    entries = [(*_entries(part), top, left) for part, top, left in parts]
    join: Any = np.concatenate if all(isinstance(rows, np.ndarray) for _, rows, *_ in entries) else xp.concatenate
    return (
        xp.concatenate([values for values, *_ in entries]),
        join([rows + top for _, rows, _, top, _ in entries]),
        join([columns + left for _, _, columns, _, left in entries]),
    )


def kron(A: Any, B: Any, format: str | None = None) -> Any:
    """The Kronecker product, by default as csr: a copy of `B` times each entry of `A`."""
    a, b = _part(A), _part(B)
    (outer, rows, columns), (inner, *within), (m, n) = _entries(a), _entries(b), b.shape
    entries = xp.outer(outer, inner), rows[:, None] * m + within[0], columns[:, None] * n + within[1]
    values, rows, columns = (x.reshape(-1) for x in entries)
    return _result([A, B], (values, rows, columns), (a.shape[0] * m, a.shape[1] * n), format or "csr")


def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    """`kron(eye(n), A) + kron(B, eye(m))`, for square matrices of `m` and `n` rows."""
    a, b = _part(A), _part(B)
    if a.shape[0] != a.shape[1] or b.shape[0] != b.shape[1]:
        raise error(ValueError, f"kronsum: the matrices have the shapes {a.shape} and {b.shape}, but must be square")
    total = kron(eye(b.shape[0], dtype=a.dtype), a) + kron(b, eye(a.shape[0], dtype=b.dtype))
    return _result([A, B], _entries(total), total.shape, format or "csr")


def block_diag(mats: Sequence[Any], format: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """The matrix with these along its diagonal, by default as coo."""
    if not (given := list(mats)):
        raise error(ValueError, "block_diag needs at least one matrix")
    parts = list(map(_part, given))
    tops, lefts = (list(itertools.accumulate((x.shape[axis] for x in parts), initial=0)) for axis in (0, 1))
    return _result(given, _placed(zip(parts, tops, lefts, strict=False)), (tops[-1], lefts[-1]), format, dtype)


def _starts(parts: dict[tuple[int, int], sparray], axis: int, count: int) -> list[int]:
    """Of each row of blocks, or each column, and the end of the last."""
    lengths: dict[int, int] = {}
    for place, part in parts.items():
        if (length := lengths.setdefault(place[axis], part.shape[axis])) != part.shape[axis]:
            cause = f"the block at {place} has {part.shape[axis]} {('rows', 'columns')[axis]}, but another has {length}"
            raise error(ValueError, cause, "Blocks side by side need one height, and those in a column one width.")
    return list(itertools.accumulate((lengths.get(n, 0) for n in range(count)), initial=0))


def bmat(blocks: Sequence[Sequence[Any]], format: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """The matrix of these rows of blocks, by default as coo unless all are csr or all csc. None stands for zeros."""
    is_grid = all(isinstance(row, list | tuple | np.ndarray) and len(row) == len(blocks[0]) for row in blocks)
    given = {(i, j): x for i, row in enumerate(blocks) if is_grid for j, x in enumerate(row) if x is not None}
    if not given:
        raise error(ValueError, "the blocks must be lists of one length, not all None", "Write [[a, b], [c, None]].")
    parts = {place: _part(x) for place, x in given.items()}
    tops, lefts = _starts(parts, 0, len(blocks)), _starts(parts, 1, len(blocks[0]))
    entries = _placed((part, tops[i], lefts[j]) for (i, j), part in parts.items())
    format = format or _shared_format([x for row in blocks for x in row])
    return _result(list(given.values()), entries, (tops[-1], lefts[-1]), format, dtype)


def block_array(blocks: Sequence[Sequence[Any]], *, format: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """`bmat`, but always of the `csr_array` family."""
    made = bmat(blocks, None, dtype)
    return coo_array(made).asformat(format or made.format) if isinstance(made, sparray) else made


def _shared_format(blocks: Sequence[Any]) -> str | None:
    formats = {getattr(x, "format", None) for x in blocks}
    return formats.pop() if formats in ({"csr"}, {"csc"}) else None


def hstack(blocks: Sequence[Any], format: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """The matrices side by side."""
    return bmat([list(blocks)], format, dtype)


def vstack(blocks: Sequence[Any], format: str | None = None, dtype: DTypeLike | None = None) -> Any:
    """The matrices one below the other."""
    return bmat([[x] for x in blocks], format, dtype)
