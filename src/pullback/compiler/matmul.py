"""Large contractions as register-blocked matrix products, written in the loop IR itself.

A task computes a block of rows for one panel of columns, which is a few vectors wide. For each stretch
of the summed axis it packs the panel, then sweeps tiles of rows whose sums stay in registers. A last
tile or panel that would stick out moves back to overlap its neighbour, and stores the same bits again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pullback.compiler.ir import Access, Assign, Axis, Buffer, Expr, For, Index, Repeat, Statement, constant
from pullback.compiler.schedule import PARALLEL_WORK, power_of_two_below
from pullback.compiler.tensors import Tensor, Writer, combination, domain, stored
from pullback.core.types import INDEX, accumulator
from pullback.primitives.contraction import Labels, roles

_PANEL_BYTES = 16 * 1024  # half of a first-level cache
_BLOCK_ROWS = 288


def pays(labels: Labels, lengths: Mapping[int, int]) -> bool:
    """Thinner products have little to reuse, and gain more by fusing with their neighbours."""
    sides = sorted(max((lengths[label] for label in role), default=1) for role in roles(labels)[1:])
    return sides[0] >= 4 and sides[1] >= 16 and all(lengths.values())


def _stride(x: Tensor, dimension: int) -> int:
    """How far apart in memory the neighbours along a dimension of a view are."""
    indices = domain(x.shape)[1]
    element = x.at(indices)
    if element.op != "load":
        return 0
    address = combination(0, element.detail.buffer.strides, element.detail.indices)
    return abs(dict(address.terms).get(indices[dimension].terms[0][0], 0))


def _with(op: str, index: Index, number: int) -> Index:
    return Index.of(Expr(op, (index.expr(), constant(number, INDEX)), INDEX))


def _digits(number: Index, bases: Sequence[int]) -> list[Index]:
    digits = []
    for base in reversed(bases):
        digits.append(_with("remainder", number, base) if base > 1 else Index())
        number = _with("floor_divide", number, base) if base > 1 else number
    return digits[::-1]


def _start(position: Index, size: int, total: int) -> Index:
    """Where the tile at `position` starts, such that it ends within `total`."""
    start = Index().plus(position, size)
    return start if start.within(total - size + 1) else _with("minimum", start, total - size)


def _pieces(total: int, largest: int) -> tuple[int, int]:
    """How many equal pieces cover `total`, and their size."""
    count = -(-total // largest)
    return count, -(-total // count)


def _loop(axis: Axis, *body: Statement) -> For:
    return For([axis], axis.length, list(body))


def lower(writer: Writer, a: Tensor, b: Tensor, labels: Labels, lengths: Mapping[int, int]) -> Tensor:
    left, right, out = labels
    a, b, wide, machine = writer.as_view(a), writer.as_view(b), accumulator(a.dtype), writer.machine
    row, column, summed = (
        max(role, key=lambda label: (lengths[label], label in (out[-1], left[-1]))) for role in roles(labels)[1:]
    )
    native = machine.vector_bytes // wide.itemsize
    if lengths[row] >= 2 * native and (out.index(row) > out.index(column) or lengths[column] < native):
        a, b, left, right, row, column = b, a, right, left, column, row

    width = min(native * machine.registers // 8, power_of_two_below(lengths[column]))
    tiles, height = _pieces(lengths[row], 6 if width > native else 12)
    blocks, tiles_per_block = _pieces(tiles, _BLOCK_ROWS // height)
    stretches, depth = _pieces(lengths[summed], _PANEL_BYTES // (width * wide.itemsize))
    outer = [label for label in out if label not in (row, column)]
    panels = -(-lengths[column] // width)
    counts = [*(lengths[label] for label in outer), blocks, panels]

    task, lane, stretch, tile = Axis(math.prod(counts)), Axis(width), Axis(stretches), Axis(tiles_per_block)
    *outer_indices, block, panel = _digits(Index.of(task), counts)
    other_sums = {label: Axis(lengths[label]) for label in left if label not in out and label != summed}
    where = dict(zip(outer, outer_indices, strict=True)) | {label: Index.of(axis) for label, axis in other_sums.items()}
    where[column] = _start(panel, width, lengths[column]).plus(Index.of(lane))
    tile_number = Index.of(tile).plus(block, tiles_per_block)
    exact = blocks * tiles_per_block * height == lengths[row]
    first_row = Index().plus(tile_number, height) if exact else _start(tile_number, height, lengths[row])
    first_term = Index().plus(Index.of(stretch), depth)
    terms = (
        _with("minimum", Index(lengths[summed]).plus(first_term, -1), depth).expr()
        if stretches > 1
        else Index(depth).expr()
    )

    result = Buffer(tuple(lengths[label] for label in out), a.dtype)
    packed = Buffer((depth,), wide, lanes=width)
    totals = Buffer((tiles_per_block, height), wide, lanes=width)
    sums = Buffer((height,), wide, lanes=width)

    def element(x: Tensor, own: Sequence[int], moving: Mapping[int, Index]) -> Expr:
        return x.converted(wide).at([moving[label] if label in moving else where[label] for label in own])

    def at(buffer: Buffer, *axes: Axis) -> Access:
        return Access(buffer, tuple(map(Index.of, axes)))

    i, k = Axis(height), Axis(depth)
    term = first_term.plus(Index.of(k))
    tile_row = first_row.plus(Index.of(i))
    from_a = element(a, left, {row: tile_row, summed: term})
    from_b = element(b, right, {summed: term})
    sweep: list[Statement] = []
    if tiles_per_block > 2 or _stride(b, right.index(column)) != 1:
        sweep.append(Repeat(k, terms, [Assign(at(packed, k), from_b, [])]))
        from_b = at(packed, k).load()
    multiply = Repeat(
        k, terms, [Assign(at(sums, i), Expr("multiply", (from_a, from_b), wide, writer.place), [i], "add")]
    )
    target = Access(result, tuple(tile_row if label == row else where[label] for label in out))
    zero = Assign(at(sums, i), constant(0, wide), [i])

    def finish(source: Access) -> Assign:
        return Assign(target, Expr("convert", (source.load(),), a.dtype), [i])

    body: list[Statement]
    if stretches == 1 and not other_sums:
        body = [_loop(stretch, *sweep, _loop(tile, zero, multiply, finish(at(sums, i))))]
    else:
        nest = _loop(
            stretch, *sweep, _loop(tile, zero, multiply, Assign(at(totals, tile, i), at(sums, i).load(), [i], "add"))
        )
        for axis in other_sums.values():
            nest = _loop(axis, nest)
        clear = _loop(tile, Assign(at(totals, tile, i), constant(0, wide), [i]))
        body = [clear, nest, _loop(tile, finish(at(totals, tile, i)))]
    tasks = _loop(task, For([lane], width, body, [packed, totals, sums], lane=Axis(width)))
    tasks.parallel = task.length > 1 and math.prod(lengths.values()) >= 2 * PARALLEL_WORK
    writer.statements.append(tasks)
    return stored(result)
