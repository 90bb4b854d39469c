"""NumPy's `vectorize` and `apply_along_axis` take their dtype from the first result."""

import numpy as np
import pytest

import pullback as pb

FIRST_NEGATIVE, FIRST_WHOLE = np.array([-1.0, 0.5, 1.5]), np.array([0.0, -0.5, 1.5])


def returned(v):
    if v < 0:
        return 0
    return v * v


def summed(v):
    total = 0
    while total < v:
        total += 0.75
    return 2 * total + 1


def ramp(v):
    return max(v, 0)


MIXED = [
    np.vectorize(returned),
    np.vectorize(lambda v: abs(max(v, 0))),
    np.vectorize(lambda v: summed(v + 0.25)),
    lambda x: np.vectorize(lambda v, p: (v, ramp(v) * p), excluded=[1])(x, 3)[1],
    lambda x: np.vectorize(lambda row: ramp(row[0]), signature="(n)->()")(x[:, None]),
    lambda x: np.apply_along_axis(lambda line: ramp(line[0]), 0, x[None]),
]


@pytest.mark.parametrize("f", MIXED)
def test_only_a_run_that_numpy_would_truncate_raises(f):
    script = pb.script(lambda x: f(x))
    assert f(FIRST_NEGATIVE).dtype == int
    np.testing.assert_array_equal(script(FIRST_WHOLE), f(FIRST_WHOLE))
    np.testing.assert_array_equal(script(-np.ones(3)), f(-np.ones(3)))
    with pytest.raises(ValueError, match=r"(?s)first result of np.* is an int.*test_first_result.py, line.*float"):
        script(FIRST_NEGATIVE)


def test_floats_are_kept():
    def f(x):
        functions = [lambda v: float(ramp(v)), lambda v: ramp(v) * 1.0, lambda v: ramp(v) / 2]
        return sum(np.vectorize(g)(x) for g in functions) + np.vectorize(ramp, otypes=[float])(x)

    np.testing.assert_array_equal(pb.script(f)(FIRST_NEGATIVE), f(FIRST_NEGATIVE))
    np.testing.assert_array_equal(pb.grad(lambda x: pb.script(f)(x).sum())(FIRST_NEGATIVE), [0, 3.5, 3.5])


def test_a_first_result_that_is_surely_an_int_truncates():
    f = lambda s: np.vectorize(lambda v: 0 if v < 0 else v * s)(FIRST_NEGATIVE)
    result = pb.script(f)(np.float64(3))
    assert result.dtype == int
    np.testing.assert_array_equal(result, f(3.0))


def test_under_transforms():
    total = pb.script(lambda x: np.vectorize(returned)(x).sum())
    np.testing.assert_array_equal(pb.vmap(pb.grad(total))(FIRST_WHOLE[None]), [[0, 0, 3]])
    with pytest.raises(ValueError, match="otypes"):
        pb.grad(total)(FIRST_NEGATIVE)
