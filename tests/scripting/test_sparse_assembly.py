"""Scripts that fill SciPy's sparse matrices element by element, or take them as arguments."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import pullback as pb
from pullback.scipy import sparse

N = 5
X = np.array([0.7, 1.3])
B = np.arange(1.0, N + 1)
LINE = sp.diags([-1.0, 3, -0.5], [-1, 0, 1], shape=(N, N))
OUTSIDE, COMPRESSED = LINE.tolil(), LINE.tocsr()


def stencil(x):
    a = sp.lil_matrix((N, N))
    for i in range(1, N - 1):
        for j in (-1, 0, 1):
            a[i, i + j] = -x[0] if j else 2 * x[0] + x[1]
    a[0, 0] = a[-1, -1] = 1
    same = a
    a *= x[1]
    a += LINE
    u = B.copy()
    for _ in range(3):
        u = same * u / 9
    return spsolve(same.tocsr(), u)


def elements(x):
    a = sp.lil_array((N, N))
    for e, nodes in enumerate(np.array([[0, 1], [1, 2], [2, 3], [3, 4]])):
        a[np.ix_(nodes, nodes)] += (x[0] + e * x[1]) * np.array([[1, -1], [-1, 1]])
    return spsolve(a[1:, 1:].tocsr(), B[1:])


def boundary(x):
    a, b, c = LINE.tolil(), sp.diags(x[0] * B, format="lil"), sp.eye(N, format="dok")
    a[0, :] = 0
    a[0, 0] = x[1]
    a[-1, -2] *= x[0]
    b.setdiag(x, 1)
    b[3, :] = a[2, :]
    c[1, 2] += x[0]
    return spsolve(a.tocsc(), b.T @ B) + c @ B + a.tocsr().nnz + b.diagonal(1).sum()


def constant_rows(x):
    a, b = LINE.tocsr(), OUTSIDE * 2
    for i in range(N):
        a[i, i] += i
    a.setdiag(-2.0, 1)
    b[0, 0] = x[1]
    return spsolve(a, x[0] * B) + b @ B


def triplets(x):
    rows, columns, values = [], [], []
    for i in range(N):
        for j in range(N):
            if abs(i - j) < 2:
                rows.append(i)
                columns.append(j)
                values.append(3 + x[0] * i if i == j else -x[1])
    a = sp.coo_matrix((values, (rows, columns)), shape=(N, N)).tocsr()
    return spsolve(a[1:, 1:], B[1:])


@pytest.mark.parametrize("f", [stencil, elements, boundary, constant_rows, triplets])
def test_assembly_gives_what_scipy_does(f):
    expected = np.stack([(f(X + step) - f(X - step)) / 2e-6 for step in 1e-6 * np.eye(2)], 1)
    np.testing.assert_allclose(pb.script(f)(X), f(X))
    np.testing.assert_allclose(pb.jacrev(pb.script(f))(X), expected, atol=1e-7)


@pytest.mark.parametrize("name", ["lil_array", "lil_matrix", "dok_array", "dok_matrix"])
def test_assignment_outside_scripts(name):
    def filled(module, x):
        a = getattr(module, name)((3, 4))
        a[0, 1], a[[1, 2], [0, 3]], a[2, :2] = x[0], x, 5
        a[1, 0] = 0
        return a

    np.testing.assert_array_equal(filled(sparse, X).toarray(), filled(sp, X).toarray())
    assert filled(sparse, X).nnz == 4
    np.testing.assert_allclose(pb.vmap(pb.grad(lambda x: filled(sparse, x).power(2).sum()))(X[None]), 2 * X[None])
    with pytest.raises(IndexError, match="cannot index"):
        filled(sparse, X)[3, 0] = 1
    with pytest.raises(TypeError, match="is traced"):
        pb.jit(lambda i: filled(sparse, X)[i, 0])(1)


def in_a_branch(x, _):
    a = LINE.tolil()
    if x[0] > 1:
        a[0, 0] = 1
    return a @ B


def to_a_global(x, _):
    OUTSIDE.tolil()[0, 0] = x[0]


def to_shared_data(x, _):
    sp.csr_matrix(COMPRESSED)[0, 0] += 1


def to_an_argument(x, a):
    a[0, 0] = x[0]


@pytest.mark.parametrize(
    ("f", "module"),
    [(in_a_branch, sp), (to_a_global, sp), (to_shared_data, sp), (to_an_argument, sp), (to_an_argument, sparse)],
)
def test_an_assignment_that_would_be_lost_is_refused(f, module):
    with pytest.raises(TypeError, match="copy"):
        pb.script(f)(X, module.lil_matrix(LINE))


@pytest.mark.parametrize("cls", [sp.csr_matrix, sp.csr_array])
def test_an_argument_keeps_the_meanings_of_its_class(cls):
    def f(s, a):
        return ((s * a) * B).sum() + s * (a**2).sum() + np.asarray(a.sum(1)).ravel()[0] * s

    a, script = cls(LINE), pb.script(f)
    slope = pb.jit(pb.grad(script))
    for _ in range(2):
        assert float(script(2.0, a)) == pytest.approx(f(2.0, a))
        assert float(slope(2.0, a)) == pytest.approx(f(1.0, a))
        a.data[0] += 1


def test_the_entries_of_a_traced_dense_matrix_are_not_read():
    with pytest.raises(ValueError, match="have come out as zero"):
        pb.script(lambda x: sp.csr_matrix(np.diag(x)).data.mean())(X)
    assert float(pb.script(lambda x: x[0] * sp.csr_matrix(np.eye(2) * 3).data.mean())(X)) == pytest.approx(3 * X[0])
