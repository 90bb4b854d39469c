"""Layer, root-mean-square, batch and group normalisation. The statistics of 16-bit inputs are float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

from pullback import linalg
from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.trace import thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import FLOAT32, Shape, Value, accumulator
from pullback.nn.losses import widen
from pullback.nn.module import Module
from pullback.nn.precision import check_precision
from pullback.nn.state import assign
from pullback.numpy.arguments import Integers, check_ndim, integer, to_dtype, to_shape
from pullback.numpy.conversion import read
from pullback.primitives.activations import along
from pullback.primitives.elementary import sqrt
from pullback.primitives.elementwise import add, divide, multiply, subtract
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import reduce_sum, reshape_to
from pullback.transforms.fusion import fuse


def _fitted(who: str, name: str, values: ArrayLike, shape: Shape, like: Array, trailing: int = 0) -> Array:
    array = xp.asarray(values, like.dtype)
    if array.shape != shape:
        raise error(ValueError, f"{who}: the {name} has the shape {array.shape}, but the input needs {shape}")
    return array.reshape(shape + (1,) * trailing)


class _Affine(NamedTuple):
    """The weight and the bias, or those that are given, ready to broadcast."""

    values: list[Value]
    steps: tuple[Rule, ...]


def _affine(
    who: str, x: Array, weight: ArrayLike | None, bias: ArrayLike | None, shape: Shape, trailing: int = 0
) -> _Affine:
    check_precision(x.dtype, weight)
    both = ("weight", weight, multiply), ("bias", bias, add)
    given = [(name, part, step) for name, part, step in both if part is not None]
    values = [_fitted(who, name, part, shape, x, trailing)._read() for name, part, _ in given]
    return _Affine(values, tuple(step for *_, step in given))


def _scaled(x: Value, variance: Value, eps: Value, affine: Sequence[Value], steps: Sequence[Rule]) -> Value:
    y = multiply(x, divide(1, sqrt(add(variance, eps))))
    for step, operand in zip(steps, affine, strict=True):
        y = step(y, operand)
    return y


@fuse
def _by_own_statistics(
    x: Value, count: Value, eps: Value, *affine: Value, steps: Sequence[Rule], axes: Shape, centred: bool
) -> list[Value]:
    """The result, then the mean if it is `centred`, and the mean square."""
    means = [divide(along(reduce_sum, x, *axes), count)] if centred else []
    x = subtract(x, *means) if centred else x
    variance = divide(along(reduce_sum, multiply(x, x), *axes), count)
    return [_scaled(x, variance, eps, affine, steps), *means, variance]


@fuse
def _by_given_statistics(
    x: Value, mean: Value, variance: Value, eps: Value, *affine: Value, steps: Sequence[Rule]
) -> Value:
    return _scaled(subtract(x, mean), variance, eps, affine, steps)


def _normalised(x: Array, axes: Shape, eps: float, affine: _Affine, centred: bool = True) -> list[Array]:
    count = x.dtype.type(math.prod(x.shape[axis] for axis in axes))
    operands = x._read(), count, read(eps, x.dtype), *affine.values
    return list(map(Array, _by_own_statistics(*operands, steps=affine.steps, axes=axes, centred=centred)))


def _last_axes(who: str, x: Array, shape: Shape) -> tuple[int, ...]:
    if not shape or x.shape[-len(shape) :] != shape:
        raise error(ValueError, f"{who}: the input's shape {x.shape} does not end in normalized_shape={shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


@combines("input", "weight", "bias", "eps")
def layer_norm(
    input: ArrayLike,
    normalized_shape: Integers,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """Gives the last axes, which have `normalized_shape`, mean 0 and variance 1, then scales and shifts them."""
    (x, dtype), shape = widen(input), to_shape(normalized_shape)
    axes = _last_axes("layer_norm", x, shape)
    return _normalised(x, axes, eps, _affine("layer_norm", x, weight, bias, shape))[0].astype(dtype)


@combines("input", "weight", "eps")
def rms_norm(
    input: ArrayLike, normalized_shape: Integers, weight: ArrayLike | None = None, eps: float | None = None
) -> Array:
    """Gives the last axes a mean square of 1, then scales them. `eps` is by default the arithmetic's own."""
    (x, dtype), shape = widen(input), to_shape(normalized_shape)
    axes, eps = _last_axes("rms_norm", x, shape), xp.finfo(x.dtype).eps if eps is None else eps
    return _normalised(x, axes, eps, _affine("rms_norm", x, weight, None, shape), centred=False)[0].astype(dtype)


@combines("input", "running_mean", "running_var", "weight", "bias", "momentum", "eps")
def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool | None = None,
    momentum: float | Array = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel of (batch, channels, ...), by the running statistics or, in training, by the batch's.

    Training also moves the running ones, if given, towards the batch's. By default the training flag decides.
    """
    who, (x, dtype) = "batch_norm", widen(input)
    check_ndim(who, x, 2)
    shape, trailing, axes = x.shape[1:2], x.ndim - 2, (0, *range(2, x.ndim))
    given = {"running_mean": running_mean, "running_var": running_var}
    running = [_fitted(who, name, old, shape, x, trailing) for name, old in given.items() if old is not None]
    affine = _affine(who, x, weight, bias, shape, trailing)
    if thread.training if training is None else training:
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            cause = f"{who}: training needs more than one value per channel, but the input is {x.shape}"
            raise error(ValueError, cause, "Use a larger batch, or call .eval().")
        y, mean, variance = _normalised(x, axes, eps, affine)
        for old, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if isinstance(old, Array):
                assign(old, (1 - momentum) * old + momentum * new.reshape(shape))
            elif old is not None:
                raise error(TypeError, f"{who}: cannot update a {type(old).__name__}", "Convert it with pb.asarray.")
    elif len(running) == 2:
        operands = *map(read, (x, *running)), read(eps, x.dtype), *affine.values
        y = Array(_by_given_statistics(*operands, steps=affine.steps))
    else:
        raise error(ValueError, f"{who}: outside training it needs running_mean and running_var")
    return y.astype(dtype)


@user_facing
def normalize(input: ArrayLike, p: float = 2.0, axis: int = 1, eps: float = 1e-12) -> Array:
    """Divides each vector along the axis by its `p`-norm, or by `eps` if that is larger."""
    x, dtype = widen(input)
    return (x / xp.maximum(linalg.vector_norm(x, axis=axis, keepdims=True, ord=p), eps)).astype(dtype)


class LayerNorm(Module):
    """`layer_norm`, with a weight that starts at 1 and a bias at 0."""

    def __init__(
        self,
        normalized_shape: Integers,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        self.normalized_shape, self.eps = to_shape(normalized_shape), eps
        self.weight = xp.ones(normalized_shape, dtype) if elementwise_affine else None
        self.bias = xp.zeros(normalized_shape, dtype) if elementwise_affine and bias else None

    def forward(self, input: ArrayLike) -> Array:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm`, with a weight that starts at 1."""

    def __init__(
        self,
        normalized_shape: Integers,
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        self.normalized_shape, self.eps = to_shape(normalized_shape), eps
        self.weight = xp.ones(normalized_shape, dtype) if elementwise_affine else None

    def forward(self, input: ArrayLike) -> Array:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class _BatchNorm(Module):
    _ndims: ClassVar[tuple[int, int]]
    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = xp.ones(num_features, dtype) if affine else None
        self.bias = xp.zeros(num_features, dtype) if affine else None
        wide = accumulator(to_dtype(dtype))
        self.register_buffer("running_mean", xp.zeros(num_features, wide) if track_running_stats else None)
        self.register_buffer("running_var", xp.ones(num_features, wide) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", 0 if track_running_stats else None)

    def forward(self, input: ArrayLike) -> Array:
        x, batches = xp.asarray(input), self.num_batches_tracked
        check_ndim(type(self).__name__, x, *self._ndims)
        if batches is None:
            return batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        momentum = 1 / (batches + 1) if self.momentum is None else self.momentum
        y = batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training, momentum, self.eps
        )
        if self.training:
            assign(batches, batches + 1)
        return y


class BatchNorm1d(_BatchNorm):
    """`batch_norm` of (batch, channels) or (batch, channels, length). A `momentum` of None averages all batches."""

    _ndims = 2, 3


class BatchNorm2d(_BatchNorm):
    """`batch_norm` of (batch, channels, height, width). A `momentum` of None averages all batches."""

    _ndims = 4, 4


class BatchNorm3d(_BatchNorm):
    """`batch_norm` of (batch, channels, depth, height, width). A `momentum` of None averages all batches."""

    _ndims = 5, 5


def _check_groups(who: str, groups: int, channels: int) -> None:
    if integer(groups, f"{who}: num_groups") < 1 or channels % groups:
        raise error(ValueError, f"{who}: num_groups={groups} must divide the {channels} channels")


@combines("input", "weight", "bias", "eps")
def group_norm(
    input: ArrayLike, num_groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Array:
    """Gives each group of channels, in each example of (batch, channels, ...), mean 0 and variance 1.

    Then it scales and shifts each channel.
    """
    x, dtype = widen(input)
    check_ndim("group_norm", x, 2)
    _check_groups("group_norm", num_groups, x.shape[1])
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    values, steps = _affine("group_norm", x, weight, bias, x.shape[1:2], x.ndim - 2)
    affine = _Affine([reshape_to(part, groups.shape[1:3] + part.shape[1:]) for part in values], steps)
    return _normalised(groups, tuple(range(2, groups.ndim)), eps, affine)[0].reshape(x.shape).astype(dtype)


class GroupNorm(Module):
    """`group_norm`, with a weight that starts at 1 and a bias at 0."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        _check_groups("GroupNorm", num_groups, num_channels)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = xp.ones(num_channels, dtype) if affine else None
        self.bias = xp.zeros(num_channels, dtype) if affine and bias else None

    def forward(self, input: ArrayLike) -> Array:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
