"""How elementwise primitives, views, reductions and products become a recipe for an element or a few statements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback.compiler.ir import (
    Access,
    Axis,
    Buffer,
    Expr,
    Index,
    Indices,
    Repeat,
    Unhurried,
    Wrapped,
    constant,
    expression,
)
from pullback.compiler.loops.reductions import identity
from pullback.compiler.lower import matmul
from pullback.compiler.lower.layouts import with_results_in_line
from pullback.compiler.lower.tensors import Tensor, Writer, combination, domain, filled, stored
from pullback.core.primitive import Primitive
from pullback.core.program import Op
from pullback.core.types import INDEX, Shape, Type, accumulator, is_float
from pullback.primitives import checks, indexing, reduction
from pullback.primitives import elementwise as ew
from pullback.primitives import shape as sh
from pullback.primitives.contraction import contract, extents
from pullback.primitives.windows import fold, windows

Rule = Callable[..., Any]
RULES: dict[Primitive | str, Rule] = {}
_UNROLLED_TAPS = 16
SERIAL_COST = 8  # a costlier operand of a loop that must run in order is computed beforehand, in vectors
_OVERLAID = 2  # parts of a concatenation that are cheaper to read in place than to copy,
_LARGE = 2048  # if they have more elements than this


def lowers(*primitives: Primitive | str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _affine(op: str, args: Sequence[Expr]) -> Expr | None:
    """Keeps arithmetic on positions as an `Index`, whose range and stride the later passes know."""
    if any(x.dtype != INDEX or x.op not in ("index", "constant") for x in args):
        return None
    a, b = Index.of(args[0]), Index.of(args[-1])
    if op in ("add", "subtract"):
        result = a.plus(b, 1 if op == "add" else -1)
    elif op == "multiply" and not (a.terms and b.terms):
        result = Index().plus(a, b.constant) if a.terms else Index().plus(b, a.constant)
    else:
        return None
    return result.expr() if all(abs(n) < 2**31 for n in (result.constant, *(n for _, n in result.terms))) else None


def _checked_index(op: Op, index: Expr) -> Expr:
    size, place = op.params["size"], op.params["place"]
    if index.dtype == INDEX and Index.of(index).within(size):
        return index
    signed, wide = index.dtype.kind == "i", Expr("convert", (index,), INDEX)
    inside = expression("bitwise_and", expression("less_equal", -size * signed, wide), expression("less", wide, size))
    failure = lambda n: indexing.out_of_range(n if signed else n % 2**64, size, place)
    return Wrapped(size).around(Expr("require", (wide, inside), INDEX, failure))


def lower_elementwise(writer: Writer, op: Op, *args: Tensor) -> Tensor:
    primitive = op.primitive
    assert isinstance(primitive, ew.Elementwise), f"{primitive} has no lowering"
    name, type, place = primitive.name, op.outputs[0].type, writer.place

    def element(indices: Indices) -> Expr:
        operands = [x.broadcast_at(indices) for x in args]
        if op.primitive is ew.where and operands[0].op == "constant":
            return operands[1 if operands[0].detail else 2]
        if op.primitive is indexing.check_index:
            return _checked_index(op, *operands)
        if op.primitive is ew.power and type.dtype.kind == "i":
            natural = expression("less_equal", constant(0, type.dtype), operands[1])
            operands[1] = Expr("require", (operands[1], natural), type.dtype, lambda _: ew.negative_power(place))
        return _affine(name, operands) or Expr(name, tuple(operands), type.dtype, place)

    sample = element(domain(type.shape)[1]) if type.dtype == INDEX else None
    cost = 0 if sample and sample.op == "index" else primitive.cost + sum(x.cost for x in args)
    return Tensor(type, element, cost, 1 + max(x.depth for x in args))


@lowers(checks.require)
def _require(writer: Writer, op: Op, holds: Tensor) -> list[Tensor]:
    (axes, at), refusal, place = domain(holds.shape), op.params["refusal"], op.place
    if refusal.urgent:
        writer.require(holds.at(at), axes, lambda _: refusal.at(place))
        return [holds]
    writer.require(holds.at(at), axes, Unhurried(lambda _: refusal.at(place)))
    return [filled(holds.shape, True, holds.dtype)]


@lowers(sh.iota)
def _iota(writer: Writer, op: Op) -> Tensor:
    return Tensor(op.outputs[0].type, lambda indices: indices[0].expr())


@lowers(sh.broadcast)
def _broadcast(writer: Writer, op: Op, x: Tensor) -> Tensor:
    return Tensor(op.outputs[0].type, x.broadcast_at, x.cost, x.depth + 1)


@lowers(sh.transpose)
def _transpose(writer: Writer, op: Op, x: Tensor) -> Tensor:
    return x.permuted(range(len(x.shape)), op.params["axes"])


def in_window(window: sh.Window, indices: Indices) -> list[Index]:
    return [Index(start).plus(index, step) for (start, step), index in zip(window, indices, strict=True)]


@lowers(sh.take_window)
def _slice(writer: Writer, op: Op, x: Tensor) -> Tensor:
    return x.view(op.params["shape"], functools.partial(in_window, op.params["window"]))


def _tapped(op: Op, indices: Indices) -> Indices:
    """The element that a tap of a sliding window stands for."""
    rank = len(op.params["strides"])
    axes = zip(op.params["dilations"], op.params["strides"], indices[-2 * rank :], indices[-rank:], strict=False)
    return (*indices[: -2 * rank], *(combination(0, axis[:2], axis[2:]) for axis in axes))


@lowers(windows)
def _windows(writer: Writer, op: Op, x: Tensor) -> Tensor:
    return x.view(op.outputs[0].type.shape, functools.partial(_tapped, op))


@lowers(fold)
def _fold(writer: Writer, op: Op, x: Tensor) -> Tensor:
    rank = len(op.params["strides"])
    sizes = x.shape[-2 * rank : -rank]
    wide = x.converted(accumulator(x.dtype, math.prod(sizes)))
    result = writer.materialise(filled(op.outputs[0].type.shape, 0, wide.dtype))
    # The elements of one tap never coincide, so a statement for each tap can be vectorised.
    unrolled = sizes if math.prod(sizes) <= _UNROLLED_TAPS else ()
    for tap in itertools.product(*map(range, unrolled)):
        loops, rest = domain(x.shape[: -2 * rank] + x.shape[-2 * rank + len(tap) :])
        indices = (*rest[: len(x.shape) - 2 * rank], *map(Index, tap), *rest[len(x.shape) - 2 * rank :])
        writer.assign(Access(result, _tapped(op, indices)), wide.at(indices), loops, "add")
    return stored(result).converted(x.dtype)


def _reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new dimensions that hold the same elements, without those of length 1."""
    olds, news = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while difference := math.prod(old[d] for d in before) - math.prod(new[d] for d in after):
            if difference < 0:
                before.append(olds.pop(0))
            else:
                after.append(news.pop(0))
        groups.append((before, after))
    return groups


@lowers(sh.reshape)
def _reshape(writer: Writer, op: Op, x: Tensor) -> Tensor:
    """Merged dimensions are addressed by running past the end of the last, so they must be adjacent in memory."""
    shape = op.params["shape"]
    groups = _reshape_groups(x.shape, shape)
    if x.buffer is None and any(len(before) > 1 for before, _ in groups):
        x = writer.copy(x)

    def mapping(indices: Indices) -> list[Index]:
        old = [Index()] * len(x.shape)
        for before, after in groups:
            steps = [math.prod(shape[d + 1 : after[-1] + 1]) for d in after]
            old[before[-1]] = combination(0, steps, [indices[d] for d in after])
        return old

    return x.view(shape, mapping)


def _bounded(element: Expr, indices: Sequence[Index], shape: Shape) -> Expr:
    """An element of a view, or zero if `indices` fall outside its `shape`."""
    bounds = tuple((index, n) for index, n in zip(indices, shape, strict=True) if not index.within(n))
    return Access(element.detail.buffer, element.detail.indices, bounds).load()


def _is_window(x: Tensor) -> bool:
    """Whether it is read from a buffer by index arithmetic alone, even at positions outside its shape.

    An index that needs no check inside the shape gets one outside it, which would raise.
    """
    if x.sample.op != "load" or x.sample.detail.bounds:
        return False
    anywhere = tuple(Index.of(Axis(None)) for _ in x.shape)
    return not x.broadcast_at(anywhere).detail.computed


@lowers(sh.embed)
def _embed(writer: Writer, op: Op, x: Tensor) -> Tensor:
    window, type = op.params["window"], op.outputs[0].type
    if x.type.size == 0 or any(abs(step) != 1 and n > 1 for (_, step), n in zip(window, x.shape, strict=True)):
        result = writer.materialise(filled(type.shape, 0, type.dtype))
        writer.write(result, x, functools.partial(in_window, window))
        return stored(result)
    if not (x.is_load or _is_window(x)):
        x = writer.copy(x)

    def element(indices: Indices) -> Expr:
        offsets = (index.plus(-start) for index, (start, _) in zip(indices, window, strict=True))
        inner = [Index().plus(offset, 1 if step > 0 else -1) for offset, (_, step) in zip(offsets, window, strict=True)]
        return _bounded(x.broadcast_at(tuple(inner)), inner, x.shape)

    return Tensor(type, element, cost=1)


def _overlaid(parts: Sequence[Tensor], axis: int, type: Type) -> Tensor:
    """A concatenation that is read in place: every part is loaded, and gives zero bits outside its own range."""

    def element(indices: Indices) -> Expr:
        loads = []
        for part, start in zip(parts, itertools.accumulate((x.shape[axis] for x in parts), initial=0), strict=False):
            inner = tuple(index.plus(-start * (d == axis)) for d, index in enumerate(indices))
            loads.append(_bounded(part.broadcast_at(inner), inner, part.shape))
        return functools.reduce(lambda a, b: Expr("bitwise_or", (a, b), type.dtype), loads)

    return Tensor(type, element, cost=len(parts))


@lowers(sh.concatenate)
def _concatenate(writer: Writer, op: Op, *parts: Tensor) -> Tensor:
    axis, start = op.params["axis"], 0
    by_rows = axis + 1 < len(parts[0].shape)  # along the last axis, every vector would need masks
    if by_rows and len(parts) <= _OVERLAID and op.outputs[0].type.size > _LARGE and all(x.is_load for x in parts):
        return _overlaid(parts, axis, op.outputs[0].type)
    buffer = Buffer(op.outputs[0].type.shape, parts[0].dtype)
    for part in parts:
        window = tuple((start * (d == axis), 1) for d in range(len(part.shape)))
        writer.write(buffer, part, functools.partial(in_window, window))
        start += part.shape[axis]
    return stored(buffer)


COMBINES: dict[Primitive, str] = {
    sh.reduce_sum: "add",
    reduction.reduce_prod: "multiply",
    reduction.reduce_max: "maximum",
    reduction.reduce_min: "minimum",
    reduction.cumsum: "add",
    reduction.cumprod: "multiply",
    reduction.cummax: "maximum",
    reduction.cummin: "minimum",
}


@lowers(sh.reduce_sum, reduction.reduce_max, reduction.reduce_min)
def _reduction(writer: Writer, op: Op, x: Tensor) -> Tensor:
    wide = with_results_in_line(writer, x, op.params["axes"]).converted(accumulator(x.dtype))
    return writer.reduce(wide, op.params["axes"], COMBINES[op.primitive]).converted(x.dtype)


@lowers(reduction.reduce_prod)
def _product(writer: Writer, op: Op, x: Tensor) -> Tensor:
    """Floats are multiplied in NumPy's order: in another, factors that offset each other may overflow."""
    if not is_float(x.dtype) or 0 in x.shape:
        in_any_order: Tensor = _reduction(writer, op, x)
        return in_any_order
    x, axes = writer.as_view(x) if x.cost > SERIAL_COST else x, sorted(op.params["axes"])
    wide = x.converted(accumulator(x.dtype))
    total = writer.materialise(filled(sh.reduced(x.type, axes).shape, 1, wide.dtype))
    with writer.for_each(tuple(x.shape[axis] for axis in axes)) as counters:

        def placed(indices: Indices) -> Indices:
            kept, counted = iter(indices), iter(counters)
            return tuple(next(counted if axis in axes else kept) for axis in range(len(x.shape)))

        writer.reduce_into(total, wide.view(total.shape, placed), (), "multiply")
    return stored(total).converted(x.dtype)


@lowers(reduction.cumsum, reduction.cumprod, reduction.cummax, reduction.cummin)
def _running(writer: Writer, op: Op, x: Tensor) -> Tensor:
    x = writer.as_view(x) if x.cost > SERIAL_COST else x
    axis, combine = op.params["axis"], COMBINES[op.primitive]
    wide = x.converted(accumulator(x.dtype, x.shape[axis] if combine == "add" else 0))
    result, counter = Buffer(x.shape, x.dtype), Axis(x.shape[axis])
    start = -0.0 if combine == "add" and is_float(x.dtype) else identity(combine, wide.dtype).detail
    total = writer.materialise(filled(sh.reduced(x.type, [axis]).shape, start, wide.dtype))

    def placed(indices: Indices) -> Indices:
        return (*indices[:axis], Index.of(counter), *indices[axis:])

    with writer.inside(Repeat(counter, constant(counter.length, INDEX), [])):
        writer.reduce_into(total, wide.view(total.shape, placed), (), combine)
        writer.write(result, stored(total).converted(x.dtype), placed)
    return stored(result)


def products(op: Op, a: Tensor, b: Tensor) -> Tensor:
    """The terms of a contraction: its result's axes, then those that it sums."""
    left, right, out = labels = op.params["labels"]
    lengths, wide = extents(a.type, b.type, labels), accumulator(a.dtype)
    order = [*out, *(label for label in left if label not in out)]
    factors = [(a.converted(wide), left), (b.converted(wide), right)]

    def product(indices: Indices) -> Expr:
        return Expr("multiply", tuple(x.at([indices[order.index(label)] for label in own]) for x, own in factors), wide)

    return Tensor(Type(tuple(lengths[label] for label in order), wide), product)


def summed_products(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor:
    """A contraction as a plain reduction, which can fuse with its neighbours."""
    terms, rank = products(op, a, b), len(op.outputs[0].type.shape)
    return writer.reduce(terms, range(rank, len(terms.shape)), "add").converted(a.dtype)


@lowers(contract)
def _contract(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor:
    return (matmul.lower if matmul.suits(writer, op, a, b) else summed_products)(writer, op, a, b)
