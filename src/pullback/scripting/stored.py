"""Keeps track of where the entries that one of our sparse matrices stores may not be those of SciPy's.

Our patterns never depend on values, and there is no dia or bsr. Arithmetic cannot tell, but a script that reads
`.data`, `.nnz` or the indices can. So each new matrix gets a `Doubt`, which such a read must get past.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.sparse import PatternedMatrix, SciPyMatrix
from pullback.core.types import Value
from pullback.scripting import aliases, views
from pullback.scripting.checks import raise_unless
from pullback.scripting.known import known
from pullback.scripting.regions import Mark, Region, current, mark, refusal

EDITABLE = ("lil", "dok")
_IN_ORDER = frozenset(["data", "indices", "row", "col", "coords"])
_OF_ENTRIES = _IN_ORDER | {"nnz", "indptr"}
_DIAGONAL = ("diags", "diags_array", "spdiags")
_PRODUCTS = ("matmul", "dot")
_ENTRYWISE = ("add", "sub", "mul", "multiply")
_CONVERSIONS = ("tocoo", "tocsr", "tocsc", "asformat")
_SORTING = ("spsolve", "splu", "spilu", "factorized", "power", "abs")
_KEEP_ORDER = ("T", "transpose", "copy", "astype", "conj", "conjugate", "neg", "mul", "truediv", "multiply", "tocoo")


@dataclass(frozen=True)
class Doubt:
    zeros: tuple[Value, ...] = ()  # SciPy has left out the entries at which these vectors are zero
    format: str = ""  # that of SciPy's matrix, if it is another
    is_padded: bool = False  # whether SciPy stores zeros that we do not
    unsorted: frozenset[str] = frozenset()  # the attributes that differ until the entries are sorted and added up
    checked: list[Region] = field(default_factory=list, init=False)  # where a check of the `zeros` has been staged


def _matrices(x: Any) -> Iterator[Any]:
    """The operands, sparse or dense, among some arguments."""
    if isinstance(x, list | tuple):
        for part in x:
            yield from _matrices(part)
    elif _is_sparse(x) or views.is_buffer(x):
        yield x


def _is_sparse(x: Any) -> bool:
    return isinstance(x, PatternedMatrix | SciPyMatrix)


def _is_shuffled(x: Any) -> bool:
    """Whether it is compressed, but unsorted or with repeats, which SciPy's results then are too."""
    if not isinstance(x, PatternedMatrix):
        return False
    matrix: Any = x
    if matrix.format not in ("csr", "csc") or not hasattr(pattern := matrix._pattern, "merged"):
        return False
    return (pattern if matrix.format == "csr" else pattern.transposed()).merged()[1] is not None


def _is_ascending(index: Any) -> bool:
    if isinstance(index, slice):
        return (index.step or 1) > 0
    if index is ... or index is None or views.is_traced(index := known(views.load(index))):
        return True
    return np.asarray(index).dtype == bool or bool((np.diff(np.ravel(np.asarray(index))) >= 0).all())


def _doubt(x: Any) -> Doubt:
    """For one of SciPy's, it is about what we make of it."""
    if isinstance(x, PatternedMatrix):
        return current().session.doubts.get(id(x), (x, Doubt()))[1]  # type: ignore[no-any-return]
    if x.format in ("dia", "bsr"):
        return Doubt(format=x.format, is_padded=x.format == "dia" and x.nnz != x.count_nonzero())
    if x.format in EDITABLE:
        return Doubt()
    (merged := x.copy()).sum_duplicates()
    is_sorted = merged.nnz == x.nnz and all(map(np.array_equal, merged.tocoo().coords, x.tocoo().coords))
    return Doubt(unsorted=frozenset() if is_sorted else _IN_ORDER if merged.nnz == x.nnz else _OF_ENTRIES)


def _format(x: Any) -> str:
    """As SciPy has it."""
    return (isinstance(x, PatternedMatrix) and _doubt(x).format) or x.format


def _is_conversion(name: str) -> bool:
    return name in _CONVERSIONS or name[:4] in ("coo_", "csr_", "csc_")


def _of_arithmetic(name: str, result: Any, formats: list[str], is_sorted: bool) -> Doubt:
    """SciPy prunes the sum or the product of two sparse matrices, unless that is itself dia or bsr."""
    other = "dia" if set(formats) == {"dia"} else "bsr" if formats[:1] == ["bsr"] else ""
    other = "" if name in ("kronsum", "spsolve") else other
    is_sorted = name == "spsolve" or (is_sorted and name not in _PRODUCTS)
    return Doubt((result._values._read(),), other, bool(other), frozenset() if is_sorted else _IN_ORDER)


def _of_kron(inherited: Doubt, block: Any, format: str | None) -> Doubt:
    """By default SciPy's is bsr, with every element of a block that is at least half full, and otherwise coo."""
    if format in ("csr", "csc"):
        return replace(inherited, unsorted=frozenset())
    size = math.prod(views.load(block).shape)
    count = block._values.size if isinstance(block, PatternedMatrix) else getattr(block, "nnz", size)  # type: ignore[attr-defined]
    if format or 2 * count < size:
        return replace(inherited, format="coo", unsorted=_IN_ORDER)
    return replace(inherited, format="bsr", is_padded=inherited.is_padded or count < size or not _is_full(block))


def _derived(name: str, result: Any, given: list[Any], format: str | None) -> Doubt:
    """`given` are the operands, and `format` is what the call has asked for."""
    own, sparse = (result._values._read(),), list(filter(_is_sparse, given))
    doubts, formats, has_dense = list(map(_doubt, sparse)), list(map(_format, sparse)), len(sparse) < len(given)
    if name in _DIAGONAL:
        return Doubt(own, unsorted=_IN_ORDER if format == "coo" else frozenset()) if format else Doubt(format="dia")
    unsorted = frozenset[str]().union(*(doubt.unsorted for doubt in doubts))
    if "dok" in formats or (name not in _KEEP_ORDER and any(map(_is_shuffled, sparse))):
        unsorted |= _IN_ORDER
    if name in (*_PRODUCTS, "spsolve", "kronsum") or (name in _ENTRYWISE and len(sparse) > 1):
        return _of_arithmetic(name, result, formats, not unsorted)
    if name in _KEEP_ORDER and name != "tocoo" and not has_dense and formats[0] not in EDITABLE:
        return replace(doubts[0])

    # What is left only moves entries. SciPy drops the zeros of what is dense, dia, lil or dok as it converts that.
    zeros = tuple({id(vector): vector for doubt in doubts for vector in doubt.zeros}.values())
    if {"dia", *EDITABLE}.intersection(formats) or (has_dense and name not in _KEEP_ORDER):
        zeros += own
    if result.format == "coo" and {"dia", "bsr"}.intersection(formats):
        unsorted |= _IN_ORDER
    if _is_conversion(name) and result.format != "coo" and formats not in ([result.format], ["bsr"]):
        unsorted = unsorted if "nnz" in unsorted and formats != ["coo"] else frozenset()  # it sorts
    is_padded = any(doubt.is_padded for doubt, kind in zip(doubts, formats, strict=True) if kind != "dia")
    is_padded |= name == "block_diag" and not all(map(_is_full, given))
    is_coo = has_dense and name in _KEEP_ORDER and result.format != "coo"  # a product with a dense array
    doubt = Doubt(zeros, "coo" if is_coo else "", is_padded, unsorted)
    return _of_kron(doubt, given[-1], format) if name == "kron" else doubt


def _is_full(x: Any) -> bool:
    """False for a dense constant with zeros, which we leave out."""
    return _is_sparse(x) or views.is_traced(x := known(views.load(x))) or bool(np.all(np.asarray(x)))


def noted(name: str, result: Any, operands: tuple[Any, ...], format: str | None = None) -> Any:
    """The result of the function, method or operator of that name, as the script is to hold it."""
    if not isinstance(result, PatternedMatrix) or getattr(result, "format", None) in EDITABLE:
        return result
    made: Any = result
    is_triplets = _is_conversion(name) and type(operands[0]) is tuple
    given = [] if is_triplets else list(_matrices(operands[:1] if name == "__getitem__" else operands))
    other = _doubt(given[0]).format if given and _is_sparse(given[0]) else ""
    if (_is_conversion(name) and other not in ("", made.format)) or (name in ("T", "transpose") and other == "dia"):
        made = made.copy()  # SciPy has to rearrange the entries, so its two matrices share nothing
    if not given or any(made is x for x in given) or (name in _KEEP_ORDER and not any(map(_is_sparse, given))):
        return made
    if name == "spsolve" and _is_sparse(given[0]) and _format(given[0]) not in ("csr", "csc"):
        from pullback.scipy.sparse.arrays import csc_array

        made = csc_array(made)
    doubt = _derived(name, made, given, format)
    key = operands[-1] if type(operands[-1]) is tuple else operands[-1:]
    if name == "__getitem__" and not all(map(_is_ascending, key)):
        doubt = replace(doubt, unsorted=doubt.unsorted | _IN_ORDER)
    current().session.doubts[id(made)] = made, doubt
    return made


def of_operator(name: str, result: Any, a: Any, b: Any) -> Any:
    """For the older classes, `*` and `**` are products of matrices."""
    if not isinstance(result, PatternedMatrix):
        return result
    is_product = name == "pow" or (name == "mul" and _is_sparse(a) and _is_sparse(b))
    return noted("matmul" if is_product and getattr(result, "_family", "") == "matrix" else name, result, (a, b))


def note_sorted(x: Any) -> None:
    """For `sum_duplicates`, which a region cannot undo."""
    if current().is_older(x._values):
        cause = "sum_duplicates changes a matrix from outside the script, or from before a compiled loop or branch"
        raise refusal(cause, "Call it where the matrix is made, or on a .copy().")
    if not _doubt(x).format:
        current().session.doubts[id(x)] = x, replace(_doubt(x), unsorted=frozenset())


def note_use(name: str, operands: tuple[Any, ...]) -> None:
    """Some of SciPy's functions sort the matrix that they are given in place, and with it the array that it holds."""
    session = current().session
    for x in filter(_is_shuffled, operands[:1] if name in _SORTING else ()):
        session.doubts[id(x)] = x, replace(_doubt(x), unsorted=_OF_ENTRIES)
        cause = f"the values of a matrix are written to after {name}, which in SciPy has sorted them"
        mark(session.unwritable, Mark(x._values, cause, "Make the matrix with sorted indices, or from triplets."))


def note_indices(matrix: Any, indices: Any) -> None:
    """SciPy keeps the index arrays that it is given, unless the older classes narrow them to 32 bits.

    A guard is linked to them, and so becomes unreadable when they are written. It goes with the matrix's values.
    """
    guard = Array(np.zeros(1))
    current().session.index_guards[id(matrix._values)] = matrix._values, guard
    for x in filter(views.is_buffer, indices):
        if (dtype := views.load(x).dtype) == np.int32 or (dtype == np.int64 and matrix._family == "array"):
            aliases.link(guard, views.base(x), None)


def require_readable(x: Any) -> None:
    """A matrix may have missed a write to the slice or to the indices that it was made from."""
    if isinstance(x, PatternedMatrix) and getattr(x, "format", None) not in EDITABLE:
        session, values = current().session, tree.flatten(x)[0][0]
        aliases.require_readable(values)
        if id(values) in session.index_guards and id(session.index_guards[id(values)][1]) in session.unreadable:
            cause = "a sparse matrix is used after a write to the indices that it was made from, which SciPy's shares"
            raise refusal(cause, "Make it with copy=True.")


def check_read(x: Any, name: str) -> None:
    """Refuses an attribute of one of ours that may not be SciPy's, or has the run do so."""
    if name not in _OF_ENTRIES or (x.format in EDITABLE and name != "nnz"):
        return
    doubt = Doubt((x._values._read(),)) if x.format in EDITABLE else _doubt(x)
    what = f"the {name} of this sparse matrix would not be SciPy's"
    if doubt.format in ("dia", "bsr") and name != "nnz":
        raise refusal(f"{what}, which has the format {doubt.format} here", 'Make it with format="csr".')
    if doubt.is_padded:
        raise refusal(f"{what}, which stores zeros here", 'Make it with format="csr", from parts that are csr.')
    if name in doubt.unsorted:
        raise refusal(f"{what}, whose entries are not sorted here", "Call .sum_duplicates() on its .tocsr() first.")
    if doubt.zeros and not any(region in doubt.checked for region in current().outwards()):
        doubt.checked.append(current())
        cause = f"script: {what}, which leaves out the entries that have come out as zero"
        remedy = "Use .toarray() or .diagonal(), or make the matrix from triplets, whose zeros SciPy stores too."
        for vector in doubt.zeros:
            if (holds := known(xp.all(Array(vector) != 0))) is not np.True_:
                raise_unless(xp.asarray(holds)._read(), error(ValueError, cause, remedy))
