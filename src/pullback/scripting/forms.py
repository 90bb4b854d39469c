"""A form says what a variable can hold where paths meet: after a branch, or at the start of a loop's trip.

What is the same on all paths stays a Python value. What differs becomes a flat list of the engine's values, and is
rebuilt from those on the other side.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.alike import exact_key
from pullback.core.array import Array, to_array
from pullback.core.trace import Tracer
from pullback.core.types import INDEX, Type, Value
from pullback.lengths.padding import Padded, pad
from pullback.primitives.shape import broadcast_to, zeros_like
from pullback.scipy.results import Result
from pullback.scripting import lists, widening, words
from pullback.scripting.absent import IRRELEVANT, NUMBER, UNSET, Absent, Sometimes
from pullback.scripting.known import settled
from pullback.scripting.numbers import NUMBERS, common_type, converted, is_numeric
from pullback.scripting.regions import Site, current, note_birth
from pullback.scripting.source import is_users_class
from pullback.scripting.views import View, is_buffer, key_pattern, load

ONWARD, CONTINUE, BREAK, RETURN = range(4)  # a function's further `return` statements have the next numbers


@dataclass(frozen=True, eq=False)
class Jump:
    """How a function is leaving the statements that it is in: by one of the `possible` ways, as `way` says."""

    possible: frozenset[int] = frozenset([ONWARD])
    way: Any = ONWARD


class Contents(tuple[Any, ...]):
    """Those of a list that stays the same object."""


class ClashError(Exception):
    """No form holds both of the things that its arguments describe."""


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Numeric:
    type: Type
    weak: bool
    varying: tuple[int, ...] = ()  # the axes whose length is traced, and for which `type` has the capacity
    may_be_int: bool = False  # whether it is a float that comes with a flag of `widening`


@dataclass(frozen=True, eq=False)
class Viewed:
    """A row, say, of an array that lasts. Only its integer indices pass, so it stays a view."""

    parent: Any
    key: tuple[Any, ...]  # with `int` in place of each of those
    copied: Numeric  # for when it meets any other array


@dataclass(frozen=True)
class Nested:
    kind: type[Any]
    keys: tuple[Any, ...]
    parts: tuple[Form, ...]


@dataclass(frozen=True)
class Listed:
    """As `lists.Packed`."""

    kind: type[Any]
    item: lists.Item | None
    capacity: int
    most: int | None = field(compare=False)
    loops: frozenset[Site] = field(compare=False)


@dataclass(frozen=True)
class Worded:
    options: tuple[Any, ...]


@dataclass(frozen=True)
class Optional:
    form: Form
    missing: Absent | None


@dataclass(frozen=True)
class Jumping:
    possible: frozenset[int]


Form = Fixed | Numeric | Viewed | Nested | Listed | Worded | Optional | Jumping


def parts_of(x: Any) -> dict[Any, Any] | None:
    """By key, if it is a container, a solver's result or a plain object of the user's."""
    kind: Any = type(x)
    if isinstance(x, tuple) or kind is list:
        return dict(enumerate(x))
    if kind is dict:
        return x  # type: ignore[no-any-return]
    is_plain = kind.__new__ is object.__new__ and hasattr(x, "__dict__") and not hasattr(x, "__slots__")
    is_users = is_plain and all(is_users_class(base) or base.__module__ in _NEUTRAL for base in kind.__mro__)
    return vars(x) if is_users or kind is SimpleNamespace or isinstance(x, Result) else None


_NEUTRAL = ("builtins", "abc", "typing")


def holder_of(container: Any) -> Any:
    return container if isinstance(container, list | dict | set) else vars(container)


def assembled(kind: Any, keys: tuple[Any, ...], parts: list[Any]) -> Any:
    """The inverse of `parts_of`."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    if kind is list:
        return parts
    made = kind.__new__(kind)
    holder_of(made).update(zip(keys, parts, strict=True))
    return made


def _described(form: Form) -> str:
    if isinstance(form, Nested | Listed):
        return f"a {form.kind.__name__ if form.kind is not Contents else 'list'}" + (
            f" of {len(form.keys)}" if isinstance(form, Nested) else ""
        )
    return str(form.type) if isinstance(form, Numeric) else repr(form.value) if isinstance(form, Fixed) else "another"


def numeric_form(x: Any) -> Numeric:
    array = to_array(load(x))
    if isinstance(padded := pad(array, None), Padded):
        return Numeric(Type(padded.buffer.shape, array.dtype), False, padded.axes)
    return Numeric(Type(array.shape, array.dtype), array._weak, may_be_int=widening.has_flag(x))


def _listed(x: Any) -> Listed:
    contents = lists.packed(x)
    kind = Contents if type(x) is Contents else list
    return Listed(kind, contents.item, len(contents.buffer), contents.most, contents.loops)


def _is_missing(x: Any) -> bool:
    return x is None or x is UNSET


def _outlasts(x: Any) -> bool:
    """Whether it is good outside the current region."""
    if isinstance(x, View):
        return False
    if isinstance(x, tuple):
        return all(map(_outlasts, x))
    if isinstance(x, Sometimes | Jump | words.Word | lists.Packed | lists.Row):
        return False
    return current().is_older(holder_of(x) if parts_of(x) is not None else x)


def _opened(x: Any, lasting: bool) -> Form:
    """The form of values like this one. Unless it is `lasting`, a part that is made in this region cannot be fixed."""

    def part(y: Any) -> Form:
        return Fixed(y) if lasting or _outlasts(y) else _opened(y, lasting)

    if isinstance(x, Sometimes):
        return Optional(_opened(x.value, lasting), x.missing)
    if isinstance(x, words.Word):
        return Worded(x.options)
    if isinstance(x, Jump):
        return Jumping(x.possible)
    if isinstance(x, View) and (key := key_pattern(x)) and (lasting or _outlasts(x.parent)):
        return Viewed(x.parent, key, numeric_form(x))
    if is_numeric(x):
        return numeric_form(x)
    if lists.is_packed(x):
        return _listed(x)
    if (parts := parts_of(x)) is not None:
        has_changed = lasting and not isinstance(x, tuple) and id(holder_of(x)) in current().before
        lasting = lasting and not has_changed
        return Nested(type(x), tuple(parts), tuple(map(part, parts.values())))
    return Fixed(x)


def widened(form: Form, x: Any) -> Form:
    """A form that holds the value too. It is the same object if that does already."""
    if x is IRRELEVANT:
        return form
    wider = _unfixed(form, x) if isinstance(form, Fixed) else _widened(form, x)
    return form if wider == form and not isinstance(wider, Listed) else wider


def _identity(function: FunctionType) -> list[int]:
    """What is the same each time that one `def` or `lambda` runs in one call, unless its defaults differ."""
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return list(map(id, (function.__code__, *(function.__closure__ or ()), *defaults, *vars(function).values())))


def _unfixed(form: Fixed, x: Any) -> Form:
    old = form.value
    if old is x or (isinstance(x, (*NUMBERS, str)) and exact_key(old) == exact_key(x)):
        return form
    if type(old) is type(x) is FunctionType and _identity(old) == _identity(x):
        return form
    if isinstance(old, Jump) and len(old.possible) == 1 and old.possible == x.possible:
        return form
    if old is IRRELEVANT:
        return Fixed(x) if _outlasts(x) or (isinstance(x, Jump) and len(x.possible) == 1) else _opened(x, False)
    if _is_missing(old):
        return _widened(Optional(Fixed(IRRELEVANT), old), x)
    opened = Worded(words.options_of(old)) if words.is_word(old) and words.is_word(x) else _opened(old, True)
    if not isinstance(opened, Fixed):
        return _widened(opened, x)
    if isinstance(x, Sometimes) or _is_missing(x):
        return _optional(Optional(form, x.missing if isinstance(x, Sometimes) else x), x)
    raise ClashError(repr(old), _described(_opened(x, True)))


_NESTING = (UNSET, None, NUMBER)  # outermost first, for a variable that is missing in several ways


def _optional(form: Optional, x: Any) -> Form:
    missing = x.missing if isinstance(x, Sometimes) else x if _is_missing(x) else form.missing
    inner = x.value if isinstance(x, Sometimes) else IRRELEVANT if _is_missing(x) else x
    if _NESTING.index(missing) > _NESTING.index(form.missing):
        return Optional(widened(form.form, x), form.missing)
    if missing is not form.missing:
        return Optional(widened(form, inner), missing)
    if form.missing is NUMBER and isinstance(form.form, Numeric) and is_numeric(inner):
        return Optional(_common(form.form, numeric_form(inner)), NUMBER)
    return Optional(widened(form.form, inner), missing)


def _common(a: Numeric, b: Numeric) -> Numeric:
    """A number fills an array. Two arrays must have one dtype, as that decides what later assignments keep."""
    if a == b:
        return a
    dtype, weak = common_type((a.type.dtype, a.weak), (b.type.dtype, b.weak))
    arrays = [x for x in (a, b) if x.type.shape]
    shapes, varying = [x.type.shape for x in arrays], {axis for x in arrays for axis in x.varying}
    if any(x.type.dtype != dtype or len(x.type.shape) != len(shapes[0]) for x in arrays):
        raise ClashError(_described(a), _described(b))
    if len(set(shapes)) > 1:
        if not varying:
            raise ClashError(_described(a), _described(b))
        varying |= {axis for axis, (m, n) in enumerate(zip(*shapes, strict=True)) if m != n}
    has_int = any(x.may_be_int or x.type.dtype.kind in "biu" for x in (a, b))
    may_be_int = has_int and not arrays and dtype.kind in "fc" and widening.is_watched()
    return Numeric(Type(tuple(map(max, zip(*shapes, strict=True))), dtype), weak, tuple(sorted(varying)), may_be_int)


def _widened(form: Form, x: Any) -> Form:
    if isinstance(form, Optional):
        return _optional(form, x)
    if isinstance(x, Sometimes) or _is_missing(x):
        return _optional(Optional(form, x.missing if isinstance(x, Sometimes) else x), x)
    if isinstance(form, Jumping):
        return Jumping(form.possible | x.possible)
    if isinstance(form, Worded) and words.is_word(x):
        return Worded(words.options_of(*form.options, x))
    other = _opened(x, True)
    if isinstance(form, Viewed) and isinstance(other, Viewed) and form.parent is other.parent and form.key == other.key:
        return form
    form, other = (y.copied if isinstance(y, Viewed) else y for y in (form, other))
    if isinstance(form, Numeric) and isinstance(other, Numeric):
        common = _common(form, other)
        return common if bool(form.type.shape) == bool(other.type.shape) else Optional(common, NUMBER)
    if isinstance(form, Nested | Listed) and isinstance(other, Nested | Listed) and form.kind is other.kind:
        if isinstance(form, Nested) and isinstance(other, Nested) and form.keys == other.keys:
            return replace(form, parts=tuple(map(widened, form.parts, (parts_of(x) or {}).values())))
        if form.kind in (list, Contents):
            return _longer(form if isinstance(form, Listed) else _listed(_example(form)), _listed(x))
    raise ClashError(_described(form), _described(other))


def _example(form: Form) -> Any:
    if isinstance(form, Optional | Viewed):
        return _example(form.form if isinstance(form, Optional) else form.copied)
    if isinstance(form, Nested):
        return assembled(form.kind, form.keys, list(map(_example, form.parts)))
    flat = Flat()
    flat.add(form, IRRELEVANT)
    return Rebuilt(iter(flat.values)).take(form)


def _longer(a: Listed, b: Listed) -> Listed:
    most = None if a.most is None or b.most is None else max(a.most, b.most)
    item = a.item.joined(b.item) if a.item else b.item
    return Listed(a.kind, item, max(a.capacity, b.capacity), most, a.loops | b.loops)


class Flat:
    """The values of variables on one path."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.buffers: list[Any] = []  # for each array among them, where it came from, or None
        self.containers: list[Any] = []  # the lists, dicts and objects that were taken apart

    def add(self, form: Form, x: Any) -> None:
        if isinstance(form, Numeric):
            self._add_numeric(form, x)
        elif isinstance(form, Viewed):
            indices = [0 if x is IRRELEVANT else x.key[axis] for axis, kind in enumerate(form.key) if kind is int]
            self.values += [converted(index, INDEX)._read() for index in indices]
        elif isinstance(form, Nested):
            self.containers += [x] * (x is not IRRELEVANT and not isinstance(x, tuple))
            parts = [x] * len(form.parts) if x is IRRELEVANT else (parts_of(x) or {}).values()
            for inner, part in zip(form.parts, parts, strict=True):
                self.add(inner, part)
        elif isinstance(form, Listed):
            self.containers += [x.whole if isinstance(x, lists.Row) else x] * isinstance(x, list | lists.Row)
            contents = lists.packed([] if x is IRRELEVANT else x)
            buffer = contents.resized(form.item, form.capacity) if form.item else contents.buffer
            self.values += [buffer._read(), to_array(contents.count)._read()]
        elif isinstance(form, Worded):
            self.values.append(INDEX.type(0) if x is IRRELEVANT else words.index_in(form.options, x)._read())
        elif isinstance(form, Optional):
            self._add_optional(form, x)
        elif isinstance(form, Jumping):
            self.values.append(to_array(min(form.possible) if x is IRRELEVANT else x.way)._read())

    def _add_numeric(self, form: Numeric, x: Any) -> None:
        shape, dtype, _ = form.type
        self.buffers += [x if is_buffer(x) else None] * bool(shape)
        if x is IRRELEVANT:
            self.values += [zeros_like(form.type), *[INDEX.type(0)] * len(form.varying)]
        elif form.varying and is_buffer(x):
            padded = pad(converted(x, dtype), Padded(form.varying, xp.zeros(shape, dtype)))
            self.values += [part._read() for part in (padded.buffer, *padded.lengths)]
        else:
            self.values += [
                broadcast_to(converted(x, dtype)._read(), shape),
                *(np.int64(shape[n]) for n in form.varying),
            ]
        if form.may_be_int:
            self.values.append(to_array(x is not IRRELEVANT and widening.is_int(x))._read())

    def _add_optional(self, form: Optional, x: Any) -> None:
        if isinstance(x, Sometimes) and x.missing is form.missing:
            self.values.append(x.present)
            self.add(form.form, x.value)
        else:
            x = IRRELEVANT if x is form.missing else x
            self.values.append(np.bool_(is_buffer(x) if form.missing is NUMBER else x is not IRRELEVANT))
            self.add(form.form, x)


class Rebuilt:
    """Makes variables' values from what `Flat` has listed."""

    def __init__(self, values: Iterator[Value]) -> None:
        self._values = values
        self.buffers: list[Array] = []
        self.containers: list[Any] = []

    def take(self, form: Form) -> Any:
        if isinstance(form, Numeric):
            return self._numeric(form)
        if isinstance(form, Viewed):
            key = [settled(Array(next(self._values), weak=True)) if kind is int else kind for kind in form.key]
            return View(form.parent, tuple(key), is_chosen=True)
        if isinstance(form, Nested):
            return self._container(assembled(form.kind, form.keys, list(map(self.take, form.parts))))
        if isinstance(form, Listed):
            buffer, count = Array(next(self._values)), settled(Array(next(self._values), weak=True))
            return self._container(form.kind([lists.Packed(form.item, buffer, count, form.most, form.loops)]))
        if isinstance(form, Worded):
            index = settled(Array(next(self._values), weak=True))
            return words.Word(form.options, index) if isinstance(index, Array) else form.options[index]
        if isinstance(form, Optional):
            present, inner = next(self._values), self.take(form.form)
            if isinstance(present, Tracer) or (form.missing is NUMBER and not present):
                return Sometimes(inner, present, form.missing)
            return inner if present else form.missing
        if isinstance(form, Jumping):
            way = settled(Array(next(self._values), weak=True))
            return Jump(frozenset([way]) if type(way) is int else form.possible, way)
        return form.value

    def _numeric(self, form: Numeric) -> Any:
        array = Array(next(self._values), form.weak)
        if form.varying:
            leaves, structure = tree.flatten(
                Padded(form.varying, array, *(Array(next(self._values)) for _ in form.varying))
            )
            array = structure.unflatten(leaves)  # type: ignore[assignment]
        self.buffers += [array] * bool(form.type.shape)
        if form.may_be_int:
            return widening.flagged(array, Array(next(self._values)))
        return settled(array)

    def _container(self, made: Any) -> Any:
        if not isinstance(made, tuple):
            self.containers.append(made)
            note_birth(holder_of(made))
        return made
