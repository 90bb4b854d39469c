"""`solve_ivp` and `odeint`: their arguments and their results."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.trace import Tracer
from pullback.core.types import INDEX, DType, Value, real_dtype, type_of
from pullback.functional.control import integer, require_functions
from pullback.lengths.bounds import greatest, least
from pullback.lengths.recipes import lift, streamed
from pullback.numpy.arguments import known
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import (
    absolute,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    cast,
    equal,
    floor_divide,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    where,
)
from pullback.primitives.indexing import gather
from pullback.primitives.linalg import as_column, flipped
from pullback.primitives.shape import move_axis, reduce_sum, reshape_to, slice_axis
from pullback.scipy.arguments import refuse_given
from pullback.scipy.integrate.control import FAILED, FINISHED, STOPPED, Inputs
from pullback.scipy.integrate.curve import Curve, on_piece
from pullback.scipy.integrate.methods import METHODS
from pullback.scipy.integrate.problems import Event, Solved, as_state, as_times, checked, from_real, solved, tolerances
from pullback.scipy.integrate.trajectory import spoiled
from pullback.scipy.integrate.values import row
from pullback.scipy.results import Result
from pullback.transforms.control_flow.loop import Values, run_loop
from pullback.transforms.control_flow.stacks import entries_at

_MESSAGES = {
    FAILED: "Required step size is less than spacing between numbers.",
    FINISHED: "The solver successfully reached the end of the integration interval.",
    STOPPED: "A termination event occurred.",
}
_OUT_OF_STEPS = "More than `mxstep` steps were needed between two times, or the step size underflowed."
_ODEINT_TOLERANCE = 1.49012e-8
_ABOUT_JACOBIANS = ("jac", "jac_sparsity", "lband", "uband")  # ours is exact, and we find its pattern


class OdeSolution:
    """The solution at any time: `sol(t)` has the states along its first axis. Beyond the ends it extrapolates."""

    def __init__(self, curve: Curve, stop: Value, dtype: DType) -> None:
        self.__curve, self.__stop, self.__dtype = curve, stop, dtype

    def __call__(self, t: Any) -> Array:
        times, curve = as_times(t), self.__curve
        if times.ndim > 1:
            raise error(ValueError, f"sol: `t` has the shape {times.shape}", "Give a number or a vector.")
        is_point = bitwise_and(equal(curve.t0, self.__stop), not_equal(times, curve.t0))
        is_constant = bitwise_and(is_point, bitwise_not(curve.failed))  # as the solution is over no time at all
        times = where(is_constant, curve.t0, times)
        y = from_real(_where_reached(curve, curve.at(times), times, self.__stop, curve.failed), self.__dtype)
        return Array(move_axis(y, y.ndim - 1, 0))

    @property
    def ts(self) -> Array:
        """The times at which the solver's steps begin and end."""
        return _points(self.__curve, self.__stop, self.__dtype)[0]

    @property
    def t_min(self) -> Array:
        """The earliest time that the solution covers."""
        return Array(minimum(self.__curve.t0, self.__stop))

    @property
    def t_max(self) -> Array:
        """The latest time that the solution covers."""
        return Array(maximum(self.__curve.t0, self.__stop))


@dataclasses.dataclass(eq=False, repr=False)
class OdeResult(Result):
    """What `solve_ivp` returns. `status` is 0 at the end of the span, 1 at a terminal event, and -1 after a failure."""

    t: Array
    y: Array
    sol: OdeSolution | None
    t_events: list[Array] | None
    y_events: list[Array] | None
    nfev: Array
    njev: Array
    nlu: Array
    status: Array

    @property
    def success(self) -> Array:
        return self.status >= 0

    @property
    def message(self) -> str:
        status = known(self.status._read())
        return "See `status`." if status is None or status.shape else _MESSAGES[int(status)]


def _where_reached(curve: Curve, y: Value, times: Value, stop: Value, applies: Value = np.True_) -> Value:
    """States, with NaN for the times past `stop`."""
    missed = bitwise_and(applies, less(curve.sense * stop, curve.sense * times))
    return spoiled(y, as_column(missed))


def _listed(stack: Value, length: Value, transposed: bool = False, table: Value = None) -> Array:
    """The array of a stack's first entries. Unless that is `transposed`, they lie along its first axis.

    A stack that may be empty comes with a `table`, as `streamed` takes it.
    """
    if not type_of(stack).stacked:
        x = flipped(stack) if transposed else stack
        if not isinstance(length, Tracer):
            return Array(slice_axis(x, int(transposed), 0, int(length)))
        return Array(lift(x, (x.shape[0], length) if transposed else (length, *x.shape[1:])))
    lengths = (*stack.shape, length) if transposed else (length, *stack.shape)
    return Array(streamed(stack, lengths, stack if table is None else table))


def _events(who: str, events: Any, args: Sequence[Any]) -> list[Event]:
    found = []
    for event in [events] if callable(events) else [] if events is None else events:
        require_functions(who, "An event is a function of (t, y).", event)
        terminal, direction = getattr(event, "terminal", None) or 0, getattr(event, "direction", 0)
        if terminal < 0 or int(terminal) != terminal:
            raise error(
                ValueError, f"{who}: The `terminal` attribute of each event must be a boolean or positive integer"
            )
        function = lambda t, y, event=event: event(t, y, *args)
        found.append(Event(function, int(direction > 0) - int(direction < 0), int(terminal) or math.inf))
    return found


def _occurrences(curve: Curve, stop: Value, dtype: DType) -> tuple[Value, list[Array], list[Array]]:
    """Where the solve stopped, and for each event the times and the states of its occurrences."""
    problem = curve.problem
    totals = entries_at(curve.path.crossings, curve.path.count - 1)
    counts = [row(totals, k) for k in range(len(problem.limits))]

    def listed(which: int, count: Value) -> Values:
        def each(index: Value, *_: Values) -> tuple[Value, Values, Values]:
            t, y = curve.event(which, index)
            return np.True_, [], [cast(t, real_dtype(dtype)), from_real(y, dtype)]

        return run_loop(each, count, [], [], None).ys

    if min(problem.limits) < math.inf:  # the last step may have gone on past it, to further events
        latest = [curve.event(k, count - 1)[0] for k, count in enumerate(counts)]
        for t, count, limit in zip(latest, counts, problem.limits, strict=True):
            if limit < math.inf:
                stop = where(
                    bitwise_and(less_equal(limit, count), less_equal(curve.sense * t, curve.sense * stop)), t, stop
                )
        late = (
            bitwise_and(less(0, n), less(curve.sense * stop, curve.sense * t))
            for t, n in zip(latest, counts, strict=True)
        )
        counts = [count - cast(flag, INDEX) for count, flag in zip(counts, late, strict=True)]
    t_events, y_events = [], []
    for k, (count, limit) in enumerate(zip(counts, problem.limits, strict=True)):
        count = least(count, int(limit)) if isinstance(count, Tracer) and limit < math.inf else count
        times, states = listed(k, count)
        all_times, all_states = listed(k, maximum(count, 1)) if type_of(times).stacked else (times, states)
        t_events.append(_listed(times, count, table=all_times))
        y_events.append(_listed(states, count, table=all_states))
    return stop, t_events, y_events


def _points(curve: Curve, stop: Value, dtype: DType) -> list[Array]:
    """The ends of all steps, and the states there."""

    def point(index: Value, _: Values, entries: Values) -> tuple[Value, Values, Values]:
        end, is_last = entries[2], equal(index, path.count - 1)
        t, y = where(is_last, stop, end), where(is_last, final, on_piece(entries, end))
        return np.True_, [], [cast(where(equal(index, 0), curve.t0, t), real_dtype(dtype)), from_real(y, dtype)]

    path = curve.path
    final = curve.on_step(curve.step(path.count - 1), stop)
    times, states = run_loop(point, path.count, [], [path.pieces, path.starts, path.ends], None).ys
    count = path.count if isinstance(path.count, Tracer) else path.count - (path.status == FAILED)
    return [_listed(times, count), _listed(states, count, transposed=True)]


def _states_at(run: Solved, times: Value, stop: Value, checkpoints: int | None) -> Value:
    curve = run.curve
    y = curve.at(times) if checkpoints is None else curve.replayed(run.y0, times, checkpoints)
    return _where_reached(curve, y + curve.distrust(y) if checkpoints else y, times, stop)


def _last_time(curve: Curve, end: Value) -> Value:
    """After a failure, its derivative by `end` is NaN."""
    last = entries_at(curve.path.ends, curve.path.count - 1) + curve.distrust(end)
    return where(equal(curve.path.status, FINISHED), end, last)


def _checkpoints(who: str, checkpoints: Any) -> int | None:
    remedy = "Give the number of states to keep, at least 1, or None to keep all."
    if checkpoints is not None and integer(checkpoints, who, "checkpoints", remedy) < 1:
        raise error(ValueError, f"{who}: checkpoints is {checkpoints}", remedy)
    return None if checkpoints is None else int(checkpoints)


def _differences(times: Value) -> Value:
    """From the time before, which for the first is itself."""
    return times - gather(times, np.maximum(np.arange(times.shape[0]) - 1, 0))


def _output_times(who: str, t_eval: Any, t0: Value, end: Value) -> Value:
    times = as_times(t_eval)
    if times.ndim != 1:
        raise error(ValueError, f"{who}: `t_eval` must be 1-dimensional")
    inside = bitwise_and(less_equal(minimum(t0, end), times), less_equal(times, maximum(t0, end)))
    times = checked(times, inside, f"{who}: Values in `t_eval` are not within `t_span`")
    gaps = _differences(times)
    ordered = bitwise_or(where(less(end, t0), less(gaps, 0), less(0, gaps)), np.arange(times.shape[0]) == 0)
    return checked(times, bitwise_or(ordered, equal(t0, end)), f"{who}: Values in `t_eval` are not properly sorted")


def solve_ivp(
    fun: Callable[..., Any], t_span: Any, y0: Any, method: Any = "RK45", t_eval: Any = None, dense_output: bool = False,
    events: Any = None, vectorized: bool = False, args: Any = None, **options: Any,
) -> OdeResult:  # fmt: skip
    """Solves `dy/dt = fun(t, y, *args)` from `y0` over `t_span`, with as many steps as the tolerance needs.

    `method` is "RK45", "RK23", "DOP853", "Radau", or "BDF" or "LSODA", which both run the stiff method Rodas5P. The
    `options` are `rtol`, `atol`, `first_step`, `max_step` and `checkpoints`, which bounds the states that a gradient
    keeps. `jac`, `jac_sparsity`, `lband` and `uband` are not needed: the Jacobian is exact, and sparse where it can be.

    The states and the events have derivatives by `y0`, the times, `args` and all that the functions close over, and the
    steps are chosen to suit those too. If the solve fails, `status` is -1 and the derivatives are NaN.

    >>> from pullback.scipy.integrate import solve_ivp
    >>> def final(k):
    ...     return solve_ivp(lambda t, y: -k * y, (0, 2), [1.0], rtol=1e-8, atol=1e-8).y[0, -1]
    >>> round(float(pb.grad(final)(0.5)), 6)  # -2 / e
    -0.735759
    """
    who, method = "solve_ivp", getattr(method, "__name__", method) if _is_scipys(method) else method
    require_functions(who, "The order is (fun, t_span, y0).", fun)
    if not isinstance(method, str) or method not in METHODS:
        raise error(ValueError, f"{who}: `method` must be one of {', '.join(METHODS)}, but is {method!r}")
    try:
        args = () if args is None else tuple(args)
    except TypeError:
        raise error(TypeError, f"{who}: Supplied 'args' cannot be unpacked", "Give a tuple, as in args=(k,).") from None
    span, y = as_times(t_span), as_state(y0)
    if span.shape != (2,) or y.ndim != 1:
        cause = (
            f"`t_span` must be a pair, but has the shape {span.shape}" if y.ndim == 1 else "`y0` must be 1-dimensional"
        )
        raise error(ValueError, f"{who}: {cause}")
    if (start := known(y)) is not None and not np.isfinite(start).all():
        raise error(ValueError, f"{who}: All components of the initial state `y0` must be finite")
    t0, end = (as_times(t) for t in t_span) if isinstance(t_span, tuple | list) else (row(span, k) for k in range(2))
    end = checked(end, bitwise_and(equal(t0, t0), equal(end, end)), f"{who}: `t_span` holds a NaN")
    times = None if t_eval is None else _output_times(who, t_eval, t0, end)
    checkpoints, listed = _checkpoints(who, options.pop("checkpoints", None)), _events(who, events, args)
    if checkpoints and (times is None or dense_output or listed):
        cause = f"{who}: `checkpoints` needs `t_eval`, and allows neither `dense_output` nor `events`"
        raise error(NotImplementedError, cause, "The other results are read from all the steps, which are then kept.")
    given = Inputs(t0, y, end, *_settings(who, method, options, y, absolute(end - t0)))
    rates = lambda t, y: fun(t, y[:, None] if vectorized else y, *args)
    run = solved(who, method, rates, listed, given, keeps_pieces=not checkpoints)

    curve, real = run.curve, real_dtype(y.dtype)
    stop = _last_time(curve, end)
    t_events: list[Array] | None = None if events is None else []
    y_events: list[Array] | None = None if events is None else []
    if listed:
        stop, t_events, y_events = _occurrences(curve, stop, y.dtype)
    if times is None:
        t, states = _points(curve, stop, y.dtype)
    else:
        values = from_real(_states_at(run, times, stop, checkpoints), y.dtype)
        count: Any = reduce_sum(cast(less_equal(curve.sense * times, curve.sense * stop), INDEX), axes=(0,))
        if isinstance(values, Tracer) or isinstance(count, Tracer):  # a failure must not leave an empty sum
            may_stop = any(event.limit < math.inf for event in listed)
            count = where(curve.failed, times.shape[0], count) if may_stop else times.shape[0]
            count = least(greatest(count, 0), times.shape[0]) if isinstance(count, Tracer) else count
        t, states = _listed(cast(times, real), count), _listed(values, count, transposed=True)
    sol = OdeSolution(curve, stop, y.dtype) if dense_output else None
    nfev, njev, nlu = map(Array, run.counts())
    return OdeResult(t, states, sol, t_events, y_events, nfev, njev, nlu, Array(curve.path.status))


def _is_scipys(method: Any) -> bool:
    return isinstance(method, type) and method.__module__.startswith("scipy.integrate")


def _settings(
    who: str, method: str, options: dict[str, Any], y0: Value, span: Value
) -> tuple[Value, Value, Value, Value]:
    """The tolerances, the first step and the longest. Any other option is refused, or has no effect in SciPy either."""
    found = tolerances(who, options.pop("rtol", 1e-3), options.pop("atol", 1e-6), y0)
    first, longest = options.pop("first_step", None), as_times(options.pop("max_step", math.inf))
    if first is not None:
        first = checked(as_times(first), less(0, as_times(first)), f"{who}: `first_step` must be positive")
        first = checked(first, less_equal(first, span), f"{who}: `first_step` exceeds bounds")
    longest = checked(longest, less(0, longest), f"{who}: `max_step` must be positive")
    refuse_given(who, min_step=bool(options.pop("min_step", 0)))
    if unused := [name for name in options if name not in _ABOUT_JACOBIANS or method in ("RK23", "RK45", "DOP853")]:
        names = ", ".join(f"`{name}`" for name in unused)
        warnings.warn_explicit(
            f"The following arguments have no effect for a chosen solver: {names}.", UserWarning, *user_place()
        )
    return *found, np.float64(0) if first is None else first, longest


def _most_steps(mxstep: Any) -> int:
    remedy = "Give the most steps to take between two times, or 0 for no limit."
    if (most := integer(mxstep, "odeint", "mxstep", remedy)) < 0:
        raise error(ValueError, f"odeint: mxstep is {most}", remedy)
    return most


def odeint(
    func: Callable[..., Any], y0: Any, t: Any, args: Any = (), Dfun: Any = None, col_deriv: Any = 0,
    full_output: Any = 0, ml: Any = None, mu: Any = None, rtol: Any = None, atol: Any = None, tcrit: Any = None,
    h0: Any = 0.0, hmax: Any = 0.0, hmin: Any = 0.0, ixpr: Any = 0, mxstep: Any = 0, mxhnil: Any = 0, mxordn: Any = 12,
    mxords: Any = 5, printmessg: Any = 0, tfirst: bool = False, *, checkpoints: int | None = None,
) -> Any:  # fmt: skip
    """Solves `dy/dt = func(y, t, *args)` from `y0` at `t[0]`, and gives a row for each time in `t`.

    It runs `solve_ivp`'s stiff method Rodas5P, and has the same derivatives. `Dfun`, `ml` and `mu` are not needed. It
    fails if it needs more than `mxstep` steps between two times; 0 sets no limit. After a failure the remaining rows
    are NaN, and it warns unless it is compiled. With `full_output` it also gives a dict of `nst`, `nfe` and `nje`, the
    totals up to each time, and of `hu`, `tcur` and `message`.

    >>> from pullback.scipy.integrate import odeint
    >>> rise = lambda p: odeint(lambda y, t: p - y, 0.0, [0.0, 1.0])[-1, 0]
    >>> round(float(pb.grad(rise)(0.0)), 6)  # 1 - 1 / e, though the state never moves
    0.632121
    """
    who = "odeint"
    require_functions(who, "The order is (func, y0, t).", func)
    refuse_given(who, hmin=bool(hmin), ixpr=bool(ixpr), mxordn=mxordn != 12, mxords=mxords != 5)
    if not isinstance(args, tuple):
        raise error(TypeError, f"{who}: Extra arguments must be in a tuple", "Write args=(k,).")
    times, y, checkpoints = as_times(t), require_real(as_state(y0), who), _checkpoints(who, checkpoints)
    if times.ndim > 1 or y.ndim > 1 or times.shape == (0,):
        raise error(ValueError, f"{who}: `y0` and `t` must be one-dimensional, and `t` must have a first time")
    times, y = (reshape_to(x, (math.prod(x.shape),)) for x in (times, y))
    t0, end, gaps = row(times, 0), row(times, times.shape[0] - 1), _differences(times)
    cause = f"{who}: The values in t must be monotonically increasing or monotonically decreasing"
    times = checked(times, where(less(end, t0), less_equal(gaps, 0), less_equal(0, gaps)), cause)
    limits = tolerances(
        who,
        _ODEINT_TOLERANCE if rtol is None else rtol,
        _ODEINT_TOLERANCE if atol is None else atol,
        y,
        warns=rtol is not None,
    )
    breaks, longest = as_times([] if tcrit is None else tcrit), absolute(as_times(hmax))
    sizes = absolute(as_times(h0)), where(equal(longest, 0), math.inf, longest)
    given = Inputs(t0, y, end, *limits, *sizes, reshape_to(breaks, (math.prod(breaks.shape),)))
    if most_steps := _most_steps(mxstep):
        given = given._replace(outputs=times, most_steps=np.int64(most_steps))
    rates = lambda t, y: func(t, y, *args) if tfirst else func(y, t, *args)
    run = solved(who, "LSODA", rates, [], given, keeps_pieces=not checkpoints)
    states = Array(_states_at(run, times, _last_time(run.curve, end), checkpoints))
    failed = known(run.curve.failed)
    failure = _OUT_OF_STEPS if most_steps else _MESSAGES[FAILED]
    message = "See the states." if failed is None else failure if failed else "Integration successful."
    if failed or (printmessg and failed is not None):
        from scipy.integrate import ODEintWarning

        warnings.warn_explicit(f"{who}: {message}", ODEintWarning, *user_place())
    return (states, _report(run, slice_axis(times, 0, 1, times.shape[0] - 1), message)) if full_output else states


def _report(run: Solved, times: Value, message: str) -> dict[str, Any]:
    """The work of rejected steps is spread evenly over the accepted ones."""
    curve, steps = run.curve, run.curve.step_of(times)
    start, end = (entries_at(stack, steps) for stack in (curve.path.starts, curve.path.ends))
    evaluations, jacobians, _ = (floor_divide(total * steps, curve.path.count - 1) for total in run.counts())
    found = {"hu": end - start, "tcur": end, "nst": steps, "nfe": evaluations, "nje": jacobians}
    return {**{name: Array(x) for name, x in found.items()}, "message": message}
