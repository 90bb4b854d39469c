import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from backends.cuda.comparing import agrees, assert_close, from_gpu, normal, on_gpu, to_gpu

A = scipy.sparse.random_array((300, 40), density=0.1, format="csr", rng=0)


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
