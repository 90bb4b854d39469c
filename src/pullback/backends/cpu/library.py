"""Finds the routines that compiled code calls in other libraries."""

from __future__ import annotations

import ctypes
import functools
import re

from pullback.backends.cpu import _runtime
from pullback.core import capsules
from pullback.core.errors import error

SPECIAL = "scipy.special."  # starts the `symbol` of a `Borrowed` primitive
_C_TYPES = {"d": "double", "n": "(long|Py_ssize_t)", "z": "__pyx_t_double_complex", "o": r"double \*"}


def _special(routine: str, takes: str) -> int:
    """Cython numbers the versions of a routine in no fixed order, so the right one is known by its signature."""
    from scipy.special import cython_special

    arguments = ", ".join(_C_TYPES[letter] for letter in takes)
    returned = _C_TYPES[takes[-1]]
    wanted = rf"void \({arguments}\)" if "o" in takes else rf"{returned} \({arguments}, int __pyx_skip_dispatch\)"
    for name, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{routine}", name):
            signature = capsules.name(capsule)
            if re.fullmatch(wanted, signature.decode()):
                return int(capsules.pointer(capsule, signature))
    cause = f"compiled code calls {routine} in scipy.special.cython_special, where this SciPy lacks it"
    raise error(RuntimeError, cause, "Upgrade SciPy, or call the function outside jit.")


def _from_scipy(routine: str) -> tuple[int, str]:
    """Its address, and its signature in C, which is the name of its capsule."""
    from scipy.linalg import cython_lapack

    capsule = cython_lapack.__pyx_capi__[routine]
    signature = capsules.name(capsule)
    return int(capsules.pointer(capsule, signature)), signature.decode()


def _takes_32_bits(signature: str) -> bool:
    """Judges by the last argument, `info`. SciPy's `blas_int` may stand for either width, so that is measured."""
    if not signature.endswith("blas_int *)"):
        return signature.endswith(" int *)")
    version = [(ctypes.c_int32 * 2)(-1, -1) for _ in range(3)]
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_from_scipy("ilaver")[0])(*version)
    return bool(version[0][1] == -1)


@functools.cache
def address(symbol: str) -> int:
    """Where one of the runtime's exports, a special function or a LAPACK routine such as "dgetrf" is in this process.

    SciPy's routines need no GIL.
    """
    if symbol.startswith(SPECIAL):
        return _special(*symbol.removeprefix(SPECIAL).split("."))
    if symbol.startswith("pb_"):
        return ctypes.cast(ctypes.CDLL(_runtime.__file__)[symbol], ctypes.c_void_p).value or 0
    pointer, signature = _from_scipy(symbol)
    if not _takes_32_bits(signature):
        cause = f"compiled code passes LAPACK 32-bit integers, but this SciPy's {symbol} is {signature}"
        raise error(RuntimeError, cause, "Install SciPy's wheel from PyPI, or build it with -Dcython-blas-abi=lp64.")
    return pointer
