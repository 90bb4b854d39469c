"""Finds the routines that compiled code calls in other libraries."""

from __future__ import annotations

import ctypes
import functools

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def address(symbol: str) -> int:
    """Where a LAPACK routine such as "dgetrf" is in this process. SciPy's wrappers take 32-bit integers and no GIL."""
    from scipy.linalg import cython_lapack

    capsule = cython_lapack.__pyx_capi__[symbol]
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))
