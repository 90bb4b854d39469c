import numpy as np

import pullback as pb
from primitives.table import ANY, Case
from pullback.primitives.sorting import argsort, search, sort


def searched(xp):
    return lambda table, values: xp.searchsorted(xp.sort(table), values, "right")


CASES = [
    Case(argsort, [(2, 37)], lambda x: np.argsort(x, stable=True), kinds=ANY),
    Case(sort, [(2, 5)], np.sort),
    Case(search, [(11,), (2, 9)], searched(np), through=searched(pb), dtypes=["bool", "uint8", "float16", "float64"]),
]
