"""Sends NumPy's and SciPy's functions to ours when they are called on an `Array`, so plain NumPy code differentiates.

A call for which we have no counterpart goes to NumPy with the values, which raises if that would drop a derivative.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback import ufunc_at
from pullback.core import aliases, tree
from pullback.core.array import Array
from pullback.core.devices import CUDA
from pullback.core.errors import error, is_host
from pullback.core.sparse import is_transformed
from pullback.core.trace import TapeTracer, thread, untaped
from pullback.core.types import DTYPES
from pullback.core.views import link_export
from pullback.counterparts import Function, counterpart, fits, is_foreign
from pullback.numpy.accumulations import running_logsumexp, running_max, running_min
from pullback.numpy.arguments import check_option
from pullback.transforms.tape.leaks import could_have_derivative

_PLAIN = frozenset([Array, float, int, complex])
_NUMPY = frozenset([np.ndarray, *(dtype.type for dtype in DTYPES)])
_CONVERSIONS = frozenset([np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays])
_JOINING = frozenset([np.concatenate, np.hstack, np.stack, np.vstack])
_BY_METHOD: dict[tuple[np.ufunc, str], Function] = {
    (np.add, "reduce"): xp.sum,
    (np.multiply, "reduce"): xp.prod,
    (np.maximum, "reduce"): xp.max,
    (np.minimum, "reduce"): xp.min,
    (np.logical_and, "reduce"): xp.all,
    (np.logical_or, "reduce"): xp.any,
    (np.logaddexp, "reduce"): xp.logsumexp,
    (np.add, "accumulate"): xp.cumsum,
    (np.multiply, "accumulate"): xp.cumprod,
    (np.maximum, "accumulate"): running_max,
    (np.minimum, "accumulate"): running_min,
    (np.logaddexp, "accumulate"): running_logsumexp,
}


def _by_numpy(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    taken, exports = [], []

    def value(x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(value, x))
        if not isinstance(x, Array):
            return x
        if x.device == CUDA:
            cause = f"pullback lacks NumPy's {name}, at least for these arguments, and NumPy cannot run on a GPU"
            raise error(TypeError, cause, 'Move the array with .to_device("cpu") first.')
        taken.append(x._read())
        use = f"NumPy's {name}, which pullback lacks at least for these arguments,"
        exports.append((x, Array(x._without_derivative(taken[-1], use)).numpy()))
        return exports[-1][1]

    result = function(*value(args), **{key: value(x) for key, x in kwargs.items()})
    for x, export in exports if type(result) is np.ndarray and result.base is not None else ():
        if np.may_share_memory(result, export):
            link_export(x, result)
    if thread.tapes and thread.scope and (result is None or could_have_derivative(result)):
        for x in taken:
            if type(x) is TapeTracer:
                thread.scope.note_conversion(x)
    return result


def _is_traced(x: Any) -> bool:
    return isinstance(x, Array) and is_transformed(x._read())


def _array_function(self: Array, function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not all(issubclass(kind, Array | np.ndarray) for kind in types):
        return NotImplemented
    if function in _CONVERSIONS and is_host(sys._getframe(1)) and not any(map(_is_traced, args)):
        # The caller goes on to write to the result or hand it to C, so it must be a NumPy array of its own.
        return function(*(np.array(x) if isinstance(x, Array) else x for x in args), **kwargs)
    if kwargs.get("casting") == "same_kind" and function in _JOINING:  # their default, which `row_stack` spells out
        kwargs = {key: x for key, x in kwargs.items() if key != "casting"}
    ours = counterpart(function)
    if ours is None or kwargs.get("out") is not None or not fits(ours, args, kwargs):
        return _by_numpy(function, function.__name__, args, kwargs)
    return ours(*args, **kwargs)


def _deliver(result: Array, out: Any, name: str, operator: bool) -> Any:
    """`out=`, through which NumPy also does the `+=` of its own arrays."""
    if isinstance(out, Array):
        if not np.can_cast(result.dtype, out.dtype, "same_kind"):
            raise error(TypeError, f"{name} gives {result.dtype}, which out= cannot hold in {out.dtype}")
        out[...] = result
    elif not is_transformed(result._read()):
        np.copyto(out, result.numpy())
    elif operator:  # NumPy's memory cannot hold a traced value, but the name on the left can
        return _deliver(result, xp.array(out), name, operator)
    else:
        raise error(TypeError, f"{name} cannot write a traced value to a NumPy array", "Assign the result to a name.")
    return out


@functools.cache
def _outer(function: Function) -> Function:
    return lambda a, b: function(xp.reshape(a, xp.shape(a) + (1,) * xp.ndim(b)) if xp.ndim(a) else a, b)


def _at(ufunc: np.ufunc, ours: Function | None, a: Any, key: Any, *operands: Any) -> Any:
    """`ufunc.at`. NumPy's ignores the read-only flag, so it is never given memory that anything else may hold."""
    name = f"{ufunc.__name__}.at"
    traced = [x for x in tree.flatten([a, key, operands])[0] if _is_traced(x)]
    if not isinstance(a, Array):
        if any(x.device != CUDA and (ufunc is np.add or is_transformed(untaped(x._read()))) for x in traced):
            remedy = "Start from a pullback array, such as pb.zeros(n) or pb.asarray(a)."
            raise error(TypeError, f"{name} cannot write a traced value to a NumPy array", remedy)
        return _by_numpy(ufunc.at, name, (a, key, *operands), {})
    is_plain = thread.staging is None and not traced
    if ours and (not is_plain or ufunc_at.is_scatter_add(ufunc, a, *operands)):
        return ufunc_at.store(a, ufunc_at.updated(ufunc, ours, a, key, *operands))
    if is_plain and a._link is None and not a._weak and type(a._value) is np.ndarray and a._expendable():
        return _by_numpy(ufunc.at, name, (a._value, key, *operands), {})

    def on_a_copy(target: Any, *rest: Any) -> Any:
        ufunc.at(result := np.array(target), *rest)
        return result

    return ufunc_at.store(a, Array(_by_numpy(on_a_copy, name, (a, key, *operands), {})))


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    ours = counterpart(ufunc)
    if ours and method == "__call__" and not kwargs and len(args) < 3:
        other = args[-1] if args[0] is self else args[0]
        if type(other) in _PLAIN or (type(other) in _NUMPY and other.dtype in DTYPES):
            return ours(*args)
    if any(hasattr(x, "__array_ufunc__") and not isinstance(x, Array | np.ndarray) for x in args):
        return NotImplemented
    if method == "at":
        return _at(ufunc, None if any(map(is_foreign, args)) else ours, *args)
    if method == "outer":
        ours = ours and _outer(ours)
    elif method != "__call__":
        ours = _BY_METHOD.get((ufunc, method))
        kwargs.setdefault("axis", 0)
    name, out = ufunc.__name__ + f".{method}" * (method != "__call__"), kwargs.get("out", ())
    options = {key: x for key, x in kwargs.items() if key != "out"}
    if ours is None or len(out) > 1 or not fits(ours, args, options):
        return _by_numpy(getattr(ufunc, method), name, args, kwargs)
    if not out:
        return ours(*args, **options)
    caller = sys._getframe(1)
    operator = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "BINARY_OP"
    result = ours(*args, **options)
    if operator and not isinstance(out[0], Array) and _is_traced(result):
        aliases.check_rebinding(out, caller)
    return _deliver(result, out[0], name, operator)


def _array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    check_option("api_version", api_version, None, "2021.12", "2022.12", "2023.12", "2024.12", xp.__array_api_version__)
    return sys.modules["pullback"]


PROTOCOLS = {f"_{member.__name__}__": member for member in (_array_function, _array_ufunc, _array_namespace)}
