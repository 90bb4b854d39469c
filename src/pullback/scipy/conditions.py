"""Checks on the values of arguments, which compiled code makes too."""

from __future__ import annotations

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.primitives.checks import Refusal, require


def required(x: Array, holds: Array, cause: str, remedy: str = "") -> Array:
    """`x`, or a `ValueError` unless the condition `holds`. Compiled code makes the check if it uses the result."""
    (checked,) = require(holds._read(), refusal=Refusal(ValueError, cause, remedy))
    return xp.where(Array(checked), x, xp.nan)
