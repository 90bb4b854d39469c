"""Refuses those of SciPy's arguments that we lack."""

from __future__ import annotations

from pullback.core.errors import error


def refuse_given(who: str, remedy: str = "Leave it out.", /, **arguments: object) -> None:
    """Raises for an argument that is neither None nor False. For another default, pass `name=name != default`."""
    for name, given in arguments.items():
        if given is not None and given is not False:
            raise error(NotImplementedError, f"{who}: the argument `{name}` is not supported", remedy)
