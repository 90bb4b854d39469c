import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from backends.cuda.comparing import agrees, assert_close, from_gpu, normal, to_gpu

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
