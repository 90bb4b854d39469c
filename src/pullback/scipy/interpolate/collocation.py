"""The B-spline through given samples, from one banded system."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import integer, is_sequence
from pullback.numpy.conditions import required
from pullback.scipy.interpolate import samples
from pullback.scipy.interpolate.bsplines import BSpline, basis, checked_knots
from pullback.scipy.interpolate.cubics import NAMED_ENDS, closing
from pullback.scipy.linalg import solve_banded

_WHO = "make_interp_spline"


def _entries(t: Array, k: int, x: Array, nu: int = 0) -> tuple[Array, Array]:
    """For each point, the columns and the values of its row's entries."""
    first, weights = basis(t, k, x, nu)
    return first[:, None] + np.arange(k + 1), xp.stack(weights, 1)


def _solve(rows: Array, columns: Array, entries: Array, right: Array, reach: int) -> Array:
    """No entry of a regular system is further than `reach` from the diagonal."""
    count, offsets = len(right), rows[:, None] - columns
    cause, remedy = f"{_WHO}: the collocation matrix is singular", "Place the knots so that each B-spline has a sample."
    entries = required(entries, (abs(offsets) <= reach) | (entries == 0), cause, remedy, np.linalg.LinAlgError)
    places = xp.clip(offsets + reach, 0, 2 * reach), columns
    band = xp.scatter_add(xp.zeros((2 * reach + 1, count), entries.dtype), places, entries)
    sides = xp.reshape(right, (count, right.size // count))
    return xp.reshape(solve_banded((reach, reach), band, sides, check_finite=False), right.shape)


def _periodic(x: Array, y: Array, k: int) -> tuple[Array, Array]:
    """The knots and coefficients. Taking the unknowns from both ends in turn makes the cyclic system a banded one."""
    count = len(x) - 1
    breaks = x if k % 2 else xp.concatenate([x[:1], (x[:-2] + x[1:-1]) / 2, x[-1:]])
    turns, own = np.divmod(np.arange(-k, count + k + 1), count)
    t = breaks[own] + xp.asarray(turns, x.dtype) * (x[-1] - x[0])
    order = np.arange(count)
    folded = np.minimum(2 * order, 2 * (count - order) - 1)
    columns, entries = _entries(t, k, x[:-1])
    places = xp.asarray(folded)
    c = _solve(places, places[columns % count], entries, y[np.argsort(folded)], min(2 * k + 1, count - 1))
    return t, c[folded[np.arange(count + k) % count]]


def _conditions(end: Any, k: int, like: Array) -> list[tuple[int, Array]]:
    """The order and the value of each derivative that is given at an end."""
    if isinstance(end, str) and end in NAMED_ENDS:
        end = [(NAMED_ENDS[end], xp.zeros_like(like))]
    if end is not None and not (is_sequence(end) and all(is_sequence(pair) and len(pair) == 2 for pair in end)):
        remedy = 'Give each end None, "clamped", "natural" or a list of pairs (order, value).'
        raise error(ValueError, f"{_WHO}: unknown boundary condition {end!r}", remedy)
    pairs = [] if end is None else [(integer(nu, "an order"), samples.beside(v, like)) for nu, v in end]
    if not all(0 <= nu <= k and value.size in (1, like.size) for nu, value in pairs):
        cause = f"{_WHO}: bad boundary conditions: each needs an order from 0 to {k} and a value of shape {like.shape}"
        raise error(ValueError, cause)
    return [(nu, xp.reshape(xp.broadcast_to(xp.ravel(v), (like.size,)), (1, *like.shape))) for nu, v in pairs]


def _default_knots(x: Array, k: int, has_conditions: bool) -> Array:
    """Without conditions at the ends, the samples next to the ends are not knots."""
    sites, skipped = (x, (k + 1) // 2) if k % 2 else ((x[:-1] + x[1:]) / 2, k // 2)
    inner = x[1:-1] if has_conditions else sites[skipped:-skipped]
    return xp.concatenate([xp.repeat(x[:1], k + 1), inner, xp.repeat(x[-1:], k + 1)])


def make_interp_spline(
    x: ArrayLike, y: ArrayLike, k: int = 3, t: ArrayLike | None = None, bc_type: Any = None, axis: int = 0,
    check_finite: bool = True,
) -> BSpline:  # fmt: skip
    """The `BSpline` of degree `k` through the values `y` at the rising positions `x`, on the knots `t` if given.

    `bc_type` is "not-a-knot" (the default), "periodic", or one condition for both ends, or a pair: None, "clamped",
    "natural" or a list of `(order, value)` for derivatives.

    >>> print(pb.scipy.interpolate.make_interp_spline([0, 1, 2, 3], [0, 1, 8, 27])(1.5).round(9))
    3.375
    """
    if (k := integer(k, "k")) < 0:
        raise error(ValueError, f"{_WHO}: the degree cannot be {k}")
    sites, values, axis = samples.samples(_WHO, x, y, axis, least=2 if k else 1)
    if check_finite:
        sites, values = samples.finite(_WHO, "x", sites), samples.finite(_WHO, "y", values)
    sites, name = samples.rising(_WHO, sites), bc_type if isinstance(bc_type, str) else None
    if name == "periodic":
        values = closing(_WHO, values)
    ends = (None, None) if bc_type is None or name in ("not-a-knot", "periodic") else (name, name) if name else bc_type
    if not is_sequence(ends) or len(ends) != 2:
        raise error(ValueError, f"{_WHO}: unknown boundary condition {bc_type!r}", "Give a name, or a pair.")
    left, right = (_conditions(end, k, values[0]) for end in ends)
    if k == 0 or (k == 1 and t is None):
        if left or right or t is not None:
            raise error(ValueError, f"{_WHO}: too much is given for k={k}", "Leave out t and bc_type.")
        return BSpline.construct_fast(xp.concatenate([sites[:k], sites, sites[-1:]]), values, k, axis=axis)
    if name == "periodic":
        if t is not None:
            raise error(NotImplementedError, f"{_WHO}: a periodic spline chooses its own knots", "Leave out t.")
        return BSpline.construct_fast(*_periodic(sites, values, k), k, "periodic", axis)

    knots = _default_knots(sites, k, bool(left or right)) if t is None else checked_knots(_WHO, t, k)
    knots = samples.as_precise(knots, values)
    if (wanted := len(knots) - k - 1 - len(sites)) != len(left) + len(right):
        cause = f"{_WHO}: {len(sites)} samples and {len(knots)} knots of degree {k} need {wanted} derivatives"
        raise error(ValueError, f"{cause} at the ends, not {len(left)}+{len(right)}", "Check k, t and bc_type.")
    inside = (knots[k] <= sites[0]) & (sites[-1] <= knots[-k - 1])
    sites = required(sites, inside, f"{_WHO}: a sample is out of the bounds t[k] and t[-k - 1]")
    equations = (
        [(sites[:1], *given) for given in left] + [(sites, 0, values)] + [(sites[-1:], *given) for given in right]
    )
    parts = [(*_entries(knots, k, at, nu), value) for at, nu, value in equations]
    columns, entries, sides = (xp.concatenate(part) for part in zip(*parts, strict=True))
    return BSpline.construct_fast(knots, _solve(xp.arange(len(sides)), columns, entries, sides, k), k, axis=axis)
