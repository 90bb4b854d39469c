"""Finds how a function reaches the arrays outside it, so that a later call can see a name that was rebound.

A route starts at a global or a closure cell and goes through attributes, dict keys and list positions.
The search only reads such slots and runs no user code. An array it does not find is held by identity.
"""

from __future__ import annotations

import functools
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import is_ours

_MAX_SLOTS = 20_000
_MAX_DEPTH = 12
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ENDS = (type(None), int, float, complex, str, np.ndarray, np.generic)

ABSENT = object()


class Attribute(NamedTuple):
    name: str


def _get(holder: Any, key: Any) -> Any:
    return object.__getattribute__(holder, key.name) if type(key) is Attribute else holder[key]


class Route(NamedTuple):
    root: Any
    keys: tuple[Any, ...]

    def follow(self) -> Any:
        """What is there now, or `ABSENT`."""
        found = self.root
        try:
            for key in self.keys:
                found = _get(found, key)
        except (LookupError, AttributeError, TypeError, ValueError):
            return ABSENT
        return found

    def rebind(self, value: Any) -> None:
        holder, key = Route(self.root, self.keys[:-1]).follow(), self.keys[-1]
        if type(key) is Attribute:
            object.__delattr__(holder, key.name) if value is ABSENT else object.__setattr__(holder, key.name, value)
        elif value is ABSENT:
            del holder[key]
        else:
            holder[key] = value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _roots(x: Any) -> Iterator[Route]:
    """The slots that calling `x` may read by name."""
    if isinstance(x, FunctionType):
        file = x.__code__.co_filename
        yield from (Route(cell, (Attribute("cell_contents"),)) for cell in x.__closure__ or ())
        yield Route(x.__defaults__, ())
        if not (is_ours(file) or file.startswith(_LIBRARIES)):
            names = dict.fromkeys(_names(x.__code__))
            for name in filter(x.__globals__.__contains__, names):
                yield Route(x.__globals__, (name,))
                module = x.__globals__[name]
                if isinstance(module, ModuleType) and not str(vars(module).get("__file__", _LIBRARIES[0])).startswith(
                    _LIBRARIES
                ):
                    yield from (Route(vars(module), (inner,)) for inner in names if inner in vars(module))
    elif isinstance(x, type):
        yield from (
            Route(member, ())
            for cls in x.__mro__[:-1]
            for member in vars(cls).values()
            if isinstance(member, FunctionType)
        )
    else:
        yield Route(type(x), ())


def slot_names(x: Any) -> list[str]:
    return [name for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ()) if not name.startswith("__")]


def _keys(x: Any) -> Sequence[Any]:
    if isinstance(x, list | tuple):
        return range(len(x)) if len(x) < _MAX_SLOTS // 10 else ()
    if isinstance(x, dict):
        return list(x) if len(x) < _MAX_SLOTS // 10 else ()
    if isinstance(x, MethodType):
        return [Attribute("__self__"), Attribute("__func__")]
    if isinstance(x, functools.partial):
        return [Attribute("func"), Attribute("args"), Attribute("keywords")]
    if isinstance(x, FunctionType | type | ModuleType | CellType):
        return ()
    names = slot_names(x)
    with suppress(AttributeError):
        names += object.__getattribute__(x, "__dict__")
    return [Attribute(name) for name in names if isinstance(name, str)]


class Search:
    """Looks, breadth first, at everything that some functions and objects lead to."""

    def __init__(self, starts: Sequence[Any]) -> None:
        self._starts = starts
        self.arrays: list[tuple[Route, tuple[Any, ...]]] = []  # each with the objects along it, one for each key
        self._contents: dict[tuple[int, Any], Any] = {}  # by the id of the holder, and the key
        queue: deque[tuple[Route, tuple[Any, ...]]] = deque((Route(x, ()), ()) for x in starts)
        expanded: set[int] = set()
        for _ in range(_MAX_SLOTS):
            if not queue:
                break
            route, before = queue.popleft()
            x, along = route.root, before
            if route.keys:
                holder = before[-1] if before else route.root
                x = self._contents[id(holder), route.keys[-1]] = Route(holder, route.keys[-1:]).follow()
                along = (*before, x)
            if isinstance(x, Array):
                self.arrays += [(route, along)] * bool(along)
            elif not isinstance(x, _ENDS) and not any(x is outer for outer in (route.root, *before)[: len(along)]):
                if id(x) not in expanded:
                    expanded.add(id(x))
                    queue.extend((root, ()) for root in _roots(x))
                if len(route.keys) < _MAX_DEPTH:
                    queue.extend((Route(route.root, (*route.keys, key)), along) for key in _keys(x))
        self._complete = not queue

    def changes(self) -> list[tuple[Route, Any, Any]]:
        """The slots that have since been rebound on the way to an array, each with the old and the new content."""
        changed = {}
        for route, along in self.arrays + (Search(self._starts).arrays if self._complete else []):
            for depth, holder in enumerate((route.root, *along[:-1])):
                key = route.keys[depth]
                old, new = self._contents.get((id(holder), key), ABSENT), Route(holder, (key,)).follow()
                if new is not old:
                    if not isinstance(holder, list | tuple) or (old is not ABSENT and new is not ABSENT):
                        changed[id(holder), key] = Route(route.root, route.keys[: depth + 1]), old, new
                    break
        return [change for change in changed.values() if change[0].follow() is change[2]]
