"""Traces one call of a function into a program whose inputs and outputs include the state it touches.

While it is traced the function sees stand-ins for outside handles, and the handles themselves never
change. Their new values are further outputs, stored only after the whole call has succeeded.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.staging import StagingTrace
from pullback.core.trace import Scope
from pullback.core.types import Type, Value, type_of
from pullback.jitted import routes
from pullback.jitted.routes import Route


class _State(Scope):
    def __init__(self, trace: StagingTrace) -> None:
        super().__init__()
        self._trace = trace
        self.handles: list[Array] = []  # one for each input of the program
        self.written: dict[int, Value] = {}  # by position in `handles`
        self._inputs: dict[int, tuple[int, Value]] = {}

    def add(self, handle: Array) -> tuple[int, Value]:
        entry = len(self.handles), self._trace.input(type_of(handle._value))
        self.handles.append(handle)
        return self._inputs.setdefault(id(handle), entry)

    def read(self, handle: Array) -> Value:
        position, value = self._inputs.get(id(handle)) or self.add(handle)
        return self.written.get(position, value)

    def write(self, handle: Array, value: Value) -> None:
        self.written[(self._inputs.get(id(handle)) or self.add(handle))[0]] = value


class _Outside(NamedTuple):
    """An outside handle: where to look for it or, if it has no route, the handle itself."""

    routes: Sequence[Route]
    handle: Array | None
    type: Type
    weak: bool

    def find(self) -> Array | None:
        """None if the program no longer fits what is there."""
        if not self.routes:
            return self.handle
        found = self.routes[0].follow()
        fits = isinstance(found, Array) and (found.shape, found.dtype, found._weak) == (*self.type[:2], self.weak)
        return found if fits and all(route.follow() is found for route in self.routes[1:]) else None


class _Nesting(NamedTuple):
    structure: tree.Structure
    weak: Sequence[bool]


def _rebound(found: Sequence[tuple[Route, Sequence[Any]]]) -> list[tuple[Route, Any, Any]]:
    """The slots on the way to an array that hold something else now: each with the old and the new content."""
    changed = {}
    for route, along in found:
        for depth, old in enumerate(along):
            slot = Route(route.root, route.keys[: depth + 1])
            if (new := slot.follow()) is not old:
                changed[id(along[depth - 1] if depth else route.root), slot.keys[-1]] = slot, old, new
                break
    return list(changed.values())


class Traced:
    """`program` takes `captured`, the arguments and the outside handles' values.

    It returns the result's leaves, the new values of the handles at `written`, and the leaves of each tree
    that the function bound to a name in `rebinds`.
    """

    __slots__ = ("aliased", "captured", "outside", "program", "rebinds", "result", "written")

    def __init__(
        self,
        run: Callable[[list[Array]], Any],
        arguments: Sequence[Array],
        starts: Sequence[Any],
        shared: Collection[int] = (),
    ) -> None:
        """The function sees copies of the argument handles, but for the `shared` ones, which have another name too."""
        found = routes.search(starts)
        stand_ins = [x if id(x) in shared else Array(x._value, x._weak, x._view) for x in arguments]
        self.rebinds: list[tuple[Route, _Nesting]] = []
        with StagingTrace("jit") as trace, _State(trace) as state:
            for x in stand_ins:
                state.add(x)
            try:
                result = run(stand_ins)
            finally:
                rebound = _rebound(found)
                for slot, old, _ in rebound:
                    slot.rebind(old)
            leaves, structure = tree.flatten_arrays(result, "jit", "result")
            self.result = _Nesting(structure, [x._weak for x in leaves])
            outputs = [*(x._read() for x in leaves), *state.written.values()]
            for slot, _, new in rebound:
                leaves, structure = tree.flatten_arrays(new, "jit", "the new value of an outside name")
                self.rebinds.append((slot, _Nesting(structure, [x._weak for x in leaves])))
                outputs += [x._read() for x in leaves]
            self.program, self.captured = trace.finish(outputs), trace.captured
        self.written = list(state.written)
        self.aliased: dict[tuple[int, ...], Traced] = {}  # versions for calls in which handles coincide
        ways: dict[int, list[Route]] = {}
        for route, along in found:
            if along:
                ways.setdefault(id(along[-1]), []).append(route)
        self.outside = [
            _Outside(ways.get(id(x), ()), None if id(x) in ways else x, type_of(x._value), x._weak)
            for x in state.handles[len(arguments) :]
        ]

    def handles(self, arguments: list[Array]) -> list[Array] | None:
        """The arguments, then the outside handles as they are now; None if the function must be traced again."""
        handles = list(arguments)
        for outside in self.outside:
            if (handle := outside.find()) is None:
                return None
            handles.append(handle)
        return handles

    def deliver(self, outputs: Sequence[Value], handles: Sequence[Array]) -> Any:
        """Stores the new state and returns the result."""
        values = iter(outputs)
        result = self.result.structure.unflatten([Array(next(values), weak) for weak in self.result.weak])
        for position in self.written:
            handles[position]._write(next(values))
        for slot, nesting in self.rebinds:
            slot.rebind(nesting.structure.unflatten([Array(next(values), weak) for weak in nesting.weak]))
        return result
