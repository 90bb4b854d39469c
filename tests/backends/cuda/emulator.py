"""Stands in for a GPU: the few parts of CuPy that the back end calls, on the CPU.

Kernels are the source that NVRTC gets, built by the C++ compiler with `device.h` and run by `grid.cpp`. Work runs on
another thread, and new memory is filled with ones, which read as NaN or -1.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from backends.cuda.stand_ins import stand_in_for_libraries
from pullback.backends.cuda import driver

HERE = Path(__file__).parent
CHECKS = ["-fsanitize=alignment,bounds,signed-integer-overflow,shift,integer-divide-by-zero", "-fno-sanitize-recover"]
MARGIN = 256  # bytes on each side of an allocation, which must stay as they are
CAPACITY = 1 << 32
MULTIPROCESSORS = 1
OPTIMISATION = "-O0"  # most kernels take longer to build than to run

_folder = tempfile.TemporaryDirectory()


def build(source, *options):
    descriptor, path = tempfile.mkstemp(".so", dir=_folder.name)
    os.close(descriptor)
    command = "g++ -std=c++17 -shared -fPIC -pipe -fno-exceptions -fno-asynchronous-unwind-tables -fcf-protection=none"
    arguments = ["-o", path, "-x", "c++", "-", "-x", "none", *options]
    done = subprocess.run([*command.split(), *arguments], input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[:3000]
    return path


@functools.cache
def grid():
    """It brings the libraries that kernels need too, as linking those takes longer than compiling a small kernel."""
    path = build((HERE / "grid.cpp").read_text(), "-O2", "-Wl,--no-as-needed", "-lm", "-lubsan")
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_bool
    return library


@functools.cache
def build_kernels(source, optimisation):
    names = re.findall(r"\) (kernel\d+)\(", source)
    entries = "".join(
        f'extern "C" void enter_{name}(long long* words) {{ invoke({name}, words); }}\n' for name in names
    )
    options = "-nostdlib", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-fno-semantic-interposition", "-ffp-contract=off"
    return build(source + entries, "-include", str(HERE / "device.h"), optimisation, *options, *CHECKS).encode()


class Stream:
    """All blocking streams share the default one's queue, which one thread works through."""

    worker, current = ThreadPoolExecutor(1), threading.local()
    faults, last = deque(maxlen=1), None

    def __init__(self, non_blocking=False):
        self.ptr, self.non_blocking, self.recorded = id(self) * non_blocking, non_blocking, None

    def __enter__(self):
        Stream.current.stream = self
        return self

    def __exit__(self, *exception):
        del Stream.current.stream

    def submit(self, work):
        if self.recorded is not None:
            self.recorded.append(work)
        elif self.non_blocking:
            work()
        else:
            Stream.last = self.worker.submit(self._run, work)

    def _run(self, work):
        try:
            work()
        except Exception as fault:
            self.faults.append(fault)

    @property
    def done(self):
        assert self.recorded is None
        return self.non_blocking or self.last.done()

    def synchronize(self):
        assert self.recorded is None
        if not self.non_blocking:
            self.worker.submit(lambda: None).result()
            if self.faults:
                raise self.faults.pop()

    def begin_capture(self):
        assert self.non_blocking
        self.recorded = []

    def end_capture(self):
        recorded, self.recorded = self.recorded, None

        def launch(stream):
            log.append("graph")
            stream.submit(lambda: [work() for work in recorded])

        return SimpleNamespace(launch=launch)


DEFAULT = Stream()
log = []  # what the host has asked for: "kernel", "cooperative", "graph", "download", or a library's function


def current_stream():
    return getattr(Stream.current, "stream", DEFAULT)


class Allocation:
    """As in CuPy's pool, a block that is given back is handed out again, and the stream keeps its uses in order."""

    free = defaultdict(list)  # noqa: RUF012

    def __init__(self, size):
        if size > CAPACITY:
            raise MemoryError
        self.size, blocks = size, self.free[size]
        blocks.sort(key=lambda block: block.ctypes.data)
        reused = bool(blocks)
        block = blocks.pop() if blocks else np.empty(size + 3 * MARGIN, np.uint8)
        start = -block.ctypes.data % MARGIN
        self.bytes = used = block[start : start + size + 2 * MARGIN]
        self.ptr = used.ctypes.data + MARGIN
        DEFAULT.submit(functools.partial(self._renew, used, reused))
        weakref.finalize(self, blocks.append, block)

    @staticmethod
    def _renew(used, reused):
        assert not reused or used[:MARGIN].min() == used[-MARGIN:].min() == 0xFF, "a kernel wrote outside its memory"
        used.fill(0xFF)


class MemoryPointer:
    def __init__(self, mem, offset=0):
        assert 0 <= offset <= mem.size
        self.mem, self.offset, self.ptr = mem, offset, mem.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.offset + offset)

    def _bytes(self, size):
        assert self.offset + size <= self.mem.size
        return self.mem.bytes[MARGIN + self.offset :][:size]

    def memset_async(self, value, size, stream):
        stream.submit(functools.partial(self._bytes(size).fill, value))

    def copy_from_host_async(self, address, size, stream):
        assert stream.recorded is None
        staged = np.frombuffer(ctypes.string_at(address, size), np.uint8)
        stream.submit(functools.partial(np.copyto, self._bytes(size), staged))

    def copy_to_host(self, address, size):
        log.append("download")
        ctypes.memmove(address, self._bytes(size).ctypes.data, size)


class Module:
    def load(self, code):
        grid()
        self.library = ctypes.CDLL(code.decode())

    def get_function(self, name):
        entry = getattr(self.library, f"enter_{name}")
        shared = ctypes.byref(ctypes.c_void_p.in_dll(self.library, "shared_memory"))

        def launch(blocks, threads, args, enable_cooperative_groups=False):
            assert blocks[0] >= 1
            assert 1 <= threads[0] <= 256
            assert blocks[0] <= 2 * MULTIPROCESSORS or not enable_cooperative_groups
            assert all(isinstance(x, MemoryPointer | np.int64) for x in args)
            words = (ctypes.c_longlong * (1 + len(args)))(len(args), *(getattr(x, "ptr", x) for x in args))

            def run():
                met = grid().launch(entry, words, shared, *blocks, *threads, enable_cooperative_groups)
                assert met, "threads diverged"

            log.append("cooperative" if enable_cooperative_groups else "kernel")
            current_stream().submit(run)

        return launch


class ndarray:
    """Only for DLPack, with the array itself as the capsule."""

    flags = SimpleNamespace(c_contiguous=True)

    def __init__(self, shape, dtype, memptr):
        self.shape, self.dtype, self.data = shape, dtype, memptr

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self

    def __dlpack_device__(self):
        return 2, 0

    def copy(self, order):
        return ndarray(self.shape, self.dtype, driver.upload(driver.download(self.data, self.shape, self.dtype)))


def from_dlpack(array):
    assert array.__dlpack_device__() == (2, 0)
    return array.__dlpack__(stream=1, max_version=(1, 0), copy=None)


CUPY = SimpleNamespace(
    ndarray=ndarray,
    from_dlpack=from_dlpack,
    cuda=SimpleNamespace(
        alloc=lambda size: MemoryPointer(Allocation(size)),
        get_current_stream=current_stream,
        Device=lambda: SimpleNamespace(
            id=0, compute_capability="90", attributes={"MultiProcessorCount": MULTIPROCESSORS}
        ),
        Module=Module,
        Stream=Stream,
    ),
)


@contextmanager
def emulating():
    """Each source is also compiled for a real GPU."""
    compile_source = driver.compile_source

    def both(source, architecture):
        assert compile_source(source, architecture).startswith(b"\x7fELF")
        return build_kernels(source, OPTIMISATION)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "cupy", lambda: CUPY)
        patch.setattr(driver, "compile_source", both)
        stand_in_for_libraries(patch, current_stream, log)
        log.clear()
        yield
        DEFAULT.synchronize()
