import threading
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback.graph import Graph, grad, rename

X = np.array([0.5, 1.5, -2.0])


def test_shapes_are_known_at_once_and_nothing_is_computed():
    x = Graph().input(np.ones(10**6, np.float32))
    table = x[:, None] * x  # four terabytes
    assert isinstance(table, pb.Array)
    assert (table.shape, table.dtype) == ((10**6, 10**6), np.float32)
    assert grad(table.mean(), table).shape == table.shape


def test_execute_reads_the_hosts_as_they_are_now():
    graph, matrix, ours, listed = Graph(), np.arange(6.0).reshape(2, 3), pb.ones(2), [1.0, 2.0]
    x = graph.input(matrix.T)
    compiled = graph.compile([x @ graph.input(ours) + graph.input(listed).sum(), x])
    first = compiled.execute()
    matrix *= 2
    ours[0] = listed[0] = 0.0
    assert_array_equal(compiled.execute()[0], [8, 10, 12])
    assert_array_equal(first[0], [6, 8, 10])
    assert_array_equal(first[1], [[0, 3], [1, 4], [2, 5]])


def test_other_arrays_are_constants():
    graph, factor = Graph(), np.ones(3)
    compiled = graph.compile([graph.input(X) * factor, pb.arange(2)])
    factor[:] = 7
    assert [y.tolist() for y in compiled.execute()] == [X.tolist(), [0, 1]]


def test_callbacks_get_their_results_in_order():
    graph, seen = Graph(), []
    x = graph.input(X)
    results = graph.compile([(x + 1, seen.append), x * 2, (x.sum(), seen.append)]).execute()
    assert [y.tolist() for y in results] == [(X + 1).tolist(), (X * 2).tolist(), 0]
    assert [y.tolist() for y in seen] == [(X + 1).tolist(), 0]
    graph.compile((-x, seen.append)).execute()
    assert_array_equal(seen[2], -X)


def test_a_graph_compiles_many_times_and_grows_in_between():
    graph = Graph()
    x = graph.input(X)
    first = graph.compile(x * 2)
    x[0] = graph.input(10)
    assert_array_equal(graph.compile((x, x * 3)).execute(), [[10, 1.5, -2], [30, 4.5, -6]])
    assert_array_equal(first.execute(), [X * 2])
    assert graph.compile([]).execute() == []


def test_empty_and_byte_swapped_inputs():
    graph = Graph()
    empty, swapped = graph.input(np.zeros((0, 2))), graph.input(X.astype(">f4"))
    nothing, doubled = graph.compile([grad(empty.sum(), empty), swapped * graph.input(2.0)]).execute()
    assert nothing.shape == (0, 2)
    assert_array_equal(doubled, (2 * X).astype(np.float32), strict=True)


@pb.custom_vjp
def sine(x):
    return pb.sin(x)


sine.defvjp(lambda x: (pb.sin(x), x), lambda x, ct: (ct * pb.cos(x),))


def doubled_until_large(x):
    return pb.while_loop(lambda y: abs(y) < 3, lambda y: 2 * y, x)


@pytest.mark.parametrize(
    ("f", "value", "slope"),
    [
        (pb.grad(lambda x: pb.sum(x**3)), 3 * X**2, 6 * X),
        (pb.jit(pb.sin), np.sin(X), np.cos(X)),
        (pb.grad(pb.jit(lambda x: pb.sin(x).sum())), np.cos(X), -np.sin(X)),
        (lambda x: pb.jit(lambda: x * x)(), X**2, 2 * X),
        (lambda x: pb.grad(lambda y: pb.sum(y * x * x))(np.ones(3)), X**2, 2 * X),
        (lambda x: pb.jvp(pb.sin, x, x)[1], X * np.cos(X), np.cos(X) - X * np.sin(X)),
        (pb.vmap(doubled_until_large), [4, 3, -4], [8, 2, 2]),
        (pb.vmap(pb.grad(lambda x: doubled_until_large(x) ** 2)), 2 * X * [64, 4, 4], [128, 8, 8]),
        (lambda x: pb.scan(lambda s, e: (s + e, s + e), 0.0, x)[1], np.cumsum(X), [3, 2, 1]),
        (lambda x: pb.cond(x[0] > 0, pb.exp, pb.negative, x), np.exp(X), np.exp(X)),
        (sine, np.sin(X), np.cos(X)),
        (lambda x: pb.nn.relu(pb.nn.linear(x, 2 * np.eye(3))), [1, 3, 0], [2, 2, 0]),
        (lambda x: pb.linalg.solve(pb.diag(x), np.ones(3)), 1 / X, -1 / X**2),
    ],
)
def test_transforms_and_libraries_work_on_symbolic_arrays(f, value, slope):
    graph, host = Graph(), np.full(3, -1.0)
    x = graph.input(host)
    y = f(x)
    compiled = graph.compile([y, grad(y.sum(), x)])
    host[:] = X
    assert_allclose(compiled.execute(), [value, slope], rtol=1e-12)


def test_the_tape_records_on_symbolic_arrays():
    graph = Graph()
    x = graph.input(X)
    x.attach_grad()
    with pb.autograd.record():
        y = x * x
    y.backward()
    assert_array_equal(graph.compile([y, x.grad]).execute(), [X**2, 2 * X])


def test_an_execution_is_differentiable_by_our_own_host_arrays():
    graph, host = Graph(), pb.asarray(X)
    compiled = graph.compile(graph.input(host) ** 2)
    host.attach_grad()
    with pb.autograd.record():
        (y,) = compiled.execute()
    y.backward()
    assert_array_equal(host.grad, 2 * X)


def test_threads_build_graphs_of_their_own_and_a_shared_one():
    shared, barrier = Graph(), threading.Barrier(4, timeout=60)
    common = shared.input(X)

    def build(n):
        own = Graph()
        x, scale = own.input(X), shared.input(np.array(n))
        y, z = x, common
        for _ in range(20):
            barrier.wait()
            y, z = y + n * x, z + scale * common
        return own.compile(grad(y.sum(), x)).execute() + shared.compile(grad(z.sum(), common)).execute()

    with ThreadPoolExecutor(4) as pool:
        for n, results in enumerate(pool.map(build, range(4))):
            assert_array_equal(results, np.full((2, 3), 1 + 20 * n))


@pytest.mark.parametrize(
    "mix",
    [
        lambda graph, x, y: x + y,
        lambda graph, x, y: graph.compile([y]),
        lambda graph, x, y: grad(y.sum(), x),
        lambda graph, x, y: grad(x.sum(), [x, y]),
        lambda graph, x, y: pb.jit(pb.add)(x, y),
        lambda graph, x, y: pb.fori_loop(0, 2, lambda i, s: s * y, x),
    ],
)
def test_mixing_graphs_is_an_error(mix):
    graph = Graph()
    with pytest.raises(ValueError, match=r"two graphs are mixed.*test_graphs.py"):
        mix(graph, graph.input(X), Graph().input(X))


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x, y: x + y, ValueError, r"'left' is float64\[3\], 'right' is float64\[2\]"),
        (lambda x, y: x @ y, ValueError, "'left'.*'right'"),
        (lambda x, y: pb.stack([x, y]), ValueError, "'left'.*'right'"),
        (lambda x, y: y.reshape(5), ValueError, "'right'"),
        (lambda x, y: pb.grad(lambda a: (a + y).sum())(x), ValueError, "'left'.*'right'"),
        (lambda x, y: np.asarray(y), TypeError, r"(?s)graph.compile\(\[x\]\).execute.*'right'"),
        (lambda x, y: bool(rename(x[0] > 0, "test")), TypeError, "'test'"),
        (lambda x, y: grad(y, x), TypeError, "(?s)must be a scalar.*'right'"),
        (lambda x, y: rename("name", x), TypeError, "expected an array and a str"),
        (lambda x, y: Graph().input(x), TypeError, "graph.input needs the value"),
        (lambda x, y: Graph().compile([X]), TypeError, "output 0 is a ndarray"),
    ],
)
def test_errors_give_names(mistake, kind, message):
    x = Graph().input(X, "left")
    with pytest.raises(kind, match=message):
        mistake(x, rename(x[:2], "right"))


def test_errors_of_an_execution_give_names():
    graph, rows, index = Graph(), [1.0, 2.0], np.array(2)
    compiled = graph.compile(rename(graph.input(rows, "table")[graph.input(index)], "picked"))
    with pytest.raises(IndexError, match=r"test_graphs.py, line \d+, with .*'table'.*'picked'"):
        compiled.execute()
    index[()] = 1
    assert compiled.execute()[0] == 2
    rows.append(3.0)
    with pytest.raises(ValueError, match=r"'table' was float64\[2\], but is now float64\[3\]"):
        compiled.execute()


def test_drawings_show_names_as_text():
    graph, name = Graph(), '<b>"hidden" & more'
    x = graph.input(X, "pixels")
    hidden = rename(pb.tanh(x), name)
    rename(x * 2, "spare")
    for drawn in (graph, graph.compile(hidden)):
        texts = list(ElementTree.fromstring(drawn._repr_svg_()).itertext())
        assert {"pixels", f"{name} = tanh"} <= set(texts)
        assert name in repr(drawn)
        assert "pixels" in drawn.to_dot()
        assert ("spare" in drawn.to_dot()) == (drawn is graph)
