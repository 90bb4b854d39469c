import numpy as np
import pytest
import scipy.optimize

import pullback as pb
from pullback.scipy import optimize

close = np.testing.assert_allclose


def cubic(x, a):
    return x**3 - a


CUBE_ROOTS = {
    "brentq": lambda a: optimize.brentq(cubic, 0, 5, (a,)),
    "bisect": lambda a: optimize.bisect(lambda x: cubic(x, a), 5, 0),
    "secant": lambda a: optimize.newton(cubic, 1, args=(a,)),
    "halley": lambda a: optimize.newton(cubic, 1, lambda x, a: 3 * x * x, (a,), fprime2=lambda x, a: 6 * x),
    "root_scalar": lambda a: optimize.root_scalar(cubic, (a,), x0=1).root,
    "fsolve": lambda a: optimize.fsolve(cubic, 1, a)[0],
    "lm": lambda a: optimize.root(lambda x: (cubic(x, a), 3 * x * x), 1, method="lm", jac=True).x[0],
    "fixed_point": lambda a: optimize.fixed_point(lambda x: pb.sqrt(a / x), 1),
}


@pytest.mark.parametrize("name", CUBE_ROOTS)
def test_a_root_and_its_derivatives(name):
    value, slope = pb.jvp(CUBE_ROOTS[name], 8.0, 1.0)
    close([value, slope, pb.grad(pb.grad(CUBE_ROOTS[name]))(8.0)], [2, 1 / 12, -1 / 144], rtol=1e-8)


def test_brentq_takes_scipys_steps():
    f = lambda x: np.exp(x) - 3 * x * x
    ours, theirs = (m.brentq(f, -2, 0.5, full_output=True)[1] for m in (optimize, scipy.optimize))
    assert (ours.function_calls, ours.iterations, ours.flag) == (theirs.function_calls, theirs.iterations, theirs.flag)
    close(ours.root, theirs.root, rtol=1e-14)


def test_a_lane_without_a_sign_change_raises_or_is_nan():
    lanes, a = pb.jit(pb.vmap(pb.value_and_grad(CUBE_ROOTS["brentq"]))), np.array([8.0, -1.0, 27.0])
    with pytest.raises(ValueError, match=r"different signs \(test_optimize_roots.py"):
        lanes(a)
    with pb.errstate(linalg="nan"):
        close(lanes(a), [[2, np.nan, 3], [1 / 12, np.nan, 1 / 27]])


@pytest.mark.parametrize(
    ("kind", "text", "call"),
    [
        (ValueError, "NaN", lambda: optimize.brentq(pb.log, -1, 2)),
        (RuntimeError, "converge", lambda: optimize.brentq(cubic, 0, 5, (8,), maxiter=2)),
        (RuntimeError, "zero", lambda: optimize.newton(lambda x: x * x + 1, 0, lambda x: 2 * x)),
        (RuntimeError, "converge", lambda: optimize.fixed_point(lambda x: x + 1, 0, maxiter=5, method="iteration")),
        (TypeError, "2 values for 1", lambda: optimize.fsolve(lambda x: [x[0], x[0]], 1)),
        (NotImplementedError, "krylov", lambda: optimize.root(pb.sin, 1, method="krylov")),
        (NotImplementedError, "`fatol`", lambda: optimize.root(pb.sin, 1, options={"fatol": 1e-3})),
    ],
)
def test_errors(kind, text, call):
    with pytest.raises(kind, match=text):
        call()


@pytest.mark.parametrize(
    "solve",
    [
        lambda a: optimize.brentq(lambda x: x + pb.sign(x - a), -3, 4),  # a jump
        lambda a: optimize.brentq(cubic, 0, 5, (a,), maxiter=2, disp=False),
        lambda a: optimize.root(lambda x: x * x + a, 1).x[0],
        lambda a: optimize.root(lambda x: a * x * x - 1, 0).x[0],  # stuck where `a` has no effect
        lambda a: optimize.root(lambda x: [x[0] + x[1] - a] * 2, [0, 0]).x[0],  # a line of roots
    ],
)
def test_what_is_no_simple_root_has_no_derivative(solve):
    assert np.isnan([pb.grad(solve)(0.5), pb.jvp(solve, 0.5, 1.0)[1]]).all()


def test_fsolve_warns_or_in_traced_code_is_nan():
    solve = lambda a: optimize.fsolve(lambda x: x * x - a, 1.0)[0]
    with pytest.warns(RuntimeWarning, match="no root"):
        solve(-1.0)
    close(pb.vmap(solve)(np.array([4.0, -1.0])), [2, np.nan])


def test_each_start_of_an_array_has_its_own_fate():
    solve = lambda a: optimize.newton(lambda x: x * x - a, np.ones(3), lambda x: 2 * x, full_output=True)
    a = np.array([4.0, -3.0, 9.0])
    with pytest.warns(RuntimeWarning):
        assert solve(a).converged.tolist() == [True, False, True]
    with pytest.warns(RuntimeWarning):
        close(pb.grad(lambda a: solve(a).root.sum())(a), [1 / 4, np.nan, 1 / 6])


def test_complex_and_single_precision_roots():
    close(pb.jvp(lambda a: optimize.newton(lambda z: z * z + a, 1 + 1j), 4.0, 1.0), [2j, 0.25j], atol=1e-10)
    one, eight = np.float32(1), np.float32(8)
    for x in optimize.brentq(cubic, one, eight, (eight,)), optimize.fsolve(cubic, one, eight)[0]:
        assert x.dtype == np.float32
        close(x, 2, rtol=1e-6)


@pytest.mark.parametrize("n", [3, 9])
def test_a_system_with_equations_of_very_different_scales(n):
    matrix = np.random.default_rng(0).normal(size=(n, n)) + 3 * np.eye(n)
    solve = lambda b: optimize.root(lambda x: np.geomspace(1, 1e-10, n) * (matrix @ x - b), np.ones(n)).x
    close(pb.jacrev(solve)(np.arange(n) + 1.0), np.linalg.inv(matrix), atol=1e-10)


def test_a_large_fixed_point_is_differentiated_without_its_jacobian():
    solve = lambda b: optimize.fixed_point(lambda x: b + 0.5 * pb.roll(x, 1), np.ones(1001), method="iteration")[3]
    close(pb.grad(solve)(np.ones(1001))[:5], [1 / 8, 1 / 4, 1 / 2, 1, 0], atol=1e-9)


def test_a_function_without_a_derivative_still_has_a_root():
    close(optimize.brentq(lambda x: pb.pure_callback(np.cos, x, x), 1, 2), np.pi / 2)
