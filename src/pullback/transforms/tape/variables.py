"""Variables: the members of `Array` that belong to the tape."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array, Variable
from pullback.core.errors import error, is_ours
from pullback.core.sparse import ROW_SPARSE, check_stype, sparse_zeros
from pullback.core.trace import Tracer, alive, thread, untaped
from pullback.core.tracebacks import user_facing
from pullback.core.types import DENSE, Value, is_float, type_of
from pullback.core.views import link_snapshot
from pullback.primitives.elementwise import stop_gradient
from pullback.primitives.placement import beside
from pullback.primitives.shape import full
from pullback.primitives.sparse import store_like
from pullback.transforms.tape.backward import arrays_of
from pullback.transforms.tape.backward import backward as backward_pass
from pullback.transforms.tape.overwriting import note_read
from pullback.transforms.tape.recording import Recording


def _check(x: Array, request: str, who: str) -> None:
    if request not in ("write", "add", "null"):
        raise error(ValueError, f"{who}: grad_req={request!r} is not supported", "Use 'write', 'add' or 'null'.")
    if not is_float(x.dtype):
        cause = f"{who}: the array is {type_of(x._value)}, which has no derivative"
        raise error(TypeError, cause, "Use floats (2.0 instead of 2, or .astype(pb.float64)).")


def _zero_gradient(x: Array, stype: str | None) -> Array:
    """The one place that decides how a gradient is stored."""
    stype = x.stype if stype is None else check_stype(stype, x.shape)
    zeros = full(x.shape, 0, x.dtype) if stype == DENSE else sparse_zeros(x.shape, x.dtype, stype)
    return Array(beside(zeros, x._value))


def attach_grad(self: Array, grad_req: str = "write", stype: str | None = None) -> None:
    """Makes the array a variable, cut from any recorded past, with zeros in `.grad`.

    A backward pass will "write" that, "add" to it or, for "null", leave it alone. It is stored as the
    array is, unless `stype` says otherwise.
    """
    _check(self, grad_req, "attach_grad")
    variable = Variable(_zero_gradient(self, stype), grad_req)
    variable.guarded = self._variable is not None and self._variable.guarded
    self._set("_variable", variable)
    if stype == ROW_SPARSE and isinstance(self._value, np.ndarray) and 0 in self._value.strides:
        self._value = self._value.copy()  # a broadcast, as `zeros` gives, would be copied by every compiled call


def mark_variables(variables: Any, gradients: Any, grad_reqs: str | Sequence[str] = "write") -> None:
    """Makes an array, or each of a list, a variable whose `.grad` is the caller's own array."""
    who = "mark_variables"
    arrays, buffers = arrays_of(variables, who, "variables"), arrays_of(gradients, who, "gradients")
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else list(grad_reqs)
    if not len(arrays) == len(buffers) == len(requests):
        cause = f"{who}: there are {len(arrays)} variables, {len(buffers)} gradients and {len(requests)} grad_reqs"
        raise error(ValueError, cause, "Give one of each for every variable.")
    for x, buffer, request in zip(arrays, buffers, requests, strict=True):
        _check(x, request, who)
        if buffer is x or type_of(buffer._value) != type_of(x._value):
            found = "the variable itself" if buffer is x else type_of(buffer._value)
            cause = f"{who}: a variable is {type_of(x._value)}, but its gradient is {found}"
            raise error(ValueError, cause, "Use pb.zeros_like(x).")
    for x, buffer, request in zip(arrays, buffers, requests, strict=True):
        x._set("_variable", Variable(buffer, request))
        buffer._set("_flag", False)


def get_grad(self: Array) -> Array | None:
    """A variable's gradient, and else None. It stays the same array, which each backward pass updates."""
    variable: Variable | None = self._get("_variable")
    if variable is None:
        return None
    note_read(variable)
    return variable.grad


def _gradient(x: Array) -> Array | None:
    """The same, for code that does not look at its value."""
    variable: Variable | None = x._get("_variable")
    return None if variable is None else variable.grad


def is_frozen(x: Array) -> bool:
    variable: Variable | None = x._get("_variable")
    return variable is not None and variable.request == "null"


def _required_grad(x: Array) -> Array:
    if (grad := _gradient(x)) is None:
        raise error(TypeError, "this array is not a variable, so it has no gradient", "Call .attach_grad() first.")
    return grad


def set_grad(self: Array, value: ArrayLike | None) -> None:
    if value is not _gradient(self):  # `x.grad *= 2` assigns the array that it has already changed
        _required_grad(self)[...] = 0 if value is None else value
        set_fresh_grad(self, value is not None)


def get_fresh_grad(self: Array) -> bool:
    """Whether a backward pass has reached this variable since this was last set to False."""
    grad = _gradient(self)
    return grad is not None and bool(grad._get("_flag"))


def set_fresh_grad(self: Array, fresh: bool) -> None:
    if fresh or _gradient(self) is not None:
        _required_grad(self)._set("_flag", bool(fresh))


@user_facing
def backward(
    self: Array, out_grad: ArrayLike | None = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Stores in `.grad` the gradient of this array, times `out_grad` or ones, by each variable it was recorded from."""
    backward_pass(self, [out_grad], retain_graph, train_mode)


def lend(handle: Array, value: Value) -> None:
    """Stores a value whose derivative lasts as long as the transform or `record` block that is taking it."""
    handle._write(value)
    scope = thread.scope
    if isinstance(scope, Recording) and scope.tape.owns(value):
        scope.lend(handle, store_like(value, handle._value))
    if scope:
        scope.note_loan(handle)


def detach(self: Array) -> Array:
    """The same value, which every derivative treats as a constant."""
    value = alive(untaped(self._read()))
    constant = Array(stop_gradient(value) if isinstance(value, Tracer) else value, self._weak)
    if self._variable is not None and not is_ours(sys._getframe(1).f_code.co_filename):
        link_snapshot(constant, self, "detach()")
    return constant
