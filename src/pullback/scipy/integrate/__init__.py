"""Differential equations and integrals, as in `scipy.integrate`.

The solvers of differential equations read in this order: `tableaux` has the coefficients, `methods` takes one step, with
the linear algebra of `systems`, and `control` chooses the steps. `trajectory` makes that search a primitive with
derivatives. `curve` reads states and events from its result, `problems` traces the user's functions, and `ivp` has
SciPy's interface.
"""

from pullback.scipy.integrate.ivp import OdeSolution, odeint, solve_ivp

__all__ = [
    "OdeSolution",
    "odeint",
    "solve_ivp",
]
