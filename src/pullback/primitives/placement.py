"""`transfer(x, marker)`: `x` on the device of `marker`, a scalar whose value does not matter.

A program runs on one device, so there it does nothing; but a marker on the GPU makes that the one.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.devices import CUDA, device_of
from pullback.core.primitive import Params, Pullback
from pullback.core.trace import thread
from pullback.core.types import Value
from pullback.primitives.kinds import Declared
from pullback.primitives.shape import all_batched


def _marker(device: str | None) -> Value:
    return importlib.import_module("pullback.backends.cuda.values").marker() if device == CUDA else np.False_


class _Transfer(Declared):
    linear = True

    def expand(self, x: Value, marker: Value) -> Value:
        return x

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return self(*args), self(tangents[0], args[1])

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        source = device_of(args[0])
        return self(*args), lambda ct: [moved(ct, source), None]


def _lanes(args: Sequence[Value], batched: Sequence[bool]) -> Value:
    return transfer(all_batched(args, batched)[0], _marker(device_of(args[1])))


transfer: Declared = _Transfer("transfer", lambda x, marker: x, lambda x, marker: x, _lanes)


def moved(value: Value, device: str | None) -> Value:
    """A `device` of None leaves it where it is."""
    if device is None:
        return value
    return transfer(value, _marker(device)) if (device == CUDA) != (device_of(value) == CUDA) else value


def beside(value: Value, like: Value) -> Value:
    """The value on the GPU, if `like` is there. What is staged must serve on any device, and None stays None."""
    follows = device_of(like) == CUDA and thread.staging is None and value is not None
    return moved(value, CUDA) if follows else value
