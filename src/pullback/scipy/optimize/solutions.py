"""Gives what a search has found the derivatives of the equation that it solves.

A search runs on `stop_gradient(problem)`, where a problem is a tree of all that its functions use. The equation is not
traced until a derivative is asked for, so a function without one can still be solved.

A derivative is NaN if the search failed, if the equation is singular, or if it is far from holding, as at a jump
or a kink.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.primitive import Pullback
from pullback.core.sequences import partition
from pullback.core.types import Derivative, FlatFunction, Value
from pullback.functional import convergence
from pullback.functional.control import while_loop
from pullback.functional.custom import custom_jvp
from pullback.functional.derivatives import stop_gradient
from pullback.primitives.elementwise import scale
from pullback.scipy.optimize import triangles
from pullback.scipy.optimize.problems import Map, T, epsilon, with_columns
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.batching import batch_flat, with_lanes
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.custom_call import SolutionRule, Values, call_custom
from pullback.transforms.control_flow.implicit import Equation, Matrix

DENSE = 1000  # unknowns, up to which a Jacobian is stored
_SLACK = 1e-2  # loose, since it is to catch a point that is no solution, and not to judge the user's tolerances


class Linearised(NamedTuple):
    """The Jacobian of an equation at its solution, or the transpose of that."""

    equation: Map
    x: Array
    transposed: bool

    def __call__(self, v: Array) -> Array:
        def flat(x: Value) -> Values:
            return [self.equation(Array(x))._read()]

        x, given = [self.x._read()], [v._read()]
        (image,) = vjp_flat(flat, x, [True])[1](given) if self.transposed else jvp_flat(flat, x, given)[1]
        return Array(or_zeros(image, x[0]))


# From a right side to the solution, and to how far the equation could be from zero if `x` were off by `1 + abs(x)`.
LinearSolver = Callable[[Linearised, Array], tuple[Array, Array]]


def densely(matrix: Linearised, right: Array) -> tuple[Array, Array]:
    x = matrix.x.reshape(-1)
    _, columns = with_columns(lambda x: matrix.equation(x.reshape(right.shape)).reshape(-1), x)
    y = triangles.solve(columns.T if matrix.transposed else columns, right.reshape(-1))
    return y.reshape(right.shape), xp.sum(abs(columns.T) * (1 + abs(x)), 1).reshape(right.shape)


def by_element(matrix: Linearised, right: Array) -> tuple[Array, Array]:
    """For a diagonal Jacobian. If it is not one after all, the check of the solution fails."""
    slopes = matrix._replace(transposed=True)(xp.ones_like(right))
    y = xp.where((slopes != 0) & xp.isfinite(slopes), right / slopes, np.nan)
    if right.size > 1:
        left = matrix(xp.where(xp.isfinite(y), y, 0)) - right
        y = xp.where(xp.any(xp.isfinite(y) & (abs(left) > epsilon(y) ** 0.5 * abs(right))), np.nan, y)
    return y, abs(slopes) * (1 + abs(matrix.x))


def iteratively(matrix: Linearised, right: Array) -> tuple[Array, Array]:
    """BiCGStab (van der Vorst, 1992), which starts from the answer for a diagonal Jacobian if that is one."""
    size = xp.max(abs(right))
    b, aim = right / size, epsilon(right) ** 0.7

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        trips, y, r, p, shadow = state
        length = xp.vdot(shadow, r) / xp.vdot(shadow, q := matrix(p))
        t = matrix(s := r - length * q)
        weight = xp.where(xp.any(t != 0), xp.vdot(t, s) / xp.vdot(t, t), 0)
        rest = s - weight * t
        p = rest + xp.vdot(shadow, rest) / xp.vdot(shadow, q) * (p / weight - q)
        return trips + 1, y + length * state[3] + weight * s, rest, p, shadow

    guess = by_element(matrix, b)[0]
    start = xp.where(xp.isfinite(guess).all(), guess, 0)
    r = b - matrix(start)
    shadow = r + xp.max(abs(r)) * np.cos(np.arange(r.size) ** 2).reshape(r.shape).astype(r.dtype)
    y = while_loop(lambda s: (s[0] < 10 * b.size) & (xp.max(abs(s[2])) > aim), step, (0, start, r, r, shadow))[1]
    solved = convergence.solves([y._read()], lambda v: [matrix(Array(v[0]))._read()], [b._read()], aim**0.5)
    return xp.where(Array(solved), y * size, np.nan), xp.full_like(abs(y), np.inf)


def _flattened(problem: Any) -> tuple[list[Value], Callable[[Values], Any]]:
    """Its values, and the way back. The rules repeat none of the prints in the user's functions."""
    leaves, structure = tree.flatten_arrays(problem, "a solver", "problem")

    def rebuild(values: Values) -> Any:
        rebuilt = structure.unflatten(map(Array, values))
        for node, parts in tree.nodes(rebuilt):
            if "program" in parts:
                node.program = silenced(node.program)
        return rebuilt

    return [x._read() for x in leaves], rebuild


def solution(
    equation: Callable[[T, Array], Array], problem: T, found: Array, succeeded: Array,
    solver: LinearSolver | None = None, slack: float = _SLACK,
) -> Array:  # fmt: skip
    """`found`, as the function of `problem` that keeps `equation(problem, x)` at zero."""
    solver = solver or (densely if found.size <= DENSE else iteratively)
    operands, rebuild = _flattened((problem, succeeded, found))

    def residual(x: Values, operands: Values) -> Values:
        return [equation(rebuild(operands)[0], Array(x[0]))._read()]

    def matrix(transposed: bool) -> Matrix:
        def linearised(x: Values, operands: Values) -> Linearised:
            return Linearised(lambda x: Array(residual([x._read()], operands)[0]), Array(x[0]), transposed)

        def solve(x: Values, operands: Values, vector: Values) -> Values:
            at, right = linearised(x, operands), Array(vector[0])
            y, reach = solver(at, right)
            sound, needed = rebuild(operands)[1] & (abs(at.equation(at.x)) <= slack * reach), right != 0
            if solver is not by_element:
                sound, needed = xp.all(sound), xp.any(needed)
            return [xp.where(needed, xp.where(sound, y, np.nan), 0)._read()]

        return Matrix(lambda x, operands, v: [linearised(x, operands)(Array(v[0]))._read()], solve)

    x = Array(Equation(1, residual, matrix(False), matrix(True)).solved_by(lambda *xs: [xs[-1]], operands)[0])

    def is_sound(inputs: tuple[T, Array], x: Array) -> Array:
        """Otherwise the equation may happen not to feel an operand that the true solution depends on."""
        problem, succeeded = inputs
        if solver is iteratively:
            return succeeded
        at = Linearised(functools.partial(equation, problem), x, False)
        y, reach = solver(at, xp.ones_like(x))
        holds = succeeded & xp.isfinite(y) & (abs(at.equation(x)) <= slack * reach)
        return xp.any(holds) if solver is by_element else xp.all(holds)

    return x + _unless(is_sound, (problem, succeeded), x)


@dataclasses.dataclass(frozen=True)
class _Envelope(SolutionRule):
    """For a minimum's value, whose first operand is the minimum. That moves it only along a bound which holds it."""

    value: FlatFunction
    bounded: bool

    def tangents(self, outs: Values, operands: Values, tangents: Sequence[Derivative]) -> Sequence[Derivative]:
        return jvp_flat(self.value, [operands[0], *operands], [None, *self._moving(tangents, None)])[1]

    def pullback(self, outs: Values, operands: Values, active: Sequence[bool]) -> Pullback:
        pull = vjp_flat(self.value, [operands[0], *operands], [False, *self._moving(active, False)])[1]
        return lambda cotangents: pull(cotangents)[1:]

    def _moving(self, entries: Sequence[T], still: T) -> list[T]:
        return [entries[0] if self.bounded else still, *entries[1:]]

    def batched(self, flags: Sequence[bool], size: int) -> _Envelope:
        return _Envelope(lambda *xs: with_lanes(*batch_flat(self.value, xs, [flags[0], *flags]), size), self.bounded)


def _is_at_kink(gradient: Map, x: Array, sides: Array | None) -> Array:
    """Whether the slope downhill is far from zero, yet turns uphill within a short step and then hardly grows."""

    def free(x: Array) -> Array:
        return gradient(x) if sides is None else xp.where(sides == 0, gradient(x), 0)

    sizes, here = abs(x) + 1e-2, free(x)
    step = -1e-3 * sizes * (sizes * here / xp.max(abs(sizes * here)))
    before, after, later = (xp.sum(g * step) for g in (here, free(x + step), free(x + 2 * step)))
    return (after > 0) & (-before > 1e-2 * after) & (later - after < 0.1 * (after - before))


def least_value(
    cost: Callable[[T, Array], Array], gradient: Callable[[T, Array], Array], problem: T, x: Array, succeeded: Array,
    sides: Array | None,
) -> Array:  # fmt: skip
    """`cost(problem, x)` at a minimum. Its first derivative needs no Hessian, so it exists where `x` is not unique."""
    operands, rebuild = _flattened((x, problem, sides))

    def value(*values: Value) -> Values:
        (still,), others = partition(values, 1)
        x, problem, sides = rebuild(others)
        return [cost(problem, Array(still) if sides is None else xp.where(sides == 0, Array(still), x))._read()]

    rule = _Envelope(value, sides is not None)
    least = Array(call_custom(lambda *xs: value(xs[0], *xs), rule, operands, len(operands))[0])

    def is_sound(inputs: tuple[T, Array, Array | None], x: Array) -> Array:
        problem, succeeded, sides = inputs
        return succeeded & ~_is_at_kink(functools.partial(gradient, problem), x, sides)

    return least + _unless(is_sound, (problem, succeeded, sides), x)


@custom_jvp
def _zero(x: Array, slope: Array) -> Array:
    """All its derivatives by each element of `x` are `slope`, even where that is not finite."""
    return xp.zeros_like(slope)


@_zero.defjvp
def _zero_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    zero = _zero(*primals)
    slopes = xp.broadcast_to(primals[1] + zero, tangents[0].shape)
    return zero, xp.sum(Array(scale(xp.real(tangents[0]).astype(zero.dtype)._read(), slopes._read())))


def not_differentiable(inputs: Any, like: Array, where: Any = True) -> Array:
    """A zero to add to `like`. If `where` holds, its derivative is NaN whenever an array in the tree `inputs` moves."""
    slope = xp.where(where, np.nan, 0).astype(xp.real(like).dtype)
    moving = [x for x in tree.flatten(inputs)[0] if isinstance(x, Array) and x.dtype.kind in "fc"]
    return sum((_zero(x, slope) for x in moving), xp.zeros_like(slope))


def _unless(is_sound: Callable[[T, Array], Array], problem: T, x: Array) -> Array:
    """As `not_differentiable`, where `is_sound(problem, x)` is false. That is not asked until a derivative is."""
    operands, rebuild = _flattened(stop_gradient((problem, x)))

    @custom_jvp
    def gate(zero: Array, fixed: list[Array]) -> Array:
        return zero

    @gate.defjvp
    def _(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
        sound = is_sound(*rebuild([a._read() for a in stop_gradient(primals[1])]))
        return gate(*primals), xp.where(sound, 0, tangents[0])

    zero: Array = gate(not_differentiable(problem, x), list(map(Array, operands)))
    return zero
