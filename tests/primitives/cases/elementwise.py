"""The elementwise primitives that have parameters, or operands of different dtypes."""

import numpy as np

from primitives.table import ANY, REAL_DTYPES, Case
from pullback.core.errors import Place
from pullback.primitives.elementwise import convert, seldom, where
from pullback.primitives.indexing import check_index, proven_index, stand_in

# NumPy leaves undefined the conversion of a float that no integer of the dtype is near.
CASES = [
    Case(
        convert, [(19,)], lambda x, to=to: x.astype(to), {"dtype": to}, kinds=ANY, domain=(0, 9), edges=to.kind in "bfV"
    )
    for to in REAL_DTYPES
]
CASES += [
    Case(where, [np.arange(19) % 3 == 0, (2, 19), ()], np.where, kinds=ANY),
    Case(seldom, [np.arange(19) == 3, (2, 19), ()], np.where, order=0),
    Case(where, [np.array(False), (3,), (2, 1)], np.where, kinds=ANY),
    Case(stand_in, [np.array([0, 0, 2]), np.arange(3)], lambda source, own: source),
    Case(proven_index, [np.array([0, 4, 2])], lambda i: i, {"size": 5}),
    Case(check_index, [(19,)], np.int64, {"size": 5, "place": Place("f.py", 1)}, kinds="iu", edges=False),
    Case(
        check_index,
        [np.array([-5, -1, 0, 4], np.int8)],
        lambda i: np.array([0, 4, 0, 4]),
        {"size": 5, "place": Place("f.py", 1)},
        dtypes=["int8"],
    ),
]
