"""Turns a small matrix product on every trip of a scan into one large product before or after it.

That applies to a row of `xs` times an invariant, and to a product that is only summed over the trips, as the
gradient of a weight is. Both keep a value for every trip, so they are done only while that takes little memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from pullback.compiler import matmul
from pullback.core.program import Atom, Op, Program, Var
from pullback.core.types import BOOL, Value
from pullback.primitives.contraction import contract
from pullback.primitives.elementwise import add_terms
from pullback.primitives.shape import zeros_like
from pullback.transforms.loop import Loop, Values, run_loop
from pullback.transforms.residuals import partition

_MAX_BYTES = 32 << 20  # for each array that is kept
_THIN = 32  # with so few rows or terms, a product spends much of its time outside the inner loop


def addends(program: Program) -> dict[Atom, Op]:
    """The variables whose only use is as a whole term of a sum of derivatives, each with that sum."""
    uses = Counter([*program.outputs, *(x for op in program.ops for x in op.inputs)])
    sums = (op for op in program.ops if op.primitive is add_terms)
    return {x: op for op in sums for x in op.inputs if uses[x] == 1 and x.type == op.outputs[0].type}


def accumulations(spec: Loop) -> Iterator[tuple[int, Op]]:
    """The operations whose results are only added to a carry that nothing else reads, each with its number."""
    terms, next_carry = addends(spec.body), spec.results(spec.body.outputs)[1]
    totals: dict[Atom, Atom] = {}
    for x, op in reversed(terms.items()):
        totals[x] = totals.get(op.outputs[0], op.outputs[0])
    uses = Counter([*spec.body.outputs, *(x for op in spec.body.ops for x in op.inputs)])
    carries = enumerate(zip(spec.operands(spec.body.inputs)[2], next_carry, strict=True))
    numbers = {after: n for n, (before, after) in carries if uses[after] == 1 and totals.get(before) is after}
    for op in spec.body.ops:
        if not op.primitive.multiple and (total := totals.get(op.outputs[0])) in numbers:
            yield numbers[total], op


def _is_thin(op: Op, length: int, kept: Sequence[Atom]) -> bool:
    if op.primitive is not contract or any(length * x.type.size * x.type.dtype.itemsize > _MAX_BYTES for x in kept):
        return False
    least, *others = matmul.sides(op)
    return least <= _THIN and matmul.pays([least * length, *others])


def run_moved(spec: Loop, args: Sequence[Value]) -> Values:
    """Stages the loop again."""
    trips, invariants, carry, xs = spec.operands(args)
    _, invariant_vars, _, x_vars = spec.operands(spec.body.inputs)
    fixed, rows = dict(zip(invariant_vars, invariants, strict=True)), dict(zip(x_vars, xs, strict=True))
    length = spec.length or 0
    early: dict[Var, Value] = {}
    for op in spec.body.ops if length > 1 else ():
        batched = [x in rows for x in op.inputs]
        if sum(batched) == sum(x in fixed for x in op.inputs) == 1 and _is_thin(op, length, op.outputs):
            early[op.outputs[0]] = contract.batch([(fixed | rows)[x] for x in op.inputs], batched, op.params)[0]
    rows |= early
    late = [(n, op) for n, op in accumulations(spec) if length > 1 and _is_thin(op, length, op.inputs)]
    late = [(n, op) for n, op in late if op.outputs[0] not in early and fixed.keys().isdisjoint(op.inputs)]
    saved = list(dict.fromkeys(x for _, op in late for x in op.inputs if x not in rows))
    dropped = [op.outputs[0] for _, op in late]
    body = spec.body.extract([*spec.body.inputs, *early, *dropped], [*spec.body.outputs, *saved])

    def step(index: Value, carry: Values, x: Values) -> tuple[Value, Values, Values]:
        return spec.results(body(index, *invariants, *carry, *x, *(zeros_like(var.type) for var in dropped)))

    count, carry, ys = run_loop(step, trips, carry, list(rows.values()), spec.length, spec.reverse)
    ys, stacked = partition(ys, len(ys) - len(saved))
    rows.update(zip(saved, stacked, strict=True))
    for n, op in late:
        left, right, out = op.params["labels"]
        trip = 1 + max(left + right)
        total = contract(*(rows[x] for x in op.inputs), labels=((trip, *left), (trip, *right), out))
        carry[n] = add_terms(carry[n], total)
    return [count if trips.dtype == BOOL else trips, *carry, *ys]
