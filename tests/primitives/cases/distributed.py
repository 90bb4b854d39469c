"""In a world of one. tests/distributed checks the rest under mpiexec."""

import numpy as np

from primitives.table import ANY, Case
from pullback.distributed.primitive import exchange

CASES = [
    Case(exchange, [(2, 3), np.int64(0)], reference, {"kind": kind, "root": 0, "name": kind}, kinds=ANY)
    for kind, reference in {
        "sum": lambda x, ticket: [x, ticket],
        "broadcast": lambda x, ticket: [x, ticket],
        "gather": lambda x, ticket: [x[None], ticket],
    }.items()
]
