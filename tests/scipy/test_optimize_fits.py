import numpy as np
import pytest
import scipy.optimize

import pullback as pb
from pullback.scipy import optimize
from pullback.scipy.optimize import trust_region

close = np.testing.assert_allclose
T = np.linspace(0, 3, 12)
NOISE, DIRECTION = np.random.default_rng(0).normal(size=(2, 12))
Y = 3 * np.exp(-0.8 * T) + 0.3 * NOISE
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def decay_jacobian(t, size, rate):
    return np.stack([np.exp(-rate * t), -t * decay(t, size, rate)], 1)


def flat(results):
    return np.concatenate([np.ravel(x) for x in results])


def central(f, h=1e-3):
    return (8 * (f(h) - f(-h)) - f(2 * h) + f(-2 * h)) / (12 * h)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda s: {},
        lambda s: {"sigma": 1 + T + s * T**2, "absolute_sigma": True},
        lambda s: {"sigma": np.eye(12) + (0.3 + s) * np.exp(-abs(T - T[:, None]))},
        lambda s: {"bounds": (0, [9, 0.6 + s])},
        lambda s: {"method": "trf", "loss": "soft_l1", "f_scale": 0.3 + s},
    ],
)
def test_a_fit_and_its_covariance_move_as_scipys_do(arguments):
    """The residuals are large, so the Gauss-Newton matrix would give other derivatives."""

    def fit(module, s, **more):
        return flat(module.curve_fit(decay, T, Y + s * DIRECTION, [2, 0.5], **arguments(s), **TIGHT, **more))

    theirs = lambda s: fit(scipy.optimize, s, jac=decay_jacobian)
    value, slope = pb.jvp(lambda s: fit(optimize, s), 0.0, 1.0)
    close(value, theirs(0.0), rtol=1e-6)
    close(slope, central(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", ["huber", "cauchy", "arctan"])
def test_the_fields_of_a_robust_fit(loss):
    def fit(module, s):
        jac = lambda p, y: decay_jacobian(T, *p)
        residuals = lambda p, y: decay(T, *p) - y
        r = module.least_squares(residuals, [3, 1], jac, loss=loss, f_scale=0.5, args=(Y + s * DIRECTION,), **TIGHT)
        return flat([r.x, r.cost, r.fun, r.jac])

    value, pull = pb.vjp(lambda s: fit(optimize, s), 0.0)
    close(value, fit(scipy.optimize, 0.0), atol=1e-6)
    close(pull(np.ones(value.shape))[0], central(lambda s: fit(scipy.optimize, s)).sum(), rtol=1e-3)


def test_second_derivatives():
    least = lambda a: optimize.least_squares(lambda x: [x[0] - 1, a * x[0]], 0.0)  # at 1 / (1 + a * a)
    close(pb.hessian(lambda a: pb.stack([least(a).x[0], least(a).cost]))(1.0), [0.5, -0.25])


def test_compiled_lanes_fail_alone():
    fit = lambda y: optimize.curve_fit(decay, T, y, full_output=True)
    data = np.stack([Y, Y * np.nan, 2 * Y])
    with pytest.raises(ValueError, match="NaN"):
        pb.vmap(lambda y: fit(y)[0])(data)
    with pb.errstate(linalg="nan"):
        rates, slopes = pb.jit(pb.vmap(pb.value_and_grad(lambda y: fit(y)[0][1])))(data)
    close(rates, scipy.optimize.curve_fit(decay, T, Y)[0][1] * np.array([1, np.nan, 1]), rtol=1e-5)
    assert np.isnan(slopes[1]).all()
    close(slopes[0], 2 * slopes[2], rtol=1e-3)


def test_an_unfinished_fit_has_no_derivative():
    fit = lambda y: optimize.least_squares(lambda p: decay(T, *p) - y, [1, 3], max_nfev=2)
    assert (fit(Y).status, fit(Y)["success"], "nit" in fit(Y)) == (0, False, False)
    assert np.isnan(pb.grad(lambda y: fit(y).x[0])(Y)).all()
    assert np.isnan(pb.grad(lambda y: fit(y).cost)(Y)).all()


def test_parameters_that_the_data_do_not_determine():
    with pytest.warns(scipy.optimize.OptimizeWarning):
        best, spread = optimize.curve_fit(lambda t, a, b: (a + b) * t, T, Y)
    close(best.sum(), T @ Y / (T @ T))
    assert np.isinf(spread).all()
    fit = lambda y: optimize.least_squares(lambda p: p.sum() * T - y, [1, 1])
    assert np.isnan(pb.grad(lambda y: fit(y).x[0])(Y)[1:]).all()
    close(pb.grad(lambda y: fit(y).cost)(Y), Y - T * (T @ Y) / (T @ T))


def test_omitted_points():
    y, arguments = np.where(T[3] == T, np.nan, Y), {"sigma": np.eye(12) + 0.2, "nan_policy": "omit"}
    close(*(flat(m.curve_fit(decay, T, y, **arguments)) for m in (optimize, scipy.optimize)), rtol=1e-4)


@pytest.mark.parametrize(
    ("residuals", "start", "expected"),
    [
        (lambda x: [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2], [1, 1], [1e6, 2e-6]),  # Brown's badly scaled function
        (lambda x: pb.log(x) + 5, [30], [np.exp(-5)]),  # whose first step finds a NaN
        (lambda x: pb.concatenate([10 * (x[1:] - x[:-1] ** 2), 1 - x]), np.zeros(8), np.ones(8)),
    ],
)
def test_hard_problems(residuals, start, expected):
    close(optimize.least_squares(residuals, start, method="lm").x, expected, rtol=1e-7)


def test_a_model_with_a_loop_and_only_a_reverse_rule():
    exp = pb.custom_vjp(lambda x: pb.pure_callback(np.exp, x, x))
    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, ct: (pb.pure_callback(np.multiply, y, y, ct),))
    model = lambda t, size, rate: pb.fori_loop(0, 2, lambda _, y: y * exp(-rate * t / 2), size + 0 * t)
    close(optimize.curve_fit(model, T, Y)[0], scipy.optimize.curve_fit(decay, T, Y)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        (RuntimeError, r"Optimal parameters not found.*test_optimize_fits.py", {"maxfev": 2}),
        (ValueError, "outside the bounds", {"p0": [1, 1], "bounds": (2, 3)}),
        (ValueError, "less than its upper", {"bounds": (3, 2)}),
        (ValueError, "list of one bound", {"bounds": ([0], [3, 4])}),
        (ValueError, "positive definite", {"sigma": -np.eye(12)}),
        (ValueError, "sigma has the shape", {"sigma": [1, 2]}),
        (ValueError, "no bounds", {"bounds": (0, 9), "method": "lm"}),
        (NotImplementedError, "`verbose`", {"method": "trf", "verbose": 2}),
    ],
)
def test_errors(kind, text, arguments):
    with pytest.raises(kind, match=text):
        optimize.curve_fit(decay, T, Y, **arguments)


def test_many_fits_and_their_derivatives_in_one_call():
    sizes = np.linspace(1, 2, 301)
    fit = lambda size: optimize.curve_fit(decay, T, size * Y, **TIGHT)[0][0]
    expected = scipy.optimize.curve_fit(decay, T, Y, jac=decay_jacobian, **TIGHT)[0][0]
    close(pb.jit(pb.vmap(pb.value_and_grad(fit)))(sizes), [expected * sizes, expected + 0 * sizes], rtol=1e-7)


def test_leastsq():
    fit = lambda module: module.leastsq(lambda p, y: decay(T, *p) - y, [1, 1], args=(Y,), full_output=True)
    close(flat(fit(optimize)[:2]), flat(fit(scipy.optimize)[:2]), rtol=1e-3)
    assert fit(optimize)[4] in (1, 2, 3, 4)


def test_a_search_is_traced_once_for_any_data(monkeypatch):
    search, traces = trust_region.search, []
    monkeypatch.setattr(trust_region, "search", lambda *args: traces.append(1) or search(*args))
    data = np.array([1.0, 2.0, 6.0])
    residuals = lambda x, scale, power: scale * x**power - data
    for scale, power in (3.0, 1), (5.0, 1), (7.0, 1), (7.0, 3):
        data += 1
        found = pb.scipy.optimize.least_squares(residuals, 1.0, args=(scale, power)).x
        np.testing.assert_allclose(found, (data.mean() / scale) ** (1 / power), rtol=1e-6)
    assert len(traces) == 2
