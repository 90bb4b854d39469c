"""Losses. With 16-bit inputs they are computed and summed in float32."""

from __future__ import annotations

import functools
from typing import Any

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback import special
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import Varying, needs_fixed_shape
from pullback.core.mixing import combines
from pullback.core.types import DType, Value, accumulator, is_float
from pullback.nn.lookup import checked_labels
from pullback.numpy.arguments import broadcast_shapes, check_ndim, check_option
from pullback.numpy.conversion import read
from pullback.numpy.promotion import floating
from pullback.primitives.activations import log_softmax
from pullback.primitives.checks import Refusal, require
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import add, cast, divide, equal, multiply, negative, scale, subtract, where
from pullback.primitives.shape import iota, reduce_sum, reshape_to
from pullback.transforms.fusion import fuse


def widen(input: ArrayLike) -> tuple[Array, DType]:
    """The input in the float dtype to compute in, and the dtype of the result."""
    x = floating(input)[0]
    return Array(cast(x, accumulator(x.dtype))), x.dtype


def _reduced(losses: Array, reduction: str, dtype: DType, total_weight: Array | None = None) -> Array:
    check_option("reduction", reduction, "mean", "sum", "none")
    if reduction != "none":
        losses = losses.sum() / (1 if reduction == "sum" else losses.size if total_weight is None else total_weight)
    return xp.astype(losses, dtype, copy=False)


def _beside(who: str, x: Array, name: str, other: ArrayLike) -> Array:
    """`other` in the dtype of `x`, which it may not enlarge: (n, 1) against (n,) is a mistake."""
    other = xp.asarray(other, x.dtype)
    if broadcast_shapes(who, x.shape, other.shape) != x.shape:
        raise error(ValueError, f"{who}: the input is {x.shape}, but the {name} {other.shape}", "Give both one shape.")
    return other


def _differ(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """For shapes. Lengths that only the run can tell, as that of `x[mask]`, are left to `_same_at_run_time`."""
    return len(one) != len(other) or any(type(m) is type(n) is int and m != n for m, n in zip(one, other, strict=True))


def _same_at_run_time(target: Array, shape: tuple[Any, ...]) -> Array:
    """The target, once it has that shape. Otherwise a single label would broadcast over all the rows."""
    for m, n in zip(target.shape, shape, strict=True):
        if isinstance(same := m == n, Array):
            refusal = Refusal(ValueError, "a loss's input and target differ in length", "Use one mask for both.")
            target = xp.where(Array(require(same._read(), refusal=refusal)[0]), target, 0)
    return target


def _weighted(weight: Array, x: Array) -> Array:
    """A weight of 0 silences an infinite term too."""
    return Array(scale(weight._read(), x._read()))


@combines("input", "target")
def mse_loss(input: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Array:
    """The squared differences: their "mean", their "sum", or with "none" each."""
    x, dtype = widen(input)
    return _reduced((x - _beside("mse_loss", x, "target", target)) ** 2, reduction, dtype)


@combines("input", "target", "weight", "pos_weight")
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """`-weight * (pos_weight * target * log(p) + (1 - target) * log(1 - p))`, where `p = sigmoid(input)`."""
    who, (x, dtype) = "binary_cross_entropy_with_logits", widen(input)
    chance = _beside(who, x, "target", target)
    positive = chance if pos_weight is None else chance * _beside(who, x, "pos_weight", pos_weight)
    losses = _weighted(positive, xp.logaddexp(-x, 0)) + _weighted(1 - chance, xp.logaddexp(x, 0))
    return _reduced(losses if weight is None else losses * _beside(who, x, "weight", weight), reduction, dtype)


@fuse
def _cross_entropies(
    x: Value, target: Value, classes: Value, count: Value, smoothing: Value, *weights: Value, axis: int, smoothed: bool
) -> Value:
    """The target holds probabilities, or one of the `classes`, of which there are `count`."""
    surprise = functools.reduce(scale, weights, negative(log_softmax(x, axis)))
    # A comparison fuses with the softmax in both directions, where a gather would need a scatter into zeros.
    terms = scale(target, surprise) if is_float(target.dtype) else where(equal(target, classes), surprise, 0)
    losses = reduce_sum(terms, axes=(axis,))
    if not smoothed:
        return losses
    return add(losses, multiply(smoothing, subtract(divide(reduce_sum(surprise, axes=(axis,)), count), losses)))


@combines("input", "target", "weight", "ignore_index", "label_smoothing")
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The negative log-probability of the target, given logits of (classes,) or (batch, classes, ...).

    The target holds integer labels, without the class axis, or probabilities, with it. `weight` has one number
    per class. Labels equal to `ignore_index` count neither in the sum nor in the mean's divisor.
    """
    (x, dtype), truth = widen(input), xp.asarray(target)
    check_ndim("cross_entropy", x, 1)
    axis = min(1, x.ndim - 1)
    classes, soft = x.shape[axis], is_float(truth.dtype)
    if isinstance(x._value, Varying):  # as `logits[mask]` is under `jit`. Only array functions can take it
        if soft or label_smoothing:
            raise needs_fixed_shape("cross_entropy with probabilities or label_smoothing")
        return nll_loss(special.log_softmax(x, axis), truth, weight, ignore_index, reduction).astype(dtype)
    if truth.shape != (x.shape if soft else x.shape[:axis] + x.shape[axis + 1 :]):
        cause = f"cross_entropy: logits of shape {x.shape} do not fit a {truth.dtype} target of shape {truth.shape}"
        remedy = "The classes are axis 1; integer labels have all the other axes."
        raise error(ValueError, cause, remedy + " Floats count as probabilities: cast labels to pb.int64." * soft)
    weights = xp.ones(classes, x.dtype) if weight is None else xp.asarray(weight, x.dtype)
    if weights.shape != (classes,):
        raise error(ValueError, f"cross_entropy: the weight is {weights.shape}, for {classes} classes")
    if not 0 <= label_smoothing <= 1:
        raise error(ValueError, f"cross_entropy: label_smoothing={label_smoothing} is not between 0 and 1")
    require_real(x._read())
    per_class = (classes,) + (1,) * (x.ndim - 1 - axis)

    def losses(targets: Array) -> Array:
        numbers = reshape_to(iota(count=classes), per_class), x.dtype.type(classes), read(label_smoothing, x.dtype)
        operands = x._read(), targets._read(), *numbers, *([] if weight is None else [read(weights.reshape(per_class))])
        return Array(_cross_entropies(*operands, axis=axis, smoothed=bool(label_smoothing)))

    if soft:
        return _reduced(losses(xp.astype(truth, x.dtype)), reduction, dtype)
    counted = truth != ignore_index
    labels = checked_labels("cross_entropy", truth * counted, classes)
    total = xp.where(counted, weights[labels], 0).sum()
    return _reduced(xp.where(counted, losses(xp.expand_dims(labels, axis)), 0), reduction, dtype, total)


@combines("input", "target")
def l1_loss(input: ArrayLike, target: ArrayLike, reduction: str = "mean") -> Array:
    """The absolute differences: their "mean", their "sum", or with "none" each."""
    x, dtype = widen(input)
    return _reduced(abs(x - _beside("l1_loss", x, "target", target)), reduction, dtype)


def _huber(difference: Array, delta: float) -> Array:
    size = abs(difference)
    return xp.where(size < delta, difference * difference / 2, delta * (size - delta / 2))


@combines("input", "target")
def huber_loss(input: ArrayLike, target: ArrayLike, reduction: str = "mean", delta: float = 1.0) -> Array:
    """Half the squared difference up to a size of `delta`, and beyond that a straight line of slope `delta`."""
    if not delta > 0:
        raise error(ValueError, f"huber_loss: delta={delta} must be positive")
    x, dtype = widen(input)
    return _reduced(_huber(x - _beside("huber_loss", x, "target", target), delta), reduction, dtype)


@combines("input", "target")
def smooth_l1_loss(input: ArrayLike, target: ArrayLike, reduction: str = "mean", beta: float = 1.0) -> Array:
    """`huber_loss` with `delta=beta`, divided by `beta`, so its slope far out is 1. With `beta=0` it is `l1_loss`."""
    if not beta >= 0:
        raise error(ValueError, f"smooth_l1_loss: beta={beta} must not be negative")
    x, dtype = widen(input)
    difference = x - _beside("smooth_l1_loss", x, "target", target)
    return _reduced(_huber(difference, beta) / beta if beta else abs(difference), reduction, dtype)


@combines("input", "target", "weight", "ignore_index")
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` with integer labels, for an input that already holds log-probabilities."""
    (x, dtype), truth = widen(input), xp.asarray(target)
    check_ndim("nll_loss", x, 1)
    x = xp.moveaxis(x, min(1, x.ndim - 1), -1)
    classes = x.shape[-1]
    if _differ(truth.shape, x.shape[:-1]):
        cause = f"nll_loss: an input of shape {xp.shape(input)} does not fit a target of shape {truth.shape}"
        raise error(ValueError, cause, "The classes are axis 1; the labels have all the other axes.")
    truth = _same_at_run_time(truth, x.shape[:-1])
    weights = xp.ones(classes, x.dtype) if weight is None else xp.asarray(weight, x.dtype)
    if weights.shape != (classes,):
        raise error(ValueError, f"nll_loss: the weight is {weights.shape}, for {classes} classes")
    counted = truth != ignore_index
    labels = checked_labels("nll_loss", truth * counted, classes)
    shares = xp.where(counted, weights[labels], 0)
    surprise = -xp.where(labels[..., None] == xp.arange(classes), x, 0).sum(axis=-1)
    return _reduced(_weighted(shares, surprise), reduction, dtype, shares.sum())


@combines("input", "target")
def kl_div(input: ArrayLike, target: ArrayLike, reduction: str = "mean", log_target: bool = False) -> Array:
    """`target * (log(target) - input)`, where `input` holds log-probabilities, as `target` does with `log_target`.

    The Kullback-Leibler divergence per example is `reduction="batchmean"`: "mean" divides by the classes too.
    """
    check_option("reduction", reduction, "mean", "batchmean", "sum", "none")
    x, dtype = widen(input)
    given = _beside("kl_div", x, "target", target)
    losses = _weighted(xp.exp(given), given - x) if log_target else _weighted(given, xp.log(given) - x)
    if reduction == "batchmean":
        return _reduced(losses / (len(x) if x.ndim else 1), "sum", dtype)
    return _reduced(losses, reduction, dtype)
