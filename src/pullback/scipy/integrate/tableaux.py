"""The coefficients of the methods.

Every method finds a few slopes, its *stages*, and weighs them. The weights in `piece` give the coefficients of the
polynomial that stands for the solution during a step, in the basis of `polynomial`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.float64]


def polynomial(coefficients: Sequence[Any], fraction: Any) -> Any:
    """The mean slope over that fraction of a step. Over the whole step it is exactly the first coefficient."""
    total = coefficients[-1]
    for k in reversed(range(len(coefficients) - 1)):
        total = coefficients[k] + total * (fraction if k % 2 else 1 - fraction)
    return total


def _from_powers(powers: Table, end: Table) -> Table:
    """`piece`, from the weights for each power of the fraction, and those for the end of the step."""
    basis = [(polynomial(list(unit), Polynomial([0, 1])) + Polynomial([0])).coef for unit in np.eye(len(powers))]
    matrix = np.array([np.pad(column, (0, len(powers) - len(column))) for column in basis]).T
    return np.vstack([end, np.linalg.solve(matrix, powers)[1:].round(15)])


def _padded(rows: Sequence[Any], width: int) -> Table:
    return np.array([np.pad(np.asarray(row, float), (0, width - len(row))) for row in rows])


class RungeKutta(NamedTuple):
    """An explicit method. Stage 0 is the slope at the start, and stage `last` that at the end."""

    nodes: Table
    inputs: Table
    errors: Table
    piece: Table
    last: int
    order: int  # of the error estimate


@functools.cache
def runge_kutta(name: str) -> RungeKutta:
    """From SciPy's class of that name."""
    import scipy.integrate

    source = getattr(scipy.integrate, name)
    nodes = np.array([*source.C, 1, *getattr(source, "C_EXTRA", [])])
    inputs, last = _padded([*source.A, source.B, *getattr(source, "A_EXTRA", [])], len(nodes)), len(source.C)
    if name == "DOP853":
        end, (first, final) = inputs[last], np.eye(len(nodes))[[0, last]]
        errors, piece = [source.E5, source.E3], np.vstack([end, first - end, 2 * end - first - final, source.D])
    else:
        errors, piece = [source.E], _from_powers(source.P.T, inputs[last])
    return RungeKutta(nodes, inputs, _padded(errors, len(nodes)), piece, last, source.error_estimator_order)


class Rosenbrock(NamedTuple):
    """In the form of Hairer and Wanner, Solving Ordinary Differential Equations II, (IV.7.25)."""

    gamma: float
    nodes: Table
    drifts: Table  # the weights of the derivative by time
    inputs: Table
    couplings: Table
    piece: Table


@functools.cache
def rodas5p() -> Rosenbrock:
    """Steinebach, "Construction of Rosenbrock-Wanner method Rodas5P", BIT 63 (2023). Its last stage is its error."""
    gamma = 0.21193756319429014
    sixth = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256, 0.030198172008377946]
    # fmt: off
    inputs = _padded([
        [], [3.0], [2.849394379747939, 0.45842242204463923],
        [-6.954028509809101, 2.489845061869568, -10.358996098473584],
        [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
        sixth, [*sixth, 1], [*sixth, 1, 1],
    ], 8)
    couplings = _padded([
        [], [-14.155112264123755], [-17.97296035885952, -2.859693295451294],
        [147.12150275711716, -1.41221402718213, 71.68940251302358],
        [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
        [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471],
        [30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783, -19.097331116725623,
         -28.087943162872662],
        [37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047, -40.06618937091002,
         -54.66780262877968, -9.48861652309627],
    ], 8)
    linear, square, cube = np.array([  # of the fraction, under a factor that is 0 at both ends
        [25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204, 0.524948541321073,
         1.1241088310450404, 0.4272876194431874, -0.17202221070155493],
        [-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796, 20.176138334709044,
         15.98066361424651, -6.789040303419874, -6.710236069923372],
        [11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643, -52.072871366152654,
         -59.78993625266729, -0.15582684282751913, 4.883087185713722],
    ])
    # fmt: on
    drifts = np.linalg.solve(np.eye(8) / gamma - couplings, np.ones(8)).astype(np.float64)
    nodes = (inputs @ drifts).round(14)
    piece = np.array([[*sixth, 1, 1, 1], linear, square + cube, -cube])
    return Rosenbrock(gamma, nodes, drifts.round(14), inputs, couplings, piece)


class Collocation(NamedTuple):
    """Radau IIA of order 5, as in Hairer and Wanner, IV.8. Its stages are the changes of the state, over the step size.

    The inverse of its matrix is `basis @ blocks @ inv(basis)`, with a real eigenvalue and then a 2 x 2 block.
    """

    nodes: Table
    basis: Table
    blocks: Table
    errors: Table
    piece: Table


@functools.cache
def radau() -> Collocation:
    root, degrees = np.sqrt(6), np.arange(1, 4)
    nodes = np.array([(4 - root) / 10, (4 + root) / 10, 1])
    powers = np.linalg.inv(nodes[:, None] ** degrees)
    inverse = (degrees * nodes[:, None] ** (degrees - 1)) @ powers
    values, vectors = np.linalg.eig(inverse)
    real, pair = vectors.T[np.argmin(abs(values.imag))], vectors.T[np.argmax(values.imag)]
    basis = np.stack([(real / real[-1]).real, (pair / pair[-1]).real, (pair / pair[-1]).imag], axis=1)
    blocks = np.linalg.solve(basis, inverse @ basis) * np.array([[1, 0, 0], [0, 1, 1], [0, 1, 1]])
    errors = np.array([-13 - 7 * root, -13 + 7 * root, -1]) / 3
    return Collocation(nodes, basis, blocks, errors, _from_powers(powers, np.eye(3)[-1]))
