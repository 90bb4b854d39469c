#!/usr/bin/env python3
"""Race gradients through differential equations against CasADi and Diffrax, at equal accuracy.

usage: integrators.py [--engines a,b] [--settings TEXT] [--limit SECONDS] [--one-core] [--verbose] [name or "ode" ...]

Each engine tries each of its solvers in forward and in reverse mode, at the loosest tolerance of a ladder at which the
gradient has the row's accuracy, and has it at the next too. Its fastest setting is then timed in a fresh process.
The error is that of the gradient by the parameters' logarithms, relative to CVODES's at a far tighter tolerance.
"lead" is the fastest peer's time over ours. Exits 1 if we, or all the peers, miss a row's accuracy.
"""

import argparse
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from differential_equations import ENGINES, PROBLEMS, casadi

ONE_CORE = "RACE_ON_ONE_CORE"  # how the workers learn of that option
LADDER = [10.0**-digits for digits in range(3, 13)]
MODES = ("forward", "reverse")
IMPORTS = {  # which are no part of a first call
    "pullback": ("pullback.jitted.function", "pullback.scipy.integrate"),
    "casadi": ("casadi",),
    "diffrax": ("diffrax",),
}


def measure(problem, engine, setting, rtol, reference):
    """The figures at one tolerance. Only a gradient that is accurate enough has its steady time taken."""
    clock = time.process_time if os.environ.get(ONE_CORE) else time.perf_counter

    def timed(calls):
        start = clock()
        for _ in range(calls):
            gradient(problem.parameters)
        return (clock() - start) / calls

    start = time.perf_counter()  # not processor time, which would leave out a C compiler's
    gradient = ENGINES[engine](problem, *setting.split(), rtol)
    answer = np.asarray(gradient(problem.parameters))
    figures = {"setting": setting, "rtol": rtol, "first": time.perf_counter() - start}
    wrong, right = (answer - reference) * problem.parameters, reference * problem.parameters
    figures["error"] = float(np.linalg.norm(wrong) / np.linalg.norm(right))
    if figures["error"] <= problem.accuracy:
        samples, deadline = [timed(1)], time.perf_counter() + 0.6
        while time.perf_counter() < deadline:
            samples.append(timed(max(1, int(0.01 / samples[-1]))))
        figures["steady"] = statistics.median(samples)
    return figures


def work(name, engine, setting, reference_file, *tolerances):
    """Prints the figures at each tolerance, until two in a row are accurate: one alone may be luck."""
    for module in IMPORTS[engine]:
        importlib.import_module(module)
    accurate = 0
    for rtol in tolerances:
        figures = measure(PROBLEMS[name], engine, setting, float(rtol), np.load(reference_file))
        print(json.dumps(figures), flush=True)
        accurate = accurate + 1 if "steady" in figures else 0
        if accurate == 2:
            break


def run_worker(name, engine, setting, tolerances, reference_file, options):
    """The figures that a process of its own prints within the time limit, and why there are no more."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    with tempfile.TemporaryDirectory() as folder:
        env["PULLBACK_CACHE_DIR"] = folder  # first calls are cold
        env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        command = [sys.executable, Path(__file__).resolve(), "--worker", name, engine, setting, reference_file]
        try:  # CasADi writes its C files where it runs
            done = subprocess.run(
                [*command, *map(str, tolerances)], env=env, cwd=folder, capture_output=True, timeout=options.limit
            )
            output, ending = done.stdout, "not accurate enough"
            if done.returncode:
                ending = f"failed: {(done.stderr.decode().strip().splitlines() or [done.returncode])[-1]}"
        except subprocess.TimeoutExpired as late:
            output, ending = late.stdout or b"", f"over {options.limit:g} s"
    return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")], ending


def describe(figures):
    steady = f"{figures['steady'] * 1e3:.4g} ms" if "steady" in figures else "inaccurate"
    how = "{setting}, rtol {rtol:.0e}, error {error:.1e}".format_map(figures)
    return f"{steady} (first {figures['first'] * 1e3:.0f}; {how})"


def best_of(name, engine, reference_file, options):
    """The figures of the engine's fastest setting that is accurate enough, or why it has none."""
    candidates, endings = [], []
    for setting in map(" ".join, itertools.product(PROBLEMS[name].solvers[engine], MODES)):
        if options.settings not in setting:
            continue
        ladder = [rtol for rtol in LADDER if rtol <= 1000 * PROBLEMS[name].accuracy]
        rungs, ending = run_worker(name, engine, setting, ladder, reference_file, options)
        rungs = [figures | {"first": rungs[0]["first"]} for figures in rungs]  # later ones may compile nothing
        accurate = list(itertools.takewhile(lambda figures: "steady" in figures, reversed(rungs)))
        candidates += accurate[-1:]
        endings.append(ending)
        if options.verbose:
            print(f"  {engine}", describe(accurate[-1]) if accurate else f"{setting}: {ending}", flush=True)
    if not candidates:
        return " or ".join(dict.fromkeys(endings)) or "has no such setting"
    best = min(candidates, key=lambda figures: figures["steady"])
    again, ending = run_worker(name, engine, best["setting"], [best["rtol"]], reference_file, options)
    return again[0] | {"steady": min(best["steady"], again[0].get("steady", np.inf))} if again else ending


def race(name, options):
    """Prints a row, and says whether it is sound."""
    problem = PROBLEMS[name]
    with tempfile.TemporaryDirectory() as folder:
        reference_file = os.path.join(folder, "reference.npy")
        tight = casadi(problem, problem.solvers["casadi"][0], "forward", 1e-5 * problem.accuracy, compiled=False)
        np.save(reference_file, tight(problem.parameters))
        results = {engine: best_of(name, engine, reference_file, options) for engine in options.engines.split(",")}
    cells = [f"{engine} {describe(r) if isinstance(r, dict) else r}" for engine, r in results.items()]
    times = {engine: r["steady"] for engine, r in results.items() if isinstance(r, dict)}
    ours = times.pop("pullback", None)
    if ours and times:
        cells.append(f"lead {min(times.values()) / ours:.2f}")
    sound = bool(ours or "pullback" not in results) and bool(times or list(results) == ["pullback"])
    print(f"{name:20}", " | ".join(cells), "" if sound else "| WRONG OR MISSING ANSWER", flush=True)
    return sound


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--settings", default="", help='only those that contain this, such as "Radau reverse"')
    parser.add_argument("--limit", type=float, default=90, help="seconds for one setting's way down the ladder")
    parser.add_argument("--one-core", action="store_true", help="and count processor time, for a busy Linux machine")
    parser.add_argument("--verbose", action="store_true", help="print every setting's figures")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(*options.worker)

    if options.one_core:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        os.environ[ONE_CORE] = "1"
    rows = [race(name, options) for name in PROBLEMS if not options.names or {name, "ode"} & set(options.names)]
    return not all(rows)


if __name__ == "__main__":
    sys.exit(main())
