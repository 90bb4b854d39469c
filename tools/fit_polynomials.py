"""Derives the polynomials of the CPU back end's vector maths by the Remez exchange algorithm.

    python tools/fit_polynomials.py > src/pullback/backends/cpu/maths/coefficients.py

Each fit minimises the largest `weight(x) * |target(x) - P(x)|`, where the weight turns an error in P into the
relative error of the function that P is a part of.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

mp.mp.dps = 60

Real = Any  # mpmath has no type annotations
GRID_POINTS = 1000

HEADER = '''"""Minimax polynomials, lowest power first, by the kind they are accurate enough for.

Written by tools/fit_polynomials.py: change that, not this. Errors are relative, of the whole function.
"""'''


class Fit(NamedTuple):
    formula: str
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    terms: dict[str, int]
    interval: Callable[[str], tuple[Real, Real]]


def log_tail(z: Real) -> Real:
    """The exact P of log(m) = s + s^3 P(z)."""
    return (2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z) - 1) / z


def erf_weight(x: Real) -> Real:
    # The floor keeps erfc right to within a few percent at the far end, so that erf settles on exactly 1.
    return x * max(mp.erfc(x) / mp.erf(x), 1e-15 if x > 4 else 2e-7)


def erfc_tail(s: Real) -> Real:
    x = 3 * s / (1 - s)
    return (mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x) - 1) / s


# The margins cover the rounding of the quotient that picks the interval.
HALF_LN2 = mp.log(2) / 2 * 1.0002
QUARTER_PI = {"float": mp.pi / 4 * 1.006, "double": mp.pi / 4 * 1.0002}
LOG_REACH = 2 * (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)

FITS = {
    "EXP": Fit(
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: abs(r) / mp.exp(r),
        {"float": 5, "double": 10},
        lambda kind: (-HALF_LN2, HALF_LN2),
    ),
    "EXPM1": Fit(
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        {"float": 5, "double": 10},
        lambda kind: (-HALF_LN2, HALF_LN2),
    ),
    "COTH": Fit(
        "r coth(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        {"float": 2, "double": 5},
        lambda kind: (0, (HALF_LN2 / 2) ** 2),
    ),
    "ERF": Fit(
        "erf(x) = -expm1(-x - x P(x))",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        erf_weight,
        {"float": 8, "double": 23},
        lambda kind: (0, 4 if kind == "float" else 6),
    ),
    "ERFC": Fit(
        "erfc(x) = exp(-x^2) (1 + s P(s - 1/2)) / (1 + 2 x), s = x / (x + 3)",
        lambda u: erfc_tail(u + 0.5),
        lambda u: u + 0.5,
        {"float": 10, "double": 22},
        lambda kind: (-0.5, (10.5 / 13.5 if kind == "float" else 27.5 / 30.5) - 0.5),
    ),
    "LOG": Fit(
        "log(m) = s + s z P(z), s = 2 (m - 1) / (m + 1), z = s^2",
        log_tail,
        lambda z: z,
        {"float": 3, "double": 7},
        lambda kind: (0, LOG_REACH**2),
    ),
    "POW_LOG": Fit(
        "log(m) = s + s z (1/12 + z P(z)), with the further digits that an exponent magnifies",
        lambda z: (log_tail(z) - mp.mpf(1) / 12) / z,
        lambda z: z**2,
        {"float": 3, "double": 7},
        lambda kind: (0, LOG_REACH**2),
    ),
    "SIN": Fit(
        "sin(r) = r (1 + z P(z)), z = r^2",
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        {"float": 3, "double": 6},
        lambda kind: (0, QUARTER_PI[kind] ** 2),
    ),
    "COS": Fit(
        "cos(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        {"float": 3, "double": 6},
        lambda kind: (0, QUARTER_PI[kind] ** 2),
    ),
    "COT": Fit(
        "r cot(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.sqrt(z) * mp.cot(mp.sqrt(z)) - 1) / z,
        lambda z: mp.sqrt(z) * mp.tan(mp.sqrt(z)),
        {"float": 4, "double": 9},
        lambda kind: (0, QUARTER_PI[kind] ** 2),
    ),
    "ATAN": Fit(
        "atan(t) = t + t z P(z), z = t^2",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
        {"float": 8, "double": 19},
        lambda kind: (0, 1),
    ),
}


def alternating_peaks(errors: list[Real], count: int) -> list[int]:
    """The positions of `count` extrema of alternating sign, the largest among them."""
    peaks = [0]
    for i, error in enumerate(errors):
        if (error > 0) != (errors[peaks[-1]] > 0):
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def remez(fit: Fit, kind: str) -> tuple[list[Real], Real]:
    """The best coefficients and their error, on a Chebyshev grid, which avoids the targets' 0/0 at zero."""
    terms, (low, high) = fit.terms[kind], fit.interval(kind)
    grid = [low + (high - low) * mp.sin(mp.pi / 2 * (i + 0.5) / GRID_POINTS) ** 2 for i in range(GRID_POINTS)]
    targets, weights = [fit.target(x) for x in grid], [fit.weight(x) for x in grid]
    peaks = [(3 * j + 1) * GRID_POINTS // (3 * terms + 3) for j in range(terms + 1)]
    while True:
        rows = [[*(grid[i] ** k for k in range(terms)), (-1) ** j / weights[i]] for j, i in enumerate(peaks)]
        *coefficients, level = mp.lu_solve(rows, [targets[i] for i in peaks])
        values = [mp.fsum(c * x**k for k, c in enumerate(coefficients)) for x in grid]
        errors = [weight * (target - value) for weight, target, value in zip(weights, targets, values, strict=True)]
        worst = max(map(abs, errors))
        if worst < abs(level) * 1.001:
            return coefficients, worst
        peaks = alternating_peaks(errors, terms + 1)


def main() -> None:
    print(HEADER)
    for name, fit in FITS.items():
        print(f"\n# {fit.formula}\n{name} = {{")
        for kind in fit.terms:
            coefficients, error = remez(fit, kind)
            print(f'    "{kind}": (  # error {float(error):.1e}')
            for coefficient in map(float, coefficients):
                print(f"        {np.float32(coefficient) if kind == 'float' else coefficient!s},")
            print("    ),")
        print("}")


if __name__ == "__main__":
    main()
