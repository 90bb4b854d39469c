"""Turns a block of statements into loop nests, outermost loop first.

The heaviest statement picks an axis and gathers all that can share a loop over it. Buffers that only the
group uses shrink to one iteration's slice. The loop's body is then a block like any other, so rows fuse
while they are in cache and elements while they are in registers, by the same rule.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set

from pullback.compiler.ir import (
    Access,
    Assign,
    Axis,
    Buffer,
    Commit,
    For,
    Index,
    Lanes,
    Machine,
    Routine,
    Statement,
    users_of,
    walk,
)
from pullback.compiler.loops.grouping import MAX_MEMBERS, Graph, Group, bits, independent, mentions, reduces, slice_of
from pullback.compiler.loops.schedule import VECTOR_UNITS, Nesting, Policy, shares_nothing

_MAX_STREAMS = 64  # buffers in one loop; more defeat prefetching, and take long to find registers for
_WINDOW = 1000  # statements fused at a time, which keeps compile time linear


class _Fuser:
    def __init__(self, routine: Routine, machine: Machine, policy: Policy) -> None:
        self.machine, self.policy, self.users = machine, policy, users_of(routine.body)

    def block(self, block: Sequence[Statement], nesting: Nesting) -> list[Statement]:
        windows = (block[start : start + _WINDOW] for start in range(0, len(block), _WINDOW))
        return [statement for window in windows for statement in self._window(window, nesting)]

    def _window(self, block: Sequence[Statement], nesting: Nesting) -> list[Statement]:
        groups: dict[int, Group] = {}
        order: Sequence[int] = range(len(block))
        assigns = (s for s in walk(block) if isinstance(s, Assign))
        if any(not self.policy.unrolls(s, nesting) for s in assigns) or any(isinstance(s, Lanes) for s in walk(block)):
            graph = Graph(block, self._local, self.policy.moves)
            for position in sorted(order, key=lambda n: -block[n].work):
                taken = graph.taken >> position & 1
                if not taken and (group := self._best_group(graph, position, block[position], nesting)):
                    graph.take(group)
                    groups[next(bits(group.members))] = group
            order = graph.order(list(groups.values()))
        result: list[Statement] = []
        for position in order:
            if position in groups:
                result += self._loop(groups[position], [block[n] for n in bits(groups[position].members)], nesting)
                continue
            self._enter(block[position], nesting)
            result.append(block[position])
        return result

    def _enter(self, statement: Statement, nesting: Nesting) -> None:
        """Fuses the blocks of a statement that stays as it is."""
        if isinstance(statement, For):
            if statement.scheduled:
                return
            inside = set(walk(statement.body))
            statement.private = [buffer for buffer in users_of(statement.body) if self._only_used_by(inside, buffer)]
            statement.scheduled, nesting = True, nesting._replace(parallel=nesting.parallel or statement.parallel)
        for inner in statement.blocks:
            inner[:] = self.block(inner, nesting)

    def _best_group(self, graph: Graph, position: int, statement: Statement, nesting: Nesting) -> Group | None:
        """Of the axes that suit the statement's largest part, the one whose group keeps the most data out of memory."""
        if isinstance(statement, Lanes):
            return graph.grow(position, None, statement.axis)
        seed = max(graph.leaves[position], key=lambda leaf: leaf.size, default=None)
        if seed is None or self.policy.unrolls(seed, nesting):
            return None
        choices = self.policy.outer_axes(seed, nesting)
        groups = [group for axis in choices if (group := self._grow(graph, position, seed, axis))]
        if groups or seed is not statement:
            best = max(groups, key=lambda group: sum(buffer.bytes for buffer in self._private(group)), default=None)
            return best and (self._rolled(graph, position, seed, best, nesting) or best)
        group = Group(choices[0].length)  # its iterations depend on each other
        group.members, group.before, group.after = 1 << position, graph.before[position], graph.after[position]
        group.axes[seed], group.statements = choices[0], {seed}
        return group

    def _rolled(self, graph: Graph, position: int, seed: Assign, best: Group, nesting: Nesting) -> Group | None:
        """The same statements in a loop over a short axis, if unrolling that would only make the code longer."""
        axis = self.policy.short_axis(seed, nesting)
        if axis is None or axis is best.axes[seed] or not (group := self._grow(graph, position, seed, axis)):
            return None
        same = best.members & ~group.members == 0 and all(isinstance(s, Assign) for s in group.statements)
        return group if same and all(shares_nothing(*pair) for pair in group.axes.items()) else None

    def _grow(self, graph: Graph, position: int, seed: Assign, axis: Axis) -> Group | None:
        if not (graph.crowded >> position & 1):
            group = graph.grow(position, seed, axis)
            if not group or len(group.slices) - len(self._private(group)) <= _MAX_STREAMS:
                return group
            if len(group.axes) >= MAX_MEMBERS:
                graph.crowded |= group.members
        return graph.grow(position, seed, axis, most=_MAX_STREAMS // 2)

    def _only_used_by(self, statements: Set[Statement], buffer: Buffer) -> bool:
        return buffer.role == "temporary" and buffer in self.users and self.users[buffer] <= statements

    def _local(self, statements: Sequence[Assign]) -> set[Buffer]:
        own = set(statements)
        return {buffer for buffer in {s.target.buffer for s in statements} if self._only_used_by(own, buffer)}

    def _private(self, group: Group) -> list[Buffer]:
        return [b for b, part in group.slices.items() if part and self._only_used_by(group.statements, b)]

    def _loop(self, group: Group, members: list[Statement], nesting: Nesting) -> list[Statement]:
        body = [s for member in members for s in (member.body if isinstance(member, Lanes) else [member])]
        loop, axes = For([], group.extent, body, self._private(group)), group.axes
        lanes = [member for member in members if isinstance(member, Lanes)]

        def shrink(statement: Statement, axis: Axis) -> None:
            for access in (access for inner in walk([statement]) for access in inner.accesses):
                if access.buffer in loop.private and (part := slice_of(access, axis)):
                    access.buffer.dropped.add(part.dimension)

        for member in lanes:
            shrink(member, member.axis)
        while True:
            for statement, axis in axes.items():
                statement.axes.remove(axis)
                shrink(statement, axis)
            inner = _adjacent_axes(axes) if group.slices and not any(s.blocks for s in members) else None
            if inner is None:
                break
            loop.zeroed += axes.values()
            loop.extent *= next(iter(inner.values())).length
            axes = inner
        loop.axes = [*axes.values(), *(member.axis for member in lanes)]
        sums = [statement for statement, axis in axes.items() if reduces(statement, axis)]
        ordered = any(not (independent(statement, axis) or statement in sums) for statement, axis in axes.items())
        arranged = self.policy.arrange(loop, sums, ordered, nesting, self.machine, self.block)
        loop.private += group.repeated  # only now, as their elements are no vectors
        return arranged


def _adjacent_axes(outer: dict[Assign, Axis]) -> dict[Assign, Axis] | None:
    """For each statement, the axis that continues its `outer` one in memory, if the two can run as one."""
    inner = {}
    for statement, axis in outer.items():
        following = (_after(access, axis) for access in statement.accesses)
        found = next((a for a in following if a in statement.axes), None)
        if found is None:
            return None
        for access in statement.accesses:
            uses = sum(mentions([index], a) for index in access.indices for a in (axis, found))
            if uses and not (uses == 2 and _after(access, axis) is found):
                return None
        elsewhere = [e.detail for e in statement.expressions if e.op == "index"]
        elsewhere += [index for load in statement.loads for index, _ in load.bounds]
        if mentions(elsewhere, axis) or mentions(elsewhere, found):
            return None
        inner[statement] = found
    return inner if len({axis.extent for axis in inner.values()}) == 1 else None


def _after(access: Access, axis: Axis) -> Axis | None:
    """The axis that spans the dimension after the one that `axis` steps through, leaving aside those of length 1."""
    part, shape = slice_of(access, axis), access.buffer.shape
    if part is None or part.step != 1:
        return None
    following = part.dimension + 1
    while following < len(shape) and shape[following] == 1 and access.indices[following] == Index():
        following += 1
    if following == len(shape):
        return None
    index = access.indices[following]
    term = index.terms[0][0] if index.terms else None
    spans = isinstance(term, Axis) and index == Index.of(term) and term.extent == shape[following]
    return term if spans and isinstance(term, Axis) else None


def fuse(routine: Routine, machine: Machine, policy: Policy = VECTOR_UNITS) -> None:
    fuser = _Fuser(routine, machine, policy)
    phases = itertools.groupby(routine.body, lambda statement: isinstance(statement, Commit))
    routine.body = [statement for _, phase in phases for statement in fuser.block(list(phase), Nesting())]
