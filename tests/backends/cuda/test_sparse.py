import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from backends.cuda.comparing import agrees, assert_close, from_gpu, normal, on_gpu, to_gpu
from pullback.backends.cuda import rules, sparse, trips

A = scipy.sparse.random_array((300, 40), density=0.1, format="csr", rng=0)


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """So that a thread has several elements, and the emulator fewer threads to run."""
    monkeypatch.setattr(trips, "BLOCKS", 2)


def test_sparse_arrays_move_whole():
    a = pb.asarray(A, device="cuda")
    assert (a.device, a.stype, a.to_device("cpu").device, a.to_device("cpu").stype) == ("cuda", "csr", "cpu", "csr")
    assert (a.to_scipy() != A).nnz == 0
    assert repr(a).endswith("stored entries: 1200, device='cuda')")
    with pytest.raises(ValueError, match='"cuda" meets'):
        pb.asarray(A) @ to_gpu(np.ones(40))


def test_eager_products_and_their_gradients():
    a, w = pb.asarray(A, device="cuda"), normal(40, 3, dtype=np.float64)
    assert_close(from_gpu(a @ to_gpu(w)), A @ w)
    assert_close(from_gpu(pb.grad(lambda w: (a @ w).sum())(to_gpu(w))), A.T @ np.ones((300, 3)))
    assert (2 * a).stype == "csr"


def test_compiled_products_share_their_rows_among_threads(capsys):
    f = pb.value_and_grad(lambda w, a: pb.tanh(a @ w).sum())
    agrees(f, normal(40, 3, dtype=np.float64), pb.asarray(A))
    source = pb.inspect(f, normal(40, 3, dtype=np.float64), pb.asarray(A)).source("cuda")
    assert "add_atomically(&" in source


@pytest.fixture
def by_library(monkeypatch):
    monkeypatch.setattr(sparse, "LIBRARY_TERMS", 1)


def by_cusparse(log):
    return [name for name in log() if name.startswith("cusparse")]


@pytest.mark.parametrize("dtype", [pb.float16, pb.bfloat16, pb.float32, pb.float64])
def test_cusparse_multiplies_on_either_side(dtype, by_library, log):
    a, (x, y) = pb.asarray(A).astype(dtype), (normal(3, n, dtype=dtype) for n in A.shape)
    f = lambda a, x, y, z: (a @ z, a @ y.T, a @ y[1], x @ a, x[2] @ a, pb.vmap(lambda y: a @ y)(y))
    wide = [np.asarray(array).astype(float) for array in (a, x, y, y.T)]
    expected = [np.asarray(product).astype(dtype) for product in f(*wide)]
    assert_close(on_gpu(f, a, x, y, y.T.copy()), expected)
    assert sorted(by_cusparse(log)) == ["cusparseSpMM"] * 4 + ["cusparseSpMV"] * 2


def test_sums_of_16_bits_are_kept_in_32(monkeypatch):
    ones = pb.asarray(scipy.sparse.csr_array(np.ones((1, 3000))))
    for terms in (1, sparse.LIBRARY_TERMS):
        monkeypatch.setattr(sparse, "LIBRARY_TERMS", terms)
        f = lambda a, column, x: (a @ x, x @ column)
        sums = on_gpu(f, ones.astype(pb.float16), ones.T.astype(pb.float16), np.ones(3000, np.float16))
        assert [x.tolist() for x in sums] == [[3000], [3000]]


def test_one_program_serves_any_number_of_entries(by_library, log):
    w, f = normal(40, 3, dtype=np.float64), pb.jit(pb.value_and_grad(lambda w, a: ((a @ w) ** 2).sum() / 2))
    for a in (A, (A > 0.5) * A, scipy.sparse.csr_array(A.shape)):
        assert_close(from_gpu(f(*to_gpu([w, a]))), (((a @ w) ** 2).sum() / 2, a.T @ (a @ w)))
    rows = np.array([5, 5, 299])
    assert_close(on_gpu(lambda a, rows, w: a[rows] @ w, A, rows, w), A[rows] @ w)
    assert len(by_cusparse(log)) == 5


def test_a_loop_keeps_its_products_unless_the_host_runs_it_anyway(by_library, log, monkeypatch):
    def f(x, a, w):
        return pb.fori_loop(0, 2, lambda _, x: pb.tanh(a.T @ (a @ x) @ w), x).sum()

    args = normal(40, 16, dtype=np.float64), pb.asarray(A), normal(16, 16, dtype=np.float64)
    agrees(pb.grad(f), *args, slack=10)
    assert not by_cusparse(log)
    monkeypatch.setattr(rules, "LIBRARY_TERMS", 1)
    agrees(f, *args)
    assert len(by_cusparse(log)) == 4


def test_eager_gradients_by_a_huge_factor_cost_its_entries():
    """Dense, either would need more than the emulator has."""
    n, (x, y) = 2**15, to_gpu([np.arange(2.0**15), np.ones(2**15)])
    columns, starts = to_gpu([np.array([7, n - 1, 3]), np.minimum(np.arange(n + 1) * 2, 3)])

    def total(data):
        a = pb.sparse.csr(data, columns, starts, (n, n))
        return (a @ x).sum() - 2 * (y @ a).sum()

    assert from_gpu(pb.grad(total)(to_gpu(np.ones(3))))[0].tolist() == [5, n - 3, 1]
    w = pb.zeros((2**40, 2), stype="row_sparse", device="cuda")
    w.attach_grad()
    with pb.autograd.record():
        loss = (to_gpu(scipy.sparse.csr_array(([3.0], [9], [0, 1]), (1, 2**40))) @ w).sum()
    loss.backward()
    assert [part.tolist() for part in pb.sparse.parts(w.grad)] == [[[3, 3]], [9]]


def test_sparse_results():
    agrees(lambda a: (a + a.T.T * 2, a.T @ a, a[10:20], a.sum(0)), pb.asarray(A))


def test_row_sparse_gradients():
    def train(device):
        table = pb.asarray(normal(50, 4), device=device)
        table.attach_grad(stype="row_sparse")
        optimiser = pb.optim.SGD([table], lr=0.5)

        def step(rows):
            with pb.autograd.record():
                loss = (table[rows] ** 2).sum()
            loss.backward()
            optimiser.step()

        for run in (step, pb.jit(step)):
            run(pb.asarray([3, 7, 3], device=device))
            assert table.grad.stype == "row_sparse"
        return table, table.grad

    assert_close(from_gpu(train("cuda")), train("cpu"))


@pytest.mark.parametrize("width", [3, 70])
def test_repeated_rows_of_a_lookup_are_summed_and_updated_by_many_threads(width):
    rows, start = np.random.default_rng(0).integers(0, 900, 700), normal(900, width)
    table = pb.asarray(start, device="cuda")
    table.attach_grad(stype="row_sparse")
    optimiser = pb.optim.SGD([table], lr=0.5)

    @pb.jit
    def step(rows):
        with pb.autograd.record():
            loss = (table[rows] ** 2).sum() / 2
        loss.backward()
        optimiser.step()

    step(to_gpu(rows))
    np.testing.assert_array_equal(pb.sparse.parts(table.grad)[1], np.unique(rows))
    assert_close(from_gpu(table), start * (1 - np.bincount(rows, minlength=900)[:, None] / 2).astype(np.float32))


def test_extremes_in_every_width():
    a = A.copy()
    a.data = np.rint(100 * a.data - 50)
    a.data[7] = np.nan
    f = lambda a: [(x.max(0), x.min(1), x.sum(0)) for x in (a.astype(pb.float16), (a > 0), a.astype(pb.int8))]
    agrees(f, pb.asarray(a))


def test_the_last_write_wins():
    def f(x, rows, columns, values):
        y, z = x.copy(), x.copy()
        y[rows], z[rows, columns] = values, values[:, 0]
        return y, z

    rng = np.random.default_rng(0)
    args = normal(500, 3), rng.integers(-500, 500, 1500), rng.integers(0, 3, 1500), normal(1500, 3)
    assert_close(on_gpu(f, *args), f(*args), slack=0)
    assert "maximum_atomically(&" in pb.inspect(f, *args).source("cuda")
    agrees(pb.grad(lambda *args: sum((y * y).sum() for y in f(*args)), (0, 3)), *args)
    with pytest.raises(IndexError, match="out of"):
        on_gpu(f, args[0], args[1] + 9, *args[2:])
