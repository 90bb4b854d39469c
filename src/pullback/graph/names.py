"""The names that users give to symbolic arrays, and how they reach error messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pullback.core.array import Array
from pullback.core.errors import Place, error
from pullback.core.program import Op, Program, Var
from pullback.core.staging import StagedTracer, StagingTrace
from pullback.core.trace import DerivativeTracer
from pullback.graph.stacks import Stack
from pullback.transforms.batching import BatchTracer

_Named = TypeVar("_Named", Array, Stack)


class _NamedPlace(Place):
    names: str

    def __str__(self) -> str:
        return f"{super().__str__()}, with {self.names}"


class NamingTrace(StagingTrace):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.names: dict[Var, str] = {}

    def with_names(self, program: Program) -> Program:
        """The same program, whose errors at run time give the names that the failing line uses."""
        names = {**self.names}  # another thread may add to them
        used: dict[Place, dict[str, None]] = {}
        for op in program.ops:
            for x in (*op.inputs, *op.outputs):
                if isinstance(x, Var) and x in names:
                    used.setdefault(op.place, {})[repr(names[x])] = None
        places = {place: _NamedPlace(*place) for place in used}
        for place, named in places.items():
            named.names = ", ".join(used[place])
        ops = []
        for op in program.ops:
            params = {key: places.get(x, x) if isinstance(x, Place) else x for key, x in op.params.items()}
            ops.append(Op(op.primitive, op.inputs, op.outputs, params, places.get(op.place, op.place)))
        return Program(program.inputs, ops, program.outputs)


def _variable(x: Any) -> tuple[dict[Var, str], Var] | None:
    """The variable behind an array or a value, with the names of its trace."""
    value = x._value if isinstance(x, Array | Stack) else x
    while isinstance(value, DerivativeTracer | BatchTracer):
        value = value.lanes if isinstance(value, BatchTracer) else value.primal
    if isinstance(value, StagedTracer) and isinstance(value.trace, NamingTrace):
        return value.trace.names, value.var
    return None


def name_of(x: Any) -> str | None:
    found = _variable(x)
    return None if found is None else found[0].get(found[1])


def rename(x: _Named, name: str) -> _Named:
    """Names a symbolic array in errors and drawings, and returns it. An array that is not symbolic stays nameless."""
    if not isinstance(x, Array | Stack) or not isinstance(name, str):
        cause = f"graph.rename: expected an array and a str, got {type(x).__name__} and {type(name).__name__}"
        raise error(TypeError, cause, 'Call it as rename(x, "name").')
    if found := _variable(x):
        found[0][found[1]] = name
    return x


def _unpacked(items: Iterable[object]) -> Iterator[object]:
    for item in items:
        yield from item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else [item]


def remark(variables: Iterable[object]) -> str:
    """For an error: the names and types of the symbolic arrays among these."""
    candidates = _unpacked(_unpacked(variables))  # twice, for a list among a decorator's `args` or `kwargs`
    found = ((names.get(var), var) for names, var in filter(None, map(_variable, candidates)))
    described = dict.fromkeys(f"{name!r} is {var.type}" for name, var in found if name is not None)
    return f"Here {', '.join(described)}." if described else ""
