"""The derivative transforms, alone and nested, against derivatives worked out by hand."""

import dataclasses
import itertools
import math
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb

X, V = np.array([0.3, -1.1, 0.7]), np.array([1.0, 2.0, -0.5])
A = np.array([[1.0, 2.0, 0.0], [-1.0, 0.5, 3.0]])

# Each takes a function of a scalar to its derivative.
DERIVATIVES = {
    "grad": pb.grad,
    "jvp": lambda f: lambda x: pb.jvp(f, x, 1.0)[1],
    "vjp": lambda f: lambda x: pb.vjp(f, x)[1](1.0)[0],
    "linearize": lambda f: lambda x: pb.linearize(f, x)[1](1.0),
    "jacfwd": pb.jacfwd,
    "jacrev": pb.jacrev,
}
# Each leaves a function of a scalar as it is.
IDENTITIES = {"jit": pb.jit, "vmap": lambda f: lambda x: pb.vmap(f)(pb.stack([x + 1, x]))[1]}


@pytest.mark.parametrize("outer", [*DERIVATIVES, *IDENTITIES])
def test_transforms_nest_in_any_order(outer, close):
    transforms = DERIVATIVES | IDENTITIES
    for names in itertools.product(transforms, ["grad", "jvp", "vmap"], [outer]):
        f = lambda x: x * pb.exp(2 * x)
        for name in names:
            f = transforms[name](f)
        n = sum(name in DERIVATIVES for name in names)
        close(f(0.3), 2**n * (0.3 + n / 2) * math.exp(0.6))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["grad", "jvp", "linearize"], repeat=2)))
def test_nested_derivatives_keep_their_variables_apart(outer, inner, run, close):
    close(run(DERIVATIVES[outer](lambda x: x * DERIVATIVES[inner](lambda y: x + y)(x)), 3.0), 1)
    close(run(DERIVATIVES[outer](lambda x: x * DERIVATIVES[inner](lambda y: x * y)(2.0)), 3.0), 6)


def test_jacobians_and_hessians(run, close):
    f = lambda x: pb.sin(A @ x)
    for jacobian in (pb.jacfwd, pb.jacrev):
        close(run(jacobian(f), X), np.cos(A @ X)[:, None] * A)
    hessians = np.einsum("k,ki,kj->kij", -np.sin(A @ X), A, A)
    close(run(pb.hessian(f), X), hessians)
    close(run(lambda x, v: pb.hvp(lambda x: f(x).sum(), x, v), X, V), hessians.sum(0) @ V)


@pytest.mark.parametrize("jacobian", [pb.jacfwd, pb.jacrev])
def test_jacobians_of_nestings(jacobian, run, close):
    f = lambda p, s: ({"y": p["x"] * s, "total": p["x"].sum() * p["k"], "none": p["x"][:0]}, s + 1)
    got, aux = run(jacobian(f, (0, 1), has_aux=True), {"x": X, "k": 2.0}, 3.0)
    close(got["y"], ({"x": 3 * np.eye(3), "k": np.zeros(3)}, X))
    close(got["total"], ({"x": np.full(3, 2), "k": X.sum()}, 0))
    close(got["none"], ({"x": np.zeros((0, 3)), "k": np.zeros(0)}, np.zeros(0)))
    close(aux, 4)
    close(run(jacobian(lambda x: x.sum() + pb.ones(2)), X[:0]), np.zeros((2, 0)))


def test_argnums_aux_and_keywords(run, close):
    def f(x, n, y, *, scale=1.0):
        return scale * pb.sum(x**n * y), {"n": n, "twice": 2 * x}

    got = run(lambda x, y: pb.value_and_grad(f, (-1, 0), has_aux=True)(x, 2, y, scale=3.0), X, V)
    close(got[0][0], 3 * X**2 @ V)
    close((got[0][1]["twice"], got[1]), (2 * X, (3 * X**2, 6 * X * V)))
    assert pb.grad(lambda x, name: (x * len(name), name), has_aux=True)(1.0, "abc")[1] == "abc"


def test_an_outer_transform_differentiates_aux(run, close):
    close(run(pb.grad(lambda x: pb.grad(lambda y: (y, x * y**2), has_aux=True)(x)[1]), 2.0), 12)
    close(run(pb.grad(lambda x: pb.jvp(lambda y: (y, y**2), x, 1.0, has_aux=True)[2]), 2.0), 4)


def test_unused_inputs_and_constant_results_have_zero_derivatives(run, close):
    close(run(pb.grad(lambda x, y: 1.0, (0, 1)), X, 2.0), (np.zeros(3), 0))
    close(run(lambda x: pb.jvp(lambda x: (pb.ones(2), x.argmax(), x), x, V)[1], X), ([0, 0], 0, V))
    close(run(lambda x: pb.linearize(lambda x: (pb.ones(2), x.argmax(), x), x)[1](V), X), ([0, 0], 0, V))
    close(run(pb.grad(pb.grad(lambda x: pb.floor(x) + 3 * x)), 1.5), 0)


def test_stop_gradient(run, close):
    f = lambda x: x**2 * pb.stop_gradient({"y": (x, None)})["y"][0]
    for outer, inner in itertools.product(["grad", "jvp"], repeat=2):
        close(run(DERIVATIVES[outer](DERIVATIVES[inner](f)), 3.0), 6)


def test_linearize_runs_the_function_once(run, close):
    calls = []

    def f(x, y):
        calls.append(1)
        return pb.sin(x) * y, pb.while_loop(lambda z: z < 5, lambda z: z * y, 1.0)

    def use(x):
        out, push = pb.linearize(f, (x, 2.0))
        return out, push((V, 0.0)), push([V, 1.0]), pb.vmap(lambda v: push((v, 0.0))[0])(pb.eye(3))

    slopes = 2 * np.cos(X)
    close(run(use, X), ((2 * np.sin(X), 8), (slopes * V, 0), (slopes * V + np.sin(X), 12), np.diag(slopes)))
    assert len(calls) == 1


def test_pullbacks_outlive_changes_to_the_arguments(close):
    x, host = pb.asarray(X), X.copy()
    pull, push = pb.vjp(lambda a, b: a * b, x, host)[1], pb.linearize(lambda a, b: a * b, (x, host))[1]
    x[0] = host[0] = 100.0
    for _ in range(2):
        close((pull(V), push((V, V))), ((V * X, V * X), 2 * V * X))


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["grad", "jvp", "linearize", "jacrev"], repeat=2)))
def test_python_control_flow_on_values(outer, inner, close):
    def f(x):
        y = x
        while y < 10:
            y = y * x
        return y if x > 2.5 else -y

    second = DERIVATIVES[outer](DERIVATIVES[inner](f))
    close((second(2.0), second(3.0)), (-12 * 2.0**2, 6 * 3.0))


def test_python_control_flow_inside_jacobians(close):
    close(pb.hessian(lambda x: pb.sum(x**3) if x[0] > 0 else x.sum())(X), np.diag(6 * X))


def test_long_chains_need_no_recursion(close):
    def f(x):
        for _ in range(5000):
            x = x * 1.0001
        return x

    close(pb.grad(f)(1.0), 1.0001**5000)


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(["grad", "jvp"], repeat=2)))
def test_the_zero_rule_at_second_order(outer, inner, run, close):
    second = lambda f: pb.vmap(DERIVATIVES[outer](DERIVATIVES[inner](f)))
    x = np.array([-1.0, 0.0, 4.0])
    close(run(second(lambda x: pb.where(x > 0, pb.sqrt(x), 0)), x), [0, 0, -1 / 32])
    close(run(second(lambda x: pb.where(x > 0, x * pb.log(x), x * x)), x), [2, 2, 1 / 4])
    close(run(second(lambda x: pb.sin(x) ** 2), x), 2 * np.cos(2 * x))
    close(run(second(lambda x: x**2.0 + x**1.0 + x**0.0), x), [2, 2, 2])


def test_a_zero_direction_ignores_a_singular_partial(run, close):
    f, x = lambda x: pb.sqrt(x[0]) + pb.log(x)[1] + x[1] ** 2, np.array([0.0, 2.0])
    close(run(lambda x: pb.jvp(f, x, np.array([0.0, 1.0]))[1], x), 4.5)
    close(run(pb.grad(lambda x: pb.log(x)[1]), x), [0, 0.5])


def test_ties_share_the_derivative(run, close):
    x = np.array([1.0, 3.0, 3.0, 1.0, 1.0])
    for jacobian in (pb.jacfwd, pb.jacrev):
        got = run(jacobian(lambda x: (x.max(), x.min(), pb.maximum(x, 3).sum(), pb.minimum(1, x).sum())), x)
        close(got, ((x == 3) / 2, (x == 1) / 3, (x == 3) / 2, (x == 1) / 2))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_derivatives_have_the_dtypes_of_their_values(dtype, run, close):
    x, f = X.astype(dtype), lambda x, s: pb.sum(pb.sin(x) * s * 2)

    def everything(x, s):
        return pb.value_and_grad(f)(x, s), pb.jvp(f, (x, s), (V, 1.0)), pb.hessian(f)(x, s), pb.grad(f, 1)(x, s) * x

    (value, gradient), (_, tangent), hessian, scaled = run(everything, x, 0.5)
    assert {y.dtype for y in (value, gradient, tangent, hessian, scaled)} == {np.dtype(dtype)}
    close((gradient, hessian), (np.cos(X), np.diag(-np.sin(X))), 10 * np.finfo(dtype).eps)
    assert run(pb.grad(lambda x: pb.sum(x * V)), x).dtype == dtype


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    rest: object
    activation: object = pb.tanh
    name: str = "layer"

    def __post_init__(self):
        assert float(np.sum(self.weight)) < 100


Pair = namedtuple("Pair", "first second")


def test_nested_arguments(run, close):
    layer = Layer(X, {"pair": Pair(2.0, [V, None])})

    def f(layer):
        return pb.sum(layer.activation(layer.weight) * layer.rest["pair"].second[0]) * layer.rest["pair"].first

    got = run(pb.grad(f), layer)
    assert (type(got), got.name, type(got.rest["pair"])) == (Layer, "layer", Pair)
    close((got.weight, got.rest), (2 * V / np.cosh(X) ** 2, {"pair": Pair(np.tanh(X) @ V, [2 * np.tanh(X), None])}))
    close(run(lambda layer: pb.jvp(f, layer, layer)[1], layer), 2 * V @ (X / np.cosh(X) ** 2) + 4 * np.tanh(X) @ V)
    close(run(lambda layer: pb.scan(lambda s, _: (s, f(s)), layer, None, 2)[1], layer), [2 * np.tanh(X) @ V] * 2)
    close(run(lambda pair: pb.jvp(lambda p: p.first * p.second, pair, pair)[1], Pair(2.0, 3.0)), 12)


def test_item_assignment_is_differentiable_and_leaves_the_argument_alone(close):
    def f(x):
        x[0] = x[1] * x[2]
        x *= x
        return x.sum()

    x = pb.asarray(X)
    close(pb.grad(f)(x), [0, 2 * X[1] * (X[2] ** 2 + 1), 2 * X[2] * (X[1] ** 2 + 1)])
    close(x, X)


def test_threads_and_exceptions_do_not_disturb_a_trace(close):
    def f(x):
        with pytest.raises(ZeroDivisionError):
            pb.jit(pb.vmap(pb.grad(lambda y: pb.fori_loop(0, 2, lambda i, z: 1 / 0, y))))(X)
        return pb.fori_loop(0, 30, lambda i, y: y + x * x, 0.0)

    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(pb.grad(f), np.arange(12.0))), list(60 * np.arange(12.0)))
