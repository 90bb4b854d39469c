"""Runs a user's counted loop in vectors and on threads, where its trips are independent.

The loops of a nest are taken from the outside in. The first that is long enough is cut into chunks for the threads,
and the innermost is vectorised, unless one around it suits better. Each slot and each chunk has totals of its own,
which are combined in a fixed order. Chunks depend on the loop's length and never on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from pullback.compiler.ir import (
    Access,
    Assign,
    Axis,
    Buffer,
    Expr,
    For,
    Grow,
    If,
    Index,
    Indices,
    Machine,
    Repeat,
    Routine,
    Statement,
    Unhurried,
    Wrapped,
    constant,
    expression,
    users_of,
    walk,
)
from pullback.compiler.loops.checks import Assumer, Either, Unchecker, around, safe_trips
from pullback.compiler.loops.dependence import Dependence, Total
from pullback.compiler.loops.memory import private_buffers
from pullback.compiler.loops.ranges import Inside, Ranges, folded, number, split, value_of
from pullback.compiler.loops.reductions import identity
from pullback.compiler.loops.rewriting import Rewriter
from pullback.compiler.loops.schedule import CHUNK_WORK, PARALLEL_WORK
from pullback.compiler.loops.vectorise import UNROLLED, native_width, power_of_two_below
from pullback.core.types import BOOL, INDEX

_MAX_SIZE = 1200  # expressions in a loop that is compiled more than once
_MAX_SEARCH = 12_000  # in one around a search, whose long trips repay the analysis
_FEWEST_TRIPS = 16  # that are worth vectors
_MAX_LOCAL = 256  # elements that each slot keeps for itself
_STRIDED_PRICE = 4  # of an access whose slots are moved one by one, in simple operations
_TINY_WORK, _SHORT_WORK = 12, 120  # of a trip, up to which four vectors run at once, and two
_CHUNKS = 64  # at most
_MERGE_PRICE = 20  # for each element of a chunk's totals
_PARTIAL_ELEMENTS = 1 << 22  # in the totals of all chunks together


class _Diverter(Rewriter):
    """Sends the accesses of each total to its own buffer, and replaces other buffers by their `copies`."""

    def __init__(self, totals: Sequence[tuple[Total, Buffer]], copies: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self._totals, self._copies = {a: pair for pair in totals for a in pair[0].accesses}, copies

    def access(self, access: Access) -> Access:
        new = super().access(access)
        if access in self._totals:
            total, buffer = self._totals[access]
            return Access(buffer, total.free(new.indices))
        return replace(new, buffer=self._copies.get(new.buffer, new.buffer))


def _size(loop: Repeat) -> int:
    return sum(len(s.expressions) * (s.size if isinstance(s, Assign) else 1) for s in walk([loop]))


def _is_counted(statement: Statement) -> bool:
    return isinstance(statement, Repeat) and statement.trips.dtype != BOOL


def _has_search(inside: Inside) -> bool:
    """Whether it holds a loop that runs while a condition does."""
    return any(isinstance(s, Repeat) and not _is_counted(s) for s in inside.statements)


def _checks(statement: Statement) -> list[Expr]:
    """Those that must fail in the order of the trips."""
    return [e for e in statement.expressions if e.op == "require" and not isinstance(e.detail, Unhurried)]


def _strided(dependence: Dependence) -> int:
    """How many accesses would move their slots one by one."""
    accesses = (a for s in dependence.inside.statements for a in s.accesses if a.buffer not in dependence.local)
    return sum(dependence.step(access) not in (-1, 0, 1) for access in accesses)


class _Scheduler:
    def __init__(self, routine: Routine, machine: Machine) -> None:
        self.machine, self.ranges = machine, Ranges(routine.body)
        self.made: list[Buffer] = []  # the temporaries that this pass has added
        self.threaded = False  # whether the statements in hand run on a thread of the pool
        self.local: dict[Axis, set[Buffer]] = {}  # for each loop's counter, the temporaries that only its body uses
        users = users_of(routine.body)
        for loop in walk(routine.body):
            if isinstance(loop, Repeat):
                own = users_of(loop.body).items()
                self.local[loop.counter] = {b for b, inner in own if b.role == "temporary" and inner == users[b]}

    def block(self, block: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Repeat) and _is_counted(statement):
                result += self._loop(statement)
            elif isinstance(statement, Repeat):
                result.append(replace(statement, body=self.block(statement.body)))
            elif isinstance(statement, If):
                result.append(If(statement.condition, self.block(statement.yes), self.block(statement.no)))
            else:
                result.append(statement)
        return result

    def _buffer(self, like: Buffer) -> Buffer:
        self.made.append(like)
        return like

    def _kept(self, value: Expr, ahead: list[Statement]) -> Expr:
        if value.op == "constant":
            return value
        ahead.append(Assign(target := Access(self._buffer(Buffer((), INDEX)), ()), value, []))
        return target.load()

    def _loop(self, loop: Repeat) -> list[Statement]:
        inner = list(walk(loop.body))
        wraps = any(isinstance(e.detail, Wrapped) or e.op == "remainder" for s in inner for e in s.expressions)
        if wraps or any(access.computed for s in inner for access in s.accesses):
            loop = Unchecker(self.ranges).loop(loop)
        scalar = all(isinstance(s, Assign | Repeat | If | Grow) for s in inner) and _size(loop) <= _MAX_SIZE
        assumer = Assumer(Inside(loop, self.ranges))
        fast = replace(loop, body=assumer.block(loop.body)) if scalar and wraps else loop
        checked = self.ranges.checked
        self.ranges.checked |= assumer.granted
        dependence = self._dependence(fast)
        innermost = scalar and not any(isinstance(s, Repeat) for s in inner)
        choices = dependence.choices if dependence and innermost and self._width(dependence) > 1 else {}
        self.ranges.checked = checked
        if not all(assumer.inside.is_known_ahead(condition) for either in choices for condition in either):
            choices = {}
        if not (assumer.conditions or choices):
            return self._scheduled(fast, ())
        ahead: list[Statement] = []
        loop = replace(loop, trips=self._kept(loop.trips, ahead))
        start, stop = (self._kept(end, ahead) for end in safe_trips(loop, assumer.conditions, choices))
        self.ranges.checked |= assumer.granted
        middle = self._scheduled(replace(fast, start=start, trips=stop), choices)
        self.ranges.checked = checked
        if number(start) is None or number(stop) is None:  # what stands beside the loop counts on the conditions too
            middle = [If(expression("less", start, stop), middle, [])]
        elif number(start) == number(stop):
            middle = []
        return ahead + around(replace(loop, body=self.block(loop.body)), start, stop, middle)

    def _dependence(self, loop: Repeat) -> Dependence | None:
        """None unless the trips may be independent."""
        inside = Inside(loop, self.ranges)
        plain = all(isinstance(s, Assign | If | Repeat | For) for s in inside.statements)
        if not plain or not _is_counted(loop) or _size(loop) > (_MAX_SEARCH if _has_search(inside) else 3 * _MAX_SIZE):
            return None
        dependence = Dependence(inside, self.local.get(loop.counter, ()))
        return dependence if dependence.independent else None

    def _scheduled(self, loop: Repeat, granted: Collection[Either]) -> list[Statement]:
        """The `granted` choices have been tested."""
        dependence = self._dependence(loop)
        if dependence and all(either in granted for either in dependence.choices):
            if not (self.threaded or dependence.in_order) and (statements := self._on_threads(dependence, granted)):
                return statements
            if (width := self._width(dependence)) > 1:
                return self._in_vectors(dependence, width)
        return [replace(loop, body=self.block(loop.body))]

    def _most_trips(self, inside: Inside) -> int | None:
        """If its count has no bound, the arrays that it runs through give a guess."""
        counter = inside.loop.counter
        if (last := self.ranges.most(Index.of(counter))) and not last.terms:
            return last.constant + 1
        arrays = (a for s in inside.statements for a in s.accesses if a.buffer.role != "stack")
        places = (place for a in arrays for place in zip(a.indices, a.buffer.shape, strict=True))
        return min((size for index, size in places if split(index, counter)[0]), default=None)

    # Vectors

    def _width(self, dependence: Dependence) -> int:
        """How many trips should run at once."""
        inside, loop = dependence.inside, dependence.inside.loop
        assigns = [s for s in inside.statements if isinstance(s, Assign)]
        loops = [s for s in inside.statements if isinstance(s, Repeat)]
        most, work = self._most_trips(inside), sum(s.work for s in assigns)
        if not assigns or (most is not None and most < _FEWEST_TRIPS) or _size(loop) > _MAX_SIZE:
            return 1
        if any(isinstance(s, For) for s in inside.statements):
            return 1
        if not all(_is_counted(s) and not inside.varies(s.trips, inner=False) for s in loops):
            return 1
        # Of one check, the first slot to fail is the first trip to fail. Of several, it need not be.
        checks = {self.ranges.symbol(check.args[1]) for s in inside.statements for check in _checks(s)}
        if len(checks) > (0 if loops or any(s.axes and _checks(s) for s in assigns) else 1):
            return 1
        own = sum(math.prod(total.shape) for total in dependence.totals) + sum(b.size for b in dependence.local)
        moves = all(dependence.step(a) for additions in dependence.additions.values() for a in additions)
        if own > _MAX_LOCAL or not moves or any(math.prod(total.shape) > UNROLLED for total in dependence.totals):
            return 1
        strided = _strided(dependence)
        if _STRIDED_PRICE * strided > work + _STRIDED_PRICE * len(dependence.totals):
            return 1
        for inner in filter(None, map(self._dependence, loops)):
            if self._width(inner) > 1 and _strided(inner) <= strided:
                return 1
        waits = bool(loops) or (work <= _TINY_WORK and loop.counter.extent is not None)
        vectors = 1 if work > _SHORT_WORK else 4 if waits else 2
        return min(native_width(assigns, self.machine) * vectors, power_of_two_below(most or 1 << 20))

    def _in_vectors(self, dependence: Dependence, width: int) -> list[Statement]:
        loop = dependence.inside.loop
        totals = [(t, self._buffer(Buffer(t.shape, t.buffer.dtype, width=width))) for t in dependence.totals]
        local = (buffer for buffer in dependence.inside.stored if buffer in dependence.local)
        copies = {buffer: self._buffer(replace(buffer, width=width)) for buffer in local}
        body, reverse = _Diverter(totals, copies).block(loop.body), loop.reverse and dependence.in_order
        vectorised = replace(loop, body=body, reverse=reverse, width=width)
        if not totals:
            return [vectorised]
        before = [s for total, own in totals for s in self._clear(total, own)]
        after = [s for total, own in totals for s in self._merge(total, own)]
        first, last = (Repeat(Axis(width), constant(width, INDEX), body, width=width) for body in (before, after))
        return [first, vectorised, last]

    def _for_each(self, shape: Sequence[int], make: Callable[[Indices, list[Axis]], Assign]) -> list[Statement]:
        """The statement that `make` gives for some indices and the axes to unroll, at every position of the shape."""
        axes = [Axis(n) for n in shape]
        unrolled = math.prod(shape) <= UNROLLED
        body: list[Statement] = [make(tuple(map(Index.of, axes)), axes if unrolled else [])]
        for axis in () if unrolled else reversed(axes):
            body = [Repeat(axis, constant(axis.length, INDEX), body)]
        self.ranges.note(list(walk(body)))
        return self.block(body)

    def _clear(self, total: Total, own: Buffer) -> list[Statement]:
        value = identity(total.combine, own.dtype)
        return self._for_each(total.shape, lambda at, axes: Assign(Access(own, at), value, axes))

    def _merge(self, total: Total, source: Buffer, *row: Index) -> list[Statement]:
        def combined(at: Indices, axes: list[Axis]) -> Assign:
            return Assign(total.element(at), Access(source, (*row, *at)).load(), axes, total.combine)

        return self._for_each(total.shape, combined)

    def _save(self, own: Buffer, table: Buffer, row: Index) -> list[Statement]:
        return self._for_each(
            own.shape, lambda at, axes: Assign(Access(table, (row, *at)), Access(own, at).load(), axes)
        )

    # Threads

    def _work(self, block: Sequence[Statement], count: Callable[[Repeat], Expr]) -> Expr:
        total = constant(1, INDEX)
        for s in block:
            if isinstance(s, Repeat):
                total = folded("add", total, folded("multiply", count(s), self._work(s.body, count)))
            elif isinstance(s, If):
                total = folded("add", total, self._work([*s.yes, *s.no], count))
            else:
                total = folded("add", total, min(s.work, 2**40))
        return total

    def _trip_work(self, inside: Inside) -> tuple[int, Expr]:
        """The most that one trip is likely to take, and a closer figure that the run can tell before the loop."""

        def count(inner: Repeat) -> Expr:
            span = inside.span(Index.of(inner.counter), whole=True)
            known = span and inside.is_known_ahead(span[1])
            return folded("maximum", value_of(span[1].plus(1)), 0) if span and known else constant(_FEWEST_TRIPS, INDEX)

        def most(inner: Repeat) -> Expr:
            known = count(inner).op == "constant"
            return count(inner) if known else constant(self._most_trips(Inside(inner, self.ranges)) or 1 << 12, INDEX)

        return number(self._work(inside.loop.body, most)) or 2**62, self._work(inside.loop.body, count)

    def _shared_totals(self, dependence: Dependence) -> tuple[list[Total], int] | None:
        """What each chunk keeps for itself, and how many trips apart its other additions may meet another chunk's."""
        totals, reach = [t for t in dependence.totals if t.buffer not in dependence.only_added], 0
        for buffer in dependence.inside.stored:
            additions = dependence.additions.get(buffer, [])
            own = [t for t in dependence.totals if t.buffer is buffer and buffer in dependence.only_added]
            reaches = [dependence.reach(a, b) for n, a in enumerate(additions) for b in additions[n:]]
            whole = any(math.prod(t.shape) == buffer.size for t in own)
            if buffer in dependence.only_added and (whole or None in reaches):
                totals.append(dependence.total([*additions, *(a for t in own for a in t.accesses)], "add"))
            elif None in reaches:
                return None
            else:
                totals, reach = totals + own, max(reach, *filter(None, reaches), 0)
        return totals, reach

    def _on_threads(self, dependence: Dependence, granted: Collection[Either]) -> list[Statement] | None:
        inside, loop = dependence.inside, dependence.inside.loop
        if any(map(_checks, inside.statements)):
            return None  # which failure came first would depend on the threads
        threaded = [s for s in inside.statements if isinstance(s, For) and s.parallel]
        if threaded and not _has_search(inside):
            return None
        most_trips, (most_work, trip_work) = self._most_trips(inside) or 1 << 30, self._trip_work(inside)
        if most_trips * most_work < PARALLEL_WORK or not (shared := self._shared_totals(dependence)):
            return None
        (totals, reach), width = shared, self._width(dependence)
        elements = 1 + sum(math.prod(total.shape) for total in totals)
        rounds = 2 if reach else 1  # neighbouring chunks do not run together if their additions meet
        chunks = min(_CHUNKS, most_trips * most_work // max(CHUNK_WORK, _MERGE_PRICE * elements))
        chunks = min(chunks, most_trips // max(reach, width), _PARTIAL_ELEMENTS // elements) // rounds * rounds
        if chunks < rounds * max([2, *(s.extent + 1 for s in threaded)]):
            return None
        for inner in threaded:  # a search would wake the threads on each of its trips, and for fewer tasks
            inner.parallel = False

        self.threaded = True
        ahead: list[Statement] = []
        loop = replace(loop, trips=self._kept(loop.trips, ahead))
        count = folded("subtract", loop.trips, loop.start)
        vectors = folded("floor_divide", folded("add", count, chunks * width - 1), chunks * width)
        size = self._kept(folded("maximum", folded("multiply", vectors, width), reach), ahead)
        shared_out = self._in_chunks(loop, totals, chunks, rounds, size, granted)
        work = folded("multiply", folded("minimum", count, 1 << 30), folded("minimum", trip_work, 1 << 30))
        if number(work) is None:
            enough = max(PARALLEL_WORK, _MERGE_PRICE * elements * chunks // 4)
            shared_out = [If(expression("less", work, enough), self._scheduled(loop, granted), shared_out)]
        self.threaded = False
        return ahead + shared_out

    def _in_chunks(
        self, loop: Repeat, totals: Sequence[Total], chunks: int, rounds: int, size: Expr, granted: Collection[Either]
    ) -> list[Statement]:
        """Each task runs `size` trips."""
        task, turn, merged = Axis(chunks // rounds), Axis(rounds), Axis(chunks)
        chunk = Index.of(turn).plus(Index.of(task), rounds)
        tables = [self._buffer(Buffer((chunks, *total.shape), total.buffer.dtype)) for total in totals]
        earlier = len(self.made)
        own = [(total, self._buffer(Buffer(total.shape, total.buffer.dtype))) for total in totals]
        body = [s for pair in own for s in self._clear(*pair)]
        start = self._kept(folded("add", loop.start, folded("multiply", chunk.expr(), size)), body)
        stop = self._kept(folded("minimum", folded("add", start, size), loop.trips), body)
        diverted = _Diverter(own, {}).block(loop.body)
        body += self._scheduled(replace(loop, start=start, trips=stop, body=diverted), granted)
        body += [s for (_, buffer), table in zip(own, tables, strict=True) for s in self._save(buffer, table, chunk)]
        local, further_in = self.local[loop.counter], private_buffers(loop)
        private = [b for b in users_of(body) if (b in local and b not in further_in) or b in self.made[earlier:]]
        tasks = For([task], task.length, body, private, parallel=True)
        merges = [s for pair in zip(totals, tables, strict=True) for s in self._merge(*pair, Index.of(merged))]
        turns = Repeat(turn, constant(rounds, INDEX), [tasks])
        return [turns, Repeat(merged, constant(chunks, INDEX), merges)] if merges else [turns]


def schedule_trips(routine: Routine, machine: Machine) -> None:
    if any(map(_is_counted, walk(routine.body))):
        routine.body = _Scheduler(routine, machine).block(routine.body)
