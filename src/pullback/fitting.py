"""`minimize`: SciPy's optimisers on nested parameters, with compiled derivatives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.devices import CUDA
from pullback.core.errors import error
from pullback.core.types import FLOAT64, is_float
from pullback.functional.derivatives import hvp, value_and_grad
from pullback.functional.jacobians import hessian, jacrev
from pullback.jitted.function import jit as compiled
from pullback.primitives.complex_numbers import require_real

Function = Callable[..., Any]

_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_WITH_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_WITH_HESSIAN = ("dogleg", "trust-exact")
_DENSE_FACTORISATIONS = ("QRFactorization", "SVDFactorization")
_FEW_UNKNOWNS = 100  # with fewer, dense matrices are as quick as sparse ones


class _Parameters:
    """Between nested arrays and the one float64 vector that SciPy sees."""

    def __init__(self, x0: Any) -> None:
        if type(x0) is list and all(isinstance(x, int | float) for x in x0):
            x0 = xp.asarray(x0, FLOAT64)
        self.leaves, self.structure = tree.flatten_arrays(x0, "minimize", "x0")
        for x in self.leaves:
            require_real(x, "minimize")
        self.ends = list(itertools.accumulate((x.size for x in self.leaves), initial=0))
        self.device = CUDA if any(x.device == CUDA for x in self.leaves) else None
        if not self.ends[-1]:
            raise error(ValueError, "minimize: x0 holds no numbers")

    def start(self) -> NDArray[Any]:
        return np.concatenate([x.numpy().ravel() for x in self.leaves], dtype=FLOAT64)

    def nested(self, vector: Any) -> Any:
        device = None if isinstance(vector, Array) else self.device
        parts = zip(self.leaves, itertools.pairwise(self.ends), strict=True)
        return self.structure.unflatten(
            xp.astype(vector[start:stop].reshape(x.shape), x.dtype if is_float(x.dtype) else FLOAT64, device=device)
            for x, (start, stop) in parts
        )

    def limits(self, bounds: Any) -> NDArray[Any]:
        """A row with the two bounds of each number."""
        try:
            return np.concatenate(list(map(_limits, self.leaves, self.structure.flatten_up_to(bounds))))
        except (TypeError, ValueError) as failure:
            remedy = "Nest them as x0 is, with for each array None, a pair (low, high) or a pair for each element."
            raise error(ValueError, "minimize: the bounds do not fit x0", remedy) from failure


def _limits(x: Array, given: Any) -> NDArray[Any]:
    if given is not None and isinstance(given[0], tuple | list):
        return np.concatenate([_limits(element, pair) for element, pair in zip(x.ravel(), given, strict=True)])
    sides = zip((None, None) if given is None else given, (-math.inf, math.inf), strict=True)
    return np.stack([np.broadcast_to(end if side is None else side, x.shape).ravel() for side, end in sides], 1)


def _if_sparse(function: Function, second: bool, rows: int, *point: NDArray[Any]) -> Function | None:
    """The Jacobian or Hessian by the first vector, as SciPy's csr array. None if it is not sparse."""
    from pullback.sparsity.derivatives import sparse_derivative

    columns = len(point[0])
    max_entries = min(columns // 10, 100) * max(rows, columns)
    derivative = sparse_derivative("minimize", function, 0, False, second, max_entries)
    try:
        derivative(*point)
    except (MemoryError, TypeError):  # the dense derivative then raises for a real mistake
        return None
    return lambda *vectors: derivative(*vectors).to_scipy().astype(FLOAT64, copy=False)


def _finite(numbers: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.isfinite(numbers), numbers, 0)


def _sparse_constraint(kind: str, values: Function, start: NDArray[Any], for_scipy: Function) -> Any:
    """With exact second derivatives if it has any. None if its Jacobian is not sparse."""
    from scipy.optimize import NonlinearConstraint
    from scipy.sparse.linalg import LinearOperator

    evaluate, upper = for_scipy(values), {"eq": 0, "ineq": math.inf}.get(str(kind).lower())
    multipliers = np.ones(len(evaluate(start)))
    if upper is None or not (jacobian := _if_sparse(values, False, len(multipliers), start)):
        return None

    def weighted(x: Array, multipliers: Array) -> Array:
        return xp.sum(values(x) * multipliers)

    matrix = _if_sparse(weighted, True, len(start), start, multipliers)
    product = for_scipy(lambda x, multipliers, v: hvp(lambda x: weighted(x, multipliers), x, v))

    def curvature(x: NDArray[Any], multipliers: NDArray[Any]) -> Any:
        """It only shapes the steps, so a corner, as of a norm at 0, may count as flat."""
        if not matrix:
            times = lambda v: _finite(product(x, multipliers, v.ravel()))
            return LinearOperator((len(x), len(x)), times, dtype=FLOAT64)
        result = matrix(x, multipliers)
        result.data = _finite(result.data)
        return result

    try:
        curvature(start, multipliers) @ start
    except TypeError:  # a custom rule has no derivative of its own, so SciPy must estimate
        return NonlinearConstraint(evaluate, 0, upper, jacobian)
    return NonlinearConstraint(evaluate, 0, upper, jacobian, curvature)


def minimize(
    f: Function,
    x0: Any,
    args: Any = (),
    method: str | None = None,
    *,
    bounds: Any = None,
    constraints: Any = (),
    tol: float | None = None,
    callback: Function | None = None,
    options: dict[str, Any] | None = None,
    jit: bool = True,
) -> Any:
    """Minimises the scalar `f(x, *args)` from `x0` with `scipy.optimize.minimize`, which gets exact derivatives.

    `x0` is any nesting of arrays and numbers. `f`, `callback` and the "fun" of each constraint see that nesting,
    `bounds` follows it, and the `x` of SciPy's result has it. With `jit=False`, `f` may use Python's `if` on values.

    >>> fit = pb.minimize(lambda p: (p["a"] - 3) ** 2 + (p["b"] + 1) ** 2, {"a": 0.0, "b": 0.0})
    >>> print(f"{fit.x['a']:.3f} {fit.x['b']:.3f}")
    3.000 -1.000
    """
    from scipy import optimize

    parameters = _Parameters(x0)

    def on_vector(function: Function, extra: Any) -> Function:
        return lambda vector: function(parameters.nested(vector), *(extra if isinstance(extra, tuple) else (extra,)))

    def for_scipy(function: Function) -> Function:
        run = compiled(function) if jit else function

        def call(*vectors: Any) -> Any:
            result = run(*(xp.asarray(vector, FLOAT64, device=parameters.device) for vector in vectors))
            return (
                tuple(np.array(y, FLOAT64)[()] for y in result) if type(result) is tuple else np.array(result, FLOAT64)
            )

        return call

    def values_of(constraint: dict[str, Any]) -> Function:
        function = on_vector(constraint["fun"], constraint.get("args", ()))
        return lambda vector: xp.ravel(function(vector))

    def dense_constraint(given: dict[str, Any]) -> dict[str, Any]:
        values = values_of(given)
        return {"type": given["type"], "fun": for_scipy(values), "jac": for_scipy(jacrev(values))}

    objective, name = on_vector(f, args), method.lower() if isinstance(method, str) else None
    start, options = parameters.start(), dict(options or {})
    constraints = list(constraints if isinstance(constraints, Sequence) else [constraints])
    hess = for_scipy(hessian(objective)) if name in _WITH_HESSIAN else None
    if name == "trust-constr" and jit and not parameters.device and len(start) >= _FEW_UNKNOWNS:
        hess = _if_sparse(objective, True, len(start), start)
        refused = (
            options.get("sparse_jacobian") is False or options.get("factorization_method") in _DENSE_FACTORISATIONS
        )
        for position, given in enumerate(constraints):
            if refused or not isinstance(given, dict):
                continue
            if sparse := _sparse_constraint(given["type"], values_of(given), start, for_scipy):
                constraints[position], options["sparse_jacobian"] = sparse, True  # SciPy converts the others
    if bounds is not None and not isinstance(bounds, optimize.Bounds):
        bounds = optimize.Bounds(*parameters.limits(bounds).T)
    result = optimize.minimize(
        for_scipy(objective if name in _WITHOUT_GRADIENT else value_and_grad(objective)),
        start,
        method=method,
        jac=name not in _WITHOUT_GRADIENT,
        hess=hess,
        hessp=for_scipy(lambda x, v: hvp(objective, x, v)) if name in _WITH_PRODUCTS and not hess else None,
        bounds=bounds,
        constraints=[dense_constraint(given) if isinstance(given, dict) else given for given in constraints],
        tol=tol,
        callback=callback and (lambda intermediate_result: callback(parameters.nested(_point(intermediate_result)))),
        options=options,
    )
    result.x = parameters.nested(result.x)
    return result


def _point(progress: Any) -> Any:
    """Some methods report a result so far, and others only the point."""
    return getattr(progress, "x", progress)
