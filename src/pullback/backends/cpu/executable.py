"""From a program to something that can be called with NumPy arrays."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pullback.backends import cache
from pullback.backends.cpu import _runtime, callbacks, library, llvm
from pullback.backends.cpu.emitter import ENTRY, Emitted
from pullback.compiler.ir import Machine, Routine
from pullback.compiler.pipeline import build_routine
from pullback.core.program import Program
from pullback.core.types import DType, Shape, Type, Value

_UNIT_LINES = 700  # of IR: enough to outweigh the cost of a module, and few enough to share among threads

_pausing: set[int] = set()  # the threads that have switched the garbage collector off


def _resume_collecting() -> None:
    """A forked child does not have the thread that would do it."""
    if _pausing:
        _pausing.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_collecting)


def _passed(type: Type) -> tuple[Shape, DType]:
    return (-1,) * type.stacked + type.shape, type.dtype


def routine_for(program: Program, target: llvm.Target, donated: Mapping[int, int]) -> Routine:
    return build_routine(program, Machine(target.vector_bytes, target.registers, _runtime.threads()), donated)


def emit(program: Program, target: llvm.Target, donated: Mapping[int, int] | None = None) -> Emitted:
    collecting = gc.isenabled()
    try:
        if collecting:  # the passes keep nearly all that they make, so collections only cost a third of their time
            _pausing.add(threading.get_ident())
            gc.disable()
        return Emitted(routine_for(program, target, donated or {}), target.native_half)
    finally:
        if collecting:
            gc.enable()
            _pausing.discard(threading.get_ident())


def compile_program(program: Program, donated: Mapping[int, int] | None = None) -> Callable[..., Sequence[Value]]:
    """`donated` maps inputs to outputs of the same types. These overwrite them, all or none, and are not returned.

    A donated input must be an aligned row-major NumPy array that shares no memory with another input.
    """
    return load(program, emit(program, llvm.host_target(), donated), donated or {})


def load(program: Program, emitted: Emitted, donated: Mapping[int, int]) -> Callable[..., Sequence[Value]]:
    returned = [type for position, type in enumerate(program.output_types) if position not in donated.values()]
    target = llvm.host_target()
    build = functools.partial(llvm.compile_objects, target=target)
    objects = cache.cached(f"{llvm.VERSION} {target}", emitted.module.units(_UNIT_LINES), build)
    routines = [*emitted.routines, *(name for name in emitted.module.symbols if name.startswith(library.SPECIAL))]
    address, owner = llvm.load(objects, ENTRY, {name: library.address(name) for name in routines})
    failures = emitted.failures
    executable = _runtime.Executable(
        address,
        [(x.shape, x.dtype) for x in emitted.constants] + list(map(_passed, program.input_types)),
        list(map(_passed, returned)),
        emitted.arena_bytes,
        emitted.worker_bytes,
        len(emitted.stacks),
        owner,
        lambda site, value: failures[site](value),
        tuple(map(callbacks.receiver, emitted.callbacks)),
    )
    constants = [np.ascontiguousarray(buffer.value) for buffer in emitted.constants]
    return functools.partial(executable, *constants) if constants else executable
