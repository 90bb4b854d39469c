import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback.graph import Graph, grad, loop, rename

X, P = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 23))


def identity(d, x):
    d.add_output(d.add_input(x), "last")
    d.set_loop_condition(d.counter < 0)


def added_up(d, x):
    d.add_output(d.add_input(x), "sum")
    d.set_loop_condition(d.counter < 3)


def before_the_assignment(d, x):
    power = d.add_input_assignable(x)
    d.assign(power, power * d.add_input(x))
    d.add_output(power, "last")
    d.set_loop_condition(d.counter < 6)


def the_product(d, x):
    power = d.add_input_assignable(x)
    d.assign(power, product := power * d.add_input(x))
    d.add_output(product, "last")
    d.set_loop_condition(d.counter < 6)


def series(d, x):
    power = d.add_input_assignable(x)
    d.assign(power, power * d.add_input(x))
    d.add_output((d.counter + 1) * power, "sum")
    d.set_loop_condition(d.counter < 7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    ("describe", "coefficients"),
    [
        (identity, [0, 1]),
        (added_up, [0, 4]),
        (before_the_assignment, np.eye(8)[7]),
        (the_product, np.eye(9)[8]),
        (series, range(9)),
    ],
)
def test_polynomials_and_their_derivatives(describe, coefficients, dtype, tolerance):
    graph, polynomial = Graph(), np.polynomial.Polynomial(coefficients)
    x, p = graph.input(X.astype(dtype)), graph.input(P.astype(dtype))
    (y,) = loop(lambda d: describe(d, x))
    first, by_p = grad(pb.dot(y, p), [x, p])
    results = graph.compile([y, by_p, first, grad(first.sum(), x)]).execute()
    expected = [polynomial(X), polynomial(X), P * polynomial.deriv()(X), P * polynomial.deriv(2)(X)]
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_allclose(results, expected, rtol=tolerance, atol=tolerance)


def test_assignments_happen_together_after_the_condition_and_outputs():
    graph, limit = Graph(), np.array(10)

    def fibonacci(d):
        a, b = d.add_input_assignable(1), d.add_input_assignable(1)
        d.assign(a, b)
        d.assign(b, a + b)
        d.set_loop_condition(a < graph.input(limit))
        for mode in ("all", "last", "sum"):
            d.add_output(a, mode)
        d.add_output(a % 2 == 0, "sum")

    compiled = graph.compile(loop(fibonacci))
    assert [y.tolist() for y in compiled.execute()] == [[1, 1, 2, 3, 5, 8, 13], 13, 33, 2]
    limit[()] = 0
    assert [y.tolist() for y in compiled.execute()] == [[1], 1, 1, 0]


def powers(x, condition):
    def describe(d):
        power, left = d.add_input_assignable(pb.ones_like(x)), d.add_input_assignable(4)
        power *= x
        d.assign(power, power)
        d.assign(left, left - 1)
        d.add_output(power, "all")
        d.add_output(power, "last")
        d.set_loop_condition(condition(d.counter, left, power))

    return loop(describe)


@pytest.mark.parametrize("condition", [lambda i, *_: i < 3, lambda i, *_: i * i != 9, lambda i, left, _: left > 1])
def test_a_stacked_output_is_an_ordinary_array_if_the_data_do_not_decide_its_length(condition):
    graph = Graph()
    x = graph.input(X)
    stacked, _ = powers(x, condition)
    assert stacked.shape == (4, 23)
    values, gradient = graph.compile([stacked, grad(stacked[1:].sum(), x)]).execute()
    assert_allclose(values, [X, X**2, X**3, X**4])
    assert_allclose(gradient, 2 * X + 3 * X**2 + 4 * X**3)


def test_the_data_decide_the_length():
    graph, host = Graph(), np.array([2.0, -1.0])
    x = graph.input(host)
    stacked, last = powers(x, lambda i, left, power: power[:1] < 10)
    assert (stacked.shape, stacked.dtype) == ((None, 2), np.float64)
    compiled = graph.compile([rename(stacked, "history"), grad(last.sum(), x)])
    assert "history" in compiled.to_dot()
    assert [y.tolist() for y in compiled.execute()] == [[[2, -1], [4, 1], [8, -1], [16, 1]], [32, -4]]
    host[0] = 5
    assert [y.tolist() for y in compiled.execute()] == [[[5, -1], [25, 1]], [10, -2]]
    for use in (pb.sum, len, lambda y: y.sum(), lambda y: y[0], lambda y: x * y, lambda y: grad(y, x)):
        with pytest.raises((TypeError, AttributeError), match="the data decide the length"):
            use(stacked)


def test_python_numbers_and_the_counter_take_the_dtype_they_meet():
    graph = Graph()
    x = graph.input(np.ones(2, np.float16))

    def describe(d):
        total = d.add_input_assignable(0)
        d.assign(total, total + x[0] * d.counter / 4096)
        for value, mode in [(total, "last"), (x, "sum"), (d.counter * 0.5, "last"), (d.counter, "sum")]:
            d.add_output(value, mode)
        d.set_loop_condition(d.counter < 4095)

    total, ones, half, counters = graph.compile(loop(describe)).execute()
    assert total.dtype == ones.dtype == np.float16
    assert (ones.tolist(), half.item(), counters.item()) == ([4096, 4096], 2047.5, 4096 * 4095 // 2)


def test_loops_nest():
    graph = Graph()
    x = graph.input(X)

    def outer(d):
        def inner(e):
            e.add_output(x**e.counter, "sum")
            e.set_loop_condition(e.counter < d.counter)

        d.add_output(loop(inner)[0], "sum")
        d.set_loop_condition(d.counter < 2)

    (y,) = loop(outer)
    assert_allclose(graph.compile([y, grad(y.sum(), x)]).execute(), [3 + 2 * X + X**2, 2 + 2 * X])


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit, pb.vmap])
def test_a_loop_needs_no_graph(transform):
    gradient = transform(pb.grad(lambda x: powers(x, lambda i, *_: i < 1)[0].sum()))
    assert_allclose(gradient(X), 1 + 2 * X)


def test_each_trip_draws_its_own_random_numbers():
    def describe(d):
        d.add_output(pb.random.uniform(size=()), "all")
        d.set_loop_condition(d.counter < 9)

    assert len(set(loop(describe)[0].tolist())) == 10


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda d, x, a: None, ValueError, "no condition"),
        (lambda d, x, a: (d.assign(a, x), d.assign(a, x)), ValueError, "(?s)assigned twice.*'start'"),
        (lambda d, x, a: d.assign(d.add_input(x), a), ValueError, "not an assignable input"),
        (lambda d, x, a: d.assign(a, rename(a[:2], "head")), TypeError, r"(?s)\[23\] to float64\[2\].*'head'"),
        (lambda d, x, a: d.assign(a, a > 0), TypeError, "from float64.* to bool"),
        (lambda d, x, a: d.set_loop_condition(a > 0), TypeError, "must be a scalar"),
        (lambda d, x, a: (d.set_loop_condition(False), d.set_loop_condition(True)), ValueError, "set twice"),
        (lambda d, x, a: d.add_output(a, "mean"), ValueError, "no output mode 'mean'"),
        (lambda d, x, a: (d.add_input_assignable(a), d.set_loop_condition(False)), ValueError, "from trip to trip"),
        (lambda d, x, a: x.fill(0), RuntimeError, "writes to an array from outside"),
    ],
)
def test_mistakes_in_a_description(mistake, kind, message):
    graph = Graph()
    x = graph.input(X, "start")
    with pytest.raises(kind, match=message):
        loop(lambda d: mistake(d, x, d.add_input_assignable(x)))
    assert_array_equal(graph.compile(-x).execute(), [-X])


def test_an_error_in_a_trip_gives_names():
    graph = Graph()
    x = graph.input(X, "table")

    def describe(d):
        d.add_output(rename(x[d.counter], "item"), "sum")
        d.set_loop_condition(d.counter < len(X))

    with pytest.raises(IndexError, match=r"index 23 .* with 'table', 'item'"):
        graph.compile(loop(describe)).execute()


def test_a_description_ends_with_its_loop():
    kept = []
    assert loop(lambda d: (kept.append(d), d.set_loop_condition(False))) == []
    with pytest.raises(RuntimeError, match="already built"):
        kept[0].add_output(1.0)
