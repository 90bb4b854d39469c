"""Small matrices are factorised by generated code: straight for the smallest, in loops up to a few dozen rows."""

import numpy as np
import pytest
import scipy.linalg

import pullback as pb

# Batch, rows and columns: straight and in loops; alone, across the batch and across the columns; with partial vectors.
SHAPES = [((), 3, 1), ((37,), 4, 2), ((2, 3), 2, 40), ((), 7, 5), ((19, 2), 9, 3)]


def matrices(batch, n, dtype=np.float64):
    """Positive definite ones, and the same with their rows shuffled and a zero where the first pivot would be."""
    rng = np.random.default_rng(n)
    root = rng.standard_normal((*batch, n, n))
    definite = root @ root.mT / n + 2 * np.eye(n)
    shuffled = np.take_along_axis(definite, rng.random((*batch, n, 1)).argsort(-2), -2)
    shuffled[..., 0, 0] = 0
    return definite.astype(dtype), shuffled.astype(dtype)


def everything(definite, a, b):
    x, pull = pb.vjp(pb.linalg.solve, a, b)
    factor = pb.linalg.cholesky(definite)
    return x, pull(b)[1], *pb.linalg.slogdet(a), factor, pb.linalg.cho_solve((factor, True), b)


@pytest.mark.parametrize(("batch", "n", "k"), SHAPES)
def test_results_are_numpys(batch, n, k):
    dtype, tolerance = (np.float32, 1e-3) if n % 2 == 0 else (np.float64, 1e-10)
    (definite, a), b = matrices(batch, n, dtype), np.random.default_rng(0).random((*batch, n, k)).astype(dtype)
    solutions = [np.linalg.solve(x, b) for x in (a, a.mT, definite)]
    expected = *solutions[:2], *np.linalg.slogdet(a), np.linalg.cholesky(definite), solutions[2]
    for ours, theirs in zip(pb.jit(everything)(definite, a, b), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def test_threads_share_a_large_batch():
    a = matrices((1003,), 10)[0]
    np.testing.assert_allclose(pb.jit(pb.linalg.inv)(a), np.linalg.inv(a), atol=1e-13)


@pytest.mark.parametrize("n", [2, 7])
@pytest.mark.parametrize(
    ("function", "reference", "cause"),
    [
        (pb.linalg.inv, np.linalg.inv, "singular"),
        (pb.linalg.cholesky, np.linalg.cholesky, "not positive definite"),
        (
            lambda a: pb.linalg.solve_triangular(a, pb.eye(a.shape[-1], dtype=a.dtype), lower=True),
            lambda a: scipy.linalg.inv(np.tril(a)),
            "singular",
        ),
    ],
)
def test_one_bad_matrix_raises_or_spoils_only_itself(function, reference, cause, n):
    a = matrices((21,), n)[0]
    a[3, -1, 0] = np.inf
    strict = pb.jit(function)
    assert np.isnan(strict(a)[3]).all()
    a[20, 0] = a[20, :, 0] = 0
    with pytest.raises(np.linalg.LinAlgError, match=cause):
        strict(a)
    with pb.errstate(linalg="nan"):
        results = np.asarray(pb.jit(function)(a))
    assert np.isnan(results[[3, 20]]).all()
    np.testing.assert_allclose(results[4:20], [reference(x) for x in a[4:20]], atol=1e-13)


@pytest.mark.on_cpu
@pytest.mark.parametrize("a", [[[1, 2], [3, 6]], *(np.arange(1, n * n + 1).reshape(n, n) for n in (3, 4, 5))])
def test_the_textbooks_singular_matrices_are_refused_though_their_multipliers_are_rounded(a):
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        pb.jit(pb.linalg.inv)(np.array(a, float))


@pytest.mark.on_cpu
def test_a_pivot_too_small_for_a_reciprocal():
    a = np.array([[2.0**-1060, 1], [2.0**-1059, 6]])
    assert pb.jit(pb.linalg.slogdet)(a)[1].item() == pytest.approx(-1058 * np.log(2))


@pytest.mark.parametrize("n", [3, 16])
def test_the_jacobian_of_a_solve_calls_no_library(n):
    source = pb.inspect(pb.jacfwd(pb.linalg.solve, 1), np.eye(n), np.ones(n)).source("cpu")
    assert "getrs" not in source
    assert n > 3 or "getrf" not in source


def test_the_gradient_of_det_holds_towards_and_at_a_singular_matrix():
    """Cofactors by their definition. The quick formula serves the first two batches, and the smooth one the last."""
    u, _, vt = np.linalg.svd(matrices((9,), 5)[1])
    gradient = pb.jit(pb.grad(lambda a: pb.linalg.det(a).sum()))
    for smallest in [1, 1], [1e-3, 1e-13], [1, 0]:
        a = u * [3, 2, 1, *smallest] @ vt
        minors = [[np.linalg.det(np.delete(np.delete(a, i, 1), j, 2)) for j in range(5)] for i in range(5)]
        expected = np.moveaxis(minors, -1, 0) * (-1) ** np.indices((5, 5)).sum(0)
        np.testing.assert_allclose(gradient(a), expected, atol=1e-13)


@pytest.mark.parametrize(("n", "dtype"), [(2, np.float64), (3, np.float32), (4, np.float64), (6, np.float32)])
def test_eigenvalues_of_a_batch_with_clusters_and_extreme_sizes(n, dtype):
    rng, info = np.random.default_rng(n), np.finfo(dtype)
    q = np.linalg.qr(rng.standard_normal((301, n, n)))[0]
    w = rng.integers(-1, 2, (301, n)) + rng.standard_normal((301, n)) * 10 ** rng.uniform(-18, 0, (301, n))
    sizes = np.array([1, 1, 0, info.max / 64, info.tiny * 4, info.tiny / 1024])[:, None, None, None]
    a = (q * w[:, None] @ q.mT * sizes).astype(dtype)
    a[1] = np.tril(a[1]) + np.triu(np.full((n, n), np.nan), 1)
    expected, compiled = np.linalg.eigvalsh(a.astype(float)), pb.jit(pb.linalg.eigvalsh)
    bound = 30 * info.eps * (np.abs(expected).max(-1, keepdims=True) + info.tiny)
    assert (np.abs(compiled(a) - expected) <= bound).all()

    a[0, 3, 1, 0], a[0, 5, 0, 0] = np.nan, np.inf
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(compiled(a)).all(-1)), [3, 5])


def test_derivatives_of_a_batch_of_eigenvalues():
    a = matrices((21,), 3)[0]
    direction = np.random.default_rng(0).standard_normal(a.shape)
    gradient = pb.grad(lambda a: pb.log(pb.linalg.eigvalsh((a + a.mT) / 2)).sum())  # of the log determinant
    first, second = pb.jit(lambda a: pb.jvp(gradient, (a,), (direction,)))(a)
    inverse = np.linalg.inv(a)
    np.testing.assert_allclose(first, inverse, atol=1e-13)
    np.testing.assert_allclose(second, -inverse @ (direction + direction.mT) @ inverse / 2, atol=1e-11)


def test_eigenvectors_of_a_batch_keep_numpys_signs():
    a = matrices((21,), 3)[0]
    np.testing.assert_allclose(pb.jit(pb.linalg.eigh)(a)[1], np.linalg.eigh(a)[1], atol=1e-11)


@pytest.mark.parametrize(("n", "dtype"), [(2, np.float32), (3, np.float64), (4, np.float32)])
def test_singular_values_of_a_batch_with_clusters_and_extreme_sizes(n, dtype):
    rng, info = np.random.default_rng(n), np.finfo(dtype)
    u, v = np.linalg.qr(rng.standard_normal((2, 301, n, n)))[0]
    s = rng.integers(0, 3, (301, n)) + rng.standard_normal((301, n)) * 10 ** rng.uniform(-18, 0, (301, n))
    sizes = np.array([1, 1, 0, info.max / 64, info.tiny * 4, info.tiny / 1024])[:, None, None, None]
    a = (u * s[:, None] @ v * sizes).astype(dtype)
    a[1] = rng.integers(-1, 2, a.shape[1:])
    expected, compiled = np.linalg.svdvals(a.astype(float)), pb.jit(pb.linalg.svdvals)
    assert (np.abs(compiled(a) - expected) <= 30 * info.eps * (expected[..., :1] + info.tiny)).all()

    a[0, 3, 1, 0], a[0, 5, 0, 0] = np.nan, np.inf
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(compiled(a)).all(-1)), [3, 5])


def test_derivatives_of_a_batch_of_singular_values():
    a = matrices((21,), 3)[0][:, ::-1]
    direction = np.random.default_rng(0).standard_normal(a.shape)
    gradient = pb.grad(lambda a: pb.log(pb.linalg.svdvals(a)).sum())
    first, second = pb.jit(lambda a: pb.jvp(gradient, (a,), (direction,)))(a)
    inverse = np.linalg.inv(a)
    np.testing.assert_allclose(first, inverse.mT, atol=1e-13)
    np.testing.assert_allclose(second, -(inverse @ direction @ inverse).mT, atol=1e-11)
    for part in (0, 2):
        np.testing.assert_allclose(pb.jit(lambda a, k=part: pb.linalg.svd(a)[k])(a), np.linalg.svd(a)[part], atol=1e-10)
