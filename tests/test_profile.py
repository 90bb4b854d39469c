import linecache
import math

import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from pullback import profiling

pytestmark = pytest.mark.on_cpu


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", 0.001)


def by_text(report):
    return {linecache.getline(x.file, x.line).strip(): x for x in report.lines}


def test_each_line_has_its_forward_and_backward_time(capsys):
    def loss(w, x):
        h = pb.tanh(x @ w)
        y = pb.linalg.solve(h + 40 * pb.eye(40), x)
        return pb.sin(y).sum()

    report = pb.profile(pb.grad(loss), np.eye(40), np.ones((40, 40)))
    lines = by_text(report)
    for text in ("h = pb.tanh(x @ w)", "y = pb.linalg.solve(h + 40 * pb.eye(40), x)"):
        assert min(lines[text].forward, lines[text].backward) > 0
    totals = [x.total for x in report.lines]
    assert totals == sorted(totals, reverse=True)
    assert sum(totals) == pytest.approx(report.seconds)
    assert f"test_profile.py, line {lines['h = pb.tanh(x @ w)'].line}: h = pb.tanh" in capsys.readouterr().out


def test_fused_lines_share_a_loop_by_their_costs():
    def f(x):
        y = x + 1
        return y**x

    lines = by_text(pb.profile(f, np.ones(500)))
    assert lines["return y**x"].forward > 5 * lines["y = x + 1"].forward > 0
    assert not any(x.backward for x in lines.values())


def test_the_loop_back_of_a_script_with_a_size():
    @pb.script
    def f(x, n):
        y = np.zeros(n)
        for i in range(1, n):
            y[i] = math.sin(y[i - 1] * x[i] + 1)
        return y.sum()

    line = by_text(pb.profile(pb.grad(f), np.ones(300), 300))["y[i] = math.sin(y[i - 1] * x[i] + 1)"]
    assert min(line.forward, line.backward) > 0
    assert not any(x.backward for x in pb.profile(f, np.ones(300), 300).lines)


def test_a_step_on_the_tape_with_sparse_data_writes_nothing():
    w = pb.ones(30)
    w.attach_grad()

    def step(a):
        with pb.autograd.record():
            loss = pb.exp(a @ w).sum()
        loss.backward()
        w[:] -= w.grad

    report = pb.profile(step, pb.asarray(scipy.sparse.eye_array(30, format="csr")))
    assert by_text(report)["loss = pb.exp(a @ w).sum()"].backward > 0
    assert w.tolist() == [1] * 30


def test_failures():
    with pytest.raises(IndexError, match=r"test_profile\.py"):
        pb.profile(lambda x, i: x[i], np.ones(3), np.array(3))
    with pytest.raises(TypeError, match="outermost"):
        pb.grad(lambda x: pb.profile(pb.sin, x).seconds)(1.0)
    assert pb.profile(lambda x: x, np.ones(3)).lines == []


def test_a_function_that_prints_is_called_four_times(capsys):
    pb.profile(lambda x: pb.debug_print("seen {}", x), np.ones(3))
    assert capsys.readouterr().out.count("seen [") == 4
