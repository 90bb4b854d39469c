"""Large contractions as register-blocked matrix products, written in the loop IR itself.

For each stretch of the summed terms, a task copies its panels of `b` into consecutive vectors and multiplies its
tiles by them; `tiling` explains the words. A last tile, panel or stretch that would stick out moves back to overlap
its neighbour: tiles and panels then store the same bits again, and a stretch skips what was summed before.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from pullback.compiler.ir import Access, Axis, Buffer, Expr, For, If, Index, Prefetch, Repeat, constant, expression
from pullback.compiler.loops.vectorise import power_of_two_below
from pullback.compiler.lower.tensors import Tensor, Writer, applied, combination, digits, domain, stored
from pullback.compiler.lower.tiling import Operand, Tiling
from pullback.core.program import Op
from pullback.core.types import INDEX, Shape, accumulator
from pullback.primitives.contraction import extents, roles

Where = Mapping[int, Index]  # a position for each label
Lengths = Mapping[int, int]  # by label


_LARGE, _LARGE_BATCH = 1 << 11, 1 << 20  # elements
_LONG_SIDE = 32  # from so many rows on, it is quicker to give each a slot of a vector
_ONE_ROW = -1  # a label for the rows of a vector
_LINE_BYTES = 64
_AHEAD = 8  # rows of `b` that are copied together, while the next are fetched
_BURST = 48  # cache lines that are asked for at once, at most


def sides(op: Op) -> list[int]:
    """The numbers of rows, columns and terms of a contraction, least first."""
    lengths = extents(op.inputs[0].type, op.inputs[1].type, op.params["labels"])
    return sorted(math.prod(lengths[label] for label in role) for role in roles(op.params["labels"])[1:])


def pays(sides: Sequence[int]) -> bool:
    """Thinner products have little to reuse, and gain more by fusing with their neighbours."""
    return sides[0] >= 4 and sides[1] >= 16


def _is_batched(op: Op) -> bool:
    lengths = extents(op.inputs[0].type, op.inputs[1].type, op.params["labels"])
    return any(lengths[label] != 1 for label in roles(op.params["labels"])[0])


def is_tiled(op: Op) -> bool:
    """Whether it `pays`, or is one product of small matrices, with no batch or long side to fill the vectors from."""
    lengths = sides(op)
    return pays(lengths) or (lengths[0] >= 4 and lengths[2] < _LONG_SIDE and not _is_batched(op))


def suits(writer: Writer, op: Op, a: Tensor, b: Tensor) -> bool:
    """Whether it `is_tiled`, or takes a few vectors through a matrix that is there already, and so fuses with nothing.

    For a single vector, that must be the same matrix on each trip of a loop, and in the cache.
    """
    (least, middle, _), labels, out = sides(op), op.params["labels"], op.outputs[0].type
    matrix, own = max((a, labels[0]), (b, labels[1]), key=lambda pair: pair[0].type.size)
    if is_tiled(op):
        return True
    if not (least and middle >= 16 and matrix.is_load and matrix.type.size > out.size):
        return False
    if any(matrix is x for x in writer.invariants) and not _is_batched(op):
        layout = _Factor(writer, matrix, own).layout
        if any(layout.strides.get(label) == 1 for label in labels[2]) and (least > 1 or not layout.is_far):
            return True
    given = matrix.sample.detail.buffer.role in ("input", "constant")
    return least > 1 and given and matrix.type.size >= (_LARGE_BATCH if _is_batched(op) else _LARGE)


class _Factor:
    """A view, and the labels of its axes."""

    def __init__(self, writer: Writer, tensor: Tensor, labels: Sequence[int]) -> None:
        indices = domain(tensor.shape)[1]
        if not tensor.is_load:
            tensor = writer.copy(tensor)
        self.tensor, self.labels = tensor, labels
        steps = dict(tensor.at(indices).detail.flat.terms)
        strides = [steps.get(index.terms[0][0], 0) if index.terms else 0 for index in indices]
        self.layout = Operand(
            {_ONE_ROW: 0, **dict(zip(labels, strides, strict=True))}, tensor.type.size * tensor.dtype.itemsize
        )

    def element(self, where: Where) -> Access:
        access: Access = self.tensor.at([where.get(label, Index()) for label in self.labels]).detail
        return access

    def at(self, where: Where) -> Expr:
        wide = self.tensor.converted(accumulator(self.tensor.dtype))
        return wide.at([where.get(label, Index()) for label in self.labels])


def _start(position: Index, size: int, total: int) -> Index:
    """Where the piece at `position` starts, such that it ends within `total`."""
    start = Index().plus(position, size)
    return Index() if size == total else start if total % size == 0 else applied("minimum", start, total - size)


def _count(part: Index, size: int, total: int) -> Index:
    """How long that part of `range(total)` is, when all but the last have this size."""
    return applied("minimum", Index(total).plus(part, -size), size) if total % size else Index(size)


class _Piece(NamedTuple):
    """A tile or a panel."""

    number: Index  # within the task's block
    where: Where


class _Stretch(NamedTuple):
    corner: Where
    skipped: Index  # terms at its start that the one before has summed
    earlier: Index  # how many stretches of the task come before it,
    later: Index  # and after


class _Product:
    def __init__(self, writer: Writer, a: _Factor, b: _Factor, t: Tiling, order: list[int], lengths: Lengths) -> None:
        self.writer, self.a, self.b, self.t = writer, a, b, t
        self.wide = accumulator(a.tensor.dtype)
        self.order = order  # of the result's labels in memory
        shape = tuple(lengths[label] for label in self.order)
        self.result = Buffer((t.chunks, *shape), self.wide) if t.chunks > 1 else Buffer(shape, a.tensor.dtype)
        self.private: list[Buffer] = []
        self.totals: Buffer | None = None
        self.i, self.j = Axis(t.height), Axis(t.vectors)
        self.ranges = [Axis(t.depth), *(Axis(t.lengths[label]) for label in t.inner)]

    def _buffer(self, *shape: int, width: int = 1) -> Buffer:
        self.private.append(Buffer(shape, self.wide, width=width))
        return self.private[-1]

    def _let(self, index: Index, *axes: Axis) -> Index:
        """The same index, computed here instead of in the inner loops that use it."""
        if all(isinstance(term, Axis) for term, _ in index.terms):
            return index
        self.private.append(Buffer(tuple(axis.length for axis in axes), INDEX))
        saved = Access(self.private[-1], tuple(map(Index.of, axes)))
        self.writer.assign(saved, index.expr(), list(axes))
        return Index.of(saved.load())

    @contextmanager
    def _loop(self, extent: int, width: int = 1) -> Iterator[Index]:
        axis = Axis(extent)
        with self.writer.inside(For([axis], extent, [], slot=Axis(width) if width > 1 else None)):
            yield Index.of(axis)

    @contextmanager
    def _part(self, part: Index, size: int, total: int) -> Iterator[tuple[Index, Index]]:
        """Loops over one part of `range(total)`, giving the position in the part and in the whole."""
        with self.writer.inside(Repeat(axis := Axis(size), _count(part, size, total).expr(), [])):
            yield Index.of(axis), Index.of(axis).plus(part, size)

    def write(self) -> None:
        t, slot = self.t, Axis(self.t.width)
        blocks = [-(-t.tiles // t.block_tiles), -(-t.panels // t.block_panels)]
        counts = [*(t.lengths[label] for label in t.batch), t.chunks, *blocks]
        task = Axis(math.prod(counts))
        with self.writer.inside(For([task], task.length, [], self.private, parallel=t.parallel and task.length > 1)):
            *batch, chunk, self.row_block, self.column_block = map(self._let, digits(Index.of(task), counts))
            self.where = dict(zip(t.batch, batch, strict=True))
            self.slot, self.leading = slot, [chunk] * (t.chunks > 1)
            self._task(chunk)

    def _vectors(self) -> AbstractContextManager[object]:
        return self.writer.inside(For([self.slot], self.t.width, [], slot=Axis(self.t.width)))

    @contextmanager
    def _panels(self) -> Iterator[_Piece]:
        t = self.t
        with self._part(self.column_block, t.block_panels, t.panels) as (local, panel):
            positions = zip(t.panel_sizes.items(), digits(panel, t.panel_counts), strict=True)
            yield _Piece(local, {label: self._let(_start(n, size, t.lengths[label])) for (label, size), n in positions})

    @contextmanager
    def _tiles(self) -> Iterator[_Piece]:
        t = self.t
        with self._part(self.row_block, t.block_tiles, t.tiles) as (local, tile):
            row = self._let(_start(tile, t.height, t.count(t.rows))).plus(Index.of(self.i))
            places = digits(row, [t.lengths[label] for label in t.rows])
            if len(places) > 1:
                places = [self._let(digit, self.i) for digit in places]
            yield _Piece(local, dict(zip(t.rows, places, strict=True)))

    @property
    def _column(self) -> Index:
        """Within a panel. It runs past the end of the last label into the others of its group."""
        t = self.t
        return _start(Index.of(self.j), t.width, t.group * t.run).plus(Index.of(self.slot))

    def _in_panel(self, panel: Where) -> Where:
        t, last = self.t, self.t.columns[-1]
        if t.packs_b or t.group == 1:
            return {**self.where, **panel, last: panel[last].plus(self._column)}
        line, vector = digits(Index.of(self.j), [t.group, t.run // t.width])
        moved = {t.columns[-2]: line, last: Index.of(self.slot).plus(vector, t.width)}
        return {**self.where, **panel, **{label: panel[label].plus(index) for label, index in moved.items()}}

    def _task(self, chunk: Index) -> None:
        t = self.t
        if t.chunk_stretches > 1:
            order = [t.block_tiles, t.block_panels][:: 1 if t.by_rows else -1]
            self.totals = self._buffer(*order, t.height, t.vectors, width=t.width)
        with self._part(chunk, t.chunk_stretches, t.stretches) as (earlier, stretch):
            *outer, cut = map(self._let, digits(stretch, [*(t.lengths[label] for label in t.outer), t.cuts]))
            first = self._let(_start(cut, t.depth, t.lengths[t.cut]))
            skipped = self._let(Index().plus(cut, t.depth).plus(first, -1)) if t.lengths[t.cut] % t.depth else Index()
            corner = self.where | dict(zip(t.outer, outer, strict=True)) | {t.cut: first}
            later = _count(chunk, t.chunk_stretches, t.stretches).plus(earlier, -1).plus(-1)
            self._multiply(_Stretch(corner, skipped, earlier, later))

    def _multiply(self, stretch: _Stretch) -> None:
        t = self.t
        if not t.by_rows:
            with self._panels() as panel:
                packed_b = self._pack_panel_of_b(stretch.corner, panel) if t.packs_b else None
                with self._tiles() as tile, self._vectors():
                    self._tile(stretch, tile, panel, None, packed_b)
            return
        packed_b = self._pack_block_of_b(stretch.corner) if t.packs_b else None
        with self._tiles() as tile:
            packed_a = self._pack_tile_of_a({**stretch.corner, **self._first_row(tile)}) if t.packs_a else None
            with self._panels() as panel:
                if self.a.layout.is_far:
                    self._prefetch_next_tile({**stretch.corner, **self._first_row(tile)}, panel)
                with self._vectors():
                    self._tile(stretch, tile, panel, packed_a, packed_b)

    def _first_row(self, tile: _Piece) -> Where:
        return {label: index.plus(Index.of(self.i), -1) for label, index in tile.where.items()}

    def _tile(
        self, stretch: _Stretch, tile: _Piece, panel: _Piece, packed_a: Buffer | None, packed_b: Buffer | None
    ) -> None:
        """Sums one stretch in registers."""
        t, writer = self.t, self.writer
        term = [Index.of(self.ranges[0]).plus(stretch.skipped), *map(Index.of, self.ranges[1:])]
        if packed_a:
            from_a = Access(packed_a, (Index(), *term, Index.of(self.i))).load()
        else:
            from_a = self.a.at(self._at_term({**stretch.corner, **tile.where}, term))
        if packed_b:
            from_b = Access(packed_b, (panel.number if t.by_rows else Index(), *term, self._column)).load()
        else:
            from_b = self.b.at(self._at_term({**stretch.corner, **self._in_panel(panel.where)}, term))
        sums = Access(self._buffer(t.height, t.vectors, width=t.width), (Index.of(self.i), Index.of(self.j)))
        writer.assign(sums, constant(0, self.wide), [self.i, self.j])
        with writer.block([]) as body:
            writer.assign(sums, Expr("multiply", (from_a, from_b), self.wide), [self.i, self.j], "add")
            if t.streams:
                where = self._at_term({**stretch.corner, **panel.where}, term)
                self._prefetch(self.b, where, {t.cut: t.depth}, t.columns[-1], t.run)
        for axis in reversed(self.ranges[1:]):
            body = [For([axis], axis.length, body)]
        writer.statements.append(Repeat(self.ranges[0], Index(t.depth).plus(stretch.skipped, -1).expr(), body))
        self._store(stretch, tile, panel, sums)

    def _prefetch(self, x: _Factor, where: Where, moves: Mapping[int, Index | int], label: int, length: int) -> None:
        """Asks for `length` neighbours along the label, so many positions further on."""
        moved = {**where, **{label: where[label].plus(move) for label, move in moves.items()}}
        for offset in range(0, length, _LINE_BYTES // x.tensor.dtype.itemsize) if x.layout.is_far else ():
            self.writer.statements.append(Prefetch(x.element({**moved, label: moved[label].plus(offset)})))

    def _prefetch_next_tile(self, corner: Where, panel: _Piece) -> None:
        """Each panel asks for a share of the terms, unless there are too few panels to spread the requests."""
        t, (row,), line = self.t, self.t.rows, _LINE_BYTES // self.a.tensor.dtype.itemsize
        share = -(-t.depth // t.block_panels)
        moves = {row: Index(t.height), t.cut: Index().plus(panel.number, share)}
        if t.packs_a and share <= _BURST and not t.inner:
            with self._loop(share) as term:  # the line of the tile's first row came with the tile before
                ahead = {row: moves[row].plus(t.height - 1), t.cut: moves[t.cut].plus(term)}
                self._prefetch(self.a, corner, ahead, row, 1)
        elif self.a.layout.strides[t.cut] == 1 and share * t.height <= _BURST * line:
            with self._loop(t.height) as within:
                self._prefetch(self.a, corner, {**moves, row: moves[row].plus(within)}, t.cut, share)

    def _store(self, stretch: _Stretch, tile: _Piece, panel: _Piece, sums: Access) -> None:
        """The sums wait in `totals` until the last stretch: in the result, tiles that overlap would add twice."""
        writer, where = self.writer, {**self._in_panel(panel.where), **tile.where}
        target = Access(self.result, (*self.leading, *(where.get(label, Index()) for label in self.order)))
        rounded = Expr("convert", (sums.load(),), self.result.dtype)
        if not self.totals:
            writer.assign(target, rounded, [self.i, self.j])
            return
        total = Access(self.totals, (*[tile.number, panel.number][:: 1 if self.t.by_rows else -1], *sums.indices))
        with writer.inside(If(expression("less", 0, stretch.earlier.expr()), [], [])):
            writer.assign(sums, total.load(), [self.i, self.j], "add")
        with writer.inside(goes_on := If(expression("less", 0, stretch.later.expr()), [], [])):
            writer.assign(total, sums.load(), [self.i, self.j])
        with writer.block(goes_on.no):
            writer.assign(target, rounded, [self.i, self.j])

    def _at_term(self, corner: Where, term: Sequence[Index]) -> Where:
        moved = zip(self.t.terms, term, strict=True)
        return {**corner, **{label: corner.get(label, Index()).plus(index) for label, index in moved}}

    def _copy_panel(self, target: Buffer, number: Index, corner: Where) -> None:
        """Fills that entry of `target`, whose last dimension holds all the labels after the summed ones."""
        t, x = self.t, self.b
        sizes = {label: axis.length for label, axis in zip(t.terms, self.ranges, strict=True)}
        sizes |= {label: t.panel_sizes[label] for label in t.columns[-2 if t.group > 1 else -1 :]}
        *labels, last = sizes
        width = min(self.t.native, power_of_two_below(sizes[last]))
        # Where neighbours in memory lie along another label, a run of them is unrolled, and loaded as a block.
        along = next((label for label in labels if x.layout.strides[label] == 1 != x.layout.strides[last]), None)
        run = Axis(min(width, power_of_two_below(sizes[along])) if along is not None else 1)
        order = [label for label in labels if label != along] + [last] + [label for label in labels if label == along]

        def nest(remaining: Sequence[int], at: dict[int, Index]) -> None:
            if not remaining:
                terms, rest = [at[label] for label in self.t.terms], list(sizes)[len(self.t.terms) :]
                column = combination(0, [sizes[last], 1][-len(rest) :], [at[label] for label in rest])
                source = x.at({**corner, **{label: corner.get(label, Index()).plus(at[label]) for label in at}})
                self.writer.assign(Access(target, (number, *terms, column)), source, [run] * (run.length > 1))
            elif (label := remaining[0]) == along:
                with self._loop(-(-sizes[label] // run.length)) as block:
                    within = Index.of(run) if run.length > 1 else Index()
                    nest(remaining[1:], at | {label: _start(block, run.length, sizes[label]).plus(within)})
            else:
                with self._loop(sizes[label], width if label == last else 1) as position:
                    nest(remaining[1:], at | {label: position})

        nest(order, {})

    def _room(self, pieces: int, length: int) -> Buffer:
        """For the tiles or panels of one stretch. An odd depth spreads them over the sets of the cache."""
        return self._buffer(pieces, self.t.depth | 1, *(axis.length for axis in self.ranges[1:]), length)

    def _copy_run(self, target: Access, x: _Factor, where: Where, label: int, length: int) -> None:
        """Copies neighbours along the label to those from `target` on, in vectors that may overlap."""
        width = min(self.t.native, power_of_two_below(length))
        vector = Axis(-(-length // width))
        with self._loop(width, width) as slot:
            along = _start(Index.of(vector), width, length).plus(slot)
            source = x.at({**where, label: where[label].plus(along)})
            self.writer.assign(Access(target.buffer, (*target.indices, along)), source, [vector])

    def _pack_tile_of_a(self, corner: Where) -> Buffer:
        t = self.t
        packed = self._room(1, t.height)
        with ExitStack() as loops:
            term = [loops.enter_context(self._loop(axis.length)) for axis in self.ranges]
            self._copy_run(Access(packed, (Index(), *term)), self.a, self._at_term(corner, term), t.rows[0], t.height)
        return packed

    def _pack_panel_of_b(self, corner: Where, panel: _Piece) -> Buffer:
        packed = self._room(1, self.t.vectors * self.t.width)
        self._copy_panel(packed, Index(), {**corner, **panel.where})
        return packed

    def _pack_block_of_b(self, corner: Where) -> Buffer:
        """Reads `b` in the order of its memory."""
        t = self.t
        packed = self._room(t.block_panels, t.vectors * t.width)
        if t.b_contiguous and t.group == 1 and not t.inner:
            rows = min(_AHEAD, t.depth)
            with self._loop(-(-t.depth // rows)) as band, self._panels() as panel, self._loop(rows) as within:
                term = _start(band, rows, t.depth).plus(within)
                where = self._at_term({**corner, **panel.where}, [term])
                self._prefetch(self.b, where, {t.cut: rows}, t.columns[-1], t.run)
                self._copy_run(Access(packed, (panel.number, term)), self.b, where, t.columns[-1], t.run)
        else:
            with self._panels() as panel:
                self._copy_panel(packed, panel.number, {**corner, **panel.where})
        return packed


def _merge(role: Sequence[int], factors: Sequence[_Factor], lengths: Lengths) -> dict[int, list[int]]:
    """Runs of labels that are adjacent in memory, each under its last, which runs past its end to cover them all."""
    runs: list[list[int]] = []
    for label in (label for label in role if lengths[label] > 1):
        having = [x.layout.strides for x in factors if label in x.labels]
        if runs and all(strides[runs[-1][-1]] == strides[label] * lengths[label] for strides in having):
            runs[-1].append(label)
        else:
            runs.append([label])
    return {run[-1]: run for run in runs}


def _is_run(run: Sequence[int], labels: Sequence[int]) -> bool:
    return list(run) == list(labels[labels.index(run[0]) :][: len(run)])


def lower(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor:
    labels = op.params["labels"]
    lengths = extents(a.type, b.type, labels)
    factors = _Factor(writer, a, labels[0]), _Factor(writer, b, labels[1])
    runs = [_merge(role, factors, lengths) for role in roles(labels)]
    merged = {label: run for role in runs for label, run in role.items()}
    merged_lengths = {_ONE_ROW: 1} | {label: math.prod(lengths[part] for part in run) for label, run in merged.items()}
    batch, rows, columns, summed = map(list, runs)
    shape: Shape = op.outputs[0].type.shape
    wanted = [label for label in labels[2] if lengths[label] > 1]
    last = wanted[-1]

    def product(swapped: bool, threads: int) -> _Product:
        (x, y), sides = (
            factors[:: -1 if swapped else 1],
            [rows or [_ONE_ROW], columns or [_ONE_ROW]][:: -1 if swapped else 1],
        )
        itemsize, machine = accumulator(a.dtype).itemsize, writer.machine._replace(threads=threads)
        tiling = Tiling(x.layout, y.layout, [batch, *sides, summed], merged_lengths, itemsize, machine, writer.in_task)
        order = [label for run in (*tiling.batch, *tiling.rows, *tiling.columns) for label in merged.get(run, ())]
        # A panel may run on into the label before its last, and so may each label that stands for a run.
        together = [order[-sum(len(merged[label]) for label in tiling.columns[-2:]) :], *merged.values()]
        fits = order[-1] == last and all(_is_run(run, wanted) for run in together if run[0] in wanted)
        return _Product(writer, x, y, tiling, list(labels[2]) if fits else order, lengths)

    def cycles(swapped: bool) -> float:
        """Whoever reads a result whose last axis is not the expected one does so an element at a time."""
        p = product(swapped, threads=2)  # the choice shows in the order of sums, so it ignores the real number
        return p.t.cycles + (0 if p.order == list(labels[2]) or p.order[-1] == last else math.prod(shape))

    choices = [False, True] if rows and columns else [not columns]  # a vector stands on the left
    best = product(min(choices, key=cycles), writer.machine.threads)
    best.write()
    result = stored(best.result)
    if best.t.chunks > 1:
        result = writer.reduce(result, [0], "add").converted(a.dtype)
    if best.order == list(labels[2]):
        return result
    return result.view(shape, lambda indices: [indices[labels[2].index(label)] for label in best.order])
