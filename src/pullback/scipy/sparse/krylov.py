"""The iterations behind `cg`, `bicgstab` and `gmres`, as in Saad, "Iterative Methods for Sparse Linear Systems".

A method takes a system, and the first `x` with its residual. It gives what else it carries from step to step, and the
step, from those three to the next three. `iterate` is the one loop around them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.functional.control import while_loop
from pullback.functional.failures import with_leniency

BREAKDOWN = -10  # SciPy's `info` for it


class System(NamedTuple):
    matrix: Callable[[Array], Array]
    preconditioner: Callable[[Array], Array]
    right: Array
    allowed: Array  # the norm of a residual that is small enough


Step = Callable[[Array, Array, Any], tuple[Array, Array, Any]]
Method = Callable[[System, Array], tuple[Any, Step]]


def length(x: Array) -> Array:
    """For vectors of moderate size."""
    return xp.sqrt(xp.vdot(x, x).real)


def iterate(method: Method, system: System, start: Array, maxiter: int) -> tuple[Array, Array]:
    """The last finite `x`, and SciPy's `info`."""
    residual = system.right - system.matrix(start)
    carried, step = method(system, residual)

    def goes_on(state: Any) -> Any:
        steps, left, *_ = state
        return (steps < maxiter) & (left > system.allowed)

    def trip(state: Any) -> Any:
        steps, _, old, residual, carried = state
        x, residual, carried = step(old, residual, carried)
        is_sound = xp.isfinite(left := length(residual))
        return steps + 1, xp.where(is_sound, left, np.nan), xp.where(is_sound, x, old), residual, carried

    _, left, x, *_ = while_loop(goes_on, trip, (xp.zeros((), np.int64), length(residual), start, residual, carried))
    return x, xp.where(left <= system.allowed, 0, xp.where(xp.isfinite(left), maxiter, BREAKDOWN))


def conjugate_gradients(system: System, residual: Array) -> tuple[Any, Step]:
    def step(x: Array, residual: Array, carried: Any) -> tuple[Array, Array, Any]:
        direction, earlier = carried
        guess = system.preconditioner(residual)
        energy = xp.vdot(residual, guess)
        direction = guess + energy / earlier * direction
        image = system.matrix(direction)
        distance = energy / xp.vdot(direction, image)
        return x + distance * direction, residual - distance * image, (direction, energy)

    return (xp.zeros_like(residual), xp.ones((), residual.dtype)), step


def stabilised_biconjugate_gradients(system: System, residual: Array) -> tuple[Any, Step]:
    """It starts afresh where the residual is orthogonal to its shadow. A derivative's unit vector often is."""

    def step(x: Array, residual: Array, carried: Any) -> tuple[Array, Array, Any]:
        shadow, kept, divisor = carried
        rounding = float(np.finfo(x.dtype).eps) * length(shadow) * length(residual)
        is_fresh = (abs(xp.vdot(shadow, residual)) <= rounding) | (divisor == 0)
        shadow = xp.where(is_fresh, residual, shadow)
        overlap = xp.vdot(shadow, residual)
        direction = residual + xp.where(is_fresh, 0, overlap / divisor) * kept
        image = system.matrix(first := system.preconditioner(direction))
        distance = overlap / (slope := xp.vdot(shadow, image))
        halfway = residual - distance * image
        second_image = system.matrix(second := system.preconditioner(halfway))
        weight = xp.vdot(second_image, halfway) / xp.vdot(second_image, second_image)
        weight = xp.where(length(halfway) <= system.allowed, 0, weight)
        carried = shadow, direction - weight * image, slope * weight
        return x + distance * first + weight * second, halfway - weight * second_image, carried

    return (residual, residual, xp.zeros((), residual.dtype)), step


def minimal_residuals(restart: int, system: System, residual: Array) -> tuple[Any, Step]:
    """A step is a whole cycle of GMRES. It preconditions from the right, so that it minimises the true residual.

    `rotation` turns the Hessenberg matrix of the orthonormal `basis` into the `triangle`, and its first column is the
    right side of that small system, for a residual of length 1.
    """
    count, dtype = min(restart, len(residual)), residual.dtype

    def extended(state: Any) -> Any:
        k, basis, rotation, triangle = state
        new, column = system.matrix(system.preconditioner(basis[k].copy())), xp.zeros(count + 1, dtype)
        for _ in range(2):  # the second pass removes what rounding has left of the first
            overlaps = basis.conj() @ new
            new, column = new - overlaps @ basis, column + overlaps
        column, below = rotation @ column, length(new)
        radius = xp.hypot(abs(column[k]), below)
        is_stuck = radius == 0  # the matrix is singular, and this vector gets the weight 0
        radius = xp.where(is_stuck, 1, radius)
        cosine, sine = column[k] / radius, xp.where(is_stuck, 1, below / radius)
        upper, lower = rotation[k].copy(), rotation[k + 1].copy()
        rotation[k], rotation[k + 1] = cosine.conj() * upper + sine * lower, cosine * lower - sine * upper
        column[k] = radius
        basis[k + 1], triangle[:, k] = new / xp.where(below == 0, 1, below), column[:count]
        return k + 1, basis, rotation, triangle

    def cycle(x: Array, residual: Array, carried: Any) -> tuple[Array, Array, Any]:
        def goes_on(state: Any) -> Any:
            k, _, rotation, _ = state
            return (k < count) & (abs(rotation[k, 0]) * left > system.allowed)

        left, basis = length(residual), xp.zeros((count + 1, len(residual)), dtype)
        basis[0] = residual / left
        start = xp.zeros((), np.int64), basis, xp.eye(count + 1, dtype=dtype), xp.eye(count, dtype=dtype)
        k, basis, rotation, triangle = while_loop(goes_on, extended, start)
        with with_leniency(True):
            weights = linalg.solve_triangular(triangle, xp.where(xp.arange(count) < k, rotation[:count, 0] * left, 0))
        x = x + system.preconditioner(weights @ basis[:count])
        return x, system.right - system.matrix(x), carried

    return (), cycle
