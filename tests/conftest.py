from contextlib import ExitStack

import numpy as np
import pytest

import pullback as pb


def pytest_addoption(parser):
    choices = "cpu", "cuda", "emulated"
    parser.addoption("--device", choices=choices, default="cpu", help="where every compiled program of the suite runs")


@pytest.fixture(autouse=True, scope="session")
def empty_disk_cache(tmp_path_factory):
    """The tests compile for real, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PULLBACK_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def compile_for_gpu(program, donated=None):
    """Stands in for the CPU's `compile_program`: NumPy arrays go in, and come out in the tuple that C code expects."""
    from pullback.backends.cuda import driver, executable

    compiled = executable.Executable(program, donated)

    def run(*args):
        stored = [executable.Dense(driver.upload(x), x.shape, x.dtype) for x in map(np.asarray, args)]
        results = tuple(driver.download(*y) for y in compiled(*stored))
        for argument in donated or ():
            args[argument][...] = driver.download(*stored[argument])
        return results

    return run


@pytest.fixture(autouse=True)
def compiled_on_device(request):
    """The back ends' own tests choose their devices themselves."""
    device = request.config.getoption("device")
    with ExitStack() as stack:
        if (
            device != "cpu"
            and "backends" not in request.path.parts[-3:]
            and not request.node.get_closest_marker("on_cpu")
        ):
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr("pullback.backends.cpu.executable.compile_program", compile_for_gpu)
            if device == "emulated":
                from backends.cuda.emulator import emulating

                stack.enter_context(emulating())
        yield


@pytest.fixture(params=[pytest.param(lambda f: f, id="eager"), pytest.param(pb.jit, id="jit")])
def transform(request):
    """Each way of running a function that must give the same results."""
    return request.param
