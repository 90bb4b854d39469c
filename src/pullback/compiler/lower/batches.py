"""A loop that treats the members of a batch alike, with one of them in each slot of a vector.

It comes scheduled, so fusion leaves it alone, and the axes of the statements in it are unrolled.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pullback.compiler.ir import Axis, Buffer, For, Index, Indices, Machine, walk
from pullback.compiler.loops.schedule import CHUNK_WORK, PARALLEL_WORK
from pullback.compiler.loops.vectorise import power_of_two_below
from pullback.compiler.lower.tensors import Writer
from pullback.core.types import DType, Shape

_PARALLEL_WORK = 4 * PARALLEL_WORK  # these bodies count many loads and stores that stay in registers


def width_for(members: int, dtype: DType, machine: Machine) -> int:
    return min(machine.vector_bytes // dtype.itemsize, power_of_two_below(members))


class BatchLoop:
    """The slots run along the axis `across` of the batch. `at` is the position of a slot's member."""

    def __init__(self, writer: Writer, batch: Shape, across: int, dtype: DType) -> None:
        self.writer, self.dtype = writer, dtype
        self.width = width_for(batch[across], dtype, writer.machine)
        self._axes, self._across = [Axis(n) for n in batch], across
        self.at: Indices = tuple(Index.of(axis) if axis.length > 1 else Index() for axis in self._axes)
        self._private: list[Buffer] = []

    def scratch(self, shape: Shape, dtype: DType | None = None) -> Buffer:
        """An array of which each member has its own."""
        self._private.append(Buffer(shape, dtype or self.dtype, width=self.width))
        return self._private[-1]

    @contextmanager
    def running(self) -> Iterator[None]:
        """The enclosed code writes the body. It may run twice for a member, so it must not read its results."""
        with self.writer.block([]) as body:
            yield
        axis = self._axes[self._across]
        vectors = For([axis], axis.length, body, self._private, slot=Axis(self.width) if self.width > 1 else None)
        others = [other for other in self._axes if other is not axis and other.length > 1]
        loop = vectors
        for other in reversed(others):
            loop = For([other], other.length, [loop])
        has_threads = any(isinstance(statement, For) and statement.parallel for statement in walk(body))
        if loop.work >= _PARALLEL_WORK and not has_threads:
            step = self.width if loop is vectors else 1
            size = max(1, loop.extent // min(loop.work // CHUNK_WORK, 64) // step) * step
            if (chunk := Axis(loop.extent // size)).length > 1:
                loop.part = chunk, size, chunk.length
                loop = For([chunk], chunk.length, [loop], parallel=True)
        self.writer.statements.append(loop)
