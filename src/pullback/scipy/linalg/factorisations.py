"""The factorisations of `pb.linalg`, under SciPy's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.linalg.operands import check_matrices
from pullback.numpy.arguments import check_option, integers
from pullback.scipy.arguments import refuse_given
from pullback.scipy.linalg.operands import checked, hermitian, matrix


def cholesky(a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The upper `U` with `a == U.conj().T @ U`, or the `lower` factor. Reads only that triangle of `a`."""
    return linalg.cholesky(matrix("cholesky", a, check_finite), upper=not lower)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """`(cholesky(a, lower), lower)`, for `cho_solve`. The other triangle holds zeros."""
    return cholesky(a, lower, check_finite=check_finite), lower


def _same_squares(who: str, a: Array, b: Array) -> None:
    check_matrices(who, a, square=True)
    if a.shape[-2:] != b.shape[-2:]:
        raise error(ValueError, f"{who}: a has the shape {a.shape}, but b has {b.shape}")


def _subset(subset_by_index: Sequence[int] | None, n: int) -> slice:
    if subset_by_index is None:
        return slice(None)
    ends = integers(subset_by_index, "subset_by_index")
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < n:
        raise error(ValueError, f"eigh: subset_by_index is {ends}", f"Give the first and the last, from 0 to {n - 1}.")
    return slice(ends[0], ends[1] + 1)


def eigh(
    a: ArrayLike, b: ArrayLike | None = None, *, lower: bool = True, eigvals_only: bool = False,
    overwrite_a: bool = False, overwrite_b: bool = False, type: int = 1, check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None, subset_by_value: Any = None, driver: str | None = None,
) -> Any:  # fmt: skip
    """The rising `w` and the columns `v` with `a @ v == w * (b @ v)`, for a Hermitian `a` and a positive definite `b`.

    Reads one triangle of each. A subset costs as much as the whole, and a vector's sign may differ from SciPy's.

    >>> pb.grad(lambda m: pb.scipy.linalg.eigh(np.diag([8.0, 1]), pb.diag(m), eigvals_only=True)[-1])(pb.full(2, 2.0))
    Array([-2.,  0.], dtype=float64)
    """
    refuse_given("eigh", "The number of results must be known: use subset_by_index.", subset_by_value=subset_by_value)
    check_option("type", type, 1, 2, 3)
    check_option("driver", driver, None, "ev", "evd", "evr", "evx", "gv", "gvd", "gvx")
    x, uplo = checked("eigh", a, check_finite), "L" if lower else "U"
    check_matrices("eigh", x, square=True)
    chosen = _subset(subset_by_index, x.shape[-1])
    if b is not None:
        _same_squares("eigh", x, metric := checked("eigh", b, check_finite))
        x, factor = hermitian(x, lower), linalg.cholesky(metric if lower else metric.conj().mT)
        for _ in ("from the left", "from the right"):
            x = (linalg.solve_triangular(factor, x, lower=True) if type == 1 else factor.conj().mT @ x).conj().mT
    if eigvals_only:
        return linalg.eigvalsh(x, uplo)[..., chosen].copy()
    values, vectors = (part[..., chosen].copy() for part in linalg.eigh(x, uplo))
    if b is not None:
        vectors = factor @ vectors if type == 3 else linalg.solve_triangular(factor, vectors, "C", lower=True)
    return values, vectors


def eigvalsh(
    a: ArrayLike, b: ArrayLike | None = None, *, lower: bool = True, overwrite_a: bool = False,
    overwrite_b: bool = False, type: int = 1, check_finite: bool = True, subset_by_index: Sequence[int] | None = None,
    subset_by_value: Any = None, driver: str | None = None,
) -> Any:  # fmt: skip
    """The values of `eigh`."""
    return eigh(
        a, b, lower=lower, eigvals_only=True, type=type, check_finite=check_finite, subset_by_index=subset_by_index,
        subset_by_value=subset_by_value, driver=driver,
    )  # fmt: skip


def eigh_tridiagonal(
    d: ArrayLike, e: ArrayLike, eigvals_only: bool = False, select: str = "a", select_range: Any = None,
    check_finite: bool = True, tol: float = 0.0, lapack_driver: str = "auto",
) -> Any:  # fmt: skip
    """`eigh` for the diagonal `d` with `e` beside it, at the cost of a dense matrix. `select` is "a" or "i"."""
    refuse_given("eigh_tridiagonal", 'The number of results must be known: use "i".', select=select not in ("a", "i"))
    middle, beside = xp.asarray(d), xp.asarray(e)
    if middle.ndim != 1 or beside.shape != (len(middle) - 1,):
        cause = f"eigh_tridiagonal: d and e have the shapes {middle.shape} and {beside.shape}"
        raise error(ValueError, cause, "Give two vectors, of which e is shorter by one.")
    lower, subset = xp.diag(middle) + xp.diag(beside, -1), select_range if select == "i" else None
    return eigh(lower, eigvals_only=eigvals_only, check_finite=check_finite, subset_by_index=subset)


def eig(
    a: ArrayLike, b: ArrayLike | None = None, left: bool = False, right: bool = True, overwrite_a: bool = False,
    overwrite_b: bool = False, check_finite: bool = True, homogeneous_eigvals: bool = False,
) -> Any:  # fmt: skip
    """The `w`, in no set order, and the columns `v` of length 1 with `a @ v == w * (b @ v)`. Both are always complex.

    `b` is inverted, so it must be far from singular.
    """
    refuse_given("eig", "The left vectors are the columns of inv(v).conj().T.", left=bool(left))
    refuse_given("eig", homogeneous_eigvals=bool(homogeneous_eigvals))
    x = checked("eig", a, check_finite)
    if b is not None:
        _same_squares("eig", x, metric := checked("eig", b, check_finite))
        x = linalg.solve(metric, x)
    return tuple(linalg.eig(x)) if right else linalg.eigvals(x)


def eigvals(
    a: ArrayLike, b: ArrayLike | None = None, overwrite_a: bool = False, check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:  # fmt: skip
    """The values of `eig`."""
    return eig(a, b, right=False, check_finite=check_finite, homogeneous_eigvals=homogeneous_eigvals)


def qr(
    a: ArrayLike, overwrite_a: bool = False, lwork: int | None = None, mode: str = "full", pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:  # fmt: skip
    """`(Q, R)` with a square `Q`, or for "economic" only the columns that count. The mode "r" gives `(R,)`."""
    refuse_given("qr", "Use svd to find the rank.", pivoting=bool(pivoting))
    refuse_given("qr", 'In place of "raw", use "economic".', mode=mode == "raw")
    check_option("mode", mode, "full", "qr", "r", "economic")
    q, r = linalg.qr(checked("qr", a, check_finite), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False,
    check_finite: bool = True, lapack_driver: str = "gesdd",
) -> Any:  # fmt: skip
    """`(U, s, Vh)`, or only `s`, as `pb.linalg.svd` gives them."""
    check_option("lapack_driver", lapack_driver, "gesdd", "gesvd")
    result = linalg.svd(checked("svd", a, check_finite), full_matrices, compute_uv)
    return tuple(result) if compute_uv else result


def svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The singular values, largest first."""
    return linalg.svdvals(checked("svdvals", a, check_finite))
