"""Functions of `heapq`, `bisect` and NumPy, written in Python. They are converted as the user's are."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., Any]


def _rise(heap: list[Any], top: int, position: int, item: Any) -> None:
    while position > top and item < heap[(position - 1) // 2]:
        heap[position] = heap[(position - 1) // 2]
        position = (position - 1) // 2
    heap[position] = item


def _sink(heap: list[Any], top: int, item: Any) -> None:
    """Down to a leaf and then up again, which leaves equal items where `heapq` does."""
    position = top
    while (child := 2 * position + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[position] = heap[child]
        position = child
    _rise(heap, top, position, item)


def heappush(heap: list[Any], item: Any, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1, item)


def heapreplace(heap: list[Any], item: Any, /) -> Any:
    least = heap[0]
    _sink(heap, 0, item)
    return least


def heappop(heap: list[Any], /) -> Any:
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heapify(heap: list[Any], /) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top, heap[top])


def _bisect(is_right: bool, a: Any, x: Any, lo: int, hi: int | None, key: Function | None) -> int:
    end = len(a) if hi is None else hi
    while lo < end:
        middle = (lo + end) // 2
        found = a[middle] if key is None else key(a[middle])
        if not x < found if is_right else found < x:
            lo = middle + 1
        else:
            end = middle
    return lo


def bisect_left(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Function | None = None) -> int:
    return _bisect(False, a, x, lo, hi, key)


def bisect_right(a: Any, x: Any, lo: int = 0, hi: int | None = None, *, key: Function | None = None) -> int:
    return _bisect(True, a, x, lo, hi, key)


def insort(a: list[Any], x: Any) -> None:
    a.insert(bisect_right(a, x), x)


def fromiter(iterable: Any, /, dtype: Any, count: int = -1) -> Any:
    items = list(iterable)
    if len(items) < count:
        raise ValueError("fromiter: the iterator is too short")
    return np.array(items if count < 0 else items[:count], dtype)


def apply_along_axis(function: Function, axis: int, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    lines = np.moveaxis(np.asarray(array), axis, -1)
    flat = np.array([function(line, *args, **kwargs) for line in lines.reshape(-1, lines.shape[-1])])
    start, whole = axis % lines.ndim, flat.reshape(lines.shape[:-1] + flat.shape[1:])
    made = range(lines.ndim - 1, whole.ndim)
    return whole.transpose([*range(start), *made, *range(start, lines.ndim - 1)])


def elementwise(function: Function, dtype: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What `np.vectorize` and Numba's `vectorize` make."""
    arrays = [np.asarray(x) for x in (*args, *kwargs.values())]
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    flat = [np.broadcast_to(x, shape).ravel() for x in arrays]
    results = [
        function(*row[: len(args)], **dict(zip(kwargs, row[len(args) :], strict=True)))
        for row in zip(*flat, strict=True)
    ]
    return np.array(results, dtype).reshape(shape)[()]


WRITTEN: dict[Any, Function] = {
    heapq.heapify: heapify,
    heapq.heappop: heappop,
    heapq.heappush: heappush,
    heapq.heapreplace: heapreplace,
    bisect.bisect_left: bisect_left,
    bisect.bisect_right: bisect_right,
    bisect.insort: insort,
    np.fromiter: fromiter,
}
