"""Short programs that were written for SciPy, run unchanged as scripts."""

import numpy as np
import pytest
import scipy.fft
from scipy import integrate, linalg, ndimage
from scipy.spatial.distance import cdist, pdist, squareform

import pullback as pb

P = np.array([0.7, 1.3])
POINTS = np.random.default_rng(0).random((5, 2))
IMAGE = np.random.default_rng(1).random((5, 6))


def gaussian_process(p):
    x = POINTS / p
    k = np.exp(-cdist(x, x)) + np.exp(-squareform(pdist(x, "sqeuclidean")))
    k[np.diag_indices_from(k)] += p[0]
    others = cdist(x[:1], x, "cityblock")[0] + pdist(x, "chebyshev")[:5] + squareform(cdist(x, x))[:5]
    return linalg.cho_solve(linalg.cho_factor(k), POINTS[:, 0]) + others + k[np.triu_indices_from(k, 1)][:5]


def spectral(p):
    damping = np.exp(-p[0] * scipy.fft.rfftfreq(6))
    smooth = scipy.fft.irfft(scipy.fft.rfft(x=IMAGE ** p[1], workers=2) * damping)
    return abs(scipy.fft.fftshift(scipy.fft.fft2(smooth, norm="ortho"))) + scipy.fft.ifftn(smooth).real


def bound_states(p):
    diagonal, beside = 2 + p[0] * np.arange(5), np.full(4, -p[1])
    energies, states = linalg.eigh_tridiagonal(diagonal, beside, select="i", select_range=(0, 1))
    return energies + states[0] ** 2


def registration(p):
    sheared = ndimage.affine_transform(IMAGE, [[1, 0.1 * p[0]], [0, 0.9]], offset=p, mode="nearest")
    homogeneous = np.array([[0.71, 0.013, p[0]], [0.1 * p[1], 0.83, 0.217], [0, 0, 1]])
    return ndimage.affine_transform(ndimage.affine_transform(sheared, homogeneous, order=1), p, 0.33, (3, 3))


def vectorised_closure(p):
    return np.vectorize(lambda z: z * p[0] if z < 0.5 else p[1])(POINTS)


@pytest.mark.parametrize("f", [gaussian_process, spectral, bound_states, registration, vectorised_closure])
def test_values_and_gradients(f):
    expected = np.stack([(f(P + step) - f(P - step)) / 2e-6 for step in 1e-6 * np.eye(2)], -1)
    np.testing.assert_allclose(pb.script(f)(P), f(P), atol=1e-12)
    np.testing.assert_allclose(pb.jacrev(pb.script(f))(P), expected, atol=1e-7)


def decay(rate):
    return integrate.solve_ivp(lambda t, y: -rate * y, (0, 2), [1.0], max_step=1e-3, dense_output=True)


def test_interpolating_between_the_steps_of_a_solve():
    @pb.script
    def level(rate):
        run = decay(rate)
        return np.interp(1.0, run.t, run.y[0])

    np.testing.assert_allclose(pb.value_and_grad(level)(0.5), [np.exp(-0.5), -np.exp(-0.5)], rtol=1e-6)


def test_a_derivative_of_quad_by_dense_output_is_refused():
    @pb.script
    def area(rate):
        run = decay(rate)
        return integrate.quad(lambda t: run.sol(t)[0], 0, 1)[0]

    for derivative in (pb.grad, pb.jacfwd):
        with pytest.raises(NotImplementedError, match="further state"):
            derivative(area)(0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.cdist(POINTS, POINTS[:, :1]), "2 and 1 coordinates"),
        (lambda d: d.pdist(POINTS, "cosine"), "`metric`"),
        (lambda d: d.pdist(POINTS, w=[1, 2]), "`w`"),
        (lambda d: d.squareform(np.ones(4)), "shape"),
        (lambda d: d.squareform(np.ones((2, 2), int)), "zero diagonal"),
    ],
)
def test_distances_refuse(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call(pb.scipy.spatial.distance)
