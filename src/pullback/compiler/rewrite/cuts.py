"""Follows the axes of one array through a program, as far as each operation could run on blocks along them."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.compiler.lower.blocks import Dimensions
from pullback.core.program import Atom, Op, Var
from pullback.core.types import FLOAT32, FLOAT64, Shape
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import Elementwise
from pullback.primitives.reduction import reduce_max, reduce_min
from pullback.primitives.shape import broadcast, reduce_sum, reshape, transpose

Names = Sequence[object]  # one for each axis of an array; None for one that cannot be cut


class Cut(NamedTuple):
    """Where an operation's arrays have the cut axes. It sums over those that its result lacks."""

    operands: list[Dimensions]
    result: Dimensions


def _spans(shape: Shape) -> list[tuple[int, int]]:
    """A reshape keeps an axis whose length, and the number of positions before it, stay the same."""
    return [(math.prod(shape[:d]), n) for d, n in enumerate(shape)]


def _names(op: Op) -> list[Names] | None:
    """For the operands and then the result. Axes with one name run together."""
    primitive, shapes, shape = op.primitive, [x.type.shape for x in op.inputs], op.outputs[0].type.shape
    if primitive is contract:
        return list(op.params["labels"])
    if primitive is transpose:
        return [range(len(shape)), op.params["axes"]]
    if primitive is reshape:
        old, new = _spans(shapes[0]), _spans(shape)
        return [[span if span in old and span in new else None for span in own] for own in (old, new)]
    if primitive in (reduce_sum, reduce_max, reduce_min):
        axes = range(len(shapes[0]))
        return [axes, [d for d in axes if d not in op.params["axes"]]]
    if primitive is broadcast or (isinstance(primitive, Elementwise) and not op.can_fail):
        return [[d if own[d] > 1 else None for d in range(-len(own), 0)] for own in (*shapes, shape)]
    return None


def _cut(op: Op, var: Atom, dimensions: Dimensions) -> Cut | None:
    """How to run it on blocks in which one of its arrays is cut like this."""
    names = None if op.primitive.multiple or not op.outputs[0].type.size else _names(op)
    if names is None:
        return None
    own = names[[*op.inputs, *op.outputs].index(var)]
    wanted = [None if d is None else own[d] for d in dimensions]
    *operands, result = (tuple(own.index(name) if name in own else None for name in wanted) for own in names)
    adds = op.primitive in (contract, reduce_sum) and op.outputs[0].type.dtype in (FLOAT32, FLOAT64)
    return Cut(operands, result) if None not in wanted and (adds or None not in result) else None


def follow(anchor: Var, dimensions: Dimensions, neighbours: Mapping[Atom, Sequence[Op]]) -> dict[Op, Cut]:
    """`neighbours` make or read each variable. An operation that two ways lead to is cut as its larger array says."""
    cuts: dict[Op, Cut] = {}
    seen, turns = {anchor}, itertools.count()
    waiting = [(0, next(turns), anchor, dimensions)]
    while waiting:
        *_, var, dimensions = heapq.heappop(waiting)
        for op in neighbours[var]:
            if op not in cuts and (cut := _cut(op, var, dimensions)):
                cuts[op] = cut
                for x, own in zip([*op.inputs, *op.outputs], [*cut.operands, cut.result], strict=True):
                    if isinstance(x, Var) and x not in seen and None not in own:
                        seen.add(x)
                        heapq.heappush(waiting, (-x.type.size, next(turns), x, own))
    return cuts
