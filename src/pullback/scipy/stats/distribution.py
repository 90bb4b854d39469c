"""From a standard form's formulas to SciPy's methods: arguments, `loc` and `scale`, the support and invalid values."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.lengths import Varying
from pullback.core.mixing import refuse_mixing
from pullback.core.types import FLOAT64
from pullback.functional.callbacks import pure_callback
from pullback.functional.custom import custom_jvp
from pullback.functional.derivatives import jvp, stop_gradient
from pullback.numpy.arguments import broadcast_shapes
from pullback.numpy.conditions import required
from pullback.numpy.promotion import floating
from pullback.primitives.elementwise import cast
from pullback.primitives.elementwise import scale as times
from pullback.scipy.stats.formulas import Formula, Tails, log_product, product

_ENDS = {"cdf": (0, 1), "sf": (1, 0), "logcdf": (-math.inf, 0), "logsf": (0, -math.inf)}  # below and above the support
_OTHERWISE = "Call SciPy's own, on values that are not traced."
_REMEDIES = {
    "rvs": "Draw with pb.random. For derivatives by the parameters, take ppf of uniform numbers.",
    "fit": "Minimise the negative sum of logpdf or logpmf, as with pb.scipy.optimize.minimize.",
    "nnlf": "Take the negative sum of logpdf or logpmf.",
    "expect": "Integrate or sum the function times the density.",
    "stats": "Use mean and var, where the distribution has them.",
    **dict.fromkeys(["entropy", "moment", "fit_loc_scale", "marginal", "cdf", "logcdf"], _OTHERWISE),
}


def lacking(name: str, method: str) -> Exception:
    return error(NotImplementedError, f"{name}.{method} is not supported", _REMEDIES.get(method, _OTHERWISE))


def absent(name: str, attribute: str) -> Callable[..., Any]:
    """For `__getattr__`: a method of SciPy's that we lack, which raises when it is called."""
    if attribute not in _REMEDIES:
        raise AttributeError(f"the distribution {name} has no attribute {attribute!r}")

    def refuse(*args: Any, **kwds: Any) -> Any:
        raise lacking(name, attribute)

    return refuse


def doubles(who: str, *given: ArrayLike, broadcasting: bool = True) -> list[Array]:
    refuse_mixing(given)
    values = [cast(floating(x)[0], FLOAT64) for x in given]
    if broadcasting and not any(isinstance(x, Varying) for x in values):
        broadcast_shapes(who, *(x.shape for x in values))
    return [Array(x) for x in values]


class _Given(NamedTuple):
    """The parameters of one call. `loc` and `scale` are None if they were left out."""

    shapes: list[Array]
    loc: Array | None
    scale: Array | None
    valid: Any
    operands: list[Array]  # all the parameters, and then the point

    def standardised(self, x: Array) -> Array:
        x = x if self.loc is None else x - self.loc
        return x if self.scale is None else x / self.scale

    def restored(self, z: Any) -> Array:
        z = z if self.scale is None else z * self.scale
        return self.checked(z if self.loc is None else z + self.loc)

    def checked(self, result: Any) -> Array:
        """A constant NaN would have the derivative 0, which an optimiser takes for success."""
        return xp.where(self.valid, result, xp.nan * sum(self.operands))


def _quietly(method: Formula) -> Formula:
    """A formula is also computed where it does not hold, and NumPy must not warn of that."""
    return np.errstate(all="ignore")(method)


def _positive(*shapes: Array) -> Any:
    return functools.reduce(xp.logical_and, (x > 0 for x in shapes)) if shapes else True


class Distribution:
    """A distribution of one variable. Its methods take the shape parameters, `loc` and `scale`, and so does a call,
    which freezes them.

    `density` gives the factors of the density, as `log_product` takes them. `support` is its two ends, or a formula for
    them, and the lower belongs to it unless it is `open`. By default the shapes are `valid` if they are positive.
    """

    _PLACEMENT: tuple[str, ...] = ("loc", "scale")

    def __init__(
        self,
        name: str,
        shapes: str,
        *,
        density: Formula,
        tails: Tails,
        mean: Formula,
        var: Formula | None,
        support: tuple[float, float] | Formula = (-math.inf, math.inf),
        open: bool = False,
        valid: Formula = _positive,
    ) -> None:
        self.name, self.shapes = name, shapes or None
        self._density, self._tails, self._mean, self._var = density, tails, mean, var
        self._support = support if callable(support) else lambda *_: support
        self._open, self._valid = open, valid
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        needed = [inspect.Parameter(shape, kind) for shape in shapes.replace(",", " ").split()]
        self._signature = inspect.Signature(
            needed + [inspect.Parameter(p, kind, default=None) for p in self._PLACEMENT]
        )
        self.numargs = len(needed)
        self.__module__ = __package__
        self.__doc__ = f"SciPy's distribution of this name, with the parameters {self._parameters()}."

    def __repr__(self) -> str:
        return f"pullback.scipy.stats.{self.name}"

    def __reduce__(self) -> str:
        return self.name

    def __getattr__(self, attribute: str) -> Callable[..., Any]:
        return absent(vars(self).get("name", ""), attribute)

    def __call__(self, *args: ArrayLike, **kwds: ArrayLike) -> Frozen:
        self._bound(args, kwds)
        return Frozen(self, args, kwds)

    freeze = __call__

    def _parameters(self) -> str:
        return ", ".join(f"`{name}`" for name in self._signature.parameters)

    def _bound(self, args: tuple[Any, ...], kwds: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._signature.bind(*args, **kwds).arguments
        except TypeError as failure:
            raise error(TypeError, f"{self.name}: {failure}", f"Its parameters are {self._parameters()}.") from None

    def _given(self, x: ArrayLike, args: tuple[Any, ...], kwds: dict[str, Any]) -> tuple[Array, _Given]:
        bound = self._bound(args, kwds)
        x, *values = doubles(self.name, x, *bound.values())
        named, shapes = dict(zip(bound, values, strict=True)), values[: self.numargs]
        scale, valid = named.get("scale"), self._valid(*shapes)
        valid = valid if scale is None else valid & (scale > 0)
        return x, _Given(shapes, named.get("loc"), scale, valid, [*values, x])

    def _outside(self, z: Array, shapes: list[Array]) -> Any:
        low, high = self._support(*shapes)
        return (z <= low if self._open else z < low) | (z > high) | xp.isinf(z)

    @_quietly
    def _likelihood(self, logarithm: bool, x: ArrayLike, args: tuple[Any, ...], kwds: dict[str, Any]) -> Any:
        x, given = self._given(x, args, kwds)
        z = given.standardised(x)
        result = (log_product if logarithm else product)(self._density(z, *given.shapes))
        if given.scale is not None:
            result = result - xp.log(given.scale) if logarithm else result / given.scale
        return given.checked(xp.where(self._outside(z, given.shapes), -math.inf if logarithm else 0, result))

    def _cut(self, z: Array, low: Any) -> tuple[Array, Array]:
        """The point that divides the tails, and whether the lower is empty."""
        return z, z <= low

    @_quietly
    def _tail(self, name: str, x: ArrayLike, args: Any, kwds: Any) -> Any:
        x, given = self._given(x, args, kwds)
        low, high = self._support(*given.shapes)
        z, below = self._cut(given.standardised(x), low)
        inside = xp.where(xp.isnan(z), z, getattr(self._tails, name)(z, *given.shapes))
        return given.checked(xp.where(below, _ENDS[name][0], xp.where(z >= high, _ENDS[name][1], inside)))

    def _extremes(self, shapes: list[Array]) -> tuple[Any, Any]:
        """`ppf` of 0 and of 1."""
        low, high = self._support(*shapes)
        return low, high

    def _inverted(self, name: str, *operands: Array) -> Any:
        """A quantile that has no formula. SciPy searches for it, and here it is a constant."""
        import scipy.stats

        search = _quietly(getattr(getattr(scipy.stats, self.name), name))
        fixed = xp.broadcast_arrays(*map(stop_gradient, operands))
        return pure_callback(search, fixed[0], *fixed)

    @_quietly
    def _quantile(self, name: str, q: ArrayLike, args: Any, kwds: Any) -> Any:
        inverse = getattr(self._tails, name) or functools.partial(self._inverted, name)
        q, given = self._given(q, args, kwds)
        at_0, at_1 = self._extremes(given.shapes)[:: 1 if name == "ppf" else -1]
        inside = xp.where((q > 0) & (q < 1), inverse(q, *given.shapes), xp.nan)
        return given.restored(xp.where(q == 0, at_0, xp.where(q == 1, at_1, inside)))

    def ppf(self, q: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The inverse of `cdf`."""
        return self._quantile("ppf", q, args, kwds)

    def isf(self, q: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The inverse of `sf`."""
        return self._quantile("isf", q, args, kwds)

    def median(self, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`ppf(0.5)`."""
        return self.ppf(0.5, *args, **kwds)

    def interval(self, confidence: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> tuple[Array, Array]:
        """The range that has this probability, and equal tails on both sides."""
        (level,) = doubles(self.name, confidence)
        tail = (1 - required(level, ~((level < 0) | (level > 1)), "interval: confidence is not between 0 and 1")) / 2
        return self.ppf(tail, *args, **kwds), self.isf(tail, *args, **kwds)

    def support(self, *args: ArrayLike, **kwds: ArrayLike) -> tuple[Array, ...]:
        """The least and the greatest value."""
        given = self._given(0, args, kwds)[1]
        with np.errstate(all="ignore"):
            return tuple(map(given.restored, self._support(*given.shapes)))

    @_quietly
    def mean(self, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The expected value."""
        given = self._given(0, args, kwds)[1]
        return given.restored(self._mean(*given.shapes))

    @_quietly
    def var(self, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The variance."""
        if self._var is None:
            raise lacking(self.name, "var")
        given = self._given(0, args, kwds)[1]
        loc, square = (None if x is None else f(x) for f, x in ((xp.zeros_like, given.loc), (xp.square, given.scale)))
        return given._replace(loc=loc, scale=square).restored(self._var(*given.shapes))

    def std(self, *args: ArrayLike, **kwds: ArrayLike) -> Array:
        """The standard deviation."""
        return xp.sqrt(self.var(*args, **kwds))


class Continuous(Distribution):
    def _inverted(self, name: str, *operands: Array) -> Any:
        """It moves such that its tail keeps the probability."""
        quantile = custom_jvp(functools.partial(super()._inverted, name))
        tail, sign = (self._tails.cdf, 1) if name == "ppf" else (self._tails.sf, -1)

        @_quietly
        def moving(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
            z, shapes = quantile(*primals), primals[1:]
            gain = jvp(functools.partial(tail, z), shapes, tangents[1:])[1]
            return z, Array(times((tangents[0] - gain)._read(), (sign / product(self._density(z, *shapes)))._read()))

        quantile.defjvp(moving)
        return quantile(*operands)

    def pdf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability density."""
        return self._likelihood(False, x, args, kwds)

    def logpdf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(pdf(x))`, without underflow on the way.

        >>> print(pb.grad(lambda mu: pb.scipy.stats.norm.logpdf([1.0, 5.0], mu, scale=2).sum())(0.0))
        1.5
        """
        return self._likelihood(True, x, args, kwds)

    def cdf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability of a value up to `x`."""
        return self._tail("cdf", x, args, kwds)

    def sf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability of a value above `x`, accurate also where it is tiny."""
        return self._tail("sf", x, args, kwds)

    def logcdf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(cdf(x))`, accurate in both tails."""
        return self._tail("logcdf", x, args, kwds)

    def logsf(self, x: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(sf(x))`, accurate in both tails."""
        return self._tail("logsf", x, args, kwds)


class Discrete(Distribution):
    """Of integers. It has no `scale`."""

    _PLACEMENT = ("loc",)

    def _outside(self, z: Array, shapes: list[Array]) -> Any:
        return super()._outside(z, shapes) | (xp.floor(z) < z)

    def _cut(self, z: Array, low: Any) -> tuple[Array, Array]:
        return xp.floor(z), z < low

    def _extremes(self, shapes: list[Array]) -> tuple[Any, Any]:
        low, high = self._support(*shapes)
        return low - 1, high

    def pmf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability of `k`."""
        return self._likelihood(False, k, args, kwds)

    def logpmf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(pmf(k))`, without underflow on the way."""
        return self._likelihood(True, k, args, kwds)

    def cdf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability of a value up to `k`."""
        return self._tail("cdf", k, args, kwds)

    def sf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """The probability of a value above `k`, accurate also where it is tiny."""
        return self._tail("sf", k, args, kwds)

    def logcdf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(cdf(k))`, accurate in both tails."""
        return self._tail("logcdf", k, args, kwds)

    def logsf(self, k: ArrayLike, *args: ArrayLike, **kwds: ArrayLike) -> Any:
        """`log(sf(k))`, accurate in both tails."""
        return self._tail("logsf", k, args, kwds)


@dataclasses.dataclass(eq=False)
class Frozen:
    """A distribution with its parameters, which has the same methods without them."""

    dist: Distribution
    args: tuple[Any, ...]
    kwds: dict[str, Any]

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or attribute in self.__dataclass_fields__:  # as while it is being copied
            raise AttributeError(attribute)
        method = getattr(self.dist, attribute)
        if not callable(method):
            return method

        def with_parameters(*point: ArrayLike, **named: ArrayLike) -> Any:
            takes_point = attribute not in ("mean", "median", "std", "support", "var")
            if inspect.ismethod(method) and len(point) + len(named) != takes_point:
                cause = f"{attribute} of a frozen distribution takes {'one argument' if takes_point else 'none'}"
                raise error(TypeError, cause, "Its parameters were given when it was frozen.")
            return method(*point, *named.values(), *self.args, **self.kwds)

        return with_parameters
