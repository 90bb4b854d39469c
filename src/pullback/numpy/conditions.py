"""Checks on the values of arguments, which compiled code makes too."""

from __future__ import annotations

import math

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.numpy import reductions
from pullback.numpy.arguments import extremes
from pullback.numpy.logic import where
from pullback.primitives.checks import Refusal, require


def required(x: Array, holds: Array, cause: str, remedy: str = "", kind: type[Exception] = ValueError) -> Array:
    """Gives `x` back, but raises unless all of `holds` is true. If that is traced, code that uses the result raises."""
    fine = reductions.all(holds)._read()
    if (found := extremes(fine)) is None:
        return where(Array(require(fine, refusal=Refusal(kind, cause, remedy))[0]), x, math.nan)
    if not found:
        raise error(kind, cause, remedy)
    return x
