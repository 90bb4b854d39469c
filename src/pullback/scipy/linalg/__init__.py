"""The functions of `scipy.linalg`. Matrices are the last two axes. Floats keep their dtype; integers become float64.

Nothing is ever overwritten. With `check_finite`, a NaN or an infinity raises `ValueError`, in compiled code too.
"""

from numpy.linalg import LinAlgError

from pullback.linalg import expm
from pullback.scipy.linalg.elimination import lu, lu_factor, lu_solve
from pullback.scipy.linalg.equations import solve_continuous_lyapunov, solve_discrete_lyapunov, solve_sylvester
from pullback.scipy.linalg.factorisations import (
    cho_factor,
    cholesky,
    eig,
    eigh,
    eigh_tridiagonal,
    eigvals,
    eigvalsh,
    qr,
    svd,
    svdvals,
)
from pullback.scipy.linalg.functions import logm, polar, sqrtm
from pullback.scipy.linalg.structured import block_diag, circulant, hankel, toeplitz
from pullback.scipy.linalg.systems import (
    cho_solve,
    det,
    inv,
    lstsq,
    norm,
    pinv,
    pinvh,
    solve,
    solve_banded,
    solve_triangular,
    solveh_banded,
)

# fmt: off
__all__ = [
    "LinAlgError", "block_diag", "cho_factor", "cho_solve", "cholesky", "circulant", "det", "eig", "eigh",
    "eigh_tridiagonal", "eigvals", "eigvalsh", "expm", "hankel", "inv", "logm", "lstsq", "lu", "lu_factor", "lu_solve",
    "norm", "pinv", "pinvh", "polar", "qr", "solve", "solve_banded", "solve_continuous_lyapunov",
    "solve_discrete_lyapunov", "solve_sylvester", "solve_triangular", "solveh_banded", "sqrtm", "svd", "svdvals",
    "toeplitz",
]
