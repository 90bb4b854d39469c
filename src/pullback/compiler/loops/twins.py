"""Whether two pieces of the loop IR are the same but for which buffers and axes they use, as repeated layers are."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from pullback.compiler.ir import Access, Axis, Buffer, Expr, Statement


@functools.cache
def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "place"]


def _parts(node: Axis | Buffer | Expr) -> tuple[Any, ...]:
    """All that decides its code. A check has a twin only if it reports the very same failure."""
    if isinstance(node, Axis):
        return (node.extent,)
    if isinstance(node, Buffer):
        return node.shape, node.dtype, node.role == "stack", node.value, node.dropped, node.width
    return node.op, node.args, node.dtype, node.detail if node.op in ("constant", "index", "load", "require") else None


def are_twins(first: object, second: object) -> bool:
    """Each is a statement, buffer or axis, or nested lists of them. The user's lines do not count."""
    partners: dict[object, object] = {}
    taken: set[object] = set()
    pending: list[tuple[Any, Any]] = [(first, second)]
    while pending:
        a, b = pending.pop()
        if type(a) is not type(b):
            return False
        if isinstance(a, (list, tuple)):
            if len(a) != len(b):
                return False
            pending += zip(a, b, strict=True)
        elif isinstance(a, (Axis, Buffer, Expr)):
            if a not in partners and b not in taken:
                partners[a] = b
                taken.add(b)
                pending += zip(_parts(a), _parts(b), strict=True)
            elif partners.get(a) is not b:
                return False
        elif isinstance(a, (Access, Statement)):
            kind: type = type(a)
            pending += [(getattr(a, name), getattr(b, name)) for name in _fields(kind)]
        elif a is not b and (a.tobytes() != b.tobytes() if isinstance(a, (np.ndarray, np.generic)) else a != b):
            return False
    return True
