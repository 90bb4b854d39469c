"""Differential equations and integrals, as in `scipy.integrate`.

The solvers of differential equations read in this order: `tableaux` has the coefficients, `methods` takes a step, with
the linear algebra of `systems`, and `control` chooses the steps. `trajectory` makes that search a primitive with
derivatives, to which `switches` adds those of the jumps that `levels` finds in the rates. `curve` reads states and
events from its result, `problems` traces the user's functions, and `ivp` has SciPy's interface.
"""

from pullback.scipy.integrate.ivp import OdeSolution, odeint, solve_ivp
from pullback.scipy.integrate.quadrature import cumulative_trapezoid, dblquad, fixed_quad, quad, simpson, trapezoid

__all__ = [
    "OdeSolution",
    "cumulative_trapezoid",
    "dblquad",
    "fixed_quad",
    "odeint",
    "quad",
    "simpson",
    "solve_ivp",
    "trapezoid",
]
