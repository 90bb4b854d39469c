"""`Array`: the handle through which users hold a value."""

from __future__ import annotations

import copy
import math
import operator
import sys
from abc import ABC
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pullback.core import spellings
from pullback.core._native import Handle, holds_alone
from pullback.core.devices import CUDA, Resident, device_of
from pullback.core.errors import error, is_called_by, remedy_for
from pullback.core.lengths import UnknownLengthError, Varying
from pullback.core.services import services
from pullback.core.sparse import CSR, PatternedMatrix, SciPyMatrix, Sparse, Stored, shown_stype
from pullback.core.trace import (
    UNREAD,
    DerivativeTracer,
    Operand,
    Scope,
    TapeTracer,
    Tracer,
    alive,
    concrete,
    thread,
    untaped,
)
from pullback.core.types import BOOL, COMPLEX128, DTYPES, FLOAT64, INDEX, DType, Shape, Value, is_supported, type_of
from pullback.core.views import WHOLE, Key, link_export

if TYPE_CHECKING:
    from pullback.core.array_methods import ArrayMethods
else:
    ArrayMethods = object

PYTHON_DTYPES: dict[type, DType] = {bool: BOOL, int: INDEX, float: FLOAT64, complex: COMPLEX128}


class Variable:
    """Where the tape leaves the gradient of a handle, and how. Those two never change."""

    __slots__ = ("eager_pass", "grad", "guarded", "request", "staged_passes")

    def __init__(self, grad: Array, request: str) -> None:
        self.grad, self.request = grad, request
        # For `tape.overwriting`: whether it is being trained, and the gradients that were written along with its own.
        self.guarded = False
        self.eager_pass: tuple[Array, ...] = ()
        self.staged_passes: tuple[tuple[Array, ...], ...] = ()


class Array(Handle, ArrayMethods):
    """An n-dimensional array. Make one with `pb.asarray`.

    An array is a handle to an immutable value: `x[i] = v` and `x += v` point it at a new value of the
    same shape, dtype and storage, so whatever a derivative has saved can never change.
    """

    __slots__ = ("__weakref__",)
    __module__ = "pullback"

    def _read(self) -> Value:
        if self._link is not None and self._link.doubtful:
            self._link.read(self)
        scope, value = thread.scope, self._value
        if scope is not None and self._born < scope.horizon:
            if type(value) is TapeTracer and value.trace is scope.recording and self._born >= scope.stamp:
                return value  # as below, but this is most of the reads under `record`
            value = scope.read(self)
        return untaped(value, thread.tapes) if type(value) is TapeTracer else value

    def _peek(self) -> Value:
        """`_read` for a caller that uses only some of the elements, or none, and so does its own check of views."""
        value = self._read_in(thread.scope)
        return untaped(value, thread.tapes) if type(value) is TapeTracer else value

    def _write(self, value: Operand, key: Key = WHOLE, source: object = None) -> None:
        """`value` is the whole new value. It differs from the old one at `key`, where `source` was assigned."""
        if type(value) is not np.ndarray or type(self._value) is not np.ndarray:
            value = services().store_like(value, self._value)
        self._write_in(thread.scope, value)
        if self._link is not None:
            self._link.written(self, key, source)

    def _overwritten(self) -> None:
        """For a caller that has changed the value in place."""
        if self._link is not None:
            self._link.written(self)

    def _expendable(self) -> bool:
        """Whether the NumPy array that this handle reads as may be overwritten, as part of writing to the handle."""
        scope, value = thread.scope, self._value
        direct = thread.staging is None and (scope is None or self._born >= scope.stamp) and self._peek() is value
        plain = direct and (isinstance(value, DerivativeTracer) or not isinstance(value, Tracer))
        del value
        return plain and holds_alone(self)

    def _read_in(self, scope: Scope | None) -> Value:
        return self._value if scope is None or self._born >= scope.horizon else scope.read(self)

    def _write_in(self, scope: Scope | None, value: Value) -> None:
        if scope is None or self._born >= scope.horizon:
            self._value = value
        else:
            scope.write(self, value)

    # Besides its value a handle has facts: `_variable`, `_flag`, `_recorded` and `_unread`. They are Python values
    # even under `jit`, which must therefore see who gets and sets them.

    def _get(self, name: str) -> Any:
        return self._get_in(thread.scope, name)

    def _set(self, name: str, fact: Any) -> None:
        self._set_in(thread.scope, name, fact)

    def _get_in(self, scope: Scope | None, name: str) -> Any:
        return getattr(self, name) if scope is None or self._born >= scope.horizon else scope.get(self, name)

    def _set_in(self, scope: Scope | None, name: str, fact: Any) -> None:
        if scope is None or self._born >= scope.horizon:
            setattr(self, name, fact)
            if name == "_variable":  # a variable holds a plain value
                self._value = untaped(self._value)
        else:
            scope.set(self, name, fact)

    @property
    def _recorded(self) -> bool:
        """Whether a backward pass would go on through this array."""
        return type(self._value) is TapeTracer and self._value.source[0].active

    @property
    def _unread(self) -> bool:
        """All that a backward pass asks of `_flag`, so that it is not compiled once for True and once for False."""
        return self._flag is UNREAD

    def _exact(self, use: str) -> Value:
        """The NumPy value, for a `use` that would lose a derivative."""
        return concrete(self._stored(use), use)

    def _stored(self, use: str) -> Value:
        """The same, but a sparse value stays one."""
        value = self._read()
        if type(value) is TapeTracer and thread.scope:
            thread.scope.note_conversion(value)
        return self._without_derivative(value, use)

    @staticmethod
    def _without_derivative(value: Value, use: str) -> Value:
        value = alive(value)
        if not thread.rederiving:
            value = untaped(value)
        while isinstance(value, DerivativeTracer) and thread.scope and thread.scope.permits_conversion(value):
            value = value.primal if thread.rederiving else untaped(value.primal)
        if isinstance(value, DerivativeTracer):
            concrete(value, use)
            raise error(
                TypeError,
                f"{use} would drop the derivative that {value.trace.name} is taking of this array",
                services().scipy_remedy() or remedy_for(use) + "If it is meant as a constant, use pb.stop_gradient(x).",
            )
        if thread.watch:
            thread.watch.check([value])
        return value.on_cpu(use) if isinstance(value, Sparse) else concrete(value, use)

    def _single(self, value: Value, use: str) -> Any:
        if value.size != 1:
            raise error(
                ValueError,
                f"{use} needs one element, but the array is {type_of(value)}",
                "Index it or reduce it first, as with .any(), .all() or .sum().",
            )
        return value.item()

    @property
    def shape(self) -> Shape:
        """The length of each axis. One that only the run can tell, as of `x[mask]` under `jit`, is an integer array."""
        try:
            shape: Shape = self._value.shape
        except UnknownLengthError:  # such a length is a traced integer
            lengths: Any = tuple(n if type(n) is int else Array(n, weak=True) for n in self._value.lengths)
            shape = lengths
        return shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        dtype: DType = self._value.dtype
        return dtype

    @property
    def stype(self) -> str:
        """How it is stored: "default", "csr" or "row_sparse"."""
        return shown_stype(self._value)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        ndim: int = self._value.ndim
        return ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise error(TypeError, "a scalar array has no len()")
        if isinstance(length := self.shape[0], Array):
            cause = "len() and Python's `for` need an int, but the length of this array is known only at run time"
            raise error(TypeError, cause, "Write x.shape[0], which is a traced integer, and loop with pb.fori_loop.")
        return length

    def numpy(self) -> NDArray[Any]:
        """The value as a read-only NumPy array: without a copy, unless it is on a GPU."""
        return self._for_consumer(writes=True) if _may_call_at(sys._getframe(1)) else self._read_only()

    def _read_only(self) -> NDArray[Any]:
        shared: NDArray[Any] = np.asarray(self._exact("converting to NumPy")).view()
        shared.flags.writeable = False
        return shared

    def _for_consumer(self, writes: bool) -> NDArray[Any]:
        """The same, after moving to memory of its own if a write to one element would change anything else.

        Memory that another library has lent is there to be shared, whoever holds it.
        """
        lent = type(self._value) is np.ndarray and not self._value.flags.owndata and not self._view
        exposed = writes and not lent and not holds_alone(self)
        shared = self._read_only()
        if not exposed and not _has_repeats(shared):
            return shared
        if isinstance(self._value, np.ndarray | np.generic) and self._peek() is self._value:
            self._value = shared.copy()
            return self._read_only()
        return shared.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        may_be_written = not copy and _may_call_at(sys._getframe(1))
        shared = self._for_consumer(writes=True) if may_be_written else self._read_only()
        if copy is None and is_called_by("scipy"):  # its `overwrite_a` and the like ignore the read-only flag
            shared = shared.copy("K")
            shared.flags.writeable = False
        result = np.array(shared, dtype=dtype, copy=copy)
        if result is shared:
            link_export(self, result)
        return result

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._single(self._exact("item()"), "item()")

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self._exact("tolist()").tolist()

    def __float__(self) -> float:
        return float(self._single(self._exact("float()"), "float()"))

    def __complex__(self) -> complex:
        return complex(self._single(self._exact("complex()"), "complex()"))

    def __int__(self) -> int:
        return int(self._single(concrete(self._read(), "int()"), "int()"))

    def __index__(self) -> int:
        return operator.index(concrete(self._read(), "a size, a list index, a slice or range()"))

    def __bool__(self) -> bool:
        use = "Python's `if`, `while` or bool()"
        return bool(self._single(concrete(self._read(), use), use))

    def _shown(self) -> Value:
        value = self._read()
        while isinstance(value, DerivativeTracer):
            value = value.primal
        whole = isinstance(value, Resident | Stored) and not isinstance(value, Sparse)
        return value.known("printing") if whole else value

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in spellings.METHODS]

    def __repr__(self) -> str:
        value, where = self._shown(), f", device={CUDA!r}" * (device_of(self._read()) == CUDA)
        if isinstance(value, Sparse):
            unit = "entries" if value.stype == CSR else "rows"
            return f"Array({type_of(value)}, stype={value.stype!r}, stored {unit}: {value.values.shape[0]}{where})"
        if isinstance(value, Varying):
            return f"Array({value}, of run-time length)"
        if isinstance(value, Tracer):
            return f"Array({type_of(self._value)}, traced by {value.trace.name})"
        elements = np.array2string(np.asarray(value), separator=", ", prefix="Array(")
        return f"Array({elements}, dtype={self.dtype}{where})"

    def __format__(self, spec: str) -> str:
        value = self._shown()
        return repr(self) if isinstance(value, Tracer) else format(value, spec)

    def __str__(self) -> str:
        return format(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self._stored("pickling"), self._weak), self._gradient_state()

    def __copy__(self) -> Array:
        return Array(self._read(), self._weak)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        """The copy of a variable is a variable with a gradient of its own."""
        state = self._gradient_state()
        if state is None:
            return self.__copy__()
        value = self._read()
        twin = Array(untaped(value), self._weak)
        twin.__setstate__(copy.deepcopy(state, memo))
        if type(value) is TapeTracer and thread.scope:
            thread.scope.note_cut(twin, value, "copy.deepcopy")
        return twin

    def _gradient_state(self) -> tuple[Array, str, bool] | None:
        variable = self._get("_variable")
        return None if variable is None else (variable.grad, variable.request, bool(variable.grad._get("_flag")))

    def __setstate__(self, state: tuple[Array, str, bool]) -> None:
        grad, request, fresh = state
        grad._flag = fresh
        self._variable = Variable(grad, request)


def _has_repeats(x: Value) -> bool:
    """Whether two places may be one element of memory, as in a broadcast or in sliding windows."""
    if x.size <= 1:
        return 0 in x.strides
    extent = x.itemsize
    for stride, length in sorted((abs(stride), n) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1):
        if stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def _may_call_at(caller: FrameType) -> bool:
    """NumPy's `ufunc.at` ignores the read-only flag, and tells nobody when its operand is a NumPy array."""
    return "at" in caller.f_code.co_names


def supported(dtype: Any) -> DType:
    """`dtype` in native byte order. Raises if arrays cannot have it."""
    native: DType = np.dtype(dtype).newbyteorder("=")
    if not is_supported(native):
        raise error(
            TypeError, f"arrays cannot have the dtype {native}", "Use booleans, integers, floats or complex numbers."
        )
    return np.dtype(native.type if native.kind == "V" else native.str)


class ForeignTensor(ABC):  # noqa: B024
    """Recognises another library's arrays, such as PyTorch's and JAX's. A table with labels has no DLPack."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        exchanges = hasattr(other, "__dlpack__") and hasattr(other, "__array__")
        return exchanges and not issubclass(other, Array | np.ndarray)


def _from_tensor(x: Any) -> Array:
    try:
        return to_array(np.asarray(x))
    except (RuntimeError, TypeError) as failure:
        remedy = "If it requires a gradient, is on a GPU or is bfloat16, pass pb.from_dlpack(x.detach())."
        raise error(TypeError, f"NumPy cannot read this {type(x).__name__}", remedy) from failure


def is_array_like(x: object) -> bool:
    return isinstance(x, Array | np.ndarray | np.generic | int | float | complex | SciPyMatrix | ForeignTensor)


def to_array(x: Any) -> Array:
    """`x` if it is an array; else a copy of a NumPy value, or a weak array for a Python number."""
    if isinstance(x, Array):
        return x
    if isinstance(x, np.ndarray | np.generic):
        if isinstance(x, np.ma.MaskedArray):
            raise error(TypeError, "a masked array would lose its mask", "Fill it first, with .filled(value).")
        return Array(np.array(x, dtype=x.dtype if x.dtype in DTYPES else supported(x.dtype), order="C"))
    if isinstance(x, float):
        return Array(np.float64(x), weak=True)
    if isinstance(x, complex):
        return Array(np.complex128(x), weak=True)
    if isinstance(x, int):
        if not -(2**63) <= x < 2**63:
            raise error(OverflowError, f"the integer {x} does not fit in int64", "Write it as a float.")
        return Array(np.bool_(x) if isinstance(x, bool) else np.int64(x), weak=True)
    if isinstance(x, SciPyMatrix):
        return Array(services().from_scipy(x))
    if isinstance(x, PatternedMatrix):
        return Array(x._stored())
    if isinstance(x, ForeignTensor):
        return _from_tensor(x)
    raise error(TypeError, f"expected an array or a number, got {type(x).__name__}")
