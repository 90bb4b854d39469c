"""`Module`, and how the transforms take one apart.

A module is one node of a tree however many submodules it has, so that an array or submodule that it reaches in two
ways stays one. The leaves are the parameters. All else is the structure, which holds buffers by reference: a copy that
a transform rebuilds therefore updates the original's running statistics, and no derivative meets an integer.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, Self

import numpy as np
import optree
from numpy.typing import ArrayLike, DTypeLike

from pullback.core import tree
from pullback.core.alike import exact_key
from pullback.core.array import Array, to_array
from pullback.core.devices import Resident
from pullback.core.errors import error
from pullback.core.setting import Setting
from pullback.core.sparse import is_transformed
from pullback.core.trace import TapeTracer, thread
from pullback.core.tracebacks import present
from pullback.core.types import is_float, is_supported
from pullback.nn import closures
from pullback.nn.state import Stateful
from pullback.numpy.arguments import to_dtype
from pullback.numpy.conversion import asarray
from pullback.transforms.tape.overwriting import guard
from pullback.transforms.tape.variables import lend


def Parameter(data: ArrayLike, requires_grad: bool = True) -> Array:
    """A copy of `data` with a gradient attached, which stays zero unless `requires_grad`."""
    parameter = asarray(data, copy=True)
    value = parameter._read()
    parameter.attach_grad("write" if requires_grad else "null")
    if thread.scope:
        thread.scope.note_loan(parameter)
        if type(value) is TapeTracer:
            thread.scope.note_cut(parameter, value, "nn.Parameter")
    return parameter


class _Constructed(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Only what `__init__` leaves gets a gradient: attaching one to a stored activation would cut its graph."""
        module = super().__call__(*args, **kwargs)
        vars(module).update({name: _without_numpy(value) for name, value in vars(module).items()})
        for parameter in module.parameters():
            if parameter.grad is None and (isinstance(x := parameter._read(), Resident) or not is_transformed(x)):
                parameter.attach_grad()
        return module

    @property
    def __signature__(cls: Any) -> Any:
        """For `help` and editors, which would otherwise show that of `__call__` above."""
        return cls._signature()


class Module(Stateful, metaclass=_Constructed):
    """A function with parameters. Subclasses set attributes in `__init__` and define `forward`.

    Every float array among the attributes, in any nesting of lists, dicts and submodules, is a parameter, unless
    `register_buffer` made it. Other arrays are buffers, and everything else is a constant.
    """

    _mode: Setting  # True, False, or None for the tape's flag
    _buffer_names: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_mode"] = Setting(None)
        return module

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)

    @classmethod
    def _signature(cls) -> inspect.Signature:
        return inspect.signature(MethodType(cls.__init__, cls))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _without_numpy(value))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What calling the module computes."""
        raise error(NotImplementedError, f"{type(self).__name__} has no forward method", "Define one.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outside, thread.training = thread.training, self.training
        try:
            return self.forward(*args, **kwargs)
        except Exception as failure:
            present(failure)
            raise
        finally:
            thread.training = outside

    @property
    def training(self) -> bool:
        """What `train` or `eval` last set, and until then the tape's training flag."""
        mode: bool | None = self._mode.get()
        return thread.training if mode is None else mode

    def train(self, mode: bool | None = True) -> Self:
        """Sets the mode of this module and its submodules. None lets the tape's flag decide again."""
        for module in self.modules():
            module._mode.set(None if mode is None else bool(mode))
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def register_buffer(self, name: str, value: ArrayLike | None) -> None:
        """Sets an attribute to an array that is saved but not trained. Update it in place, with `+=` or `[...] =`."""
        vars(self)["_buffer_names"] = self._buffer_names | {name}
        vars(self)[name] = None if value is None else asarray(value)

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, under the name "", and each one below it, once."""
        return [(part.prefix[:-1], part.module) for part in _parts(self)]

    def modules(self) -> list[Module]:
        """This module and each one below it, once."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below this one, each once. One in a list or a dict has a name such as "layers.0"."""
        return _children(self)

    def children(self) -> list[Module]:
        """The modules directly below this one, each once."""
        return [child for _, child in _children(self)]

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` once on each module below this one and then on this one, children before their parents."""
        seen: set[int] = set()

        def visit(module: Module) -> None:
            seen.add(id(module))
            for _, child in _children(module):
                if id(child) not in seen:
                    visit(child)
            fn(module)

        visit(self)
        return self

    def named_parameters(self) -> list[tuple[str, Array]]:
        """Each parameter once, under a name such as "layers.0.weight". A module's own come before its submodules'."""
        return _named_arrays(_parts(self), parameters=True)

    def parameters(self) -> list[Array]:
        """The arrays that training changes, those of submodules too, each once."""
        return [array for _, array in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Array]]:
        """Each buffer once, under a name such as "norm.running_mean"."""
        return _named_arrays(_parts(self), parameters=False)

    def buffers(self) -> list[Array]:
        """The arrays that are saved but not trained, those of submodules too, each once."""
        return [array for _, array in self.named_buffers()]

    def _state(self) -> dict[str, Array]:
        return {name: array for part in _parts(self, repeats=True) for name, array, _ in part.arrays()}

    def zero_grad(self) -> None:
        """Sets every parameter's gradient to zero."""
        guard(parameters := self.parameters())
        for parameter in parameters:
            parameter.grad = None

    def astype(self, dtype: DTypeLike) -> Self:
        """An independent copy whose parameters have this float dtype. Buffers keep theirs."""
        wanted = to_dtype(dtype)
        return self._converted(lambda x: x.astype(wanted), {})

    def to_device(self, device: str) -> Self:
        """An independent copy whose parameters and buffers are on "cpu" or "cuda". Make its optimiser afterwards."""
        buffers = {id(x): copy.copy(x).to_device(device) for x in self.buffers()}
        return self._converted(lambda x: x.to_device(device), buffers)

    def _converted(self, convert: Callable[[Array], Array], twins: dict[int, Array]) -> Self:
        for parameter in self.parameters():
            twin = twins[id(parameter)] = convert(copy.copy(parameter))
            value, variable = twin._read(), parameter._get("_variable")
            twin.attach_grad(*(() if variable is None else (variable.request, variable.grad.stype)))
            if is_transformed(value):
                lend(twin, value)
        return copy.deepcopy(self, twins)

    def __repr__(self) -> str:
        lines = [
            f"{'  ' * part.prefix.count('.')}{part.prefix[:-1]}{': ' * bool(part.prefix)}{type(part.module).__name__}("
            + ", ".join(f"{name.removeprefix(part.prefix)}={x.dtype}{list(x.shape)}" for name, x, _ in part.arrays())
            + ")"
            for part in _parts(self)
        ]
        return "\n".join(lines)


def _without_numpy(value: Any) -> Any:
    """NumPy arrays of numbers become ours, so that they can be trained. A container without any stays itself."""
    if isinstance(value, np.ndarray) and (value.dtype.kind in "biuf" or is_supported(value.dtype)):
        return to_array(value)
    if type(value) not in (list, tuple, dict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = list(map(_without_numpy, old))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


def _owner(leaf: Any) -> Module | None:
    """The module that `leaf` is, is a method of, or is a transform of."""
    while callable(leaf) and not isinstance(leaf, Module | type):
        leaf = leaf.__self__ if type(leaf) is MethodType else getattr(leaf, "__dict__", {}).get("__wrapped__")
    return leaf if isinstance(leaf, Module) else None


class _Part(NamedTuple):
    """One module's attributes, taken apart down to its submodules."""

    prefix: str
    module: Module
    paths: Sequence[tuple[Any, ...]]
    leaves: Sequence[Any]
    structure: tree.Structure

    def name(self, path: tuple[Any, ...]) -> str:
        return self.prefix + ".".join(map(str, path))

    def is_parameter(self, path: tuple[Any, ...], leaf: Any) -> bool:
        return isinstance(leaf, Array) and is_float(leaf.dtype) and path[0] not in self.module._buffer_names

    def arrays(self) -> Iterator[tuple[str, Array, bool]]:
        """Each with its name, and whether it is a parameter."""
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if isinstance(leaf, Array):
                yield self.name(path), leaf, self.is_parameter(path, leaf)


def _part(prefix: str, module: Module) -> _Part:
    attributes: Any = OrderedDict(item for item in vars(module).items() if item[0] != "_mode")

    def take_apart() -> tuple[Any, list[Any], tree.Structure]:
        return optree.tree_flatten_with_path(attributes, lambda x: isinstance(x, Module), namespace=tree.NAMESPACE)

    paths, leaves, structure = take_apart()
    if unknown := [x for x in leaves if dataclasses.is_dataclass(type(x)) and not isinstance(x, Module)]:
        tree.flatten(unknown)  # which registers their classes
        paths, leaves, structure = take_apart()
    return _Part(prefix, module, paths, leaves, structure)


def _children(module: Module) -> list[tuple[str, Module]]:
    part, found = _part("", module), {id(module): ("", module)}
    for path, leaf in zip(part.paths, part.leaves, strict=True):
        if (child := _owner(leaf)) is not None:
            found.setdefault(id(child), (part.name(path), child))
    return list(found.values())[1:]


def _parts(root: Module, repeats: bool = False) -> list[_Part]:
    """Depth first. With `repeats`, a shared module comes under each of its names, but never below itself."""
    parts: list[_Part] = []
    seen: set[int] = set()

    def visit(prefix: str, module: Module) -> None:
        seen.add(id(module))
        parts.append(part := _part(prefix, module))
        for path, leaf in zip(part.paths, part.leaves, strict=True):
            if (child := _owner(leaf)) is not None and id(child) not in seen:
                visit(part.name(path) + ".", child)
        if repeats:
            seen.remove(id(module))

    visit("", root)
    return parts


def _named_arrays(parts: Iterable[_Part], parameters: bool) -> list[tuple[str, Array]]:
    found: dict[int, tuple[str, Array]] = {}
    for part in parts:
        for name, array, is_parameter in part.arrays():
            if is_parameter == parameters:
                found.setdefault(id(array), (name, array))
    return list(found.values())


@dataclasses.dataclass(frozen=True, slots=True)
class _Constant:
    """A value of the structure. If it has `held`, it is a function to rebuild around other contents."""

    value: Any = dataclasses.field(compare=False)
    key: Hashable
    held: tuple[_Slot, ...] = ()


_Slot = int | _Constant  # an integer counts through the parameters and then the modules


def _constant(value: Any) -> _Constant:
    """Equal for values that act alike: 1, 1.0 and True differ, and a buffer or unhashable object is only itself."""
    return _Constant(value, id(value) if isinstance(value, Array) else exact_key(value))


class _Plan(NamedTuple):
    """How to rebuild one module."""

    cls: type[Module]
    mode: bool | None
    structure: tree.Structure
    slots: tuple[_Slot, ...]

    def __repr__(self) -> str:
        return self.cls.__name__ + ("" if self.mode is None else ".train()" if self.mode else ".eval()")


def _flatten(root: Any) -> tuple[list[Array], tuple[_Plan, ...], list[str]]:
    parts = _parts(root)
    named = _named_arrays(parts, parameters=True)
    members = [*(x for _, x in named), *(part.module for part in parts)]
    positions = {id(x): n for n, x in enumerate(members)}

    def slot(leaf: Any, around: tuple[int, ...] = ()) -> _Slot:
        if id(inner := closures.uncompiled(leaf)) in positions:
            return positions[id(inner)]
        key, contents = closures.contents(inner)
        if not contents or id(inner) in around:
            return _constant(leaf)
        held = tuple(slot(x, (*around, id(inner))) for x in contents)
        linked = any(isinstance(x, int) or x.held for x in held)
        return _Constant(inner, key, held) if linked else _Constant(leaf, (key, held))

    plans = (_Plan(type(p.module), p.module._mode.get(), p.structure, tuple(map(slot, p.leaves))) for p in parts)
    return [x for _, x in named], tuple(plans), [name for name, _ in named]


def _rebuild(plans: Any, children: Iterable[Any], buffers: Mapping[int, Array] | None = None) -> Any:
    modules: list[Module] = [object.__new__(plan.cls) for plan in plans]
    members = [*children, *modules]

    def leaf(slot: _Slot) -> Any:
        if isinstance(slot, int):
            return members[slot]
        if buffers and id(slot.value) in buffers:
            return buffers[id(slot.value)]
        return closures.holding(slot.value, list(map(leaf, slot.held))) if slot.held else slot.value

    for module, plan in zip(modules, plans, strict=True):
        attributes: Any = plan.structure.unflatten(map(leaf, plan.slots))
        vars(module).update(_mode=Setting(plan.mode), **attributes)
    return modules[0]


def with_arrays(module: Module, arrays: Mapping[int, Array]) -> Any:
    """A copy that shares the module's parameters and buffers, except those whose `id` has an entry in `arrays`."""
    parameters, plans, _ = _flatten(module)
    return _rebuild(plans, [arrays.get(id(x), x) for x in parameters], arrays)


def _register(cls: type[Any]) -> None:
    optree.register_pytree_node(cls, _flatten, _rebuild, path_entry_type=optree.GetAttrEntry, namespace=tree.NAMESPACE)


_register(Module)
