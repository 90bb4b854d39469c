"""What a script sees of a sparse matrix's memory and entries is what SciPy shows, or else it is refused."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import pullback as pb
from pullback.scipy import sparse

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")

X = np.array([0.7, 1.3, 2.1, 0.4])
V = np.arange(1.0, 4)
PLACES = [2, 0, 1, 0], [0, 1, 1, 0]
LINE = sp.diags([-1.0, 3, -1], [-1, 0, 1], shape=(3, 3))
CSR = LINE.tocsr()
HERE = r"(?s)test_sparse_entries.py, line.*"


def made(x):
    return sp.csr_matrix((x, PLACES), shape=(3, 3))


def assert_as_scipy(f):
    for ours, theirs in zip(pb.script(f)(X), f(X), strict=True):
        np.testing.assert_allclose(ours, theirs, strict=True)


def relatives(x):
    a, diagonal = made(x), sp.diags(x)
    shared = [a.T, sp.csr_array(a), a.tocoo(), a.astype(float, copy=False), sp.csr_array((a.data, a.indices, a.indptr))]
    apart = [a.copy(), a.tocsc().tocoo(), sp.csr_array(a, copy=True), a[:, :], diagonal.tocsr(), diagonal.T]
    a.data *= 2
    a.data[1] = x[0] ** 2
    shared[0] *= 3
    diagonal *= 5
    return [b.toarray() for b in [a, *shared, *apart]]


def refilled(x):
    data, u = np.zeros(4), V.copy()
    a, summed = sp.coo_array((data, PLACES), shape=(3, 3)), made(data)
    for _ in range(20):
        data[:] = np.sin(x * u[0])
        u = a.T @ u + summed @ u + 1
    a /= 2
    return u, data


def edited(x):
    a = sp.lil_array((2, 2))
    b = sp.lil_array(a)
    a[0, 1] = x[0]
    return [b.toarray()]


def entries(x):
    a, product = made(x), made(x) @ CSR
    count = product.nnz
    product.data /= 2
    product.sum_duplicates()
    all_ = [a + CSR, product, a.multiply(CSR), sp.diags(x).tocsr(), sp.kron(a, CSR, "csr"), sp.bmat([[a, CSR]]), a * 0]
    return [1.0 * count] + [1.0 * part for b in all_ for part in (b.data, b.indices, b.indptr)]


def solved(x):
    results = [spsolve(made(x) + CSR, CSR), spsolve(sp.diags(x[:3]), CSR), spsolve(CSR, made(x))]
    return [(b * b).toarray() for b in results] + [spsolve(CSR, made(x)[:, :1])]


@pytest.mark.parametrize("f", [relatives, refilled, edited, entries, solved])
def test_it_is_as_in_scipy(f):
    assert_as_scipy(f)


@pytest.mark.parametrize("f", [refilled, solved])
def test_derivatives(f):
    expected = [(f(X + step)[0].sum() - f(X - step)[0].sum()) / 2e-6 for step in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(pb.grad(pb.script(lambda x: f(x)[0].sum()))(X), expected, rtol=1e-6, atol=1e-8)


def test_sharing_outside_scripts():
    def f(module, data):
        a = module.coo_array((data, PLACES), shape=(3, 3))
        b = a.T
        a.data *= 2
        data[0] = 9
        return b.toarray()

    np.testing.assert_array_equal(f(sparse, pb.array(X)), f(sp, X.copy()))


def from_a_slice(x):
    a = sp.coo_array((x[:], PLACES))
    x[0] = 1
    return a @ V[:2]


def from_outside(x):
    a = sp.coo_array((X, (np.arange(4), np.arange(4))))
    a *= x[0]


def from_diagonals(x):
    a = sp.spdiags(x, 0, 4, 4)
    x *= 2
    return a.sum()


def from_indices(x):
    rows = np.arange(4)
    a = sp.coo_array((x, (rows, rows))).T
    rows[0] = 1
    return a @ x


def reused_indices(x):
    rows, u = np.arange(4), x.copy()
    for _ in range(20):
        rows[:] = (rows + 1) % 4
        a = sp.coo_array((np.sin(u), (rows, np.arange(4))), shape=(4, 4))
        a.data *= 2
        u = a @ x + rows
    return [u]


def test_index_arrays_may_be_filled_again_for_another_matrix():
    assert_as_scipy(reused_indices)


def sorted_by_a_solve(x):
    a = sp.csr_array((x, [1, 0, 0, 1], [0, 2, 4]))
    spsolve(a, V[:2])
    x[0] = 1


@pytest.mark.parametrize(
    ("f", "remedy"),
    [
        (from_a_slice, "copy"),
        (from_indices, "copy=True"),
        (from_outside, "copy"),
        (from_diagonals, "copy"),
        (sorted_by_a_solve, "sorted indices"),
        (lambda x: sp.diags(x).data, 'format="csr"'),
        (lambda x: (LINE * x[0]).data, 'format="csr"'),
        (lambda x: sp.kron(made(x), CSR).tocsr().nnz, 'format="csr"'),
        (lambda x: (made(x) @ CSR).T.indices, "sum_duplicates"),
        (lambda x: made(x)[:, [1, 0]].data, "sum_duplicates"),
    ],
)
def test_what_would_differ_is_refused(f, remedy):
    with pytest.raises(TypeError, match=HERE + remedy):
        pb.script(f)(X.copy())


@pytest.mark.parametrize(
    "f", [lambda x: (-(made(x) - CSR)).nnz, lambda x: sp.diags(x - 3).tocsr().data.mean()], ids=["sum", "diags"]
)
def test_only_a_run_in_which_an_entry_cancels_raises(f):
    script = pb.script(f)
    assert float(script(X)) == pytest.approx(f(X))
    with pytest.raises(ValueError, match=HERE + "triplets"):
        script(np.array([1.0, 1, 1, 3]))


def test_a_missing_method_is_named():
    for f, remedy in [(lambda x: made(x).max(), "toarray"), (lambda x: made(x).todia(), "tocsr")]:
        with pytest.raises(AttributeError, match=HERE + remedy):
            pb.script(f)(X)
