"""The tape inside and outside the other transforms. Whatever runs eagerly must do the same under `jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import autograd as ag

X = np.array([0.5, 1.0, 2.0])


def cube(x):
    return pb.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, x))[1]


def cube_by_custom_rule(x):
    f = pb.custom_jvp(lambda v: v**3)
    f.defjvps(lambda t, out, v: 3 * v * v * t)
    return f(x)


def cube_by_inner_tape(x):
    def slope(v):
        v.attach_grad()
        with ag.record():
            y = v**4 / 4
        return ag.grad(y, v)

    return pb.vmap(slope)(x)


@pytest.mark.parametrize(
    "f",
    [
        cube,
        pb.jit(cube),
        pb.vmap(cube),
        pb.grad(lambda x: (x**4).sum() / 4),
        lambda x: pb.jvp(lambda v: v**4 / 4, x, pb.ones(3))[1],
        lambda x: pb.jit(lambda: x**3)(),
        lambda x: pb.scan(lambda c, v: (c, v**3), 0.0, x)[1],
        lambda x: pb.cond(x.sum() > 0, lambda: x**3, lambda: x),
        lambda x: pb.fori_loop(0, x.argmax(), lambda i, y: y * x, x),
        cube_by_custom_rule,
        cube_by_inner_tape,
    ],
)
def test_transforms_under_record(f, variable, transform):
    x = variable(X)

    @transform
    def step():
        with ag.record():
            y = f(x)
        slope = ag.grad(y, x, create_graph=True)
        slope.backward()
        return slope

    assert_allclose([step(), x.grad], [3 * X**2, 6 * X])


@pytest.mark.parametrize("outer", [pb.jacfwd, pb.jacrev, lambda f: pb.jit(pb.jacrev(f))])
def test_record_under_transforms(outer):
    def slope(x):
        x.attach_grad()
        with ag.record():
            y = pb.sin(x)
        y.backward()
        return x.grad

    assert_allclose(outer(slope)(X), np.diag(-np.sin(X)))


def test_record_in_a_loop_body(transform):
    def descend(i, w):
        w.attach_grad()
        with ag.record():
            loss = w * w
        return w - 0.25 * ag.grad(loss, w)

    assert_allclose(transform(lambda w: pb.fori_loop(0, 3, descend, w))(X), X / 8)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, pb.jit, pb.vmap, lambda f: lambda x: pb.scan(lambda c, v: (c, f(v)), 0.0, x)[1]]
)
def test_a_pause_cuts_wherever_it_is(wrap, variable):
    def f(x):
        with ag.pause():
            constant = x * w + pb.grad(lambda v: (v * v).sum())(x)
        return x * constant

    x, w = variable(X), variable(3.0)
    with ag.record():
        y = wrap(f)(x)
    y.backward()
    assert_allclose(x.grad, 5 * X)
    assert w.grad == 0
    assert_allclose(pb.grad(lambda x: wrap(f)(x).sum())(X), 5 * X)


def test_a_call_reaches_only_what_its_operations_do(variable, transform):
    a, b, mean = variable(X), variable(X), pb.zeros(3)

    @transform
    def f():
        mean[...] = (mean + a.detach()) / 2
        return a * mean, b * b

    for _ in range(2):
        with ag.record():
            y, _ = f()
        y.backward()
    assert_allclose(a.grad, 0.75 * X)
    assert (a.fresh_grad, b.fresh_grad) == (True, False)


def test_a_training_step_compiles_once(variable):
    w, unused, traces = variable(X), variable(X), []

    @pb.jit
    def step(target):
        traces.append(None)
        with ag.record():
            loss = ((w - target) ** 2).sum()
        loss.backward()
        for p in (w, unused):
            if p.fresh_grad:
                p -= 0.25 * p.grad
                p.fresh_grad = False
        return loss

    assert_allclose([step(0.0) for _ in range(3)], 5.25 / np.array([1, 4, 16]))
    assert_allclose([w, w.grad, unused], [X / 8, X / 2, X])
    assert not w.fresh_grad
    assert len(traces) == 1


def test_variables_as_arguments(variable, transform):
    @transform
    def accumulate(a, b):
        with ag.record():
            y = a * b
        y.backward()
        return a

    u, v, constant = variable(X, "add"), variable(2 * X, "write"), pb.ones(3)
    for _ in range(2):
        assert accumulate(u, v) is u
        assert_allclose(v.grad, X)
        accumulate(u, u)
        accumulate(v, u)
        accumulate(u, constant)
    assert_allclose(u.grad, 2 * (6 * X + 1))
    assert (u.fresh_grad, constant.grad) == (True, None)


def test_fresh_grad_is_read_at_each_call(variable, transform):
    a, b = variable(1.0), variable(1.0)

    @transform
    def update():
        for p in (a, b):
            if p.fresh_grad:
                p -= p.grad
                p.fresh_grad = False

    for p in (a, b, a, None, a):
        if p is not None:
            p.backward()
        update()
    assert (a.item(), b.item(), a.fresh_grad, b.fresh_grad) == (-2, 0, False, False)


def test_attaching_again_is_seen(variable, transform):
    w = variable(X)
    step = transform(lambda: ag.record()(lambda: w * w)().backward())
    step()
    buffer = pb.ones(3)
    ag.mark_variables(w, buffer, "add")
    step()
    assert_allclose(buffer, 1 + 2 * X)
    w.attach_grad("add")
    step()
    assert_allclose([buffer, w.grad], [1 + 2 * X, 2 * X])


def test_attaching_inside(transform):
    buffer = pb.zeros(3)

    @transform
    def step(x, z):
        x.attach_grad()
        ag.mark_variables(z, buffer)
        made = x + 1
        made.attach_grad("add")
        with ag.record():
            y = x * z * made
        y.backward()
        return made

    for scale in (1, 2, 3):
        x, z = pb.asarray(scale * X), pb.asarray(X)
        made = step(x, z)
        made.backward()
        assert_allclose(
            [x.grad, buffer, made.grad], [X * (scale * X + 1), scale * X * (scale * X + 1), scale * X**2 + 1]
        )
        assert z.grad is buffer
        assert x.fresh_grad


def test_a_gradient_passed_beside_its_variable(variable, transform):
    @transform
    def step(w, g):
        ag.record()(lambda: w * w)().backward()
        return g + 0

    w = variable(X)
    assert_allclose([step(w, w.grad), step(w, pb.ones(3)), step(w, w.grad)], [2 * X, np.ones(3), 2 * X])


def test_the_modes_are_in_the_cache_key():
    f = pb.jit(lambda: 2 * ag.is_recording() + ag.is_training())
    modes = [ag.predict_mode, ag.train_mode, lambda: ag.record(False), ag.record]
    assert [int(mode()(f)()) for mode in modes * 2] == [0, 1, 2, 3] * 2


def test_a_pass_cannot_leave_a_transform(variable):
    w = variable(X)
    step = pb.jit(lambda h: ag.record()(lambda: h * w)().backward())
    slope = pb.jit(lambda h: ag.grad(ag.record()(lambda: h * w)(), w))
    with ag.record():
        h = w * 2
    for f in (step, slope):
        f(h.detach())
        with pytest.raises(RuntimeError, match=r"(?s)recorded outside.*detach"):
            f(h)
    with pytest.raises(RuntimeError, match="inside this jit"):
        pb.jit(lambda: (w * 2).backward())()
    with pytest.raises(RuntimeError, match="writes to an array from outside"):
        pb.vmap(lambda v: ag.record()(lambda: v * w)().backward())(X)
    with pytest.raises(RuntimeError, match="changes a variable"):
        pb.vmap(lambda v: w.attach_grad())(X)


def test_dropout_follows_the_training_flag_and_keeps_its_mask(variable, transform):
    x, dropout = variable(np.ones(200)), transform(lambda x: pb.nn.dropout(x, 0.5))
    with ag.record():
        y = dropout(x)
    assert set(y.tolist()) == {0, 2}
    assert_allclose(ag.grad(y, x, create_graph=True), y)
    y.backward()
    assert_allclose(x.grad, y)
    with ag.train_mode():
        assert len({tuple(dropout(x).tolist()) for _ in range(3)}) == 3
    assert_allclose([dropout(x), ag.record(train_mode=False)(dropout)(x)], 1)


@pytest.mark.parametrize(
    "inside",
    [
        lambda f: f(),
        lambda f: pb.jit(f)(),
        lambda f: pb.checkpoint(f)(),
        lambda f: pb.cond(pb.asarray(True), f, f),
        lambda f: pb.fori_loop(0, 1, lambda i, state: f(), pb.zeros(3)),
        lambda f: pb.vmap(lambda _: f())(pb.ones(1))[0],
        lambda f: pb.grad(lambda a: (a * f()).sum())(pb.ones(3)),
        lambda f: pb.jvp(lambda a: a * f(), 1.0, 1.0)[1],
    ],
    ids=["plain", "jit", "checkpoint", "cond", "loop", "vmap", "grad", "jvp"],
)
def test_grad_and_loss_inside_a_transform_stays_on_the_tape_outside(inside, transform, variable):
    x = variable(X)

    def slope_plus_value():
        (slope,), value = ag.grad_and_loss(lambda a: a**3)(x)
        return slope + value

    @transform
    def step():
        with ag.record():
            y = inside(slope_plus_value)
        y.backward()

    step()
    assert_allclose(x.grad, 6 * X + 3 * X**2)
