"""NumPy 2's promotion, in which Python numbers are weak, and the wrappers that apply it to elementwise rules.

An operand is an `Array` or a Python number. Its category is its dtype or, if it is weak, the Python
type it stands for. Promotion depends on categories alone, so it is cached by them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pullback.core.array import PYTHON_DTYPES, Array, ForeignTensor, to_array
from pullback.core.devices import GPU_TRACES
from pullback.core.errors import error
from pullback.core.mixing import refuse_mixing
from pullback.core.sparse import SciPyMatrix
from pullback.core.tracebacks import present
from pullback.core.types import BOOL, DTYPES, FLOAT64, INDEX, DType, Value, accumulator, is_complex, is_float
from pullback.numpy import kinks
from pullback.numpy.arguments import refuse_out, to_dtype
from pullback.numpy.conversion import HALF_MAX, by_float16, read
from pullback.numpy.kinks import SIDES
from pullback.numpy.squares import ROOTS
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import cast, less, where
from pullback.primitives.kinds import Rule
from pullback.primitives.placement import beside
from pullback.primitives.shape import full

Operand: TypeAlias = Array | float
Category: TypeAlias = DType | type

_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
_NUMBERS = (float, int)
_UINT64 = np.dtype(np.uint64)
_ORDERING = (np.less, np.less_equal, np.greater, np.greater_equal, np.maximum, np.minimum, np.fmax, np.fmin)
_KEEP_BOOLS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.maximum, np.minimum)

# For anything else an operator returns NotImplemented, so that the other operand gets its turn.
OPERANDS = (Array, float, int, complex, np.ndarray, np.generic, list, tuple, range, SciPyMatrix, ForeignTensor)
# For each function that `binary` made, one that does so itself, which saves a call in every operation.
OPERATORS: dict[Callable[..., Any], Callable[..., Any]] = {}


class Unary(Protocol):
    def __call__(self, x: ArrayLike, /, out: None = None) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: ArrayLike, x2: ArrayLike, /, out: None = None) -> Array: ...


def operand(x: Any) -> Operand:
    if isinstance(x, Array) or type(x) in PYTHON_DTYPES:
        same: Operand = x
        return same
    return to_array(x) if isinstance(x, int | float | complex) else Array(read(x))


def is_weak(x: Operand) -> bool:
    return not isinstance(x, Array) or x._weak


def category(x: Operand) -> Category:
    if isinstance(x, Array):
        return _PYTHON_TYPES[x.dtype.kind] if x._weak else x.dtype
    return type(x)


def _unordered(ufunc: np.ufunc) -> Exception:
    return error(TypeError, f"{ufunc.__name__} is not defined for complex numbers", "Compare abs(z), z.real or z.imag.")


# The caches are typed because `np.dtype("float64") == float`.
@functools.lru_cache(maxsize=4096, typed=True)
def common_dtype(*categories: Category) -> DType:
    return by_float16(np.result_type, *(c(0) if isinstance(c, type) else c for c in categories))


@functools.lru_cache(maxsize=None, typed=True)
def loop_dtype(ufunc: np.ufunc, *categories: Category) -> DType:
    """The dtype in which NumPy computes `ufunc`. Among Python numbers alone, a bool counts as an int, as in Python."""
    operands: list[Any] = [BOOL if c is bool else c for c in categories]
    if all(isinstance(c, type) for c in categories):
        operands = [INDEX if c is bool and ufunc not in _KEEP_BOOLS else np.dtype(c) for c in categories]
    if ufunc in _ORDERING and any(is_complex(np.dtype(c)) for c in categories):
        raise _unordered(ufunc)
    try:
        return by_float16(lambda *dtypes: ufunc.resolve_dtypes((*dtypes, None))[0], *operands)
    except TypeError:
        names = " and ".join(c.__name__ if isinstance(c, type) else c.name for c in categories)
        remedy = "Use ~ and ^ on booleans." if common_dtype(*categories) == BOOL else "Cast with .astype() first."
        raise error(TypeError, f"{ufunc.__name__} is not defined for {names}", remedy) from None


def promoted(*xs: Any) -> tuple[list[Value], bool]:
    """The values in their common dtype, and whether all were weak."""
    refuse_mixing(xs)
    operands = [operand(x) for x in xs]
    dtype = common_dtype(*map(category, operands))
    return [read(x, dtype) for x in operands], all(map(is_weak, operands))


def floating(x: Any, or_complex: bool = False) -> tuple[Value, bool]:
    """The value, with integers and booleans as float64, and whether it was weak."""
    x = operand(x)
    dtype = x.dtype if isinstance(x, Array) else PYTHON_DTYPES[type(x)]
    value = read(x, dtype if is_float(dtype) else FLOAT64)
    return value if or_complex else require_real(value), is_weak(x)


def widened(rule: Rule) -> Rule:
    """A rule of several steps that rounds to 16 bits only at the end."""

    def wide_rule(*values: Value) -> Value:
        dtype = values[0].dtype
        return cast(rule(*(cast(value, accumulator(dtype)) for value in values)), dtype)

    return wide_rule


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> DType:
    """The dtype that these arrays, numbers and dtypes promote to."""
    if not arrays_and_dtypes:
        raise error(ValueError, "result_type needs at least one array or dtype")
    return common_dtype(
        *(to_dtype(x) if isinstance(x, np.dtype | type | str) else category(operand(x)) for x in arrays_and_dtypes)
    )


def _named(function: Callable[..., Array], ufunc: np.ufunc, doc: str) -> None:
    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__module__, function.__doc__ = "pullback", doc


def _unpromoted(ufunc: np.ufunc) -> frozenset[DType]:
    """The dtypes in which `ufunc` computes as they are. The fast paths test for these."""
    loops = {signature.partition("->")[0] for signature in ufunc.types}
    candidates = (dtype for dtype in DTYPES if dtype.char * ufunc.nin in loops and not is_complex(dtype))
    return frozenset(dtype for dtype in candidates if loop_dtype(ufunc, *[dtype] * ufunc.nin) == dtype)


def unary(ufunc: np.ufunc, rule: Rule, doc: str) -> Unary:
    """The function that promotes as `ufunc` does and then applies `rule` to the value."""
    direct = _unpromoted(ufunc)

    def function(x: Any, /, out: None = None) -> Array:
        try:
            if type(x) is Array and not x._weak and x._value.dtype in direct and out is None and not SIDES:
                return Array(rule(x._read()))
            refuse_out(out)
            a = operand(x)
            return Array(kinks.apply(rule, read(a, loop_dtype(ufunc, category(a)))), is_weak(a))
        except Exception as failure:
            present(failure)
            raise

    _named(function, ufunc, doc)
    return function


def binary(
    ufunc: np.ufunc,
    rule: Rule,
    doc: str,
    general: Callable[[Any, Any], Value] | None = None,
    on_roots: Rule | None = None,
) -> Binary:
    """Like `unary`. If there is a `general`, it takes the operands that need promoting, in place of `rule`.

    `on_roots` does what `rule` does, and is worth its extra call only while some value is known to be a root.
    """
    direct = _unpromoted(ufunc)
    floats = {dtype: dtype.type for dtype in direct if dtype.kind == "f"}

    def make(is_operator: bool) -> Binary:
        def function(x1: Any, x2: Any, /, out: None = None) -> Any:
            try:
                if out is not None:
                    refuse_out(out)
                if GPU_TRACES:  # which spares users of the CPU a call
                    refuse_mixing(x1, x2)
                apply = on_roots if ROOTS and on_roots else rule
                if SIDES:
                    apply = functools.partial(kinks.apply, apply)
                if type(x1) is Array:
                    dtype = x1._value.dtype
                    if type(x2) is Array:
                        if x2._value.dtype is dtype and dtype in direct and not (x1._weak and x2._weak):
                            return Array(apply(x1._read(), x2._read()))
                    elif type(x2) in _NUMBERS and abs(x2) <= HALF_MAX and (cls := floats.get(dtype)):
                        return Array(apply(x1._read(), cls(x2)), x1._weak)
                elif (
                    type(x2) is Array and type(x1) in _NUMBERS and abs(x1) <= HALF_MAX and (cls := floats.get(x2.dtype))
                ):
                    return Array(apply(cls(x1), x2._read()), x2._weak)
                if is_operator and not isinstance(x2, OPERANDS):
                    return NotImplemented
                a, b = operand(x1), operand(x2)
                if general:
                    return Array(general(a, b), is_weak(a) and is_weak(b))
                dtype = loop_dtype(ufunc, category(a), category(b))
                return Array(apply(read(a, dtype), read(b, dtype)), is_weak(a) and is_weak(b))
            except Exception as failure:
                present(failure)
                raise

        _named(function, ufunc, doc)
        return function

    OPERATORS[plain := make(False)] = make(True)
    return plain


def comparison(ufunc: np.ufunc, rule: Rule, doc: str) -> Binary:
    """Like `binary`, but integers are compared exactly, whatever their dtypes and sizes."""

    def general(x1: Operand, x2: Operand) -> Value:
        categories = category(x1), category(x2)
        dtype = common_dtype(*categories)
        if ufunc in _ORDERING and is_complex(dtype):
            raise _unordered(ufunc)
        if dtype == BOOL or any(is_float(np.dtype(c)) for c in categories):
            return rule(read(x1, dtype), read(x2, dtype))
        if not isinstance(x1, Array) and not isinstance(x2, Array):
            return ufunc((x1 > x2) - (x1 < x2), 0)
        # A number outside the dtype's range compares with every element as it does with 0.
        if not isinstance(x2, Array) and not _fits(x2, dtype):
            return beside(full(np.shape(x1), ufunc(0, 1 if x2 > 0 else -1), BOOL), read(x1))
        if not isinstance(x1, Array) and not _fits(x1, dtype):
            return beside(full(np.shape(x2), ufunc(1 if x1 > 0 else -1, 0), BOOL), read(x2))
        a, b = (x._read() if isinstance(x, Array) else read(x, dtype) for x in (x1, x2))
        dtype = common_dtype(a.dtype, b.dtype)
        if dtype.kind != "f":
            return rule(cast(a, dtype), cast(b, dtype))
        # No integer dtype holds both uint64 and signed values; a negative one is below all that are unsigned.
        signed, if_negative = (a, ufunc(-1, 0)) if a.dtype.kind == "i" else (b, ufunc(0, -1))
        return where(less(signed, 0), if_negative, rule(cast(a, _UINT64), cast(b, _UINT64)))

    return binary(ufunc, rule, doc, general)


def _fits(number: float, dtype: DType) -> bool:
    limits = np.iinfo(dtype)
    return limits.min <= number <= limits.max
