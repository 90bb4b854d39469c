"""What the lowest layers need from higher ones, which they may not import. `pullback.wiring` provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from pullback.core.primitive import Params, Primitive
from pullback.core.program import Program
from pullback.core.types import FlatFunction, Value

Process: TypeAlias = Callable[[Primitive, Sequence[Value], Params], Any]


class Backend(Protocol):
    def compile_program(self, program: Program, donated: Mapping[int, int]) -> FlatFunction:
        """For dense values. `donated` maps inputs to the outputs that overwrite them, which are not returned."""


class Gpu(Backend, Protocol):
    """The back end for "cuda", which also owns the values that are there."""

    def number(self) -> int: ...
    def marker(self) -> Value: ...
    def counting(self, count: int) -> Value: ...
    def exported(self, x: Value, copy: bool | None = None, **options: Any) -> Any: ...
    def imported(self, source: Any, copy: bool | None) -> tuple[Value, bool]: ...


class Services(NamedTuple):
    cpu: Callable[[], Backend]  # a back end is slow to import, so it is asked for when it is needed
    gpu: Callable[[], Gpu]
    lengths: Callable[[], Any]  # the package of that name, which few programs need
    eager: Callable[[], Any]  # the CPU's package of that name, with kernels for large arrays
    map_stacks: Process  # stages a primitive on each entry of some stacks
    apply_sparse: Process  # runs a primitive that has met a value of `core.sparse`
    predict_stypes: Callable[[Primitive, Sequence[Value], Params], Sequence[str]]  # of what that would return
    compile_sparse: Callable[[Backend, Program, Sequence[str], Mapping[int, int]], FlatFunction]
    store_like: Callable[[Value, Value], Value]
    from_scipy: Callable[[Any], Value]
    scipy_remedy: Callable[
        ..., str
    ]  # what to call in place of the function of SciPy that runs, or that raised an error


_provided: list[Services] = []


def provide(given: Services) -> None:
    _provided[:] = [given]


def services() -> Services:
    return _provided[0]
