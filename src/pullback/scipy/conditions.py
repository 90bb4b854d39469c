"""Checks on the values of arguments, which compiled code makes too."""

from __future__ import annotations

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy.arguments import extremes
from pullback.primitives.checks import Refusal, require


def required(x: Array, holds: Array, cause: str, remedy: str = "", kind: type[Exception] = ValueError) -> Array:
    """Gives `x` back, but raises unless all of `holds` is true. If that is traced, code that uses the result raises."""
    fine = xp.all(holds)._read()
    if (found := extremes(fine)) is None:
        return xp.where(Array(require(fine, refusal=Refusal(kind, cause, remedy))[0]), x, xp.nan)
    if not found:
        raise error(kind, cause, remedy)
    return x
