"""The exponential integrals, and Lambert's inverse of `w * exp(w)`."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.types import Value
from pullback.functional.custom import custom_jvp
from pullback.numpy.promotion import floating
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import exp
from pullback.primitives.elementwise import equal, maximum, where
from pullback.scipy.special.rules import evaluate, refuse_order, whole


def _expn_by_x(out: Value, n: Value, x: Value) -> Value:
    return -where(equal(n, 0), out + out / x, _expn(maximum(n - 1, 0), x))


_expi = Borrowed("expi", lambda out, x: exp(0.5 * x) / x * exp(0.5 * x))  # `exp(x)` would overflow before it does
_exp1 = Borrowed("exp1", lambda out, x: -exp(-x) / x)
_expn: Borrowed = Borrowed("expn", refuse_order, _expn_by_x, takes="nd")
_OMEGA = [Borrowed("wrightomega", takes="z", result=part) for part in range(2)]
_INSIDE_CUT = math.pi - 1e-15  # an angle that rounds to pi would leave omega to guess the side


def expi(x: ArrayLike, /) -> Array:
    """The exponential integral Ei: the principal value of the integral of `exp(t) / t` up to a real `x`."""
    return evaluate("expi", _expi, x)


def exp1(x: ArrayLike, /) -> Array:
    """The integral of `exp(-t) / t` from a real `x` on."""
    return evaluate("exp1", _exp1, x)


def expn(n: ArrayLike, x: ArrayLike, /) -> Array:
    """The integral of `exp(-x * t) / t**n` over t > 1, for a whole order `n`."""
    return evaluate("expn", lambda n, x: _expn(whole(n), x), n, x)


@custom_jvp
def _lambert(z: Array, k: Array) -> Array:
    """Wright's omega function of `log(z)` on the sheet `k`, and a step of Newton's to undo the rounding of that."""
    logarithm = xp.log(z)
    angle = xp.clip(logarithm.imag, -_INSIDE_CUT, _INSIDE_CUT) + 2 * math.pi * k
    real, imaginary = (Array(part(logarithm.real._read(), angle._read())) for part in _OMEGA)
    w = real + 1j * imaginary
    w = xp.where((abs(w) < 100) & (abs(1 + w) > 1e-6), w - (w - z * xp.exp(-w)) / (1 + w), w)
    is_real = (z.imag == 0) & (z.real >= -1 / math.e) & (abs(angle) < 4)
    return xp.where(z == 0, xp.where(k == 0, 0, -math.inf), xp.where(is_real, w.real, w))


@_lambert.defjvp
def _lambert_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    w = _lambert(*primals)
    return w, tangents[0] * xp.where(abs(w) < 0.5, xp.exp(-w), w / primals[0]) / (1 + w)


def lambertw(z: ArrayLike, k: ArrayLike = 0, tol: float = 1e-8) -> Array:
    """The `w` with `w * exp(w) == z`, on the branch `k`. As in SciPy it is complex, also where it could be real.

    It has full precision whatever `tol` is.

    >>> round(pb.grad(lambda x: pb.scipy.special.lambertw(x).real)(np.e).item(), 6)
    0.18394
    """
    point, branch = Array(floating(z, or_complex=True)[0]), xp.asarray(k).astype(np.int64)
    w: Array = _lambert(*xp.broadcast_arrays(point.astype(np.complex128), branch))
    return w.astype(xp.result_type(point.dtype, np.complex64))
