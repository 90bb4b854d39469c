"""Stand-ins for Python's built-in functions, and for those of `math`, `operator` and their like."""

from __future__ import annotations

import cmath
import collections
import copy
import dataclasses
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.scripting import (
    access,
    algorithms,
    iteration,
    library,
    lists,
    methods,
    numbers,
    operators,
    prelude,
    text,
    widening,
)
from pullback.scripting.absent import NUMBER, Sometimes, present
from pullback.scripting.access import Native
from pullback.scripting.branches import choose, negated, truth
from pullback.scripting.forms import assembled, holder_of, parts_of
from pullback.scripting.iteration import Generator, Items
from pullback.scripting.known import settled
from pullback.scripting.operators import binary, holds_traced, unary
from pullback.scripting.outline import Computed
from pullback.scripting.recursion import run
from pullback.scripting.regions import as_python, note_birth, refusal
from pullback.scripting.source import users_method
from pullback.scripting.views import ARRAYS, View, is_traced, load
from pullback.scripting.words import Word

Function = Callable[..., Any]


def _length(x: Any) -> Any:
    x = present(x)
    if own := users_method(x, "__len__"):
        return run(own, x)
    if isinstance(x, ARRAYS):
        if not (shape := load(x).shape):
            raise as_python(error(TypeError, "a number has no len()"))
        return shape[0]
    if type(x) in (int, float):
        raise as_python(error(TypeError, "a number has no len()"))
    lists.require_known_keys(x)
    if lists.is_packed(x) and is_traced(count := lists.length(x)):  # with bounds, so that it can be an array's length
        return Array(xp.minimum(xp.maximum(count, 0), len(lists.packed(x).buffer))._read(), weak=True)
    return x.count if isinstance(x, Items) and not x.is_iterator else lists.length(x)


def _of_numbers(plain: Function, traced: Function, method: str = "") -> Function:
    def function(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(present, args))
        if own := args and method and users_method(args[0], method):
            return run(own, *args, **kwargs)
        if any(isinstance(x, Array | View) for x in (*args, *kwargs.values())):
            return settled(traced(*args, **kwargs))
        return plain(*args, **kwargs)

    return function


def _example(x: Any) -> Any:
    """An object of the type that Python would have."""
    x = present(x)
    if isinstance(x, Array | View) and operators.is_changeable(x):
        return np.empty(0)
    if isinstance(x, Array):
        return numbers.PYTHON_TYPES[x.dtype.kind]() if x._weak else x.dtype.type(0)
    if type(x) is Word:
        return x.options[0] if len(set(map(type, x.options))) == 1 else x._refuse()
    return {lists.Row: [], Computed: "", Items: range(0)}.get(type(x), x)


def _is_instance(x: Any, kinds: Any) -> Any:
    if type(x) is Sometimes and x.missing in (None, NUMBER):
        other = None if x.missing is None else x.value.dtype.type(0)
        return choose(Array(x.present, True), lambda: _is_instance(x.value, kinds), lambda: isinstance(other, kinds))
    is_ours = isinstance(x, View) or (isinstance(x, Array) and not x._weak)
    return isinstance(_example(x), kinds) or (is_ours and issubclass(Array, kinds))


def _get_attribute(x: Any, name: str, *default: Any) -> Any:
    return default[0] if default and not _has_attribute(x, name) else access.attribute(x, name)


def _has_attribute(x: Any, name: str) -> bool:
    x = _example(x)
    if isinstance(held := getattr(x, "__dict__", {}).get(name), Sometimes) and held.missing not in (None, NUMBER):
        raise refusal(f"only the run can tell whether the attribute {name} is set", "Set it before the loop or branch.")
    return hasattr(type(x), name) or hasattr(x, name)


def _list(iterable: Any = (), /) -> list[Any]:
    iterable = access.iterable(present(iterable))
    if isinstance(iterable, list | tuple | lists.Row):
        return methods.copy_of_list(iterable)
    items = iterable if isinstance(iterable, Generator | Items) else iteration.items_of(iterable)
    if isinstance(items, Generator) or (items and (type(items.count) is not int or items.count > iteration.SHORT)):
        return run(prelude.collected, iterable) if not isinstance(iterable, range) else note_birth(list(iterable))
    return note_birth(access.listed(iterable))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    iterable = access.iterable(iterable)
    if isinstance(iterable, Generator):
        return run(prelude.numbered, iterable, start)
    return iteration.enumerated(iterable, start)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    sources = list(map(access.iterable, iterables))
    lazy = [position for position, x in enumerate(sources) if isinstance(x, Generator)]
    if len(lazy) != 1 or strict:
        return iteration.zipped(*sources, strict=strict)

    def side(others: list[Any]) -> tuple[Any, Function]:
        items = iteration.zipped(*others)
        return items.count if others else math.inf, Native(items.at)

    return run(prelude.in_step, side(sources[: lazy[0]]), sources[lazy[0]], side(sources[lazy[0] + 1 :]))


def _product(*iterables: Any, repeat: int = 1) -> Items:
    """It reads all the items before it gives the first. Those of a matrix are views, which see later writes."""

    def as_now(x: Any) -> Any:
        if isinstance(x, ARRAYS):
            return load(x) if load(x).ndim == 1 else x
        return x if isinstance(x, range | tuple) or (isinstance(x, Items) and not x.is_iterator) else _list(x)

    return iteration.product(*(as_now(present(x)) for x in iterables), repeat=repeat)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, Generator | Items):
        return run(prelude.first, iterator, *default)
    iteration.consume(iterator)
    return next(iterator, *default)


def _copy(x: Any, is_deep: bool = False, seen: dict[int, Any] | None = None) -> Any:
    x, seen = present(x), {} if seen is None else seen
    if id(x) in seen:
        return seen[id(x)]
    if isinstance(x, ARRAYS):
        return seen.setdefault(id(x), library.call(np.array, x) if operators.is_changeable(x) else x)
    if lists.is_packed(x):
        return seen.setdefault(id(x), note_birth([lists.packed(x)]) if is_deep else methods.copy_of_list(x))
    if (parts := parts_of(x)) is None or users_method(x, "__copy__") or users_method(x, "__deepcopy__"):
        return library.plain_call(copy.deepcopy if is_deep else copy.copy, x)
    twin = assembled(type(x), tuple(parts), [_copy(part, True, seen) if is_deep else part for part in parts.values()])
    if not isinstance(twin, tuple):
        note_birth(holder_of(twin))
    return seen.setdefault(id(x), twin)


def _replace(x: Any, /, **changes: Any) -> Any:
    given = {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.init}
    return run(prelude.apply, type(x), **given | changes)


def _method_caller(name: str, /, *args: Any, **kwargs: Any) -> Native:
    return Native(lambda x: run(prelude.apply, access.attribute(x, name), *args, **kwargs))


def _power(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is not None and holds_traced((base, exp, mod)):
        raise refusal("pow() with a modulus is not supported on traced values", "Reduce with % after each product.")
    return binary("pow", base, exp) if mod is None else pow(base, exp, mod)


def _complex_function(name: str) -> Function:
    return lambda z: Array(getattr(xp, name)(numbers.to_complex(z))._read(), weak=True)


def _absolute(x: Any) -> Any:
    result = unary("abs", x)
    is_weak = is_traced(x) and numbers.is_python_number(x)
    return widening.of_operator("abs", Array(result._read(), weak=True), x) if is_weak else result


_BINARY = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift eq ne lt le gt ge"
_IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PYTHON: dict[Any, Function] = {
    sum: prelude.total,
    any: prelude.is_any,
    all: prelude.is_all,
    map: prelude.mapped,
    filter: prelude.filtered,
    math.fsum: prelude.exact_total,
    math.prod: prelude.product,
    math.dist: prelude.distance,
    functools.reduce: prelude.reduced,
}

STAND_INS: dict[Any, Function] = {
    **iteration.SEQUENCES,
    **{function: functools.partial(run, written) for function, written in (_IN_PYTHON | algorithms.WRITTEN).items()},
    **{function: _of_numbers(function, traced) for function, traced in numbers.MATH.items()},
    **{getattr(operator, name): functools.partial(binary, name.rstrip("_")) for name in _BINARY.split()},
    **{getattr(operator, f"i{name}"): functools.partial(operators.augmented, name) for name in _IN_PLACE.split()},
    **{getattr(operator, name): functools.partial(unary, name) for name in ("neg", "pos", "invert")},
    **{
        getattr(cmath, f): _of_numbers(getattr(cmath, f), _complex_function(f))
        for f in ("exp", "sqrt", "log", "sin", "cos")
    },
    **{function: functools.partial(text.computed, function) for function in (str, repr, format)},
    abs: _absolute,
    bool: lambda x=False: truth(x),
    complex: _of_numbers(complex, numbers.to_complex, "__complex__"),
    dict: methods.new_dict,
    divmod: lambda a, b: (binary("floordiv", a, b), binary("mod", a, b)),
    enumerate: _enumerate,
    float: _of_numbers(float, numbers.to_float, "__float__"),
    getattr: _get_attribute,
    hasattr: _has_attribute,
    int: _of_numbers(int, numbers.to_int, "__int__"),
    isinstance: _is_instance,
    iter: lambda x: x if isinstance(x := access.iterable(x), Generator) else note_birth(iteration.iterate(x)),
    len: _length,
    list: _list,
    max: functools.partial(operators.extreme, True),
    min: functools.partial(operators.extreme, False),
    next: _next,
    pow: _power,
    print: functools.partial(text.reported, print),
    round: _of_numbers(round, numbers.rounded),
    set: methods.new_set,
    setattr: access.set_attribute,
    slice: slice,
    sorted: methods.in_order,
    tuple: lambda x=(): tuple(access.listed(x)),
    zip: _zip,
    type: lambda x: type(_example(x)),
    collections.OrderedDict: lambda *args, **kwargs: note_birth(
        collections.OrderedDict(methods.new_dict(*args, **kwargs))
    ),
    collections.defaultdict: lambda *args: note_birth(collections.defaultdict(*args)),
    copy.copy: _copy,
    copy.deepcopy: lambda x: _copy(x, True),
    dataclasses.replace: _replace,
    functools.partial: functools.partial,
    itertools.product: _product,
    object.__setattr__: access.store_attribute,
    operator.delitem: lambda x, key: access.attribute(x, "__delitem__")(key),
    operator.getitem: access.getitem,
    operator.iconcat: functools.partial(operators.augmented, "add"),
    operator.itemgetter: lambda key: Native(lambda x: access.getitem(x, key)),
    operator.methodcaller: _method_caller,
    operator.not_: lambda x: negated(truth(x)),
    operator.setitem: access.setitem,
    warnings.warn: functools.partial(text.reported, warnings.warn),
    np.ndenumerate: lambda x: run(prelude.with_indices, x),
}
