"""Code that is quick to compile: equal kernels are written once, and strided accesses are not written out at length."""

import numpy as np
import pytest

import pullback as pb
from pullback.backends.cpu import emitter, llvm
from pullback.backends.cpu.executable import emit
from pullback.jitted.function import traced_program

RANDOM = np.random.default_rng(0)


def source(f, *args):
    return str(emit(traced_program(f, list(args), {}), llvm.AVX512).module)


def test_repeated_layers_are_written_once(monkeypatch):
    written, write = [], emitter._Kernel
    monkeypatch.setattr(emitter, "_Kernel", lambda *args: written.append(args) or write(*args))
    source(lambda *xs: [pb.exp(x) for x in xs], *RANDOM.normal(size=(3, 1000)))
    assert len(written) == 1


def test_kernels_that_are_nearly_alike_keep_their_own_code():
    tables = RANDOM.normal(size=(2, 4))
    functions = [
        lambda x, y: (x - y) * x,
        lambda x, y: (x - y) * y,
        lambda x, y: x * 0.0 + y * 0.0,
        lambda x, y: x * -0.0 + y * -0.0,
        lambda x, y: x[1:] - y[:-1],
        lambda x, y: x[:-1] - y[1:],
        lambda x, y: x * tables[0].tolist() + y,
        lambda x, y: x * tables[1].tolist() + y,
    ]
    pairs = [tuple(pair) for pair in RANDOM.uniform(1, 2, (len(functions), 2, 500, 4))]
    results = pb.jit(lambda pairs: [f(*pair) for f, pair in zip(functions, pairs, strict=True)])(pairs)
    for f, pair, result in zip(functions, pairs, map(np.asarray, results), strict=True):
        np.testing.assert_allclose(result, f(*pair), atol=1e-14)
        np.testing.assert_array_equal(np.signbit(result), np.signbit(f(*pair)))


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_division_by_a_known_number_rounds_down(dtype):
    limits, divisors = np.iinfo(dtype), [1, 2, 3, 9, 64, 127, -3]
    x = np.array([limits.min, limits.min + 1, *range(-20, 20), limits.max], dtype)
    np.testing.assert_array_equal(
        pb.jit(lambda x: [divmod(x, n) for n in divisors])(x), [divmod(x, n) for n in divisors]
    )


def test_small_images_are_vectorised_along_their_pixels():
    def centred(x):
        x = x - x.mean((0, 2, 3), keepdims=True)
        return x / (x * x).sum((0, 2, 3), keepdims=True)

    assert source(centred, np.ones((4, 128, 8, 8), np.float32)).count("insertelement") < 16


def test_a_short_loop_is_not_written_as_thousands_of_moves():
    def update(w, m, g):
        m += g.transpose(3, 0, 1, 2)
        w -= m

    w = pb.ones((16, 3, 3, 3), pb.float32)
    assert source(update, w, w.copy(), np.ones((3, 3, 3, 16), np.float32)).count("\n") < 1500


def test_a_short_batch_of_large_images_is_a_loop_and_not_unrolled():
    def normalised(x):
        x = x - x.mean((0, 2, 3), keepdims=True)
        return x / (x * x).sum((0, 2, 3), keepdims=True)

    few, more = (RANDOM.normal(size=(batch, 16, 64, 64)) for batch in (2, 7))
    assert source(normalised, more).count("\n") < 1.2 * source(normalised, few).count("\n")
    np.testing.assert_allclose(pb.jit(normalised)(more), normalised(more), atol=1e-15)


def test_the_rows_of_a_convolution_need_no_division_where_a_tile_is_one_window():
    gradient = pb.grad(lambda w, x, dy: (pb.nn.conv2d(x, w) * dy).sum())
    w, x, dy = (
        RANDOM.normal(size=shape).astype(np.float32) for shape in [(16, 16, 3, 3), (2, 16, 18, 18), (2, 16, 16, 16)]
    )
    assert source(gradient, w, x, dy).count("udiv") < 9
    expected = np.einsum("nchwij,ndhw->dcij", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3)), dy)
    np.testing.assert_allclose(pb.jit(gradient)(w, x, dy), expected, atol=1e-3)
