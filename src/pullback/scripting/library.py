"""Calls NumPy, SciPy and pullback from a script.

They are given plain arrays in handles of their own. What they write to those is passed on to the script's arrays.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.core.sparse import PatternedMatrix
from pullback.core.trace import Scope
from pullback.core.types import Value
from pullback.counterparts import counterpart, fits, scipy_counterpart
from pullback.functional.callbacks import pure_callback
from pullback.numpy import coordinates
from pullback.scipy import adoption
from pullback.scripting import aliases, lists, matrices, prelude, rearranging, stored, views
from pullback.scripting.absent import present
from pullback.scripting.forms import assembled, holder_of, parts_of
from pullback.scripting.iteration import Generator, Items
from pullback.scripting.known import known
from pullback.scripting.numbers import is_numeric, note_magnitude
from pullback.scripting.operators import is_changeable
from pullback.scripting.recursion import run
from pullback.scripting.regions import Region, current, note_birth, refusal
from pullback.scripting.source import is_users, users_method
from pullback.scripting.views import View, is_buffer, load

# These cost nothing until their elements are used, as long as they are ours.
_CREATORS = frozenset(
    getattr(np, name)
    for name in ["zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "full_like", "eye", "tri"]
)
_CONVERSIONS = frozenset([np.array, np.asarray, np.asanyarray, np.copy, np.ascontiguousarray])
_JOINING = frozenset([np.stack, np.vstack, np.hstack, np.column_stack, np.concatenate])
_FIRST_PARAMETERS = ("a", "array", "ary", "m", "v", "x")  # what the functions that may return a view call their array
_OF_EVENTS = ("terminal", "direction")  # the attributes that `solve_ivp` reads from a function
_PRODUCTS = frozenset(["matmul", "dot", "copy"])  # whose results are laid out by rows whatever their operands are


class _Given:
    """The arguments of one call."""

    def __init__(self) -> None:
        self.lent: dict[int, tuple[Any, Array, Value]] = {}  # by the new handle's id: its source, itself, its value
        self.sources: list[Any] = []
        self._stamp = Scope().stamp

    def loaded(self, x: Any) -> Any:
        x = present(x)
        stored.require_readable(x)
        note_magnitude(x)  # which `int` may take out of an array again
        if isinstance(x, Array) and not x.ndim and not is_changeable(x):
            return load(x)
        if isinstance(x, views.ARRAYS):
            self.sources.append(x)
            if isinstance(twin := load(x), Array):
                self.lent[id(twin)] = x, twin, twin._read()
            return twin
        if isinstance(x, Items) and not x.is_iterator:
            return x.at(xp.arange(x.count))
        if isinstance(x, Items | Generator):
            return self.loaded(run(prelude.collected, x))
        if lists.is_packed(x):
            return lists.as_array(x)
        if is_numbas_dtype(x):
            return np.dtype(x.name)
        if is_users_callable(x):
            return _callback(x)
        is_tree = isinstance(x, tuple | list | dict) or dataclasses.is_dataclass(type(x))
        if is_tree and (parts := parts_of(x)) is not None:
            return assembled(type(x), tuple(parts), list(map(self.loaded, parts.values())))
        return slice(*map(self.loaded, (x.start, x.stop, x.step))) if type(x) is slice else x

    def pass_on_writes(self) -> None:
        for source, twin, value in self.lent.values():
            if twin._read() is not value:
                views.overwrite(source, twin)

    def adopted(self, x: Any) -> Any:
        """A result, as the script holds it."""
        if isinstance(x, Array):
            if id(x) in self.lent:
                return self.lent[id(x)][0]
            if x._born < self._stamp or x._get("_variable"):
                return x
        if isinstance(x, Array | np.ndarray):
            made, is_view = views.fresh(x), x._view if isinstance(x, Array) else not x.flags.writeable
            for source in self.sources if is_view else ():
                rearranging.perhaps_shared(made, source)
            return made
        if (parts := parts_of(x)) is not None:
            made = assembled(type(x), tuple(parts), list(map(self.adopted, parts.values())))
            if not isinstance(made, tuple):
                note_birth(holder_of(made))
            return made
        return note_birth(x) if isinstance(x, Iterator | dict | set) else x


def is_numbas_dtype(x: Any) -> bool:
    return type(x).__module__ == "numba.core.types.scalars"


def is_users_callable(x: Any) -> bool:
    inner = x.func if isinstance(x, functools.partial) else x.__func__ if isinstance(x, MethodType) else x
    if inner is not x:
        return is_users_callable(inner)
    return is_users(x.__globals__) if type(x) is FunctionType else bool(users_method(x, "__call__"))


def _callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a library, which may call it any number of times, and so cannot let it change anything."""

    @functools.wraps(function, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        with Region() as region:
            inside = _Given()
            given, named = inside.adopted(_Given().loaded((args, kwargs)))
            result = _Given().loaded(run(prelude.apply, function, *given, **named))
            if region.before or region.values:
                cause = "a function that is handed to a library changes a variable, list or array from outside it"
                raise refusal(cause, "Have it return what it computes.")
        return result

    del converted.__wrapped__
    vars(converted).update({name: known(getattr(function, name)) for name in _OF_EVENTS if hasattr(function, name)})
    with contextlib.suppress(TypeError, ValueError):  # `curve_fit` counts the parameters
        converted.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return converted


def _has_arrays(x: Any) -> bool:
    return isinstance(x, Array | PatternedMatrix) or any(map(_has_arrays, (parts_of(x) or {}).values()))


def _has_function(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a solver, say, is given one. It may read traced values from around it."""
    return any(callable(x) and not isinstance(x, type) for x in (*args[:1], *kwargs.values()))


def _implementation(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """On constants, NumPy's own function serves, with all its options."""
    if not hasattr(function, "__name__") or isinstance(function, MethodType):
        return (_has_arrays((args, kwargs)) and adoption.adopted(function)) or function  # type: ignore[no-any-return]
    if of_matrices := matrices.counterpart(function):
        return of_matrices
    if function not in _CREATORS and not _has_arrays((args, kwargs)) and not _has_function(args, kwargs):
        return function  # type: ignore[no-any-return]
    dtype = kwargs.get("dtype", args[1] if function in (np.zeros, np.ones, np.empty) and args[1:] else None)
    ours = scipy_counterpart(function) or counterpart(function)
    is_numbers = dtype is None or np.dtype(dtype).kind in "biufcV"
    return ours if ours and is_numbers and (fits(ours, args, kwargs) or "scipy" in ours.__module__) else function


def _invoke(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A solver of ours traces the function that it is given, so one of SciPy's or of `math` must be routed too."""
    if args and callable(args[0]) and (getattr(function, "__module__", None) or "").startswith("pullback.scipy"):
        given = args[0]
        is_routed = getattr(given, "__module__", None) == "math" or (
            type(given) is FunctionType and scipy_counterpart(given)
        )
        args = [_callback(given) if is_routed else adoption.adopted(given) or given, *args[1:]]
    return function(*args, **kwargs)


def _left_to_scipy(function: Any, args: Any, kwargs: dict[str, Any], lack: NotImplementedError) -> Any:
    """SciPy's own function has the options that ours lacks, as long as it meets no traced value."""
    if isinstance(function, FunctionType) and scipy_counterpart(function):
        args, kwargs = _on_numpy(known(args)), _on_numpy(known(kwargs))
        if not _has_arrays((args, kwargs)):
            try:
                return function(*args, **kwargs)
            except Exception as failure:  # SciPy turns the error of a traced value into many kinds of its own
                raise lack from failure
    raise lack


def _attempt(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What was staged from constants is computed only for a function that cannot do without the numbers."""
    if matrices.is_scipys(function) and _implementation(function, args, kwargs) is function:
        args, kwargs = _on_numpy(known(args)), _on_numpy(known(kwargs))
        if _has_arrays((args, kwargs)):
            remedy = "Build matrices from triplets, with coo_array, and solve with spsolve or pb.custom_linear_solve."
            raise refusal(f"SciPy's {function.__name__} is not supported on traced values", remedy)
    try:
        return _invoke(_implementation(function, args, kwargs), args, kwargs)
    except NotImplementedError as lack:
        return _left_to_scipy(function, args, kwargs, lack)
    except TypeError:
        args, kwargs = _on_numpy(known(args)), _on_numpy(known(kwargs))
    chosen = _implementation(function, args, kwargs)
    try:
        return _invoke(chosen, args, kwargs)
    except TypeError as failure:
        if chosen is not function or _is_ours(function) or "needs the value of a traced" not in str(failure):
            raise
    name = getattr(function, "__name__", type(function).__name__)
    cause = f"{name} is given a traced value, and pullback has no version of it, at least for these arguments"
    raise refusal(cause, "Write it with the functions that docs/numpy.md and docs/scipy.md list.")


def _is_ours(function: Any) -> bool:
    module = getattr(function, "__module__", None) or "numpy"
    return module.partition(".")[0] not in ("numpy", "scipy")


def _on_numpy(x: Any) -> Any:
    if isinstance(x, Array) and not views.is_traced(x) and x.stype == "default":
        return x.numpy()
    if isinstance(x, PatternedMatrix):
        return matrices.on_scipy(x)
    parts = parts_of(x) if type(x) in (tuple, list, dict) else None
    return x if parts is None else assembled(type(x), tuple(parts), list(map(_on_numpy, parts.values())))


def plain_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, name = _Given(), getattr(function, "__name__", "")
    result = _attempt(function, given.loaded(args), given.loaded(kwargs))
    result = given.adopted(matrices.result_of(function, args, kwargs, result))
    for source in given.sources if given.lent and _has_arrays(result) else ():
        views.refuse_matrix(source)
    given.pass_on_writes()
    return result if name in _PRODUCTS and function is not np.copy else rearranging.note_order(result, *given.sources)


def _into(out: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`out=`, and with it `where=`, whose other elements must not reach a derivative."""
    if not is_changeable(out):
        raise error(TypeError, "out= must be an array")
    mask = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    if mask is not True:
        args = [plain_call(np.where, mask, x, True) if is_buffer(x) or views.is_traced(x) else x for x in args]
    result, target = to_array(load(call(function, *args, **kwargs))), load(out)
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise error(TypeError, f"{function.__name__} gives {result.dtype}, which out= cannot hold in {target.dtype}")
    if not isinstance(function, np.ufunc) and rearranging.has_known_lengths(out) and result.shape != target.shape:
        raise error(ValueError, f"{function.__name__} gives the shape {result.shape}, but out= has {target.shape}")
    views.setitem(out, ..., result if mask is True else load(plain_call(np.where, mask, result, target)))
    return out


def _converted(function: Any, order: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`np.array` and its kin, most of which return an array that is right already."""
    dtype = kwargs.get("dtype", args[0] if args and function is not np.copy else None)
    copies = function is np.copy or kwargs.get("copy", function is np.array or None)
    if order in ("C", "F") and is_buffer(x) and not copies:
        if not rearranging.has_known_lengths(x) or (current().session.has_other_order and views.base(x).ndim > 1):
            return rearranging.perhaps_shared(plain_call(np.array, x, dtype), x)
        copies = not views.layout(x).flags[order]
    if is_buffer(x) and not copies and (dtype is None or np.dtype(dtype) == load(x).dtype):
        if "ndmin" not in kwargs and type(x) in (Array, View, np.ndarray):
            return x
        return rearranging.perhaps_shared(plain_call(np.array, x, dtype, ndmin=kwargs.get("ndmin", 0)), x)
    if function is np.ascontiguousarray:
        kwargs["ndmin"] = 1
    kwargs.pop("copy", None)
    return plain_call(np.array, x, *args if function is not np.copy else (), **kwargs)


def _joined(function: Any, items: Any, *args: Any, **kwargs: Any) -> Any:
    """Of a list that is one buffer already, where that needs no look at each item."""
    whole, axis = lists.as_array(items), kwargs.get("axis", args[0] if args else 0)
    if kwargs.keys() - {"axis"} or args[1:]:
        return plain_call(function, lists.unpacked(items), *args, **kwargs)
    if function is np.stack:
        return views.fresh(xp.moveaxis(whole, 0, axis))
    if (function, whole.ndim) in ((np.vstack, 2), (np.hstack, 1)):
        return whole
    if function is np.column_stack and whole.ndim == 2:
        return views.fresh(whole.T)
    if (
        axis == 0
        and (function in (np.concatenate, np.vstack) or (function, whole.ndim) == (np.hstack, 2))
        and whole.ndim > 1
    ):
        return views.fresh(xp.reshape(whole, (-1, *whole.shape[2:])))
    return plain_call(function, lists.unpacked(items), *args, **kwargs)


def _made(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For one of `_CREATORS` or `_CONVERSIONS`."""
    if len(args) == 3 and function in (np.asarray, np.asanyarray, np.empty, np.ones, np.zeros):
        args, kwargs["order"] = args[:2], args[2]
    order = "C" if function is np.ascontiguousarray else kwargs.pop("order", None)
    current().session.has_other_order |= order not in (None, "C")
    if function in _CONVERSIONS and args:
        return _converted(function, order, *args, **kwargs)
    return plain_call(function, *args, **kwargs)


def _as_array(made: Any) -> Any:
    """Even without axes it is no scalar, and can be written to."""
    if is_numeric(made) and not is_buffer(made):
        made = Array(to_array(made)._read())
        current().session.zero_dimensional[id(made)] = made
    return made


def _rearranged(function: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and function.__name__.startswith("atleast_"):
        return tuple(_rearranged(function, each) for each in (x, *args))
    if (view := rearranging.rearranged(rearranging.FUNCTIONS[function], x, args, kwargs)) is not None:
        return view
    return rearranging.perhaps_shared(plain_call(function, x, *args, **kwargs), x)


def _counted(x: Any) -> Any:
    """Lists that a loop has filled, as arrays of a fixed length. Unrolling that loop may tell the length."""
    if not lists.is_packed(x):
        return tuple(map(_counted, x)) if type(x) is tuple else x
    contents = lists.packed(x)
    if type(count := known(contents.count)) is not int:
        cause = "only the run can tell how many entries this sparse matrix has"
        raise refusal(cause, "Append in every case, with a zero where there is no entry.", contents.loops)
    return known(contents.buffer[:count])


def call(function: Any, /, *given: Any, **kwargs: Any) -> Any:
    operands = function.nin if isinstance(function, np.ufunc) else 2 if function is np.dot else None
    if operands == len(given) - 1:
        given, kwargs["out"] = given[:-1], given[-1]
    if (out := kwargs.pop("out", None)) is not None:
        return _into(out[0] if isinstance(out, tuple) and len(out) == 1 else out, function, given, kwargs)
    if not given and (function in rearranging.FUNCTIONS or function in _CONVERSIONS):
        given = tuple(kwargs.pop(name) for name in _FIRST_PARAMETERS if name in kwargs)
    args: Any = matrices.arguments(function, tuple(map(present, given)))
    if matrices.is_scipys(function) and args and type(args[0]) is tuple:
        args = _counted(args[0]), *args[1:]
    matrices.check_call(function, args, kwargs)
    if function in rearranging.FUNCTIONS and args:
        return _rearranged(function, *args, **kwargs)
    if function in _JOINING and args and lists.is_packed(args[0]):
        return _joined(function, *args, **kwargs)
    if function in _CREATORS or function in _CONVERSIONS:
        return _as_array(_made(function, args, kwargs))
    result = plain_call(function, *args, **kwargs)
    if function in rearranging.SOMETIMES_VIEWS:
        return rearranging.note_views(function, result, args, kwargs)
    return _as_array(result) if function in (xp.zeros, xp.ones, xp.array) else result


def _part(name: str, x: Any) -> Any:
    """`np.real` and `np.imag`."""
    x = present(x)
    if not isinstance(x, Array | View) or not is_buffer(x):
        return getattr(x, name) if type(x) in (int, float, complex) else plain_call(getattr(np, name), x)
    if load(x).dtype.kind != "c":
        return x if name == "real" else call(np.zeros_like, x)
    if name == "real":
        return View(x, rearrange=np.real, replace=lambda whole, new: new + 1j * xp.imag(whole))
    return View(x, rearrange=np.imag, replace=lambda whole, new: xp.real(whole) + 1j * new)


def _copy_to(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    _into(dst, np.positive if to_array(_Given().loaded(src)).dtype != bool else np.absolute, [src], {"where": where})


def _assign(entries: Callable[..., coordinates.Entries], a: Any, /, *args: Any, **kwargs: Any) -> None:
    """`fill_diagonal` and `put_along_axis`."""
    args, kwargs = _Given().loaded((args, kwargs))
    views.setitem(a, *entries(load(a).shape, *args, **kwargs))


def _at(ufunc: np.ufunc, a: Any, *args: Any) -> None:
    aliases.require_writable(views.base(a))  # NumPy's ignores that an array is read-only
    given = _Given()
    ufunc.at(*given.loaded((a, *args)))
    given.pass_on_writes()


def ufunc_method(ufunc: np.ufunc, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "at":
        return _at(ufunc, *args)
    return call(
        getattr(ufunc, name), *(call(np.asarray, x) if isinstance(x, list | tuple) else x for x in args), **kwargs
    )


def as_scalar(kind: type[np.generic], x: Any = 0) -> Any:
    """`np.float64(x)` and its kin."""
    return plain_call(np.array, x, kind) if _has_arrays(_Given().loaded(x)) else views.fresh(kind(load(x)))


def _nan_to_num(x: Any, copy: bool = True, *args: Any, **kwargs: Any) -> Any:
    function = lambda x: np.nan_to_num(x, True, *args, **kwargs)
    return plain_call(function, x) if copy or not is_buffer(x) else _into(x, function, [x], {})


def _frozen(x: Any, copies: dict[int, Any]) -> Any:
    """A closure with the values that its variables have now, since the script may go on to change them."""
    if isinstance(x, Array | View):
        if isinstance(x := _on_numpy(known(load(x))), Array):
            cause = "the function of a pure_callback reads a traced value from around it"
            raise refusal(cause, "Pass the value as an argument of the callback.")
    elif type(x) is FunctionType and x.__closure__ and is_users(x.__globals__):
        if id(x) not in copies:
            cells = tuple(CellType() for _ in x.__closure__)
            copies[id(x)] = made = FunctionType(x.__code__, x.__globals__, x.__name__, x.__defaults__, cells)
            made.__kwdefaults__ = x.__kwdefaults__
            for new, old in zip(cells, x.__closure__, strict=True):
                if old != CellType():
                    new.cell_contents = _frozen(old.cell_contents, copies)
        return copies[id(x)]
    return x


def _call_python(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`pure_callback`, whose function is not converted, since it runs later."""
    return plain_call(functools.partial(pure_callback, _frozen(f, {})), *args, **kwargs)


def grid(is_sparse: bool, key: Any) -> Any:
    """`np.mgrid` and `np.ogrid`."""
    return _Given().adopted((np.ogrid if is_sparse else np.mgrid)[known(key)])


SPECIAL: dict[Any, Callable[..., Any]] = {
    **{module.real: functools.partial(_part, "real") for module in (np, xp)},
    **{module.imag: functools.partial(_part, "imag") for module in (np, xp)},
    np.ndarray: lambda shape, dtype=float: call(np.empty, shape, dtype),
    np.asfortranarray: lambda x, dtype=None: rearranging.perhaps_shared(call(np.array, x, dtype, order="F"), x),
    np.isscalar: lambda x: np.isscalar(x) or (isinstance(x, Array) and not is_changeable(x)),
    pure_callback: _call_python,
    np.copyto: _copy_to,
    **{module.fill_diagonal: functools.partial(_assign, coordinates.diagonal_entries) for module in (np, xp)},
    **{module.put_along_axis: functools.partial(_assign, coordinates.entries_along) for module in (np, xp)},
    np.nan_to_num: _nan_to_num,
}
