"""The NumPy side of a sparse solve: SciPy's SuperLU, and a memory of the latest factorisations.

A callback cannot return a factorisation, whose size is unknown. So each solve is given the matrix again, and finds its
factors by the matrix's bytes. To forget one costs time, and never changes a result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
from numpy.typing import NDArray

from pullback.transforms.callbacks import running_lane

Build: TypeAlias = Callable[..., Any]  # from the operands of a callback to a matrix, dense or SciPy's

MAX_KEPT_BYTES = 2**29  # for the lanes of a `vmap`. The first factorisation is kept however large it is
_OVERHEAD_BYTES = 2**16  # of SuperLU's own, for each
_MAX_RESIDUAL = 0.01  # of the right side. Rounding leaves more only if it is all that keeps a pivot from zero


class _Factorisation:
    """In double precision. `lu` is None if the matrix is singular or not finite."""

    def __init__(self, matrix: Any, options: dict[str, Any], is_incomplete: bool) -> None:
        self.matrix = scipy.sparse.csc_array(matrix, dtype=np.promote_types(matrix.dtype, np.float64))
        self.matrix.sum_duplicates()
        self.lu, self.is_incomplete = None, is_incomplete
        if np.isfinite(self.matrix.data).all() and self._has_a_pivot_for_each_row():
            try:
                self.lu = (scipy.sparse.linalg.spilu if is_incomplete else scipy.sparse.linalg.splu)(
                    self.matrix, **options
                )
            except RuntimeError as failure:
                if "singular" not in str(failure):
                    raise
        self.bytes = _OVERHEAD_BYTES + 2 * self.matrix.dtype.itemsize * (self.matrix.nnz + getattr(self.lu, "nnz", 0))

    def _has_a_pivot_for_each_row(self) -> bool:
        """SuperLU is not safe on a pattern that leaves it none."""
        if self.matrix.diagonal().all():
            return True
        pattern = scipy.sparse.csr_array(self.matrix.T, copy=True)
        pattern.indices, pattern.indptr = pattern.indices.astype(np.int32), pattern.indptr.astype(np.int32)
        return bool(scipy.sparse.csgraph.structural_rank(pattern) == pattern.shape[0])

    def solve(self, right: NDArray[Any], transposed: bool) -> NDArray[Any] | None:
        """For a matrix of right sides. None if there is no solution to be had."""
        if self.lu is None:
            return None
        if np.iscomplexobj(right) and self.matrix.dtype.kind != "c":
            pairs = self.solve(np.ascontiguousarray(right, np.complex128).view(np.float64), transposed)
            return None if pairs is None else np.ascontiguousarray(pairs).view(np.complex128)
        right = right.astype(self.matrix.dtype, copy=False)
        x: NDArray[Any] = self.lu.solve(right, "T" if transposed else "N")
        is_unchecked = self.is_incomplete or not np.isfinite(right).all()
        return x if is_unchecked or self._is_solution(x, right, transposed) else None

    def _is_solution(self, x: NDArray[Any], right: NDArray[Any], transposed: bool) -> bool:
        """By the residual as it is, or else with each equation scaled by its largest coefficient."""
        matrix = self.matrix.T if transposed else self.matrix
        with np.errstate(all="ignore"):
            left, given = np.abs(matrix @ x - right), np.abs(right)

            def is_small(units: Any) -> bool:
                return bool(((left / units).max(axis=0) <= _MAX_RESIDUAL * (given / units).max(axis=0)).all())

            return is_small(1) or is_small(abs(matrix).max(axis=1).toarray().reshape(-1, 1))


def _contents(x: Any) -> Hashable:
    parts = (x.data, x.indices, x.indptr) if scipy.sparse.issparse(x) else (x,)
    return tuple((part.dtype, part.tobytes()) for part in parts)


class Solver:
    """Solves with the matrices that `build` makes. It keeps the latest factorisation, or that of each lane."""

    # What a compiled function can reach is not searched behind two underscores.
    __slots__ = ("__by_contents", "__by_lane", "__bytes", "__lock", "build", "is_incomplete", "options")

    def __init__(self, build: Build, options: dict[str, Any], is_incomplete: bool = False) -> None:
        self.build, self.options, self.is_incomplete = build, options, is_incomplete
        self.__by_contents: dict[Hashable, _Factorisation] = {}
        self.__by_lane: dict[tuple[int, ...], Hashable] = {}
        self.__bytes, self.__lock = 0, threading.Lock()

    def factorisation(self, operands: Sequence[Any]) -> _Factorisation:
        contents, lane = tuple(map(_contents, operands)), running_lane.get()
        with self.__lock:
            if contents in self.__by_contents:
                return self.__by_contents[contents]
            if lane in self.__by_lane:  # which makes room first
                self.__bytes -= self.__by_contents.pop(self.__by_lane.pop(lane)).bytes
        new = _Factorisation(self.build(*operands), self.options, self.is_incomplete)
        with self.__lock:
            fits = not self.__by_lane or self.__bytes + new.bytes <= MAX_KEPT_BYTES
            if fits and lane not in self.__by_lane and contents not in self.__by_contents:
                self.__by_contents[contents], self.__by_lane[lane] = new, contents
                self.__bytes += new.bytes
        return new
