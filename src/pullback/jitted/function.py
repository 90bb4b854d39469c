"""`jit`, and the cache from a call's signature to its traced program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.program import Program
from pullback.core.trace import thread
from pullback.core.types import DTYPES
from pullback.jitted.call import compiled_call
from pullback.jitted.tracing import Traced

MAX_SIGNATURES = 256  # per function; the oldest is dropped
MAX_VERSIONS = 8  # per signature, for different states of what lies outside


def _static_key(value: Any) -> Hashable:
    """Tells apart values that are equal but act differently: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_static_key, value)
    try:
        hash(value)
    except TypeError:
        cause = f"jit: a static argument must be hashable, but one is a {type(value).__name__}"
        raise error(TypeError, cause, "Use a tuple for a list, and pass arrays as ordinary arguments.") from None
    key: tuple[Any, Any] = type(value), repr(value) if isinstance(value, float) else value
    return key


class Jitted:
    """A function that `jit` has wrapped."""

    __slots__ = ("__cache", "__dict__", "__weakref__")  # the route search skips slots with two underscores

    def __init__(self, f: Callable[..., Any], static_argnums: Iterable[int], static_argnames: Iterable[str]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._function, self._positions, self._names = f, set(static_argnums), set(static_argnames)
        self.__cache: dict[Hashable, list[Traced]] = {}
        if self._positions or self._names:
            with suppress(ValueError):  # some callables have no signature
                parameters = inspect.signature(f).parameters
                if (unknown := self._names - set(parameters)) and all(
                    p.kind != p.VAR_KEYWORD for p in parameters.values()
                ):
                    raise error(
                        TypeError, f"jit: static_argnames has {min(unknown)!r}, which the function does not take"
                    )
                for position, (name, parameter) in enumerate(parameters.items()):
                    if parameter.kind == parameter.POSITIONAL_OR_KEYWORD and (
                        position in self._positions or name in self._names
                    ):
                        self._positions.add(position)
                        self._names.add(name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced, handles = self._prepare(args, kwargs)
        values = [handles[position]._read() for position in traced.read]
        return traced.deliver(compiled_call(*traced.captured, *values, program=traced.program), handles)

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Traced, list[Array]]:
        static: dict[int | str, Any] = {}
        if self._positions or self._names:
            static = {n: x for n, x in enumerate(args) if n in self._positions or n - len(args) in self._positions}
            static |= {name: x for name, x in kwargs.items() if name in self._names}
            args = tuple(None if n in static else x for n, x in enumerate(args))
            kwargs = {name: x for name, x in kwargs.items() if name not in static}
        leaves, structure = tree.flatten((args, kwargs))
        arguments = _as_arrays(leaves, structure)
        key = (
            structure,
            thread.training,
            bool(thread.tapes),
            *[(x._value.shape, x._value.dtype, x._weak) for x in arguments],
        )
        if static:
            key += tuple((where, _static_key(x)) for where, x in static.items())

        def trace(shared: Sequence[int] = ()) -> Traced:
            def run(stand_ins: list[Array]) -> Any:
                call: Any = structure.unflatten(stand_ins)
                positional, named = call
                named |= {name: x for name, x in static.items() if isinstance(name, str)}
                return self._function(*(static.get(n, x) for n, x in enumerate(positional)), **named)

            return Traced(run, arguments, [self._function, *static.values()], shared)

        traced, handles = _lookup(self.__cache, key, arguments, trace)
        if traced.changes_state and len(set(ids := list(map(id, handles)))) < len(ids):
            shared = [n for n in ids if ids.count(n) > 1]
            traced, handles = _lookup(traced.aliased, tuple(map(ids.index, ids)), arguments, lambda: trace(shared))
        return traced, handles


def traced_program(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Program:
    """The program that `jit(f)(*args, **kwargs)` would compile. Nothing is run or written."""
    return (f if isinstance(f, Jitted) else Jitted(f, (), ()))._prepare(tuple(args), kwargs)[0].program


def _as_arrays(leaves: list[Any], structure: tree.Structure) -> list[Array]:
    if thread.scope is None and thread.staging is None:
        plain = [Array(x) if type(x) is np.ndarray and x.dtype in DTYPES else x for x in leaves]
        if all(type(x) is Array and isinstance(x._value, np.ndarray | np.generic) for x in plain):
            return plain  # nothing will keep NumPy's memory past the call, so it needs no copy
    remedy = "Name it in static_argnums or static_argnames if it is a setting."
    return tree.to_arrays(leaves, structure, "jit", "(args, kwargs)", remedy)


def _lookup(
    cache: dict[Any, list[Traced]], key: Hashable, arguments: list[Array], trace: Callable[[], Traced]
) -> tuple[Traced, list[Array]]:
    versions = cache.get(key, [])
    for traced in versions:
        if (handles := traced.handles(arguments)) is not None:
            return traced, handles
    traced = trace()
    handles = traced.handles(arguments)
    assert handles is not None
    if not traced.captured:  # tracers of an enclosing transform will not outlive it
        cache[key] = [traced, *versions][:MAX_VERSIONS]
        for oldest in list(cache)[:-MAX_SIGNATURES]:
            cache.pop(oldest, None)
    return traced, handles


def jit(
    f: Callable[..., Any], static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> Callable[..., Any]:
    """Compiles `f` to native code, once for each nesting, shape and dtype of its arguments.

    Static arguments stay Python values, and each new one compiles again. Arrays from outside are read
    afresh at each call, and those that `f` writes are written back once the call has succeeded.
    """
    if not callable(f):
        raise error(TypeError, f"jit: expected a function, got {type(f).__name__}")
    positions = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    return Jitted(f, positions, [static_argnames] if isinstance(static_argnames, str) else static_argnames)
