"""Cuts a finished routine into stretches that are long enough to time, and says which lines each one is for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.compiler import ir
from pullback.compiler.ir import Routine, Statement, walk
from pullback.core.errors import Backward, Place

IDLE, EMPTY = range(2)  # the stretch outside the routine, and one that shows what timing itself costs

_LONG_WORK = 4000  # simple operations, beside which a reading of the clock does not show
_UNEVEN_WORK = 200  # code whose cost the data decide is timed from this size, as an estimate could be far off


class Origin(NamedTuple):
    place: Place
    backward: bool


def _costs(s: Statement) -> Iterator[tuple[Place | None, int]]:
    if isinstance(s, ir.Assign):
        yield from ((e.detail, s.size * ir.cost_of(e.op)) for e in s.expressions if isinstance(e.detail, Place))
        yield s.place, s.size * (1 + bool(s.combine))
    elif isinstance(s, ir.Call) and not isinstance(s, ir.Invoke):  # whose routine has laps of its own
        yield s.place, s.work
    elif inner := [statement for block in s.blocks for statement in block]:
        repeats = s.work // (1 + sum(statement.work for statement in inner))
        yield from ((place, repeats * cost) for statement in inner for place, cost in _costs(statement))


def _is_uneven(statement: Statement) -> bool:
    return isinstance(statement, ir.If | ir.Call) or (isinstance(statement, ir.Repeat) and not statement.counter.extent)


def _is_long(block: Sequence[Statement]) -> bool:
    return sum(s.work for s in block) >= (_UNEVEN_WORK if any(map(_is_uneven, walk(block))) else _LONG_WORK)


def add_laps(routine: Routine) -> list[Counter[Origin]]:
    """Starts each stretch with a `Lap`. Returns, by their numbers, an estimate of their work for each line."""
    stretches: list[Counter[Origin]] = [Counter(), Counter()]

    def cut(block: list[Statement]) -> None:
        statements, is_open = block[:], False
        block.clear()
        for statement in statements:
            stands_alone = isinstance(statement, ir.Call) or (bool(statement.blocks) and _is_long([statement]))
            if stands_alone or not is_open:
                block.append(ir.Lap(len(stretches)))
                stretches.append(Counter())
            for place, cost in _costs(statement):
                if place:
                    stretches[-1][Origin(Place(*place), type(place) is Backward)] += cost
            block.append(statement)
            is_open = not stands_alone
            for inner in statement.blocks:
                if _is_long(inner) and any(s.blocks or isinstance(s, ir.Call) for s in inner):
                    cut(inner)

    for function in routine.with_callees():
        cut(function.body)
    routine.body[:] = [ir.Lap(EMPTY), *routine.body, ir.Lap(IDLE)]
    return stretches
