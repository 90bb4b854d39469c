import numpy as np
import scipy.linalg

import pullback as pb
from primitives.table import Case
from pullback.linalg import determinants
from pullback.primitives import linalg

REGULAR = np.array([[2.0, -0.5, 0.3], [0.4, 1.5, 0.2], [-0.7, 0.6, 3.0]])
EXCHANGED = REGULAR[[1, 2, 0]]


def case(primitive, operands, reference, params=None, **options):
    return Case(primitive, operands, reference, params, dtypes=["float32", "float64"], edges=False, **options)


def factored(a):
    factors, pivots = scipy.linalg.lu_factor(a)
    return [factors.T, pivots + 1]


def through_factors(a, b):
    return pb.Array(linalg.lu_solve(*linalg.lu(a._read()), b._read(), transposed=True)[0])


def spectrum(xp):
    """The squares of the vectors, which do not depend on their signs."""
    return lambda a: [(lambda w, v: v * v * w)(*xp.linalg.eigh(a))]


def singular_pairs(xp):
    return lambda a: [(lambda u, s, vt: (u * u * s) @ (vt * vt))(*xp.linalg.svd(a, full_matrices=False))]


CASES = [
    case(linalg.solve, [EXCHANGED, (3, 2)], np.linalg.solve, {"transposed": False}),
    case(linalg.solve_lower, [REGULAR, (3, 2)], lambda a, b: np.linalg.solve(np.tril(a).T, b), {"transposed": True}),
    case(linalg.lu, [EXCHANGED], factored, order=0),
    case(linalg.lu_solve, [EXCHANGED, (3, 2)], lambda a, b: np.linalg.solve(a.T, b), through=through_factors, order=0),
    case(determinants.cofactors, [(2, 4, 4)], lambda a: np.linalg.det(a)[:, None, None] * np.linalg.inv(a).mT),
    case(determinants.det, [(2, 3, 3)], np.linalg.det),
    case(linalg.slogdet, [EXCHANGED], np.linalg.slogdet),
    case(linalg.cholesky, [REGULAR], np.linalg.cholesky),
    case(linalg.eigh, [REGULAR], spectrum(np), through=spectrum(pb)),
    case(linalg.svd, [REGULAR[:2]], singular_pairs(np), through=singular_pairs(pb)),
    case(linalg.qr, [REGULAR[:, :2]], np.linalg.qr, {"mode": "reduced"}),
]
