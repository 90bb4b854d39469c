"""Takes nested Python values apart, so that they can cross into or out of compiled code, and builds them again.

Unlike a tree, an outline keeps two names for one object, and opens the user's own objects. It is a hashable tuple: the
name of a method of `Builder`, and then that method's arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array, to_array
from pullback.core.sparse import SciPyMatrix, is_transformed
from pullback.core.types import is_supported
from pullback.jitted.settings import HeldMatrix
from pullback.scripting import lists
from pullback.scripting.absent import NUMBER, UNSET, Sometimes, present
from pullback.scripting.forms import holder_of, parts_of
from pullback.scripting.iteration import SHORT, Generator, Items
from pullback.scripting.known import settled
from pullback.scripting.numbers import MAX_TRACED_INT, is_numeric
from pullback.scripting.regions import refusal
from pullback.scripting.views import View
from pullback.scripting.words import Word

Outline = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Computed:
    """`function(*operands)`, a text for example, that can be made only once the traced values in those are known."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def _refuse(self, *others: Any) -> Any:
        raise refusal("a text with a traced value in it is used in this way", "It can be printed, raised or returned.")

    __bool__ = __eq__ = __ne__ = __len__ = __hash__ = __repr__ = _refuse


class Parts:
    """What outlines refer to, by position."""

    def __init__(self, packs: bool = False, holds_matrices: bool = False) -> None:
        """If it `packs`, long lists of numbers become arrays. If it `holds_matrices`, SciPy's are not arrays."""
        self._packs, self._holds_matrices = packs, holds_matrices
        self.arrays: list[Any] = []
        self.numbers: list[Any] = []
        self.objects: list[Any] = []
        self.containers: list[Any] = []
        self._seen: dict[int, Outline] = {}

    def outline(self, x: Any) -> Outline:
        if id(x) in self._seen:
            return self._seen[id(x)]
        if self._holds_matrices and isinstance(x, SciPyMatrix):
            return self._seen.setdefault(id(x), ("matrix", self._object(HeldMatrix(x))))
        if isinstance(x, Array | View | SciPyMatrix) or (type(x) is np.ndarray and is_supported(x.dtype)):
            self.arrays.append(x)
            return self._seen.setdefault(id(x), ("array", len(self.arrays) - 1))
        if not isinstance(x, np.ndarray) and is_numeric(x):
            self.numbers.append(x)
            return "number", len(self.numbers) - 1
        if isinstance(x, tuple):
            return "tuple_", self._object(type(x)), *map(self.outline, x)
        if isinstance(x, lists.Row):
            return self.outline([lists.packed(x)])
        if type(x) is set or parts_of(x) is not None:
            self.add_container(x)
            return "container", self._object(type(x)), self.contents(x)
        if isinstance(x, Sometimes):
            return "sometimes", self.outline(Array(x.present)), x.missing, self.outline(x.value)
        if isinstance(x, Word):
            return self.outline(Computed(x.options.__getitem__, (x.index,)))
        if isinstance(x, Computed):
            return "computed", self._object(x.function), *map(self.outline, x.operands)
        if isinstance(x, Items | Generator):
            raise refusal("an iterator or a traced range cannot leave compiled code", "Put list(...) around it.")
        if x is not None and (flat := tree.flatten(x))[1].num_nodes > 1:  # a module, for example
            details: Hashable = tree.details(x)
            return "tree", self._object(flat[1]), details, *map(self.outline, flat[0])
        return self._object(x)

    def add_container(self, x: Any) -> None:
        self._seen[id(x)] = "again", len(self.containers)
        self.containers.append(x)

    def contents(self, x: Any) -> Outline:
        """Of what a container holds."""
        if lists.is_packed(x):
            held = lists.packed(x)
            return "packed", held.item, self.outline(held.buffer), self.outline(held.count)
        if self._packs and type(x) is list and len(x) > SHORT and len(kinds := set(map(type, x))) == 1:
            is_number = not isinstance(x[0], Array | np.ndarray) and is_numeric(x[0])
            is_huge = kinds == {int} and max(map(abs, x)) >= MAX_TRACED_INT
            if is_number and not is_huge and is_supported((numbers := np.array(x)).dtype):
                item = lists.Item((), numbers.dtype, not issubclass(kinds.pop(), np.generic), ())
                return "packed", item, self.outline(numbers), ("itself", len(x))
        if isinstance(x, list | set):
            return "items", *map(self.outline, x)
        return "pairs", *((self._object(key), self.outline(value)) for key, value in holder_of(x).items())

    def _object(self, x: Any) -> Outline:
        self.objects.append(x)
        return "object_", len(self.objects) - 1


def plain(x: Any) -> Any:
    """The number or NumPy array that Python would have, unless a transform is at work on it."""
    if not isinstance(x, Array) or is_transformed(x._read()):
        return x
    return np.array(x) if x.ndim else settled(x)


class Builder:
    """Outside a script. `finish` is given each array and number."""

    def __init__(self, arrays: Sequence[Any], numbers: Sequence[Any], objects: Sequence[Any]) -> None:
        self._arrays, self._numbers, self._objects = arrays, numbers, objects
        self.containers: list[Any] = []
        self.finish: Callable[[Any], Any] = lambda x: x

    def build(self, outline: Outline) -> Any:
        return getattr(self, outline[0])(*outline[1:])

    def array(self, position: int) -> Any:
        return self.finish(self._arrays[position])

    def number(self, position: int) -> Any:
        return self.finish(self._numbers[position])

    def object_(self, position: int) -> Any:
        return self._objects[position]

    def matrix(self, held: Outline) -> Any:
        return self.build(held).matrix

    def itself(self, x: Any) -> Any:
        return x

    def again(self, position: int) -> Any:
        return self.containers[position]

    def tuple_(self, kind: Outline, *parts: Outline) -> Any:
        return tuple.__new__(self.build(kind), map(self.build, parts))

    def tree(self, structure: Outline, details: Hashable, *leaves: Outline) -> Any:
        return self.build(structure).unflatten(map(self.build, leaves))

    def container(self, kind: Outline, contents: Outline) -> Any:
        cls = self.build(kind)
        self.containers.append(made := cls.__new__(cls))
        holder = holder_of(made)
        (holder.extend if isinstance(holder, list) else holder.update)(self.build(contents))
        return made

    def items(self, *parts: Outline) -> list[Any]:
        return list(map(self.build, parts))

    def pairs(self, *pairs: tuple[Outline, Outline]) -> dict[Any, Any]:
        built = {self.build(key): self.build(value) for key, value in pairs}
        return {key: value for key, value in built.items() if value is not UNSET}

    def computed(self, function: Outline, *operands: Outline) -> Any:
        outside, self.finish = self.finish, plain
        values = self.items(*operands)
        self.finish = outside
        if any(isinstance(x, Array) for x in tree.flatten(values)[0]):
            raise refusal("a text with a traced value in it is returned to a transform", "Return the value.")
        return self.build(function)(*values)

    def sometimes(self, flag: Outline, missing: Any, value: Outline) -> Any:
        is_there, built = to_array(self.build(flag)), self.build(value)
        if is_transformed(is_there._read()):
            return present(Sometimes(built, is_there._read(), missing))
        return built if is_there else self.finish(to_array(built).ravel()[0].copy()) if missing is NUMBER else missing

    def packed(self, item: lists.Item | None, buffer: Outline, count: Outline) -> list[Any]:
        length = to_array(self.build(count))
        if is_transformed(length._read()):
            cause = "a list whose length only the run can tell is handed to code outside the script, under a transform"
            raise refusal(cause, "Make it an array with np.array, or use it up inside.")
        return self._unpacked(self.build(buffer)[: int(length)], item, 0) if item else []

    def _unpacked(self, rows: Any, item: lists.Item, depth: int) -> list[Any]:
        if item.columns and depth == len(item.kinds) - 1:
            return [tuple.__new__(item.kinds[-1], map(self.finish, lists.as_tuple(to_array(x), item))) for x in rows]
        if depth < len(item.kinds):
            return [item.kinds[depth](self._unpacked(row, item, depth + 1)) for row in rows]
        if isinstance(rows := plain(rows), Array):
            return [Array(row._read(), item.weak and not row.ndim) for row in rows]
        return rows.tolist() if item.weak and rows.ndim == 1 else [self.finish(row.copy()) for row in rows]
