"""Skips the iterations of a fused loop that would only add zeros.

The derivative of a maximum goes to the elements that equal it, and is zero for the others. By the zero rule it stays
zero through all that they were computed from. So the way back of `distances.min(-1)` need only visit the winners.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pullback.compiler.ir import Access, Assign, Buffer, Expr, For, If, Repeat, Statement, constant, expression, walk
from pullback.core.types import is_float

_LEAST_WORK = 40  # that is worth a test
_FEWEST_ITERATIONS = 8  # among fewer, winners are too common for the test to be predicted

IsZero = Callable[[Access], bool]


def _is_finite(expr: Expr) -> bool:
    return expr.op == "constant" and bool(np.isfinite(expr.detail))


def _vanishes(expr: Expr, is_zero: IsZero) -> bool:
    """Whether it is zero when those loads are."""
    known: dict[Expr, bool] = {}

    def visit(e: Expr) -> bool:
        if e not in known:
            known[e] = bool(decide(e))
        return known[e]

    def decide(e: Expr) -> object:
        match e.op:
            case "load":
                return is_zero(e.detail)
            case "constant":
                return e.detail == 0
            case "scale":
                return any(map(visit, e.args))
            case "multiply":  # the other factor must be known, as zero times an infinity is NaN
                return any(visit(x) and _is_finite(other) for x, other in (e.args, e.args[::-1]))
            case "add" | "add_terms" | "subtract" | "negative" | "convert":
                return all(map(visit, e.args))
            case "where":
                return all(map(visit, e.args[1:]))
        return False

    return visit(expr)


def _marks_winners(expr: Expr) -> bool:
    """Whether it is `float((x == best) | isnan(x))`, as in the derivative of a maximum."""
    either = expr.args[0] if expr.op == "convert" and is_float(expr.dtype) else expr
    return either is not expr and either.op == "bitwise_or" and [x.op for x in either.args] == ["equal", "not_equal"]


def _mostly_zero(body: Sequence[Statement]) -> set[Buffer]:
    """A guess at the buffers that are zero except at the winners."""
    found: set[Buffer] = set()
    for s in walk(body):
        if isinstance(s, Assign) and not s.combine:
            follows = any(x.buffer in found for x in s.loads) and _vanishes(s.value, lambda x: x.buffer in found)
            if follows or _marks_winners(s.value):
                found.add(s.target.buffer)
    return found


def _first_idle(loop: For, guard: Access) -> int:
    """The position in the body from which nothing lasting changes if the guard is zero."""
    inner = list(walk(loop.body))
    private = {*loop.private, *(b for s in inner if isinstance(s, For) for b in s.private)}
    writes = defaultdict(list)
    for s in inner:
        if isinstance(s, Assign):
            writes[s.target.buffer].append(s)
        elif not isinstance(s, For):
            return len(loop.body)
    if guard.buffer in writes:
        return len(loop.body)
    zeros = set(private)

    def gives_zero(s: Assign) -> bool:
        is_zero = lambda x: x.buffer in zeros or (x.buffer is guard.buffer and x.indices == guard.indices)
        return s.combine in (None, "add") and _vanishes(s.value, is_zero)

    while others := {buffer for buffer in zeros if not all(map(gives_zero, writes[buffer]))}:
        zeros -= others

    def is_idle(s: Assign) -> bool:
        adds_zero = s.combine == "add" and not s.starts and gives_zero(s)
        return (adds_zero or s.target.buffer in private) and all(e.op != "require" for e in s.expressions)

    first = len(loop.body)
    while first and all(is_idle(s) for s in walk([loop.body[first - 1]]) if isinstance(s, Assign)):
        first -= 1
    return first


def _guard(loop: For, candidates: set[Buffer]) -> Access | None:
    """A load from one of them that moves with this loop, and with none inside it."""
    inner = list(walk(loop.body))
    bound = {axis for s in inner if isinstance(s, Assign | For) for axis in s.axes}
    bound.update(axis for s in inner if isinstance(s, For) for axis in (*s.zeroed, s.slot) if axis)
    for load in (load for s in inner for load in s.loads if load.buffer in candidates):
        terms = {term for index in load.indices for term, _ in index.terms}
        if not (load.computed or load.bounds or terms & bound) and terms.intersection(loop.axes):
            return load
    return None


def _skip_in(block: Sequence[Statement], candidates: set[Buffer]) -> None:
    for s in block:
        if (isinstance(s, For) and s.slot) or (isinstance(s, Repeat) and s.width > 1):
            continue
        for inner in s.blocks:
            _skip_in(inner, candidates)
        if isinstance(s, For) and s.extent >= _FEWEST_ITERATIONS and (guard := _guard(s, candidates)):
            first = _first_idle(s, guard)
            if sum(statement.work for statement in s.body[first:]) >= _LEAST_WORK:
                is_needed = expression("not_equal", guard.load(), constant(0, guard.buffer.dtype))
                s.body[first:] = [If(is_needed, s.body[first:], [], rare=True)]


def skip_zero_terms(body: Sequence[Statement]) -> None:
    if candidates := _mostly_zero(body):
        _skip_in(body, candidates)
