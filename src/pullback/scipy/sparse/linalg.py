"""The solvers of `scipy.sparse.linalg`. Each has the derivatives of the exact solution, by further solves."""

from pullback.scipy.sparse.direct import SuperLU, factorized, spilu, splu, spsolve
from pullback.scipy.sparse.iterative import bicgstab, cg, gmres
from pullback.scipy.sparse.operators import LinearOperator, aslinearoperator

# fmt: off
__all__ = [
    "LinearOperator", "SuperLU", "aslinearoperator", "bicgstab", "cg", "factorized", "gmres", "spilu", "splu", "spsolve"
]
