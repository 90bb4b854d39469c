"""NumPy's and SciPy's functions on our arrays."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from matplotlib.figure import Figure

import pullback as pb
from tables import assert_same

X = np.array([[2.0, 0.5], [0.25, 1.5]])


def model(x):
    total = np.zeros(2)
    total += np.sum(np.sin(x) * np.arange(2.0), axis=0)
    total *= np.linalg.solve(np.eye(2) + x @ x.T, np.ones(2))
    table = np.zeros_like(x)
    table[0] = np.where(total > 0, np.sqrt(np.abs(total)), np.float64(2) * total)
    np.add.at(table, ([1, 1], [0, 0]), x[0])
    np.multiply(table, x, out=table)
    pieces = [np.subtract.outer(x[0], x[1]), np.add.reduce(x)[None], np.multiply.accumulate(table), np.sort(x, axis=0)]
    return np.mean(scipy.special.gammaln(3 + np.concatenate(pieces))) + np.einsum("ij,ji", x, table) + np.linalg.norm(x)


def test_plain_numpy_code_differentiates(transform):
    value, gradient = transform(pb.value_and_grad(model))(X)
    steps = 1e-6 * np.eye(4).reshape(4, 2, 2)
    assert_same(value, model(X))
    np.testing.assert_allclose(gradient.ravel(), [(model(X + h) - model(X - h)) / 2e-6 for h in steps], rtol=1e-7)


def test_results_are_ours():
    x = pb.asarray(X)
    assert all(type(y) is pb.Array for y in (np.exp(x), X + x, np.float32(2) * x, np.stack([X, x]), *np.divmod(x, 2)))


def test_the_namespace_of_an_array():
    assert pb.ones(2).__array_namespace__(api_version=pb.__array_api_version__) is pb


def test_what_we_lack_is_numpys_unless_a_derivative_would_be_lost():
    for function in (
        np.sort_complex,
        np.spacing,
        lambda x: np.median(x, overwrite_input=False),
        lambda x: np.multiply(x, np.array(2, object)),
    ):
        np.testing.assert_array_equal(function(pb.asarray(X)), function(X))
        with pytest.raises(TypeError, match=r"pullback lacks .* would drop the derivative .*test_dispatch"):
            pb.grad(function)(X)


def test_numpy_arrays_are_written_in_place_only_with_known_values():
    target = alias = np.ones((2, 2))
    target -= pb.asarray(X)
    assert target is alias
    assert_same(alias, 1 - X)
    with pytest.raises(TypeError, match="cannot write a traced value"):
        pb.grad(lambda x: np.add(x, 1, out=alias).sum())(X)
    with pytest.raises(TypeError, match="cannot hold"):
        np.sqrt(X, out=pb.zeros((2, 2), int))


def test_other_libraries_get_their_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "ufunc"

        def __array_function__(self, *args):
            return "function"

    assert (np.add(pb.ones(2), Other()), np.stack([pb.ones(2), Other()])) == ("ufunc", "function")


@pb.jit
def residuals(x):
    return pb.stack([x[0] ** 2 - 4, x[1] - x[0]])


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "TNC", "trust-constr"])
def test_scipy_minimises_our_functions_as_they_are(method):
    objective = pb.jit(pb.value_and_grad(lambda x: (residuals(x) ** 2).sum()))
    best = scipy.optimize.minimize(objective, pb.ones(2), jac=True, method=method).x
    assert type(best) is np.ndarray
    np.testing.assert_allclose(best, [2, 2], atol=1e-3)


@pytest.mark.parametrize(("method", "loss"), [("trf", "huber"), ("dogbox", "linear"), ("lm", "linear")])
def test_scipy_solves_our_least_squares(method, loss):
    best = scipy.optimize.least_squares(residuals, [1.0, 1.0], pb.jacfwd(residuals), method=method, loss=loss).x
    np.testing.assert_allclose(best, [2, 2])


def test_matplotlib_draws_our_arrays():
    bars = Figure().subplots().bar(pb.arange(2), pb.asarray(X[0]))
    assert [bar.get_height() for bar in bars] == [2, 0.5]


def test_users_get_our_arrays_from_numpys_conversions():
    assert all(type(y) is pb.Array for y in (np.atleast_2d(pb.ones(2)), *np.broadcast_arrays(pb.ones(2), 1.0)))


def test_errors_name_the_users_line_and_not_a_librarys():
    with pytest.raises(TypeError, match=r"would drop the derivative .*test_dispatch"):
        pb.grad(scipy.special.logsumexp)(X)
    with pytest.raises(TypeError, match=r"must return a float scalar.*test_dispatch"):
        pb.minimize(pb.sin, X)


def test_a_traced_index_into_a_numpy_array_names_the_spelling_that_works():
    with pytest.raises(TypeError, match=r"pb\.asarray\(table\)\[i\]"):
        pb.jit(lambda i: X[i])(1)
    assert_same(pb.jit(lambda i: pb.asarray(X)[i])(1), X[1])
