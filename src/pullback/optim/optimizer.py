"""What every optimiser shares: parameter groups, state, master weights and the step.

All that changes from step to step, the learning rate included, is held in arrays that exist from the start.
So `jit` sees it as state, and a training step compiles once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from pullback import autograd
from pullback import numpy as xp
from pullback.core import tree
from pullback.core.array import Array, to_array
from pullback.core.errors import error, surprise
from pullback.core.types import FLOAT64, accumulator, is_complex, is_float
from pullback.nn.state import Stateful, assign
from pullback.numpy.arguments import extremes
from pullback.optim.rows import update_rows
from pullback.transforms.tape.overwriting import guard
from pullback.transforms.tape.variables import is_frozen

Slots = dict[str, Array]


def arrays_in(nested: Any, who: str) -> list[Array]:
    """The handles in a module, a nesting or an iterator."""
    leaves = tree.flatten(list(nested) if isinstance(nested, Iterator) else nested)[0]
    for leaf in leaves:
        if not (isinstance(leaf, Array) and is_float(leaf.dtype)):
            found = leaf.dtype if isinstance(leaf, Array) else type(leaf).__name__
            remedy = "Pass model.parameters(), or float arrays made with pb.asarray."
            raise error(TypeError, f"{who}: a parameter must be a float array, not {found}", remedy)
        if is_complex(leaf.dtype):
            raise error(TypeError, f"{who}: a parameter is {leaf.dtype}", "Keep two real ones, and use x + 1j * y.")
    return leaves


def fresh_gradients(parameters: Iterable[Array]) -> dict[int, Array]:
    """The ones that a step will use, by position."""
    trained = {n: x for n, x in enumerate(parameters) if x.fresh_grad and not is_frozen(x)}
    return {n: gradient for n, x in trained.items() if (gradient := x.grad) is not None}


def check_range(who: str, name: str, value: Any, below: float | None = None) -> None:
    number = extremes(to_array(value)._read())
    if number is not None and (number.shape or not number >= 0 or (below is not None and number >= below)):
        wanted = "0 or more" if below is None else f"from 0 up to, and not including, {below}"
        raise error(ValueError, f"{who}: {name}={value} is not valid", f"Give one number, {wanted}.")


class Group(Mapping[str, Any]):
    """Parameters and their options. Only `group["lr"]` can be set, since a compiled step has the rest built in."""

    momentum: Array | None = None  # once a schedule moves it: the "momentum", or the first of the "betas"

    def __init__(self, parameters: list[Array], options: Mapping[str, Any]) -> None:
        self.options = {**options, "params": parameters, "initial_lr": float(options["lr"])}
        self.lr = to_array(float(options["lr"]))

    def has_momentum(self) -> bool:
        """One that a schedule moves counts even while it is 0."""
        return self.momentum is not None or bool(self.options["momentum"])

    def __getitem__(self, name: str) -> Any:
        if name == "lr":
            return Array(self.lr._read(), weak=True)
        option = self.options[name]
        if self.momentum is None or name not in ("momentum", "betas"):
            return option
        momentum = Array(self.momentum._read(), weak=True)
        return momentum if name == "momentum" else (momentum, *option[1:])

    def __setitem__(self, name: str, value: Any) -> None:
        if name != "lr":
            raise error(TypeError, f"an optimiser's {name!r} cannot change", "Make a new one, and load_state_dict.")
        check_range("an optimiser", "lr", value)
        assign(self.lr, xp.asarray(value, FLOAT64))

    def __iter__(self) -> Iterator[str]:
        return iter(self.options)

    def __len__(self) -> int:
        return len(self.options)


class Optimizer(Stateful):
    """The base of the optimisers. A subclass gives the options to `__init__`, and defines `slots` and `update`.

    `params` is a module, any nesting of arrays, or a list of dicts that each have "params" and options of their own.
    """

    def __init__(self, params: Any, defaults: Mapping[str, Any]) -> None:
        who = type(self).__name__
        params = list(params) if isinstance(params, Iterator) else params
        grouped = isinstance(params, list | tuple) and all(isinstance(x, dict) and "params" in x for x in params)
        self.param_groups: list[Group] = []
        for given in params if grouped else [{"params": params}]:
            if unknown := set(given) - {"params", *defaults}:
                raise error(TypeError, f"{who}: there is no option {min(unknown)!r}", f"Use {', '.join(defaults)}.")
            self.check({**defaults, **given})
            self.param_groups.append(Group(arrays_in(given["params"], who), {**defaults, **given}))
        self._members = [(x, group) for group in self.param_groups for x in group["params"]]
        if not self._members or len({id(x) for x, _ in self._members}) < len(self._members):
            raise error(ValueError, f"{who}: give at least one parameter, and none twice")
        self._slots = [self._first_slots(x, group) for x, group in self._members]
        for x, _ in self._members:
            if x.grad is None and not x._get("_recorded"):
                x.attach_grad()
        guard(x for x, _ in self._members)

    def __setattr__(self, name: str, value: Any) -> None:
        """Warns of an attribute that looks like an option, but that only a user's subclass could read."""
        groups = vars(self).get("param_groups")
        is_option = groups and name != "lr" and (name in groups[0] or name == "learning_rate")
        if is_option and type(self).__module__.startswith("pullback."):
            remedy = "Set .lr to change the rate. For another option, make a new optimiser, and load_state_dict."
            surprise(f"{type(self).__name__} does not read .{name}, so setting it changes nothing", remedy)
        super().__setattr__(name, value)

    def check(self, options: Mapping[str, Any]) -> None:
        """Raises if a group's options are not valid."""
        for name in ("lr", "weight_decay", "momentum", "eps"):
            check_range(type(self).__name__, name, options.get(name, 0))

    def slots(self, group: Group) -> Iterable[str]:
        """The names of the arrays that each parameter keeps between steps. They start as zeros of its shape."""
        return ()

    def update(self, parameter: Array, gradient: Array, slots: Slots, group: Group) -> tuple[Array, Slots]:
        """The new parameter and slots. `slots["step"]` counts this parameter's updates, this one included.

        It works element by element and changes nothing, so it may be given only some rows, and may be discarded.
        """
        raise NotImplementedError

    def _first_slots(self, parameter: Array, group: Group) -> Slots:
        wide = accumulator(parameter.dtype)
        zeros = {name: xp.zeros_like(parameter, wide) for name in self.slots(group)}
        slots = {"step": to_array(0), **zeros}
        return slots if wide == parameter.dtype else {**slots, "master": parameter.detach().astype(wide)}

    def _free_momenta(self, starts: Iterable[float]) -> list[Array]:
        """Turns each group's momentum into an array that a schedule may write, and adds the slots that this needs."""
        momenta = [to_array(float(start)) for start in starts]
        for group, momentum in zip(self.param_groups, momenta, strict=True):
            group.momentum = momentum
        for slots, (x, group) in zip(self._slots, self._members, strict=True):
            slots.update(self._first_slots(x, group) | slots)
        return momenta

    @property
    def lr(self) -> Array:
        """The first group's learning rate. Setting it sets every group's, for compiled steps too."""
        rate: Array = self.param_groups[0]["lr"]
        return rate

    @lr.setter
    def lr(self, value: float | Array) -> None:
        for group in self.param_groups:
            group["lr"] = value

    def _state(self) -> dict[str, Array]:
        state = {f"param_groups.{n}.lr": group.lr for n, group in enumerate(self.param_groups)}
        return state | {f"state.{n}.{name}": x for n, slots in enumerate(self._slots) for name, x in slots.items()}

    def zero_grad(self) -> None:
        """Sets every gradient to zero. Only `grad_req="add"` needs this."""
        guard(x for x, _ in self._members)
        for parameter, _ in self._members:
            parameter.grad = None

    def step(self, grads: Any = None) -> None:
        """Updates each parameter whose `fresh_grad` is true from its `.grad`, and clears the flag.

        Or takes the gradients from `grads`, the result of `pb.grad`, nested as the parameters were.
        A parameter that is frozen, by `attach_grad("null")`, stays as it is.
        """
        self._apply(self._gradients(grads))

    def _gradients(self, grads: Any) -> dict[int, Array]:
        """By the position of the parameter, for those that have one and are not frozen. Clears `fresh_grad`."""
        parameters = [x for x, _ in self._members]
        if grads is None:
            found = fresh_gradients(parameters)
            for n in found:
                parameters[n].fresh_grad = False
            return found
        who = f"{type(self).__name__}.step"
        gradients = tree.flatten_arrays(list(grads) if isinstance(grads, Iterator) else grads, who, "grads")[0]
        remedy = "Give one gradient for each parameter, in the order that the optimiser was given them."
        if len(gradients) != len(parameters):
            raise error(ValueError, f"{who}: {len(gradients)} gradients for {len(parameters)} parameters", remedy)
        for n, (gradient, x) in enumerate(zip(gradients, parameters, strict=True)):
            if gradient.shape != x.shape:
                raise error(ValueError, f"{who}: parameter {n} is {x.shape}, but its gradient {gradient.shape}", remedy)
        return {n: gradient for n, gradient in enumerate(gradients) if not is_frozen(parameters[n])}

    def _apply(self, gradients: Mapping[int, Array], scale: Array | None = None, valid: Array | None = None) -> None:
        """The gradients are `scale` times too large. Unless `valid` holds, nothing changes."""
        with autograd.pause() if autograd.is_recording() else nullcontext():
            for n, gradient in gradients.items():
                (parameter, group), slots = self._members[n], self._slots[n]
                count = slots["step"] + 1
                tables = {"parameter": parameter, **{name: x for name, x in slots.items() if name != "step"}}
                stepped = functools.partial(self._stepped, group, count, scale, valid)
                if gradient.stype == "row_sparse" and parameter.stype != "csr":
                    update_rows(tables, gradient, stepped)
                else:
                    for name, value in stepped(tables, gradient).items():
                        assign(tables[name], value)
                assign(slots["step"], count if valid is None else xp.where(valid, count, slots["step"]))

    def _stepped(
        self, group: Group, count: Array, scale: Array | None, valid: Array | None, old: Slots, gradient: Array
    ) -> Slots:
        """New values for the "parameter" and its slots, or for some rows of each."""
        slots = {**old, "step": count}
        weights = parameter = slots.pop("parameter")
        if "master" in old:  # where the parameter was assigned since the last step, that wins
            weights = xp.where(old["master"].astype(parameter.dtype) == parameter, old["master"], parameter)
        gradient = gradient.astype(weights.dtype, copy=False)
        weights, changed = self.update(weights, gradient if scale is None else gradient / scale, slots, group)
        new = {"parameter": weights, "master": weights, **changed}
        return {name: new[name] if valid is None else xp.where(valid, new[name], x) for name, x in old.items()}
