"""What crosses into and out of a script, and how it composes with the rest."""

import ast
import importlib.util
import linecache
import pickle
import re
import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import pullback as pb
from scripting.script_checks import assert_as_python

X = np.array([0.5, -1.0, 2.0])


@pb.script
def positive_cubes(x):
    total = 0
    for v in x:
        if v > 0:
            total += v**3
    return total


SLOPE, CURVATURE = 3 * X**2 * (X > 0), np.diag(6 * X * (X > 0))


def test_every_transform_takes_a_script(transform):
    np.testing.assert_allclose(transform(pb.grad(positive_cubes))(X), SLOPE)
    np.testing.assert_allclose(transform(pb.hessian(positive_cubes))(X), CURVATURE)
    np.testing.assert_allclose(transform(lambda x: pb.jvp(positive_cubes, (x,), (X,))[1])(X), SLOPE @ X)
    np.testing.assert_allclose(transform(pb.vmap(positive_cubes))(np.stack([X, -X])), [8.125, 1])


def test_the_tape_records_a_script():
    x = pb.array(X)
    x.attach_grad()
    with pb.autograd.record():
        y = 2 * positive_cubes(x)
    y.backward()
    np.testing.assert_allclose(x.grad, 2 * SLOPE)


def test_a_script_may_use_transforms():
    def newton(a):
        def residual(x):
            return x * x - a if x > 0 else x

        x = a
        for _ in range(8):
            x -= residual(x) / pb.grad(residual)(x)
        return x

    assert pb.grad(pb.script(newton))(4.0) == pytest.approx(0.25)


class Gated(pb.nn.Module):
    def __init__(self):
        self.layers = [pb.nn.Linear(3, 3) for _ in range(2)]

    def forward(self, x):
        for layer in self.layers:
            if x.sum() > 0:
                x = -x
            x = layer(x)
        return x.sum()


def test_a_module_is_converted_and_differentiated():
    model, x = Gated(), X.astype(np.float32)
    loss = lambda model: model(pb.asarray(x))
    found, expected = pb.grad(pb.script(loss))(model), pb.grad(loss)(model)
    for ours, eager in zip(found.parameters(), expected.parameters(), strict=True):
        np.testing.assert_allclose(ours, eager, rtol=1e-5)


def shift(x, y):
    for i in range(1, len(x)):
        x[i] = y[i - 1]


def test_one_array_may_be_passed_twice():
    x = X.copy()
    pb.script(shift)(x, x)
    assert x.tolist() == [0.5] * 3


def test_a_strided_argument_is_written_through():
    m = np.zeros((3, 2))
    pb.script(shift)(m[:, 1], X)
    assert m.tolist() == [[0, 0], [0, 0.5], [0, -1]]


def test_overlapping_arguments_are_refused_and_stay_as_they_were():
    x = np.arange(4.0)
    with pytest.raises(TypeError, match="shares memory"):
        pb.script(shift)(x[1:], x[:3])
    assert x.tolist() == [0, 1, 2, 3]


def _with_scratch(x, scratch):
    scratch[:] = x * x
    return scratch.sum()


def test_a_numpy_argument_never_swallows_a_derivative():
    scratch, scripted = np.zeros(3), pb.script(_with_scratch)
    np.testing.assert_allclose(pb.grad(scripted)(X, scratch), 2 * X)
    np.testing.assert_allclose(scratch, X * X)
    with pytest.raises(TypeError, match=r"pb\.array"):
        pb.grad(lambda x: scripted(x, scratch) + scratch.sum())(X)


@dataclass
class Body:
    position: np.ndarray
    spare: np.ndarray
    time: float
    steps: int
    log: list

    def advance(self, dt):
        for _ in range(3):
            self.spare[:] = self.position * (1 + dt)
            self.position, self.spare = self.spare, self.position
            self.time += dt
        self.steps += 1
        self.log.append(self.time)
        return self


def test_changes_to_objects_reach_the_caller():
    ours, theirs = (Body(X.copy(), np.zeros(3), 0.0, 0, []) for _ in range(2))
    advance = pb.script(ours.advance)
    for _ in range(3):
        assert advance(0.1) is ours
        theirs.advance(0.1)
    np.testing.assert_allclose(ours.position, theirs.position)
    assert (type(ours.position), type(ours.time), type(ours.steps)) == (np.ndarray, float, int)
    assert (ours.time, ours.steps, ours.log) == (theirs.time, 3, theirs.log)


def test_long_lists_of_numbers_cross_both_ways():
    def accumulate(values, counts):
        for i in range(1, len(values)):
            values[i] += values[i - 1] * counts[i]
        return values[-1]

    assert_as_python(accumulate, [0.5] * 40, [1, -1] * 20)


def test_numbers_compile_again_only_for_a_shape():
    def grow(rate, steps, size):
        y = np.ones(size)
        for _ in range(steps):
            y *= rate
        return y

    scripted = pb.script(grow)
    calls = [(1.0 + n / 10, n, 2) for n in range(2, 7)]
    for args in [*calls, (2.0, 3, 4)]:
        np.testing.assert_allclose(scripted(*args), grow(*args))
    assert len({id(scripted.prepared(args, {})[0]) for args in calls}) == 1


def test_a_changed_constant_is_seen():
    outside = SimpleNamespace(scale=2.0, table=np.ones(100_000))
    scripted = pb.script(lambda x: outside.scale * x + outside.table[77_777])
    for n in range(12):
        outside.table[77_777] = n // 3
        outside.scale += n % 4 == 0
        assert scripted(1.0) == outside.scale + n // 3


def test_compile_time_does_not_depend_on_the_trips():
    def decay(x, trips):
        history = []
        for _ in range(trips):
            x = np.sin(x)
            history.append(x)
        return np.array(history).sum()

    short, long = (str(pb.script(decay).prepared((X, trips), {})[0].program) for trips in (500, 50_000))
    assert short.count("\n") == long.count("\n")


def test_each_distinct_call_of_a_recursion_is_compiled_once():
    def tree(x, depth):
        return x if depth == 0 else tree(np.sin(x), depth - 1) + tree(np.cos(x), depth - 1)

    leaves = np.array([0.3])
    for _ in range(18):
        leaves = np.concatenate([np.sin(leaves), np.cos(leaves)])
    assert pb.script(tree)(0.3, 18) == pytest.approx(leaves.sum())


def test_numbas_functions_are_converted():
    numba = pytest.importorskip("numba")

    @numba.njit
    def square(v):
        return v * v

    @numba.njit(parallel=True)
    def squares(x):
        total = 0.0
        for i in numba.prange(len(x)):
            total += square(x[i])
        return total

    np.testing.assert_allclose(pb.grad(pb.script(squares))(X), 2 * X)


def test_numbas_lists_dtypes_and_ufuncs():
    numba = pytest.importorskip("numba")

    @numba.vectorize
    def ramp(v, floor):
        return v * v if v > floor else floor

    @numba.njit
    def total(x):
        kept = numba.typed.List()
        for v in x:
            if v > 0:
                kept.append(v)
        copies = np.zeros(len(kept), dtype=numba.float64)
        for i in range(len(kept)):
            copies[i] = numba.float64(kept[i])
        return copies.sum() + ramp(x, 0.7).sum()

    np.testing.assert_allclose(pb.grad(pb.script(total))(X), (X > 0) + 2 * X * (X > 0.7))


def test_print_acts_at_run_time(capsys):
    def report(x):
        for i, v in enumerate(x):
            if v > 0:
                print(f"{i}: {v:.1f}", x[:i], [float(v), "a"], sep="|")
        return x.sum()

    report(X)
    expected, scripted = capsys.readouterr().out, pb.script(report)
    for call in (scripted, scripted, pb.grad(scripted)):
        call(X)
        assert capsys.readouterr().out == expected


class TooLargeError(Exception):
    pass


def _guarded(x):
    total = 0.0
    for v in x:
        assert v != 7, "seven"
        if v > 10:
            raise TooLargeError(f"{v} is too large")
        total += 1 / float(v - 3)
    return total


@pytest.mark.parametrize(
    ("bad", "kind", "text"),
    [(7, AssertionError, "seven"), (11, TooLargeError, "11.0 is too large"), (3, ZeroDivisionError, "division")],
)
def test_errors_are_raised_at_run_time(bad, kind, text):
    scripted = pb.script(_guarded)
    assert scripted(X) == pytest.approx(_guarded(X))
    with pytest.raises(kind, match=text):
        scripted(np.array([1.0, bad, 2.0]))


def test_a_traceback_has_the_users_lines_and_few_others():
    def helper(x):
        for i in range(3):
            if x[i] > 0:
                x = x + np.ones(4)
        return x

    def outer(x):
        return helper(x)

    with pytest.raises(ValueError, match="broadcast") as caught:
        pb.script(outer)(X)
    entries = traceback.extract_tb(caught.tb)
    assert [(x.name, x.line) for x in entries[-2:]] == [("outer", "return helper(x)"), ("helper", "x = x + np.ones(4)")]
    assert len(entries) <= 5


def test_one_setting_runs_plain_python(monkeypatch):
    monkeypatch.setenv("PULLBACK_DISABLE_SCRIPT", "1")
    assert type(positive_cubes(X)) is np.float64


def test_a_notebooks_cell_has_source_and_exec_has_none():
    code, namespace = "def double(x):\n    return 2 * x\n", {}
    exec(compile(code, "<cell 1>", "exec"), namespace)
    with pytest.raises(OSError, match="source of double cannot be found"):
        pb.script(namespace["double"])(1.0)
    linecache.cache["<cell 1>"] = len(code), None, code.splitlines(True), "<cell 1>"
    assert pb.script(namespace["double"])(1.0) == 2


def test_a_cell_is_compiled_statement_by_statement():
    cell = "import math\ndef f(x):\n    return sum([math.sin(x) for k in 'ab' if k in {'a', 'c'}])\n"
    linecache.cache["<cell 2>"], namespace = (len(cell), None, cell.splitlines(True), "<cell 2>"), {}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell 2>", "exec"), namespace)
    assert_as_python(namespace["f"], 1.0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 2 * x", "return 30 * x"),
        ("y = 3; return x - y", "y = 3; return y - x"),
        ("return x", "return -x"),
        ("return x if x > 0 else 1", "return x if not x > 0 else 1"),
        ("return {'a': x, 'b': 0}['a']", "return {'a': x, 'b': 0}['b']"),
        ("return sum(2 * y for y in [x])", "return sum(3 * y for y in [x])"),
        ("if x:\n        x += 1\n        x *= 2\n    return x", "if x:\n        x += 1\n    x *= 2\n    return x"),
    ],
)
def test_a_file_that_has_changed_is_not_trusted(tmp_path, old, new):
    (path := tmp_path / "model.py").write_text(f"def f(x):\n    {old}\n")
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(f"def f(x):\n    {new}\n")
    with pytest.raises(OSError, match="has changed"):
        pb.script(module.f)(1.0)


def test_a_script_can_be_pickled():
    assert pickle.loads(pickle.dumps(positive_cubes)) is positive_cubes
    assert pickle.loads(pickle.dumps(pb.script(_guarded)))(X) == pytest.approx(_guarded(X))


def test_inspect_sees_unrolled_loops_through_transforms(capsys):
    def apply_all(x):
        for function in (np.sin, np.cos):
            x = function(x)
        return x.sum()

    report = pb.inspect(pb.grad(pb.script(apply_all)), X)
    line = apply_all.__code__.co_firstlineno + 1
    assert re.fullmatch(
        rf"the loop at test_calls.py, line {line}, because it goes over a Python tuple", report.unrolled
    )
    assert report.unrolled in capsys.readouterr().out
