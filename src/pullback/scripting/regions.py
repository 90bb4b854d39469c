"""A region is code that Python runs once, but that takes effect any number of times: a loop's body, or a branch.

It lets the code write to what is older than itself, notes each such write, and leaves no trace when it ends. Arrays are
seen through the engine's `Scope`. Variables, lists, dicts and attributes are seen because `runtime` announces them.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from types import CellType, CodeType, ModuleType
from typing import Any, NamedTuple, Self, TypeVar

from pullback.core.array import Array
from pullback.core.errors import Place, error
from pullback.core.trace import Scope
from pullback.core.types import Value
from pullback.transforms import random_state

Holder = CellType | list[Any] | dict[Any, Any] | set[Any]  # an object's attributes are its dict
_T = TypeVar("_T")
_E = TypeVar("_E", bound=Exception)


class Site(NamedTuple):
    """A loop. One line may have several."""

    place: Place
    body: CodeType


class UnstageableError(TypeError):
    """Python does something here that compiled code cannot. Unrolling a loop around it may help."""

    loops: Collection[Site] = ()  # some that have ended, and whose unrolling would help


class NoReturn(BaseException):
    """Leaves a path on which the compiled code is sure to have raised."""


def refusal(cause: str, remedy: str, loops: Collection[Site] = ()) -> UnstageableError:
    failure = error(UnstageableError, f"script: {cause}", remedy)
    failure.loops = loops
    return failure


def as_python(failure: _E) -> _E:
    """Marks an error as one that Python would raise too, whatever is traced."""
    current().session.raised = failure
    return failure


def contents(holder: Holder) -> Any:
    return holder.cell_contents if isinstance(holder, CellType) else holder.copy()


def restore(holder: Holder, held: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = held
    else:
        holder.clear()
        (holder.extend if isinstance(holder, list) else holder.update)(held)


@dataclass(frozen=True)
class Mark:
    """A reason to refuse some use of an object, which it keeps alive so that its id stays its own."""

    subject: Any
    cause: str
    remedy: str
    loops: Collection[Site] = ()

    def refusal(self) -> UnstageableError:
        return refusal(self.cause, self.remedy, self.loops)


@dataclass
class Session:
    """What lasts for one trace of a script."""

    runtime: ModuleType  # what rewritten functions call
    must_unroll: dict[Site, str]  # loops, each with the reason
    unrolled: dict[Place, str] = field(default_factory=dict)  # those too that go over objects
    unrolled_trips: int = 0
    raised: BaseException | None = None  # by a `raise` that every run gets to, unless it has failed before
    unreadable: dict[int, Mark] = field(default_factory=dict)  # by id
    unwritable: dict[int, Mark] = field(default_factory=dict)
    constants: dict[int, Any] = field(default_factory=dict)  # the NumPy arrays and holders from outside that were read
    constant_copies: dict[int, Value] = field(default_factory=dict)
    has_huge_integers: bool = False  # so that even `n + 1` may overflow
    could_know_more: bool = False  # whether it is traced again if it fails, with its int arguments as constants
    has_other_order: bool = False  # whether NumPy might have laid out some array otherwise than by rows
    doubts: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # by id, a sparse matrix and its `stored.Doubt`
    index_guards: dict[int, tuple[Array, Array]] = field(default_factory=dict)  # see `stored.note_indices`
    int_flags: dict[int, tuple[Array, Any]] | None = None  # see `widening`
    zero_dimensional: dict[int, Array] = field(default_factory=dict)  # arrays without axes that are not scalars
    calls: list[Any] = field(default_factory=list)  # the `recursion.Activation` of each function that is running
    ages: dict[int, int] = field(default_factory=dict)  # by id, how many functions were running at a holder's birth

    def note_change(self, x: Holder | Array) -> None:
        """The recursions that are younger than it cannot use again the calls that they have staged."""
        if isinstance(x, Array):
            younger = [call for call in self.calls if x._born < call.stamp]
        else:
            younger = self.calls[self.ages[id(x)] :]
        for call in younger:
            call.forget()


class _Running(threading.local):
    region: Region | None = None


running = _Running()


class Region(Scope):
    """It may be entered again, and then takes up where it ended."""

    def __init__(self, repeated: bool = False, trial: bool = False, session: Session | None = None) -> None:
        """A `trial` serves only to find what is written. With a `session`, it is the script itself."""
        super().__init__()
        self._interrupted = running.region
        self.outer = None if session else current()
        self.session: Session = session or current().session
        self.repeated = repeated
        self.trial = trial
        self.born: dict[int, Any] = {}
        self.before: dict[int, tuple[Holder, Any]] = {}  # the older holders that were written, with their contents
        self._after: dict[int, Any] = {}  # what those held when the region ended
        self.values: dict[int, tuple[Array, Value]] = {}  # the older arrays that were written, with their new values
        self.touched: set[int] = set()  # the older arrays that were read or written
        self.has_loops = False
        self.marked = False  # whether something older has got a `Mark`, which an earlier line of the next trip may meet
        self.held: list[Exception] = []  # for a loop's body: errors that wider types for its variables may cure
        self.links: dict[int, dict[int, Any]] = {}  # see `aliases`
        self.postponed: set[int] | None = set() if repeated else None  # likewise

    def __enter__(self) -> Self:
        running.region = self
        for key, held in self._after.items():
            restore(self.before[key][0], held)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        running.region = self._interrupted
        for key, (holder, held) in self.before.items():
            self._after[key] = contents(holder)
            restore(holder, held)
        for undone, _ in (*self.before.values(), *self.values.values()):
            self.session.note_change(undone)

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region:
            yield region
            region = region.outer

    def read(self, handle: Array) -> Value:
        self.touched.add(id(handle))
        return self.values[id(handle)][1] if id(handle) in self.values else super().read(handle)

    def write(self, handle: Array, value: Value) -> None:
        if handle is random_state.state:
            super().write(handle, value)
        else:
            self.touched.add(id(handle))
            self.values[id(handle)] = handle, value

    def is_older(self, x: Any) -> bool:
        return x._born < self.stamp if isinstance(x, Array) else id(x) not in self.born

    def will_change(self, holder: Holder) -> None:
        if mark := self.session.unwritable.get(id(holder)):
            raise mark.refusal()
        if id(holder) not in self.session.ages:
            cause = "the function changes a variable, list, dict or object from outside it, which no later call would"
            raise refusal(f"{cause} see", "Pass that object as an argument, or return the new value.")
        if id(holder) not in self.born and id(holder) not in self.before:
            self.before[id(holder)] = holder, contents(holder)
        self.session.note_change(holder)


def current() -> Region:
    if running.region is None:
        raise error(RuntimeError, "script: a function from inside a script is called after that has ended")
    return running.region


def note_birth(holder: _T) -> _T:
    """Says that a holder is new, so that the region need not undo or pass on what is written to it."""
    region = current()
    region.born[id(holder)] = holder
    region.session.ages[id(holder)] = len(region.session.calls)
    return holder


def mark(table: dict[int, Mark], note: Mark) -> None:
    if earlier := table.get(id(note.subject)):
        table[id(note.subject)] = replace(earlier, loops={*earlier.loops, *note.loops})
    else:
        table[id(note.subject)] = note
        for region in current().outwards():
            if not region.is_older(note.subject):
                break
            region.marked = True


def saved_marks() -> Callable[[], None]:
    """For an attempt that may be given up: a function that takes back the marks that are made from now on."""
    session = current().session
    tables, flags = (dict(session.unreadable), dict(session.unwritable)), [(x, x.marked) for x in current().outwards()]

    def take_back() -> None:
        session.unreadable, session.unwritable = map(dict, tables)
        for region, marked in flags:
            region.marked = marked

    return take_back
