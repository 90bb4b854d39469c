"""Finds our version of an object that SciPy has made, such as a spline or a distribution, and of its methods."""

from __future__ import annotations

import importlib
import sys
from types import MethodType
from typing import Any

# The attributes of a frozen multivariate distribution, in the order of its arguments.
_PARAMETERS = {
    "dirichlet": ("alpha",),
    "multinomial": ("n", "p"),
    "multivariate_normal": ("mean", "cov", "allow_singular"),
    "multivariate_t": ("loc", "shape", "df", "allow_singular"),
}


def _identity(family: Any) -> tuple[Any, ...]:
    """One class may serve several distributions, which differ in the ends `a` and `b`: `vonmises_line` is one."""
    return type(family), getattr(family, "a", None), getattr(family, "b", None)


def distribution_name(x: Any) -> str | None:
    """If it is one of SciPy's that we have too, frozen or not. A subclass may compute anything, so it has no name."""
    if not type(x).__module__.startswith("scipy.stats"):
        return None
    family = getattr(x, "dist", None) or getattr(x, "_dist", x)
    names, theirs = importlib.import_module("pullback.scipy.stats").__all__, sys.modules["scipy.stats"]
    return next((name for name in names if _identity(getattr(theirs, name)) == _identity(family)), None)


def _distribution(x: Any, name: str) -> Any:
    ours = getattr(importlib.import_module("pullback.scipy.stats"), name)
    if hasattr(x, "dist"):
        return ours(*x.args, **x.kwds)
    return ours(*(getattr(x, parameter) for parameter in _PARAMETERS[name])) if hasattr(x, "_dist") else ours


def adopted(x: Any) -> Any:
    """None if we have no such thing."""
    if isinstance(x, MethodType):
        return getattr(adopted(x.__self__), x.__name__, None)
    if name := distribution_name(x):
        return _distribution(x, name)
    if type(x).__module__.startswith("scipy.interpolate"):
        return importlib.import_module("pullback.scipy.interpolate")._from_scipy(x)
    return None
