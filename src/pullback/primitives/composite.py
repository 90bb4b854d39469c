"""Primitives that are computed as a composition of others, but have better derivative rules than it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.primitive import Params, Primitive
from pullback.core.trace import thread
from pullback.core.types import Value


class Composite(Primitive):
    expand: Callable[..., Value]
    """`expand(*values, **params)`: the composition, which eager code runs and the compiler puts in its place."""

    def eagerly(self, args: Sequence[Value], params: Params) -> Any:
        staging, thread.staging = thread.staging, None  # when constants are folded, the steps must not be recorded
        try:
            return self.expand(*args, **params)
        finally:
            thread.staging = staging
