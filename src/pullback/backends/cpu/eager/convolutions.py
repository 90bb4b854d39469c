"""A convolution and its two transposes, without a copy of the windows.

The input is split into its *phases*, one for each remainder by the strides. These and the output all lie on one flat
*grid*, where each tap reads one phase at a fixed distance, under a mask that hides what is out of range. A *term* is a
channel and a tap. Tables give the distances and the masks, so one kernel serves every rank, size, stride and padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.backends.cpu import _runtime, llvm
from pullback.backends.cpu.eager import products
from pullback.backends.cpu.eager.copies import copy, row_major
from pullback.core.types import FLOAT32, FLOAT64, Shape, Value
from pullback.primitives import summation
from pullback.primitives.windows import Convolution

_KEPT_MASKS, _MAX_MASKS = 1 << 16, 1 << 26  # bytes
_CHUNK_PRODUCTS = 1 << 15  # of vectors
_CACHED_VECTORS = 2048  # of the source, which each block of filters reads again
_SUMMED_VECTORS = 256  # for one partial result of the weight


class _Taps(NamedTuple):
    """Some taps that add to the same plane."""

    numbers: Value  # in the weight's row-major order
    distances: Value
    masks: Value  # [vector of the grid, tap, slot], -1 or 0. One more tap at the end marks the plane's own elements

    def terms(self, channels: int, spacing: int) -> Value:
        """For each, its distance and where its mask is. The channels are `spacing` apart."""
        table = np.empty((channels, len(self.numbers), 2), np.int64)
        table[..., 0] = np.arange(channels)[:, None] * spacing + self.distances
        table[..., 1] = np.arange(len(self.numbers)) * self.masks.shape[2]
        return table.reshape(-1, 2)


def _grid(inputs: Shape, outputs: Shape, strides: Shape) -> Shape:
    """The lengths that hold the output, and any phase of the input."""
    return tuple(max(p, -(-n // s)) for p, n, s in zip(outputs, inputs, strides, strict=True))


class _Layout:
    def __init__(self, inputs: Shape, sizes: Shape, outputs: Shape, steps: Sequence[Shape], width: int) -> None:
        """`steps` are the padding, the strides and the dilations."""
        self.inputs, self.outputs, self.strides, self.width = inputs, outputs, steps[1], width
        self.grid = _grid(inputs, outputs, self.strides)
        self.size = math.prod(self.grid)
        self.vectors = -(-self.size // width)
        padding, strides, dilations = map(np.array, steps)
        self.shifts, remainders = np.divmod(np.array(list(np.ndindex(sizes))) * dilations - padding, strides)
        self.phases = sorted(set(map(tuple, remainders.tolist())))
        self.phase_of = np.array([self.phases.index(tuple(r)) for r in remainders.tolist()])
        self.lengths = -((remainders - inputs) // strides)  # of each tap's phase

    def _taps(self, numbers: Value, shifts: Value, planes: Value, sources: Value, targets: Shape) -> _Taps:
        """Each tap reads at its shift in its plane, of which the lengths `sources` hold numbers."""
        masks = np.zeros((len(numbers) + 1, self.vectors * self.width), np.int8)
        starts, stops = np.maximum(-shifts, 0).tolist(), np.clip(sources - shifts, 0, targets).tolist()
        for mask, start, stop in zip(masks, [*starts, [0] * len(targets)], [*stops, targets], strict=True):
            mask[: self.size].reshape(self.grid)[tuple(map(slice, start, stop))] = -1
        distances = planes * self.size + shifts @ [math.prod(self.grid[n + 1 :]) for n in range(len(self.grid))]
        return _Taps(numbers, distances, masks.reshape(len(masks), -1, self.width).swapaxes(0, 1).copy())

    @functools.cached_property
    def forward(self) -> _Taps:
        return self._taps(np.arange(len(self.shifts)), self.shifts, self.phase_of, self.lengths, self.outputs)

    @functools.cached_property
    def backward(self) -> list[_Taps]:
        """For each phase of the input, the taps that reach it from the output."""
        each = [np.flatnonzero(self.phase_of == phase) for phase in range(len(self.phases))]
        return [self._taps(own, -self.shifts[own], 0, self.outputs, self.grid) for own in each]

    def phases_of(self, x: Value) -> list[Value]:
        return [x[(..., *map(slice, phase, self.inputs, self.strides))] for phase in self.phases]

    def on_grid(self, parts: Sequence[Value]) -> Value:
        """As [sample, group, channel, part, *grid]. What the parts do not cover is never read."""
        if len(parts) == 1 and parts[0].shape[3:] == self.grid and parts[0].flags.c_contiguous:
            return parts[0]
        planes: Value = _runtime.empty((*parts[0].shape[:3], len(parts), *self.grid), parts[0].dtype)
        copy([planes[(..., number, *map(slice, part.shape[3:]))] for number, part in enumerate(parts)], parts)
        return planes


_kept_layout = functools.lru_cache(256)(_Layout)


def _correlated(source: Value, weight: Value, taps: _Taps, layout: _Layout, planes: int) -> Value:
    """The sums over the terms, on the grid. The weight is [group, filter, channel, tap]."""
    samples, (groups, filters, channels, _) = len(source), weight.shape
    kernel, (rows, _) = products.correlation(source.dtype, many=filters > 2)
    blocks, terms = -(-filters // rows), taps.terms(channels, planes * layout.size)
    if filters % rows:
        weight = weight[:, np.minimum(np.arange(blocks * rows), filters - 1)]
    (packed,) = row_major(weight.reshape(groups, blocks, rows, channels, -1).transpose(0, 1, 3, 4, 2))
    piece = 4 * max(1, _CACHED_VECTORS // (4 * channels * planes))
    pieces = -(-layout.vectors // piece)
    total, share = samples * groups * pieces, -(-_CHUNK_PRODUCTS // (filters * len(terms) * min(piece, layout.vectors)))
    out = _runtime.empty((samples, groups, filters, *layout.grid), source.dtype)
    sizes = groups, filters, len(terms), layout.size, channels * planes * layout.size, taps.masks[0].size
    kernel(-(-total // share), *sizes, source, terms, taps.masks, share, total, pieces, piece, packed, out)
    return out


def _output(x: Value, weight: Value, layout: _Layout) -> Value:
    source, flat = layout.on_grid(layout.phases_of(x)), weight.reshape(*weight.shape[:3], -1)
    return _correlated(source, flat, layout.forward, layout, len(layout.phases))[(..., *map(slice, layout.outputs))]


def _input(weight: Value, y: Value, layout: _Layout) -> Value:
    source, flat = layout.on_grid([y]), weight.reshape(*weight.shape[:3], -1).swapaxes(1, 2)
    if max(layout.strides) == 1:
        return _correlated(source, flat, layout.backward[0], layout, 1)[(..., *map(slice, layout.inputs))]
    x = _runtime.empty((*y.shape[:2], weight.shape[2], *layout.inputs), y.dtype)
    if len(layout.phases) < math.prod(layout.strides):
        x.fill(0)
    phases = [_correlated(source, flat[..., taps.numbers], taps, layout, 1) for taps in layout.backward]
    targets = layout.phases_of(x)
    copy(targets, [phase[tuple(map(slice, target.shape))] for phase, target in zip(phases, targets, strict=True)])
    return x


def _weight(x: Value, y: Value, layout: _Layout) -> Value:
    (samples, groups, channels), filters, taps = x.shape[:3], y.shape[2], layout.forward
    kernel, (rows, _) = products.inner_products(x.dtype, many=filters > 2)
    spacing, together = len(layout.phases) * layout.size, -(-_SUMMED_VECTORS // layout.vectors)
    terms, pieces = taps.terms(channels, spacing), -(-layout.vectors // _SUMMED_VECTORS)
    partial = _runtime.empty((-(-samples // together) * pieces, groups, filters, len(terms)), x.dtype)
    sizes = groups, filters, len(terms), layout.size, channels * spacing, taps.masks[0].size
    reading = layout.on_grid(layout.phases_of(x)), terms, taps.masks
    cuts = samples, together, pieces, _SUMMED_VECTORS
    kernel(len(partial) * groups * -(-filters // rows), *sizes, *reading, *cuts, layout.on_grid([y]), partial)
    return summation.total(partial, (0,)).reshape(groups, filters, channels, -1)


def convolve(a: Value, b: Value, spec: Convolution) -> Value | None:
    """The primitive's result, or None if this processor or these types are better served by its expansion."""
    if a.dtype not in (FLOAT32, FLOAT64) or llvm.host_target().vector_bytes < 32:  # it needs loads under a mask
        return None
    width = llvm.host_target().vector_bytes // a.itemsize
    lengths = {spec.computes: spec.lengths, **dict(zip(spec.operands, (a.shape[3:], b.shape[3:]), strict=True))}
    inputs, sizes, outputs = lengths["input"], lengths["weight"], lengths["output"]
    grid = math.prod(_grid(inputs, outputs, spec.strides))
    masks = grid * math.prod(sizes)
    if 2 * math.prod(outputs) < max(grid, width) or masks > _MAX_MASKS:
        return None
    make = _kept_layout if masks <= _KEPT_MASKS else _Layout
    layout = make(inputs, sizes, outputs, (spec.padding, spec.strides, spec.dilations), width)
    result = {"input": _input, "weight": _weight, "output": _output}[spec.computes](a, b, layout)
    return row_major(result)[0].reshape(*result.shape[:3], *spec.lengths)
