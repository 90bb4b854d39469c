"""Arrays on the GPU, and what a primitive does with them: it runs as a program of its own, compiled on first use."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback.backends.cuda import driver
from pullback.backends.cuda.driver import Memory
from pullback.backends.cuda.executable import Dense, Executable
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.devices import CPU, CUDA, Resident, device_of, mixed
from pullback.core.errors import Place, is_ours, user_place
from pullback.core.primitive import Params, Primitive
from pullback.core.program import Program
from pullback.core.staging import stage_closed
from pullback.core.storage import DEFERRED, TABLE
from pullback.core.trace import Trace, thread
from pullback.core.types import DENSE, DType, Shape, Type, Value, is_float, stype_of, type_of
from pullback.primitives.elementwise import stop_gradient
from pullback.primitives.placement import transfer
from pullback.primitives.shape import broadcast_to, reshape
from pullback.storage.expansion import expand, uses_storage
from pullback.transforms.batching import can_fail
from pullback.transforms.custom_call import custom_call
from pullback.transforms.loop import stack_length

_PROGRAMS = 4096  # of single operations, kept loaded


class OnGpu(Resident):
    __slots__ = ()

    def __init__(self, memory: Memory, shape: Shape, dtype: DType) -> None:
        self.trace, self.memory, self.shape, self.dtype, self.stacked = _GPU, memory, shape, dtype, False

    def known(self, use: str) -> Value:
        return driver.download(self.memory, self.shape, self.dtype)


def _dense(x: Value) -> Dense:
    return Dense(x.memory if isinstance(x, OnGpu) else driver.upload(np.asarray(x)), x.shape, x.dtype)


def marker() -> OnGpu:
    return OnGpu(driver.upload(np.array(False)), (), np.dtype(bool))


def _compact(x: Value) -> Value:
    """A NumPy array without the repeats of its broadcast axes."""
    if not isinstance(x, np.ndarray):
        return x
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]


def _load(program: Program, stypes: tuple[str, ...]) -> Callable[..., Sequence[Value]]:
    """`stypes` are those of the inputs."""
    if set(stypes) != {DENSE} or uses_storage(program):
        expanded = expand(program, stypes)
        return expanded.wrap(_between_values(Executable(expanded.program)), {})
    return _between_values(Executable(program))


def _between_values(executable: Executable) -> Callable[..., Sequence[Value]]:
    return lambda *args: [OnGpu(*y) for y in executable(*map(_dense, args))]


@functools.lru_cache(_PROGRAMS)
def _single(
    primitive: Primitive, types: tuple[Type, ...], shapes: tuple[Shape, ...], params: Any, place: Place | None
) -> Program:
    """The operands are first broadcast to `shapes`. `place` is for the errors that it may raise."""

    def run(*args: Value) -> Sequence[Value]:
        results = primitive(*map(broadcast_to, args, shapes), **dict(params))
        return list(results) if primitive.multiple else [results]

    return stage_closed(run, types)


def _passed_by_user() -> Iterator[Any]:
    """The leaves of the arguments of the function of ours that the user called, but for indices and random keys."""
    frame = inspect.currentframe()
    while frame and frame.f_back and is_ours(frame.f_back.f_code.co_filename):
        frame = frame.f_back
    assert frame
    names, positional, named, values = inspect.getargvalues(frame)
    for name in filter(values.__contains__, [*names, positional or "", named or ""]):
        arrays = (x for x in tree.flatten(values[name])[0] if isinstance(x, Array | np.ndarray))
        yield from (x for x in arrays if name != "key" or is_float(x.dtype))


def _refuse_mixing(args: Sequence[Value], whole_program: bool) -> None:
    """Numbers are copied to the GPU, and so are the masks, positions and zeros that our own functions make.

    A primitive cannot tell those from a user's array, so it looks for one of that size among the user's arguments.
    A compiled function also has the arrays that it reads from outside.
    """
    strangers = [x for x in args if x.shape and device_of(x) == CPU]
    for x in strangers if whole_program else ():
        if is_float(x.dtype) and math.prod(_compact(getattr(x, "values", x)).shape) > 1:
            raise mixed(f"a {type_of(x)}")
    sizes = {size for x in strangers for size in (math.prod(x.shape), math.prod(_compact(x).shape))}
    for x in _passed_by_user() if strangers else ():
        if x.shape and x.size in sizes and device_of(getattr(x, "_value", x)) == CPU:
            raise mixed(f"a {Type(x.shape, x.dtype)}")


class _Gpu(Trace):
    def process(self, primitive: Primitive, args: Sequence[Value], params: Params) -> Any:
        x = args[0]
        if primitive is custom_call:
            return primitive.eagerly(args, params)
        if primitive is stack_length:
            return [np.int64(x.shape[0])]
        if primitive is reshape and isinstance(x, OnGpu):
            return OnGpu(x.memory, primitive.infer(type_of(x), **params).shape, x.dtype)
        if primitive is transfer and not isinstance(args[1], OnGpu):
            return x.known("to_device")
        if primitive is transfer:
            return broadcast_to(OnGpu(*_dense(_compact(x))), x.shape)
        if primitive is stop_gradient:
            return x
        if params.get("stype") in (TABLE, DEFERRED):  # these only wrap their operand
            return primitive.eagerly(args, params)
        program = params.get("program")
        _refuse_mixing(args, whole_program=program is not None)
        if program is None:
            shapes, args = tuple(x.shape for x in args), list(map(_compact, args))
            place = thread.place or user_place() if can_fail(primitive, args[-1].dtype) else None
            program = _single(primitive, tuple(map(type_of, args)), shapes, tuple(params.items()), place)
        stypes = tuple(map(stype_of, args))
        results = list(program.derive((CUDA, stypes), lambda: _load(program, stypes))(*args))
        return results if primitive.multiple else results[0]


_GPU = _Gpu("the GPU")
_GPU.level = -math.inf


def exported(x: Resident, **options: Any) -> Any:
    """A DLPack capsule. CuPy has the consumer's stream wait for ours."""
    return driver.cupy().ndarray(x.shape, x.dtype, x.memory).__dlpack__(**options)


def imported(source: Any, copy: bool | None) -> tuple[OnGpu, bool]:
    """Another library's array, and whether it was copied, as it is unless row-major and aligned."""
    array = driver.cupy().from_dlpack(source)
    copied = copy or not array.flags.c_contiguous or array.data.ptr % 16 != 0
    array = array.copy(order="C") if copied else array
    return OnGpu(array.data, array.shape, array.dtype), copied
