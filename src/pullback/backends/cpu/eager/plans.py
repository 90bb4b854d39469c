"""A fusible and its pullback as sweeps over the large arrays, with NumPy for the small ones between them.

A large term is computed again in each sweep that needs it. So the pullback keeps only operands, results and statistics.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import compress

from pullback.backends.cpu.eager.sweeps import Sweep
from pullback.backends.cpu.eager.terms import Expanding, Term, needed, stand_in, stood_for, terms_of
from pullback.core.accumulator import is_eager
from pullback.core.primitive import Pullback
from pullback.core.trace import unwinding
from pullback.core.types import Derivative, DType, FlatFunction, Shape, Type, Value
from pullback.primitives.shape import reshape_to
from pullback.transforms.autodiff.reverse import vjp_flat


class _Schedule:
    """The steps from some terms to others. A sweep does all that waits for no later reduction."""

    def __init__(self, given: Collection[Term], wanted: Sequence[Term], axes: frozenset[int]) -> None:
        self.terms = [x for x in needed(wanted, given) if x not in given and x.constant is None]
        swept = {x for x in self.terms if (x.operands[0].axes == axes if x.reduces else x.axes == axes)}
        waits: dict[Term, int] = {}  # for how many sweeps
        for x in self.terms:
            waits[x] = max(waits.get(y, 0) + (y.reduces and y in swept) for y in x.operands)
        self.steps: list[Term | Sweep] = []
        known = set(given)
        for turn in range(max(waits.values(), default=0) + 1):
            small = [x for x in self.terms if waits[x] == turn and x not in swept]
            results = [x for x in self.terms if waits[x] == turn and x in swept and (x.reduces or x in wanted)]
            known.update(small)
            self.steps += [*small, Sweep(results, known, axes)] if results else small
            known.update(x for x in results if x.reduces)

    def run(self, values: dict[Term, Value], lengths: Shape, natively: bool = True) -> None:
        for step in self.steps if natively else self.terms:
            if isinstance(step, Term):
                values[step] = step.by_primitive(values, lengths)
            else:
                step.run(values, lengths)


class Plan:
    """For operands of any lengths. Each is described by its dtype, and by which of its axes are longer than 1."""

    @unwinding
    def __init__(
        self, function: FlatFunction, operands: Sequence[tuple[DType, Sequence[bool]]], active: Sequence[bool]
    ) -> None:
        rank = max(len(varies) for _, varies in operands)
        with Expanding("a fusible") as trace:
            args = [trace.input(Type(stand_in(varies, rank), dtype)) for dtype, varies in operands]
            outs, pullback = vjp_flat(function, args, active)
            slopes = pullback([trace.input(Type(outs[0].shape, outs[0].dtype)), *[None] * len(outs[1:])])
            self._reached = [slope is not None for slope in slopes]
            program = trace.finish([*outs, *compress(slopes, self._reached)])
        (*self._inputs, self._cotangent), results = terms_of(program)
        self._outputs, self._slopes = results[: len(outs)], results[len(outs) :]
        self._shapes = [y.shape for y in outs]
        axes = frozenset().union(*(x.axes for x in self._inputs))

        on_hand = {x for x in needed(self._outputs) if x.axes != axes and x.constant is None}
        on_hand.update(self._inputs, self._outputs)
        self._saved = [x for x in needed(self._slopes, on_hand) if x in on_hand]
        self._forward = _Schedule(self._inputs, self._outputs, axes)
        self._backward = _Schedule([*self._saved, self._cotangent], self._slopes, axes)

    def run(self, args: Sequence[Value], lengths: Shape) -> tuple[list[Value], Pullback]:
        """The results, and the pullback of the first. The operands broadcast to the `lengths`."""
        values = {x: _shaped(value, x.shape(lengths)) for x, value in zip(self._inputs, args, strict=True)}
        self._forward.run(values, lengths)
        saved, shapes = {x: values[x] for x in self._saved}, [x.shape for x in args]

        def pullback(ct: Derivative) -> list[Derivative]:
            if ct is None:
                return [None] * len(shapes)
            known = {**saved, self._cotangent: reshape_to(ct, self._cotangent.shape(lengths))}
            self._backward.run(known, lengths, natively=is_eager(ct))
            slopes = map(known.__getitem__, self._slopes)
            return [
                reshape_to(next(slopes), shape) if on else None for shape, on in zip(shapes, self._reached, strict=True)
            ]

        results = zip(self._outputs, self._shapes, strict=True)
        return [_shaped(values[y], stood_for(shape, lengths)) for y, shape in results], pullback


def _shaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else x.reshape(shape)
