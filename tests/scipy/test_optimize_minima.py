import numpy as np
import pytest

import pullback as pb
from pullback.scipy import optimize

close = np.testing.assert_allclose


def bowl(x, a):
    """Least at `log(a)`."""
    return pb.sum(pb.exp(x) - a * x)


def rosenbrock(x):
    return pb.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


MINIMA = {
    "BFGS": lambda a: optimize.minimize(bowl, 0, (a,), tol=1e-10),
    "L-BFGS-B": lambda a: optimize.minimize(lambda x: (bowl(x, a), pb.exp(x) - a), 0, jac=True, bounds=[(None, 5)]),
    "brent": lambda a: optimize.minimize_scalar(bowl, args=(a,)),
    "golden": lambda a: optimize.minimize_scalar(bowl, (-1, 0, 4), args=(a,), method="golden"),
    "bounded": lambda a: optimize.minimize_scalar(bowl, bounds=(0, 3), args=(a,)),
}


@pytest.mark.parametrize("name", MINIMA)
def test_a_minimum_its_value_and_their_derivatives(name):
    def both(a):
        result = MINIMA[name](a)
        return pb.stack([result.x.sum(), result.fun])

    close(both(2.0), [np.log(2), 2 - 2 * np.log(2)], rtol=1e-5)
    close(pb.jvp(pb.jacrev(both), 2.0, 1.0), [[0.5, -np.log(2)], [-0.25, -0.5]], rtol=1e-4)


def test_a_bound_that_holds_the_minimum_moves_it():
    def least(upper):
        result = optimize.minimize(rosenbrock, [-1.2, 1], bounds=[(None, upper), (-1, None)], tol=1e-12)
        scalar = optimize.minimize_scalar(bowl, bounds=(0, upper), args=(2,))
        return pb.stack([*result.x, result.fun, scalar.x, scalar.fun])

    value, slope = pb.jvp(least, 0.5, 1.0)
    close(value, [0.5, 0.25, 0.25, 0.5, np.exp(0.5) - 1], rtol=1e-6)
    close(slope, [1, 1, -1, 1, np.exp(0.5) - 2], rtol=1e-6)


def test_compiled_lanes_have_their_own_status():
    def least(a):
        result = optimize.minimize(lambda x: pb.sum(x * x - pb.sqrt(a) * x), np.zeros(2, np.float32))
        return result.fun, result

    slopes, results = pb.jit(pb.vmap(pb.grad(least, has_aux=True)))(np.array([4, -1], np.float32))
    assert (results.status.tolist(), results.x.dtype, len(results.message)) == ([0, 3], np.float32, 2)
    close(slopes, [-0.5, np.nan], rtol=1e-5)


def test_the_estimate_of_the_inverse_hessian_has_no_derivative():
    close(MINIMA["L-BFGS-B"](2.0).hess_inv.todense(), [[0.5]], rtol=1e-2)
    assert np.isnan(pb.grad(lambda a: MINIMA["BFGS"](a).hess_inv[0, 0])(2.0))


@pytest.mark.parametrize(
    "solve",
    [
        lambda f: optimize.minimize_scalar(f),
        lambda f: optimize.minimize_scalar(f, bounds=(-3, 3)),
        lambda f: optimize.minimize(f, [0.3], method="L-BFGS-B"),
    ],
)
def test_a_minimum_on_a_kink_has_no_derivative(solve):
    def both(a):
        result = solve(lambda x: pb.sum(abs(x - a) + 0.1 * x * x))
        return pb.stack([result.x.sum(), result.fun])

    value, slope = pb.jvp(both, 1.0, 1.0)
    close(value, [1, 0.1], atol=1e-4)
    assert np.isnan([slope, pb.jacrev(both)(1.0)]).all()


def test_the_value_has_a_derivative_where_an_unknown_runs_off():
    least = lambda a: optimize.minimize(lambda x: pb.exp(-x[0]) + bowl(x[1], a), [0.0, 0.0]).fun
    close(pb.grad(least)(2.0), -np.log(2), rtol=1e-4)


def test_a_search_turns_away_from_nan():
    close(optimize.minimize(lambda x: pb.sum(100 * x - pb.log(x)), [0.5]).x, [0.01], rtol=1e-5)


def test_no_minimum_is_no_success():
    assert not optimize.minimize(lambda x: -x[0], [0.0], options={"maxiter": 3}).success
    assert not optimize.minimize_scalar(lambda x: 1 + 0 * x).success


@pytest.mark.parametrize(
    "arguments", [{"method": "SLSQP"}, {"constraints": [{}]}, {"callback": print}, {"options": {"disp": True}}]
)
def test_what_is_lacking_is_refused_by_name(arguments):
    with pytest.raises(NotImplementedError, match=r"`(method|constraints|callback|disp)`"):
        optimize.minimize(rosenbrock, [0, 0], **arguments)
