"""A value that leaves the tape is worth a warning just when a backward pass misses its derivative."""

import cmath
import inspect
import logging
import math
import pickle
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.special

import pullback as pb
from pullback import autograd

X = np.array([0.5, 2.0])


def gradient(f):
    x = pb.asarray(X)
    x.attach_grad()
    with autograd.record():
        y = f(x).sum()
    y.backward()
    return x.grad.tolist()


def by_names(x):
    first, second = math.exp(x[0]), 3.0  # here
    shifted = pb.sin(pb.asarray(first + second))
    return x * shifted


def by_a_helper(x):
    def helper(v):
        return 2 * math.exp(v)  # here

    return x * helper(x[0])


def by_a_list(x):
    values = []
    for v in x:
        term = math.exp(v)  # here
        values.append(term)
    return x * pb.asarray(values)


def by_insert(x):
    values = []
    values.insert(0, math.exp(x[0]))  # here
    return x * values[0]


def by_setdefault(x):
    values = {}
    values.setdefault("rate", math.exp(x[0]))  # here
    return x * values["rate"]


def by_an_attribute_named_like_an_arrays(x):
    gamma = SimpleNamespace()
    gamma.shape = math.exp(x[0])  # here
    return x * gamma.shape


def by_assignment(x):
    buffer = np.zeros(2)
    buffer[:] = x  # here
    return x * buffer


def by_copyto(x):
    buffer = np.zeros(2)
    np.copyto(buffer, x)  # here
    return x * buffer


def by_out(x):
    buffer = np.zeros(2)
    scipy.special.spence(x, out=buffer)  # here
    return x * buffer


def by_another_name(x):
    buffer = np.zeros(2)
    same = buffer
    same[0] = x[0]  # here
    return x * buffer


def by_rows(x):
    table = np.zeros((2, 2))
    for i, row in enumerate(table):
        row[:] = x * i  # here
    return x * table


def by_two_indices(x):
    table = [[0.0, 0.0]]
    table[0][1] = math.exp(x[0])  # here
    return x * np.array(table)


def by_fill(x):
    buffer = np.zeros(2)
    buffer.fill(x[0])  # here
    return x * buffer


def by_nonlocal(x):
    rate = 1.0

    def prepare():
        nonlocal rate
        rate = math.exp(x[0])  # here

    prepare()
    return x * rate


def into_a_recorded_array(x):
    y = x * 2
    y[0] = math.exp(x[1])  # here
    return y


def in_place(x):
    loss = x.sum()
    loss += (x**2).sum().item()  # here
    return loss


def on_the_next_trip(x):
    scale = 1.0
    for _ in range(2):
        x = x * scale
        scale = float(x[0])  # here
    return x


def by_an_attribute(x):
    state = SimpleNamespace()

    def prepare(holder):
        holder.rate = math.exp(x[0])  # here

    def apply(owner):
        return x * owner.rate

    prepare(state)
    return apply(state)


def by_a_closure(x):
    scaled = lambda: x * rate
    rate = math.exp(x[0])  # here
    return scaled()


def by_an_object(x):
    spline = scipy.interpolate.CubicSpline([0, 1], x)  # here
    return x * spline(0.5)


def from_an_inner_block(x):
    with autograd.record():
        rate = math.exp(x[0])  # here
    return (x + 1) * rate


def after_an_exception(x):
    try:
        rate = math.log(-1)
    except ValueError:
        rate = math.log(x[0])  # here
    return x * rate


def by_a_helpers_list(x):
    def collect(into):
        into.append(math.exp(x[0]))  # here

    values = []
    collect(values)
    return x * sum(values)


def by_a_helper_that_appends(x):
    def add(into, value):
        into.append(value)

    values = []
    add(values, math.exp(x[0]))  # here
    return x * values[0]


def by_a_list_in_a_cell(x):
    def collect(v):
        values.append(math.exp(v))  # here

    values = []
    collect(x[0])
    return x * values[0]


def by_a_list_that_another_closure_reads(x):
    def collect(v):
        values.append(math.exp(v))  # here

    def scaled(y):
        return y * values[0]

    values = []
    collect(x[0])
    return scaled(x)


class Box:
    def __init__(self):
        self._value, self._scale = 1.0, 2.0

    def put(self, value):
        self._value = value

    def get(self):
        return self._value

    def scale(self):
        return self._scale

    value = property(get, put)


def by_a_setter(x):
    box = Box()
    box.put(math.exp(x[0]))  # here
    return x * box.get()


def by_a_property(x):
    box = Box()
    box.value = math.exp(x[0])  # here
    return x * box.get()


def by_a_setter_that_converts(x):
    class Converting(Box):
        def put(self, value):
            self._value = float(value)  # here

    box = Converting()
    box.put(x[0])
    return x * box.value


LEAKS = [
    by_a_helpers_list,
    by_a_helper_that_appends,
    by_a_list_in_a_cell,
    by_a_list_that_another_closure_reads,
    by_a_setter,
    by_a_property,
    by_a_setter_that_converts,
    lambda x: x * pb.arange(float(x[0]), 2),
    lambda x: x + math.exp(x[0]),
    lambda x: math.atan2(x[0], x[1]) * x,
    lambda x: x * cmath.exp(x[0]).real,
    lambda x: x * float(x[0]) ** 2,
    lambda x: x * math.exp(x[0].item()),
    lambda x: x * x.tolist()[1],
    lambda x: x * np.exp(x.numpy()),
    lambda x: x * np.asarray(x),
    lambda x: x * np.array([x[0], x[1]]),
    lambda x: x * np.from_dlpack(x),
    lambda x: x * np.i0(x),
    lambda x: x * scipy.special.agm(1, x),
    lambda x: x + scipy.special.logsumexp(x),
    lambda x: scipy.linalg.expm(pb.diag(x)) @ x,
    lambda x: x * statistics.fmean(x),
    lambda x: x * sum(math.sin(v) for v in x),
    lambda x: x * pb.asarray([math.sin(v) for v in x]),
    lambda x: x * pb.asarray(list(map(math.sin, x))),
    lambda x: x * (math.exp(x[0]) if x[0] > 0 else 1.0),
    lambda x: x * max(float(x[1]), 1.0),
    lambda x: pb.multiply(x, math.exp(x[0])),
    lambda x: pb.clip(x, max=float(x.mean())),
    lambda x: pb.jit(pb.multiply)(x, math.exp(x[0])),
    lambda x: x * pickle.loads(pickle.dumps(x * 2)),
    by_names,
    by_a_helper,
    by_a_list,
    by_insert,
    by_setdefault,
    by_an_attribute_named_like_an_arrays,
    by_assignment,
    by_copyto,
    by_out,
    by_another_name,
    by_rows,
    by_two_indices,
    by_fill,
    by_nonlocal,
    into_a_recorded_array,
    in_place,
    on_the_next_trip,
    by_an_attribute,
    by_a_closure,
    by_an_object,
    from_an_inner_block,
    after_an_exception,
]


@pytest.mark.parametrize("f", LEAKS)
def test_a_value_that_comes_back_warns_at_the_line_where_it_left(f):
    with pytest.warns(pb.SurpriseWarning, match=r"(?s)without its derivative.*x\.detach\(\)") as caught:
        gradient(f)
    lines, first = inspect.getsourcelines(f)
    line = first + next((n for n, text in enumerate(lines) if "# here" in text), 0)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]


def test_the_value_still_counts_as_a_constant_at_every_order(variable):
    x = variable(2.0)
    with autograd.record():
        y = x**3 * float(x)
    assert autograd.get_symbol(y)(1.0) == 2
    with pytest.warns(pb.SurpriseWarning, match="float took"):
        slope = autograd.grad(y, x, create_graph=True)
    slope.backward()
    assert (slope, x.grad) == (24, 24)


def test_arange_has_the_derivatives_of_its_start_and_step():
    f = lambda x: pb.arange(x[0], 3 * x[1], x[1]).sum()  # 0.5 + 2.5 + 4.5
    assert gradient(f) == pb.grad(f)(X).tolist() == pb.jacfwd(f)(X).tolist() == [3, 3]
    assert f(pb.asarray(X)) == pb.value_and_grad(f)(X)[0] == 7.5


def test_code_without_a_source_file():
    f = eval("lambda x: x * math.exp(x[0])")
    with pytest.warns(pb.SurpriseWarning, match="math.exp took"):
        gradient(f)


def logs_on_each_trip(x):
    total, history, stats, y = 0.0, [], {"rate": 0.5}, 0
    for _ in range(4):
        y = y + stats["rate"] * x
        loss = y.sum()
        total += loss.item()
        history.append(math.exp(loss))
        stats["loss"] = float(loss)
        print(f"{loss:.3f}", "%.3f" % loss, total / len(history), np.asarray(y), loss)  # noqa: UP031
        logging.getLogger(__name__).warning("%f", loss)
        if math.isnan(loss) or scipy.linalg.norm(y) > 1e6:
            break
    return y * len(history) / 4


def samples_an_action(x):
    action = statistics.median_high([0, 1, np.uint8(x[1].item())])
    reward = 2.0 * action
    return x * reward


def reuses_a_name(x):
    v = float(x[0])
    print(v)
    v = 2.0
    return x * v


def returns_a_metric(x):
    def measured(y):
        return y, y.sum().item()

    y, _ = pair = measured(x)
    return y + pair[0]


def picks_the_output(x):
    def measured(y):
        return y, y.numpy()

    return measured(x)[0] * 2


def computes_a_metric(x):
    print((x - float(x.mean())).std())
    return 2 * x


def pauses(x):
    with autograd.pause():
        two = float(x[1])
    return x * two


class Logging(pb.nn.Module):
    def __init__(self):
        self.seen, self.last = [], 1.0

    def forward(self, x):
        y = x * self.last
        self.seen.append(y.sum().item())
        self.last = float(y[0])
        return y


def hands_a_log_around(x):
    def layer(y, log):
        log.append(y.sum().item())
        return y * 1

    log = []
    y = layer(x, log)
    y = layer(y, log)
    return y * len(log)


def keeps_a_metric(x):
    box, other = Box(), Box()
    box.put(float(x[0]))
    box.stats = {"rate": 1.0}
    box.stats["loss"] = float(x[0])
    return x * box.scale() * other.get() * box.stats["rate"]


QUIET = [
    hands_a_log_around,
    keeps_a_metric,
    lambda x: x * pb.arange(float(x[1]) + 0.5)[2],
    lambda x: x * float(x.detach()[1]),
    lambda x: x * int(x[1]),
    lambda x: x * math.floor(x[1]),
    lambda x: x * round(x[1].item()),
    lambda x: x * x.numpy().shape[0],
    lambda x: x * (x.numpy() > 0) * 2,
    lambda x: x * np.isfinite(x.numpy()) * 2,
    lambda x: x * np.linalg.matrix_rank(pb.diag(x)),
    lambda x: x * np.lexsort((x,)).max() * 2,
    lambda x: x * float((x > 0).sum()),
    lambda x: x[np.asarray(x).argsort()] * 2,
    lambda x: x * (2 if math.exp(x[0]) > 1 else 3),
    lambda x: pb.where(x > -float(x[0]), 2 * x, 0),
    lambda x: 2 * pb.nn.Sequential(Logging(), Logging())(x),
    logs_on_each_trip,
    samples_an_action,
    reuses_a_name,
    returns_a_metric,
    picks_the_output,
    computes_a_metric,
    pauses,
]


@pytest.mark.parametrize("f", QUIET)
def test_reading_a_value_is_quiet(f):
    assert gradient(f) == [2, 2]


def test_only_a_gradient_that_is_asked_for_counts(variable):
    w, x, frozen = variable(1.0), variable(2.0), variable(3.0, "null")
    with autograd.record():
        y, z = w * float(x * 2), w * float(frozen * 2)
    z.backward()
    assert w.grad == 6
    assert autograd.grad(y, w, retain_graph=True) == 4
    with pytest.warns(pb.SurpriseWarning, match="float took"):
        assert autograd.grad(y, x) == 0


def test_a_baseline_from_earlier_steps_and_a_head_gradient_are_constants(variable):
    w, baseline = variable(3.0), 1.0
    with autograd.record():
        for _ in range(2):
            loss = w * baseline
            baseline = loss.item()
            loss.backward()
        assert w.grad == 3
        y = w * 2
        y.backward(y.numpy() - 1)
    assert w.grad == 10


@pytest.mark.parametrize("outside", [math.exp, cmath.exp, scipy.special.agm, scipy.linalg.norm, np.i0, np.asarray])
def test_transforms_and_graphs_refuse_the_same_calls(outside):
    f = lambda x: (x * (outside(1, x) if outside is scipy.special.agm else outside(x))).sum()
    x = np.ones(1)
    for run in pb.grad(f), lambda x: pb.jvp(f, x, x), pb.jit(f), lambda x: f(pb.graph.Graph().input(x)):
        with pytest.raises(TypeError, match=r"would drop the derivative|needs the value"):
            run(x)
