"""DLPack, by which libraries share an array's memory."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from pullback.core.array import Array, supported
from pullback.core.devices import CUDA, Resident, device_of
from pullback.core.errors import error
from pullback.core.trace import untaped
from pullback.numpy.conversion import asarray

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13  # DLPack's numbers


def _gpu() -> Any:
    return importlib.import_module("pullback.backends.cuda.values")


def __dlpack_device__(self: Array) -> tuple[int, int]:
    return (_CUDA, _gpu().driver.cupy().cuda.Device().id) if device_of(self._read()) == CUDA else (_CPU, 0)


def __dlpack__(self: Array, /, **options: Any) -> Any:
    """A capsule that shares the array's memory, which the consumer must not write to."""
    value = untaped(self._read())
    return _gpu().exported(value, **options) if isinstance(value, Resident) else self.numpy().__dlpack__(**options)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of another library's, on the CPU or a GPU, and so sees later changes to it."""
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack_device__"):
        raise error(AttributeError, f"from_dlpack: a {type(x).__name__} does not support DLPack", "Use pb.asarray.")
    if x.__dlpack_device__()[0] not in (_CUDA, _CUDA_MANAGED):
        shared = np.from_dlpack(x)
        return asarray(Array(shared.astype(supported(shared.dtype), copy=False)), device=device, copy=copy)
    value, copied = _gpu().imported(x, copy)
    supported(value.dtype)
    if copied and copy is False:
        cause = "from_dlpack: on a GPU, copy=False needs an array that is contiguous and aligned to 16 bytes"
        raise error(BufferError, cause, "Leave copy=False out.")
    return asarray(Array(value), device=device, copy=False if copy is False else None)
