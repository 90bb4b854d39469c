"""The tails that are incomplete gamma and beta functions."""

from __future__ import annotations

from pullback.core.array import Array
from pullback.numpy import where
from pullback.scipy import special
from pullback.scipy.special.incomplete import log_betainc, log_betaincc, log_gammainc, log_gammaincc
from pullback.scipy.stats.formulas import Formula, Tails


def _point_first(*functions: Formula) -> Tails:
    def reordered(f: Formula) -> Formula:
        return lambda z, *shapes: f(*shapes, z)

    return Tails(*map(reordered, functions))


GAMMA = _point_first(
    special.gammainc, special.gammaincc, log_gammainc, log_gammaincc, special.gammaincinv, special.gammainccinv
)
BETA = _point_first(
    special.betainc, special.betaincc, log_betainc, log_betaincc, special.betaincinv, special.betainccinv
)
POISSON = Tails(*(lambda k, mu, f=f: f(mu, k + 1) for f in GAMMA.swapped()[:4]))


def beta_tails(arguments: Formula) -> Tails:
    """Those of `betainc(a, b, x)`. The `arguments` are `a, b, x, 1 - x`, and the smaller of the last two is used."""

    def tail(direct: Formula, mirrored: Formula) -> Formula:
        def formula(*args: Array) -> Array:
            a, b, x, y = arguments(*args)
            left = x < y
            nearer = where(left, x, y), where(left, a, b), where(left, b, a)
            return where(left, direct(*nearer), mirrored(*nearer))

        return formula

    return Tails(*map(tail, BETA[:4], BETA.swapped()[:4]))
