"""Refuses a call that would take one of the user's arrays from the CPU to the GPU.

An operation on the GPU cannot tell such an array from the positions, masks and zeros that our own functions make, which
it must accept. The arguments of the array function that the user called can tell. Reading those from its frame, and
only when something is about to be copied, keeps the check out of the CPU's way. So an array function must not assign to
the parameters that are `counted`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.devices import CPU, device_of, mixed
from pullback.core.errors import is_ours
from pullback.core.types import Type, is_float

_MODULES = ("numpy", "fft", "linalg", "nn", "random", "sparse", "special")
_CONTROL = ("cond", "fori_loop", "scan", "while_loop")
_COPYING = ("backward", "fill", "setitem")  # these take their operand to where their array is
_POSITIONS = ("axes", "indices", "indptr", "key", "obj", "pad_width", "shape", "sorter")  # unless they hold floats


def array_functions() -> Iterator[Callable[..., Any]]:
    """Those that are loaded. Transforms, modules and optimisers are not among them: they call these as users do."""
    modules = filter(None, (sys.modules.get(f"pullback.{name}") for name in _MODULES))
    public = [getattr(module, name) for module in modules for name in module.__all__]
    control = [getattr(sys.modules["pullback"], name) for name in _CONTROL]
    members = [f for f in vars(Array).values() if not getattr(f, "__name__", "").startswith("_")]
    return filter(inspect.isfunction, [*public, *control, *members])


@functools.cache
def counted(code: CodeType) -> list[str] | None:
    """The parameters that take arrays or a device, or None if this is not the code of an array function."""
    function = next((f for f in array_functions() if f.__code__ is code), None)
    if function is None:
        return None
    names = () if code.co_name in _COPYING else inspect.signature(function).parameters
    kinds = {name: function.__annotations__.get(name, "Any") for name in names}
    return [name for name, kind in kinds.items() if name == "device" or kind == "Any" or "Array" in kind]


def _arguments() -> dict[str, Any]:
    """Those that are counted, of the outermost array function since the user's code."""
    frame: FrameType | None = sys._getframe(1)
    arguments = {}
    while frame and is_ours(frame.f_code.co_filename):
        if (names := counted(frame.f_code)) is not None:
            arguments = {name: frame.f_locals[name] for name in names}
        frame = frame.f_back
    return arguments


def refuse_mixing() -> None:
    arguments = _arguments()
    if arguments.get("device"):  # the user asks for the copy
        return
    for name, argument in arguments.items():
        for x in tree.flatten(argument)[0]:
            is_data = isinstance(x, Array | np.ndarray) and x.shape and (name not in _POSITIONS or is_float(x.dtype))
            if is_data and device_of(getattr(x, "_value", x)) == CPU:
                raise mixed(f"a {Type(x.shape, x.dtype)}")
