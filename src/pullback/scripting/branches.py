"""`if`, and all else that takes one of two paths: jumps, conditional expressions, `and`, `or` and `assert`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error, user_place
from pullback.core.program import Constant, Program
from pullback.core.staging import StagingTrace
from pullback.core.trace import thread
from pullback.core.types import BOOL, Type, Value
from pullback.primitives.elementwise import not_equal, where
from pullback.scripting import lists, text
from pullback.scripting.absent import IRRELEVANT, UNSET, Sometimes, present
from pullback.scripting.checks import Raiser, raise_when_reached
from pullback.scripting.forms import ONWARD, Jump
from pullback.scripting.known import settled
from pullback.scripting.meetings import Location, Meeting
from pullback.scripting.recursion import run
from pullback.scripting.regions import NoReturn, Region, current, note_birth
from pullback.scripting.source import users_method
from pullback.scripting.views import ARRAYS, load
from pullback.transforms.batching import is_harmless
from pullback.transforms.callbacks import call_for_effect
from pullback.transforms.control_flow.branch import Side, run_side
from pullback.transforms.random_state import Split

Thunk = Callable[[], Any]

# What Python raises because of the data, and not because some of them are traced.
_DATA_ERRORS = (ArithmeticError, LookupError, UnboundLocalError)
_FEW, _SMALL = 12, 4  # so many operations on so many elements are quicker to do on both sides than to branch around
_FACTS = "Do that outside the loop or branch."


def truth(x: Any) -> Any:
    """A bool, or a traced one."""
    if type(x) is bool:
        return x
    if isinstance(x, Sometimes) and x.missing is None:
        return choose(Array(x.present, weak=True), lambda: truth(x.value), lambda: False)
    x = present(x)
    if own := users_method(x, "__bool__" if hasattr(type(x), "__bool__") else "__len__"):
        return truth(run(own, x))
    if lists.is_packed(x):
        return lists.length(x) != 0
    if isinstance(x, dict) and x and all(isinstance(y, Sometimes) and y.missing is UNSET for y in x.values()):
        return truth(functools.reduce(xp.logical_or, (Array(y.present) for y in x.values())))
    if not isinstance(x, ARRAYS) or isinstance(x, np.ndarray):
        return bool(x)
    array = load(x)
    if array.ndim and (type(array.size) is not int or array.size != 1):
        raise error(ValueError, "the truth of an array with several elements is ambiguous", "Use .any() or .all().")
    value = (xp.reshape(array, ()) if array.ndim else array)._read()
    return settled(Array(value if value.dtype == BOOL else not_equal(value, 0), weak=True))


def negated(test: Any) -> Any:
    return not test if type(test) is bool else ~test


def is_pythons(failure: Exception) -> bool:
    """Whether Python would raise it too, at the same point."""
    return (
        isinstance(failure, _DATA_ERRORS) or failure is current().session.raised or str(failure) == "math domain error"
    )


def is_completed(code: Thunk) -> bool:
    """Runs the code of the current region. An error that is Python's own is left for the run that gets this far."""
    try:
        code()
    except NoReturn:
        return False
    except (RecursionError, Warning):
        raise
    except Exception as failure:
        if is_pythons(failure):
            raise_when_reached(failure)
        elif loop := next((region for region in current().outwards() if region.repeated), None):
            loop.held.append(failure)
        else:
            raise
        return False
    return True


class _Path:
    """One side of a branch. What it returns is known only when both have been traced, so it can be opened again."""

    def __init__(self, split: Split, code: Thunk) -> None:
        assert isinstance(thread.staging, StagingTrace)
        self.trace, self._stream = thread.staging.inner("script", False), split.scope(np.int64(0))
        with self.trace, self._stream, Region(trial=current().trial) as self.region:
            self.is_reached = is_completed(code)

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.trace.closed = False
        with self.trace, self._stream, self.region:
            yield


def stand_ins(types: Iterable[Type]) -> list[Value]:
    """Unknown values for a trial, whose program is thrown away."""
    assert isinstance(thread.staging, StagingTrace)
    return list(map(thread.staging.input, types))


def _is_trivial(program: Program) -> bool:
    types = [var.type for op in program.ops for var in (*op.inputs, *op.outputs)] + program.output_types
    return len(program.ops) <= _FEW and all(x.size <= _SMALL and not x.stacked for x in types) and is_harmless(program)


def _run(predicate: Value, sides: Sequence[Side]) -> list[Value]:
    """A result that is the same on both sides does not go through the primitive."""
    if any(len(program.inputs) > len(operands) for program, operands in sides):
        return stand_ins(sides[0][0].output_types)
    if all(_is_trivial(program) for program, _ in sides):
        yes, no = (program(*operands) for program, operands in sides)
        return [a if a is b else where(predicate, a, b) for a, b in zip(yes, no, strict=True)]
    results = run_side(predicate, *sides)
    given = [dict[Any, Value](zip(program.inputs, operands, strict=True)) for program, operands in sides]
    for position, pair in enumerate(zip(*(program.outputs for program, _ in sides), strict=True)):
        if all(type(x) is Constant and x.type.dtype.kind in "bi" and not x.type.shape for x in pair):
            yes, no = (x.value for x in pair)
            results[position] = yes if yes == no else where(predicate, yes, no)
        elif (kept := given[0].get(pair[0])) is not None and kept is given[1].get(pair[1]):
            results[position] = kept
    return results


def branch(test: Any, yes: Thunk, no: Thunk) -> None:
    if type(test) is bool:
        (yes if test else no)()
        return
    meeting = Meeting("branch")
    with Split("script", _FACTS) as split:
        paths = [_Path(split, yes), _Path(split, no)]
        reached = [path for path in paths if path.is_reached]
        for path in reached:
            with path.opened():
                meeting.note(path.region, starts_as_before=False)
        layout = None
        while layout != meeting.layout():  # a container that one path opens up may hold other things on the other
            layout = meeting.layout()
            for path in reached:
                with path.opened():
                    meeting.widen()
        passages = []
        for path in paths:
            with path.opened():
                passages.append(meeting.passage(path.region, path.is_reached))
        sides = [(p.trace.finish(meeting.operands(x)), p.trace.captured) for p, x in zip(paths, passages, strict=True)]
        results = _run(test._read(), sides)
    if not reached:
        raise NoReturn
    meeting.arrive(results)


def nothing() -> None:
    pass


def choose(test: Any, yes: Thunk, no: Thunk) -> Any:
    if type(test) is bool:
        return yes() if test else no()
    result = Location(note_birth(CellType(IRRELEVANT)))
    branch(test, lambda: result.set(yes()), lambda: result.set(no()))
    return result.get()


def all_of(first: Thunk, *rest: Thunk) -> Any:
    value = first()
    return choose(truth(value), lambda: all_of(*rest), lambda: _once_known(value, False)) if rest else value


def any_of(first: Thunk, *rest: Thunk) -> Any:
    value = first()
    return choose(truth(value), lambda: _once_known(value, True), lambda: any_of(*rest)) if rest else value


def _once_known(value: Any, is_true: bool) -> Any:
    if isinstance(value, Sometimes) and is_true:
        return value.value
    return is_true if isinstance(value, Array) and value._weak and value.dtype == BOOL else value


def fail(failure: Any) -> None:
    failure = failure() if isinstance(failure, type) else failure
    if not isinstance(failure, BaseException):
        raise error(TypeError, "exceptions must derive from BaseException")
    if failure is current().session.raised:  # again, by a handler
        raise failure
    rebuild, values = text.deferred((failure.args, vars(failure)))
    if current().outer is None and not values:
        current().session.raised = failure
        raise failure

    def make(*numbers: Any) -> BaseException:
        args, attributes = rebuild(*numbers)
        made: BaseException = type(failure).__new__(type(failure))
        made.args, made.__dict__ = args, attributes
        return made

    call_for_effect(Raiser(make, user_place()), *values)
    raise NoReturn


def check(test: Any, message: Thunk | None) -> None:
    branch(test, nothing, lambda: fail(AssertionError(message()) if message else AssertionError()))


class Frame:
    """Of one call of a function. After a jump, its statements are skipped up to the place that the jump leads to."""

    def __init__(self, variables: Thunk) -> None:
        cells = zip(variables.__code__.co_freevars, variables.__closure__ or (), strict=True)
        names = {id(note_birth(cell)): "the result" if "." in name else name for name, cell in cells}
        call = current().session.calls[-1]
        call.names.update(names)
        call.held += variables.__closure__ or ()
        self._jump = Location(note_birth(CellType(Jump())))
        self._results: dict[int, Thunk] = {}  # for each `return`

    @property
    def possible(self) -> frozenset[int]:
        return self._jump.get().possible  # type: ignore[no-any-return]

    def jump(self, way: int, result: Thunk | None = None) -> None:
        self._jump.set(Jump(frozenset([way]), way))
        if result:
            self._results[way] = result

    def takes(self, way: int) -> Any:
        """Whether it is on that way, as a bool that may be traced."""
        return way in self.possible and (len(self.possible) == 1 or self._jump.get().way == way)

    def land(self, way: int) -> None:
        """If it is on that way, it goes onward from here."""
        if way in self.possible:
            possible = self.possible - {way} | {ONWARD}
            traced = len(possible) > 1 and Array(xp.where(self.takes(way), ONWARD, self._jump.get().way)._read(), True)
            self._jump.set(Jump(possible, ONWARD if traced is False else traced))

    def rule_out(self, way: int) -> None:
        possible = self.possible - {way}
        self._jump.set(Jump(possible, min(possible) if len(possible) == 1 else self._jump.get().way))

    def split(self, way: int, on_it: Thunk, otherwise: Thunk = nothing) -> None:
        """Runs one or the other, each knowing which ways remain."""

        def taken() -> None:
            self.jump(way)
            on_it()

        def not_taken() -> None:
            self.rule_out(way)
            otherwise()

        test = self.takes(way)
        branch(test, *((on_it, otherwise) if type(test) is bool else (taken, not_taken)))

    def unless_jumped(self, rest: Thunk) -> None:
        self.split(ONWARD, rest)

    def returned(self, ways: Sequence[int] | None = None) -> Any:
        """The result is taken here, and not at its `return`, so that no loop has to carry an array for it."""
        first, *rest = ways or sorted(self.possible)
        if not rest:
            return self._results[first]()
        return choose(truth(to_array(self._jump.get().way == first)), self._results[first], lambda: self.returned(rest))
