"""The way from a program to its native code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.core.program import Program
from pullback.core.types import Value


def native(program: Program) -> Callable[..., Sequence[Value]]:
    def build() -> Callable[..., Sequence[Value]]:
        from pullback.backends.cpu.executable import compile_program  # LLVM is slow to import

        return compile_program(program)

    return program.derive("cpu", build)
