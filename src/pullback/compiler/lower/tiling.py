"""The shapes into which a matrix product is cut. `matmul` writes the loops.

Rows, columns and summed terms may each have several labels, which is how a convolution is a product too. Only the
cuts through the summed terms change the order of sums, so only they ignore the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.compiler.ir import Machine
from pullback.compiler.loops.schedule import PARALLEL_WORK
from pullback.compiler.loops.vectorise import FIRST_CACHE_BYTES, power_of_two_below

_SECOND_CACHE_BYTES = 1 << 20
_STRETCH_BYTES = 1536  # of one row
_BLOCK_ROWS, _BLOCK_PANELS = 288, 4  # by panels, so that the block's rows of `a` fit the second cache
_SWEPT_ROWS, _PACKED_VECTORS = 1024, 8192  # by rows, so that the block's panels fill half of it
_FEW_TILES = 4  # so few do not repay a packed block
_STREAMED_ROWS = 48  # up to so many rows of `a`, a product mostly waits for a large `b`
_STREAMS, _STREAM_BYTES = 8, 8192  # the rows of `b` that are then read side by side, and how far
_CHUNK_STRETCHES = 256  # of such short stretches, which keeps the rounding errors of their sum small
_SPLIT_ELEMENTS = 1 << 16  # a larger result gives the threads enough tasks without splitting its sums


def pieces(total: int, largest: int) -> tuple[int, int]:
    """How many equal pieces cover `total`, and their size."""
    count = -(-total // largest)
    return count, -(-total // count)


class Operand(NamedTuple):
    strides: Mapping[int, int]  # by label, in elements
    bytes: int

    @property
    def is_far(self) -> bool:
        """Whether it is too large to be in this core's caches."""
        return self.bytes > _SECOND_CACHE_BYTES


class Tiling:
    """A tile is `height` rows by a panel of `vectors` vectors, and its sums stay in registers.

    A panel is `run` positions of the last column label for each of `group` positions of the one before. A stretch
    is `depth` positions of the summed label `cut` with all of the `inner` ones. A task is a block of tiles and
    panels, for one of `chunks` parts of the stretches.

    For each stretch, a task takes each panel through all its tiles, or if it goes `by_rows`, each tile through all its
    panels. A product that `streams` has few rows, and short stretches, so that it reads `b` once, in order of memory.
    """

    def __init__(
        self,
        a: Operand,
        b: Operand,
        roles: Sequence[Sequence[int]],
        lengths: Mapping[int, int],
        itemsize: int,
        machine: Machine,
        in_task: bool,
    ) -> None:
        """`roles` has the batch, row, column and summed labels, in the order that the result would like.

        A product that is `in_task` already runs on one thread of the pool.
        """
        self.itemsize = itemsize
        self.lengths, self.native = lengths, machine.vector_bytes // itemsize
        self.batch, self.rows, columns, summed = roles
        self._choose_panel(columns, machine)
        tallest = min((machine.registers - self.vectors - 2) // self.vectors, 12 if len(self.rows) == 1 else 9)
        shapes = (pieces(self.count(self.rows), height) for height in range(tallest, 0, -1))
        self.tiles, self.height = min(shapes, key=lambda shape: shape[0] * self._tile_cycles(shape[1]))

        self.parallel = math.prod(map(self.count, roles)) >= 2 * PARALLEL_WORK and not in_task
        self.b_contiguous = b.strides[self.columns[-1]] == 1
        self._cut_terms(a, b, summed)
        self._choose_copies(a, b, in_task)
        self.cycles, self.block_tiles, self.block_panels = self._choose_block(machine.threads if self.parallel else 1)

    def count(self, labels: Sequence[int]) -> int:
        return math.prod(self.lengths[label] for label in labels)

    @property
    def terms(self) -> list[int]:
        return [self.cut, *self.inner]

    def _choose_panel(self, columns: Sequence[int], machine: Machine) -> None:
        usual = machine.registers // 8
        last = columns[-1] if self.lengths[columns[-1]] >= 4 else max(columns, key=self.lengths.__getitem__)
        self.columns = [*(label for label in columns if label != last), last]
        length, self.group = self.lengths[last], 1
        if len(columns) > 1 and 2 * length <= usual * self.native:
            self.group = pieces(self.lengths[self.columns[-2]], usual * self.native // length)[1]
        self.width = min(self.native, power_of_two_below(self.group * length))
        needed = -(-self.group * length // self.width)
        choices = {usual: 1.0, usual - 1: 1.04, usual + 1: 1.04} if usual > 2 else {usual: 1.0}
        self.vectors = min(needed, min(choices, key=lambda n: -(-needed // n) * n * choices[n]))
        if self.group > 1:
            self.vectors = needed
        self.run = min(length, self.vectors * self.width)
        sizes = [*[1] * len(columns), self.group, self.run][-len(columns) :]
        self.panel_sizes = dict(zip(self.columns, sizes, strict=True))
        self.panel_counts = [-(-self.lengths[label] // size) for label, size in self.panel_sizes.items()]
        self.panels = math.prod(self.panel_counts)

    def _is_across(self, a: Operand, summed: int) -> bool:
        """Whether `a` has its rows side by side in memory, and its terms far apart."""
        return [a.strides[label] for label in self.rows] == [1] and abs(a.strides[summed]) >= 64

    def _cut_terms(self, a: Operand, b: Operand, summed: Sequence[int]) -> None:
        rows, columns, terms = map(self.count, (self.rows, self.columns, summed))
        small = self.parallel and rows * columns * self.count(self.batch) <= _SPLIT_ELEMENTS
        chunks = power_of_two_below(min(terms // (2 * max(rows, columns, 128)), 32) or 1) if small else 1
        by_stride = sorted(summed, key=lambda label: -abs(a.strides[label]))
        matrices = len(self.rows) == len(self.columns) == len(summed) == 1
        in_rows = matrices and self.b_contiguous and abs(b.strides[summed[0]]) >= columns
        large = terms * columns * self.itemsize > _SECOND_CACHE_BYTES
        self.streams = in_rows and large and rows <= _STREAMED_ROWS and self.panels > 1
        longest = _STRETCH_BYTES // self.itemsize
        if self.streams:
            longest, chunks = _STREAMS, max(chunks, terms // (_STREAMS * _CHUNK_STRETCHES))
        elif self._is_across(a, by_stride[-1]):  # terms that are a power of two apart compete for few sets of the cache
            longest = min(longest, _SECOND_CACHE_BYTES // math.gcd(a.strides[by_stride[-1]] * self.itemsize, 8192))
        self._choose_stretch(by_stride, longest, chunks)

    def _choose_copies(self, a: Operand, b: Operand, in_task: bool) -> None:
        spacing = b.strides[self.terms[-1]]
        tidy = spacing % self.native == 0 and spacing * self.itemsize <= 1024  # aligned, and spread over the sets
        reused = self.tiles > (8 if tidy else 2) and b.bytes > FIRST_CACHE_BYTES and not self.streams
        sliding = abs(spacing) < self.native  # as in a convolution: a copy would only take more room
        as_packed = in_task and tidy and self.panels == 1  # it is in the cache, and a copy would look the same
        straddles = self.group > 1 and self.run % self.width != 0
        self.packs_b = not self.b_contiguous or straddles or (reused and not sliding and not as_packed)
        reuses_a = self.panels > 1 and self.tiles > 2 and a.bytes > FIRST_CACHE_BYTES and not self.streams
        self.packs_a = reuses_a and self._is_across(a, self.terms[-1])
        repays_block = self.tiles > _FEW_TILES or (b.is_far and self.b_contiguous)  # whose copy is fetched ahead
        self.by_rows = self.packs_a or (len(self.rows) == len(self.columns) == 1 and self.packs_b and repays_block)

    def _choose_stretch(self, summed: list[int], longest: int, chunks: int) -> None:
        at = next(n for n in range(len(summed)) if self.count(summed[n + 1 :]) <= longest)
        self.outer, self.cut, self.inner = summed[:at], summed[at], summed[at + 1 :]
        length, cuts = self.lengths[self.cut], pieces(self.lengths[self.cut], longest // self.count(self.inner))[0]
        if not self.outer:
            cuts += -cuts % chunks
        self.cuts, self.depth = pieces(length, -(-length // cuts))
        self.stretches = self.count(self.outer) * self.cuts
        self.chunks, self.chunk_stretches = pieces(self.stretches, -(-self.stretches // chunks))

    def _tile_cycles(self, height: int) -> float:
        """For one term: multiplying, loading or waiting for the last sum, whichever takes longest, and the loop."""
        return max(height * self.vectors / 2, (height + self.vectors) / 2, 4) + 1.2

    def _choose_block(self, threads: int) -> tuple[float, int, int]:
        """The estimated cycles of the whole product, and the tiles and panels of a task, that make them fewest."""
        terms = self.chunk_stretches * self.depth * self.count(self.inner)
        pack_b = (4 if self.b_contiguous else 8) * self.packs_b
        pack_a = (8 if self.packs_a else 4) / self.native

        def estimate(tiles: int, panels: int) -> tuple[float, int, int]:
            tasks = self.count(self.batch) * self.chunks * -(-self.tiles // tiles) * -(-self.panels // panels)
            multiplying = tiles * panels * self._tile_cycles(self.height)
            per_term = multiplying + panels * self.vectors * pack_b + tiles * self.height * pack_a
            rounds = -(-tasks // threads) + 0.1 * (threads > 1)  # threads never finish together
            return rounds * (per_term * terms + 200), tiles, panels

        def sizes(total: int, largest: int) -> set[int]:
            fewest = pieces(total, largest)[0]
            return {-(-total // count) for count in range(fewest, fewest + 2 * threads + 1)}

        rows, most = _BLOCK_ROWS, _BLOCK_PANELS
        if self.by_rows:
            rows, most = _SWEPT_ROWS, max(1, _PACKED_VECTORS // (self.vectors * self.depth * self.count(self.inner)))
        elif self.streams:
            most = _STREAM_BYTES // (self.vectors * self.width * self.itemsize)
        tiles, panels = sizes(self.tiles, rows // self.height), sizes(self.panels, most)
        return min(estimate(m, n) for m in tiles for n in panels)
