"""`vmap`: which axes are mapped, and where they go."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import error
from pullback.core.trace import unwinding
from pullback.core.tracebacks import user_facing
from pullback.core.types import Value
from pullback.functional.control import integer, require_transformable
from pullback.primitives.placement import gpu_of, moved
from pullback.primitives.shape import iota, move_axis
from pullback.transforms.batching import with_lanes
from pullback.transforms.control_flow.ragged import map_lanes
from pullback.transforms.random_state import Split


def _axis_per_leaf(axes: Any, values: Any, name: str) -> list[int | None]:
    """`axes` follows the nesting of `values` as far as it likes; an integer or None stands for all below it."""
    choices, structure = tree.flatten(axes, none_is_leaf=True)
    try:
        parts = structure.flatten_up_to(values)
    except ValueError:
        cause = f"vmap: {name}={axes!r} does not match the nesting {tree.outline(tree.flatten(values)[1])}"
        raise error(ValueError, cause, "Give one integer or None for all, or one for each.") from None
    numbers = [None if x is None else integer(x, "vmap", f"one of {name}", "Give an integer or None.") for x in choices]
    return [axis for axis, part in zip(numbers, parts, strict=True) for _ in tree.flatten(part)[0]]


def _in_range(axis: int, ndim: int, name: str) -> int:
    if not -ndim <= axis < ndim:
        cause = f"vmap: axis {axis} is out of range for {name}, which has {ndim} axes"
        raise error(ValueError, cause, "Give None as the axis of what all lanes share.")
    return axis % ndim


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Maps `f` over an axis of its arguments, as a Python loop and `stack` would, but with whole arrays.

    `in_axes` is an integer, None (not mapped) or a tuple with one such entry, or a nesting of them, per
    argument. `out_axes` says the same of the results. Keyword arguments are mapped along axis 0.

    >>> rows = np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> print(pb.vmap(pb.dot, in_axes=(0, None))(rows, np.array([10.0, 1.0])))  # each row, with one shared vector
    [12. 34.]
    """
    require_transformable("vmap", f, in_axes)

    @functools.wraps(f)
    @user_facing
    @unwinding
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        axes = _axis_per_leaf(tuple(in_axes) if isinstance(in_axes, list) else in_axes, args, "in_axes")
        axes += [0] * (len(leaves) - len(axes))

        def name(position: int) -> str:
            path = tree.path(structure, position, "")
            return ("args" if path.startswith("[0]") else "kwargs") + path[3:]

        lanes = {}
        for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
            if axis is not None:
                if not is_array_like(leaf):
                    cause = f"vmap: {name(position)} is a {type(leaf).__name__}, not an array"
                    raise error(TypeError, cause, "Convert it with pb.asarray, or give None as its axis.")
                value = to_array(leaf)._read()
                if not -value.ndim <= axis < value.ndim:
                    _in_range(axis, value.ndim, name(position))
                lanes[position] = move_axis(value, axis % value.ndim, 0)
        sizes = {value.shape[0] for value in lanes.values()}
        if len(sizes) != 1:
            found = ", ".join(f"{name(position)} has {value.shape[0]}" for position, value in lanes.items())
            cause = f"vmap: the mapped axes differ in length: {found}" if lanes else "vmap: no argument is mapped"
            raise error(ValueError, cause, "in_axes must pick axes of one length, with None for what all lanes share.")

        split = Split("vmap", "Return the new value; vmap stacks it by lane.")
        result: Any = None

        def lane(number: Value, *own: Value) -> list[Value]:
            nonlocal result
            given = dict(zip(lanes, own, strict=True))
            with split.scope(number):
                call: Any = structure.unflatten(Array(given[k]) if k in given else x for k, x in enumerate(leaves))
                result = f(*call[0], **call[1])
                return [out._read() for out in tree.flatten_arrays(result, "vmap", "result")[0]]

        with split:
            values, batched = map_lanes(lane, [iota(count=min(sizes)), *lanes.values()])
        outs, out_structure = tree.flatten_arrays(result, "vmap", "result")

        results = []
        for position, axis in enumerate(_axis_per_leaf(out_axes, result, "out_axes")):
            value = values[position]
            if axis is not None:
                if not value.shape or 0 in value.shape:  # a scalar or an empty array belongs to no device
                    value = moved(value, gpu_of(*lanes.values()))
                (value,) = with_lanes([value], [batched[position]], min(sizes))
                value = move_axis(value, 0, _in_range(axis, value.ndim, "a result"))
            elif batched[position]:
                cause = (
                    f"vmap: {tree.path(out_structure, position, 'result')} differs by lane, but its out_axes is None"
                )
                raise error(ValueError, cause, "Give it an axis.")
            results.append(Array(value, outs[position]._weak and axis is None))
        return out_structure.unflatten(results)

    return mapped
