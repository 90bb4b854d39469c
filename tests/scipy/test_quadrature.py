"""Integrals and their derivatives, against closed forms and SciPy's rules for samples."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
from scipy.special import ellipk, gamma, polygamma, psi

import pullback as pb
from pullback.scipy import integrate
from pullback.scipy.integrate import dblquad, fixed_quad, quad


def area(*args, **kwargs):
    return quad(*args, **kwargs)[0]


def euler(p):
    return area(lambda x, p: x ** (p - 1) * pb.exp(-x), 0, np.inf, args=p)


def close(found, expected, tol=1.5e-8):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tol, atol=tol)


@pytest.mark.parametrize(
    ("f", "a", "b", "exact"),
    [
        (lambda x: 2, 1, 0, -2),
        (lambda x: pb.sin(100 * x), 0, 1, (1 - np.cos(100)) / 100),
        (pb.log, 0, 1, -1),
        (pb.log, 0, 0, 0),
        (lambda x: pb.log(x) / pb.sqrt(x), 0, 1, -4),
        (lambda x: (1 - x) ** -0.9, 0, 1, 10),
        (lambda x: (1 - x * x) ** -0.5, -1, 1, np.pi),
        (lambda x: x**-1.1, 1, np.inf, 10),
        (lambda x: pb.exp(-x * x), -np.inf, np.inf, np.pi**0.5),
        (pb.exp, 0, -np.inf, -1),
        (lambda x: x < 0.5005, 0, 1, 0.5005),  # between the end of a panel and its first node
    ],
)
def test_value_and_error(f, a, b, exact):
    value, error = quad(f, a, b)
    assert abs(value - exact) <= 10 * error <= 1.5e-7 * max(abs(exact), 1)


def quarter_period(swing):
    return 2**0.5 * ellipk(np.sin(swing / 2) ** 2)


@pytest.mark.parametrize(
    ("f", "at", "slope"),
    [
        (euler, 0.5, gamma(0.5) * psi(0.5)),
        (lambda p: area(lambda x: p * pb.sin(60 * x), 0, 1), 0.0, (1 - np.cos(60)) / 60),
        (lambda p: 1e20 * area(lambda x: 1e-20 * p * pb.sin(60 * x), 0, 1, epsabs=0), 0.0, (1 - np.cos(60)) / 60),
        (lambda p: area(lambda x: pb.where(x < p, p - x, x - p), 0, 1), 0.3, -0.4),
        (lambda p: area(lambda x: pb.where(x < 2 * p, x, 0), 0, 1, points=[2 * p, 7]), 0.3, 1.2),
        (lambda p: area(lambda x: x**-0.5, 0, p), 4.0, 0.5),
        (lambda p: area(pb.cos, p, 0), 0.0, -1),
        (lambda p: area(lambda x: pb.exp(-x), p, np.inf), 1.0, -np.exp(-1)),
        (
            lambda p: area(lambda x: (pb.cos(x) - pb.cos(p)) ** -0.5, 0, p),
            1.0,
            (quarter_period(1 + 1e-5) - quarter_period(1 - 1e-5)) / 2e-5,
        ),
        (lambda p: dblquad(lambda y, x, p: p * x * y, 0, p, 0, lambda x: x, (p,))[0], 2.0, 10),
        (lambda p: area(lambda x: pb.exp(1j * p * x), 0, 1, complex_func=True).imag, 0.0, 0.5),
        (lambda p: fixed_quad(lambda x: p * x**9, 0, p)[0], 1.0, 1.1),
    ],
)
def test_derivative_in_both_modes(f, at, slope):
    close(pb.grad(f)(at), slope)
    close(pb.jacfwd(f)(at), slope)


def test_a_tiny_tangent_is_as_accurate():
    tangent = pb.jvp(lambda p: area(lambda x: p * pb.sin(60 * x), 0, 1), (0.0,), (1e-20,))[1]
    close(tangent * 1e20, (1 - np.cos(60)) / 60)


def test_second_derivatives():
    close(pb.hessian(euler)(2.5), gamma(2.5) * (psi(2.5) ** 2 + polygamma(1, 2.5)))
    close(pb.grad(pb.grad(lambda p: area(lambda x: abs(x - p), 0, 1, points=[p])))(0.3), 2)


def test_lanes_tape_and_float32():
    powers = np.array([0.5, 1.0, 3.0])
    close(pb.grad(lambda p: pb.vmap(euler)(p).sum())(powers), gamma(powers) * psi(powers))
    close(pb.grad(lambda r: pb.vmap(lambda b: area(lambda x: r * x, 0, b))(powers).sum())(1.0), sum(powers**2) / 2)
    assert euler(np.float32(3)).dtype == np.float32
    close(pb.grad(euler)(np.float32(3)), 2 * psi(3), 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda p: area(lambda x: pb.where(x < p, x, 0), 0, 1),
        lambda p: area(lambda x: pb.where(x < p, x, 0), 0, 1, points=[0.5]),
        lambda p: area(lambda x: x + 1e-3 * pb.floor(x + 0.7), 0, p),
        pb.grad(lambda p: area(lambda x: abs(x - p), 0, 1)),
    ],
)
def test_a_jump_that_moves_is_refused(f):
    with pytest.raises(ValueError, match=r"jump.*test_quadrature"):
        pb.grad(f)(0.5)


@pytest.mark.parametrize(
    "derivative",
    [
        pb.jacfwd(lambda p: area(lambda x: pb.where(x < p, x, 3), 0, 1)),
        pb.hessian(lambda p: area(lambda x: pb.maximum(x - p, 0), 0, 1)),
    ],
)
def test_forward_mode_refuses_a_jump_that_is_all_that_moves(derivative):
    with pytest.raises(ValueError, match="jump"):
        derivative(0.5)


def test_compiled_code_warns_of_divergence():
    both = pb.jit(pb.value_and_grad(euler))
    close(pb.stack(both(2.0)), [1, psi(2)])
    with pytest.warns(scipy.integrate.IntegrationWarning, match="subdivisions"):
        both(-0.5)


def test_refusals():
    with pytest.raises(NotImplementedError, match="weight"):
        quad(pb.exp, 0, 1, weight="sin", wvar=1)
    with pytest.raises(TypeError, match="one number"):
        quad(lambda x: x * np.ones(2), 0, 1)
    with pytest.raises(ValueError, match="shape"):
        integrate.simpson([1, 2, 3], [1, 2])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8])
@pytest.mark.parametrize("name", ["simpson", "cumulative_trapezoid"])
def test_rules_for_samples(name, count):
    y = np.cos(np.arange(2.0 * count)).reshape(count, 2)
    x = np.cumsum(y + 1.2, 0)
    for given in ({"dx": 0.5}, {"x": x}, {"x": x[::-1, 0]}):
        close(getattr(integrate, name)(y, axis=0, **given), getattr(scipy.integrate, name)(y, axis=0, **given), 1e-13)


def test_simpson_across_a_jump():
    close(integrate.simpson([1, 3, 5], x=[0, 0, 2]), 8)


def test_a_script_integrates_scipys_spline_and_a_function_of_math():
    parabola = scipy.interpolate.CubicSpline([0, 1, 2], [0, 1, 4])

    def f(b):
        return scipy.integrate.quad(parabola, 0, b)[0] + scipy.integrate.quad(math.exp, -np.inf, b)[0]

    close(pb.script(f)(1.5), 1.5**3 / 3 + np.exp(1.5))
    with pytest.raises(TypeError, match=r"pb\.scipy\.integrate\.quad"):
        pb.grad(f)(1.5)
