"""`SGD`, `Adam`, `AdamW` and `RMSprop`, with PyTorch's formulas and defaults."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import Value
from pullback.numpy.conversion import read
from pullback.optim.optimizer import Group, Optimizer, Slots, check_range
from pullback.primitives.elementary import sqrt
from pullback.primitives.elementwise import add, divide, multiply, subtract
from pullback.transforms.fusion import fuse


def _with_decay(parameter: Array, gradient: Array, group: Group) -> Array:
    return gradient + group["weight_decay"] * parameter if group["weight_decay"] else gradient


class SGD(Optimizer):
    """Gradient descent, with momentum if that is not 0."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **options})

    def check(self, options: Mapping[str, Any]) -> None:
        super().check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise error(ValueError, "SGD: nesterov needs a momentum, and no dampening")

    def slots(self, group: Group) -> Iterable[str]:
        return ["momentum_buffer"] if group.has_momentum() else []

    def update(self, parameter: Array, gradient: Array, slots: Slots, group: Group) -> tuple[Array, Slots]:
        gradient, momentum = _with_decay(parameter, gradient, group), group["momentum"]
        if "momentum_buffer" not in slots:
            return parameter - group["lr"] * gradient, {}
        damped = gradient - group["dampening"] * (slots["step"] > 1) * gradient if group["dampening"] else gradient
        velocity = momentum * slots["momentum_buffer"] + damped
        direction = gradient + momentum * velocity if group["nesterov"] else velocity
        return parameter - group["lr"] * direction, {"momentum_buffer": velocity}


@fuse
def _adam(parameter: Value, gradient: Value, mean: Value, square: Value, *numbers: Value) -> list[Value]:
    old_mean, new_mean, old_square, new_square, rate, eps = numbers  # the first four are the shares in the averages
    mean = add(multiply(old_mean, mean), multiply(new_mean, gradient))
    square = add(multiply(old_square, square), multiply(multiply(new_square, gradient), gradient))
    return [subtract(parameter, divide(multiply(rate, mean), add(sqrt(square), eps))), mean, square]


class Adam(Optimizer):
    """Kingma and Ba, "Adam: a method for stochastic optimization", 2015. `weight_decay` is added to the gradient."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def check(self, options: Mapping[str, Any]) -> None:
        super().check(options)
        first, second = options["betas"]
        check_range(type(self).__name__, "betas[0]", first, below=1)
        check_range(type(self).__name__, "betas[1]", second, below=1)

    def slots(self, group: Group) -> Iterable[str]:
        return "exp_avg", "exp_avg_sq"

    def _decayed(self, parameter: Array, gradient: Array, group: Group) -> tuple[Array, Array]:
        return parameter, _with_decay(parameter, gradient, group)

    def update(self, parameter: Array, gradient: Array, slots: Slots, group: Group) -> tuple[Array, Slots]:
        parameter, gradient = self._decayed(parameter, gradient, group)
        first, second = (beta if isinstance(beta, Array) else float(beta) for beta in group["betas"])
        step = slots["step"]
        # The corrections are scalars, so that each element costs one root and one division.
        root = xp.sqrt(1 - second**step)
        rate = group["lr"] * root / (1 - first**step)
        numbers = first, 1 - first, second, 1 - second, rate, group["eps"] * root
        operands = (
            read(x, parameter.dtype) for x in (parameter, gradient, slots["exp_avg"], slots["exp_avg_sq"], *numbers)
        )
        parameter, mean, square = map(Array, _adam(*operands))
        return parameter, {"exp_avg": mean, "exp_avg_sq": square}


class AdamW(Adam):
    """`Adam` whose weight decay shrinks the parameter directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def _decayed(self, parameter: Array, gradient: Array, group: Group) -> tuple[Array, Array]:
        return parameter * (1 - group["lr"] * group["weight_decay"]), gradient


class RMSprop(Optimizer):
    """Divides the gradient by a running root mean square of it or, if `centered`, by its running deviation."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        options = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(params, {"lr": lr, **options})

    def check(self, options: Mapping[str, Any]) -> None:
        super().check(options)
        check_range("RMSprop", "alpha", options["alpha"], below=1)

    def slots(self, group: Group) -> Iterable[str]:
        kept = {"square_avg": True, "momentum_buffer": group.has_momentum(), "grad_avg": group["centered"]}
        return [name for name, wanted in kept.items() if wanted]

    def update(self, parameter: Array, gradient: Array, slots: Slots, group: Group) -> tuple[Array, Slots]:
        gradient, alpha = _with_decay(parameter, gradient, group), float(group["alpha"])
        square = alpha * slots["square_avg"] + (1 - alpha) * gradient * gradient
        new = {"square_avg": square}
        if group["centered"]:
            mean = new["grad_avg"] = alpha * slots["grad_avg"] + (1 - alpha) * gradient
            square = xp.maximum(square - mean * mean, 0)  # rounding can take a steady gradient's variance below 0
        direction = gradient / (xp.sqrt(square) + group["eps"])
        if "momentum_buffer" in slots:
            direction = new["momentum_buffer"] = group["momentum"] * slots["momentum_buffer"] + direction
        return parameter - group["lr"] * direction, new
