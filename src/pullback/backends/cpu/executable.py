"""From a program to something that can be called with NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends.cpu import _runtime, llvm
from pullback.backends.cpu.emitter import ENTRY, Emitted
from pullback.compiler.ir import Machine
from pullback.compiler.pipeline import build_routine
from pullback.core.program import Program
from pullback.core.types import Value


def emit(program: Program, target: llvm.Target) -> Emitted:
    return Emitted(build_routine(program, Machine(target.vector_bytes, target.registers)), target.native_half)


def compile_program(program: Program) -> Callable[..., Sequence[Value]]:
    target = llvm.host_target()
    emitted = emit(program, target)
    address, owner = llvm.load(llvm.compile_object(str(emitted.module), target), ENTRY)
    failures = emitted.failures
    executable = _runtime.Executable(
        address,
        [(x.shape, x.dtype) for x in emitted.constants] + [(x.shape, x.dtype) for x in program.input_types],
        [(y.shape, y.dtype) for y in program.output_types],
        emitted.plan.arena_bytes,
        emitted.worker_bytes,
        len(emitted.stacks),
        owner,
        lambda site, value: failures[site](value),
    )
    constants = [np.ascontiguousarray(buffer.value) for buffer in emitted.constants]
    return functools.partial(executable, *constants) if constants else executable
