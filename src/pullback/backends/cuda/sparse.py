"""Products of a csr matrix and a dense one: by cuSPARSE, or by a kernel of our own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pullback.backends.cuda.lists import at_once, store
from pullback.compiler.ir import Access, Axis, Call, Expr, Index, Statement, walk
from pullback.compiler.lists import length_of, new_list, repeat
from pullback.compiler.sorting import expression as e
from pullback.compiler.tensors import Tensor, Writer, combination, domain, filled
from pullback.core.program import Op
from pullback.core.types import INDEX, Shape, Type, accumulator, is_float

LIBRARY_TERMS = 1 << 20  # were the matrix dense. How many entries it has, only the run can tell


@dataclass(eq=False)
class SparseProduct(Call):
    """`pointers` are the number of entries; the starts, columns and values of a matrix of that `shape`; a table with
    `width` columns; and the result, in 32 bits or more. `otherwise` does the same without the library."""

    shape: Shape
    width: int
    transposed: bool
    by_columns: bool  # how the table is stored
    otherwise: list[Statement]

    @property
    def stores(self) -> Sequence[Access]:
        return self.pointers[-1:]


def _by_threads(writer: Writer, result: Tensor, transposed: bool, table: Tensor, *matrix: Tensor) -> None:
    """A thread takes one row of the matrix and one column of the table, so neighbours read neighbouring elements."""
    (starts, positions, *weights), wide = matrix, accumulator(result.dtype)
    if transposed:
        writer.overwrite(result, filled(result.shape, 0, result.dtype))
    block = table.shape[not table.type.stacked :]
    with at_once(writer, e("subtract", length_of(starts), 1), block) as (i, *rest):
        total = result if transposed else writer.copy(filled((), 0, wide))
        with repeat(writer, e("subtract", starts.at([i.plus(1)]), starts.at([i]))) as offset:
            k = Index.of(starts.at([i])).plus(offset)
            j = Index.of(positions.at([k]))
            factors = [*(x.at([k]) for x in weights), table.at([i if transposed else j, *rest])]
            factors = [Expr("convert", (x,), wide) for x in factors]
            store(writer, total, [j, *rest] * transposed, e("multiply", *factors) if weights else factors[0], "add")
        if not transposed:
            store(writer, result, [i, *rest], total.converted(result.dtype).at(()))


def _in_place(x: Tensor, by_columns: bool = False) -> Access | None:
    """The first element of a list or an array that is a whole buffer, in that order or else in that of rows."""
    at = (*[Index.of(Axis(None))] * x.type.stacked, *domain(x.shape)[1])
    shape = (1,) * x.type.stacked + x.shape
    steps = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    if by_columns:
        steps = [1, *(n * shape[0] for n in steps[1:])]
    if (element := x.at(at)).op != "load" or element.detail.bounds:
        return None
    buffer, wanted = element.detail.buffer, combination(0, steps, at)
    found = combination(0, buffer.strides, element.detail.indices)
    same = found.constant == 0 and dict(found.terms) == dict(wanted.terms)
    return Access(buffer, (Index(),) * len(buffer.shape)) if same else None


def _first(writer: Writer, x: Tensor) -> Access:
    access = _in_place(x) or _in_place(writer.copy(x))
    assert access
    return access


def combine(writer: Writer, op: Op, table: Tensor, starts: Tensor, positions: Tensor, *weights: Tensor) -> list[Tensor]:
    type, size = op.outputs[0].type, op.params.get("size")
    table, dtype = writer.as_view(table), type.dtype if type.stacked else accumulator(type.dtype)
    if size is not None and dtype.itemsize < 4:  # which threads cannot add to at once
        dtype = INDEX
    result = new_list(writer, Type(type.shape, dtype, type.stacked), e("subtract", length_of(starts), 1))
    with writer.block() as statements:
        _by_threads(writer, result, size is not None, table, starts, positions, *weights)
    regular = weights and not (type.stacked or table.type.stacked) and is_float(dtype) and table.dtype == type.dtype
    if regular and type.size * table.shape[0] >= LIBRARY_TERMS:
        assert positions.length
        shape = (type.shape[0], table.shape[0])[:: 1 if size is None else -1]
        columns = None if _in_place(table) else _in_place(table, by_columns=True)
        pointers = [_first(writer, x) for x in (positions.length, starts, positions, weights[0])]
        pointers += [columns or _first(writer, table), _first(writer, result)]
        layout = shape, math.prod(type.shape[1:]), size is not None, columns is not None
        statements = [SparseProduct("spmm", pointers, LIBRARY_TERMS, *layout, statements)]
    writer.statements += statements
    return [result.converted(type.dtype) if dtype != type.dtype else result]


def keep_loops_whole(block: list[Statement], on_host: bool = True) -> None:
    """A loop or branch whose only calls are sparse products does without them, and so needs no host."""
    for statement in block:
        stays = any(isinstance(s, Call) and not isinstance(s, SparseProduct) for s in walk([statement]))
        for inner in statement.blocks:
            keep_loops_whole(inner, stays)
    if not on_host:
        block[:] = [t for s in block for t in (s.otherwise if isinstance(s, SparseProduct) else [s])]
