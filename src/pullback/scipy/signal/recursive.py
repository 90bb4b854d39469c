"""Filters with feedback, as one `scan` over the samples. Their states are SciPy's: the transposed direct form II."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import FLOAT64, is_float
from pullback.functional.control import scan
from pullback.numpy.arguments import check_ndim, check_option, integer, settled, to_axis
from pullback.numpy.conditions import required
from pullback.numpy.conversion import in_common, read
from pullback.scipy.arguments import refuse_given
from pullback.scipy.sliding import slide

_SEPARATE_DELAYS = 12  # up to this many are variables of their own in the loop, which keeps them in registers


def _floats(*given: ArrayLike | None) -> list[Any]:
    """As arrays of one floating dtype. None stays None."""
    values = in_common([read(x) for x in given if x is not None])
    converted = iter(values if is_float(values[0].dtype) else in_common(values, FLOAT64))
    return [None if x is None else Array(next(converted)) for x in given]


def _normalised(who: str, b: Array, a: Array) -> tuple[Array, Array]:
    """Equally long, and with `a[0] == 1`."""
    if b.ndim > 1 or a.ndim > 1 or not b.size or not a.size:
        cause = f"{who}: b and a must be vectors that are not empty, but have the shapes {b.shape} and {a.shape}"
        raise error(ValueError, cause, "Use pb.vmap for several filters.")
    b, a = (xp.pad(c.ravel(), (0, max(a.size, b.size) - c.size)) for c in (b, a))
    lead = required(a[0], a[0] != 0, f"{who}: a[0] is zero", "Drop the leading zeros of a.")
    return b / lead, a / lead


def _sections(who: str, sos: Array) -> list[tuple[Array, Array]]:
    sos = xp.atleast_2d(sos)
    if sos.ndim != 2 or sos.shape[1] != 6 or not sos.size:
        raise error(ValueError, f"{who}: sos has the shape {sos.shape}", "Give a row [*b, *a] of 6 for each section.")
    sos = required(sos, sos[:, 3] == 1, f"{who}: sos[:, 3] is not all ones", "Divide each row by its a[0].")
    return [(row[:3], row[3:]) for row in sos]


def _state(who: str, zi: Array | None, x: Array, axis: int, delays: int, leading: tuple[int, ...] = ()) -> Array:
    shape = (*leading, *x.shape[:axis], delays, *x.shape[axis + 1 :])
    if zi is None:
        return xp.zeros(shape, x.dtype)
    fits = zi.ndim == len(shape) and all(n in (1, m) for n, m in zip(zi.shape, shape, strict=True))
    if not fits or zi.shape[len(leading) + axis] != delays or (leading and zi.shape != shape):
        raise error(ValueError, f"{who}: zi has the shape {zi.shape}", f"This filter and signal need {shape}.")
    return xp.broadcast_to(zi, shape)


def _cascade(filters: Sequence[tuple[Array, Array]], x: Array, states: Sequence[Array]) -> tuple[Array, list[Array]]:
    """Passes each sample through the filters in turn. Samples and delays lie along the first axis."""
    separate = len(states[0]) <= _SEPARATE_DELAYS
    weights: list[Any] = [[list(c) if separate else c.reshape(-1, *[1] * (x.ndim - 1)) for c in f] for f in filters]

    def step(before: list[Any], sample: Array) -> tuple[list[Any], Array]:
        after: list[Any] = []
        for (b, a), z in zip(weights, before, strict=True):
            y = z[0] + b[0] * sample
            if separate:
                after.append([later + b[k] * sample - a[k] * y for k, later in enumerate([*z[1:], 0], 1)])
            else:
                after.append(xp.concatenate([z[1:], xp.zeros_like(z[:1])]) + b[1:] * sample - a[1:] * y)
            sample = y
        return after, sample

    last, y = scan(step, [list(z) if separate else z for z in states], x)
    return y, [xp.asarray(z) for z in last]


def _without_feedback(b: Array, x: Array, state: Array | None) -> tuple[Array, Array]:
    """The state is what the convolution has beyond the end of the signal."""
    delays, rest = b.size - 1, [(0, 0)] * (x.ndim - 1)
    full = slide(xp.pad(x, [(delays, delays), *rest]), b[::-1].reshape(-1, *[1] * len(rest)))
    if state is not None:
        full = full + xp.pad(state, [(0, len(x)), *rest])
    return full[: len(x)], full[len(x) :]


@combines("b", "a", "x", "zi")
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: SupportsIndex = -1, zi: ArrayLike | None = None) -> Any:
    """The `y` with `sum(a[k] * y[n - k]) == sum(b[k] * x[n - k])` along the axis.

    Given the delays' first state `zi`, it returns `y` and their last. All four arrays have derivatives.

    >>> last = lambda decay: pb.scipy.signal.lfilter([1.0], [1.0, -decay], [1.0, 0.0, 0.0, 0.0])[-1]
    >>> print(last(0.5), pb.grad(last)(0.5))
    0.125 0.75
    """
    top, bottom, signal, start = _floats(b, a, x, zi)
    axis, coefficients = to_axis(axis, signal.ndim), _normalised("lfilter", top, bottom)
    state = xp.moveaxis(_state("lfilter", start, signal, axis, coefficients[0].size - 1), axis, 0)
    samples = xp.moveaxis(signal, axis, 0)
    if not signal.size:
        y = samples
    elif bottom.size == 1:
        y, state = _without_feedback(coefficients[0], samples, None if zi is None else state)
    else:
        y, (state,) = _cascade([coefficients], samples, [state])
    y, state = (xp.moveaxis(z, 0, axis).copy() for z in (y, state))
    return y if zi is None else (y, state)


@combines("sos", "x", "zi")
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: SupportsIndex = -1, zi: ArrayLike | None = None) -> Any:
    """`lfilter` through sections of the second order in turn. Each row of `sos` is the `[*b, *a]` of one."""
    rows, signal, start = _floats(sos, x, zi)
    axis, sections = to_axis(axis, signal.ndim), _sections("sosfilt", rows)
    states = xp.moveaxis(_state("sosfilt", start, signal, axis, 2, (len(sections),)), axis + 1, 1)
    y, last = _cascade(sections, xp.moveaxis(signal, axis, 0), list(states))
    y = xp.moveaxis(y, 0, axis).copy()
    return y if zi is None else (y, xp.moveaxis(xp.stack(last), 1, axis + 1).copy())


def _at_rest(who: str, b: Array, a: Array) -> tuple[Array, Array]:
    """The state and the output under an input that has always been 1."""
    gain = b.sum() / required(a.sum(), a.sum() != 0, f"{who}: the filter has a pole at 1, and so no steady state")
    return xp.cumsum((b - gain * a)[:0:-1])[::-1].copy(), gain


@combines("b", "a")
def lfilter_zi(b: ArrayLike, a: ArrayLike) -> Array:
    """The state of `lfilter` under an input that has always been 1."""
    return _at_rest("lfilter_zi", *_normalised("lfilter_zi", *_floats(b, a)))[0]


def sosfilt_zi(sos: ArrayLike) -> Array:
    """The state of `sosfilt` under an input that has always been 1."""
    states, level = [], xp.ones((), (rows := _floats(sos)[0]).dtype)
    for section in _sections("sosfilt_zi", rows):
        state, gain = _at_rest("sosfilt_zi", *section)
        states.append(level * state)
        level = level * gain
    return xp.stack(states)


def _both_ways(
    who: str, run: Callable[..., Any], rest: Array, x: Array, axis: SupportsIndex, padtype: str | None, padlen: int
) -> Array:
    """Extends the signal at its ends, and starts each pass from the state at `rest` under its first sample."""
    check_option("padtype", padtype, "odd", "even", "constant", None)
    check_ndim(who, x, 1)
    edge, y = 0 if padtype is None else integer(padlen, "padlen"), xp.moveaxis(x, axis, -1)
    if not 0 <= edge < y.shape[-1]:
        cause = f"{who}: a signal of {y.shape[-1]} samples cannot be extended by padlen={edge}"
        raise error(ValueError, cause, "Give a padlen from 0 to one less than its length.")
    wider = xp.pad(y, [(0, 0)] * (y.ndim - 1) + [(edge, edge)], "edge" if padtype == "constant" else "reflect")
    if padtype == "odd" and edge:
        wider = xp.concatenate([2 * y[..., :1] - wider[..., :edge], y, 2 * y[..., -1:] - wider[..., -edge:]], -1)
    rest = rest.reshape(*rest.shape[:-1], *[1] * (y.ndim - 1), rest.shape[-1])
    for _ in range(2):
        wider = run(wider, zi=rest * wider[..., :1])[0][..., ::-1]
    return xp.moveaxis(wider[..., edge : edge + y.shape[-1]], -1, axis).copy()


@combines("b", "a", "x")
def filtfilt(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: SupportsIndex = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: int | None = None,
) -> Array:
    """`lfilter` forwards and then backwards, which shifts no phase. It lacks "gust", the method with an `irlen`."""
    check_option("method", method, "pad", "gust")
    refuse_given("filtfilt", 'Use method="pad".', method=method != "pad")
    top, bottom, signal = _floats(b, a, x)
    edge = 3 * max(top.size, bottom.size) if padlen is None else padlen
    run = functools.partial(lfilter, top, bottom)
    return _both_ways("filtfilt", run, lfilter_zi(top, bottom), signal, axis, padtype, edge)


@combines("sos", "x")
def sosfiltfilt(
    sos: ArrayLike, x: ArrayLike, axis: SupportsIndex = -1, padtype: str | None = "odd", padlen: int | None = None
) -> Array:
    """`filtfilt` for the sections of `sosfilt`. If they are traced, give `padlen`: its default depends on them."""
    rows, signal = _floats(sos, x)
    rest = sosfilt_zi(rows)
    if padlen is None and padtype is not None:
        remedy = "Give padlen. For a filter of order n, the default is 3 * (n + 1)."
        known = settled(read(sos), "sosfiltfilt: the padding", remedy).reshape(-1, 6)
        padlen = 3 * (2 * len(rest) + 1 - int((known[:, 2::3] == 0).sum(0).min()))
    return _both_ways("sosfiltfilt", functools.partial(sosfilt, rows), rest, signal, axis, padtype, padlen or 0)
