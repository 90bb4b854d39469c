"""One step of each kind of method, as a differentiable function of its start and its size."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.program import Program
from pullback.core.types import Value
from pullback.primitives.elementary import sqrt
from pullback.primitives.elementwise import cast, equal, stop_gradient, where
from pullback.primitives.indexing import scatter_set
from pullback.primitives.linalg import as_column
from pullback.primitives.reduction import reduce_max
from pullback.primitives.shape import full, reduce_sum, reshape_to, slice_axis
from pullback.scipy.integrate import tableaux
from pullback.scipy.integrate.switches import Switches
from pullback.scipy.integrate.systems import Jacobian, System
from pullback.scipy.integrate.tableaux import Table
from pullback.scipy.integrate.values import finite_or_zero, row, rows_of
from pullback.transforms.autodiff.forward import jvp_flat
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.implicit import Equation, Matrix
from pullback.transforms.control_flow.loop import Values, run_loop

_WRITTEN_OUT = 600  # operations in all the copies of the rates, beyond which the stages are a loop
_ITERATIONS = 5  # of Newton's method, each of which gains an order at least

Stage = Callable[..., Value]  # from its entry of each vector, and a weighted sum of earlier stages for each table


class Step(NamedTuple):
    y: Value  # at its end
    slope: Value  # there
    errors: Value  # a row for each estimate
    piece: Value  # the coefficients of `tableaux.polynomial`, as rows


def _weighed(weights: Table, stages: Sequence[Value], like: Value) -> Value:
    terms = [x if weight == 1 else x * float(weight) for weight, x in zip(weights, stages, strict=False) if weight]
    return functools.reduce(operator.add, terms) if terms else full(like.shape, 0, like.dtype)


def _combined(table: Table, stages: Sequence[Value]) -> Values:
    return [_weighed(weights, stages, stages[0]) for weights in table]


class Method:
    """`rates(t, *operands, y)` gives the slope. Times are float64 whatever the state is."""

    order: int  # of the error estimate
    terms: int  # of a piece
    costs: tuple[int, int, int]  # the evaluations, Jacobians and factorisations of a step

    def __init__(self, rates: Program) -> None:
        self.rates, self._quiet = rates, silenced(rates)
        self.switches = Switches(self._quiet)

    def step(self, t: Value, size: Value, y: Value, slope: Value, operands: Values) -> Step:
        raise NotImplementedError

    def slope(self, t: Value, y: Value, operands: Sequence[Value]) -> Value:
        return self.rates(t, *operands, y)[0]

    def norm(self, squares: Value) -> Value:
        """From the mean squares of the estimates, along a last axis, to the error."""
        return sqrt(reduce_max(squares, axes=(squares.ndim - 1,)))

    def _stages(
        self, stage: Stage, first: Value, vectors: Sequence[Table], tables: Sequence[Table], looped: bool
    ) -> Values:
        stages, count = [first], len(vectors[0])
        if not looped:
            for k in range(1, count):
                stages.append(stage(*(x[k] for x in vectors), *(_weighed(x[k], stages, first) for x in tables)))
            return stages

        def trip(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            sums = (reduce_sum(as_column(x) * carry[0], axes=(0,)) for x in entries[len(vectors) :])
            return np.True_, [scatter_set(carry[0], stage(*entries[: len(vectors)], *sums), index + 1)], []

        start = scatter_set(full((count, *first.shape), 0, first.dtype), first, np.int64(0))
        entries = [*(x[1:] for x in vectors), *(x[1:].astype(first.dtype) for x in tables)]
        (found,) = run_loop(trip, np.int64(count - 1), [start], entries, count - 1).carry
        return [row(found, k) for k in range(count)]


class Explicit(Method):
    def __init__(self, name: str, rates: Program) -> None:
        super().__init__(rates)
        self._tableau = tableaux.runge_kutta(name)
        self.order, self.terms = self._tableau.order, len(self._tableau.piece)
        self.costs = len(self._tableau.nodes) - 1, 0, 0

    def step(self, t: Value, size: Value, y: Value, slope: Value, operands: Values) -> Step:
        tableau, h = self._tableau, cast(size, y.dtype)
        looped = self.costs[0] * sum(1 for _ in self.rates.walk()) > _WRITTEN_OUT
        stage = lambda node, mean: self.slope(t + node * size, y + h * mean, operands)
        stages = self._stages(stage, slope, [tableau.nodes], [tableau.inputs], looped)
        piece, errors = _combined(tableau.piece, stages), _combined(tableau.errors, stages)
        return Step(y + h * piece[0], stages[tableau.last], h * rows_of(errors), rows_of(piece))

    def norm(self, squares: Value) -> Value:
        """DOP853 tempers its estimate of order 5 with one of order 3."""
        if squares.shape[-1] == 1:
            return super().norm(squares)
        total = reduce_sum(squares * np.array([1, 0.01], squares.dtype), axes=(squares.ndim - 1,))
        fifth = reshape_to(slice_axis(squares, squares.ndim - 1, 0, 1), total.shape)
        return where(equal(total, 0), 0, fifth / sqrt(total))


class _Stiff(Method):
    def __init__(self, rates: Program) -> None:
        super().__init__(rates)
        self._jacobian = Jacobian(self._quiet)

    def _solver(self, system: System, entries: Value, h: Value, point: Values, exact: bool) -> Callable[[Value], Value]:
        """Factorises once. Only if it is `exact` has a solution a derivative by `h` and by the `point` of J."""
        factors = system.factors(entries, stop_gradient(h))

        def solving(transposed: bool) -> Matrix:
            solve = lambda x, given, right: [system.solve(given[: len(factors)], right[0], transposed)]
            return Matrix(lambda x, given, vector: [times(given, vector[0], transposed)], solve)

        def times(given: Sequence[Value], x: Value, transposed: bool) -> Value:
            h, *at = given[len(factors) : -1]
            rows = [row(x, k) for k in range(x.shape[0])]
            shifted = _combined(system.shift.T if transposed else system.shift, rows)
            return rows_of(shifted) - h * rows_of([self._jacobian.times(at, v, transposed) for v in rows])

        residual = lambda x, given: [times(given, x[0], False) - given[-1]]
        equation = Equation(1, residual, solving(False), solving(True))
        fixed = [*factors, *(x if exact else stop_gradient(x) for x in (h, *point))]

        def solve(b: Value) -> Value:
            solver = lambda *given: equation.jacobian.solve((), given, given[-1:])
            return reshape_to(
                equation.solved_by(solver, [*fixed, reshape_to(b, (len(system.shift), size))])[0], b.shape
            )

        size = self._jacobian.size
        return solve

    def _finish(
        self, t: Value, size: Value, y: Value, operands: Values, piece: Values, errors: Values,
        solve: Callable[[Value], Value],
    ) -> Step:  # fmt: skip
        """Adds an estimate for the middle of the step. A stiff state may be right at both ends and far off between."""
        h = cast(size, y.dtype)
        units, half = list(np.eye(len(piece))), np.polynomial.Polynomial([0.5, 1])
        change = np.array([(half * tableaux.polynomial(list(unit), half)).coef[:2] for unit in units])
        mean, slope = _combined(change.T, piece)
        errors = [*errors, solve(self.slope(t + size / 2, y + h * mean, operands) - slope)]
        end = y + h * piece[0]
        return Step(end, self.slope(t + size, end, operands), h * rows_of(errors), rows_of(piece))


class Rodas(_Stiff):
    """A Rosenbrock method: eight linear systems with one matrix, and no iteration."""

    order, terms, costs = 4, 4, (9, 1, 1)

    def __init__(self, rates: Program) -> None:
        super().__init__(rates)
        self._tableau = tableaux.rodas5p()
        self._system = self._jacobian.system(np.array([[1 / self._tableau.gamma]]))

    def step(self, t: Value, size: Value, y: Value, slope: Value, operands: Values) -> Step:
        tableau, h, point = self._tableau, cast(size, y.dtype), [t, *operands, y]
        solve = self._solver(self._system, self._jacobian.entries(*map(stop_gradient, point)), h, point, exact=True)
        (drift,) = jvp_flat(self._quiet, point, [size, *[None] * (len(point) - 1)])[1]

        def solved(weight: Value, right: Value) -> Value:
            return solve(right if drift is None else right + cast(weight, y.dtype) * finite_or_zero(drift))

        def stage(node: Value, weight: Value, mean: Value, coupled: Value) -> Value:
            return solved(weight, self.slope(t + node * size, y + h * mean, operands) + coupled)

        vectors, tables = [tableau.nodes, tableau.drifts], [tableau.inputs, tableau.couplings]
        stages = self._stages(stage, solved(tableau.drifts[0], slope), vectors, tables, looped=True)
        return self._finish(t, size, y, operands, _combined(tableau.piece, stages), stages[-1:], solve)


class Radau(_Stiff):
    """Makes a fixed number of simplified Newton iterations, whose last correction counts as an error.

    So the step is a smooth function, and the derivative of the iteration converges as the iteration does.
    """

    order, terms, costs = 3, 3, (3 * _ITERATIONS + 2, 1, 2)

    def __init__(self, rates: Program) -> None:
        super().__init__(rates)
        self._tableau = tableaux.radau()
        self._systems = [self._jacobian.system(self._tableau.blocks[at, at]) for at in (slice(1), slice(1, 3))]

    def step(self, t: Value, size: Value, y: Value, slope: Value, operands: Values) -> Step:
        tableau, h, point = self._tableau, cast(size, y.dtype), [t, *operands, y]
        entries, inverse = self._jacobian.entries(*map(stop_gradient, point)), np.linalg.inv(tableau.basis)
        single, pair = (self._solver(system, entries, h, point, exact=False) for system in self._systems)
        weights = np.hstack([inverse, -tableau.blocks @ inverse])
        times = t + tableau.nodes * size

        def iterate(_: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
            stages = carry[:3]
            slopes = [self.slope(row(times, k), y + h * stages[k], operands) for k in range(3)]
            first, *others = _combined(weights, [*slopes, *stages])
            both = pair(rows_of(others))
            changes = _combined(tableau.basis, [single(first), row(both, 0), row(both, 1)])
            return np.True_, [*map(operator.add, stages, changes), changes[-1]], []

        start = [full(y.shape, 0, y.dtype)] * 4
        *stages, change = run_loop(iterate, np.int64(_ITERATIONS), start, [], _ITERATIONS).carry
        errors = [single(slope + _weighed(tableau.errors, stages, y)), change * 10]
        return self._finish(t, size, y, operands, _combined(tableau.piece, stages), errors, single)


METHODS: dict[str, Callable[[Program], Method]] = {
    **{name: functools.partial(Explicit, name) for name in ("RK23", "RK45", "DOP853")},
    "Radau": Radau,
    "BDF": Rodas,
    "LSODA": Rodas,
}
