#!/usr/bin/env python3
"""How far six rows of the race are from what the machine can do.

usage: limit.py [name ...]

Our value alone is timed against loops compiled by Numba, and our gradient against the one in by_hand.c. Both peers may
reorder arithmetic, and use every core where that helps them. Prints a table, and exits 1 if an answer differs.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numba
import numpy as np
from engines import Pullback
from race import WORKLOADS, agree, flatten

serial, parallel = numba.njit(fastmath=True), numba.njit(fastmath=True, parallel=True)


@parallel
def gravity(points, mass):
    x, y, z, n = points[:, 0].copy(), points[:, 1].copy(), points[:, 2].copy(), len(mass)
    total = 0.0
    for k in numba.prange(n):
        i = np.int64(k) // 2 if k % 2 else n - 1 - np.int64(k) // 2  # long and short rows in turn, for even shares
        row = 0.0
        for j in range(i):
            row += mass[j] / np.sqrt((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2 + 0.01)
        total += mass[i] * (2 * row + mass[i] / np.sqrt(0.01))
    return total


@serial
def slope(rates, a, b):
    return a * (rates[0] - rates[1] * b), b * (rates[2] * a - rates[3])


@serial
def ode_fixed_steps(rates, start):
    a, b, h, total = start[0], start[1], 0.005, 0.0
    for _ in range(2000):
        a1, b1 = slope(rates, a, b)
        a2, b2 = slope(rates, a + h / 2 * a1, b + h / 2 * b1)
        a3, b3 = slope(rates, a + h / 2 * a2, b + h / 2 * b2)
        a4, b4 = slope(rates, a + h * a3, b + h * b3)
        a, b = a + h / 6 * (a1 + 2 * a2 + 2 * a3 + a4), b + h / 6 * (b1 + 2 * b2 + 2 * b3 + b4)
        total += (a - 1) ** 2 + (b - 1) ** 2
    return total / 4000


@parallel
def power_series(x, counts):
    tiles, total = x.reshape(-1, 1024), 0.0
    for t in numba.prange(len(tiles)):
        tile, value = tiles[t], np.zeros(1024, np.float32)
        for count in counts[::-1]:
            for i in range(1024):
                value[i] = (value[i] + count) * tile[i]
        total += value.sum()
    return total / len(x)


@parallel
def spring_mesh(x, first, second):
    total = 0.0
    for s in numba.prange(len(first)):
        a, b = first[s], second[s]
        squared = (x[a, 0] - x[b, 0]) ** 2 + (x[a, 1] - x[b, 1]) ** 2 + (x[a, 2] - x[b, 2]) ** 2
        total += (np.sqrt(squared + 1e-6) - 1) ** 2
    return total


@parallel
def logistic_regression(w, x, y):
    total = 0.0
    for i in numba.prange(len(y)):
        score = 0.0
        for j in range(len(w)):
            score += x[i, j] * w[j]
        total += np.log1p(np.exp(-y[i] * score))
    return total / len(y) + 0.01 * (w * w).sum()


@serial
def wave_equation(speed, start):
    square, before, u, total = (0.5 + speed) ** 2, start.copy(), start.copy(), 0.0
    for _ in range(700):
        total += u[750] ** 2
        for i in range(len(u) - 2):
            before[i + 1] = 2 * u[i + 1] - before[i + 1] + square[i + 1] * (u[i + 2] - 2 * u[i + 1] + u[i])
        before, u = u, before
    return total


# For each row, Numba's function, and what its C function takes after the row's arguments and the gradient.
ROWS = {
    gravity: lambda x, mass: [len(x)],
    ode_fixed_steps: lambda rates, start: [2000],
    power_series: lambda x, counts: [len(x), len(counts)],
    spring_mesh: lambda x, first, second: [len(x), len(first)],
    logistic_regression: lambda w, x, y: x.shape,
    wave_equation: lambda speed, start: [np.empty((701, len(start))), len(start), 700],
}


class ValueAlone(Pullback):
    def __init__(self):
        super().__init__()
        self.value_and_grad = lambda f: f


def build(folder):
    flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", "-fopenmp", "-fPIC"]
    compiler, source = os.environ.get("CC", "cc"), Path(__file__).with_name("by_hand.c")
    subprocess.run([compiler, *flags, "-c", source, "-o", "by_hand.o"], cwd=folder, check=True)
    # Linking with -ffast-math would have the whole process flush small numbers to zero.
    subprocess.run([compiler, "-shared", "-fopenmp", "by_hand.o", "-lm", "-o", "by_hand.so"], cwd=folder, check=True)
    return ctypes.CDLL(os.path.join(folder, "by_hand.so"))


def bind(function, arrays, rest):
    gradient, function.restype = np.empty_like(arrays[0]), ctypes.c_double
    given = [x.ctypes if isinstance(x, np.ndarray) else ctypes.c_int64(x) for x in (*arrays, gradient, *rest)]
    return lambda: (gradient.dtype.type(function(*given)), gradient)


def seconds(call):
    time.sleep(0.3)  # for the last engine's threads to stop spinning
    samples, deadline = [], time.perf_counter() + 0.3
    while (start := time.perf_counter()) < deadline:
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def compare(in_numba, library):
    name = in_numba.__name__
    (value, arguments), (gradient, _) = (WORKLOADS[name][0](engine()) for engine in (ValueAlone, Pullback))
    arrays = [np.array(x) for x in arguments]
    calls = [
        lambda: value(*arguments),
        lambda: arrays[0].dtype.type(in_numba(*arrays)),
        lambda: gradient(*arguments),
        bind(getattr(library, name), arrays, ROWS[in_numba](*arrays)),
    ]
    answers = [flatten(call()) for call in calls]
    sound = agree(*answers[:2]) and agree(*answers[2:])
    ms = 1e3 * np.min([[seconds(call) for call in calls] for _ in range(2)], axis=0)
    cells = [f"{ours:.3g} | {theirs:.3g} | **{theirs / ours:.2f}**" for ours, theirs in (ms[:2], ms[2:])]
    print(f"| {name} | {' | '.join(cells)} |", "" if sound else "WRONG ANSWER", flush=True)
    return sound


def main(names):
    print("| row | value, ms | Numba | lead | gradient, ms | C by hand | lead |\n|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        library = build(folder)
        wrong = [row for row in ROWS if (not names or row.__name__ in names) and not compare(row, library)]
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
