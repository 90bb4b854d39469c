"""Matrices that are singular, tied, huge or not finite, and arguments that do not fit."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from pullback import linalg

SINGULAR = np.array([[1.0, 2], [2, 4]])
_rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: linalg.solve(a, a[0]), "singular"),
        (lambda a: linalg.inv(pb.stack([a + pb.eye(2), a])), "singular"),
        (lambda a: linalg.solve_triangular(a - 1, a), "singular"),
        (lambda a: linalg.cholesky(-a), "not positive definite"),
    ],
)
def test_errors_name_the_line_in_both_modes(function, message, transform):
    line = function.__code__.co_firstlineno
    with pytest.raises(np.linalg.LinAlgError, match=rf"{message} \(test_linalg_edges.py, line {line}\)"):
        transform(function)(pb.asarray(SINGULAR))


def test_a_branch_that_is_not_taken_raises_nothing(transform):
    guarded = lambda a: pb.cond(linalg.det(a) != 0, lambda: linalg.inv(a).sum(), lambda: a.sum())
    values, gradients = transform(pb.vmap(pb.value_and_grad(guarded)))(np.stack([SINGULAR, 2 * np.eye(2)]))
    np.testing.assert_allclose(values, [9, 1])
    np.testing.assert_allclose(gradients, [np.ones((2, 2)), np.full((2, 2), -0.25)])


def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_neighbours(transform):
    names = ["inv", "cholesky", "det", "slogdet", "eigh", "qr", "svd", "pinv", "expm"]

    def everything(a):
        results = [linalg.solve_triangular(a, a[0, 0], lower=True), *(getattr(linalg, name)(a) for name in names)]
        return [x for result in results for x in (result if isinstance(result, tuple) else [result])]

    stack = np.stack([np.eye(3) + 0.1] * 4)
    stack[1:, 2, 0] = np.nan, np.inf, -np.inf
    for result in transform(everything)(stack):
        assert np.isfinite(result[0].numpy()).all()
        assert np.isnan(result[1:].numpy()).all()
    assert np.isnan(transform(pb.grad(lambda a: linalg.eigvalsh(a).sum()))(stack[1]).numpy()[2, 0])


def test_solves_inside_a_loop(transform):
    a, b = _rng.standard_normal((9, 9)) + 4 * np.eye(9), _rng.standard_normal(9)
    repeated = lambda a, n: pb.fori_loop(0, n, lambda i, x: linalg.solve(a, x), pb.asarray(b)).sum()
    power = lambda k: np.linalg.matrix_power(np.linalg.inv(a), k)
    expected = -sum(np.outer(power(k).sum(0), power(4 - k) @ b) for k in (1, 2, 3))
    np.testing.assert_allclose(transform(pb.grad(repeated))(a, 3), expected, atol=1e-14)


def _det_derivative(a, directions):
    """The determinant is linear in each row, so a derivative gives each direction one row of its own."""
    total = 0.0
    for rows in itertools.permutations(range(len(a)), len(directions)):
        mixed = a.copy()
        for row, direction in zip(rows, directions, strict=True):
            mixed[row] = direction[row]
        total += np.linalg.det(mixed)
    return total


@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 0), (3, 2), (4, 0), (5, 4), (5, 3), (5, 2), (6, 1)])
def test_derivatives_of_det_at_any_rank(n, rank):
    a = _rng.integers(-2, 3, (n, rank)) @ _rng.integers(-2, 3, (rank, n)) * 1.0
    directions, derivative = _rng.standard_normal((3, n, n)), linalg.det
    for order, direction in enumerate(directions, 1):
        derivative = lambda a, f=derivative, d=direction: (pb.grad(f)(a) * d).sum()
        expected = pytest.approx(_det_derivative(a, directions[:order]), abs=1e-9)
        assert derivative(a).item() == expected
        if (n, order) == (5, 2):
            assert pb.jit(derivative)(a).item() == expected


def test_det_of_badly_scaled_matrices(transform):
    sizes = np.array([1e200, 1e200, 1, 3, 1e-200, 1e-200])
    value, gradient = transform(pb.value_and_grad(linalg.det))(np.diag(sizes))
    np.testing.assert_allclose(value, 3, rtol=1e-12)
    np.testing.assert_allclose(np.diag(gradient), 3 / sizes, rtol=1e-12)


def test_slogdet_of_a_singular_matrix(transform):
    function = lambda a: (linalg.slogdet(a), pb.grad(lambda a: pb.maximum(linalg.slogdet(a)[1], -9))(a))
    (sign, size), gradient = transform(function)(SINGULAR)
    assert (sign.item(), size.item(), gradient.tolist()) == (0, -math.inf, [[0, 0], [0, 0]])


def test_tied_values(transform):
    def function(a):
        total, nuclear = lambda a: linalg.eigh(a)[0].sum(), lambda a: linalg.svd(a)[1].sum()
        return pb.hessian(total)(a), pb.hvp(nuclear, a, change), pb.jvp(linalg.pinv, a, change)[1]

    change = _rng.standard_normal((3, 3))
    for got, expected in zip(transform(function)(np.eye(3)), (0, (change - change.T) / 2, -change), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-14)


def test_an_eigenvector_is_differentiable_while_others_tie():
    a, change = np.diag([1.0, 1, 3]), np.ones((3, 3))
    top = lambda a: (lambda v: v[0] * v[2])(linalg.eigh(a)[1][:, 2])
    assert pb.jvp(top, a, change)[1].item() == (pb.grad(top)(a) * change).sum().item() == 0.5
    assert not np.isfinite(pb.jvp(lambda a: linalg.eigh(a)[1], a, change)[1].numpy()[:2, :2]).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_norms_do_not_overflow_or_underflow(dtype, transform):
    limits = np.finfo(dtype)
    for ord, length in ((2, 5), (3, 91 ** (1 / 3))):
        function = transform(pb.value_and_grad(lambda x, ord=ord: linalg.norm(x, ord)))
        for unit in (1.0, 2.0 ** (limits.maxexp - 4), 2.0 ** (limits.minexp + 12)):
            value, gradient = function(np.array([3 * unit, 4 * unit], dtype))
            np.testing.assert_allclose(value.item(), length * unit, rtol=4 * limits.eps)
            np.testing.assert_allclose(gradient, (np.array([3, 4]) / length) ** (ord - 1), rtol=4 * limits.eps)


@pytest.mark.parametrize("ord", [None, 1, 2, 3, 1.5, math.inf, "nuc"])
def test_the_gradient_of_a_norm_at_zero_is_zero(ord):
    for shape in [(2,)] * (ord != "nuc") + [(2, 2)] * (ord not in (3, 1.5)):
        for derivative in (pb.grad, pb.jacfwd):
            assert not derivative(lambda x: linalg.norm(x, ord))(np.zeros(shape)).any()


def test_lstsq_is_backward_stable():
    a = np.vander(np.linspace(0, 1, 40), 12)
    b = a @ np.ones(12)
    np.testing.assert_allclose(a @ linalg.lstsq(a, b)[0].numpy(), b, rtol=1e-13)


def test_expm_of_large_and_nilpotent_matrices():
    for a in (100 * np.array([[0.0, 1], [-1, 0]]), np.diag([-300.0, 1]), np.triu(np.ones((4, 4)), 1), np.zeros((2, 2))):
        change = _rng.standard_normal(a.shape)
        for got, expected in zip(pb.jvp(linalg.expm, a, change), scipy.linalg.expm_frechet(a, change), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda: linalg.inv(pb.ones((2, 3))), np.linalg.LinAlgError, "square matrix"),
        (lambda: linalg.svd(pb.ones(3)), np.linalg.LinAlgError, "needs a matrix"),
        (lambda: linalg.solve(pb.eye(3), pb.ones((2, 3))), ValueError, "right-hand side"),
        (lambda: linalg.solve(pb.eye(3), 1), ValueError, "right-hand side"),
        (lambda: linalg.solve(pb.ones((2, 3, 3)), pb.ones((4, 3, 1))), ValueError, "do not broadcast"),
        (lambda: linalg.cho_solve(pb.eye(2), pb.ones(2)), TypeError, "takes a pair"),
        (lambda: linalg.lstsq(pb.ones((2, 2, 2)), pb.ones(2)), np.linalg.LinAlgError, "one system"),
        (lambda: linalg.norm(pb.ones(3), "fro"), ValueError, "not a norm of vectors"),
        (lambda: linalg.norm(pb.eye(3), 3), ValueError, "ord=3"),
        (lambda: linalg.norm(pb.ones((2, 2, 2)), 2), ValueError, "one axis or two"),
        (lambda: linalg.qr(pb.eye(2), "raw"), ValueError, "mode='raw'"),
        (lambda: linalg.pinv(pb.eye(2), 0.1, rtol=0.1), ValueError, "both rcond and rtol"),
        (lambda: linalg.matrix_power(pb.eye(2), 0.5), TypeError, "must be an integer"),
    ],
)
def test_bad_arguments(function, kind, message):
    with pytest.raises(kind, match=rf"{message}.*test_linalg_edges\.py"):
        function()


@pytest.mark.parametrize("unit", [1e4, 1e-5])
def test_the_exponential_of_a_matrix_in_badly_matched_units(unit):
    """A change of units commutes with the exponential, and with its derivative."""
    full, change = np.random.default_rng(0).normal(size=(2, 4, 4))
    factors = unit ** np.subtract.outer(np.arange(4.0), np.arange(4))
    for a in (full, np.tril(np.triu(full, -1))):
        found = pb.jvp(linalg.expm, a * factors, change * factors)
        for got, expected in zip(found, scipy.linalg.expm_frechet(a, change), strict=True):
            np.testing.assert_allclose(got / factors, expected, atol=1e-8)
