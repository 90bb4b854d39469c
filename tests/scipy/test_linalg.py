"""Values are SciPy's. Derivatives are differences of SciPy's values, or follow from series."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import pullback as pb
from pullback.core import tree
from pullback.scipy import linalg

rng = np.random.default_rng(0)
REAL, OTHER, CHANGE = rng.normal(size=(3, 3, 3))
REAL = REAL + 4 * np.eye(3)
COMPLEX = REAL + 0.4j * OTHER
B = np.array([1.0, -2, 0.5])
JORDAN = np.eye(3) + np.eye(3, k=1)


def definite(a):
    return a @ a.conj().T + np.triu(OTHER, 1) / 9  # the triangles differ


def tall(a):
    return a[::-1, :2]


CALLS = {
    "cholesky": lambda m, a: (m.cholesky(definite(a)), m.cholesky(definite(a), True)),
    "cho_solve": lambda m, a: [m.cho_solve(m.cho_factor(definite(a), lower), B) for lower in (False, True)],
    "solve": lambda m, a: [m.solve(definite(a), B, lower, assume_a=how) for how in ("sym", "pos") for lower in (0, 1)],
    "solve_hermitian": lambda m, a: m.solve(definite(a), OTHER, assume_a="her"),
    "solve_transposed": lambda m, a: m.solve(a.real, a[0].imag + B, transposed=True),
    "solve_bands": lambda m, a: [
        m.solve(a, B, assume_a=how) for how in ("diagonal", "lower triangular", "tridiagonal")
    ],
    "solve_triangular": lambda m, a: m.solve_triangular(a, B, "C", unit_diagonal=True),
    "solveh_banded": lambda m, a: [
        m.solveh_banded(a[:2] + np.array([[0], [20]])[::s], B, lower=s < 0) for s in (1, -1)
    ],
    "inv": lambda m, a: (m.inv(a), m.det(a), m.norm(a, 1), m.expm(a / 4)),
    "eigh": lambda m, a: [abs(x) for x in m.eigh(a, definite(a), lower=False, subset_by_index=[1, 2])],
    "eigh_types": lambda m, a: [abs(x) for type in (2, 3) for x in m.eigh(a, definite(a) / 9, type=type)],
    "eigvals": lambda m, a: (m.eigvalsh(a), (m.eigvals(a, definite(a)) ** 2).sum()),
    "qr": lambda m, a: (*m.qr(tall(a), mode="economic"), *m.qr(tall(a), mode="r")),
    "svd": lambda m, a: (m.svdvals(a), abs(m.svd(tall(a), False)[0])),
    "lstsq": lambda m, a: m.lstsq(tall(a), B)[:2],
    "pinv": lambda m, a: (m.pinv(tall(a), atol=1e-3), m.pinvh(a)),
    "lu": lambda m, a: (*m.lu(a[[1, 2, 0]]), *m.lu(tall(a), permute_l=True), m.lu_factor(tall(a).T)[0]),
    "lu_solve": lambda m, a: [m.lu_solve(m.lu_factor(a[[1, 2, 0]]), a[0], trans) for trans in (0, 1, 2)],
    "structured": lambda m, a: (m.toeplitz(a[0]), m.toeplitz(a[0], a[1, :2]), m.hankel(a[0], a[1]), m.circulant(a[0])),
    "block_diag": lambda m, a: m.block_diag(a, 2, a[0], tall(a)),
    "sylvester": lambda m, a: m.solve_sylvester(a, a[:2, :2].T, tall(a)),
    "lyapunov": lambda m, a: m.solve_continuous_lyapunov(a, a * OTHER),
    "discrete": lambda m, a: [m.solve_discrete_lyapunov(a / 9, a, method) for method in (None, "bilinear")],
    "sqrtm": lambda m, a: m.sqrtm(a),
    "logm": lambda m, a: m.logm(a),
    "polar": lambda m, a: (*m.polar(a), *m.polar(tall(a)), *m.polar(tall(a).T, "left")),
}


def leaves(nested):
    return tree.flatten(nested)[0]


def flat(module, name):
    return lambda a: np.concatenate([np.ravel(x) for x in leaves(CALLS[name](module, a))])


@pytest.mark.parametrize("a", [REAL, COMPLEX], ids=["real", "complex"])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_both_modes(name, a):
    ours, theirs, change = flat(linalg, name), flat(scipy.linalg, name), CHANGE * a / 4
    assert [*map(np.shape, leaves(CALLS[name](linalg, a)))] == [*map(np.shape, leaves(CALLS[name](scipy.linalg, a)))]
    value, tangent = pb.jvp(ours, a, change)
    assert_allclose(value, theirs(a), atol=1e-12)
    assert_allclose(tangent, (theirs(a + 1e-6 * change) - theirs(a - 1e-6 * change)) / 2e-6, atol=1e-6)
    weights = np.cos(np.arange(len(value))) * (1 + 2j)
    slope = pb.grad(lambda t: (ours(a + t * change) @ weights).real)(0.0)
    assert_allclose(slope, (tangent @ weights).real, atol=1e-11)


@pytest.mark.parametrize("name", ["lu_solve", "lyapunov", "sqrtm", "polar"])
def test_compiled_lanes(name):
    gradient = pb.grad(lambda a: (flat(linalg, name)(a) ** 3).sum())
    lanes = np.stack([REAL, JORDAN]).astype(np.float32)
    assert_allclose(pb.jit(pb.vmap(gradient))(lanes), [gradient(a) for a in lanes], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("a", [np.eye(3), JORDAN], ids=["identity", "jordan"])
@pytest.mark.parametrize("name", ["sqrtm", "logm"])
def test_second_derivatives_at_repeated_eigenvalues(name, a):
    """A function of a block bidiagonal matrix has the Taylor coefficients in its first row of blocks."""
    blocks = getattr(scipy.linalg, name)(np.kron(np.eye(3), a) + np.kron(np.eye(3, k=1), CHANGE))
    slope = pb.grad(lambda t: (getattr(linalg, name)(a + t * CHANGE) * OTHER).sum())
    expected = [(blocks[:3, 3:6] * OTHER).sum(), 2 * (blocks[:3, 6:] * OTHER).sum()]
    assert_allclose(pb.jvp(slope, 0.0, 1.0), expected, rtol=1e-9)
    assert_allclose(pb.grad(slope)(0.0), expected[1], rtol=1e-9)


@pytest.mark.parametrize("last", [1.0, 0.0])
def test_polar_at_repeated_and_zero_singular_values(last):
    def angle(t):  # of the rotation that is nearest to a shear: sin(arctan(t / (1 + last)))
        u = linalg.polar(np.diag([1, last]) + t * np.array([[0, 1], [0, 0]]))[0]
        return u[0, 1]

    assert_allclose(pb.grad(angle)(0.0), 1 / (1 + last))
    assert_allclose(pb.grad(pb.grad(pb.grad(angle)))(0.0), -3 / (1 + last) ** 3)


@pytest.mark.parametrize("name", ["sqrtm", "logm"])
def test_a_complex_result_of_a_real_matrix_is_right_or_told(name):
    ours, theirs, a = getattr(linalg, name), getattr(scipy.linalg, name), REAL * [1, 1, -1]
    value, tangent = pb.jvp(ours, a, CHANGE)
    assert_allclose(value, theirs(a))
    assert_allclose(tangent, (theirs(a + 1e-6 * CHANGE) - theirs(a - 1e-6 * CHANGE)) / 2e-6, atol=1e-7)
    with pytest.raises(linalg.LinAlgError, match=r"result is complex \(test_linalg.py"):
        pb.jit(ours)(a)
    with pb.errstate(linalg="nan"):
        assert np.isnan(pb.vmap(ours)(np.stack([a, REAL]))).all((1, 2)).tolist() == [True, False]


def test_factors_from_scipy_serve_and_pass_through_jit():
    a = REAL @ REAL.T
    for name in ("lu", "cho"):
        factors, solve = getattr(scipy.linalg, f"{name}_factor")(a[::-1, ::-1]), getattr(linalg, f"{name}_solve")
        assert_allclose(pb.jit(solve)(factors, B), np.linalg.solve(a[::-1, ::-1], B))
        assert_allclose(pb.jacrev(solve, 1)(factors, B), np.linalg.inv(a[::-1, ::-1]))


@pytest.mark.parametrize("name", ["lu_factor", "sqrtm", "logm", "polar", "inv"])
def test_batches_and_empty_matrices(name):
    function = getattr(linalg, name)
    for whole, second in zip(*(leaves(function(a)) for a in (np.stack([JORDAN, REAL]), REAL)), strict=True):
        assert_allclose(whole[1], second)
    assert leaves(function(np.zeros((0, 0))))[0].shape == (0, 0)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: linalg.solve_sylvester(np.eye(3), -np.eye(3), REAL), linalg.LinAlgError, "eigenvalue in common"),
        (lambda: linalg.solve_sylvester(REAL, REAL, tall(REAL)), ValueError, "q has the shape"),
        (lambda: pb.jit(linalg.cholesky)(REAL * np.nan), ValueError, "holds a NaN"),
        (lambda: linalg.lu_solve((REAL, [1, 2, 3]), B), ValueError, "pivots must be in"),
        (lambda: linalg.lu_solve(linalg.lu_factor(0 * REAL), B), linalg.LinAlgError, "singular"),
        (lambda: linalg.qr(REAL, pivoting=True), NotImplementedError, "`pivoting`"),
        (lambda: linalg.eigh(REAL, subset_by_value=[0, 1]), NotImplementedError, "`subset_by_value`"),
        (lambda: linalg.eigh(REAL, subset_by_index=[0, 3]), ValueError, "from 0 to 2"),
        (lambda: pb.jvp(linalg.sqrtm, np.diag([1.0, 1, 0]), CHANGE), linalg.LinAlgError, "no derivative"),
    ],
)
@pytest.mark.filterwarnings("ignore:Matrix is singular")
def test_what_is_refused(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
