"""The lowerings that differ on a GPU: large products go to cuBLAS, and nothing long is left to a single thread."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pullback.backends.cuda import fourier, lists, solvers, sparse
from pullback.compiler.ir import Access, Axis, Buffer, Call, Expr, Index, Indices, Statement
from pullback.compiler.ir import expression as e
from pullback.compiler.loops.reductions import identity
from pullback.compiler.lower import matmul, operations
from pullback.compiler.lower.lapack import LAPACK
from pullback.compiler.lower.sorting import precedes
from pullback.compiler.lower.tensors import Tensor, Writer, domain, stored
from pullback.core.primitive import Primitive
from pullback.core.program import Op
from pullback.core.types import INDEX, Type, accumulator, is_float
from pullback.primitives import reduction
from pullback.primitives.contraction import contract, extents, roles
from pullback.primitives.fourier import fourier_parts
from pullback.primitives.lists import combine
from pullback.primitives.sorting import argsort

LIBRARY_TERMS = 1 << 20  # a smaller product gains more by sharing a kernel with its neighbours
LONG_LINE = 256  # elements of a sort or a running total; a thread takes a shorter line whole

_copies = WeakKeyDictionary[Tensor, list[tuple[list[Statement], Tensor]]]()  # of an operand, each with its block


class Matrix(NamedTuple):
    """How cuBLAS finds the matrices of a batch, which it reads by columns. Distances are in elements."""

    transposed: bool
    leading: int
    batch: int


@dataclass(eq=False)
class Product(Call):
    """`pointers` are `a`, `b` and the result, a batch of `m` by `n` matrices that each sum `k` terms."""

    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix

    @property
    def stores(self) -> Sequence[Access]:
        return self.pointers[2:]


def _in_place(
    x: Tensor, labels: Sequence[int], groups: Sequence[Sequence[int]], lengths: Mapping[int, int]
) -> tuple[Access, Matrix] | None:
    """The first element and the layout of `x`, if cuBLAS can read it where it is. `groups`: batch, rows, columns."""
    at = domain(x.shape)[1]
    if not x.is_load or (element := x.at(at).detail).bounds:
        return None
    steps = dict(element.flat.terms)
    strides = {label: steps.get(index.terms[0][0], 0) for label, index in zip(labels, at, strict=True) if index.terms}
    merged = []
    for group in groups:
        moving = [label for label in group if label in strides]
        if any(strides[a] != strides[b] * lengths[b] for a, b in itertools.pairwise(moving)):
            return None
        merged.append(strides[moving[-1]] if moving else 0)
    (batch, down, across), (_, rows, columns) = merged, (math.prod(lengths[n] for n in group) for group in groups)
    fits = (down == 1 and rows <= across < 2**31) or (across == 1 and columns <= down < 2**31)
    if not fits or batch < 0 or not all(isinstance(term, Axis) for term in steps):
        return None
    return x.at([Index()] * len(at)).detail, Matrix(down != 1, max(down, across), batch)


def _operand(
    writer: Writer, x: Tensor, labels: Sequence[int], groups: Sequence[Sequence[int]], lengths: Mapping[int, int]
) -> tuple[Access, Matrix]:
    """A copy serves later products of the same block too, unless it is larger than what it was made from."""
    earlier = [copy for block, copy in _copies.get(x, ()) if block is writer.statements]
    for source in [x, *earlier]:
        if found := _in_place(source, labels, groups, lengths):
            return found
    batch, rows, columns = groups
    last = next(label for label in reversed(labels) if lengths[label] > 1)
    order = [*batch, *columns, *rows] if last in rows else [*batch, *rows, *columns]
    copy = writer.copy(x.permuted(labels, order)).permuted(order, labels)
    if not x.is_load or x.type.size <= x.sample.detail.buffer.size:
        _copies.setdefault(x, []).append((writer.statements, copy))
    found = _in_place(copy, labels, groups, lengths)
    assert found
    return found


def _contract(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor:
    """A convolution is a product with a view of windows, which is copied out here."""
    left, right, out = labels = op.params["labels"]
    lengths, sides = extents(a.type, b.type, labels), matmul.sides(op)
    batch, rows, columns, summed = groups = roles(labels)
    fits = all(math.prod(lengths[label] for label in group) < 2**31 for group in groups)
    if not (is_float(a.dtype) and fits and matmul.pays(sides) and math.prod(lengths.values()) >= LIBRARY_TERMS):
        return operations.summed_products(writer, op, a, b)
    if out[-1] in rows:
        a, b, left, right, rows, columns = b, a, right, left, columns, rows
    # Read by columns, the result is its own transpose, and so the product of the transposes in the other order.
    first, first_layout = _operand(writer, b, right, (batch, columns, summed), lengths)
    second, second_layout = _operand(writer, a, left, (batch, summed, rows), lengths)
    order = batch + rows + columns
    result = stored(Buffer(tuple(lengths[label] for label in order), a.dtype))
    count, m, n, k = (math.prod(lengths[label] for label in group) for group in (batch, columns, rows, summed))
    pointers = [first, second, result.at([Index()] * len(order)).detail]
    writer.statements.append(Product("gemm", pointers, count * m * n * k, count, m, n, k, first_layout, second_layout))
    return result if order == list(out) else result.permuted(order, out)


def _running(writer: Writer, op: Op, x: Tensor) -> Tensor:
    """Each pass doubles how far back an element's total reaches (Hillis and Steele, 1986)."""
    axis, combine = op.params["axis"], operations.COMBINES[op.primitive]
    n = x.shape[axis]
    if n <= LONG_LINE or x.type.size >= n * n:
        whole: Tensor = operations.RULES[op.primitive](writer, op, x)
        return whole

    def doubled(totals: Tensor, reach: int) -> Tensor:
        def element(at: Indices) -> Expr:
            back = at[axis].plus(-reach).expr()
            earlier = totals.at((*at[:axis], Index.of(e("maximum", back, 0)), *at[axis + 1 :]))
            term = e("where", e("less", back, 0), identity(combine, totals.dtype), earlier)
            return e(combine, term, totals.at(at))

        return writer.copy(Tensor(totals.type, element))

    totals = writer.as_view(x.converted(accumulator(x.dtype)))
    for power in range((n - 1).bit_length()):
        totals = doubled(totals, 1 << power)
    return totals.converted(x.dtype)


def _argsort(writer: Writer, op: Op, x: Tensor) -> Tensor:
    """A merge sort in which each position searches for its own element (Odeh and others, "Merge Path", 2012)."""
    n = x.shape[-1]
    passes, keys = (n - 1).bit_length(), writer.copy(x)
    order = writer.copy(Tensor(Type(x.shape, INDEX), lambda at: at[-1].expr()))

    def entry(values: Tensor, at: Indices, position: Expr) -> Expr:
        return values.at((*at[:-1], Index.of(e("minimum", position, n - 1))))

    def start(at: Indices) -> Expr:
        return e("bitwise_and", at[-1].expr(), e("multiply", width, -2))

    def placed(at: Indices, left: Expr, last: Index) -> tuple[Expr, Expr]:
        """Whether an element of the left run lands at `last` or before, and its rival for that place."""
        middle = e("add", start(at), width)
        right = e("subtract", e("add", middle, last.expr()), left)
        spent = e("less_equal", e("minimum", e("add", middle, width), n), right)
        loses = precedes(entry(keys, at, e("maximum", right, 0)), entry(keys, at, e("maximum", left, 0)))
        exists = e("less", left, e("minimum", middle, last.plus(1).expr()))
        return e("bitwise_and", exists, e("bitwise_or", spent, e("bitwise_not", loses))), right

    def advanced(at: Indices) -> Expr:
        further = e("add", cursor.at(at), e("right_shift", width, halving.expr()))
        return e("where", placed(at, e("subtract", further, 1), at[-1].plus(-1))[0], further, cursor.at(at))

    def chosen(at: Indices) -> Expr:
        wins, right = placed(at, cursor.at(at), at[-1])
        return e("where", wins, cursor.at(at), right)

    def merged(values: Tensor) -> Tensor:
        return Tensor(values.type, lambda at: entry(values, at, cursor.at(at)))

    with writer.for_each((passes,)) as (step,):
        width = e("left_shift", 1, step.expr())
        cursor = writer.copy(Tensor(order.type, start))  # the first of the left run that lands no earlier
        with writer.for_each((passes,)) as (halving,):
            writer.overwrite(cursor, Tensor(cursor.type, advanced))
        writer.overwrite(cursor, Tensor(cursor.type, chosen))
        writer.overwrite_together([(values, merged(values)) for values in (keys, order)])
    return order


RULES = ChainMap[Primitive | str, operations.Rule](
    {
        contract: _contract,
        reduction.cumsum: _running,
        reduction.cumprod: _running,
        reduction.cummax: _running,
        reduction.cummin: _running,
        argsort: _argsort,
        combine: sparse.combine,
        fourier_parts: fourier.lower,
        LAPACK: solvers.call,
    },
    lists.RULES,
    operations.RULES,
)
