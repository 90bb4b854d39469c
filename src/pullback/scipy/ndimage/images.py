"""The arguments that all functions on images share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import COMPLEX128, FLOAT32, FLOAT64, DType, is_complex, is_float
from pullback.numpy.arguments import is_sequence, to_dtype
from pullback.scipy.arguments import refuse_given

# For each of SciPy's modes, that of `pad` which continues an image in the same way.
PADDING = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


def dtypes(who: str, output: DTypeLike | None, image: Array, *others: Array) -> tuple[DType, DType]:
    """The dtype to compute in, and that of the result."""
    refuse_given(
        who, "Give a dtype, and assign the result: out[...] = result.", output=isinstance(output, Array | np.ndarray)
    )
    result = to_dtype(output, image.dtype)
    if not any(is_complex(x.dtype) for x in (image, *others)):
        return FLOAT32 if result == image.dtype == FLOAT32 else FLOAT64, result
    return COMPLEX128, xp.result_type(result, xp.complex64) if not is_complex(result) else result


def truncated(x: Array, dtype: DType) -> Array:
    """As C stores a number: toward zero, also for a mask, and with what is too large wrapped around."""
    return (x if is_float(dtype) or dtype == np.uint64 else x.astype(np.int64)).astype(dtype)


def rounded(x: Array, dtype: DType) -> Array:
    """To the nearest value that `dtype` has, with halves away from zero."""
    if not is_float(dtype) and dtype.kind != "b":
        x = xp.clip(x + xp.copysign(0.5, x), xp.iinfo(dtype).min, xp.iinfo(dtype).max)
    return truncated(x, dtype) if dtype.kind == "b" else x.astype(dtype)


def per_axis(who: str, name: str, given: Any, count: int) -> list[Any]:
    """One setting for all the axes, or one for each."""
    settings = list(given) if is_sequence(given) else [given] * count
    if len(settings) != count:
        cause = f"{who}: `{name}` has {len(settings)} entries for {count} axes"
        raise error(ValueError, cause, "Give one for all, or one for each.")
    return settings
