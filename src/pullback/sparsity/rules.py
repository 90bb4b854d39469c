"""From the facts of an operation's operands to those of its result, for the primitives that hold no program.

Views and elementwise primitives need no rule of their own, as their `work` says enough. Any primitive is safe without
one: `detection` then follows its `expand`, or lets every result depend on every operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.core._native import Handle, holds_alone
from pullback.core.primitive import Op, Primitive, Work
from pullback.core.sparse import SPARSE
from pullback.core.types import Shape
from pullback.primitives import elementwise as ew
from pullback.primitives import shape as sh
from pullback.primitives.contraction import contract, extents, roles
from pullback.primitives.fourier import fourier
from pullback.primitives.indexing import gather, scatter_add, scatter_set, stand_in
from pullback.primitives.linalg import OnMatrices, Solve
from pullback.primitives.placement import transfer
from pullback.primitives.reduction import cumsum
from pullback.primitives.sparse import set_storage
from pullback.primitives.windows import fold, windows
from pullback.sparsity.facts import Fact, Known, Listed, coordinates, dense, flat_places, held, listed, unknown, varies
from pullback.sparsity.graph import FIXED, NODE, ZERO, Graph, Nodes, compact, spread_to
from pullback.transforms.callbacks import callback, lanes_of

# A rule owns its list of operands, and returns what its primitive does: one fact, or a list.
Rule = Callable[[Graph, Op, list[Fact]], Any]

_RULES: dict[Primitive, Rule] = {}
_MANY_TERMS = 1 << 25  # beyond these, a product of dense arrays counts as if they held no zeros
_UNKNOWN_INDEX = (
    "an index is not known when the pattern is found, so it counts as pointing anywhere. Write pb.where for a mask, "
    "and under jit keep fixed indices in a NumPy array that is not an argument"
)
_UNKNOWN_MATRIX = (
    "a sparse array is not known when the pattern is found, so it counts as dense. Under jit, make it a "
    "pb.scipy.sparse.csr_array, whose pattern is fixed"
)


def rule_of(op: Op) -> Rule | None:
    primitive = op.primitive
    if primitive in _RULES:
        return _RULES[primitive]
    if primitive.work is Work.ELEMENTWISE and not primitive.multiple:
        return _elementwise
    if primitive.work is Work.VIEW and len(op.inputs) == 1:
        return _moved
    return _each_matrix if isinstance(primitive, OnMatrices) else None


def _rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _shape(op: Op) -> Shape:
    return op.outputs[0].type.shape


@_rule(set_storage, transfer)
def _same(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    return args[0]


@_rule(stand_in)
def _own_lane(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    """Only the lanes that do their own work count, so none depends on another."""
    return Known(np.broadcast_to(args[1].value, _shape(op))) if type(args[1]) is Known else spread_to(FIXED, _shape(op))


@_rule(callback)
def _each_call(graph: Graph, op: Op, args: list[Fact]) -> list[Fact]:
    """Python may use all that one call is given, but the lanes of a `vmap` stay apart."""
    levels, nodes = lanes_of(op.params["function"]), FIXED
    for position, x in enumerate(args):
        if varies(x):
            mapped, x = [level[position] for level in levels], dense(graph, x)
            graph.assume(
                math.prod(x.shape[sum(mapped) :]), "each result of a callback counts as using all its operands"
            )
            lanes = iter((total := graph.total(x, range(sum(mapped), x.ndim))).shape)
            nodes = graph.join(nodes, total.reshape([next(lanes) if flag else 1 for flag in mapped]))
    shapes = [y.type.shape for y in op.outputs]
    return [spread_to(nodes.reshape(nodes.shape + (1,) * (len(shape) - nodes.ndim)), shape) for shape in shapes]


@_rule(sh.embed, sh.concatenate)
def _moved(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    """The primitive itself moves the nodes."""
    x, shape = unknown(args[0]), _shape(op)
    if type(x) is Listed and op.primitive is sh.transpose:
        at = coordinates(x)
        return Listed(
            shape, *graph.collect(flat_places([at[a] for a in op.params["axes"]], shape, len(at[0])), x.nodes)
        )
    if op.primitive.work is Work.VIEW and type(x) is not Listed and compact(x).size == 1:
        return spread_to(compact(x).reshape(()), shape)
    return op.primitive.eagerly([dense(graph, x) for x in args], op.params)


def _combined(graph: Graph, op: Op, args: Sequence[Nodes]) -> Nodes:
    """The `compact` nodes of an elementwise result. A zero factor gives zero: a NaN is no reason for an entry."""
    primitive, args = op.primitive, list(map(compact, args))
    if primitive is ew.where:
        condition, yes, no = args
        either = graph.join(graph.join(yes, no), np.where(condition > FIXED, condition, ZERO))
        return np.where(condition == ZERO, no, either)
    nodes = functools.reduce(graph.join, args)
    for position in (0, 1) if primitive is ew.bitwise_and else primitive.linear_in:
        if not args[position].all():
            nodes = np.where(args[position] == ZERO, ZERO, nodes)
    if (
        primitive.linear_in
        or primitive is ew.bitwise_and
        or not primitive.nonlinear_step([True] * len(args), op.params)
    ):
        return nodes
    return np.maximum(nodes, FIXED)


def _elementwise(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    shape = _shape(op)
    if op.primitive is ew.where and type(args[0]) is Known and isinstance(args[0].value, np.ndarray | np.generic):
        return spread_to(np.where(compact(args[0].value), *(compact(dense(graph, x)) for x in args[1:])), shape)
    args = [unknown(x) if x.shape == shape else dense(graph, x) for x in args]
    sparse = [x for x in args if type(x) is Listed]
    if sparse and not _combined(graph, op, [ZERO if type(x) is Listed else x for x in args]).any():
        places = functools.reduce(np.union1d, (x.places for x in sparse))
        at = np.unravel_index(places, shape)
        entries = [x.at(places) if type(x) is Listed else spread_to(x, shape)[at] for x in args]
        return Listed(shape, places, spread_to(_combined(graph, op, entries), places.shape))
    return spread_to(_combined(graph, op, [dense(graph, x) for x in args] if sparse else args), shape)


@_rule(sh.reduce_sum)
def _sum(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    x, axes, shape = unknown(args[0]), op.params["axes"], _shape(op)
    if type(x) is not Listed:
        return spread_to(graph.total(x, axes).squeeze(axes), shape)
    kept = [index for axis, index in enumerate(coordinates(x)) if axis not in axes]
    return dense(graph, Listed(shape, *graph.collect(flat_places(kept, shape, len(x.places)), x.nodes)))


@_rule(cumsum)
def _running_sum(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    """Each new node has an element and the node before it."""
    x, axis = dense(graph, args[0]), op.params["axis"]
    if not varies(x):
        return np.maximum.accumulate(x, axis)
    lines = np.moveaxis(x, axis, -1)
    children = np.zeros((*lines.shape, 2), NODE)
    nodes = graph.add(children.reshape(-1, 2)).reshape(lines.shape)
    children[..., 0], children[..., 1:, 1] = lines, nodes[..., :-1]
    return np.moveaxis(nodes, -1, axis)


@_rule(fold)
def _fold(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    x, shape, rank = dense(graph, args[0]), _shape(op), len(op.params["lengths"])
    steps = {name: op.params[name] for name in ("strides", "dilations")}
    places = windows.compute(np.arange(math.prod(shape)).reshape(shape), sizes=x.shape[-2 * rank : -rank], **steps)
    return dense(graph, Listed(shape, *graph.collect(places.reshape(-1), x.reshape(-1))))


@_rule(fourier)
def _each_line(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    return spread_to(graph.total(dense(graph, args[0]), [op.params["axis"]]), _shape(op))


def _each_matrix(graph: Graph, op: Op, args: list[Fact]) -> list[Fact]:
    """The matrices of a batch stay apart, and so do the columns of a solve."""
    batch = len(args[0].shape) - 2
    parts = [dense(graph, x) for x in args]
    columns = graph.total(parts.pop(), [batch]) if isinstance(op.primitive, Solve) else None
    totals = (graph.total(x, range(batch, x.ndim)).squeeze(tuple(range(batch, x.ndim))) for x in parts)
    nodes = functools.reduce(graph.join, totals, FIXED)
    results = [nodes.reshape(nodes.shape + (1,) * (len(y.type.shape) - batch)) for y in op.outputs]
    results = results if columns is None else [graph.join(results[0], columns)]
    return [spread_to(nodes, y.type.shape) for nodes, y in zip(results, op.outputs, strict=True)]


def element_places(indices: Sequence[Any], shape: Shape) -> NDArray[Any]:
    """The flat places of the elements that a gather reads or a scatter writes, in order."""
    width = math.prod(shape[len(indices) :])
    rows = flat_places([np.ravel(index) for index in indices], shape[: len(indices)], np.size(indices[0]))
    return rows if width == 1 else (rows[:, None] * width + np.arange(width)).reshape(-1)


def _positions(graph: Graph, indices: Sequence[Fact], ndim: int) -> tuple[list[Any], list[int], Nodes]:
    """The indices with 0 for each that is not known, the axes of those, and their own nodes, with `ndim` axes."""
    open_axes = [axis for axis, index in enumerate(indices) if type(index) is not Known]
    if not open_axes:
        return [index.value for index in indices], [], ZERO
    values = [index.value if type(index) is Known else np.broadcast_to(0, index.shape) for index in indices]
    nodes: Nodes = functools.reduce(graph.join, (dense(graph, indices[axis]) for axis in open_axes), FIXED)
    nodes = np.where(nodes > FIXED, nodes, ZERO)
    return values, open_axes, nodes.reshape(nodes.shape + (1,) * (ndim - nodes.ndim))


@_rule(gather)
def _gather(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    x, shape = unknown(args[0]), _shape(op)
    indices, open_axes, chooser = _positions(graph, args[1:], len(shape))
    if not open_axes:
        if type(x) is Listed:
            return x.at(element_places(indices, x.shape)).reshape(shape)
        nodes = dense(graph, x)[tuple(indices)]
        return nodes if nodes.base is None else nodes.copy()  # a view would keep `x` from being updated in place
    if varies(x):
        graph.assume(math.prod(x.shape[axis] for axis in open_axes), _UNKNOWN_INDEX)
    table = spread_to(graph.total(dense(graph, x), open_axes), sh.kept(x.shape, open_axes))
    return spread_to(graph.join(table[tuple(indices)], chooser), shape)


@_rule(scatter_add, scatter_set)
def _scatter(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    shape, updates, adds = _shape(op), dense(graph, args[1]), op.primitive is scatter_add
    indices, open_axes, chooser = _positions(graph, args[2:], updates.ndim)
    if open_axes:
        if varies(updates):
            graph.assume(math.prod(shape[axis] for axis in open_axes), _UNKNOWN_INDEX)
        lines, updates = sh.kept(shape, open_axes), spread_to(graph.join(updates, chooser), updates.shape)
        written = Listed(lines, *graph.collect(element_places(indices, lines), updates.reshape(-1)))
        return spread_to(graph.join(dense(graph, args[0]), dense(graph, written)), shape)
    if adds and type(unknown(args[0])) is Listed:
        old = unknown(args[0])
        places = np.concatenate([old.places, element_places(indices, shape)])
        return Listed(shape, *graph.collect(places, np.concatenate([old.nodes, updates.reshape(-1)])))
    holder = Handle(dense(graph, args.pop(0)))
    nodes = holder._value if holds_alone(holder) else np.array(holder._value, order="C")
    if not np.ndim(indices[0]):
        nodes[tuple(indices)] = graph.join(nodes[tuple(indices)], updates) if adds else updates
    elif adds:
        places, sums = graph.collect(element_places(indices, shape), updates.reshape(-1))
        nodes.reshape(-1)[places] = graph.join(nodes.reshape(-1)[places], sums)
    else:
        nodes.reshape(-1)[element_places(indices, shape)] = updates.reshape(-1)
    return nodes


@_rule(contract)
def _product(graph: Graph, op: Op, args: list[Fact]) -> Fact:
    """Pairs the elements that may be nonzero. With no zeros to use, each operand is summed on its own."""
    labels, shape, operands = op.params["labels"], _shape(op), list(map(unknown, args))
    lengths, (batch, _, _, summed) = extents(op.inputs[0].type, op.inputs[1].type, labels), roles(labels)
    sparse = [type(x) is Listed for x in operands]

    def apart() -> Nodes:
        sums = []
        for x, own in zip(operands, labels, strict=False):
            total = graph.total(dense(graph, x), [own.index(label) for label in summed])
            kept = [own.index(label) for label in labels[2] if label in own]
            total = total.transpose(kept + [own.index(label) for label in summed])
            sums.append(total.reshape([total.shape[kept.index(own.index(n))] if n in own else 1 for n in labels[2]]))
        return spread_to(np.where((sums[0] == ZERO) | (sums[1] == ZERO), ZERO, graph.join(*sums)), shape)

    for x, other, var in zip(operands, operands[::-1], op.inputs, strict=True):
        if getattr(var, "stype", None) in SPARSE and type(x) is not Listed and varies(other):
            graph.assume(var.type.size, _UNKNOWN_MATRIX)
    zeros_matter = any(not held(x).all() and varies(y) for x, y in zip(operands, operands[::-1], strict=True))
    if not any(sparse) and not (summed and zeros_matter):
        return apart()
    a, b = (listed(graph, x) for x in operands)
    at_a, at_b = (dict(zip(own, coordinates(x), strict=True)) for x, own in zip((a, b), labels, strict=False))
    shared = tuple(lengths[label] for label in batch + summed)
    keys_a, keys_b = (
        flat_places([at[label] for label in batch + summed], shared, len(x.places)) for x, at in ((a, at_a), (b, at_b))
    )
    order, per_key = np.argsort(keys_b, stable=True), np.bincount(keys_b, minlength=math.prod(shared))
    partners = per_key[keys_a]
    terms = int(partners.sum())
    if terms > _MANY_TERMS and not any(sparse):
        return apart()
    graph.afford(2 * terms)
    left = np.arange(len(keys_a)).repeat(partners)
    right = order[np.arange(terms) + (per_key.cumsum()[keys_a] - partners.cumsum())[left]]
    places = flat_places([at_a[n][left] if n in at_a else at_b[n][right] for n in labels[2]], shape, terms)
    result = Listed(shape, *graph.collect(places, graph.join(a.nodes[left], b.nodes[right])))
    return result if all(sparse) else dense(graph, result)
