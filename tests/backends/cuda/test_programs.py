"""Whole programs: the random ones, and the rows of the benchmark."""

from pathlib import Path

import pytest

import pullback as pb
from backends.cuda.comparing import assert_close, from_gpu, on_gpu
from compiler.random_programs import generate
from compiler.test_random_programs import compare, load
from pullback.backends.cuda.driver import compile_source
from pullback.backends.cuda.executable import emit
from pullback.jitted.function import traced_call

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import engines
    from race import WORKLOADS

LIGHT = 10**7  # simple operations


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed, request):
    if seed % 2:
        request.getfixturevalue("as_if_large")
    program = generate(seed)
    print(program)
    f, args = load(program)
    pb.random.seed(0)  # as `compare` does for its own runs
    compare(on_gpu(lambda _, *args: f(*args), 0, *args), f, args, program)


@pytest.mark.parametrize("name", [name for name, (_, family, _) in WORKLOADS.items() if family != "tape"])
def test_benchmark_row(name, request):
    """Each is compiled for a GPU. The heavy ones take the emulator minutes, so they run only under `--device`."""
    f, args = WORKLOADS[name][0](engines.Pullback())
    emitted = emit(traced_call(f, args, {}).program)
    if request.config.getoption("device") == "cpu" and sum(s.work for s in emitted.routine.body) > LIGHT:
        assert compile_source(emitted.source, "sm_90").startswith(b"\x7fELF")
        return
    g, moved = WORKLOADS[name][0](engines.Pullback("cuda"))
    assert_close(from_gpu(g(*moved)), f(*args), slack=100)
