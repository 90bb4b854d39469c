"""The two kernels of `convolutions`. Each keeps a block of sums in registers, with a row for each of some filters.

A block that would reach past the last filter, vector or term repeats that one, and stores the same numbers twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from pullback.backends.cpu import llvm
from pullback.backends.cpu.builder import Register
from pullback.backends.cpu.eager.tasks import Kernel, Task
from pullback.backends.cpu.formats import register_kind
from pullback.core.types import DType

Block = tuple[int, int]

_AHEAD = 8  # vectors; the processor does not foresee the reads of so many channels


class _Products(Task):
    def __init__(self, dtype: DType, block: Block) -> None:
        super().__init__()
        self.kind, self.width = register_kind(dtype), llvm.host_target().vector_bytes // dtype.itemsize
        self.rows, self.columns = block
        # `size` is that of the grid. The source's groups, and the masks of two vectors, lie a `stride` apart.
        self.groups, self.filters, self.terms, self.size, self.group_stride, self.mask_stride = self.arguments("i64", 6)
        self.source, self.table, self.masks = self.arguments("ptr", 3)
        self.vectors = self.binary("udiv", self.size + (self.width - 1), self.width)
        self.blocks = self.binary("udiv", self.filters + (self.rows - 1), self.rows)

    def term(self, number: Register) -> tuple[Register, Register]:
        """Its distance, and the position of its mask."""
        return self.entry(self.table, "i64", number * 2), self.entry(self.table, "i64", number * 2 + 1)

    def mask(self, masks: Register, position: Register | None = None) -> Register:
        """A tap's, or by default that of the plane's own elements."""
        return self.load(self.offset(masks, "i8", position or self.mask_stride - self.width), "i8", self.width) < 0

    def place(self, sample: Register, group: Register, vector: Register) -> tuple[Register, Register]:
        """Where a vector of the grid is in the source, and where its masks are."""
        start = (sample * self.groups + group) * self.group_stride + vector * self.width
        masks = self.offset(self.masks, "i8", vector * self.mask_stride)
        return self.pinned(self.offset(self.source, self.kind, start)), self.pinned(masks)

    def tap(self, place: tuple[Register, Register], term: tuple[Register, Register]) -> Register:
        (source, masks), (distance, position) = place, term
        return self.load_where(
            self.mask(masks, position), self.offset(source, self.kind, distance), self.kind, self.width
        )

    def plane(self, array: Register, sample: Register, group: Register, filter: Register) -> Register:
        return self.offset(array, self.kind, ((sample * self.groups + group) * self.filters + filter) * self.size)

    def start_sums(self) -> None:
        places = itertools.product(range(self.rows), range(self.columns))
        self.sums = {place: self.cell(self.constant(self.kind, 0, self.width)) for place in places}

    def sum(self, row: int, column: int) -> Register:
        return self.load(self.sums[row, column], self.kind, self.width)

    def add_product(self, row: int, column: int, factors: Sequence[Register]) -> None:
        self.store(self.sums[row, column], self.intrinsic("fmuladd", *factors, self.sum(row, column)))


def _has_many_registers() -> bool:
    return llvm.host_target().registers >= 32


@functools.cache
def correlation(dtype: DType, many: bool) -> tuple[Kernel, Block]:
    """Sums weights times taps over the terms. The columns are vectors. A chunk has a share of the planes' pieces."""
    block = (8 if _has_many_registers() else 4, 2) if many else (1, 4)
    f = _Products(dtype, block)
    (share, total, pieces, piece_vectors), (weights, out) = f.arguments("i64", 4), f.arguments("ptr", 2)
    with f.loop(*f.part(f.chunk, share, total)) as part, f.each(0, f.blocks) as block_number:
        plane, piece = f.divided(part, pieces)
        sample, group = f.divided(plane, f.groups)
        packed = f.offset(weights, f.kind, (group * f.blocks + block_number) * f.terms * f.rows)
        filters = f.clamped(block_number * f.rows, f.rows, f.filters)
        planes = [f.pinned(f.plane(out, sample, group, filter)) for filter in filters]
        start, stop = f.part(piece, piece_vectors, f.vectors)
        with f.loop(start, stop, f.columns) as first:
            vectors = f.clamped(first, f.columns, stop)
            places = [f.place(sample, group, vector) for vector in vectors]
            f.start_sums()
            with f.loop(f.constant("i64", 0), f.terms) as number:
                term, own = f.term(number), f.offset(packed, f.kind, number * f.rows)
                f.prefetch(f.offset(f.offset(places[0][0], f.kind, term[0]), f.kind, _AHEAD * f.width))
                taps = [f.tap(place, term) for place in places]
                for row in range(f.rows):
                    weight = f.entry(own, f.kind, row)
                    for column, tap in enumerate(taps):
                        f.add_product(row, column, (weight, tap))
            for column, (vector, (_, masks)) in enumerate(zip(vectors, places, strict=True)):
                inside = f.mask(masks)
                for row, y in enumerate(planes):
                    f.store_where(inside, f.offset(y, f.kind, vector * f.width), f.sum(row, column))
    return f.compiled(), block


@functools.cache
def inner_products(dtype: DType, many: bool) -> tuple[Kernel, Block]:
    """Sums outputs times taps over the grid. The columns are terms. A chunk has a piece of some samples' planes."""
    block = (4, 4 if _has_many_registers() else 2) if many else (1, 9)
    f = _Products(dtype, block)
    (samples, together, pieces, piece_vectors), (outputs, partial) = f.arguments("i64", 4), f.arguments("ptr", 2)
    result, block_number = f.divided(f.chunk, f.blocks)
    part, group = f.divided(result, f.groups)
    batch, piece = f.divided(part, pieces)
    filters = f.clamped(block_number * f.rows, f.rows, f.filters)
    with f.each(0, f.terms, f.columns) as first:
        numbers = f.clamped(first, f.columns, f.terms)
        terms = list(map(f.term, numbers))
        f.start_sums()
        with f.loop(*f.part(batch, together, samples)) as sample:
            planes = [f.plane(outputs, sample, group, filter) for filter in filters]
            with f.loop(*f.part(piece, piece_vectors, f.vectors)) as vector:
                place = f.place(sample, group, vector)
                inside = f.mask(place[1])
                ys = [f.load_where(inside, f.offset(y, f.kind, vector * f.width), f.kind, f.width) for y in planes]
                for column, term in enumerate(terms):
                    tap = f.tap(place, term)
                    for row, y in enumerate(ys):
                        f.add_product(row, column, (y, tap))
        for (row, filter), (column, number) in itertools.product(enumerate(filters), enumerate(numbers)):
            target = f.offset(partial, f.kind, (result * f.filters + filter) * f.terms + number)
            f.store(target, f.across(Register.__add__, f.sum(row, column)))
    return f.compiled(), block
