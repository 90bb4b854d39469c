import numpy as np

from primitives.table import ANY, Case
from pullback.primitives.shape import broadcast, concatenate, embed, iota, reshape, take_window, transpose


def scattered(x):
    out = np.zeros((5, 40), x.dtype)
    out[4::-2, 1:39:2] = x
    return out


CASES = [
    Case(broadcast, [(3, 1)], lambda x: np.tile(x, (2, 1, 19)), {"shape": (2, 3, 19)}, kinds=ANY),
    Case(broadcast, [()], lambda x: np.full((0, 2), x), {"shape": (0, 2)}),
    Case(reshape, [(3, 2, 7)], lambda x: x.reshape(2, 21), {"shape": (2, 21)}, kinds=ANY),
    Case(reshape, [(1, 1)], lambda x: x[0, 0], {"shape": ()}),
    Case(transpose, [(2, 3, 19)], lambda x: np.einsum("abc->cab", x), {"axes": (2, 0, 1)}, kinds=ANY),
    Case(take_window, [(5, 40)], lambda x: x[4::-2, 1:20], {"window": ((4, -2), (1, 1)), "shape": (3, 19)}, kinds=ANY),
    Case(take_window, [(20,)], lambda x: x[::-1], {"window": ((19, -1),), "shape": (20,)}),
    Case(take_window, [(3,)], lambda x: x[:0], {"window": ((0, 1),), "shape": (0,)}),
    Case(embed, [(3, 19)], scattered, {"window": ((4, -2), (1, 2)), "shape": (5, 40)}, kinds=ANY),
    Case(
        embed,
        [(2, 19)],
        lambda x: np.pad(x, ((1, 0), (2, 3))),
        {"window": ((1, 1), (2, 1)), "shape": (3, 24)},
        kinds=ANY,
    ),
    Case(concatenate, [(2, 19), (2, 0), (2, 3)], lambda *parts: np.hstack(parts), {"axis": 1}, kinds=ANY),
    Case(concatenate, [(1, 3), (2, 3)], lambda *parts: np.vstack(parts), {"axis": 0}),
    Case(iota, [], lambda: np.arange(1003), {"count": 1003}, dtypes=["int64"]),
]
