"""Reductions other than `sum`, and running sums, products and extremes along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pullback.core.errors import error
from pullback.core.primitive import Work
from pullback.core.types import INDEX, Type, Value, accumulator
from pullback.primitives import elementwise as ew
from pullback.primitives import shape as sh
from pullback.primitives import summation
from pullback.primitives.complex_numbers import magnitude
from pullback.primitives.kinds import Declared, General, Linear, Rule
from pullback.primitives.placement import counting, gpu_of
from pullback.primitives.sorting import take_last

_LONG_PRODUCT = 256  # factors, beyond which a running product is differentiated in blocks
_BLOCK = 8


def _nonempty(x: Type, axes: Sequence[int]) -> Type:
    if any(x.shape[axis] == 0 for axis in axes):
        raise error(ValueError, f"an empty axis of {x} has no largest or smallest element")
    return sh.reduced(x, axes)


def _widened(function: Rule, x: Value, axis: int | Sequence[int]) -> Value:
    return function(x, axis, accumulator(x.dtype)).astype(x.dtype, copy=False)


def _flip(x: Value, axis: int) -> Value:
    return sh.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def delay(x: Value, axis: int, distance: int, fill: float) -> Value:
    """`x` moved `distance` places up the axis, which is at least that long."""
    start = sh.full((*x.shape[:axis], distance, *x.shape[axis + 1 :]), fill, x.dtype)
    return sh.concatenate(start, sh.slice_axis(x, axis, 0, x.shape[axis] - distance), axis=axis)


def _extreme_tangent(out: Value, args: Sequence[Value], tangents: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """The mean tangent of the elements that tie for the extreme, or of the NaNs."""
    (x,), (tangent,) = args, tangents
    wide = accumulator(x.dtype)
    chosen = ew.cast(ew.bitwise_or(ew.equal(x, sh.reshape_to(out, sh.kept(x.shape, axes))), ew.not_equal(x, x)), wide)
    return ew.cast(
        sh.reduce_sum(ew.scale(ew.cast(tangent, wide), chosen), axes=axes) / sh.reduce_sum(chosen, axes=axes), x.dtype
    )


def _ordinary(x: Value) -> Value:
    return ew.bitwise_and(ew.less(np.finfo(x.dtype).tiny, magnitude(x)), ew.less(magnitude(x), math.inf))


def _product_tangent(out: Value, args: Sequence[Value], tangents: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """Each partial is the product of the elements before times that of those after: no division, so zeros are fine."""
    count = math.prod(args[0].shape[axis] for axis in axes)
    if count == 0:
        return None
    order = [axis for axis in range(args[0].ndim) if axis not in axes] + list(axes)
    x, tangent = (sh.reshape_to(sh.permute(v, order), (*out.shape, count)) for v in (*args, *tangents))
    last = out.ndim
    before = delay(cumprod(x, axis=last), last, 1, 1)
    after = _flip(delay(cumprod(_flip(x, last), axis=last), last, 1, 1), last)
    # The product from the far end may leave the dtype's range while the whole does not. Then there is no zero.
    whole = sh.reshape_to(out, (*out.shape, 1))
    strayed = ew.bitwise_and(_ordinary(whole), ew.bitwise_not(_ordinary(after)))
    return sh.reduce_sum(ew.scale(tangent, ew.where(strayed, whole / x, before * after)), axes=(last,))


def _tangent_by_blocks(out: Value, x: Value, tangent: Value, axis: int) -> Value:
    """The product rule step by step within short blocks, and then on the products of the blocks. Its work is linear."""
    head, length, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    step = 1 << (length.bit_length() - 3)
    room = step * (length // step + 1)  # a round number, which similar lengths share under `dynamic=True`

    def by_place_in_block(v: Value) -> list[Value]:
        padded = sh.embed(v, window=((0, 1),) * v.ndim, shape=(*head, room, *tail))
        blocks = sh.move_axis(sh.reshape_to(padded, (*head, room // _BLOCK, _BLOCK, *tail)), axis + 1, 0)
        return [sh.slice_axis(blocks, 0, place, 1) for place in range(_BLOCK)]

    factors, slopes, ends = by_place_in_block(x), by_place_in_block(tangent), by_place_in_block(out)[-1]
    products, within = factors[:1], slopes[:1]
    for factor, slope in zip(factors[1:], slopes[1:], strict=True):
        within.append(ew.scale(within[-1], factor) + ew.scale(slope, products[-1]))
        products.append(products[-1] * factor)
    before = delay(ends, axis + 1, 1, 1)
    moved = delay(_cumprod_tangent(ends, products[-1:], within[-1:], axis + 1), axis + 1, 1, 0)
    parts = [ew.scale(t, before) + ew.scale(moved, y) for t, y in zip(within, products, strict=True)]
    whole = sh.reshape_to(sh.move_axis(sh.concatenate(*parts, axis=0), 0, axis + 1), (*head, room, *tail))
    return sh.slice_axis(whole, axis, 0, length)


def _cumprod_tangent(out: Value, args: Sequence[Value], tangents: Sequence[Value], axis: int) -> Value:
    """The product rule on windows that double in length, which again needs no division."""
    (x,), (tangent,), distance = args, tangents, 1
    if x.shape[axis] > _LONG_PRODUCT:
        return _tangent_by_blocks(out, x, tangent, axis)
    while distance < x.shape[axis]:
        earlier = delay(x, axis, distance, 1)
        tangent = ew.scale(tangent, earlier) + ew.scale(delay(tangent, axis, distance, 0), x)
        x, distance = x * earlier, 2 * distance
    return tangent


def _reduction(name: str, compute: Rule, infer: Rule, tangent: Rule) -> General:
    primitive: General = General(
        name, Work.SWEEP, compute, infer, lambda args, _, axes: primitive(args[0], axes=sh.shifted(axes)), tangent
    )
    return primitive


def _position(name: str, compute: Rule) -> General:
    primitive: General = General(
        name,
        Work.SWEEP,
        lambda x, axis: compute(x, axis).astype(INDEX, copy=False),
        lambda x, axis: Type(_nonempty(x, [axis]).shape, INDEX),
        batch=lambda args, _, axis: primitive(args[0], axis=axis + 1),
        tangent=lambda *_, axis: None,
    )
    return primitive


reduce_max = _reduction("max", lambda x, axes: np.maximum.reduce(x, axes), _nonempty, _extreme_tangent)
reduce_min = _reduction("min", lambda x, axes: np.minimum.reduce(x, axes), _nonempty, _extreme_tangent)
reduce_max.selects = reduce_min.selects = True
reduce_prod = _reduction("prod", lambda x, axes: _widened(np.multiply.reduce, x, axes), sh.reduced, _product_tangent)
argmax = _position("argmax", np.argmax)
argmin = _position("argmin", np.argmin)

cumsum: Declared = Linear(
    "cumsum",
    Work.SWEEP,
    summation.running_total,
    lambda x, axis: x,
    batch=lambda args, _, axis: cumsum(args[0], axis=axis + 1),
    transpose=lambda ct, x, axis: _flip(cumsum(_flip(ct, axis), axis=axis), axis),
)

cumprod: Declared = General(
    "cumprod",
    Work.SWEEP,
    lambda x, axis: _widened(np.cumprod, x, axis),
    lambda x, axis: x,
    batch=lambda args, _, axis: cumprod(args[0], axis=axis + 1),
    tangent=_cumprod_tangent,
)


def record_holders(out: Value, x: Value, axis: int) -> Value:
    """The position of the element behind each running extreme: the latest of those that tie, or of the NaNs."""
    positions = sh.reshape_to(counting(x.shape[axis], gpu_of(x)), (x.shape[axis], *(1,) * (x.ndim - axis - 1)))
    return cummax(ew.where(ew.bitwise_or(ew.equal(x, out), ew.not_equal(x, x)), positions, 0), axis=axis)


def _record_tangent(out: Value, args: Sequence[Value], tangents: Sequence[Value], axis: int) -> Value:
    last = out.ndim - 1
    lines, holders = (sh.move_axis(v, axis, last) for v in (*tangents, record_holders(out, args[0], axis)))
    return sh.move_axis(take_last(lines, holders), last, axis)


def _running_extreme(name: str, ufunc: np.ufunc) -> General:
    primitive: General = General(
        name,
        Work.SWEEP,
        lambda x, axis: ufunc.accumulate(x, axis),
        lambda x, axis: x,
        batch=lambda args, _, axis: primitive(args[0], axis=axis + 1),
        tangent=_record_tangent,
    )
    return primitive


cummax = _running_extreme("cummax", np.maximum)
cummin = _running_extreme("cummin", np.minimum)
