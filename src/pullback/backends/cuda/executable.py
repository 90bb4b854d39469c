"""From a program to something that can be called with arrays on the GPU.

A call waits for the GPU only if it can fail, or holds a loop of unknown length. A program has no effects, so one that
fills a stack is simply run again with more room, which later calls then start with.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pullback.backends.cuda import driver, libraries
from pullback.backends.cuda.driver import Memory
from pullback.backends.cuda.emitter import RESIDENT, Emitted
from pullback.backends.cuda.expressions import flat
from pullback.backends.cuda.launches import build_routine, on_host
from pullback.backends.cuda.rules import Product
from pullback.backends.cuda.schedule import Grid
from pullback.compiler.ir import Access, Axis, Buffer, Call, Expr, If, Repeat, Statement
from pullback.core.errors import error
from pullback.core.program import Program
from pullback.core.types import BOOL, INDEX, DType, Shape

_STATUS_WORDS, _FULL = 7, -2  # as in prelude.cuh
_ALIGNMENT = 256  # of what cuBLAS is given to work in
_FIRST_STACK_BYTES, _LARGE_STACK_BYTES = 1 << 20, 1 << 26
_GRAPH_LAUNCHES = range(3, 20_000)  # fewer are as quick one by one
_GRAPHS = 16  # sets of addresses that are remembered


class Dense(NamedTuple):
    """A row-major array on the GPU, at an address that is a multiple of 16. A stack is an array of its entries."""

    memory: Memory
    shape: Shape
    dtype: DType


def emit(program: Program) -> Emitted:
    for op in program.walk():
        if op.primitive.collective:
            remedy = 'Move its operand with .to_device("cpu") first, outside jit.'
            raise error(NotImplementedError, "pb.distributed cannot exchange arrays on a GPU", remedy, op.place)
    return Emitted(build_routine(program))


def _launch_count(statements: Sequence[Statement]) -> float:
    """Infinite if the host has to decide something on the way, or cuSOLVER may."""
    total = 0.0
    for statement in statements:
        if isinstance(statement, Repeat) and statement.trips.op == "constant":
            total += int(statement.trips.detail) * _launch_count(statement.body)
        else:
            total += 1 if isinstance(statement, Grid | Product) else float("inf")
    return total


class Executable:
    def __init__(self, program: Program) -> None:
        self.types, self.emitted = program.output_types, emit(program)
        emitted = self.emitted
        libraries.check(step for step in on_host(emitted.routine.body) if type(step) is Call)
        module = driver.load(emitted.source) if emitted.names else None
        self.functions = {name: module.get_function(name) for name in emitted.names.values() if module}
        self.constants = {buffer: driver.upload(np.asarray(buffer.value)) for buffer in emitted.constants}
        self.capacities = {stack: max(1, _FIRST_STACK_BYTES // max(1, stack.bytes)) for stack in emitted.stacks}
        self.resident = RESIDENT * driver.multiprocessors()
        self.status_words = _STATUS_WORDS + len(emitted.stacks)
        self.uses_status = emitted.halts or emitted.failures or any(x.together for x in emitted.launches.values())
        multiplies = any(isinstance(step, Product) for step in on_host(emitted.routine.body))
        sizes = (
            8 * self.status_words,
            emitted.arena_bytes,
            emitted.scratch_bytes,
            libraries.WORKSPACE_BYTES * multiplies,
        )
        self.ends = list(itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))
        self.replays = _GRAPH_LAUNCHES.start <= _launch_count(emitted.routine.body) < _GRAPH_LAUNCHES.stop
        self.graphs: dict[tuple[int, ...], Any] = {}  # None for addresses that have been seen only once

    def __call__(self, *args: Dense) -> list[Dense]:
        capacities = dict(self.capacities)
        while True:
            call = _Call(self, args, capacities)
            self._start(call)
            if not (self.emitted.halts or self.emitted.failures):
                return call.results()
            stop, refused, *rest = call.status()
            if stop == 0:
                self.capacities = capacities  # only now, as a call that ran out of memory must not spoil the next
                return call.results()
            if stop != _FULL:
                raise self.emitted.failures[stop - 1](refused)
            for stack, wanted in zip(self.emitted.stacks, rest[_STATUS_WORDS - 2 :], strict=True):
                if wanted > (had := capacities[stack]):
                    capacities[stack] = max(wanted, had * (2 if had * stack.bytes >= _LARGE_STACK_BYTES else 8))
            del call  # whose memory the next attempt can use

    def _start(self, call: _Call) -> None:
        """A graph holds addresses. The pool hands out the same ones call after call, so one that recurs is recorded."""
        key = (call.arena.ptr, *(memory.ptr for memory in call.memory.values()), *call.capacities.values())
        if not self.replays or key not in self.graphs:
            call.enqueue()
            if self.replays:
                self.graphs = dict([*self.graphs.items(), (key, None)][-_GRAPHS:])
            return
        graph = self.graphs[key] = self.graphs.get(key) or driver.capture(call.enqueue)
        graph.launch(driver.stream())


class _Stopped(Exception):
    """The status says why."""


class _Call:
    """The memory of one run, and the host's part in it."""

    def __init__(self, executable: Executable, args: Sequence[Dense], capacities: dict[Buffer, int]) -> None:
        self.executable, self.emitted = executable, executable.emitted
        routine, self.capacities = self.emitted.routine, capacities
        self.arena = driver.allocate(executable.ends[-1])
        self.memory = {stack: driver.allocate(n * stack.bytes) for stack, n in self.capacities.items()}
        self.memory |= {buffer: driver.allocate(buffer.bytes) for buffer in routine.outputs}
        for buffer, x in zip(routine.inputs, args, strict=True):
            if buffer in routine.stacks:
                self.memory[routine.stacks[buffer]] = x.memory
            self.memory[buffer] = driver.upload(np.array(x.shape[0], INDEX)) if buffer in routine.stacks else x.memory
        self.positions: dict[Axis | Expr, int] = {}

    def _locate(self, buffer: Buffer) -> Memory:
        if buffer in self.emitted.offsets:
            return self.arena + (self.executable.ends[0] + self.emitted.offsets[buffer])
        # A stack that never grows has no entries to read.
        return self.executable.constants[buffer] if buffer.role == "constant" else self.memory.get(buffer, self.arena)

    def _element(self, access: Access) -> Memory:
        at = flat(access)
        position = at.constant + sum(n * self.positions[axis] for axis, n in at.terms)
        return self._locate(access.buffer) + position * access.buffer.dtype.itemsize

    def status(self) -> list[int]:
        driver.wait(self.arena)
        words: list[int] = driver.download(self.arena, (self.executable.status_words,), INDEX).tolist()
        return words

    def _read(self, statement: Repeat | If) -> int:
        if not statement.loads:
            return int(statement.operands[0].detail)
        self._stop_if_asked()
        return int(driver.download(self._element(statement.loads[0]), (), INDEX))

    def enqueue(self) -> None:
        if self.executable.uses_status:
            self.arena.memset_async(0, 8 * self.executable.status_words, driver.stream())
        with suppress(_Stopped):
            self._run(self.emitted.routine.body)

    def _run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Grid):
                self._launch(statement)
            elif isinstance(statement, Product):
                operands = list(map(self._element, statement.pointers))
                libraries.multiply(statement, operands, self.arena + self.executable.ends[2])
            elif isinstance(statement, Call):
                self._stop_if_asked()
                libraries.solve(statement, list(map(self._element, statement.pointers)))
            elif isinstance(statement, If):
                self._run(statement.yes if self._read(statement) else statement.no)
            else:
                assert isinstance(statement, Repeat)
                self._repeat(statement)

    def _stop_if_asked(self) -> None:
        """After a stop, what the host or cuSOLVER would read may never have been written."""
        if self.executable.uses_status and self.status()[0]:
            raise _Stopped

    def _repeat(self, loop: Repeat) -> None:
        if loop.trips.dtype == BOOL:
            trips: Iterable[int] = itertools.takewhile(lambda _: self._read(loop), itertools.count())
        else:
            trips = range(self._read(loop))[:: -1 if loop.reverse else 1]
        for trip in trips:
            self.positions[loop.counter] = trip
            self._run(loop.body)

    def _launch(self, kernel: Grid) -> None:
        launch = self.emitted.launches[kernel]
        pointers = self.arena, self.arena + self.executable.ends[1], *map(self._locate, launch.buffers)
        numbers = *map(self.capacities.__getitem__, launch.stacks), *map(self.positions.__getitem__, launch.axes)
        blocks = min(launch.blocks, self.executable.resident) if launch.together else launch.blocks
        self.executable.functions[launch.name](
            (blocks,),
            (launch.threads,),
            (*pointers, *map(np.int64, numbers)),
            enable_cooperative_groups=launch.together,
        )

    def results(self) -> list[Dense]:
        results = []
        for buffer, type in zip(self.emitted.routine.outputs, self.executable.types, strict=True):
            if stack := self.emitted.routine.stacks.get(buffer):
                length = int(driver.download(self.memory[buffer], (), INDEX))
                results.append(Dense(self._locate(stack), (length, *type.shape), type.dtype))
            else:
                results.append(Dense(self.memory[buffer], type.shape, type.dtype))
        return results
