"""The way from a program to its native code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.core.program import Program
from pullback.core.trace import thread, unwinding
from pullback.core.types import DENSE, Value, stype_of
from pullback.storage.expansion import expand, uses_storage


def run_native(program: Program, args: Sequence[Value]) -> list[Value]:
    if thread.watch:
        outs: list[Value] = thread.watch.run(program, args)
        return outs
    return list(native(program, tuple(map(stype_of, args)))(*args))


def native(
    program: Program, stypes: tuple[str, ...] = (), donated: tuple[tuple[int, int], ...] = ()
) -> Callable[..., Sequence[Value]]:
    """`stypes` are those of the inputs, by default dense. `donated` pairs inputs with outputs that overwrite them."""
    if stypes.count(DENSE) == len(stypes):
        stypes = ()

    @unwinding
    def build() -> Callable[..., Sequence[Value]]:
        from pullback.backends.cpu.executable import compile_program  # LLVM is slow to import

        if not stypes and not uses_storage(program):
            return compile_program(program, dict(donated))
        expanded = expand(program, stypes)
        return expanded.wrap(compile_program(expanded.program, expanded.donation(dict(donated))), dict(donated))

    return program.derive(("cpu", stypes, donated), build)
