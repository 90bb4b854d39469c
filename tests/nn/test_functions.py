"""The network functions against loops over their definitions, and their derivatives against finite differences."""

import itertools
import math

import numpy as np
import pytest
from scipy import special

import pullback as pb
from pullback import nn


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def close(got, expected, tolerance=1e-11):
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def taps(counts, sizes, lengths, stride, padding, dilation):
    """Each position and tap with the element that it reads, where that is not padding."""
    for position, tap in itertools.product(np.ndindex(*counts), np.ndindex(*sizes)):
        element = np.multiply(position, stride) + np.multiply(tap, dilation) - padding
        if (element >= 0).all() and (element < lengths).all():
            yield position, tap, tuple(element)


def correlate(x, w, stride=1, padding=0, dilation=1, groups=1):
    counts = (np.add(x.shape[2:], np.multiply(2, padding)) - np.subtract(w.shape[2:], 1) * dilation - 1) // stride + 1
    y = np.zeros((len(x), len(w), *counts))
    for position, tap, element in taps(counts, w.shape[2:], x.shape[2:], stride, padding, dilation):
        for f in range(len(w)):
            channels = np.split(x[..., *element], groups, axis=1)[f * groups // len(w)]
            y[:, f, *position] += channels @ w[f, :, *tap]
    return y


def directional(f, args, directions, h=1e-5):
    ahead, behind = (np.asarray(f(*(x + t * v for x, v in zip(args, directions, strict=True)))) for t in (h, -h))
    return (ahead - behind) / (2 * h)


CONVOLUTIONS = [
    ((2, 3, 6, 5), (4, 3, 3, 3), {"padding": 1}),
    ((2, 4, 9, 8), (6, 2, 3, 2), {"stride": (2, 3), "padding": (3, 0), "dilation": (2, 1), "groups": 2}),
    ((1, 2, 7, 7), (2, 1, 1, 2), {"stride": (3, 1), "dilation": (1, 3), "groups": 2}),
    ((3, 2, 11), (5, 2, 4), {"stride": 2, "padding": 5}),
]


@pytest.mark.parametrize(("input", "weight", "options"), CONVOLUTIONS)
def test_convolution_and_its_gradients(input, weight, options, transform):
    x, w, b, dx, dw = normals(input, weight, weight[:1], input, weight)
    expected = correlate(x, w, **options)
    (ct,) = normals(expected.shape)

    def run(x, w, b):
        y, pullback = pb.vjp(lambda *args: (nn.conv1d if x.ndim == 3 else nn.conv2d)(*args, **options), x, w, b)
        return y, pullback(ct)

    y, (by_x, by_w, by_b) = transform(run)(x, w, b)
    close(y, expected + b.reshape(-1, *[1] * (x.ndim - 2)))
    close((by_x * dx).sum(), (ct * correlate(dx, w, **options)).sum())
    close((by_w * dw).sum(), (ct * correlate(x, dw, **options)).sum())
    close(by_b, ct.sum(axis=(0, *range(2, x.ndim))))


def test_same_padding_puts_the_odd_zero_last_and_the_batch_axis_is_optional():
    x, w = normals((2, 5, 6), (3, 2, 2, 3))
    padded = np.pad(x, [(0, 0), (0, 1), (2, 2)])
    close(nn.conv2d(x, w, padding="same", dilation=(1, 2)), correlate(padded[None], w, dilation=(1, 2))[0])
    close(nn.conv2d(x, w, padding="valid"), correlate(x[None], w)[0])


def test_conv_transpose_is_the_adjoint_of_conv(transform):
    options = {"stride": (2, 3), "padding": (1, 2), "dilation": (3, 1), "groups": 2}
    y, w, x = normals((2, 4, 3, 4), (4, 3, 2, 3), (2, 6, 7, 10))
    result = transform(lambda y, w: nn.conv_transpose2d(y, w, output_padding=(1, 2), **options))(y, w)
    close((result * x).sum(), (y * correlate(x, w, **options)).sum())


def pool(x, reduce, size, stride, padding=0, dilation=1, rounding=math.floor):
    counts = [rounding((n + 2 * padding - (size - 1) * dilation - 1) / stride) + 1 for n in x.shape[2:]]
    windows = {}
    for position, _, element in taps(counts, [size] * len(counts), x.shape[2:], stride, padding, dilation):
        windows.setdefault(position, []).append(x[..., *element])
    return np.stack([reduce(window, axis=0) for window in windows.values()], -1).reshape(*x.shape[:2], *counts)


POOLS = [
    (lambda x: nn.max_pool2d(x, 2), (np.max, 2, 2)),
    (lambda x: nn.max_pool2d(x, 3, 2, 1, 2), (np.max, 3, 2, 1, 2)),
    (lambda x: nn.max_pool2d(x, 5, 3, ceil_mode=True), (np.max, 5, 3, 0, 1, math.ceil)),
    (lambda x: nn.avg_pool2d(x, 2), (np.mean, 2, 2)),
    (lambda x: nn.avg_pool2d(x, 3, 2, 1) * 9, (np.sum, 3, 2, 1)),
    (lambda x: nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False), (np.mean, 3, 2, 1)),
    (lambda x: nn.avg_pool2d(x, 4, ceil_mode=True), (np.mean, 4, 4, 0, 1, math.ceil)),
    (lambda x: nn.avg_pool2d(x, 2, 3, divisor_override=1), (np.sum, 2, 3)),
]


@pytest.mark.parametrize(("f", "definition"), POOLS)
def test_pooling_and_its_gradient(f, definition, transform):
    x, dx = normals((2, 2, 6, 7), (2, 2, 6, 7))
    y, gradient = transform(lambda x: (f(x), pb.grad(lambda x: pb.sin(f(x)).sum())(x)))(x)
    close(y, pool(x, *definition))
    close((gradient * dx).sum(), directional(lambda x: np.sin(pool(x, *definition)).sum(), [x], [dx]), 1e-7)


def test_pooling_along_one_axis_and_adaptively():
    (x,) = normals((2, 4, 7))
    close(nn.max_pool1d(x - 9, 3, 2, 1), pool(x - 9, np.max, 3, 2, 1))
    close(nn.avg_pool1d(x, 3), pool(x, np.mean, 3, 3))
    assert nn.max_pool1d(np.array([[-5, -3, -4]], np.int8), 2, padding=1).tolist() == [[-5, -3]]
    bins = [[x[:, i : i + 2, j : j + 3].mean(axis=(1, 2)) for j in (0, 2, 4)] for i in (0, 2)]
    close(nn.adaptive_avg_pool2d(x, (2, 3)), np.moveaxis(bins, 2, 0))


@pytest.mark.parametrize("size", [2, 5])
def test_max_pooling_gives_a_tie_to_the_first(size, transform):
    x, expected = np.ones((1, size, size)), np.zeros((1, size, size))
    x[0, 0, 0], expected[0, 0, 1] = 0, 1
    for derivative in (pb.grad, pb.jacfwd):
        close(transform(derivative(lambda x: nn.max_pool2d(x, size).sum()))(x), expected)


ACTIVATIONS = [
    (nn.relu, lambda x: np.maximum(x, 0)),
    (lambda x: nn.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x)),
    (nn.sigmoid, special.expit),
    (nn.silu, lambda x: x * special.expit(x)),
    (nn.gelu, lambda x: x * special.ndtr(x)),
    (lambda x: nn.gelu(x, "tanh"), lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    (lambda x: nn.softplus(x, 2), lambda x: np.log1p(np.exp(2 * x)) / 2),
    (lambda x: nn.softmax(x, axis=0), lambda x: special.softmax(x, axis=0)),
    (nn.log_softmax, lambda x: special.log_softmax(x, axis=-1)),
]


@pytest.mark.parametrize(("f", "definition"), ACTIVATIONS)
def test_activations_in_each_dtype_and_far_out(f, definition):
    (x,) = normals((3, 4))
    close(pb.jit(f)(x), definition(x))
    for dtype in (np.float16, np.float32, np.float64):
        assert f(x.astype(dtype)).dtype == dtype
        close(f(x.astype(dtype)), definition(x.astype(dtype).astype(float)), 4 * np.finfo(dtype).eps)
    assert f(np.zeros((0, 0))).shape == (0, 0)

    def total(x):
        return f(x).sum()

    far = np.array([-1e30, -1e4, -100, 100, 1e4, 1e30], np.float32)
    for results in (pb.value_and_grad(total)(far), pb.jit(pb.value_and_grad(total))(far), [pb.hessian(total)(far)]):
        assert all(np.isfinite(result.numpy()).all() for result in results)


def test_values_at_zero_and_beside_a_row_of_minus_infinity(transform):
    def beside(f):
        return lambda w: f(pb.stack([0, w]) + np.array([[0], [-np.inf]]))[0, 1]

    cases = [
        (nn.relu, 0, 0),
        (nn.softplus, 0.5, 0.25),
        (beside(nn.softmax), 0.25, 0),
        (beside(nn.log_softmax), 0.5, -0.25),
    ]
    for f, first, second in cases:
        orders = transform(
            lambda w, f=f: [pb.grad(f)(w), pb.jvp(f, w, 1.0)[1], pb.hessian(f)(w), pb.grad(pb.grad(f))(w)]
        )
        close(pb.stack(orders(0.0)), [first, first, second, second])
    assert np.isnan(transform(nn.relu)(np.nan).item())


DIFFERENTIATED = [
    *((f, [(3, 4)]) for f, _ in ACTIVATIONS),
    (nn.linear, [(2, 3, 4), (5, 4), (5,)]),
    (lambda x, w: nn.conv2d(x, w, None, (2, 1), 1, (1, 2), 2), [(2, 4, 5, 4), (6, 2, 3, 2)]),
    (lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1), [(2, 3, 3, 2), (3, 2, 3, 3)]),
    (lambda x: nn.max_pool2d(x, 2), [(2, 4, 5)]),
    (lambda x: nn.max_pool2d(x, 3, 1, 1), [(2, 4, 5)]),
    (lambda x: nn.avg_pool1d(x, 3, 2), [(2, 8)]),
]


@pytest.mark.parametrize(("f", "shapes"), DIFFERENTIATED)
def test_second_derivatives_and_lanes(f, shapes):
    def gradient(*args):
        return pb.concatenate([g.ravel() for g in pb.grad(lambda args: pb.sin(f(*args)).sum())(args)])

    arrays = normals(*shapes, *shapes)
    args, directions = arrays[: len(shapes)], arrays[len(shapes) :]
    for g in (f, gradient):
        expected = directional(g, args, directions)
        close(pb.jvp(g, args, directions)[1], expected, 1e-6)
        close(pb.linearize(g, args)[1](directions), expected, 1e-6)
    for mapped in list(itertools.product([None, 0], repeat=len(args)))[1:]:
        second = [x if axis is None else v for x, v, axis in zip(args, directions, mapped, strict=True)]
        stacked = [x if axis is None else np.stack([x, v]) for x, v, axis in zip(args, directions, mapped, strict=True)]
        close(pb.vmap(gradient, mapped)(*stacked), np.stack([gradient(*args), gradient(*second)]))


def test_linear_an_empty_batch_and_float16_sums(transform):
    x, w, b = normals((2, 3, 4), (5, 4), (5,))
    close(transform(nn.linear)(x, w, b), x @ w.T + b)
    empty = transform(pb.grad(lambda w, x: nn.max_pool2d(nn.conv2d(x, w), 2).sum()))
    close(empty(np.ones((3, 2, 2, 2)), np.ones((0, 2, 5, 5))), np.zeros((3, 2, 2, 2)))
    ones = np.ones((1, 1, 4096), np.float16)
    assert transform(nn.conv1d)(ones, ones).tolist() == [[[4096]]]
    assert transform(lambda x: nn.avg_pool1d(x, 4096))(ones * 100).tolist() == [[[100]]]


IMAGE, KERNEL = np.ones((1, 2, 4, 4)), np.ones((2, 2, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.linear(IMAGE, np.ones((4, 3))), "does not fit a weight"),
        (lambda: nn.conv2d(IMAGE, KERNEL, np.ones(3)), "the bias has the shape"),
        (lambda: nn.conv2d(IMAGE, KERNEL, groups=2), "with groups=2"),
        (lambda: nn.conv2d(IMAGE, KERNEL, dilation=2), "the kernel spans"),
        (lambda: nn.conv2d(IMAGE, KERNEL, stride=0), "stride=0"),
        (lambda: nn.conv2d(IMAGE, KERNEL, stride=2, padding="same"), "needs a stride of 1"),
        (lambda: nn.conv1d(IMAGE, KERNEL), "the input has the shape"),
        (lambda: nn.conv_transpose2d(IMAGE, KERNEL, output_padding=1), "must be below"),
        (lambda: nn.conv_transpose2d(IMAGE, KERNEL, padding=3), "leaves nothing"),
        (lambda: nn.max_pool2d(IMAGE, 2, padding=2), "more than half"),
        (lambda: nn.avg_pool2d(IMAGE, (2, 2, 2)), "kernel_size"),
        (lambda: nn.gelu(IMAGE, "fast"), "approximate"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message + r".*test_functions\.py"):
        call()
