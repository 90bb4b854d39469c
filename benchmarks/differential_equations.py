"""The problems that integrators.py races, and how each engine is asked for their gradients.

The loss is the weighted sum of the squared states at a few times, and the gradient is by the parameters. An engine is a
function from a problem, a setting and a relative tolerance to a function from the parameters to that gradient.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from engines import JaxTuned
from scipy.sparse.csgraph import reverse_cuthill_mckee

POINTS = 1000  # of the Brusselator's grid
LANES = 1000


def lotka_volterra(t, y, p, xp):
    prey, predators = y[0], y[1]
    return [p[0] * prey - p[1] * prey * predators, p[3] * prey * predators - p[2] * predators]


def robertson(t, y, p, xp):
    slow, fast, back = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return [back - slow, slow - back - fast, fast]


def brusselator(t, y, p, xp):
    """Reaction and diffusion on a line with fixed ends: Hairer and Wanner, Solving ODEs II, IV.1."""

    def diffusion(w, end):
        padded = xp.concatenate([np.array([end]), w, np.array([end])])
        return p[2] * (POINTS + 1) ** 2 * (padded[2:] - 2.0 * w + padded[:-2])

    u, v = y[:POINTS], y[POINTS:]
    reaction = u * u * v - p[1] * u
    return xp.concatenate([p[0] - u + reaction + diffusion(u, 1.0), diffusion(v, 3.0) - reaction])


def lorenz(t, y, p, xp):
    return [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]]


@dataclass
class Problem:
    rates: Callable
    start: np.ndarray
    times: np.ndarray
    parameters: np.ndarray  # with a row for each lane, in an ensemble
    accuracy: float  # the largest relative error of the gradient that is accepted
    solvers: dict[str, tuple[str, ...]]  # those worth trying, by engine
    sizes: np.ndarray | float = 1.0  # of the states: the loss divides by them, and atol is rtol times the least


EXPLICIT = {"pullback": ("RK45", "DOP853"), "casadi": ("adams", "qr"), "diffrax": ("Tsit5", "Dopri8")}
PROBLEMS = {
    "ode_nonstiff": Problem(
        lotka_volterra, np.ones(2), np.linspace(0.5, 10.0, 20), np.array([1.5, 1.0, 3.0, 1.0]), 1e-6, EXPLICIT
    ),
    "ode_stiff": Problem(
        robertson,
        np.array([1.0, 0.0, 0.0]),
        np.logspace(-2, 5, 8),
        np.array([0.04, 3e7, 1e4]),
        1e-7,  # about what CVODES reaches at rtol 1e-8
        {"pullback": ("Radau", "BDF"), "casadi": ("qr", "csparse"), "diffrax": ("Kvaerno5",)},
        np.array([1.0, 1e-4, 1.0]),
    ),
    "ode_sparse": Problem(
        brusselator,
        np.concatenate([1.0 + np.sin(2 * np.pi * np.arange(1, POINTS + 1) / (POINTS + 1)), np.full(POINTS, 3.0)]),
        np.linspace(1.0, 10.0, 10),
        np.array([1.0, 3.0, 0.02]),
        1e-5,
        {"pullback": ("Radau", "BDF"), "casadi": ("qr", "csparse"), "diffrax": ("Kvaerno5",)},
    ),
    "ode_ensemble": Problem(
        lorenz,
        np.array([1.0, 0.0, 0.0]),
        np.linspace(0.4, 2.0, 5),
        np.stack([np.full(LANES, 10.0), np.linspace(1.0, 28.0, LANES), np.full(LANES, 8 / 3)], axis=1),
        1e-6,
        EXPLICIT | {"casadi": ("adams",)},
    ),
}


def pullback(problem, method, mode, rtol):
    import pullback as pb

    solve_ivp = pb.scipy.integrate.solve_ivp

    def loss(p):
        span, atol = (0.0, problem.times[-1]), rtol * np.min(problem.sizes)
        rates = functools.partial(problem.rates, xp=pb)
        run = solve_ivp(rates, span, problem.start, method, problem.times, args=(p,), rtol=rtol, atol=atol)
        return pb.sum((run.y.T / problem.sizes) ** 2)

    gradient = {"reverse": pb.grad, "forward": pb.jacfwd}[mode](loss)
    return pb.jit(pb.vmap(gradient) if problem.parameters.ndim == 2 else gradient)


def casadi(problem, solver, mode, rtol, compiled=True):
    """CVODES, on scalar expressions compiled as C: Adams's method, or BDF with one of two sparse linear solvers."""
    import casadi as ca

    t, y, p = ca.SX.sym("t"), ca.SX.sym("y", len(problem.start)), ca.SX.sym("p", problem.parameters.shape[-1])
    rates = problem.rates(t, y, p, SimpleNamespace(concatenate=ca.vcat))
    rates = ca.vcat(rates) if isinstance(rates, list) else rates
    pattern = ca.DM(ca.jacobian_sparsity(rates, y), 1).sparse().tocsr()
    order = reverse_cuthill_mckee(pattern).tolist()  # csparse does not reorder for itself
    options = {"reltol": rtol, "abstol": rtol * np.min(problem.sizes), "max_num_steps": 10**6}
    options |= {"quad_err_con": True, "steps_per_checkpoint": 10**4}  # so that the way back need not solve again
    if solver == "adams":
        options |= {"linear_multistep_method": "adams", "nonlinear_solver_iteration": "functional"}
    else:
        options |= {"linear_solver": solver}
    if compiled and len(problem.start) < 100:  # the C compiler would take minutes over more
        options |= {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2"]}}
    equations = {"t": t, "x": y[order], "p": p, "ode": rates[order]}
    solve = ca.integrator("solve", "cvodes", equations, 0.0, problem.times, options)

    p = ca.MX.sym("p", p.numel())
    states = solve(x0=problem.start[order], p=p)["xf"][np.argsort(order).tolist(), :]
    loss = ca.sumsqr(states / np.broadcast_to(problem.sizes, states.shape[::-1]).T)
    by_p = ca.jtimes(loss, p, ca.DM.eye(p.numel())).T if mode == "forward" else ca.gradient(loss, p)
    gradient = ca.Function("gradient", [p], [by_p])
    if problem.parameters.ndim == 2:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        gradient = gradient.map(len(problem.parameters), "thread", cores)
    return lambda p: gradient(p.T).full().T.reshape(p.shape)


def diffrax(problem, solver, mode, rtol):
    """The tolerance is an argument of one compiled function, so that trying another compiles nothing."""
    return functools.partial(diffrax_gradient(problem.rates, solver, mode), rtol=rtol)


@functools.cache
def diffrax_gradient(rates, solver, mode):
    e = JaxTuned()
    import diffrax as dx

    problem = next(problem for problem in PROBLEMS.values() if problem.rates is rates)
    checkpoints = 2048 if solver == "Kvaerno5" else 256  # one for each step, so that the way back need not solve again

    def loss(p, rtol):
        run = dx.diffeqsolve(
            dx.ODETerm(lambda t, y, p: e.xp.asarray(rates(t, y, p, e.xp))),
            getattr(dx, solver)(),
            0.0,
            problem.times[-1],
            None,
            e.xp.asarray(problem.start),
            p,
            saveat=dx.SaveAt(ts=problem.times),
            stepsize_controller=dx.PIDController(rtol, rtol * np.min(problem.sizes)),
            adjoint=dx.ForwardMode() if mode == "forward" else dx.RecursiveCheckpointAdjoint(checkpoints),
            max_steps=10**5,
            throw=False,
        )
        return e.xp.sum((run.ys / problem.sizes) ** 2)

    gradient = {"reverse": e.grad, "forward": e.jax.jacfwd}[mode](loss)
    compiled = e.jit(e.vmap(gradient, (0, None)) if problem.parameters.ndim == 2 else gradient)
    return lambda p, rtol: compiled(p, rtol).block_until_ready()


ENGINES = {"pullback": pullback, "casadi": casadi, "diffrax": diffrax}
