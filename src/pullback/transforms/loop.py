"""The one loop primitive, behind `while_loop`, `scan` and `fori_loop`, and its rules.

    count, *carry, *ys = loop(trips, *invariants, *carry, *xs)
    again, *carry, *y  = body(index, *invariants, *carry, *x)

An integer `trips` counts the trips. A boolean one says whether there is a first trip, and each trip's
`again` whether there is another. Trip `index` reads `xs[index]` and writes `ys[index]`, which are arrays
if `length` is known and stacks if it is None; either way they have one entry per trip.

Each rule is another loop. Reverse mode saves its residuals as further `ys` and reads them back as
`xs`, whose cotangents are `ys` again: so derivatives of any order need no bound and no other operation.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pullback.core.primitive import Params, Primitive, Pullback
from pullback.core.program import Op, Program, Var
from pullback.core.staging import StagingTrace, stage
from pullback.core.types import BOOL, INDEX, Type, Value, type_of
from pullback.primitives.elementwise import add, add_terms, bitwise_and, cast, less
from pullback.primitives.reduction import reduce_max
from pullback.primitives.shape import batch_size, full, move_axis, sized, storable
from pullback.transforms.batching import any_lane, batch_flat, batch_masked, select_lanes, with_lanes
from pullback.transforms.forward import jvp_flat, or_zeros
from pullback.transforms.hoisting import hoist
from pullback.transforms.residuals import partition, pick, split_reverse, spread

Values = list[Value]
Step = Callable[[Value, Values, Values], tuple[Value, Sequence[Value], Sequence[Value]]]

COUNT = Type((), INDEX)


class Reversal(Protocol):
    """A reverse mode that saves less than every trip's residuals. Tangent and batched loops inherit it."""

    def vjp(self, spec: Loop, args: Sequence[Value], active: Sequence[bool]) -> tuple[Values, Pullback]: ...


class Loop(NamedTuple):
    """The parameters of the primitive."""

    body: Program
    invariants: int
    carries: int
    length: int | None
    reverse: bool
    reversal: Reversal | None = None

    def operands(self, items: Sequence[Any]) -> tuple[Any, list[Any], list[Any], list[Any]]:
        """Takes apart anything laid out like the loop's operands or the body's inputs."""
        invariants, carry, xs = partition(items[1:], self.invariants, self.carries)
        return items[0], invariants, carry, xs

    def results(self, items: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        """Takes apart anything laid out like the loop's results or the body's outputs."""
        carry, ys = partition(items[1:], self.carries)
        return items[0], carry, ys

    def run(self, step: Step, trips: Value, carry: Values, xs: Values) -> tuple[Value, Values, Values]:
        """A loop like this one, with another body."""
        return run_loop(step, trips, carry, xs, self.length, self.reverse, reversal=self.reversal)

    def closure(
        self, flags: Sequence[bool], through: Callable[[list[bool]], list[bool]]
    ) -> tuple[list[bool], list[bool]]:
        """Flags on the body's inputs and outputs, once a flag on a carry has gone round as often as it can."""
        _, invariants, carry, xs = self.operands(flags)
        while True:
            inputs = [False, *invariants, *carry, *xs]
            again, next_carry, ys = self.results(through(inputs))
            widened = [a or b for a, b in zip(carry, next_carry, strict=True)]
            if widened == carry:
                return inputs, [again, *carry, *ys]
            carry = widened

    def interpret(
        self, args: Sequence[Value], entry: Callable[[Value, Value], Value], stack: Callable[[Value, Values], Value]
    ) -> Values:
        """Runs the trips in Python. It reads by `entry(x, index)`, and each `y` passes through `stack(y, its_rows)`."""
        trips, invariants, carry, xs = self.operands(args)
        for y in self.results(self.body.output_types)[2]:
            storable((self.length or 0, *y.shape), y.dtype)
        counted, count, rows = trips.dtype != BOOL, 0, []
        while count < trips if counted else trips:
            index = np.int64(trips - 1 - count if self.reverse else count)
            again, carry, ys = self.results(self.body(index, *invariants, *carry, *[entry(x, index) for x in xs]))
            trips, count = trips if counted else again, count + 1
            if ys:
                rows.append(ys)
        ys = []
        for k, y in enumerate(self.results(self.body.output_types)[2]):
            column = [row[k] for row in (reversed(rows) if self.reverse else rows)]
            ys.append(stack(np.array(column, y.dtype).reshape(count, *y.shape), column))
        return [np.int64(count), *carry, *ys]


def entry_type(x: Type) -> Type:
    return Type(x.shape if x.stacked else x.shape[1:], x.dtype)


def run_loop(
    step: Step, trips: Value, carry: Sequence[Value], xs: Sequence[Value], length: int | None, reverse: bool = False,
    name: str = "a loop", reversal: Reversal | None = None,
) -> tuple[Value, Values, Values]:  # fmt: skip
    """Stages `step(index, carry, x) -> (again, carry, y)` and loops over it."""

    def flat(index: Value, *rest: Value) -> Values:
        again, next_carry, ys = step(index, *partition(rest, len(carry)))
        return [again, *next_carry, *ys]

    staged, captured = stage(flat, [COUNT, *map(type_of, carry), *(entry_type(type_of(x)) for x in xs)], name)
    captured_vars, index, carry_vars, x_vars = partition(staged.inputs, len(captured), 1, len(carry))
    again, next_carry, y_atoms = partition(staged.outputs, 1, len(carry))
    # A carry that is passed on unchanged is an invariant, which reverse mode need not save.
    changes = [before is not after for before, after in zip(carry_vars, next_carry, strict=True)]
    stays = [not flag for flag in changes]
    body = Program(
        [*index, *captured_vars, *pick(carry_vars, stays), *pick(carry_vars, changes), *x_vars],
        staged.ops,
        [*again, *pick(next_carry, changes), *y_atoms],
    )
    body, invariants = hoist(body, [*captured, *pick(carry, stays)])
    spec = Loop(body, len(invariants), sum(changes), length, reverse, reversal)
    count, final, ys = spec.results(loop(trips, *invariants, *pick(carry, changes), *xs, **spec._asdict()))
    return count, [old if new is None else new for old, new in zip(carry, spread(final, changes), strict=True)], ys


def run_while(holds: Callable[[Values], Value], body: Callable[[Values], Values], start: Values) -> Values:
    def step(index: Value, carry: Values, _: Values) -> tuple[Value, Values, Values]:
        carry = body(carry)
        return holds(carry), carry, []

    return run_loop(step, holds(start), start, [], None)[1]


class _Loop(Primitive):
    multiple = True

    def __call__(self, *args: Value, **params: Any) -> Any:
        for x in Loop(**params).operands(args)[3]:
            if not type_of(x).stacked:  # saved by a loop that ran eagerly
                params["length"] = x.shape[0]
        return super().__call__(*args, **params)

    def compute(self, *args: Value, **params: Any) -> Values:
        return Loop(**params).interpret(args, operator.getitem, lambda whole, rows: whole)

    def infer(self, *types: Type, **params: Any) -> list[Type]:
        spec = Loop(**params)
        _, carry, ys = spec.results(spec.body.output_types)
        if spec.length is None:
            return [COUNT, *carry, *(y._replace(stacked=True) for y in ys)]
        return [COUNT, *carry, *(sized((spec.length, *y.shape), y.dtype) for y in ys)]

    def differentiable(self, active: Sequence[bool], op: Op) -> Sequence[bool]:
        spec = Loop(**op.params)
        return spec.closure(active, spec.body.differentiable)[1]

    def prune(self, op: Op, used: Sequence[bool]) -> Op:
        spec = Loop(**op.params)
        kept, needed, body = spec.body.derive(("prune", *used), lambda: _prune(spec, used))
        if all(kept) and all(needed):
            return op
        _, invariants, carry, _ = spec.operands(needed)
        params = spec._replace(body=body, invariants=sum(invariants), carries=sum(carry))._asdict()
        return Op(self, pick(op.inputs, needed), pick(op.outputs, kept), params, op.place)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        spec = Loop(**params)
        active, outputs = spec.closure([t is not None for t in tangents], spec.body.differentiable)
        trips, invariants, carry, xs = spec.operands(args)
        _, d_invariants, d_carry, d_xs = spec.operands(tangents)
        _, _, carry_active, xs_active = spec.operands(active)
        ys_active = spec.results(outputs)[2]

        def step(index: Value, both_carry: Values, both_xs: Values) -> tuple[Value, Values, Values]:
            (c, dc), (x, dx) = partition(both_carry, len(carry)), partition(both_xs, len(xs))
            derivatives = [None, *d_invariants, *spread(dc, carry_active), *spread(dx, xs_active)]
            outs, d_outs = jvp_flat(spec.body, [index, *invariants, *c, *x], derivatives)
            again, c, y = spec.results(outs)
            _, dc, dy = spec.results(
                [or_zeros(d, x) if on else None for d, x, on in zip(d_outs, outs, outputs, strict=True)]
            )
            return again, c + pick(dc, carry_active), y + pick(dy, ys_active)

        start = [*carry, *map(or_zeros, pick(d_carry, carry_active), pick(carry, carry_active))]
        count, both_carry, both_ys = spec.run(step, trips, start, xs + pick(d_xs, xs_active))
        (carry, d_carry), (ys, d_ys) = partition(both_carry, len(carry)), partition(both_ys, len(ys_active))
        return [count, *carry, *ys], [None, *spread(d_carry, carry_active), *spread(d_ys, ys_active)]

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        spec = Loop(**params)
        if spec.reversal is not None:
            return spec.reversal.vjp(spec, args, active)
        active, outputs = spec.closure(active, spec.body.differentiable)
        trips, invariants, _, xs = spec.operands(args)
        _, invariants_active, carry_active, xs_active = spec.operands(active)
        lasting = [True] * (1 + len(invariants)) + [False] * spec.carries + [True] * len(xs)
        forward, backward = spec.body.derive(
            ("vjp", *active), lambda: split_reverse(spec.body, active, outputs, lasting)
        )
        outs, residuals = partition(self(*args, **spec._replace(body=forward)._asdict()), len(outputs))
        count, final, _ = spec.results(outs)
        if trips.dtype != BOOL:
            count = trips
        y_types = pick(spec.results(spec.body.output_types)[2], spec.results(outputs)[2])

        def pullback(cotangents: Values) -> Values:
            _, ct_carry, ct_ys = spec.results(cotangents)
            ct_ys = pick(ct_ys, spec.results(outputs)[2])
            given = [ct is not None for ct in ct_ys]
            sums = [or_zeros(None, x) for x in pick(invariants, invariants_active)]

            def step(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
                (totals, ct_c), (read, ct_y) = partition(carry, len(sums)), partition(entries, len(xs) + len(residuals))
                ct_y = list(map(or_zeros, spread(ct_y, given), y_types))
                terms, ct_c, ct_x = partition(backward(index, *invariants, *read, *ct_c, *ct_y), len(sums), len(ct_c))
                return np.True_, [*map(add_terms, totals, terms), *ct_c], ct_x

            start = [*sums, *map(or_zeros, pick(ct_carry, carry_active), pick(final, carry_active))]
            entries = [*xs, *residuals, *pick(ct_ys, given)]
            _, carry, ct_xs = run_loop(step, count, start, entries, spec.length, not spec.reverse)
            return spread([*carry, *ct_xs], [False, *invariants_active, *carry_active, *xs_active])

        return outs, pullback

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        spec, size = Loop(**params), batch_size(args, batched)

        def lanes_after(flags: list[bool]) -> list[bool]:
            with StagingTrace("vmap") as trace:
                pairs = zip(spec.body.input_types, flags, strict=True)
                inputs = [trace.input(x._replace(shape=(size, *x.shape)) if flag else x) for x, flag in pairs]
                return batch_flat(spec.body, inputs, flags)[1]

        inputs, outputs = spec.closure(
            batched, lambda flags: spec.body.derive(("lanes", *flags), lambda: lanes_after(flags))
        )
        ragged = batched[0] or outputs[0]
        trips, invariants, carry, xs = spec.operands(args)
        _, invariants_batched, carry_batched, xs_batched = spec.operands(batched)
        if ragged:
            inputs, outputs = [False, *invariants_batched, *[True] * len(carry), *xs_batched], [True] * len(outputs)
        carry = with_lanes(carry, carry_batched, size, spec.operands(inputs)[2])
        xs = [_swap_lanes(x) if flag else x for x, flag in zip(xs, xs_batched, strict=True)]

        def step(index: Value, carry: Values, x: Values, mask: Value = None) -> tuple[Value, Values, Values]:
            values = [index, *invariants, *carry, *x]
            outs = (
                batch_flat(spec.body, values, inputs) if mask is None else batch_masked(spec.body, values, inputs, mask)
            )
            again, next_carry, y = spec.results(with_lanes(*outs, size, outputs))
            if mask is not None:
                next_carry = [select_lanes(mask, new, old) for new, old in zip(next_carry, carry, strict=True)]
                y = [select_lanes(mask, v, full(v.shape, 0, v.dtype)) for v in y]  # these may be cotangents
            return again, next_carry, y

        if ragged:
            count, carry, ys = _run_ragged(spec, step, with_lanes([trips], batched[:1], size)[0], carry, xs)
        else:
            count, carry, ys = spec.run(step, trips, carry, xs)
        ys = [_swap_lanes(y) if flag else y for y, flag in zip(ys, spec.results(outputs)[2], strict=True)]
        return [count, *carry, *ys], outputs


def _swap_lanes(x: Value) -> Value:
    """Between lanes-then-trips and trips-then-lanes. A stack's trips are no axis of its shape."""
    return x if type_of(x).stacked else move_axis(x, 0, 1)


def _run_ragged(
    spec: Loop, step: Callable[..., Any], trips: Value, carry: Values, xs: Values
) -> tuple[Value, Values, Values]:
    """Runs for as long as any lane does. `step` takes the mask of those that still run, and freezes the rest."""
    if trips.dtype != BOOL:
        if xs:
            longest = stack_length(xs[0])[0] if type_of(xs[0]).stacked else np.int64(xs[0].shape[0])
        else:
            longest = reduce_max(trips, axes=(0,)) if trips.shape[0] else np.int64(0)

        def counted(index: Value, carry: Values, x: Values) -> tuple[Value, Values, Values]:
            _, carry, y = step(index, carry, x, less(index, trips))
            return np.True_, carry, y

        return trips, *spec.run(counted, longest, carry, xs)[1:]

    def conditional(index: Value, state: Values, x: Values) -> tuple[Value, Values, Values]:
        running, counts, *carry = state
        again, carry, y = step(index, carry, x, running)
        still = bitwise_and(running, again)
        return any_lane(still), [still, add(counts, cast(running, INDEX)), *carry], y

    start = [trips, full(trips.shape, 0, INDEX), *carry]
    _, (_, counts, *carry), ys = spec.run(conditional, any_lane(trips), start, xs)
    return counts, carry, ys


def _prune(spec: Loop, used: Sequence[bool]) -> tuple[list[bool], list[bool], Program]:
    """Which results and operands stay, and the body between them."""
    _, carry, ys = spec.results(used)
    while True:
        kept = [True, *carry, *ys]
        body = spec.body.extract(spec.body.inputs, pick(spec.body.outputs, kept))
        _, invariants, read, xs = spec.operands([var in body.used for var in body.inputs])
        widened = [a or b for a, b in zip(carry, read, strict=True)]
        if widened == carry:
            needed = [True, *invariants, *carry, *xs]
            inputs: list[Var] = pick(body.inputs, needed)
            return kept, needed, Program(inputs, body.ops, body.outputs)
        carry = widened


class _StackLength(Primitive):
    multiple = True  # as for every primitive that takes stacks whole

    def compute(self, stack: Value) -> Values:
        return [np.int64(len(stack))]

    def infer(self, stack: Type) -> list[Type]:
        return [COUNT]

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return self(*args), [None]

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        return self(_swap_lanes(args[0])), [False]


loop = _Loop("loop")
stack_length = _StackLength("stack_length")


def _over_entries(primitive: Primitive, args: Sequence[Value], params: Params) -> Value:
    """An ordinary primitive on stacks, such as the sum of two cotangents, is a loop over their entries."""
    stacked = [type_of(x).stacked for x in args]

    def step(index: Value, carry: Values, entries: Values) -> tuple[Value, Values, Values]:
        operands = [x if entry is None else entry for x, entry in zip(args, spread(entries, stacked), strict=True)]
        return np.True_, [], [primitive(*operands, **params)]

    stacks = pick(args, stacked)
    return run_loop(step, stack_length(stacks[0])[0], [], stacks, None)[2][0]


StagingTrace.over_entries = _over_entries
