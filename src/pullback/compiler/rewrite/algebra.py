"""The identities by which `simplify` replaces one operation. Those of scatters and embeddings are in `updates`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from pullback.compiler.rewrite.definitions import definition, key_of, known_number, unbroadcast
from pullback.compiler.rewrite.grams import as_one_product
from pullback.compiler.rewrite.powers import cheaper_power
from pullback.compiler.rewrite.updates import (
    added_part,
    added_to_row,
    as_addition,
    few_entries,
    is_scattered,
    put_back,
    scattered_elsewhere,
)
from pullback.core.primitive import Params, Primitive
from pullback.core.trace import Tracer
from pullback.core.types import Value, is_float, type_of
from pullback.primitives import elementwise as ew
from pullback.primitives import shape as sh
from pullback.primitives.indexing import scatter_add, scatter_set
from pullback.primitives.reduction import argmax, argmin, reduce_max, reduce_min


def rewritten(primitive: Primitive, args: Sequence[Value], params: Params) -> Value:
    """A cheaper value that equals the operation's result, or None."""
    if isinstance(primitive, ew.Elementwise):
        cores = [unbroadcast(x) for x in args]
        result = _ALGEBRA[primitive](*cores) if primitive in _ALGEBRA else None
        if result is None and any(core is not x for core, x in zip(cores, args, strict=True)):
            result = primitive(*cores, **params)
        return None if result is None else sh.broadcast_to(result, np.broadcast_shapes(*(x.shape for x in args)))
    if primitive in (sh.reshape, sh.transpose, sh.take_window, sh.embed, sh.reduce_sum):
        number = known_number(args[0])
        if number is not None and (number == 0 or primitive not in (sh.embed, sh.reduce_sum)):
            shape = primitive.infer(type_of(args[0]), **params).shape
            return sh.broadcast_to(number, shape)
    if primitive is sh.reshape and (inner := definition(args[0])).primitive is sh.reshape:
        return sh.reshape_to(inner.args[0], params["shape"])
    if primitive is sh.transpose and (inner := definition(args[0])).primitive is sh.transpose:
        return sh.permute(inner.args[0], [inner.params["axes"][axis] for axis in params["axes"]])
    if primitive in (sh.reshape, sh.embed) and (entries := few_entries(args[0])):
        return scattered_elsewhere(entries, args[0], **params)
    if primitive is scatter_add and not args[2].shape and is_scattered(args[1], (scatter_add,)):
        return added_to_row(*args)
    if primitive in (scatter_add, scatter_set) and all(not index.shape for index in args[2:]):
        return (as_addition if primitive is scatter_set else put_back)(*args)
    if primitive is scatter_add and args[1].shape == args[2].shape:
        maker, parts, where = definition(args[1])
        if maker is sh.embed:  # the zeros around the part would add nothing
            indices = (sh.take_window(index, window=where["window"], shape=parts[0].shape) for index in args[2:])
            return scatter_add(args[0], parts[0], *indices, **params)
    if primitive in (argmax, argmin):
        (x,), axis = args, params["axis"]
        best = (reduce_max if primitive is argmax else reduce_min)(x, axes=(axis,))
        hits = ew.bitwise_or(ew.equal(x, sh.reshape_to(best, sh.kept(x.shape, [axis]))), ew.not_equal(x, x))
        positions = sh.reshape_to(sh.iota(count=x.shape[axis]), (x.shape[axis], *(1,) * (x.ndim - axis - 1)))
        return reduce_min(ew.where(hits, positions, x.shape[axis]), axes=(axis,))
    return None


def _either_order(rule: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda x, y: rule(y, x) if (result := rule(x, y)) is None else result


def _multiply(x: Value, y: Value) -> Value:
    return x if known_number(y) == 1 else None


def _scale(x: Value, y: Value) -> Value:
    if known_number(y) == 0:
        return y
    if not isinstance(y, Tracer) and not y.any():  # zeros of both signs
        return y.dtype.type(0)
    ordinary = not isinstance(y, Tracer) and np.isfinite(y).all() and y.all()
    return ew.multiply(x, y) if ordinary or x is y else None


def _add_terms(x: Value, y: Value) -> Value:
    if known_number(y) == 0:
        return x
    if (whole := _reunited(x, y)) is not None:
        return whole
    if (product := as_one_product(x, y)) is not None:
        return product
    return added_part(x, y) if x.shape == y.shape else None


def _reunited(x: Value, y: Value) -> Value:
    """The cotangent that a `where` dealt out to its two sides, if these are the two parts."""
    first, second = definition(x), definition(y)
    if first.primitive is not ew.where or second.primitive is not ew.where:
        return None
    opposite = definition(first.args[0])
    complements = opposite.primitive is ew.bitwise_not and key_of(opposite.args[0]) == key_of(second.args[0])
    same = key_of(first.args[1]) == key_of(second.args[1])
    else_zero = all(known_number(part.args[2]) == 0 for part in (first, second))
    return first.args[1] if complements and same and else_zero else None


def _divide(x: Value, y: Value) -> Value:
    number = known_number(y)
    exact = number is not None and abs(np.frexp(number)[0]) == 0.5 and 2.0**-14 <= abs(number) <= 2.0**14
    return ew.multiply(x, 1 / number) if exact else None


def _negative(x: Value) -> Value:
    primitive, args, _ = definition(x)
    return args[0] if primitive is ew.negative else None


_ALGEBRA: dict[Primitive, Callable[..., Value]] = {
    ew.stop_gradient: lambda x: x,
    ew.multiply: _either_order(_multiply),
    ew.scale: _either_order(_scale),
    ew.add_terms: _either_order(_add_terms),
    ew.add: _either_order(lambda x, y: x if known_number(y) == 0 and not is_float(x.dtype) else None),
    ew.divide: _divide,
    ew.power: cheaper_power,
    ew.negative: _negative,
    ew.where: lambda c, x, y: None if known_number(c) is None else x if known_number(c) else y,
}
