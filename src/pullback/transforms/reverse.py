"""Reverse mode: every value remembers the step that made it, and `backpropagate` walks those steps back."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core.primitive import Params, Primitive, Pullback
from pullback.core.trace import DerivativeTracer, Trace
from pullback.core.types import Value, is_float
from pullback.primitives.elementwise import add_terms
from pullback.transforms.forward import FlatFunction, or_zeros

_steps = itertools.count(0, -1)


class Node:
    """One recorded step, or an input if it has no pullback. A later step has a lower `order`."""

    __slots__ = ("order", "pullback", "results", "sources")

    def __init__(self, sources: Sequence[Source | None], pullback: Pullback | None, results: int | None = None) -> None:
        self.order = next(_steps)
        self.sources = sources  # where each operand came from
        self.pullback = pullback
        self.results = results  # how many, if the primitive returns a list


Source = tuple[Node, int]  # a step and which of its results


class ReverseTracer(DerivativeTracer):
    __slots__ = ("source",)

    def __init__(self, trace: Trace, primal: Value, source: Source) -> None:
        super().__init__(trace, primal)
        self.source = source


class ReverseTrace(Trace):
    def join(self, primal: Value, source: Source | None) -> Value:
        return primal if source is None or not is_float(primal.dtype) else ReverseTracer(self, primal, source)

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[Source | None]]:
        primals, sources = list(values), list[Source | None]([None]) * len(values)
        for position, x in enumerate(values):
            if type(x) is ReverseTracer and x.trace is self:
                primals[position], sources[position] = x.primal, x.source
        return primals, sources

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        primals, sources = self.split(args)
        recorded = primitive.vjp(primals, [source is not None for source in sources], params)
        if recorded is None:
            return self._record_forward_rule(primitive, primals, sources, params)
        out, pullback = recorded
        if pullback is None:
            return out
        if not primitive.multiple:
            return self.join(out, (Node(sources, pullback), 0))
        node = Node(sources, pullback, len(out))
        return [self.join(x, (node, position)) for position, x in enumerate(out)]

    def _record_forward_rule(
        self, primitive: Primitive, primals: Sequence[Value], sources: Sequence[Source | None], params: Params
    ) -> Any:
        """The rule is linear in the tangents, so recording it at zero tangents records the derivative."""
        tangents = [source and self.join(or_zeros(None, x), source) for x, source in zip(primals, sources, strict=True)]
        with np.errstate(all="ignore"):
            out, tangent = primitive.jvp(primals, tangents, params)
        if primitive.multiple:
            return list(map(self.join, out, self.split(tangent)[1]))
        return self.join(out, self.split([tangent])[1][0])


def backpropagate(
    sources: Sequence[Source | None],
    cotangents: Sequence[Value],
    pull: Callable[[Any, Any], Sequence[Value]] | None = None,
) -> dict[Node, Value]:
    """The cotangent of every input that these cotangents reach. Visits each step once, latest first.

    If there is a `pull`, `pull(step, cotangent)` stands in for each step's pullback.
    """
    waiting: dict[int, tuple[Node, list[Value]]] = {}
    queue: list[int] = []
    reached: dict[Node, Value] = {}
    with np.errstate(all="ignore"):
        while True:
            for source, ct in zip(sources, cotangents, strict=False):  # a pullback may omit trailing indices
                if source is None or ct is None:
                    continue
                node, position = source
                if node.order not in waiting:
                    waiting[node.order] = node, [None] * (node.results or 1)
                    heapq.heappush(queue, node.order)
                sums = waiting[node.order][1]
                sums[position] = ct if sums[position] is None else add_terms(sums[position], ct)
            if not queue:
                return reached
            node, sums = waiting.pop(heapq.heappop(queue))
            sources = node.sources
            ct = sums if node.results else sums[0]
            if node.pullback is None:
                reached[node] = ct
            else:
                cotangents = node.pullback(ct) if pull is None else pull(node, ct)


FlatPullback = Callable[[Sequence[Value]], list[Value]]


def record(
    trace: ReverseTrace, function: FlatFunction, args: Sequence[Value], active: Sequence[bool]
) -> tuple[list[Value], FlatPullback]:
    inputs = [Node((), None) for _ in args]
    tracers = [trace.join(x, (node, 0)) if wanted else x for x, node, wanted in zip(args, inputs, active, strict=True)]
    outs, sources = trace.split(function(*tracers))
    return outs, lambda cotangents: list(map(backpropagate(sources, cotangents).get, inputs))


def vjp_flat(function: FlatFunction, args: Sequence[Value], active: Sequence[bool]) -> tuple[list[Value], FlatPullback]:
    with ReverseTrace("vjp") as trace:
        return record(trace, function, args, active)


def transposed(pullback: FlatPullback, outs: Sequence[Value], args: Sequence[Value]) -> FlatPullback:
    """From the tangents of `args` to those of `outs`, given the pullback between them."""

    def linear(*cotangents: Value) -> list[Value]:
        return list(map(or_zeros, pullback(cotangents), args))

    return vjp_flat(linear, [or_zeros(None, out) for out in outs], [True] * len(outs))[1]
