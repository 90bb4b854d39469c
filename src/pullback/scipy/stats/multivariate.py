"""Distributions of vectors. Each is written in its frozen form, and a `Family` gives it SciPy's other spelling."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback import linalg
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import check_ndim
from pullback.numpy.conditions import required
from pullback.numpy.promotion import floating
from pullback.scipy.arguments import refuse_given
from pullback.scipy.special import betaln, gammaln
from pullback.scipy.stats.distribution import absent, doubles
from pullback.scipy.stats.formulas import LOG_ROOT_2PI, Power

_NEGLIGIBLE = 1e6 * np.finfo(float).eps  # beside the largest eigenvalue of a singular covariance, as in SciPy


class _Frozen:
    """A `seed` is accepted, since it matters only to `rvs`."""

    name: ClassVar[str]

    def __getattr__(self, attribute: str) -> Callable[..., Any]:
        return absent(self.name, attribute)


class Family:
    """A call freezes the parameters. A method takes them after its own argument, if it has one."""

    def __init__(self, frozen: type[_Frozen]) -> None:
        self._frozen, self.name = frozen, frozen.name
        self.__module__, self.__doc__ = __package__, frozen.__doc__

    def __repr__(self) -> str:
        return f"pullback.scipy.stats.{self.name}"

    def __reduce__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwds: Any) -> Any:
        try:
            inspect.signature(self._frozen).bind(*args, **kwds)
        except TypeError as failure:
            raise error(TypeError, f"{self.name}: {failure}") from None
        return self._frozen(*args, **kwds)

    def __getattr__(self, attribute: str) -> Callable[..., Any]:
        method = None if attribute.startswith("_") else getattr(self._frozen, attribute, None)
        if not inspect.isfunction(method):
            return absent(vars(self).get("name", ""), attribute)
        if "x" in inspect.signature(method).parameters:
            return lambda x, *args, **kwds: method(self(*args, **kwds), x)
        return lambda *args, **kwds: method(self(*args, **kwds))


def _centre_and_spread(who: str, centre: ArrayLike | None, spread: Any) -> tuple[Array, Array]:
    """A vector and a matrix. The `spread` may also be its diagonal, one number, or a `Covariance` of SciPy's."""
    spread = 1 if spread is None else getattr(spread, "covariance", spread)
    vector, matrix = doubles(who, 0 if centre is None else centre, spread, broadcasting=False)
    if centre is None:
        vector = xp.zeros(len(matrix) if matrix.ndim > 1 else 1)
    n = vector.size
    if (n > 1 and vector.ndim > 1) or not n or matrix.shape not in ((), (n,), (n, n)):
        cause = f"{who}: a centre of shape {vector.shape} does not fit a matrix of shape {matrix.shape}"
        raise error(ValueError, cause, "Give one vector and a square matrix of its length. pb.vmap takes several.")
    return vector.reshape(n), matrix if matrix.ndim == 2 else xp.diag(xp.broadcast_to(matrix, (n,)))


def _deviations(who: str, x: ArrayLike, centre: Array) -> Array:
    points = doubles(who, x, centre, broadcasting=False)[0]
    points = points.reshape(-1, 1) if centre.size == 1 and points.ndim < 2 else xp.atleast_1d(points)
    if points.shape[-1] not in (1, centre.size):
        cause = f"{who}: points of shape {points.shape} do not have {centre.size} components"
        raise error(ValueError, cause, "The components lie along the last axis.")
    return points - centre


def _measured(deviations: Array, matrix: Array) -> tuple[Array, Array]:
    """Their squared lengths under the inverse of the matrix, and the logarithm of its determinant."""
    factor = linalg.cholesky(matrix)
    white = linalg.solve_triangular(factor, deviations.reshape(-1, len(matrix)).T, lower=True)
    return (white * white).sum(0).reshape(deviations.shape[:-1]), 2 * xp.log(xp.diagonal(factor)).sum()


def _measured_in_range(who: str, deviations: Array, matrix: Array) -> tuple[Array, Array, Array, Array]:
    """`_measured` inside the range of a matrix that may be singular; its rank; and which deviations leave the range.

    A constant fills the null space, so that no derivative passes through eigenvectors, which have none at a tie.
    """
    matrix = xp.tril(matrix) + xp.tril(matrix, -1).T
    values, vectors = linalg.eigh(matrix.detach())
    least = _NEGLIGIBLE * (top := abs(values).max())
    top = required(xp.where(top > 0, top, 1), values[0] >= -least, f"{who}: the matrix is not positive semidefinite")
    null = vectors * (values <= least)
    projector, nullity = null @ null.T, (values <= least).sum()
    squares, log_det = _measured(deviations, filled := matrix + top * projector)
    turned = top * linalg.solve(filled, projector)  # spans the null space, also when that turns with the matrix
    overlap = linalg.slogdet(turned.T @ turned + xp.eye(len(matrix)) - projector)[1]
    outside = linalg.vector_norm(deviations @ null, axis=-1) > 1e3 * least
    return squares, log_det + overlap - nullity * xp.log(top), len(matrix) - nullity, outside


@dataclasses.dataclass(eq=False, init=False)
class MultivariateNormal(_Frozen):
    """The normal distribution with a `mean` and a covariance `cov`, of which it reads the lower triangle.

    It has `pdf`, `logpdf` and `entropy`. Unless it may be singular, a `cov` with no Cholesky factor raises an error.

    >>> print(pb.grad(lambda mean: pb.scipy.stats.multivariate_normal.logpdf([1.0, 2.0], mean, 4))(np.zeros(2)))
    [0.25 0.5 ]
    """

    name = "multivariate_normal"
    mean: Array
    cov: Array
    allow_singular: bool = dataclasses.field(metadata={"static": True})

    def __init__(
        self, mean: ArrayLike | None = None, cov: ArrayLike = 1, allow_singular: bool = False, seed: object = None
    ) -> None:
        self.mean, self.cov = _centre_and_spread(self.name, mean, cov)
        self.allow_singular = bool(allow_singular)

    @property
    def dim(self) -> int:
        return self.mean.size

    def logpdf(self, x: ArrayLike) -> Array:
        deviations = _deviations(self.name, x, self.mean)
        if self.allow_singular:
            squares, log_det, rank, outside = _measured_in_range(self.name, deviations, self.cov)
            return xp.where(outside, -math.inf, -0.5 * (squares + log_det) - rank * LOG_ROOT_2PI).squeeze().copy()
        squares, log_det = _measured(deviations, self.cov)
        return (-0.5 * (squares + log_det) - self.dim * LOG_ROOT_2PI).squeeze().copy()

    def pdf(self, x: ArrayLike) -> Array:
        return xp.exp(self.logpdf(x))

    def entropy(self) -> Array:
        rank = _measured_in_range(self.name, self.mean, self.cov)[2] if self.allow_singular else self.dim
        return rank / 2 - self.logpdf(self.mean)


@dataclasses.dataclass(eq=False, init=False)
class MultivariateT(_Frozen):
    """Student's distribution around `loc`, with a `shape` matrix that is not singular. It has `pdf` and `logpdf`."""

    name = "multivariate_t"
    loc: Array
    shape: Array
    df: Array

    def __init__(
        self,
        loc: ArrayLike | None = None,
        shape: ArrayLike = 1,
        df: ArrayLike | None = 1,
        allow_singular: bool = False,
        seed: object = None,
    ) -> None:
        refuse_given(self.name, allow_singular=bool(allow_singular))
        self.loc, self.shape = _centre_and_spread(self.name, loc, shape)
        (freedom,) = doubles(self.name, 1 if df is None else df)
        if freedom.ndim:
            raise error(ValueError, f"{self.name}: df has the shape {freedom.shape}", "Give one number.")
        self.df = required(freedom, freedom > 0, f"{self.name}: df is not positive")

    @property
    def dim(self) -> int:
        return self.loc.size

    @np.errstate(all="ignore")
    def logpdf(self, x: ArrayLike) -> Array:
        df, half = self.df, self.dim / 2
        squares, log_det = _measured(_deviations(self.name, x, self.loc), self.shape)
        peak = math.lgamma(half) - betaln(df / 2, half) - half * xp.log(math.pi * df)
        finite = peak - (df / 2 + half) * xp.log1p(squares / df)
        return (xp.where(df == math.inf, -squares / 2 - self.dim * LOG_ROOT_2PI, finite) - log_det / 2).squeeze().copy()

    def pdf(self, x: ArrayLike) -> Array:
        return xp.exp(self.logpdf(x))


def _with_powers(constant: Array, bases: Array, exponents: Array, axis: int, logarithm: bool) -> Array:
    """`exp(constant)` times the product of the powers along an axis, or the logarithm of that."""
    logarithms = Power(bases, exponents).logarithm()
    if logarithm:
        return constant + logarithms.sum(axis)
    at_zero = xp.where(bases == 0, bases**exponents, 1).prod(axis)
    return xp.exp(constant + xp.where(bases == 0, 0, logarithms).sum(axis)) * at_zero


@dataclasses.dataclass(eq=False, init=False)
class Dirichlet(_Frozen):
    """The distribution of shares that sum to 1. It has `pdf`, `logpdf`, `mean`, `var` and `cov`.

    As in SciPy, the shares lie along the first axis, the last may be left out, and invalid ones raise `ValueError`.
    """

    name = "dirichlet"
    alpha: Array

    def __init__(self, alpha: ArrayLike, seed: object = None) -> None:
        (given,) = doubles(self.name, alpha)
        check_ndim(self.name, given, 1, 1)
        self.alpha = required(given, ~(given <= 0).any(), f"{self.name}: alpha is not all positive")

    @np.errstate(all="ignore")
    def _density(self, x: ArrayLike, logarithm: bool) -> Array:
        shares, alpha = doubles(self.name, x, self.alpha, broadcasting=False)
        if shares.shape[:1] == (alpha.size - 1,):
            shares = xp.concatenate([shares, 1 - shares.sum(0, keepdims=True)])
        if shares.shape[:1] != alpha.shape:
            cause = f"{self.name}: x of shape {shares.shape} does not fit {alpha.size} concentrations"
            raise error(ValueError, cause, "Its first axis has a share for each, or for all but the last.")
        exponents = alpha.reshape(-1, *[1] * (shares.ndim - 1)) - 1
        wrong = ((shares < 0) | (shares > 1) | ((shares == 0) & (exponents < 0))).any()
        wrong = wrong | (abs(shares.sum(0) - 1) > _slack(x, 1e-9)).any()
        remedy = "Shares are not negative, sum to 1 along the first axis, and are 0 only where alpha >= 1."
        shares = required(shares, ~wrong, f"{self.name}: x is outside the support", remedy)
        constant = gammaln(alpha.sum()) - gammaln(alpha).sum()
        return _with_powers(constant, shares, exponents, 0, logarithm).squeeze().copy()

    def logpdf(self, x: ArrayLike) -> Array:
        return self._density(x, True)

    def pdf(self, x: ArrayLike) -> Array:
        return self._density(x, False)

    def mean(self) -> Array:
        return self.alpha / self.alpha.sum()

    def var(self) -> Array:
        return self.mean() * (1 - self.mean()) / (self.alpha.sum() + 1)

    def cov(self) -> Array:
        return _covariance_of_one_draw(self.mean()) / (self.alpha.sum() + 1)


def _slack(shares: ArrayLike, least: float = 0) -> float:
    """By how much rounding may keep them from summing to 1."""
    return max(least, 10 * float(xp.finfo(floating(shares)[0].dtype).eps))


def _covariance_of_one_draw(p: Array) -> Array:
    return p[..., None] * (xp.eye(p.shape[-1]) - p[..., None, :])


@dataclasses.dataclass(eq=False, init=False)
class Multinomial(_Frozen):
    """The counts in `n` draws with the probabilities `p`. It has `pmf`, `logpmf`, `mean` and `cov`.

    As in SciPy, if the probabilities do not sum to 1, the last is replaced by what the others leave.
    """

    name = "multinomial"
    n: Array
    p: Array

    def __init__(self, n: ArrayLike, p: ArrayLike, seed: object = None) -> None:
        draws, given = doubles(self.name, n, p, broadcasting=False)
        check_ndim(self.name, given, 1)
        completed = xp.concatenate([given[..., :-1], 1 - given[..., :-1].sum(-1, keepdims=True)], -1)
        self.n = xp.trunc(draws)
        self.p = xp.where(abs(1 - given.sum(-1, keepdims=True)) > _slack(p), completed, given)

    def _checked(self, result: Array, axes: int = 0) -> Array:
        invalid = (self.n < 0) | ((self.p < 0) | (self.p > 1)).any(-1)
        spoilt = xp.nan * self.p.sum(-1)  # and so is its gradient
        return xp.where(invalid[..., *[None] * axes], spoilt[..., *[None] * axes], result)

    @np.errstate(all="ignore")
    def _mass(self, x: ArrayLike, logarithm: bool) -> Array:
        counts, p = doubles(self.name, x, self.p, broadcasting=False)
        if counts.shape[-1:] != p.shape[-1:]:
            cause = f"{self.name}: counts of shape {counts.shape} do not fit probabilities of shape {p.shape}"
            raise error(ValueError, cause, "Both have an entry for each outcome along the last axis.")
        outside = ((counts < 0) | (xp.floor(counts) != counts)).any(-1) | (counts.sum(-1) != self.n)
        result = _with_powers(gammaln(self.n + 1) - gammaln(counts + 1).sum(-1), p, counts, -1, logarithm)
        return self._checked(xp.where(outside, -math.inf if logarithm else 0, result))

    def logpmf(self, x: ArrayLike) -> Array:
        return self._mass(x, True)

    def pmf(self, x: ArrayLike) -> Array:
        return self._mass(x, False)

    def mean(self) -> Array:
        return self._checked(self.n[..., None] * self.p, 1)

    def cov(self) -> Array:
        return self._checked(self.n[..., None, None] * _covariance_of_one_draw(self.p), 2)


multivariate_normal = Family(MultivariateNormal)
multivariate_t = Family(MultivariateT)
dirichlet = Family(Dirichlet)
multinomial = Family(Multinomial)
