"""What people write around their numerics: containers, validation, logs and library calls."""

import bisect
import collections
import enum
import heapq
import itertools
import logging
import math
import traceback
import warnings

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu, spsolve

import pullback as pb
from scripting.script_checks import assert_as_python, assert_slope

X = 0.7 + 0.5 * np.sin(np.arange(20.0) ** 2)
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


class Stack:
    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


@program
def truth_of_an_object(x):
    none, some = Stack(), Stack()
    for v in x:
        if v > 5:
            none.items.append(v)
        if v > 1:
            some.items.append(v)
    return x[0] if none else x[1], x[2] if some else x[3]


@program
def itertools_on_a_filled_list(x):
    ys = [v * v for v in x[:5]]
    steps = sum(abs(b - a) for a, b in itertools.pairwise(ys))
    pairs = sum(a * b for a, b in itertools.combinations(ys, 2))
    return steps, pairs, list(itertools.accumulate(ys)), sum(itertools.chain.from_iterable([ys, ys]))


@program
def itertools_gives_views(x):
    rows = x[:6].reshape(3, 2) * 1
    for a, b in itertools.combinations(rows, 2):
        a += b * b
    return rows


@program
def sparse_constants(x):
    a, u = scipy.sparse.diags([-1.0, 3.0, -0.5], [-1, 0, 1], shape=(4, 4), format="csc"), x[:4]
    lu = splu(a)
    for _ in range(3):
        u = lu.solve(a * u + u * a + a.dot(u * u) + (x[5] * a) @ u)
    return u


@program
def sparse_assembly(x):
    rows, columns, values = [], [], []
    for i in range(5):
        rows.append(i % 3)
        columns.append(i // 2)
        values.append(x[i])
    a = scipy.sparse.coo_matrix((values, (rows, columns)), shape=(3, 3)) + scipy.sparse.diags(3 + x[:3])
    return spsolve(a.tocsr(), np.ones(3))


@program
def dijkstra(x):
    lengths, distances, heap = x[:16].reshape(4, 4) ** 3, [math.inf] * 4, [(0, 0)]
    while heap:
        distance, node = heapq.heappop(heap)
        if distance < distances[node]:
            distances[node] = distance
            for other in range(4):
                heapq.heappush(heap, (distance + lengths[node, other], other))
    return distances


@program
def queue_of_events(x):
    events = [(v, i) for i, v in enumerate(x) if v > 0.6]
    events.reverse()
    first = events.pop(0)
    events.insert(-2, (x[0], 7))
    events.remove(events[3])
    ordered = sorted(events)
    bisect.insort(ordered, first)
    return np.array(ordered), x[first[1]], events[1], bisect.bisect([0.0, 0.5, 1.0], x[1])


@program
def numpy_helpers(x):
    a = x.reshape(4, 5) * 1
    i, j = np.unravel_index(a.argmax(), a.shape)
    a[np.ix_([i, 3 - i], np.array([j, 0]))] += x[:2]
    clip = np.vectorize(lambda v, top: v * v if v < top else top)
    return clip(a, top=x[:5]), np.apply_along_axis(lambda line: np.outer(line[:2], line), 0, a)


@program
def validation(x, options={"norm": "l2"}):  # noqa: B006
    try:
        a, b = x[:2]
        scale = math.sqrt(a)
    except (TypeError, ValueError) as failure:
        raise ValueError("need two positive numbers") from failure
    for i in range(6):
        try:
            rate = 1.0
            rate = options["rate"]
        except KeyError as failure:
            rate += len(failure.args)
        else:
            rate = 0
        try:
            return len(b)
        except TypeError:
            scale += rate * x[i]
    match options["norm"]:
        case "l1" | None:
            return abs(scale)
        case "l2" if b > 0:
            return scale**2
        case _:
            raise ValueError


@program
def alignment(x, s="GATTACA" * 20, t="CATXG" * 20):
    """It has too many trips to be unrolled."""
    score, status = 0, "none"
    for i in range(len(s)):
        for j in range(len(t)):
            if s[i] == t[j] and t[-j] in "ACG":
                score += x[i % 7] * x[j % 3]
                status = "late" if i > 200 * x[0] else "early"
    return score if status != "none" else 0.0, status in ("late", "none"), status == "early"


@program
def letters_as_keys(x, s="ACCA"):
    weights, total = {"a": x[0], "c": x[1]}, 0
    for i in range(len(s)):
        total += weights[s[i].lower()] * ord(s[i])
    return total


def test_a_text_that_the_run_chooses_is_returned():
    def solve(x, tolerance):
        info = {"status": "maxiter"}
        for _ in range(5):
            if (x := x / 2) < tolerance:
                info["status"] = "converged"
                break
        return info, f"{info['status']} at {x}"

    assert_as_python(solve, 1.0, 0.1)
    assert_as_python(solve, 1.0, 0.001)


Phase = enum.Enum("Phase", "RISING FALLING")
Term = collections.namedtuple("Term", "value order")


@program
def series_with_a_state(x):
    terms, phase = [Term(1, 0)], Phase.RISING
    while terms[-1].value > 1e-3:
        k = terms[-1].order + 1
        terms.append(Term((3 * x[0]) ** k / math.factorial(k), k))
        if phase is Phase.RISING and terms[-1].value < terms[-2].value:
            phase = Phase.FALLING
    np.testing.assert_array_less(0, x)
    return np.fromiter((term.value for term in terms), float).sum(), phase == Phase.FALLING


@pytest.mark.parametrize("f", PROGRAMS)
def test_program(f):
    assert_as_python(f, X)
    assert_slope(f, X)


def test_jit_of_a_transform_finds_sizes_and_settings():
    @pb.script
    def f(x, n, config, scale=1):
        y = np.zeros(n)
        for i in range(config["trips"]):
            y[i % n] += config["activation"](x) * config["rate"]
        return scale * (y.sum() if config["norm"] == "sum" else y.max())

    slope = pb.jit(pb.grad(f))
    for n, norm, count in [(2, "sum", 6), (2, "max", 3), (3, "max", 2)]:
        config = {"trips": 6, "activation": np.sin, "rate": 0.5, "norm": norm}
        assert slope(1.0, n, config, scale=3) == pytest.approx(3 * count * 0.5 * np.cos(1.0))
    with warnings.catch_warnings(action="error"):  # of compiling again and again: the other numbers stay traced
        for k in range(20):
            assert slope(0.1 * k, 3, config | {"rate": 1.0 + k}, scale=k) == pytest.approx(
                k * 2 * (1 + k) * np.cos(0.1 * k)
            )
    with pytest.raises(ValueError, match="negative"):
        pb.jit(pb.grad(f))(1.0, -1, config)


@pytest.mark.parametrize("f", [lambda a, x: a * x, lambda a, x: a**2, lambda a, x: a.sum(1), lambda a, x: a[0]])
def test_what_the_two_families_of_sparse_matrices_disagree_on(f):
    a = scipy.sparse.csr_matrix([[1.0, 2], [0, 3]])
    dense = lambda x: x.toarray() if hasattr(x, "toarray") else getattr(x, "A", x)
    scaled = pb.script(lambda a, x: f(x[0] * a, x))
    for g, given in [(pb.script(f), a), (pb.jit(pb.script(f)), a), (scaled, X[0] * a)]:
        np.testing.assert_allclose(dense(g(a, X[:2])), dense(f(given, X[:2])))
        with pytest.raises(TypeError, match="csr_matrix"):  # such an array is of neither family
            g(pb.asarray(a), X[:2])


def test_a_handler_raises_its_own_error_or_the_same_again():
    @pb.script
    def f(x, options):
        try:
            return x * options["a"] / len(options["b"])
        except KeyError as failure:
            if failure.args == ("b",):
                raise
            raise ValueError("a is missing") from None

    with pytest.raises(ValueError, match="a is missing"):
        f(X, {})
    with pytest.raises(KeyError, match="b"):
        f(X, {"a": 1})


def test_warnings_and_logs_come_from_each_run_and_the_users_line(caplog):
    log = logging.getLogger("solver")

    @pb.script
    def f(x):
        log.warning("at %.1f", x)
        if x > 1:
            warnings.warn(f"{x:.0f} is large", RuntimeWarning, stacklevel=1)
        return x * x

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [pb.grad(f)(x) for x in (0.5, 2.0, 3.0)] == [1, 4, 6]
    assert [(str(w.message), w.filename) for w in caught] == [("2 is large", __file__), ("3 is large", __file__)]
    assert [(r.getMessage(), r.funcName) for r in caplog.records] == [(f"at {x}", "f") for x in (0.5, 2.0, 3.0)]


@pytest.mark.parametrize("i", [99, 1])
def test_the_traceback_of_a_run_ends_at_the_users_line(i):
    @pb.script
    def f(x, i):
        return x[int(x[0]) + i] + math.sqrt(i - 5 * x[0])

    with pytest.raises(IndexError if i == 99 else ValueError) as caught:
        f(X, np.array(i))
    assert "math.sqrt" in traceback.extract_tb(caught.tb)[-1].line
