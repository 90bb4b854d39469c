"""Lowers the primitives on lists to loops whose trip counts are known only at run time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pullback.compiler.ir import Access, Expr, Grow, If, Index, Indices, Statement, constant, expression
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.tensors import Tensor, Writer, domain, filled, scalar
from pullback.core.program import Op
from pullback.core.types import INDEX, LONG_SUM, VERY_LONG_SUM, DType, Type, accumulator
from pullback.primitives import lists
from pullback.transforms.control_flow.stacks import add_entries, read_entries

_DIGIT_BITS = 11  # the counters of a pass of the radix sort stay in the first cache
_ZERO = filled((), 0, INDEX)
INDICES = Type((), INDEX, stacked=True)

Entry = Tensor | Expr | Index


def length_of(x: Tensor) -> Expr:
    return x.length.at(()) if x.length else constant(x.shape[0], INDEX)


def in_range(position: Expr, x: Tensor) -> Expr:
    return expression("bitwise_and", expression("less_equal", 0, position), expression("less", position, length_of(x)))


def _number(x: Tensor, *at: Index) -> Index:
    return Index.of(x.at(at))


@contextmanager
def _each_element(writer: Writer, x: Tensor) -> Iterator[Indices]:
    if x.length:
        with writer.repeat(length_of(x)) as k, writer.for_each(x.shape) as at:
            yield (k, *at)
    else:
        with writer.for_each(x.shape) as at:
            yield at


def _resize(writer: Writer, x: Tensor, length: Expr) -> None:
    assert x.buffer
    assert x.length
    writer.overwrite(x.length, scalar(length))
    writer.statements.append(Grow(Access(x.buffer, ()), x.length.at(())))


def new_list(writer: Writer, type: Type, length: Expr) -> Tensor:
    result = writer.allocate(type)
    if type.stacked:
        _resize(writer, result, length)
    return result


def set_entry(writer: Writer, x: Tensor, at: Sequence[Index], value: Entry, how: str | None = None) -> None:
    """Stores, or combines, a value at the leading indices of `x`."""
    assert x.buffer
    if not isinstance(value, Tensor):
        value = scalar(value.expr() if isinstance(value, Index) else value)
    axes, rest = domain(value.shape)
    writer.assign(Access(x.buffer, (*at, *rest)), value.at(rest), axes, how)


@lowers(lists.flatten)
def _flatten(writer: Writer, op: Op, x: Tensor) -> Sequence[Tensor]:
    """Merged axes are addressed by running past the end of the last."""
    type = op.outputs[0].type
    merged = x.shape[: len(x.shape) - len(type.shape)]
    skipped = (Index(),) * (len(merged) + x.type.stacked - 1)
    if x.cost or (skipped and not x.buffer):
        x = writer.copy(x)
    single = not merged and not x.type.stacked  # the whole array is the one entry
    result = Tensor(type, lambda at: x.at(at[1:] if single else (*skipped, *at)))
    result.length = writer.copy(scalar(expression("multiply", length_of(x) if x.length else 1, math.prod(merged))))
    return [result]


@lowers(lists.join)
def _join(writer: Writer, op: Op, *parts: Tensor) -> Sequence[Tensor]:
    *starts, total = itertools.accumulate((Index.of(length_of(x)) for x in parts), Index.plus, initial=Index())
    result = new_list(writer, op.outputs[0].type, total.expr())
    for part, start in zip(parts, starts, strict=True):
        with writer.repeat(length_of(part)) as k:
            set_entry(writer, result, [start.plus(k)], part.entry(k))
    return [result]


@lowers(lists.pick)
def _pick(writer: Writer, op: Op, x: Tensor, positions: Tensor) -> Sequence[Tensor]:
    result = new_list(writer, op.outputs[0].type, length_of(positions if positions.length else x))
    with _each_element(writer, positions) as at:
        branch, entry = If(in_range(positions.at(at), x), [], []), x.entry(_number(positions, *at))
        with writer.inside(branch):
            set_entry(writer, result, at, entry)
        with writer.block(branch.no):
            set_entry(writer, result, at, filled(entry.shape, 0, x.dtype))
    return [result]


@lowers(lists.search)
def _search(writer: Writer, op: Op, x: Tensor, keys: Tensor) -> Sequence[Tensor]:
    """The answer lies between `low` and `low + width`."""
    result = new_list(writer, keys.type, length_of(keys if keys.length else x))
    with _each_element(writer, keys) as at:
        key, missing = keys.at(at), expression("subtract", op.params["limit"], length_of(x))
        low = writer.copy(scalar(expression("maximum", expression("subtract", key, missing), 0)))
        width = writer.copy(scalar(expression("subtract", expression("minimum", key, length_of(x)), low.at(()))))
        with writer.repeat(expression("less", 0, width.at(()))):
            half = expression("right_shift", width.at(()), 1)
            beyond = expression("less", x.at([_number(low).plus(Index.of(half))]), key)
            skipped = expression("where", beyond, expression("subtract", width.at(()), half), 0)
            set_entry(writer, low, (), skipped, "add")
            set_entry(writer, width, (), half)
        set_entry(writer, result, at, low)
    return [result]


def _sort_by_digit(writer: Writer, keys: Tensor, order: Tensor, shift: int, bits: int) -> tuple[Tensor, Tensor]:
    """One pass of a stable radix sort."""
    count, cursors = length_of(keys), writer.copy(filled(((1 << bits) + 1,), 0, INDEX))
    new_keys, new_order = new_list(writer, INDICES, count), new_list(writer, INDICES, count)

    def digit(k: Index) -> Index:
        return Index.of(expression("bitwise_and", expression("right_shift", keys.at([k]), shift), (1 << bits) - 1))

    with writer.repeat(count) as k:
        set_entry(writer, cursors, [digit(k).plus(1)], Index(1), "add")
    with writer.for_each((1 << bits,)) as (k,):
        set_entry(writer, cursors, [k.plus(1)], cursors.entry(k), "add")
    with writer.repeat(count) as k:
        set_entry(writer, new_keys, [_number(cursors, digit(k))], keys.entry(k))
        set_entry(writer, new_order, [_number(cursors, digit(k))], order.entry(k))
        set_entry(writer, cursors, [digit(k)], Index(1), "add")
    return new_keys, new_order


@lowers(lists.group)
def _group(writer: Writer, op: Op, keys: Tensor) -> Sequence[Tensor]:
    count, bits = length_of(keys), max(op.params["limit"] - 1, 1).bit_length()
    width = math.ceil(bits / math.ceil(bits / _DIGIT_BITS))
    order = Tensor(INDICES, lambda at: at[0].expr())
    for shift in range(0, bits, width):
        keys, order = _sort_by_digit(writer, keys, order, shift, width)
    distinct, starts = new_list(writer, INDICES, count), new_list(writer, INDICES, expression("add", count, 1))
    found, previous = writer.copy(_ZERO), writer.copy(filled((), -1, INDEX))
    with writer.repeat(count) as k:  # a repeated key is written too, and then overwritten
        set_entry(writer, distinct, [_number(found)], keys.entry(k))
        set_entry(writer, starts, [_number(found)], k)
        is_new = scalar(expression("not_equal", keys.at([k]), previous.at(())))
        set_entry(writer, found, (), is_new.converted(INDEX), "add")
        set_entry(writer, previous, (), keys.entry(k))
    set_entry(writer, starts, [_number(found)], count)
    _resize(writer, distinct, found.at(()))
    _resize(writer, starts, expression("add", found.at(()), 1))
    return [distinct, starts, order]


@lowers(lists.ranges)
def _ranges(writer: Writer, op: Op, counts: Tensor, *firsts: Tensor) -> Sequence[Tensor]:
    total, filled_up_to = writer.copy(_ZERO), writer.copy(_ZERO)
    with writer.repeat(length_of(counts)) as i:
        set_entry(writer, total, (), counts.entry(i).converted(INDEX), "add")
    results = [new_list(writer, INDICES, total.at(())) for _ in op.outputs]
    with writer.repeat(length_of(counts)) as i:
        count = counts.entry(i).converted(INDEX)
        with writer.repeat(count.at(())) as k:
            for result, value in zip(results, [i, *(_number(first, i).plus(k) for first in firsts)], strict=True):
                set_entry(writer, result, [_number(filled_up_to).plus(k)], value)
        set_entry(writer, filled_up_to, (), count, "add")
    return results


@lowers(lists.combine)
def _combine(
    writer: Writer, op: Op, table: Tensor, starts: Tensor, positions: Tensor, *weights: Tensor
) -> list[Tensor]:
    type, transposed = op.outputs[0].type, op.params.get("size") is not None
    wide, rows, block = accumulator(type.dtype), expression("subtract", length_of(starts), 1), lists.entry_shape(type)
    table = writer.as_view(table)
    if transposed and not table.type.stacked and table.shape[0] > VERY_LONG_SUM and type.size <= table.type.size:
        wide = accumulator(type.dtype, table.shape[0])
    result = writer.copy(filled(type.shape, 0, wide)) if transposed else new_list(writer, type, rows)

    def term(entry: Tensor, k: Index, dtype: DType) -> Tensor:
        entry, factors = entry.converted(dtype), [x.entry(k).converted(dtype).at(()) for x in weights]
        return Tensor(entry.type, lambda at: expression("multiply", *factors, entry.at(at))) if weights else entry

    def row(i: Index, count: Expr, dtype: DType) -> list[Statement]:
        statements: list[Statement] = []
        with writer.block(statements):
            total = result if transposed else writer.copy(filled(block, 0, dtype))
            with writer.repeat(count) as offset:
                k = _number(starts, i).plus(offset)
                at = _number(positions, k)
                set_entry(writer, total, [at] * transposed, term(table.entry(i if transposed else at), k, dtype), "add")
            if not transposed:
                set_entry(writer, result, [i], total.converted(type.dtype))
        return statements

    with writer.repeat(rows) as i:
        count, widest = expression("subtract", starts.at([i.plus(1)]), starts.at([i])), accumulator(wide, VERY_LONG_SUM)
        if transposed or widest == wide:
            writer.statements.extend(row(i, count, wide))
        else:
            writer.statements.append(
                If(expression("less", LONG_SUM, count), row(i, count, widest), row(i, count, wide))
            )
    return [result.converted(type.dtype)]


@lowers(lists.put)
def _put(writer: Writer, op: Op, x: Tensor, values: Tensor, *indices: Tensor) -> Sequence[Tensor]:
    result = writer.copy(x)
    with writer.repeat(length_of(values)) as k:
        set_entry(writer, result, [_number(index, k) for index in indices], values.entry(k), op.params.get("how"))
    return [result]


@lowers(read_entries)
def _read_entries(writer: Writer, op: Op, stack: Tensor, positions: Tensor) -> Sequence[Tensor]:
    lanes, rank = op.params["lanes"], len(positions.shape)
    element = lambda at: stack.at((_number(positions, *at[:rank]), *at[:lanes], *at[rank:]))
    return [writer.copy(Tensor(op.outputs[0].type, element))]


@lowers(add_entries)
def _add_entries(writer: Writer, op: Op, length: Tensor, entries: Tensor, positions: Tensor) -> Sequence[Tensor]:
    result, lanes = new_list(writer, op.outputs[0].type, length.at(())), op.params["lanes"]
    with writer.repeat(length_of(result)) as k:
        set_entry(writer, result, [k], filled(result.shape, 0, result.dtype))
    with writer.for_each(positions.shape) as at:
        entry = entries.view(entries.shape[len(at) :], lambda rest: (*at, *rest))
        set_entry(writer, result, [_number(positions, *at), *at[:lanes]], entry, "add")
    return [result]
