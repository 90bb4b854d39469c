"""Whether a loop should be vectorised, or left for a loop further in, and how many iterations then run at once.

A price is a number of simple vector operations: a statement's own `cost`, plus what its loads and stores take beyond
one instruction each. `choose_width` compares the price of vectorising this loop with that of the best loop further in.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from pullback.compiler.ir import Access, Assign, Axis, Buffer, For, Machine, Repeat, indices_in, subexpressions, walk
from pullback.compiler.loops.grouping import accumulator_size, independent, mentions, reduces
from pullback.core.types import is_float

INTERLEAVED = 4  # up to this step from slot to slot, whole vectors are moved and their slots sorted
UNROLLED = 32  # points of a statement that are written out inside a vector loop
FIRST_CACHE_BYTES = 32 * 1024
_SLOT_BYTES = 4  # at least: narrower numbers are widened in registers
_SHORTEST_AXIS = 4  # that is worth a vector
_RUN = 64  # elements that are never unrolled
_BLOCK = 8  # neighbouring elements of each slot that are moved together, at most

# Prices.
_SPILL = 2  # for a vector that is kept in a buffer too large for the first cache
_SORT = 2  # for each whole vector that an interleaved access moves
_GATHER = 2.5  # for each slot that is moved on its own
_TRANSPOSE = 3  # for each slot of a block, which the elements in the block share
_MERGE = 12  # to combine the slots of a vector
_START = 1  # to enter a loop
_WRITE, _MANY_MOVES = 4, 1000  # once, for compiling each instruction beyond so many that only moves slots

# Several vectors at once hide the latency of a body, but those of a long one would only spill registers.
_TINY_WORK, _SHORT_WORK, _LONG_WORK = 12, 80, 250  # up to which it gets 4 vectors, 4 if it is chained, and 2
_OVERLAP = 1 / 8  # the share of iterations that the last vectors may repeat,
_CHAINED_OVERLAP = 1 / 2  # and that for a tiny chained body, which mostly waits


def power_of_two_below(n: int) -> int:
    return 1 << (n.bit_length() - 1)


def step(access: Access, axes: Collection[Axis]) -> int | None:
    """How far an access moves in memory when the axes advance by one; None if that depends on data."""
    computed = access.computed
    if computed and any(mentions(indices_in(e), axis) for e in subexpressions(*computed) for axis in axes):
        return None
    return access.stride(axes)


def _rounded_up(extent: int, width: int) -> int:
    return extent + -extent % width


def _run_length(statement: Assign, axis: Axis, shortest: int = _BLOCK) -> int:
    """Its length or, if they make one long loop together, that with the axes around it that it continues in memory."""
    if not shortest <= axis.length <= UNROLLED or statement.size < _RUN or any(load.bounds for load in statement.loads):
        return axis.length
    length, steps = axis.length, [(access, access.stride([axis])) for access in statement.accesses]
    for outer in reversed(statement.axes):
        if outer is not axis and all(access.stride([outer]) == n * length for access, n in steps):
            length *= outer.length
    return length if length >= _RUN else axis.length


def _access_price(access: Access, statement: Assign, axes: Collection[Axis], width: int) -> float:
    """For one vector, whose slots are neighbouring positions of `axes`."""
    distance = step(access, axes)
    if distance in (-1, 0, 1):
        return 0
    if distance and 0 < distance <= min(INTERLEAVED, width // 2) and not access.bounds:
        return _SORT * distance
    unrolled = (axis for axis in statement.axes if axis not in axes and axis.length <= UNROLLED)
    along = next((axis for axis in unrolled if step(access, [axis]) == 1), None)
    neighbours = _run_length(statement, along) if along else 1
    one_by_one = access.bounds or (access is statement.target and (statement.combine or distance is None))
    return (
        _GATHER * width
        if one_by_one or not 1 < neighbours <= UNROLLED
        else _TRANSPOSE * width / min(neighbours, _BLOCK)
    )


def _price(statement: Assign, axes: Collection[Axis], width: int, private: Collection[Buffer] = ()) -> float:
    """For one point, with `width` positions of `axes` at once. Each element of a `private` buffer is then a vector."""
    total: float = statement.cost
    for access in statement.accesses:
        if access.buffer not in private:
            total += _access_price(access, statement, axes, width)
        elif access.buffer.bytes * width > FIRST_CACHE_BYTES:
            total += _SPILL
    return total / width


def _price_further_in(statement: Assign, native: int, shortest: int) -> float:
    """For one point, with the best of its own axes vectorised, or none. Axes below `shortest` do not merge."""
    prices = [float(statement.cost)]
    for axis in statement.axes:
        summing = reduces(statement, axis)
        if (summing or independent(statement, axis)) and (
            length := _run_length(statement, axis, shortest)
        ) >= _SHORTEST_AXIS:
            width = min(native, power_of_two_below(length))
            points = _price(statement, [axis], width) * _rounded_up(length, width)
            prices.append((points + _MERGE * summing + _START) / length)
    return min(prices)


def _price_here(loop: For, statements: Sequence[Assign], sums: Sequence[Assign], width: int, machine: Machine) -> float:
    """For the whole loop, vectorised. Each element of the result of one of its `sums` is then a vector."""
    axes, private = set(loop.axes), set(loop.private)
    total = sum(s.size * _price(s, axes, width, private) for s in statements) * _rounded_up(loop.extent, width)
    for statement in sums:
        size = accumulator_size(statement)
        spills = size * machine.vector_bytes > FIRST_CACHE_BYTES
        total += _MERGE * size + _SPILL * spills * statement.size * loop.extent / width
    return total


def _transposes_matrices(loop: For, statement: Assign) -> bool:
    """Whether each slot reads or writes a matrix of its own, far from those of the others."""
    shared = (access for access in statement.accesses if access.buffer not in loop.private)
    is_matrix = len(statement.axes) > 1 and statement.size > UNROLLED
    return is_matrix and any(access.stride(loop.axes) > UNROLLED for access in shared)


def _moves(loop: For, statements: Sequence[Assign], width: int) -> float:
    """About how many instructions are written for the accesses whose slots lie a fixed distance apart."""
    axes, private = set(loop.axes), set(loop.private)
    return sum(
        _access_price(access, s, axes, width) * (s.size if s.size <= UNROLLED else 1)
        for s in statements
        for access in s.accesses
        if access.buffer not in private and not access.computed
    )


def _vectors_at_once(loop: For, statements: Sequence[Assign], native: int) -> int:
    """A body is chained if it holds a loop whose every step waits for the one before."""
    if any(_transposes_matrices(loop, statement) for statement in statements):
        return 1  # more would only lengthen the code
    work = sum(s.work if s.size <= UNROLLED else s.cost for s in statements)
    chained = any(isinstance(s, Repeat) for s in loop.body) or any(s.combine and s.size > UNROLLED for s in statements)
    vectors = 4 if work <= (_SHORT_WORK if chained else _TINY_WORK) else 2 if work <= _LONG_WORK else 1
    overlap = loop.extent * (_CHAINED_OVERLAP if chained and work <= _TINY_WORK else _OVERLAP)
    while vectors > 1 and -loop.extent % (native * vectors) > overlap:
        vectors //= 2
    crowded = sum(buffer.bytes for buffer in set(loop.private)) * native * vectors > FIRST_CACHE_BYTES
    return min(vectors, 2) if crowded else vectors


def native_width(statements: Sequence[Assign], machine: Machine) -> int:
    """The width of one register."""
    floats = [e.dtype.itemsize for s in statements for e in s.expressions if is_float(e.dtype)]
    sizes = floats or [s.target.buffer.dtype.itemsize for s in statements]
    return machine.vector_bytes // max(_SLOT_BYTES, *sizes)


def choose_width(loop: For, sums: Sequence[Assign], machine: Machine) -> int:
    """1 if the statements have better axes further in. The `sums` reduce over the loop's axis."""
    statements = [s for s in walk(loop.body) if isinstance(s, Assign)]
    native, widest = native_width(statements, machine), power_of_two_below(loop.extent)
    margin = math.inf
    if any(s.axes for s in statements):
        # Statements that share a loop over a short axis mostly keep it apart, unless each is one run of elements.
        flat = all(s.axes and _run_length(s, s.axes[-1], 1) == s.size for s in statements)
        further_in = loop.extent * sum(s.size * _price_further_in(s, native, 1 if flat else _BLOCK) for s in statements)
        margin = further_in - _price_here(loop, statements, sums, min(native, widest), machine)
    if margin <= 0 or margin <= _WRITE * ((moves := _moves(loop, statements, min(native, widest))) - _MANY_MOVES):
        return 1
    return min(native * (1 if moves > _LONG_WORK else _vectors_at_once(loop, statements, native)), widest)
