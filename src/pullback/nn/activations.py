"""Activation functions. Floats keep their dtype, and 16-bit ones are rounded only once."""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from pullback import special
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.tracebacks import user_facing
from pullback.core.types import Value, accumulator
from pullback.numpy.arguments import check_option
from pullback.numpy.promotion import floating, promoted, widened
from pullback.primitives import activations, elementary
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import add, divide, less, multiply, scale, where
from pullback.primitives.kinds import Rule
from pullback.transforms.fusion import fuse


def _apply(rule: Rule, input: ArrayLike, *numbers: float) -> Array:
    x, weak = floating(input)
    wide = accumulator(x.dtype).type
    return Array(widened(fuse(rule))(x, *map(wide, numbers)), weak)


def relu(input: ArrayLike) -> Array:
    """`maximum(input, 0)`, with a derivative of 0 at 0."""
    (x,), weak = promoted(input)
    return Array(x if x.dtype.kind == "b" else fuse(activations.relu)(require_real(x, "relu")), weak)


def _leaky_relu(x: Value, slope: Value) -> Value:
    return where(less(0, x), x, scale(x, slope))


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01) -> Array:
    """`input` where it is positive, else `negative_slope * input`."""
    return _apply(_leaky_relu, input, float(negative_slope))


def _elu(x: Value, alpha: Value) -> Value:
    return where(less(0, x), x, multiply(elementary.expm1(x), alpha))


def elu(input: ArrayLike, alpha: float = 1.0) -> Array:
    """`input` where it is positive, else `alpha * (exp(input) - 1)`."""
    return _apply(_elu, input, alpha)


def sigmoid(input: ArrayLike) -> Array:
    """`1 / (1 + exp(-input))`."""
    return special.expit(input)


def _silu(x: Value) -> Value:
    return scale(x, special.expit(Array(x))._read())


def silu(input: ArrayLike) -> Array:
    """`input * sigmoid(input)`."""
    return _apply(_silu, input)


def _exact_gelu(x: Value) -> Value:
    return scale(x, add(multiply(elementary.erf(multiply(x, math.sqrt(0.5))), 0.5), 0.5))


def _tanh_gelu(x: Value) -> Value:
    slope = math.sqrt(2 / math.pi)
    inner = multiply(x, add(multiply(multiply(x, x), 0.044715 * slope), slope))
    return scale(x, add(multiply(elementary.tanh(inner), 0.5), 0.5))


def gelu(input: ArrayLike, approximate: str = "none") -> Array:
    """`input` times the normal distribution function of it, or with `approximate="tanh"` GPT-2's version."""
    check_option("approximate", approximate, "none", "tanh")
    return _apply(_exact_gelu if approximate == "none" else _tanh_gelu, input)


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    steep = multiply(x, beta)
    return where(less(threshold, steep), x, divide(special.softplus(Array(steep))._read(), beta))


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * input)) / beta`, and `input` itself where `beta * input` is above `threshold`."""
    if beta == 0:
        raise error(ValueError, "softplus: beta must not be 0")
    return _apply(_softplus, input, float(beta), float(threshold))


@user_facing
def softmax(input: ArrayLike, axis: int = -1) -> Array:
    """`exp(input)`, scaled to sum to 1 along the axis. An entry of -inf gives 0, and a whole row of them NaN."""
    return special.softmax(input, axis)


@user_facing
def log_softmax(input: ArrayLike, axis: int = -1) -> Array:
    """`log(softmax(input, axis))`, without overflow or underflow on the way."""
    return special.log_softmax(input, axis)
