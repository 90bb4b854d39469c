"""Checks on the arguments that must be known before anything is computed: axes, shapes, dtypes and options."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from pullback.core.array import Array, supported
from pullback.core.devices import CPU, CUDA, Resident
from pullback.core.errors import error
from pullback.core.lengths import UnknownLengthError, needs_fixed_shape
from pullback.core.sparse import Stored
from pullback.core.trace import DerivativeTracer, Tracer, alive, unstaged
from pullback.core.types import DType, Shape, Value, bfloat16
from pullback.primitives.checks import Refusal, require
from pullback.primitives.elementwise import where
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.sparse_kernels.kernels import fall_back

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def known(value: Value) -> Value | None:
    """The dense value, NumPy's or a GPU's, or None if it is only settled when traced code runs."""
    while isinstance(alive(value), DerivativeTracer):
        value = value.primal
    if isinstance(value, Stored):
        with unstaged():
            return fall_back("this function", [value])[0]
    return None if isinstance(value, Tracer) and not isinstance(value, Resident) else value


def extremes(value: Value) -> Value:
    """For checks: like `known`, but a NumPy value, which of a GPU's array has only the least and greatest elements."""
    if not isinstance(found := known(value), Resident):
        return found
    if math.prod(found.shape) <= 1:
        return found.known("a check")
    with unstaged():
        ends = [end(found, axes=tuple(range(found.ndim))) for end in (reduce_min, reduce_max)]
    return np.array([x.known("a check") for x in ends])


def settled(value: Value, who: str, remedy: str) -> Value:
    """The `known` value, for a function that needs it to know the shape of its result."""
    if (found := known(value)) is None:
        cause = f"{who} of a traced array would have a shape that depends on its values"
        raise error(UnknownLengthError, cause, remedy)
    return found


def required(x: Value, holds: Value, cause: str, remedy: str) -> Value:
    """`x`, or a ValueError unless the boolean `holds`, in compiled code too."""
    (passed,) = require(holds, refusal=Refusal(ValueError, cause, remedy))
    return where(passed, x, x.dtype.type(0))


def is_traced(x: object) -> bool:
    return isinstance(x, Array) and known(x._read()) is None


def untraced(x: Any, what: str) -> Any:
    if is_traced(x):
        remedy = "It decides a shape: pass a Python number, and name that argument in jit's static_argnums."
        raise error(UnknownLengthError, f"{what} cannot be a traced value", remedy)
    return x


def integer(n: Any, what: str) -> int:
    if type(n) is int:
        return n
    untraced(n, what)
    try:
        return operator.index(n)
    except TypeError:
        remedy = "Use int(), or divide with //."
        if "axis" in what and hasattr(n, "shape"):
            remedy = "If this is a second array, write pb.maximum(x, y) for max, and pb.stack([x, y]) with a list."
        raise error(TypeError, f"{what} must be an integer, not {n!r}", remedy) from None


def is_sequence(x: Any) -> bool:
    return isinstance(x, Iterable) and not isinstance(x, str) and getattr(x, "ndim", 1) > 0


def integers(ns: Any, what: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(ns) is int:
        return (ns,)
    return tuple([integer(n, what) for n in ns]) if type(ns) is tuple or is_sequence(ns) else (integer(ns, what),)


def to_shape(shape: Integers) -> Shape:
    lengths = integers(shape, "the length of an axis")
    if min(lengths, default=0) < 0:
        raise error(ValueError, f"the shape {lengths} has a negative length", "Lengths start at 0.")
    return lengths


def to_axis(axis: SupportsIndex, ndim: int) -> int:
    number = integer(axis, "an axis")
    if not -ndim <= number < ndim:
        remedy = f"Axes run from {-ndim} to {ndim - 1}." if ndim else "A scalar has no axes."
        raise error(np.exceptions.AxisError, f"axis {number} is out of range for {ndim} dimensions", remedy)
    return number % ndim


def to_axes(axis: Integers | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from 0, in the order given. None stands for all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([to_axis(number, ndim) for number in integers(axis, "an axis")])
    if len(set(axes)) < len(axes):
        raise error(ValueError, f"an axis is repeated in {axis}", "Name each axis once.")
    return axes


def to_dtype(dtype: Any, default: Any = None) -> DType:
    dtype = default if dtype is None else dtype
    try:
        dtype = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    except TypeError:
        remedy = "Pass one such as pb.float32 or pb.int64."
        if isinstance(dtype, int):
            remedy += " A shape is one tuple, as in pb.zeros((2, 3)), and keepdims=True needs its name."
        raise error(TypeError, f"{dtype!r} is not a dtype", remedy) from None
    return supported(dtype)


def broadcast_shapes(who: str, *shapes: Shape) -> Shape:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except TypeError:  # a traced length cannot be hashed
        raise needs_fixed_shape(who) from None
    except ValueError:
        cause = f"{who}: the shapes {' and '.join(map(str, shapes))} do not broadcast"
        raise error(ValueError, cause, "From the last axis back, lengths must match or be 1.") from None


def check_ndim(who: str, x: Value, least: int, most: float = np.inf) -> None:
    if not least <= x.ndim <= most:
        wanted = f"at least {least}" if most == np.inf else f"{least}" if least == most else f"{least} to {most}"
        cause = f"{who} needs an array of {wanted} dimensions, not one of shape {x.shape}"
        raise error(ValueError, cause, "Reshape it first.")


def check_option(name: str, given: object, *choices: object) -> None:
    if given not in choices:
        raise error(ValueError, f"{name}={given!r} is not supported", f"Use {' or '.join(map(repr, choices))}.")


def check_device(device: str | None) -> str | None:
    if device is not None:
        check_option("device", device, CPU, CUDA)
    return device


def refuse_out(out: object) -> None:
    """`out` is in our signatures to keep NumPy's positions, and because `np.sum(x)` passes `out=None` to `x.sum`."""
    if out is not None:
        raise error(TypeError, "out= is not supported", "Assign the result instead: out[...] = result.")
