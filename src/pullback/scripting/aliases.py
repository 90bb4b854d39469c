"""Keeps arrays in step that may be one and the same, which only the run can tell.

After `u, v = v, u` in a loop, or `y = a if c else b`, the variable gets a handle of its own, with a *link* to each
array that it may be. A link has a traced flag that says whether it is, and a write to one side then passes to the
other. A link without a flag says only that the two may overlap: after a write to one side, the other may not be read.

Passing a write on costs the whole array. So a loop that never touches the other side leaves that until it has ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from pullback.core.array import Array
from pullback.core.errors import user_place
from pullback.core.types import Value
from pullback.primitives.elementwise import where
from pullback.scripting.regions import Mark, Region, current, mark, refusal

_COPY = "Take a .copy() where a loop or branch gives a variable a slice, or where a sparse matrix is made from one."


def link(a: Any, b: Any, same: Value | None) -> None:
    """It lasts as long as the current region, and both arrays."""
    for one, other in ((a, b), (b, a)):
        current().links.setdefault(id(one), {})[id(other)] = weakref.ref(one), weakref.ref(other), same


def links_of(array: Any) -> Iterator[tuple[Any, Value | None, Region | None]]:
    """Each other array, the flag, and the innermost loop that the link is older than."""
    loop = None
    for region in current().outwards():
        for one, other, same in list(region.links.get(id(array), {}).values()):
            if one() is array and other() is not None:
                yield other(), same, loop
        loop = loop or (region if region.repeated else None)


def require_readable(array: Any) -> None:
    if found := current().session.unreadable.get(id(array)):
        raise found.refusal()


def require_writable(array: Any) -> None:
    if not isinstance(array, Array):
        cause = "the function may write to a NumPy array from outside it, which compiled code holds as a constant"
        raise refusal(cause, "Pass that array as an argument, make it with pb.asarray, or write to a .copy().")
    if found := current().session.unwritable.get(id(array)):
        raise found.refusal()


def write(handle: Array, value: Value) -> None:
    require_readable(handle)
    require_writable(handle)
    handle._write(value)
    session = current().session
    session.note_change(handle)
    for other, same, loop in links_of(handle):
        require_writable(other)
        if same is None:
            cause = f"this array may share its memory with one that was written ({user_place()})"
            mark(session.unreadable, Mark(other, f"{cause}, which only the run can tell", _COPY))
        elif loop and loop.postponed is not None:
            loop.postponed.add(id(other))
        else:
            other._write(where(same, value, other._read()))
