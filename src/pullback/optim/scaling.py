"""Loss scaling, which keeps small 16-bit gradients from underflowing."""

from __future__ import annotations

from typing import Any

from pullback import numpy as xp
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.nn.losses import widen
from pullback.nn.state import Stateful, assign
from pullback.optim.optimizer import Optimizer


class GradScaler(Stateful):
    """Multiplies the loss by a scale, and divides the gradients by it again in float32.

    A step whose gradients overflow is skipped, and the scale backs off. It grows after `growth_interval` good steps.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        if not (init_scale > 0 and 0 < backoff_factor <= 1 <= growth_factor and growth_interval >= 1):
            remedy = "Use init_scale > 0, 0 < backoff_factor <= 1 <= growth_factor and growth_interval >= 1."
            raise error(ValueError, "GradScaler: an argument is out of range", remedy)
        self.growth_factor, self.backoff_factor, self.growth_interval = growth_factor, backoff_factor, growth_interval
        self._scale, self._good_steps, self._overflowed = to_array(float(init_scale)), to_array(0), to_array(False)

    def _state(self) -> dict[str, Array]:
        return {"scale": self._scale, "good_steps": self._good_steps, "overflowed": self._overflowed}

    def get_scale(self) -> Array:
        """The factor by which `scale` now multiplies a loss."""
        return self._scale.detach()

    def scale(self, loss: Array) -> Array:
        """The loss to differentiate."""
        return widen(loss)[0] * self._scale

    def step(self, optimizer: Optimizer, grads: Any = None) -> None:
        """`optimizer.step(grads)` with the scale taken out, unless a gradient is not finite."""
        gradients, finite = optimizer._gradients(grads), to_array(True)
        for gradient in gradients.values():
            finite = finite & xp.isfinite((gradient * 0).sum())  # which keeps a sparse one sparse
        optimizer._apply(gradients, self._scale, finite)
        assign(self._overflowed, self._overflowed | ~finite)

    def update(self) -> None:
        """Adjusts the scale. Call it once after the steps of all optimisers."""
        good_steps = xp.where(self._overflowed, 0, self._good_steps + 1)
        grown = xp.where(good_steps == self.growth_interval, self.growth_factor, 1.0)
        scale = self._scale * xp.where(self._overflowed, self.backoff_factor, grown)
        limits = xp.finfo(xp.float32)  # from 0 or infinity there would be no way back
        assign(self._scale, xp.clip(scale, float(limits.tiny), float(limits.max)))
        assign(self._good_steps, good_steps % self.growth_interval)
        assign(self._overflowed, to_array(False))
