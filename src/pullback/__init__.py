"""pullback: exact derivatives of NumPy-style code, of any order and through any loop, compiled to native code."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from pullback import moved as _moved
from pullback import numpy as _numpy
from pullback import wiring as _wiring
from pullback.core import installation as _installation  # noqa: F401
from pullback.core import launcher as _launcher  # noqa: F401
from pullback.core import spellings as _spellings
from pullback.core.array import Array
from pullback.core.errors import SurpriseWarning
from pullback.functional.callbacks import debug_print, pure_callback
from pullback.functional.control import cond, fori_loop, scan, switch, while_loop
from pullback.functional.custom import custom_jvp, custom_vjp
from pullback.functional.derivatives import grad, hvp, jvp, linearize, stop_gradient, value_and_grad, vjp
from pullback.functional.failures import errstate
from pullback.functional.implicit import custom_linear_solve, custom_root, fixed_point
from pullback.functional.jacobians import hessian, jacfwd, jacrev
from pullback.functional.recompute import checkpoint
from pullback.functional.vmap import vmap
from pullback.numpy import *  # noqa: F403
from pullback.numpy.sorting import topk

if _TYPE_CHECKING:
    from pullback.debugging.watch import debug_nans
    from pullback.fitting import minimize
    from pullback.inspection import inspect
    from pullback.jitted.function import jit
    from pullback.profiling import profile
    from pullback.saving import load, save
    from pullback.scripting.function import script
    from pullback.sparsity.derivatives import sparse_hessian, sparse_jacobian

_wiring.connect()
_moved.keep_old_paths()

__version__ = "0.1.0"

__all__ = [
    "Array",
    "SurpriseWarning",
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "custom_vjp",
    "debug_nans",
    "debug_print",
    "errstate",
    "fixed_point",
    "fori_loop",
    "grad",
    "hessian",
    "hvp",
    "inspect",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linearize",
    "load",
    "minimize",
    "profile",
    "pure_callback",
    "save",
    "scan",
    "script",
    "sparse_hessian",
    "sparse_jacobian",
    "stop_gradient",
    "switch",
    "topk",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += _numpy.__all__

_SUBMODULES = (
    "autograd",
    "distributed",
    "fft",
    "graph",
    "linalg",
    "nn",
    "optim",
    "random",
    "scipy",
    "sparse",
    "special",
    "testing",
    "tree",
)
_DEFERRED = {
    "debug_nans": "debugging.watch",
    "inspect": "inspection",
    "jit": "jitted.function",
    "load": "saving",
    "minimize": "fitting",
    "profile": "profiling",
    "save": "saving",
    "script": "scripting.function",
    "sparse_hessian": "sparsity.derivatives",
    "sparse_jacobian": "sparsity.derivatives",
}


def __getattr__(name: str) -> _Any:
    """Imports a submodule, bfloat16 or a deferred function on first use, which keeps `import pullback` quick."""
    if name == "bfloat16":
        return _importlib.import_module("ml_dtypes").bfloat16
    if name in _DEFERRED:
        return globals().setdefault(name, getattr(_importlib.import_module(f"pullback.{_DEFERRED[name]}"), name))
    if name in _SUBMODULES:
        return _importlib.import_module(f"pullback.{name}")
    raise _spellings.no_attribute(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
