"""Primitives that are declared from functions: the linear ones, and general ones with a forward rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.accumulator import SMALL, Accumulator, is_eager
from pullback.core.primitive import Params, Primitive, Pullback
from pullback.core.types import Type, Value, type_of
from pullback.primitives.storage import no_cotangent

Rule = Callable[..., Any]


class Declared(Primitive):
    """`batch(args, batched, **params)` gives the result with a batch axis."""

    def __init__(self, name: str, compute: Rule, infer: Rule, batch: Rule) -> None:
        super().__init__(name)
        self.compute, self.infer, self._batch = compute, infer, batch

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        result = self._batch(args, batched, **params)
        return result, [True] * len(result) if self.multiple else True


class General(Declared):
    """`tangent(out, args, tangents, **params)` must be linear in the tangents: reverse mode transposes it."""

    def __init__(self, name: str, compute: Rule, infer: Rule, batch: Rule, tangent: Rule, multiple: bool = False):
        super().__init__(name, compute, infer, batch)
        self._tangent, self.multiple = tangent, multiple

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        out = self(*args, **params)
        return out, self._tangent(out, args, tangents, **params)


class Linear(Declared):
    """Linear in its first operand; any others are indices. Only the operand's type is saved.

    `transpose(cotangent, operand_type, *indices, **params)` gives the operand's cotangent. If the
    operand is to have a sparse one, and the result is a `part` of it, sparse zeros stand for its type.
    """

    linear = True
    part: Rule | None = None  # `part(*indices, **params)`: a NumPy index, if the result is `operand[that]`

    def __init__(self, name: str, compute: Rule, infer: Rule, batch: Rule, transpose: Rule) -> None:
        super().__init__(name, compute, infer, batch)
        self._transpose = transpose

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        out = self(*args, **params)
        return out, self(tangents[0], *args[1:], **params)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        operand, indices = (self.part and no_cotangent(args[0])) or type_of(args[0]), args[1:]

        def pullback(ct: Value) -> list[Value]:
            if self.part and isinstance(operand, Type) and operand.size > SMALL and is_eager(ct, *indices):
                return [Accumulator(operand).add_at(self.part(*indices, **params), ct)]
            return [self._transpose(ct, operand, *indices, **params)]

        return self(*args, **params), pullback
