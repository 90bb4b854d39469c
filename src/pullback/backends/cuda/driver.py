"""All that is asked of CuPy: memory, streams, NVRTC, modules and graphs. Work goes to CuPy's current stream and GPU."""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pullback.backends import cache
from pullback.core.errors import error
from pullback.core.types import DType, Shape

Memory: TypeAlias = Any  # a `cupy.cuda.MemoryPointer`: its `ptr` is the address, and it keeps the allocation alive

_OPTIONS = ("--std=c++17", "--fmad=false")  # the emitter fuses a product and a sum where the CPU's does
_INSTALL = 'Install it with: pip install "pullback[cuda]"'


@functools.cache
def cupy() -> Any:
    """The module, once it is known to have a GPU."""
    try:
        module = importlib.import_module("cupy")
    except ImportError as failure:
        raise error(ImportError, 'the device "cuda" needs CuPy, which cannot be imported', _INSTALL) from failure
    try:
        module.cuda.runtime.getDeviceCount()
    except module.cuda.runtime.CUDARuntimeError as failure:
        remedy = "It needs an NVIDIA GPU and a driver for CUDA 13: see whether nvidia-smi lists one."
        raise error(RuntimeError, f'the device "cuda" is not available: {failure}', remedy) from None
    return module


def stream() -> Any:
    return cupy().cuda.get_current_stream()


def allocate(size: int) -> Memory:
    try:
        return cupy().cuda.alloc(max(size, 1))
    except MemoryError as failure:
        remedy = "Use smaller arrays, drop those no longer needed, or recompute with pb.checkpoint."
        raise error(MemoryError, f"the GPU has no room for {size:,} more bytes", remedy) from failure


def write(memory: Memory, value: NDArray[Any]) -> None:
    """CUDA has taken its own copy of pageable memory by the time that this returns."""
    value = np.asarray(value, order="C")
    memory.copy_from_host_async(value.ctypes.data, value.nbytes, stream())


def upload(value: NDArray[Any]) -> Memory:
    memory = allocate(value.nbytes)
    write(memory, value)
    return memory


def download(memory: Memory, shape: Shape, dtype: DType) -> NDArray[Any]:
    value = np.empty(shape, dtype)
    stream().synchronize()
    memory.copy_to_host(value.ctypes.data, value.nbytes)
    return value


def wait(flag: Memory) -> None:
    """Waits for the stream. On Ctrl-C, sets the int64 at `flag` to -1, which running loops look at."""
    running = stream()
    try:
        while not running.done:
            time.sleep(0)
    except KeyboardInterrupt:
        aside = cupy().cuda.Stream(non_blocking=True)
        while not running.done:  # the flag's own zeroing may still be in the queue
            flag.memset_async(0xFF, 8, aside)
            aside.synchronize()
        raise


def capture(enqueue: Callable[[], None]) -> Any:
    """The graph of the launches that `enqueue` makes, none of which is run. The default stream cannot record one."""
    with cupy().cuda.Stream(non_blocking=True) as recording:
        recording.begin_capture()
        try:
            enqueue()
        finally:
            graph = recording.end_capture()
    return graph


def multiprocessors() -> int:
    return int(cupy().cuda.Device().attributes["MultiProcessorCount"])


def compile_source(source: str, architecture: str) -> bytes:
    """Machine code for a GPU such as "sm_90". This needs neither a GPU nor a driver."""
    nvrtc = importlib.import_module("cupy.cuda").nvrtc
    options = [*_OPTIONS, f"--gpu-architecture={architecture}"]

    def build(sources: Sequence[str]) -> list[bytes]:
        program = nvrtc.createProgram(source, "pullback.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            return [nvrtc.getCUBIN(program)]
        except nvrtc.NVRTCError as failure:
            raise error(RuntimeError, f"NVRTC failed for {architecture}", nvrtc.getProgramLog(program)) from failure
        finally:
            nvrtc.destroyProgram(program)

    return cache.cached(f"NVRTC {nvrtc.getVersion()} {options}", [source], build)[0]


def load(source: str) -> Any:
    """A module, whose `get_function(name)` is called with a grid, a block and the arguments."""
    module = cupy().cuda.Module()
    module.load(compile_source(source, f"sm_{cupy().cuda.Device().compute_capability}"))
    return module
