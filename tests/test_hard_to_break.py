"""No input crashes the interpreter, hangs it or corrupts a result. tests/jitted has the points about `jit`'s cache."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import resource
import signal
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import autograd as ag
from pullback.core.errors import is_ours
from pullback.core.trace import thread

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def in_a_child(check):
    """Runs it in a forked process, which may crash, hang or change its limits."""
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        (child := multiprocessing.get_context("fork").Process(target=check)).start()
    child.join(90)
    child.kill()
    child.join()
    assert child.exitcode == 0


def mapped_and_resident_bytes():
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


# Narrow types


def test_sums_of_float16_ones(transform):
    def sums(x):
        spread = lambda w: (w * x).sum()
        picked = lambda w: w[pb.zeros(20_000, pb.int8)].sum()
        scanned = lambda w: pb.vmap(lambda y: w * y)(x).sum()
        gradients = [pb.grad(f)(x[:1])[0] for f in (spread, picked, scanned)]
        columns = pb.stack([x, x], 1)
        return [pb.cumsum(x)[-1], columns.sum(0)[1], (columns.T @ columns)[0, 1], pb.einsum("i->", x), *gradients]

    assert [y.item() for y in transform(sums)(np.ones(20_000, np.float16))] == [20_000] * 7


@pytest.mark.parametrize("dtype", INTEGERS[:2] + INTEGERS[4:6], ids=str)
def test_narrow_indices_do_not_overflow(transform, dtype):
    limits = np.iinfo(dtype)
    index, table = np.array([limits.max, limits.min, 1, limits.max], dtype), np.arange(70_000.0 * 3).reshape(-1, 3)

    def uses(xp, x, i):
        changed = x.copy()
        changed[i, i % 3] = -1
        taken = xp.take(x, i, axis=0), xp.take_along_axis(x, i[:, None], 0), xp.roll(x[:, 0], i[0])
        return [x[i], x[i, i % 3], x.T[:, i], x[i[0]], x[i[1]], changed, *taken]

    for got, expected in zip(
        transform(lambda x, i: uses(pb, x, i))(pb.asarray(table), index),
        uses(np, table, index.astype(int)),
        strict=True,
    ):
        assert_array_equal(got, expected)
    counts = np.bincount(index.astype(int) % len(table), minlength=len(table))
    gradient = pb.grad(lambda x, i: pb.vmap(lambda k: x[k].sum())(i).sum())
    assert_array_equal(transform(gradient)(table, index)[:, 2], counts)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_does_not_trap(transform, dtype):
    limits = np.iinfo(dtype)
    x, y = np.array([*itertools.product([limits.min, 0, 7, limits.max], [0, 1, -1 if limits.min else 2])], dtype).T

    def quotients(xp, x, y):
        return [x // y, x % y, xp.fmod(x, y), x // 0, x % 0, x[2] // y[2], x[2] % y[2], x[6] // y[6], x[6] % y[6]]

    with np.errstate(all="ignore"):
        expected = quotients(np, x, y)
    for got, wanted in zip(
        transform(lambda x, y: quotients(pb, x, y))(*map(pb.asarray, (x, y))), expected, strict=True
    ):
        assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8])
def test_a_sum_of_narrow_integers_makes_no_wide_copy(dtype):
    x = pb.asarray(host := np.ones((1000, 2000), dtype))
    tracemalloc.start()
    try:
        total, peak = x.sum(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(total.numpy(), host.sum(), strict=True)
    assert peak < host.nbytes


# NumPy's memory


def layouts(x):
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[...] = x
    frozen = x.copy()
    frozen.flags.writeable = False
    swapped = x.astype(x.dtype.newbyteorder())
    return [np.asfortranarray(x), x[::-1].copy()[::-1], np.repeat(x, 2, -1)[..., ::2], frozen, swapped, unaligned]


def backward_with(x, seed):
    w = pb.asarray(x)
    w.attach_grad()
    with ag.record():
        y = w * x
    y.backward(seed)
    return w.grad


def assigned(x):
    y = pb.zeros((3, 3), pb.float32)
    y[::-1] = x
    y += x
    return y


ROUTES = {
    "operand": lambda x: pb.ones(3) * x + x @ pb.ones(3),
    "index": lambda x: pb.arange(9)[(x.view(x.dtype.str.replace("f", "i")) % 9)],
    "assignment": assigned,
    "closure": lambda x: pb.jit(lambda y: y * x + y @ x)(np.ones(3)),
    "gradient": lambda x: pb.grad(lambda y: (y * y * x).sum())(x),
    "tangent": lambda x: pb.jvp(pb.sin, x, x)[1],
    "cotangent": lambda x: pb.vjp(pb.jit(pb.sin), x)[1](x)[0],
    "tape": lambda x: backward_with(x, x),
    "lanes": lambda x: pb.vmap(lambda row: row, 1)(x),
    "loop": lambda x: pb.scan(lambda total, row: (total + row, total), x[0], x)[1],
    "branch": lambda x: pb.cond(True, lambda y: y, lambda y: -y, x),
    "factorisation": pb.linalg.inv,
    "identity": pb.jit(lambda x: x),
    "reshaping": lambda x: pb.reshape(x, -1),
    "stopped": pb.stop_gradient,
}
MATRIX = np.array([[4, 1, 0.5], [2, 7, 1], [0.25, 3, 9]], np.float32)


@pytest.mark.parametrize("route", ROUTES)
def test_every_layout_gives_the_same(route):
    expected = ROUTES[route](MATRIX).numpy()
    for x in layouts(MATRIX):
        assert_array_equal(ROUTES[route](x).numpy(), expected, strict=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_later_change_reaches_no_result(route):
    result = ROUTES[route](x := MATRIX.copy())
    x[...] = 0
    assert_array_equal(result, ROUTES[route](MATRIX))


@pytest.mark.parametrize(
    "inner", [lambda f: f, pb.jit, pb.checkpoint, pb.vmap], ids=["plain", "jit", "checkpoint", "vmap"]
)
def test_a_later_change_reaches_no_gradient(inner):
    x, factor, index, mask = np.arange(3.0), np.full(3, 2.0), np.array([0, 0, 2]), np.array([True, True, False])
    f = lambda x: pb.where(mask, inner(lambda y, z: y * y * z)(x, factor)[index], 0).sum()
    x += 1
    w = pb.asarray(x)
    w.attach_grad()
    with ag.record():
        y = f(w)
    pullback, push = pb.vjp(f, x)[1], pb.linearize(f, x)[1]
    for array in (x, factor, index, mask):
        array[...] = 0
    y.backward()
    assert [w.grad.tolist(), pullback(1.0)[0].tolist(), push(np.ones(3)).item()] == [[8, 0, 0], [8, 0, 0], 8]


# Depth


@pytest.mark.parametrize(
    "transform",
    [pb.grad, lambda f: lambda x: pb.vjp(f, x)[0], pb.jacfwd, pb.vmap],
    ids=["grad", "dropped", "forward", "vmap"],
)
def test_a_deep_function_runs_and_is_freed_on_a_small_stack(transform):
    def deep(x):
        for _ in range(100_000):
            x = -x
        return x.sum()

    previous = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: transform(deep)(np.ones(1)).item()).result() == 1
    finally:
        threading.stack_size(previous)


@pytest.mark.parametrize("transform", [pb.jit, pb.grad, pb.vmap])
def test_an_argument_that_contains_itself(transform):
    nested = [np.ones(2)]
    nested.append(nested)
    with pytest.raises(RecursionError):
        transform(lambda x: x[0].sum())(nested)


# Threads and forks


def test_a_child_forked_while_other_threads_compile_and_run():
    busy, x, done = pb.jit(lambda x: pb.sin(x).sum()), np.ones(1 << 20), threading.Event()

    def keep_working(compiling):
        while not done.is_set():
            if compiling:  # a long program, so that most forks land in the compiler's passes
                pb.jit(lambda x: functools.reduce(lambda y, n: pb.cumsum(y[::-1] * n), range(40), x))(x[:50])
            else:
                busy(x)

    def check():
        assert gc.isenabled()
        assert_allclose([busy(x), pb.jit(lambda x: pb.cos(x).sum())(x)], x.size * np.array([np.sin(1), np.cos(1)]))

    busy(x)
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(keep_working, flag) for flag in (False, True)]
        try:
            for _ in range(8):
                in_a_child(check)
        finally:
            done.set()
        assert [worker.result() for worker in workers] == [None, None]


# Interruptions and failures


def interrupted(f, seconds):
    """Whether Ctrl-C, after this much processor time, ended the call."""
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            f()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except KeyboardInterrupt:
        return True
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    return False


def forever(x):
    return pb.while_loop(lambda y: y < 3, lambda y: pb.sin(y) + 1, x)


ENDLESS = {
    "a loop": lambda x, n: forever(x[0]),
    "lanes": lambda x, n: pb.vmap(forever)(x).sum(),
    "a tangent": lambda x, n: pb.jvp(forever, x[0], 1.0)[1],
    "an inner loop": lambda x, n: pb.fori_loop(0, 3, lambda _, y: forever(y), x[0]),
    "a count": lambda x, n: pb.fori_loop(0, n, lambda _, y: pb.sin(y) + 1, x[0]),
    "a fixed count": lambda x, n: pb.fori_loop(0, 2**60, lambda _, y: pb.sin(y) + 1, x[0]),
    "pairs": lambda x, n: pb.sin(x[0] * pb.arange(10**7)[:, None] + pb.arange(10**7)).sum(),
    "a long sum": lambda x, n: pb.sin(x[0] * pb.arange(10**14)).sum(),
}


@pytest.mark.parametrize("work", ENDLESS)
def test_ctrl_c_stops_compiled_code(work):
    def check():
        count = pb.asarray(0)

        @pb.jit
        def f(x, n, go):
            count[...] += 1
            return pb.cond(go, lambda: ENDLESS[work](x, n), lambda: x[0])

        f(x := np.ones(100_000), 2**60, False)
        assert interrupted(lambda: f(x, 2**60, True), 0.05)
        assert (count, f(x, 0, False), count.item()) == (2, 1, 2)

    in_a_child(check)


def stopped_at(wanted, number, f):
    """Raises KeyboardInterrupt on entry to the `wanted` function call of that number. Returns whether there was one."""
    calls, tracing = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if is_ours(frame.f_code.co_filename) and wanted(frame.f_code.co_name) and next(calls) == number:
            raise KeyboardInterrupt

    try:
        sys.settrace(trace)
        f()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracing)
    return False


@pytest.mark.parametrize("outer", [pb.jit, pb.grad, pb.jacfwd, pb.vmap, lambda f: f], ids=lambda f: f.__name__)
def test_ctrl_c_leaves_no_trace_open(outer):
    f = lambda x: pb.fori_loop(0, 2, lambda _, y: y + pb.vmap(pb.square)(x[None]).sum(), 0.0)
    for number in itertools.count():
        stopped = stopped_at(lambda name: name in ("__enter__", "__exit__"), number, lambda: outer(f)(np.ones(2)))
        assert (thread.trace, thread.staging, thread.scope, thread.place) == (None,) * 4
        if not stopped:
            break
    assert number > 5


@pytest.mark.parametrize("route", ["repeated", "new argument type", "recording"])
def test_ctrl_c_writes_all_state_or_none(route):
    count, w, totals = pb.asarray(0), pb.zeros(2), {"sum": pb.zeros(())}

    @pb.jit
    def step(x):
        count[...] += 1
        w[...] += x + 0 * pb.random.uniform()
        totals["sum"] = totals["sum"] + 1

    pb.random.seed(0)
    with ag.record() if route == "recording" else contextlib.nullcontext():
        step(np.float64(1))
        for number in itertools.count():
            x = type("Fresh", (np.float64,), {})(1) if route == "new argument type" else np.float64(1)
            stopped = stopped_at(lambda name: not name.startswith("<"), number, lambda x=x: step(x))
            assert [*w.tolist(), totals["sum"].item(), pb.random.get_state()[1].item()] == [count.item()] * 4
            if not stopped:
                break
    assert number > 1


@on_linux
@pytest.mark.allocator
@pytest.mark.parametrize("needs", ["a result", "an intermediate", "a stack", "an eager array"])
def test_a_failed_allocation_changes_nothing(needs):
    def check():
        count, large = pb.asarray(0), 2**28

        def f(x, trips):
            count[...] += 1
            if needs == "a stack":
                return pb.grad(lambda x: pb.fori_loop(0, trips, lambda _, y: y * pb.cos(y), x).sum())(x)
            ramp = pb.arange(large) * x[0]
            return pb.cumsum(ramp)[::-1] @ ramp if needs == "an intermediate" else ramp

        f, x = pb.jit(f), np.ones(10_000)
        pb.inspect(f, x, large)
        small = pb.jit(lambda x: (x + 1).sum())
        resource.setrlimit(resource.RLIMIT_AS, (mapped_and_resident_bytes()[0] + 2**29, resource.RLIM_INFINITY))
        for _ in range(2):
            with pytest.raises(MemoryError):
                pb.ones(large) + 1 if needs == "an eager array" else f(x, large)
            assert (count, small(x)) == (0, 20_000)

    in_a_child(check)


@pytest.mark.parametrize("n", [10**13, 10**18, 2**70])
@pytest.mark.parametrize(
    "code",
    [
        "pb.zeros(n)", "pb.ones((n, 3)).sum()", "pb.full(n, 2.0)", "pb.empty(n)", "pb.arange(n)", "pb.eye(n)",
        "pb.linspace(0, 1, n)", "pb.tile(x, n)", "pb.repeat(x, n)", "pb.pad(x, n)", "pb.broadcast_to(x, (n, 3)) + 1",
        "pb.random.normal(size=n)", "pb.nn.Linear(n, 3).weight", "pb.scan(lambda c, _: (c, c), x, length=n)",
    ],
)  # fmt: skip
def test_an_absurd_shape_is_refused(transform, n, code):
    with pytest.raises((ValueError, MemoryError, OverflowError)):
        transform(lambda x: eval(code, {"pb": pb, "x": x, "n": n}))(pb.ones(3))


@on_linux
@pytest.mark.allocator
def test_throwaway_compiled_functions_leave_memory_flat():
    def resident_after(first, count):
        for n in range(first, first + count):
            table = np.full(20_000, float(n))
            assert pb.jit(pb.grad(lambda x, n=n, table=table: (x * table).sum() + x * n))(1.0) == 20_001 * n
        gc.collect()
        return mapped_and_resident_bytes()[1]

    def check():
        before = resident_after(0, 60)
        assert resident_after(60, 200) - before < 200 * 8192  # llvmlite keeps 1.5 kB for each module

    in_a_child(check)


# Names


@pytest.mark.parametrize(
    "name", ['"}\n@x = global i8 0 ;', "\\00%\0", "</text><script>&", "{0}{name}%s", "é\ud800", "main"]
)
def test_names_stay_text(name):
    plain = name.replace("\0", "").replace("\ud800", "")  # as Python requires of files and functions
    f = eval(compile("lambda tree: {key: x[x.astype(int)] for key, x in tree.items()}", plain, "eval"))
    f.__name__ = f.__qualname__ = plain
    compiled = pb.jit(f)
    for _ in range(2):
        assert compiled({name: np.array([1.0, 0.0])})[name].tolist() == [0, 1]
    with pytest.raises(IndexError):
        compiled({name: np.array([1.0, 5.0])})
    graph = pb.graph.Graph()
    doubled = pb.graph.rename(graph.input(np.ones(2), name=name) * 2, name + "2")
    assert graph.compile([doubled]).execute()[0].tolist() == [2, 2]


# Past 2**31 elements

HUGE = 2**31 + 77


@pytest.mark.huge
@pytest.mark.parametrize(
    "formula",
    [
        "(x + 1)[-3:]", "x.sum()", "x.argmax()", "x[::-1].argmax()", "x[i]", "x[2**31 :][-2:]", "(x == 9).any()",
        "x[1:].reshape(2, -1).max(1)", "x[1:].reshape(-1, 2).sum(0)", "x[1:].reshape(2, -1).T.reshape(-1)[i - 1]",
        "xp.concatenate([x[5:], x[:5]])[i - 5]", "xp.where(x > 3, x, -x)[i]", "xp.cumsum(x, dtype='int8')[i]",
        "assigned_at(x, i)[-3:]",
    ],
)  # fmt: skip
def test_arrays_past_two_to_the_31(transform, formula):
    def assigned_at(x, i):
        y = x.copy()
        y[i] = 5
        return y

    x, i = np.zeros(HUGE, np.int8), np.array([HUGE - 2, 2**31, 7])
    x[i] = 9, 4, 2
    f = lambda xp, x, i: eval(formula, {"xp": xp, "x": x, "i": i, "assigned_at": assigned_at})
    assert_array_equal(transform(lambda x, i: f(pb, x, i))(pb.asarray(x, copy=False), i), f(np, x, i))


@pytest.mark.huge
def test_a_compiled_result_past_two_to_the_31():
    x = np.zeros(HUGE, np.int8)
    x[-1] = 3
    y = pb.jit(lambda x: x[::-1] + x + 1)(x).numpy()
    assert (y[0], y[-1], np.count_nonzero(y == 1)) == (4, 4, HUGE - 2)
