"""Arrays from outside are state: after any sequence of calls, all is as it would be without `jit`."""

import collections
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
from pullback import autograd as ag
from pullback import nn

TOTAL = pb.zeros(2)


def test_outside_arrays_are_read_afresh_and_written_back(transform):
    holder, count = types.SimpleNamespace(table={"w": [pb.ones(2)]}), pb.asarray(0)

    @transform
    def f(x):
        count[...] += 1
        x *= holder.table["w"][0]

    x = pb.ones(2)
    for change in [
        lambda: None,
        lambda: holder.table["w"][0].fill(2),
        lambda: holder.table["w"].__setitem__(0, pb.full(2, 3.0)),
        lambda: setattr(holder, "table", {"w": [pb.full(2, 5.0)]}),
        lambda: setattr(holder, "table", {"w": [pb.asarray(7, "int8")]}),
        lambda: None,
    ]:
        change()
        f(x)
    assert (x.tolist(), count) == ([2 * 3 * 5 * 7 * 7] * 2, 6)


def test_an_array_with_no_route_is_still_state(transform):
    x = pb.ones(2)
    hidden = collections.deque([x])
    f = transform(lambda: hidden[0].__iadd__(1).sum())
    assert [f().item() for _ in range(3)] == [4, 6, 8]


def test_names_that_the_function_rebinds(transform):
    global TOTAL
    TOTAL, state, holder = pb.zeros(2), {"a": pb.ones(2)}, types.SimpleNamespace(last=pb.zeros(2))
    first = TOTAL

    @transform
    def f(x):
        global TOTAL
        nonlocal state
        TOTAL, holder.last = TOTAL + x, TOTAL
        state = {"a": state["a"] * 2}

    for n in (1.0, 2.0, 3.0):
        f(n)
    assert_array_equal([TOTAL, holder.last, state["a"], first], [[6, 6], [3, 3], [8, 8], [0, 0]])


def test_state_that_the_first_call_makes(transform):
    holder, moments = types.SimpleNamespace(last=None), {}

    @transform
    def f(x):
        holder.last = x if holder.last is None else holder.last * x
        moments["sum"] = moments.get("sum", 0) + x
        holder.latest = x
        return holder.last

    assert [f(pb.asarray(x)).item() for x in (2.0, 3.0, 4.0, 5.0)] == [2, 6, 24, 120]
    assert (moments["sum"], holder.latest) == (14, 5)
    holder.last = None
    assert f(pb.asarray(7.0)) == 7


def test_a_cache_of_helper_objects_is_not_state(transform):
    cache = {}
    f = transform(lambda x: x * cache.setdefault(len(x), types.SimpleNamespace(ramp=pb.arange(len(x)))).ramp)
    assert [f(np.ones(n)).tolist() for n in (2, 3, 2)] == [[0, 1], [0, 1, 2], [0, 1]]


def test_arguments_and_outside_arrays_may_coincide(transform):
    outside = pb.ones(2)

    @transform
    def f(a, b):
        a += 1
        b *= 2
        outside[...] += a
        return a + b + outside

    arrays, expected = [pb.ones(2), pb.ones(2), outside], [np.ones(2) for _ in range(3)]
    for i, j in [(0, 1), (0, 1), (0, 0), (0, 0), (1, 1), (0, 1), (2, 0), (2, 0), (1, 2), (2, 2), (1, 0), (2, 1)]:
        expected[i] += 1
        expected[j] *= 2
        expected[2] += expected[i]
        assert_array_equal(f(arrays[i], arrays[j]), expected[i] + expected[j] + expected[2])
        assert_array_equal(arrays, expected)
    was, outside = outside, pb.zeros(2)
    f(was, arrays[0])
    assert_array_equal([was, outside], [expected[2] + 1] * 2)


def test_outside_names_that_part_or_join(transform):
    a = b = pb.ones(2)

    @transform
    def f():
        a[...] += 1
        return b + 0

    results = [f(), f()]
    b = pb.zeros(2)
    results += [f(), f()]
    b = a
    assert [y[0].item() for y in (*results, f())] == [2, 3, 0, 0, 6]


def test_a_failed_call_changes_nothing():
    w, name = pb.ones(3), pb.ones(3)
    w.attach_grad()

    @pb.jit
    def f(x, i):
        nonlocal name
        name = name + 1
        w.backward()
        w[...] += 1
        x += 1
        return x[i]

    x = pb.ones(3)
    for calls in (0, 1):
        w.fresh_grad = False
        with pytest.raises(IndexError, match=r"index 3 .*test_state\.py"):
            f(x, 3)
        assert_array_equal([x, w, name], np.full((3, 3), 1 + calls))
        assert not w.fresh_grad
        f(x, 0)
    with pytest.raises(TypeError):
        f(x, "text")
    with pytest.raises(IndexError, match="neither integer"):
        f(x, 0.5)
    assert_array_equal([x, w, name], np.full((3, 3), 3))


def test_state_under_other_transforms():
    count, w = pb.asarray(0), pb.asarray(2.0)
    f = pb.jit(lambda x: (count.__iadd__(1), x * w)[1])
    assert [f(1.0), f(1.0), pb.grad(f)(1.0), pb.jit(lambda x: f(f(x)))(1.0)] == [2, 2, 2, 4]
    with pytest.raises(RuntimeError, match="from outside"):
        pb.vmap(f)(pb.ones(2))
    assert count == 5


def test_an_escaped_value_is_named():
    kept = set()
    pb.jit(lambda x: kept.add((x + 1).__add__))(1.0)
    with pytest.raises(RuntimeError, match="escaped from jit"):
        kept.pop()(1)


class Line(nn.Module):
    def __init__(self, power=1):
        self.layer = nn.Linear(1, 1)
        self.layer.weight[...], self.layer.bias[...] = 2, 0
        self.power, self.activation = power, self.shift

    def shift(self, x):
        return x + 100 * self.training

    def forward(self, x):
        return self.activation(self.layer(x) ** self.power).sum()


ONE = np.ones((1, 1), "float32")


@pytest.mark.parametrize(
    "call",
    [lambda m: pb.jit(m), lambda m: pb.jit(lambda x: m(x)), lambda m: types.MethodType(pb.jit(Line.__call__), m)],
)
def test_a_module_as_function_closure_and_argument(call, python_calls):
    model = Line()
    f = call(model)
    assert [f(ONE), f(ONE)] == [2, 2]
    assert python_calls(f, ONE) == []
    model.layer.weight += 1
    assert f(ONE) == 3
    model.layer = Line().layer
    assert [f(ONE), model.train() and f(ONE), f(ONE), model.eval() and f(ONE)] == [2, 102, 102, 2]


def test_module_arguments_differ_by_constants_and_ties():
    f = pb.jit(lambda m: m(ONE))
    assert [f(Line(power)) for power in (1, 1, 2, 1.0, 3, 2)] == [2, 2, 4, 2, 8, 4]
    slopes = pb.jit(pb.grad(lambda m: m.layer(ONE).sum() + m.other(ONE).sum()))
    model = Line()
    for other, expected in [(Line().layer, 1), (model.layer, 2), (Line().layer, 1)]:
        model.other = other
        assert [slopes(model).layer.weight.item() for _ in range(2)] == [expected] * 2


def test_a_step_on_a_module_argument_with_an_outside_optimiser(python_calls):
    model, traces = Line(), []
    parameters = model.parameters()

    @pb.jit
    def step(model, x):
        traces.append(None)
        ag.record()(model)(x).backward()
        for p in parameters:
            p -= 0.5 * p.grad
            p.fresh_grad = False
        model.layer.bias += 10

    step(model, ONE)
    assert python_calls(step, model, ONE) == []
    step(model, ONE)
    assert_allclose([model.layer.weight.item(), model.layer.bias.item(), len(traces)], [0.5, 28.5, 1])
    step(other := Line(), ONE)
    assert_allclose([other.layer.weight.item(), other.layer.bias.item(), model.layer.weight.item()], [2, 10, 0])
