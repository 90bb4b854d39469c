"""`dropout`."""

from __future__ import annotations

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.mixing import combines
from pullback.core.trace import thread
from pullback.core.types import FLOAT32, Value
from pullback.nn.losses import widen
from pullback.numpy.conversion import read
from pullback.primitives.elementwise import less_equal, multiply, where
from pullback.random.sampling import Sample, device_for, to_open_unit
from pullback.transforms.fusion import fuse
from pullback.transforms.random_state import beside, numbers_at, reserve


@fuse
def _is_kept(key: Value, position: Value, offsets: Value, chance: Value) -> Value:
    return less_equal(chance, to_open_unit(numbers_at(key, position, offsets), chance.dtype)._read())


@fuse
def _thinned(x: Value, kept: Value, gain: Value) -> Value:
    return where(kept, multiply(x, gain), 0)


@combines("input", "p")
def dropout(input: ArrayLike, p: float | Array = 0.5, training: bool | None = None) -> Array:
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`; else changes nothing.

    By default the training flag decides, or inside a module what its `train` or `eval` has set.
    """
    x = xp.asarray(input)
    sample = Sample("dropout", x.shape, FLOAT32, device_for(None, x, p), p)
    (chance,) = sample.parameters
    sample.require((chance >= 0) & (chance <= 1), "p must be between 0 and 1")
    if not (thread.training if training is None else training) or (not isinstance(p, Array) and p == 0):
        return Array(x._read())
    x, dtype = widen(x)
    with beside(x._read()):
        kept = _is_kept(*reserve(x.shape, sample.device), chance._read())
    return sample.finish(Array(_thinned(x._read(), kept, read(xp.divide(1, 1 - p), x.dtype))), dtype)
