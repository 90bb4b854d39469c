"""From a program to something that can be called with NumPy arrays."""

from __future__ import annotations

import functools
import gc
import marshal
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pullback.backends import cache
from pullback.backends.cpu import _runtime, callbacks, library, llvm
from pullback.backends.cpu.emitter import ENTRY, Emitted
from pullback.backends.digests import digest
from pullback.compiler.ir import Callback, Failure, Machine, Routine
from pullback.compiler.pipeline import build_routine, rewrite
from pullback.core import installation
from pullback.core.program import Program
from pullback.core.types import DType, Shape, Type, Value

_UNIT_LINES = 700  # of IR: enough to outweigh the cost of a module, and few enough to share among threads
_UNITS_PER_THREAD = 4
_LONG_PROGRAM = 150  # operations; with fewer, a look in the cache before lowering costs too much of what it can save

_pausing: set[int] = set()  # the threads that have switched the garbage collector off


def _resume_collecting() -> None:
    """A forked child does not have the thread that would do it."""
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collecting)


def _passed(type: Type) -> tuple[Shape, DType]:
    return (-1,) * type.stacked + type.shape, type.dtype


@contextmanager
def _not_collecting() -> Iterator[None]:
    """The passes keep nearly all that they make, so collections only cost a third of their time."""
    collecting = gc.isenabled()
    try:
        if collecting:
            _pausing.add(threading.get_ident())
            gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
            _pausing.discard(threading.get_ident())


def _machine(target: llvm.Target) -> Machine:
    return Machine(target.vector_bytes, target.registers, _runtime.threads())


def routine_for(program: Program, target: llvm.Target, donated: Mapping[int, int]) -> Routine:
    return build_routine(rewrite(program), _machine(target), donated)


def emit(program: Program, target: llvm.Target, donated: Mapping[int, int] | None = None) -> Emitted:
    with _not_collecting():
        return Emitted(routine_for(program, target, donated or {}), target.native_half)


class _Binary(NamedTuple):
    """Object code and the needs of a call of it, as plain data."""

    objects: list[bytes]
    routines: list[str]  # those of libraries
    arena_bytes: int
    worker_bytes: int
    stacks: int


def _compiled(emitted: Emitted) -> _Binary:
    target = llvm.host_target()
    units = emitted.module.units(_UNIT_LINES, _UNITS_PER_THREAD * _runtime.threads())
    objects = cache.cached(f"{llvm.VERSION} {target}", units, functools.partial(llvm.compile_objects, target=target))
    routines = [*emitted.routines, *(name for name in emitted.module.symbols if name.startswith(library.SPECIAL))]
    return _Binary(objects, routines, emitted.arena_bytes, emitted.worker_bytes, len(emitted.stacks))


def _context(target: llvm.Target, donated: Mapping[int, int]) -> str | None:
    """All but the program that decides its code, if that can be told."""
    stamp = installation.stamp()
    return stamp and repr([stamp, sys.version, np.__version__, llvm.VERSION, target, _machine(target), donated])


def compile_program(program: Program, donated: Mapping[int, int] | None = None) -> Callable[..., Sequence[Value]]:
    """`donated` maps inputs to outputs of the same types. These overwrite them, all or none, and are not returned.

    A donated input must be an aligned row-major NumPy array that shares no memory with another input.
    """
    target, donated = llvm.host_target(), dict(donated or {})
    with _not_collecting():
        simple, machine = rewrite(program), _machine(target)

        def emit_simple() -> Emitted:
            return Emitted(build_routine(simple, machine, donated), target.native_half)

        named = digest(simple) if sum(1 for _ in simple.walk()) >= _LONG_PROGRAM else None
        context = named and _context(target, donated)
        if named and context and (entry := cache.fetch(context, named.name)):
            parts, numbers, can_fail = marshal.loads(entry)
            # Failures are Python functions that name today's lines, so they are made again if one is ever needed.
            failures = functools.cache(lambda: emit_simple().failures) if can_fail else list
            return _linked(program, donated, _Binary(*parts), [named.constants[n] for n in numbers], failures)
        emitted = emit_simple()
    binary = _compiled(emitted)
    if named and context and not emitted.callbacks:
        # Large constants may be the user's data, so an entry only says which of the program's they are.
        positions = {id(value): number for number, value in enumerate(named.constants)}
        numbers = [positions.get(id(buffer.value)) for buffer in emitted.constants]
        if None not in numbers:
            cache.keep(context, named.name, marshal.dumps((tuple(binary), numbers, bool(emitted.failures))))
    return load(program, emitted, donated, binary)


def load(
    program: Program, emitted: Emitted, donated: Mapping[int, int], binary: _Binary | None = None
) -> Callable[..., Sequence[Value]]:
    constants, failures = [buffer.value for buffer in emitted.constants], emitted.failures
    return _linked(program, donated, binary or _compiled(emitted), constants, lambda: failures, emitted.callbacks)


def _linked(
    program: Program,
    donated: Mapping[int, int],
    binary: _Binary,
    constants: Sequence[Value],
    failures: Callable[[], Sequence[Failure]],
    calls: Sequence[Callback] = (),
) -> Callable[..., Sequence[Value]]:
    returned = [type for position, type in enumerate(program.output_types) if position not in donated.values()]
    address, owner = llvm.load(binary.objects, ENTRY, {name: library.address(name) for name in binary.routines})
    executable = _runtime.Executable(
        address,
        [(x.shape, x.dtype) for x in constants] + list(map(_passed, program.input_types)),
        list(map(_passed, returned)),
        binary.arena_bytes,
        binary.worker_bytes,
        binary.stacks,
        owner,
        lambda site, value: failures()[site](value),
        tuple(map(callbacks.receiver, calls)),
    )
    return functools.partial(executable, *map(np.ascontiguousarray, constants)) if constants else executable
