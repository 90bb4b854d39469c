"""What a script cannot do as Python does, it refuses, at the line that is marked."""

import inspect
import time

import numpy as np
import pytest

import pullback as pb

X = np.array([0.5, -1.0, 2.0, 1.0])
HISTORY, BUFFER = [], np.zeros(4)
MATRIX = np.ones((4, 4)).view(np.matrix)
CASES = []


def refused(text):
    return lambda f: CASES.append(pytest.param(f, text, id=f.__name__))


@refused("`try`")
def catches(x):
    try:  # here
        return x[int(x[0])]
    except IndexError:
        return 0


@refused("np.matrix")
def multiplies_by_a_matrix(x):
    return MATRIX * x  # here


@refused("np.matrix")
def hands_a_matrix_to_numpy(x):
    return np.dot(MATRIX, x) * 2  # here


@refused("has no version of it")
def hands_a_traced_value_to_a_library(x):
    return np.poly(x)  # here


@refused("from outside")
def appends_to_a_global(x):
    HISTORY.append(x)  # here


@refused("NumPy array from outside")
def writes_to_a_global(x):
    BUFFER[:2][0] = x[0]  # here


@refused("NumPy array from outside")
def scatters_to_a_global(x):
    np.add.at(BUFFER, [0], 1.0)  # here


@refused("pure_callback")
def reads_the_clock(x):
    return x * time.time()  # here


@refused("pb.random")
def draws(x):
    return x + np.random.default_rng().normal()  # here


@refused("pb.random")
def draws_from_the_global_state(x):
    return x + np.random.rand()  # here  # noqa: NPY002


@refused(r"y is float64\[2\] on one path")
def has_two_shapes(x):
    if x[0] > 0:  # here  # noqa: SIM108
        y = x[:2]
    else:
        y = x[:3]
    return y


@refused("nested over 200")
def recurses_by_the_data(x):
    def halvings(v):
        return 0 if v < 1e-3 else 1 + halvings(v / 2)  # here

    return halvings(x[0])


@refused("share its memory")
def writes_to_a_chosen_slice(x):
    half = x[:2] if x[0] > 0 else x[2:]
    half[0] = 9
    return x.sum()  # here


@refused("share its memory")
def writes_to_what_may_be_a_copy(x):
    m = x.reshape(2, 2).T * 2  # which NumPy lays out by columns
    m.ravel()[1] = 9
    return m.sum()  # here


@refused("in a list that a loop fills")
def changes_an_item_of_a_list(x):
    states = []
    while x[2] > 0.1:
        states.append(x)
        x *= 0.5  # here
    return np.array(states)


@refused("key of a dict")
def has_a_traced_key(x):
    return {0: 1.0, 2: 3.0}[int(x[2])]  # here


@refused("64 bits")
def overflows(x):
    n = int(x[2])
    for _ in range(70):
        n *= 2  # here
    return n


@refused("outgrows")
def fills_a_list_without_end(x):
    items = []
    while len(items) < 1e6 * x[0]:
        items.append(x[1])  # here
    return np.array(items)


@refused("before it has a value")
def reads_what_no_branch_set(x):
    if x[0] < 0:
        y = 1.0
    return y  # here


@refused("handed to a library changes")
def counts_a_librarys_calls(x):
    calls = [0]

    def f(v):
        calls[0] += 1
        return v.sum()

    return pb.grad(f)(x), calls  # here


@refused("too many trips")
def outruns_its_own_loop(x):
    names = ["a", "b"]
    if x[0] < 0:
        for name in names:  # here
            names += [name]
    return x


@pytest.mark.parametrize(("f", "text"), CASES)
def test_it_is_refused_at_its_line(f, text):
    lines, first = inspect.getsourcelines(f)
    line = first + next(number for number, source in enumerate(lines) if "# here" in source)
    x = X.copy()
    with pytest.raises(Exception, match=text) as caught:
        pb.script(f)(x)
    assert f"test_refusals.py, line {line})" in str(caught.value)
    assert (x.tolist(), HISTORY, BUFFER.any()) == (X.tolist(), [], False)
