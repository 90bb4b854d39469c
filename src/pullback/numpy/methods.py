"""The operators and NumPy's methods, which `core.array_methods` declares for `Array`."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pullback.core.array import Array
from pullback.core.devices import CPU, device_of
from pullback.core.errors import error, surprise, user_place
from pullback.core.lengths import Varying
from pullback.core.services import services
from pullback.core.sparse import ROW_SPARSE, Sparse
from pullback.core.trace import Tracer, thread
from pullback.core.tracebacks import present
from pullback.core.types import DENSE, Type
from pullback.core.views import WHOLE, link_view
from pullback.numpy import (
    conversion,
    elementwise,
    exchange,
    indexing,
    joining,
    logic,
    matrices,
    positions,
    products,
    reductions,
    scalar_updates,
    shapes,
    sorting,
    sparse_parts,
    stored,
)
from pullback.numpy.promotion import OPERANDS, OPERATORS, category, loop_dtype, operand
from pullback.primitives.indexing import gather
from pullback.transforms.tape import variables

Function = Callable[..., Any]

_ARITHMETIC: dict[str, Function] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.power,
    "matmul": products.matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.left_shift,
    "rshift": logic.right_shift,
}

_COMPARISONS: dict[str, Function] = {
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}

_OVERWRITING: dict[Function, np.ufunc] = {
    elementwise.add: np.add,
    elementwise.subtract: np.subtract,
    elementwise.multiply: np.multiply,
    elementwise.divide: np.divide,
}
_LARGE = 4096  # elements: below this a new array is quicker than the checks

# The functions whose arguments after the first are those of NumPy's method of the same name.
_FUNCTIONS = {
    conversion: "astype copy to_scipy tostype",
    elementwise: "clip round",
    exchange: "__dlpack__ __dlpack_device__",
    indexing: "take",
    joining: "repeat",
    matrices: "diagonal trace",
    products: "dot",
    reductions: "all any argmax argmin cumprod cumsum max mean min prod std sum var",
    positions: "nonzero",
    shapes: "ravel squeeze swapaxes",
    sorting: "argsort searchsorted",
    sparse_parts: "retain",
    variables: "attach_grad backward detach",
}


def _forward(function: Function) -> Function:
    if function in OPERATORS:
        return OPERATORS[function]

    def operator(self: Array, other: Any) -> Any:
        try:
            return function(self, other) if isinstance(other, OPERANDS) else NotImplemented
        except Exception as failure:
            present(failure)
            raise

    return operator


def _reflected(function: Function) -> Function:
    return lambda self, other: function(other, self) if isinstance(other, OPERANDS) else NotImplemented


def _overwrite(self: Array, other: Any, ufunc: np.ufunc) -> bool:
    """Updates a large untraced array in its own memory, if nothing else holds that."""
    if type(self._value) is not np.ndarray or self._value.size < _LARGE or not isinstance(other, Array | float | int):
        return False
    other = operand(other)
    if self.dtype.kind == "b" or loop_dtype(ufunc, self.dtype, category(other)) != self.dtype:
        return False
    value = conversion.read(other, self.dtype)
    if isinstance(value, Tracer):
        return False
    fits = all(n in (1, m) for n, m in zip(value.shape[::-1], self.shape[::-1], strict=False))
    if value.ndim > self.ndim or not fits or not self._expendable():
        return False
    with np.errstate(all="ignore"):
        ufunc(self._read(), value, out=self._value)
    self._overwritten()
    return True


def _add_rows(self: Array, other: Array, function: Function) -> bool:
    """Adds a row-sparse array to a dense one, or subtracts it, at the cost of its rows. Under `jit` a kernel does."""
    fits = (self.stype, other.stype) == (DENSE, ROW_SPARSE) and other.shape == self.shape and other.device == CPU
    fits = fits and thread.staging is None
    if not (fits and function in (elementwise.add, elementwise.subtract) and isinstance(term := other._read(), Sparse)):
        return False
    rows = _in_place(function)(Array(gather(self._read(), *term.pattern)), Array(term.values))
    indexing.write_at(self, rows._read(), term.pattern, unique=True)
    return True


def _in_place(function: Function) -> Function:
    def update(self: Array, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        if type(self._value) is not np.ndarray and isinstance(self._value, Varying):
            return services().lengths().update_in_place(function, self, other)
        if type(other) is Array and type(other._value) is not np.ndarray and _add_rows(self, other, function):
            return self
        if function in _OVERWRITING and _overwrite(self, other, _OVERWRITING[function]):
            return self
        result = function(self, other)
        if self._weak:
            return result
        if type(result._value) is not np.ndarray and isinstance(result._value, Varying):
            return services().lengths().update_in_place(function, self, other)
        same_kind = result.dtype == self.dtype or np.can_cast(result.dtype, self.dtype, "same_kind")
        if not same_kind or result.shape != self.shape:
            given, held = Type(result.shape, result.dtype), Type(self.shape, self.dtype)
            cause = f"{function.__name__} in place gives {given}, which {held} cannot hold"
            raise error(ValueError if same_kind else TypeError, cause, "Make a new array instead, as in x = x + y.")
        if not result.shape:
            scalar_updates.check_update(self, sys._getframe(1))
        self._write(conversion.read(result, self.dtype))
        return self

    return update


def _iterate(self: Array) -> Iterator[Array]:
    if not self.ndim:
        raise error(TypeError, "a scalar array cannot be iterated over", "Give it an axis with pb.atleast_1d.")
    return (indexing.getitem(self, i) for i in range(len(self)))


def _round(self: Array, ndigits: int | None = None) -> Array | int:
    return int(elementwise.round(self)) if ndigits is None else elementwise.round(self, ndigits)


def reshape(self: Array, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
    """The same elements in another shape, given as a tuple or as separate lengths."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _is_written_as_a_swap(axes: tuple[Any, ...]) -> bool:
    """Whether the user has spelt out the order that changes nothing. A computed order may happen to be that one."""
    if not all(type(axis) is int for axis in axes) or axes[0] not in (0, -2) or axes[1] not in (1, -1):
        return False
    return bool(re.search(rf"\.transpose\({axes[0]}, *{axes[1]}\)", linecache.getline(*user_place())))


def transpose(self: Array, *axes: Any) -> Array:
    """The array with its axes in the given order, by default reversed."""
    if len(axes) == self.ndim == 2 and _is_written_as_a_swap(axes):
        surprise(
            f"transpose{axes} leaves a matrix as it is: it lists the new order of the axes, where PyTorch's swaps two",
            f"Write x.T or x.swapaxes{axes} to swap them.",
        )
    return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def conjugate(x: Array, /, out: None = None) -> Array:
    """The complex conjugate."""
    result = elementwise.conjugate(x, out)
    if x.dtype.kind != "c":  # NumPy's method, unlike its function, then gives the array itself
        result._link = link_view(x, None, WHOLE)
    return result


def flatten(self: Array, order: str = "C") -> Array:
    """A copy of the elements along one axis."""
    return shapes.reshape(self, -1, order, copy=True)


def fill(self: Array, value: ArrayLike) -> None:
    """Sets every element to `value`."""
    indexing.setitem(self, ..., value)


def sort(self: Array, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    """Sorts the array in place."""
    indexing.setitem(self, ..., sorting.sort(self, axis, kind, stable=stable))


def to_device(self: Array, device: str | None, /, *, stream: None = None) -> Array:
    """The array on "cpu" or "cuda": itself if it is there already, and else a copy that derivatives pass through."""
    return conversion.asarray(self, device=device)


def members() -> dict[str, Any]:
    return {
        **{f"__{name}__": _forward(function) for name, function in (_ARITHMETIC | _COMPARISONS).items()},
        **{f"__r{name}__": _reflected(function) for name, function in _ARITHMETIC.items()},
        **{f"__i{name}__": _in_place(function) for name, function in _ARITHMETIC.items()},
        **{name: getattr(module, name) for module, names in _FUNCTIONS.items() for name in names.split()},
        **{method.__name__: method for method in (reshape, transpose, flatten, fill, sort, to_device)},
        "__divmod__": _forward(elementwise.divmod),
        "__rdivmod__": _reflected(elementwise.divmod),
        "__neg__": elementwise.negative,
        "__pos__": elementwise.positive,
        "__abs__": elementwise.absolute,
        "__invert__": logic.invert,
        "__round__": _round,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "__iter__": _iterate,
        "__contains__": lambda self, item: bool(reductions.any(self == item)),
        "__hash__": None,
        "__array_priority__": 100.0,  # NumPy's operators defer to ours, while its functions still convert
        "T": property(shapes.transpose),
        "mT": property(shapes.matrix_transpose),
        "conj": conjugate,
        "conjugate": conjugate,
        "device": property(lambda self: device_of(self._peek()), doc='"cpu" or "cuda", or None while `jit` traces.'),
        "real": property(elementwise.real),
        "imag": property(elementwise.imag),
        **{part.__name__: property(part) for part in (stored.data, stored.indices, stored.indptr)},
        "itemsize": property(lambda self: self.dtype.itemsize, doc="The bytes that one element takes."),
        "nbytes": property(lambda self: self.size * self.dtype.itemsize, doc="`size` times `itemsize`."),
        "grad": property(variables.get_grad, variables.set_grad),
        "fresh_grad": property(variables.get_fresh_grad, variables.set_fresh_grad),
    }
