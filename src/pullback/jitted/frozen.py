"""Warns when a number or NumPy array that a compiled function has built in is changed outside it."""

from __future__ import annotations

import dataclasses
import functools
import gc
import time
from types import CellType, FunctionType
from typing import Any

import numpy as np

from pullback.core.alike import defines_equality, exact_key
from pullback.core.array import Array
from pullback.core.errors import Place, SurpriseWarning, surprise
from pullback.core.program import Constant, Program
from pullback.core.sparse import Sparse
from pullback.jitted.objects import is_constant
from pullback.jitted.signature import Call
from pullback.jitted.traced import Traced
from pullback.jitted.tracing import trace

_NAMED = 3  # changed values, in a warning


def still_serves(traced: Traced, handles: list[Array], call: Call) -> bool:
    """It does unless an array of ours has taken the place of a frozen value, or a text that matters has changed."""
    guards, start = traced.guards, time.monotonic()
    audit = guards.audit_is_due()
    changes = guards.changes(audit)
    if guards.rule_out(changes) or any(isinstance(now, Array) for now in changes.values()):
        return False
    serves = not changes or _serves_despite(changes, traced, handles, call)
    if serves and traced.unrepeated:
        deed, remedy = traced.unrepeated
        surprise(f"jit: {call.title} {deed} only while it is traced, so this call repeats the first's values", remedy)
        traced.unrepeated = None
    if audit or changes:
        guards.allowance.charge(start)
    return serves


def _serves_despite(changes: dict[int, Any], traced: Traced, handles: list[Array], call: Call) -> bool:
    """The function may have ignored a value, so before a warning it is traced again, to see if anything differs."""
    guards = traced.guards
    differs = _would_differ(traced, handles, call)
    traced.shortcuts.clear()  # they have the old steps
    changes = guards.changes(audit=True)  # the new trace has seen them all, and may have made some
    if not differs:
        return guards.accept(changes)
    if guards.rule_out(changes):
        return False
    if texts := guards.texts(changes):
        guards.require(texts)
        return False
    if names := list(dict.fromkeys(guards.names[number] for number in changes)):
        what = " or ".join(names[:_NAMED]) + " or another value" * (len(names) > _NAMED)
        cause = f"jit: {what} has changed, but {call.title} keeps the value that it was traced with"
        surprise(cause, "Pass it as an argument, or make it a pb.Array.")
        guards.ignore(names)
    return True


def _would_differ(traced: Traced, handles: list[Array], call: Call) -> bool:
    try:
        again, its_handles = trace(call, traced.staged_by)
    except SurpriseWarning:  # from a compiled function inside it
        raise
    except Exception:
        return True
    same_arrays = list(map(id, handles)) == list(map(id, its_handles))  # a number may pick one, as in `weights[k]`
    return not same_arrays or not _same(traced.program, again.program) or _effects(traced) != _effects(again)


def _effects(traced: Traced) -> tuple[Any, ...]:
    rebinds = [(id(slot.root), slot.path, nesting) for slot, nesting in traced.rebinds]
    return traced.result, traced.read, traced.written, traced.weak, traced.assigned, rebinds


def _listing(program: Program) -> list[Any]:
    """With a number in place of each variable."""
    numbers = {var: n for n, var in enumerate([*program.inputs, *(var for op in program.ops for var in op.outputs)])}

    def named(atoms: Any) -> list[Any]:
        return [(x.value,) if type(x) is Constant else numbers[x] for x in atoms]

    steps = [(op.primitive.name, named(op.inputs), op.params) for op in program.ops]
    return [program.input_types, steps, named(program.outputs)]


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Place):
        return True
    if isinstance(a, Program):
        return _same(_listing(a), _listing(b))
    if isinstance(a, np.ndarray | np.generic):
        return a.dtype == b.dtype and a.shape == b.shape and bool(a.tobytes() == b.tobytes())
    if isinstance(a, Sparse):
        return _same((a.shape, a.pattern, a.values), (b.shape, b.pattern, b.values))
    if isinstance(a, float | complex):
        return exact_key(a) == exact_key(b)
    if isinstance(a, dict):
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if callable(a):  # each trace makes its own
        return _same(_constants_in(a), _constants_in(b))
    return not defines_equality(a) or bool(a == b)


def _constants_in(function: Any) -> list[Any]:
    """The code and the numbers that it closes over, such as those that `pure_callback` passes on."""
    constants, waiting, seen = [], [function], set()
    while waiting:
        x = waiting.pop()
        if is_constant(x):
            constants.append(x)
        elif id(x) not in seen and not isinstance(x, Place | Program | type):
            seen.add(id(x))
            if isinstance(x, FunctionType):
                waiting += [x.__code__, x.__defaults__, x.__kwdefaults__, x.__closure__]
            elif isinstance(x, CellType | functools.partial | tuple | list | dict):
                waiting += gc.get_referents(x)
            elif callable(x) and dataclasses.is_dataclass(x):
                waiting += [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    return constants
