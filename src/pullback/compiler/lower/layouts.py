"""Transposes the small operands of a reduction over rows, so that vectors run across the results instead.

In `((x[:, None] - c) ** 2).sum(-1)`, a vector along a row of `c` must have its slots added up for every result. With
`c` transposed, each slot is a result of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from pullback.compiler.ir import Access, Axis, Buffer, Expr, Index, Indices, subexpressions
from pullback.compiler.loops.rewriting import Rewriter
from pullback.compiler.loops.vectorise import INTERLEAVED
from pullback.compiler.lower.tensors import Tensor, Writer, domain

_LONGEST_ROW = 256  # beyond this, adding up the slots is a small part of the work
_FEWEST_RESULTS = 16  # along the last axis
_FEWEST_READS = 16  # of each element that is copied
_LARGEST_COPY = 1 << 20  # bytes


class _Moved(Rewriter):
    """Puts indices in place of axes, and has some loads read other buffers."""

    def __init__(self, indices: dict[Axis, Index], replaced: dict[Access, Access]) -> None:
        super().__init__()
        self._indices, self._replaced = indices, replaced

    def access(self, access: Access) -> Access:
        return super().access(self._replaced.get(access, access))

    def index(self, index: Index) -> Index:
        total = Index(index.constant)
        for term, n in index.terms:
            total = total.plus(
                self.term(term) if isinstance(term, Expr) else self._indices.get(term, Index.of(term)), n
            )
        return total


def _axes_of(access: Access, axes: Sequence[Axis]) -> list[Axis]:
    used = {term for index in access.indices for term, _ in index.terms}
    return [axis for axis in axes if axis in used]


def with_results_in_line(writer: Writer, x: Tensor, reduced: Sequence[int]) -> Tensor:
    """The same values, for a reduction over those axes."""
    rank = len(x.shape)
    if rank < 3 or list(reduced) != [rank - 1] or x.shape[-2] < _FEWEST_RESULTS or not x.type.size:
        return x
    if not INTERLEAVED < x.shape[-1] <= _LONGEST_ROW:
        return x
    axes, at = domain(x.shape)
    *outer, across, along = axes
    element = x.at(at)
    loads: list[Access] = [e.detail for e in subexpressions(element) if e.op == "load"]
    if any(load.computed or load.bounds for load in loads):
        return x
    strided = {load: _axes_of(load, [*outer, along, across]) for load in loads if abs(load.stride([across])) > 1}
    sizes = [math.prod(axis.length for axis in own) for own in strided.values()]
    if not strided or sum(sizes) > min(x.type.size // _FEWEST_READS, _LARGEST_COPY // x.dtype.itemsize):
        return x

    copies = {}
    for load, own in strided.items():
        shape = tuple(axis.length for axis in own)
        copies[load] = Access(Buffer(shape, load.buffer.dtype), tuple(map(Index.of, own)))
        loops, there = domain(shape)
        source = _Moved(dict(zip(own, there, strict=True)), {}).access(load)
        writer.assign(Access(copies[load].buffer, there), source.load(), loops)

    def from_copies(indices: Indices) -> Expr:
        moving = [index for index, length in zip(indices, x.shape, strict=True) if length != 1]
        return _Moved(dict(zip(axes, moving, strict=True)), copies).expr(element)

    return Tensor(x.type, from_copies, x.cost, x.depth)
