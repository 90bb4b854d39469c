"""The solvers of `scipy.optimize`. They compile whole, and their solutions have implicit derivatives.

`problems` traces the user's functions, a search such as `trust_region` runs on their values alone, and `solutions`
attaches the derivatives to what it found.
"""

from pullback.scipy.optimize.fits import curve_fit, least_squares
from pullback.scipy.optimize.minima import minimize, rosen, rosen_der
from pullback.scipy.optimize.results import Bounds
from pullback.scipy.optimize.roots import fixed_point, fsolve, leastsq, root
from pullback.scipy.optimize.scalar_minima import minimize_scalar
from pullback.scipy.optimize.scalar_roots import bisect, brentq, newton, root_scalar

__all__ = [
    "Bounds",
    "bisect",
    "brentq",
    "curve_fit",
    "fixed_point",
    "fsolve",
    "least_squares",
    "leastsq",
    "minimize",
    "minimize_scalar",
    "newton",
    "root",
    "root_scalar",
    "rosen",
    "rosen_der",
]
