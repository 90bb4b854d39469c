"""Saving and restoring named arrays, for modules and optimisers alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.sparse import is_transformed
from pullback.core.views import link_snapshot
from pullback.numpy.conversion import read
from pullback.primitives.placement import moved
from pullback.transforms.tape.variables import lend


class Unmatched(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Stateful:
    def _state(self) -> dict[str, Array]:
        """The handles themselves. One may have several names."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Array]:
        """A snapshot of the arrays, by name. Later updates do not change it."""
        return {name: _snapshot(handle) for name, handle in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Stores each entry in the array of that name, in that array's dtype, or raises and changes nothing.

        A tied array needs only one of its names. Unless `strict`, names that only one side has are returned.
        """
        if not isinstance(state_dict, Mapping):
            raise error(TypeError, f"load_state_dict: expected a dict, got {type(state_dict).__name__}")
        handles = self._state()
        values = {name: Array(read(state_dict[name], x.dtype)) for name, x in handles.items() if name in state_dict}
        given = {id(handles[name]) for name in values}
        unmatched = Unmatched(
            [name for name, handle in handles.items() if id(handle) not in given],
            [name for name in state_dict if name not in handles],
        )
        faults = [
            *(f"{name!r} is missing" for name in unmatched.missing_keys if strict),
            *(f"{name!r} is unexpected" for name in unmatched.unexpected_keys if strict),
            *(
                f"{name!r} has the shape {value.shape} instead of {handles[name].shape}"
                for name, value in values.items()
                if value.shape != handles[name].shape
            ),
        ]
        if faults:
            raise error(ValueError, f"load_state_dict: {'; '.join(faults)}", "Nothing was changed.")
        for name, value in values.items():
            lend(handles[name], moved(value._read(), handles[name].device))
        return unmatched


def _snapshot(handle: Array) -> Array:
    snapshot = handle.detach()
    if is_transformed(value := handle._read()):
        lend(snapshot, value)
    link_snapshot(snapshot, handle, "state_dict()")
    return snapshot


def assign(handle: Array, value: Array) -> None:
    """Stores a constant of the handle's shape in it, in the handle's dtype and on its device."""
    handle._write(moved(read(value.detach(), handle.dtype), handle.device))
