"""A sum of squares, or of robust losses of them, as a problem: its model, its minimum and the covariance there."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.functional.derivatives import stop_gradient, vjp
from pullback.scipy.optimize import triangles, trust_region
from pullback.scipy.optimize.problems import Box, Staged, epsilon, first_of, with_columns
from pullback.scipy.optimize.searches import traced_once
from pullback.scipy.optimize.solutions import densely, solution

Loss = Callable[[Array], Sequence[Array]]  # from the squares to their losses, and the first two derivatives of those


def _soft_l1(z: Array) -> Sequence[Array]:
    root = xp.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, -0.5 / root**3


def _huber(z: Array) -> Sequence[Array]:
    root = xp.sqrt(xp.where(z <= 1, 1, z))
    return xp.where(z <= 1, z, 2 * root - 1), 1 / root, xp.where(z <= 1, 0, -0.5 / root**3)


LOSSES: dict[str, Loss | None] = {
    "linear": None,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": lambda z: (xp.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2),
    "arctan": lambda z: (xp.arctan(z), 1 / (1 + z * z), -2 * z / (1 + z * z) ** 2),
}


@dataclasses.dataclass(eq=False)
class Squares:
    fun: Staged
    jac: Staged | None = None
    box: Box | None = None
    loss: Staged | None = None  # of the residuals themselves, with their scale applied

    def with_columns(self, x: Array) -> tuple[Array, Array]:
        if self.jac is not None:
            return self.fun(x), self.jac(x).T
        return with_columns(self.fun, x, one_by_one=x.size <= triangles.FEW and self.fun.is_short)

    def cost(self, x: Array) -> Array:
        return self._cost_of(self.fun(x))

    def _cost_of(self, f: Array) -> Array:
        return xp.sum(f * f if self.loss is None else self.loss(f)) / 2

    def gradient(self, x: Array) -> Array:
        f, pull = vjp(self.fun, x) if self.jac is None else (self.fun(x), lambda v: [self.with_columns(x)[1] @ v])
        gradient: Array = pull(f if self.loss is None else f * self.loss.results(f)[1])[0]
        return gradient

    def linearise(self, x: Array) -> tuple[Array, Array, Array]:
        """With a loss, residuals and Jacobian are weighted to have its gradient and curvature (Triggs, 2000)."""
        f, columns = self.with_columns(x)
        if self.loss is None:
            return self._cost_of(f), f, columns
        _, slope, bend = self.loss.results(f)
        weight = xp.sqrt(xp.maximum(slope + 2 * bend * f * f, epsilon(x)))
        return self._cost_of(f), f * slope / weight, columns * weight

    def search(self, start: Array, options: trust_region.Options) -> trust_region.State:
        frozen, start, weights = stop_gradient((self, start, options.weights))
        return _search(frozen, start, options._replace(weights=weights))

    def sides(self, point: trust_region.Point) -> Array | None:
        """Which bound holds each unknown, if any: one that a Newton step in that unknown alone would cross."""
        if self.box is None:
            return None
        box, gradient = stop_gradient(self.box), point.gradient
        distance = trust_region.room(box, point.x, -gradient)
        held = (distance * xp.sum(point.triangle**2, 0) < abs(gradient)) & (distance < 1e-3 * (1 + abs(point.x)))
        return first_of((~held, 0), (gradient > 0, -1), otherwise=1)

    def minimum(self, found: Array, succeeded: Array, sides: Array | None) -> Array:
        """The gradient is what vanishes, so derivatives use the whole Hessian, with the residuals' own curvature."""
        return solution(_stationary, (self, sides), found, succeeded, densely)


@traced_once
def _search(squares: Squares, start: Array, options: trust_region.Options) -> trust_region.State:
    return trust_region.search(squares.linearise, start, squares.box, options)


def _stationary(problem: tuple[Squares, Any], x: Array) -> Array:
    squares, sides = problem
    return squares.gradient(x) if squares.box is None else squares.box.held(sides, x, squares.gradient(x))


def covariance(columns: Array) -> tuple[Array, Array]:
    """The inverse of `J.T @ J`, and whether it has one."""
    n, m = columns.shape
    triangle, _ = triangles.factorise(columns, columns[0])
    inverse = triangles.substitute(triangle, xp.asarray(np.eye(n, dtype=columns.dtype)))
    product = inverse @ inverse.T if n > triangles.FEW else xp.sum(inverse[:, None] * inverse, 2)
    return product, triangles.is_regular(triangle, max(m, n))
