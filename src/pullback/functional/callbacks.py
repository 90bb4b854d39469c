"""`pure_callback` and `debug_print`: Python, called from a running program on users' nested arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pullback.core import tree
from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import Place, error, user_place
from pullback.core.types import Type, Value, is_float
from pullback.functional.control import require_functions
from pullback.transforms.callbacks import call_for_effect, call_for_result


class _Arguments(NamedTuple):
    """A call's arguments, less our arrays."""

    structure: tree.Structure
    leaves: tuple[Any, ...]  # None in place of each array

    @staticmethod
    def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[_Arguments, list[Value]]:
        leaves, structure = tree.flatten((args, kwargs))
        leaves = [to_array(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biufc" else x for x in leaves]
        others = tuple(None if isinstance(x, Array) else x for x in leaves)
        return _Arguments(structure, others), [x._read() for x in leaves if isinstance(x, Array)]

    def call(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        given = iter(values)
        args, kwargs = self.structure.unflatten([next(given) if x is None else x for x in self.leaves])
        return function(*args, **kwargs)


def _type_like(like: Any, name: str) -> Type:
    if not is_array_like(like):
        remedy = "Give an array of the result's shape and dtype, such as pb.zeros(3)."
        raise error(TypeError, f"pure_callback: {name} is a {type(like).__name__}", remedy)
    array = to_array(like)
    return Type(array.shape, array.dtype)


def _checked(result: Any, nesting: tree.Structure, types: Sequence[Type], place: Place) -> list[Any]:
    remedy = "Make `like` match what the function returns."
    try:
        leaves = nesting.flatten_up_to(result)
    except ValueError:
        nestings = f"{tree.outline(tree.flatten(result)[1])}, but like is {tree.outline(nesting)}"
        raise error(TypeError, f"pure_callback: the function returns {nestings}", remedy, place) from None
    arrays = []
    for position, (leaf, wanted) in enumerate(zip(leaves, types, strict=True)):
        y = np.asarray(leaf)
        fits = np.can_cast(y.dtype, wanted.dtype, "same_kind") or (y.dtype.kind == "f" and is_float(wanted.dtype))
        if y.shape != wanted.shape or not fits:
            found = f"a {type(leaf).__name__}" if y.dtype.kind in "OSU" else Type(y.shape, y.dtype)
            cause = f"pure_callback: {tree.path(nesting, position, 'result')} is {found}, but like has {wanted}"
            raise error(TypeError, cause, remedy, place)
        arrays.append(y.astype(wanted.dtype, copy=False))
        if not is_float(wanted.dtype) and y.dtype != wanted.dtype and not np.array_equal(y, arrays[-1]):
            cause = f"pure_callback: {tree.path(nesting, position, 'result')} does not fit in {wanted.dtype}"
            raise error(OverflowError, cause, "Give `like` a wider dtype.", place)
    return arrays


def pure_callback(f: Callable[..., Any], like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `f(*args, **kwargs)` on NumPy arrays when the program runs, so that compiled code can use any library.

    `like` has the nesting, shapes and dtypes of the result. `f` must have no effects, since a call may be dropped,
    shared or repeated. Under `vmap` it is called for each lane. It has no derivative, until a custom rule gives it one.

    >>> import math
    >>> cube_root = pb.jit(lambda x: pb.pure_callback(math.cbrt, x, x))  # the result is like x
    >>> print(f"{cube_root(8.0):.1f}")
    2.0
    """
    require_functions("pure_callback", "The order is (f, like, *args).", f)
    likes, nesting = tree.flatten(like)
    types = [_type_like(x, tree.path(nesting, position, "like")) for position, x in enumerate(likes)]
    if not types:
        raise error(TypeError, "pure_callback: like holds no array", "To print a value, use pb.debug_print.")
    (arguments, values), place = _Arguments.split(args, kwargs), user_place()

    def on_numpy(*given: Any) -> list[Any]:
        return _checked(arguments.call(f, given), nesting, types, place)

    return nesting.unflatten(map(Array, call_for_result(on_numpy, types, *values)))


@dataclass(frozen=True)
class _Printer:
    format: str
    arguments: _Arguments

    def __call__(self, *values: Any) -> None:
        print(self.arguments.call(self.format.format, values), flush=True)


def debug_print(format: str, /, *args: Any, **kwargs: Any) -> None:
    """Prints `format.format(*args, **kwargs)` each time that the program gets here, with the values of that moment.

    It works in compiled code, in loops and in branches, and in each live lane of `vmap`. A backward pass repeats none.

    >>> @pb.jit
    ... def double(x):
    ...     pb.debug_print("x is {:.1f}", x)
    ...     return 2 * x
    >>> y = double(1.5)
    x is 1.5
    """
    if not isinstance(format, str):
        cause = f"debug_print: the format is a {type(format).__name__}"
        raise error(TypeError, cause, 'Write pb.debug_print("x = {}", x).')
    if format and len(args) + len(kwargs) > format.count("{"):
        cause = f"debug_print: {format!r} has too few places for its values, so some would not show"
        raise error(ValueError, cause, 'Put a {} in it for each, as in pb.debug_print("x = {}", x).')
    arguments, values = _Arguments.split(args, kwargs)
    call_for_effect(_Printer(format, arguments), *values)
