"""Functions on trees: nested tuples, lists, dicts, dataclasses and modules. A module's leaves are its parameters."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core import tree as trees
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import is_complex, is_float
from pullback.numpy.conditions import required

__all__ = ["leaves", "map", "ravel"]


def leaves(tree: Any) -> list[Any]:
    """The leaves in the order that transforms use, in which a dict's keys are sorted. None is no leaf.

    >>> pb.tree.leaves({"b": (2.0, 3.0), "a": 1.0})
    [1.0, 2.0, 3.0]
    """
    return trees.flatten(tree)[0]


def _matched(structure: trees.Structure, other: Any) -> list[Any]:
    """By path, so that two modules match although each has buffers and a mode of its own."""
    found, theirs = trees.flatten(other)
    by_path, paths = dict(zip(theirs.paths(), found, strict=True)), structure.paths()
    for one, names, another in ((structure, paths, by_path), (theirs, list(by_path), set(paths))):
        for position, name in enumerate(names):
            if name not in another:
                cause = f"tree.map: only some of the trees have a leaf at {trees.path(one, position, 'tree')}"
                raise error(ValueError, cause, "Give trees with the same nesting.")
    return [by_path[name] for name in paths]


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """A tree like `tree`, with `f(leaf, ...)` for each leaf and those at the same place in the `rest`.

    A module in the result shares its buffers with the one in `tree`.

    >>> pb.tree.map(lambda p, g: p - 0.5 * g, {"a": 1.0, "b": [2.0]}, {"a": 4.0, "b": [2.0]})
    {'a': -1.0, 'b': [1.0]}
    """
    if not callable(f):
        raise error(TypeError, f"tree.map: expected a function, got {type(f).__name__}", "The order is (f, tree).")
    first, structure = trees.flatten(tree)
    others = [_matched(structure, other) for other in rest]
    return structure.unflatten([f(*group) for group in zip(first, *others, strict=True)])


@combines("tree")
def ravel(tree: Any) -> tuple[Array, Callable[[ArrayLike], Any]]:
    """All the elements as one vector, and a function from such a vector back to a tree of the same shapes and dtypes.

    Derivatives pass through both.

    >>> vector, unravel = pb.tree.ravel({"a": 1.0, "b": np.array([2.0, 3.0])})
    >>> print(vector, unravel(10 * vector)["b"])
    [1. 2. 3.] [20. 30.]
    """
    arrays, structure = trees.flatten_arrays(tree, "tree.ravel", "tree")
    types = [(x.shape, x.dtype) for x in arrays]
    ends = [0, *itertools.accumulate(x.size for x in arrays)]

    def unravel(vector: ArrayLike) -> Any:
        whole = xp.asarray(vector)
        if whole.shape != (ends[-1],):
            raise error(ValueError, f"tree.ravel: the tree has {ends[-1]} elements, but the vector is {whole.shape}")
        parts = (whole[start:stop] for start, stop in itertools.pairwise(ends))
        return structure.unflatten(
            (part if is_complex(dtype) else part.real).reshape(shape).astype(dtype)
            for part, (shape, dtype) in zip(parts, types, strict=True)
        )

    vector = xp.concatenate([x.ravel() for x in arrays]) if arrays else xp.zeros(0)
    for x in arrays:
        if is_float(vector.dtype) and x.dtype.kind in "iu" and x.dtype.itemsize == 8:
            cause = "tree.ravel: an integer is too large: from 2**53 on, a vector of floats may round it"
            vector = required(vector, abs(x.astype(float)) < 2.0**53, cause, "Keep it out of the tree.")
    return vector, unravel
