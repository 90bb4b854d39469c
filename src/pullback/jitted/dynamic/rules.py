"""How each primitive treats padding. `rule(site, *operands)` gives the results at their capacities.

A primitive that has no rule here pins every length that it meets, so that each is compiled for itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pullback.core.primitive import Primitive, Work
from pullback.core.sequences import partition
from pullback.core.types import BOOL, INDEX, Value, is_complex, is_float, value_range
from pullback.jitted.dynamic import moves
from pullback.jitted.dynamic.padded import Padded, Site, capacities, filled, pin, repeating, resized
from pullback.primitives import complex_numbers, indexing, reduction, windows
from pullback.primitives import elementwise as ew
from pullback.primitives import shape as sh
from pullback.primitives.checks import require
from pullback.primitives.contraction import contract
from pullback.primitives.fourier import fourier
from pullback.primitives.linalg import OnMatrices
from pullback.primitives.sorting import argsort
from pullback.transforms.autodiff.shelves import shelve, unshelve
from pullback.transforms.control_flow.branch import branch, run_branch
from pullback.transforms.control_flow.loop import Loop, Values, loop, run_loop, stack_length

Rule = Callable[..., Any]


def _unchanged(site: Site, *args: Padded) -> Any:
    """For a primitive that never brings padding to a true position."""
    return site.repeat(*(x.value for x in args))


def _fallible(site: Site, *args: Padded) -> Any:
    """The padding then fails only if a true element does."""
    return site.repeat(*map(repeating, args))


def _reduction(identity: float) -> Rule:
    return lambda site, x: site.repeat(filled(x, identity, site.op.params["axes"]))


def _extreme(least: bool) -> Rule:
    """Of equal elements the first is chosen, and that is a true one."""

    def rule(site: Site, x: Padded) -> Value:
        axes = site.op.params["axes"] if "axes" in site.op.params else [site.op.params["axis"]]
        if is_complex(x.value.dtype):
            return site.repeat(repeating(x, axes))
        low, high = value_range(x.value.dtype)
        return site.repeat(filled(x, high if least else low, axes))

    return rule


def _argsort(site: Site, x: Padded) -> Value:
    """Equal elements keep their order, so padding with what sorts last stays last."""
    dtype = x.value.dtype
    if is_complex(dtype):
        pin(x.lengths[-1:])
    return site.repeat(filled(x, math.nan if is_float(dtype) else value_range(dtype)[1], [x.value.ndim - 1]))


def _contract(site: Site, *factors: Padded) -> Value:
    """Both factors are masked, since 0 times NaN is NaN."""
    *operands, result = site.op.params["labels"]
    summed = ([axis for axis, label in enumerate(labels) if label not in result] for labels in operands)
    return site.repeat(*(filled(x, 0, axes) for x, axes in zip(factors, summed, strict=True)))


def _check_index(site: Site, index: Padded) -> Value:
    """An index past the true length is moved past the capacity. The exact program then gives the message."""
    size, value = site.extent, filled(index, 0)
    assert size
    if size.varies:
        signed, value = value.dtype.kind == "i", ew.cast(value, INDEX)
        value = ew.where(ew.less(value, 0), ew.add(value, size.true), value) if signed else value
        value = ew.where(ew.bitwise_and(ew.less_equal(0, value), ew.less(value, size.true)), value, size.capacity)
    return indexing.check_index(value, **site.op.params | {"size": size.capacity})


def _proven_index(site: Site, index: Padded) -> Value:
    assert site.extent
    return indexing.proven_index(filled(index, 0), size=site.extent.capacity)


def _gather(site: Site, x: Padded, *indices: Padded) -> Value:
    return site.repeat(x.value, *(filled(index, 0) for index in indices))


def _scatter_add(site: Site, x: Padded, updates: Padded, *indices: Padded) -> Value:
    nothing = -0.0 if is_float(x.value.dtype) else 0
    return site.repeat(
        x.value, filled(updates, nothing, range(indices[0].value.ndim)), *(filled(i, 0) for i in indices)
    )


def _scatter_set(site: Site, x: Padded, updates: Padded, *indices: Padded) -> Value:
    """The padding makes the latest writes again, in their order."""
    if not any(length.varies for length in indices[0].lengths):
        return _unchanged(site, x, updates, *indices)
    return indexing.scatter_set(x.value, repeating(updates, range(indices[0].value.ndim)), *map(repeating, indices))


def _windows(site: Site, x: Padded) -> Value:
    rank = len(site.op.params["sizes"])
    pin(site.results[0][-2 * rank : -rank])
    return resized(site.repeat(x.value), site.shape)


def _fold(site: Site, x: Padded) -> Value:
    ndim, params = x.value.ndim, site.op.params
    rank = len(params["strides"])
    pin(x.lengths[-2 * rank : -rank])
    shape = x.value.shape
    covered = windows.reach(shape[-rank:], shape[-2 * rank : -rank], params["strides"], params["dilations"])
    return resized(windows.fold(filled(x, 0, range(ndim - rank, ndim)), **params | {"lengths": covered}), site.shape)


def _fourier(site: Site, x: Padded) -> Value:
    pin(lengths[site.op.params["axis"]] for lengths in (x.lengths, *site.results))
    return _unchanged(site, x)


def _on_matrices(site: Site, *args: Padded) -> Any:
    """Only the number of matrices may vary."""
    batch = args[0].value.ndim - 2
    pin(length for lengths in (*(x.lengths for x in args), *site.results) for length in lengths[batch:])
    return _fallible(site, *args)


def _branch(site: Site, predicate: Padded, *operands: Padded) -> Values:
    yes, no, values = site.programs["yes"], site.programs["no"], [x.value for x in operands]
    return run_branch(predicate.value, lambda: yes(*values), lambda: no(*values))


def _loop(site: Site, *args: Padded) -> Values:
    """If the number of trips varies, the loop makes only the true ones, and carries its `ys` to write them in place."""
    spec, body, length = Loop(**site.op.params), site.programs["body"], site.extent
    trips, invariants, start, xs = spec.operands([x.value for x in args])

    def step(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
        return spec.results(body(index, *invariants, *carry, *entries))

    if not (length and length.varies):
        count, final, ys = run_loop(step, trips, start, xs, spec.length, spec.reverse)
        return [count, *final, *ys]
    if trips.dtype == BOOL:
        pin([length])

    def indexed_step(index: Value, state: Values, _: Values) -> tuple[Value, Values, Values]:
        carry, ys = partition(state, spec.carries)
        again, carry, entries = step(index, carry, [indexing.gather(x, index) for x in xs])
        return again, [*carry, *(indexing.scatter_set(*pair, index) for pair in zip(ys, entries, strict=True))], []

    pairs = spec.results(list(zip(site.results, site.op.outputs, strict=True))).ys
    blank = [sh.full(capacities(lengths), 0, y.type.dtype) for lengths, y in pairs]
    return [length.true, *run_loop(indexed_step, length.true, [*start, *blank], [], None, spec.reverse).carry]


def _unshelve(site: Site, *place: Padded) -> Any:
    pairs = zip(site.op.outputs, site.results, strict=True)
    types = tuple(y.type._replace(shape=capacities(lengths)) for y, lengths in pairs)
    return unshelve(*(x.value for x in place), **site.op.params | {"types": types})


_RULES: dict[Primitive, Rule] = {
    sh.iota: lambda site: sh.iota(count=site.shape[0]),
    sh.broadcast: lambda site, x: sh.broadcast_to(x.value, site.shape),
    sh.transpose: _unchanged,
    sh.reshape: moves.reshape,
    sh.take_window: moves.take_window,
    sh.embed: moves.embed,
    sh.concatenate: moves.concatenate,
    sh.reduce_sum: _reduction(0),
    reduction.reduce_prod: _reduction(1),
    reduction.reduce_max: _extreme(least=False),
    reduction.reduce_min: _extreme(least=True),
    reduction.argmax: _extreme(least=False),
    reduction.argmin: _extreme(least=True),
    reduction.cumsum: _unchanged,
    reduction.cumprod: _unchanged,
    reduction.cummax: _unchanged,
    reduction.cummin: _unchanged,
    complex_numbers.imag: _unchanged,
    complex_numbers.conj: _unchanged,
    argsort: _argsort,
    contract: _contract,
    require: _fallible,
    indexing.check_index: _check_index,
    indexing.proven_index: _proven_index,
    indexing.gather: _gather,
    indexing.scatter_add: _scatter_add,
    indexing.scatter_set: _scatter_set,
    windows.windows: _windows,
    windows.fold: _fold,
    fourier: _fourier,
    branch: _branch,
    loop: _loop,
    stack_length: _unchanged,
    shelve: _unchanged,
    unshelve: _unshelve,
}


def rule_for(site: Site) -> Rule | None:
    primitive = site.op.primitive
    if primitive in _RULES:
        return _RULES[primitive]
    if primitive.work is Work.ELEMENTWISE and isinstance(primitive, ew.Elementwise):
        return _fallible if site.op.can_fail else _unchanged
    return _on_matrices if isinstance(primitive, OnMatrices) else None
