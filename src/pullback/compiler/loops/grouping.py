"""Finds the statements that can share one loop.

They can if, for every buffer that one of them writes, iteration i of each touches only the same slice:
all their accesses have the same `Slice`. A counted loop joins whole if every statement inside it does, and `Lanes` join
by their own axis.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from pullback.compiler.ir import Access, Assign, Axis, Buffer, Index, Lanes, Repeat, Statement, walk

MAX_ACCUMULATOR = 1 << 15  # elements; a larger one is not worth keeping in every thread
MAX_MEMBERS = 400
_REPEATED_WORK = 200  # of a loop's statements that are the same in every iteration
_MIN_ITERATIONS = 32  # a user's loop is moved inside a loop of at least so many independent iterations

Locals = Callable[[Sequence[Assign]], Collection[Buffer]]  # finds the buffers that only these statements use


class Slice(NamedTuple):
    """Iteration i touches position `start + step * i` of this dimension."""

    dimension: int
    start: int
    step: int


def slice_of(access: Access, axis: Axis) -> Slice | None:
    for dimension, index in enumerate(access.indices):
        if len(index.terms) == 1 and index.terms[0][0] is axis:
            return Slice(dimension, index.constant, index.terms[0][1])
    return None


def mentions(indices: Sequence[Index], axis: Axis) -> bool:
    return axis in [term for index in indices for term, _ in index.terms]


def reduces(statement: Assign, axis: Axis) -> bool:
    """Whether every iteration combines into the same elements, in any order."""
    target = statement.target
    return bool(statement.combine) and not (target.computed or statement.rereads or mentions(target.indices, axis))


def independent(statement: Assign, axis: Axis) -> bool:
    written = slice_of(statement.target, axis)
    own = (load for load in statement.loads if load.buffer is statement.target.buffer)
    return written is not None and all(slice_of(load, axis) == written for load in own)


def accumulator_size(statement: Assign) -> int:
    return math.prod(axis.length for axis in statement.result_axes)


def leaves(statement: Statement, moves: Callable[[Repeat], bool]) -> list[Assign]:
    """The assignments in a statement that could join a group; none if it cannot."""
    inner = list(walk([statement]))
    movable = all(isinstance(s, Assign) or (isinstance(s, Repeat) and moves(s)) for s in inner)
    joins = isinstance(statement, Lanes) or (movable and len(inner) <= MAX_MEMBERS)
    return [s for s in inner if isinstance(s, Assign)] if joins else []


def _sums_each_trip_apart(statement: Assign, loops: Sequence[Repeat]) -> bool:
    """Whether a reduction starts afresh, or goes into other elements, on each trip of one of these loops.

    Such a loop cannot move inside the loop that it reduces over, whose partial sums are merged only once, at its end.
    """
    return any(statement.starts or mentions(statement.target.indices, loop.counter) for loop in loops)


class Group:
    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.members = 0  # bits, as are the next two
        self.before = self.after = 0  # what the members depend on, and what depends on them
        self.axes: dict[Assign, Axis] = {}
        self.statements: set[Statement] = set()  # the members, and those inside them
        self.slices: dict[Buffer, Slice | None] = {}  # None where the accesses disagree or ignore the loop
        self.written: set[Buffer] = set()
        self.totals: set[Buffer] = set()  # those that members only add to
        self.repeated: list[Buffer] = []  # those that every iteration computes for itself, though no index says so

    def admit_lanes(self, lanes: Lanes) -> bool:
        inner = list(walk(lanes.body))
        targets = [statement.target for statement in inner if isinstance(statement, Assign)]
        stored = {target.buffer: slice_of(target, lanes.axis) for target in targets}
        slices: dict[Buffer, Slice | None] = {}
        for access in (*targets, *(load for statement in inner for load in statement.loads)):
            buffer, own = access.buffer, slice_of(access, lanes.axis)
            slices[buffer] = own if own == slices.get(buffer, self.slices.get(buffer, own)) else None
            if slices[buffer] is None and (buffer in self.written or stored.get(buffer)):
                return False
        self.slices |= slices
        self.written.update(stored)
        self.repeated += [buffer for buffer, part in stored.items() if part is None]
        return True

    def admit(
        self,
        statements: Sequence[Assign],
        loops: Sequence[Repeat],
        local: Collection[Buffer] | None,
        seed: tuple[Assign, Axis] | None = None,
    ) -> bool:
        """Adds all of the statements or none. Each takes the axis that lines up with a buffer of the group.

        For the statements of a loop, `loops` has it and those inside it, and `local` the buffers that only they use.
        """
        counts = [load.buffer for loop in loops for load in loop.loads]
        axes: dict[Assign, Axis] = {}
        slices: dict[Buffer, Slice | None] = {}
        written: set[Buffer] = set()
        totals: set[Buffer] = set()
        waiting = list(statements)
        while waiting:
            for statement in waiting:
                axis = seed[1] if seed and statement is seed[0] else self._aligned(statement, slices, written)
                if axis:
                    break
            else:
                break
            waiting.remove(statement)
            axes[statement] = axis
            summing = reduces(statement, axis) and not _sums_each_trip_apart(statement, loops)
            if not (independent(statement, axis) or (summing and accumulator_size(statement) <= MAX_ACCUMULATOR)):
                return False
            for access in statement.accesses:
                buffer, own = access.buffer, slice_of(access, axis)
                seen = buffer in slices or buffer in self.slices
                if access is statement.target:
                    written.add(buffer)
                    only_adds = summing and statement.combine == "add" and not statement.starts
                    if only_adds and (not seen or buffer in totals or buffer in self.totals):
                        totals.add(buffer)
                        seen = False
                if seen and (own is None or own != slices.get(buffer, self.slices.get(buffer))):
                    own = None
                    if buffer in written or buffer in self.written:
                        return False
                slices[buffer] = own
        repeated = {statement.target.buffer: None for statement in waiting}
        read = {load.buffer: None for statement in waiting for load in statement.loads} | dict.fromkeys(counts)
        if waiting or counts:
            cheap = sum(s.work for s in waiting) <= _REPEATED_WORK and not any(s.combine for s in waiting)
            apart = written.isdisjoint(read | repeated) and self.written.isdisjoint(read)
            if not (axes and cheap and apart and all(buffer in (local or ()) for buffer in repeated)):
                return False
        self.repeated += repeated
        self.totals |= totals
        self.axes |= axes
        self.slices |= slices | read | repeated
        self.written |= written
        return True

    def _aligned(self, statement: Assign, slices: dict[Buffer, Slice | None], written: set[Buffer]) -> Axis | None:
        def binding(access: Access) -> bool:
            return access is statement.target or access.buffer in self.written or access.buffer in written

        for access in sorted(statement.accesses, key=binding, reverse=True):
            if wanted := slices.get(access.buffer, self.slices.get(access.buffer)):
                for axis in statement.axes:
                    if axis.extent == self.extent and slice_of(access, axis) == wanted:
                        return axis
        return None


def bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Graph:
    """The order that a block's statements must keep. Sets of statements are bit masks."""

    def __init__(self, block: Sequence[Statement], local: Locals, moves: Callable[[Repeat], bool]) -> None:
        """`moves` says which loops may join a group."""
        self._block, self.leaves = block, [leaves(statement, moves) for statement in block]
        self._local = [local(own) if isinstance(s, Repeat) else None for s, own in zip(block, self.leaves, strict=True)]
        self.needs: list[set[int]] = []
        self.before = [0] * len(block)
        self.after = [0] * len(block)
        self.users: dict[Buffer, list[int]] = {}
        self.taken = 0
        self.crowded = 0  # those of a full group that had too many buffers, which is not worth growing again
        writer: dict[Buffer, int] = {}
        readers: dict[Buffer, list[int]] = {}
        for position, statement in enumerate(block):
            inner = list(walk([statement]))
            touched = dict.fromkeys(access.buffer for s in inner for access in s.accesses)
            stored = {access.buffer for s in inner for access in s.stores}
            self.needs.append({writer[buffer] for buffer in touched if buffer in writer})
            for buffer in touched:
                self.users.setdefault(buffer, []).append(position)
                if buffer in stored:
                    self.needs[position].update(readers.pop(buffer, ()))
                    writer[buffer] = position
                else:
                    readers.setdefault(buffer, []).append(position)
            for earlier in self.needs[position]:
                self.before[position] |= self.before[earlier] | 1 << earlier
        for position in reversed(range(len(block))):
            for earlier in self.needs[position]:
                self.after[earlier] |= self.after[position] | 1 << position

    def grow(self, position: int, seed: Assign | None, axis: Axis, most: int = MAX_MEMBERS) -> Group | None:
        """As many statements as can share a loop over that axis of `seed`, a leaf of the statement at `position`.

        `Lanes` need no seed.
        """
        group = Group(axis.length)
        if not self._joins(group, position, (seed, axis) if seed else None):
            return None
        fresh = [position]
        while fresh and len(group.axes) < most:
            buffers = {a.buffer for member in fresh for leaf in self.leaves[member] for a in leaf.accesses}
            near = {user for buffer in buffers for user in self.users[buffer]}
            free = (n for n in near if not (self.taken | group.members) >> n & 1)
            candidates = sorted(free, key=lambda n: abs(n - position))
            fresh = [n for n in candidates if len(group.axes) < most and self._joins(group, n)]
        return group

    def _joins(self, group: Group, position: int, seed: tuple[Assign, Axis] | None = None) -> bool:
        before, after = group.before | self.before[position], group.after | self.after[position]
        members = group.members | 1 << position
        if before & after & ~members:  # something outside would have to run in between
            return False
        statement, local = self._block[position], self._local[position]
        inner = list(walk([statement])) if self.leaves[position] else [statement]
        loops = [s for s in inner if isinstance(s, Repeat)]
        if isinstance(statement, Lanes):
            admitted = statement.axis.extent == group.extent and group.admit_lanes(statement)
        else:
            enough = bool(self.leaves[position]) and (local is None or group.extent >= _MIN_ITERATIONS)
            admitted = enough and group.admit(self.leaves[position], loops, local, seed)
        if admitted:
            group.members, group.before, group.after = members, before, after
            group.statements.update(inner)
        return admitted

    def take(self, group: Group) -> None:
        """From now on the members are one statement."""
        self.taken |= group.members
        for later in bits(group.after & ~group.members):
            self.before[later] |= group.before | group.members
        for earlier in bits(group.before & ~group.members):
            self.after[earlier] |= group.after | group.members

    def order(self, groups: Sequence[Group]) -> list[int]:
        """A valid order, close to the original one, in which a group stands as its first member."""
        leader = list(range(len(self.needs)))
        for group in groups:
            members = list(bits(group.members))
            for member in members:
                leader[member] = members[0]
        needs: dict[int, set[int]] = {n: set() for n in leader}
        needed_by: dict[int, set[int]] = {n: set() for n in leader}
        for position, earlier in enumerate(self.needs):
            for other in {leader[n] for n in earlier} - {leader[position]}:
                needs[leader[position]].add(other)
                needed_by[other].add(leader[position])
        ready, ordered = sorted(n for n in needs if not needs[n]), []
        while ready:
            ordered.append(heapq.heappop(ready))
            for later in needed_by[ordered[-1]]:
                needs[later].remove(ordered[-1])
                if not needs[later]:
                    heapq.heappush(ready, later)
        assert len(ordered) == len(needs)
        return ordered
