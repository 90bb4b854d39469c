"""`.data`, `.indices` and `.indptr` of a csr `Array`."""

from __future__ import annotations

from typing import Any

import numpy as np

from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.sparse import CSR, Sparse
from pullback.core.trace import DerivativeTracer, alive
from pullback.core.types import Value
from pullback.primitives.indexing import gather


def _storage(value: Value, use: str) -> Sparse:
    while isinstance(alive(value), DerivativeTracer):
        value = value.primal
    if not isinstance(value, Sparse):
        cause = f"{use} needs the pattern of a csr Array, which is known only when the compiled code runs"
        raise error(TypeError, cause, "Convert it outside, with pb.scipy.sparse.csr_array, whose pattern is fixed.")
    return value


def _pattern(value: Value, use: str) -> list[Any]:
    """`indptr` and `indices`, in read-only NumPy arrays."""
    return [Array(part).numpy() for part in _storage(value, use).pattern]


def stored_entries(value: Value, use: str) -> tuple[Value, Any, Any]:
    """The values of a csr value's entries, which carry its derivatives, and their rows and columns in NumPy."""
    starts, columns = _pattern(value, use)
    rows = np.repeat(np.arange(value.shape[0]), np.diff(starts))
    return value.values if isinstance(value, Sparse) else gather(value, rows, columns), rows, columns


def _csr_value(x: Array, name: str) -> Value:
    if x.stype != CSR:
        as_in_torch = " For PyTorch's .data, write x.detach() to read and x[...] = v to assign." * (name == "data")
        raise error(AttributeError, f"only a csr array has .{name}", f"Make one with .tostype('csr').{as_in_torch}")
    return x._read()


def data(x: Array) -> Array:
    """The stored values of a csr array, row by row. They are differentiable, and cannot be assigned to."""
    return Array(stored_entries(_csr_value(x, "data"), ".data")[0], view=True)


def indices(x: Array) -> Any:
    """The column of each stored value of a csr array, in a read-only NumPy array."""
    return _pattern(_csr_value(x, "indices"), ".indices")[1]


def indptr(x: Array) -> Any:
    """Where each row of a csr array starts among the stored values, and the last ends, in a read-only NumPy array."""
    return _pattern(_csr_value(x, "indptr"), ".indptr")[0]
