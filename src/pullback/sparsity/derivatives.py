"""`sparse_jacobian` and `sparse_hessian`. They trace as `jit` does, and run the plan for the program in its place."""

from __future__ import annotations

import contextvars
import functools
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array, is_array_like
from pullback.core.devices import Resident
from pullback.core.errors import error, user_place
from pullback.core.program import Program
from pullback.core.sparse import Sparse
from pullback.core.trace import DerivativeTracer, Tracer, thread
from pullback.core.types import Value
from pullback.functional.derivatives import Argnums, Function, Nest, require_scalar, select_arguments
from pullback.jitted.call import compiled_call
from pullback.jitted.devices import refuse_mixing
from pullback.jitted.function import PATIENCE, Jitted
from pullback.jitted.signature import Call
from pullback.sparsity.detection import structural_inputs
from pullback.sparsity.evaluation import Derivative, Plan, flattened
from pullback.sparsity.facts import Known, entries_of, everywhere
from pullback.sparsity.graph import FIXED
from pullback.transforms.callbacks import silenced

MAX_PLANS = 4  # for each program. Beyond that, the oldest is dropped.

_REAL = "Use the real and imaginary parts."


def _structure(x: Value) -> Value:
    """The array of integers or the sparse array that it is, on the CPU. None if it is neither, or is not known."""
    while isinstance(x, DerivativeTracer):
        x = x.primal
    if isinstance(x, Sparse):
        return None if x.staged else x.on_cpu("finding a pattern")
    if not x.shape or x.dtype.kind not in "iu":
        return None
    return x.known("finding a pattern") if isinstance(x, Resident) else None if isinstance(x, Tracer) else x


def _indices(x: Value) -> tuple[Value, ...]:
    return () if x is None else x.pattern if isinstance(x, Sparse) else (x,)


class _NeedsValuesError(Exception):
    """The pattern depends on inputs whose values a trace does not have."""


class _Plans:
    """Those of one program, for different indices among its inputs."""

    def __init__(
        self, who: str, program: Program, active: Sequence[bool], second: bool, max_entries: int | None
    ) -> None:
        if silenced(program).observables:
            raise error(
                TypeError, f"{who}: the function calls an MPI collective", "Differentiate each rank's own part."
            )
        self._who, self._derivative, self._max_entries = who, Derivative(program, active, second), max_entries
        self._positions = [n for n, wanted in enumerate(structural_inputs(program)) if wanted and not active[n]]
        self._kept: list[tuple[list[tuple[Value, ...]], Plan]] = []
        self._made = 0

    @property
    def need_values(self) -> bool:
        return bool(self._positions)

    def find(self, values: Sequence[Value]) -> Plan:
        structures = [_structure(values[n]) for n in self._positions]
        indices = list(map(_indices, structures))
        for old, plan in self._kept:
            if all(len(a) == len(b) and all(map(np.array_equal, a, b)) for a, b in zip(old, indices, strict=True)):
                return plan
        facts = [everywhere(FIXED, x) for x in self._derivative.program.input_types]
        for n, x in zip(self._positions, structures, strict=True):
            facts[n] = facts[n] if x is None else entries_of(x) if isinstance(x, Sparse) else Known(x)
        plan = self._derivative.plan(facts, self._max_entries)
        self._kept = [([tuple(map(np.array, parts)) for parts in indices], plan), *self._kept][:MAX_PLANS]
        self._made += 1
        if self._made == PATIENCE:
            message = f"{self._who}: the pattern has been found {PATIENCE} times, because indices keep changing"
            warnings.warn_explicit(message, RuntimeWarning, *user_place())
        return plan


def _is_static(x: Any) -> bool:
    """Whether an argument stays a Python value: it holds no arrays and no floats."""
    plain = lambda leaf: isinstance(leaf, int) or not is_array_like(leaf)
    return type(x) not in (np.ndarray, Array) and isinstance(x, Hashable) and all(map(plain, tree.flatten(x)[0]))


def sparse_derivative(
    who: str, f: Function, argnums: Argnums, has_aux: bool, second: bool, max_entries: int | None = None
) -> Function:
    """The Jacobian or, if `second`, the Hessian. A call raises `MemoryError` if it has over about `max_entries`."""
    if not callable(f):
        raise error(TypeError, f"{who}: expected a function, got {type(f).__name__}")
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]

    def flat(chosen: Any, /, *args: Any, **kwargs: Any) -> tuple[Array, Any]:
        """What is differentiated comes first, so that its arrays are the first inputs of the program."""
        everything = list(args)
        for n, value in zip(numbers, chosen if isinstance(argnums, Sequence) else [chosen], strict=True):
            everything[n] = value
        result, aux = f(*everything, **kwargs), None
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise error(TypeError, f"{who}: with has_aux the function must return a pair", "Return (result, aux).")
            result, aux = result
        outputs = Nest(result, who, "result")
        if second:
            require_scalar(outputs)
        outputs.require_floats()
        outputs.require_real(_REAL)
        return Array(outputs.values[0] if second else flattened(outputs.values)), aux

    flat.__name__ = getattr(f, "__name__", who)
    jitted = Jitted(flat, (), ())

    @functools.wraps(f)
    def planned(*args: Any, **kwargs: Any) -> Any:
        inputs = select_arguments(who, f, argnums, args, kwargs, has_aux).inputs
        inputs.require_real(_REAL)
        others = list(args)
        for n in numbers:
            others[n] = None
        positions = [n for n, x in enumerate(others, 1) if x is not None and _is_static(x)]
        names = [name for name, x in kwargs.items() if _is_static(x)]
        traced, handles = jitted._lookup(Call(flat, (inputs.wrap(inputs.values), *others), kwargs, positions, names))
        program, first = traced.program, len(traced.captured)
        values = [*traced.captured, *(handles[position]._read() for position in traced.read)]
        refuse_mixing(program, values, [handles[position] for position in traced.read])
        active = [first <= n < first + len(inputs.values) for n in range(len(values))]
        plans = program.derive("sparse plans", lambda: _Plans(who, program, active, second, max_entries))
        if plans.need_values and compiling.get():
            raise _NeedsValuesError
        plan = plans.find(values)

        def run(*values: Value) -> list[Value]:
            entries, *rest = compiled_call(*values, program=plan.program)
            return [plan.matrix(entries), *rest]

        matrix, aux = traced.deliver(run, values, handles, traced.written)
        return (matrix, aux) if has_aux else matrix

    @functools.wraps(f)
    def planned_once(*args: Any, **kwargs: Any) -> Any:
        """For `jit`, which will not come here again, and so must not be given a plan that depends on indices."""
        token = compiling.set(True)
        try:
            return planned(*args, **kwargs)
        finally:
            compiling.reset(token)

    compiling = contextvars.ContextVar("compiling", default=False)
    quick: Jitted | None = Jitted(planned_once, (), ())  # which repeats a call without Python

    @functools.wraps(f)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        nonlocal quick
        if (function := quick) and not thread.staging and not any(map(_is_static, (*args, *kwargs.values()))):
            try:
                return function(*args, **kwargs)
            except _NeedsValuesError:
                quick = None
        return planned(*args, **kwargs)

    return derivative


def sparse_jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """A compiled function that gives the Jacobian as a csr array, with a pattern that holds for every input.

    It has a row for each element of the result and a column for each of the arguments at `argnums`, both flattened.

    >>> jacobian = pb.sparse_jacobian(lambda x: x[1:] * x[:-1])(np.array([1.0, 2.0, 3.0]))
    >>> jacobian.tolist(), jacobian.to_scipy().nnz
    ([[2.0, 1.0, 0.0], [0.0, 3.0, 2.0]], 4)
    """
    return sparse_derivative("sparse_jacobian", f, argnums, has_aux, second=False)


def sparse_hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `sparse_jacobian`, for the second derivatives of a scalar function. Both triangles are stored.

    >>> pb.sparse_hessian(lambda x: np.sum(x[1:] * x[:-1]))(np.ones(3)).tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    return sparse_derivative("sparse_hessian", f, argnums, has_aux, second=True)
