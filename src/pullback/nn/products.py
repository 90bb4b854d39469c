"""`linear` and the convolutions: a product with a weight, plus a bias."""

from __future__ import annotations

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import Shape, Value
from pullback.nn.precision import check_precision
from pullback.nn.spatial import check_layout, per_axis, spare_lengths
from pullback.numpy.arguments import Integers, check_ndim, check_option, integer
from pullback.numpy.promotion import promoted
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import add
from pullback.primitives.shape import reshape_to
from pullback.primitives.windows import Convolution, convolution, reach, span
from pullback.transforms.fusion import fuse


def _operands(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None) -> list[Value]:
    values = (promoted(input, weight) if bias is None else promoted(input, weight, bias))[0]
    check_precision(values[0].dtype, weight)
    return [*values, None] if bias is None else values


def _with_bias(who: str, y: Value, bias: Value, rank: int) -> Array:
    """The features of `y` come before its `rank` spatial axes."""
    if bias is None:
        return Array(y)
    features = y.shape[-rank - 1]
    if bias.shape != (features,):
        cause = f"{who}: the bias has the shape {bias.shape}"
        raise error(ValueError, cause, f"Give one number for each output feature: ({features},).")
    return Array(fuse(add)(y, reshape_to(bias, (features,) + (1,) * rank)))


def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`input @ weight.T + bias`, for an input of (..., in_features) and a weight of (out_features, in_features)."""
    x, w, b = _operands(input, weight, bias)
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        cause = f"linear: an input of shape {x.shape} does not fit a weight of shape {w.shape}"
        raise error(ValueError, cause, "The weight is (out_features, in_features), and the input (..., in_features).")
    rows, summed, columns = tuple(range(x.ndim - 1)), x.ndim - 1, x.ndim
    return _with_bias("linear", contract(x, w, labels=((*rows, summed), (columns, summed), (*rows, columns))), b, 0)


def _grouped(who: str, x: Value, w: Value, rank: int, groups: int, transposed: bool) -> tuple[Value, Value]:
    """The input as [samples, groups, channels, ...] and the weight with its groups as a first axis."""
    check_layout(who, x, rank)
    check_ndim(f"the weight of {who}", w, rank + 2, rank + 2)
    groups, channels = integer(groups, f"{who}: groups"), x.shape[-rank - 1]
    expected = w.shape[0] if transposed else w.shape[1] * groups
    if groups < 1 or w.shape[0] % groups or channels != expected or 0 in w.shape[2:]:
        cause = f"{who}: an input of shape {x.shape} does not fit a weight of shape {w.shape} with groups={groups}"
        first, second = ("in", "out") if transposed else ("out", "in")
        remedy = f"The weight is ({first}_channels, {second}_channels // groups, *kernel); groups must divide both."
        raise error(ValueError, cause, remedy)
    samples = x.shape[0] if x.ndim == rank + 2 else 1
    return (
        reshape_to(x, (samples, groups, channels // groups, *x.shape[-rank:])),
        reshape_to(w, (groups, w.shape[0] // groups, *w.shape[1:])),
    )


def _ungrouped(who: str, y: Value, batch: Shape, bias: Value) -> Array:
    return _with_bias(who, reshape_to(y, (*batch, y.shape[1] * y.shape[2], *y.shape[3:])), bias, y.ndim - 3)


def _convolve(
    rank: int, operands: list[Value], stride: Integers, padding: Integers | str, dilation: Integers, groups: int
) -> Array:
    who, (input, weight, bias) = f"conv{rank}d", operands
    x, w = _grouped(who, input, weight, rank, groups, transposed=False)
    strides, dilations = per_axis(stride, rank, who, "stride"), per_axis(dilation, rank, who, "dilation")
    if isinstance(padding, str):
        check_option("padding", padding, "same", "valid")
        if padding == "same" and max(strides) > 1:
            raise error(ValueError, f"{who}: padding='same' needs a stride of 1", "Give the padding as a number.")
        both = tuple((span(k, d) - 1) * (padding == "same") for k, d in zip(w.shape[3:], dilations, strict=True))
    else:
        both = tuple(2 * n for n in per_axis(padding, rank, who, "padding", least=0))
    spare = spare_lengths(who, x.shape[3:], both, w.shape[3:], dilations)
    counts = tuple(n // s + 1 for n, s in zip(spare, strides, strict=True))
    spec = Convolution("output", counts, tuple(n // 2 for n in both), strides, dilations)
    return _ungrouped(who, convolution(x, w, **spec._asdict()), input.shape[: -rank - 1], bias)


def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Array:
    """Correlates ([batch,] in_channels, length) with a weight of (out_channels, in_channels // groups, size)."""
    return _convolve(1, _operands(input, weight, bias), stride, padding, dilation, groups)


def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Array:
    """Correlates ([batch,] in_channels, height, width) with (out_channels, in_channels // groups, height, width).

    `padding` is a number of zeros on each side, "valid" for none, or "same" to keep the height and width.
    """
    return _convolve(2, _operands(input, weight, bias), stride, padding, dilation, groups)


def conv3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` with one more axis, on ([batch,] in_channels, depth, height, width)."""
    return _convolve(3, _operands(input, weight, bias), stride, padding, dilation, groups)


def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Integers = 1,
    padding: Integers = 0,
    output_padding: Integers = 0,
    groups: int = 1,
    dilation: Integers = 1,
) -> Array:
    """The transpose of `conv2d`, with a weight of (in_channels, out_channels // groups, height, width).

    A strided `conv2d` gives one size for several inputs; `output_padding` says which of those to return to.
    """
    who, (given, w, b) = "conv_transpose2d", _operands(input, weight, bias)
    y, w = _grouped(who, given, w, 2, groups, transposed=True)
    strides, dilations = per_axis(stride, 2, who, "stride"), per_axis(dilation, 2, who, "dilation")
    cut, extra = per_axis(padding, 2, who, "padding", 0), per_axis(output_padding, 2, who, "output_padding", 0)
    if any(n >= max(s, d) for n, s, d in zip(extra, strides, dilations, strict=True)):
        raise error(ValueError, f"{who}: output_padding={output_padding} must be below the stride or the dilation")
    covered = reach(y.shape[3:], w.shape[3:], strides, dilations)
    lengths = tuple(n - 2 * p + e for n, p, e in zip(covered, cut, extra, strict=True))
    if min(lengths) < 1:
        raise error(ValueError, f"{who}: padding={padding} leaves nothing of an output of {covered}", "Use less.")
    spec = Convolution("input", lengths, cut, strides, dilations)
    return _ungrouped(who, convolution(w, y, **spec._asdict()), given.shape[:-3], b)
