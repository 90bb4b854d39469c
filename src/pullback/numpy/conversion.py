"""From whatever users pass to arrays and their values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import Array, ForeignTensor, supported, to_array
from pullback.core.errors import error
from pullback.core.lengths import Varying
from pullback.core.mixing import copying, refuse_mixing
from pullback.core.services import services
from pullback.core.sparse import ROW_SPARSE, PatternedMatrix, SciPyMatrix, check_stype
from pullback.core.trace import Tracer, thread
from pullback.core.tracebacks import user_facing
from pullback.core.types import FLOAT16, FLOAT32, INDEX, DType, Value, bfloat16, is_float, is_supported
from pullback.core.views import link_view
from pullback.numpy import kinks
from pullback.numpy.arguments import check_device, to_dtype
from pullback.primitives.elementwise import cast
from pullback.primitives.placement import moved
from pullback.primitives.shape import concatenate, reshape_to
from pullback.primitives.sparse import store
from pullback.sparse_kernels import exchange

HALF_MAX = 65504.0  # no float dtype overflows up to here


def scalar(number: float, dtype: DType) -> Value:
    """A Python number in that dtype. Floats overflow quietly to infinity; integers raise."""
    try:
        if not is_float(dtype) or -HALF_MAX <= number <= HALF_MAX:
            return dtype.type(number)
        with np.errstate(over="ignore"):
            return dtype.type(float(number))
    except (OverflowError, ValueError) as failure:
        cause = f"the Python number {number} does not fit in {dtype}"
        raise error(type(failure), cause, "Use a wider dtype, as with .astype(pb.float64).") from None


def read(x: Any, dtype: DType | None = None) -> Value:
    """The value of anything array-like, cast to `dtype` if there is one."""
    if isinstance(x, Array):
        value = x._read()
        if dtype is None or value.dtype == dtype:
            return value
        if x._weak and value.dtype == INDEX and not isinstance(value, Tracer):
            return scalar(int(value), dtype)
        return cast(value, dtype)
    if dtype is not None and type(x) in (bool, int, float):
        return scalar(x, dtype)
    is_numpys = isinstance(x, np.ndarray | np.generic) and (dtype is None or is_supported(x.dtype))
    if is_numpys or isinstance(x, SciPyMatrix | PatternedMatrix | ForeignTensor):
        return read(to_array(x), dtype)
    if isinstance(x, list | tuple) and _holds_arrays(x):
        return _stacked(x, dtype)
    try:
        with np.errstate(all="ignore"):
            value = np.array(x, dtype, order="C")
    except (OverflowError, TypeError, ValueError) as failure:
        cause = f"cannot make an array of this {type(x).__name__}: {str(failure).rstrip('.')}"
        raise error(type(failure), cause, "Pass rows of equal length, of numbers that fit the dtype.") from None
    return value.astype(supported(value.dtype), copy=False)


def _holds_arrays(items: Sequence[Any]) -> bool:
    if set(map(type, items)) <= {bool, int, float}:
        return False
    return any(isinstance(x, Array) or (isinstance(x, list | tuple) and _holds_arrays(x)) for x in items)


def _stacked(items: Sequence[Any], dtype: DType | None) -> Value:
    refuse_mixing(items)
    values = in_common([read(item, dtype) for item in items])
    if any(isinstance(x, Varying) for x in values):
        return read(services().lengths().stack(list(map(Array, values))))
    return stack_values(values, 0)


def by_float16(promote: Callable[..., DType], *operands: Any) -> DType:
    """NumPy's promotion, extended to bfloat16: it acts as float16 does, and the two together make float32."""
    dtypes = {x for x in operands if isinstance(x, np.dtype)}
    if all(dtype.kind != "V" for dtype in dtypes):
        return promote(*operands)
    stand_in = FLOAT32 if FLOAT16 in dtypes else FLOAT16
    result = promote(*(stand_in if isinstance(x, np.dtype) and x.kind == "V" else x for x in operands))
    return bfloat16() if result == FLOAT16 else result


def in_common(values: Sequence[Value], dtype: DType | None = None) -> list[Value]:
    """The values in `dtype`, by default the one they promote to."""
    if dtype is None:
        dtypes = {value.dtype for value in values}
        if len(dtypes) == 1:
            return list(values)
        dtype = by_float16(np.result_type, *dtypes)
    return [cast(value, dtype) for value in values]


def join(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else concatenate(*parts, axis=axis)


def stack_values(values: Sequence[Value], axis: int) -> Value:
    shape = values[0].shape
    for value in values:
        if value.shape != shape:
            cause = f"cannot stack the shapes {shape} and {value.shape}"
            raise error(ValueError, cause, "Give them all one shape, or join them with pb.concatenate.")
    return join([reshape_to(value, (*shape[:axis], 1, *shape[axis:])) for value in values], axis)


def asarray(
    a: ArrayLike, dtype: DTypeLike | None = None, *, copy: bool | None = None, device: str | None = None
) -> Array:
    """`a` as an array. NumPy input is copied, unless `copy=False` asks to share its memory."""
    if check_device(device):
        with copying():
            here = asarray(a, dtype, copy=copy)
        if (there := moved(value := here._read(), device)) is not value and copy is False:
            raise error(ValueError, f"copy=False cannot move an array to {device!r}", "Leave copy=False out.")
        return here if there is value else Array(there)
    wanted = None if dtype is None else to_dtype(dtype)
    if isinstance(a, Array) and (wanted is None or wanted == a.dtype):
        if not copy:
            return Array(a._read()) if a._weak else a
        value = a._read()  # which may be memory that is shared with NumPy, and so may change
        if isinstance(value, np.ndarray):
            value = thread.watch.copied(value) if thread.watch else value.copy()
        return Array(value)
    if copy is None or copy:
        return Array(read(a, wanted))
    shareable = isinstance(a, np.ndarray) and not isinstance(a, np.ma.MaskedArray) and is_supported(a.dtype)
    if not shareable or (wanted is not None and wanted != np.asarray(a).dtype):
        cause = "copy=False needs a NumPy array that already has the dtype wanted, in native byte order"
        raise error(ValueError, cause, "Leave copy=False out.")
    return Array(np.asarray(a).view())


@user_facing
def array(
    object: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    ndmin: int = 0,
    device: str | None = None,
) -> Array:
    """A new array with the elements of `object`, and at least `ndmin` axes."""
    result = asarray(object, dtype, copy=copy, device=device)
    if result.ndim >= ndmin:
        return result
    shape = (1,) * (ndmin - result.ndim) + result.shape
    wider = Array(reshape_to(result._read(), shape), view=result is object)
    wider._link = link_view(result, np.reshape, [shape]) if result is object else None
    return wider


def astype(x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = True, device: str | None = None) -> Array:
    """`x` cast to `dtype`. With `copy=False`, an array that already has it is returned itself."""
    wanted = to_dtype(dtype)
    if isinstance(x, Array) and x.dtype != wanted:
        return Array(moved(kinks.apply(lambda value: cast(value, wanted), x._read()), check_device(device)))
    return asarray(x, wanted, copy=copy or None, device=device)


def tostype(x: Array, stype: str) -> Array:
    """A new array with the same elements, stored as "default" (dense), "csr" or "row_sparse"."""
    return Array(store(x._read(), check_stype(stype, x.shape)), x._weak)


def to_scipy(x: Array) -> Any:
    """A copy as SciPy's `csr_array` or, unless there are two axes, its `coo_array`. float16 becomes float32."""
    check_stype(ROW_SPARSE, x.shape)
    return exchange.to_scipy(x._stored("to_scipy()"))


def copy(a: ArrayLike) -> Array:
    """A new array with the same elements, which may be assigned to."""
    return asarray(a, copy=True)
