"""The solve of a differential equation, and the reads of the stacks that it leaves."""

import numpy as np

import pullback as pb
from primitives.table import Case
from pullback.core.primitive import PRIMITIVES
from pullback.primitives.elementwise import less
from pullback.scipy.integrate import solve_ivp
from pullback.transforms.control_flow.loop import run_loop
from pullback.transforms.control_flow.stacks import add_entries, entries_at, read_entries

POSITIONS = np.array([2, 0, 2])
ONLY_DOUBLES = {"dtypes": ["float64"], "edges": False, "order": 1}


def powers(x):
    """The first three are in a stack, since only the run tells the number of trips."""
    trip = lambda index, carry, _: (less(index, 2), [carry[0] * x._read()], carry)
    return pb.Array(entries_at(run_loop(trip, np.True_, [x._read()], [], None).ys[0], POSITIONS))


def parabola(k):
    """Every step is exact for it."""
    return solve_ivp(lambda t, y: k * k * t, (0, 2), [1.0], "RK23", [2.0], first_step=1.0).y[0, 0]


CASES = [
    Case(PRIMITIVES["integrate"], [()], lambda k: 1 + 2 * k * k, through=parabola, **ONLY_DOUBLES),
    Case(
        read_entries,
        [()],
        lambda x: x ** (POSITIONS + 1),
        through=lambda x: pb.jit(lambda x: powers(x))(x),
        **ONLY_DOUBLES,
    ),
    Case(
        add_entries,
        [()],
        lambda x: 6 * x * x + 1,
        through=lambda x: pb.jit(pb.grad(lambda x: powers(x).sum()))(x),
        **ONLY_DOUBLES,
    ),
]
