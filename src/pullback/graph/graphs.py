"""A graph is a staging trace that never ends, so its tracers live on as symbolic arrays.

It is not the thread's current trace: an operation reaches it only through a symbolic operand. Its level is
the lowest, so every transform works on symbolic arrays as it does on NumPy's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback.core import drawing
from pullback.core.array import PYTHON_DTYPES, Array
from pullback.core.caching import cached_property
from pullback.core.devices import CPU, CUDA, Resident, device_of, mixed
from pullback.core.errors import error, user_place
from pullback.core.native_code import native
from pullback.core.primitive import Params, Primitive
from pullback.core.program import Atom, Constant, Op, Program, Var
from pullback.core.sparse import Sparse, is_transformed
from pullback.core.staging import StagedTracer, stage_closed
from pullback.core.trace import alive, concrete, thread
from pullback.core.types import Type, Value, is_supported, stype_of, type_of
from pullback.graph.names import NamingTrace, rename
from pullback.graph.stacks import Stack
from pullback.jitted.call import compiled_call
from pullback.numpy.arguments import check_device
from pullback.numpy.conversion import read
from pullback.primitives.elementwise import stop_gradient
from pullback.primitives.placement import moved
from pullback.primitives.threefry import UINT64
from pullback.transforms.control_flow.custom_call import custom_call
from pullback.transforms.random_state import draw

Callback = Callable[[Array], object]
Output = Array | Stack | tuple[Array | Stack, Callback | None]


class GraphTrace(NamingTrace):
    remedy = "Get it from graph.compile([x]).execute(), branch with pb.cond or pb.where, or loop with pb.graph.loop."

    def __init__(self, device: str = CPU) -> None:
        super().__init__("a graph")
        self.level, self.device = 0, device
        self.hosts: dict[Var, Any] = {}

    def remedy_for(self, use: str) -> str:
        return "Use pullback's functions on it. " * ("NumPy" in use) + self.remedy

    @cached_property
    def nonce(self) -> Value:
        """An input that is a new random number at each execution, for `random_state.beside`."""
        tracer = self.input(Type((), UINT64))
        self.hosts[tracer.var], self.names[tracer.var] = draw, "random"
        return tracer

    def atom(self, value: Value) -> Atom:
        if isinstance(value, Resident | Sparse) and device_of(value) == CUDA:
            if self.device != CUDA:
                raise mixed("a graph")
            if id(value) not in self._atoms:  # an input that never changes, so that it stays where it is
                var = self._atoms[id(value)] = self.input(type_of(value), stype_of(value)).var
                self.hosts[var], self.names[var] = Array(value), "constant"
            return self._atoms[id(value)]
        if is_transformed(alive(value)) and value.trace is not self:
            if isinstance(value.trace, GraphTrace):
                cause = f"arrays of two graphs are mixed: one was made at {self.place}, one at {value.trace.place}"
                raise error(ValueError, cause, "Make them with one Graph. A host array may be an input of several.")
            cause = f"an array that {value.trace.name} is tracing is no part of the graph"
            raise error(TypeError, cause, "Call this outside; inside loops and transforms, differentiate with pb.grad.")
        return super().atom(value)

    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        # Both of these take it that nothing is staged while the thread has no staging trace.
        if primitive is compiled_call:  # whose operands may be the caller's own memory
            return params["program"](*(x.copy() if isinstance(x, np.ndarray) else x for x in args))
        if primitive is custom_call and not isinstance(params["function"], Program):
            params = {**params, "function": stage_closed(params["function"], list(map(type_of, args)))}
        return super().process(primitive, args, params)

    def value(self, atom: Atom) -> Value:
        return atom.value if isinstance(atom, Constant) else StagedTracer(self, atom)

    def program(self, outputs: Sequence[Value]) -> Program:
        """What computes these values, from just the inputs that they need."""
        atoms = list(map(self.atom, outputs))
        needed = Program([], self.ops.copy(), atoms).extract([], atoms, ())  # copies, as other threads may be adding
        return Program([var for var in self.inputs.copy() if var in needed.used], needed.ops, atoms)

    def splice(self, program: Program, args: Sequence[Value]) -> list[Value]:
        """Adds a whole program, so that its large constants stay symbolic. So is each result."""
        outer, thread.staging = thread.staging, self
        try:
            results = list(map(self.atom, program(*args)))
        finally:
            thread.staging = outer
        for position, result in enumerate(results):
            if isinstance(result, Constant):
                results[position] = var = Var(result.type)
                self.ops.append(Op(stop_gradient, [result], [var], {}, user_place()))
        return list(map(self.value, results))


def _current(host: Any) -> Value:
    """What a host array holds now. A call reads NumPy's memory in place, unless something is recording it."""
    if host is draw:
        return draw(())
    in_place = type(host) is np.ndarray and is_supported(host.dtype) and thread.scope is None
    return host if in_place else read(host)


class _Drawn:
    _program: Program
    _trace: GraphTrace

    def __repr__(self) -> str:
        return self._program.text(self._trace.names)

    def to_dot(self) -> str:
        """A drawing, in Graphviz's language."""
        return drawing.to_dot(self._program, self._trace.names)

    def _repr_svg_(self) -> str:
        return drawing.to_svg(self._program, self._trace.names)


class Compiled(_Drawn):
    """Native code for some outputs of a graph. `Graph.compile` makes it."""

    def __init__(self, trace: GraphTrace, outputs: Sequence[Value], callbacks: Sequence[Callback | None] = ()) -> None:
        self._trace, self._callbacks = trace, callbacks
        self._program = trace.with_names(trace.program(outputs))
        if trace.device == CPU:
            native(self._program, tuple(var.stype for var in self._program.inputs))

    def execute(self) -> list[Array]:
        """Computes the outputs from the host arrays as they are now, calls the callbacks in order, and returns them."""
        values = [_current(self._trace.hosts[var]) for var in self._program.inputs]
        for var, value in zip(self._program.inputs, values, strict=True):
            if (value.shape, value.dtype) != var.type[:2]:
                cause = f"execute: the input {self._trace.names[var]!r} was {var.type}, but is now {type_of(value)}"
                raise error(ValueError, cause, "Change only its elements, or build another graph.")
        if self._trace.device == CPU and CUDA in map(device_of, values):
            raise mixed("a graph")
        outputs = compiled_call(*(moved(x, self._trace.device) for x in values), program=self._program)
        results = [Array(moved(value, self._trace.device)) for value in outputs]
        for callback, result in zip(self._callbacks, results, strict=False):
            if callback is not None:
                callback(result)
        return results


class Graph(_Drawn):
    """Collects the operations on its inputs, and computes nothing until some outputs are compiled and executed."""

    def __init__(self, device: str = CPU) -> None:
        """On "cuda", each execution copies the inputs that are not there yet, and leaves the outputs there."""
        self._trace = GraphTrace(check_device(device) or CPU)

    @property
    def _program(self) -> Program:  # type: ignore[override]
        ops = self._trace.ops.copy()
        return Program(list(self._trace.hosts), ops, [])

    def input(self, host_array: ArrayLike, name: str | None = None) -> Array:
        """A symbolic array that stands for whatever `host_array` holds at each execution."""
        value = _current(host_array)
        value = value if isinstance(value, Resident | Sparse) else concrete(value, "graph.input")
        tracer = self._trace.input(type_of(value), stype_of(value))
        name = f"input{len(self._trace.hosts)}" if name is None else name
        self._trace.hosts[tracer.var] = host_array
        return rename(Array(tracer, weak=host_array.__class__ in PYTHON_DTYPES), name)

    def compile(self, outputs: Output | Sequence[Output]) -> Compiled:
        """Compiles what the outputs need. Each is an array, or an `(array, callback)` pair."""
        listed: Any = outputs if isinstance(outputs, list | tuple) and not _is_pair(outputs) else [outputs]
        pairs = [output if _is_pair(output) else (output, None) for output in listed]
        for position, (x, _) in enumerate(pairs):
            if not isinstance(x, Array | Stack):
                cause = f"graph.compile: output {position} is a {type(x).__name__}"
                raise error(TypeError, cause, "Give a list of the graph's arrays, or of (array, callback) pairs.")
        values = [x._value if isinstance(x, Stack) else x._read() for x, _ in pairs]
        return Compiled(self._trace, values, [callback for _, callback in pairs])


def _is_pair(output: Any) -> bool:
    return isinstance(output, list | tuple) and len(output) == 2 and (output[1] is None or callable(output[1]))
