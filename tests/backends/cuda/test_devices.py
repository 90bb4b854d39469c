"""What users see of devices."""

import copy
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pullback as pb
from backends.cuda.comparing import assert_close, from_gpu, normal, to_gpu, training_step
from pullback.backends.cuda import driver

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.0, 3.0]])


def same_on_both(f, *args):
    assert_close(from_gpu(f(*to_gpu(args))), f(*map(pb.asarray, args)))


def test_there_and_back():
    x = pb.asarray(X).to_device("cuda")
    assert (x.device, x.to_device("cpu").device) == ("cuda", "cpu")
    assert x.to_device("cuda") is x
    assert x.to_device("cpu").tolist() == x.tolist() == np.asarray(x).tolist() == X.tolist()
    assert repr(x.reshape(6)) == "Array([ 0.5, -1. ,  2. ,  1.5,  0. ,  3. ], dtype=float64, device='cuda')"
    assert copy.deepcopy(x).device == "cuda"
    assert pickle.loads(pickle.dumps(x)).tolist() == X.tolist()
    with pytest.raises(ValueError, match="copy=False"):
        pb.asarray(X, device="cuda", copy=False)
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        x.to_device("gpu")


def test_creation():
    def make(device):
        x = pb.full((2, 3), 7, device=device)
        ranges = (
            pb.arange(3, device=device),
            pb.linspace(0, 1, 3, retstep=True, device=device),
            pb.eye(2, device=device),
        )
        return x, pb.ones_like(x), pb.zeros(0, device=device), pb.astype(X, "f4", device=device), ranges

    assert_close(from_gpu(make("cuda")), make("cpu"))


def test_eager_operations():
    def f(x):
        y = x.copy()
        y[0], y[1, 1:] = X[1], 4
        z = x.copy()
        z[...] = X
        return pb.tril(x @ x.T), x[x > 0], x[:, np.array([2, 0])], x[::-1, 1:], pb.nonzero(x), y, z

    same_on_both(f, X)


def test_eager_derivatives_stay_on_the_gpu():
    same_on_both(pb.value_and_grad(lambda x, unused: x.sum(), (0, 1)), X, X)
    same_on_both(pb.jacfwd(lambda x: x), X)
    same_on_both(lambda x: pb.vmap(pb.grad(lambda row: (row * row).sum()))(x), X)
    same_on_both(pb.grad(lambda x: pb.while_loop(lambda y: y.sum() < 50, lambda y: y * y, x).sum()), X)


def test_derivatives_cross_between_devices():
    gradient = pb.grad(lambda x: (x.to_device("cuda") * 2).to_device("cpu").sum())(X)
    assert (gradient.device, gradient.tolist()) == ("cpu", np.full((2, 3), 2).tolist())


def test_one_trace_serves_both_devices():
    traces = []

    @pb.jit
    def f(x):
        traces.append(x.device)
        return x + pb.ones(3, device=x.device) + pb.zeros_like(x)

    assert [f(pb.asarray(X, device=device)).device for device in ("cpu", "cuda", "cpu")] == ["cpu", "cuda", "cpu"]
    assert traces == [None]


def test_a_compiled_function_that_names_the_gpu_runs_there():
    traces = []
    f = pb.jit(lambda n: traces.append(n) or n * pb.ones(2, device="cuda"))
    assert [from_gpu(f(n))[0].tolist() for n in (1.0, 2.0)] == [[1, 1], [2, 2]]
    assert len(traces) == 1


def test_mixing_devices_raises():
    here, there, outside = pb.asarray(X), to_gpu(X), pb.asarray(X)
    attempts = [
        lambda: here + there,
        lambda: there * X[0],
        lambda: there + pb.zeros(3),
        lambda: there @ here.T,
        lambda: pb.stack([there, here]),
        lambda: here.__setitem__(..., there),
        lambda: pb.jit(pb.add)(there, here),
        lambda: pb.jit(lambda x: x + outside)(there),
        lambda: pb.nn.Linear(3, 2)(there),
        lambda: pb.grad(lambda x: (x * here).sum())(there),
        lambda: pb.graph.Graph().input(X) + there,
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r'"cuda" meets .* on "cpu" \(test_devices\.py.*\n.*to_device'):
            attempt()
    with pytest.raises(TypeError, match="NumPy cannot run on a GPU"):
        np.i0(there)


def test_training_matches_the_cpu():
    def train(device):
        pb.random.seed(0)
        model = pb.nn.Sequential(pb.nn.Linear(3, 4), pb.nn.BatchNorm1d(4), pb.nn.Dropout(0.3)).to_device(device)
        step = training_step(model, 0.1)
        batch = pb.asarray(normal(8, 3), device=device), pb.asarray(np.arange(8) % 4, device=device)
        losses = [step(*batch) for _ in range(3)]
        model.load_state_dict({name: x.numpy() for name, x in model.state_dict().items()})
        assert pb.random.uniform(size=2).device == "cpu"
        return losses, model.parameters()[0], model.parameters()[0].grad, model.buffers()[1]

    assert_close(from_gpu(train("cuda")), train("cpu"), slack=100)


def test_the_tape_and_dropout():
    def f(x):
        pb.random.seed(1)
        x.attach_grad()
        before = x.grad.copy()
        with pb.autograd.record():
            y = pb.nn.dropout(x, 0.5).sum()
        y.backward()
        return before, y.detach(), x.grad

    same_on_both(f, X)


def test_custom_rules():
    scale = to_gpu(X)

    @pb.custom_vjp
    def f(x):
        return x * scale

    f.defvjp(lambda x: (f(x), None), lambda _, ct: (2 * ct * scale,))
    assert_close(from_gpu(pb.grad(lambda x: f(x).sum())(scale)), 2 * X)


def test_graph():
    graph, host = pb.graph.Graph(device="cuda"), X.copy()
    x = graph.input(host)
    compiled = graph.compile(pb.graph.grad((x * x * graph.input(to_gpu(X)) * to_gpu(X)).sum(), [x]))
    host += 1
    assert_close(from_gpu(compiled.execute()), 2 * host * X * X)


def test_out_of_memory():
    with pytest.raises(MemoryError, match=r"the GPU has no room for 8,000,000,000,000 more bytes \(test_devices\.py"):
        pb.zeros(10**12, device="cuda")


def test_dlpack_shares_memory():
    cupy = driver.cupy()
    x = to_gpu(X)
    theirs = cupy.from_dlpack(x)
    assert theirs.data.ptr == x._value.memory.ptr == pb.from_dlpack(theirs, copy=False)._value.memory.ptr
    assert pb.from_dlpack(theirs, copy=True)._value.memory.ptr != theirs.data.ptr
    copied = cupy.from_dlpack(
        SimpleNamespace(__dlpack_device__=x.__dlpack_device__, __dlpack__=lambda **_: x.__dlpack__(copy=True))
    )
    assert copied.data.ptr != theirs.data.ptr
    assert pb.from_dlpack(copied).tolist() == pb.from_dlpack(cupy.from_dlpack(x.tostype("csr"))).tolist() == X.tolist()
    with pytest.raises(BufferError, match="on GPU 99"):
        pb.from_dlpack(SimpleNamespace(__dlpack_device__=lambda: (2, 99)))
    unaligned = cupy.ndarray((5,), X.dtype, theirs.data + 8)
    assert (pb.from_dlpack(unaligned) + 1).tolist() == (X.ravel()[1:] + 1).tolist()
    with pytest.raises(BufferError, match="aligned"):
        pb.from_dlpack(unaligned, copy=False)


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_cpu_users_import_nothing_of_cuda():
    code = "import sys, pullback as pb; pb.jit(pb.grad(pb.sin))(pb.ones(()).to_device('cpu')); print(*sys.modules)"
    modules = run(code).stdout.split()
    assert "pullback.backends.cpu" in modules
    assert not [name for name in modules if "cuda" in name or "cupy" in name]


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("import sys; sys.modules['cupy'] = None", 'pip install "pullback[cuda]"'),
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", 'RuntimeError: the device "cuda" is not available'),
    ],
)
def test_without_cupy_or_a_gpu(setup, message):
    listing = "import pullback as pb; print(*pb.__array_namespace_info__().devices())"
    done = run(f"{setup}; {listing}; pb.ones(1, device='cuda')")
    assert done.stdout == "cpu\n"
    assert message in done.stderr


def test_results_that_ignore_their_operands_stay_on_the_gpu():
    same_on_both(lambda x: (pb.imag(x), pb.linalg.matrix_power(x[:, :2], 0), x[:0].any(0), pb.zeros_like(x)), X)


def test_minimize():
    target = to_gpu(X)
    result = pb.minimize(lambda x: ((x - target) ** 2).sum(), pb.zeros_like(target))
    np.testing.assert_allclose(from_gpu(result.x)[0], X, atol=1e-6)


def test_eager_lanes_that_stop_at_different_times():
    same_on_both(pb.vmap(pb.grad(lambda x: pb.while_loop(lambda y: y < 50, lambda y: y * y, x))), np.array([1.5, 9.0]))
