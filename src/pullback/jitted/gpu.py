"""Runs a traced call on the GPU, outside all transforms. Nothing imports this before an array is there."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.cuda import driver
from pullback.backends.cuda.values import OnGpu, loaded
from pullback.core.array import Array
from pullback.core.types import Value, stype_of
from pullback.jitted.tracing import Traced


def _private(handle: Array) -> Value:
    """Its value, or a copy if anything else holds that."""
    alone, x = sys.getrefcount(handle._value) == 2, handle._value  # the count includes the argument's own
    if not isinstance(x, OnGpu):
        return OnGpu(driver.upload(np.asarray(x)), x.shape, x.dtype)
    if alone and driver.is_private(x):
        return x
    return OnGpu(driver.duplicate(x.memory, handle.size * x.dtype.itemsize), x.shape, x.dtype)


class GpuCall:
    """For handles that are stored like these."""

    def __init__(self, traced: Traced, handles: Sequence[Array]) -> None:
        self._traced, skipped = traced, len(traced.captured)
        stypes = tuple(map(stype_of, [*traced.captured, *(handles[n]._read() for n in traced.read)]))
        self._run = loaded(traced.program, stypes, tuple((skipped + a, b) for a, b in traced.donation))

    def __call__(self, handles: Sequence[Array]) -> Any:
        traced = self._traced
        if not traced.written:
            return traced.deliver(
                self._run, [*traced.captured, *[handles[n]._read() for n in traced.read]], handles, ()
            )
        with driver.turn(), driver.interrupts_held():  # so that all of the state is written, or none
            updated = {n: _private(handles[n]) for n in traced.donated}
            outputs = self._run(
                *traced.captured, *[updated[n] if n in updated else handles[n]._read() for n in traced.read]
            )
            for n, value in updated.items():
                handles[n]._value = value
            return traced.store(outputs, handles, traced.replaced)
