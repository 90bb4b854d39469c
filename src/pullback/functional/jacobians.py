"""Whole Jacobians and Hessians: one mode or the other, batched over the unit vectors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core.array import Array
from pullback.core.tracebacks import user_facing
from pullback.core.types import FlatFunction, Value
from pullback.functional.control import require_transformable
from pullback.functional.derivatives import Argnums, Differentiated, Function, select_arguments
from pullback.primitives.elementwise import add, cast, equal
from pullback.primitives.placement import beside
from pullback.primitives.shape import iota, move_axis, reshape_to, slice_axis
from pullback.transforms.autodiff.forward import or_zeros
from pullback.transforms.batching import batch_flat, with_lanes


def _blocks(linear: FlatFunction, domain: Sequence[Value]) -> list[list[Value]]:
    """`blocks[j][k]`: result k of a linear function for each unit vector of `domain[j]`, along a first axis."""
    sizes = [math.prod(x.shape) for x in domain]
    *starts, total = itertools.accumulate(sizes, initial=0)
    rows = reshape_to(iota(count=total), (total, 1))
    units = [
        reshape_to(cast(equal(beside(rows, x), add(beside(iota(count=size), x), start)), x.dtype), (total, *x.shape))
        for x, start, size in zip(domain, starts, sizes, strict=True)
    ]
    results = with_lanes(*batch_flat(linear, units, [True] * len(units)), total)
    return [[slice_axis(y, 0, start, size) for y in results] for start, size in zip(starts, sizes, strict=True)]


def _nest_blocks(call: Differentiated, block: Callable[[int, int], Value]) -> Any:
    """The nesting of the inputs inside that of the outputs. `block(output, input)` has the right size."""
    jacobian = call.outputs.structure.unflatten(
        call.inputs.structure.unflatten(
            Array(reshape_to(block(k, j), y.shape + x.shape), call.inputs.weak[j] and call.outputs.weak[k])
            for j, x in enumerate(call.inputs.values)
        )
        for k, y in enumerate(call.outputs.values)
    )
    return (jacobian, call.aux) if call.has_aux else jacobian


def jacfwd(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian by forward mode, which suits few inputs. Its shape is the output's, then the input's.

    >>> pb.jacfwd(lambda t: np.stack([t, t**2, t**3]))(2.0).tolist()
    [1.0, 4.0, 12.0]
    """
    require_transformable("jacfwd", f, argnums)

    @functools.wraps(f)
    @user_facing
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = select_arguments("jacfwd", f, argnums, args, kwargs, has_aux)
        call.inputs.require_real("Pass the real and imaginary parts, or use pb.jvp or pb.hvp for one direction.")
        blocks = _blocks(
            lambda *units: list(map(or_zeros, call.forward(units), call.outputs.values)), call.inputs.values
        )
        call.outputs.require_floats()
        return _nest_blocks(call, lambda k, j: move_axis(blocks[j][k], 0, blocks[j][k].ndim - 1))

    return jacobian


def jacrev(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The Jacobian by reverse mode, which suits few outputs. Its shape is the output's, then the input's.

    >>> pb.jacrev(lambda x: np.stack([x.sum(), x.prod()]))(np.array([2.0, 3.0, 4.0])).tolist()
    [[1.0, 1.0, 1.0], [12.0, 8.0, 6.0]]
    """
    require_transformable("jacrev", f, argnums)

    @functools.wraps(f)
    @user_facing
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = select_arguments("jacrev", f, argnums, args, kwargs, has_aux)
        pullback = call.reverse_for_users()
        call.outputs.require_real("Return the real and imaginary parts, or use pb.jacfwd if the inputs are real.")
        call.outputs.require_floats()
        blocks = _blocks(lambda *units: list(map(or_zeros, pullback(units), call.inputs.values)), call.outputs.values)
        return _nest_blocks(call, lambda k, j: blocks[k][j])

    return jacobian


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """All second derivatives, by forward mode over reverse mode.

    >>> pb.hessian(lambda x: x[0] ** 2 * x[1])(np.array([3.0, 5.0])).tolist()
    [[10.0, 6.0], [6.0, 0.0]]
    """
    require_transformable("hessian", f, argnums)
    return jacfwd(jacrev(f, argnums, has_aux), argnums, has_aux)
