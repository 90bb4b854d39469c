"""More gradient workloads, with awkward sizes and in both precisions. They keep the compiler's gains general."""

import numpy as np
from workloads import ALL_PEERS, LOOP_PEERS, cross_entropy, normal, one_hot, predator_prey, workload

JAX_PEERS = ("jax", "jax.tuned")  # PyTorch cannot map a data-dependent loop over lanes


def integers(engine, seed, high, shape):
    return engine.array(np.random.default_rng(seed).integers(0, high, shape))


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1]


@workload("stencils", ALL_PEERS)
def image_denoising(e):
    """Total variation and curvature of a 1,021 x 1,279 image."""

    def f(u, noisy):
        across, down = u[:-1, 1:] - u[:-1, :-1], u[1:, :-1] - u[:-1, :-1]
        variation = e.xp.sqrt(across * across + down * down + 1e-3).mean()
        return ((u - noisy) ** 2).mean() + variation + 0.1 * (laplacian(u) ** 2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (1021, 1279), (1021, 1279))


@workload("stencils", LOOP_PEERS)
def heat_equation(e):
    """The conductivity of a periodic 101 x 123 plate, through 100 steps."""
    xp = e.xp

    def f(conductivity, start):
        def step(u, _):
            around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
            return u + (0.1 + conductivity) * (around - 4.0 * u), None

        return (e.scan(step, start, None, length=100)[0] ** 2).sum()

    arguments = [*normal(e, 0, (101, 123), dtype=np.float64, scale=0.01), *normal(e, 1, (101, 123), dtype=np.float64)]
    return e.jit(e.value_and_grad(f)), arguments


@workload("stencils", LOOP_PEERS)
def wave_equation(e):
    """The wave speed along a string of 1,501 points with fixed ends, through 700 steps."""

    def f(speed, start):
        def step(state, _):
            before, u = state
            inner = 2.0 * u[1:-1] - before[1:-1] + (0.5 + speed[1:-1]) ** 2 * (u[2:] - 2.0 * u[1:-1] + u[:-2])
            return (u, e.xp.concatenate([u[:1], inner, u[-1:]])), u[750]

        return (e.scan(step, (start, start), None, length=700)[1] ** 2).sum()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (1501,), (1501,), dtype=np.float64, scale=0.02)


@workload("pairs", ALL_PEERS)
def gravity(e):
    """The softened potential of 1,501 bodies."""

    def f(x, mass):
        apart = x[:, None, :] - x[None, :, :]
        return (mass[:, None] * mass[None, :] / e.xp.sqrt((apart * apart).sum(axis=2) + 0.01)).sum()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (1501, 3), (1501,), dtype=np.float64)


@workload("pairs", ALL_PEERS)
def kernel_regression(e):
    """2,003 points against 517 Gaussian centres in 7 dimensions."""

    def f(params, x, y):
        centres, weights, log_scales = params
        apart = (x[:, None, :] - centres) * e.xp.exp(log_scales)
        return ((e.xp.exp(-0.5 * (apart * apart).sum(axis=2)) @ weights - y) ** 2).mean()

    params = normal(e, 0, (517, 7), (517,), (7,), scale=0.5)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (2003, 7), (2003,))]


@workload("indexing", ALL_PEERS)
def spring_mesh(e):
    """150,001 springs between 50,021 points."""

    def f(x, first, second):
        span = x[first] - x[second]
        return ((e.xp.sqrt((span * span).sum(axis=1) + 1e-6) - 1.0) ** 2).sum()

    ends = [integers(e, seed, 50_021, 150_001) for seed in (1, 2)]
    return e.jit(e.value_and_grad(f)), [*normal(e, 0, (50_021, 3), dtype=np.float64), *ends]


@workload("indexing", ALL_PEERS)
def matrix_factorisation(e):
    """100,003 ratings, with 48 factors for each of 6,040 users and 3,706 items."""

    def f(params, users, items, ratings):
        return (((params[0][users] * params[1][items]).sum(axis=1) - ratings) ** 2).mean()

    data = [integers(e, 1, 6040, 100_003), integers(e, 2, 3706, 100_003), *normal(e, 3, (100_003,))]
    return e.jit(e.value_and_grad(f)), [normal(e, 0, (6040, 48), (3706, 48), scale=0.1), *data]


def filtered_likelihood(e, size):
    """Of 1,000 readings of a state of that many numbers."""
    eye = e.array(np.eye(size))

    def f(params, readings):
        drift, sensor = 0.8 * eye + params[0], params[1]

        def step(state, reading):
            mean, cov = drift @ state[0], drift @ state[1] @ drift.T + 0.1 * eye
            shared = cov @ sensor
            spread, miss = sensor @ shared + 1.0, reading - sensor @ mean
            gain = shared / spread
            return (mean + gain * miss, cov - gain[:, None] * shared), miss * miss / spread + e.xp.log(spread)

        return e.scan(step, (eye[0], eye), readings)[1].sum()

    params = normal(e, 0, (size, size), (size,), dtype=np.float64, scale=0.05)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (1000,), dtype=np.float64)]


@workload("small_loops", LOOP_PEERS)
def kalman_filter(e):
    return filtered_likelihood(e, 5)


@workload("small_loops", LOOP_PEERS)
def kalman_filter_11(e):
    return filtered_likelihood(e, 11)


@workload("small_loops", LOOP_PEERS)
def hidden_markov(e):
    """The forward algorithm over 1,003 steps of 19 states."""

    def f(params, evidence):
        def step(belief, seen):
            return e.logsumexp(belief[:, None] + params[0], axis=0) + seen, None

        return e.logsumexp(e.scan(step, params[1], evidence)[0], axis=0)

    params = normal(e, 0, (19, 19), (19,), dtype=np.float64)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (1003, 19), dtype=np.float64)]


@workload("small_loops", LOOP_PEERS)
def neural_ode(e):
    """150 midpoint steps of a network with 50 hidden units, for 37 starts."""

    def f(params, start):
        def slope(y):
            return e.xp.tanh(y @ params[0] + params[1]) @ params[2]

        def step(y, _):
            return y + 0.01 * slope(y + 0.005 * slope(y)), None

        return (e.scan(step, start, None, length=150)[0] ** 2).mean()

    params = normal(e, 0, (3, 50), (50,), (50, 3), scale=0.3)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (37, 3))]


@workload("lanes", JAX_PEERS)
def kepler_orbits(e):
    """Newton's method to convergence on Kepler's equation, for each of 50,003 orbits."""
    xp = e.xp

    def anomaly(eccentricity, mean):
        def miss(x):
            return x - eccentricity * xp.sin(x) - mean

        def step(x):
            return x - miss(x) / (1.0 - eccentricity * xp.cos(x))

        return e.while_loop(lambda x: xp.abs(miss(x)) > 1e-12, step, mean, bound=16)

    rng = np.random.default_rng(0)
    arguments = [e.array(rng.uniform(0.0, 0.7, 50_003)), e.array(rng.uniform(0.1, 3.0, 50_003))]
    return e.jit(e.value_and_grad(lambda *orbits: e.vmap(anomaly)(*orbits).sum())), arguments


@workload("lanes", JAX_PEERS)
def adaptive_ensemble(e):
    """1,003 predator-prey models, each with steps of its own."""

    def final_size(rates, start):
        def step(state):
            t, y = state
            slope = predator_prey(e.xp, rates, y)
            h = 0.05 / e.xp.sqrt(1.0 + (slope * slope).sum())
            return t + h, y + h * predator_prey(e.xp, rates, y + 0.5 * h * slope)

        _, y = e.while_loop(lambda state: state[0] < 2.0, step, (0.0 * start[0], start), bound=512)
        return (y * y).sum()

    rng = np.random.default_rng(0)
    arguments = [e.array(rng.uniform(0.8, 1.6, (1003, 4))), e.array(rng.uniform(0.5, 2.0, (1003, 2)))]
    return e.jit(e.vmap(e.value_and_grad(final_size))), arguments


@workload("lanes", LOOP_PEERS)
def option_paths(e):
    """The sensitivities of an Asian option, from 20,011 paths of 50 steps."""
    xp = e.xp

    def f(params, shocks):
        def step(state, shock):
            price = state[0] * xp.exp(0.02 * (params[0] - 0.5 * params[1] ** 2) + 0.14 * params[1] * shock)
            return (price, state[1] + price / 50.0), None

        (_, average), _ = e.scan(step, (params[2] * xp.ones_like(shocks[0]), xp.zeros_like(shocks[0])), shocks)
        return xp.where(average > 1.0, average - 1.0, 0.0).mean()

    return e.jit(e.value_and_grad(f)), [e.array(np.float32([0.05, 0.2, 1.0])), *normal(e, 0, (50, 20_011))]


@workload("fitting", ALL_PEERS)
def logistic_regression(e):
    def f(w, x, y):
        return e.xp.log1p(e.xp.exp(-y * (x @ w))).mean() + 0.01 * (w * w).sum()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (123,), (30_011, 123), (30_011,), dtype=np.float64, scale=0.3)


@workload("fitting", ("jax", "torch"))
def curve_hessian(e):
    """The Hessian of a fit of four damped waves to 5,003 samples."""

    def f(p, t, y):
        waves = p[0:4, None] * e.xp.exp(-(p[4:8, None] ** 2) * t * t) * e.xp.sin(p[8:12, None] * t)
        return ((waves.sum(axis=0) - y) ** 2).sum()

    return e.jit(e.jacrev(e.grad(f))), normal(e, 0, (12,), (5003,), (5003,), dtype=np.float64)


@workload("fitting", ALL_PEERS)
def normalised_rows(e):
    """Layer normalisation with a gain and a bias, on 3,001 rows of 771."""

    def f(params):
        x, gain, bias = params
        centred = x - x.mean(axis=-1, keepdims=True)
        y = centred / e.xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias
        return (e.xp.tanh(y) * x).mean()

    return e.jit(e.value_and_grad(f)), [normal(e, 0, (3001, 771), (771,), (771,))]


@workload("fitting", ("jax", "torch"))
def physics_informed(e):
    """A network of 2 x 40 units trained on its own second derivative, at 1,001 points."""

    def f(params, points):
        def u(x):
            return e.xp.tanh(e.xp.tanh(x * params[0] + params[1]) @ params[2]) @ params[3]

        return ((e.vmap(e.grad(e.grad(u)))(points) + e.xp.sin(points)) ** 2).mean()

    params = normal(e, 0, (40,), (40,), (40, 40), (40,), dtype=np.float64, scale=0.3)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (1001,), dtype=np.float64)]


@workload("fitting", ALL_PEERS)
def odd_perceptron(e):
    def f(params, x, targets):
        return cross_entropy(e, e.xp.tanh(e.xp.tanh(x @ params[0]) @ params[1]) @ params[2], targets)

    params = normal(e, 0, (301, 203), (203, 77), (77, 13), scale=0.1)
    return e.jit(e.value_and_grad(f)), [params, *normal(e, 1, (499, 301)), one_hot(e, 499, 13)]
