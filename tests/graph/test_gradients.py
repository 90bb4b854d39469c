import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback.graph import Autodiff, Graph, grad

X, Y = np.array([0.5, 1.5, -2.0]), np.array([2.0, -1.0, 3.0])


def test_one_array_gives_one_and_a_list_a_list_as_often_as_asked():
    graph = Graph()
    x, y, unused = graph.input(X), graph.input(Y), graph.input(np.ones(2, np.float32))
    loss = pb.dot(x * x, y)
    one, (again, by_y, zeros) = grad(loss, x), grad(loss, [x, y, unused])
    assert_array_equal(graph.compile([one, again, by_y]).execute(), [2 * X * Y, 2 * X * Y, X * X])
    assert_array_equal(graph.compile(zeros).execute()[0], np.zeros(2, np.float32), strict=True)
    assert grad(loss, []) == []


def test_gradients_of_gradients_down_to_constants():
    graph = Graph()
    x = graph.input(X)
    orders = [x**2 * x]
    for _ in range(5):
        orders.append(grad(orders[-1].sum(), x))
    assert_allclose(graph.compile(orders).execute(), [X**3, 3 * X**2, 6 * X, [6] * 3, [0] * 3, [0] * 3])


def test_gradients_by_intermediates_and_by_what_they_came_from():
    graph = Graph()
    x = graph.input(X)
    h = x * x
    loss = pb.sum(h * h * x, keepdims=True)
    by_x, by_h, by_loss = graph.compile(grad(loss, [x, h, loss])).execute()
    assert_allclose([by_x, by_h], [5 * X**4, 2 * X**3])
    assert by_loss.tolist() == [1]
    assert_allclose(graph.compile(grad(grad(loss, h).sum(), h)).execute(), [2 * X])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, n: grad(x.sum(), X), "an input is a ndarray"),
        (lambda x, n: grad(x.sum(), pb.ones(3)), "not a symbolic array"),
        (lambda x, n: grad(x.sum(), n), r"an input is int64\[3\]"),
        (lambda x, n: grad(n.sum(), x), r"the loss is int64\[\]"),
        (lambda x, n: pb.grad(lambda y: grad((y * x).sum(), x).sum())(X), "differentiate with pb.grad"),
    ],
)
def test_what_has_no_gradient_is_refused(mistake, message):
    graph = Graph()
    with pytest.raises(TypeError, match=message):
        mistake(graph.input(X), graph.input(np.arange(3)))


def test_autodiff_gives_gradients_in_every_form():
    graph, host, error = Graph(), X.copy(), np.array([[1.0], [10.0]])
    inputs = x, y, _ = graph.input(host), graph.input(np.stack([Y, Y])), graph.input(X)
    autodiff = Autodiff(x * y, next_error=error)

    def check(gradients):
        for gradient, expected in zip(gradients, [11 * Y, error * host, np.zeros(3)], strict=True):
            assert_array_equal(gradient, expected, strict=True)

    check(graph.compile(autodiff.get_grad_op_tree(inputs)).execute())
    check(autodiff.get_grad_tensor(inputs))
    host *= 2
    check(arrays := autodiff.get_grad_asnumpyarray(inputs))
    assert all(type(array) is np.ndarray and array.flags.writeable for array in arrays)
    autodiff.cleanup()
    buffers = [np.ones(3), pb.ones((2, 3)), np.ones(3)]
    autodiff.back_prop_grad(inputs, buffers)
    check(buffers)


def test_autodiff_takes_a_symbolic_next_error():
    graph = Graph()
    x, y = graph.input(X), graph.input(Y)
    assert_array_equal(Autodiff(x * x, 3 * y).get_grad_tensor([x, y]), [6 * X * Y, np.zeros(3)])


def test_autodiff_refuses_shapes_that_do_not_fit():
    x = Graph().input(X)
    with pytest.raises(ValueError, match=r"next_error has the shape \(2,\)"):
        Autodiff(x, np.ones(2))
    buffers = [np.zeros(3), np.zeros((2, 3))]
    with pytest.raises(ValueError, match="buffers must be float arrays of the shapes"):
        Autodiff(x).back_prop_grad([x, x], buffers)
    assert not buffers[0].any()


EXPRESSIONS = {
    "arithmetic": lambda be, a, b, c: (a + b) * c - a / b + be.square(c),
    "scalars": lambda be, a, b, c: (1.5 - a) * 2 + 3 / b - (c - 1) / 4 + 2**a + 0.5 * (1 + b**2),
    "elementary": lambda be, a, b, c: be.sqrt(be.absolute(a)) + be.exp(-b) * be.tanh(c) + be.log(be.square(a)),
    "dot": lambda be, a, b, c: be.dot(be.dot(a, b.T), c) / 8,
    "transposes": lambda be, a, b, c: (a.T.T * b).T.T.T + be.absolute(c.T),
    "extremes": lambda be, a, b, c: be.max(a, axis=0, keepdims=True) * be.min(b, axis=1, keepdims=True) + be.max(c),
    "pairs": lambda be, a, b, c: be.maximum(a, b) * be.minimum(c, 0.25) - be.sum(a, axis=1, keepdims=True),
    "unused": lambda be, a, b, c: -b,
}


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-3), (np.float16, 5e-3)])
@pytest.mark.parametrize("f", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_one_function_runs_on_numpy_and_on_a_graph(f, dtype, atol):
    rng, graph, hosts = np.random.default_rng(0), Graph(), np.ones((3, 3, 4), dtype)
    inputs = list(map(graph.input, hosts))
    expression = f(pb, *inputs)
    compiled, autodiff = graph.compile(expression), Autodiff(expression)
    for signs in ([1], [-1], [1, -1]):
        magnitudes = rng.permutation(np.linspace(0.5, 2, hosts.size)).reshape(hosts.shape)
        hosts[...] = magnitudes * rng.choice(signs, hosts.shape)
        assert_allclose(compiled.execute()[0], f(np, *hosts), rtol=1e-2, atol=1e-2, strict=True)
        steps = 1e-6 * np.eye(hosts.size).reshape(-1, *hosts.shape)
        differences = [(f(np, *(hosts + step)) - f(np, *(hosts - step))).sum() / 2e-6 for step in steps]
        gradients = np.stack(autodiff.get_grad_asnumpyarray(inputs))
        assert gradients.dtype == dtype
        assert_allclose(gradients.ravel(), differences, rtol=1e-2, atol=atol)
