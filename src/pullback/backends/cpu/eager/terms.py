"""A fusible as a graph in which a value has no lengths, only the set of axes along which it varies.

It is traced on stand-ins whose axis `n` has the length `n + 2`, so a shape tells which axes it has, however it has been
reshaped. When it runs, every value but a scalar has all the axes, with length 1 for those that it lacks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback.core.primitive import Params, Primitive
from pullback.core.program import Atom, Constant, Program
from pullback.core.staging import StagingTrace
from pullback.core.types import DType, Shape, Value
from pullback.primitives.elementwise import Elementwise, stop_gradient
from pullback.primitives.reduction import reduce_max
from pullback.primitives.shape import broadcast, broadcast_to, reduce_sum, reshape, reshape_to

_FIRST_LENGTH = 2


def stand_in(varies: Sequence[bool], rank: int) -> Shape:
    """The shape for an operand, given which of its axes are longer than 1. They are the last of `rank` axes."""
    return tuple(_FIRST_LENGTH + axis if flag else 1 for axis, flag in enumerate(varies, rank - len(varies)))


def stood_for(shape: Shape, lengths: Shape) -> Shape:
    return tuple([lengths[n - _FIRST_LENGTH] if n > 1 else 1 for n in shape])


class Expanding(StagingTrace):
    """Writes down a primitive's expansion in its place."""

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        return primitive.expand(*args, **params) if primitive.expand else super().process(primitive, args, params)


@dataclass(eq=False, slots=True)
class Term:
    """An elementwise primitive or a reduction. Without a primitive it repeats its operand, or is given."""

    axes: frozenset[int]
    dtype: DType
    primitive: Primitive | None = None
    operands: Sequence[Term] = ()
    params: Params = field(default_factory=dict)
    constant: Value = None

    @property
    def reduces(self) -> bool:
        return self.primitive in (reduce_sum, reduce_max)

    def shape(self, lengths: Shape) -> Shape:
        return tuple([n if axis in self.axes else 1 for axis, n in enumerate(lengths)]) if self.axes else ()

    def by_primitive(self, values: Mapping[Term, Value], lengths: Shape) -> Value:
        args = [values[x] if x.constant is None else x.constant for x in self.operands]
        result = self.primitive(*args, **self.params) if self.primitive else args[0]
        return (reshape_to if self.reduces else broadcast_to)(result, self.shape(lengths))


def _axes(x: Atom) -> frozenset[int]:
    return frozenset(n - _FIRST_LENGTH for n in x.type.shape if n > 1)


def terms_of(program: Program) -> tuple[list[Term], list[Term]]:
    """The inputs and the outputs. Since a fusible reads no lengths, all the elements of a constant are equal."""
    terms: dict[Atom, Term] = {x: Term(_axes(x), x.type.dtype) for x in program.inputs}

    def term(x: Atom) -> Term:
        if isinstance(x, Constant):
            number = Term(frozenset(), x.type.dtype, constant=x.value.flat[0])
            return Term(_axes(x), x.type.dtype, None, [number])
        return terms[x]

    for op in program.ops:
        (out,), operands = op.outputs, list(map(term, op.inputs))
        made = Term(_axes(out), out.type.dtype, op.primitive, operands, op.params)
        if made.reduces:
            made.params = {"axes": tuple(sorted(operands[0].axes - made.axes))}
        if op.primitive in (reshape, broadcast, stop_gradient) or (made.reduces and not made.params["axes"]):
            made = operands[0] if made.axes == operands[0].axes else Term(made.axes, made.dtype, None, operands)
        elif not made.reduces:
            assert isinstance(op.primitive, Elementwise), f"a fusible cannot use {op.primitive}"
            made.operands = [x.operands[0] if x.operands and not x.primitive else x for x in operands]
        terms[out] = made
    return list(map(term, program.inputs)), list(map(term, program.outputs))


def needed(wanted: Iterable[Term], given: Collection[Term] = ()) -> list[Term]:
    """All that these are computed from, back to the `given` ones, and themselves. Operands come first."""
    ordered: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in ordered:
            for operand in () if term in given else term.operands:
                visit(operand)
            ordered[term] = None

    for term in wanted:
        visit(term)
    return list(ordered)
