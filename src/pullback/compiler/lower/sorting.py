"""Lowers `argsort`. Short lines count the elements that precede each one, and long ones go to the runtime's sort.

If only a few positions at one end of a long line are read, as for `topk`, the runtime selects those and sorts no more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pullback.compiler.ir import Access, Buffer, Expr, Index, Indices, RuntimeCall, expression
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.tensors import Tensor, Writer, domain, stored
from pullback.core.program import Op
from pullback.core.types import FLOAT32, FLOAT64, INDEX, Type, is_float
from pullback.primitives.sorting import argsort

_COUNTED = 48  # elements, up to which comparing all pairs in vectors is quicker
_KINDS = (FLOAT64, INDEX, np.dtype(np.uint64), FLOAT32)  # in the order of the runtime's numbers for them
_PRICE, _SELECTING_PRICE = 100, 10  # for each element
_MAX_SELECTED = 512  # the runtime has room for no more
_SELECTED_SHARE = 8  # selecting pays for up to one element in so many


def precedes(a: Expr, b: Expr) -> Expr:
    if not is_float(a.dtype):
        return expression("less", a, b)
    less_or_unordered = expression("bitwise_not", expression("less_equal", b, a))
    return expression("bitwise_and", less_or_unordered, expression("equal", a, a))


def _by_counting(writer: Writer, x: Tensor) -> Buffer:
    def comes_first(at: Indices) -> Expr:
        *line, own, other = at
        a, b = x.at((*line, own)), x.at((*line, other))
        is_earlier = expression("less", other.expr(), own.expr())
        first = expression("where", is_earlier, expression("bitwise_not", precedes(a, b)), precedes(b, a))
        return Expr("convert", (first,), INDEX)

    ranks = writer.reduce(Tensor(Type((*x.shape, x.shape[-1]), INDEX), comes_first), [len(x.shape)], "add")
    order, (axes, at) = Buffer(x.shape, INDEX), domain(x.shape)
    writer.assign(Access(order, (*at[:-1], Index.of(ranks.at(at)))), at[-1].expr(), axes)
    return order


def _call(writer: Writer, routine: str, sizes: Sequence[int], buffers: Sequence[Buffer], price: int) -> None:
    table = Buffer((len(sizes),), INDEX, "constant", np.array(sizes, INDEX))
    pointers = [Access(buffer, (Index(),) * len(buffer.shape)) for buffer in (table, *buffers)]
    writer.statements.append(RuntimeCall(routine, pointers, price, place=writer.place))


def _by_radix(writer: Writer, x: Tensor) -> Buffer:
    wide = FLOAT64 if is_float(x.dtype) else x.dtype if x.dtype in _KINDS else INDEX
    sizes = _KINDS.index(wide), math.prod(x.shape[:-1]), x.shape[-1]
    order, spare = Buffer(x.shape, INDEX), Buffer(x.shape, INDEX)
    _call(writer, "pb_argsort", sizes, [writer.materialise(x.converted(wide)), order, spare], _PRICE * x.type.size)
    return order


def _by_selecting(writer: Writer, x: Tensor, count: int, from_end: bool) -> Tensor:
    """Only `count` positions are right. The others repeat one of those, so they too are safe as indices."""
    *lines, length = x.shape
    x = x if x.dtype in _KINDS else x.converted(FLOAT32)
    sizes = _KINDS.index(x.dtype), math.prod(lines), length, count, from_end
    chosen = Buffer((*lines, count), INDEX)
    _call(writer, "pb_select", sizes, [x.buffer or writer.materialise(x), chosen], _SELECTING_PRICE * x.type.size)

    def element(at: Indices) -> Expr:
        rank = Index(length - 1).plus(at[-1], -1) if from_end else at[-1]
        return stored(chosen).at((*at[:-1], Index.of(expression("minimum", rank.expr(), count - 1))))

    return Tensor(Type(x.shape, INDEX), element, cost=1)


@lowers(argsort)
def _argsort(writer: Writer, op: Op, x: Tensor) -> Tensor:
    length, (box,) = x.shape[-1], op.params["read"]
    read = box[-1] if box else range(length)
    if length <= _COUNTED:
        return stored(_by_counting(writer, writer.as_view(x)))
    count = min(read.stop, length - read.start)
    if is_float(x.dtype) and count <= min(_MAX_SELECTED, length // _SELECTED_SHARE):
        return _by_selecting(writer, x, count, from_end=count < read.stop)
    return stored(_by_radix(writer, x))
