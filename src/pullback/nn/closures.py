"""What a function among a module's attributes holds on to.

`lambda x: self.layer(x)` or `pb.grad(self.energy)` must use the copy of the module that a transform rebuilds.
If it went on using the original, the derivatives by its parameters would silently be zero.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from pullback.jitted.function import Jitted


def uncompiled(x: Any) -> Any:
    """A rebuilt function lives for one call, which would not repay compiling it."""
    return uncompiled(x.__wrapped__) if isinstance(x, Jitted) else x  # type: ignore[attr-defined]


def contents(x: Any) -> tuple[Any, Sequence[Any]]:
    """What `x` is, apart from the objects that it holds; and those."""
    if type(x) is MethodType:
        return x.__func__, [x.__self__]
    if type(x) is functools.partial:
        return (type(x), *x.keywords), [x.func, x.args, *x.keywords.values()]
    if type(x) is FunctionType:
        with suppress(ValueError):  # from a name that has no value yet
            held = [x.__defaults__, x.__kwdefaults__, vars(x).get("__wrapped__")]
            return (x.__code__, id(x.__globals__)), [*held, *(cell.cell_contents for cell in x.__closure__ or ())]
    if type(x) is dict:
        return tuple(x), list(x.values())
    return type(x), x if type(x) in (list, tuple) else ()


def holding(x: Any, held: Sequence[Any]) -> Any:
    """A copy of `x` with other `contents`."""
    if type(x) is MethodType:
        return MethodType(x.__func__, *held)
    if type(x) is functools.partial:
        return functools.partial(held[0], *held[1], **dict(zip(x.keywords, held[2:], strict=True)))
    if type(x) is FunctionType:
        twin = FunctionType(x.__code__, x.__globals__, x.__name__, held[0], tuple(map(CellType, held[3:])))
        twin.__kwdefaults__, vars(twin)["__wrapped__"] = held[1:3]
        return twin
    return dict(zip(x, held, strict=True)) if type(x) is dict else type(x)(held)
