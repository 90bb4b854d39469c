"""Warns when it shows that arrays do not share memory where NumPy's would.

A *view* is an array that NumPy would have made in the memory of another, its *base*. Ours has a value of its own, so a
write to either leaves the other behind. A base and its views have one `Memory`, which stands for what NumPy would hold,
but knows only when each element was last written, and whether through a view. It holds none of their values.

Writes go to a short log first. Most are never asked about, so they reach the table of times only when a read may
overlap them. NumPy's own indexing and reshaping of that table say which elements an array covers.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pullback.core.aliases import name_in_use
from pullback.core.devices import Resident
from pullback.core.errors import Place, is_called_by, surprise, user_place
from pullback.core.lengths import Varying
from pullback.core.sparse import Stored
from pullback.core.trace import DerivativeTracer, Tracer, thread
from pullback.core.types import DENSE, Value

Key = Sequence[Any]  # the items of an index: None, Ellipsis, slices, ints, and integer or boolean values
Guesses = Mapping[int, int]  # a position for each traced index, by id
Test = Callable[[Value], bool]

WHOLE: Key = (...,)
_BASIC = frozenset([int, slice, type(None), type(...)])
_LOG_LENGTH = 16
_MAX_DEPTH = 64  # of views of views, so that `x = x.T` in a loop does not pile them up
_MAX_GUESSES = 64


def _primal(item: Any) -> Any:
    while isinstance(item, DerivativeTracer):
        item = item.primal
    return item


def _is_traced(item: Any) -> bool:
    return isinstance(item := _primal(item), Tracer) and not isinstance(item, Resident | Stored)


def _is_basic(key: Key) -> bool:
    """Whether NumPy gives a view for it."""
    return _BASIC.issuperset(map(type, key))


def _for_numpy(key: Key, guesses: Guesses) -> tuple[Any, ...]:
    """A traced mask counts as true throughout. The ellipsis keeps NumPy from giving a scalar."""

    def settled(item: Any) -> Any:
        if _is_traced(item):
            return np.ones(item.shape, bool) if item.dtype == bool else guesses.get(id(item), 0)
        item = item.known("an index") if isinstance(item := _primal(item), Tracer) else item
        return int(item) if hasattr(item, "dtype") and item.dtype != bool and not item.shape else item

    if _is_basic(key):
        return tuple(key) if ... in key else (*key, ...)
    items = tuple(map(settled, key))
    return items if any(item is ... for item in items) else (*items, ...)


def _same_key(a: Key, b: Key) -> bool:
    if len(a) != len(b):
        return False
    for x, y in zip(a, b, strict=True):
        if x is not y and not (type(x) is type(y) and type(x) in (int, slice) and x == y):
            return False
    return True


class Region:
    """How NumPy makes a view of `parent`, or of the base: by `function(parent, *arguments)`, or else by indexing."""

    __slots__ = ("arguments", "depth", "function", "parent", "times")

    def __init__(self, parent: Region | None, function: Callable[..., Value] | None, arguments: Key) -> None:
        self.parent, self.function, self.arguments = parent, function, arguments
        self.depth: int = 1 if parent is None else parent.depth + 1
        self.times: Value = None  # its part of the table, once that has been asked for

    def traced(self) -> list[Tracer]:
        return _traced(self.parent, () if self.function else self.arguments)

    def step(self, parent: Value, guesses: Guesses) -> Value:
        return self.function(parent, *self.arguments) if self.function else parent[_for_numpy(self.arguments, guesses)]

    def of(self, base: Value) -> Value:
        return self.step(self.parent.of(base) if self.parent else base, {})


class _Write(NamedTuple):
    time: int  # negative if it was through a view
    region: Region | None
    key: Key

    def traced(self) -> list[Tracer]:
        return _traced(self.region, self.key)


def _traced(region: Region | None, key: Key) -> list[Tracer]:
    own = [] if _is_basic(key) else list(filter(_is_traced, key))
    return own + region.traced() if region else own


def _parts(times: Value) -> tuple[Value, ...]:
    """The real and the imaginary part of an element have a time each."""
    return (times.real, times.imag) if times.dtype.kind == "c" else (times,)


class Memory:
    """The link of a base. `doubtful` says that a read must be checked: here, that a view may have been written."""

    doubtful = False
    clock = 0  # the time of the latest write
    renewed = 0  # of the latest to the whole base
    forgiven = 0  # up to which the base has what was written, or its user has been told
    entered = 0  # of the latest that is in the table
    staged = False  # whether the latest was made by code that is being traced
    place: Place | None = None  # of the latest through a view
    snapshot = ""  # the method that made that view, if it was a `Snapshot`
    _table: Value = None

    def __init__(self, base: Any) -> None:
        self.base, self.shape, self.dtype = weakref.ref(base), base._value.shape, base._value.dtype
        self.views: set[weakref.ref[View]] = set()
        self.exports: dict[int, tuple[weakref.ref[Value], View]] = {}  # by id, what `np.asarray` has made of it
        self.log: dict[object, _Write] = {}  # oldest first; by region if through a view, and else by time

    def read(self, handle: Any, key: Key = WHOLE) -> None:
        if not self.doubtful:
            return
        if self.holds(lambda times: times.min() < -self.forgiven, None, key):
            self._warn()
        elif key is not WHOLE:
            return
        self.forgive()

    def _warn(self) -> None:
        if self.snapshot:
            written, library = f"what {self.snapshot} gave for it", "PyTorch"
            remedy = "Write w[...] = v on the array itself, or load_state_dict. To leave it alone, write to a .copy()."
        else:
            written, library = "a slice, reshape or transpose of it", "NumPy"
            remedy = (
                "Assign to the array itself, as in m[i] /= s for `row /= s`. To leave it alone, write row = row / s."
            )
        cause = f"this array is read after {written} was written to ({self.place})"
        surprise(f"{cause}, which in {library} would have changed it too", remedy)

    def forgive(self) -> None:
        self.forgiven, self.doubtful = self.clock, False

    def written(self, handle: Any, key: Key = WHOLE, source: Any = None) -> None:
        """`source` is what was assigned."""
        if not self.views and not self.doubtful:
            handle._link = None
            return
        self.clock, self.staged = self.clock + 1, thread.staging is not None
        if source is not None and type(view := getattr(source, "_link", None)) is View and self._is_at(view, key):
            view.since = self.clock
            self.log.pop(view.region, None)
            if self.entered <= self.forgiven and not any(type(name) is Region for name in self.log):
                self.forgive()
            if len(self.views) == 1 and not self.doubtful:  # there is nobody else to tell
                return
        if key is WHOLE:
            self.renewed = self.forgiven = self.clock
            self.doubtful = False
        else:
            self.note(self.clock, _Write(self.clock, None, key))
        if self.exports:
            self._check_exports()

    def _check_exports(self) -> None:
        """Reads of a NumPy array cannot be watched, so each is judged at the first write that it misses."""
        for number, (held, view) in list(self.exports.items()):
            if not view._is_behind(WHOLE):
                continue
            self.exports.pop(number, None)
            if name := name_in_use(held()):
                surprise(
                    f"{name} is a NumPy array that was made from this array without a copy, and keeps its old values "
                    "where in NumPy this write would have changed it too",
                    "Make it again after the write. To keep the old values, take a copy, as with np.array(x).",
                )

    def note(self, name: object, write: _Write) -> None:
        self.log.pop(name, None)
        self.log[name] = write
        if len(self.log) <= _LOG_LENGTH:
            return
        if len(self.views) <= _LOG_LENGTH and not self.doubtful:  # what is older than every view concerns nobody
            oldest = min((view.since for held in list(self.views) if (view := held())), default=self.clock)
            self.log = {name: write for name, write in self.log.items() if abs(write.time) > oldest}
        if len(self.log) > _LOG_LENGTH // 2:
            self._enter_log()

    @property
    def table(self) -> Value:
        """The time of each element's last write. The system gives memory only to the pages that are written."""
        if self._table is None:
            self._table = np.zeros(self.shape, complex if self.dtype.kind == "c" else float)
        return self._table

    def times(self, region: Region | None, guesses: Guesses) -> Value:
        """Where NumPy would copy, as for a reshape of a transpose, the region starts a table of its own."""
        if region is None:
            return self.table
        if region.times is not None:
            return region.times
        parent = self.times(region.parent, guesses)
        times = region.step(parent, guesses)
        if not np.may_share_memory(times, parent):
            times = np.zeros(times.shape, times.dtype)
        if not region.traced():
            region.times = times
        return times

    def is_shared(self, region: Region) -> bool:
        """Whether NumPy would keep the region in the memory of the base."""
        return np.may_share_memory(self.times(region, {}), self.table)

    def _is_at(self, view: View, key: Key) -> bool:
        """Whether the view is `base[key]`, as the one is that `base[key] += y` assigns."""
        if view.memory is not self:
            return False
        region = view.region
        if region.parent is None and region.function is None and _same_key(region.arguments, key):
            return True
        if self.doubtful and all(not getattr(item, "shape", ()) for item in key):
            with suppress(IndexError):
                here, there = self.times(region, {}), self.table[_for_numpy(key, {})]
                return bool(here.__array_interface__ == there.__array_interface__)
        return False

    def may_overlap(self, region: Region, key: Key, write: _Write) -> bool:
        if not _is_basic(key) or not _is_basic(write.key) or region.traced() or write.traced():
            return True
        with suppress(IndexError):
            theirs = self.times(write.region, {})[_for_numpy(write.key, {})]
            return np.shares_memory(self.times(region, {})[_for_numpy(key, {})], theirs)
        return False

    def _enter(self, write: _Write, guesses: Guesses, undo: list[tuple[Value, Any, Value]] | None = None) -> None:
        with suppress(IndexError):  # staged code may have a bad index that it never reaches
            times, key = self.times(write.region, guesses), _for_numpy(write.key, guesses)
            if times.flags.writeable:  # NumPy refuses to write to a broadcast
                if undo is not None:
                    undo.append((times, key, times[key].copy()))
                times[key] = complex(write.time, write.time) if times.dtype.kind == "c" else write.time

    def _enter_log(self) -> None:
        """Writes at traced indices are forgotten."""
        log, self.log = self.log, {}
        for write in log.values():
            if not write.traced():
                self._enter(write, {})
                self.entered = abs(write.time)

    def holds(self, test: Test, region: Region | None, key: Key) -> bool:
        """Whether the times of `region[key]` pass the test, whichever end of its axis each traced index picks."""

        def passes(guesses: Guesses) -> bool:
            with suppress(IndexError):
                times = self.times(region, guesses)[_for_numpy(key, guesses)]
                return times.size > 0 and any(map(test, _parts(times)))
            return False

        logged = [index for write in self.log.values() for index in write.traced()]
        if not logged:
            self._enter_log()
        for guesses in _all_guesses([*logged, *_traced(region, key)]):
            undo: list[tuple[Value, Any, Value]] = []
            for write in list(self.log.values()):
                self._enter(write, guesses, undo)
            passed = passes(guesses)
            for times, where, before in reversed(undo):
                times[where] = before
            if not passed:
                return False
        return True


def _all_guesses(indices: Sequence[Tracer]) -> Iterator[Guesses]:
    distinct = list(dict.fromkeys(map(id, indices)))
    for ends in itertools.islice(itertools.product((0, -1), repeat=len(distinct)), _MAX_GUESSES):
        yield dict(zip(distinct, ends, strict=True))


class View:
    """The link of a view, which has everything that was written up to the time `since`."""

    __slots__ = ("__weakref__", "apart", "memory", "place", "region", "since")

    doubtful = True

    def __init__(self, memory: Memory, region: Region) -> None:
        self.memory, self.region, self.since = memory, region, memory.clock
        self.place: Place | None = None  # where it was first written
        self.apart: tuple[Region, ...] = ()  # some that it is known not to overlap
        memory.views.add(weakref.ref(self, memory.views.discard))

    def read(self, handle: Any, key: Key = WHOLE) -> None:
        if self.since == self.memory.clock:
            return
        # `random.shuffle` swaps rows without copying them, which goes wrong only in NumPy.
        if self._is_behind(key) and not self._agrees(handle, key) and not is_called_by("random"):
            surprise(
                "this array is a slice, reshape or transpose of another, and is read after their common part was "
                "written to, which in NumPy would have changed it too",
                "Take it again after the write. To keep the old values, take a copy, as in x[1:].copy().",
            )
            handle._link = None
        elif key is WHOLE:
            self.since = self.memory.clock

    def _is_behind(self, key: Key) -> bool:
        memory, since = self.memory, self.since
        if memory.renewed > since and memory.holds(lambda _: memory.is_shared(self.region), self.region, key):
            return True
        if memory.entered <= since and not self._may_lack_a_logged_write(key):
            return False
        return memory.holds(lambda times: times.max() > since or times.min() < -since, self.region, key)

    def _may_lack_a_logged_write(self, key: Key) -> bool:
        for write in list(self.memory.log.values()):
            if abs(write.time) <= self.since or write.region in self.apart:
                continue
            if self.memory.may_overlap(self.region, key, write):
                return True
            if write.region and key is WHOLE:
                self.apart = (write.region, *self.apart[:_LOG_LENGTH])
        return False

    def _agrees(self, handle: Any, key: Key) -> bool:
        """Whether the numbers show no difference. A compiled call does not say which part of an array it writes."""
        memory, base = self.memory, self.memory.base()
        if base is None or memory.doubtful or (memory.staged and thread.staging) or _traced(self.region, key):
            return False
        if type(base._value) is not np.ndarray or type(handle._value) is not np.ndarray:
            return False
        where = _for_numpy(key, {})
        return bool(handle._value[where].tobytes() == self.region.of(base._value)[where].tobytes())

    def written(self, handle: Any, key: Key = WHOLE, source: Any = None) -> None:
        """Item assignment to a view is refused, so this is a write to all of it."""
        memory = self.memory
        if len(memory.views) == 1 and memory.base() is None:
            handle._link = None
            return
        memory.clock, memory.staged = memory.clock + 1, thread.staging is not None
        memory.place = self.place = self.place or user_place()
        self.since, memory.doubtful, memory.snapshot = memory.clock, True, ""
        memory.note(self.region, _Write(-memory.clock, self.region, WHOLE))

    def in_base(self, handle: Any) -> tuple[Any, tuple[Value, ...]] | None:
        """The base and the indices of the view in it, if they are known and NumPy would write there."""
        memory, base = self.memory, self.memory.base()
        if base is None or base.dtype != handle.dtype or self.region.traced() or not memory.is_shared(self.region):
            return None
        positions = self.region.of(np.arange(base.size).reshape(base.shape))
        return (base, np.unravel_index(positions, base.shape)) if positions.flags.writeable else None


def link_view(base: Any, function: Callable[..., Value] | None, arguments: Key) -> View | None:
    """For the array that NumPy makes by `function(base, *arguments)`, or else as `base[arguments]`."""
    link = base._link
    if type(link) is View:
        return View(link.memory, Region(link.region, function, arguments)) if link.region.depth < _MAX_DEPTH else None
    if link is None:
        if not base._value.ndim or base.stype != DENSE:  # NumPy copies scalars, and has nothing sparse
            return None
        if isinstance(base._value, Varying):
            return None
        link = base._link = Memory(base)
    return View(link, Region(None, function, arguments))


def link_export(base: Any, export: Value) -> None:
    """For a NumPy array in the memory of the base's value, as from `np.asarray(base)`, while that lives."""
    if view := link_view(base, None, WHOLE):
        exports, number = view.memory.exports, id(export)
        exports[number] = weakref.ref(export, functools.partial(exports.pop, number)), view


def take_missed_write(handle: Any) -> Place | None:
    """Where a view of the handle was written, if the handle lacks that write. It then counts as having it."""
    memory = handle._link
    if not isinstance(memory, Memory) or not memory.doubtful:
        return None
    missed = memory.holds(lambda times: times.min() < -memory.forgiven, None, WHOLE)
    memory.forgive()
    return memory.place if missed else None


def miss_write(handle: Any, place: Place) -> None:
    """Notes a write to some view of the handle."""
    if view := link_view(handle, None, WHOLE):
        view.place = place
        view.written(handle)


class Snapshot(Memory):
    """The link of what `detach` or `state_dict` gives for an array, with which it would share memory in PyTorch.

    People keep one to have the old values, so it may fall behind. Only a write to it is remarked on, and only if the
    original still has the value that they had in common.
    """

    def __init__(self, handle: Any, original: Any, method: str) -> None:
        super().__init__(handle)
        self.original, self.method, self.common = weakref.ref(original), method, id(handle._value)

    def written(self, handle: Any, key: Key = WHOLE, source: Any = None) -> None:
        original = self.original()
        if original is not None and id(original._value) == self.common and thread.staging is None:
            miss_write(original, user_place())
            if isinstance(original._link, Memory):
                original._link.snapshot = self.method
        self.common = 0
        super().written(handle, key, source)


def link_snapshot(handle: Any, original: Any, method: str) -> None:
    """For `handle`, which is `original.method()`."""
    if type(handle._value) is np.ndarray and handle._value.ndim:
        handle._link = Snapshot(handle, original, method)
