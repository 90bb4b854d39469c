"""These cases go from real arrays to real arrays; `tests/test_complex.py` has the rest."""

import numpy as np

import pullback as pb
from primitives.table import Case
from pullback.primitives import linalg
from pullback.primitives.complex_numbers import compose, conj, imag
from pullback.primitives.fourier import fourier

SPREAD = np.diag([1.0, 3.0, 6.0]) + 0.3


def case(primitive, operands, function):
    def by(xp):
        return lambda x, y: (lambda w: [w.real, w.imag])(function(xp, x + 1j * y))

    return Case(primitive, operands, by(np), through=by(pb), dtypes=["float32", "float64"], edges=False)


def composed(x, y):
    return abs(pb.Array(compose(x._read(), y._read())) + 1j)


CASES = [
    Case(
        compose,
        [(2, 3)] * 2,
        lambda x, y: np.hypot(x, y + 1),
        through=composed,
        dtypes=["float32", "float64"],
        edges=False,
    ),
    case(imag, [(2, 3), (3,)], lambda xp, z: z * z),
    case(conj, [(2, 3), (3,)], lambda xp, z: z * z * xp.conj(z)),
    case(fourier, [(2, 6), (6,)], lambda xp, z: xp.fft.fft(z)),
    case(linalg.eig, [SPREAD, (3, 3)], lambda xp, z: (lambda w, v: abs(v) ** 2 @ w)(*xp.linalg.eig(z))),
]
