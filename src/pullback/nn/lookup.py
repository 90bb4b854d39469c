"""Indices that name a class or a row: `embedding` and `one_hot`."""

from __future__ import annotations

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.mixing import combines
from pullback.core.types import INDEX
from pullback.numpy.arguments import check_ndim, extremes, integer
from pullback.primitives.indexing import check_index


def checked_labels(who: str, labels: Array, count: int) -> Array:
    """As int64. They must lie in `range(count)`: unlike an index, a negative one does not count from the end."""
    if labels.dtype.kind not in "iu":
        raise error(TypeError, f"{who}: expected integers, got {labels.dtype}", "Cast them with .astype(pb.int64).")
    value = extremes(labels._read())
    if value is not None and (outside := (value < 0) | (value >= count)).any():
        raise error(IndexError, f"{who}: {value[outside][0]} is out of range", f"Use 0 to {count - 1}.")
    labels = xp.astype(labels, INDEX)
    return Array(check_index(xp.where(labels < 0, labels - count, labels)._read(), size=count, place=user_place()))


@combines("input", "weight")
def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that the integers in `input` name. Row `padding_idx` gets no gradient."""
    table = xp.asarray(weight)
    check_ndim("the weight of embedding", table, 2, 2)
    indices = checked_labels("embedding", xp.asarray(input), len(table))
    rows = table[indices]
    if padding_idx is None:
        return rows
    if not -len(table) <= padding_idx < len(table):
        raise error(IndexError, f"embedding: padding_idx={padding_idx} is out of range for {len(table)} rows")
    return xp.where(indices[..., None] == padding_idx % len(table), rows.detach(), rows)


@combines("tensor")
def one_hot(tensor: ArrayLike, num_classes: int = -1) -> Array:
    """The labels with a new last axis, of int64, that is 1 at each label and 0 elsewhere.

    By default there is one class more than the largest label, which compiled code cannot know in advance.
    """
    labels, classes = xp.asarray(tensor), integer(num_classes, "one_hot: num_classes")
    if classes == -1:
        found = extremes(labels._read())
        if found is None or not found.size:
            raise error(ValueError, "one_hot: traced or empty labels do not tell the classes", "Give num_classes.")
        classes = int(found.max()) + 1
    return xp.astype(checked_labels("one_hot", labels, classes)[..., None] == xp.arange(classes), INDEX)
