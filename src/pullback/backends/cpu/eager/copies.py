"""Copies between views. NumPy's take several times as long where the rows are short, and use one thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from pullback.backends.cpu import _runtime
from pullback.backends.cpu.eager.tasks import Kernel, Task
from pullback.core.types import Value

_AXES = 5  # the last two are loops, and the others number the planes
_FIELDS = 3 + 3 * _AXES  # of a copy: the two addresses, how many planes, and each axis's length and two strides
_CHUNK = 1 << 14  # elements
_LONG_ROW = 256  # contiguous elements, which NumPy copies with vectors


@functools.cache
def _kernel(itemsize: int) -> Kernel:
    f, kind = Task(), f"i{8 * itemsize}"
    (chunks, count), (table,) = f.arguments("i64", 2), f.arguments("ptr", 1)
    with f.each(0, count * _FIELDS, _FIELDS) as first:
        ends = [f.entry(table, "i64", first + n, "ptr") for n in range(2)]
        planes, *axes = (f.entry(table, "i64", first + n) for n in range(2, _FIELDS))
        *outer, (rows, *row_strides), (columns, *strides) = (axes[n : n + 3] for n in range(0, len(axes), 3))
        start, stop = (f.binary("udiv", (f.chunk + n) * planes, chunks) for n in range(2))
        with f.each(start, stop) as plane:
            for length, *steps in reversed(outer):
                plane, index = f.divided(plane, length)
                ends = [f.offset(end, "i8", index * step) for end, step in zip(ends, steps, strict=True)]
            with f.each(0, rows) as row:
                ends = [f.pinned(f.offset(end, "i8", row * step)) for end, step in zip(ends, row_strides, strict=True)]
                with f.each(0, columns) as column:
                    target, source = (f.offset(end, "i8", column * n) for end, n in zip(ends, strides, strict=True))
                    f.store(target, f.load(source, kind))
    return f.compiled()


def _fields(target: Value, source: Value) -> list[int] | None:
    """None if the copy is left to NumPy."""
    if source.size < _CHUNK:
        return None
    axes = [(1, 0, 0)] * _AXES
    for length, written, read in zip(target.shape, target.strides, source.strides, strict=True):
        if length != 1:
            merged = axes.pop()[0] if axes[-1][1:] == (length * written, length * read) else 1
            axes.append((merged * length, written, read))
    lengths = [length for length, _, _ in axes[-_AXES:]]
    if math.prod(lengths) < source.size or (lengths[-1] >= _LONG_ROW and axes[-1][1:] == (source.itemsize,) * 2):
        return None
    return [
        target.ctypes.data,
        source.ctypes.data,
        math.prod(lengths[:-2]),
        *(n for axis in axes[-_AXES:] for n in axis),
    ]


def copy(targets: Sequence[Value], sources: Sequence[Value]) -> None:
    """A chunk has a share of every copy, so that views of one array find it in the cache."""
    table, size = [], 0
    for target, source in zip(targets, sources, strict=True):
        if source.itemsize == sources[0].itemsize and (fields := _fields(target, source)):
            table.append(fields)
            size += source.size
        else:
            target[...] = source
    if table:
        _kernel(sources[0].itemsize)(size // _CHUNK, size // _CHUNK, len(table), np.array(table, np.int64))


def row_major(*values: Value) -> list[Value]:
    results = [np.asarray(x) if x.flags.c_contiguous else _runtime.empty(x.shape, x.dtype) for x in values]
    if others := [n for n, x in enumerate(values) if not x.flags.c_contiguous]:
        copy([results[n] for n in others], [values[n] for n in others])
    return results
