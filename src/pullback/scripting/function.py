"""`script`: passes a call's arguments to compiled code, and brings its results and changes back."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import MethodType, TracebackType
from typing import Any

import numpy as np

from pullback.core import tracebacks
from pullback.core.array import Array, to_array
from pullback.core.errors import error, is_ours
from pullback.core.sparse import SciPyMatrix, is_transformed
from pullback.core.trace import DerivativeTracer, TapeTracer, thread
from pullback.jitted.function import Jitted, prepared_call
from pullback.jitted.objects import Wrapper
from pullback.jitted.settings import TakesSettings
from pullback.jitted.signature import Call
from pullback.jitted.traced import Traced
from pullback.scripting.calls import unwrapped
from pullback.scripting.checks import Raiser, duplicate
from pullback.scripting.entry import Arguments, Returned, TracingError, entry
from pullback.scripting.forms import holder_of
from pullback.scripting.numbers import MAX_TRACED_INT
from pullback.scripting.outline import Builder, Parts, plain
from pullback.scripting.regions import UnstageableError, refusal, restore
from pullback.scripting.rewrite import PART

DISABLE = "PULLBACK_DISABLE_SCRIPT"


class _Exact(Jitted):
    """It is traced again when a number or NumPy array from outside has changed, where `jit` would only warn."""

    __slots__ = ()

    def _still_serves(self, traced: Traced, handles: list[Array], call: Call) -> bool:
        return not traced.guards.changes(audit=True)

    def _remember(self, call: Call, traced: Traced, *rest: Any) -> None:
        if not traced.guards.has_audit:
            super()._remember(call, traced, *rest)


class _Numbers:
    """Decides which Python numbers among the arguments are traced, for calls that are otherwise alike.

    Floats are, and ints once they have varied, unless the function has turned out to need their values.
    """

    def __init__(self, first: Sequence[Any]) -> None:
        self._first, self._varied = list(first), frozenset[int]()
        self._floats = frozenset(n for n, x in enumerate(first) if isinstance(x, float | complex | np.inexact))
        self._ints = frozenset(n for n, x in enumerate(first) if type(x) is int or isinstance(x, np.integer))
        self.failed: set[frozenset[int]] = set()

    def choices(self, numbers: Sequence[Any]) -> Iterator[frozenset[int]]:
        """The positions to trace, best first. The last is empty."""
        if thread.staging is None:  # or else they are constants of the caller's program
            self._varied |= {n for n in self._floats | self._ints if numbers[n] != self._first[n]}
            varied = frozenset(n for n in self._varied if n in self._floats or abs(int(numbers[n])) < MAX_TRACED_INT)
            wanted = self._floats | varied
            for choice in (wanted, *(wanted - {n} for n in varied), self._floats, varied, varied & self._floats):
                if choice and choice not in self.failed:
                    yield choice
        yield frozenset()


def _users_traceback(failure: BaseException) -> TracebackType | None:
    """One entry for each call of a function of the user's, as Python would have."""
    if tracebacks.are_full():
        return failure.__traceback__
    entries: list[TracebackType] = []
    for step in tracebacks.entries(failure):
        code = step.tb_frame.f_code
        if code.co_qualname.endswith(PART) and entries and entries[-1].tb_frame.f_code.co_name == code.co_name:
            entries.pop()
        entries += [step] * (not is_ours(code.co_filename))
    if not entries and (place := vars(failure).get("_place")):
        try:
            Raiser(RuntimeError, place)()
        except RuntimeError as there:
            return _users_traceback(there)
    return tracebacks.linked(entries)


class _Call:
    """One call, taken apart."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], holds_matrices: bool) -> None:
        self.parts = parts = Parts(packs=True, holds_matrices=holds_matrices)
        self.outline = parts.outline(((function.__self__, *args) if type(function) is MethodType else args, kwargs))
        is_watched = (
            thread.scope or thread.staging or any(is_transformed(x._value) for x in parts.arrays if type(x) is Array)
        )
        # Only a transform could keep NumPy's memory past the call; without one it needs no copy.
        self.handles = [Array(x) if type(x) is np.ndarray and not is_watched else to_array(x) for x in parts.arrays]
        self._values = [x._value for x in self.handles]

    def flat(self, traced: frozenset[int]) -> tuple[Any, ...]:
        numbers = [self.parts.numbers[position] for position in sorted(traced)]
        return Arguments(self.parts, self.outline, traced), *numbers, *self.handles

    def _written(self, is_differentiated: bool) -> list[tuple[np.ndarray[Any, Any], Any]]:
        """The NumPy arrays that must change, with their new values."""
        written = []
        for x, handle, old in zip(self.parts.arrays, self.handles, self._values, strict=True):
            if isinstance(x, SciPyMatrix) and handle._value is not old:
                cause = "the function writes to one of SciPy's sparse matrices, and the caller would not see it"
                raise refusal(cause, "Change a .copy(), and return it.")
            if type(x) is np.ndarray and (new := handle._value) is not old:
                if is_differentiated and isinstance(new, DerivativeTracer) and type(new) is not TapeTracer:
                    new = new.primal
                if is_transformed(new):
                    cause = "the function writes to a NumPy argument, which cannot hold what a transform is tracing"
                    raise refusal(cause, "Pass it as pb.array(x), or make the array inside.")
                if not x.flags.writeable:
                    raise error(ValueError, "script: the function writes to an argument that is read-only")
                written.append((x, Array(new)))
        return written

    def finish(self, returned: Returned, is_differentiated: bool) -> Any:
        """If the script itself `is_differentiated`, no derivative can be lost through a NumPy argument."""
        outcome, parts, written = returned.outcome, self.parts, self._written(is_differentiated)
        others = [x for x in (*parts.arrays, *outcome.constants) if type(x) is np.ndarray]
        for x, _ in written:
            if sum(np.may_share_memory(x, other) and np.shares_memory(x, other) for other in others) > 1:
                cause = "the function writes to an argument that shares memory with another array that it uses"
                raise refusal(cause, "Pass the whole array once, and slice it inside.")
        changed = {id(parts.containers[position]) for position, _ in outcome.changes}
        if changed and not changed.isdisjoint(map(id, outcome.constants)):
            raise refusal("the function changes an argument that it also reaches by another name", "Use only one.")
        arrays = [*self.handles, *returned.arrays]
        builder = Builder(arrays, outcome.numbers, outcome.objects)
        builder.containers += parts.containers
        if outcome.changes:
            builder.finish = self._as_stored(arrays)
        contents = [(holder_of(parts.containers[position]), builder.build(new)) for position, new in outcome.changes]
        builder.finish = lambda x: x if type(x) is int and abs(x) >= 2**63 else to_array(x)
        result = builder.build(outcome.result)
        for x, new in written:
            x[...] = new.numpy()
        for holder, new in contents:
            restore(holder, new)
        if outcome.failure:
            raise duplicate(outcome.failure).with_traceback(_users_traceback(outcome.failure))
        return result

    def _as_stored(self, arrays: Sequence[Array]) -> Callable[[Any], Any]:
        """The caller's objects go on holding what they held: numbers, and NumPy's arrays or ours."""
        stored = dict(zip(map(id, self.handles), self.parts.arrays, strict=True))
        has_ours = any(type(x) is Array and x.ndim for x in self.parts.arrays)

        def finish(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            if id(x) not in stored:
                stored[id(x)] = x if has_ours and x.ndim else plain(x)
            return stored[id(x)]

        return finish


class Script(Wrapper, TakesSettings):
    """A function that `script` has wrapped."""

    __slots__ = ("__compiled", "__holds_matrices", "__numbers")  # which the search for outside arrays skips

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        traced = entry(f.__func__ if type(f) is MethodType else f)
        traced.__name__ = getattr(f, "__name__", type(f).__name__)
        self.__compiled = _Exact(traced, [0], [])
        self.__numbers: dict[Hashable, _Numbers] = {}
        self.__holds_matrices = False

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        is_named = functools.reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module) is self
        return name if is_named else (Script, (self.__wrapped__,))

    def _first_that_traces(self, call: _Call, attempt: Callable[..., Any]) -> Any:
        numbers = call.parts.numbers
        key = call.outline, *map(type, numbers)
        history = self.__numbers.get(key) or self.__numbers.setdefault(key, _Numbers(numbers))
        failed: set[frozenset[int]] = set()
        for choice in history.choices(numbers):
            try:
                if choice not in failed:
                    found = attempt(*call.flat(choice))
                    history.failed |= failed
                    return found
            except TracingError as carrier:
                failure = carrier.__cause__
                failed.add(choice)
            except Exception as raised:  # by the compiled code
                failure = raised
                break
        assert failure
        raise failure.with_traceback(_users_traceback(failure))

    def _attempted(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], attempt: Callable[..., Any]
    ) -> tuple[_Call, Any]:
        """SciPy's sparse matrices are traced as csr arrays, unless the function has turned out to need their class."""
        call = _Call(self.__wrapped__, args, kwargs, self.__holds_matrices)
        try:
            return call, self._first_that_traces(call, attempt)
        except (UnstageableError, AttributeError):
            if not any(isinstance(x, SciPyMatrix) for x in call.parts.arrays):
                raise
        call = _Call(self.__wrapped__, args, kwargs, holds_matrices=True)
        found = self._first_that_traces(call, attempt)
        self.__holds_matrices = True
        return call, found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get(DISABLE, "0") not in ("", "0"):
            return self.__wrapped__(*args, **kwargs)
        try:
            call, returned = self._attempted(args, kwargs, self.__compiled)
            return call.finish(returned, is_ours(sys._getframe(1).f_code.co_filename))
        except Exception as failure:
            tracebacks.present(failure)
            raise

    def prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, list[Array]]:
        """What a call would compile, and the handles that it would run on."""
        attempt = lambda *flat: prepared_call(self.__compiled, flat, {})
        return self._attempted(args, kwargs, attempt)[1]  # type: ignore[no-any-return]


def script(f: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `f` as it is written, with Python's loops, branches and assignments and NumPy's views.

    The result gives what Python and NumPy give, or else refuses, and every transform takes it. The functions that `f`
    calls are converted too. With `PULLBACK_DISABLE_SCRIPT=1` in the environment it runs as plain Python.

    >>> @pb.script
    ... def first_power_over_100(x):
    ...     y = 1.0
    ...     while y <= 100:
    ...         y *= x
    ...     return y
    >>> print(first_power_over_100(3.0), pb.grad(first_power_over_100)(3.0))  # x**5 and 5 * x**4
    243.0 405.0
    """
    if not callable(f):
        raise error(TypeError, f"script: expected a function, got {type(f).__name__}")
    return Script(unwrapped(f))
