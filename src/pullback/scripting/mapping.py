"""`vectorize` and `apply_along_axis`, which call the user's function on each element or line."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import to_array
from pullback.core.errors import error
from pullback.numpy.applying import call_vectorized, core_axes, vectorize
from pullback.scripting import algorithms, library, prelude, views, widening
from pullback.scripting.checks import raise_unless
from pullback.scripting.numbers import is_numeric
from pullback.scripting.recursion import run
from pullback.scripting.regions import Region


def _mapped(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(function, np.vectorize | vectorize):
        if function.signature or function.excluded or len(function.otypes or "") > 1:
            settings = function.otypes, tuple(function.excluded), function.signature
            return library.plain_call(call_vectorized, function.pyfunc, *settings, *args, **kwargs)
        return run(algorithms.elementwise, function.pyfunc, function.otypes and function.otypes[0], args, kwargs)
    arrays, dtype = [library.call(np.asarray, x) for x in args], None
    if function._frozen:  # it was given signatures, of which the first that fits is taken
        dtypes = [views.load(x).dtype for x in arrays]
        fitting = [types for types in function.types if all(map(np.can_cast, dtypes, types))]
        if not fitting:
            raise error(TypeError, f"{function.__name__} has no signature for the dtypes of its arguments")
        arrays, dtype = (
            [library.call(np.asarray, x, t) for x, t in zip(arrays, fitting[0], strict=False)],
            fitting[0][-1],
        )
    return run(algorithms.elementwise, function.__wrapped__, dtype, arrays, kwargs)


def _typed_by_first(who: str, remedy: str, whole: Callable[[], Any], first: Callable[[], Any]) -> Any:
    """NumPy gives all the results the dtype of the first, which cuts off their fractions if that is an int."""
    with widening.watched(), Region():
        parts = parts if type(parts := first()) is tuple and who == "np.vectorize" else (parts,)
        kinds = [(views.load(x), widening.is_int(x)) if is_numeric(x) else (x, False) for x in parts]

    def typed(result: Any, example: Any, is_int: Any) -> Any:
        if is_int is True:
            return library.plain_call(xp.astype, result, to_array(example).dtype)
        if is_int is not False:
            cause = f"script: the first result of {who} is an int, so NumPy would cut the fractions off the others"
            values = to_array(views.load(result))
            is_whole = xp.all(xp.trunc(values.real) == values)
            raise_unless((~is_int | is_whole)._read(), error(ValueError, cause, remedy))
        return result

    results = whole()
    if len(kinds) == 1:
        return typed(results, *kinds[0])
    return tuple(typed(x, *kind) for x, kind in zip(results, kinds, strict=True))


def vectorized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What NumPy's, Numba's or our `vectorize` has made."""
    whole = functools.partial(_mapped, function, *args, **kwargs)
    if not isinstance(function, np.vectorize) or function.otypes is not None:
        return whole()
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    arrays = {key: library.call(np.asarray, x) for key, x in given.items() if key not in function.excluded}
    cores = core_axes(function.signature)[0] if function.signature else [[]] * len(arrays)
    outer = {key: views.load(arrays[key]).shape[: -len(core) or None] for key, core in zip(arrays, cores, strict=False)}
    is_empty = any(type(n) is int and not n for shape in outer.values() for n in shape)
    if len(cores) != len(arrays) or not arrays or is_empty:
        return whole()

    def first() -> Any:
        own = given | {key: views.getitem(x, (0,) * len(outer[key])) for key, x in arrays.items()}
        return run(
            prelude.apply, function.pyfunc, *(own[n] for n in range(len(args))), **{key: own[key] for key in kwargs}
        )

    return _typed_by_first("np.vectorize", "Pass otypes=[float], or otypes=[int] to cut them off.", whole, first)


def along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    lines = library.call(np.moveaxis, library.call(np.asarray, arr), axis, -1)
    whole = lambda: run(algorithms.apply_along_axis, func1d, axis, arr, *args, **kwargs)
    first = lambda: run(
        prelude.apply, func1d, views.getitem(lines, (0,) * (views.load(lines).ndim - 1)), *args, **kwargs
    )
    return _typed_by_first("np.apply_along_axis", "Have the function return floats, as in 0.0.", whole, first)
