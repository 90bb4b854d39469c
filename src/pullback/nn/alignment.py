"""The loss of connectionist temporal classification (Graves, Fernandez, Gomez and Schmidhuber, 2006).

A target of n labels has 2n + 1 states: a blank, the first label, a blank, and so on. At each step an alignment stays
in its state or moves to the next, and it may skip the blank between two labels that differ.
"""

from __future__ import annotations

import math

from numpy.typing import ArrayLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.functional.control import scan
from pullback.nn.lookup import checked_labels
from pullback.nn.losses import widen
from pullback.numpy.arguments import check_ndim, check_option, extremes, integer
from pullback.primitives.checks import Refusal, require
from pullback.primitives.placement import gpu_of

_BLANK_IN_TARGET = Refusal(ValueError, "ctc_loss: a target holds the blank", "Give the blank a class of its own.")
_WRONG_TOTAL = Refusal(
    ValueError,
    "ctc_loss: target_lengths do not add up to the length of the joined targets",
    "Join the targets without padding, or give them as the rows of a matrix.",
)


def _lengths(name: str, given: ArrayLike, batch: int, most: int) -> Array:
    lengths = xp.ravel(given)
    if len(lengths) != batch:
        raise error(ValueError, f"ctc_loss: there are {len(lengths)} {name} for a batch of {batch}")
    return checked_labels(f"ctc_loss: {name}", lengths, most + 1)


def _as_rows(joined: Array, counts: Array) -> Array:
    """Targets that lie end to end, each as a row that runs on into the next."""
    known = extremes(counts._read())
    width = len(joined) if known is None else int(known.max(initial=0))
    fits = Array(require((counts.sum() == len(joined))._read(), refusal=_WRONG_TOTAL)[0])
    starts = xp.where(fits, xp.cumsum(counts) - counts, 0)
    return joined[xp.minimum(starts[:, None] + xp.arange(width), len(joined) - 1)]


def _states(rows: Array, counts: Array, blank: int, classes: int) -> Array:
    """The class that each state emits. Those past the end of a target are blanks."""
    used = xp.arange(rows.shape[1]) < counts[:, None]
    labels = checked_labels("ctc_loss: targets", rows * used, classes)
    valid = Array(require((~used | (labels != blank))._read(), refusal=_BLANK_IN_TARGET)[0])
    labels = xp.where(used & valid, labels, blank)
    pairs = xp.stack([labels, xp.full_like(labels, blank)], axis=-1).reshape(len(rows), 2 * rows.shape[1])
    return xp.pad(pairs, [(0, 0), (1, 0)], constant_values=blank)


def _earlier(x: Array, by: int, fill: float) -> Array:
    """For each state, the entry of the state `by` before it."""
    return xp.concatenate([xp.full((len(x), by), fill, x.dtype), x], axis=1)[:, : x.shape[1]]


def _log_likelihoods(log_probs: Array, states: Array, durations: Array, counts: Array) -> Array:
    device = gpu_of(log_probs._read())
    may_skip, numbers = states != _earlier(states, 2, -1), xp.arange(states.shape[1], device=device)

    def advance(reached: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        emitted, running = step
        skipping = xp.where(may_skip, _earlier(reached, 2, -math.inf), -math.inf)
        arriving = xp.logaddexp(xp.logaddexp(reached, _earlier(reached, 1, -math.inf)), skipping)
        return xp.where(running[:, None], arriving + emitted, reached), None

    start = xp.broadcast_to(xp.where(numbers == 0, 0.0, -math.inf).astype(log_probs.dtype), states.shape)
    emissions = log_probs[:, xp.arange(len(states))[:, None], states]
    running = xp.arange(len(log_probs), device=device)[:, None] < durations
    reached, _ = scan(advance, start, (emissions, running))
    last = 2 * counts[:, None]
    return xp.logsumexp(xp.where((numbers == last) | (numbers == last - 1), reached, -math.inf), axis=1)


@combines("log_probs", indices=["targets", "input_lengths", "target_lengths"])
def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log-probability of each target, summed over its alignments with (time, [batch,] classes).

    `targets` has a padded row for each example, or holds them all end to end. "mean" divides each loss by its target's
    length first. A target that is too long for its input has an infinite loss, or with `zero_infinity` a loss of 0.
    """
    (given, dtype), labels, blank = widen(log_probs), xp.asarray(targets), integer(blank, "ctc_loss: blank")
    check_option("reduction", reduction, "mean", "sum", "none")
    check_ndim("ctc_loss", given, 2, 3)
    x, labels = (given, labels) if given.ndim == 3 else (given[:, None], xp.atleast_2d(labels))
    time, batch, classes = x.shape
    if labels.ndim == 0 or labels.shape[:-1] not in ((), (batch,)):
        cause = f"ctc_loss: targets of shape {labels.shape} do not fit log_probs of shape {given.shape}"
        raise error(ValueError, cause, "log_probs is (time, batch, classes), and targets (batch, length).")
    if not 0 <= blank < classes:
        raise error(ValueError, f"ctc_loss: blank={blank} is not one of the {classes} classes")
    durations = _lengths("input_lengths", input_lengths, batch, time)
    counts = _lengths("target_lengths", target_lengths, batch, labels.shape[-1])
    states = _states(labels if labels.ndim == 2 else _as_rows(labels, counts), counts, blank, classes)
    losses = -_log_likelihoods(x, states, durations, counts)
    if zero_infinity:
        losses = xp.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        return (losses / xp.maximum(counts, 1).astype(x.dtype)).mean().astype(dtype)
    return (losses.sum() if reduction == "sum" else losses.reshape(given.shape[1:-1])).astype(dtype)
