"""Checks arguments as SciPy does, and hands matrices to its routines one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.trace import thread
from pullback.core.types import Type, Value, is_float
from pullback.numpy.arguments import known
from pullback.numpy.conditions import required
from pullback.numpy.promotion import floating
from pullback.primitives.linalg import nan_of
from pullback.transforms.callbacks import call_for_result


def checked(who: str, a: ArrayLike, check_finite: bool) -> Array:
    """As floats. Under `errstate(linalg="nan")` a NaN is passed on."""
    x = floating(a, or_complex=True)[0]
    if not check_finite or thread.lenient:
        return Array(x)
    if isinstance(value := known(x), np.ndarray | np.generic) and np.isfinite(value).all():
        return Array(x)
    cause = f"{who}: an argument holds a NaN or an infinity"
    return required(Array(x), xp.isfinite(Array(x)), cause, "check_finite=False allows them.")


def matrix(who: str, a: ArrayLike, check_finite: bool) -> Array:
    """A single number counts as a matrix."""
    x = checked(who, a, check_finite)
    return x.reshape(1, 1) if x.shape in ((), (1,)) else x


def pair(who: str, given: Any, maker: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise error(TypeError, f"{who} takes a pair first", f"Write {who}({maker}(a), b).")
    return given[0], given[1]


def hermitian(a: Array, lower: bool, conjugate: bool = True) -> Array:
    """The whole matrix, from one of its triangles."""
    beyond = xp.tril(a, -1) if lower else xp.triu(a, 1)
    diagonal = xp.where(np.eye(a.shape[-1], dtype=bool), a.real if conjugate else a, 0)
    return beyond + diagonal + (beyond.conj() if conjugate else beyond).mT


@dataclass(frozen=True)
class _EachMatrix:
    """It is equal to another for the same routine, so that compiled code can share their calls."""

    routine: Callable[..., Sequence[Any]]
    types: tuple[Type, ...]
    options: tuple[Any, ...]

    def __call__(self, *batches: Any) -> list[Any]:
        results = [np.full(y.shape, nan_of(y.dtype) if is_float(y.dtype) else 0, y.dtype) for y in self.types]
        for at in np.ndindex(batches[0].shape[:-2]):
            operands = [x[at] for x in batches]
            if all(x.size and np.isfinite(x).all() for x in operands):
                with np.errstate(all="ignore"):
                    for result, y in zip(results, self.routine(*operands, *self.options), strict=True):
                        result[at] = y
        return results


def by_scipy(
    routine: Callable[..., Sequence[Any]], like: Sequence[Value], operands: Sequence[Value], *options: Any
) -> list[Value]:
    """`routine(*matrices, *options)` for each of a batch, when the program runs. It has no derivative.

    LAPACK may not return from a matrix that is not finite, so the results for one are NaN, or 0 if they are no floats.
    """
    types = tuple(Type(y.shape, y.dtype) for y in like)
    return call_for_result(_EachMatrix(routine, types, options), types, *operands)
