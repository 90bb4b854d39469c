"""Which axes are unrolled, which go outermost, and which loops are vectorised or shared among threads.

Chunks and widths depend only on the program and the machine, never on the number of threads, and partial
results are combined in a fixed order: that is why every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback.compiler.ir import Assign, Axis, Buffer, For, Machine, Repeat, Statement, users_of
from pullback.compiler.loops.grouping import MAX_ACCUMULATOR, accumulator_size, independent, mentions, reduces
from pullback.compiler.loops.reductions import cleared, divert
from pullback.compiler.loops.vectorise import UNROLLED, choose_width

PARALLEL_WORK = 800_000  # simple operations; less is done sooner than another thread can help
CHUNK_WORK = 100_000
_IN_REGISTERS = 4  # elements of a reduction's result that are kept out of memory until its loop ends
_CACHED_BYTES = 128 * 1024  # a matrix up to this size can be walked by columns
_LONG = 8  # a shorter axis is not worth a loop of its own if there is another
_FAR = 64  # unless its positions are so many elements apart, and have as many each


class Nesting(NamedTuple):
    """What the loops around a block have used up."""

    width: int = 1
    parallel: bool = False

    @property
    def vector(self) -> bool:
        return self.width > 1


Fuse = Callable[[Sequence[Statement], Nesting], list[Statement]]


def unrolls(statement: Assign, nesting: Nesting) -> bool:
    """Small arrays become scalars, which stay in registers."""
    size = statement.size
    if nesting.vector:
        return size == 1 or (size <= UNROLLED and statement.work <= 2000)
    return size <= 3 or (size <= 48 and statement.work <= 400 and all(axis.length < _LONG for axis in statement.axes))


def _stride(statement: Assign, axis: Axis) -> int:
    """The step that `axis` takes through the largest buffer that it moves in, preferring those that stay in memory."""
    moving = [access for access in statement.accesses if mentions(access.indices, axis)]
    if not moving:
        return 0
    access = max(moving, key=lambda a: (a.buffer.size, a.buffer.role != "temporary"))
    return abs(access.stride([axis]))


def outer_axes(statement: Assign, nesting: Nesting) -> list[Axis]:
    """The axes that suit the next loop around a statement, likeliest first."""
    ordered = [axis for axis in statement.axes if not (independent(statement, axis) or reduces(statement, axis))]
    crowded = accumulator_size(statement) > MAX_ACCUMULATOR

    def rank(axis: Axis) -> tuple[bool, ...]:
        return (
            not (crowded and reduces(statement, axis)),
            axis.length >= _LONG,
            nesting.vector or _stride(statement, axis) != 1,
        )

    axes = [axis for axis in statement.axes if axis not in ordered[1:]]
    best = max(map(rank, axes))

    def preference(axis: Axis) -> tuple[bool, int]:
        return nesting.vector and reduces(statement, axis), -(_stride(statement, axis) or 1 << 60)

    choices = sorted((axis for axis in axes if rank(axis) == best), key=preference)[:3]
    # With its one contiguous result axis outermost, a small reduction keeps its sums in registers.
    kept = [axis for axis in axes if not reduces(statement, axis)]
    cached = statement.size * statement.target.buffer.dtype.itemsize <= _CACHED_BYTES
    if cached and len(kept) == 1 and kept[0] not in (*choices, *ordered) and kept[0].length >= _LONG:
        return [*kept, *choices]
    return choices


def short_axis(statement: Assign, nesting: Nesting) -> Axis | None:
    """Within a thread's task, an axis that is too short for `outer_axes`, but has much to do at each position."""
    if nesting.parallel and not nesting.vector:
        for axis in statement.axes:
            if axis.length < _LONG and _stride(statement, axis) >= _FAR <= statement.size // axis.length:
                return axis
    return None


def shares_nothing(statement: Assign, axis: Axis) -> bool:
    """Whether the positions of the axis have only single numbers in common, so that mixing them gains nothing."""
    others = [other for other in statement.axes if other is not axis]
    common = (access for access in statement.accesses if not mentions(access.indices, axis))
    return not any(access.computed or mentions(access.indices, other) for access in common for other in others)


def _chunk_size(loop: For, width: int, sums: Sequence[Assign]) -> int:
    """The iterations per task, or 0 if one thread should do them all."""
    shared = users_of(loop.body).keys() - loop.private
    moved = sum(min(buffer.bytes, loop.work) for buffer in shared if buffer.bytes > _CACHED_BYTES)
    work = loop.work + moved  # a byte from beyond this core's caches costs about as much as an operation
    overhead = 50 * width * sum(map(accumulator_size, sums))
    chunks = min(work // max(CHUNK_WORK, overhead), max(64, loop.extent >> 16), loop.extent // width)
    return loop.extent // chunks // width * width if work >= PARALLEL_WORK and chunks > 1 else 0


def arrange(
    loop: For, sums: Sequence[Assign], ordered: bool, nesting: Nesting, machine: Machine, fuse: Fuse
) -> list[Statement]:
    """The statements that replace a loop whose body is not yet fused. The `sums` reduce over its axis."""
    width = 1 if ordered or nesting.vector else choose_width(loop, sums, machine)
    size = 0 if ordered or nesting.vector or nesting.parallel else _chunk_size(loop, width, sums)
    around = nesting._replace(parallel=nesting.parallel or size > 0)
    before: list[Statement] = []
    after: list[Statement] = []
    merges: list[Statement] = []
    private: list[Buffer] = []
    if size:
        chunk = Axis(loop.extent // size)
        loop.part = chunk, size, chunk.length
        for statement in sums:
            merges.append(divert(statement, [chunk, *statement.result_axes]))
            statement.starts = True
    if width > 1:
        loop.slot = Axis(width)
        for buffer in loop.private:
            buffer.width = width
    for statement in sums:
        buffer, kept = statement.target.buffer, statement.result_axes
        if loop.slot is None:
            if accumulator_size(statement) <= _IN_REGISTERS < buffer.size // buffer.width:
                merge = divert(statement, kept)
                statement.target.buffer.width, statement.starts = nesting.width, True
                private.append(statement.target.buffer)
                after += fuse([merge], around)
            if statement.starts:
                before += fuse([cleared(statement, kept)], around)
                statement.starts = False
            continue
        merge = divert(statement, [*kept, loop.slot])
        private.append(statement.target.buffer)
        for one, block in ((cleared(statement, [*kept, loop.slot]), before), (merge, after)):
            across = one.axes.pop()
            block.append(For([across], width, fuse([one], around._replace(width=width)), slot=Axis(width)))
    loop.body = fuse(loop.body, around._replace(width=nesting.width * width))
    if not size:
        return [For([], 1, [*before, loop, *after], private)] if private else [*before, loop]
    tasks = For([chunk], chunk.length, [*before, loop, *after], private, parallel=True)
    return [tasks, *fuse(merges, nesting)]


class Policy(NamedTuple):
    """The choices that fusion leaves to the target."""

    unrolls: Callable[[Assign, Nesting], bool]
    outer_axes: Callable[[Assign, Nesting], list[Axis]]
    arrange: Callable[[For, Sequence[Assign], bool, Nesting, Machine, Fuse], list[Statement]]
    moves: Callable[[Repeat], bool]  # whether a user's loop may go inside a loop over independent iterations
    short_axis: Callable[[Assign, Nesting], Axis | None] = lambda statement, nesting: None


VECTOR_UNITS = Policy(unrolls, outer_axes, arrange, lambda loop: loop.trips.op == "constant", short_axis)
