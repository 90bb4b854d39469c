"""Elliptic integrals and Jacobi's functions, with SciPy's parameter `m`, the square of the modulus.

The derivatives by `m` are written with Carlson's integral RD, since the usual formulas are 0 / 0 at `m == 0`.
"""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.types import Value
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.elementary import cos, sin, sqrt
from pullback.primitives.elementwise import equal, rint, scale, where
from pullback.scipy.special.rules import alternating, evaluate, slope

_DOUBLINGS = 20  # ten bring any three floats within a factor of two, and each further one gains six bits
_ZERO, _ONE = np.float64(0), np.float64(1)


def _rd_of_roots(a: Value, b: Value, c: Value) -> Value:
    """RD of their squares, by the duplication theorem. It is smooth in `a` through 0."""
    total: Value = 0.0
    for n in range(_DOUBLINGS):
        ab, bc, ca = a + b, b + c, c + a
        total = total + 3 / 4**n / (c * bc * ca)
        a, b, c = 0.5 * sqrt(ab * ca), 0.5 * sqrt(ab * bc), 0.5 * sqrt(bc * ca)
    mean = (a + b + 3 * c) / 5
    return total + 4.0**-_DOUBLINGS / (mean * mean * mean)


def _rd_partial(position: int, out: Value, *args: Value) -> Value:
    return slope(lambda *squares: _rd_of_roots(*map(sqrt, squares)), position, *args)


_rd = Borrowed("elliprd", *(functools.partial(_rd_partial, position) for position in range(3)))
_rf = Borrowed(
    "elliprf",
    lambda out, x, y, z: _rd(y, z, x) / -6,
    lambda out, x, y, z: _rd(z, x, y) / -6,
    lambda out, x, y, z: _rd(x, y, z) / -6,
)


def _k_by_m(complement: Value) -> Value:
    return _rd(_ZERO, _ONE, complement) / 6


def _e_by_m(complement: Value) -> Value:
    return where(equal(complement, 0), -math.inf, _rd(_ZERO, complement, _ONE) / -6)


def _delta(phi: Value, m: Value) -> Value:
    """`sqrt(1 - m * sin(phi)**2)`, in terms that do not cancel where both are near 1."""
    return sqrt(cos(phi) * cos(phi) + (1 - m) * sin(phi) * sin(phi))


def _incomplete_by_m(is_first_kind: bool, phi: Value, m: Value) -> Value:
    """Each half turn adds two complete integrals."""
    turns = rint(phi / math.pi)
    s, c, delta = alternating(turns) * sin(phi), alternating(turns) * cos(phi), _delta(phi, m)
    rest = _rd_of_roots(c, _ONE, delta) if is_first_kind else -_rd_of_roots(c, delta, _ONE)
    return s * s * s * rest / 6 + scale(2 * turns, (_k_by_m if is_first_kind else _e_by_m)(1 - m))


_ellipk = Borrowed("ellipk", lambda out, m: _k_by_m(1 - m))
_ellipkm1 = Borrowed("ellipkm1", lambda out, p: -_k_by_m(p))
_ellipe = Borrowed("ellipe", lambda out, m: _e_by_m(1 - m))
_ellipkinc = Borrowed(
    "ellipkinc", lambda out, phi, m: 1 / _delta(phi, m), lambda out, phi, m: _incomplete_by_m(True, phi, m)
)
_ellipeinc = Borrowed(
    "ellipeinc", lambda out, phi, m: _delta(phi, m), lambda out, phi, m: _incomplete_by_m(False, phi, m)
)


def _jacobi_by_u(part: int, out: Value, u: Value, m: Value) -> Value:
    sn, cn, dn = (function(u, m) for function in _JACOBI[:3])
    return (cn * dn, -sn * dn, -m * sn * cn, dn)[part]


def _jacobi_by_m(part: int, out: Value, u: Value, m: Value) -> Value:
    """The amplitude inverts `ellipkinc`, so a change of `m` acts on it like one of `u`."""
    sn, dn, amplitude = (_JACOBI[other](u, m) for other in (0, 2, 3))
    through_amplitude = -_jacobi_by_u(part, out, u, m) * _incomplete_by_m(True, amplitude, m)
    return through_amplitude - sn * sn / (2 * dn) if part == 2 else through_amplitude


_JACOBI: list[Borrowed] = [
    Borrowed(
        "ellipj", functools.partial(_jacobi_by_u, part), functools.partial(_jacobi_by_m, part), takes="ddoooo",
        result=part,
    )
    for part in range(4)
]  # fmt: skip


def ellipk(m: ArrayLike, /) -> Array:
    """The complete elliptic integral of the first kind.

    >>> round(pb.grad(pb.scipy.special.ellipk)(0.0).item() / np.pi, 6)
    0.125
    """
    return evaluate("ellipk", _ellipk, m)


def ellipkm1(p: ArrayLike, /) -> Array:
    """`ellipk(1 - p)`, accurate for small `p`."""
    return evaluate("ellipkm1", _ellipkm1, p)


def ellipe(m: ArrayLike, /) -> Array:
    """The complete elliptic integral of the second kind."""
    return evaluate("ellipe", _ellipe, m)


def ellipkinc(phi: ArrayLike, m: ArrayLike, /) -> Array:
    """The integral of `1 / sqrt(1 - m * sin(t)**2)` from 0 to `phi`."""
    return evaluate("ellipkinc", _ellipkinc, phi, m)


def ellipeinc(phi: ArrayLike, m: ArrayLike, /) -> Array:
    """The integral of `sqrt(1 - m * sin(t)**2)` from 0 to `phi`."""
    return evaluate("ellipeinc", _ellipeinc, phi, m)


def elliprf(x: ArrayLike, y: ArrayLike, z: ArrayLike, /) -> Array:
    """Carlson's symmetric integral of the first kind."""
    return evaluate("elliprf", _rf, x, y, z)


def elliprd(x: ArrayLike, y: ArrayLike, z: ArrayLike, /) -> Array:
    """Carlson's integral of the second kind, which is symmetric in `x` and `y`."""
    return evaluate("elliprd", _rd, x, y, z)


def ellipj(u: ArrayLike, m: ArrayLike, /) -> tuple[Array, ...]:
    """Jacobi's elliptic functions sn, cn and dn, and the amplitude, for `m` from 0 to 1."""
    return tuple(evaluate("ellipj", part, u, m) for part in _JACOBI)
