import numpy as np
import pytest
import scipy.ndimage

import pullback as pb
from pullback.scipy import ndimage
from pullback.testing import check_grads

MODES = ["reflect", "mirror", "nearest", "wrap", "grid-wrap", "constant", "grid-constant"]
RANDOM = np.random.default_rng(0)
IMAGE, KERNEL, POINTS = RANDOM.normal(size=(16, 17)), RANDOM.normal(size=(4, 3)), RANDOM.uniform(-20, 40, (2, 5, 20))


def assert_as_scipy(name, *args, **options):
    ours, theirs = (getattr(module, name)(*args, **options) for module in (ndimage, scipy.ndimage))
    np.testing.assert_allclose(np.asarray(ours), theirs, 0, 1e-5 if theirs.dtype == np.float32 else 1e-11, strict=True)


@pytest.mark.parametrize("mode", MODES)
def test_filters(mode):
    edges = {"mode": mode, "cval": 1.5}
    assert_as_scipy("gaussian_filter", IMAGE[:3].astype(np.float32), 1.3, truncate=3, **edges)
    assert_as_scipy("gaussian_filter", IMAGE, [2, 0], order=[3, 1], radius=4, axes=(1, 0), **edges)
    assert_as_scipy("gaussian_filter1d", IMAGE * 1j, 2, 0, 2, **edges)
    assert_as_scipy("laplace", IMAGE, **edges)
    assert_as_scipy("uniform_filter", IMAGE, [4, 3], origin=1, **edges)
    for name in ("convolve", "correlate"):
        assert_as_scipy(name, IMAGE, KERNEL * (1 + 2j), origin=(-2, 1), **edges)
        assert_as_scipy(name + "1d", (9 * IMAGE).astype(int), [1, 2, 5, 3], 0, **edges)


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("mode", MODES)
def test_interpolation(mode, order):
    options = {"order": order, "mode": mode, "cval": 1.5}
    assert_as_scipy("map_coordinates", IMAGE, POINTS, **options)
    assert_as_scipy("map_coordinates", IMAGE[0], [np.arange(-20, 40)], prefilter=False, **options)
    assert_as_scipy("shift", IMAGE, [1.3, -2.6], **options)


def test_dtypes_and_undefined_points():
    assert_as_scipy("map_coordinates", (50 * abs(IMAGE)).astype(np.uint8), POINTS)
    assert_as_scipy("map_coordinates", [[1, 2], [3, 5]], [[0.5, np.nan, np.inf], [0.2, 0, 0]], float, 1, cval=7)
    assert_as_scipy("spline_filter", IMAGE.astype(np.float32))


def test_a_short_reflected_spline_passes_through_its_samples():
    np.testing.assert_allclose(ndimage.map_coordinates([1.0, 4.0], [[0, 1]], mode="reflect"), [1, 4], 1e-14)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_a_ramp_has_its_slope_on_every_sample(mode):
    total = lambda at: ndimage.map_coordinates([0.0, 2.0, 4.0], at[None], order=1, mode=mode).sum()
    np.testing.assert_array_equal(pb.grad(total)(np.arange(3.0)), [2, 2, 2])


def test_derivatives():
    image, points = IMAGE[:3, :3], np.array([[0.3, -1.2], [1.6, 0.7]])
    check_grads(lambda x, at, c: ndimage.map_coordinates(x, at, cval=c), (image, points, 0.5), modes=["rev"])
    check_grads(lambda x, by: ndimage.shift(x, by, order=1, mode="mirror"), (image, 0.3), order=1)
    check_grads(lambda x, sigma: ndimage.gaussian_filter1d(x, sigma, order=1), (image[0], 0.8))


def test_compiled_lanes():
    def blurred_height(module, sigma):
        return module.map_coordinates(module.gaussian_filter(IMAGE, sigma, radius=3), [[4.2 * sigma], [3.0]])[0]

    sigmas = np.array([0.7, 1.4])
    slopes = pb.jit(pb.vmap(pb.grad(lambda sigma: blurred_height(ndimage, sigma))))(sigmas)
    wanted = [
        (blurred_height(scipy.ndimage, s + 1e-6) - blurred_height(scipy.ndimage, s - 1e-6)) / 2e-6 for s in sigmas
    ]
    np.testing.assert_allclose(slopes, wanted, 1e-7)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pb.jit(ndimage.gaussian_filter)(IMAGE, np.array(1.0)), "Give `radius`"),
        (lambda: ndimage.gaussian_filter(IMAGE, [1, 2, 3]), "3 entries for 2 axes"),
        (lambda: ndimage.gaussian_filter(IMAGE, 1, output=np.empty_like(IMAGE)), "`output`"),
        (lambda: ndimage.gaussian_filter1d(IMAGE, 0), "not positive"),
        (lambda: ndimage.correlate(IMAGE, KERNEL, origin=2), "origin 2"),
        (lambda: ndimage.map_coordinates(IMAGE, POINTS[:1]), "do not fit"),
        (lambda: ndimage.shift(IMAGE, 1, order=6), "order is 6"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=cause):
        call()


def test_a_gap_under_a_zero_weight_does_not_spread():
    image, cross = np.where(IMAGE > 1.5, np.nan, IMAGE), np.array([[0, 1, 0], [1, -4, 2], [0, 3, 0.0]])
    assert_as_scipy("correlate", image, cross)
    assert_as_scipy("convolve", IMAGE, cross[:, 1:], mode="constant", cval=np.nan)
    compiled = pb.jit(ndimage.convolve)(image, cross)
    np.testing.assert_allclose(np.asarray(compiled), scipy.ndimage.convolve(image, cross), 0, 1e-13)


def test_a_mask_is_truncated_like_integers():
    assert_as_scipy("correlate1d", IMAGE > 0, [0.25, 0.5, 0.25])
    assert_as_scipy("uniform_filter", IMAGE > -1, 2)
    assert_as_scipy("shift", IMAGE > 0, [0.5, 0], order=1)


def test_origins_for_all_axes_are_in_the_order_of_the_image():
    assert_as_scipy("correlate", IMAGE, KERNEL, axes=(1, 0), origin=(1, -1))


def test_a_nan_does_not_spread_along_an_axis_that_is_not_blurred():
    image = np.where(np.arange(16)[:, None] == 5, np.nan, IMAGE)
    assert_as_scipy("gaussian_filter", image, (0, 1.5), radius=2)
    traced = pb.jit(lambda sigma: ndimage.gaussian_filter(image, sigma, radius=2))(np.array([0, 1.5]))
    np.testing.assert_allclose(traced, scipy.ndimage.gaussian_filter(image, (0, 1.5), radius=2))
