"""Splits the reverse mode of a program into two programs, choosing what the first saves for the second."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from pullback.core.program import Atom, Op, Program, Var
from pullback.core.staging import stage_closed
from pullback.core.types import Value
from pullback.primitives.indexing import gather
from pullback.primitives.kinds import General
from pullback.primitives.shape import take_window
from pullback.transforms.batching import PRODUCTS
from pullback.transforms.forward import or_zeros
from pullback.transforms.reverse import vjp_flat

_T = TypeVar("_T")

SMALL = 64  # elements: below this, saving an operand costs no more than saving a part of it


def pick(items: Iterable[_T], mask: Iterable[bool]) -> list[_T]:
    return list(itertools.compress(items, mask))


def spread(items: Iterable[Value], mask: Iterable[bool]) -> list[Value]:
    """Undoes `pick`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in mask]


def partition(items: Sequence[_T], *counts: int) -> list[list[_T]]:
    """Runs of the given lengths, then the rest."""
    bounds = [0, *itertools.accumulate(counts), len(items)]
    return [list(items[start:stop]) for start, stop in itertools.pairwise(bounds)]


class Halves(NamedTuple):
    forward: Program  # inputs -> outputs, residuals
    backward: Program  # lasting inputs, residuals, cotangents of active outputs -> cotangents of active inputs


def _worth_saving(op: Op, var: Var) -> bool:
    """Products and factorisations are too costly to repeat, and a small part of an array spares saving the whole."""
    if op.primitive.multiple and isinstance(op.primitive, General):
        return True
    if var.type.stacked or (op.primitive.multiple and hasattr(op.primitive, "expand")):
        return False  # a table of checkpoints is of use only whole, and with the count of its rows
    largest = max((x.type.size for x in op.inputs), default=0)
    return largest > SMALL and (op.primitive in PRODUCTS or 4 * var.type.size <= largest)


def split_reverse(
    program: Program, active: Sequence[bool], outputs: Sequence[bool], lasting: Sequence[bool], loops: bool = False
) -> Halves:
    """`active` and `outputs` say which inputs and outputs have cotangents.

    The `lasting` inputs will still be at hand in the backward half, which recomputes all that is cheap.
    With `loops`, no loop or branch runs again. Otherwise a stack is never a residual, so one that fills a stack does.
    """
    count = len(program.inputs)

    def both(*args: Value) -> list[Value]:
        outs, pullback = vjp_flat(program, args[:count], active)
        return [*outs, *pick(map(or_zeros, pullback(spread(args[count:], outputs)), args), active)]

    whole = stage_closed(both, [*program.input_types, *pick(program.output_types, outputs)])
    inputs, cotangents = partition(whole.inputs, count)
    results, gradients = partition(whole.outputs, len(program.outputs))
    producers = {var: op for op in whole.ops for var in op.outputs}
    backward = whole.dependents(cotangents)
    fleeting = whole.dependents(var for var, lasts in zip(inputs, lasting, strict=True) if not lasts)

    residuals: list[Var] = []
    seen: set[Atom] = {*pick(inputs, lasting), *cotangents}
    # What a half needs may differ by rank, so it must not decide which collectives run. A bare one is always saved,
    # and a loop or branch with some always repeated.
    early = {op for op in whole.collectives if backward.isdisjoint(op.inputs)}
    late = [op for op in whole.ops if op in whole.collectives and not (op in early and op.primitive.collective)]
    wanted = [*gradients, *(x for op in late for x in op.primitive.prune(op, [False] * len(op.outputs)).inputs)]
    while wanted:
        var = wanted.pop()
        if var in seen or not isinstance(var, Var):
            continue
        seen.add(var)
        op = producers.get(var)
        may_save = var not in backward and (var in fleeting or all(lasting))
        costly = op is not None and ((loops and op.primitive.multiple) or _worth_saving(op, var))
        if op is None or (op in early and op.primitive.collective) or (may_save and costly):
            residuals.append(var)
        else:
            wanted.extend(op.primitive.prune(op, [x is var for x in op.outputs]).inputs)

    def is_at_hand(op: Op) -> bool:
        """A part of what the backward half has anyway."""
        return op.primitive in (gather, take_window) and all(x in seen or not isinstance(x, Var) for x in op.inputs)

    residuals = [var for var in residuals if not (var in producers and is_at_hand(producers[var]))]
    return Halves(
        whole.extract(inputs, [*results, *residuals], early),
        whole.extract([*pick(inputs, lasting), *residuals, *cotangents], gradients, late),
    )
