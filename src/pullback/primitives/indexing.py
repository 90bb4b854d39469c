"""Reading and writing at computed positions.

`gather` and the scatters take one int64 index array for each leading axis of the operand. The indices
have one shape and are in range: those that come from a user pass through `check_index` first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core.accumulator import SMALL, Accumulator, add_in_place, is_eager, most_repeats
from pullback.core.errors import Place, error
from pullback.core.primitive import ALWAYS, Params, Pullback, Work
from pullback.core.trace import thread
from pullback.core.types import INDEX, Shape, Value, accumulator, type_of
from pullback.primitives import shape as sh
from pullback.primitives.elementwise import Elementwise, equal, maximum, minimum, where
from pullback.primitives.kinds import Declared, Linear


def out_of_range(index: int, size: int, place: Place) -> IndexError:
    remedy = f"Indices run from {-size} to {size - 1}; pb.clip keeps a computed one inside." if size else ""
    return error(IndexError, f"index {index} is out of range for an axis of length {size}", remedy, place)


def _check_index(index: Value, size: int, place: Place) -> Value:
    if index.size > SMALL and index.min() >= 0 and index.max() < size:
        return index.astype(INDEX)
    outside = (index < -size) | (index >= size)
    if outside.any():
        raise out_of_range(int(np.asarray(index)[outside][0]), size, place)
    index = index.astype(INDEX, copy=False)
    return np.where(index < 0, index + size, index)


# From any integers to int64 in `range(size)`, counting negative ones from the end.
check_index = Elementwise("check_index", _check_index, kinds="iu", result=INDEX, cost=1)
check_index.fails_on = ALWAYS


class _ProvenIndex(Elementwise):
    """An int64 index that is known to be in `range(size)`, and so is compiled without a check.

    The proof may rest on a loop's number of trips, which a lane of `vmap` runs past while others go on. So a batch of
    indices is kept in range.
    """

    def expand(self, index: Value, size: int) -> Value:
        return index

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        return minimum(maximum(args[0], 0), params["size"] - 1), True


proven_index = _ProvenIndex("proven_index", lambda index, size: index, kinds="i", cost=1)


class _StandIn(Elementwise):
    """`(source, own)`: the lane whose work each lane does. Where that is not its `own`, the results are never used."""

    def expand(self, source: Value, own: Value) -> Value:
        return sh.broadcast_to(source, np.broadcast_shapes(source.shape, own.shape))


stand_in = _StandIn("stand_in", lambda source, own: source + np.zeros_like(own), kinds="i", cost=1)


def _with_lanes(indices: Sequence[Value]) -> list[Value]:
    """Batched indices, after one that picks each lane's own operand."""
    shape = indices[0].shape
    return [sh.broadcast_to(sh.align_batched(sh.iota(count=shape[0]), len(shape) - 1), shape), *indices]


def take_rows(x: Value, index: Value) -> Value:
    """`take` is several times quicker than indexing, but would first make all of `x` contiguous."""
    return x.take(index, 0) if x.flags.c_contiguous else x[index]


def _batch_gather(args: Sequence[Value], batched: Sequence[bool]) -> Value:
    x, *indices = args
    if not any(batched[1:]):
        return sh.move_axis(gather(sh.move_axis(x, 0, len(indices)), *indices), indices[0].ndim, 0)
    indices = sh.all_batched(indices, batched[1:])
    return gather(x, *(_with_lanes(indices) if batched[0] else indices))


gather: Linear = Linear(
    "gather",
    Work.INDEXED,
    lambda x, *indices: take_rows(x, *indices) if len(indices) == 1 else x[indices],
    lambda x, *indices: sh.sized(indices[0].shape + x.shape[len(indices) :], x.dtype),
    _batch_gather,
    transpose=lambda ct, x, *indices: scatter_add(sh.zeros_like(x), ct, *indices),
    part=lambda *indices: indices,
)


def _scatter_add(x: Value, updates: Value, *indices: Value) -> Value:
    out = np.array(x, accumulator(x.dtype, most_repeats(indices, x.dtype)), order="C")
    add_in_place(out, indices, updates)
    return out.astype(x.dtype, copy=False)


def _scatter_set(x: Value, updates: Value, *indices: Value, unique: bool = False, scratch: bool = False) -> Value:
    out = x if x is thread.expendable else np.array(x, order="C")
    flat = [np.ravel(index) for index in indices]  # NumPy writes one-dimensional indices in order
    rows = np.ascontiguousarray(updates).reshape(len(flat[0]), *x.shape[len(indices) :])
    if len(flat) == 1 and rows.size > len(rows) > SMALL:  # as single elements, rows are copied several times quicker
        row = np.dtype((np.void, rows[0].nbytes))
        out.reshape(-1).view(row).put(flat[0], rows.reshape(-1).view(row))
    else:
        out[tuple(flat)] = rows
    return out


def _last_writes(table: Shape, indices: Sequence[Value], ndim: int) -> Value:
    """Whether each update is the last one to its position, with `ndim` axes."""
    shape = indices[0].shape
    if is_eager(*indices):  # sorting needs no table
        backwards = np.ravel_multi_index(indices, table).ravel()[::-1]
        last = np.zeros(len(backwards), bool)
        last[np.unique(backwards, return_index=True)[1]] = True
        return last[::-1].reshape(shape + (1,) * (ndim - len(shape)))
    order = sh.reshape_to(sh.iota(count=math.prod(shape)), shape)
    winners = gather(scatter_set(sh.full(table, 0, INDEX), order, *indices, scratch=True), *indices)
    return sh.reshape_to(equal(winners, order), shape + (1,) * (ndim - len(shape)))


class _Scatter(sh.Joining):
    """`(x, updates, *indices)`: `x` with the updates added, or written in row-major order.

    For `scatter_set`, `unique=True` promises that no position comes twice, which makes reverse mode cheaper.
    `scratch=True` promises that only the written positions will be read, so compiled code need not fill the others.
    """

    def __init__(self, name: str, compute: Any) -> None:
        super().__init__(name, Work.INDEXED, compute, lambda x, *_, **params: x, self._batch_scatter)

    def _batch_scatter(self, args: Sequence[Value], batched: Sequence[bool], **params: Any) -> Value:
        x, updates, *indices = sh.all_batched(args, batched)
        if any(batched[2:]):
            return self(x, updates, *_with_lanes(indices), **params)
        axis = len(indices)
        table = self(sh.move_axis(x, 0, axis), sh.move_axis(updates, 0, args[2].ndim), *args[2:], **params)
        return sh.move_axis(table, axis, 0)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        table, updates, indices = type_of(args[0]), type_of(args[1]), args[2:]

        def pullback(ct: Value) -> list[Value]:
            written = gather(ct, *indices) if active[1] else None
            if self is scatter_add:
                return [ct, written]
            if written is not None and not params.get("unique") and math.prod(indices[0].shape) > 1:
                written = where(_last_writes(ct.shape[: len(indices)], indices, written.ndim), written, 0)
            if not active[0]:
                return [None, written]
            if table.size > SMALL and is_eager(ct, *indices):  # `written` is a copy, as `ct` may be overwritten
                return [Accumulator(table, ct, tuple(indices)), None if written is None else written.copy()]
            return [self(ct, sh.zeros_like(updates), *indices, **params), written]

        return self(*args, **params), pullback


scatter_add: Declared = _Scatter("scatter_add", _scatter_add)
scatter_set: Declared = _Scatter("scatter_set", _scatter_set)
