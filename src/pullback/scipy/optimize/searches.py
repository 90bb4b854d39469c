"""Keeps the program of a search that runs outside `jit`, since tracing it costs more than running it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

from pullback.core import tree
from pullback.core.alike import exact_key
from pullback.core.array import Array
from pullback.core.program import Program
from pullback.core.sequences import pick, spread
from pullback.core.staging import stage_closed
from pullback.core.trace import Tracer, thread
from pullback.core.types import Value, type_of
from pullback.scipy.optimize.problems import Staged, T
from pullback.transforms.control_flow.outside_jit import first_like, has_custom_rules, with_data_as_inputs

P = ParamSpec("P")

_KEPT = 32  # searches


class _Parts:
    """A tree, as the values of its arrays and all the rest."""

    def __init__(self, whole: Any) -> None:
        leaves, self._structure = tree.flatten(whole)
        self._is_array = [isinstance(x, Array) for x in leaves]
        self._others = [None if isinstance(x, Array) else x for x in leaves]
        self.values: list[Value] = [x._read() for x in pick(leaves, self._is_array)]
        self.key = self._structure, *map(exact_key, self._others), *map(type_of, self.values)

    def holding(self, values: list[Value]) -> Any:
        pairs = zip(spread(values, self._is_array), self._others, strict=True)
        return self._structure.unflatten(other if x is None else Array(x) for x, other in pairs)


@dataclasses.dataclass(frozen=True)
class _Call:
    search: Callable[..., Any]
    key: Hashable
    arguments: _Parts = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT)
def _traced(call: _Call) -> tuple[Program, _Parts]:
    results = []

    def flat(*values: Value) -> list[Value]:
        args, kwargs = call.arguments.holding(list(values))
        results.append(_Parts(call.search(*args, **kwargs)))
        return results[0].values

    program = stage_closed(flat, list(map(type_of, call.arguments.values)))
    call.arguments.values = results[0].values = []  # neither the data nor the tracers are kept
    return program, results[0]


def _share_program(function: Staged) -> None:
    """Its data join what it closes over, so that the same function of other data has the same program."""
    *closed_over, x = function.program.inputs
    program, data = with_data_as_inputs(Program([x, *closed_over], function.program.ops, function.program.outputs))
    function.program = first_like(Program([*program.inputs[1:], x], program.ops, program.outputs))
    function.closed_over = [*map(Array, data), *function.closed_over]


def traced_once(search: Callable[P, T]) -> Callable[P, T]:
    """For a search that is not differentiated, and whose arguments are trees of arrays, numbers and `Staged`."""

    @functools.wraps(search)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        given = _Parts((args, kwargs))
        copy = given.holding(given.values)
        functions = [node for node, _ in tree.nodes(copy) if isinstance(node, Staged)]
        is_traced = thread.staging or thread.watch or any(isinstance(x, Tracer) for x in given.values)
        if is_traced or any(has_custom_rules(function.program) for function in functions):
            return search(*args, **kwargs)
        for function in functions:
            _share_program(function)
        arguments = _Parts(copy)
        values = arguments.values
        program, results = _traced(_Call(search, (arguments.key, thread.lenient), arguments))
        found: T = results.holding(program(*values))
        return found

    return run
