"""Reverse mode: every value remembers the step that made it, and `backpropagate` walks those steps back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from pullback.core._native import connect_steps, walk_back
from pullback.core.accumulator import Accumulator, is_eager
from pullback.core.errors import Backward, error, user_place
from pullback.core.primitive import Params, Primitive, Pullback, Work
from pullback.core.trace import ReverseTracer, Trace, thread
from pullback.core.types import (
    LONG_HALF_SUM,
    Derivative,
    FlatFunction,
    Type,
    Value,
    accumulator,
    is_float,
    type_of,
)
from pullback.primitives.elementwise import add_terms, scale
from pullback.transforms.autodiff.forward import or_zeros

_steps = itertools.count(0, -1)


class Node:
    """One recorded step, or an input if it has no pullback. A later step has a lower `order`."""

    __slots__ = ("active", "order", "pullback", "results", "sources")

    def __init__(self, sources: Sequence[Source | None], pullback: Pullback | None, results: int | None = None) -> None:
        self.order = next(_steps)
        self.sources = sources  # where each operand came from
        self.pullback = pullback
        self.results = results  # how many, if the primitive returns a list
        self.active = True  # whether it has a derivative; only a tape records steps that have none


class Step(Node):
    """Also keeps what it takes to run the primitive again, which a tape does for a higher derivative or a symbol."""

    __slots__ = ("operands", "outputs", "params", "primitive")

    primitive: Primitive
    params: Params
    operands: Sequence[Value]  # perhaps only the type of a recorded one that the pullback does not depend on
    outputs: Sequence[Type]  # if the primitive returns a list


Source = tuple[Node, int]  # a step and which of its results

connect_steps(ReverseTracer, Step, _steps, scale)


def at_this_line(pullback: Pullback) -> Pullback:
    """What it stages is put down to the line of the operation that is being recorded, for errors and profiles."""
    place = Backward(*(thread.place or user_place()))

    def placed(cotangent: Any) -> Sequence[Value]:
        thread.place = place  # for the sums of its results too; `backpropagate` restores it
        return pullback(cotangent)

    return placed


class ReverseTrace(Trace):
    met_programs = False  # whether it has recorded a loop, a branch or a call, where a custom rule could be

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
        rules = thread.watch.rules(primitive) if thread.watch else primitive
        if primitive.work is Work.PROGRAM:
            self.met_programs = True
        recorded = rules.vjp(primals, [source is not None for source in sources], params)
        if recorded is None:
            return self._record_forward_rule(primitive, primals, sources, params)
        out, pullback = recorded
        if pullback is None:
            return out
        if thread.staging:
            pullback = at_this_line(pullback)
        if not primitive.multiple:
            return self.join(out, (Node(sources, pullback), 0))
        node = Node(sources, pullback, len(out))
        return [self.join(x, (node, position)) for position, x in enumerate(out)]

    def _record_forward_rule(
        self, primitive: Primitive, primals: Sequence[Value], sources: Sequence[Source | None], params: Params
    ) -> Any:
        """The rule is linear in the tangents, so recording it at zero tangents records the derivative."""
        tangents = [source and self.join(or_zeros(None, x), source) for x, source in zip(primals, sources, strict=True)]
        rules = thread.watch.rules(primitive) if thread.watch else primitive
        with np.errstate(all="ignore"):
            out, tangent = (primitive.jvp_to_transpose or rules.jvp)(primals, tangents, params)
        if primitive.multiple:  # a rule that runs one loop or call for both has had its results recorded too
            return list(map(self.join, self.split(out)[0], self.split(tangent)[1]))
        return self.join(out, self.split([tangent])[1][0])


def released(cotangent: Any = None) -> Sequence[Value]:
    raise error(
        RuntimeError,
        "an earlier backward pass has freed this part of the recorded graph",
        "Pass retain_graph=True to that one, or .detach() the arrays that you carry over from it.",
    )


def backpropagate(
    sources: Sequence[Source | None],
    cotangents: Sequence[Derivative],
    release: bool = False,
    choose: Callable[[Any, Any], Pullback | None] | None = None,
) -> dict[Node, Value]:
    """The cotangent of every input that these cotangents reach. Visits each step once, latest first.

    With `release`, each step forgets what it saved. `choose(step, cotangent)` gives the pullback to use, if any.
    """
    reached: dict[Node, Value] = {}

    def visit(node: Any, ct: Any) -> Sequence[Value]:
        pullback, owned = node.pullback, type(ct) is Accumulator
        if owned or node.results:
            ct = ct.total() if owned else list(map(_dense, ct))
        if pullback is None:
            reached[node] = ct
            return ()
        if choose and not (pullback := choose(node, ct)):
            return ()
        if release and node.active:
            node.pullback, node.sources, node.operands = released, (), ()
        terms: Sequence[Value] = pullback(ct)
        if owned and terms and type(terms[0]) is Accumulator and terms[0].base is ct:
            terms[0].owned = True
        return terms

    place = thread.place
    try:
        with np.errstate(all="ignore"):
            walk_back(sources, cotangents, visit, _add, heappush, heappop)
    finally:
        thread.place = place
    return reached


def _dense(ct: Value) -> Value:
    return ct.total() if type(ct) is Accumulator else ct


def _add(a: Value, b: Value, terms: int = 2) -> Value:
    """`b` is the last of so many `terms`. A sum with too many for its dtype goes on in an `Accumulator`."""
    if type(a) is not Accumulator and type(b) is not Accumulator:
        if terms <= LONG_HALF_SUM or accumulator(a.dtype, terms) == a.dtype or not is_eager(a, b):
            return add_terms(a, b)
        a = Accumulator(type_of(a), a)
        a.terms = terms
    if not is_eager(a, b):
        return add_terms(_dense(a), _dense(b))
    return a.add(b) if type(a) is Accumulator else b.add(a)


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
