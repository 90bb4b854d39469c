"""Values in a GPU's memory.

They are the tracers of one trace, below all others, which never ends. So every transform wraps them as it does NumPy's
values, a primitive that reaches one runs on the GPU, and programs do not depend on the device. The trace itself is in
`backends.cuda.values`, which nothing imports until a user asks for "cuda".
"""

from __future__ import annotations

from typing import Any

from pullback.core.errors import error
from pullback.core.trace import DerivativeTracer, Tracer
from pullback.core.types import Value

CPU, CUDA = "cpu", "cuda"


class Resident(Tracer):
    """`known` gives a copy on the CPU."""

    __slots__ = ("memory",)

    memory: Any


def device_of(value: Value) -> str | None:
    """None while it is staged, as a program runs wherever its operands turn out to be."""
    if not isinstance(value, Tracer):
        return CPU
    if isinstance(value, Resident):
        return CUDA
    if hasattr(value, "var"):
        return None
    return device_of(value.primal if isinstance(value, DerivativeTracer) else getattr(value, "lanes", None))


def mixed(what: str) -> Exception:
    remedy = 'Move one with .to_device("cuda") or .to_device("cpu"), or make it with device=x.device.'
    return error(ValueError, f'an array on "cuda" meets {what} on "cpu"', remedy)
