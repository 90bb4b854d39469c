"""Whole programs: the random ones, and the rows of the benchmark."""

from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from backends.cuda import emulator
from backends.cuda.comparing import assert_close, from_gpu, on_gpu
from compiler.random_programs import generate
from compiler.test_indexing import INDICES, python_loop, scatter, whole_numbers
from compiler.test_random_programs import compare, load

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import engines
    from race import WORKLOADS


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed, request):
    if seed % 2:
        request.getfixturevalue("as_if_large")
    program = generate(seed)
    print(program)
    f, args = load(program)
    pb.random.seed(0)  # as `compare` does for its own runs
    compare(on_gpu(lambda _, *args: f(*args), 0, *args), f, args, program)


@pytest.mark.parametrize("lanes", [37, 5000])
@pytest.mark.usefixtures("as_if_large")
def test_every_lane_adds_into_the_entry_at_the_counter(lanes):
    args = whole_numbers(4, "float32"), whole_numbers(lanes, "float32")
    ours, numpys = (scatter(loop, INDICES["counter"], (lanes,)) for loop in (pb.fori_loop, python_loop))
    np.testing.assert_array_equal(on_gpu(ours, *args)[1], numpys(*args)[1])


def test_a_sparse_jacobian():
    x = np.linspace(1, 2, 6)
    matrix = pb.sparse_jacobian(lambda x: x[1:] ** 2 - x[:-1])(pb.asarray(x, device="cuda"))
    assert matrix.stype == "csr"
    np.testing.assert_allclose(from_gpu(matrix)[0], 2 * np.diag(x)[1:] - np.eye(5, 6))


# These families repeat a program at several sizes, which takes the emulator minutes. `make test` runs a few of each.
AT_MANY_SIZES = {"fourier", "nearest", "powers", "products", "small_matrices", "sorting"}
FEW = {"phase_retrieval_256x256", "spectra_500x400", "nearest_centres", "power_table", "orbit_with_norms"}
FEW |= {"attention_heads", "square_product", "solves_3", "choleskys_4", "implicit_steps_3", "small_cox_regression"}
ROWS = [
    pytest.param(name, marks=[pytest.mark.long] * (family in AT_MANY_SIZES and name not in FEW))
    for name, (_, family, _) in WORKLOADS.items()
    if family not in ("tape", "sparse")
]


@pytest.mark.parametrize("name", ROWS)
def test_benchmark_row(name, monkeypatch):
    monkeypatch.setattr(emulator, "OPTIMISATION", "-O1")
    (f, args), (g, moved) = (WORKLOADS[name][0](engines.Pullback(device)) for device in ("cpu", "cuda"))
    assert_close(from_gpu(g(*moved)), f(*args), slack=100)
