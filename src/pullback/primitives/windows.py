"""Sliding windows over the last axes of an array, and the pooling and convolution that are built on them.

Along each of those axes, tap `k` of the window at position `p` is the element `p * stride + k * dilation`.
Windows are laid out as `[*leading, *taps, *positions]`, which keeps the innermost loops long.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.core.primitive import NEVER, Params, Pullback, Work
from pullback.core.services import services
from pullback.core.types import Shape, Type, Value, accumulator
from pullback.primitives.contraction import Bilinear, contract
from pullback.primitives.elementwise import bitwise_or, equal, maximum, not_equal, where
from pullback.primitives.kinds import Composite, Linear
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.primitives.shape import (
    batch_size,
    embed,
    full,
    move_axis,
    permute,
    reduce_sum,
    reduced,
    reshape_to,
    sized,
    take_window,
)

_MANY_PRODUCTS = 1 << 20  # from here on, an eager convolution is worth loading a kernel for
_UNROLLED_TAPS = 16  # up to this many, a maximum is a chain of elementwise steps, which NumPy and fusion both prefer


def span(size: int, dilation: int) -> int:
    """How many elements lie between the ends of `size` evenly spaced ones, both included."""
    return (size - 1) * dilation + 1


def _windows_type(x: Type, sizes: Shape, strides: Shape, dilations: Shape) -> Type:
    rank = len(sizes)
    axes = zip(x.shape[-rank:], sizes, strides, dilations, strict=True)
    return sized((*x.shape[:-rank], *sizes, *((n - span(k, d)) // s + 1 for n, k, s, d in axes)), x.dtype)


def _view(x: Value, shape: Shape, strides: Shape, dilations: Shape, writeable: bool = False) -> Value:
    rank = len(strides)
    steps = [step * n for factors in (dilations, strides) for step, n in zip(x.strides[-rank:], factors, strict=True)]
    return np.lib.stride_tricks.as_strided(x, shape, (*x.strides[:-rank], *steps), writeable=writeable)


def _fold(x: Value, lengths: Shape, strides: Shape, dilations: Shape) -> Value:
    rank = len(lengths)
    total = np.zeros(x.shape[: -2 * rank] + lengths, accumulator(x.dtype, math.prod(x.shape[-2 * rank : -rank])))
    target = _view(total, x.shape, strides, dilations, writeable=True)
    for tap in np.ndindex(x.shape[-2 * rank : -rank]):  # the elements of one tap never coincide
        index = (..., *tap, *[slice(None)] * rank)
        np.add(target[index], x[index], out=target[index])
    return total.astype(x.dtype, copy=False)


windows: Linear = Linear(
    "windows",
    Work.VIEW,
    lambda x, sizes, **steps: _view(x, _windows_type(x, sizes, **steps).shape, **steps),
    _windows_type,
    batch=lambda args, _, **params: windows(args[0], **params),
    transpose=lambda ct, x, sizes, **steps: fold(ct, lengths=x.shape[-len(sizes) :], **steps),
)

fold: Linear = Linear(  # each element is the sum of the taps that stand for it
    "fold",
    Work.SWEEP,
    _fold,
    lambda x, lengths, **steps: Type(x.shape[: -2 * len(lengths)] + lengths, x.dtype),
    batch=lambda args, _, **params: fold(args[0], **params),
    transpose=lambda ct, x, lengths, **steps: windows(ct, sizes=x.shape[-2 * len(lengths) : -len(lengths)], **steps),
)


def _slice_last(x: Value, window: Sequence[tuple[int, int]], lengths: Sequence[int]) -> Value:
    leading = x.ndim - len(lengths)
    if x.shape[leading:] == tuple(lengths) and all(start == 0 for start, _ in window):
        return x
    return take_window(x, window=(*[(0, 1)] * leading, *window), shape=(*x.shape[:leading], *lengths))


def placed(x: Value, offsets: Sequence[int], lengths: Sequence[int]) -> Value:
    """Zeros whose last axes have these `lengths`, with `x` laid on them at the `offsets`. What sticks out is cut."""
    leading = x.ndim - len(lengths)
    shape = (*x.shape[:leading], *lengths)
    axes = zip(x.shape[leading:], offsets, lengths, strict=True)
    inside = [min(n + offset, length) - max(offset, 0) for n, offset, length in axes]
    if min(inside) <= 0:
        return full(shape, 0, x.dtype)
    x = _slice_last(x, [(max(-offset, 0), 1) for offset in offsets], inside)
    window = (*[(0, 1)] * leading, *((max(offset, 0), 1) for offset in offsets))
    return x if x.shape == shape else embed(x, window=window, shape=shape)


def reach(counts: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Shape:
    """The lengths that `counts` windows cover."""
    return tuple((p - 1) * s + span(k, d) for p, k, s, d in zip(counts, sizes, strides, dilations, strict=True))


def _interleaved(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for pair in zip(first, second, strict=True) for n in pair)


def sliding(x: Value, sizes: Shape, strides: Shape, dilations: Shape) -> Value:
    """`windows`. Those that tile `x` exactly are a reshape, whose derivative needs no fold."""
    rank, leading = len(sizes), x.ndim - len(sizes)
    if sizes != strides or max(dilations) > 1 or any(n % k for n, k in zip(x.shape[leading:], sizes, strict=True)):
        return windows(x, sizes=sizes, strides=strides, dilations=dilations)
    counts = [n // k for n, k in zip(x.shape[leading:], sizes, strict=True)]
    tiles = reshape_to(x, x.shape[:leading] + _interleaved(counts, sizes))
    end = leading + 2 * rank
    return permute(tiles, [*range(leading), *range(leading + 1, end, 2), *range(leading, end, 2)])


def strided_taps(x: Value, counts: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> list[Value]:
    """For each tap, in row-major order, the slice of `x` that it reads."""
    taps = (zip(tap, dilations, strides, strict=True) for tap in np.ndindex(sizes))
    return [_slice_last(x, [(k * d, s) for k, d, s in tap], counts) for tap in taps]


def tap_axes(x: Value | Type, rank: int) -> tuple[int, ...]:
    return tuple(range(len(x.shape) - 2 * rank, len(x.shape) - rank))


def _each_tap(x: Value, rank: int) -> list[Value]:
    """In row-major order."""
    sizes, counts, shape = x.shape[-2 * rank : -rank], x.shape[-rank:], reduced(x, tap_axes(x, rank)).shape
    slices = ([(k, 1) for k in (*tap, *[0] * rank)] for tap in np.ndindex(sizes))
    return [reshape_to(_slice_last(x, window, (1,) * rank + counts), shape) for window in slices]


def _over_taps(x: Value, rank: int) -> Value:
    """One value per window, ready to broadcast against the taps."""
    return reshape_to(x, x.shape[:-rank] + (1,) * rank + x.shape[-rank:])


def _first_maximum(x: Value, out: Value, rank: int) -> Value:
    """Marks, in each window of `x`, the first tap that equals `out` or is a NaN."""
    sizes = x.shape[-2 * rank : -rank]
    order = np.arange(math.prod(sizes), dtype=np.int32)
    numbers = order.reshape(sizes + (1,) * rank)

    def is_best(taps: Value, best: Value) -> Value:
        return bitwise_or(equal(taps, best), not_equal(taps, taps))

    if len(order) > _UNROLLED_TAPS:
        first = reduce_min(where(is_best(x, _over_taps(out, rank)), numbers, order[-1]), axes=tap_axes(x, rank))
    else:
        first = full(out.shape, order[-1], order.dtype)
        for number, tap in reversed(list(zip(order[:-1], _each_tap(x, rank), strict=False))):
            first = where(is_best(tap, out), number, first)
    return equal(_over_taps(first, rank), numbers)


class _WindowMax(Composite):
    """The largest tap of each window over `rank` axes. The derivative goes to the first of those that tie."""

    work, fails_on, keeps_zeros = Work.SWEEP, NEVER, True

    def expand(self, x: Value, rank: int) -> Value:
        if math.prod(x.shape[-2 * rank : -rank]) > _UNROLLED_TAPS:
            return reduce_max(x, axes=tap_axes(x, rank))
        return functools.reduce(maximum, _each_tap(x, rank))

    def infer(self, x: Type, rank: int) -> Type:
        return reduced(x, tap_axes(x, rank))

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        (x,), rank, out = args, params["rank"], self(*args, **params)
        return out, reduce_sum(where(_first_maximum(x, out, rank), tangents[0], 0), axes=tap_axes(x, rank))

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        (x,), rank, out = args, params["rank"], self(*args, **params)
        return out, lambda ct: [where(_first_maximum(x, out, rank), _over_taps(ct, rank), 0)]

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        return self(*args, **params), True


window_max = _WindowMax("window_max")


# The three arrays of a convolution, with the labels of the axes that come before their spatial ones.
_SAMPLE, _GROUP, _CHANNEL, _FILTER = range(4)
_LABELS = {
    "input": (_SAMPLE, _GROUP, _CHANNEL),
    "weight": (_GROUP, _FILTER, _CHANNEL),
    "output": (_SAMPLE, _GROUP, _FILTER),
}


class Convolution(NamedTuple):
    """The parameters of the primitive."""

    computes: str  # "input", "weight" or "output"
    lengths: Shape  # of the result's spatial axes
    padding: Shape  # before the input; what lies after it follows from the lengths
    strides: Shape
    dilations: Shape

    @property
    def operands(self) -> list[str]:
        return [name for name in _LABELS if name != self.computes]

    def spatial_labels(self) -> list[tuple[int, ...]]:
        """For the taps, the positions and the phases."""
        rank = len(self.lengths)
        return [tuple(range(4 + n * rank, 4 + (n + 1) * rank)) for n in range(3)]


def _padded_windows(x: Value, counts: Shape, sizes: Shape, padding: Shape, strides: Shape, dilations: Shape) -> Value:
    padded = placed(x, padding, reach(counts, sizes, strides, dilations))
    return windows(padded, sizes=sizes, strides=strides, dilations=dilations)


def _input_of(weight: Value, output: Value, spec: Convolution) -> Value:
    """Element `q * stride + r` of the padded input is the sum over `j` of `output[q - j] * weight[j * stride + r]`.

    So each phase `r` is a convolution of stride 1, and no work goes into the zeros that a stride would insert.
    """
    strides, (taps, positions, phases) = spec.strides, spec.spatial_labels()
    rank = len(strides)
    # Where there are phases, the dilation becomes zeros between the weights.
    spacing = [1 if s == 1 else d for s, d in zip(strides, spec.dilations, strict=True)]
    dilations = tuple(d if s == 1 else 1 for s, d in zip(strides, spec.dilations, strict=True))
    sizes = tuple(-(-span(k, d) // s) for k, d, s in zip(weight.shape[3:], spacing, strides, strict=True))
    spread = (*weight.shape[:3], *(k * s for k, s in zip(sizes, strides, strict=True)))
    if spread != weight.shape:
        weight = embed(weight, window=(*[(0, 1)] * 3, *((0, d) for d in spacing)), shape=spread)
    weight = reshape_to(weight, weight.shape[:3] + _interleaved(sizes, strides))
    flipped = _slice_last(weight, [axis for k in sizes for axis in ((k - 1, -1), (0, 1))], weight.shape[3:])

    starts, skipped = zip(*map(divmod, spec.padding, strides), strict=True)
    counts = tuple(-(-(n + r) // s) for n, r, s in zip(spec.lengths, skipped, strides, strict=True))
    padding = tuple(span(k, d) - 1 - q for k, d, q in zip(sizes, dilations, starts, strict=True))
    labels = (
        _LABELS["weight"] + _interleaved(taps, phases),
        _LABELS["output"] + taps + positions,
        _LABELS["input"] + _interleaved(positions, phases),
    )
    result = contract(flipped, _padded_windows(output, counts, sizes, padding, (1,) * rank, dilations), labels=labels)
    merged = reshape_to(result, (*result.shape[:3], *(q * s for q, s in zip(counts, strides, strict=True))))
    return placed(merged, [-r for r in skipped], spec.lengths)


class _Convolution(Bilinear, Composite):
    """Given two of input, weight and output, in that order, the derivative by the third of the trilinear form

        sum of output[n, g, f, *p] * weight[g, f, c, *k] * input[n, g, c, *(p * stride + k * dilation - padding)]

    in which the input is zero out of range. So its transposes are itself, computing another of the three.
    """

    def expand(self, a: Value, b: Value, **params: Any) -> Value:
        spec = Convolution(**params)
        if spec.computes == "input":
            return _input_of(a, b, spec)
        taps, positions, _ = spec.spatial_labels()
        patches, weight, output = (
            _LABELS["input"] + taps + positions,
            _LABELS["weight"] + taps,
            _LABELS["output"] + positions,
        )
        steps = spec.padding, spec.strides, spec.dilations
        if spec.computes == "output":
            return contract(b, _padded_windows(a, spec.lengths, b.shape[3:], *steps), labels=(weight, patches, output))
        return contract(_padded_windows(a, b.shape[3:], spec.lengths, *steps), b, labels=(patches, output, weight))

    def eagerly(self, args: Sequence[Value], params: Params) -> Any:
        spec = Convolution(**params)
        shapes = dict(zip(spec.operands, (x.shape for x in args), strict=True))
        shapes[spec.computes] = self.infer(*args, **params).shape
        products = math.prod(shapes["output"]) * math.prod(shapes["weight"][2:])
        is_large = products >= _MANY_PRODUCTS and all(shapes["input"])
        result = services().eager().convolve(*args, spec) if is_large else None
        return super().eagerly(args, params) if result is None else result

    def infer(self, a: Type, b: Type, **params: Any) -> Type:
        spec = Convolution(**params)
        first, second = spec.operands
        extents = dict(zip(_LABELS[first] + _LABELS[second], a.shape[:3] + b.shape[:3], strict=True))
        return sized((*(extents[label] for label in _LABELS[spec.computes]), *spec.lengths), a.dtype)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        spec = Convolution(**params)

        def cotangent(name: str, arrays: dict[str, Value]) -> Value:
            transposed = spec._replace(computes=name, lengths=arrays[name].shape[3:])
            return self(*(arrays[other] for other in transposed.operands), **transposed._asdict())

        def pullback(ct: Value) -> list[Value]:
            arrays = dict(zip([*spec.operands, spec.computes], [*args, ct], strict=True))
            return [cotangent(name, arrays) if on else None for name, on in zip(spec.operands, active, strict=True)]

        return self(*args, **params), pullback

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        """The lanes join the axis that the batched operands and the result have, and no other array has."""
        spec, size = Convolution(**params), batch_size(args, batched)
        having = {spec.computes, *(name for name, flag in zip(spec.operands, batched, strict=True) if flag)}
        label = next(n for n in range(4) if having == {name for name, own in _LABELS.items() if n in own})

        def joined(x: Value, axis: int) -> Value:
            lane = x.shape[1:]
            return reshape_to(move_axis(x, 0, axis), (*lane[:axis], size * lane[axis], *lane[axis + 1 :]))

        operands = list(zip(args, spec.operands, batched, strict=True))
        lane = self.infer(*(Type(x.shape[flag:], x.dtype) for x, _, flag in operands), **params).shape
        result = self(*(joined(x, _LABELS[name].index(label)) if flag else x for x, name, flag in operands), **params)
        axis = _LABELS[spec.computes].index(label)
        return move_axis(reshape_to(result, (*lane[:axis], size, *lane[axis:])), axis, 0), True


convolution = _Convolution("convolution")
