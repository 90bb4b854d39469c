"""What every solver starts from: the user's functions as programs, checked starts and bounds, and ways to fail."""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np

import pullback.numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error, user_place
from pullback.core.program import Program, programs_in
from pullback.core.staging import stage
from pullback.core.trace import Tracer, thread
from pullback.core.types import Type, Value
from pullback.counterparts import scipy_counterpart
from pullback.functional.control import require_functions
from pullback.functional.derivatives import Function, jvp, stop_gradient
from pullback.functional.jacobians import jacfwd, jacrev
from pullback.primitives.checks import Refusal, require
from pullback.scipy.arguments import advice_on_tracing, refuse_given
from pullback.transforms.random_state import Split

T = TypeVar("T")
Map = Callable[[Array], Array]

_SHORT = 200  # operations in a program that may be repeated for each column of its Jacobian


@dataclasses.dataclass(eq=False)
class Staged:
    """A user's function of one array. It is a tree of the traced values that it closes over."""

    program: Program = dataclasses.field(metadata={"static": True})
    closed_over: list[Array]

    def __call__(self, x: Array) -> Array:
        return self.results(x)[0]

    def results(self, x: Array) -> list[Array]:
        return list(map(Array, self.program(*(a._read() for a in (*self.closed_over, x)))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.output_types[0].shape

    @property
    def is_short(self) -> bool:
        return len(self.program.ops) < _SHORT and not any(programs_in(op.params) for op in self.program.ops)


def staged(who: str, f: Callable[[Array], Array | Sequence[Array]], like: Array) -> Staged:
    """Traces `f` once. Its results take the dtype of its argument."""

    def flat(x: Value) -> list[Value]:
        with split.scope(np.int64(0)):
            result = f(Array(x))
            return [y.astype(like.dtype)._read() for y in ([result] if isinstance(result, Array) else result)]

    with advice_on_tracing(), Split(who, "Return the new value instead.") as split:
        program, captured = stage(flat, [Type(like.shape, like.dtype)], who)
    return Staged(program, list(map(Array, captured)))


def staged_from(who: str, f: Callable[[Array], Array | Sequence[Array]], start: Array) -> tuple[Staged, Array]:
    """As `staged`, but a function with wider results than its argument widens the start."""
    dtypes = [start.dtype]

    def noted(x: Array) -> Array | Sequence[Array]:
        result = f(x)
        dtypes.append(xp.result_type(x, result if isinstance(result, Array) else result[0]))
        return xp.real(result) if isinstance(result, Array) and x.dtype.kind != "c" else result

    function = staged(who, noted, start)
    return (function, start) if dtypes[-1] == start.dtype else staged_from(who, f, start.astype(dtypes[-1]))


def with_args(who: str, f: Function, args: Any, kwargs: Mapping[str, Any] | None = None) -> Function:
    """As in SciPy, `args` that is no tuple is the one further argument."""
    require_functions(who, "Give the function first, and further arguments for it as `args`.", f)
    f = (isinstance(f, FunctionType) and scipy_counterpart(f)) or f  # such as SciPy's `rosen`
    return lambda x: f(x, *(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))


def floats(x: Any) -> Array:
    """Integers become float64, and floats have at least 32 bits."""
    array = xp.asarray(x)
    return array.astype(np.float64 if array.dtype.kind in "biu" else xp.result_type(array.dtype, np.float32))


def real(who: str, name: str, x: Any) -> Array:
    if x is None or (array := floats(x)).dtype.kind == "c":
        raise error(ValueError, f"{who}: {name} must be real, but is {'None' if x is None else 'complex'}")
    return array


def scalar(who: str, name: str, x: Any) -> Array:
    if (array := real(who, name, x)).size != 1:
        raise error(ValueError, f"{who}: {name} must be a scalar, but has the shape {array.shape}")
    return array.reshape(())


def vector(who: str, name: str, x: Any) -> Array:
    if (array := real(who, name, x)).ndim > 1 or not array.size:
        raise error(ValueError, f"{who}: {name} must be a number or a vector of them, but has the shape {array.shape}")
    return array.reshape(-1)


def shaped(who: str, name: str, x: Any, shape: tuple[int, ...]) -> Array:
    """Axes of length 1 may be left out."""
    array = real(who, name, x.toarray() if hasattr(x, "toarray") else x)
    if array.ndim > len(shape) or [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        raise error(ValueError, f"{who}: {name} has the shape {array.shape}, but should have {shape}")
    return array.reshape(shape)


def tolerance(who: str, name: str, given: Any) -> float:
    if not isinstance(given, numbers.Real) or not float(given) >= 0:
        raise error(ValueError, f"{who}: {name} is {given!r}", "Give a Python number of 0 or more.")
    return float(given)


def count(who: str, name: str, given: Any, least: int = 1) -> int:
    if not isinstance(given, numbers.Real) or not float(given) >= least:
        raise error(ValueError, f"{who}: {name} is {given!r}", f"Give a Python integer of {least} or more.")
    return int(min(float(given), 2**62))


def settings(who: str, options: Mapping[str, Any] | None, defaults: dict[str, Any], *unused: str) -> dict[str, Any]:
    """The defaults, overridden by `options`. Those that are `unused` cannot change the result."""
    given = {name: value for name, value in (options or {}).items() if value is not None and name not in unused}
    others = {name: True for name, value in given.items() if name not in defaults and not _is_off(value)}
    refuse_given(who, f"Its options are {', '.join(defaults)}.", **others)
    return {name: given.get(name, default) for name, default in defaults.items()}


def _is_off(value: Any) -> bool:
    return isinstance(value, int) and value <= 0


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def known(x: Array) -> Any:
    """Its value as Python's, or None if only the run can tell."""
    value = stop_gradient(x)._read()
    return None if isinstance(value, Tracer) else value.tolist()


def warn_unless(holds: Array, cause: str, kind: type[Warning] | None = None) -> None:
    """Only where the value is known: compiled code does not warn. The default kind is SciPy's `OptimizeWarning`."""
    if known(holds) is False:
        from scipy.optimize import OptimizeWarning

        warnings.warn_explicit(cause, kind or OptimizeWarning, *user_place())


def insist(holds: Array, x: Array, kind: type[Exception], cause: str, remedy: str = "") -> Array:
    """`x`, if that holds. Otherwise it raises, in compiled code too, or under `errstate` is NaN."""
    if not thread.lenient:
        holds = Array(require(holds._read(), refusal=Refusal(kind, cause, remedy))[0])
    return xp.where(holds, x, np.nan)


def choose(condition: Array, yes: T, no: T) -> T:
    """`where`, for two trees."""
    (first, structure), (second, _) = tree.flatten(yes), tree.flatten(no)
    return cast(T, structure.unflatten(xp.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def first_of(*cases: tuple[Any, Any], otherwise: Any) -> Array:
    """The value of the first pair whose condition holds."""
    for condition, value in reversed(cases):
        otherwise = xp.where(condition, value, otherwise)
    return xp.asarray(otherwise)


def with_columns(f: Map, x: Array, one_by_one: bool = False) -> tuple[Array, Array]:
    """The value of a function of a vector and its transposed Jacobian, by reverse mode if it has no other.

    `one_by_one` repeats the function for each column, which lets the compiler drop the products with zero.
    """
    if one_by_one:
        values, columns = zip(*(jvp(f, x, unit) for unit in np.eye(x.size, dtype=x.dtype)), strict=True)
        return values[0], xp.stack(columns)
    try:
        jacobian, value = jacfwd(lambda x: (f(x),) * 2, has_aux=True)(x)
    except TypeError:
        jacobian, value = jacrev(lambda x: (f(x),) * 2, has_aux=True)(x)
    return value, jacobian.T


@dataclasses.dataclass(eq=False)
class Box:
    """Bounds, in the shape of the unknowns."""

    lower: Array
    upper: Array

    def clip(self, x: Array) -> Array:
        return xp.minimum(xp.maximum(x, self.lower), self.upper)

    def held(self, sides: Array, x: Array, free: Array) -> Array:
        """The equations of a minimum: `free`, but for unknowns on the lower (-1) or the upper (1) side."""
        return first_of((sides < 0, x - self.lower), (sides > 0, x - self.upper), otherwise=free)


def box_of(who: str, lower: Any, upper: Any, like: Array) -> Box | None:
    """None if it is known that no bound is finite."""
    ends = [real(who, "a bound", end).astype(like.dtype) for end in (lower, upper)]
    if any(end.shape not in ((), (1,), like.shape) for end in ends):
        cause = f"{who}: bounds of the shapes {ends[0].shape} and {ends[1].shape} do not fit {like.size} unknowns"
        raise error(ValueError, cause, "Give one bound for all, or one for each.")
    if all(map(_is_all, (lower, upper), (-np.inf, np.inf))):
        return None
    return Box(*(xp.broadcast_to(end, like.shape) for end in ends))


def _is_all(end: Any, value: float) -> bool:
    leaves = tree.flatten(end)[0]
    return all(np.all(known(x) == np.float64(value) if isinstance(x, Array) else x == value) for x in leaves)
