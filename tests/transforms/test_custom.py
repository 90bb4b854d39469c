"""Custom rules. Most are wrong on purpose, so that a result shows whether the rule was used."""

import itertools

import numpy as np
import pytest

import pullback as pb

MODES = {"fwd": lambda f: lambda x: pb.jvp(f, x, 1.0)[1], "rev": pb.grad}
X = np.array([0.5, -1.0, 2.0])


def by_jvp(function, slope):
    f = pb.custom_jvp(function)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * slope(*primals)))
    return f


def by_jvps(function, slope):
    f = pb.custom_jvp(function)
    f.defjvps(lambda tangent, out, x: tangent * slope(x))
    return f


def by_vjp(function, slope):
    f = pb.custom_vjp(function)
    f.defvjp(lambda x: (f(x), x), lambda x, cotangent: (cotangent * slope(x),))
    return f


each_kind = pytest.mark.parametrize("custom", [by_jvp, by_jvps, by_vjp])
SURROUNDINGS = {
    "nothing": lambda f: f,
    "jit": pb.jit,
    "vmap": lambda f: lambda x: pb.vmap(f)(x + np.arange(2))[0],
    "cond": lambda f: lambda x: pb.cond(x > 0, f, lambda x: x, x),
    "scan": lambda f: lambda x: pb.scan(lambda y, z: (y + f(z), None), 0.0, pb.stack([x, x]))[0] / 2,
    "while": lambda f: lambda x: pb.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
    "ragged": lambda f: lambda x: pb.vmap(lambda n: pb.fori_loop(0, n, lambda i, y: f(y), x))(np.array([2, 1]))[1],
}


@each_kind
@pytest.mark.parametrize("around", SURROUNDINGS)
def test_the_rule_is_used_everywhere(custom, around, run, close):
    f = SURROUNDINGS[around](custom(pb.sin, lambda x: x**3))
    second = [MODES[a](MODES[b](f)) for a, b in itertools.product(MODES, repeat=2)]
    got = run(lambda x: [g(x) for g in (f, MODES["fwd"](f), MODES["rev"](f), *second)], 2.0)
    close(got, [np.sin(2), 8, 8, 12, 12, 12, 12])


@each_kind
@pytest.mark.parametrize("around", SURROUNDINGS)
def test_rules_may_close_over_traced_values(custom, around, run, close):
    def f(x, a, b):
        return SURROUNDINGS[around](custom(lambda x: a * x, lambda x: a * b * x))(x)

    close(run(pb.vmap(pb.grad(f), (None, 0, 0)), 2.0, X, X + 1), 2 * X * (X + 1))
    close(run(pb.grad(lambda x, a, b: pb.vmap(f, (None, 0, 0))(x, a, b).sum()), 2.0, X, X + 1), 2 * X @ (X + 1))
    # By what it closes over, the function is differentiated as it is written.
    close(run(pb.grad(f, (0, 1, 2)), 2.0, 3.0, 5.0), (30, 2, 0))
    close(run(pb.jacfwd(pb.grad(f), (1, 2)), 2.0, 3.0, 5.0), (10, 6))


@each_kind
def test_a_rule_that_is_made_inside_a_loop(custom, run, close):
    def f(x):
        return pb.scan(lambda y, k: (custom(lambda z: z + 1, lambda z: k)(y), None), x, X)[0]

    close(run(pb.value_and_grad(f), 1.0), (4, X.prod()))


@each_kind
def test_a_rule_that_calls_its_function_serves_every_order(custom, run, close):
    f = custom(pb.exp, lambda x: 2 * f(x))
    for modes in ("rev rev rev", "fwd rev fwd"):
        g = SURROUNDINGS["while"](f)
        for mode in modes.split():
            g = MODES[mode](g)
        close(run(g, 0.5), 8 * np.exp(0.5))


@each_kind
def test_eager_rules_may_use_python_and_numpy(custom, close):
    f = custom(lambda x: pb.asarray(np.sin(x.numpy())), lambda x: np.cos(x.numpy()) if x > 0 else 7.0)
    for mode in MODES.values():
        close((mode(f)(1.0), mode(f)(-1.0)), (np.cos(1), 7))


def test_nested_arguments_integers_and_settings(run, close):
    def function(p, text, n=2, unused=1.0):
        return {"y": p["a"] * p["b"][0] * n * len(text), "n": n + 1}

    forward, reverse = pb.custom_jvp(function, (1,)), pb.custom_vjp(function, (1,))

    @forward.defjvp
    def rule(text, primals, tangents):
        tangent = len(text) * tangents[0]["a"] + primals[1] * tangents[0]["b"][0]
        return function(primals[0], text, *primals[1:]), {"y": tangent, "n": 0}

    reverse.defvjp(
        lambda p, text, n, unused: (function(p, text, n), {"n": n, "label": "saved"}),
        lambda text, saved, ct: ({"a": len(text) * ct["y"], "b": [saved["n"] * ct["y"].sum()]}, None, None),
    )
    for f, jacobian in itertools.product((forward, reverse), (pb.jacfwd, pb.jacrev)):
        loss = lambda p, n, u, f=f: f(p, "abc", unused=u, n=n)["y"].sum()
        close(run(jacobian(loss, (0, 2)), {"a": X, "b": [2.0]}, 5, 1.0), ({"a": [3, 3, 3], "b": [15]}, 0))


def test_none_is_a_zero_within_a_nested_cotangent(run, close):
    f = pb.custom_vjp(lambda p: p["a"] * p["b"])
    f.defvjp(lambda p: (f(p), None), lambda _, ct: ({"a": 7 * ct, "b": None},))
    close(run(pb.grad(f), {"a": 1.0, "b": 2.0}), {"a": 7, "b": 0})


def test_an_implicit_derivative_spares_the_loop(run, close):
    @pb.custom_vjp
    def root(a):
        return pb.while_loop(lambda y: abs(y * y - a) > 1e-14, lambda y: (y + a / y) / 2, a)

    root.defvjp(lambda a: (root(a),) * 2, lambda y, ct: (ct / (2 * y),))
    a = np.array([1.0, 2.0, 9.0])  # at 1 the loop makes no trip, and its own derivative is wrong
    close(run(pb.vmap(pb.hessian(root)), a), -0.25 * a**-1.5)


def test_a_backward_rule_need_not_be_linear(run, close):
    clip = pb.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, ct: (pb.clip(ct, -1, 1),))
    close(run(pb.grad(lambda x: pb.sum(pb.fori_loop(0, 2, lambda i, y: clip(y) * X, x))), X), [0.25, 1, 1])


@each_kind
def test_dtypes(custom, run):
    f = custom(lambda x: x * 2, lambda x: np.float64(3))
    got = run(lambda x: (*pb.jvp(f, x, x), pb.grad(f)(x), f(0.5) * x), np.float32(1))
    assert [(y.dtype, y.item()) for y in got] == [(np.float32, n) for n in (2, 3, 3, 1)]


@pytest.mark.parametrize("custom", [pb.custom_jvp, pb.custom_vjp])
@pytest.mark.parametrize("around", SURROUNDINGS)
def test_a_function_and_its_rule_draw_the_same_numbers(custom, around, run, close):
    noise = lambda x: pb.random.uniform(size=x.shape)
    f = custom(lambda x: x * noise(x))
    if custom is pb.custom_vjp:
        f.defvjp(lambda x: (x * noise(x), None), lambda _, ct: (ct * noise(ct),))
    else:
        f.defjvp(lambda primals, tangents: (primals[0] * (drawn := noise(*primals)), tangents[0] * drawn))
    f = SURROUNDINGS[around](f)
    pb.random.seed(1)
    plain = [f(2.0), f(2.0)]
    pb.random.seed(1)
    close(run(lambda x: [pb.value_and_grad(f)(x) for _ in plain], 2.0), [(y, y / 2) for y in plain])
    assert plain[0] != plain[1]


def test_a_backward_rule_alone_draws_afresh(run):
    f = by_vjp(lambda x: x, lambda x: pb.random.uniform())
    first, second = run(lambda x: (pb.grad(f)(x), pb.grad(f)(x)), 1.0)
    assert first != second


@pytest.mark.parametrize("inner", [lambda f: f, pb.jit], ids=["loop", "compiled"])
def test_a_forward_rule_may_compute_its_value_and_tangent_in_one_loop(inner, run, close):
    cube = lambda x: pb.fori_loop(0, 2, lambda _, y: y * x, x)
    f = pb.custom_jvp(cube)
    f.defjvp(lambda primals, tangents: inner(lambda x, t: pb.jvp(cube, x, t))(*primals, *tangents))
    value, slope = run(pb.value_and_grad(lambda x: pb.sin(f(x))), 2.0)
    close([value + 0, slope], [np.sin(8), 12 * np.cos(8)])
