"""The formats whose elements can be assigned, "lil" and "dok".

Each number that is assigned is appended to a log. One of SciPy's matrices holds, for each element, the position of its
latest value there. So SciPy does all the indexing, and an assignment costs what it assigns.
"""

from __future__ import annotations

import bisect
import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import INDEX, DType, Shape, Value
from pullback.numpy.arguments import Integers, is_traced
from pullback.primitives.elementwise import cast
from pullback.primitives.indexing import gather
from pullback.primitives.shape import concatenate, reshape_to
from pullback.scipy.sparse.arrays import csr_array, issparse, sparray
from pullback.scipy.sparse.matrices import NumPyMatrix, spmatrix
from pullback.scipy.sparse.patterns import AnyPattern, Indices, Pattern

_FROM_TRIPLETS = "Collect the entries in three lists, for coo_array((values, (rows, columns)))."


class _Log:
    """Vectors of one dtype, one after another. Position 0 holds a zero."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._vectors: list[Value] = [np.zeros(1, dtype)]
        self._starts = [0, 1]

    def append(self, values: Array) -> NDArray[np.int64]:
        """Returns the position of each, which is 0 for a constant zero."""
        vector = cast(reshape_to(values._read(), (values.size,)), self.dtype)
        positions = self._starts[-1] + np.arange(values.size)
        self._vectors.append(vector)
        self._starts.append(self._starts[-1] + values.size)
        return (positions * (vector != 0) if isinstance(vector, np.ndarray) else positions).reshape(values.shape)

    def read(self, positions: Indices) -> Array:
        """It touches only the vectors that hold them, and joins the constant ones in NumPy."""
        owners = [bisect.bisect_right(self._starts, position) - 1 for position in positions.flat]
        constant = [n for n in sorted({0, *owners}) if isinstance(self._vectors[n], np.ndarray)]
        traced = sorted(set(owners) - set(constant))
        shifts, length = {}, 0
        for n in constant + traced:
            shifts[n] = length - self._starts[n]
            length += self._vectors[n].shape[0]
        constants = np.concatenate([np.asarray(self._vectors[n]) for n in constant])
        joined = concatenate(constants, *(self._vectors[n] for n in traced), axis=0)
        return Array(gather(joined, positions + np.array([shifts[n] for n in owners], INDEX).reshape(positions.shape)))


def _constant_key(key: Any) -> Any:
    if isinstance(key, tuple | list):
        return type(key)(map(_constant_key, key))
    if isinstance(key, slice):
        return slice(*map(_constant_key, (key.start, key.stop, key.step)))
    if is_traced(key):
        raise error(TypeError, "an index of a lil or dok matrix is traced", _FROM_TRIPLETS)
    return np.array(key)[()] if isinstance(key, Array) else key


class Editable(sparray):
    def __init__(
        self, arg1: Any, shape: Integers | None = None, dtype: DTypeLike | None = None, copy: bool = False
    ) -> None:
        if type(arg1) is type(self) and not copy and shape in (None, arg1.shape) and dtype in (None, arg1.dtype):
            self.__dict__ = vars(arg1)  # as in SciPy, an assignment to one is seen in the other
        else:
            self._hold(csr_array(arg1, shape, dtype))

    def _hold(self, matrix: sparray) -> None:
        import scipy.sparse

        vars(self).setdefault("_birth", Array(np.zeros(0)))  # a handle knows its age, which a script asks for
        self._log = _Log(matrix.dtype)
        self._positions = getattr(scipy.sparse, f"lil_{self._family}")(self._logged(matrix))

    def _logged(self, matrix: sparray) -> Any:
        """SciPy's matrix of the positions that its entries have been given."""
        import scipy.sparse

        merged = matrix._merged(csr_array)
        if not isinstance(merged._pattern, Pattern):
            raise error(TypeError, "a matrix whose indices are traced cannot become lil or dok", _FROM_TRIPLETS)
        positions = scipy.sparse.csr_array((self._log.append(merged._values), merged._pattern.values()), merged.shape)
        positions.eliminate_zeros()
        return positions

    @classmethod
    def _of(cls, values: Array, pattern: AnyPattern) -> Self:
        matrix = object.__new__(cls)
        matrix._hold(csr_array._of(values, pattern))
        return matrix

    @property
    def _values(self) -> Array:  # type: ignore[override]
        return self._log.read(self._positions.tocoo().data)

    @property
    def _pattern(self) -> Pattern:  # type: ignore[override]
        return Pattern(self.shape, *self._positions.tocoo().coords)

    @property
    def shape(self) -> Shape:
        """The numbers of rows and columns."""
        return self._positions.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        """The type of the entries."""
        return self._log.dtype

    @property  # type: ignore[misc]
    def data(self) -> Array:
        raise error(TypeError, f"the data of a {self.format} matrix are not supported", "Use those of .tocsr().")

    def sum_duplicates(self) -> None:
        """There are none."""

    @contextlib.contextmanager
    def _indexing(self) -> Iterator[None]:
        try:
            yield
        except (IndexError, ValueError) as failure:
            raise error(type(failure), f"cannot index a sparse array of shape {self.shape} so: {failure}") from None

    def __getitem__(self, key: Any) -> Any:
        key = _constant_key(key)
        with self._indexing():
            chosen = self._positions[key]
        if issparse(chosen) and chosen.ndim == 2:
            chosen = chosen.tocoo()
            return self._of(self._log.read(chosen.data), Pattern(chosen.shape, *chosen.coords))
        return self._log.read(np.asarray(chosen.toarray() if issparse(chosen) else chosen))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _constant_key(key), value.A if isinstance(value, NumPyMatrix) else value
        positions = self._logged(csr_array(value)).toarray() if issparse(value) else self._log.append(xp.asarray(value))
        with self._indexing():
            self._positions[key] = positions

    def setdiag(self, values: ArrayLike, k: int = 0) -> None:
        """Assigns to the elements `[i, i + k]`: a scalar to all, and a vector as far as it goes."""
        positions = self._log.append(xp.asarray(values))
        with self._indexing():
            self._positions.setdiag(positions, k)

    def _replaced(self, result: Any) -> Self:
        self._hold(csr_array(result.A if isinstance(result, NumPyMatrix) else result, self.shape, self.dtype))
        return self

    def _update(self, other: Any, update: Callable[[Array, Any], Any]) -> Any:
        scaled = self.tocsr()._update(other, update)
        return scaled if scaled is NotImplemented else self._replaced(scaled)


class ListOfLists(Editable):
    format = "lil"

    def _replaced(self, result: Any) -> Self:
        self.__dict__ = dict(vars(self))  # SciPy's then shares with no other
        return super()._replaced(result)

    def __iadd__(self, other: Any) -> Self:
        return self._replaced(operator.add(self, other))

    def __isub__(self, other: Any) -> Self:
        return self._replaced(operator.sub(self, other))


class lil_array(ListOfLists):
    """A matrix whose elements can be assigned, at constant indices. Convert it with `.tocsr()` once it is complete."""


class lil_matrix(ListOfLists, spmatrix):
    """`lil_array`, but `*` is the matrix product and `**` its power."""


class dok_array(Editable):
    """`lil_array` under another name. It has none of a dict's methods."""

    format = "dok"


class dok_matrix(Editable, spmatrix):
    """`dok_array`, but `*` is the matrix product and `**` its power."""

    format = "dok"
