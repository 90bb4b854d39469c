import importlib.util

import numpy as np
import pytest

from backends.cuda import emulator
from pullback.backends.cuda import driver, rules, schedule, values
from pullback.backends.cuda.executable import Dense
from pullback.debugging.rules import setting


@pytest.fixture(autouse=True)
def gpu(request):
    """A real one under `--device cuda`, and else the emulator."""
    if request.config.getoption("device") == "cuda":
        yield
        return
    if not importlib.util.find_spec("cupy"):
        pytest.skip("NVRTC comes with CuPy, which is not installed")
    with emulator.emulating():
        yield


@pytest.fixture
def log(request):
    """`log()` is what the host has asked of the emulator. On a real GPU the test ends there, so check results first."""
    real = request.config.getoption("device") == "cuda"
    return lambda: pytest.skip("the results are right, but only the emulator keeps a log") if real else emulator.log


@pytest.fixture
def as_if_large(monkeypatch):
    """Schedules small arrays as it would large ones: on grids, through cuBLAS, and with parallel sorts and totals."""
    monkeypatch.setattr(schedule, "GRID_WORK", 50)
    monkeypatch.setattr("pullback.compiler.clocks._WIDE", 5)
    monkeypatch.setattr(rules, "LIBRARY_TERMS", 1)
    monkeypatch.setattr(rules, "LONG_LINE", 2)


def by_numpy(program):
    """In place of an `Executable`, where memory is a NumPy array."""

    def run(*args):
        with setting(staging=None, watch=None), np.errstate(all="ignore"):
            results = program(*(x.memory.reshape(x.shape) for x in args))
        return [Dense(y, y.shape, y.dtype) for y in map(np.array, results)]

    return run


@pytest.fixture
def downloads(request, monkeypatch):
    """The number of elements in each. Nothing is compiled: arrays stay NumPy's inside, whatever the device option."""
    sizes = []
    monkeypatch.setattr(values, "Executable", by_numpy)
    monkeypatch.setattr(driver, "upload", np.array)
    monkeypatch.setattr(driver, "download", lambda x, shape, dtype: sizes.append(x.size) or x.reshape(shape).copy())
    forget = lambda: (values._single.cache_clear(), values._window.cache_clear())
    forget()
    yield sizes
    forget()
