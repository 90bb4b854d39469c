"""One pass over the whole shape of a fusible, which stores or reduces some elementwise terms.

Neighbouring axes that no array tells apart form a *group*. The last group is the vector loop, and the others number the
*rows*. A chunk is a piece of a block of rows. A reduction leaves a partial result for each piece of a row or each block
of a column, and NumPy finishes it, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from enum import Enum, auto

import numpy as np

from pullback.backends.cpu import _runtime, llvm
from pullback.backends.cpu.addressing import Memory, slot_numbers
from pullback.backends.cpu.arithmetic import instructions_for
from pullback.backends.cpu.builder import Register
from pullback.backends.cpu.eager.copies import row_major
from pullback.backends.cpu.eager.tasks import Kernel, Task
from pullback.backends.cpu.eager.terms import Term, needed
from pullback.backends.cpu.expressions import Evaluator
from pullback.backends.cpu.formats import Formats, memory_kind, register_kind
from pullback.compiler.ir import Expr, constant
from pullback.core.caching import cached_property
from pullback.core.types import FLOAT32, FLOAT64, Shape, Value
from pullback.primitives.shape import reduce_sum

_PIECE = 8192  # elements of a row; each slot adds few enough of them for float32
_BLOCK_ELEMENTS = 1 << 14
_SUMMED_ROWS = 64  # in a block that sums its columns


class Keeps(Enum):
    """What the kernel stores of a result."""

    ELEMENTS = auto()
    ROWS = auto()
    COLUMNS = auto()


class Sweep:
    def __init__(self, results: Sequence[Term], given: Collection[Term], axes: frozenset[int]) -> None:
        """Each result is a term with all the `axes`, or a reduction of one."""
        self.results, self.axes = results, axes
        self.bodies = [x.operands[0] if x.reduces else x for x in results]
        self.terms = needed(self.bodies, given)
        self.inputs = [x for x in self.terms if x in given]
        grouped = itertools.groupby(sorted(axes), lambda axis: [axis in x.axes for x in (*self.inputs, *results)])
        self.groups = [list(group) for _, group in grouped]
        self.keeps = list(map(self._keeps, results))

    def _keeps(self, result: Term) -> Keeps:
        if result.reduces and result.dtype in (FLOAT32, FLOAT64):
            if self.groups[-1][0] not in result.axes:
                return Keeps.ROWS
            if result.primitive is reduce_sum and result.axes == set(self.groups[-1]):
                return Keeps.COLUMNS
        return Keeps.ELEMENTS

    @cached_property
    def _kernel(self) -> Kernel:
        return _Emitter(self).compiled()

    def run(self, values: dict[Term, Value], lengths: Shape) -> None:
        """Adds the results to the `values`."""
        extents = [math.prod([lengths[axis] for axis in group]) for group in self.groups]
        rows, first = math.prod(extents[:-1]), self.groups[-1][0]
        block = _SUMMED_ROWS if Keeps.COLUMNS in self.keeps else -(-_BLOCK_ELEMENTS // extents[-1])
        blocks, pieces = -(-rows // block), -(-extents[-1] // _PIECE)
        inputs = row_major(*[values[x] for x in self.inputs])
        values.update(zip(self.inputs, inputs, strict=True))
        stored = []
        for result, keeps in zip(self.results, self.keeps, strict=True):
            if keeps is Keeps.COLUMNS:
                shape = list(result.shape(lengths))
                shape[self.groups[0][0]] = blocks
                stored.append(np.zeros(shape, result.dtype))
            else:
                shape = [*lengths[:first], pieces, *[1] * (len(lengths) - first - 1)]
                stored.append(_runtime.empty(shape if keeps is Keeps.ROWS else lengths, result.dtype))
        self._kernel(blocks * pieces, rows, block, pieces, *extents, *inputs, *stored)
        for result, partial in zip(self.results, stored, strict=True):
            is_final = partial.shape == result.shape(lengths)
            values[result] = partial if is_final else result.by_primitive({result.operands[0]: partial}, lengths)


class _Emitter(Task):
    def __init__(self, sweep: Sweep) -> None:
        super().__init__()
        target, self.sweep = llvm.host_target(), sweep
        self.width = target.vector_bytes // (8 if any(x.dtype == FLOAT64 for x in sweep.terms) else 4)
        self.formats = Formats(target.native_half)
        rows, block_rows, pieces = self.arguments("i64", 3)
        self.extents = self.arguments("i64", len(sweep.groups))
        self.inputs = dict(zip(sweep.inputs, self.arguments("ptr", len(sweep.inputs)), strict=True))
        outputs = self.arguments("ptr", len(sweep.results))
        block, piece = self.divided(self.chunk, pieces)
        start, stop = self.part(piece, self.constant("i64", _PIECE), self.extents[-1])
        whole = stop & -self.width
        with self.loop(*self.part(block, block_rows, rows)) as row:
            starts = {
                Keeps.ELEMENTS: row * self.extents[-1],
                Keeps.ROWS: row * pieces + piece,
                Keeps.COLUMNS: block * self.extents[-1],
            }
            self.targets = [
                self.offset(pointer, memory_kind(x.dtype), starts[keeps])
                for x, keeps, pointer in zip(sweep.results, sweep.keeps, outputs, strict=True)
            ]
            self._row(row, start, whole, stop)

    def _row_of(self, x: Term, row: Register) -> Register:
        """The address at which an input has this row."""
        groups, position, stride = self.sweep.groups, self.constant("i64", 0), self.constant("i64", 1)
        if x.axes == self.sweep.axes:
            return self.offset(self.inputs[x], memory_kind(x.dtype), row * self.extents[-1])
        if groups[-1][0] in x.axes:
            stride = self.extents[-1]
        for number in reversed(range(len(groups) - 1)):
            row, index = self.divided(row, self.extents[number]) if number else (row, row)
            if groups[number][0] in x.axes:
                position, stride = position + index * stride, stride * self.extents[number]
        return self.offset(self.inputs[x], memory_kind(x.dtype), position)

    def _row(self, row: Register, start: Register, whole: Register, stop: Register) -> None:
        """Whole vectors lie between `start` and `whole`."""
        sweep = self.sweep
        self.sources = {x: self._row_of(x, row) for x in sweep.inputs}
        self.steady = {
            x: self.formats.loaded(self.load(pointer, memory_kind(x.dtype)), x.dtype)
            for x, pointer in self.sources.items()
            if sweep.groups[-1][0] not in x.axes
        }
        self.totals = {
            x: self.cell(self.constant(register_kind(x.dtype), _neutral(x), self.width))
            for x, keeps in zip(sweep.results, sweep.keeps, strict=True)
            if keeps is Keeps.ROWS
        }
        with self.each(start, whole, self.width) as column:
            self._vector(column, None)
        with self.when(whole < stop):
            self._vector(whole, slot_numbers(self, "i32", self.width) < self.cast("trunc", stop - whole, "i32"))
        for x, target in zip(sweep.results, self.targets, strict=True):
            if x in self.totals:
                total = self.load(self.totals[x], register_kind(x.dtype), self.width)
                self.store(target, self.across(functools.partial(_combined, x), total))

    def _vector(self, column: Register, mask: Register | None) -> None:
        def read(pointer: Register, x: Term) -> Register:
            kind = memory_kind(x.dtype)
            bits = self.load_where(mask, self.offset(pointer, kind, column), kind, self.width)
            return self.formats.loaded(bits, x.dtype)

        given = {x: self.steady.get(x) or read(pointer, x) for x, pointer in self.sources.items()}
        for x, keeps, target, value in zip(
            self.sweep.results, self.sweep.keeps, self.targets, self._bodies(given), strict=True
        ):
            if keeps is Keeps.ROWS:
                total = self.load(self.totals[x], value.kind, self.width)
                value = self.select(mask, value, _neutral(x)) if mask else value
                self.store(self.totals[x], _combined(x, total, value))
            else:
                bits = self.formats.storable(value + read(target, x) if keeps is Keeps.COLUMNS else value, x.dtype)
                self.store_where(mask, self.offset(target, bits.kind, column), bits)

    def _bodies(self, given: dict[Term, Register]) -> list[Register]:
        exprs: dict[Term, Expr] = {x: Expr("load", (), x.dtype) for x in given}
        for x in self.sweep.terms:
            if x not in given and x.constant is not None:
                exprs[x] = constant(x.constant, x.dtype)
            elif x not in given:
                operands = tuple(exprs[operand] for operand in x.operands)
                exprs[x] = Expr(x.primitive.name, operands, x.dtype) if x.primitive else operands[0]
        evaluator = Evaluator(Memory(self, self.formats, lambda _: None, ()), lambda *_: None)
        evaluator.looping = True
        results = evaluator.evaluate_from(
            {exprs[x]: y for x, y in given.items()}, map(exprs.__getitem__, self.sweep.bodies)
        )
        return [self.splat(value, self.width) for value in results]


def _neutral(reduction: Term) -> float:
    return 0.0 if reduction.primitive is reduce_sum else -math.inf


def _combined(reduction: Term, a: Register, b: Register) -> Register:
    operation = instructions_for("add" if reduction.primitive is reduce_sum else "maximum", reduction.dtype)
    assert operation
    return operation(a, b)
