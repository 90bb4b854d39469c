"""A traced function gets copies of the lists, dicts, dataclasses, modules and NumPy arrays among its arguments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.alike import exact_key
from pullback.core.array import Array, ForeignTensor
from pullback.core.errors import surprise
from pullback.jitted.signature import Call


def _ids(nested: Any) -> set[int]:
    """Of everything in a tree, and of the dicts in which its objects keep their attributes."""
    found: set[int] = set()
    for node, parts in tree.nodes(nested):
        found.update(map(id, (node, getattr(node, "__dict__", node), *parts.values())))
    return found


def _alike(old: Any, new: Any) -> bool:
    return old is new or (not isinstance(old, Array) and exact_key(old) == exact_key(new))


class Copies:
    def __init__(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`args` and `kwargs` have been rebuilt from those of the call."""
        self._call = call
        self.ids = (_ids(args) | _ids(kwargs)) - _ids(call.args) - _ids(call.kwargs)
        self._before: list[tuple[Any, Any, dict[Any, Any]]] = [
            (where, node, parts)
            for where, argument in (*enumerate(args), *kwargs.items())
            for node, parts in tree.nodes(argument)
            if id(node) in self.ids
        ]

    def report_lost_changes(self, kept: Any) -> None:
        """Warns if the function has changed a copy, unless that is part of what it hands back."""
        changed = [(where, node) for where, node, before in self._before if _has_changed(node, before)]
        handed_back = _ids(kept) if changed else set()
        for where, node in changed:
            if id(node) not in handed_back:
                name, kind = self._call.parameter(where), type(node).__name__
                surprise(
                    f"jit: {self._call.title} changes a {kind} in its argument {name}, but has only a copy of it",
                    f"Return {name} and use the result, or update its arrays in place, as in x[...] = value.",
                )


def _writable_kind(leaf: Any) -> str:
    """What to call another library's array, if that library would let a function change it."""
    if isinstance(leaf, np.ndarray):
        return "a NumPy array" if leaf.flags.writeable else ""
    return "another library's tensor" if isinstance(leaf, ForeignTensor) and hasattr(leaf, "__iadd__") else ""


def report_lost_writes(call: Call, written: Iterable[int]) -> None:
    """Warns if one of the arguments at these positions is not ours, and the caller's own function would change it."""
    for position in written:
        if kind := _writable_kind(call.leaves[position]):
            name = call.name(position)
            surprise(
                f"jit: {call.title} writes to its argument {name}, {kind}, which keeps its old values",
                f"Return {name} and use the result, or pass a pb.Array. To leave it alone, start with a .copy() of it.",
            )


def _has_changed(node: Any, before: dict[Any, Any]) -> bool:
    now = tree.contents(node) or {}
    cached = {name for name in now.keys() - before.keys() if tree.is_cached(type(node), name)}
    return now.keys() - cached != before.keys() or not all(_alike(old, now[key]) for key, old in before.items())
