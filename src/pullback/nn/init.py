"""First values for parameters. Each function whose name ends in `_` fills an array in place, and returns it."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from pullback import linalg, random
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT64, Shape, is_float
from pullback.numpy.arguments import check_ndim, check_option
from pullback.special import ndtri

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "selu": 3 / 4} | dict.fromkeys(_LINEAR, 1.0)


def _shape(who: str, tensor: Array, least: int = 0, most: float = math.inf) -> Shape:
    if not (isinstance(tensor, Array) and is_float(tensor.dtype)):
        found = f"one of {tensor.dtype}" if isinstance(tensor, Array) else type(tensor).__name__
        cause = f"{who}: expected a pullback array of floats, got {found}"
        raise error(TypeError, cause, "Pass a parameter, such as layer.weight. A layer without a bias has None for it.")
    check_ndim(who, tensor, least, most)
    return tensor.shape


def _filled(tensor: Array, values: ArrayLike) -> Array:
    tensor[...] = xp.asarray(values, tensor.dtype, device=tensor.device)
    return tensor


def _fans(who: str, tensor: Array) -> dict[str, int]:
    """How many inputs each output has, and how many outputs each input."""
    outputs, inputs, *kernel = _shape(who, tensor, 2)
    return {"fan_in": max(inputs * math.prod(kernel), 1), "fan_out": max(outputs * math.prod(kernel), 1)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for a nonlinearity. `param` is the slope of "leaky_relu"."""
    check_option("nonlinearity", nonlinearity, "leaky_relu", *_GAINS)
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def constant_(tensor: Array, val: float) -> Array:
    """Sets every element to `val`."""
    return _filled(tensor, xp.full(_shape("constant_", tensor), val))


def zeros_(tensor: Array) -> Array:
    """Sets every element to 0."""
    return _filled(tensor, xp.zeros(_shape("zeros_", tensor)))


def ones_(tensor: Array) -> Array:
    """Sets every element to 1."""
    return _filled(tensor, xp.ones(_shape("ones_", tensor)))


def eye_(tensor: Array) -> Array:
    """Sets a matrix to ones on its diagonal and zeros elsewhere."""
    rows, columns = _shape("eye_", tensor, 2, 2)
    return _filled(tensor, xp.eye(rows, columns))


def uniform_(tensor: Array, a: float = 0.0, b: float = 1.0) -> Array:
    """Draws each element evenly from between `a` and `b`."""
    return _filled(tensor, random.uniform(a, b, _shape("uniform_", tensor), tensor.dtype))


def normal_(tensor: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    """Draws each element from a normal distribution."""
    return _filled(tensor, random.normal(mean, std, _shape("normal_", tensor), tensor.dtype))


def trunc_normal_(tensor: Array, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Array:
    """Draws from the part of a normal distribution between `a` and `b`, which are values and not multiples of `std`."""
    shape = _shape("trunc_normal_", tensor)
    signed = -std if a + b > 2 * mean else std  # probabilities are accurate in the lower tail, so it mirrors the upper
    low, high = sorted(math.erfc((mean - end) / signed / math.sqrt(2)) / 2 for end in (a, b)) if std > 0 else (0, 0)
    if not (a < b and low < high):
        cause = f"trunc_normal_: with mean={mean} and std={std}, nothing lies between a={a} and b={b}"
        raise error(ValueError, cause, "Give a positive std, and a below b, near the mean.")
    return _filled(tensor, xp.clip(mean + signed * ndtri(random.uniform(low, high, shape, FLOAT64)), a, b))


def _xavier_deviation(who: str, tensor: Array, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(who, tensor).values()))


def xavier_uniform_(tensor: Array, gain: float = 1.0) -> Array:
    """Uniform, with the variance `gain ** 2 * 2 / (fan_in + fan_out)` (Glorot and Bengio, 2010)."""
    bound = math.sqrt(3) * _xavier_deviation("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Array, gain: float = 1.0) -> Array:
    """Normal, with the variance `gain ** 2 * 2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_deviation("xavier_normal_", tensor, gain))


def _kaiming_deviation(who: str, tensor: Array, slope: float, mode: str, nonlinearity: str) -> float:
    check_option("mode", mode, "fan_in", "fan_out")
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(who, tensor)[mode])


def kaiming_uniform_(tensor: Array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Array:
    """Uniform, with the variance `calculate_gain(nonlinearity, a) ** 2 / fan` (He and others, 2015)."""
    bound = math.sqrt(3) * _kaiming_deviation("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Array:
    """Normal, with the variance `calculate_gain(nonlinearity, a) ** 2 / fan`. `mode` is "fan_in" or "fan_out"."""
    return normal_(tensor, 0.0, _kaiming_deviation("kaiming_normal_", tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Array, gain: float = 1) -> Array:
    """`gain` times a random matrix with orthonormal rows or columns. The axes after the first count as one."""
    rows, *rest = _shape("orthogonal_", tensor, 2)
    columns = math.prod(rest)
    q, r = linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * xp.sign(xp.diagonal(r))  # which makes every orientation equally likely
    return _filled(tensor, gain * (q.T if rows < columns else q).reshape(tensor.shape))
