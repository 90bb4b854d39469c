"""The checkers pass what is right, and catch what is slightly wrong."""

import math
import re

import numpy as np
import pytest

import pullback as pb
from pullback.testing import check_backward, check_forward, check_grads

X = np.random.default_rng(5).uniform(0.5, 2, (4, 5))
ONE_ENTRY = np.arange(20).reshape(4, 5) == 13
CHECKERS = {
    "backward": check_backward,
    "fwd": lambda f, args: check_grads(f, args, 1, ["fwd"]),
    "rev": lambda f, args: check_grads(f, args, 1, ["rev"]),
}
each_checker = pytest.mark.parametrize("check", CHECKERS.values(), ids=CHECKERS)


def sine(factor):
    """Its derivative is off by that factor."""
    f = pb.custom_jvp(pb.sin)
    f.defjvps(lambda tangent, out, x: tangent * pb.cos(x) * factor)
    return f


def network(x, w):
    return pb.nn.softmax(pb.tanh(x @ w.T)), pb.exp(x).mean(), x.argmax()


@each_checker
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_right_rules_pass(check, dtype):
    for seed in range(5):
        x = np.random.default_rng(seed).standard_normal((2, 6, 5)).astype(dtype)
        check(network, list(x))
        check(lambda x: (pb.nn.softmax(x).sum(), pb.floor(x * 0)), [x])  # all the slopes are 0
    check(lambda x: x**3, [np.zeros(3, dtype)])
    check(pb.log, [X.astype(dtype) * 1000])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_right_rules_pass_at_second_order(dtype):
    check_grads(network, [X.astype(dtype), (X[:3] - 1).astype(dtype)])


@each_checker
@pytest.mark.parametrize(("dtype", "factor"), [(np.float16, 1.2), (np.float32, 1.01), (np.float64, 1.0001)])
@pytest.mark.parametrize("finish", [lambda y: y, pb.sum, lambda y: y.T @ y], ids=["plain", "sum", "product"])
def test_a_rule_that_is_slightly_off_fails(check, dtype, factor, finish):
    x = (X[:2, :3] - 1).astype(dtype)
    check(lambda x: finish(sine(1)(x)), [x])
    with pytest.raises(AssertionError, match=r"args\[0\] at"):
        check(lambda x: finish(sine(factor)(x)), [x])


@each_checker
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_message_has_the_input_the_index_and_both_values(check, scale):
    with pytest.raises(AssertionError, match=r"test_checks\.py") as caught:
        check(lambda a, b: scale * a * sine(1 + 0.01 * ONE_ENTRY)(b), [X, X + 1])
    got, expected = re.search(r"args\[1\] at \(2, 3\) is (\S+), but differences give (\S+)", str(caught.value)).groups()
    assert float(got) / float(expected) == pytest.approx(1.01)


@each_checker
def test_a_nan_fails(check):
    with pytest.raises(AssertionError, match=r"args\[0\] at .* is nan"):
        check(sine(np.where(ONE_ENTRY, np.nan, 1)), [X])
    with pytest.raises(AssertionError, match="NaN"):
        check(pb.log, [X - 1])


@each_checker
def test_nested_arguments_and_constants(check):
    def f(p, rows, x):
        x[0] = p["s"]
        return {"y": x[rows] * p["pair"][0].sum() * wrong(p["pair"][1]) * len(p["name"])}

    args = [{"s": 0.5, "pair": (X[:0], pb.asarray(X[0])), "name": "abc"}, np.array([0, 2, 2]), X]
    wrong = sine(1)
    check(f, args)
    args[0]["pair"], wrong = (X[0], X[1]), sine(1.01)
    with pytest.raises(AssertionError, match=re.escape('args[0]["pair"][1] at')):
        check(f, args)


@pytest.mark.parametrize("modes", [["fwd"], ["rev"]])
def test_a_fault_in_the_second_derivative_alone(modes):
    f = pb.custom_jvp(lambda x: -pb.cos(x))
    f.defjvps(lambda tangent, out, x: tangent * sine(1.01)(x))
    check_grads(f, X, 1, modes)
    with pytest.raises(AssertionError, match=rf"order 2 \({modes[0]} over {modes[0]}\)"):
        check_grads(f, X, 2, modes)


def test_check_grads_runs_python_control_flow():
    check_grads(lambda x: x**3 if x > 0 else pb.sin(x), (2.0,), order=3)


def test_shapes_and_params():
    seen = []

    def f(*xs, power=1):
        seen.append(([x.shape for x in xs], power))
        return sum(x.sum() for x in xs) ** power

    check_backward(f, [(30, 40), (), np.ones(2), [3]], {"power": 2})
    assert seen == [([(30, 40), (), (2,), (3,)], 2)]  # traced once
    check_forward(f, f, (2, 3), {"power": 3})
    assert seen[1:] == [([(2, 3)], 3)] * 2


def test_a_share_of_each_input_may_miss_unless_strict():
    f = lambda a, b: sine(1 + ONE_ENTRY)(a) + b.sum()
    check_backward(f, [X, (100,)], strict=False)
    for options in ({}, {"strict": False, "fail_ratio": 0.04}):
        with pytest.raises(AssertionError, match="1 of 20 entries"):
            check_backward(f, [X, (100,)], **options)
    with pytest.raises(AssertionError, match="nan"):
        check_backward(sine(np.where(ONE_ENTRY, np.nan, 1)), [X], strict=False)


def test_eps_and_delta():
    check_backward(sine(1.01), [X], eps=0.02)
    check_grads(sine(1.01), [X], 1, eps=0.02)
    for check in (check_backward, check_grads):
        with pytest.raises(AssertionError):
            check(pb.exp, [X], delta=0.1)
        check(lambda x: pb.sin(1e5 * x), [X / 1e5], delta=1e-10)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_forward(dtype):
    x, reference = X.astype(dtype), lambda x: (np.sin(x.astype(float)), x.argmax())
    check_forward(lambda x: [pb.sin(x), x.argmax()], reference, [x])
    off = lambda x: (pb.sin(x) * (1 + 0.01 * ONE_ENTRY), x.argmax())
    with pytest.raises(AssertionError, match=rf"result\[0\] at \(2, 3\) is .* gives .* args\[0\] is {x[2, 3]}"):
        check_forward(off, reference, [x])
    check_forward(off, reference, [x], strict=False)
    check_forward(off, reference, [x], eps=0.02)


@pytest.mark.parametrize(
    ("f", "reference", "message"),
    [
        (lambda x: x[:1] * 0, np.zeros_like, r"shape \(1, 5\), but the reference gives \(4, 5\)"),
        (lambda x: (x, x), np.positive, r"returns \(\*, \*\), and the reference \*"),
        (lambda x: pb.where(ONE_ENTRY, np.nan, x), lambda x: np.where(ONE_ENTRY, np.nan, x), r"\(2, 3\) is nan"),
        (lambda x: x * np.inf, np.positive, "is inf"),
        (pb.positive, lambda x: x * np.inf, "gives inf"),
        (lambda x: x * 1e-20, lambda x: x * 2e-20, "e-20"),
        (lambda x: 2**60, lambda x: 2**60 + 1, "1152921504606846977"),
    ],
)
def test_forward_failures(f, reference, message):
    with pytest.raises(AssertionError, match=message):
        check_forward(f, reference, [X], strict=False)


def test_forward_passes_infinities_and_protects_the_inputs():
    def clobber(x):
        x *= np.inf
        return x

    x = X.copy()
    check_forward(clobber, clobber, [x])
    check_forward(pb.exp, np.exp, [(0, 3)])
    assert np.array_equal(x, X)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: check_grads(pb.sin, [X], order=0), ValueError),
        (lambda: check_grads(pb.sin, [X], modes=["forward"]), ValueError),
        (lambda: check_grads(pb.sin, [X], modes=[]), ValueError),
        (lambda: check_grads(pb.sin, [2]), TypeError),
        (lambda: check_grads(pb.argmax, [X]), TypeError),
        (lambda: check_backward(pb.sin, [X], delta=1e-30), ValueError),
        (lambda: check_backward(pb.sin, [X], strict=False, fail_ratio=1.5), ValueError),
        (lambda: check_forward(pb.sin, np.sin, [X], eps=math.nan), ValueError),
    ],
)
def test_a_check_that_could_not_fail_is_refused(call, kind):
    with pytest.raises(kind, match=r"test_checks\.py"):
        call()
