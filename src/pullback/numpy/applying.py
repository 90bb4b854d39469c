"""Calls a user's function on the pieces, lines or elements of arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.devices import CUDA
from pullback.core.errors import error
from pullback.core.mixing import combines, refuse_mixing
from pullback.core.trace import thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import BOOL, Shape
from pullback.functional.vmap import vmap
from pullback.numpy.arguments import broadcast_shapes, is_sequence, is_traced, to_axis, to_dtype
from pullback.numpy.conversion import asarray, read
from pullback.numpy.creation import zeros_like
from pullback.numpy.joining import stack
from pullback.numpy.shapes import broadcast_to, moveaxis, reshape

Function = Callable[..., Any]

_AXES = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = rf"{_AXES}(?:,{_AXES})*->{_AXES}(?:,{_AXES})*"


@combines("x", "condlist")
def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """In the dtype of `x`, each function of the elements where its condition holds, or each constant there.

    A later condition overrides an earlier one. One more function serves where none holds; without it, that is 0.
    """
    x = asarray(x)
    is_single = not is_sequence(condlist) or (x.ndim > 0 and len(condlist) > 0 and not is_sequence(condlist[0]))
    conditions = [asarray(condition, BOOL) for condition in ([condlist] if is_single else condlist)]
    if len(funclist) - len(conditions) not in (0, 1) or not conditions:
        cause = f"piecewise got {len(conditions)} conditions and {len(funclist)} functions"
        raise error(ValueError, cause, "Give a function for each condition, and perhaps one for the rest.")
    result = zeros_like(x)
    for condition, piece in zip([*conditions, ~stack(conditions).any(0)], funclist, strict=False):
        if not callable(piece):
            result[condition] = piece
        elif is_traced((chosen := x[condition]).size) or chosen.size:
            result[condition] = piece(chosen, *args, **kw)
    return result


def _mapped(function: Callable[..., list[Array]], arrays: Sequence[Array], outer: Shape) -> list[Array]:
    """Over the leading axes `outer`. Known values go one call at a time, so that the function may branch on them."""
    count = math.prod(outer)
    rows = [reshape(x, (count, *read(x).shape[len(outer) :])) for x in arrays]
    if thread.staging or not count or any(map(is_traced, rows)):
        results = vmap(function)(*rows)
    else:
        calls = [function(*(x[number].copy() for x in rows)) for number in range(count)]
        results = [stack(each) for each in zip(*calls, strict=True)]
    return [reshape(y, outer + y.shape[1:], copy=True) for y in results]


@user_facing
def apply_along_axis(func1d: Function, axis: SupportsIndex, arr: ArrayLike, *args: Any, **kwargs: Any) -> Array:
    """`func1d(line, *args, **kwargs)` for each line along the axis, whose place the axes of its result take.

    Under `jit` and `vmap` it is a `vmap` of the function. Elsewhere it is a loop, and `vmap` is far quicker.
    """
    x = asarray(arr)
    number, lines = to_axis(axis, x.ndim), moveaxis(x, axis, -1)
    (result,) = _mapped(lambda line: [asarray(func1d(line, *args, **kwargs))], [lines], read(lines).shape[:-1])
    made = range(x.ndim - 1, result.ndim)
    return moveaxis(result, made, range(number, number + len(made))).copy()


def core_axes(signature: str) -> list[list[list[str]]]:
    """The names of the axes of each argument, and those of each result."""
    if not re.fullmatch(_SIGNATURE, text := "".join(signature.split())):
        raise error(ValueError, f"vectorize: {signature!r} is not a signature", 'Write one such as "(m,n),(n)->(m)".')
    return [[re.findall(r"\w+", axes) for axes in re.findall(_AXES, side)] for side in text.split("->")]


def _outer_shape(x: Array, core: list[str], lengths: dict[str, int], is_result: bool = False) -> Shape:
    """That of the axes before the `core` ones, whose lengths must agree with those noted so far."""
    shape, start = read(x).shape, x.ndim - len(core)
    fits = start >= 0 and all(lengths.setdefault(name, n) == n for name, n in zip(core, shape[start:], strict=True))
    if not fits or (is_result and start):
        cause = f"vectorize: {'a result' if is_result else 'an argument'} of shape {shape} does not fit its axes"
        raise error(ValueError, f"{cause} ({','.join(core)})", "Name the axes of one call's arrays in signature=.")
    return tuple(shape[:start])


def _is_short_integer(x: Array) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize < 8


class vectorize:
    """Makes a function of numbers, or of the axes that `signature` names, broadcast over its arguments.

    Those in `excluded`, by position or name, are passed whole, and single integers have 64 bits. Without `otypes`, the
    results have the dtype that holds them all. Under `jit` and `vmap` it is a `vmap` of the function. Elsewhere it is a
    loop, and `vmap` is far quicker.
    """

    def __init__(
        self,
        pyfunc: Function | None = None,
        otypes: Any = None,
        doc: str | None = None,
        excluded: Collection[int | str] | None = None,
        cache: bool = False,
        signature: str | None = None,
    ) -> None:
        if pyfunc is not None and not callable(pyfunc):
            raise error(TypeError, f"vectorize needs a function, not a {type(pyfunc).__name__}")
        self.pyfunc, self.excluded, self.signature = pyfunc, frozenset(excluded or ()), signature
        self.otypes = None if otypes is None else tuple(map(to_dtype, otypes))
        self.__doc__ = doc or (pyfunc.__doc__ if pyfunc else None)
        self.__name__ = getattr(pyfunc, "__name__", "vectorize")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.pyfunc is None:  # it decorates a function
            return vectorize(args[0], self.otypes, self.__doc__, self.excluded, signature=self.signature)
        return call_vectorized(self.pyfunc, self.otypes, self.excluded, self.signature, *args, **kwargs)


def call_vectorized(
    function: Function, otypes: Any, excluded: Collection[Any], signature: str | None, /, *args: Any, **kwargs: Any
) -> Any:
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    mapped = {key: x for key, x in given.items() if key not in excluded}
    refuse_mixing(*mapped.values())
    on_gpu = any(isinstance(x, Array) and x.device == CUDA for x in mapped.values())
    arrays = {key: asarray(x, device=CUDA if on_gpu else None) for key, x in mapped.items()}
    if not arrays:
        return function(*args, **kwargs)
    if not signature:  # NumPy passes Python's integers, which do not wrap around as the pixels of an image would
        arrays = {key: x.astype(np.int64) if _is_short_integer(x) else x for key, x in arrays.items()}
    cores, result_cores = core_axes(signature) if signature else [[[]] * len(arrays), []]
    if len(cores) != len(arrays):
        raise error(TypeError, f"vectorize: the signature {signature!r} does not fit {len(arrays)} arguments")
    lengths: dict[str, int] = {}
    shapes = [_outer_shape(x, core, lengths) for x, core in zip(arrays.values(), cores, strict=True)]
    outer = broadcast_shapes("vectorize", *shapes)

    def once(*own: Array) -> list[Array]:
        values = given | dict(zip(arrays, own, strict=True))
        result = function(*(values[n] for n in range(len(args))), **{key: values[key] for key in kwargs})
        results = list(map(asarray, result if isinstance(result, tuple) else [result]))
        if any(len(each) != len(results) for each in (otypes, result_cores) if each):
            raise error(ValueError, f"vectorize: {len(results)} results do not fit otypes= or signature=")
        for y, core in zip(results, result_cores or [[]] * len(results), strict=True):
            _outer_shape(y, core, lengths, is_result=True)
        return [y.astype(np.dtype(dtype)) for y, dtype in zip(results, otypes, strict=True)] if otypes else results

    spread = [broadcast_to(x, outer + x.shape[len(shape) :]) for x, shape in zip(arrays.values(), shapes, strict=True)]
    results = _mapped(once, spread, outer)
    return results[0] if len(results) == 1 else tuple(results)
