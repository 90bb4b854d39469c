"""The output of a loop whose length only an execution can tell."""

from __future__ import annotations

from typing import Any, NoReturn

from pullback.core.errors import error
from pullback.core.types import DType, Value, type_of


class Stack:
    """One array for each trip of a loop. It is no `Array`, since those have a shape: it can only be compiled."""

    def __init__(self, value: Value) -> None:
        self._value = value
        self.shape: tuple[int | None, ...] = (None, *value.shape)
        self.dtype: DType = value.dtype

    def __repr__(self) -> str:
        return f"Stack({type_of(self._value)})"

    def _refuse(self, *args: Any, kind: type[Exception] = TypeError, **kwargs: Any) -> NoReturn:
        raise error(
            kind,
            "the data decide the length of this loop output, so it can only be an output of graph.compile",
            'Compute on it inside the loop, with the mode "sum" or "last", or let only the counter end the loop.',
        )

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(kind=AttributeError)

    __array__ = __bool__ = __len__ = __getitem__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
