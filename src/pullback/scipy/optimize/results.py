"""What the solvers return, each with SciPy's attributes for that solver, and the `Bounds` that they take."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.scipy.optimize.problems import known
from pullback.scipy.results import Result

Messages = frozenset[tuple[int, str]]  # no tuple or dict, whose numbers a script would return as arrays


class _Untold(str):
    """The text for a status that only the run can tell. It may be printed, but nothing may be decided by it."""

    __slots__ = ()
    __hash__ = str.__hash__

    def _refuse(self, *other: object) -> bool:
        raise error(TypeError, "a solver's message is not known in traced code", "Test its `success` or `converged`.")

    __eq__ = __ne__ = __contains__ = startswith = endswith = _refuse


def message_of(messages: Mapping[int, str], status: Array) -> Any:
    """For many lanes, a list of them."""

    def text(code: Any) -> Any:
        return list(map(text, code)) if isinstance(code, list) else messages[code]

    return _Untold("The status is not known yet.") if (codes := known(status)) is None else text(codes)


@dataclasses.dataclass(eq=False, repr=False)
class Solved(Result):
    """Fields that the solver does not report are None, and are not among the keys."""

    _messages: Messages = dataclasses.field(metadata={"static": True})
    success: Array
    status: Array
    x: Array
    fun: Array
    nfev: Array
    njev: Array | None = None
    nit: Array | None = None
    jac: Array | None = None
    hess_inv: Any = None
    cost: Array | None = None
    grad: Array | None = None
    optimality: Array | None = None
    active_mask: Array | None = None
    cov_x: Array | None = None
    method: str | None = None

    @property
    def message(self) -> Any:
        return message_of(dict(self._messages), self.status)

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if getattr(self, name) is not None)


@dataclasses.dataclass(eq=False, repr=False)
class Root(Result):
    """As SciPy's `RootResults`."""

    root: Array
    iterations: Array
    function_calls: Array
    converged: Array
    method: str

    @property
    def flag(self) -> Any:
        return message_of({True: "converged", False: "convergence error"}, self.converged)


@dataclasses.dataclass(eq=False, repr=False)
class Bounds(Result):
    """Lower and upper bounds, which unlike SciPy's may be traced. Every search here keeps within them."""

    lb: Any = -np.inf
    ub: Any = np.inf
    keep_feasible: Any = False
