"""Functions of a lane `x` and of shared weights `w` whose loops' lengths differ by lane, and ways to map them."""

import numpy as np

import pullback as pb

TABLE = np.linspace(0.4, 0.7, 5)


def halvings(w, x):
    return pb.while_loop(lambda x: x.sum() > 1, lambda x: x * 0.5 + 0.01 * pb.sin(x * w[0]) * x, x).sum()


def counted(w, x):
    return pb.fori_loop(0, x[0].astype(int) % 7, lambda i, y: pb.sin(y * w[1]) + i, x).sum()


def looks_up_and_branches(w, x):
    def step(state):
        i, y = state
        y = pb.cond(y[0] > y[1], lambda: pb.diag(w) @ y * 0.3, lambda: y * pb.asarray(TABLE)[i % 5])
        return i + 1, y

    return pb.while_loop(lambda state: state[1].sum() > 1, step, (0, x))[1].prod()


def between_observations(w, x):
    """The time is the same in all lanes."""

    def advance(state, gap):
        t, y = state
        return (t + gap * w[1], y * t + halvings(w, y)), y[0] * t

    (t, y), seen = pb.scan(advance, (w[0], x), pb.asarray(TABLE[:3]))
    return t * y.sum() + seen.sum()


def nested(w, x):
    return pb.while_loop(lambda y: y.sum() > 4, lambda y: 0.3 * y + halvings(w, y), x).sum()


def in_a_branch(w, x):
    return pb.cond(x[0] > x[1], lambda: halvings(w, x), lambda: x @ w)


@pb.custom_jvp
def root(a):
    return pb.while_loop(lambda y: abs(y * y - a) > 1e-13 * a, lambda y: (y + a / y) / 2, a)


root.defjvps(lambda t, y, a: t / (2 * y))


def implicit(w, x):
    return root(x @ w)


def checkpointed(w, x):
    return pb.checkpoint(halvings)(w, x) * pb.while_loop(lambda y: y > 1, lambda y: y * w[0] / 2, x[0], checkpoints=2)


LANES = [halvings, counted, looks_up_and_branches, between_observations, nested, in_a_branch, implicit, checkpointed]


def in_python(f):
    return lambda w, xs: pb.stack([f(w, x) for x in xs])


def by_vmap(f):
    return pb.vmap(f, (None, 0))


def gradient_by_weights(f):
    return lambda w, x: pb.grad(f)(w, x).prod()


# Each takes the way to map, and the function of a lane.
USES = {
    "values": lambda each, f: each(f),
    "gradients of lanes": lambda each, f: each(gradient_by_weights(f)),
    "gradient of the sum": lambda each, f: pb.value_and_grad(lambda *args: each(f)(*args).sum(), (0, 1)),
    "gradient through all lanes": lambda each, f: pb.grad(lambda *args: pb.logsumexp(each(f)(*args)), (0, 1)),
    "tangent": lambda each, f: lambda *args: pb.jvp(each(f), args, args),
    "hessian": lambda each, f: pb.hessian(lambda *args: each(f)(*args).sum()),
    "reverse twice": lambda each, f: pb.grad(lambda w, xs: pb.grad(lambda w: each(f)(w, xs).sum())(w).prod()),
    "reverse around lanes": lambda each, f: pb.grad(lambda *args: each(gradient_by_weights(f))(*args).sum(), (0, 1)),
}


def arguments(lanes):
    return np.array([1.1, 0.8]), np.random.default_rng(0).uniform(0.1, 1, (lanes, 2)) ** 3 * 30
