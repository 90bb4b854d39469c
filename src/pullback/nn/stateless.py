"""`functional_call`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pullback.core.array import Array
from pullback.core.errors import error, surprise
from pullback.nn.module import Module, with_arrays
from pullback.numpy.conversion import asarray


def _by_name(given: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for part in given if isinstance(given, list | tuple) else [given]:
        entries = part._state() if isinstance(part, Module) else part
        if not isinstance(entries, Mapping):
            cause = f"functional_call: expected a dict of arrays or a module, got {type(part).__name__}"
            raise error(TypeError, cause, "Pass dict(module.named_parameters()), or a dict with some of its names.")
        if repeated := named.keys() & entries.keys():
            raise error(ValueError, f"functional_call: {min(repeated)!r} is in more than one of the dicts")
        named |= entries
    return named


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Module | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
) -> Any:
    """Calls a module with other arrays in place of its parameters or buffers. Derivatives reach those arrays.

    They come from a dict with names as in `state_dict`, from several dicts, or from another module. An array that is
    not named stays the module's own, unless `strict` makes that an error. `args` is a tuple, or the only argument.
    """
    if not isinstance(module, Module):
        raise error(TypeError, f"functional_call: expected a module, got {type(module).__name__}")
    own, given = module._state(), _by_name(parameter_and_buffer_dicts)
    chosen: dict[int, Any] = {}
    for name, value in given.items():
        if name not in own:
            cause, remedy = f"functional_call: the module has no array {name!r}", "Use the names in its state_dict()."
            if strict:
                raise error(ValueError, cause, remedy)
            surprise(f"{cause}, so that entry is not used", remedy)
        elif chosen.setdefault(id(own[name]), value) is not value:
            cause = f"functional_call: {name!r} is tied to another name, which was given another array"
            raise error(ValueError, cause, "Give it under one of its names.")
    if strict and (missing := [name for name, x in own.items() if id(x) not in chosen]):
        raise error(ValueError, f"functional_call: there is no entry for {', '.join(map(repr, missing))}")
    arrays: dict[int, Array] = {key: asarray(value) for key, value in chosen.items()}
    positional = () if args is None else args if isinstance(args, tuple) else (args,)
    return with_arrays(module, arrays)(*positional, **kwargs or {})
