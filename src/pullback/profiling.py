"""`profile`: where a compiled function spends its time."""

from __future__ import annotations

import linecache
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback.backends.cpu import _runtime, executable, llvm
from pullback.backends.cpu.emitter import Emitted
from pullback.compiler.loops.laps import EMPTY, Origin, add_laps
from pullback.core.devices import CUDA, device_of
from pullback.core.errors import Place, error
from pullback.core.native_code import native
from pullback.core.program import Program
from pullback.core.services import services
from pullback.core.sparse import is_transformed
from pullback.core.trace import thread
from pullback.core.types import FlatFunction, Value, stype_of
from pullback.jitted.function import prepared_call
from pullback.scripting.function import Script

_SECONDS = 0.2  # that each of the two measurements goes on for, after a first call
_SHOWN = 20  # lines


class Line(NamedTuple):
    """The seconds that one call spends on a line of source."""

    file: str
    line: int
    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


class Profile(NamedTuple):
    """The `seconds` of one call, and its `lines`, slowest first."""

    seconds: float
    lines: list[Line]

    def __repr__(self) -> str:
        unit, factor = next(x for x in (("s", 1), ("ms", 1e3), ("us", 1e6)) if self.seconds * x[1] >= 1 or x[1] == 1e6)
        rows = [f"one call: {self.seconds * factor:.3g} {unit}", f"share  forward backward  (in {unit})"]
        for x in self.lines[:_SHOWN]:
            text = f"{Place(x.file, x.line)}: {linecache.getline(x.file, x.line).strip()}"
            rows.append(f"{x.total / self.seconds:5.0%} {x.forward * factor:8.2f} {x.backward * factor:8.2f}  {text}")
        if rest := self.lines[_SHOWN:]:
            rows.append(f"{sum(x.total for x in rest) / self.seconds:5.0%} in {len(rest)} more lines")
        return "\n".join(rows)


class _Timing:
    """A back end whose code reads the clock between stretches, on the calling thread."""

    def compile_program(self, program: Program, donated: Mapping[int, int]) -> FlatFunction:
        target = llvm.host_target()
        routine = executable.routine_for(program, target, donated)
        self._stretches = add_laps(routine)
        self._laps = np.zeros((len(self._stretches), 2), np.int64)  # the nanoseconds and the visits of each
        run = executable.load(program, Emitted(routine, target.native_half), donated)

        def timed(*values: Value) -> Sequence[Value]:
            _runtime.count_laps(self._laps.ctypes.data, len(self._laps))
            try:
                return run(*values)
            finally:
                _runtime.count_laps(0, 0)

        return timed

    def restart(self) -> None:
        self._laps[:] = 0

    def shares(self) -> dict[Origin, float]:
        nanoseconds, visits = self._laps.T
        # A stretch that is as short as the empty one may come out below zero, so it keeps a little.
        net = np.maximum(nanoseconds - visits * nanoseconds[EMPTY] / visits[EMPTY], visits)
        spent: Counter[Origin] = Counter()
        for work, duration in zip(self._stretches, net, strict=True):
            spent.update({origin: duration * part / work.total() for origin, part in work.items() if part and duration})
        return {origin: float(part / spent.total()) for origin, part in spent.items()}


def _median_time(run: FlatFunction, values: Sequence[Value], seconds: float) -> float:
    """Of the calls that fill so many seconds, or of one."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        before = time.perf_counter()
        run(*values)
        times.append(time.perf_counter() - before)
    return float(np.median(times))


def profile(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Prints and returns the time that `jit(f)(*args, **kwargs)` spends on each of your lines, forward and backward.

    The compiled function is run for about half a second, or four times if it prints or exchanges arrays between ranks.
    No array is written. Loops are timed with the clock. Where several lines are fused into one loop, they share its
    time by the cost of their operations.

    >>> report = pb.profile(pb.grad(lambda x: pb.sin(x).sum()), np.ones(100_000))
    one call: ...
    >>> report.lines[0].backward > 0
    True
    """
    traced, handles = f.prepared(args, kwargs) if isinstance(f, Script) else prepared_call(f, args, kwargs)
    values = [*traced.captured, *(handles[position]._read() for position in traced.read)]
    if any(device_of(x) == CUDA for x in values):
        raise error(ValueError, "profile times code on the CPU", "Use NVIDIA's Nsight Systems for arrays on a GPU.")
    if thread.staging or any(map(is_transformed, values)):
        raise error(TypeError, "profile is called inside a transform", "Call it outermost: pb.profile(pb.grad(f), x).")
    stypes, timing = tuple(map(stype_of, values)), _Timing()
    plain, timed = native(traced.program, stypes), services().compile_sparse(timing, traced.program, stypes, {})
    plain(*values), timed(*values)  # which touch their memory for the first time
    timing.restart()
    duration = 0 if traced.program.observables else _SECONDS  # every rank must make the same number of calls
    _median_time(timed, values, duration)
    seconds, shares = _median_time(plain, values, duration), timing.shares()
    lines = [
        Line(*place, *(seconds * shares.get(Origin(place, backward), 0.0) for backward in (False, True)))
        for place in dict.fromkeys(origin.place for origin in shares)
    ]
    report = Profile(seconds, sorted(lines, key=lambda line: -line.total))
    print(report)
    return report
