"""The derivatives, integrals and roots of polynomials, whose coefficients come highest power first."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import DType, accumulator, complex_dtype
from pullback.functional.callbacks import pure_callback
from pullback.functional.custom import custom_jvp
from pullback.numpy.arguments import check_ndim, integer, known
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import arange, zeros
from pullback.numpy.curves import vander
from pullback.numpy.joining import concatenate
from pullback.numpy.promotion import floating
from pullback.numpy.shapes import atleast_1d


def _begin(who: str, p: ArrayLike, m: int) -> tuple[Array, int]:
    coefficients, order = asarray(p, copy=True), integer(m, "the order")
    check_ndim(who, coefficients, 1, 1)
    if order < 0:
        raise error(ValueError, f"{who} cannot have the negative order {order}", "polyder and polyint undo each other.")
    return coefficients, order


@combines("p")
def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The coefficients of a polynomial's derivative of order `m`."""
    coefficients, order = _begin("polyder", p, m)
    for _ in range(order):
        coefficients = coefficients[:-1] * arange(coefficients.size - 1, 0, -1)
    return coefficients


@combines("p", "k")
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """The coefficients of a polynomial integrated `m` times. `k` is the constant of each integration, or of all."""
    coefficients, order = _begin("polyint", p, m)
    constants = atleast_1d(0.0 if k is None else k)
    if constants.ndim > 1 or (constants.size < order and constants.size != 1):
        raise error(ValueError, f"polyint got constants of shape {constants.shape}", f"Give one, or {order}.")
    for step in range(order):
        divided = coefficients / arange(coefficients.size, 0, -1)
        coefficients = concatenate([divided, constants[step % constants.size, None]])
    return coefficients


def _search(p: NDArray[Any]) -> NDArray[Any]:
    return np.roots(p) if np.isfinite(p).all() else np.full(p.size - 1, np.nan, p.dtype)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _roots(count: int, dtype: DType, p: Array) -> Any:
    def on_numpy(p: NDArray[Any]) -> NDArray[Any]:
        if (found := _search(p)).size != count:
            cause = "roots: the first coefficient is 0, but traced code cannot return fewer roots"
            raise error(ValueError, cause, "Leave that coefficient out.")
        return found.astype(dtype)

    return pure_callback(on_numpy, zeros(count, dtype), p)


@_roots.defjvp
def _moving_roots(count: int, dtype: DType, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The polynomial stays 0 at each."""
    (p,), (change,) = primals, tangents
    found = _roots(count, dtype, p)
    powers = vander(found, p.size)
    return found, (-(powers @ change) / (powers[:, 1:] @ polyder(p))).astype(dtype)


@combines("p")
def roots(p: ArrayLike) -> Array:
    """Where a polynomial is 0, in NumPy's order. A root that is not repeated has derivatives.

    Under `jit` and `vmap` the result is complex even if all the roots are real, and `p[0]` must not be 0.
    """
    x = floating(atleast_1d(p), or_complex=True)[0]
    check_ndim("roots", x, 1, 1)
    x = read(Array(x), accumulator(x.dtype))
    if isinstance(given := known(x), np.ndarray):
        count, dtype = (found := _search(given)).size, found.dtype
    else:
        count, dtype = x.shape[0] - 1, complex_dtype(x.dtype)
    return asarray(_roots(count, dtype, Array(x))) if count > 0 else zeros(0, dtype)
