"""Finds the routines that compiled code calls in other libraries."""

from __future__ import annotations

import ctypes
import functools

from pullback.backends.cpu import _runtime
from pullback.core import capsules


@functools.cache
def address(symbol: str) -> int:
    """Where one of the runtime's exports, or a LAPACK routine such as "dgetrf", is in this process.

    SciPy's wrappers of LAPACK take 32-bit integers and no GIL.
    """
    if symbol.startswith("pb_"):
        return ctypes.cast(ctypes.CDLL(_runtime.__file__)[symbol], ctypes.c_void_p).value or 0
    from scipy.linalg import cython_lapack

    capsule = cython_lapack.__pyx_capi__[symbol]
    return int(capsules.pointer(capsule, capsules.name(capsule)))
