"""Expected values come from dense solves."""

import numpy as np
import pytest
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import pullback as pb
from pullback.scipy import sparse
from pullback.scipy.sparse import linalg

rng = np.random.default_rng(0)
N = 6
B, K = rng.normal(size=N), rng.uniform(3, 4, N)
SOLVERS = ["cg", "bicgstab", "gmres"]


def matrix(name, k, turn=1.0):
    return sparse.diags_array([k, turn, np.conj(turn) if name == "cg" else -0.5], offsets=[0, 1, -1])


@pytest.mark.parametrize("name", SOLVERS)
def test_complex_derivatives_with_a_preconditioner_and_a_start(name):
    def solved(k):
        a, options = matrix(name, k, 0.6 + 0.8j), {"restart": 4} if name == "gmres" else {}
        return getattr(linalg, name)(a, B * k, B, rtol=1e-11, M=sparse.diags_array(1 / k), **options)[0]

    def direct(k):
        return pb.linalg.solve(matrix(name, k, 0.6 + 0.8j).toarray(), B * k)

    def second(f):
        return pb.jvp(pb.value_and_grad(lambda k: (f(k)[0] ** 2).imag), K, B)

    for ours, expected in zip(second(solved), second(direct), strict=True):
        assert_allclose(np.hstack(ours), np.hstack(expected), atol=1e-9)


@pytest.mark.parametrize("name", SOLVERS)
def test_an_unconverged_solve_has_its_info_and_no_derivative(name):
    def solved(k, module=linalg):
        a, options = matrix(name, k), {"restart": 2} if name == "gmres" else {}
        return getattr(module, name)(a if module is linalg else a.to_scipy(), B, maxiter=2, **options)

    for ours, theirs in zip(solved(K), solved(K, scipy.sparse.linalg), strict=True):
        assert_allclose(ours, theirs)
    with pytest.raises(np.linalg.LinAlgError, match=r"did not converge.*test_iterative_solvers\.py"):
        pb.grad(lambda k: solved(k)[0].sum())(K)


def test_lanes_fail_one_by_one():
    def total(k):
        return linalg.cg(sparse.diags_array(k), B.astype(np.float32), maxiter=1)[0].sum()

    with pb.errstate(linalg="nan"):
        slopes = pb.jit(pb.vmap(pb.grad(total)))(np.float32([K, np.full(N, 2)]))
    assert_allclose(slopes, [np.full(N, np.nan), -B / 4], rtol=1e-5)


@pytest.mark.parametrize("size", [0, 1e-200, 1])
def test_the_derivative_is_solved_for_though_the_value_needs_no_step(size):
    a = np.diag(K) + np.eye(N, k=1)  # where a unit vector is orthogonal to every later residual
    options = {"x0": np.linalg.solve(a, size * B), "rtol": 1e-10, "maxiter": 1}
    assert_allclose(pb.grad(lambda b: linalg.bicgstab(a, b, **options)[0][0])(size * B), np.linalg.inv(a)[0], atol=1e-9)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_singular_system_is_told(name):
    a, solve = np.diag([1.0, 0]), getattr(linalg, name)
    assert solve(a, [1.0, 1])[1] != 0
    with pytest.raises(np.linalg.LinAlgError, match="solve for the derivative did not converge"):
        pb.grad(lambda b: solve(a, b)[0].sum())(np.array([1.0, 0]))


def test_preconditioners_that_have_no_derivative():
    a = matrix("gmres", K)
    theirs = scipy.sparse.linalg.LinearOperator((N, N), lambda x: x / K)
    for m in (theirs, linalg.LinearOperator((N, N), linalg.spilu(a).solve)):
        slope = pb.grad(lambda b, m=m: linalg.gmres(a, b, rtol=1e-10, M=m)[0][0])(B)
        assert_allclose(slope, np.linalg.inv(a.toarray())[0], atol=1e-9)
    with pytest.raises(TypeError, match="that SciPy has made"):
        linalg.cg(theirs, B)


@pytest.mark.parametrize("factorise", [linalg.splu, linalg.spilu])
def test_reverse_mode_transposes_the_preconditioner(factorise):
    def first(k):  # of a cyclic shift, on which short cycles make no progress without the right M
        a = sparse.csc_array((k, (np.arange(N), np.roll(np.arange(N), 1))))
        return linalg.gmres(a, B, restart=1, M=linalg.LinearOperator(a.shape, factorise(a).solve))[0][0]

    assert_allclose(pb.grad(first)(K), -B / K**2 * (np.arange(N) == 1), atol=1e-12)


def test_the_algebra_of_operators():
    a = rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3))
    for op in (linalg.LinearOperator((2, 3), lambda x: a @ x), linalg.aslinearoperator(scipy.sparse.csr_matrix(a))):
        assert op.dtype == a.dtype
        assert_allclose((2j * op.H @ op - op.T * op / 4).H @ np.eye(3), (2j * a.conj().T @ a - a.T @ a / 4).conj().T)
        assert_allclose(B[:2] @ op, B[:2] @ a)
        assert_allclose(op.rmatvec(B[:2, None]), a.conj().T @ B[:2, None])


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: linalg.cg(np.eye(N), B, callback=print), NotImplementedError, "`callback`"),
        (lambda: linalg.cg(np.eye(N, 2), B), ValueError, "must be square"),
        (lambda: linalg.cg(np.eye(2), B), ValueError, "b has the shape"),
        (lambda: linalg.gmres(np.eye(N), B, maxiter=0), ValueError, "at least 1"),
        (lambda: linalg.LinearOperator((N, N), pb.diff) @ B, ValueError, "returned the shape"),
        (lambda: pb.grad(lambda k: linalg.spilu(pb.diag(k)).solve(B)[0])(K), TypeError, "no derivative"),
    ],
)
def test_what_is_refused(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
