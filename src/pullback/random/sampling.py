"""What the distributions share: their parameters, uniform numbers, and rejection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.devices import CPU, CUDA
from pullback.core.errors import error
from pullback.core.mixing import refuse_mixing
from pullback.core.types import DType, Shape, Value, accumulator, finfo, is_complex, is_float
from pullback.functional.control import while_loop
from pullback.jitted.function import jit
from pullback.numpy.arguments import Integers, broadcast_shapes, check_device, extremes, to_dtype, to_shape
from pullback.numpy.conversion import read
from pullback.numpy.promotion import category, common_dtype, operand
from pullback.primitives.elementwise import add, cast, multiply, right_shift
from pullback.primitives.placement import gpu_of
from pullback.transforms.random_state import draw

Size = Integers | None
Device = str | None


def device_for(device: Device, *parameters: Any) -> Device:
    """Where a sample is drawn: on the `device` that was asked for, or else with its parameters."""
    if device is None:
        refuse_mixing(parameters)
    return check_device(device) or gpu_of(*(x._read() for x in parameters if isinstance(x, Array)))


def placed(parameter: Array, device: Device) -> Array:
    """A scalar may stay on the CPU, where checking it does not wait for the GPU."""
    return parameter.to_device(device) if device and (parameter.shape or device == CPU) else parameter


def sample_shape(who: str, size: Size, *shapes: Shape) -> Shape:
    """`size`, to which parameters of these shapes must broadcast; by default their own."""
    shape = broadcast_shapes(who, (), *shapes)
    if size is not None and broadcast_shapes(who, shape, wanted := to_shape(size)) != wanted:
        cause = f"{who}: parameters of shape {shape} do not broadcast to size={wanted}"
        raise error(ValueError, cause, "Give the shape of the whole result, or no size.")
    return shape if size is None else wanted


class Sample:
    """One call of a distribution. The result is `dtype`; the `parameters` and all the work are `wide`."""

    def __init__(self, who: str, size: Size, dtype: DTypeLike | None, device: Device, *parameters: ArrayLike) -> None:
        self.device = device_for(device, *parameters)
        operands = [operand(x) for x in parameters]
        self.who, self.dtype = who, to_dtype(dtype, common_dtype(float, *map(category, operands)))
        if not is_float(self.dtype) or is_complex(self.dtype):
            cause = f"{who}: the dtype must be a real float, not {self.dtype}"
            raise error(TypeError, cause, "Cast the result instead.")
        self.wide = accumulator(self.dtype)
        self.parameters = [placed(Array(read(x, self.wide)), self.device) for x in operands]
        self.shape = sample_shape(who, size, *(x.shape for x in self.parameters))
        self._conditions: list[Array] = []

    def require(self, holds: Array, requirement: str) -> None:
        """Raises if it is known not to hold. Where only traced code can tell, `finish` marks the samples."""
        value = extremes(holds._read())
        if value is None:
            self._conditions.append(holds)
        elif not value.all():
            raise error(ValueError, f"{self.who}: {requirement}")

    def unit(self, dtype: DType | None = None) -> Array:
        """Uniform numbers strictly between 0 and 1, by default `wide`."""
        return open_unit(self.shape, dtype or self.wide, self.device)

    def half_open_unit(self, dtype: DType) -> Array:
        return _fractions(draw(self.shape, self.device), dtype, finfo(dtype).nmant + 1, 0)

    def gaussian(self, dtype: DType | None = None) -> Array:
        """By the transform of Box and Muller, which needs no branch."""
        radius = xp.sqrt(-2 * xp.log(self.unit(dtype)))
        return radius * xp.cos(2 * np.pi * self.unit(dtype))

    def until_accepted(self, propose: Callable[[], tuple[Array, Array]]) -> Array:
        """Each element's first float64 proposal that is not rejected. So that it ends, a NaN must reject nothing."""

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            (x, open), (proposal, rejected) = state, propose()
            return xp.where(open, proposal, x), open & rejected

        def run() -> Any:
            return while_loop(lambda state: state[1].any(), again, (xp.zeros(self.shape), xp.ones(self.shape, bool)))

        # A GPU compiles the loop anyway, and outside `jit` would do so for each value of the random state.
        first: Array = (jit(run) if self.device == CUDA else run)()[0]
        return first

    def finish(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """A sample whose parameters were not valid is NaN, or -1 if it is a count."""
        x = xp.astype(x, dtype or self.dtype, copy=False)
        for holds in self._conditions:
            x = xp.where(holds, x, np.nan if is_float(x.dtype) else -1)
        return x


def _fractions(words: Value, dtype: DType, bits: int, offset: float) -> Array:
    """`(k + offset) / 2**bits` for random `k`, exactly. Only signed integers convert quickly on every processor."""
    wide = accumulator(dtype)
    whole = cast(cast(right_shift(words, 64 - bits), np.dtype(f"i{wide.itemsize}")), wide)
    return Array(cast(multiply(add(whole, offset) if offset else whole, 2.0**-bits), dtype))


def open_unit(shape: Shape, dtype: DType, device: Device) -> Array:
    return to_open_unit(draw(shape, device), dtype)


def to_open_unit(words: Value, dtype: DType) -> Array:
    return _fractions(words, dtype, finfo(dtype).nmant, 0.5)
