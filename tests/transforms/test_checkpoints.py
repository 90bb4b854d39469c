"""`checkpoints=n` and `pb.checkpoint` change what is kept, and no result."""

import functools
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
from pullback.core.primitive import PRIMITIVES
from pullback.primitives.elementary import sin
from pullback.primitives.elementwise import Elementwise
from pullback.transforms.control_flow import binomial, checkpoints

MODES = {"fwd": lambda f: lambda x, n: pb.jvp(lambda x: f(x, n), x, pb.ones_like(x))[1]}
MODES["rev"] = lambda f: pb.grad(lambda x, n: f(x, n).sum())
XS, NS = np.array([1.1, -0.7, 0.9, 1.05]), np.array([11, 0, 2, 24])


def power(x, n, rows=3):
    return pb.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0), checkpoints=rows)[1]


def expected(order):
    return np.array([math.perm(n, order) * x ** (n - order) for x, n in zip(XS, NS, strict=True)])


def wander(x, n, rows):
    """Each trip has a slope of its own, so a wrong state shows."""
    body = lambda s: (s[0] + 1, s[1] + pb.sin(s[1] * x + s[0]) / 9)
    return pb.while_loop(lambda s: s[0] < n, body, (0, x), checkpoints=rows)[1].sum()


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 200])
def test_any_number_of_trips_and_of_checkpoints(rows, close):
    ours, plain = (pb.jit(pb.value_and_grad(functools.partial(wander, rows=r))) for r in (rows, None))
    for n in [*range(130), 1000]:
        close(ours(XS, n), plain(XS, n), 1e-9)


@pytest.mark.parametrize(
    "order", ["rev", "rev fwd", "fwd rev", "rev rev", "rev rev rev", "rev jit fwd", "jit rev", "rev jit rev"]
)
def test_any_mode_and_order(order, run, close):
    f = power
    for name in order.split():
        f = (MODES | {"jit": pb.jit})[name](f)
    close(run(f, XS[0], NS[0]), expected(order.count("rev") + order.count("fwd"))[0])


@pytest.mark.parametrize("order", ["rev vmap", "vmap rev", "rev jit vmap", "rev vmap rev", "rev fwd vmap"])
def test_lanes_make_their_own_trips(order, run, close):
    f = power
    for name in order.split():
        f = (MODES | {"jit": pb.jit, "vmap": pb.vmap})[name](f)
    close(run(f, XS, NS), expected(order.count("rev") + order.count("fwd")))


def test_lanes_that_share_an_operand(close):
    close(pb.jit(pb.vmap(pb.grad(power), (None, 0)))(1.1, NS), NS * 1.1 ** (NS - 1))
    close(pb.jit(pb.vmap(pb.grad(power), (0, None)))(XS, 9), 9 * XS**8)
    close(pb.jit(pb.vmap(pb.grad(power)))(XS[:0], NS[:0]), np.zeros(0))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("transform", [pb.jacrev, pb.hessian, lambda f, n: pb.jacrev(pb.jacrev(f, n), n)])
def test_scan(reverse, transform, close):
    def f(h, w, xs, rows=None):
        def body(state, x):
            h = pb.tanh(state["h"] @ w + x[0]) * state["n"]
            return {"h": h, "n": x[1] % 3 + 1}, (h[0], h)

        state, (ys, _) = pb.scan(body, {"h": h, "n": 1}, (xs, pb.arange(11)), reverse=reverse, checkpoints=rows)
        return state["h"] + ys @ xs

    args = list(map(np.random.default_rng(0).standard_normal, [(2,), (2, 2), (11, 2)]))
    ours = pb.jit(transform(functools.partial(f, rows=3), (0, 1, 2)))
    close(ours(*args), transform(f, (0, 1, 2))(*args), 1e-9)


def test_nested_loops_and_branches(run, close):
    def f(x):
        body = lambda y, n: (y * pb.cond(n > 1, lambda: power(x, n, 2), lambda: x), None)
        return pb.scan(body, 1.0, np.array([4, 0, 7, 2, 5]), checkpoints=2)[0]

    close(run(pb.value_and_grad(f), 1.1), (1.1**19, 19 * 1.1**18))


def test_a_pullback_can_be_used_twice(close):
    pullback = pb.vjp(lambda x: power(x, 24), 1.05)[1]
    close([pullback(1.0)[0], pullback(2.0)[0]], [expected(1)[3], 2 * expected(1)[3]])


def test_under_the_tape(close):
    x = pb.asarray(1.1)
    x.attach_grad()
    with pb.autograd.record():
        slope = pb.autograd.grad(power(x, 11) * pb.checkpoint(lambda: x * x)(), x, create_graph=True)
    slope.backward()
    close((slope, x.grad), (13 * 1.1**12, 13 * 12 * 1.1**11))


def test_a_loop_replays_its_random_numbers(close):
    def f(x):
        return pb.scan(lambda y, _: (y * pb.random.uniform(0.5, 1.5, 40), None), x, None, 9, checkpoints=2)[0]

    pb.random.seed(0)
    y, pullback = pb.vjp(f, np.ones(40))
    close(pullback(np.ones(40)), (y,))


def fewest_advances(trips, rows):
    """Griewank's optimum, for a known number of trips. Each trip is run once more to be reversed."""
    repeats = next(r for r in itertools.count() if math.comb(rows + r, rows) >= trips)
    return repeats * trips - math.comb(rows + repeats, rows + 1)


@pytest.fixture
def counted_sine():
    """A sine, and a list that grows each time that NumPy computes it."""
    calls = []
    primitive = Elementwise("counted_sine", lambda x: calls.append(x) or np.sin(x), sin.partials, cost=sin.cost)
    yield lambda x: pb.Array(primitive(x._read())), calls
    del PRIMITIVES[primitive.name]


@pytest.mark.parametrize(("trips", "rows"), [(1, 1), (9, 1), (5, 9), (10, 3), (11, 3), (60, 4), (66, 10), (105, 10)])
def test_evaluations_are_within_one_sweep_of_the_fewest(trips, rows, counted_sine, monkeypatch):
    monkeypatch.setattr(checkpoints, "run_native", lambda program, args: program(*args))
    monkeypatch.setattr("pullback.transforms.control_flow.loop.trips_to_interpret", lambda body: math.inf)
    sine, calls = counted_sine
    f = lambda x: pb.while_loop(lambda s: s[0] < trips, lambda s: (s[0] + 1, sine(s[1]) ** 2 + 0.5), (0, x), rows)[1]
    pb.grad(f)(1.0)
    assert 2 * trips <= len(calls) <= fewest_advances(trips, rows) + 2 * trips
    assert len(calls) == evaluations(trips, rows)


def evaluations(trips, rows):
    """How often the schedule runs the body, the first sweep and each reversal included."""
    on_values = lambda f: lambda *arrays: [*map(pb.Array, f(*(x._read() for x in arrays)))]

    @pb.jit
    def first_sweep():
        after = on_values(lambda trip, *plan: binomial.Plan(*plan).after(trip))
        return pb.fori_loop(0, trips, lambda i, plan: after(i, *plan), on_values(lambda: binomial.Plan.start(rows))())

    top, times, *_ = first_sweep()
    bounds = [*times.tolist()[: top + 1], trips]
    return 2 * trips + sum(fewest_advances(b - a, rows - k) for k, (a, b) in enumerate(itertools.pairwise(bounds)))


def test_the_schedule_for_a_long_loop():
    assert evaluations(200_000, 500) < 3.7 * 200_000
    assert evaluations(math.comb(502, 2) + 1, 500) <= 4 * (math.comb(502, 2) + 1)


def peak_megabytes(code):
    """Of a process of its own. `ru_maxrss` would start from this one's."""
    report = "print(*(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
    source = f"import numpy as np, pullback as pb\n{code}\n{report}"
    return int(subprocess.check_output([sys.executable, "-c", source])) / 1024


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LONG_LOOP = """
def f(x):
    body = lambda s: (s[0] + 1, s[1] / (1 + 1e-5 * s[1]))
    return pb.while_loop(lambda s: s[0] < 200_000, body, (0, x), checkpoints=500)[1].sum()
x = np.linspace(0.5, 1, 4096)
np.testing.assert_allclose({}(pb.grad(f))(x), (1 + 2 * x) ** -2, 1e-8)
"""
DEEP_CHAIN = """
def block(x, w):
    for _ in range(7):
        x = pb.tanh(x @ w - x.mean(0))  # the mean keeps the compiler from taking a few rows at a time
    return x
def f(w, x):
    for _ in range(7):
        x = {}(block)(x, w)
    return x.sum()
{}(np.eye(16), np.ones((32_768, 16)))
"""


@on_linux
@pytest.mark.parametrize("how", ["", "pb.jit"])
def test_memory_of_a_long_loop(how):
    assert peak_megabytes(LONG_LOOP.format(how)) < 400  # all the states would take 6,250


@on_linux
@pytest.mark.parametrize("how", ["pb.grad(f)", "pb.jit(pb.grad(f))", "pb.grad(pb.jit(f))"])
def test_checkpoint_saves_memory(how):
    """The chain has 49 values of 4 MB, of which the ends of 7 blocks and the inside of one need be kept."""
    assert peak_megabytes(DEEP_CHAIN.format("pb.checkpoint", how)) < peak_megabytes(DEEP_CHAIN.format("", how)) - 70


def test_checkpoint_runs_the_function_once_more(counted_sine):
    sine, calls = counted_sine
    _, pullback = pb.vjp(pb.checkpoint(lambda x: sine(x) ** 2), 1.0)
    assert len(calls) == 1
    pullback(1.0)
    assert len(calls) == 2


def test_checkpoint_keeps_values_and_derivatives(run, close):
    def f(x, w, wrap):
        def inner(p, name, *, times):
            return {"y": wrap(pb.sin)(p[0] @ w) * len(name) * times, "same": p[0], "index": p[0].argmax(), "half": 0.5}

        outs = wrap(inner)((x, None), "abc", times=2)
        return outs["y"][outs["index"]] * pb.scan(wrap(lambda y, z: (y * z, None)), outs["half"], outs["same"])[0]

    w = np.random.default_rng(0).standard_normal((4, 4))
    for transform in (pb.value_and_grad, pb.hessian, lambda f, n: pb.jacrev(pb.jacrev(f, n), n)):
        ours, plain = (transform(functools.partial(f, wrap=wrap), (0, 1)) for wrap in (pb.checkpoint, lambda g: g))
        close(run(pb.vmap(ours, (0, None)), w, w), pb.vmap(plain, (0, None))(w, w))
    assert run(functools.partial(f, wrap=pb.checkpoint), *[y.astype(np.float32) for y in (XS, w)]).dtype == np.float32


def test_checkpoint_draws_the_same_numbers_and_writes_once(run, close):
    calls = pb.zeros(())

    def f(x):
        calls[...] += 1
        return pb.sum(x * pb.random.uniform(size=4)) * calls

    pb.random.seed(3)
    drawn, following = pb.random.uniform(size=4), pb.random.uniform()
    pb.random.seed(3)
    close(run(pb.value_and_grad(pb.checkpoint(f)), XS), (drawn @ XS, drawn))
    close((calls, pb.random.uniform()), (1, following))
