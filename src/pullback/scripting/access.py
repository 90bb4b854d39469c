"""Reading and assigning variables, attributes and items."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.sparse import PatternedMatrix
from pullback.scripting import iteration, library, lists, matrices, methods, prelude, rearranging, views, words
from pullback.scripting.absent import IRRELEVANT, NUMBER, Sometimes, defined, present
from pullback.scripting.branches import Thunk
from pullback.scripting.forms import holder_of
from pullback.scripting.iteration import Items
from pullback.scripting.known import known
from pullback.scripting.meetings import Location
from pullback.scripting.operators import augmented, holds_traced, is_changeable, operand
from pullback.scripting.recursion import run
from pullback.scripting.regions import current, note_birth, refusal
from pullback.scripting.source import is_users, users_method
from pullback.scripting.views import ARRAYS, View, load

_DESCRIPTIONS = frozenset(["shape", "ndim", "size", "dtype", "itemsize", "nbytes", "stype", "device"])


class Native(functools.partial[Any]):
    """A function that knows about scripts, and is called as it is."""


def _met(x: Any) -> Any:
    """Notes a holder from outside, in case the same one is also an argument, of which the script has a copy."""
    if isinstance(x, list | dict) or (hasattr(x, "__dict__") and not callable(x) and type(x) not in (ModuleType, View)):
        session = current().session
        if id(holder_of(x)) not in session.ages:
            session.constants[id(x)] = x
    return x


def read(x: Any, name: str) -> Any:
    return _met(defined(x, name))


def _cell(variable: Callable[[], Any]) -> CellType:
    assert variable.__closure__
    return variable.__closure__[0]


def assign(variable: Callable[[], Any], value: Any) -> Any:
    Location(_cell(variable)).set(value)
    return value


def forget(variables: Callable[[], Any]) -> None:
    for cell in variables.__closure__ or ():
        if cell.cell_contents is not IRRELEVANT:
            Location(cell).set(IRRELEVANT)


def _of_array(x: Any, name: str) -> Any:
    if name in ("T", "mT", "real", "imag"):
        function = getattr(np, {"T": "transpose", "mT": "matrix_transpose"}.get(name, name))
        return library.SPECIAL.get(function, functools.partial(library.call, function))(x)
    if name == "flat":
        return View(x, rearrange=np.ravel, keeps_order=True) if not isinstance(x, np.ndarray) else load(x).ravel()
    if name in ("grad", "fresh_grad"):
        return getattr(x, name)
    if name == "is_integer" or callable(getattr(np.ndarray, name, None)) or callable(getattr(Array, name, None)):
        return Native(methods.of_array, x, name)
    if name in _DESCRIPTIONS or getattr(load(x), "stype", "default") != "default":
        return getattr(load(x), name)
    if hasattr(np.ndarray, name):
        raise refusal(
            f"the attribute {name} of arrays is not supported", "Compiled code lays arrays out in its own way."
        )
    raise error(AttributeError, f"an array has no attribute {name!r}")


def _users_function(x: Any) -> bool:
    return type(x) is FunctionType and is_users(x.__globals__)


def attribute(x: Any, name: str) -> Any:
    if type(x := words.spelt(present(x))) is words.Word:
        raise refusal(f"{name} is used on a text or enum that only the run can choose", "Compare it with ==.")
    if of_matrix := matrices.method(x, name):
        return Native(library.plain_call, of_matrix)
    if isinstance(x, PatternedMatrix):
        return matrices.attribute(x, name)
    if type(x) in (Array, View, np.ndarray):
        return _of_array(x, name)
    if type(x) in (list, lists.Row) or (isinstance(x, tuple) and name in ("index", "count")):
        getattr(list, name)  # which raises if there is no such method
        return Native(methods.of_list, x, name)
    if isinstance(x, dict | set) and inspect.ismethoddescriptor(getattr(type(x), name, None)):
        return Native(methods.of_dict if isinstance(x, dict) else methods.of_set, x, name)
    if isinstance(x, np.ufunc) and callable(getattr(x, name)):
        return Native(library.ufunc_method, x, name)
    member = None if isinstance(x, ModuleType | type) else inspect.getattr_static(x, name, None)
    if isinstance(member, property) and _users_function(member.fget):
        return run(member.fget, x)
    if isinstance(member, functools.cached_property) and _users_function(member.func):
        value = run(member.func, x)
        if id(vars(x)) in current().session.ages:
            Location(vars(x), name).set(value)
        return value
    return read(getattr(x, name), name)


def store_attribute(x: Any, name: str, value: Any) -> None:
    """As `object.__setattr__`."""
    member = inspect.getattr_static(type(x), name, None)
    if isinstance(member, property) and _users_function(member.fset):
        run(member.fset, x, value)
    elif hasattr(x, "__dict__") and not hasattr(member, "__set__"):
        current().will_change(vars(x))
        object.__setattr__(x, name, value)
    elif current().is_older(x):
        cause = f"the attribute {name} of this {type(x).__name__} cannot be assigned here"
        raise refusal(cause, "Keep state in an object of a plain class, without __slots__.")
    else:
        object.__setattr__(x, name, value)


def set_attribute(x: Any, name: str, value: Any) -> None:
    x = present(x)
    if isinstance(x, ARRAYS):
        if name not in ("real", "imag", "flat"):
            raise refusal(f"the attribute {name} of an array cannot be assigned", "Make a new array, as with reshape.")
        setitem(attribute(x, name), ..., value)
    elif matrices.is_matrix(x) and name == "data":
        if value is not x.data:  # as it is after `x.data *= 2`
            raise refusal("the data of a sparse array are replaced", "Write .data[:] = ...")
    elif own := users_method(x, "__setattr__"):
        run(own, x, name, value)
    elif getattr(getattr(x, "__dataclass_params__", None), "frozen", False):
        setattr(x, name, value)  # which raises
    else:
        store_attribute(x, name, value)


def _array_key(key: Any) -> Any:
    def part(x: Any) -> Any:
        if type(x) is slice:
            return slice(*map(present, (x.start, x.stop, x.step)))
        if type(x) is Items:
            return library.call(np.array, x)
        return operand(x) if isinstance(x, list | lists.Row | Sometimes) else x

    return tuple(map(part, key)) if isinstance(key, tuple) else part(key)


def getitem(x: Any, key: Any) -> Any:
    matrices.check_key(x := present(x), key)
    if isinstance(x, ARRAYS):
        key = _array_key(key)
        found = views.getitem(x, key)
        if type(found) is Array and found.ndim > 1 and type(key) is tuple and type(key[0]) is slice:
            current().session.has_other_order = True  # NumPy gathers along the leading axis, and transposes
        return rearranging.note_order(found, x)
    if own := users_method(x, "__getitem__"):
        return run(own, x, key)
    if isinstance(x, list | tuple | lists.Row):
        return _met(iteration.item(x, present(key)))
    if isinstance(x, dict):
        key = methods.key_of(key)
        if isinstance(x, defaultdict) and key not in x and x.default_factory:
            setitem(x, key, run(prelude.apply, x.default_factory))
        return read(x[key], repr(key))
    if type(x) is str and views.is_traced(key) and not views.is_buffer(key):
        return words.letter(x, key)
    if isinstance(x, range) and holds_traced(key):
        return views.getitem(np.array(x), key)
    if x is np.mgrid or x is np.ogrid:
        return library.grid(x is np.ogrid, key)
    if (x is np.r_ or x is np.c_) and holds_traced(key):
        x = xp.r_ if x is np.r_ else xp.c_
    return (
        library.plain_call(type(x).__getitem__, x, key)
        if hasattr(x, "__getitem__") and not isinstance(x, type)
        else x[key]
    )


def setitem(x: Any, key: Any, value: Any) -> None:
    x = present(x)
    if isinstance(x, ARRAYS):
        if not is_changeable(x) and not isinstance(x, np.ndarray):
            raise error(TypeError, "a number does not support item assignment")
        key = _array_key(key)
        is_filled = type(value) is Sometimes and value.missing is NUMBER
        fits = is_filled and load(views.getitem(x, key)).shape == value.value.shape
        views.setitem(x, key, operand(value.value if fits else value))
    elif own := users_method(x, "__setitem__"):
        run(own, x, key, value)
    elif isinstance(x, list | lists.Row):
        if type(key) is not slice and (lists.is_packed(x) or holds_traced(key)):
            lists.setitem(x, present(key), value)
        else:
            new = list(iteration.iterate(value)) if type(key) is slice else value
            current().will_change(lists.unpack(x))
            x[known(key)] = new  # type: ignore[index]
    elif isinstance(x, dict):
        current().will_change(x)
        x[methods.key_of(key)] = value
    elif hasattr(x, "tocsr"):
        matrices.will_edit(x, value)
        library.plain_call(type(x).__setitem__, x, key, value)
    elif hasattr(x, "__setitem__"):
        raise refusal(f"an item of a {type(x).__name__} is assigned", "Keep the values in an array, a list or a dict.")
    else:
        raise error(TypeError, f"a {type(x).__name__} does not support item assignment")


def augment_item(x: Any, key: Any, name: str, operand: Thunk) -> None:
    old = getitem(x, key)
    new = augmented(name, old, operand())
    if not (new is old and isinstance(old, View) and isinstance(present(x), ARRAYS)):  # which has written through
        setitem(x, key, new)


def augment_attribute(x: Any, attribute_name: str, name: str, operand: Thunk) -> None:
    """A scalar factor does the same to a sparse matrix whatever zeros it stores, and in whatever order."""
    if not isinstance(x := present(x), PatternedMatrix) or attribute_name != "data" or name not in ("mul", "truediv"):
        set_attribute(x, attribute_name, augmented(name, attribute(x, attribute_name), operand()))
    else:
        factor = operand()
        augmented(name, attribute(x, "data") if views.is_buffer(factor) else x.data, factor)  # type: ignore[attr-defined]


def made(x: Any) -> Any:
    """A list, dict or set that the function has spelt out."""
    if isinstance(x, dict | set) and any(map(holds_traced, x)):
        methods.key_of(next(filter(holds_traced, x)))
    return note_birth(x)


def made_function(function: Any) -> Any:
    """A function that the script has made, and so may give attributes."""
    note_birth(vars(function))
    return function


def spread(x: Any) -> Any:
    """The `x` of `{**x}`."""
    lists.require_known_keys(x)
    return x


def listed(x: Any) -> list[Any]:
    """The items, for unpacking."""
    return list(iteration.iterate(iterable(x)))


def iterable(x: Any) -> Any:
    """What a loop over it goes over."""
    if users_method(x, "__next__"):
        raise refusal("an iterator with a __next__ method is not supported", "Write a generator, with `yield`.")
    if own := users_method(x, "__iter__"):
        return run(own, x)
    return run(prelude.by_index, x) if users_method(x, "__getitem__") and users_method(x, "__len__") else x
