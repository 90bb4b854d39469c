"""Second derivatives through a norm at zero, or through values that tie: right, or else NaN."""

import itertools

import numpy as np
import pytest

import pullback as pb
from pullback import linalg
from pullback.linalg import eigvalsh, norm, svdvals
from pullback.numpy.squares import ROOTS

EYE, SWAP = np.eye(2), np.array([[0.0, 1], [1, 0]])


def on_the_tape(f, at):
    x = pb.asarray(at)
    x.attach_grad()
    with pb.autograd.record():
        gradient = pb.autograd.grad(f(x), x, create_graph=True)
        rows = [pb.autograd.grad(entry, x, retain_graph=True) for entry in gradient]
    return pb.stack(rows)


def hessians(f, x):
    """In all four pairs of modes, on the tape, and compiled."""
    pairs = itertools.product([pb.jacfwd, pb.jacrev], repeat=2)
    found = [*(outer(inner(f))(x) for outer, inner in pairs), on_the_tape(f, x), pb.jit(pb.hessian(f))(x)]
    return np.array([h.numpy() for h in found], float)


def spectrum(values, function, start=EYE):
    return lambda t: function(values(start + t[0] * SWAP)).sum()


SQUARES = {
    "norm": (lambda x: norm(x) ** 2, 2 * EYE),
    "two calls": (lambda x: norm(x) * norm(x), 2 * EYE),
    "rows": (lambda x: pb.square(norm(x[None], axis=1, keepdims=True)).sum(), 2 * EYE),
    "multiples": (lambda x: pb.exp(-((3 * norm(x) / 2) ** 2)), -4.5 * EYE),
    "half": (lambda x: 0.5 * norm(x) * norm(x), EYE),
    "abs": (lambda x: (abs(x) ** np.array([2.0, 3])).sum(), np.diag([2, 0])),
    "complex": (lambda x: abs(x[0] + 1j * x[1]) ** 2, 2 * EYE),
    "hypot": (lambda x: pb.hypot(x[0], x[1]) ** 2.0, 2 * EYE),
    "std": (lambda x: x.std() ** 2, (EYE - SWAP) / 2),
    "sqrt": (lambda x: pb.sqrt((x * x).sum()) ** 2, 2 * EYE),
    "cube": (lambda x: norm(x) ** 3, 0 * EYE),
    "guarded": (lambda x: pb.where(norm(x) > 0, pb.cos(norm(x)), 1 - x @ x / 2), -EYE),
    "two kinks": (lambda x: abs(x[0]) * abs(x[1]) + abs(x).sum(), 0 * EYE),
}
SMOOTH_AT_TIES = {
    "trace": (spectrum(eigvalsh, lambda w: w), 0),
    "nuclear norm": (spectrum(svdvals, lambda s: s), 0),
    "a value apart": (lambda t: eigvalsh(np.diag([1.0, 1, 3]) + t[0] * np.ones((3, 3)))[2] ** 2, 14),
}
UNKNOWN = {
    "cosine of a norm": (lambda x: pb.cos(norm(x)), 2),
    "cosine of abs(z)": (lambda x: pb.cos(abs(x[0] + 1j * x[1])), 2),
    "norm of another order": (lambda x: norm(x, 3) ** 2, 2),
    "spectral norm": (lambda x: norm(x[None], 2) ** 2, 2),
    "hypot": (lambda x: pb.hypot(x[0], x[1]), 2),
    "log det": (spectrum(eigvalsh, pb.log), 1),
    "stationary": (spectrum(lambda a: linalg.eigh(a)[0], lambda w: (w - 1) ** 2), 1),
    "singular values": (spectrum(svdvals, pb.log), 1),
    "general eigenvalues": (spectrum(linalg.eigvals, lambda w: ((w - 1) ** 2).real), 1),
    "zero singular value": (lambda t: (svdvals(pb.diag(pb.stack([1, t[0]]))) ** 2).sum(), 1),
    "slogdet": (lambda t: linalg.slogdet(np.ones((2, 2)) + t[0] * SWAP)[1], 1),
}


@pytest.mark.parametrize("name", SQUARES)
def test_the_square_of_a_root_is_smooth_at_zero(name):
    f, expected = SQUARES[name]
    np.testing.assert_allclose(hessians(f, np.zeros(2)), [expected] * 6, atol=1e-15)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_squares_in_other_dtypes_and_in_lanes(dtype):
    f = lambda x: norm(x) ** 2 + (abs(x) ** 2).sum()
    got = pb.vmap(pb.hessian(f))(np.array([[0, 0], [3, 4]], dtype))
    assert got.dtype == dtype
    np.testing.assert_allclose(got, [4 * EYE] * 2, atol=0.01)


def test_squares_at_other_orders_and_in_loops():
    assert pb.grad(lambda x: pb.sqrt(x) ** 2)(0.0).item() == 1
    assert pb.grad(pb.grad(pb.grad(pb.grad(lambda x: abs(x) ** 4))))(0.0).item() == 24
    looped = lambda x: pb.fori_loop(0, 3, lambda _, total: total + norm(x) ** 2, 0.0)
    np.testing.assert_array_equal(pb.hessian(looped)(np.zeros(2)), 6 * EYE)


def test_an_eager_loop_drops_the_corners_and_keeps_its_values():
    x = np.array([3.0, 4.0])
    value, gradient = pb.value_and_grad(lambda x: pb.fori_loop(0, 3, lambda _, total: total + norm(x * total), 1.0))(x)
    np.testing.assert_allclose([value.item(), *gradient.tolist()], [6**3, *(3 * 6**2 * x / 5)])


def huber(x):
    inner = pb.minimum(abs(x), 1)
    return inner**2 / 2 + abs(x) - inner


JOINED = {
    "cosh": (lambda x: pb.cosh(abs(x)), np.cosh),
    "Huber": (huber, lambda x: x * x / 2),
    "clipped": (lambda x: pb.clip(abs(x), None, 1) ** 2, np.square),
    "softplus": (lambda x: pb.maximum(x, 0) + pb.log1p(pb.exp(-abs(x))), lambda x: np.log(1 + np.exp(x))),
    "log cosh": (lambda x: abs(x) + pb.log1p(pb.exp(-2 * abs(x))), lambda x: np.log(2 * np.cosh(x))),
    "erf": (lambda x: pb.special.erf(abs(x)) ** 2, lambda x: pb.special.erf(x) ** 2),
    "indexed": (lambda x: abs(x)[0] ** 2 + pb.cosh(abs(x)[[1, 0]]), lambda x: x[0] ** 2 + np.cosh(x[::-1])),
    "reshaped": (lambda x: pb.cos((abs(x) * np.ones((3, 1))).T.reshape(-1)), lambda x: 3 * np.cos(x)),
    "chosen": (lambda x: pb.where(x < 1, abs(x), 1) ** 2, np.square),
    "cast": (lambda x: abs(x).astype(pb.float32) ** 2, np.square),
    "dot": (lambda x: abs(x) @ (2 * abs(x)) + pb.einsum("i,i", abs(x), abs(x)), lambda x: 3 * x * x),
    "compiled": (pb.jit(huber), lambda x: x * x / 2),
    "in a loop": (lambda x: pb.fori_loop(0, 2, lambda _, y: y + pb.cos(abs(x)), 0 * x), lambda x: 2 * np.cos(x)),
}


@pytest.mark.parametrize("name", JOINED)
def test_a_smooth_function_of_abs_has_its_hessian_at_the_join(name):
    f, smooth = (lambda x, g=g: g(x).sum() for g in JOINED[name])
    x = np.array([0, -0.5])
    found = [outer(inner(f))(x) for outer, inner in itertools.product([pb.jacfwd, pb.jacrev], repeat=2)]
    np.testing.assert_allclose([*found, pb.jit(pb.hessian(f))(x)], [pb.hessian(smooth)(x)] * 5, atol=1e-14)


def test_a_join_keeps_its_value_and_its_slope_and_has_higher_derivatives():
    assert pb.grad(pb.grad(pb.grad(pb.grad(lambda x: pb.cosh(abs(x))))))(0.0).item() == 1
    for f in (lambda x: pb.sqrt(abs(x)), lambda x: abs(x) ** 0.25, lambda x: 1 / abs(x), lambda x: pb.exp(-abs(x))):
        assert pb.jvp(pb.value_and_grad(f), -0.0, 1.0)[0] == pb.value_and_grad(f)(-0.0)


def test_a_compiled_join_is_right_whichever_call_comes_first():
    f = pb.jit(lambda x: pb.cosh(abs(x)))
    slope = pb.jit(pb.grad(f))
    assert [f(0.0), slope(0.0), pb.hessian(f)(0.0), pb.jacfwd(slope)(0.0), pb.grad(f)(0.0)] == [1, 0, 1, 1, 0]


def test_a_root_is_forgotten_with_its_value():
    before = len(ROOTS)
    pb.jvp(lambda x: 2 * abs(x), np.zeros(2), np.ones(2))
    assert len(ROOTS) <= before


@pytest.mark.parametrize("name", SMOOTH_AT_TIES)
def test_what_a_tie_does_not_touch_stays_right(name):
    f, expected = SMOOTH_AT_TIES[name]
    np.testing.assert_allclose(hessians(f, np.zeros(1)), expected, atol=1e-12)


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_second_derivative_that_cannot_be_had_is_not_finite(name):
    f, size = UNKNOWN[name]
    assert not np.isfinite(np.diagonal(hessians(f, np.zeros(size)), 0, 1, 2)).any()


def test_first_derivatives_at_corners_are_untouched():
    for f, x in ((spectrum(eigvalsh, pb.log), np.zeros(1)), (lambda x: pb.cos(norm(x)), np.zeros(2))):
        assert not pb.grad(f)(x).any()
        assert pb.jvp(f, x, x + 1)[1].item() == pb.linearize(f, x)[1](x + 1).item() == 0
        np.testing.assert_allclose(pb.grad(lambda x, f=f: pb.value_and_grad(f)(x)[0])(x), 0, atol=1e-30)
