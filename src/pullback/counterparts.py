"""Finds our function for one of NumPy's or SciPy's."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.core.types import is_supported

Function = Callable[..., Any]

_MODULES = {
    "numpy": "pullback.numpy",
    "numpy.fft": "pullback.fft",
    "numpy.linalg": "pullback.linalg",
    "scipy.special": "pullback.scipy.special",
}
_SCIPY = (
    "fft", "integrate", "interpolate", "linalg", "ndimage", "optimize", "signal", "sparse", "sparse.linalg",
    "spatial.distance", "special", "stats",
)  # fmt: skip


def _find(function: Function, modules: dict[str, str]) -> Function | None:
    for theirs, ours in modules.items():
        if getattr(sys.modules.get(theirs), function.__name__, None) is function:
            module = importlib.import_module(ours)
            if function.__name__ in module.__all__:
                return getattr(module, function.__name__)  # type: ignore[no-any-return]
    return None


@functools.lru_cache(maxsize=1024)
def counterpart(function: Function) -> Function | None:
    """For a function that NumPy's protocols hand to us."""
    return _find(function, _MODULES)


@functools.lru_cache(maxsize=1024)
def scipy_counterpart(function: Function) -> Function | None:
    """For one that only a script can send here."""
    return _find(function, {f"scipy.{name}": f"pullback.scipy.{name}" for name in _SCIPY})


@functools.lru_cache(maxsize=4096)
def _accepts(function: Function, count: int, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def is_foreign(x: Any) -> bool:
    """Whether it holds what our arrays cannot: a mask, or elements such as strings."""
    if not isinstance(x, np.ndarray | np.generic):
        return False
    return isinstance(x, np.ma.MaskedArray) or (not is_supported(x.dtype) and x.dtype.kind not in "iufc")


def fits(ours: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    return _accepts(ours, len(args), tuple(kwargs)) and not any(map(is_foreign, args))
