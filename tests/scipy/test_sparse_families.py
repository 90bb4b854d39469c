"""The constructors and the older classes. Values and types are SciPy's, and derivatives are its differences."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import pullback as pb
from pullback.scipy import sparse

X = np.array([0.5, -1.0, 2.0, 3.0])
PLACES = np.array([0, 0, 1, 2]), np.array([0, 2, 1, 0])
DENSE = np.array([[4.0, 1, 0], [0, 3, 2], [1, 0, 5]])
ARRAY, MATRIX = scipy.sparse.csr_array(DENSE), scipy.sparse.csr_matrix(DENSE)

CALLS = {
    "products": lambda m, a: (a * a, a * DENSE, a * MATRIX, a * ARRAY, MATRIX * a, ARRAY * a, 2 * a, a.T * 3),
    "vectors": lambda m, a: (a * DENSE[0], DENSE[0] * a, a @ DENSE[0]),
    "sums": lambda m, a: (a + ARRAY, ARRAY + a, MATRIX - a, a + DENSE, a.sum(), a.sum(0), a.sum(axis=-1), a.todense()),
    "means": lambda m, a: (a.mean(), a[:2].mean(0)),
    "powers": lambda m, a: (a**3, a.power(2), a.multiply(a), a.tocsc() ** 1),
    "indices": lambda m, a: (a[0, 2], a[1:], a[[0, 2]], a[[0, 1], [2, 1]], a[np.ix_([0, 2], [0, 1])]),
    "diagonals": lambda m, a: (m.diags([a.data, 2], [0, -1]), m.eye(3, 4, 1), m.identity(3) * a, m.diags(a.data)),
    "spdiags": lambda m, a: (m.spdiags([a.data, X], [1, -2], 3, 5), m.spdiags(a.data, 0, (4, 3))),
    "kron": lambda m, a: (m.kron(a, MATRIX[:2]), m.kron(DENSE[:, :2], a), m.kron(ARRAY, a), m.kronsum(a, a[1:, 1:])),
    "blocks": lambda m, a: (m.bmat([[a, MATRIX[:, :2]], [None, a[1:, 1:]]]), m.block_array([[a], [DENSE]])),
    "stacks": lambda m, a: (m.block_diag([a, 2, a[:1]]), m.hstack([a, a]), m.vstack([a, ARRAY, a[:1]])),
}


def dense(x):
    return x.toarray() if hasattr(x, "toarray") else getattr(x, "A", x)


def kind(x):
    return type(x).__name__.partition("_")[2] if hasattr(x, "toarray") else hasattr(x, "A"), dense(x).shape


@pytest.mark.parametrize("cls", ["csr_array", "csr_matrix"])
@pytest.mark.parametrize("name", CALLS)
def test_each_family_means_what_scipys_does(name, cls):
    def results(module, x):
        return CALLS[name](module, getattr(module, cls)((x, PLACES), shape=(3, 3)))

    def flat(module, x):
        return np.concatenate([dense(y).reshape(-1) for y in results(module, x)])

    assert list(map(kind, results(sparse, X))) == list(map(kind, results(scipy.sparse, X)))
    value, tangent = pb.jvp(lambda x: flat(sparse, x), X, np.cos(X))
    assert_allclose(value, flat(scipy.sparse, X))
    above, below = (flat(scipy.sparse, X + step * np.cos(X)) for step in (1e-6, -1e-6))
    assert_allclose(tangent, (above - below) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("key", [0, -1, (slice(None), 2), (0, [2, 0]), ([2, 0], 0)], ids=str)
def test_a_line_of_a_matrix_keeps_two_axes(key):
    assert_allclose(sparse.csr_matrix(MATRIX)[key].toarray(), MATRIX[key].toarray(), strict=True)


def test_a_zeroth_power_and_the_way_back_to_scipy():
    theirs = (sparse.csc_matrix(MATRIX) ** 0).tocsc().to_scipy()
    assert type(theirs) is scipy.sparse.csc_matrix
    assert_allclose(theirs.toarray(), np.eye(3))


def test_blocks_with_traced_indices():
    def f(module, rows):
        a = module.coo_array((X, (rows, PLACES[1])), shape=(3, 3))
        return module.block_diag([module.kron(MATRIX, a), MATRIX]) @ np.arange(12.0)

    assert_allclose(pb.jit(lambda rows: f(sparse, rows))(PLACES[0]), f(scipy.sparse, PLACES[0]))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda a: a.todense() * DENSE, TypeError, "numpy.matrix"),
        (lambda a: pb.ones(3) * a.sum(0), TypeError, "numpy.matrix"),
        (lambda a: pb.jit(lambda i: sparse.coo_matrix((X, (i, i)), (3, 3)) * a)(PLACES[0]), TypeError, "traced"),
        (lambda a: a**0.5, ValueError, "elementwise power"),
        (lambda a: sparse.hstack([a, a[:2]]), ValueError, "has 2 rows"),
        (lambda a: sparse.bmat([a, a]), ValueError, "lists of one length"),
        (lambda a: sparse.kronsum(a, a[:2]), ValueError, "must be square"),
        (lambda a: sparse.spdiags(DENSE, [0, 1]), ValueError, "offset for each row"),
    ],
)
def test_what_is_refused(call, kind, words):
    with pytest.raises(kind, match=words):
        call(sparse.csr_matrix(MATRIX))
