"""Lowers `argsort`. Short lines count the elements that precede each one, and long ones go to the runtime's sort."""

from __future__ import annotations

import math

import numpy as np

from pullback.compiler.ir import Access, Buffer, Expr, Index, Indices, RuntimeCall, expression
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.tensors import Tensor, Writer, domain, stored
from pullback.core.program import Op
from pullback.core.types import FLOAT64, INDEX, Type, is_float
from pullback.primitives.sorting import argsort

_COUNTED = 48  # elements, up to which comparing all pairs in vectors is quicker
_KINDS = (FLOAT64, INDEX, np.dtype(np.uint64))  # in the order of the runtime's numbers for them
_PRICE = 100  # for each element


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


def _by_radix(writer: Writer, x: Tensor) -> Buffer:
    wide = FLOAT64 if is_float(x.dtype) else x.dtype if x.dtype in _KINDS else INDEX
    sizes = np.array([_KINDS.index(wide), math.prod(x.shape[:-1]), x.shape[-1]], INDEX)
    order, spare = Buffer(x.shape, INDEX), Buffer(x.shape, INDEX)
    buffers = [Buffer(sizes.shape, INDEX, "constant", sizes), writer.materialise(x.converted(wide)), order, spare]
    pointers = [Access(buffer, (Index(),) * len(buffer.shape)) for buffer in buffers]
    writer.statements.append(RuntimeCall("pb_argsort", pointers, _PRICE * x.type.size, place=writer.place))
    return order


@lowers(argsort)
def _argsort(writer: Writer, op: Op, x: Tensor) -> Tensor:
    return stored(_by_counting(writer, writer.as_view(x)) if x.shape[-1] <= _COUNTED else _by_radix(writer, x))
