"""Windows, pooling, convolution and softmax."""

import numpy as np
import scipy.special

from primitives.table import Case
from pullback.primitives.activations import log_softmax, softmax
from pullback.primitives.windows import convolution, fold, window_max, windows
from pullback.transforms.fusion import Fusible, fused

STEPS = {"strides": (2,), "dilations": (3,)}
# SELECTS[k, p, i]: whether tap k of window p is element i, without padding and with 1.
SELECTS, PADDED = (np.fromfunction(lambda k, p, i, pad=pad: 2 * p + 3 * k - pad == i, (3, 4, 13)) for pad in (0, 1))
SHAPES = {"input": (2, 2, 3, 13), "weight": (2, 2, 3, 3), "output": (2, 2, 2, 4)}
LABELS = {"input": "ngci", "weight": "gfck", "output": "ngfp"}


def by_einsum(subscripts, table):
    return lambda *xs: np.einsum(subscripts, *xs, table.astype(float)).astype(xs[0].dtype)


def convolving(computes):
    a, b = (name for name in SHAPES if name != computes)
    reference = by_einsum(f"{LABELS[a]},{LABELS[b]},kpi->{LABELS[computes]}", PADDED)
    params = {"computes": computes, "lengths": SHAPES[computes][3:], "padding": (1,), **STEPS}
    return Case(convolution, [SHAPES[a], SHAPES[b]], reference, params)


CASES = [
    Case(windows, [(2, 13)], by_einsum("ni,kpi->nkp", SELECTS), {"sizes": (3,), **STEPS}),
    Case(fold, [(2, 3, 4)], by_einsum("nkp,kpi->ni", SELECTS), {"lengths": (13,), **STEPS}),
    Case(window_max, [(2, 2, 3, 5)], lambda x: x.max((0, 1)), {"rank": 2}),
    Case(window_max, [(2, 17, 3)], lambda x: x.max(1), {"rank": 1}),
    *map(convolving, SHAPES),
    Case(softmax, [(3, 19)], lambda x: scipy.special.softmax(x, 1), {"axis": 1}),
    Case(softmax, [(3, 19)], lambda x: scipy.special.softmax(x, 0), {"axis": 0}),
    Case(
        fused, [(3, 19)], lambda x: scipy.special.log_softmax(x, 1), {"fusible": Fusible(log_softmax, (("axis", 1),))}
    ),
]
