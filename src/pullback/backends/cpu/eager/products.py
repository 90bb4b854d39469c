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

    def clamped(self, first: Register, count: int, end: Register) -> list[Register]:
        return [self.intrinsic("smin", first + n, end - 1) for n in range(count)]

    def term(self, number: Register) -> tuple[Register, Register]:
        """Its distance, and the position of its mask."""
        return self.entry(self.table, "i64", number * 2), self.entry(self.table, "i64", number * 2 + 1)

    def mask(self, vector: Register, position: Register | None = None) -> Register:
        """A tap's, or by default that of the plane's own elements."""
        masks = self.offset(self.masks, "i8", vector * self.mask_stride)
        return self.load(self.offset(masks, "i8", position or self.mask_stride - self.width), "i8", self.width) < 0

    def tap(self, sample: Register, group: Register, vector: Register, term: tuple[Register, Register]) -> Register:
        start = self.offset(self.source, self.kind, (sample * self.groups + group) * self.group_stride)
        pointer = self.offset(self.offset(start, self.kind, vector * self.width), self.kind, term[0])
        return self.load_where(self.mask(vector, term[1]), pointer, self.kind, self.width)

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
    """Sums weights times taps over the terms. The columns are vectors, of which a chunk has a share in one group."""
    block = ((8, 3) if _has_many_registers() else (4, 2)) if many else (1, 4)
    f = _Products(dtype, block)
    (share, total), (weights, out) = f.arguments("i64", 2), f.arguments("ptr", 2)
    part, group = f.divided(f.chunk, f.groups)
    start, stop = f.part(part, share, total)
    with f.loop(start, stop, f.columns) as first:
        places = [f.divided(number, f.vectors) for number in f.clamped(first, f.columns, stop)]
        with f.each(0, f.blocks) as filters:
            packed = f.offset(weights, f.kind, (group * f.blocks + filters) * f.terms * f.rows)
            f.start_sums()
            with f.each(0, f.terms) as number:
                term, own = f.term(number), f.offset(packed, f.kind, number * f.rows)
                taps = [f.tap(sample, group, vector, term) for sample, vector in places]
                for row in range(f.rows):
                    weight = f.entry(own, f.kind, row)
                    for column, tap in enumerate(taps):
                        f.add_product(row, column, (weight, tap))
            for column, (sample, vector) in enumerate(places):
                inside = f.mask(vector)
                for row, filter in enumerate(f.clamped(filters * f.rows, f.rows, f.filters)):
                    target = f.offset(f.plane(out, sample, group, filter), f.kind, vector * f.width)
                    f.store_where(inside, target, f.sum(row, column))
    return f.compiled(), block


@functools.cache
def inner_products(dtype: DType, many: bool) -> tuple[Kernel, Block]:
    """Sums outputs times taps over the grid. The columns are terms. A chunk has a piece of some samples' planes."""
    block = (4, 5 if _has_many_registers() else 2) if many else (1, 9)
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
                inside = f.mask(vector)
                ys = [f.load_where(inside, f.offset(y, f.kind, vector * f.width), f.kind, f.width) for y in planes]
                for column, term in enumerate(terms):
                    tap = f.tap(sample, group, vector, term)
                    for row, y in enumerate(ys):
                        f.add_product(row, column, (y, tap))
        for (row, filter), (column, number) in itertools.product(enumerate(filters), enumerate(numbers)):
            target = f.offset(partial, f.kind, (result * f.filters + filter) * f.terms + number)
            f.store(target, f.across(Register.__add__, f.sum(row, column)))
    return f.compiled(), block
