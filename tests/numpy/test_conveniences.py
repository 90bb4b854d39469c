"""What the tables of rows cannot say: writes, hard points, errors, and the same functions inside scripts."""

import numpy as np
import pytest
import scipy.special

import pullback as pb
from tables import assert_same

X = np.array([[0.3, -1.2, 0.8], [2.0, 0.5, -0.7]])
MASK = np.array([True, False, True])


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "nansum", "nanmean", "nanstd"])
@pytest.mark.parametrize("hidden", [np.nan, np.inf])
def test_what_is_masked_reaches_no_derivative(name, hidden):
    x, function = np.where(MASK, X, hidden), getattr(np, name)
    more = {"initial": 0.4} if name in ("max", "min") else {}
    masked, picked = lambda x: function(x, where=MASK, **more), lambda x: function(x[:, ::2], **more)
    for derivative in pb.value_and_grad, pb.hessian:
        assert_same(derivative(masked)(x), derivative(picked)(X))


def test_a_row_that_is_all_masked_spoils_no_other():
    mask = np.array([[True], [False]])
    for function in np.mean, np.var, np.std:
        assert np.isnan(function(pb.asarray(X), 1, where=mask)[1])
        found = pb.grad(lambda x, function=function: function(x, 1, where=mask)[0])(X)
        assert_same(found, pb.grad(lambda x, function=function: function(x[0]))(X))


def test_the_spread_of_one_element_is_constant():
    assert pb.hessian(pb.std)(3.5) == 0
    assert not pb.hessian(lambda x: x.std(where=x > 1))(X).any()


def test_masks_and_initial_values_with_run_time_lengths():
    def f(x):
        kept = x[x > 0]
        return kept.max(initial=-1), kept.sum(where=kept < 1), np.std(kept, where=kept < 1), np.nansum(kept)

    compiled = pb.jit(f)
    assert_same(compiled(X), f(X))
    assert_same(compiled(-abs(X))[:2], (-1.0, 0.0))


@pytest.mark.parametrize(
    ("shape", "write"),
    [
        ((2, 3), lambda a, v: np.fill_diagonal(a, v)),
        ((5, 2), lambda a, v: np.fill_diagonal(a, v, wrap=True)),
        ((2, 2, 2), lambda a, v: np.fill_diagonal(a, v[1])),
        ((3, 2), lambda a, v: np.put_along_axis(a, np.array([[1], [-1], [0]]), v[:, None], 1)),
        ((3, 2), lambda a, v: np.put_along_axis(a, np.array([-1, 2, 0]), v, None)),
    ],
)
def test_writes(shape, write):
    def written(v):
        a = np.ones_like(v, shape=shape)
        write(a, v)
        return a

    assert_same(written(pb.asarray(X[0])), written(X[0]))
    assert_same(pb.script(written)(X[0]), written(X[0]))
    assert_same(pb.jacrev(written)(X[0]), np.stack([written(unit) - written(0 * unit) for unit in np.eye(3)], -1))


@pytest.mark.parametrize("p", [[1, -3, 2], [0.0, 2, 1, 3, 0], [1j, 2, 1], [4.0], []])
def test_roots_are_numpys(p):
    assert_same(pb.roots(p), np.roots(p))


def test_derivatives_of_roots():
    larger = lambda c: np.roots(pb.stack([1.0, 0.0, -c])).real.max()  # the square root
    assert_same(pb.grad(pb.grad(larger))(4.0), -1 / 32)
    assert_same(pb.jit(pb.vmap(pb.grad(larger)))(np.array([4.0, 9.0])), np.array([1 / 4, 1 / 6]))
    assert_same(pb.jvp(lambda c: pb.roots([1, 0, c]).imag.max(), 4.0, 1.0)[1], 1 / 4)
    assert_same(pb.grad(lambda p: pb.roots(p)[0])(np.array([0.0, 1, -3])), np.array([-9.0, -3, -1]))


def test_known_values_may_be_branched_on():
    ramp = pb.vectorize(lambda x, power: x**power if x > 0 else 0, excluded=["power"])
    assert_same(pb.grad(lambda x: ramp(x, power=2).sum())(X), 2 * np.maximum(X, 0))
    assert_same(np.apply_along_axis(lambda line: line if line[0] > 0 else -line, 0, pb.asarray(X)), X * np.sign(X[0]))
    pair = pb.vectorize(otypes="dq")(lambda x: (x, x))
    assert_same(pair(X), (X, X.astype(np.longlong)))


def test_a_piece_sees_only_its_own_elements():
    f = lambda x: np.piecewise(x, [x > 0], [np.log, np.square]).sum()
    assert_same(pb.jit(pb.grad(f))(X), np.where(X > 0, 1 / X, 2 * X))
    assert_same(pb.piecewise(-2.0, [False, True], [1, abs]), 2.0)


def test_questions_about_complex_numbers():
    x = pb.asarray(X)
    assert (np.iscomplexobj(x), np.iscomplexobj(x + 0j), np.isrealobj(x), pb.isrealobj(1j)) == (0, 1, 1, 0)
    assert_same((np.real_if_close(x + 1e-15j), np.real_if_close(x + 1j)), (X, X + 1j))


CLIPPED = pb.vectorize(lambda v: v if v < 1 else 1.0)


def test_inside_a_script():
    def f(x):
        y = x.copy()
        np.put_along_axis(y, np.nanargmax(x, 1, keepdims=True), 0.0, 1)
        np.fill_diagonal(y[::-1], x[0])
        lengths = np.vectorize(lambda row: abs(row[0]) if row[1] > 0 else row.sum(), signature="(n)->()")(x)
        joined = np.r_["0,2", x[0], y], np.c_[x, lengths], np.r_[1, x[x > 0]].sum(), np.r_[0 : x[0, 0] : 3j]
        constant = np.apply_along_axis(scipy.special.itairy, 0, np.ones((2, 2)))
        pieces = np.piecewise(x, [x < 0], [lambda v: -v, 1.0])
        return joined, constant, pieces, np.sum(MASK * 2.0, where=x[0] > 0), np.roots(x[1]).real, np.iscomplexobj(x)

    assert_same(pb.script(f)(X), f(X))
    assert_same(pb.script(lambda x: CLIPPED(x) + pb.r_[x[0, :2], 1])(X), np.minimum(X, 1) + np.r_[X[0, :2], 1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x.max(where=MASK), "Pass initial"),
        (lambda x: x.sum(where=x), "must be boolean"),
        (lambda x: x[0].sum(where=x > 0), "broadcast"),
        (lambda x: x.sum(0, initial=x[0]), "0 dimensions"),
        (lambda x: np.nanargmax(x * np.nan), "all NaN"),
        (lambda x: np.unravel_index(x.argmax(), (1, 2)), "out of bounds"),
        (lambda x: np.ravel_multi_index((x.argmax(), 0), (2, 2)), "out of bounds"),
        (lambda x: np.fill_diagonal(x[0], 1), "needs a matrix"),
        (lambda x: pb.r_["r", x], "directive"),
        (lambda x: np.piecewise(x, [x > 0], [1, 2, 3]), "1 conditions and 3 functions"),
        (lambda x: pb.vectorize(pb.dot, signature="(n),(n)->()")(x, x.T), "does not fit"),
    ],
)
def test_errors(call, cause):
    for run in call, pb.jit(call):
        with pytest.raises((TypeError, ValueError), match=cause) as failure:
            run(pb.asarray(X))
        assert "test_conveniences.py" in str(failure.value)


def test_traced_coefficients_cannot_lose_a_root():
    with pytest.raises(ValueError, match="first coefficient is 0"):
        pb.jit(pb.roots)(np.array([0.0, 1, 2]))


def test_vectorize_does_not_wrap_short_integers():
    pixels, mean = np.array([10, 200], np.uint8), lambda a, b: (a + b) / 2
    assert_same(pb.vectorize(mean)(pixels, pixels), np.array([10.0, 200.0]))
