"""SciPy's sparse array classes, as a vector of values and a pattern.

To transforms such a matrix is a container, whose leaf is that vector, and its operations are gathers and scatters of
dense vectors. So it has no rules of its own, and no derivative, lane or loop can make it dense.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core import tree
from pullback.core.array import Array, to_array
from pullback.core.errors import error
from pullback.core.sparse import CSR, SPARSE, PatternedMatrix, SciPyMatrix, is_matrix_class, sparse_zeros
from pullback.core.trace import thread
from pullback.core.types import DType, Shape, Value
from pullback.numpy.arguments import Integers, is_traced, to_axis, to_dtype, to_shape
from pullback.numpy.promotion import OPERANDS
from pullback.primitives.elementwise import cast
from pullback.primitives.indexing import gather, scatter_add
from pullback.primitives.shape import full, sized
from pullback.scipy.sparse.parsing import parse
from pullback.scipy.sparse.patterns import AnyPattern, Indices, Pattern, TracedPattern, joined, pattern_of

_M = TypeVar("_M", bound="sparray")

_CLASSES: dict[str, type[sparray]] = {}  # by name: a format and a family, as in "csr_array"

_INSTEAD = {  # for some of SciPy's attributes that we lack
    **dict.fromkeys(["max", "min"], "Use that of .toarray(); or that of .data, which leaves out the zeros."),
    **dict.fromkeys(["todia", "tobsr"], "Use .tocsr(), or .diagonal(k) for the elements of a diagonal."),
    **dict.fromkeys(["sort_indices", "sorted_indices"], "Call .sum_duplicates(), which sorts in place."),
    **dict.fromkeys(["eliminate_zeros", "prune"], "Leave it out: the places of the entries never depend on values."),
    **dict.fromkeys(["getrow", "getcol"], "Take a slice, as in a[i : i + 1]."),
    "size": "Use .nnz for the number of entries, or .shape.",
    "setdiag": "Call that of .tolil(), and convert back with .tocsr().",
}


def _added_at(shape: Shape, terms: Array, *indices: Value) -> Array:
    return Array(scatter_add(full(shape, 0, terms.dtype), terms._read(), *indices))


def _taken(x: Array, *indices: Value) -> Array:
    return Array(gather(x._read(), *indices))


def _is_operand(x: Any) -> bool:
    return isinstance(x, (sparray, *OPERANDS))


def _is_stored_sparse(x: Any) -> bool:
    return isinstance(x, Array) and x.stype in SPARSE


def _read_only(x: Indices) -> Indices:
    x.flags.writeable = False
    return x


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: compare(to_array(self), xp.asarray(other) if issparse(other) else other)


class sparray(PatternedMatrix):
    """The base of `coo_array`, `csr_array` and `csc_array`, and through `spmatrix` of the older classes."""

    format: ClassVar[str]
    _family: ClassVar[str] = "array"  # which the result of an operator takes from its left operand
    ndim = 2
    __array_ufunc__ = None  # NumPy's operators defer to ours

    def __init__(
        self, arg1: Any, shape: Integers | None = None, dtype: DTypeLike | None = None, copy: bool = False
    ) -> None:
        who = type(self).__name__
        if isinstance(arg1, sparray):
            made = arg1._as(type(self), copy=False)
        else:
            values, pattern = parse(who, arg1, shape, self.format)
            values = Array(values if dtype is None else cast(values, to_dtype(dtype)))
            is_as_given = isinstance(arg1, tuple) and (len(arg1) == 3 or self.format == "coo")
            if is_as_given and type(arg1[0]) is Array and arg1[0].dtype == values.dtype and not issparse(arg1[0]):
                values = arg1[0]
            made = self._of(values, pattern) if is_as_given else coo_array._of(values, pattern)._as(type(self))
        if shape is not None and to_shape(shape) != made.shape:
            raise error(ValueError, f"{who}: shape={shape} is not that of the matrix, {made.shape}")
        self._values: Array = made._cast(made.dtype if dtype is None else dtype, copy)
        self._pattern: AnyPattern = made._pattern

    def __init_subclass__(cls) -> None:
        tree.register(cls, cls._take_apart, cls._rebuild, ("_values", "_pattern"))
        _CLASSES.setdefault(cls.__name__, cls)

    @classmethod
    def _kin(cls, format: str) -> Any:
        """The class of this family for that format."""
        return _CLASSES[f"{format}_{cls._family}"]

    @classmethod
    def _of(cls, values: Array, pattern: AnyPattern) -> Self:
        matrix = object.__new__(cls)
        matrix._values, matrix._pattern = values, pattern
        return matrix

    def _take_apart(self) -> tuple[tuple[Any, Any], Pattern | None]:
        pattern = self._pattern
        return ((self._values, None), pattern) if isinstance(pattern, Pattern) else ((self._values, pattern), None)

    @classmethod
    def _rebuild(cls, fixed: Pattern | None, parts: Any) -> Self:
        """A pattern that was traced is fixed once it has come out of `jit`."""
        values, traced = parts
        leaves = [] if fixed or thread.staging else [values, traced.rows, traced.columns]
        if leaves and all(isinstance(x, Array) and x.ndim == 1 for x in leaves) and traced.rows.dtype.kind == "i":
            pattern = pattern_of(traced.shape, *traced.values())
            if isinstance(pattern, Pattern):
                return cls._of(values, pattern) if traced.in_order else coo_array._of(values, pattern)._as(cls)
        return cls._of(values, fixed or traced)

    def _entries(self) -> tuple[Array, Value, Value]:
        """The values, rows and columns."""
        values, (rows, columns) = xp.asarray(self._values), self._pattern.values()
        if values.shape != rows.shape or values.ndim != 1:
            cause = f"this {type(self).__name__} has {rows.shape[-1]} entries, but data of shape {values.shape}"
            raise error(ValueError, cause, "A stack of matrices from vmap or scan can only be passed to one of those.")
        return values, rows, columns

    def _stored(self) -> Value:
        values, rows, columns = self._entries()
        return scatter_add(sparse_zeros(self.shape, self.dtype, CSR), values._read(), rows, columns)

    def _unpatterned(self) -> Array:
        """For an operation whose pattern only the run can tell."""
        return to_array(self)

    def _like(self, values: Array) -> Self:
        return self._of(values, self._pattern)

    def _cast(self, dtype: DTypeLike, copy: bool) -> Array:
        """Matrices share their data, where SciPy's do, by holding one handle."""
        return self._values.astype(dtype) if copy or to_dtype(dtype) != self.dtype else self._values

    def _as(self, cls: type[_M], copy: bool = True) -> _M:
        if cls.format not in ("coo", self.format):
            return self._merged(cls)
        return cls._of(self._cast(self.dtype, copy), self._pattern)

    def _merged(self, cls: type[_M]) -> _M:
        """Sorted as `cls` is and without repeats, if the pattern is known."""
        values, pattern, by_columns = self._entries()[0], self._pattern, cls.format == "csc"
        if isinstance(pattern, TracedPattern):
            return cls._of(values.copy(), dataclasses.replace(pattern, in_order=False))
        merged, targets = (pattern.transposed() if by_columns else pattern).merged()
        if targets is None:
            return cls._of(values.copy(), pattern)
        return cls._of(_added_at(merged.rows.shape, values, targets), merged.transposed() if by_columns else merged)

    def _compressed(self, values: Array, pattern: AnyPattern) -> sparray:
        """The result of a sum or product, in the format that SciPy gives it."""
        cls: type[sparray] = self._kin("csc" if self.format == "csc" else "csr")
        return coo_array._of(values, pattern)._merged(cls)

    def _in_order(self, name: str) -> AnyPattern:
        if isinstance(self._pattern, TracedPattern) and not self._pattern.in_order:
            cause = f"{name} needs the number of distinct entries, which depends on indices that are traced"
            raise error(TypeError, cause, "Give the indices as NumPy arrays, and not as arguments of the function.")
        return self._pattern

    @property
    def shape(self) -> Shape:
        """The numbers of rows and columns."""
        return self._pattern.shape

    @property
    def dtype(self) -> DType:
        """The type of the entries."""
        return self._values.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries, with those that are zero."""
        return self._in_order(".nnz").rows.shape[-1]

    @property
    def data(self) -> Array:
        """The value of each entry. It is differentiable, and may be assigned to."""
        self._in_order(".data")
        return self._values

    @data.setter
    def data(self, values: ArrayLike) -> None:
        self._in_order(".data")
        if values is not self._values:  # as it is after `a.data *= 2`
            self._values = self._like(xp.array(values))._entries()[0]

    def __repr__(self) -> str:
        dtype, count = getattr(self._values, "dtype", None), np.shape(self._pattern.rows)[-1:]
        return f"{type(self).__name__}({dtype}{list(self.shape)}, stored entries: {math.prod(count)})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        remedy = _INSTEAD.get(name, "Use that of .toarray(), or outside traced code that of .to_scipy().")
        raise error(AttributeError, f"pullback's {type(self).__name__} has no {name}", remedy)

    def tocoo(self, copy: bool | None = None) -> sparray:
        """The same matrix as a list of entries with their rows and columns. By default only csc copies its data."""
        return self.asformat("coo", self.format == "csc" if copy is None else copy)

    def tocsr(self, copy: bool = False) -> sparray:
        """From another format, this sorts the entries and adds up the repeats."""
        return self.asformat("csr", copy)

    def tocsc(self, copy: bool = False) -> sparray:
        """The same matrix, stored column by column."""
        return self.asformat("csc", copy)

    def tolil(self, copy: bool = False) -> sparray:
        """The format whose elements can be assigned."""
        return self.asformat("lil", copy)

    def todok(self, copy: bool = False) -> sparray:
        """The same matrix, in the dok format, which takes assignments to single entries."""
        return self.asformat("dok", copy)

    def asformat(self, format: str | None, copy: bool = False) -> sparray:
        """The same matrix as "coo", "csr", "csc", "lil" or "dok". None keeps the format."""
        if (format := format or self.format) not in ("coo", "csr", "csc", "lil", "dok"):
            raise error(ValueError, f"format={format!r} is not supported", "Use 'coo', 'csr', 'csc', 'lil' or 'dok'.")
        return self if format == self.format and not copy else self._as(self._kin(format), copy)

    def toarray(self) -> Array:
        """The dense array."""
        return _added_at(self.shape, *self._entries())

    def todense(self) -> Any:
        """The same as `toarray`."""
        return self.toarray()

    def to_scipy(self) -> Any:
        """A copy as SciPy's class of this name, with the repeats added up."""
        import scipy.sparse

        return getattr(scipy.sparse, f"{self.format}_{self._family}")(to_array(self).to_scipy())

    def sum_duplicates(self) -> None:
        """Sorts the entries and adds up the repeats, in place."""
        merged = self._merged(type(self))
        if merged._pattern != self._pattern:
            self._values, self._pattern = merged._values, merged._pattern

    def copy(self) -> Self:
        """An independent matrix with the same entries."""
        return self._like(self._values.copy())

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        """The matrix with its entries converted to `dtype`."""
        if not copy and to_dtype(dtype) == self.dtype:
            return self
        if to_dtype(dtype).kind in "fc" and self.dtype.kind != "b":
            return self._like(self._values.astype(dtype))
        return self._elementwise(lambda x: x.astype(dtype))

    def conj(self) -> Self:
        """The complex conjugate of each entry."""
        return self._like(self._values.conj().copy())

    conjugate = conj

    def transpose(self) -> sparray:
        """It has the same `data`: that of a csr array is a csc array."""
        cls: type[sparray] = self._kin({"csr": "csc", "csc": "csr"}.get(self.format, self.format))
        return cls._of(self._values, self._pattern.transposed())

    T = property(transpose)

    def sum(self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Any:
        """The sum of all elements, or a dense vector of sums."""
        values, *indices = (self._merged(type(self)) if self.dtype.kind == "b" else self)._entries()
        if axis is None:
            return values.sum(dtype=dtype, out=out)
        kept = 1 - to_axis(axis, 2)
        return _added_at((self.shape[kept],), values[:, None].sum(1, dtype, out), indices[kept])

    def mean(self, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Any:
        """Of all elements, stored or not."""
        return (self / (math.prod(self.shape) if axis is None else self.shape[to_axis(axis, 2)])).sum(axis, dtype, out)

    def diagonal(self, k: int = 0) -> Array:
        """The dense vector of the elements `[i, i + k]`."""
        values, rows, columns = self._entries()
        length = max(min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0)), 0)
        at = xp.where(Array(columns) - Array(rows) == k, Array(rows if k >= 0 else columns), length)
        return _added_at((length + 1,), values, at._read())[:length].copy()

    def __neg__(self) -> Self:
        return self._like(-self._values)

    def _sum(self, other: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """`combine` adds or subtracts."""
        if not _is_operand(other):
            return NotImplemented
        if not np.shape(other):
            if isinstance(other, int | float) and other == 0:  # which `sum` starts from
                return self._like(combine(self._values, other))
            raise error(TypeError, "adding a scalar would fill a sparse array", "Call .toarray() first.")
        if not isinstance(other, sparray | SciPyMatrix):
            return combine(to_array(self) if _is_stored_sparse(other) else self.toarray(), other)
        other = self._alike(other, "add or subtract")
        a, b = self._entries()[0], other._entries()[0]
        if self._pattern == other._pattern:
            return self._compressed(combine(a, b), self._pattern)
        values = xp.concatenate([combine(a, xp.zeros((), b.dtype)), combine(xp.zeros((), a.dtype), b)])
        return self._compressed(values, joined(self._pattern, other._pattern))

    def __add__(self, other: Any) -> Any:
        return self._sum(other, operator.add)

    def __radd__(self, other: Any) -> Any:
        return adopted(other) + self if isinstance(other, SciPyMatrix) else self + other

    def __sub__(self, other: Any) -> Any:
        return self._sum(other, operator.sub)

    def __rsub__(self, other: Any) -> Any:
        if isinstance(other, SciPyMatrix):
            return adopted(other) - self
        return self._sum(other, lambda own, others: others - own)

    def _alike(self, other: Any, verb: str) -> sparray:
        if other.shape != self.shape:
            raise error(ValueError, f"cannot {verb} sparse arrays of the shapes {self.shape} and {other.shape}")
        return other if isinstance(other, sparray) else csr_array(other)

    def _beside(self, other: Any) -> Any:
        """The element of a dense array at each entry, or a scalar."""
        if isinstance(other, int | float | complex):
            return other
        other = other if isinstance(other, Array) else xp.asarray(other)
        if other.ndim > 2 or any(n not in (1, m) for n, m in zip(other.shape[::-1], self.shape[::-1], strict=False)):
            raise error(ValueError, f"cannot broadcast the shape {other.shape} to that of a sparse array, {self.shape}")
        if not other.ndim:
            return other
        lengths = (1, *other.shape)[-2:]
        indices = [index for index, length in zip(self._entries()[1:], lengths, strict=True) if length != 1]
        squeezed = other.reshape([length for length in lengths if length != 1])
        return _taken(squeezed, *indices) if indices else squeezed

    def multiply(self, other: Any) -> Any:
        """The elementwise product."""
        if _is_stored_sparse(other):
            return to_array(self) * other
        if not issparse(other):
            return self._like(self._entries()[0] * self._beside(other))
        a, b = self._merged(csr_array), self._alike(other, "multiply")._merged(csr_array)
        if not (isinstance(a._pattern, Pattern) and isinstance(b._pattern, Pattern)):
            return self._unpatterned() * to_array(b)
        _, i, j = np.intersect1d(a._pattern.keys, b._pattern.keys, assume_unique=True, return_indices=True)
        pattern = Pattern(self.shape, a._pattern.rows[i], a._pattern.columns[i])
        return self._compressed(_taken(a._values, i) * _taken(b._values, j), pattern)

    def __mul__(self, other: Any) -> Any:
        return self.multiply(other) if _is_operand(other) else NotImplemented

    def __rmul__(self, other: Any) -> Any:
        return adopted(other) * self if isinstance(other, SciPyMatrix) else self * other

    def __truediv__(self, other: Any) -> Any:
        if issparse(other) or not isinstance(other, OPERANDS):
            return NotImplemented
        return self._like(self._entries()[0] / self._beside(other))

    def _update(self, other: Any, update: Callable[[Array, Any], Any]) -> Any:
        """As in SciPy, only a scalar changes a matrix in place."""
        if issparse(other) or not _is_operand(other) or np.ndim(other):
            return NotImplemented
        update(self._values, other)
        return self

    def __imul__(self, other: Any) -> Any:
        return self._update(other, operator.imul)

    def __itruediv__(self, other: Any) -> Any:
        return self._update(other, operator.itruediv)

    def _elementwise(self, function: Callable[[Array], Array]) -> Any:
        """For a function that keeps zeros but is not linear, so that the repeats have to be added first."""
        if not isinstance(self._pattern, Pattern):
            return function(self._unpatterned())
        merged = self._merged(type(self))
        return merged._like(function(merged._values))

    def __abs__(self) -> Any:
        return self._elementwise(abs)

    def power(self, n: float) -> Any:
        """The elementwise power."""
        if np.ndim(n) or is_traced(n) or not n > 0:
            raise error(ValueError, "the power of a sparse array must be a positive number", "Call .toarray() first.")
        return self._elementwise(lambda x: x**n)

    def __pow__(self, n: Any) -> Any:
        return self.power(n)

    def dot(self, other: Any) -> Any:
        """The matrix product, as `@` is: sparse if both factors are."""
        if not isinstance(other, sparray | Array):
            other = csr_array(other) if isinstance(other, SciPyMatrix) else xp.asarray(other)
        if other.ndim not in (1, 2) or other.shape[0] != self.shape[1]:
            cause = f"cannot multiply a sparse array of shape {self.shape} by the shape {other.shape}"
            raise error(ValueError, cause, f"Give a vector of {self.shape[1]} elements, or a matrix of as many rows.")
        if isinstance(other, sparray):
            return self._times_sparse(other)
        if other.stype == CSR:
            return to_array(self) @ other
        values, rows, columns = self._entries()
        terms = (values if other.ndim == 1 else values[:, None]) * _taken(other, columns)
        return _added_at((self.shape[0], *other.shape[1:]), terms, rows)

    def _times_sparse(self, other: sparray) -> Any:
        a, b = self._merged(type(self)), other._merged(csr_array)
        if not (isinstance(a._pattern, Pattern) and isinstance(b._pattern, Pattern)):
            return self._unpatterned() @ to_array(b)
        i, j = a._pattern.pairs(b._pattern)
        pattern = Pattern(sized((a.shape[0], b.shape[1]), a.dtype).shape, a._pattern.rows[i], b._pattern.columns[j])
        return self._compressed(_taken(a._values, i) * _taken(b._values, j), pattern)

    def __matmul__(self, other: Any) -> Any:
        return self.dot(other) if _is_operand(other) else NotImplemented

    def __rmatmul__(self, other: Any) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        if isinstance(other, SciPyMatrix):
            return adopted(other).dot(self)
        other = xp.asarray(other)  # type: ignore[arg-type]  # it takes a foreign tensor too
        if other.ndim not in (1, 2) or other.shape[-1] != self.shape[0]:
            cause = f"cannot multiply the shape {other.shape} by a sparse array of shape {self.shape}"
            raise error(ValueError, cause, f"Give a vector of {self.shape[0]} elements, or as many columns.")
        return self.transpose().dot(other.T).T.copy()

    def __getitem__(self, key: Any) -> Any:
        """SciPy indexes a matrix that holds the number of each entry, which says where the values go."""
        import scipy.sparse

        merged, parts = self._merged(csr_array), key if isinstance(key, tuple) else (key,)
        if not isinstance(merged._pattern, Pattern) or any(map(is_traced, tree.flatten(parts)[0])):
            return to_array(self)[key]
        numbers = scipy.sparse.csr_array((np.arange(1, merged.nnz + 1), merged._pattern.values()), self.shape)
        try:
            chosen = numbers[tuple(np.array(x) if isinstance(x, Array) else x for x in parts)]
        except (IndexError, ValueError) as failure:
            raise error(IndexError, f"cannot index a sparse array of shape {self.shape}: {failure}") from None
        if scipy.sparse.issparse(chosen) and chosen.ndim == 2:
            chosen = chosen.tocoo()
            return self._compressed(_taken(merged._values, chosen.data - 1), Pattern(chosen.shape, *chosen.coords))
        at = np.asarray(chosen.toarray() if scipy.sparse.issparse(chosen) else chosen)
        return _taken(xp.concatenate([xp.zeros(1, self.dtype), merged._values]), at)

    def __setitem__(self, key: Any, value: Any) -> None:
        remedy = "Assign to a.tolil(), and convert that back with .tocsr()."
        raise error(TypeError, "the pattern of a sparse array is fixed, so its elements cannot be assigned", remedy)

    def __bool__(self) -> bool:
        raise error(ValueError, "a sparse array is neither true nor false", "Test .nnz, or .data.any().")

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )


class Triplets(sparray):
    format = "coo"

    @property
    def coords(self) -> tuple[Any, Any]:
        """`(row, col)`: read-only NumPy arrays, unless they are traced."""
        pattern = self._in_order(".coords")
        return pattern.rows, pattern.columns

    @property
    def row(self) -> Any:
        """The row of each stored entry."""
        return self.coords[0]

    @property
    def col(self) -> Any:
        """The column of each stored entry."""
        return self.coords[1]


class coo_array(Triplets):
    """A matrix from `(data, (rows, columns))`, a shape or another matrix. Entries at one place add up.

    It is differentiable in `data`, at the cost of the entries.
    """


class Compressed(sparray):
    def _lines(self, name: str) -> AnyPattern:
        pattern = self._in_order(name)
        return pattern if self.format == "csr" else pattern.transposed()

    @property
    def indices(self) -> Any:
        """The column of each entry, or for csc its row: a read-only NumPy array, unless it is traced."""
        return self._lines(".indices").columns

    @property
    def indptr(self) -> Any:
        """Where the entries of each row, or for csc each column, start; and where the last end."""
        pattern = self._lines(".indptr")
        starts = pattern.rows.searchsorted(np.arange(pattern.shape[0] + 1))
        return starts if isinstance(starts, Array) else _read_only(starts)


class csr_array(Compressed):
    """A matrix stored by rows, from `(data, indices, indptr)` or what `coo_array` takes, whose repeats it adds up."""

    format = "csr"


class csc_array(Compressed):
    """A matrix stored by columns, from what `csr_array` takes."""

    format = "csc"


def adopted(x: Any) -> Any:
    """One of SciPy's matrices as ours of the same family, in its format or else as csr. Anything else stays."""
    if not isinstance(x, SciPyMatrix):
        return x
    format = x.format if x.format in ("coo", "csc") else "csr"
    return _CLASSES[f"{format}_{'matrix' if is_matrix_class(x) else 'array'}"](x)


def issparse(x: object) -> bool:
    """Whether it is one of these arrays, one of SciPy's, or an `Array` with sparse storage."""
    return isinstance(x, sparray | SciPyMatrix) or _is_stored_sparse(x)
