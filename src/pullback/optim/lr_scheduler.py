"""Learning-rate schedules. What changes in each is held in arrays, so `step()` works inside and outside `jit`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pullback import numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.core.types import FLOAT64
from pullback.nn.state import Stateful, Unmatched, assign
from pullback.numpy.arguments import check_option, is_sequence
from pullback.optim.optimizer import Optimizer, check_range
from pullback.primitives.checks import Refusal, require

__all__ = [
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler(Stateful):
    """Sets each group's rate to `rate(initial, steps)`, now and at each `step()`. `last_epoch` counts those."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, to_array(0)
        self._set_rates(self.last_epoch)

    def rate(self, initial: float, steps: Array) -> Any:
        """The learning rate after that many steps, for a group that the optimiser gave the rate `initial`."""
        raise NotImplementedError

    def _set_rates(self, steps: Array) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate(group["initial_lr"], steps)

    def step(self) -> None:
        """Counts one more step, and sets the optimiser's rates for it."""
        self._set_rates(steps := self.last_epoch + 1)
        assign(self.last_epoch, steps)

    def get_last_lr(self) -> list[Array]:
        """The present rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _state(self) -> dict[str, Array]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Unmatched:
        unmatched = super().load_state_dict(state_dict, strict)
        self._set_rates(self.last_epoch)
        return unmatched


def _positive(name: str, steps: int) -> int:
    if not steps > 0:
        raise error(ValueError, f"a schedule's {name} must be positive, but is {steps}")
    return steps


class LambdaLR(LRScheduler):
    """Multiplies the initial rate by `lr_lambda(steps)`. Under `jit`, use `pb.minimum` and not `min`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[Array], Any]) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def rate(self, initial: float, steps: Array) -> Any:
        return initial * self.lr_lambda(steps)


# The factors of the schedules below, as functions that pickle can name.


def _every(step_size: int, gamma: float, steps: Array) -> Any:
    return gamma ** (steps // step_size)


def _at_milestones(milestones: Sequence[int], gamma: float, steps: Array) -> Any:
    return gamma ** sum(steps >= milestone for milestone in milestones)


def _ramp(start: float, slope: float, length: int, steps: Array) -> Any:
    return start + slope * xp.minimum(steps, length)


class StepLR(LambdaLR):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, functools.partial(_every, _positive("step_size", step_size), float(gamma)))


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LambdaLR):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        super().__init__(optimizer, functools.partial(_at_milestones, tuple(milestones), float(gamma)))


class LinearLR(LambdaLR):
    """Moves a factor evenly from `start_factor` to `end_factor` in `total_iters` steps, as for a warm-up."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        slope = (end_factor - start_factor) / _positive("total_iters", total_iters)
        super().__init__(optimizer, functools.partial(_ramp, start_factor, slope, total_iters))


class CosineAnnealingLR(LRScheduler):
    """Follows a cosine from the initial rate down to `eta_min` at `T_max` steps. After that it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = _positive("T_max", T_max), eta_min
        super().__init__(optimizer)

    def rate(self, initial: float, steps: Array) -> Any:
        return self.eta_min + (initial - self.eta_min) * (1 + xp.cos(math.pi * steps / self.T_max)) / 2


class SequentialLR(LRScheduler):
    """Follows the `schedulers` in turn. Each after the first starts, from its step 0, at one of the `milestones`."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(schedulers) != len(milestones) + 1 or list(milestones) != sorted(milestones):
            raise error(ValueError, "SequentialLR: give rising milestones, one fewer than there are schedulers")
        if any(isinstance(x, ReduceLROnPlateau) or getattr(x, "cycle_momentum", False) for x in schedulers):
            cause = "SequentialLR: each scheduler must set only the rate, and only from the number of steps"
            raise error(ValueError, cause, "Step a ReduceLROnPlateau yourself; give OneCycleLR cycle_momentum=False.")
        initial_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        if any(isinstance(x, OneCycleLR) and x.initial_lrs != initial_lrs for x in schedulers):
            cause = "SequentialLR: its schedulers share an initial rate, but two OneCycleLRs have set different ones"
            raise error(ValueError, cause, "Keep max_lr / div_factor the same, or make each cycle when the last ends.")
        self.schedulers, self.milestones = tuple(schedulers), tuple(milestones)
        super().__init__(optimizer)

    def rate(self, initial: float, steps: Array) -> Any:
        rate = self.schedulers[0].rate(initial, steps)
        for scheduler, start in zip(self.schedulers[1:], self.milestones, strict=True):
            rate = xp.where(steps < start, rate, scheduler.rate(initial, xp.maximum(steps - start, 0)))
        return rate


def _per_group(who: str, name: str, given: Any, optimizer: Optimizer, below: float | None = None) -> list[float]:
    count = len(optimizer.param_groups)
    numbers = [float(x) for x in (given if is_sequence(given) else [given] * count)]
    if len(numbers) != count:
        raise error(ValueError, f"{who}: {name} has {len(numbers)} numbers for {count} groups of parameters")
    for number in numbers:
        check_range(who, name, number, below)
    return numbers


_PAST_THE_END = Refusal(
    ValueError, "OneCycleLR has been stepped more than total_steps times", "Count every batch of every epoch in it."
)


class OneCycleLR(LRScheduler):
    """Raises the rate from `max_lr / div_factor` to `max_lr`, then lowers it to its start over `final_div_factor`.

    The optimiser's own rate is not used. The rise takes the share `pct_start` of `total_steps`, or of `epochs` times
    `steps_per_epoch`. With `three_phase` the rate first falls to its start, as quickly as it rose. With
    `cycle_momentum` the momentum, or Adam's first beta, moves the opposite way (Smith and Topin, 2018).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        who = "OneCycleLR"
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise error(ValueError, f"{who}: give total_steps, or both epochs and steps_per_epoch")
            total_steps = _positive("epochs", epochs) * _positive("steps_per_epoch", steps_per_epoch)
        check_option("anneal_strategy", anneal_strategy, "cos", "linear")
        if not (0 <= pct_start <= (0.5 if three_phase else 1) and div_factor > 0 and final_div_factor > 0):
            remedy = "Use a pct_start from 0 to 1, or to 0.5 with three_phase, and positive divisors."
            raise error(ValueError, f"{who}: pct_start, div_factor or final_div_factor is out of range", remedy)
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.param_groups[0]):
            raise error(ValueError, f"{who}: {type(optimizer).__name__} has no momentum", "Pass cycle_momentum=False.")
        peaks = _per_group(who, "max_lr", max_lr, optimizer)
        self.base_momenta = _per_group(who, "base_momentum", base_momentum, optimizer, below=1)
        self.max_momenta = _per_group(who, "max_momentum", max_momentum, optimizer, below=1)
        self.total_steps, self.anneal_strategy = _positive("total_steps", total_steps), anneal_strategy
        self.div_factor, self.final_div_factor, self.cycle_momentum = div_factor, final_div_factor, cycle_momentum
        rise = pct_start * total_steps - 1
        self.phase_ends = (rise, 2 * rise, total_steps - 1) if three_phase else (rise, total_steps - 1)
        self.initial_lrs = [peak / div_factor for peak in peaks]
        for group, initial in zip(optimizer.param_groups, self.initial_lrs, strict=True):
            group.options["initial_lr"] = initial
        self.momenta = optimizer._free_momenta(self.max_momenta) if cycle_momentum else []
        super().__init__(optimizer)

    def _cycled(self, steps: Array, first: float, middle: float, last: float) -> Array:
        """Each phase leads from one level to the next, and the latest that has begun decides. It owns its last step."""
        levels = (first, middle, first, last) if len(self.phase_ends) == 3 else (first, middle, last)
        value, start = to_array(first), 0.0
        for end, (old, new) in zip(self.phase_ends, itertools.pairwise(levels), strict=True):
            share = xp.minimum((steps - start) / (end - start), 1) if end > start else 1.0
            if self.anneal_strategy == "cos":
                share = (1 - xp.cos(math.pi * share)) / 2
            value, start = xp.where(steps > start, (1 - share) * old + share * new, value), end
        return value

    def rate(self, initial: float, steps: Array) -> Any:
        return self._cycled(steps, initial, initial * self.div_factor, initial / self.final_div_factor)

    def _set_rates(self, steps: Array) -> None:
        within = Array(require((steps <= self.total_steps)._read(), refusal=_PAST_THE_END)[0])
        steps = xp.where(within, steps, 0)  # a check whose result is unused would be dropped
        super()._set_rates(steps)
        for momentum, low, high in zip(self.momenta, self.base_momenta, self.max_momenta, strict=False):
            assign(momentum, self._cycled(steps, high, low, high))


class ReduceLROnPlateau(Stateful):
    """Multiplies the rates by `factor` when a metric has not improved for more than `patience` calls of `step`.

    To improve, it must fall, or with `mode="max"` rise, past its best by `threshold`: a share of that best for "rel",
    or an amount for "abs". After a cut, `cooldown` calls do not count. No rate falls below `min_lr`, or by under `eps`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        check_option("mode", mode, "min", "max")
        check_option("threshold_mode", threshold_mode, "rel", "abs")
        check_range("ReduceLROnPlateau", "factor", factor, below=1)
        self.optimizer, self.mode, self.factor, self.patience, self.eps = optimizer, mode, factor, patience, eps
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self.min_lrs = _per_group("ReduceLROnPlateau", "min_lr", min_lr, optimizer)
        self.best = to_array(math.inf if mode == "min" else -math.inf)
        self.num_bad_epochs, self.cooldown_counter, self.last_epoch = to_array(0), to_array(0), to_array(0)

    def _improves(self, metric: Array) -> Array:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: float | Array) -> None:
        """Takes the latest value of the metric, such as a validation loss."""
        metric = xp.asarray(metrics, FLOAT64).detach()
        if metric.size != 1:
            raise error(ValueError, f"ReduceLROnPlateau: the metric has the shape {metric.shape}", "Give one number.")
        metric = metric.reshape(())
        improved, cooling = self._improves(metric), self.cooldown_counter > 0
        bad = xp.where(improved | cooling, 0, self.num_bad_epochs + 1)
        stuck = bad > self.patience
        for group, least in zip(self.optimizer.param_groups, self.min_lrs, strict=True):
            lower = xp.maximum(group["lr"] * self.factor, least)
            group["lr"] = xp.where(stuck & (group["lr"] - lower > self.eps), lower, group["lr"])
        assign(self.best, xp.where(improved, metric, self.best))
        assign(self.num_bad_epochs, xp.where(stuck, 0, bad))
        assign(self.cooldown_counter, xp.where(stuck, self.cooldown, xp.maximum(self.cooldown_counter - 1, 0)))
        assign(self.last_epoch, self.last_epoch + 1)

    def get_last_lr(self) -> list[Array]:
        """The present rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _state(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")}
