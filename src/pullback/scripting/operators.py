"""Python's operators, on whatever a script may hold."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.core.types import BOOL, INDEX
from pullback.primitives.elementwise import where
from pullback.scripting import aliases, lists, matrices, numbers, prelude, stored, text, views, widening, words
from pullback.scripting.absent import NUMBER, Sometimes, present
from pullback.scripting.branches import Thunk, all_of, negated, truth
from pullback.scripting.forms import holder_of, parts_of
from pullback.scripting.iteration import Generator, Items
from pullback.scripting.known import known, settled
from pullback.scripting.numbers import is_numeric, is_python_number
from pullback.scripting.outline import Computed
from pullback.scripting.rearranging import note_order
from pullback.scripting.recursion import run
from pullback.scripting.regions import current, note_birth, refusal
from pullback.scripting.source import users_method
from pullback.scripting.views import View, is_buffer, is_traced, load

_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_TEXTS = (str, Computed, words.Word)
_SEQUENCES = (list, tuple, lists.Row)


def holds_traced(x: Any) -> bool:
    """Whether Python's own `==` or `hash` could not be trusted with it."""
    if isinstance(x, Array | View | Sometimes | Items | Generator | Computed | words.Word | lists.Packed | lists.Row):
        return True
    return any(map(holds_traced, (x.start, x.stop, x.step) if type(x) is slice else (parts_of(x) or {}).values()))


def operand(x: Any) -> Any:
    """For an operator or a function of arrays."""
    x = present(x)
    if lists.is_packed(x):
        return lists.as_array(x)
    return type(x)(map(operand, x)) if type(x) in (list, tuple) else load(x)


def _function(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]


def _is_filled(x: Any) -> bool:
    return type(x) is Sometimes and x.missing is NUMBER


def _on_filled(name: str, a: Any, b: Any) -> Any:
    """A number that will become an array may take part as that array, wherever it would be broadcast to it."""
    filled = [x for x in (a, b) if _is_filled(x)]
    values = [x.value if _is_filled(x) else present(x) for x in (a, b)]
    if name == "matmul" or not all(map(is_numeric, values)):
        return binary(name, present(a), present(b))
    shapes = [load(x).shape for x in values if is_buffer(x)]
    if any(type(n) is not int for shape in shapes for n in shape):
        return binary(name, present(a), present(b))
    if len(shapes) > len(filled):  # the other is surely an array, which must give the result its shape
        other = load(b if _is_filled(a) else a).shape
        return binary(name, *values) if np.broadcast_shapes(*shapes) == other else binary(name, present(a), present(b))
    if len(set(shapes)) > 1:
        return binary(name, present(a), present(b))
    return Sometimes(binary(name, *values), (Array(filled[0].present) | Array(filled[-1].present))._read(), NUMBER)


def _on_numbers(name: str, a: Any, b: Any) -> Any:
    if is_python_number(a) and is_python_number(b):
        a, b = (load(x) if name in (*_MIRRORED, "and", "or", "xor") else _counted(load(x)) for x in (a, b))
        return settled(numbers.arithmetic(name, a, b))
    ours = [views.as_ours(x) if isinstance(x, np.ndarray) else operand(x) for x in (a, b)]
    result = views.fresh(_function(name)(*ours))
    return result if name == "matmul" else note_order(result, a, b)


def _counted(x: Any) -> Any:
    """Python's bools are ints in arithmetic."""
    return numbers.to_int(x) if isinstance(x, Array) and x._weak and x.dtype == BOOL else x


def _on_sequences(name: str, a: Any, b: Any) -> Any:
    if name in _MIRRORED:
        if all(isinstance(x, _SEQUENCES) for x in (a, b)) and isinstance(a, tuple) == isinstance(b, tuple):
            return run(prelude.compared, _function(name), a, b) if holds_traced((a, b)) else _function(name)(a, b)
    elif name == "add" and any(map(lists.is_packed, (a, b))) and all(isinstance(x, list | lists.Row) for x in (a, b)):
        run(prelude.extend, both := note_birth([lists.packed(a)] if lists.is_packed(a) else list(a)), b)
        return both
    result = _function(name)(*(lists.unpacked(x) if isinstance(x, _SEQUENCES) else known(x) for x in (a, b)))
    return note_birth(result) if isinstance(result, list) else result


def binary(name: str, a: Any, b: Any) -> Any:
    if type(a) in (int, float) and type(b) in (int, float):
        return _function(name)(a, b)
    if _is_filled(a) or _is_filled(b):
        return _on_filled(name, a, b)
    if name in ("eq", "ne") and (a is None or b is None) and Sometimes in (type(a), type(b)):
        return _is_same(a, b) if name == "eq" else negated(_is_same(a, b))
    a, b = matrices.operands(name, *(given := (present(a), present(b))))
    for x, y, method in ((a, b, name), (b, a, _MIRRORED.get(name, f"r{name}"))):
        if (own := users_method(x, f"__{method}__")) and (result := run(own, x, y)) is not NotImplemented:
            return result
    if name in ("eq", "ne") and words.Word in (type(a), type(b)) and all(x is None or words.is_word(x) for x in (a, b)):
        return words.are_equal(a, b) if name == "eq" else negated(words.are_equal(a, b))
    a, b = words.spelt(a), words.spelt(b)
    if isinstance(a, _TEXTS) and (name == "mod" or (name == "add" and isinstance(b, _TEXTS))):
        return text.computed(_function(name), a, b)
    is_array = any(is_buffer(x) for x in (a, b))
    if not is_array and (isinstance(a, _SEQUENCES) or isinstance(b, _SEQUENCES)):
        return _on_sequences(name, a, b)
    if holds_traced((a, b)) and all(is_numeric(x) or isinstance(x, _SEQUENCES) for x in (a, b)):
        return widening.of_operator(name, _on_numbers(name, a, b), a, b)
    if any(holds_traced(x) and not is_numeric(x) for x in (a, b)):
        raise refusal(f"this operator cannot take a {type(a).__name__} and a {type(b).__name__} of traced values", "")
    result = matrices.made(stored.of_operator(name, _function(name)(load(a), load(b)), *given), a, b)
    return note_birth(result) if isinstance(result, dict | set) else note_order(views.fresh(result), a, b)


def unary(name: str, x: Any) -> Any:
    if _is_filled(x):
        return Sometimes(unary(name, x.value), x.present, NUMBER)
    if own := users_method(x := present(x), f"__{name}__"):
        return run(own, x)
    stored.require_readable(x)
    stored.note_use(name, (x,))
    result = views.fresh(stored.noted(name, _function(name)(_counted(load(x))), (x,)))
    return note_order(widening.of_operator(name, result, x), x)


def is_changeable(x: Any) -> bool:
    return is_buffer(x) or id(x) in current().session.zero_dimensional


def augmented(name: str, a: Any, b: Any) -> Any:
    """`a += b` and its kin. Returns the new `a`."""
    if _is_filled(a):  # the array is this variable's own, or has a link to the one that it may be
        new = binary(name, a, b)
        if not is_buffer(value := new.value if _is_filled(new) else new) or load(value).shape != a.value.shape:
            return augmented(name, present(a), b)
        return _overwritten(a, new)
    a = present(a)
    if matrices.is_matrix(a) or matrices.is_matrix(b):
        matrices.operands(name, a, b)
    if matrices.is_editable(a):
        matrices.will_edit(a)
        return _function(f"i{name}")(a, load(present(b)))
    if matrices.is_never_in_place(name, a, b):
        return binary(name, a, b)
    if (values := matrices.scaled_in_place(name, a, b)) is not None:
        augmented(name, values, b)
        return a
    if is_changeable(a):
        aliases.require_writable(views.base(a))
        views.overwrite(a, _function(f"i{name}")(load(a), operand(b.value if _fits(b, a) else b)))
        return a
    if own := users_method(a, f"__i{name}__"):
        return run(own, a, present(b))
    if isinstance(a, list) and name == "add":
        run(prelude.extend, a, b)
        return a
    if isinstance(a, list | dict | set):
        current().will_change(lists.unpack(a))
        return _function(f"i{name}")(a, known(present(b)))
    if isinstance(a, lists.Row):
        lists.unpack(a)
    return binary(name, a, b)


def _fits(x: Any, target: Any) -> bool:
    return _is_filled(x) and x.value.shape == load(target).shape


def _overwritten(old: Sometimes, new: Any) -> Any:
    value = load(new.value if _is_filled(new) else new)
    if value.dtype != old.value.dtype:
        raise error(TypeError, f"script: {value.dtype} is added in place to what may be an array of {old.value.dtype}")
    # Other names see the change only if it is an array already. If it is still a number, they keep that.
    aliases.write(old.value, where(old.present, value._read(), old.value._read()))
    for other, same, _ in [(old.value, np.True_, None), *aliases.links_of(old.value)]:
        aliases.link(value, other, same if same is None else where(old.present, same, np.False_))
    return Sometimes(value, new.present, NUMBER) if _is_filled(new) else value


def _is_same(a: Any, b: Any) -> Any:
    if a is b:
        return True
    if type(b) is Sometimes or (is_traced(b) and not is_traced(a)):
        a, b = b, a
    if type(a) is Sometimes and b is None:
        return a.missing is None and negated(Array(a.present, weak=True))
    a, b = present(a), present(b)
    if words.Word in (type(a), type(b)) and words.is_word(a) and words.is_word(b):
        if not any(type(option) is str for option in words.options_of(a, b)):
            return words.are_equal(a, b)
        raise refusal("`is` cannot tell whether two texts are one object", "Use ==.")
    if isinstance(a, Array) and not a.ndim and is_numeric(b) and not is_buffer(b):
        if type(b) is bool:
            return a._weak and a.dtype == BOOL and truth(a == b)
        raise refusal("`is` cannot tell whether two numbers are one object", "Use ==.")
    if isinstance(a, View) and isinstance(b, View) and a.parent is b.parent and (a.is_chosen or b.is_chosen):
        raise refusal("only the run could tell whether these are one array", "Keep a flag that says so.")
    for other, same, _ in aliases.links_of(a):
        if other is views.base(b) and same is None:
            raise refusal("only the run could tell whether these are one array", "Keep a flag that says so.")
        if other is b and same is not None:
            return settled(Array(same, weak=True))
    is_copied = [parts_of(x) is not None and not isinstance(x, tuple) for x in (a, b)]
    if all(is_copied) and all(id(holder_of(x)) in current().session.unwritable for x in (a, b)):
        raise refusal("only the run could tell whether these are one object", "Keep a flag that says so.")
    return False


def _is_in(x: Any, whole: Any) -> Any:
    x, whole = present(x), present(whole)
    if own := users_method(whole, "__contains__"):
        return truth(run(own, whole, x))
    if type(whole) is str and type(x) is words.Word:
        return truth(xp.asarray([option in whole for option in x.options])[x.index])
    if is_buffer(whole):
        return truth(xp.any(binary("eq", whole, x)) if is_traced(whole) or is_traced(x) else load(x) in load(whole))
    if isinstance(whole, dict) and not holds_traced(x):
        held = whole.get(x)
        return Array(held.present, weak=True) if type(held) is Sometimes and held.missing is not None else x in whole
    return run(prelude.contains, whole, x) if holds_traced((x, whole)) else x in whole


def _compared(name: str, a: Any, b: Any) -> Any:
    if name in ("is", "is not", "in", "not in"):
        holds = _is_same(a, b) if name.startswith("is") else _is_in(a, b)
        return negated(holds) if "not" in name else holds
    return binary(name, a, b)


def compare(left: Any, name: str, right: Thunk, *rest: Any) -> Any:
    """`left < right() < ...`, where `rest` has further names and operands."""
    middle = right()
    return all_of(lambda: _compared(name, left, middle), *[lambda: compare(middle, *rest)] * bool(rest))


def extreme(is_max: bool, *args: Any, **kwargs: Any) -> Any:
    """`min` and `max`, which keep the first of equal items."""
    if kwargs or len(args) < 2 or not all(is_numeric(x) and not is_buffer(x) for x in args):
        return run(prelude.extreme, args[0] if len(args) == 1 else args, is_max, **kwargs)
    if not any(map(is_traced, args)):
        return (max if is_max else min)(args)
    dtype, weak = numbers.common_type(*((x.dtype, x._weak) for x in map(to_array, args)))
    best, *others = (numbers.converted(x, dtype) for x in args)
    is_int = widening.is_watched() and widening.is_int(args[0])
    for x, given in zip(others, args[1:], strict=True):
        if dtype == INDEX:  # whose bounds can then be proved
            best = (xp.maximum if is_max else xp.minimum)(best, x)
        else:
            best = xp.where(wins := x > best if is_max else x < best, x, best)
            if widening.is_watched() and (is_int is not False or widening.is_int(given) is not False):
                is_int = xp.where(wins, widening.is_int(given), is_int)
    return widening.flagged(Array(best._read(), weak), is_int)
