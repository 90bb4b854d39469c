"""`pb.minimize` on problems whose minima are known."""

import numpy as np
import pytest
import scipy.optimize

import pullback as pb


def rosenbrock(p, steepness=100):
    x = pb.concatenate([p["rest"].ravel(), p["last"][None]])
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


START = {"rest": np.array([[0.9], [0.8]]), "last": 1}


@pytest.mark.parametrize(
    "method", [None, "L-BFGS-B", "TNC", "Newton-CG", "trust-ncg", "trust-constr", "trust-exact", "Nelder-Mead"]
)
def test_each_kind_of_method(method):
    seen = []
    result = pb.minimize(rosenbrock, START, (10,), method, tol=1e-9, callback=seen.append)
    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.x["last"].shape == seen[0]["last"].shape == ()
    np.testing.assert_allclose(result.x["rest"], np.ones((2, 1)), atol=1e-4, strict=True)
    assert (result.get("nhev", 0) > 0) == (method in ("Newton-CG", "trust-ncg", "trust-constr", "trust-exact"))


def test_bounds_follow_the_nesting():
    distance = lambda p: ((p["a"] - 5) ** 2).sum() + (p["b"] + 5) ** 2 + (p["c"] - 1) ** 2
    bounds = {"a": (None, np.array([1, 2])), "b": (-3, 0), "c": None}
    x = pb.minimize(distance, {"a": np.zeros(2, np.float32), "b": 0.0, "c": 0.0}, bounds=bounds).x
    assert x["a"].dtype == np.float32
    np.testing.assert_allclose([*x["a"], x["b"], x["c"]], [1, 2, -3, 1], atol=1e-4)
    with pytest.raises(ValueError, match=r"bounds do not fit x0 \(test_fitting"):
        pb.minimize(distance, x, bounds={"a": None})


def test_scipys_own_spellings():
    result = pb.minimize(lambda x, goal: ((x - goal) ** 2).sum(), [0, 0], 3.0, bounds=[(0, 1), (None, None)])
    np.testing.assert_allclose(result.x, [1, 3], atol=1e-6)


def test_constraints_get_derivatives_too():
    circle = {"type": "eq", "fun": lambda p, r: p[0] ** 2 + p[1] ** 2 - r**2, "args": (5,)}
    result = pb.minimize(lambda p: -3 * p[0] - 4 * p[1], (1.0, 1.0), constraints=circle, tol=1e-12)
    assert type(result.x) is tuple
    np.testing.assert_allclose(result.x, [3, 4], atol=1e-5)


def test_python_branches_need_no_compiling():
    assert pb.minimize(lambda x: (x - 2) ** 2 if x > 0 else 4 - 4 * x, -1.0, jit=False).x.item() == pytest.approx(2)
