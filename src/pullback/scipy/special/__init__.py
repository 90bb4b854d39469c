"""The functions of `scipy.special`: those of `pb.special`, and more. Floats keep their dtype; integers become float64.

`rules` has what the others share. Most of them are tables of partial derivatives for SciPy's own routines, which
compiled code calls directly, on the CPU only.
"""

from pullback import special as _special
from pullback.numpy import cbrt, exp2, expm1, log1p, sinc
from pullback.special import *  # noqa: F403

# isort: off
from pullback.scipy.special.bessel import (
    airy, i0, i0e, i1, i1e, iv, ive, jn, jv, k0, k0e, k1, k1e, kn, kv, kve, y0, y1, yn, yv,
)  # fmt: skip
from pullback.scipy.special.counting import binom, comb, factorial, rgamma
from pullback.scipy.special.elliptic import (
    ellipe, ellipeinc, ellipj, ellipk, ellipkinc, ellipkm1, elliprd, elliprf,
)  # fmt: skip
from pullback.scipy.special.exponential import exp1, expi, expn, lambertw
from pullback.scipy.special.fitting import boxcox, boxcox1p, huber, inv_boxcox, inv_boxcox1p, kl_div, pseudo_huber
from pullback.scipy.special.incomplete import (
    betainc, betaincc, betainccinv, betaincinv, gammainc, gammaincc, gammainccinv, gammaincinv,
)  # fmt: skip
from pullback.scipy.special.riemann import zeta
from pullback.scipy.special.spherical import spherical_in, spherical_jn, spherical_kn, spherical_yn
from pullback.scipy.special.sums import logsumexp  # type: ignore[assignment]

# fmt: off
__all__ = [
    "airy", "betainc", "betaincc", "betainccinv", "betaincinv", "binom", "boxcox", "boxcox1p", "cbrt", "comb", "ellipe",
    "ellipeinc", "ellipj", "ellipk", "ellipkinc", "ellipkm1", "elliprd", "elliprf", "exp1", "exp2", "expi", "expm1",
    "expn", "factorial", "gammainc", "gammaincc", "gammainccinv", "gammaincinv", "huber", "i0", "i0e", "i1", "i1e",
    "inv_boxcox", "inv_boxcox1p", "iv", "ive", "jn", "jv", "k0", "k0e", "k1", "k1e", "kl_div", "kn", "kv", "kve",
    "lambertw", "log1p", "logsumexp", "pseudo_huber", "rgamma", "sinc", "spherical_in", "spherical_jn", "spherical_kn",
    "spherical_yn", "y0", "y1", "yn", "yv", "zeta",
]
# fmt: on
__all__ += [name for name in _special.__all__ if name not in __all__]
