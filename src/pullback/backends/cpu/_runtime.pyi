"""The native runtime of compiled programs. Its sources are in `runtime/`; start at `runtime.h`."""

from collections.abc import Callable, Sequence
from typing import Any, Self, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

symbols: dict[str, int]
"""The addresses of the functions that generated code may call:

- `void pb_parallel(Context*, void (*task)(Context*, void *env, i64 chunk, i64 worker), void *env, i64 chunks)`
  runs each chunk once, until the status is set. `worker < threads()`. A task must not call it.
- `void pb_poll(Context*)` lets Python's signal handlers run, and sets the status if one raises.
- `void pb_callback(Context*, i64 number, void *table)` calls `callbacks[number](table)` with the GIL, and sets the
  status if that raises. A task must not call it.
- `void pb_commit(Context*)` makes later polls do nothing.
- `void pb_lap(i64 stretch)` does what `count_laps` has asked for on this thread, if anything.
- `void pb_fail(Context*, i64 site, i64 value)` sets the status. The lowest site's first value is reported.
- `void *pb_reserve(Context*, i64 number, i64 bytes)` grows a loop stack, keeping its contents, and returns its
  64-byte-aligned base, or sets the status and returns null. A task must not call it.
"""

def threads() -> int:
    """How many threads run a parallel loop, the caller included. `PULLBACK_NUM_THREADS` is read on first use."""

def count_laps(address: int, stretches: int, /) -> None:
    """Has `pb_lap` on this thread add to a table of `i64` nanoseconds and visits, by stretch. Zeros stop it."""

def empty(shape: Sequence[int], dtype: DTypeLike, /) -> NDArray[Any]:
    """`np.empty`, from the buffer pool if it is large."""

def run_chunks(address: int, chunks: int, /, *arguments: int | NDArray[Any]) -> None:
    """Calls `pb_parallel` without the GIL. The task's `env` is a table of the integers and of the arrays' addresses."""

@final
class Executable:
    """Calls `void entry(Context*, void **buffers)` at `address`, without the GIL.

    `buffers` points at the inputs, the outputs, and an uninitialised arena of `arena_bytes + worker_bytes * threads()`
    bytes that is aligned to 64. A `Context` starts with an `i64` status: once it is not zero, the code must return.
    An array whose first length is given as -1 may have any, and is passed as that `i64` followed by its address: for
    an output the code fills in both, and the entries are copied out.
    `owner` is kept alive. After `pb_fail`, the call raises what `on_failure(site, value)` returns.
    """

    def __new__(
        cls,
        address: int,
        inputs: Sequence[tuple[Sequence[int], DTypeLike]],
        outputs: Sequence[tuple[Sequence[int], DTypeLike]],
        arena_bytes: int,
        worker_bytes: int,
        stacks: int,
        owner: object,
        on_failure: Callable[[int, int], BaseException],
        callbacks: tuple[Callable[[int], None], ...] = (),
    ) -> Self: ...
    def __call__(self, *arrays: NDArray[Any] | np.generic) -> tuple[NDArray[Any], ...]: ...
