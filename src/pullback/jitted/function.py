"""`jit`, and the cache from a call's signature to its traced programs."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

from pullback.core._native import Shortcuts
from pullback.core.array import Array
from pullback.core.devices import CPU, CUDA, Resident
from pullback.core.errors import error, user_place
from pullback.core.lengths import UnknownLengthError
from pullback.core.program import Program
from pullback.core.services import services
from pullback.core.sparse import Sparse
from pullback.core.staging import StagingTrace
from pullback.core.trace import Tracer, thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import DENSE
from pullback.functional.control import require_transformable
from pullback.jitted.call import compiled_call
from pullback.jitted.copies import report_lost_writes
from pullback.jitted.devices import refuse_mixing
from pullback.jitted.dynamic.sharing import Sharing
from pullback.jitted.dynamic.unfolded import UnfoldedTrace
from pullback.jitted.frozen import still_serves
from pullback.jitted.matrix_classes import warn_of_matrix_products
from pullback.jitted.settings import Split, joined, takes_settings
from pullback.jitted.shortcut import Runner, Shortcut, describe
from pullback.jitted.signature import Call, Signature, difference
from pullback.jitted.traced import Traced, aliases
from pullback.jitted.tracing import trace

# For each function, beyond these numbers the oldest is dropped.
MAX_SIGNATURES = 256
MAX_VERSIONS = 8  # per signature, for different states of what lies outside
MAX_SHORTCUTS = 8

PATIENCE = 16  # a function that is traced this often for calls outside all transforms gets a warning


def _device(handle: Array, donated: bool) -> str | None:
    """Where native code can take its value as it is, if anywhere."""
    value = handle._value if donated else handle._read()
    value = value.values if type(value) is Sparse else value
    return CUDA if isinstance(value, Resident) else None if isinstance(value, Tracer) else CPU


class Jitted(Shortcuts):
    """A function that `jit` has wrapped. Threads replace what is cached, and never change it."""

    # The search for outside arrays skips slots with two underscores.
    __slots__ = ("__cache", "__dict__", "__latest", "__sharing", "__shortcuts__", "__traces", "__weakref__")

    def __init__(
        self,
        f: Callable[..., Any],
        static_argnums: Iterable[int],
        static_argnames: Iterable[str],
        dynamic: bool = False,
    ) -> None:
        services().cpu()  # imports LLVM now, so that the first call does not wait for it
        functools.update_wrapper(self, f, updated=())
        self._function, self._positions, self._names = f, set(static_argnums), set(static_argnames)
        self.__cache: dict[Signature, list[Traced]] = {}
        self.__shortcuts__: tuple[Shortcut, ...] = ()
        self.__latest: Signature | None = None
        self.__traces = 0  # or, if it is dynamic, the compilations that served one length alone
        self.__sharing = Sharing() if dynamic else None
        if self._positions or self._names:
            with suppress(ValueError):  # some callables have no signature
                self._match_names_and_positions(inspect.signature(f))

    def _match_names_and_positions(self, signature: inspect.Signature) -> None:
        parameters = signature.parameters
        unknown = self._names - set(parameters)
        if unknown and all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
            raise error(TypeError, f"jit: static_argnames has {min(unknown)!r}, which the function does not take")
        for position, (name, p) in enumerate(parameters.items()):
            if p.kind == p.POSITIONAL_OR_KEYWORD and (position in self._positions or name in self._names):
                self._positions.add(position)
                self._names.add(name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a function does, by name, if it is found under its name; else without what it has compiled."""
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(self.__module__)
        if functools.reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module) is self:
            return name
        return type(self), (self._function, self._positions, self._names, self.__sharing is not None)

    @user_facing
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = Call(self._function, args, kwargs, self._positions, self._names)
        except UnknownLengthError:  # such an argument is part of the caller's program, so the function joins that
            call = None
        if call is None:
            return self._function(*args, **kwargs)
        traced, handles = self._lookup(call)
        warn_of_matrix_products(traced, call)
        if isinstance(thread.staging, StagingTrace):
            thread.staging.unrolled |= traced.unrolled
        report_lost_writes(call, traced.unreturned)
        outermost = thread.scope is None and thread.staging is None
        devices = {_device(handles[n], n in traced.on_cpu.donated) for n in traced.read}
        devices |= {CUDA if isinstance(x, Resident) else None for x in traced.captured}
        if outermost and devices <= {CPU}:
            self._remember(call, traced, handles)
            return traced.run_in_place(handles)
        values = [*traced.captured, *(handles[position]._read() for position in traced.read)]
        refuse_mixing(traced.program, values, [handles[position] for position in traced.read])
        if outermost and None not in devices:
            from pullback.jitted.gpu import GpuCall  # which users of the CPU need not import

            del values  # or the handles would not hold theirs alone
            on_gpu = GpuCall(traced, handles)
            self._remember(call, traced, handles, on_gpu)
            return on_gpu(handles)
        return traced.deliver(functools.partial(compiled_call, program=traced.program), values, handles, traced.written)

    def _prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, list[Array]]:
        return self._lookup(Call(self._function, args, kwargs, self._positions, self._names))

    def _lookup(self, call: Call) -> tuple[Traced, list[Array]]:
        versions = self.__cache.get(call.signature, [])
        for traced in versions:
            if traced.order not in (None, call.order):
                continue
            if (handles := traced.handles(call.arguments)) is not None and self._still_serves(traced, handles, call):
                return traced, handles
        unfolded = self.__sharing or isinstance(thread.staging, UnfoldedTrace)
        traced, handles = trace(call, UnfoldedTrace if unfolded else StagingTrace)
        traced.program.compiler = self.__sharing
        if traced.repeatable:
            self.__cache[call.signature] = [traced, *versions][:MAX_VERSIONS]
            for oldest in list(self.__cache)[:-MAX_SIGNATURES]:
                self.__cache.pop(oldest, None)
        if thread.staging is None:
            self._count(call)
        return traced, handles

    def _still_serves(self, traced: Traced, handles: list[Array], call: Call) -> bool:
        return still_serves(traced, handles, call)

    def _count(self, call: Call) -> None:
        before, self.__latest = self.__latest, call.signature
        earlier = self.__traces
        self.__traces, obstacle = self.__sharing.tally if self.__sharing else (earlier + 1, "")
        if earlier < PATIENCE <= self.__traces and before is not None:
            name, place, reason = call.title, user_place(), difference(before, call, obstacle)
            message = f"jit: {name} has been compiled {PATIENCE} times, because {reason}"
            warnings.warn_explicit(message, RuntimeWarning, place.file, place.line)

    def _remember(self, call: Call, traced: Traced, handles: list[Array], on_gpu: Runner | None = None) -> None:
        if not traced.repeatable or traced.unrepeated or any(x.stype != DENSE for x in handles):
            return
        kind = (*map(type, call.leaves), aliases(handles), *[isinstance(x._value, Resident) for x in handles])
        if kind not in traced.shortcuts:
            if len(traced.shortcuts) >= MAX_SHORTCUTS:
                traced.shortcuts.clear()
            traced.shortcuts[kind] = describe(traced, handles, call, on_gpu)
        if shortcut := traced.shortcuts.get(kind):
            others = [other for other in self.__shortcuts__ if other is not shortcut]
            self.__shortcuts__ = (shortcut, *others[: MAX_SHORTCUTS - 1])


class OfScript(Jitted):
    """Of a script, or a transform of one. A call that cannot be traced as it is has its settings and sizes static."""

    __slots__ = ("__held", "__joined")

    def __init__(
        self, f: Callable[..., Any], static_argnums: Iterable[int], static_argnames: Iterable[str], dynamic: bool
    ) -> None:
        super().__init__(f, static_argnums, static_argnames, dynamic)
        self.__joined = Jitted(joined(f), [0], (), dynamic)
        self.__held: dict[Hashable, frozenset[int]] = {}

    @user_facing
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._with_settings(super()._call, lambda flat: self.__joined(*flat), args, kwargs)

    def _prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._with_settings(super()._prepared, lambda flat: self.__joined._prepared(flat, {}), args, kwargs)

    def _with_settings(
        self,
        as_given: Callable[..., Any],
        as_split: Callable[[Any], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        split = functools.partial(Split, args, kwargs, self._positions | self._names)
        if not self.__held or split().kind not in self.__held:
            try:
                return as_given(args, kwargs)
            except (TypeError, RecursionError):
                if not (failure := _failure_to_trace(self, args, kwargs)):  # so it is the compiled code's
                    raise
            trial = lambda flat: _failure_to_trace(Jitted(self.__joined._function, [0], ()), flat, {})
            self.__held[split().kind] = split().search(trial, failure)
        parts = split()
        return as_split(parts.flat(self.__held[parts.kind]))


def _failure_to_trace(f: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception | None:
    try:
        Jitted._prepared(f, args, kwargs)
    except Exception as failure:
        return failure
    return None


def prepared_call(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Traced, list[Array]]:
    """What `jit(f)(*args, **kwargs)` would compile, and the handles that it would run on. Nothing is run or written."""
    jitted: Any = f if isinstance(f, Jitted) else jit(f)
    prepared: tuple[Traced, list[Array]] = jitted._prepared(tuple(args), kwargs)
    return prepared


def traced_program(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
    return prepared_call(f, args, kwargs)[0].program


def jit(
    f: Callable[..., Any],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    dynamic: bool = False,
) -> Callable[..., Any]:
    """Compiles `f` to native code, once for each nesting, shape and dtype of its arguments.

    Static arguments stay Python values, and each new one compiles again. Arrays from outside are read
    afresh at each call, and those that `f` writes are written back once the call has succeeded.
    With `dynamic`, shapes that differ only in their lengths share code: `f` is traced for each, but seldom compiled.

    >>> gradient = pb.jit(pb.grad(lambda x: np.sum(x**2)))
    >>> print(gradient(np.array([1.0, 2.0])))  # the first call compiles
    [2. 4.]
    """
    require_transformable("jit", f, static_argnums)
    positions = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    return (OfScript if takes_settings(f) else Jitted)(f, positions, names, dynamic)
