import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose

import pullback as pb
from pullback.compiler.rewrite.entries import list_entries
from pullback.compiler.rewrite.simplify import simplify
from pullback.jitted.function import traced_program
from pullback.scipy.integrate import odeint, solve_ivp
from pullback.scipy.integrate.values import nan_slope
from pullback.transforms.control_flow.stacks import add_entries

TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def square(t, y, k):
    """From 1, the solution is 1 / (1 + k t)."""
    return -k * y * y


def squared(k, method="RK45", **options):
    return solve_ivp(square, (0, 2), [1.0], method, args=(pb.asarray(k),), **TIGHT, **options)


def final(k):
    return squared(k).y[0, -1]


def test_the_result_is_scipys():
    ours, theirs = squared(0.5), scipy.integrate.solve_ivp(square, (0, 2), [1.0], args=(0.5,), **TIGHT)
    assert set(ours) == set(theirs)
    assert_allclose(ours.t, theirs.t, rtol=1e-6)
    assert_allclose(ours.y, theirs.y, rtol=1e-6)
    for name in ("status", "success", "message", "nfev", "njev", "sol", "t_events"):
        assert ours[name] == theirs[name]


@pytest.mark.parametrize("method", ["RK23", "DOP853", "Radau", "BDF"])
def test_each_method_between_its_steps(method):
    times = np.linspace(0, 2, 7)
    y, dy = pb.jvp(lambda k: squared(k, method, t_eval=times).y[0], (0.5,), (1.0,))
    assert_allclose(y, 1 / (1 + 0.5 * times), rtol=2e-7)
    assert_allclose(dy, -times / (1 + 0.5 * times) ** 2, rtol=2e-7)


def test_derivatives_by_the_start_and_the_times_of_a_solve_backwards():
    def solved(x):
        run = solve_ivp(lambda t, y: t * y, (x[0], x[1]), x[2:3], dense_output=True, **TIGHT)
        return run.y[0, -1] + run.sol(x[3])[0]

    exact = lambda x: x[2] * (pb.exp((x[1] ** 2 - x[0] ** 2) / 2) + pb.exp((x[3] ** 2 - x[0] ** 2) / 2))
    x = np.array([1.5, 0.2, 2.0, 0.7])
    assert_allclose(pb.grad(solved)(x), pb.grad(exact)(x), rtol=1e-6)


def test_compiled_code_reads_the_steps_and_the_events_at_any_position():
    def summary(k):
        events = [lambda t, y: y[0], lambda t, y: y[0] - 5]  # the second never happens
        run = solve_ivp(lambda t, y: [y[1], -k * k * y[0]], (0, 5), [1.0, 0.0], events=events, **TIGHT)
        gaps = [pb.diff(times).sum() for times in run.t_events]
        return pb.diff(run.y[0]).sum() + gaps[0] + gaps[1] + run.t_events[1].sum()

    exact = [np.cos(5) - 1 + np.pi, -5 * np.sin(5) - np.pi]  # of cos(5 k) - 1 + pi / k
    assert_allclose(pb.jit(pb.value_and_grad(summary))(1.0), exact, rtol=1e-6)


def test_the_way_back_through_a_loop_over_the_steps_fills_no_stack_on_each_trip():
    @pb.script
    def total(k):
        run = scipy.integrate.solve_ivp(lambda t, y: k, (0, 2), [0.0], "RK23", first_step=0.25, max_step=0.25)
        found = 0.0
        for i in range(1, len(run.t)):
            found += run.y[0, i] + run.y[0, i - 1]
            if run.t[i] > 1.6:
                found += run.y[0, i] ** 2
        return found

    assert_allclose(pb.jit(pb.grad(total))(3.0), 16 + 6 * (1.75**2 + 4))
    program = list_entries(simplify(traced_program(pb.grad(total), [3.0], {})))
    assert all(op in program.ops for op in program.walk() if op.primitive is add_entries)


def test_a_compiled_second_derivative_with_no_bound_on_the_steps():
    assert_allclose(pb.jit(pb.grad(pb.grad(final)))(0.5), 1.0, rtol=1e-7)


def test_a_lane_that_fails_spoils_only_its_own_gradient():
    assert_allclose(pb.jit(pb.vmap(pb.grad(final)))(np.array([0.5, -1.0, 2.0])), [-0.5, np.nan, -0.08], rtol=1e-7)


def test_a_solution_that_blows_up():
    run = squared(-1.0, t_eval=[0.5, 1.5])
    assert (run.status, run.success) == (-1, False)
    assert "step size" in run.message
    assert_allclose(run.y, [[2.0]], rtol=1e-7)
    assert np.isnan(pb.grad(final)(-1.0))
    assert np.isnan(pb.jvp(final, (-1.0,), (1.0,))[1])
    assert np.isnan(pb.grad(lambda k: squared(k, t_eval=[1.5]).y.sum())(-1.0))


def test_a_state_at_rest_whose_sensitivity_moves():
    rest = lambda p: solve_ivp(lambda t, y: [y[1], p - 25 * y[0]], (0, 10), [0.0, 0.0], **TIGHT).y[0, -1]
    assert_allclose(pb.grad(rest)(0.0), (1 - np.cos(50)) / 25, atol=1e-8)


def test_checkpoints_change_no_gradient():
    assert_allclose(pb.grad(lambda k: squared(k, t_eval=[1.0, 2.0], checkpoints=2).y.sum())(0.5), -17 / 18, rtol=1e-7)


def test_a_stiff_system_with_a_band_takes_few_steps():
    size, times = 40, np.array([0.0, 0.05, 0.2])
    laplacian = (np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size)) * 1e4
    start = np.sin(np.linspace(0, 3, size))

    def heat(y, t, k):
        padded = pb.pad(y, 1)
        return k * 1e4 * (padded[2:] - 2 * y + padded[:-2])

    def loss(k):
        y, report = odeint(heat, start, times, (k,), full_output=True, rtol=1e-6, atol=1e-9)
        return y[-1].sum(), report["nst"][-1]

    gradient, steps = pb.grad(loss, has_aux=True)(0.5)
    assert_allclose(gradient, (0.2 * laplacian @ scipy.linalg.expm(0.1 * laplacian) @ start).sum(), rtol=1e-5)
    assert steps < 200  # an explicit method needs over a thousand


def test_a_complex_state():
    run = solve_ivp(lambda t, y: 1j * y, (0, 1), [1 + 1j], t_eval=[1.0], **TIGHT)
    assert_allclose(run.y, [[(1 + 1j) * np.exp(1j)]], rtol=1e-7)


def test_thresholds_that_coincide_each_have_their_derivative():
    def end(x):
        rates = lambda t, y: pb.where(y < x[:2], 1.0, 3.0) + pb.where(t < x[2], 0.0, 1.0)
        return solve_ivp(rates, (0, 2), np.zeros(2), **TIGHT).y[:, -1] @ np.array([1.0, 10.0])

    assert_allclose(pb.grad(end)(np.array([1.0, 1.0, 1.5])), [-2, -20, -11], rtol=1e-6)


def test_the_second_derivative_across_a_kink():
    end = lambda k: solve_ivp(lambda t, y: pb.maximum(t - k, 0), (0, 2), [0.0], "RK23", **TIGHT).y[0, -1]
    assert_allclose(pb.jacfwd(pb.jacfwd(end))(0.7), 1.0, rtol=1e-6)  # of (2 - k) ** 2 / 2


def slope(f):
    return lambda x: pb.jvp(f, (x,), (1.0,))[1]


def integral(rates, size=1):
    """From 0 to 2, as a function of `k`."""
    return lambda k: solve_ivp(lambda t, y: rates(t, k), (0, 2), np.zeros(size), "RK23", **TIGHT).y[:, -1]


def test_the_kink_of_the_root_of_a_square():
    def roots(t, k):
        u = t - k
        looped, twice = pb.fori_loop(0, 2, lambda _, x: (x**2) ** 0.5, u), pb.sqrt((t - k) * (t - k))
        return [looped, twice, pb.sqrt(4 * u * u) / 2, pb.linalg.norm(u[None]), pb.hypot(u, 0.0)]

    assert_allclose(slope(slope(integral(roots, 5)))(0.7), 2.0, rtol=1e-6)  # of (k ** 2 + (2 - k) ** 2) / 2


def test_the_second_derivative_across_a_change_of_order():
    def end(k):
        def ramps(t, y):
            x = pb.stack([y[0], y[1], k])  # two of them always tie
            return [1.0, 1.0, x.max(), -(-x).min(), pb.sort(x)[2]]

        return solve_ivp(ramps, (0, 2), np.zeros(5), "RK23", **TIGHT).y[2:, -1]

    assert_allclose(slope(slope(end))(0.7), 1.0, rtol=1e-6)  # of 2 + k ** 2 / 2


def test_a_kink_whose_place_is_not_known_has_only_a_first_derivative():
    def ramp(t, k):
        x = pb.stack([0 * t, t - k])
        return x[pb.argmax(x)]

    assert_allclose(pb.jvp(slope(integral(ramp)), (0.7,), (1.0,)), [[-1.3], [np.nan]], rtol=1e-6)


def test_the_jump_at_a_branch_cut():
    angles = lambda t, k: [pb.arctan2(k - t, -1.0), pb.log(1j * (k - t) - 1).imag]
    assert_allclose(slope(integral(angles, 2))(0.7), np.arctan2(0.7, -1) - np.arctan2(-1.3, -1), rtol=1e-6)


@pytest.mark.parametrize("first", [1, 2, 3, 5])
def test_orders_that_a_switch_cannot_give_are_nan(first):
    """A whole solve of the fifth order takes too long to compile."""
    f = lambda x: pb.Array(nan_slope(x._read(), np.True_, first))
    for order in range(1, min(first + 1, 5) + 1):
        f = slope(f)
        assert_allclose(f(0.3), np.nan if order >= first else 0)


def test_mxstep_limits_the_steps_between_two_times():
    times = np.array([0.0, 1.0, 2.0, 12.0])
    wave = lambda most: odeint(lambda y, t: [y[1], -y[0]], [0.0, 1.0], times, mxstep=most, full_output=True)
    needed = int(np.diff(wave(10**6)[1]["nst"]).max())
    assert_allclose(wave(needed)[0][:, 0], np.sin(times), atol=1e-6)
    with pytest.warns(scipy.integrate.ODEintWarning, match="mxstep"):
        assert_allclose(wave(needed - 1)[0][:, 0], [*np.sin(times[:3]), np.nan], atol=1e-6)


def test_an_event_where_the_rates_jump():
    def ground(t, y):
        return y[0]

    ground.terminal = True

    def landing(g):
        fall = lambda t, y: [y[1], pb.where(y[0] > 0, -g, 0.0)]
        run = solve_ivp(fall, (0, 9), [1.0, 0.0], "RK23", events=ground, dense_output=True, **TIGHT)
        return pb.stack([run.y_events[0][0, 1], run.y[1, -1], run.sol(run.t_events[0])[1, 0]])

    assert_allclose(slope(landing)(2.0), -0.5, rtol=1e-5)  # of -sqrt(2 g)


def test_rounding_hides_no_jump():
    """Compiled code fuses the product with the difference in some places, and not in others."""

    def end(k):
        rates = lambda t, y: [1.0, pb.sign(y[0] + 300 - k * k)]
        return solve_ivp(rates, (0, 2), np.zeros(2), "RK23", **TIGHT).y[1, -1]

    for k in np.sqrt(np.linspace(300.1, 301.9, 8)):
        assert_allclose(slope(end)(k), -4 * k, rtol=1e-6)  # of 602 - 2 k ** 2


def test_a_kink_at_a_tolerance_near_rounding():
    end = lambda k: solve_ivp(lambda t, y: pb.maximum(t - k * k, 0), (0, 2), [0.0], rtol=1e-12, atol=1e-14).y[0, -1]
    assert_allclose(slope(end)(0.5), -1.75, rtol=1e-9)  # of (2 - k ** 2) ** 2 / 2


def test_sliding_along_a_threshold_has_no_derivative():
    end = lambda k: solve_ivp(lambda t, y: -k * pb.sign(y), (0, 1), [1.0], atol=1e-3).y[0, -1]
    assert_allclose(pb.grad(end)(0.5), -1.0)
    assert np.isnan(pb.grad(end)(1.5))


def test_a_script_with_an_event():
    @pb.script
    def landing(gravity):
        def ground(t, y):
            return y[0]

        ground.terminal, ground.direction = True, -1
        run = scipy.integrate.solve_ivp(lambda t, y: [y[1], -gravity], [0, 100], [0, 5], events=ground)
        return run.t_events[0][0] + run.y_events[0][0, 1] * gravity + run.t[-1]

    value, gradient = pb.value_and_grad(landing)(2.0)  # of 20 / g - 5 g
    assert_allclose([value, gradient], [0, -10], atol=1e-9)


def test_a_script_whose_rates_loop_branch_and_fill_an_array():
    def rates(y, t, level):
        change = np.zeros(2)
        for i in range(2):
            if y[i] < level:
                change[i] = i + 1
            else:
                change[i] = 4
        return change

    total = pb.script(lambda level: scipy.integrate.odeint(rates, [0, 0], [0, 2], args=(level,))[-1].sum())
    assert_allclose(pb.value_and_grad(total)(1.0), [12, -4], rtol=1e-5)


def test_an_iteration_inside_the_rates_is_no_jump():
    def root(t, y, k):
        return k * pb.while_loop(lambda x: abs(x * x - y[0]) > 1e-12, lambda x: (x + y[0] / x) / 2, 1.0)

    end = lambda k: solve_ivp(root, (0, 2), [4.0], "RK23", args=(k,), **TIGHT).y[0, -1]
    assert_allclose(pb.jvp(end, (1.0,), (1.0,)), [9, 6], rtol=1e-5)  # of (2 + k) ** 2


def test_outside_a_script_the_error_names_our_solver():
    with pytest.raises(TypeError, match=r"pb\.scipy\.integrate\.solve_ivp"):
        pb.grad(lambda k: scipy.integrate.solve_ivp(square, (0, 2), [1.0], args=(k,)).y[0, -1])(0.5)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"method": "Euler"}, ValueError, "must be one of"),
        ({"y0": [[1.0]]}, ValueError, "1-dimensional"),
        ({"y0": [np.nan]}, ValueError, "finite"),
        ({"t_span": (0, np.nan)}, ValueError, "NaN"),
        ({"t_eval": [3.0]}, ValueError, "not within"),
        ({"t_eval": [1.0, 0.5]}, ValueError, "sorted"),
        ({"atol": -1.0}, ValueError, "positive"),
        ({"args": 1.0}, TypeError, "unpacked"),
        ({"min_step": 0.1}, NotImplementedError, "min_step"),
        ({"checkpoints": 4}, NotImplementedError, "needs `t_eval`"),
        ({"fun": lambda t, y: [1.0, 2.0]}, ValueError, "shape"),
        ({"fun": lambda t, y: 1j * y}, TypeError, "complex"),
        ({"fun": lambda t, y: y if t < 1 else -y}, TypeError, "pb.script"),
    ],
)
def test_bad_input(change, kind, words):
    with pytest.raises(kind, match=words):
        solve_ivp(**{"fun": lambda t, y: -y, "t_span": (0, 2), "y0": [1.0]} | change)
