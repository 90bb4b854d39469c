"""`contract`: the one product of two arrays behind `matmul`, `dot` and `einsum`.

`labels` names the axes of the left operand, the right operand and the result with integers. A label
stands in at least two of the three, at most once in each, and those missing from the result are summed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback.core.errors import error
from pullback.core.primitive import NEVER, Params, Primitive, Pullback, Work
from pullback.core.services import services
from pullback.core.types import FLOAT32, Type, Value, accumulator
from pullback.primitives import summation
from pullback.primitives.elementwise import add_terms
from pullback.primitives.kinds import Declared
from pullback.primitives.shape import sized
from pullback.primitives.sparse import product_cotangent

Labels = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]

_MANY_PRODUCTS = 1 << 20  # from about here on, BLAS would wake its threads


class Roles(NamedTuple):
    """The labels by the part they play in a batch of matrix products."""

    batch: list[int]
    rows: list[int]
    columns: list[int]
    summed: list[int]


def roles(labels: Labels) -> Roles:
    left, right, out = labels
    return Roles(
        [label for label in out if label in left and label in right],
        [label for label in out if label not in right],
        [label for label in out if label not in left],
        [label for label in left if label not in out],
    )


def extents(a: Type, b: Type, labels: Labels) -> dict[int, int]:
    lengths = dict(zip(labels[0], a.shape, strict=True))
    for label, n in zip(labels[1], b.shape, strict=True):
        if lengths.setdefault(label, n) != n:
            cause = f"cannot multiply the shapes {a.shape} and {b.shape}: an axis of {lengths[label]} meets one of {n}"
            raise error(ValueError, cause, "The axes that are paired must be equally long; a transpose may be missing.")
    return lengths


def _compute(a: Value, b: Value, labels: Labels) -> Value:
    batch, rows, columns, summed = roles(labels)
    lengths = extents(a, b, labels)
    if rows and columns and list(labels[2]) == batch + columns + rows:  # so that the result is row-major
        return _compute(b, a, (labels[1], labels[0], labels[2]))

    def matrices(x: Value, own: Sequence[int], *groups: list[int]) -> Value:
        ordered = x.transpose([own.index(label) for group in groups for label in group])
        shape = [math.prod(lengths[label] for label in group) for group in groups]
        return ordered.reshape(shape).astype(accumulator(x.dtype), copy=False)

    def both(*leading: list[int]) -> tuple[Value, Value]:
        return matrices(a, labels[0], *leading, rows, summed), matrices(b, labels[1], *leading, summed, columns)

    is_large = a.dtype == FLOAT32 and rows and columns and math.prod(lengths.values()) >= _MANY_PRODUCTS
    sides = (math.prod(lengths[label] for label in group) for group in (rows, columns, summed))
    if is_large and (ours := services().eager().matrices).suits(*sides):
        product = ours.multiply(*both(*([label] for label in batch)))
    else:
        product = summation.matmul(*both(batch))
    order = batch + rows + columns
    product = product.astype(a.dtype, copy=False).reshape([lengths[label] for label in order])
    return product.transpose([order.index(label) for label in labels[2]])


def _infer(a: Type, b: Type, labels: Labels) -> Type:
    lengths = extents(a, b, labels)
    return sized(tuple(lengths[label] for label in labels[2]), a.dtype)


def _batch(args: Sequence[Value], batched: Sequence[bool], labels: Labels) -> Value:
    lane = 1 + max((*labels[0], *labels[1]), default=0)
    extended = ((lane, *own) if flag else own for own, flag in zip(labels, (*batched, True), strict=True))
    return contract(*args, labels=tuple(extended))


class Bilinear(Primitive):
    """A sum of plain products of two operands' elements, in which 0 times NaN is NaN."""

    work, fails_on, keeps_zeros = Work.PRODUCT, NEVER, False
    linear_in = (0, 1)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        (a, b), (da, db) = args, tangents
        out = self(a, b, **params)
        terms = [self(x, y, **params) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        return out, add_terms(*terms) if len(terms) == 2 else terms[0]


class _Contract(Bilinear, Declared):
    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        (a, b), (left, right, out) = args, params["labels"]
        return self(a, b, **params), lambda ct: [
            product_cotangent(a, lambda ct: self(ct, b, labels=(out, right, left)), ct) if active[0] else None,
            product_cotangent(b, lambda ct: self(a, ct, labels=(left, out, right)), ct) if active[1] else None,
        ]


contract: Declared = _Contract("contract", Work.PRODUCT, _compute, _infer, _batch)
