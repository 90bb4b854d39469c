"""`custom_root`, `custom_linear_solve` and `fixed_point`: from a user's functions to an `Equation` and its solver.

The rules run long after the call, so the user's functions are all staged at once. The traced values that any of them
closes over become the operands of the equation.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.program import Program
from pullback.core.sequences import partition
from pullback.core.staging import stage, stage_closed
from pullback.core.trace import thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import FlatFunction, Type, Value, type_of
from pullback.functional import convergence
from pullback.functional.control import LoopState, integer, require_functions, until_settled
from pullback.functional.convergence import Vector, VectorFunction, Verdict, at_unit_size
from pullback.functional.derivatives import Function, Nest
from pullback.primitives.elementwise import add, subtract
from pullback.transforms.autodiff.forward import jvp_flat, or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.implicit import Equation, LinearMap, Matrix
from pullback.transforms.random_state import Split

_TOL = 1e-3  # loose, since it is to catch a failure and not to judge a solver's accuracy
_LOOSER = "Let the solver run longer, or start it nearer. If its answer is good enough, pass a larger tol."

Linearised = Callable[[Vector, Vector], VectorFunction]  # from a solution and its operands to a linear function


class _Staged(NamedTuple):
    program: Program
    positions: Sequence[int]  # among the operands, of the values that it closes over

    def run(self, operands: Vector, *inputs: Value) -> Vector:
        return self.program(*(operands[n] for n in self.positions), *inputs)

    def at(self, operands: Vector) -> VectorFunction:
        """For the rules and checks, which repeat none of its prints."""
        return lambda vector: self._replace(program=silenced(self.program)).run(operands, *vector)


class _Problem:
    """One call. Its `solver` is staged first, since the result, `x`, settles the types of the rest."""

    x: Nest
    solver: _Staged

    def __init__(self, who: str) -> None:
        self.who, self.verdict = who, Verdict(who, user_place(), thread.lenient)
        self.split = Split(who, "Return the new value instead.")
        self.operands: list[Value] = []
        self._aux: Nest | None = None

    @property
    def types(self) -> list[Type]:
        return list(map(type_of, self.x.values))

    def stage(self, function: FlatFunction, types: Sequence[Type]) -> _Staged:
        def scoped(*values: Value) -> Vector:
            with self.split.scope(np.int64(0)):
                return function(*values)

        program, captured = stage(scoped, types, self.who)
        positions = {id(x): n for n, x in enumerate(self.operands)}
        for x in captured:
            if positions.setdefault(id(x), len(self.operands)) == len(self.operands):
                self.operands.append(x)
        return _Staged(program, [positions[id(x)] for x in captured])

    def stage_solver(self, solver: Callable[[], Any], has_aux: bool) -> None:
        def flat() -> Vector:
            x, aux = self.pair(solver(), has_aux)
            self.x, self._aux = Nest(x, self.who, "the solution"), Nest(aux, self.who, "aux") if has_aux else None
            _require_unknowns(self.x)
            return [*self.x.values, *(self._aux.values if self._aux else ())]

        self.solver = self.stage(flat, [])

    def pair(self, result: Any, has_aux: bool) -> tuple[Any, Any]:
        if has_aux and (not isinstance(result, tuple | list) or len(result) != 2):
            raise error(TypeError, f"{self.who}: with has_aux the solver must return a pair", "Return (x, aux).")
        return tuple(result) if has_aux else (result, None)

    def wrap(self, vector: Vector) -> Any:
        return self.x.structure.unflatten(map(Array, vector, self.x.weak))

    def unwrap(self, nested: Any, name: str) -> Vector:
        return self.x.derivatives(nested, name)

    def stage_function(self, f: Function, name: str) -> _Staged:
        return self.stage(lambda *x: self.unwrap(f(self.wrap(x)), name), self.types)

    def stage_linear_solver(self, solve: Function, linearised: Linearised, has_aux: bool = False) -> _LinearSolver:
        """A mistake in it matters only to the mode that needs it, so it is raised then."""

        def flat(*values: Value) -> Vector:
            x, right = partition(values, len(self.types))
            linear = linearised(x, self.operands)
            result = solve(lambda v: self.wrap(linear(self.unwrap(v, "vector"))), self.wrap(right))
            return self.unwrap(self.pair(result, has_aux)[0], "tangent")

        try:
            return self.stage(flat, self.types * 2)
        except Exception as mistake:
            return mistake

    def matrix(self, linearised: Linearised, solver: LinearMap, tol: float, remedy: str) -> Matrix:
        def solve(x: Vector, operands: Vector, right: Vector) -> Vector:
            def checked(right: Vector) -> Vector:
                y = solver(x, operands, right)
                solved = convergence.solves(y, linearised(x, operands), right, tol)
                return self.verdict.on_linear(y, solved, right, "the linear solve for the derivative failed", remedy)

            return at_unit_size(checked, right)

        return Matrix(_applying(linearised), solve)

    def transposed(
        self, linearised: Linearised, solve: Function, solver: _LinearSolver, has_aux: bool, tol: float
    ) -> Matrix:
        """For want of a solver of the transposed system: the transpose of `solver`, or `solve` on that system."""
        if isinstance(solver, _Staged) and _is_linear(solver, len(self.types)):

            def transpose(x: Vector, operands: Vector, right: Vector) -> Vector:
                return _transpose(functools.partial(_running(solver), x, operands), right)(right)

            return self.matrix(linearised, transpose, tol, _LOOSER)
        remedy = (
            "Reverse mode gave the solver the transposed matrix, which it must be able to solve too. If it needs "
            "another solver for that, pass one to pb.custom_linear_solve as transpose_solve."
        )
        guess = _running(self.stage_linear_solver(solve, linearised, has_aux))
        return self.matrix(linearised, guess, min(tol, _TOL), remedy)

    def result(self, equation: Equation, finish: Callable[[Vector, Vector], Vector]) -> Any:
        """`finish(x, operands)` gives the solution, from what the solver returned, or else raises."""

        def solve(*operands: Value) -> Vector:
            x, aux = partition(self.solver.run(operands), equation.unknowns)
            return [*finish(x, operands), *aux]

        self.split.closure.refuse_mixing(self.operands)
        x, aux = partition(equation.solved_by(solve, self.operands), equation.unknowns)
        return (self.wrap(x), self._aux.wrap(aux)) if self._aux else self.wrap(x)


_LinearSolver = _Staged | Exception  # of a solution and a right side


def _running(solver: _LinearSolver) -> LinearMap:
    def run(x: Vector, operands: Vector, right: Vector) -> Vector:
        if isinstance(solver, Exception):
            raise solver
        return solver.run(operands, *x, *right)

    return run


def _is_linear(solver: _Staged, unknowns: int) -> bool:
    fixed = len(solver.program.inputs) - unknowns
    return solver.program.nonlinear_step([False] * fixed + [True] * unknowns) is None


def _applying(linearised: Linearised) -> LinearMap:
    return lambda x, operands, vector: linearised(x, operands)(vector)


def _derivative(function: VectorFunction, x: Vector) -> VectorFunction:
    return lambda vector: list(map(or_zeros, jvp_flat(lambda *x: function(x), x, vector)[1], x))


def _transpose(function: VectorFunction, x: Vector) -> VectorFunction:
    """That of the derivative at `x`."""
    pullback = vjp_flat(lambda *x: function(x), x, [True] * len(x))[1]
    return lambda vector: list(map(or_zeros, pullback(vector), x))


def _in_both_modes(f: _Staged) -> tuple[Linearised, Linearised]:
    return (lambda x, operands: _derivative(f.at(operands), x)), (lambda x, operands: _transpose(f.at(operands), x))


def _require_unknowns(x: Nest) -> None:
    if not x.values:
        raise error(TypeError, f"{x.who}: {x.root} holds no array", "Give an array, or a nesting of arrays.")
    x.require_floats()


def _tolerance(who: str, tol: Any) -> float:
    if not isinstance(tol, numbers.Real) or not float(tol) >= 0:
        raise error(ValueError, f"{who}: tol is {tol!r}", "Give a Python number of 0 or more.")
    return float(tol)


def _has_derivative(f: _Staged) -> bool:
    """It has none if it calls Python, say, and then its root can still be found."""

    def differentiated(*values: Value) -> Vector:
        closed_over, x = partition(values, len(f.positions))
        return _derivative(lambda x: f.program(*closed_over, *x), x)(x)

    with suppress(TypeError):
        stage_closed(differentiated, f.program.input_types)
        return True
    return False


@user_facing
def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False, *,
    tol: float = _TOL,
) -> Any:  # fmt: skip
    """The `x` with `f(x) == 0` that `solve(f, initial_guess)` finds, differentiable by all that `f` closes over.

    `tangent_solve(g, y)` returns the `v` with `g(v) == y`, for a linear `g`. No derivative passes through either
    solver. Raises `LinAlgError` if a solver's answer is off by more than about `tol`; `inf` accepts any that is finite.

    >>> def newton(f, x):
    ...     return pb.fori_loop(0, 8, lambda i, x: x - f(x) / pb.grad(f)(x), x)
    >>> sqrt = lambda a: pb.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0))
    >>> print(f"{sqrt(4.0):.6f} {pb.grad(sqrt)(4.0):.6f}")
    2.000000 0.250000
    """
    require_functions("custom_root", "The order is (f, initial_guess, solve, tangent_solve).", f, solve, tangent_solve)
    problem, tol = _Problem("custom_root"), _tolerance("custom_root", tol)
    guess = Nest(initial_guess, problem.who, "initial_guess")
    with problem.split:
        problem.stage_solver(lambda: solve(f, guess.wrap(guess.values)), has_aux)
        residual = problem.stage_function(f, "residual")
        forward, backward = _in_both_modes(residual)
        solver = problem.stage_linear_solver(tangent_solve, forward)
        jacobian = problem.matrix(forward, _running(solver), tol, "Check tangent_solve, and that the root is simple.")
        transposed = problem.transposed(backward, tangent_solve, solver, False, tol)
        smooth = _has_derivative(residual)

        def check(x: Vector, operands: Vector) -> Vector:
            found = convergence.is_root(x, residual.at(operands)(x), forward(x, operands) if smooth else None, tol)
            return problem.verdict.on(x, found, "what the solver returned is not a root", _LOOSER)

        equation = Equation(len(problem.types), lambda x, operands: residual.at(operands)(x), jacobian, transposed)
        return problem.result(equation, check)


@user_facing
def custom_linear_solve(
    matvec: Function, b: Any, solve: Function, transpose_solve: Function | None = None, symmetric: bool = False,
    has_aux: bool = False, *, tol: float = _TOL,
) -> Any:  # fmt: skip
    """The `x` with `matvec(x) == b` that `solve(matvec, b)` finds, differentiable by `b` and what `matvec` closes over.

    Reverse mode calls `transpose_solve(vecmat, y)`, or else `solve`. No derivative passes through either solver.
    Raises `LinAlgError` if a residual is more than `tol` of its right side; `inf` accepts any answer that is finite.

    >>> solve_diagonal = lambda matvec, b: b / matvec(pb.ones(2))
    >>> solution = lambda d: pb.custom_linear_solve(lambda x: d * x, pb.ones(2), solve_diagonal)
    >>> pb.grad(lambda d: solution(d).sum())(np.array([1.0, 2.0])).tolist()  # -1 / d**2
    [-1.0, -0.25]
    """
    who = "custom_linear_solve"
    require_functions(who, "The order is (matvec, b, solve).", matvec, solve, transpose_solve or solve)
    problem, tol, given = _Problem(who), _tolerance(who, tol), Nest(b, who, "b")
    _require_unknowns(given)
    with problem.split:
        problem.stage_solver(lambda: solve(matvec, given.wrap(given.values)), has_aux)
        right = problem.stage(lambda: problem.unwrap(given.wrap(given.values), "right side"), [])
        product = problem.stage_function(matvec, "image under matvec")

        def forward(x: Vector, operands: Vector) -> VectorFunction:
            return product.at(operands)

        backward = forward if symmetric else _in_both_modes(product)[1]
        solver = problem.stage_linear_solver(solve, forward, has_aux)
        transposed = jacobian = problem.matrix(forward, _running(solver), tol, _LOOSER)
        if transpose_solve:
            other = _running(problem.stage_linear_solver(transpose_solve, backward, has_aux))
            transposed = problem.matrix(backward, other, tol, f"Check transpose_solve. {_LOOSER}")
        elif not symmetric:
            transposed = problem.transposed(backward, solve, solver, has_aux, tol)

        def residual(x: Vector, operands: Vector) -> Vector:
            return list(map(subtract, product.at(operands)(x), right.run(operands)))

        def check(x: Vector, operands: Vector) -> Vector:
            b = right.run(operands)
            solved = convergence.solves(x, product.at(operands), b, tol)
            return problem.verdict.on_linear(x, solved, b, "what the solver returned is not a solution", _LOOSER)

        return problem.result(Equation(len(problem.types), residual, jacobian, transposed), check)


@user_facing
def fixed_point(
    f: Function, x0: Any, args: Sequence[Any] = (), tol: float | None = None, max_iter: int = 10_000
) -> Any:
    """Repeats `x = f(x, *args)` from `x0` until it settles. Differentiable by `args` and all that `f` closes over.

    It stops at a step that changes no element by more than `tol` times the largest: by default 4e-11 in float64, and
    2e-5 in float32. Raises `LinAlgError` if `max_iter` steps do not get there. Derivatives iterate in the same way.

    >>> level = lambda rate: pb.fixed_point(lambda x: 1 + rate * x, 0.0)  # 1 / (1 - rate)
    >>> print(f"{level(0.5):.6f} {pb.grad(level)(0.5):.6f}")
    2.000000 4.000000
    """
    who = "fixed_point"
    require_functions(who, "The order is (f, x0, args).", f)
    if not isinstance(args, tuple | list):
        raise error(TypeError, f"{who}: args is a {type(args).__name__}", "Give a tuple, as in args=(a,).")
    problem, state, max_iter = _Problem(who), LoopState(who, x0), integer(max_iter, who, "max_iter")
    tol = tol if tol is None else _tolerance(who, tol)
    remedy = "f must bring nearby points closer together: damp it, raise max_iter or tol, or use pb.custom_root."

    def iterate(step: VectorFunction, start: Vector) -> tuple[Vector, Value]:
        return convergence.iterate(step, start, convergence.epsilon(start) ** (2 / 3) if tol is None else tol, max_iter)

    def stage_step() -> _Staged:
        """A Python number in `x0` takes the dtype that `f` gives it."""
        problem.operands.clear()
        return problem.stage(lambda *x: state.unwrap(f(state.wrap(x), *args)), list(map(type_of, state.values())))

    def matrix(linearised: Linearised) -> Matrix:
        """That of `x - f(x)`, from that of `f`."""

        def solve(x: Vector, operands: Vector, right: Vector) -> Vector:
            linear = linearised(x, operands)
            y, settled = iterate(lambda y: list(map(add, linear(y), right)), right)
            cause = f"the derivative did not converge in {max_iter} steps"
            return problem.verdict.on_linear(y, settled, right, cause, remedy)

        return Matrix(lambda x, operands, y: list(map(subtract, y, linearised(x, operands)(y))), solve)

    with problem.split:
        step = until_settled(state.split, stage_step, state.start)
        problem.stage_solver(lambda: state.wrap(state.values()), False)

        def search(start: Vector, operands: Vector) -> Vector:
            x, settled = iterate(lambda x: step.run(operands, *x), start)
            return problem.verdict.on(x, settled, f"the iteration did not converge in {max_iter} steps", remedy)

        def residual(x: Vector, operands: Vector) -> Vector:
            return list(map(subtract, x, step.at(operands)(x)))

        return problem.result(Equation(len(problem.types), residual, *map(matrix, _in_both_modes(step))), search)
