"""Tells whether a traced float stands for an int, on the path that the run has taken.

A variable that is an int on one path and a float on another is a float. That matters only to `np.vectorize` and its
kin, which take their dtype from the first result. So only while that result is traced do such floats have a flag.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array, to_array
from pullback.scripting.regions import current
from pullback.scripting.views import is_buffer, load


@contextlib.contextmanager
def watched() -> Iterator[None]:
    session = current().session
    outer, session.int_flags = session.int_flags, dict(session.int_flags or {})
    try:
        yield
    finally:
        session.int_flags = outer


def is_watched() -> bool:
    return current().session.int_flags is not None


def has_flag(x: Any) -> bool:
    return id(x) in (current().session.int_flags or ())


def is_int(x: Any) -> Any:
    """For a number: a bool, which may be traced."""
    if has_flag(x):
        return (current().session.int_flags or {})[id(x)][1]
    return to_array(load(x)).dtype.kind in "biu"


def flagged(x: Any, flag: Any) -> Any:
    flags = current().session.int_flags
    if flags is not None and flag is not False and isinstance(x, Array) and not is_buffer(x) and x.dtype.kind in "fc":
        flags[id(x)] = x, flag
    return x


def of_operator(name: str, result: Any, *operands: Any) -> Any:
    """Ints give an int, unless they are divided."""
    if name == "truediv" or not any(map(has_flag, operands)) or is_buffer(result):
        return result
    return flagged(result, xp.all(xp.stack([xp.asarray(is_int(x), np.bool_) for x in operands])))
