"""A kernel that threads call once for each chunk of its work, with a table of integers and addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pullback.backends import cache
from pullback.backends.cpu import _runtime, llvm
from pullback.backends.cpu.builder import Function, Module, Register, type_suffix
from pullback.core.types import Value

_SYMBOL = "task"


class Kernel(NamedTuple):
    address: int
    owner: object  # of the code

    def __call__(self, chunks: int, *arguments: Value) -> None:
        """An argument is an integer or an array."""
        _runtime.run_chunks(self.address, chunks, *arguments)


class Task(Function):
    """The function for one `chunk`. It reads its arguments in the order in which they are passed."""

    def __init__(self) -> None:
        super().__init__(Module())
        _, self._table, self.chunk, _ = map(self.parameter, ("ptr", "ptr", "i64", "i64"))
        self._taken = 0

    def arguments(self, kind: str, count: int) -> list[Register]:
        """The next ones: "i64" for integers, and "ptr" for arrays."""
        self._taken += count
        return [self.entry(self._table, "i64", n, kind) for n in range(self._taken - count, self._taken)]

    def entry(self, table: Register, kind: str, index: Register | int, read_as: str = "") -> Register:
        return self.load(self.offset(table, kind, index), read_as or kind)

    def divided(self, number: Register, divisor: Register) -> tuple[Register, Register]:
        return self.binary("udiv", number, divisor), self.binary("urem", number, divisor)

    def part(self, number: Register, size: Register, total: Register) -> tuple[Register, Register]:
        """The start and the end of one of the parts of that `size` into which `range(total)` is cut."""
        return number * size, self.intrinsic("smin", (number + 1) * size, total)

    def clamped(self, first: Register, count: int, end: Register) -> list[Register]:
        """So many positions from `first` on. Those that would reach `end` repeat the last one before it."""
        return [self.intrinsic("smin", first + n, end - 1) for n in range(count)]

    @contextmanager
    def each(self, start: Register | int, stop: Register, step: int = 1) -> Iterator[Register]:
        """A `loop` that may be empty."""
        first = self.unify(start, stop)[0]
        with self.when(first < stop), self.loop(first, stop, step) as counter:
            yield counter

    def cell(self, initial: Register) -> Register:
        """The address of a variable, which LLVM keeps in a register."""
        pointer = self.alloca(initial.type)
        self.store(pointer, initial)
        return pointer

    def pinned(self, pointer: Register) -> Register:
        """The same address, which LLVM cannot compute again inside a loop."""
        return self.impure("ptr", 1, f'call ptr asm sideeffect "", "=r,0"({pointer})')

    def prefetch(self, pointer: Register) -> None:
        """Into the second level of cache. Any address is harmless."""
        self.call("llvm.prefetch.p0", "void", 1, [pointer, *(self.constant("i32", n) for n in (0, 2, 1))])

    def load_where(self, mask: Register | None, pointer: Register, kind: str, width: int) -> Register:
        """Outside the mask, nothing is touched and the slots are zero."""
        if mask is None:
            return self.load(pointer, kind, width)
        symbol = f"llvm.masked.load.{type_suffix(kind, width)}.p0"
        return self.call(symbol, kind, width, [pointer, mask, self.constant(kind, 0, width)])

    def store_where(self, mask: Register | None, pointer: Register, value: Register) -> None:
        if mask is None:
            self.store(pointer, value)
        else:
            self.call(f"llvm.masked.store.{type_suffix(value.kind, value.width)}.p0", "void", 1, [value, pointer, mask])

    def across(self, combine: Callable[[Register, Register], Register], vector: Register) -> Register:
        """Combines the slots in pairs."""
        while (half := vector.width // 2) > 0:
            vector = combine(self.shuffle(vector, range(half)), self.shuffle(vector, range(half, 2 * half)))
        return vector

    def compiled(self) -> Kernel:
        self.effect("ret void")
        self.define(_SYMBOL, "void", linkage="")
        return _loaded(str(self.module))


@functools.cache
def _loaded(source: str) -> Kernel:
    target = llvm.host_target()
    build = functools.partial(llvm.compile_objects, target=target)
    return Kernel(*llvm.load(cache.cached(f"{llvm.VERSION} {target}", [source], build), _SYMBOL))
