import numpy as np
import pytest
import scipy.signal

import pullback as pb
from pullback.scipy import signal, sliding
from pullback.testing import check_grads

MODES = ["full", "same", "valid"]
SOS = scipy.signal.butter(3, 0.3, output="sos")


def sample(shape, dtype=float):
    x = 4 * np.random.default_rng(shape).normal(size=(2, *shape))
    return (x[0] + 1j * x[1] if np.dtype(dtype).kind == "c" else x[0]).astype(dtype)


def assert_as_scipy(name, *args, **options):
    got, wanted = (getattr(module, name)(*args, **options) for module in (signal, scipy.signal))
    for ours, theirs in zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]:
        tolerance = 1e-4 if theirs.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("dtype", [float, complex, int, np.float32])
@pytest.mark.parametrize("shapes", [((5,), (2,)), ((4,), (7,)), ((2, 3), (5, 6)), ((3, 4, 5), (2, 1, 4))])
def test_convolutions(shapes, dtype):
    x, y = (sample(shape, dtype) for shape in shapes)
    for mode in MODES:
        for method in ("auto", "direct", "fft"):
            assert_as_scipy("convolve", x, y, mode, method)
            assert_as_scipy("correlate", x, y, mode, method)
        assert_as_scipy("fftconvolve", x, y, mode)


@pytest.mark.parametrize("mode", MODES)
def test_the_other_axes_of_fftconvolve_broadcast(mode):
    assert_as_scipy("fftconvolve", sample((1, 5)), sample((3, 2)), mode, axes=1)
    assert_as_scipy("oaconvolve", sample((3, 2)), sample((3, 5)), mode, axes=[-1])


@pytest.mark.parametrize("boundary", ["fill", "wrap", "symm"])
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_boundaries(name, boundary):
    for mode in MODES:
        assert_as_scipy(name, sample((5, 6), complex), sample((2, 3), complex), mode, boundary, 2)
        assert_as_scipy(name, sample((2, 3)), sample((6, 5)), mode, boundary, 2)


def test_a_large_kernel_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr(sliding, "_MAX_PATCHES", 200)
    assert_as_scipy("convolve", sample((6, 5, 4)), sample((3, 3, 2)), method="direct")


@pytest.mark.parametrize("lengths", [(1, 1), (4, 1), (1, 3), (4, 2), (16, 3)])
@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_lfilter(lengths, dtype):
    b, a = (sample((n,), dtype) for n in lengths)
    a[0] = 20
    assert_as_scipy("lfilter", b, a, sample((2,), dtype))
    assert_as_scipy("lfilter", b, a, sample((2, 7, 3), dtype), 1, sample((2, max(lengths) - 1, 1), dtype))


def test_sections_and_filtering_both_ways():
    x, (b, a) = sample((14, 2)), scipy.signal.sos2tf(SOS)
    assert_as_scipy("lfilter", [1.0, 2], [2, 1], [1, 2, 3])
    assert_as_scipy("lfilter_zi", b, a)
    assert_as_scipy("sosfilt_zi", SOS)
    assert_as_scipy("sosfilt", SOS, x, 0, sample((2, 2, 2)))
    assert_as_scipy("sosfiltfilt", SOS, x, 0)
    for padtype in ("odd", "even", "constant", None):
        assert_as_scipy("filtfilt", b, a, x, 0, padtype, 4)


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (lambda x, k, fill: signal.convolve2d(x, k, "same", fillvalue=fill), (sample((3, 3)), sample((2, 2)), 0.5)),
        (signal.correlate, (sample((2,), complex), sample((4,), complex))),
        (signal.fftconvolve, (sample((4,)), sample((2,)))),
        (lambda b, a, x, zi: signal.lfilter(b, a, x, zi=zi), (sample((2,)), np.array([2, 0.5]), sample((3,)), [0.3])),
    ],
)
def test_derivatives(f, args):
    check_grads(f, args)


def test_a_batch_of_compiled_filters():
    poles, x = np.array([0.3, -0.8]), np.eye(1, 6)[0]
    slopes = pb.jit(pb.vmap(pb.grad(lambda pole: signal.lfilter([1], [1, -pole], x)[-1])))(poles)
    np.testing.assert_allclose(slopes, 5 * poles**4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: signal.convolve(np.ones((2, 2)), [1.0]), "same number of axes"),
        (lambda: signal.convolve(np.ones((2, 3)), np.ones((3, 2)), "valid"), "fits inside"),
        (lambda: signal.convolve([], [1.0]), "not empty"),
        (lambda: signal.convolve2d([[1.0]], [[1.0]], boundary="edge"), "boundary='edge'"),
        (lambda: signal.lfilter([1], [1, 2], np.ones(4), zi=np.ones(2)), "zi has the shape"),
        (lambda: pb.jit(signal.lfilter)(np.ones(1), np.arange(2.0), np.ones(4)), r"a\[0\] is zero"),
        (lambda: signal.sosfilt(2 * SOS, np.ones(4)), "not all ones"),
        (lambda: signal.filtfilt([1], [1, 0.5], np.ones(4)), "padlen=6"),
        (lambda: signal.filtfilt([1], [1, 0.5], np.ones(9), method="gust"), "`method`"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        call()


def test_scipys_filters_in_a_script():
    from scipy import ndimage, signal

    def f(x):
        smooth = ndimage.gaussian_filter(signal.lfilter(*signal.butter(2, 0.3), x), 1)
        smooth[0] = 0
        return ndimage.map_coordinates(signal.fftconvolve(smooth, x[:2]), [3 * x]).sum()

    x = np.random.default_rng(0).uniform(size=5)
    value, gradient = pb.value_and_grad(pb.script(f))(x)
    np.testing.assert_allclose(value, f(x))
    np.testing.assert_allclose(gradient, [(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(5)], atol=1e-7)
    with pytest.raises(TypeError, match=r"pb\.scipy\.signal\.lfilter"):
        pb.grad(f)(x)
