"""Decides when a loop that runs outside `jit` is worth compiling, and finds the code of a loop that was like it.

The choice depends only on the program and its number of trips, so equal calls give equal bits.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.core.alike import exact_key
from pullback.core.native_code import run_native
from pullback.core.primitive import Work
from pullback.core.program import Atom, Constant, Op, Program, Var, programs_in
from pullback.core.sparse import Sparse
from pullback.core.trace import Tracer
from pullback.core.types import Value
from pullback.primitives.indexing import scatter_add, scatter_set
from pullback.primitives.shape import embed
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.custom_call import custom_call

# Times are in nanoseconds, which is also about what NumPy takes for an element.
_OPERATION = 4_000  # to interpret one
_COMPILATION, _COMPILED_OPERATION = 20_000_000, 1_000_000  # to compile a loop, and each operation in it
_LIKELY_TRIPS = 16  # of an inner loop whose length only the run can tell
_PRODUCTS = 16  # multiplications and additions that BLAS does in the time of one element
_SPECIAL = (0, 1, -1, 2, 0.5)  # numbers for which the compiler has rewrites
_KEPT = 128  # compiled loops


def _costs(program: Program) -> tuple[float, float]:
    """What interpreting it wastes on calls and on copies of whole arrays, and the work that any code would do."""
    waste = work = 0.0
    for op in program.ops:
        primitive, size = op.primitive, op.outputs[0].type.size
        waste += _OPERATION
        if primitive.work is Work.PROGRAM:
            trips = op.params.get("length", 1)
            for inner in programs_in(op.params):
                inner_waste, inner_work = inner.derive("costs", functools.partial(_costs, inner))
                waste += inner_waste * (_LIKELY_TRIPS if trips is None else trips)
                work += inner_work * (_LIKELY_TRIPS if trips is None else trips)
        elif primitive in (scatter_add, scatter_set, embed):
            waste += size
        elif primitive.work in (Work.PRODUCT, Work.FACTORISATION):
            work += math.sqrt(math.prod(x.type.size for x in (*op.inputs, *op.outputs))) / _PRODUCTS
        elif primitive.work is not Work.VIEW:
            work += size
    return waste, work


def trips_to_interpret(body: Program) -> float:
    """After how many trips the interpreter has wasted the time of a compilation. Infinite if it wastes little."""

    def estimate() -> float:
        waste, work = _costs(body)
        if silenced(body).observables or 8 * waste < work:
            return math.inf
        return (_COMPILATION + _COMPILED_OPERATION * sum(1 for _ in body.walk())) / (waste + _OPERATION)

    return body.derive("trips to interpret", estimate)


def with_data_as_inputs(body: Program, among: Callable[[Value], bool] | None = None) -> tuple[Program, list[Value]]:
    """A body that takes, after its index, the constants that may differ from call to call; and their values."""
    atoms = dict.fromkeys(x for op in body.ops for x in op.inputs)
    data = [x for x in atoms if isinstance(x, Constant) and (x.type.shape or x.value not in _SPECIAL)]
    data = [x for x in data if among is None or among(x.value)]
    variables: dict[Any, Var] = {x: Var(x.type) for x in data}
    ops = [
        Op(op.primitive, [variables.get(x, x) for x in op.inputs], op.outputs, op.params, op.place) for op in body.ops
    ]
    inputs = [body.inputs[0], *variables.values(), *body.inputs[1:]]
    return Program(inputs, ops, body.outputs), [x.value for x in data]


def structure(program: Program) -> Hashable:
    """Equal for programs that compute the same, and blame the same lines."""
    numbers: dict[Atom, int] = {var: n for n, var in enumerate(program.inputs)}

    def atom(x: Atom) -> Hashable:
        if isinstance(x, Var):
            return numbers[x]
        if isinstance(x.value, Tracer):
            return x
        return x.type, hashlib.blake2b(np.asarray(x.value).tobytes()).digest()

    def parameter(value: Any) -> Hashable:
        return structure(value) if isinstance(value, Program) else exact_key(value)

    steps = []
    for op in program.ops:
        names = ["function"] if op.primitive is custom_call else op.params  # its rule is not run
        params = op.primitive.called(op.params) or tuple((name, parameter(op.params[name])) for name in names)
        steps.append((op.primitive, tuple(map(atom, op.inputs)), params, op.place))
        for var in op.outputs:
            numbers[var] = len(numbers)
    return tuple(program.input_types), tuple(steps), tuple(map(atom, program.outputs))


@dataclass(frozen=True)
class _Alike:
    structure: Hashable
    program: Program = field(compare=False)


@functools.lru_cache(_KEPT)
def _first_seen(alike: _Alike) -> Program:
    return alike.program


def first_like(program: Program) -> Program:
    """The first program that had its structure, with all that has been derived from that one."""
    return _first_seen(_Alike(structure(program), program))


def has_custom_rules(program: Program) -> bool:
    """`structure` does not compare those, so a program with one can stand for another only if it is just run."""
    return any(op.primitive is custom_call for op in program.walk())


def can_compile(args: Sequence[Value]) -> bool:
    """Whether native code takes these values as they are."""
    return all(isinstance(x, Sparse) or not isinstance(x, Tracer) for x in args)


def run_compiled(program: Program, args: Sequence[Value]) -> list[Value]:
    """Runs it by the code of the first program that had its structure, since each call traces its loops anew."""
    return run_native(first_like(program), args)
