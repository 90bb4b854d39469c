"""The functions of `scipy.special`: those of `pb.special`, and more. Floats keep their dtype; integers become float64.

`rules` has what the others share. Most of them are tables of partial derivatives for SciPy's own routines, which
compiled code calls directly, on the CPU only.
"""

from pullback import special as _special
from pullback.special import *  # noqa: F403

# isort: off
from pullback.scipy.special.bessel import (
    airy, i0, i0e, i1, i1e, iv, ive, jn, jv, k0, k0e, k1, k1e, kn, kv, kve, y0, y1, yn, yv,
)  # fmt: skip
from pullback.scipy.special.incomplete import (
    betainc, betaincc, betainccinv, betaincinv, gammainc, gammaincc, gammainccinv, gammaincinv,
)  # fmt: skip
from pullback.scipy.special.riemann import zeta
from pullback.scipy.special.sums import logsumexp  # type: ignore[assignment]

# fmt: off
__all__ = [
    "airy", "betainc", "betaincc", "betainccinv", "betaincinv", "gammainc", "gammaincc", "gammainccinv", "gammaincinv",
    "i0", "i0e", "i1", "i1e", "iv", "ive", "jn", "jv", "k0", "k0e", "k1", "k1e", "kn", "kv", "kve", "logsumexp", "y0",
    "y1", "yn", "yv", "zeta",
]
# fmt: on
__all__ += [name for name in _special.__all__ if name not in __all__]
