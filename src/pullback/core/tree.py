"""Nested tuples, lists, dicts and dataclasses of arrays."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import optree

from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import error

Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "pullback"
_registering = threading.Lock()
os.register_at_fork(
    before=_registering.acquire, after_in_parent=_registering.release, after_in_child=_registering.release
)


def _register_dataclass(cls: type[Any]) -> None:
    """Text, functions and fields marked `metadata={"static": True}` belong to the structure."""
    fields = dataclasses.fields(cls)

    def take_apart(instance: Any) -> tuple[Any, Any, Any]:
        children: dict[str, Any] = {}
        static: dict[str, Any] = {}
        for field in fields:
            value = getattr(instance, field.name)
            fixed = isinstance(value, str) or (callable(value) and not dataclasses.is_dataclass(value))
            (static if fixed or field.metadata.get("static") else children)[field.name] = value
        return tuple(children.values()), (tuple(children), tuple(static.items())), tuple(children)

    def rebuild(layout: Any, children: Iterable[Any]) -> Any:
        instance = object.__new__(cls)  # `__post_init__` may check values, which tracers do not have
        for name, value in (*zip(layout[0], children, strict=True), *layout[1]):
            object.__setattr__(instance, name, value)
        return instance

    with _registering:
        if optree.register_pytree_node.get(cls, namespace=_NAMESPACE) is None:
            optree.register_pytree_node(
                cls, take_apart, rebuild, path_entry_type=optree.GetAttrEntry, namespace=_NAMESPACE
            )


def flatten(tree: Any, none_is_leaf: bool = False) -> tuple[list[Any], Structure]:
    leaves, structure = optree.tree_flatten(tree, none_is_leaf=none_is_leaf, namespace=_NAMESPACE)
    for leaf in leaves:
        if type(leaf) is not Array and dataclasses.is_dataclass(type(leaf)):
            _register_dataclass(type(leaf))
            return flatten(tree, none_is_leaf)
    return leaves, structure


def key_orders(tree: Any) -> tuple[tuple[Any, ...], ...]:
    """The keys of each dict, in the order that a structure ignores and a function that iterates does not."""
    orders: list[tuple[Any, ...]] = []

    def note(node: Any) -> bool:
        if isinstance(node, dict):
            orders.append(tuple(node))
        return False

    optree.tree_leaves(tree, is_leaf=note, namespace=_NAMESPACE)
    return tuple(orders)


def path(structure: Structure, leaf: int, root: str) -> str:
    """How a user would spell that leaf: `state["y"][0]`."""
    return structure.accessors()[leaf].codify(root).replace("'", '"')


def outline(structure: Structure) -> str:
    """The nesting with a star for each leaf: `(*, {'y': *})`."""
    return str(structure).removeprefix("PyTreeSpec(").removesuffix(")").removesuffix(f", namespace='{_NAMESPACE}'")


def to_arrays(leaves: Sequence[Any], who: str, name: Callable[[int], str], remedy: str = "") -> list[Array]:
    """`who` is the transform and `name(position)` the leaf, should one be neither array nor number."""
    for position, leaf in enumerate(leaves):
        if type(leaf) is not Array and not is_array_like(leaf):
            cause = f"{who}: {name(position)} is a {type(leaf).__name__}, not an array or a number"
            raise error(TypeError, cause, "Convert it with pb.asarray." if hasattr(leaf, "__array__") else remedy)
    return [to_array(leaf) for leaf in leaves]


def flatten_arrays(tree: Any, who: str, root: str) -> tuple[list[Array], Structure]:
    leaves, structure = flatten(tree)
    return to_arrays(leaves, who, lambda leaf: path(structure, leaf, root)), structure
