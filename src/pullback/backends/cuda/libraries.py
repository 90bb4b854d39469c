"""Calls cuBLAS and cuSOLVER, through ctypes: CuPy's own cuBLAS wrappers refuse to be recorded in a graph."""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int8, c_longlong, c_size_t, c_void_p
from typing import Any

from pullback.backends.cuda import driver
from pullback.backends.cuda.driver import Memory
from pullback.backends.cuda.rules import Product
from pullback.compiler.ir import Access, Call
from pullback.core.errors import error

WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper

_PREFIXES = {"cublas": "cublas", "cusolver": "cusolverDn"}
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM = 68, 70, -1
_NO_REDUCED_PRECISION = 16  # partial sums of 16-bit products stay in float32 too
_LETTERS = {"N": 0, "T": 1, "V": 1, "L": 0, "U": 1}  # transposes, triangles and jobs, as the enumerations number them

# For each LAPACK routine, the positions of its arguments that cuSOLVER takes to size the work array, and to run.
# "w" is that array and "l" its length.
_SOLVERS: dict[str, tuple[Sequence[int], Sequence[int | str]]] = {
    "getrf": (range(4), [*range(4), "w", 4, 5]),
    "getrs": ((), range(9)),
    "potrf": (range(4), [*range(4), "w", "l", 4]),
    "syevd": (range(6), [*range(6), "w", "l", 10]),
    "geqrf": (range(4), [*range(5), "w", "l", 7]),
    "orgqr": (range(6), [*range(6), "w", "l", 8]),
    "gesvd": ((1, 2), [0, *range(10), "w", "l", "none", 13]),
}


@functools.cache
def _library(name: str) -> Any:
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


class _Handle:
    def __init__(self, name: str) -> None:
        self.name, self.version, self.pointer = name, "_v2" * (name == "cublas"), c_void_p()
        self._call("Create" + self.version, byref(self.pointer))
        if name == "cublas":
            self("SetMathMode", c_int(_NO_REDUCED_PRECISION))

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(_library(self.name), _PREFIXES[self.name] + function)(*args):
            cause = f"{_PREFIXES[self.name]}{function} failed with status {status}"
            raise error(RuntimeError, cause, "The GPU may be out of memory, or an array too large for the library.")

    def __call__(self, function: str, *args: Any) -> None:
        self._call(function, self.pointer, *args)


class _Handles(threading.local):
    """A handle holds its stream, so each thread has its own."""

    def __init__(self) -> None:
        self._made = functools.cache(_Handle)

    def on_stream(self, name: str) -> _Handle:
        handle = self._made(name)
        handle("SetStream" + handle.version, c_void_p(driver.stream().ptr))
        return handle


_handles = _Handles()


def multiply(product: Product, operands: Sequence[Memory], workspace: Memory) -> None:
    """Floats of 16 bits go to the tensor cores and are summed in 32. Others are not rounded to use them."""
    dtype, cublas = product.pointers[0].buffer.dtype, _handles.on_stream("cublas")
    number, compute = (c_double, _COMPUTE_64F) if dtype.itemsize == 8 else (c_float, _COMPUTE_32F)
    layouts = product.a[1:], product.b[1:], (product.m, product.m * product.n)
    a, b, c = (
        (c_void_p(memory.ptr), c_int(_DATA_TYPES[dtype.name]), c_int(leading), c_longlong(batch))
        for memory, (leading, batch) in zip(operands, layouts, strict=True)
    )
    sizes = map(c_int, (product.a.transposed, product.b.transposed, product.m, product.n, product.k))
    choices = map(c_int, (product.batch, compute, _DEFAULT_ALGORITHM))
    cublas("SetWorkspace_v2", c_void_p(workspace.ptr), c_size_t(WORKSPACE_BYTES))  # setting the stream has reset it
    cublas("GemmStridedBatchedEx", *sizes, byref(number(1)), *a, *b, byref(number(0)), *c, *choices)


def check(calls: Iterable[Call]) -> None:
    for call in calls:
        if call.symbol[0] not in "sd" or call.symbol[1:] not in (*_SOLVERS, "trtrs", "gesdd"):
            cause = f"on a GPU there is no counterpart yet of LAPACK's {call.symbol}, for complex matrices or eig"
            raise error(NotImplementedError, cause, 'Move the matrices with .to_device("cpu") first, outside jit.')


def solve(call: Call, operands: Sequence[Memory]) -> None:
    """Does what the LAPACK routine of that name would."""
    precision, routine = call.symbol[0].upper(), call.symbol[1:].replace("gesdd", "gesvd")

    def argument(position: int) -> Any:
        buffer = call.pointers[position].buffer
        if buffer.role != "constant" or buffer.shape:
            return c_void_p(operands[position].ptr)
        if buffer.dtype.itemsize > 1:
            return c_int(int(buffer.value))
        return c_int8(int(buffer.value)) if routine == "gesvd" else c_int(_LETTERS[chr(buffer.value)])

    if routine == "trtrs":
        left, one = c_int(0), byref((c_double if precision == "D" else c_float)(1))
        before, after = map(argument, range(5)), map(argument, range(5, 9))
        _handles.on_stream("cublas")(f"{precision}trsm_v2", left, *before, one, *after)
        operands[-1].memset_async(0, 4, driver.stream())
        return
    cusolver, length, (sizing, running) = _handles.on_stream("cusolver"), c_int(0), _SOLVERS[routine]
    if sizing:
        cusolver(f"{precision}{routine}_bufferSize", *map(argument, sizing), byref(length))
    work = driver.allocate(8 * length.value)
    extra = {"w": c_void_p(work.ptr), "l": length, "none": c_void_p()}
    cusolver(precision + routine, *(extra[n] if isinstance(n, str) else argument(n) for n in running))


def run(call: Call, operands: Sequence[Memory], read: Callable[[Access], int]) -> None:
    """Any call but a `Product`. `read` gives the int64 at one of its pointers."""
    solve(call, operands)
