"""Holds those leaves of a call static whose values a script needs, where `jit` has failed to trace them."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Collection, Hashable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.alike import Setting
from pullback.core.sparse import SciPyMatrix

_SETTINGS = (str, enum.Enum, type, np.dtype, np.ufunc, FunctionType, BuiltinFunctionType)
_MOST_TRIALS = 8  # numbers, for each of which it is found out whether it can be traced after all


class TakesSettings:
    """A function that needs no `static_argnums`. Nor does a transform of it."""


def takes_settings(function: Any) -> bool:
    return isinstance(inspect.unwrap(function, stop=lambda f: isinstance(f, TakesSettings)), TakesSettings)


class HeldMatrix(Setting):
    """One of SciPy's sparse matrices as a constant, which keeps its class and is compared by its contents."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, entries = matrix.copy(), matrix.tocoo()
        contents = (x.tobytes() for x in (entries.data, *entries.coords))
        self._key = type(matrix), matrix.shape, matrix.dtype, *contents

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldMatrix) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _static(x: Any) -> Any:
    return HeldMatrix(x) if isinstance(x, SciPyMatrix) else x


class Split:
    """A call as leaves. `kind` is the same for calls in which the same ones must be static."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> None:
        """The arguments at the positions and names in `static` are so in any case."""
        named = {n: x for n, x in enumerate(args) if n in static or n - len(args) in static}
        self._named = (*named.items(), *((name, x) for name, x in kwargs.items() if name in static))
        rest = (
            tuple(None if n in named else x for n, x in enumerate(args)),
            {name: None if name in static else x for name, x in kwargs.items()},
        )
        self._leaves, self._structure = tree.flatten(rest)
        self._details = tree.details(rest)
        self.kind: Hashable = self._structure, *map(type, self._leaves)

    def _positions(self, *kinds: type) -> frozenset[int]:
        return frozenset(n for n, x in enumerate(self._leaves) if isinstance(x, kinds))

    def flat(self, held: frozenset[int]) -> tuple[Any, ...]:
        """The arguments of `joined(function)`, of which the first is static."""
        values = tuple((n, _static(self._leaves[n])) for n in sorted(held))
        traced = [None if n in held else x for n, x in enumerate(self._leaves)]
        return (self._structure, self._details, self._named, values), *traced

    def search(self, failure_of: Callable[[tuple[Any, ...]], Exception | None], failure: Exception) -> frozenset[int]:
        """The fewest leaves to hold. If none help, it raises the error that remains when all are known."""
        settings, ints = self._positions(*_SETTINGS), self._positions(int, np.integer)
        floats = self._positions(float, np.floating)
        simple = settings | ints | floats
        trials = settings, settings | ints, simple, simple | self._positions(SciPyMatrix)
        for held in filter(None, dict.fromkeys(trials)):
            if not (remaining := failure_of(self.flat(held))):
                break
            failure = remaining
        else:
            raise failure
        for position in [*sorted(held & floats), *sorted(held & ints)][:_MOST_TRIALS]:
            if held - {position} and not failure_of(self.flat(held - {position})):
                held -= {position}
        return held


def joined(function: Callable[..., Any]) -> Callable[..., Any]:
    def whole(static: tuple[Any, ...], *traced: Any) -> Any:
        structure, _, named, values = static
        held, given = {n: x.matrix if isinstance(x, HeldMatrix) else x for n, x in values}, dict(named)
        args, kwargs = structure.unflatten([held.get(n, x) for n, x in enumerate(traced)])
        args = [given.get(n, x) for n, x in enumerate(args)]
        return function(*args, **{name: given.get(name, x) for name, x in kwargs.items()})

    whole.__name__ = getattr(function, "__name__", type(function).__name__)
    return whole
