"""The gradient through `x @ x.T` is `g @ x + g.T @ x`. This makes it `(g + g.T) @ x`, for any product of that kind."""

from __future__ import annotations

import math
from typing import NamedTuple

from pullback.compiler.rewrite.definitions import definition, key_of
from pullback.core.types import Value, accumulator
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import add_terms
from pullback.primitives.shape import permute, transpose

_LEAST_USES = 16  # of each element of `g` in a product, which repay transposing it


class _Labelled(NamedTuple):
    value: Value
    labels: tuple[int, ...]


def _untransposed(x: Value, labels: tuple[int, ...]) -> _Labelled:
    primitive, args, params = definition(x)
    if primitive is not transpose:
        return _Labelled(x, labels)
    return _Labelled(args[0], tuple(labels[params["axes"].index(axis)] for axis in range(x.ndim)))


def _factors(x: Value) -> list[_Labelled]:
    """Those of a product, or none. The axes of `x` are labelled with their numbers, and summed axes with later ones."""
    product, axes = _untransposed(x, tuple(range(x.ndim)))
    primitive, args, params = definition(product)
    if primitive is not contract:
        return []
    *operands, out = params["labels"]
    kept = dict(zip(out, axes, strict=True))
    renamed = (tuple(kept.get(label, x.ndim + label) for label in own) for own in operands)
    return list(map(_untransposed, args, renamed))


def _merged(first: Value, second: Value) -> Value:
    ours, theirs, out = _factors(first), _factors(second), tuple(range(first.ndim))
    if not (ours and theirs) or first.shape != second.shape:
        return None
    if key_of(_untransposed(first, out).value) == key_of(_untransposed(second, out).value):
        return None  # one product, as in the derivative of its square
    if key_of(ours[0].value) != key_of(theirs[0].value):
        theirs.reverse()
    if any(key_of(a.value) != key_of(b.value) for a, b in zip(ours, theirs, strict=True)):
        return None
    for (g, x), (other_g, other_x) in ((ours, theirs), (ours[::-1], theirs[::-1])):
        pairs = list(zip(other_x.labels, x.labels, strict=True))
        if any(a != b and min(a, b) < first.ndim for a, b in pairs):
            continue  # `x` plays different parts in the two
        uses = math.prod(n for n, label in zip(x.value.shape, x.labels, strict=True) if label not in g.labels)
        labels = [dict(pairs).get(label, label) for label in other_g.labels]
        if uses >= _LEAST_USES and sorted(labels) == sorted(g.labels):
            both = add_terms(g.value, permute(g.value, list(map(labels.index, g.labels))))
            return contract(both, x.value, labels=(g.labels, x.labels, out))
    return None


def as_one_product(x: Value, y: Value) -> Value:
    """`x + y`, or None. `x` may be a sum that ends in its product."""
    if accumulator(x.dtype) != x.dtype:
        return None  # `g + g.T` could overflow in 16 bits, where the products are summed in 32
    primitive, terms, _ = definition(x)
    if primitive is add_terms:
        return None if (merged := _merged(terms[1], y)) is None else add_terms(terms[0], merged)
    return _merged(x, y)
