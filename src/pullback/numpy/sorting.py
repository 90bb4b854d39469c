"""Sorting, and searching what is sorted. Every sort is stable, and puts NaN last."""

from __future__ import annotations

from typing import NamedTuple, SupportsIndex

from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import any_length
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.tracebacks import user_facing
from pullback.core.types import Value, is_complex
from pullback.numpy.arguments import Integers, check_ndim, check_option, integer, integers, to_axis
from pullback.numpy.conversion import asarray, in_common, read
from pullback.numpy.indexing import take, take_along_axis
from pullback.numpy.logic import where
from pullback.numpy.reductions import along
from pullback.numpy.shapes import flip, ravel
from pullback.primitives import sorting
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import stop_gradient, subtract
from pullback.primitives.kinds import Rule
from pullback.primitives.shape import move_axis, slice_axis


def _along_last(rule: Rule, a: ArrayLike, axis: SupportsIndex | None, kind: str | None) -> Array:
    check_option("kind", kind, None, "quicksort", "mergesort", "heapsort", "stable")
    x, axis = along(require_real(read(a), "sorting"), axis)
    return Array(move_axis(rule(move_axis(x, axis, x.ndim - 1)), x.ndim - 1, axis))


def _reversed(x: Value) -> Value:
    return slice_axis(x, x.ndim - 1, max(x.shape[-1] - 1, 0), x.shape[-1], -1)


def _falling(x: Value) -> Value:
    return _reversed(sorting.sort(_reversed(x)))


def _falling_order(x: Value) -> Value:
    return subtract(x.shape[-1] - 1, _reversed(sorting.argsort(_reversed(x))))


@any_length
def sort(
    a: ArrayLike,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """The elements in order along the axis. Equal ones keep their order, and so their gradients."""
    x = asarray(a)
    check_ndim("sort", x, int(axis is not None))
    return _along_last(_falling if descending else sorting.sort, x, axis, kind)


@any_length
def argsort(
    a: ArrayLike,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """The indices that put the elements in order along the axis."""
    return _along_last(_falling_order if descending else sorting.argsort, a, axis, kind)


class TopK(NamedTuple):
    values: Array
    indices: Array


@user_facing
def topk(input: ArrayLike, k: int, axis: SupportsIndex = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest elements along the axis, as `(values, indices)`.

    They are in order whatever `sorted` says. NaN counts as the largest, and of equal elements the first comes first.
    Eagerly it costs a whole sort. Compiled for a CPU, a few floats out of many cost one pass.
    """
    x, k = asarray(input), integer(k, "topk: k")
    axis = to_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise error(ValueError, f"topk: k={k} is out of range for an axis of length {x.shape[axis]}")
    indices = Array(slice_axis(read(argsort(x, axis, descending=largest)), axis, 0, k))
    return TopK(take_along_axis(x, indices, axis), indices)


def _partitioned(function: Rule, a: ArrayLike, kth: Integers, axis: SupportsIndex | None) -> Array:
    result: Array = function(a, axis)
    length = read(result).shape[0 if axis is None else axis]
    if not all(-length <= k < length for k in integers(kth, "kth")):
        raise error(ValueError, f"kth={kth} is out of range for an axis of length {length}")
    return result


@user_facing
def partition(a: ArrayLike, kth: Integers, axis: SupportsIndex | None = -1) -> Array:
    """An order in which element `kth` is in its sorted place, with none larger before it. It costs a whole sort."""
    return _partitioned(sort, a, kth, axis)


@user_facing
def argpartition(a: ArrayLike, kth: Integers, axis: SupportsIndex | None = -1) -> Array:
    """The indices of the order that `partition` gives."""
    return _partitioned(argsort, a, kth, axis)


@user_facing
def lexsort(keys: ArrayLike, axis: SupportsIndex = -1) -> Array:
    """The indices that order by the last of the keys, break its ties by the one before, and so on."""
    refuse_mixing(keys)
    lines = [require_real(read(key), "sorting") for key in (keys if isinstance(keys, tuple | list) else asarray(keys))]
    if len({line.shape for line in lines}) != 1:
        raise error(ValueError, "lexsort needs at least one key, and all of one shape")
    last = lines[0].ndim - 1
    axis = to_axis(axis, last + 1)
    first, *others = (move_axis(line, axis, last) for line in lines)
    order = sorting.argsort(first)
    for key in others:
        order = sorting.take_last(order, sorting.argsort(sorting.take_last(key, order)))
    return Array(move_axis(order, last, axis))


@combines("a", "v", indices=["sorter"])
@any_length
def searchsorted(a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None) -> Array:
    """Where each of `v` belongs in the rising vector `a`, or `a[sorter]`: before its equals, or to their "right"."""
    check_option("side", side, "left", "right")
    table, values = in_common([read(a), read(v)])
    check_ndim("searchsorted", require_real(table, "searchsorted"), 1, 1)
    if sorter is not None:
        table = read(take(Array(table), sorter))
    return Array(sorting.search(stop_gradient(table), stop_gradient(values), side=side))


@combines("x", "bins")
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The number of the bin of each element, between rising or falling edges. A bin holds its left or `right` edge."""
    edges, side = asarray(bins), "left" if right else "right"
    rising = searchsorted(edges, x, side)
    if not edges.size:
        return rising
    return where(edges[-1] < edges[0], len(edges) - searchsorted(flip(edges), x, side), rising)


@combines("element", "test_elements")
@any_length
def isin(element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False) -> Array:
    """Whether each element equals one of the test elements, or with `invert` none."""
    x, table = asarray(element), ravel(test_elements)
    if read(table).shape == (0,) or is_complex(x.dtype) or is_complex(table.dtype):  # these cannot be searched in order
        found = (x[..., None] == table).any(-1)
    else:
        table = sort(table)
        found = take(table, searchsorted(table, x), mode="clip") == x
    return ~found if invert else found
