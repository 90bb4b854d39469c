"""Learns the force between atoms from one snapshot of a crystal that a fast atom has struck.

The energy is a plain loop over pairs, with a cutoff. Its gradient gives the forces that move the atoms, and the
gradient of the whole run, forces included, tells L-BFGS how to change the three parameters of the Morse potential.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

import numpy as np

import pullback as pb

NAMES = ["depth", "distance", "stiffness"]
TRUTH, GUESS = np.array([1.0, 1.0, 4.0]), np.array([0.5, 1.05, 3.0])
CUTOFF = 2.0
STEP, STEPS = 0.004, 300
SPEED = 9.0  # of the atom that strikes
NOISE = 0.005  # of each coordinate in the snapshot


def bond(r, morse):
    """The energy of a pair. It fades to nothing at the cutoff, so that neither it nor the force jumps there."""
    depth, distance, stiffness = morse
    decay = np.exp(stiffness * (distance - r))
    return depth * decay * (decay - 2) * (1 - (r / CUTOFF) ** 8) ** 3


def energy(x, morse):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            squared = np.sum((x[i] - x[j]) ** 2)
            if squared < CUTOFF**2:
                total += bond(np.sqrt(squared), morse)
    return total


@pb.script
def run(x, v, morse):
    """The positions and velocities at the end, by the leapfrog method. Every mass is 1."""
    for _ in range(STEPS):
        x = x + STEP / 2 * v
        v = v - STEP * pb.grad(energy)(x, morse)
        x = x + STEP / 2 * v
    return x, v


def crystal(side):
    """The positions and velocities of a triangular lattice at rest, and last of the atom that flies at it."""
    row, column = np.indices((side, side)).reshape(2, -1)
    x = np.stack([column + row % 2 / 2, (row - side // 2) * np.sqrt(3) / 2], 1)
    return np.vstack([x, [-2.0, 0.3]]), np.vstack([np.zeros_like(x), [SPEED, 0.0]])


def misfit(morse, x, v, seen):
    return ((run(x, v, morse)[0] - seen) ** 2).mean()


def check(x, v, seen):
    """The relative errors of the total energy at the end, and of a slope of the misfit against differences."""
    start, end = (energy(np.asarray(x), TRUTH) + float((v**2).sum()) / 2 for x, v in [(x, v), run(x, v, TRUTH)])
    direction, step = np.random.default_rng(1).standard_normal(3), 1e-6
    ahead, behind = (misfit(GUESS + h * direction, x, v, seen) for h in (step, -step))
    slope = pb.jit(pb.grad(misfit))(GUESS, x, v, seen) @ direction
    return abs(end / start - 1), float(abs(slope * 2 * step / (ahead - behind) - 1))


def plot(x, v, seen, found, path):
    from matplotlib.figure import Figure

    figure, r = Figure(figsize=(10, 3.6), layout="constrained"), np.linspace(0.75, CUTOFF, 200)
    *scenes, curves = figure.subplots(1, 3)
    scenes[1].sharex(scenes[0])
    scenes[1].sharey(scenes[0])
    curves.plot(r, bond(r, TRUTH), color="lightgray", linewidth=6, label="true")
    for axes, morse, name, colour in zip(scenes, (GUESS, found), ("first guess", "fit"), ("C1", "C0"), strict=True):
        axes.plot(*seen.T, "o", color="lightgray", markersize=110 / len(x) ** 0.5)
        axes.plot(*np.asarray(run(x, v, morse)[0]).T, ".", color=colour)
        axes.set(aspect="equal", title=f"the {name}, on the snapshot")
        axes.set_axis_off()
        curves.plot(r, bond(r, morse), color=colour, label=name)
    curves.set(xlabel="distance", ylabel="energy of a pair", ylim=(-1.1, 1))
    curves.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--side", type=int, default=10, help="atoms along each side of the crystal")
    parser.add_argument("--plot", type=Path, default="molecules.png", help="where to save the plot")
    options = parser.parse_args(arguments)
    if options.side < 3:
        sys.exit("--side must be at least 3.")

    x, v = crystal(options.side)
    seen = np.asarray(run(x, v, TRUTH)[0]) + np.random.default_rng(0).normal(0, NOISE, x.shape)
    print("the energy drifts by {:.1e}, and differences miss the gradient by {:.1e}".format(*check(x, v, seen)))
    start = time.perf_counter()
    fit = pb.minimize(misfit, GUESS, (x, v, seen), "L-BFGS-B", bounds=[(k / 3, 3 * k) for k in GUESS], tol=1e-10)
    found = np.asarray(fit.x)
    print(f"{len(x)} atoms, {fit.nfev} gradients of {STEPS} steps in {time.perf_counter() - start:.1f} s")
    for name, guess, value, truth in zip(NAMES, GUESS, found, TRUTH, strict=True):
        print(f"{name}: from {guess} to {value:.4f}, and truly {truth}")
    print(f"the misfit is {np.sqrt(fit.fun) / NOISE:.2f} times the noise")

    if not importlib.util.find_spec("matplotlib"):
        print("For a plot, install matplotlib: pip install matplotlib")
        return
    try:
        plot(x, v, seen, found, options.plot)
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot save the plot: {problem}")
    print(f"plot saved to {options.plot}")


if __name__ == "__main__":
    main()
