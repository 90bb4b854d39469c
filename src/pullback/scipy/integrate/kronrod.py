"""Adaptive integration of a vector of functions, as one loop. No derivative passes through it.

The range is from 0 to a whole number of *segments*, at whose ends a function may be singular or jump. It is covered by
*panels*, of which the worst is halved until every function is within its own tolerance. The rule and its error are
those of QUADPACK (Piessens et al., 1983). As there, the halvings towards a singularity are extrapolated, but here
each end of a segment has a sequence of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.functional.control import while_loop

Functions = Callable[[Array], Array]  # from a vector of positions to a row of float64 for each

_KRONROD = (0.9956571630258081, 0.9301574913557082, 0.7808177265864169, 0.5627571346686047, 0.2943928627014602)
_SENTINEL = 1 - 2e-5  # a further node near each end of a panel, to notice a jump that lies beyond the rule's last one
_HISTORY = 7  # sums that are kept for each end, which is enough to remove two powers and compare three results


def _rule() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The nodes in (-1, 1), with the two sentinels last, and four rows of weights for the others.

    They give the rules of 21 and of 10 points, and the polynomial through all 21 at each sentinel.
    """
    gauss, weights = legendre.leggauss(10)
    nodes, sentinels = np.concatenate([gauss, _KRONROD, np.negative(_KRONROD), [0]]), [-_SENTINEL, _SENTINEL]
    wanted = np.vstack([2 * np.eye(1, 21), legendre.legvander(sentinels, 20)])
    rows = np.linalg.solve(legendre.legvander(nodes, 20).T, wanted.T).T
    return np.concatenate([nodes, sentinels]), np.vstack([rows[0], np.pad(weights, (0, 11)), rows[1:]])


_NODES, _WEIGHTS = _rule()


class Tolerance(NamedTuple):
    absolute: Array  # for each function
    relative: float
    rounding: float  # the share of the integral of its size that a function's arithmetic may lose


class Panels(NamedTuple):
    """A row for each panel, and zeros in the rows to spare. Apart from `bounds`, a column for each function."""

    bounds: Array
    values: Array
    tails: Array  # what extrapolation adds to a value
    errors: Array
    sizes: Array  # the integrals of the absolute values


class Estimate(NamedTuple):
    values: Array
    errors: Array
    converged: Array
    bounds: Array  # of the panels


def _measured(functions: Functions, bounds: Array, rounding: float) -> Panels:
    half = (bounds[:, 1:] - bounds[:, :1]) / 2
    found = functions(xp.ravel(bounds[:, :1] + half * (1 + _NODES)))
    found = xp.reshape(found, (len(bounds), len(_NODES), found.shape[1]))
    heights, sentinels = found[:, :-2], found[:, -2:]
    sums, weights = (_WEIGHTS[:, :, None] * heights[:, None]).sum(2), _WEIGHTS[0, :, None]
    sizes, spread = (weights * abs(heights)).sum(1), (weights * abs(heights - sums[:, :1] / 2)).sum(1)
    ratio = xp.minimum(200 * abs(sums[:, 0] - sums[:, 1]) / spread, 1)
    unseen = xp.where(xp.isfinite(sentinels), abs(sentinels - sums[:, 2:]), 0).sum(1) * (1 - _KRONROD[0])
    errors = xp.maximum(xp.where(spread == 0, 0, spread * ratio * xp.sqrt(ratio)) + unseen, rounding / 2 * sizes)
    return Panels(bounds, half * sums[:, 0], xp.zeros_like(sizes), half * errors, half * sizes)


def _extrapolated(sums: Array) -> tuple[Array, Array]:
    """The limit of each column and its error, by Wynn's epsilon algorithm. The error is infinite if there is none."""
    limit, error = sums[-1], xp.full_like(sums[-1], xp.inf)
    before, column = xp.zeros_like(sums), sums
    while len(column) >= 5:
        for _ in range(2):
            before, column = column, before[1 : len(column)] + 1 / (column[1:] - column[:-1])
        doubt = abs(column[-1] - column[-2]) + abs(column[-1] - column[-3])
        limit, error = xp.where(doubt < error, column[-1], limit), xp.where(doubt < error, doubt, error)
    shrinkage = (sums[-1] - sums[-2]) / (sums[-2] - sums[-3])  # a series that diverges has a false limit
    return limit, xp.where((shrinkage > 0) & (shrinkage < 0.999), error, xp.inf)


def integrate(functions: Functions, segments: int, limit: int, tolerance: Tolerance) -> Estimate:
    """The integrals from 0 to `segments`, with at most `limit` panels."""

    def allowed(panels: Panels) -> Array:
        relative = tolerance.relative * abs((panels.values + panels.tails).sum(0))
        return xp.maximum(xp.maximum(tolerance.absolute, relative), tolerance.rounding * panels.sizes.sum(0))

    def goes_on(state: tuple[Array, Panels, Array, Array]) -> Array:
        count, panels, _, goal = state
        return (count < limit) & (panels.errors.sum(0) > goal).any()

    def halve(state: tuple[Array, Panels, Array, Array]) -> tuple[Array, Panels, Array, Array]:
        count, panels, history, goal = state
        worst = xp.argmax(xp.where(panels.errors.sum(0) > goal, panels.errors / xp.maximum(goal, 1e-300), 0).max(1))
        low, high = panels.bounds[worst]
        middle = (low + high) / 2
        halves = _measured(functions, xp.reshape(xp.stack([low, middle, middle, high]), (2, 2)), tolerance.rounding)

        # Each end has a row of the history. The last row takes what belongs to no single end.
        left, right = low == xp.floor(low), high == xp.floor(high)
        end = xp.where(left == right, 2 * segments, 2 * low.astype(xp.int64) + right)
        gain = halves.values.sum(0) - panels.values[worst]
        sums = xp.concatenate([history[end, 1:], history[end, -1:] + gain])
        history[end] = sums
        whole, doubt = _extrapolated(sums)
        outer = xp.stack([left & ~right, right & ~left])[:, None]
        better = outer & (doubt < halves.errors) & (abs(gain) > 1e-4 * halves.errors)  # and the gain is no rounding
        errors = xp.where(better, xp.maximum(doubt, tolerance.rounding / 2 * halves.sizes), halves.errors)
        halves = halves._replace(tails=xp.where(better, whole - sums[-1], 0), errors=errors)

        for table, rows in zip(panels, halves, strict=True):
            table[worst], table[count] = rows
        return count + 1, panels, history, allowed(panels)

    first = _measured(functions, xp.asarray(np.arange(segments)[:, None] + [0.0, 1.0]), tolerance.rounding)
    panels = Panels(*(xp.pad(rows, ((0, max(limit - segments, 1)), (0, 0))) for rows in first))
    history = xp.full((2 * segments + 1, _HISTORY, first.values.shape[1]), xp.nan)
    history[:, -1] = 0
    _, panels, _, goal = while_loop(goes_on, halve, (xp.asarray(segments), panels, history, allowed(first)))
    errors = panels.errors.sum(0)
    return Estimate((panels.values + panels.tails).sum(0), errors, (errors <= goal).all(), panels.bounds)
