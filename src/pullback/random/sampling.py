"""What the distributions share: their parameters, uniform numbers, and rejection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT64, DType, Shape, accumulator, finfo, is_complex, is_float
from pullback.numpy.arguments import Integers, broadcast_shapes, known, to_dtype, to_shape
from pullback.numpy.conversion import read
from pullback.numpy.promotion import category, common_dtype, operand
from pullback.primitives.elementwise import add, cast, multiply, right_shift
from pullback.transforms.control import while_loop
from pullback.transforms.streams import draw

Size = Integers | None


def sample_shape(who: str, size: Size, *shapes: Shape) -> Shape:
    """`size`, to which parameters of these shapes must broadcast; by default their own."""
    shape = broadcast_shapes(who, (), *shapes)
    if size is not None and broadcast_shapes(who, shape, wanted := to_shape(size)) != wanted:
        cause = f"{who}: parameters of shape {shape} do not broadcast to size={wanted}"
        raise error(ValueError, cause, "Give the shape of the whole result, or no size.")
    return shape if size is None else wanted


class Sample:
    """One call of a distribution. The result is `dtype`; the `parameters` and all the work are `wide`."""

    def __init__(self, who: str, size: Size, dtype: DTypeLike | None, *parameters: ArrayLike) -> None:
        operands = [operand(x) for x in parameters]
        self.who, self.dtype = who, to_dtype(dtype, common_dtype(float, *map(category, operands)))
        if not is_float(self.dtype) or is_complex(self.dtype):
            raise error(
                TypeError, f"{who}: the dtype must be a real float, not {self.dtype}", "Cast the result instead."
            )
        self.wide = accumulator(self.dtype)
        self.parameters = [Array(read(x, self.wide)) for x in operands]
        self.shape = sample_shape(who, size, *(x.shape for x in self.parameters))
        self._conditions: list[Array] = []

    def require(self, holds: Array, requirement: str) -> None:
        """Raises if it is known not to hold. Where only traced code can tell, `finish` marks the samples."""
        value = known(holds._read())
        if value is None:
            self._conditions.append(holds)
        elif not value.all():
            raise error(ValueError, f"{self.who}: {requirement}")

    def unit(self) -> Array:
        """Uniform numbers strictly between 0 and 1."""
        return open_unit(self.shape, self.wide)

    def finish(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """A sample whose parameters were not valid is NaN, or -1 if it is a count."""
        x = xp.astype(x, dtype or self.dtype, copy=False)
        for holds in self._conditions:
            x = xp.where(holds, x, np.nan if is_float(x.dtype) else -1)
        return x


def _fractions(shape: Shape, dtype: DType, bits: int, offset: float) -> Array:
    """`(k + offset) / 2**bits` for random `k`, exactly. Only signed integers convert quickly on every processor."""
    wide = accumulator(dtype)
    whole = cast(cast(right_shift(draw(shape), 64 - bits), np.dtype(f"i{wide.itemsize}")), wide)
    return Array(cast(multiply(add(whole, offset) if offset else whole, 2.0**-bits), dtype))


def half_open_unit(shape: Shape, dtype: DType) -> Array:
    return _fractions(shape, dtype, finfo(dtype).nmant + 1, 0)


def open_unit(shape: Shape, dtype: DType = FLOAT64) -> Array:
    return _fractions(shape, dtype, finfo(dtype).nmant, 0.5)


def gaussian(shape: Shape, dtype: DType = FLOAT64) -> Array:
    """By the transform of Box and Muller, which needs no branch."""
    radius = xp.sqrt(-2 * xp.log(open_unit(shape, dtype)))
    return radius * xp.cos(2 * np.pi * open_unit(shape, dtype))


def until_accepted(shape: Shape, propose: Callable[[], tuple[Array, Array]]) -> Array:
    """The first float64 proposal for each element that is not rejected. So that it ends, a NaN must reject nothing."""

    def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, open), (proposal, rejected) = state, propose()
        return xp.where(open, proposal, x), open & rejected

    result: Any = while_loop(lambda state: state[1].any(), again, (xp.zeros(shape), xp.ones(shape, bool)))
    first: Array = result[0]
    return first
