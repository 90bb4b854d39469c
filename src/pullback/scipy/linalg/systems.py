"""Linear systems, inverses, least squares and norms, under SciPy's conventions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import refuse_mixing
from pullback.core.types import accumulator
from pullback.linalg.operands import check_matrices
from pullback.numpy.arguments import Integers, broadcast_shapes, check_option, integers, is_traced
from pullback.numpy.conversion import in_common
from pullback.numpy.promotion import floating
from pullback.primitives.elementwise import cast
from pullback.primitives.linalg import as_column, leniency
from pullback.primitives.shape import broadcast_to, reshape_to
from pullback.scipy import banded
from pullback.scipy.linalg.operands import checked, hermitian, matrix, pair

_SHORT_NAMES = {None: "gen", "general": "gen", "symmetric": "sym", "hermitian": "her", "positive definite": "pos"}
_BANDS = {  # how far each reaches below the diagonal, and above it
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "banded": (None, None),
    "upper triangular": (0, None),
    "lower triangular": (None, 0),
}


def _solve(who: str, a: Array, b: ArrayLike, assume_a: str | None, lower: bool, transposed: bool) -> Array:
    """Reads only the part of `a` that the assumption leaves open."""
    check_option("assume_a", assume_a, *_SHORT_NAMES, "gen", "sym", "her", "pos", *_BANDS)
    check_matrices(who, a, square=True)
    kind = _SHORT_NAMES.get(assume_a, assume_a or "")
    if kind == "pos":
        factor = linalg.cholesky(a, upper=not lower)
        return linalg.cho_solve((factor.conj() if transposed else factor, lower), b)
    below, above = _BANDS.get(kind, (None, None))
    if 0 in (below, above):
        a = xp.tril(a) if kind == "diagonal" else a
        return linalg.solve_triangular(a, b, int(transposed), lower=below is None)
    if kind in ("sym", "her"):
        a = hermitian(a, lower, conjugate=kind == "her")
    elif below and above:
        a = xp.triu(xp.tril(a, above), -below)
    return linalg.solve(a.mT if transposed else a, b)


def solve(
    a: ArrayLike, b: ArrayLike, lower: bool = False, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True, assume_a: str | None = None, transposed: bool = False,
) -> Array:  # fmt: skip
    """The `x` with `a @ x == b`, or `a.T @ x == b`. Raises `LinAlgError` if `a` is singular.

    With `assume_a`, such as "pos" or "sym", only the upper or `lower` triangle is read, and only it has a gradient.

    >>> pb.scipy.linalg.solve([[4.0, 2], [0, 2]], [6.0, 4], assume_a="pos")
    Array([1., 1.], dtype=float64)
    """
    right = xp.atleast_1d(checked("solve", b, check_finite))
    return _solve("solve", matrix("solve", a, check_finite), right, assume_a, lower, transposed)


def inv(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: str | None = None,
    lower: bool = False,
) -> Array:  # fmt: skip
    """The inverse. `assume_a` and `lower` are as for `solve`."""
    x = checked("inv", a, check_finite)
    check_matrices("inv", x, square=True)
    identity = xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return _solve("inv", x, identity, assume_a, lower, False)


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant, in double precision as in SciPy. Its derivatives are right at singular matrices too."""
    x = checked("det", a, check_finite)
    return linalg.det(x.astype(xp.result_type(x.dtype, np.float64)))


def norm(
    a: ArrayLike, ord: float | str | None = None, axis: Integers | None = None, keepdims: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    """`pb.linalg.norm`."""
    return linalg.norm(checked("norm", a, check_finite), ord, axis, keepdims)


def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False,
    overwrite_b: bool = False, check_finite: bool = True,
) -> Array:  # fmt: skip
    """`solve` for the upper or `lower` triangle of `a`. `trans="T"` transposes that, and "C" conjugates it too.

    >>> print(pb.scipy.linalg.solve_triangular(np.array([[2.0, 1.0], [0.0, 4.0]]), np.array([4.0, 8.0])))
    [1. 2.]
    """
    a, b = (checked("solve_triangular", x, check_finite) for x in (a, b))
    return linalg.solve_triangular(a, b, trans, lower, unit_diagonal)


def cho_solve(
    c_and_lower: tuple[ArrayLike, Any], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """`solve(a, b)`, given what `cho_factor(a)` or SciPy's returned.

    >>> from pullback.scipy.linalg import cho_factor, cho_solve
    >>> print(cho_solve(cho_factor(np.array([[2.0, 1.0], [1.0, 2.0]])), np.array([4.0, 5.0])).round(6))
    [1. 2.]
    """
    given, lower = pair("cho_solve", c_and_lower, "cho_factor")
    factor, right = (checked("cho_solve", x, check_finite) for x in (given, b))
    check_matrices("cho_solve", factor, square=True)
    if is_traced(lower) or np.ndim(lower):  # the pair has been through `jit`, or is one of a batch
        factor, lower = xp.where(xp.asarray(lower)[..., None, None], factor, factor.conj().mT), True
    return linalg.cho_solve((factor, bool(lower)), right)


def lstsq(
    a: ArrayLike, b: ArrayLike, cond: float | None = None, overwrite_a: bool = False, overwrite_b: bool = False,
    check_finite: bool = True, lapack_driver: str | None = None,
) -> tuple[Array, Array, Array, Array | None]:  # fmt: skip
    """The shortest `x` that minimises `norm(a @ x - b)`, the sums of squared residuals, the rank and singular values.

    The sums are empty unless `a` has more rows than columns. Unlike SciPy's, they are given whatever the rank is.

    >>> design = np.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
    >>> print(pb.scipy.linalg.lstsq(design, np.array([1.0, 3.0, 5.0]))[0].round(6))  # the line 1 + 2 * x
    [1. 2.]
    """
    check_option("lapack_driver", lapack_driver, None, "gelsd", "gelsy", "gelss")
    a, b = (checked("lstsq", x, check_finite) for x in (a, b))
    x, squares, rank, values = linalg.lstsq(a, b, -1 if cond is None else cond)
    if lapack_driver == "gelsy":
        return x, squares[:0].copy(), rank, None
    return x, squares[0] if b.ndim == 1 and squares.size else squares, rank, values


def pinv(
    a: ArrayLike, *, atol: float | None = None, rtol: float | None = None, return_rank: bool = False,
    check_finite: bool = True,
) -> Any:  # fmt: skip
    """The pseudo-inverse, without the singular values up to `atol + rtol * largest`."""
    x = checked("pinv", a, check_finite)
    check_matrices("pinv", x)
    if any(not is_traced(tol) and tol < 0 for tol in (atol, rtol) if tol is not None):
        raise error(ValueError, "pinv: atol and rtol cannot be negative")
    relative: Any = rtol
    if atol is not None and x.size:
        largest = linalg.svdvals(x.detach())[..., 0]
        default = max(x.shape[-2:]) * float(np.finfo(accumulator(x.dtype)).eps)
        relative = (default if rtol is None else rtol) + atol / xp.where(largest == 0, 1, largest)
    inverse = linalg.pinv(x, rtol=relative)
    return (inverse, linalg.matrix_rank(x, rtol=relative)) if return_rank else inverse


def pinvh(
    a: ArrayLike, atol: float | None = None, rtol: float | None = None, lower: bool = True, return_rank: bool = False,
    check_finite: bool = True,
) -> Any:  # fmt: skip
    """`pinv` of the Hermitian matrix with the `lower` or upper triangle of `a`."""
    x = checked("pinvh", a, check_finite)
    check_matrices("pinvh", x, square=True)
    return pinv(hermitian(x, lower), atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


def solve_banded(
    l_and_u: tuple[int, int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The `x` with `a @ x == b`, where `a` has `l` diagonals below the main one and `u` above: `ab[u + i - j, j]` is
    `a[i, j]`.

    `b` is one vector or matrices, and leading axes broadcast. The corners of `ab` are ignored, and nothing is ever
    overwritten. Raises `LinAlgError` if `a` is singular, and with `check_finite` a `ValueError` for a NaN or an
    infinity, in compiled code too.

    >>> bands = np.array([[0.0, 1.0], [2.0, 4.0]])  # the matrix [[2, 1], [0, 4]]
    >>> print(pb.scipy.linalg.solve_banded((0, 1), bands, np.array([4.0, 8.0])))
    [1. 2.]
    """
    counts = integers(l_and_u, "a number of diagonals")
    if len(counts) != 2 or min(counts) < 0:
        cause = f"solve_banded: {counts} is no pair of numbers of diagonals"
        raise error(ValueError, cause, "Give (1, 1) for a tridiagonal matrix.")
    refuse_mixing(ab, b)
    band, given = in_common([floating(ab, or_complex=True)[0], floating(b, or_complex=True)[0]])
    if band.ndim < 2 or band.shape[-2] != sum(counts) + 1:
        cause = f"solve_banded: ab has the shape {band.shape}, but {counts} makes {sum(counts) + 1} diagonals"
        raise error(ValueError, cause, "Give it one row for each, from the highest down.")
    right = as_column(given) if given.ndim == 1 else given
    if right.shape[-2:-1] != band.shape[-1:]:
        cause = f"solve_banded: a band of shape {band.shape} does not fit a right-hand side of shape {given.shape}"
        remedy = f"Pass one vector of {band.shape[-1]} elements, or matrices of as many rows, as with b[..., None]."
        raise error(ValueError, cause, remedy)
    batch = broadcast_shapes("solve_banded, on the leading axes", band.shape[:-2], right.shape[:-2])
    operands = (broadcast_to(cast(x, accumulator(x.dtype)), batch + x.shape[-2:]) for x in (band, right))
    how = leniency()
    (x,) = banded.solve_banded(*operands, upper=counts[1], checked=bool(check_finite) and not how, **how)
    return Array(cast(reshape_to(x, x.shape[:-1]) if given.ndim == 1 else x, given.dtype))


def solveh_banded(
    ab: ArrayLike, b: ArrayLike, overwrite_ab: bool = False, overwrite_b: bool = False, lower: bool = False,
    check_finite: bool = True,
) -> Array:  # fmt: skip
    """`solve_banded` for a Hermitian matrix, from the upper or `lower` half of its band. It need not be definite.

    >>> bands = np.array([[0.0, 1.0], [2.0, 2.0]])  # the matrix [[2, 1], [1, 2]]
    >>> print(pb.scipy.linalg.solveh_banded(bands, np.array([4.0, 5.0])).round(6))
    [1. 2.]
    """
    half = xp.asarray(ab)
    if half.ndim < 2 or not half.shape[-2]:
        raise error(ValueError, f"solveh_banded: ab has the shape {half.shape}", "Give it a row for each diagonal.")
    reach, sign = half.shape[-2] - 1, 1 if lower else -1
    given = [half[..., d if lower else reach - d, :] for d in range(reach + 1)]
    mirrored = [xp.roll(given[d].conj(), sign * d, -1) for d in range(reach, 0, -1)]  # what wraps round is a corner
    band = xp.stack([*mirrored, given[0].real, *given[1:]][::sign], -2)
    return solve_banded((reach, reach), band, b, check_finite=check_finite)
