"""`inspect`: what the compiler makes of a function."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from pullback.core.errors import Place, error
from pullback.core.program import Program
from pullback.core.types import DENSE
from pullback.jitted.function import prepared_call
from pullback.scripting.function import Script
from pullback.sparse_kernels.expansion import expand
from pullback.sparse_kernels.fixed import without_fixed_patterns


class Inspection:
    """The texts `program`, `kernels`, `buffers` and, for the loops of scripts, `unrolled`, which `str()` joins."""

    def __init__(self, program: Program, donated: Mapping[int, int], unrolled: Mapping[Place, str] = {}) -> None:
        from pullback.backends.cpu import executable, llvm  # LLVM is slow to import
        from pullback.compiler.listing import Listing
        from pullback.compiler.rewrite.simplify import simplify

        if all(var.stype == DENSE for var in program.inputs):
            program = without_fixed_patterns(program)[0]
        expanded = expand(program, [var.stype for var in program.inputs])
        program, donated = expanded.program, expanded.donation(donated)
        self._program, self._emitted = program, executable.emit(program, llvm.host_target(), donated)
        self._donated = donated
        listing = Listing(self._emitted.routine)
        self.program, self.kernels, self.buffers = str(simplify(program)), listing.kernels, listing.buffers
        self.unrolled = "\n".join(f"the loop at {place}, because {reason}" for place, reason in unrolled.items())

    def source(self, device: str = "cpu") -> str:
        """The generated code: for "cpu", a module of LLVM IR; for "cuda", a file of CUDA C++, on any machine."""
        if device == "cuda":
            from pullback.backends.cuda.executable import emit

            return emit(self._program, self._donated).source
        if device != "cpu":
            raise error(ValueError, f"there is no back end for {device!r}", 'Ask for "cpu" or "cuda".')
        return str(self._emitted.module)

    def __str__(self) -> str:
        parts = {"program": self.program, "kernels": self.kernels, "buffers": self.buffers}
        parts |= {"unrolled": self.unrolled} if self.unrolled else {}
        return "\n\n".join(f"{name}:\n{textwrap.indent(text, '  ')}" for name, text in parts.items())


def inspect(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Inspection:
    """Prints and returns what `jit(f)(*args, **kwargs)` would run: its program, fused kernels and buffers.

    The function is traced, but nothing is computed and no array is written.

    >>> report = pb.inspect(pb.grad(pb.sin), 1.0)
    program:
      (v0: float64[]...):
        ... = cos(v0)
    ...
    """
    traced, _ = f.prepared(args, kwargs) if isinstance(f, Script) else prepared_call(f, args, kwargs)
    inspection = Inspection(traced.program, dict(traced.on_cpu.pairs), traced.unrolled)
    print(inspection)
    return inspection
