"""The operations that everything else is composed from, and what each must know about itself."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from pullback.core._native import Dispatcher
from pullback.core.types import Value, type_of

if TYPE_CHECKING:
    from pullback.core.program import Op

Params: TypeAlias = dict[str, Any]
# From the cotangent of the result (a list, if `multiple`) to one cotangent per operand.
Pullback: TypeAlias = Callable[[Any], Sequence[Value]]

PRIMITIVES: dict[str, Primitive] = {}

# Compiled code cannot warn of overflow or NaN, so eager code does not either. Running in a copy of a
# prepared context costs a tenth of entering `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class Primitive(Dispatcher):
    """Calling a primitive computes it with NumPy, or hands it to the innermost trace.

    Operands are values of the right dtypes: promotion and weak types end at `Array`. Parameters are
    hashable. In every rule a tangent or cotangent of None is a zero, and a batch axis is the first.
    """

    multiple = False  # whether the result is a list of values
    collective = False  # whether other ranks wait for it, so that it is never dropped, shared or moved
    linear = False  # whether its pullback is the same for all values of the float operands
    chained = False  # whether `vjp` is that of `Elementwise`, so that a step can be recorded without Python
    ufunc: np.ufunc | None = None  # does all that `eagerly` does, so small operands go straight to its inner loop

    def __init__(self, name: str) -> None:
        self.name = name
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def typed(self, args: tuple[Value, ...]) -> tuple[Value, ...]:
        """The operands, once the Python numbers among them have a dtype."""
        return args

    def eagerly(self, args: Sequence[Value], params: Params) -> Any:
        try:
            return _QUIET.copy().run(self.compute, *args, **params)
        except ValueError as numpy_error:
            try:  # Checking types only after a failure keeps the common case quick.
                self.infer(*(type_of(np.asarray(arg)) for arg in args), **params)
            except ValueError as our_error:
                raise our_error from None
            raise numpy_error

    compute: Callable[..., Any]
    """`compute(*arrays, **params)`: the result, by NumPy."""

    infer: Callable[..., Any]
    """`infer(*types, **params)`: the type of the result. Raises if the operands do not fit."""

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        """The result and its tangent. At least one tangent is not None."""
        raise NotImplementedError

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback | None] | None:
        """The result and its pullback to the `active` operands; None asks for `jvp` to be transposed."""
        return None

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        """The result for every lane, and whether it has a batch axis. At least one operand has."""
        raise NotImplementedError

    def differentiable(self, active: Sequence[bool], op: Op) -> Sequence[bool]:
        """Which results may have a derivative, if the `active` operands have."""
        return [True] * len(op.outputs)

    def prune(self, op: Op, used: Sequence[bool]) -> Op:
        """An operation that gives at least the `used` outputs of `op`, from as few of its inputs as it can."""
        return op
