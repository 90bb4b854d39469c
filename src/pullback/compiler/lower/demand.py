"""Finds which part of each array in a program can reach its results."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias

from pullback.core.program import Atom, Op, Program
from pullback.primitives.elementwise import Elementwise
from pullback.primitives.indexing import gather
from pullback.primitives.linalg import eigh, svd
from pullback.primitives.shape import take_window, transpose
from pullback.primitives.sorting import argsort

Box: TypeAlias = tuple[range, ...]  # for each axis, a run of positions that includes all that are read


def _whole(x: Atom) -> Box:
    return tuple(map(range, x.type.shape))


def _needs(op: Op, number: int, wanted: Box) -> Box:
    """What must be right of one operand, for that part of the result to be."""
    x, out = op.inputs[number], op.outputs[0]
    if op.primitive is take_window:
        steps = zip(op.params["window"], wanted, strict=True)
        ends = [(start + step * part.start, start + step * (part.stop - 1)) for (start, step), part in steps]
        return tuple(range(min(pair), max(pair) + 1) for pair in ends)
    if op.primitive is transpose:
        return tuple(wanted[op.params["axes"].index(axis)] for axis in range(len(wanted)))
    if op.primitive is gather and number:
        return wanted[: len(x.type.shape)]
    if isinstance(op.primitive, Elementwise) and not op.can_fail and x.type.shape == out.type.shape:
        return wanted
    return _whole(x)


def _parts_read(program: Program) -> dict[Atom, Box]:
    boxes = {y: _whole(y) for y in program.outputs}
    for op in reversed(program.ops):
        wanted = boxes.get(op.outputs[0], _whole(op.outputs[0]))
        for number, x in enumerate(op.inputs):
            box = _needs(op, number, wanted) if all(wanted) else _whole(x)
            pairs = zip(box, boxes.get(x, box), strict=True)
            boxes[x] = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
    return boxes


def with_parts_read(program: Program) -> dict[Op, Op]:
    """Copies of the operations that can save work by it, with the parameter `read`: a box or None for each result."""
    ops = [op for op in program.ops if op.primitive in (argsort, eigh, svd)]
    boxes = _parts_read(program) if ops else {}
    return {op: replace(op, params={**op.params, "read": list(map(boxes.get, op.outputs))}) for op in ops}
