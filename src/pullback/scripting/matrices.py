"""SciPy's sparse matrices, which become ours once they meet a traced value.

SciPy has two families, `csr_matrix` and `csr_array`, that give some operations different meanings, and
`pb.scipy.sparse` has both. A matrix that was passed in is a csr `Array`, which does not record its family,
so it refuses those operations, and the script is then traced again with the matrix as a constant.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.sparse import CSR, PatternedMatrix, SciPyMatrix, is_matrix_class
from pullback.core.trace import unstaged
from pullback.counterparts import scipy_counterpart
from pullback.scripting import aliases, stored
from pullback.scripting.known import known
from pullback.scripting.regions import Mark, current, mark, note_birth, refusal
from pullback.scripting.views import View, base, is_buffer, is_traced, load

_ALWAYS_OURS = ("splu", "spilu", "factorized", "LinearOperator", "aslinearoperator")  # for results given traced values
_FORGET_NUMPYS_MATRIX = (np.array, np.asarray, np.ravel, np.linalg.solve)  # if it is their first argument


def _is_of_unknown_family(x: Any) -> bool:
    return type(x) is Array and x.stype == CSR


def is_matrix(x: Any) -> bool:
    """Whether it is one of ours."""
    return isinstance(x, PatternedMatrix) or _is_of_unknown_family(x)


def _adopted(x: Any) -> Any:
    from pullback.scipy.sparse.arrays import adopted  # which few scripts need

    return adopted(x)


def is_editable(x: Any) -> bool:
    return isinstance(x, PatternedMatrix) and getattr(x, "format", None) in stored.EDITABLE


def _is_apart(matrix: Any, other: Any) -> bool:
    """Whether writing to one of SciPy's matrices leaves the other thing as it is."""
    if type(other) in (tuple, list):
        return all(_is_apart(matrix, part) for part in other)
    own, others = (getattr(x, "data", None) if isinstance(x, SciPyMatrix) else x for x in (matrix, other))
    are_arrays = isinstance(own, np.ndarray) and isinstance(others, np.ndarray)
    return matrix is not other and not (are_arrays and np.may_share_memory(own, others))


def made(result: Any, *sources: Any) -> Any:
    """Notes a matrix of SciPy's if it is new. In a format for assembly it becomes ours, which takes traced values."""
    if not isinstance(result, SciPyMatrix) or not _is_apart(result, sources):
        return result
    return _adopted(result).asformat(result.format) if result.format in stored.EDITABLE else note_birth(result)


def _is_kept(name: str, source: Any) -> bool:
    """Whether the class of that name is given its own arrays, which it need not convert."""
    return type(source) is tuple and (len(source) == 3 or name[:3] in ("coo", "dia", "bsr"))


def _share(name: str, matrix: Any, source: Any) -> None:
    """For a constructor that was not told to copy. SciPy's matrix may then keep its values in the array given."""
    data, keeps = source[0] if type(source) is tuple else source, _is_kept(name, source)
    if not (keeps or name == "spdiags" or _is_of_unknown_family(data)) or not is_buffer(data):
        return
    if load(data).dtype != matrix.dtype or is_editable(matrix):
        return
    unwritable, remedy = current().session.unwritable, "Make the matrix from a .copy() of the array."
    if isinstance(matrix, SciPyMatrix):
        mark(unwritable, Mark(base(data), f"an array is written to that a {name} holds", remedy))
    elif isinstance(data, np.ndarray):
        mark(unwritable, Mark(matrix._values, "a matrix is written to that holds an array from outside", remedy))
    elif keeps and type(data) is Array:
        matrix._values = data
    else:
        for other in (base(data), *(other for other, _, _ in aliases.links_of(base(data)))):
            aliases.link(matrix._values, other, None)


def result_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    given = (owner,) * isinstance(owner, PatternedMatrix | SciPyMatrix) + (*args, *kwargs.values())
    stored.note_use(name, given)
    if not isinstance(result, PatternedMatrix | SciPyMatrix):
        return result
    options: dict[str, Any] = {}
    with contextlib.suppress(TypeError, ValueError):
        options = inspect.signature(function).bind(*args, **kwargs).arguments
    if (isinstance(function, type) or name == "spdiags") and options and not options.get("copy"):
        _share(name, result, source := next(iter(options.values())))
        if _is_kept(name, source) and isinstance(result, PatternedMatrix) and not is_editable(result):
            stored.note_indices(result, tree.flatten(source[1:])[0])
    return made(stored.noted(name, result, given, options.get("format")), *given)


def will_edit(x: Any, value: Any = None) -> None:
    """A region cannot undo the change, so the matrix must be its own. Refusing unrolls the loops around it."""
    if not is_editable(x) and (not isinstance(x, SciPyMatrix) or is_traced(known(load(value)))):
        cause = f"this {type(x).__name__} is assigned to, and it or the value is traced"
        raise refusal(cause, "Assign to a copy from .tolil(copy=True).")
    if current().is_older(getattr(x, "_birth", x)) or id(getattr(x, "_birth", x)) in current().session.unwritable:
        cause = "a sparse matrix is changed that is from outside the script, or from before a compiled loop or branch"
        raise refusal(cause, "Change a .copy(), or collect three lists for coo_array((values, (rows, columns))).")


def on_scipy(x: Any) -> Any:
    """One of `pb.scipy.sparse` as SciPy's, if it follows from constants."""
    leaves, structure = tree.flatten(x)
    if any(map(is_traced, leaves := known(leaves))):
        return x
    with unstaged():
        matrix: Any = structure.unflatten(leaves)
        return matrix.to_scipy()


def is_scipys(function: Any) -> bool:
    """Whether it is a function or class of `scipy.sparse`."""
    return isinstance(function, FunctionType | type) and function.__module__.startswith("scipy.sparse")


def _refuse(what: str, remedy: str) -> None:
    raise refusal(f"{what} means one thing for SciPy's csr_matrix and another for its csr_array", remedy)


def operands(name: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Those of an operator, in a form that needs SciPy only for constants."""
    if name in ("mul", "pow") and any(map(_is_of_unknown_family, (a, b))):
        are_whole = all(is_buffer(x) or is_matrix(x) or isinstance(x, SciPyMatrix | list | tuple) for x in (a, b))
        if are_whole or name == "pow":
            _refuse("`*` or `**` on a sparse matrix", "Write a @ b, a.multiply(b) or a.power(n).")
    stored.require_readable(a)
    stored.require_readable(b)
    has_theirs = isinstance(a, SciPyMatrix) or isinstance(b, SciPyMatrix)
    if has_theirs and any(isinstance(x, Array | View | PatternedMatrix) for x in (a, b)):
        return _adopted(a), _adopted(b)
    return a, b


def is_never_in_place(name: str, a: Any, b: Any) -> bool:
    """Whether `a *= b` only means `a = a * b`, as it does if `b` is a `csr_matrix`."""
    return name == "mul" and (is_matrix_class(b) or getattr(b, "_family", None) == "matrix") and is_buffer(a)


def scaled_in_place(name: str, a: Any, b: Any) -> Any:
    """The array that `a *= b` or `a /= b` changes, if `a` is a matrix that holds one."""
    if name not in ("mul", "truediv") or is_buffer(b) or is_matrix(b) or isinstance(b, SciPyMatrix | list | tuple):
        return None
    if isinstance(a, SciPyMatrix):
        raise refusal("one of SciPy's matrices, which is a constant, is scaled in place", "Write a = a * s.")
    return tree.flatten(a)[0][0] if isinstance(a, PatternedMatrix) else None


def check_key(x: Any, key: Any) -> None:
    parts = key if type(key) is tuple else (key, slice(None))
    if _is_of_unknown_family(x) and sum(isinstance(n, slice | list) or is_buffer(n) for n in parts) == 1:
        _refuse("one row or column of a sparse matrix", "Take a slice, as in a[i : i + 1].")


def check_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if getattr(function, "__name__", "") in ("sum", "mean"):
        owner = getattr(function, "__self__", None)
        x, *rest = (owner, *args) if is_matrix(owner) else (*args, None)
        if _is_of_unknown_family(x) and kwargs.get("axis", rest[0] if rest else None) is not None:
            _refuse("a sum along an axis of a sparse matrix", "Write a @ np.ones(n).")


def arguments(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What stands for a `numpy.matrix` becomes its array, for a function to which they are the same."""
    if args and type(args[0]).__name__ == "NumPyMatrix" and function in _FORGET_NUMPYS_MATRIX:
        return args[0].A, *args[1:]
    return args


def _converted(x: Array) -> Array:
    """SciPy copies it only if the format is another, which a csr `Array` does not record."""
    aliases.link(result := load(x), x, None)
    return result  # type: ignore[no-any-return]


def attribute(x: Any, name: str) -> Any:
    """Of one of ours."""
    stored.require_readable(x)
    stored.check_read(x, name)
    return stored.noted(name, getattr(x, name), (x,))


def method(x: Any, name: str) -> Callable[..., Any] | None:
    """One of SciPy's matrices or factors that may be given traced values, or one that a csr `Array` lacks."""

    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(is_traced(y) or isinstance(y, PatternedMatrix) for y in args)
        return getattr(_adopted(x) if is_ours else x, name)(*args, **kwargs)

    if name == "solve" and type(x) is getattr(sys.modules.get("scipy.sparse.linalg"), "SuperLU", None):
        from pullback.scipy.sparse.direct import solve_by_scipys

        return functools.partial(solve_by_scipys, x)
    if name == "sum_duplicates" and isinstance(x, PatternedMatrix) and not is_editable(x):
        stored.note_sorted(x)
    if name == "setdiag" and isinstance(x, SciPyMatrix | PatternedMatrix):
        will_edit(x)
    if isinstance(x, SciPyMatrix):
        call.__name__ = name
        return MethodType(call, x) if name in ("dot", "multiply") else None
    if not _is_of_unknown_family(x):
        return None
    if name in ("tocsr", "tocsc", "tocoo"):
        return functools.partial(_converted, x)
    methods: dict[str, Callable[..., Any]] = {
        "toarray": lambda x: x.tostype("default"),
        "multiply": lambda x, other: x * other,
        "power": lambda x, n: x**n,
    }
    return functools.partial(methods[name], load(x)) if name in methods else None


def counterpart(function: Any) -> Callable[..., Any] | None:
    """For a function whose result must be ours even if it is made from constants."""
    return scipy_counterpart(function) if function.__name__ in _ALWAYS_OURS else None
