import numpy as np
import pytest

import pullback as pb


def sample(*shape):
    return np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(a.numpy() - b) <= 10 * np.finfo(b.dtype).eps * np.linalg.norm(b)


@pytest.mark.parametrize("n", [1, 2, 15, 61, 67, 134, 1000, 4096, 10007])
def test_compiled_transforms_of_any_length(n):
    z = sample(2, n)
    f = lambda z: [np.fft.fft(z), np.fft.ifft(z.astype(np.complex64))]
    assert_close(pb.jit(f)(z), f(z))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((37, 6), 1, "F"),
        ((21, 15), 1, "D"),
        ((2, 34, 19), 1, "D"),
        ((3, 360), 1, "F"),
        ((225, 3), 0, "D"),
        ((70_000,), 0, "F"),
    ],
)
def test_compiled_real_transforms_across_lines_and_along_them(shape, axis, dtype):
    z, n = sample(*shape).astype(dtype), shape[axis]
    f = lambda z: [np.fft.rfft(z.real, axis=axis), np.fft.irfft(z, n, axis)]
    assert_close(pb.jit(f)(z), f(z))


@pytest.mark.parametrize("n", [7, 12])
def test_compiled_gradients_of_real_transforms_are_their_matrices(n):
    def f(x):
        return pb.fft.irfft(pb.fft.rfft(x) * weights, n)

    weights = sample(n // 2 + 1)
    assert_close([pb.jit(pb.jacrev(f))(np.ones(n))], [np.fft.irfft(np.fft.rfft(np.eye(n)) * weights, n).T])


def test_columns_whose_points_lie_a_round_distance_apart():
    z = sample(3, 100, 128)
    assert_close([pb.jit(lambda z: pb.fft.fft(z, axis=1))(z)], [np.fft.fft(z, axis=1)])


def test_a_nan_stays_in_its_line():
    x = sample(20, 16).real
    x[3, 5] = np.nan
    assert np.isnan(pb.jit(lambda x: pb.fft.irfft(pb.fft.rfft(x)))(x).numpy()).any(1).nonzero()[0].tolist() == [3]


def every_transform(fft, z):
    x = z.real
    results = [f(z, n, 1, norm) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft) for n, norm in OPTIONS]
    results += [f(x, n, 1, norm) for f in (fft.rfft, fft.ihfft) for n, norm in OPTIONS]
    results += [f(z) for f in (fft.fftn, fft.ifft2, fft.irfftn, fft.fftshift, fft.ifftshift)]
    return [
        *results,
        fft.rfft2(x),
        fft.rfftn(x, (5, -1), (2, 0)),
        fft.irfft2(z, (2, 5)),
        fft.ifftn(x, (3,), (0,), "ortho"),
    ]


OPTIONS = [(None, None), (7, "ortho"), (2, "forward")]


def test_every_transform_matches_numpy(transform):
    z = sample(2, 3, 4)
    assert_close(transform(lambda z: every_transform(pb.fft, z))(z), every_transform(np.fft, z))


def test_derivatives():
    pb.testing.check_grads(lambda z: [y * y for y in every_transform(pb.fft, z)], [sample(2, 3, 4)])


def test_the_gradient_of_the_energy_of_each_lane(transform):
    x = sample(3, 67).real
    assert_close([transform(pb.vmap(pb.grad(lambda x: (abs(pb.fft.fft(x)) ** 2).mean())))(x)], [2 * x])


def test_dtypes_frequencies_and_empty_stacks():
    assert [pb.fft.fft(pb.ones(2, dtype)).dtype for dtype in ("bfloat16", "float32", "int8")] == ["c8", "c8", "c16"]
    assert pb.jit(pb.fft.irfft)(pb.ones((0, 4), pb.complex64)).shape == (0, 6)
    for n in (1, 4, 5):
        assert_close([pb.fft.fftfreq(n, 0.1), pb.fft.rfftfreq(n)], [np.fft.fftfreq(n, 0.1), np.fft.rfftfreq(n)])


@pytest.mark.parametrize(
    "call",
    [lambda x: pb.fft.fft(x, 0), lambda x: pb.fft.irfft(x[:1]), lambda x: pb.fft.fft(x, norm="both"),
     lambda x: pb.fft.fft2(x), lambda x: pb.fft.fftn(x, (2, 2), (0,)), lambda x: pb.fft.fftfreq(0)],
)  # fmt: skip
def test_bad_arguments(call):
    with pytest.raises(ValueError, match=r"test_fft\.py"):
        call(pb.ones(3))
