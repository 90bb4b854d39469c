"""Eager code on large arrays, which runs kernels that take their lengths at run time."""

import numpy as np
import pytest
import scipy.signal
import scipy.special

import pullback as pb
from pullback import nn
from pullback.backends.cpu import llvm
from pullback.primitives import contraction, windows
from pullback.transforms import fusion

pytestmark = pytest.mark.on_cpu
RANDOM = np.random.default_rng(0)


def normal(*shapes, dtype="float64"):
    return [RANDOM.standard_normal(shape).astype(dtype) for shape in shapes]


def by_numpy_alone(monkeypatch, f, *args):
    with monkeypatch.context() as patch:
        patch.setattr(fusion, "LARGE", np.inf)
        patch.setattr(windows, "_MANY_PRODUCTS", np.inf)
        return f(*args)


def with_gradients(f):
    def both(*args):
        y, pullback = pb.vjp(f, *args)
        return [y, *pullback(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))]

    return both


def assert_close(found, expected, tolerance=1e-11):
    for a, b in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(float), b.astype(float)
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=0))


def standardised(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def batch_norm(x, w, b):
    return nn.batch_norm(x, None, None, w, b, training=True)


LABELS, MASK = RANDOM.integers(0, 37, (101, 9)), RANDOM.random((5, 1, 51, 51)) < 0.1
# Ours, NumPy's or SciPy's, and the shapes. No length is a multiple of a vector's, and some rows have several pieces.
FUSIBLES = {
    "relu": (nn.relu, lambda x: np.maximum(x, 0), (33_001,)),
    "silu": (nn.silu, lambda x: x * scipy.special.expit(x), (3, 1, 11_001)),
    "gelu": (nn.gelu, lambda x: x * scipy.special.ndtr(x), (33_001,)),
    "softmax": (nn.softmax, lambda x: scipy.special.softmax(x, -1), (3, 17_001)),
    "softmax of columns": (lambda x: nn.softmax(x, 1), lambda x: scipy.special.softmax(x, 1), (7, 101, 51)),
    "layer_norm": (
        lambda x, w, b: nn.layer_norm(x, (3, 35), w, b),
        lambda x, w, b: standardised(x, (2, 3)) * w + b,
        *[(5, 67, 3, 35), (3, 35), (3, 35)],
    ),
    "batch_norm": (
        batch_norm,
        lambda x, w, b: standardised(x, (0, 2)) * w[:, None] + b[:, None],
        *[(131, 85, 3), (85,), (85,)],
    ),
    "batch_norm of columns": (batch_norm, lambda x, w, b: standardised(x, 0) * w + b, (131, 259), (259,), (259,)),
    "linear": (nn.linear, lambda x, w, b: x @ w.T + b, (3, 131, 2), (101, 2), (101,)),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS, reduction="none"),
        lambda x: -np.take_along_axis(scipy.special.log_softmax(x, 1), LABELS[:, None], 1)[:, 0],
        (101, 37, 9),
    ),
    "attention": (
        lambda x: nn.scaled_dot_product_attention(x, x, x, MASK),
        lambda x: np.nan_to_num(scipy.special.softmax(np.where(MASK, x @ x.mT / 2, -np.inf), -1)) @ x,
        (5, 3, 51, 4),
    ),
}


@pytest.mark.parametrize("name", FUSIBLES)
def test_a_fusible_matches_numpy_and_its_own_steps(name, monkeypatch):
    ours, theirs, *shapes = FUSIBLES[name]
    args = normal(*shapes)
    with np.errstate(invalid="ignore"):
        assert_close([ours(*args)], [theirs(*args)])
    assert_close(with_gradients(ours)(*args), by_numpy_alone(monkeypatch, with_gradients(ours), *args))


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("layer_norm", "float32", 2e-6),
        ("attention", "float16", 4e-3),
        ("relu", "float16", 0),
        ("gelu", "float32", 1e-6),
    ],
)
def test_narrow_dtypes(name, dtype, tolerance, monkeypatch):
    ours, _, *shapes = FUSIBLES[name]
    args = normal(*shapes, dtype=dtype)
    assert_close(with_gradients(ours)(*args), by_numpy_alone(monkeypatch, with_gradients(ours), *args), tolerance)


@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "softmax of columns", "layer_norm", "cross_entropy"])
def test_infinities_and_nans_go_where_they_do_step_by_step(name, monkeypatch):
    ours, _, *shapes = FUSIBLES[name]
    args = normal(*shapes)
    args[0].flat[[0, 700, 5000, 9000, -1]] = np.nan, np.inf, -np.inf, 0, np.nan
    assert_close(with_gradients(ours)(*args), by_numpy_alone(monkeypatch, with_gradients(ours), *args))


def test_long_float32_sums_stay_accurate():
    x = normal((3_000_000,), dtype="float32")[0] + 100
    np.testing.assert_allclose(nn.layer_norm(x, x.shape), standardised(x.astype(float), 0), 0, 2e-5)


def test_other_transforms_see_through_a_fusible(monkeypatch):
    (x, w, b), f = normal((131, 259), (259,), (259,)), batch_norm

    def transformed():
        loss = lambda x: pb.sum(f(x, w, b) ** 3)
        variable = pb.asarray(x)
        variable.attach_grad()
        with pb.autograd.record():
            y = loss(variable)
            symbol = pb.autograd.get_symbol(y)
            slope = pb.autograd.grad(y, variable, create_graph=True)
            size = pb.sum(slope**2)
        size.backward()
        pullback, seeds = pb.vjp(f, x, w, b)[1], np.stack([np.sin(x), x * x])
        return [
            variable.grad,
            pb.jvp(pb.grad(loss), [x], [np.cos(x)])[1],
            *pb.vmap(pullback)(seeds),
            pb.grad(lambda ct: pb.sum(pullback(ct)[0] ** 2))(x * x),
            pb.vmap(pb.grad(symbol))(seeds),
        ]

    assert_close(transformed(), by_numpy_alone(monkeypatch, transformed))


def test_adam_matches_its_own_steps_with_the_derivatives_of_all_results(monkeypatch):
    x, slope = normal((33_001,), (33_001,))
    optimiser = pb.optim.AdamW([pb.asarray(x)], 0.1)

    def update(x, slope):
        slots = {"step": pb.asarray(3), "exp_avg": pb.sin(x), "exp_avg_sq": x * x}
        new, slots = optimiser.update(x, slope, slots, optimiser.param_groups[0])
        return pb.stack([new, *slots.values()])

    f = with_gradients(update)
    assert_close(f(x, slope), by_numpy_alone(monkeypatch, f, x, slope))


def test_dropout_draws_the_same_numbers(monkeypatch):
    def dropped(x):
        pb.random.seed(3)
        return [*with_gradients(lambda x: nn.dropout(x, 0.3, training=True))(x), pb.random.uniform(size=3)]

    (x,) = normal((7, 5001))
    assert_close(dropped(x), by_numpy_alone(monkeypatch, dropped, x), 0)


@pytest.mark.parametrize("options", [(2,), (3, 2, 1), ((2, 3), (3, 1), (1, 0))])
@pytest.mark.parametrize("pool", [nn.max_pool2d, nn.avg_pool2d])
def test_pooling_with_ties_and_nans_matches_whole_windows(pool, options, monkeypatch):
    x = RANDOM.choice([-np.inf, -1, 0, 1, 2, np.nan], (5, 31, 32, 31))
    f = with_gradients(lambda x: pool(x, *options, ceil_mode=True))
    assert_close(f(x), by_numpy_alone(monkeypatch, f, x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_a_fusible_reads_any_view(dtype):
    x = RANDOM.integers(-9, 9, (6, 7, 8, 9, 10, 5)).astype(dtype)
    for view in x.T, x[::-1, :, ::2], x[..., 1:4], x.swapaxes(1, 4), np.broadcast_to(x[:, :1, ..., :1], x.shape):
        np.testing.assert_array_equal(nn.relu(pb.Array(view)), np.maximum(view, 0))


def test_a_large_convolution_matches_scipy():
    x, w = normal((1, 5, 70, 67), (9, 5, 3, 3))
    expected = [scipy.signal.correlate(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), one, "valid")[0] for one in w]
    assert_close([nn.conv2d(x, w, padding=1)[0]], [np.stack(expected)])


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_match_their_expansions(seed, monkeypatch):
    random = np.random.default_rng(seed)
    rank, groups, channels, filters = (int(random.integers(1, n)) for n in (3, 4, 5, 12))
    sizes, stride, dilation, padding = (
        random.integers(*ends, rank).tolist() for ends in [(1, 5), (1, 4), (1, 3), (0, 4)]
    )
    lengths, dtype = random.integers(8, 60 if rank == 2 else 5000, rank), ["float32", "float64"][seed % 2]
    args = normal((1 + seed % 3, groups * channels, *lengths), (groups * filters, channels, *sizes), dtype=dtype)
    f = with_gradients(lambda x, w: (nn.conv1d, nn.conv2d)[rank - 1](x, w, None, stride, padding, dilation, groups))
    expected = by_numpy_alone(monkeypatch, f, *args)
    monkeypatch.setattr(windows, "_MANY_PRODUCTS", 1)
    assert_close(f(*args), expected, 1e-5 if dtype == "float32" else 1e-12)


def test_a_nan_reaches_only_the_windows_that_hold_it(monkeypatch):
    x, w = normal((4, 8, 31, 33), (8, 8, 3, 3))
    x[0, 0, 0, -1] = x[1, 1, -1, 0] = np.nan
    f = with_gradients(nn.conv2d)
    assert_close(f(x, w), by_numpy_alone(monkeypatch, f, x, w))


def test_a_new_shape_compiles_nothing(monkeypatch):
    def network(x, w, scale):
        y = nn.silu(batch_norm(nn.conv2d(x, w, padding=1), scale, scale))
        return nn.softmax(nn.layer_norm(y, y.shape[-1:]))

    def run(batch, channels, height, width, size):
        with_gradients(network)(*normal((batch, 4, height, width), (channels, 4, size, size), (channels,)))

    run(4, 8, 40, 40, 3)
    monkeypatch.setattr(llvm, "load", lambda *_: pytest.fail("it loaded code"))
    run(7, 11, 35, 53, 2)


@pytest.mark.parametrize("registers", ["all", "half"])
@pytest.mark.parametrize("seed", range(12))
def test_products_of_matrices_in_any_layout(seed, registers, monkeypatch):
    """Entries are small integers, so every order of summing gives the same result."""
    if registers == "half" and llvm.host_target().vector_bytes == 64 and not llvm.host_target().wide:
        narrow = llvm.Target(llvm.host_target().triple, "x86-64-v3", "+avx2,+fma")
        monkeypatch.setattr(llvm, "host_target", lambda: narrow)
    monkeypatch.setattr(contraction, "_MANY_PRODUCTS", 0)
    random = np.random.default_rng(seed)

    def view(*shape):
        order, steps = random.permutation(len(shape)), random.choice([1, 1, -1, 2], len(shape))
        whole = random.integers(-2, 3, [shape[n] * abs(steps[n]) for n in order]).astype("float32")
        return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]

    for batch in (), (3,), (2, 3):
        rows, columns, terms = *random.choice([8, 13, 32, 47, 64, 131], 2), random.choice([2, 7, 256, 257, 600])
        a, b = view(*batch, rows, terms), view(*batch, terms, columns)
        labels = [(*range(3, 3 + len(batch)), *pair) for pair in [(0, 2), (2, 1), (0, 1)]]
        np.testing.assert_array_equal(contraction.contract(a, b, labels=tuple(labels)), a @ b, strict=True)


def test_a_nan_in_a_large_product_stays_in_its_row_and_column():
    a, b = normal((1030, 70), (70, 45), dtype="float32")
    a[-1, 3], b[5, -1] = np.nan, np.inf
    np.testing.assert_allclose(pb.asarray(a) @ b, np.einsum("ij,jk", a, b), atol=1e-4)
