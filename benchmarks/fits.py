"""Races ten thousand small fits, under `jit(vmap(curve_fit))`, against a loop over SciPy's `curve_fit`.

usage: fits.py [--one-core] [name ...]   where "fits" names them all
"""

import argparse
import os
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


def timed(clock, f, *args):
    start = clock()
    result = f(*args)
    return clock() - start, result


def race(name, clock):
    model, ranges, arguments = PROBLEMS[name]
    random = np.random.default_rng(0)
    truth = [random.uniform(low, high, (FITS, 1)) for low, high in ranges]
    data = model(T, *truth) + 0.05 * random.normal(size=(FITS, POINTS))

    ours = pb.jit(pb.vmap(lambda y: pb.scipy.optimize.curve_fit(model, T, y, **arguments)))
    theirs = lambda: [scipy.optimize.curve_fit(model, T, y, **arguments) for y in data[:LOOPED]]
    first, (parameters, covariances) = timed(clock, ours, data)
    best = looped = np.inf
    for _ in range(3):
        best = min(best, *(timed(clock, ours, data)[0] for _ in range(3)))
        seconds, expected = timed(clock, theirs)
        looped = min(looped, seconds * FITS / LOOPED)

    np.testing.assert_allclose(parameters[:LOOPED], [p for p, _ in expected], atol=1e-4)
    np.testing.assert_allclose(covariances[:LOOPED], [c for _, c in expected], rtol=1e-2, atol=1e-7)
    print(f"{name:10}{first:12.2f} s{best * 1e3:10.1f} ms{looped * 1e3:10.0f} ms{looped / best:10.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--one-core", action="store_true", help="and count processor time, for a busy machine")
    options = parser.parse_args()
    if options.one_core:
        os.environ["PULLBACK_NUM_THREADS"] = "1"
    names = [name for name in PROBLEMS if not options.names or {name, "fits"} & set(options.names)]
    if names:
        print(f"{'':10}{'first call':>14}{'pullback':>13}{'SciPy':>13}{'ratio':>10}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PULLBACK_CACHE_DIR"] = cache
        for name in names:
            race(name, time.process_time if options.one_core else time.perf_counter)


if __name__ == "__main__":
    main()
