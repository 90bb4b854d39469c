"""What convolution and pooling share: arguments with one entry per spatial axis, and an optional batch axis."""

from __future__ import annotations

from typing import Any

from pullback.core.errors import error
from pullback.core.types import Shape, Value
from pullback.numpy.arguments import integers
from pullback.primitives.windows import span


def per_axis(value: Any, rank: int, who: str, name: str, least: int = 1) -> Shape:
    """One integer for each spatial axis, from that many or from one for all."""
    numbers = integers(value, f"{who}: {name}")
    if len(numbers) not in (1, rank) or min(numbers) < least:
        remedy = f"Give an integer of at least {least}" + (f", or a tuple of {rank}." if rank > 1 else ".")
        raise error(ValueError, f"{who}: {name}={value!r} is not valid", remedy)
    return numbers * (rank // len(numbers))


def check_layout(who: str, x: Value, rank: int) -> None:
    if x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        axes = {1: "length", 2: "height, width", 3: "depth, height, width"}[rank]
        remedy = f"Give (batch, channels, {axes}) or (channels, {axes}), with no empty spatial axis."
        raise error(ValueError, f"{who}: the input has the shape {x.shape}", remedy)


def spare_lengths(who: str, lengths: Shape, padding: Shape, sizes: Shape, dilations: Shape) -> Shape:
    """How far a window can move along each axis. `padding` counts both ends."""
    padded = tuple(n + p for n, p in zip(lengths, padding, strict=True))
    spans = tuple(map(span, sizes, dilations))
    spare = tuple(n - k for n, k in zip(padded, spans, strict=True))
    if min(spare) < 0:
        cause = f"{who}: the kernel spans {spans}, but the padded input only {padded}"
        raise error(ValueError, cause, "Use a smaller kernel or more padding, and put the channels before the rest.")
    return spare
