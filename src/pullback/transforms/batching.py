"""Batching: a tracer stands for one lane of an array whose first axis holds all the lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.core.errors import error, remedy_for
from pullback.core.primitive import Params, Primitive
from pullback.core.program import Program
from pullback.core.services import services
from pullback.core.sparse import DEFERRED
from pullback.core.staging import StagingTrace
from pullback.core.trace import Trace, Tracer, unwinding
from pullback.core.types import DENSE, FlatFunction, Value, stype_of
from pullback.primitives.elementwise import where
from pullback.primitives.indexing import gather, stand_in
from pullback.primitives.reduction import argmax
from pullback.primitives.shape import align_batched, broadcast_to, iota, reduce_sum
from pullback.transforms.callbacks import gated, has_effects


class BatchTracer(Tracer):
    __slots__ = ("lanes",)

    def __init__(self, trace: Trace, lanes: Value) -> None:
        self.trace, self.lanes = trace, lanes
        self.shape, self.dtype = lanes.shape[1:], lanes.dtype
        self.stacked = isinstance(lanes, Tracer) and lanes.stacked

    @property
    def stype(self) -> str:
        """A lane is never sparse, but the lanes may have to be made dense."""
        return DENSE if stype_of(self.lanes) == DENSE else DEFERRED

    def inside(self) -> Value:
        return self.lanes

    def known(self, use: str) -> Value:
        raise error(
            TypeError,
            f"{use} needs the value of a traced array, which differs from lane to lane inside vmap",
            services().scipy_remedy()
            or remedy_for(use).rstrip()
            or "Branch with pb.cond or pb.where, and loop with pb.while_loop or pb.fori_loop; or use @pb.script.",
        )


def differs_by_lane(x: Value) -> bool:
    return isinstance(x, BatchTracer) or (isinstance(x, Tracer) and differs_by_lane(x.inside()))


class BatchTrace(Trace):
    def join(self, value: Value, batched: bool) -> Value:
        return BatchTracer(self, value) if batched else value

    def split(self, values: Sequence[Value]) -> tuple[list[Value], list[bool]]:
        return [x.lanes if self.owns(x) else x for x in values], [self.owns(x) for x in values]

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        out, batched = primitive.batch(*self.split(args), params)
        return list(map(self.join, out, batched)) if primitive.multiple else self.join(out, batched)


@unwinding
def batch_flat(
    function: FlatFunction, args: Sequence[Value], batched: Sequence[bool], kind: type[BatchTrace] = BatchTrace
) -> tuple[list[Value], list[bool]]:
    with kind("vmap") as trace:
        return trace.split(function(*map(trace.join, args, batched)))


def outputs_with_lanes(program: Program, batched: Sequence[bool], size: int) -> list[bool]:
    """Which outputs get a batch axis, if those inputs have one."""

    def trial() -> list[bool]:
        with StagingTrace("vmap") as trace:
            pairs = zip(program.input_types, batched, strict=True)
            inputs = [trace.input(x._replace(shape=(size, *x.shape)) if flag else x) for x, flag in pairs]
            return batch_flat(program, inputs, batched)[1]

    return program.derive(("lanes", *batched), trial)


def with_lanes(values: Sequence[Value], batched: Sequence[bool], size: int, wanted: Sequence[bool] = ()) -> list[Value]:
    """Gives a batch axis to the `wanted` values, by default all, that lack one."""
    flags = zip(values, batched, wanted or [True] * len(values), strict=True)
    return [broadcast_to(x, (size, *x.shape)) if want and not has else x for x, has, want in flags]


def any_lane(mask: Value) -> Value:
    return reduce_sum(mask, axes=(0,))


def select_lanes(mask: Value, chosen: Value, others: Value) -> Value:
    return where(align_batched(mask, chosen.ndim - 1), chosen, others)


def is_harmless(program: Program) -> bool:
    """Whether it may run on lanes that are switched off, whatever they hold.

    It must end, raise nothing, and turn zero cotangents into zeros, which a matrix product of NaNs does not.
    """
    return all(op.primitive.keeps_zeros and not op.can_fail for op in program.ops)


def batch_masked(
    program: Program, args: Sequence[Value], batched: Sequence[bool], mask: Value
) -> tuple[list[Value], list[bool]]:
    """Runs `program` for the lanes in `mask`. Where it matters, the others repeat the work of the first of those."""
    if mask.shape[0] and not is_harmless(program):
        own = iota(count=mask.shape[0])
        lanes = stand_in(where(mask, own, argmax(mask, axis=0)), own)
        args = [gather(x, lanes) if flag else x for x, flag in zip(args, batched, strict=True)]
    if has_effects(program):
        return batch_flat(gated(program), [mask, *args], [True, *batched])
    return batch_flat(program, args, batched)
