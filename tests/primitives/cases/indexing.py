import numpy as np

from primitives.table import ANY, Case
from pullback.primitives.indexing import gather, scatter_add, scatter_set

ROWS, COLUMNS = np.arange(20).reshape(2, 10) % 3, np.arange(20).reshape(2, 10) * 7 % 4  # with repeats


def one_by_one(combine):
    def reference(x, updates, *indices):
        out = x.copy()
        for position in np.ndindex(indices[0].shape):
            target = tuple(index[position] for index in indices)
            out[target] = combine(out[target], updates[position])
        return out

    return reference


CASES = [
    Case(gather, [(3, 4), ROWS, COLUMNS], lambda x, i, j: x[i, j], kinds=ANY),
    Case(gather, [(3, 19), np.array([2, 0, 2])], lambda x, i: x[i]),
    Case(gather, [(3, 2), np.array(1)], lambda x, i: x[i]),
    Case(gather, [(3, 2), np.zeros(0, int)], lambda x, i: x[i]),
]
for primitive, reference in {scatter_add: one_by_one(np.add), scatter_set: one_by_one(lambda _, new: new)}.items():
    CASES += [
        Case(primitive, [(3, 4), (2, 10), ROWS, COLUMNS], reference, kinds=ANY),
        Case(primitive, [(3, 19), (3, 19), np.array([2, 0, 2])], reference),
        Case(primitive, [(3, 2), (2,), np.array(1)], reference),
        Case(primitive, [(3,), (0,), np.zeros(0, int)], reference),
    ]
