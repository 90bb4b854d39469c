"""Refuses those of SciPy's arguments that we lack, and explains functions that cannot be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from pullback.core.errors import error


def refuse_given(who: str, remedy: str = "Leave it out.", /, **arguments: object) -> None:
    """Raises for an argument that is neither None nor False. For another default, pass `name=name != default`."""
    for name, given in arguments.items():
        if given is not None and given is not False:
            raise error(NotImplementedError, f"{who}: the argument `{name}` is not supported", remedy)


@contextlib.contextmanager
def advice_on_tracing() -> Iterator[None]:
    """Around the tracing of a function that the user has written for one of SciPy's solvers."""
    try:
        yield
    except (TypeError, ValueError) as failure:
        if "needs the value of a traced" in f"{failure} {failure.__cause__}":
            failure.add_note(
                "The function is traced, not called with numbers. Return a list, build arrays with pullback's "
                "functions, and branch with pb.where; or make the call inside a function under @pb.script, where NumPy "
                "and `if` work unchanged."
            )
        raise
