"""The eager tape: flags, variables and backward passes."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import autograd as ag

X = np.array([0.5, 1.0, 2.0])


def flags():
    return ag.is_recording(), ag.is_training()


def test_flags_nest_and_survive_exceptions():
    assert flags() == (False, False)
    with ag.record():
        assert flags() == (True, True)
        with ag.pause():
            assert flags() == (False, False)
            with ag.train_mode():
                assert flags() == (False, True)
            with ag.record(train_mode=False):
                assert flags() == (True, False)
        with pytest.raises(KeyError), ag.pause(train_mode=True), ag.predict_mode():
            raise KeyError
        assert flags() == (True, True)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(flags).result() == (False, False)
    assert flags() == (False, False)
    assert ag.record()(flags)() == (True, True)


def test_members_need_no_import_of_autograd():
    code = "import pullback as pb; x = pb.ones(2); x.attach_grad(); x.backward(); assert x.grad.tolist() == [1, 1]"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_gradient(dtype):
    x = pb.asarray(X, dtype)
    assert x.grad is None
    assert not x.fresh_grad
    x.attach_grad()
    assert_array_equal(x.grad, np.zeros(3, dtype), strict=True)
    with ag.record():
        h = x * x
        y = h * x + h.max()
    assert h.grad is None
    y.backward()
    assert_array_equal(x.grad, (3 * X**2 + [0, 0, 12]).astype(dtype), strict=True)
    assert x.fresh_grad is True


def test_requests_and_own_buffers():
    xs, buffers = [pb.asarray(X) for _ in range(4)], [pb.full(3, 7.0) for _ in range(4)]
    ag.mark_variables(xs, buffers, ["write", "add", "null", "write"])
    for _ in range(2):
        with ag.record():
            y = 2 * xs[0] + 3 * xs[1] + xs[2]
        y.backward()
    assert [g[0].item() for g in buffers] == [2, 13, 7, 7]
    assert [x.fresh_grad for x in xs] == [True, True, False, False]
    assert all(x.grad is g for x, g in zip(xs, buffers, strict=True))
    xs[0].fresh_grad = False
    assert not xs[0].fresh_grad


def test_grad_can_be_assigned(variable):
    x = variable(X)
    x.grad = [1, 2, 3]
    x.grad *= 2
    assert x.grad.tolist() == [2, 4, 6]
    assert x.fresh_grad
    x.grad = None
    assert (x.grad.tolist(), x.fresh_grad) == ([0, 0, 0], False)


@pytest.mark.parametrize("inside", [False, True])
def test_an_update_keeps_a_variable(variable, inside):
    w = variable(X)
    with ag.record() if inside else ag.predict_mode():
        for _ in range(4):
            with ag.record():
                loss = (w * w).sum()
            loss.backward()
            w -= 0.25 * w.grad
    assert_allclose(w, X / 16)


def test_assignment_is_differentiated_and_changes_nothing_saved(variable):
    x = variable(X)
    with ag.record():
        y = x * x
        x[0] = 5 * x[1]
        y += x
        y[2] *= 2
    x += 100
    y.backward()
    assert_allclose(x.grad, [1, 2 + 1 + 5, 2 * (4 + 1)])


def test_heads_and_rows(variable):
    x = variable(np.arange(6.0).reshape(3, 2))
    with ag.record():
        a, b, c = x
        heads = [a * b, c.sum(), x.T]
    ag.backward(heads, [np.array([1.0, 2.0]), None, 10])
    assert_allclose(x.grad, np.array([[2, 6], [0, 2], [1, 1]]) + 10)


def test_later_recordings_continue_and_pauses_cut(variable):
    x = variable(X)
    with ag.record():
        h = x * x
    outside = h.copy()
    with ag.record():
        with ag.pause():
            paused = h.copy() + x
        y = h * 3 + x * (outside + paused + h.detach() + pb.stop_gradient(h))
    y.backward()
    assert_allclose(x.grad, 6 * X + 4 * X**2 + X)


@pytest.mark.parametrize("made", [lambda x: x * 2, pb.stop_gradient])
def test_attaching_cuts_the_past(variable, made):
    x = variable(X)
    with ag.record():
        h = made(x)
        h.attach_grad()
        y = h * 5
    y.backward()
    assert (h.grad.tolist(), x.fresh_grad) == ([5, 5, 5], False)


def test_a_piecewise_constant_has_the_gradient_zero(variable):
    x = variable(X)
    x.grad = 9
    with ag.record():
        y = pb.floor(x)
    y.backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_recorded_values_steer_python(variable):
    x = variable(X)
    with ag.record():
        y = x
        while y.sum() < 10:
            y = y * 2
        assert_array_equal(y.numpy(), 4 * X)
        assert float(y[0]) == 2
        z = y[y > 3].sum() + y[y.argmin()] + y[: y.argmax()].sum()
    z.backward()
    assert x.grad.tolist() == [8, 8, 4]


def test_a_second_pass_needs_retain_graph(variable):
    x = variable(X, "add")
    with ag.record():
        y = pb.exp(x)
    y.backward(retain_graph=True)
    y.backward()
    for again in (y.backward, lambda: ag.grad(y, x), lambda: ag.get_symbol(y)):
        with pytest.raises(RuntimeError, match=r"(?s)test_tape\.py.*retain_graph"):
            again()
    assert_allclose(x.grad, 2 * np.exp(X))


def test_saved_values_are_freed_as_the_pass_goes(variable):
    freed = []

    class Probe(ag.Function):
        def forward(self, x):
            return x

        def backward(self, dy):
            freed.append(saved() is None)
            return dy

    x = variable(X)
    with ag.record():
        h = pb.exp(Probe()(x))
        y = pb.sin(h)
    saved = weakref.ref(h.numpy().base)
    del h
    assert saved() is not None
    y.backward()
    assert freed == [True]


@pytest.mark.parametrize("run", [True, False])
def test_a_deep_tape(variable, run):
    x = variable([1.0])
    with ag.record():
        y = first = pb.exp(x)
        for _ in range(100_000):
            y = y * 1.00001
    saved = weakref.ref(first.numpy().base)
    if run:
        y.backward()
        assert_allclose(x.grad, np.e * 1.00001**100_000)
    gc.disable()
    del y, first
    gc.enable()
    assert saved() is None


def test_higher_derivatives(variable):
    x = variable(X)
    with ag.record():
        y = pb.exp(2 * x) + x[::-1] ** 2
    first = ag.grad(y, x, create_graph=True)
    (second,) = ag.grad(first, [x], create_graph=True)
    assert not x.fresh_grad
    assert_allclose(first, 2 * np.exp(2 * X) + 2 * X)
    assert_allclose(second, 4 * np.exp(2 * X) + 2)
    second.backward()
    assert_allclose(x.grad, 8 * np.exp(2 * X))


def test_a_constant_gradient_has_the_derivative_zero(variable):
    x = variable(X)
    x.grad = 9
    with ag.record():
        y = 3 * x
    ag.grad(y, x, create_graph=True).backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_unrolled_descent_is_differentiable(variable):
    """The gradient by an intermediate, 60 times over: w becomes w (1 - rate)**60."""
    w, rate = variable(2.0), variable(0.01)
    with ag.record():
        fast = w
        for _ in range(60):
            fast = fast - rate * ag.grad(fast * fast / 2, fast, create_graph=True)
    fast.backward()
    assert_allclose([w.grad, rate.grad], [0.99**60, -120 * 0.99**59])


def test_grad_by_several_and_through_head_gradients(variable):
    x, v, unused = variable(X), variable(X + 1), variable([1.0])
    with ag.record():
        h = x.prod() * x
        y = h * h
    dx, dh, du = ag.grad(y, [x, h, unused], v, create_graph=True)
    assert_allclose(dh, 2 * X * (X + 1))
    assert_allclose(dx, 2 * X * (X + 1) + 2 * (X**2 * (X + 1)).sum() / X)
    assert du.tolist() == [0]
    assert_allclose(ag.grad(dh, v), 2 * X)


def test_grad_and_loss(transform):
    x = pb.asarray(X)
    (da, db), y = transform(ag.grad_and_loss(lambda a, b: a * a * b["k"]))(x, {"k": x})
    assert_allclose([da, db["k"], y], [2 * X**2, X**2, X**3])
    assert x.grad is None
    f = lambda a, mode, b: a + b if mode == "add" else a * b
    assert_allclose(ag.grad_and_loss(f, [2, 0])(X, "times", 2 * X)[0], [X, 2 * X])
    assert_allclose(ag.grad_and_loss(f, 2)(X, "add", 1.0)[0], [3])
    assert_allclose(ag.grad_and_loss(lambda a: 1.0)(X)[0], [0 * X])
    slope = lambda a: ag.grad_and_loss(pb.sin)(a)[0][0]
    assert_allclose(ag.grad_and_loss(slope)(X)[0], [-np.sin(X)])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_variable_has_its_own_gradient(variable, clone):
    x = variable(X, "add")
    x.grad = 1
    twin = clone(x)
    twin.backward()
    assert (twin.grad.tolist(), x.grad.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_threads_record_at_once(variable):
    def work(n):
        x = variable(X)
        for _ in range(20):
            with ag.record():
                y = x**n
            y.backward()
        return x.grad

    with ThreadPoolExecutor(8) as pool:
        assert_allclose(list(pool.map(work, range(8))), [n * X ** (n - 1) for n in range(8)])


@pytest.mark.parametrize(
    ("kind", "message", "attempt"),
    [
        (TypeError, "int64", lambda x, y: pb.arange(3).attach_grad()),
        (ValueError, "grad_req", lambda x, y: x.attach_grad("sum")),
        (ValueError, "stype", lambda x, y: x.attach_grad(stype="dense")),
        (RuntimeError, "record", lambda x, y: (x * 2).backward()),
        (RuntimeError, "attach_grad", lambda x, y: ag.grad(y, pb.ones(3))),
        (RuntimeError, "constant", lambda x, y: ag.grad(y, ag.record()(pb.stop_gradient)(x))),
        (TypeError, "no derivative", lambda x, y: ag.record()(pb.argmax)(x).backward()),
        (ValueError, "shape", lambda x, y: y.backward(pb.ones(2))),
        (ValueError, "2 heads", lambda x, y: ag.backward([y, y], [None])),
        (TypeError, "ndarray", lambda x, y: ag.mark_variables(x, np.zeros(3))),
        (ValueError, "float32", lambda x, y: ag.mark_variables(x, pb.zeros(3, "float32"))),
        (ValueError, "1 gradients", lambda x, y: ag.mark_variables([x, y], [x.grad])),
        (TypeError, "not a variable", lambda x, y: setattr(y, "fresh_grad", True)),
        (TypeError, "argnum", lambda x, y: ag.grad_and_loss(pb.sin, 1)(x)),
    ],
)
def test_errors(variable, kind, message, attempt):
    x = variable(X)
    with ag.record():
        y = x * x
    with pytest.raises(kind, match=message) as caught:
        attempt(x, y)
    assert "test_tape.py" in str(caught.value)
    assert flags() == (False, False)
