"""Refuses a call that would take one of the user's arrays from the CPU to the GPU.

A primitive on the GPU copies whatever operands are not there yet, since it cannot tell a user's array from the
positions, masks and zeros that our own functions make. So the check is made where the user's arguments first meet:

- `refuse_mixing` is called by the few helpers through which most functions read their operands, such as `promoted`;
- `combines` marks a function that does not pass them on as they are, or that adds arrays of its own;
- `Closure` is for what a loop or branch reads from outside. `jitted.devices` examines a whole compiled program.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.devices import CPU, CUDA, GPU_TRACES, device_of, mixed
from pullback.core.trace import thread
from pullback.core.tracebacks import present
from pullback.core.types import Type, Value, is_float, type_of

_F = TypeVar("_F", bound=Callable[..., Any])


def _values(nested: Any) -> list[Value]:
    """Those of the arrays in it, ours or NumPy's. Numbers, and so lists of them, belong to no device."""
    leaves = tree.flatten(nested)[0]
    return [x._value if isinstance(x, Array) else x for x in leaves if isinstance(x, Array | np.ndarray)]


def refuse_mixing(*operands: Any, beside: Any = ()) -> None:
    """Raises if an operand that is not a scalar is on the CPU, while another, or something `beside`, is on the GPU."""
    if not GPU_TRACES or thread.copying or thread.staging:
        return
    values = _values(operands)
    devices = set(map(device_of, [*values, *_values(beside)]))
    if CUDA in devices and None not in devices:  # what is staged is checked when its program runs
        for x in values:
            if x.shape and device_of(x) == CPU:
                raise mixed(f"a {Type(x.shape, x.dtype)}")


@contextmanager
def copying() -> Iterator[None]:
    """Inside, arrays on the CPU are copied to the GPU as they are needed."""
    before, thread.copying = thread.copying, True
    try:
        yield
    finally:
        thread.copying = before


def combines(*operands: str, indices: Sequence[str] = ()) -> Callable[[_F], _F]:
    """Checks the arguments of these names, unless a `device` is given, and then nothing inside the function.

    `indices` may be on the CPU when the operands are not, but not the other way round.
    """

    def decorate(function: _F) -> _F:
        signature = functools.cache(lambda: inspect.signature(function))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                if not GPU_TRACES or thread.copying:
                    return function(*args, **kwargs)
                return among_devices(args, kwargs)
            except Exception as failure:
                present(failure)
                raise

        def among_devices(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            given: dict[str, Any] = {}
            with suppress(TypeError):  # the call itself will say what is wrong with its arguments
                given = signature().bind(*args, **kwargs).arguments
            if not given.get("device"):
                refuse_mixing(*map(given.get, operands), beside=list(map(given.get, indices)))
            with copying():
                return function(*args, **kwargs)

        return cast(_F, checked)

    return decorate


class Closure:
    """Staging makes constants of the CPU's arrays that a function closes over, and would copy them unasked."""

    _on_cpu: Type | None = None

    def note(self, value: Value, is_operand: bool = False) -> Value:
        """For each value from outside. Scalars may be on the CPU, and so may a possible index that is no operand."""
        if value.ndim and (is_operand or is_float(value.dtype)) and device_of(value) == CPU:
            self._on_cpu = type_of(value)
        return value

    def refuse_mixing(self, values: Iterable[Value]) -> None:
        """`values` are operands or results of the staged function."""
        if self._on_cpu and CUDA in map(device_of, values):
            raise mixed(f"a {self._on_cpu}")
