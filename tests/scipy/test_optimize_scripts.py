"""Programs written for SciPy's own solvers."""

import math

import numpy as np
import pytest
from scipy.optimize import Bounds, brentq, curve_fit, fsolve, least_squares, minimize, root_scalar, rosen, rosen_der

import pullback as pb

T = np.linspace(0, 3, 8)
Y = 3 * np.exp(-0.8 * T) + 0.1 * np.cos(7 * T)


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def bracketed(a):
    return brentq(lambda x: x - math.sin(x) / a - 1 if x > 0 else -1.0, 0, np.pi)


def system(a):
    def equations(v):
        out = np.zeros(2)
        out[0], out[1] = v @ v - a, v[0] - a * v[1]
        return out

    x, _, status, message = fsolve(equations, (1, 1), full_output=True)
    if status != 1:
        raise RuntimeError(message)
    return x[0]


def standard_error(a):
    return np.sqrt(np.diag(curve_fit(decay, T, Y + a * T / 10)[1]))[1]


def bounded(a):
    result = minimize(rosen, [0, 0], jac=rosen_der, bounds=Bounds(-1, [a / 4, 1]), tol=1e-12)
    return result.fun if result.success else 0.0


def left_to_scipy(a):
    return a * minimize(lambda x: (x[0] - 3) ** 2, [0.0], method="Nelder-Mead").x[0]


@pytest.mark.parametrize("program", [bracketed, system, standard_error, bounded, left_to_scipy])
def test_a_script_has_scipys_value_and_its_slope(program):
    expected = program(2.0), (program(2.001) - program(1.999)) / 0.002
    np.testing.assert_allclose(pb.jit(pb.value_and_grad(pb.script(program)))(2.0), expected, rtol=1e-3)


def test_a_result_leaves_a_script_whole():
    result = pb.script(lambda a: least_squares(lambda x: x - a, 0.0))(2.0)
    assert "gtol" in result.message


def test_a_method_that_we_lack_is_refused_for_a_traced_function():
    with pytest.raises(NotImplementedError, match="Nelder-Mead"):
        pb.grad(pb.script(lambda a: minimize(lambda x: (x[0] - a) ** 2, [0.0], method="Nelder-Mead").x[0]))(2.0)


def test_a_message_decides_nothing_in_traced_code():
    with pytest.raises(TypeError, match="`converged`"):
        pb.script(lambda a: root_scalar(lambda x: x - a, bracket=(0, 3)).flag == "converged")(np.array(2.0))


def test_outside_a_script_the_errors_give_the_remedy():
    with pytest.raises(TypeError, match=r"pb\.scipy\.optimize\.curve_fit"):
        pb.grad(standard_error)(2.0)
    with pytest.raises(TypeError, match=r"pb\.script"):
        pb.scipy.optimize.fsolve(lambda x: np.array([x[0] - 1]), [0.0])


def test_options_that_are_switched_off():
    assert pb.scipy.optimize.minimize(pb.scipy.optimize.rosen, [0, 0], options={"disp": False}).success
