"""Powers with known exponents compile to products and roots, and must keep the values of C's `pow`."""

import numpy as np
import pytest

import pullback as pb

EDGES = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, -2.0, 1e-310, 1e210, 1e-40, 1e25]


def bases(dtype):
    with np.errstate(over="ignore"):
        return np.concatenate([EDGES, np.random.default_rng(0).uniform(-3, 3, 52)]).astype(dtype)


def assert_powers(got, x, exponents):
    with np.errstate(all="ignore"):
        expected = np.power(x[:, None], np.asarray(exponents, x.dtype))
    info = np.finfo(x.dtype)
    np.testing.assert_allclose(got, expected, rtol=16 * info.eps, atol=16 * info.smallest_subnormal)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(np.asarray(got))[numbers], np.signbit(expected)[numbers])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_and_half_exponents(dtype):
    x, exponents = bases(dtype), [-13.0, -12.0, -6.0, -2.5, -1.5, -0.5, 1.5, 3.5, 11.0, 14.0]

    def powers(x):
        return pb.stack([x ** dtype(n) for n in exponents], axis=1)

    assert_powers(pb.jit(powers)(x), x, exponents)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tables_of_whole_exponents(dtype):
    x, exponents = bases(dtype), range(-20, 70)
    assert_powers(pb.jit(lambda x: x[:, None] ** np.array(exponents, dtype))(x), x, exponents)


def test_the_slope_of_a_polynomial_at_zero():
    x, c = np.array([0.0, -0.5, 1.25]), np.arange(1.0, 41.0)
    slope = pb.jit(pb.grad(lambda x: pb.sum(pb.vander(x, 40) @ c)))(x)
    np.testing.assert_allclose(slope, np.polyval(np.polyder(c), x), rtol=1e-13)
