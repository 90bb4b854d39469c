"""The function that `jit` traces for a script: from flat arguments, through the converted function, to flat results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.alike import exact_key
from pullback.core.array import Array
from pullback.core.program import Program
from pullback.core.staging import StagingTrace
from pullback.core.trace import thread
from pullback.scripting import aliases, lists, loops, matrices, runtime
from pullback.scripting.absent import UNSET
from pullback.scripting.branches import is_pythons
from pullback.scripting.forms import holder_of
from pullback.scripting.outline import Builder, Outline, Parts
from pullback.scripting.regions import (
    Mark,
    NoReturn,
    Region,
    Session,
    Site,
    UnstageableError,
    current,
    mark,
    note_birth,
)
from pullback.scripting.views import load


class Arguments:
    """All of a call but its arrays, and those numbers that are traced, each of which is UNSET here."""

    def __init__(self, parts: Parts, outline: Outline, traced: Collection[int]) -> None:
        self.outline, self.objects = outline, tuple(parts.objects)
        self.numbers = tuple(UNSET if n in traced else x for n, x in enumerate(parts.numbers))
        given = [(n, x) for n, x in enumerate(parts.arrays) if type(x) is np.ndarray]
        self.zero_dimensional = tuple(n for n, x in given if not x.ndim)
        self.has_other_order = any(x.ndim > 1 and not x.flags.c_contiguous for _, x in given)
        self.traces_ints = any(isinstance(parts.numbers[n], int | np.integer) for n in traced)
        notes = self.traces_ints, self.zero_dimensional, self.has_other_order
        self._key = outline, exact_key(self.numbers), exact_key(self.objects), notes
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arguments) and self._key == other._key

    def __repr__(self) -> str:
        return f"with the numbers {[x for x in self.numbers if x is not UNSET]}"


@dataclass(eq=False)
class Outcome:
    """All that a call gives but its new arrays. Its outlines count the arguments' arrays and containers first."""

    result: Outline
    changes: list[tuple[int, Outline]]  # the containers among the arguments that have new contents
    numbers: list[Any]
    objects: list[Any]
    constants: list[Any]  # what it has read from outside, which must not be among what it changes
    failure: Exception | None  # what it raises in the end, once it has printed and checked all that comes before


@dataclass
class Returned:
    arrays: list[Array]
    outcome: Outcome = field(metadata={"static": True})


class TracingError(Exception):
    """Carries the user's error out of `jit`, where it could not be told from one that the compiled code raises."""


class _Inside(Builder):
    """Builds the arguments as the script holds them."""

    def container(self, kind: Outline, contents: Outline) -> Any:
        note_birth(holder_of(made := super().container(kind, contents)))
        return made

    def tree(self, structure: Outline, details: Hashable, *leaves: Outline) -> Any:
        made = super().tree(structure, details, *leaves)
        if matrices.is_editable(made):
            mark(
                current().session.unwritable,
                Mark(made._birth, "the caller would not see this change", "Change a .copy()."),
            )
        return made

    def packed(self, item: lists.Item | None, buffer: Outline, count: Outline) -> list[Any]:
        length = self.build(count)
        return [lists.Packed(item, self.build(buffer), length, length)]


def _has_changed(holder: Any, before: Any) -> bool:
    if isinstance(holder, set):
        return bool(holder != before)
    if isinstance(holder, dict):
        return list(holder) != list(before) or _has_changed(list(holder.values()), list(before.values()))
    return list(map(id, holder)) != list(map(id, before))


def _run(function: Callable[..., Any], arguments: Arguments, leaves: Sequence[Array], session: Session) -> Returned:
    traced = iter(leaves)
    numbers = [next(traced) if x is UNSET else x for x in arguments.numbers]
    arrays = list(traced)
    session.could_know_more = arguments.traces_ints
    session.has_other_order = arguments.has_other_order
    session.zero_dimensional = {id(arrays[n]): arrays[n] for n in arguments.zero_dimensional}
    inside = _Inside(arrays, numbers, arguments.objects)
    args, kwargs = inside.build(arguments.outline)
    holders = [(holder := holder_of(x), holder.copy()) for x in inside.containers]
    result = failure = None
    try:
        result = runtime.call(function, *args, **kwargs)
    except NoReturn:
        pass
    except Exception as raised:
        assert isinstance(thread.staging, StagingTrace)
        if not (is_pythons(raised) and Program([], thread.staging.ops, []).observables):
            raise
        failure = raised
    parts = Parts()
    for x in arrays:
        aliases.require_readable(x)  # as the caller may
        parts.outline(x)
    for x in inside.containers:
        parts.add_container(x)
    changes = [(n, parts.contents(x)) for n, x in enumerate(inside.containers) if _has_changed(*holders[n])]
    outline = parts.outline(result)
    made = tree.padded([load(x) for x in parts.arrays[len(arrays) :]])
    constants = list(session.constants.values())
    return Returned(made, Outcome(outline, changes, parts.numbers, parts.objects, constants, failure))


def _attempt(function: Callable[..., Any], arguments: Arguments, leaves: Sequence[Array], session: Session) -> Returned:
    """If it fails, nothing of it stays in the program."""
    trace = thread.staging
    assert isinstance(trace, StagingTrace)
    start = len(trace.ops)
    try:
        with Region(session=session) as whole:
            returned = _run(function, arguments, leaves, session)
    except Exception:
        trace.ops[start:] = [op for op in trace.ops[start:] if not Program([], [op], []).observables]
        raise
    for handle, value in whole.values.values():
        handle._write(value)
    trace.unrolled |= session.unrolled
    return returned


def entry(function: Callable[..., Any]) -> Callable[..., Returned]:
    def traced(arguments: Arguments, *leaves: Array) -> Returned:
        """The leaves are the numbers that are traced, and then the arrays."""
        tuple(arguments.objects)  # so that `jit` watches what is in them
        must_unroll: dict[Site, str] = {}
        while True:
            try:
                return _attempt(function, arguments, leaves, Session(runtime, must_unroll))
            except Exception as failure:
                sites = failure.loops if isinstance(failure, UnstageableError) else ()
                if all(site in must_unroll for site in sites):
                    raise TracingError from failure
                must_unroll |= dict.fromkeys(sites, loops.reason(failure))

    return traced
