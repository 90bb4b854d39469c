"""The random state, and how it splits in code that runs once in Python but many times in effect.

The state is a key and a position, and the stream's numbers are `threefry(key, position + i)`. A loop, branch or
`vmap` that draws takes one number from the stream around it, and makes of that a key for each trip or lane.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pullback.core.array import Array
from pullback.core.devices import Resident
from pullback.core.mixing import Closure
from pullback.core.staging import StagedTracer
from pullback.core.trace import DerivativeTracer, ReadOnlyScope
from pullback.core.types import Shape, Value
from pullback.primitives.elementwise import add, cast, where
from pullback.primitives.placement import counting
from pullback.primitives.shape import reshape_to, sized, slice_axis
from pullback.primitives.threefry import UINT64, threefry
from pullback.transforms.batching import BatchTracer

_IS_KEY = np.array([True, False])


def start(key: Value) -> Value:
    """The state at the start of this key's stream."""
    return where(_IS_KEY, key, 0)


def entropy() -> int:
    return int.from_bytes(os.urandom(8))


class _Threads(threading.local):
    """Each thread has a stream of its own, so compiled calls that overlap in time cannot repeat each other's."""

    origin = entropy(), itertools.count(1)  # the latest seed, and how many threads have started from it

    def __init__(self) -> None:
        seed, started = self.origin  # keys come from the far end of the seed's stream, which no draw reaches
        self.value = np.array([threefry.compute(np.uint64(seed), np.uint64(2**64 - next(started))), 0], UINT64)


def seed_new_threads(seed: int) -> None:
    _Threads.origin = seed, itertools.count(1)


_threads = _Threads()


class _State(Array):
    """One handle for all threads, so that they can share what `jit` compiled. Its value is the calling thread's."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__(_threads.value)

    @property
    def _value(self) -> Value:
        return _threads.value

    @_value.setter
    def _value(self, value: Value) -> None:
        _threads.value = value.known("the random state") if isinstance(value, Resident) else value


state = _State()


def _key_and_position(current: Value) -> list[Value]:
    return [reshape_to(slice_axis(current, 0, n, 1), ()) for n in range(2)]


def _advance(count: int) -> None:
    state._write(add(state._read(), np.array([0, count], UINT64)))


def reserve(shape: Shape, device: str | None = None) -> list[Value]:
    """Moves the current stream on, and gives the operands of `numbers_at` for what it has passed."""
    key, position = _key_and_position(state._read())
    count = math.prod(sized(shape, UINT64).shape)
    offsets = reshape_to(counting(count, device), shape)
    _advance(count)
    return [key, position, offsets]


def numbers_at(key: Value, position: Value, offsets: Value) -> Value:
    return threefry(key, add(position, cast(offsets, UINT64)))


def draw(shape: Shape, device: str | None = None) -> Value:
    """The next numbers of the current stream, as uint64."""
    return numbers_at(*reserve(shape, device))


class Split:
    """Surrounds one loop, branch or `vmap`. If anything inside drew, the stream outside moves on by one."""

    def __init__(self, name: str, remedy: str) -> None:
        self.name, self.remedy, self.drew = name, remedy, False
        self.closure = Closure()

    def __enter__(self) -> Split:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self.drew and kind is None:
            _advance(1)

    def scope(self, index: Value) -> ReadOnlyScope:
        """For the trip or lane with this number. Outside handles are read-only in it, but for the random state."""
        return _Substream(self, index)


class _Substream(ReadOnlyScope):
    def __init__(self, split: Split, index: Value) -> None:
        super().__init__(split.name, split.remedy)
        self._split, self._index = split, index
        self._state: Value = None

    def read(self, handle: Array) -> Value:
        if handle is not state:
            return self._split.closure.note(super().read(handle))
        if self._state is not None:
            return self._state
        # Not kept: the first read may come from an inner loop, whose values end with it.
        return start(threefry(threefry(*_key_and_position(super().read(state))), cast(self._index, UINT64)))

    def write(self, handle: Array, value: Value) -> None:
        if handle is not state:
            super().write(handle, value)
        self._state, self._split.drew = value, True


def _nonce(x: Value) -> Value:
    while isinstance(x, DerivativeTracer | BatchTracer):
        x = x.lanes if isinstance(x, BatchTracer) else x.primal
    if not isinstance(x, StagedTracer):
        return None
    return x.trace.nonce or next(filter(None, map(_nonce, x.trace.captured)), None)


@contextmanager
def beside(x: Value) -> Iterator[None]:
    """For draws that are applied to `x`. If that is part of a graph, they differ from one execution to the next."""
    if (nonce := _nonce(x)) is None:
        yield
        return
    with Split("a graph", "") as split, split.scope(nonce):
        yield
