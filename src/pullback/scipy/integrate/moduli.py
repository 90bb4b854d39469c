"""Spells the root of a square as `abs`, since `levels` looks at single operations and so would miss its kink."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Hashable

from pullback.core.program import Atom, Constant, Op, Program, with_inner_programs
from pullback.core.staging import stage_closed
from pullback.core.trace import Tracer
from pullback.core.types import Value
from pullback.primitives.elementary import hypot, sqrt
from pullback.primitives.elementwise import Elementwise, absolute, divide, multiply
from pullback.primitives.shape import broadcast_to, reduce_sum, reshape, reshape_to, take_window
from pullback.transforms.control_flow.loop import Values

_MOST_FACTORS = 8


def _number(x: Atom) -> Hashable:
    """Its value if it is a single known number, else itself."""
    return x.value.item() if isinstance(x, Constant) and not x.type.shape and not isinstance(x.value, Tracer) else x


def _products(program: Program) -> dict[Atom, list[Atom]]:
    """The factors of each variable. Those that are computed alike are the same atom."""
    factors: dict[Atom, list[Atom]] = {}
    first: dict[Hashable, Atom] = {}
    same: dict[Atom, Atom] = {}
    for op in program.ops:
        if not (isinstance(op.primitive, Elementwise) or op.primitive in (reshape, take_window, reduce_sum)):
            continue
        out, inputs = op.outputs[0], [same.get(x, x) for x in op.inputs]
        same[out] = first.setdefault((op.primitive, out.type, *map(_number, inputs), *op.params.items()), out)
        own = [factor for x in inputs for factor in factors.get(x, [x])]
        is_one_number = op.primitive in (reshape, reduce_sum) and math.prod(inputs[0].type.shape) == 1
        if op.primitive is divide and _number(inputs[1]) == 1:
            factors[out] = own[:-1]
        elif is_one_number or (op.primitive is multiply and len(own) <= _MOST_FACTORS):
            factors[out] = own
    return factors


def _split(op: Op, products: dict[Atom, list[Atom]]) -> tuple[list[Atom], list[Atom]]:
    """Of a real root, the factors that it has squared, and the others."""
    if op.primitive not in (sqrt, hypot) or op.outputs[0].type.dtype.kind != "f":
        return [], []
    if op.primitive is hypot:
        sides = [x for x in op.inputs if _number(x) != 0]
        return sides if len(sides) == 1 else [], []
    counts = Counter(products.get(op.inputs[0], [])).items()
    return [x for x, n in counts for _ in range(n // 2)], [x for x, n in counts if n % 2]


def with_plain_moduli(program: Program) -> Program:
    """With `abs(x) * sqrt(c)` for each `sqrt(c * x * x)`. A program that has none is given back."""
    ops, products = [with_inner_programs(op, with_plain_moduli) for op in program.ops], _products(program)

    def run(*args: Value) -> Values:
        values: dict[Atom, Value] = dict(zip(program.inputs, args, strict=True))

        def read(x: Atom) -> Value:
            return x.value if isinstance(x, Constant) else values[x]

        def factor(x: Atom) -> Value:
            return reshape_to(read(x), ()) if math.prod(x.type.shape) == 1 else read(x)

        for op in ops:
            squared, others = _split(op, products)
            if not squared:
                outs = Program(op.inputs, [op], op.outputs)(*map(read, op.inputs))  # type: ignore[arg-type]
                values.update(zip(op.outputs, outs, strict=True))
                continue
            parts = [absolute(factor(x)) for x in squared]
            parts += [sqrt(functools.reduce(multiply, map(factor, others)))] if others else []
            values[op.outputs[0]] = broadcast_to(functools.reduce(multiply, parts), op.outputs[0].type.shape)
        return list(map(read, program.outputs))

    is_plain = ops == list(program.ops) and not any(_split(op, products)[0] for op in ops)
    return program if is_plain else stage_closed(run, program.input_types)
