"""*Fusibles*: functions that eager code runs on large arrays as a few passes over memory, and records as one step.

Everywhere else a fusible is only its primitives, and its kernels and their derivatives are made from those.
Which way is taken depends on the types of the operands alone, so equal calls give equal bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.core.accumulator import is_eager
from pullback.core.primitive import NEVER, Params, Primitive, Pullback, Work
from pullback.core.services import services
from pullback.core.staging import stage_closed
from pullback.core.trace import ReverseTracer, thread, unstaged
from pullback.core.types import Derivative, DType, Type, Value
from pullback.primitives.kinds import Rule
from pullback.transforms.autodiff.forward import jvp_flat
from pullback.transforms.autodiff.reverse import vjp_flat
from pullback.transforms.batching import batch_flat

LARGE = 1 << 15  # elements
_NUMPY = np.ndarray, np.generic
_MAX_RANK = 12  # the stand-ins of a fusible with more axes would be too large


@dataclass(frozen=True)
class Fusible:
    rule: Rule
    settings: tuple[tuple[str, Hashable], ...] = ()

    def __call__(self, *values: Value) -> list[Value]:
        result = self.rule(*values, **dict(self.settings))
        return result if isinstance(result, list) else [result]

    def __repr__(self) -> str:
        return str(getattr(self.rule, "__name__", self.rule)).strip("_")


@functools.lru_cache(512)
def _plan(fusible: Fusible, operands: Sequence[tuple[DType, Sequence[bool]]], active: Sequence[bool]) -> Any:
    return services().eager().Plan(fusible, operands, active)


def _run(fusible: Fusible, args: Sequence[Value], active: Sequence[bool]) -> tuple[list[Value], Pullback]:
    operands = tuple([(x.dtype, tuple([n > 1 for n in x.shape])) for x in args])
    result: tuple[list[Value], Pullback] = _plan(fusible, operands, tuple(active)).run(args, np.broadcast(*args).shape)
    return result


def is_worth_fusing(values: Sequence[Value]) -> bool:
    """Whether these are real NumPy values, perhaps recorded for one derivative, of which one is large."""
    if thread.staging or thread.watch:
        return False
    largest = 0
    for x in values:
        primal = x.primal if isinstance(x, ReverseTracer) else x
        if not isinstance(primal, _NUMPY) or primal.dtype.kind == "c":
            return False
        if not primal.size or primal.ndim > _MAX_RANK:
            return False
        largest = max(largest, primal.size)
    return largest >= LARGE


class _Fused(Primitive):
    work, fails_on, keeps_zeros, multiple = Work.SWEEP, NEVER, True, True

    def expand(self, *values: Value, fusible: Fusible) -> list[Value]:
        return fusible(*values)

    def infer(self, *types: Type, fusible: Fusible) -> list[Type]:
        return stage_closed(fusible, types).output_types

    def eagerly(self, args: Sequence[Value], params: Params) -> list[Value]:
        with unstaged():
            if is_worth_fusing(args):
                return _run(params["fusible"], args, [False] * len(args))[0]
            return self.expand(*args, **params)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return jvp_flat(params["fusible"], args, tangents)

    def vjp(self, args: Sequence[Value], active: Sequence[bool], params: Params) -> tuple[Any, Pullback]:
        fusible = params["fusible"]
        if not (is_eager(*args) and is_worth_fusing(args)):
            return vjp_flat(fusible, args, active)
        outs, of_first = _run(fusible, args, active)
        if len(outs) == 1:
            return outs, lambda cts: of_first(*cts)

        def pullback(cts: Sequence[Derivative]) -> Sequence[Derivative]:
            return of_first(cts[0]) if all(ct is None for ct in cts[1:]) else vjp_flat(fusible, args, active)[1](cts)

        return outs, pullback

    def batch(self, args: Sequence[Value], batched: Sequence[bool], params: Params) -> tuple[Any, Any]:
        return batch_flat(params["fusible"], args, batched)


fused = _Fused("fused")


@functools.cache
def fuse(rule: Rule) -> Callable[..., Any]:
    """For `rule(*values, **settings)`, which gives a value or a list of several.

    The values must broadcast. The rule uses elementwise primitives that cannot fail, sums and maxima, and reshapes
    only to add or drop axes of length 1. It reads no length: a number that may vary is a value, not a setting.
    Its kernels are found again by the rule's identity, so it must not be a closure.
    """

    def call(*values: Value, **settings: Hashable) -> Any:
        if not is_worth_fusing(values):
            return rule(*values, **settings)
        results = fused(*values, fusible=Fusible(rule, tuple(settings.items())))
        return results if len(results) > 1 else results[0]

    call.__name__ = repr(Fusible(rule))
    return call
