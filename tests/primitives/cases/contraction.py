import numpy as np

from primitives.table import ANY, Case
from pullback.primitives.contraction import contract


def product(subscripts, *shapes, **options):
    labels = tuple(tuple(map("abcd".index, part)) for part in subscripts.replace("->", ",").split(","))

    def reference(a, b):
        return np.einsum(subscripts, a.astype(float), b.astype(float)).astype(a.dtype)

    return Case(contract, shapes, reference, {"labels": labels}, **options)


CASES = [
    product("a,a->", (19,), (19,), kinds=ANY),
    product("a,b->ba", (3,), (19,)),
    product("ab,bc->ac", (2, 0), (0, 3)),
    product("ab,bc->ac", (17, 7), (7, 37), kinds=ANY),  # large enough for the blocked kernel
    product("abc,dca->dab", (2, 3, 4), (5, 4, 2)),
]
