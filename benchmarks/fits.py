"""Races ten thousand small fits, under `jit(vmap(curve_fit))`, against a loop over SciPy's `curve_fit`.

usage: fits.py [name ...]   where "fits" names them all
"""

import os
import sys
import tempfile
import time

import numpy as np
import scipy.optimize

import pullback as pb

FITS, POINTS, LOOPED = 10_000, 50, 500  # SciPy's time is taken on the first few, and scaled up
T = np.linspace(0, 4, POINTS)


def decay(t, size, rate, floor):
    return size * np.exp(-rate * t) + floor


def peak(t, height, centre, width, floor):
    return height * np.exp(-0.5 * ((t - centre) / width) ** 2) + floor


# The model, the ranges of its true parameters, and the arguments of the fit
PROBLEMS = {
    "decay": (decay, [(2, 4), (0.7, 2), (0, 1)], {"p0": [1.0, 1.0, 0.0]}),
    "peak": (peak, [(2, 4), (1.6, 2.4), (0.3, 0.6), (0, 1)], {"p0": [2.0, 2.0, 0.5, 0.0]}),
    "bounded": (decay, [(2, 4), (0.7, 2), (0, 1)], {"p0": [1.0, 1.0, 0.5], "bounds": (0, 10)}),
}


def timed(f, *args):
    start = time.perf_counter()
    result = f(*args)
    return time.perf_counter() - start, result


def race(name):
    model, ranges, arguments = PROBLEMS[name]
    random = np.random.default_rng(0)
    truth = [random.uniform(low, high, (FITS, 1)) for low, high in ranges]
    data = model(T, *truth) + 0.05 * random.normal(size=(FITS, POINTS))

    ours = pb.jit(pb.vmap(lambda y: pb.scipy.optimize.curve_fit(model, T, y, **arguments)))
    theirs = lambda: [scipy.optimize.curve_fit(model, T, y, **arguments) for y in data[:LOOPED]]
    first, (parameters, covariances) = timed(ours, data)
    best = min(timed(ours, data)[0] for _ in range(10))
    looped, expected = min((timed(theirs) for _ in range(3)), key=lambda run: run[0])
    looped *= FITS / LOOPED

    np.testing.assert_allclose(parameters[:LOOPED], [p for p, _ in expected], atol=1e-4)
    np.testing.assert_allclose(covariances[:LOOPED], [c for _, c in expected], rtol=1e-2, atol=1e-7)
    print(f"{name:10}{first:12.2f} s{best * 1e3:10.1f} ms{looped * 1e3:10.0f} ms{looped / best:10.0f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PULLBACK_CACHE_DIR"] = cache
        names = [name for name in PROBLEMS if not sys.argv[1:] or {name, "fits"} & set(sys.argv[1:])]
        if names:
            print(f"{'':10}{'first call':>14}{'pullback':>13}{'SciPy':>13}{'ratio':>10}")
        for name in names:
            race(name)
