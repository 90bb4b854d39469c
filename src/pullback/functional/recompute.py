"""`checkpoint`: a function whose reverse mode saves nothing but what it reads.

It runs as a loop of one trip, with all that it reads as `xs`. The compiler shares no work across the edge of
a loop, so the second run in the backward pass is not merged with the first, which would keep its values alive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import Closure
from pullback.core.primitive import Pullback
from pullback.core.sequences import partition, pick, spread
from pullback.core.staging import stage
from pullback.core.trace import Scope
from pullback.core.types import Derivative, Value
from pullback.functional.control import require_functions
from pullback.primitives.shape import reshape_to
from pullback.transforms.autodiff.forward import or_zeros
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.callbacks import silenced
from pullback.transforms.control_flow.loop import Loop, Values, loop, run_loop


@dataclass(frozen=True)
class _Recompute:
    """The `reversal` of a loop whose only operands are `xs`."""

    def vjp(self, spec: Loop, args: Sequence[Value], active: Sequence[bool]) -> tuple[Values, Pullback]:
        def pullback(cotangents: Sequence[Derivative]) -> Values:
            given = [ct is not None for ct in cotangents]

            def backward(*values: Value) -> Values:
                operands, cotangents = partition(values, len(args) - 1)
                inputs = [np.int64(0), *operands]
                gradients = vjp_flat(silenced(spec.body), inputs, active)[1](spread(cotangents, given))
                return list(map(or_zeros, pick(gradients, active), pick(inputs, active)))

            return spread(_run_once(backward, [*args[1:], *pick(cotangents, given)]), active)

        return loop(*args, **spec._asdict()), pullback


def _run_once(function: Callable[..., Values], rows: Values) -> Values:
    return run_loop(lambda _, __, x: (np.True_, [], function(*x)), np.int64(1), [], rows, 1, reversal=_Recompute()).ys


class _Writes(Scope):
    """Holds back writes to outside handles, the random state among them, so that they become results."""

    def __init__(self, closure: Closure) -> None:
        super().__init__()
        self.closure = closure
        self.written: dict[int, tuple[Array, Value]] = {}

    def read(self, handle: Array) -> Value:
        return self.written[id(handle)][1] if id(handle) in self.written else self.closure.note(super().read(handle))

    def write(self, handle: Array, value: Value) -> None:
        self.written[id(handle)] = handle, value


def checkpoint(
    f: Callable[..., Any], *, prevent_cse: bool = True, policy: None = None, static_argnums: int | Sequence[int] = ()
) -> Callable[..., Any]:
    """The same function, which reverse mode runs a second time instead of saving its intermediate values.

    `f` is traced. The second run draws the same random numbers and repeats no write. The options are JAX's,
    and change nothing: arguments that are not arrays are static anyway, and there are no policies.

    >>> block = pb.checkpoint(lambda x: pb.tanh(2 * x))
    >>> print(pb.grad(lambda x: block(block(x)))(0.0))
    4.0
    """
    require_functions("checkpoint", "Write pb.checkpoint(f)(x).", f)
    if policy is not None:
        raise error(TypeError, "checkpoint: there are no policies", "Wrap just the parts that should be recomputed.")

    @functools.wraps(f)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        traced: list[tuple[tree.Structure, list[bool], list[Array]]] = []
        closure = Closure()

        def flat() -> Values:
            with _Writes(closure) as scope:
                outs, structure = tree.flatten_arrays(tree.padded(f(*args, **kwargs)), "checkpoint", "result")
                written = scope.written.values()
                traced.append((structure, [y._weak for y in outs], [handle for handle, _ in written]))
                return [*(y._read() for y in outs), *(value for _, value in written)]

        program, captured = stage(flat, [], "checkpoint")
        closure.refuse_mixing(captured)
        ((structure, weak, handles),) = traced
        rows = _run_once(program, [reshape_to(x, (1, *x.shape)) for x in captured])
        outs, written = partition([reshape_to(y, y.shape[1:]) for y in rows], len(weak))
        for handle, value in zip(handles, written, strict=True):
            handle._write(value)
        return structure.unflatten(map(Array, outs, weak))

    return recomputed
