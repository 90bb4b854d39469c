"""Once a function has been traced, turns the map of what it can reach into guards, and finds the names it has bound."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from pullback.core._native import ABSENT, look_up
from pullback.core.array import Array
from pullback.jitted.draws import Draws
from pullback.jitted.fingerprints import Fingerprint, has_attributes
from pullback.jitted.guards import EVERY_CALL, Get, Guards, Route, Step, Test, unchanged
from pullback.jitted.objects import holds_arrays, is_constant, is_numeric
from pullback.jitted.survey import BULK, Edge, Node, Survey

_layout = operator.attrgetter("_value.shape", "_value.dtype")


class Rebinding(NamedTuple):
    slot: Route
    old: Any
    new: Any


def _path(edge: Edge) -> list[Edge]:
    """The way by which the survey first came to it."""
    path = [edge]
    while not path[-1].holder.is_root:
        path.append(path[-1].holder.ways_in[0])
    return path[::-1]


def _spelling(edge: Edge) -> str:
    path = _path(edge)
    text, is_namespace = path[0].holder.label, type(path[0].holder.value) is dict
    for part in path:
        if part.key in ("__dict__", vars) or type(part.holder.value) is CellType or part.get is Get.CALL:
            is_namespace = part.key in ("__dict__", vars)
        else:
            text += f".{part.key}" if is_namespace or part.get is Get.ATTRIBUTE else f"[{part.key!r}]"
            is_namespace = False
    return text.removeprefix(".").replace("'", '"')


def _ancestors(nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        node = waiting.pop()
        new = set() if node.is_root else {edge.holder for edge in node.ways_in} - found
        found |= new
        waiting += new
    return found


def _has_changed(edge: Edge) -> bool:
    old, new = edge.target.value, look_up(edge.holder.value, edge.get, edge.key)
    if edge.get is Get.CALL and type(old) is type(new) and type(old) in (tuple, list):  # made afresh by each call
        return len(old) != len(new) or not all(map(operator.is_, old, new))
    return new is not old


def _adopt_first_value(edge: Edge) -> bool:
    """Whether the function has put a number where there was none, as a `cached_property` does. If so, it is mapped."""
    old, new = edge.target.value, look_up(edge.holder.value, edge.get, edge.key)
    if is_first := (old is ABSENT or old is None) and is_numeric(new):
        edge.target.value = new
    return is_first


class _Steps:
    """Numbers the steps, so that each comes after the one that finds its holder."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.numbers: dict[Node, int] = {}  # of the step that first finds each
        self.taken: set[Edge] = set()

    def add(self, holder: Node, how: Get, key: Any, test: Test = Test.ANY, expected: Any = None) -> int:
        if holder.is_root:
            self.steps.append(Step(-1, holder.value, how, key, test, expected))
        else:
            if holder not in self.numbers:
                for edge in _path(holder.ways_in[0]):
                    self.take(edge)
            self.steps.append(Step(self.numbers[holder], None, how, key, test, expected))
        return len(self.steps) - 1

    def take(self, edge: Edge) -> None:
        if edge in self.taken:
            return
        node = edge.target
        if not node.is_root and edge is not node.ways_in[0]:
            self.take(node.ways_in[0])
        self.taken.add(edge)
        if node.is_root or node.value is ABSENT:
            test, expected = Test.SAME, node.value
        elif is_constant(node.value):
            test, expected = unchanged(node.value)
        elif node in self.numbers:
            test, expected = Test.AGAIN, self.numbers[node]
        else:
            test, expected = (Test.TYPE, type(node.value)) if node.typed else (Test.ANY, None)
        self.numbers.setdefault(node, self.add(edge.holder, edge.get, edge.key, test, expected))


class Surroundings:
    """What a function could reach before it was traced, other than its arguments' arrays."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._changed: set[Edge] = set()
        self._draws = Draws(survey)

    def reaches(self, handle: Array) -> bool:
        node = self._survey.nodes.get(id(handle))
        return node is not None and bool(node.ways_in)

    def rebindings(self) -> list[Rebinding]:
        """The names on the way to an array that have been bound to something else since the survey."""
        self._changed = set(filter(_has_changed, self._survey.edges))
        candidates = [edge for edge in self._survey.edges if edge in self._changed and edge.get is not Get.CALL]
        found = []
        for edge in (*candidates, *self._unmapped_changes()):
            old, new = edge.target.value, look_up(edge.holder.value, edge.get, edge.key)
            resized = (
                not isinstance(edge.holder.value, dict) and edge.get is Get.ITEM and (old is ABSENT or new is ABSENT)
            )
            path = _path(edge)
            if not resized and self._changed.isdisjoint(path[:-1]) and (holds_arrays(old) or holds_arrays(new)):
                if owner := edge.holder.owner:
                    slot = Route(owner, ((Get.ATTRIBUTE, edge.key),))
                else:
                    slot = Route(path[0].holder.value, tuple((part.get, part.key) for part in path))
                found.append(Rebinding(slot, old, new))
        return found

    def _unmapped_changes(self) -> Iterator[Edge]:
        """The new keys of containers, and the entries that held nothing of interest."""
        for node in self._survey.nodes.values():
            if node.before is None or node.is_copy:
                continue
            if isinstance(node.value, dict):
                pairs = [(key, node.before.get(key, ABSENT), new) for key, new in list(dict.items(node.value))]
            elif type(node.value) is list and not all(map(operator.is_, node.before, node.value)):
                pairs = list(zip(range(len(node.before)), node.before, node.value, strict=False))
            else:
                continue
            for key, old, new in pairs:
                if new is not old and (Get.ITEM, key) not in node.edges:
                    yield Edge(node, Get.ITEM, key, Node(old))

    def unrepeated(self) -> tuple[str, str] | None:
        """What the function has just done that decides its results, but that no later call will do; and the remedy."""
        changed = [edge for edge in self._survey.edges if edge in self._changed]
        for edge in changed:
            is_number = is_numeric(edge.target.value) and is_numeric(look_up(edge.holder.value, edge.get, edge.key))
            if is_number and edge.advanced and edge.consulted:
                return f"advances {_spelling(edge)}", "Make it a pb.Array, or pass it as an argument."
        # One that has kept something may have drawn it only once by design, as a lazy start does.
        if self._draws.were_made() and all(edge.advanced for edge in changed) and not any(self._unmapped_changes()):
            remedy = "Draw with pb.random, or outside the function."
            return "draws random numbers from NumPy or Python", remedy
        return None

    def guards(self, handles: Sequence[Array | None]) -> tuple[Guards, list[int | None]]:
        """With the number of the step that finds each of the outside handles that the trace has used."""
        nodes, steps = self._survey.nodes, _Steps()
        used = [nodes[id(x)] for x in handles if x is not None and self.reaches(x)]
        leading = _ancestors(used)
        for edge in self._survey.edges:
            if edge.target in leading and not edge.target.is_root:
                steps.take(edge)
        numbers = [None if x is None else self._find(x, steps) for x in handles]

        # What the function has changed itself, such as a counter or a cache, is its own business.
        self._changed = {edge for edge in self._changed if not _adopt_first_value(edge)}
        unsettled = _descendants([edge.target for edge in self._changed], stop=leading)
        passed = _descendants(self._survey.passed)
        read = [e for e in self._survey.edges if e.read and e not in self._changed and e.holder not in unsettled]
        frozen_values = _guard_names(read, leading, passed, steps)
        containers = [node for node in nodes.values() if node not in unsettled and _has_kept_its_size(node)]
        frozen_sizes = _guard_containers(containers, leading, passed, steps)

        required = len(steps.steps)
        bulk = [node for node in containers if node.whole and len(node.before) > BULK]
        foreign = [node for node in dict.fromkeys(self._survey.passed) if node.opaque and node not in unsettled]
        names = _watch(frozen_values, frozen_sizes, bulk, foreign, steps)
        return Guards(steps.steps, required, dict(enumerate(names, required))), numbers

    def _find(self, handle: Array, steps: _Steps) -> int:
        """A handle that is not on the map is held weakly: if its holder drops it, the function is traced again."""
        if self.reaches(handle):
            return steps.numbers[self._survey.nodes[id(handle)]]
        steps.steps.append(Step(-1, weakref.ref(handle), Get.CALL, operator.call))
        return len(steps.steps) - 1


def _watch(values: list[Edge], sizes: list[Node], bulk: list[Node], foreign: list[Node], steps: _Steps) -> list[str]:
    """Adds the steps for what the function has built in, the cheapest first. Returns a name for each.

    `foreign` are libraries' objects among the arguments: the signature vouches for them, but not for their contents.
    """
    first, names = len(steps.steps), list[str]()

    def name_new_steps(node: Node) -> None:
        unnamed = f"a {type(node.value).__name__} that is part of an argument" if node.opaque else "an argument"
        name = _spelling(node.ways_in[0]) if node.ways_in else node.label or unnamed
        names.extend([name] * (len(steps.steps) - first - len(names)))

    for node in sizes:
        _guard_keys(node, steps)
        name_new_steps(node)
    costly = [*bulk, *foreign]
    for edge in sorted(values, key=lambda edge: isinstance(edge.target.value, np.ndarray)):
        steps.take(edge)
        name_new_steps(edge.target)
        step = steps.steps[steps.numbers[edge.target]]
        if edge.target.opaque:
            steps.add(edge.target, Get.ITSELF, None, Test.SAME, edge.target.value)
            name_new_steps(edge.target)
        is_sampled = step.test is Test.BYTES and not step.expected.is_whole
        if edge.target.opaque or is_sampled or has_attributes(type(edge.target.value)):
            costly.append(edge.target)
    for node in bulk:
        if _is_short_table(node.value):
            steps.add(node, Get.ITSELF, None, Test.EQUAL, node.value.copy())
            name_new_steps(node)
    for node in costly:
        if (fingerprint := Fingerprint(node.value)).has_data or node.opaque:
            steps.add(node, Get.CALL, Fingerprint, Test.EQUAL, fingerprint)
            name_new_steps(node)
    return names


def _is_short_table(x: Any) -> bool:
    """A list or dict that `==` compares quickly, and without running the user's code."""
    if type(x) not in (list, dict) or len(x) > EVERY_CALL:
        return False
    return all(isinstance(item, float | int | str) for item in (x.values() if type(x) is dict else x))


def _guard_names(read: Iterable[Edge], leading: set[Node], passed: set[Node], steps: _Steps) -> list[Edge]:
    """Returns those that are frozen instead. `leading` lead to arrays in use, and `passed` belong to arguments."""
    frozen = []
    for edge in read:
        node = edge.target
        is_watched = is_numeric(node.value) or type(node.value) is str
        if (is_watched and edge.holder not in passed) or (node.opaque and not node.is_root):
            frozen.append(edge)
        elif node.is_root or node.typed or node.value is ABSENT or is_constant(node.value):
            steps.take(edge)
        elif isinstance(node.value, Array) and node not in leading and not edge.holder.whole:
            steps.take(edge)  # only its shape or dtype can have been used
            steps.add(node, Get.CALL, _layout, Test.EQUAL, _layout(node.value))
    return frozen


def _guard_containers(containers: Iterable[Node], leading: set[Node], passed: set[Node], steps: _Steps) -> list[Node]:
    """Likewise, against entries being added or removed."""
    frozen = []
    for node in containers:
        is_namespace = any(edge.key in ("__dict__", vars) for edge in node.ways_in)
        if node in leading and not is_namespace:
            _guard_keys(node, steps)
        elif node.whole and node not in passed and _holds_only_data(node):
            frozen.append(node)
        elif node.whole:
            _guard_keys(node, steps)
    return frozen


def _has_kept_its_size(node: Node) -> bool:
    return node.before is not None and not node.is_copy and len(node.value) == len(node.before)


def _descendants(nodes: Sequence[Node], stop: Collection[Node] = ()) -> set[Node]:
    """With the nodes themselves, but not through functions, classes or modules, nor those in `stop`."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in stop:
            found.add(node)
            waiting += [edge.target for edge in node.edges.values() if not edge.target.is_root]
    return found


def _holds_only_data(container: Node) -> bool:
    targets = [edge.target.value for edge in container.edges.values()]
    if len(container.before) > BULK:
        return not any(map(callable, targets))
    return bool(targets) and all(map(is_numeric, targets))


def _guard_keys(container: Node, steps: _Steps) -> None:
    """A dict of functions or layers may be run in order."""
    if type(container.before) is dict and any(callable(edge.target.value) for edge in container.edges.values()):
        steps.add(container, Get.CALL, tuple, Test.EQUAL, tuple(container.value))
    else:
        steps.add(container, Get.ITSELF, None, Test.SIZE, len(container.before))
