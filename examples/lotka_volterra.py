"""Fits the Lotka-Volterra model to counts of hare and lynx, by least squares on their logarithms.

    hare' = hare (a - b lynx)        lynx' = lynx (d hare - c)

The integrator is plain Python that chooses its own steps. `pb.script` compiles it, and derivatives go straight through.
"""

import argparse
import csv
import importlib.util
import os
import re
import sys
import timeit
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import pullback as pb

NAMES = ["a", "b", "c", "d", "hare at the start", "lynx at the start"]
TOLERANCE = 1e-9  # for each step, on the logarithms

# Dormand and Prince's Runge-Kutta pair (1980). The last stage is the fifth-order result.
STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]


def runge_kutta(slope, y, h):
    """One step of length `h`, and an estimate of its error."""
    slopes = [slope(y)]
    for weights in STAGES:
        stage = y + h * sum(w * k for w, k in zip(weights, slopes, strict=True))
        slopes.append(slope(stage))
    return stage, h * abs(sum(w * k for w, k in zip(ERROR, slopes, strict=True))).max()


def integrate(slope, y, times):
    """The solution of y' = slope(y) at each of the `times`. It is infinite where the integrator gave up."""
    solution = np.zeros((len(times), len(y)))
    t, h = times[0], times[1] - times[0]
    budget = 50_000 + 10 * len(times)  # an optimiser may try rates so wild that the steps shrink to nothing
    for row, end in enumerate(times):
        while t < end and budget > 0:
            reach = min(t + h, end)
            proposal, error = runge_kutta(slope, y, reach - t)
            error = pb.stop_gradient(error) / TOLERANCE  # the choice of steps is no part of the model
            h = (reach - t) * (0.2 if np.isnan(error) else np.clip(0.9 * error**-0.2, 0.2, 5.0))
            if error <= 1:
                t, y = reach, proposal
            budget -= 1
        solution[row] = np.inf if t < end else y
    return solution


@pb.script
def log_populations(theta, times):
    """`theta` holds the logarithms of the parameters, which keeps them positive and evens out their scales."""
    a, b, c, d = np.exp(theta[:4])

    def slope(y):
        hare, lynx = np.exp(y)
        return np.array([a - b * lynx, d * hare - c])

    return integrate(slope, theta[4:].copy(), times - times[0])


def sum_of_squares(theta, times, counts):
    """A count that is missing is NaN, and adds nothing."""
    misfits = log_populations(theta, times) - np.log(counts)
    return np.sum(np.where(np.isnan(counts), 0, misfits) ** 2)


value_and_gradient = pb.jit(pb.value_and_grad(sum_of_squares))
hessian = pb.jit(pb.hessian(sum_of_squares))


def guesses(times, counts):
    """A guess for each period that the counts could show.

    Populations average c/d and a/b. In small cycles the frequency is sqrt(a c), and their swings are as sqrt(a/c).
    """
    (hare, lynx), swings = np.nanmean(counts, axis=0), np.nanstd(np.log(counts), axis=0) + 1e-9
    earliest = [column[~np.isnan(column)][0] for column in counts.T]
    for cycles in np.arange(0.25, min(len(times) / 2, 100), 0.25):
        frequency = 2 * np.pi * cycles / np.ptp(times)
        a, c = frequency * swings / swings[::-1]
        yield np.log([a, a / lynx, c, c / hare, *earliest])


def fit(times, counts):
    """The best `theta`, its sum of squares, and the standard errors of the parameters (NaN if there are none)."""

    def objective(theta):
        value, gradient = value_and_gradient(theta, times, counts)
        return float(value), np.asarray(gradient)

    starts = sorted(guesses(times, counts), key=lambda theta: objective(theta)[0])[:5]
    with np.errstate(all="ignore"):  # the line search backs away from an infinite value
        best = min((minimize(objective, theta, jac=True, method="BFGS") for theta in starts), key=lambda run: run.fun)
    curvature = np.asarray(hessian(best.x, times, counts)) / 2
    if not np.isfinite(curvature).all() or np.linalg.eigvalsh(curvature)[0] <= 1e-9 * curvature.max():
        return best.x, best.fun, np.full(6, np.nan)
    covariance = best.fun / (np.isfinite(counts).sum() - 6) * np.linalg.inv(curvature)
    return best.x, best.fun, np.exp(best.x) * np.sqrt(np.diag(covariance))


def plot(theta, times, counts, path):
    from matplotlib.figure import Figure

    fine = np.linspace(times[0], times[-1], 2000)
    curves = np.exp(np.asarray(pb.jit(log_populations)(theta, fine)))
    axes = Figure(figsize=(8, 4.5), layout="constrained").subplots()
    for column, name in enumerate(["hare", "lynx"]):
        axes.plot(times, counts[:, column], "o", color=f"C{column}", markersize=4, label=f"{name}, counted")
        axes.plot(fine, curves[:, column], color=f"C{column}", label=f"{name}, fitted")
    axes.set(title="Lotka-Volterra fit", xlabel="time", ylabel="count", ylim=0)
    axes.locator_params("x", steps=[1, 2, 5, 10])
    axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.figure.savefig(path, dpi=120)


# Reading the counts

COLUMNS = {"time": "time|year|month|week|day|hour|t", "hare": "hare|prey", "lynx": "lynx|predator"}
MISSING = ("", "na", "n/a", "#n/a", "nan")


def all_cells(line, separator):
    line = line.strip() if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def split(line, separator):
    """The cells of a line, without the empty ones at its end."""
    cells = all_cells(line, separator)
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_header(lines):
    """The number of the line that names the columns, its separator, its width and the positions of `COLUMNS`."""
    for number, line in sorted(lines, key=lambda entry: entry[1].startswith("#")):  # `np.savetxt` comments it out
        for separator in ",;\t ":
            cells = split(re.sub(r"\(.*?\)", "", line.lstrip("# ").lower()), separator)
            found = [
                [n for n, cell in enumerate(cells) if re.search(rf"(?<![a-z])({words})(e?s)?(?![a-z])", cell)]
                for words in COLUMNS.values()
            ]
            if all(found) and len({positions[0] for positions in found}) == 3 and (separator != " " or len(cells) == 3):
                for name, positions in zip(COLUMNS, found, strict=True):
                    if len(positions) > 1:
                        rivals = " or ".join(repr(cells[n]) for n in positions)
                        raise ValueError(f"line {number}: the {name} column could be {rivals}. Rename one.")
                return number, separator, len(cells), [positions[0] for positions in found]
    raise ValueError(
        "no line names the three columns, or the file is not UTF-8 text (a spreadsheet's Unicode Text is UTF-16). "
        "Save it as CSV UTF-8 under a header such as year,hare,lynx."
    )


def to_number(cell, name, separator):
    if cell is None:  # the row is short, and any of its cells may be the one that was left out
        raise ValueError(f"the {name} value is missing, or one before it. Write NA for a count that you lack.")
    if cell.lower() in MISSING:
        if name == "time":
            raise ValueError("the time value is missing. Fill it in or remove the row.")
        return np.nan
    if re.fullmatch(r"[1-9]\d{0,2}" + ("[.,]" if separator == ";" else ",") + r"\d{3}", cell):
        raise ValueError(f"{cell!r} could be thousands or decimals. Write rows like 1900,30000,4.125.")
    if not re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d\d?)?", cell):
        raise ValueError(f"the {name} value {cell!r} is not a plain number. Correct it or remove the row.")
    value = float(cell.replace(",", "."))
    if value <= 0 and name != "time":
        raise ValueError(f"the {name} value is {cell}, but a fit to logarithms needs counts above 0. Write NA for it.")
    return value


def read_counts(path):
    """The times in order, and a row of hare and lynx for each, with NaN for a count that is missing."""
    path = Path(os.path.expanduser(path))  # zsh leaves the tilde in `make demo CSV=~/counts.csv`
    lines = list(enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1))
    header, separator, width, positions = find_header(lines)
    rows = {}
    for number, line in lines[header:]:
        cells = split(line, separator)
        if not cells or re.match(r"```|#(?!N/A|\S+[!?]$)", cells[0]):  # a spreadsheet's #REF! is no comment
            continue
        try:
            if len(cells) > width:
                raise ValueError(
                    f"{len(cells)} values under {width} names. Name every column, and use no commas in numbers."
                )
            cells = all_cells(line, separator) + [None] * width
            time, *row = (to_number(cells[n], name, separator) for name, n in zip(COLUMNS, positions, strict=True))
            if rows.setdefault(time, row) is not row:
                raise ValueError(f"the time {cells[positions[0]]} appears twice. Keep one row for it.")
        except ValueError as problem:
            raise ValueError(f"line {number}: {problem}") from None
    if len(rows) < 4:
        raise ValueError(f"six parameters need at least 4 rows of counts, and there are {len(rows)}.")
    counts = np.array([rows[time] for time in sorted(rows)])
    hare, lynx = np.isfinite(counts).sum(axis=0)
    if hare + lynx < 7 or min(hare, lynx) < 2:
        raise ValueError(f"six parameters need 7 counts, with 2 of each animal. There are {hare} hare and {lynx} lynx.")
    return np.array(sorted(rows)), counts


def report_missing(times, counts):
    gaps = [f"{['hare', 'lynx'][column]} at {times[row]:.15g}" for row, column in np.argwhere(np.isnan(counts))]
    if gaps:
        shown = ", ".join(gaps[:5]) + ", ..." * (len(gaps) > 5)
        print(f"Fitted around {len(gaps)} missing count{'s' * (len(gaps) > 1)}: {shown}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    pelts = Path(__file__).with_name("pelts.csv")
    parser.add_argument("csv", nargs="?", type=Path, default=pelts, help="a table of time, hare and lynx")
    parser.add_argument("--plot", type=Path, default="lotka_volterra.png", help="where to save the plot")
    options = parser.parse_args(arguments)
    try:
        times, counts = read_counts(options.csv)
    except (OSError, ValueError, csv.Error) as problem:
        sys.exit(f"{options.csv}: {getattr(problem, 'strerror', problem)}")

    theta, squares, errors = fit(times, counts)
    print(f"{len(times)} rows from {options.csv.name}")
    report_missing(times, counts)
    print(f"\n{'':18}{'estimate':>14}{'standard error':>16}")
    for name, value, error in zip(NAMES, np.exp(theta), errors, strict=True):
        style = ".4f" if 0.01 <= value < 1e8 else ".4e"
        print(f"{name:18}{value:14{style}}{error:16{style}}")
    print(f"{'sum of squares':18}{squares:14.4f}\n")
    if np.isnan(errors).any():
        print("These counts do not determine all six parameters, so there are no standard errors.")
    seconds = min(timeit.repeat(lambda: value_and_gradient(theta, times, counts), number=1, repeat=50))
    print(f"time per gradient: {seconds * 1e6:.0f} microseconds")

    if not importlib.util.find_spec("matplotlib"):
        print("For a plot, install matplotlib: pip install matplotlib")
        return
    try:
        plot(theta, times, counts, options.plot)
    except (OSError, ValueError) as problem:
        sys.exit(f"cannot save the plot: {problem}")
    print(f"plot saved to {options.plot}")


if __name__ == "__main__":
    main()
