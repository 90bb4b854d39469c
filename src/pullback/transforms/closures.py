"""Staging makes constants of the CPU's arrays that a function closes over, and those would go to the GPU unasked."""

from __future__ import annotations

from collections.abc import Iterable

from pullback.core.devices import CPU, CUDA, device_of, mixed
from pullback.core.types import Type, Value, is_float, type_of


class Closure:
    _on_cpu: Type | None = None

    def note(self, value: Value) -> Value:
        """For each value read from outside. Scalars, and what could be an index, may be on the CPU."""
        if value.shape and is_float(value.dtype) and device_of(value) == CPU:
            self._on_cpu = type_of(value)
        return value

    def refuse_mixing(self, values: Iterable[Value]) -> None:
        """`values` are operands or results of the staged function."""
        if self._on_cpu and CUDA in map(device_of, values):
            raise mixed(f"a {self._on_cpu}")
