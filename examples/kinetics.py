"""Fits the three rate constants of Robertson's stiff reactions to noisy concentrations.

    A -> B (slow)        B + B -> B + C (very fast)        B + C -> A + C (fast)

`fit` is a plain SciPy program: `solve_ivp` inside `curve_fit`. It runs once as it stands, and once under `pb.script`,
which compiles both solvers and gives the outer one exact derivatives of the inner one.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit

import pullback as pb

TRUTH = np.array([0.04, 3e7, 1e4])  # the constants behind the readings
GUESS = np.array([0.1, 1e7, 3e4])
FIRST, LAST = 1e-4, 1e5  # the times of the first and the last reading, in s
SCALE = np.array([[1.0], [1e4], [1.0]])  # B is scarce, and is read on a finer scale
NOISE = 0.02


def reactions(t, y, k1, k2, k3):
    a, b, c = y
    slow, very_fast, fast = k1 * a, k2 * b * b, k3 * b * c
    return [fast - slow, slow - very_fast - fast, very_fast]


def readings(times, *log_rates):
    """All of A, then B, then C. Fitting logarithms keeps the constants positive, and evens out their sizes."""
    rates = tuple(np.exp(log_rates))
    run = solve_ivp(reactions, (0, LAST), [1, 0, 0], "LSODA", times, args=rates, rtol=1e-10, atol=1e-14)
    return (run.y * SCALE).ravel()


def fit(times, seen):
    """The rate constants, and their standard errors."""
    log_rates, covariance = curve_fit(readings, times, seen, np.log(GUESS))
    rates = np.exp(log_rates)
    return rates, rates * np.sqrt(np.diag(covariance))


def experiment(count):
    times = np.geomspace(FIRST, LAST, count)
    return times, readings(times, *np.log(TRUTH)) + np.random.default_rng(0).normal(0, NOISE, 3 * count)


def timed(function, *args):
    start = time.perf_counter()
    return np.array(function(*args)), time.perf_counter() - start


def plot(times, seen, rates, path):
    from matplotlib.figure import Figure

    fine = np.geomspace(FIRST, LAST, 300)
    guessed, fitted = (readings(fine, *np.log(k)).reshape(3, -1) for k in (GUESS, rates))
    axes = Figure(figsize=(8, 4), layout="constrained").subplots()
    for row, name in enumerate(["A", "10,000 B", "C"]):
        axes.plot(times, seen.reshape(3, -1)[row], "o", color=f"C{row}", markersize=4)
        axes.plot(fine, guessed[row], ":", color=f"C{row}", linewidth=1)
        axes.plot(fine, fitted[row], color=f"C{row}", label=name)
    axes.set(xscale="log", xlabel="time, s", ylabel="concentration", title="the first guess (dotted), and the fit")
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--times", type=int, default=40, help="at which the concentrations are read")
    parser.add_argument("--plot", type=Path, default="kinetics.png", help="where to save the plot")
    options = parser.parse_args(arguments)
    if options.times < 10:
        sys.exit("--times must be at least 10.")

    times, seen = experiment(options.times)
    compiled = pb.script(fit)
    _, first = timed(compiled, times, seen)
    ours, later = timed(compiled, times, seen)
    theirs, plain = timed(fit, times, seen)
    print(f"{'':4}{'true':>12}{'compiled':>12}{'error':>12}{'SciPy alone':>12}{'error':>12}")
    for name, row in zip(["k1", "k2", "k3"], np.vstack([TRUTH, ours, theirs]).T, strict=True):
        print(f"{name:4}" + "".join(f"{value:12.4e}" for value in row))
    print(f"a fit takes {later * 1e3:.0f} ms after {first:.1f} s of compiling, and {plain * 1e3:.0f} ms in SciPy alone")

    if not importlib.util.find_spec("matplotlib"):
        print("For a plot, install matplotlib: pip install matplotlib")
        return
    try:
        plot(times, seen, ours[0], options.plot)
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot save the plot: {problem}")
    print(f"plot saved to {options.plot}")


if __name__ == "__main__":
    main()
