"""Samples the eight-schools model with the No-U-Turn Sampler, compiled whole: warm-up, trees and gradients.

Each school has measured the effect of coaching, with a known error. The true effects are normal, with an unknown mean
and spread. Given the spread all else is normal too, so one integral gives the exact posterior to check against.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

import numpy as np
from scipy.stats import halfcauchy, norm

import pullback as pb

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
PRIOR = 5.0  # the scale of the mean's normal prior, and of the spread's half-Cauchy one
DEPTH, WARM_UP, ACCEPTANCE = 10, 500, 0.9  # a path doubles at most DEPTH times


def log_density(x):
    """`x` holds the mean over PRIOR, the logarithm of the spread, and each school's offset in spreads."""
    mean, spread = PRIOR * x[0], np.exp(x[1])
    prior = norm.logpdf(x[0]) + halfcauchy.logpdf(spread, scale=PRIOR) + x[1] + norm.logpdf(x[2:]).sum()
    return prior + norm.logpdf(EFFECTS, mean + spread * x[2:], ERRORS).sum()


def transition(density, start, step):
    """The next draw, and the mean acceptance on the way.

    A path of leapfrog steps doubles, forwards or backwards, until it turns back. Its points are drawn in proportion to
    their `chance`. A new half is dropped if any stretch of it turns back, which keeps the sampler reversible.
    """
    value_and_slope = pb.value_and_grad(density)
    p, (value, slope) = pb.random.standard_normal(len(start)), value_and_slope(start)
    ends = np.array([[start, p, slope], [start, p, slope]])  # the earliest and the latest point, with their momenta
    level, draw, weight, acceptance, count = value - p @ p / 2, start, 1.0, 0.0, 0
    firsts = np.zeros((DEPTH, 2, len(start)))  # where the current stretch of 2, 4, 8... steps began
    for depth in range(DEPTH):
        side = pb.random.integers(2)
        (x, p, slope), h, added, candidate = ends[side].copy(), step * (2 * side - 1), 0.0, draw
        for n in range(2**depth):
            x, p = x + h * (p + h / 2 * slope), p + h / 2 * slope
            value, slope = value_and_slope(x)
            p = p + h / 2 * slope
            chance, count = np.exp(value - p @ p / 2 - level), count + 1
            if not chance > 0:  # the integrator has diverged
                return draw, acceptance / count
            acceptance, added = acceptance + min(chance, 1.0), added + chance
            if pb.random.uniform() * added < chance:
                candidate = x
            for k in range(depth):
                place = n % 2 ** (k + 1)
                if place == 0:
                    firsts[k] = x, p
                elif place == 2 ** (k + 1) - 1 and turned(h * (x - firsts[k, 0]), firsts[k, 1], p):
                    return draw, acceptance / count
        if pb.random.uniform() * weight < added:
            draw = candidate
        ends[side], weight = (x, p, slope), weight + added
        if turned(ends[1, 0] - ends[0, 0], ends[0, 1], ends[1, 1]):
            break
    return draw, acceptance / count


def turned(span, first, last):
    return span @ first < 0 or span @ last < 0


@pb.script
def sample(density, x, count):
    draws, step = np.zeros((count, len(x))), 0.1
    for n in range(WARM_UP + count):
        x, acceptance = transition(density, x, step)
        if n < WARM_UP:
            step *= np.exp((acceptance - ACCEPTANCE) / np.sqrt(n + 1))
        else:
            draws[n - WARM_UP] = x
    return draws


def exact():
    """A grid of log spreads, their posterior density, and the posterior means of the mean and the log spread."""
    grid, width = np.linspace(-12, 6, 2000, retstep=True)
    variances = ERRORS**2 + np.exp(2 * grid)[:, None]
    precision = (1 / variances).sum(1) + PRIOR**-2
    means = (EFFECTS / variances).sum(1) / precision
    evidence = norm.pdf(EFFECTS, means[:, None], variances**0.5).prod(1) * norm.pdf(means, 0, PRIOR) / precision**0.5
    mass = evidence * halfcauchy.pdf(np.exp(grid), scale=PRIOR) * np.exp(grid)
    mass /= mass.sum()
    return grid, mass / width, [mass @ means, mass @ grid]


def plot(draws, grid, density, path):
    from matplotlib.figure import Figure

    left, right = Figure(figsize=(9, 3.6), layout="constrained").subplots(1, 2)
    left.hist(draws[:, 1], np.linspace(-5, 4, 60), density=True, alpha=0.5, label="draws")
    left.plot(grid, density, "k", label="exact")
    left.set(xlim=(-5, 4), xlabel="log of the spread", ylabel="posterior density")
    effects, schools = PRIOR * draws[:, :1] + np.exp(draws[:, 1:2]) * draws[:, 2:], np.arange(1, 9)
    right.errorbar(schools - 0.12, EFFECTS, ERRORS, fmt="o", color="gray", label="measured")
    right.errorbar(schools + 0.12, effects.mean(0), effects.std(0), fmt="o", label="posterior")
    right.set(xlabel="school", ylabel="effect")
    left.legend(frameon=False)
    right.legend(frameon=False, loc="upper center")
    left.figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=100_000, help=f"after {WARM_UP} that tune the step")
    parser.add_argument("--plot", type=Path, default="nuts.png", help="where to save the plot")
    options = parser.parse_args(arguments)
    if options.draws < 1000:
        sys.exit("--draws must be at least 1000.")

    pb.random.seed(0)
    for call in ("with compiling", "again"):
        start = time.perf_counter()
        draws = np.asarray(sample(log_density, np.zeros(10), options.draws))
        print(f"{options.draws} draws in {time.perf_counter() - start:.2f} s, {call}")
    grid, density, expected = exact()
    for name, values, truth in zip(["mean", "log spread"], [PRIOR * draws[:, 0], draws[:, 1]], expected, strict=True):
        error = np.std([batch.mean() for batch in np.array_split(values, 30)], ddof=1) / np.sqrt(30)
        print(f"{name}: {values.mean():.3f} +- {error:.3f}, and exactly {truth:.3f}")

    if not importlib.util.find_spec("matplotlib"):
        print("For a plot, install matplotlib: pip install matplotlib")
        return
    try:
        plot(draws, grid, density, options.plot)
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot save the plot: {problem}")
    print(f"plot saved to {options.plot}")


if __name__ == "__main__":
    main()
