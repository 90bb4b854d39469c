"""Result dtypes, weak scalars and updates in place."""

import itertools
import operator

import numpy as np
import pytest

import pullback as pb
from pullback.core.array import to_array

DTYPES = [np.dtype(code) for code in "?bhilBHILefd"]
ARRAYS = [np.array([3, -2, 0, 100]).astype(dtype) for dtype in DTYPES]
NUMBERS = [True, 2, -1, 300, 2**63, -(2**70), 0.1, 1e300]
REFUSALS = (TypeError, OverflowError, ValueError)
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def ufuncs(operands):
    names = {getattr(pb, name).__name__ for name in pb.numpy.__all__ if isinstance(getattr(np, name, 0), np.ufunc)}
    return sorted(name for name in names if getattr(np, name).nin == operands and not getattr(np, name).signature)


@pytest.mark.parametrize("name", ufuncs(1))
def test_unary_functions_of_every_dtype(name, agrees):
    for x in [*ARRAYS, 2, 0.5]:
        x = x[[0, 1, 3]] if name == "reciprocal" and np.ndim(x) else x  # an integer 1 / 0 is undefined
        agrees(lambda xp, x: getattr(xp, name)(x), x, label=repr(x), may_raise=REFUSALS)


@pytest.mark.parametrize("name", ufuncs(2))
def test_binary_functions_of_every_pair_of_dtypes(name, agrees):
    # NumPy refuses some integers beyond int64 that have an obvious answer.
    numbers = [n for n in NUMBERS if type(n) is not int or abs(n) < 2**63]
    mixed = list(itertools.product(ARRAYS, numbers))
    for x, y in [*itertools.product(ARRAYS, ARRAYS), *mixed, *((y, x) for x, y in mixed)]:
        agrees(lambda xp, x, y: getattr(xp, name)(x, y), x, y, label=f"{x!r}, {y!r}", may_raise=REFUSALS)


@pytest.mark.parametrize("compare", COMPARISONS)
def test_integers_compare_exactly(compare):
    signed, unsigned = [-1, 2**63 - 1, 2**62 + 1, 0], [2**64 - 1, 2**63, 2**62, 0]
    x, y = pb.array(signed), pb.array(unsigned, pb.uint64)
    assert compare(x, y).tolist() == list(map(compare, signed, unsigned))
    assert compare(y, x).tolist() == list(map(compare, unsigned, signed))
    for array, n in itertools.product([x, y, pb.array([-128, 127], pb.int8), pb.array([True])], NUMBERS[:6]):
        for number in [n, to_array(n)] if abs(n) < 2**63 else [n]:
            assert compare(array, number).tolist() == [compare(item, n) for item in array.tolist()]
            assert compare(number, array).tolist() == [compare(n, item) for item in array.tolist()]


def test_huge_integers_combine_with_floats(agrees):
    agrees(lambda xp, x: (x * 10**30, 2**64 / x, x < 10**50), np.array([1, 2], np.float32))
    agrees(lambda xp, x: x / 10**30, np.array([1, 2], np.int8))
    assert pb.log10(10**30).item() == pytest.approx(30)


@pytest.mark.parametrize("number", [True, 3, 300, 0.1])
def test_weak_arrays_promote_as_python_numbers(number, agrees):
    weak = lambda xp: number if xp is np else to_array(number)
    for x in ARRAYS:
        agrees(lambda xp, x: (x * weak(xp), weak(xp) / x, x < weak(xp)), x, may_raise=REFUSALS)
        agrees(lambda xp, x: (x + (weak(xp) * 2 + weak(xp)), x * xp.asarray(weak(xp))), x, may_raise=REFUSALS)


def test_results_are_weak_only_if_all_operands_are():
    x, half = pb.ones(2, pb.float32), to_array(0.5)
    for weak in [pb.sin(half), half**2, -half, pb.where(half > 0, half, 1), pb.clip(half, 0, 1), to_array(2) ** -1]:
        assert (x * weak).dtype == np.float32
    for strong in [half * pb.asarray(1.0), half + np.float64(1), pb.array(half), pb.where(np.True_, half, 1)]:
        assert (x * strong).dtype == np.float64


def test_updating_a_weak_array_rebinds_the_name():
    before = total = to_array(1)
    total += pb.ones(2, pb.float32)
    assert (before.item(), total.tolist(), total.dtype) == (1, [2, 2], np.float32)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift"])
def test_updates_in_place(name, agrees):
    def update(xp, x, y):
        assert getattr(operator, f"i{name}")(x, y) is x
        return x

    for x, y in itertools.product(ARRAYS[::2], [*ARRAYS[1::2], 2, 0.5]):
        agrees(update, x, y, label=f"{x!r}, {y!r}", may_raise=REFUSALS)


def test_unknown_operands_get_their_turn():
    class Other:
        def __radd__(self, other):
            return "theirs"

    x = pb.ones(2)
    assert x + Other() == "theirs"
    assert operator.eq(x, None) is False
