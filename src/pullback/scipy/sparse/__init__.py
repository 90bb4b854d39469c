"""SciPy's sparse arrays: a fixed pattern and a vector of values, so that every derivative costs only the entries."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from pullback.scipy.sparse.arrays import coo_array, csc_array, csr_array, issparse, sparray
from pullback.scipy.sparse.blocks import block_array, block_diag, bmat, hstack, kron, kronsum, vstack
from pullback.scipy.sparse.diagonals import diags, diags_array, eye, eye_array, identity, spdiags
from pullback.scipy.sparse.editable import dok_array, dok_matrix, lil_array, lil_matrix
from pullback.scipy.sparse.matrices import coo_matrix, csc_matrix, csr_matrix, spmatrix

# fmt: off
__all__ = [
    "block_array", "block_diag", "bmat", "coo_array", "coo_matrix", "csc_array", "csc_matrix", "csr_array",
    "csr_matrix", "diags", "diags_array", "dok_array", "dok_matrix", "eye", "eye_array", "hstack", "identity",
    "issparse", "kron", "kronsum", "lil_array", "lil_matrix", "linalg", "sparray", "spdiags", "spmatrix", "vstack",
]
# fmt: on


def __getattr__(name: str) -> _ModuleType:
    if name == "linalg":  # SciPy's own is slow to import
        return _importlib.import_module(f"{__name__}.linalg")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
