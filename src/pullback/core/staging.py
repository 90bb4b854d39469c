"""The trace that computes nothing and writes down a `Program`."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from pullback.core.devices import CUDA, device_of
from pullback.core.errors import Place, error, remedy_for, user_place
from pullback.core.primitive import Params, Primitive
from pullback.core.program import Atom, Constant, Op, Program, Var
from pullback.core.services import services
from pullback.core.sparse import is_transformed
from pullback.core.trace import Trace, Tracer, alive, thread, unwinding
from pullback.core.types import DENSE, FlatFunction, Type, Value, stype_of

# An operation on constants of at most this many elements is computed at once. Larger ones stay
# symbolic, or `zeros((10_000, 10_000))` would be stored in the program.
FOLD_LIMIT = 512


_FRAMES = 25  # of Python, that a pass may take for each level of loops, branches and calls
_LEVELS = 300  # so many are made room for, which the C stack holds too


class Copies(NamedTuple):
    """The code that a program has got by copying in the functions that it calls, counted in operations."""

    total: int = 0
    own: Mapping[Program, int] = {}  # for each of those functions, what it has not got that way itself

    @property
    def repeats(self) -> int:
        """How much of it is in second and later copies."""
        return self.total - sum(self.own.values())


class StagedTracer(Tracer):
    __slots__ = ("stype", "var")

    trace: StagingTrace

    def __init__(self, trace: StagingTrace, var: Var) -> None:
        self.trace, self.var = trace, var
        self.shape, self.dtype, self.stacked = var.type
        self.stype = var.stype

    def known(self, use: str) -> Value:
        raise error(
            TypeError,
            f"{use} needs the value of a traced {self.var.type}, which is not known inside {self.trace.name}",
            services().scipy_remedy() or self.trace.remedy_for(use),
        )


class StagingTrace(Trace):
    remedy = (  # for a use that needs the value of a tracer
        "Branch with pb.cond or pb.where, loop with pb.while_loop or pb.fori_loop, "
        "or name the argument in jit's static_argnums. Under @pb.script, Python's statements work unchanged."
    )

    trial = False  # whether its program is thrown away, so that nothing in it is worth a warning

    trips: Value = None  # for the body of a loop, whose first input counts them

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.ops: list[Op] = []
        self.captured: list[Tracer] = []  # tracers of outer traces, which become the leading inputs
        self._captured_vars: list[Var] = []
        self.inputs: list[Var] = []
        self._atoms: dict[int, Atom] = {}  # by the id of a value that `captured` or the atom keeps alive
        self.memo: dict[Hashable, Any] = {}  # what several operations of this program share when they are expanded
        self.outer = thread.staging
        self.copies = Copies()
        # The loops that a script has unrolled, each with the reason, for `inspect`.
        self.unrolled: dict[Place, str] = self.outer.unrolled if isinstance(self.outer, StagingTrace) else {}
        self._depth: int = self.outer._depth + 1 if isinstance(self.outer, StagingTrace) else 0
        if 10 < self._depth <= _LEVELS:
            sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES * self._depth))

    def remedy_for(self, use: str) -> str:
        return remedy_for(use).rstrip() or self.remedy

    def __enter__(self) -> Self:
        thread.staging = self
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        thread.staging = self.outer
        super().__exit__()

    @property
    def nonce(self) -> Value | None:
        """An input that is a new random number at each run, if the program is a graph."""
        return None

    def inner(self, name: str, repeated: bool) -> StagingTrace:
        """The trace for a part of this program: the body of a loop if it is `repeated`, or else a branch."""
        return StagingTrace(name)

    def input(self, type: Type, stype: str = DENSE) -> StagedTracer:
        self.inputs.append(Var(type, stype))
        return StagedTracer(self, self.inputs[-1])

    def atom(self, value: Value) -> Atom:
        if isinstance(value, StagedTracer) and value.trace is self:
            return value.var
        if id(value) not in self._atoms:
            if is_transformed(alive(value)) or device_of(value) == CUDA:
                self.captured.append(value)
                self._captured_vars.append(Var(Type(value.shape, value.dtype, value.stacked)))
                self._atoms[id(value)] = self._captured_vars[-1]
            else:
                self._atoms[id(value)] = Constant(value)
        return self._atoms[id(value)]

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        inputs = [self.atom(arg) for arg in args]
        types = primitive.infer(*[x.type for x in inputs], **params)
        stored = primitive.sets_storage or any(stype_of(arg) != DENSE for arg in args)
        if not primitive.takes_stacks and any(x.type.stacked for x in inputs):
            return services().map_stacks(primitive, args, params)
        if not primitive.multiple:
            small = all(type(x) is Constant and x.type.size <= FOLD_LIMIT for x in inputs) and types.size <= FOLD_LIMIT
            if small and not stored:
                with suppress(IndexError):  # a bad index is an error only if this code runs
                    if not thread.watch or thread.watch.may_fold(primitive, args, params):
                        return primitive.eagerly(args, params)
        outputs = list(map(Var, primitive.listed(types)))
        if stored:
            for var, stype in zip(outputs, services().predict_stypes(primitive, args, params), strict=False):
                var.stype = stype
        self.ops.append(Op(primitive, inputs, outputs, params, thread.place or user_place()))
        return primitive.unlisted([StagedTracer(self, var) for var in outputs])

    def finish(self, results: Sequence[Value]) -> Program:
        """The program from the captured values and the inputs to `results`, without dead code."""
        outputs = [self.atom(result) for result in results]
        return Program([*self._captured_vars, *self.inputs], self.ops, outputs).pruned()


@unwinding
def stage(
    function: FlatFunction, types: Sequence[Type], name: str, repeated: bool = False
) -> tuple[Program, list[Value]]:
    """The program of `function`, and the outer tracers it uses, which it takes before its arguments."""
    outer = thread.staging
    if not isinstance(outer, StagingTrace):
        with StagingTrace(name) as trace:
            return trace.finish(function(*map(trace.input, types))), trace.captured
    with outer.inner(name, repeated) as trace:
        trace.copies = outer.copies
        program = trace.finish(function(*map(trace.input, types)))
        outer.copies = trace.copies
        return program, trace.captured


def stage_closed(function: FlatFunction, types: Sequence[Type]) -> Program:
    """The program of a function that uses nothing traced but its arguments."""
    program, captured = stage(function, types, "a staged function")
    assert not captured
    return program
