"""What the lower layers know of arrays whose length is settled only at run time. The `lengths` package has the rest.

Such a value has no `shape`, and asking for one raises. So no function can take a capacity for a length, and the few
that serve these arrays are marked with `any_length`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pullback.core.errors import error
from pullback.core.services import services
from pullback.core.trace import Tracer
from pullback.core.tracebacks import present
from pullback.core.types import Shape, Value

_F = TypeVar("_F", bound=Callable[..., Any])


class UnknownLengthError(TypeError):
    """A fixed shape is needed where there is none."""


def needs_fixed_shape(use: str = "this operation") -> Exception:
    return error(
        UnknownLengthError,
        f"{use} needs a fixed shape, but the array has a length that is known only at run time",
        "Reduce it first, assign it into an array of fixed shape, as in out[: v.size] = v, or keep the shape with "
        "pb.where(mask, x, other).",
    )


class Varying(Tracer):
    """A value with at least one length that is a traced integer."""

    __slots__ = ("lengths",)

    lengths: tuple[int | Value, ...]

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        raise needs_fixed_shape()

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    def known(self, use: str) -> Value:
        raise needs_fixed_shape(use)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(str(n) if type(n) is int else '?' for n in self.lengths)}]"


def any_length(function: _F) -> _F:
    """Where `function` meets an unknown length, its namesake in the `lengths` package gets the same arguments."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except UnknownLengthError:
            pass
        except Exception as failure:
            present(failure)
            raise
        return getattr(services().lengths(), function.__name__)(*args, **kwargs)

    return cast(_F, either)
