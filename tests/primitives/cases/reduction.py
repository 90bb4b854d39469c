import numpy as np

from primitives.table import ANY, Case
from pullback.primitives.reduction import (
    argmax,
    argmin,
    cummax,
    cummin,
    cumprod,
    cumsum,
    reduce_max,
    reduce_min,
    reduce_prod,
)
from pullback.primitives.shape import reduce_sum

NEAR_ONE = (0.7, 1.3)
WITH_ZEROS = np.array([[1.5, 0.0, -2.0, 0.5], [0.0, 0.5, 0.0, 3.0]])


def over(primitive, function, shape, name, axis, **options):
    def reference(x):
        return function(x, axis).astype(np.int64 if primitive in (argmax, argmin) else x.dtype)

    return Case(primitive, [shape], reference, {name: axis}, **options)


CASES = [
    over(reduce_sum, np.sum, (0, 3), "axes", (0,)),
    over(reduce_prod, np.prod, (2, 0), "axes", (1,)),
    over(reduce_prod, np.prod, WITH_ZEROS, "axes", (1,)),
    over(cumsum, np.cumsum, (2, 0), "axis", 1),
    over(cumprod, np.cumprod, WITH_ZEROS, "axis", 1),
]
for primitive, function in {reduce_sum: np.sum, reduce_prod: np.prod, reduce_max: np.max, reduce_min: np.min}.items():
    CASES += [
        over(primitive, function, (2, 37), "axes", (1,), kinds=ANY, domain=NEAR_ONE),
        over(primitive, function, (2, 19, 3), "axes", (0, 2)),
    ]
RUNNING = {cumsum: np.cumsum, cumprod: np.cumprod, cummax: np.maximum.accumulate, cummin: np.minimum.accumulate}
for primitive, function in {argmax: np.argmax, argmin: np.argmin, **RUNNING}.items():
    CASES += [
        over(primitive, function, (2, 19), "axis", 1, kinds=ANY, domain=NEAR_ONE),
        over(primitive, function, (3, 19), "axis", 0),
    ]
