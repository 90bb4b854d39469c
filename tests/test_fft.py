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
