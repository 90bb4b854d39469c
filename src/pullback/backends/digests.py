"""A name for a program that is the same in every process, and differs if anything does but the user's lines."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

from pullback.core.errors import Place
from pullback.core.primitive import PRIMITIVES
from pullback.core.program import Atom, Constant, Program
from pullback.core.types import Value

_MAX_BYTES = 64 << 20  # of constants: more take about as long to hash as a program takes to lower


class Digest(NamedTuple):
    name: str
    constants: list[Value]  # in an order that is the same for all programs of this name


class _Nameless(Exception):
    pass


class _Describer:
    """Turns a program into nested lists of plain values, whose `repr` says everything."""

    def __init__(self) -> None:
        self.constants: list[Value] = []
        self._numbers: dict[Atom | Program, int] = {}
        self._bytes = 0

    def describe(self, x: Any) -> object:
        if x is None or type(x) in (bool, int, float, str):
            return x
        if isinstance(x, Place):
            return "place"
        if isinstance(x, tuple):
            return list(map(self.describe, x))
        if isinstance(x, np.dtype):
            return "dtype", x.type.__name__, x.str
        if isinstance(x, (np.ndarray, np.generic)):
            self._bytes += x.nbytes
            if self._bytes <= _MAX_BYTES:
                return "array", x.shape, self.describe(x.dtype), hashlib.sha256(x.tobytes()).digest()
        if isinstance(x, type) and issubclass(x, Exception):
            return "exception", x.__module__, x.__qualname__
        if isinstance(x, Program):
            return "program", self._numbers.get(x) or self._program(x)
        raise _Nameless

    def _atom(self, x: Atom) -> object:
        if x in self._numbers:
            return self._numbers[x]
        self._numbers[x] = len(self._numbers)
        if isinstance(x, Constant):
            self.constants.append(x.value)
            return self.describe(x.value)
        return x.type.shape, self.describe(x.type.dtype), x.type.stacked, x.stype

    def _program(self, program: Program) -> object:
        self._numbers[program] = len(self._numbers)
        parts: list[object] = [list(map(self._atom, program.inputs))]
        for op in program.ops:
            if PRIMITIVES.get(op.primitive.name) is not op.primitive:
                raise _Nameless
            atoms = [list(map(self._atom, side)) for side in (op.inputs, op.outputs)]
            parts.append((op.primitive.name, atoms, self.describe(tuple(op.params.items()))))
        return parts, list(map(self._atom, program.outputs))


def digest(program: Program) -> Digest | None:
    """None if it holds something that has no name outside this process, such as a Python function."""
    describer = _Describer()
    try:
        text = repr(describer.describe(program))
    except _Nameless:
        return None
    return Digest(hashlib.sha256(text.encode()).hexdigest(), describer.constants)
