"""`while_loop`, `scan`, `fori_loop`, `cond` and `switch`: the checks and the nesting around the two primitives."""

from __future__ import annotations

import functools
import operator
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import error, is_refusal
from pullback.core.staging import stage
from pullback.core.trace import Tracer, concrete
from pullback.core.tracebacks import user_facing
from pullback.core.types import BOOL, INDEX, DType, Value, is_float, type_of
from pullback.primitives.elementwise import add, cast, maximum, not_equal, subtract
from pullback.transforms.control_flow.branch import Side, run_numbered, run_side, with_output_types
from pullback.transforms.control_flow.checkpoints import Checkpoints
from pullback.transforms.control_flow.loop import Values, run_loop
from pullback.transforms.random_state import Split

_KINDS = "buifVc"  # a Python number fits its own kind and those after it


_ENDLESS = 20  # branches inside each other, from which on a full stack is taken for a recursion through them


def _fits(weak: Array, other: Array) -> bool:
    """Whether a Python number, `weak`, would take the dtype of `other`."""
    return weak._weak and _KINDS.index(weak.dtype.kind.replace("i", "u")) <= _KINDS.index(other.dtype.kind)


def _require_range(x: Array, dtype: DType) -> None:
    if x._weak and dtype.kind in "iu" and not isinstance(value := x._read(), Tracer):
        bounds = np.iinfo(dtype)
        if not bounds.min <= int(value) <= bounds.max:
            raise error(OverflowError, f"the integer {value} does not fit in {dtype}", "Use a wider dtype.")


def _as_dtype(x: Array, like: Array) -> Value:
    _require_range(x, like.dtype)
    return cast(x._read(), like.dtype)


def truth(x: Any, who: str) -> Value:
    if not is_array_like(x):
        raise error(TypeError, f"{who}: the condition is a {type(x).__name__}", "Return a comparison, such as i < n.")
    condition = to_array(x)
    if condition._value.shape:
        cause = f"{who}: the condition must be a scalar, but is {type_of(condition._read())}"
        raise error(TypeError, cause, "Reduce it with .any() or .all(), or choose by element with pb.where.")
    return condition._read() if condition.dtype == BOOL else not_equal(condition._read(), 0)


def integer(x: Any, who: str, name: str, remedy: str = "Give an int.") -> int:
    if not hasattr(x, "__index__") or (is_array_like(x) and (to_array(x).shape or to_array(x).dtype.kind not in "iu")):
        raise error(TypeError, f"{who}: {name} is {x!r}", remedy)
    return operator.index(x)


def require_functions(who: str, remedy: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise error(TypeError, f"{who}: expected a function, got {type(function).__name__}", remedy)


def require_transformable(who: str, f: Any, positions: Any) -> None:
    """Refuses `grad(f(x))` and `grad(f, x)`. `positions` is the second argument, which holds integers."""
    remedy = f"Write pb.{who}(f)(x): pb.{who} takes a function, and returns a function."
    require_functions(who, remedy, f)
    leaves = () if type(positions) is int else tree.flatten(positions)[0]
    if any(is_array_like(x) and is_float(to_array(x).dtype) for x in leaves):
        raise error(TypeError, f"{who}: the argument after the function chooses positions, but is of floats", remedy)


def _reversal(who: str, checkpoints: Any, length: int | None = None) -> Checkpoints | None:
    remedy = "Give the number of states to keep, at least 1, or None to keep all."
    rows = None if checkpoints is None else integer(checkpoints, who, "checkpoints", remedy)
    if rows is not None and rows < 1:
        raise error(ValueError, f"{who}: checkpoints is {rows}", remedy)
    return None if rows is None or (length is not None and length <= rows) else Checkpoints(rows)


class _RetraceError(Exception):
    """Python numbers have just learnt their dtypes, or buffers their sizes, so the function must be traced again."""


class LoopState:
    """A loop's state: its nesting, and its first values, which the body must match."""

    def __init__(self, who: str, init: Any) -> None:
        self.who = who
        self._padded = None if (fixed := tree.padded(init)) is init else fixed
        leaves, self.structure = tree.flatten_arrays(fixed, who, "state")
        self.start = [Array(x._read(), x._weak) for x in leaves]
        self._unconverted = list(self.start)
        self.split = Split(who, "Put the array in the loop's state and return its new value.")

    def values(self) -> Values:
        return [_as_dtype(x, like) for x, like in zip(self._unconverted, self.start, strict=True)]

    def wrap(self, values: Sequence[Value]) -> Any:
        return self.structure.unflatten(Array(value, x._weak) for value, x in zip(values, self.start, strict=True))

    def unwrap(self, state: Any) -> Values:
        leaves, structure = tree.flatten_arrays(tree.padded(state, self._padded), self.who, "state")
        if structure != self.structure:
            change = f"from {tree.outline(self.structure)} to {tree.outline(structure)}"
            remedy = "Return the same tuples, lists and keys as the initial state has."
            raise error(TypeError, f"{self.who}: the body changes the nesting of the state {change}", remedy)
        settled = True
        for position, (given, old, new) in enumerate(zip(self._unconverted, self.start, leaves, strict=True)):
            learns = _fits(old, new) and (old.dtype != new.dtype or not new._weak)
            widens = _fits(given, new) and not new._weak and old.dtype < new.dtype  # as another number has learnt
            if old.shape == new.shape and (learns or widens):
                self.start[position], settled = Array(new.dtype.type(0), new._weak), False
        if not settled:
            raise _RetraceError
        for position, (old, new) in enumerate(zip(self.start, leaves, strict=True)):
            if old.shape != new.shape or (old.dtype != new.dtype and not _fits(new, old)):
                raise self._changed(position, old, new)
        return list(map(_as_dtype, leaves, self.start))

    def _changed(self, position: int, old: Array, new: Array) -> Exception:
        name = tree.path(self.structure, position, "state")
        remedy = f"cast it with .astype(pb.{old.dtype}), or start from {new.dtype}"
        if old.shape != new.shape:
            remedy = f"start from the full shape, as with pb.zeros({new.shape}), and fill it by item assignment"
        return error(
            TypeError,
            f"{self.who}: the body changes {name} from {type_of(old._value)} to {type_of(new._value)}",
            f"A loop's state keeps its shape and dtype: {remedy}.",
        )


def until_settled(split: Split, attempt: Callable[[], Any], operands: Sequence[Array] = ()) -> Any:
    for x in operands:
        split.closure.note(x._value, is_operand=True)
    with split:
        while True:  # each failure moves a weak type up a finite ladder
            try:
                result = attempt()
            except _RetraceError:
                continue
            split.closure.refuse_mixing(x._value if isinstance(x, Array) else x for x in tree.flatten(result)[0])
            return result


@user_facing
def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, checkpoints: int | None = None
) -> Any:
    """Repeats `state = body(state)` while `cond(state)` holds, from `init`, and returns the last state.

    Differentiable in both modes and to any order, with no bound on the number of trips. Reverse mode keeps the
    state of every trip, or else at most `checkpoints` states, from which it computes the others again.

    >>> first_power_over_100 = lambda x: pb.while_loop(lambda y: y <= 100, lambda y: y * x, 1.0)
    >>> print(first_power_over_100(3.0), pb.grad(first_power_over_100)(3.0))  # x**5 and 5 * x**4
    243.0 405.0
    """
    require_functions("while_loop", "The order is (cond, body, init).", cond, body)
    state, reversal = LoopState("while_loop", init), _reversal("while_loop", checkpoints)

    def holds(values: Values) -> Value:
        return truth(cond(state.wrap(values)), "while_loop")

    def step(index: Value, carry: Values, _: Values) -> tuple[Value, Values, Values]:
        with state.split.scope(index):
            carry = state.unwrap(body(state.wrap(carry)))
            return holds(carry), carry, []

    def attempt() -> Any:
        start = state.values()
        with state.split.scope(np.int64(-1)):
            first = holds(start)
        return state.wrap(run_loop(step, first, start, [], None, name="while_loop", reversal=reversal).carry)

    return until_settled(state.split, attempt, state.start)


@user_facing
def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    checkpoints: int | None = None,
) -> tuple[Any, Any]:
    """Runs `state, y = body(state, x)` for each `x` along the first axis of `xs`, or `length` times.

    Returns the last state and the stacked `y`. With `reverse` it starts at the end; `y` stays beside its `x`.
    `checkpoints` is as for `while_loop`.

    >>> total, before = pb.scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))
    >>> print(total, before)
    6.0 [0. 1. 3.]
    """
    require_functions("scan", "The order is (body, init, xs).", body)
    state = LoopState("scan", init)
    sequences, x_structure = tree.flatten_arrays(xs, "scan", "xs")
    lengths = {} if length is None else {"length": integer(length, "scan", "length")}
    for position, x in enumerate(sequences):
        name = tree.path(x_structure, position, "xs")
        if not x.shape:
            raise error(
                ValueError,
                f"scan: {name} is a scalar",
                "Give arrays with one entry per step; pb.asarray makes one of a list.",
            )
        lengths[name] = x._value.shape[0]
    if len(set(lengths.values())) != 1 or min(lengths.values()) < 0:
        found = ", ".join(f"{name} gives {n}" for name, n in lengths.items()) or "there is neither xs nor length"
        raise error(ValueError, f"scan: cannot tell the number of steps: {found}", "Give one length, of 0 or more.")
    count = min(lengths.values())
    reversal = _reversal("scan", checkpoints, count)
    y_structure: list[tree.Structure] = []

    def step(index: Value, carry: Values, x: Values) -> tuple[Value, Values, Values]:
        with state.split.scope(index):
            result = body(state.wrap(carry), x_structure.unflatten(map(Array, x)))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise error(TypeError, "scan: the body must return a pair", "Return (state, y), or (state, None).")
            ys, structure = tree.flatten_arrays(result[1], "scan", "y")
            y_structure.append(structure)
            return np.True_, state.unwrap(result[0]), [y._read() for y in ys]

    def attempt() -> tuple[Any, Any]:
        entries = [x._read() for x in sequences]
        _, final, ys = run_loop(step, np.int64(count), state.values(), entries, count, bool(reverse), "scan", reversal)
        return state.wrap(final), y_structure[-1].unflatten(map(Array, ys))

    result: tuple[Any, Any] = until_settled(state.split, attempt, [*state.start, *sequences])
    return result


@user_facing
def fori_loop(lower: Any, upper: Any, body: Callable[[Array, Any], Any], init: Any) -> Any:
    """Runs `state = body(i, state)` for each `i` in `range(lower, upper)`. The bounds may be traced.

    >>> print(pb.fori_loop(1, 5, lambda i, total: total + i**2, 0))
    30
    """
    require_functions("fori_loop", "The order is (lower, upper, body, init).", body)
    state = LoopState("fori_loop", init)
    bounds = [to_array(lower), to_array(upper)]
    for bound in bounds:
        if bound.shape or bound.dtype.kind not in "iu":
            cause = f"fori_loop: a bound must be an integer scalar, but is {type_of(bound._value)}"
            raise error(TypeError, cause, "Convert it with int(), or with .astype(pb.int64) if it is traced.")
    first, last = (cast(bound._read(), INDEX) for bound in bounds)
    trips = maximum(subtract(last, first), 0)
    length = None if isinstance(trips, Tracer) else int(concrete(trips, "fori_loop"))

    def step(index: Value, carry: Values, _: Values) -> tuple[Value, Values, Values]:
        with state.split.scope(index):
            return np.True_, state.unwrap(body(Array(add(index, first), weak=True), state.wrap(carry))), []

    def attempt() -> Any:
        return state.wrap(run_loop(step, trips, state.values(), [], length, name="fori_loop").carry)

    return until_settled(state.split, attempt, state.start)


def _agreed(who: str, structure: tree.Structure, position: int, results: Sequence[Array]) -> Array:
    """Of what the branches return at one position, the one whose type all will take."""
    agreed = results[0]
    for new in results[1:]:
        if agreed.shape == new.shape and _fits(agreed, new):
            agreed = new
        elif agreed.shape != new.shape or (agreed.dtype != new.dtype and not _fits(new, agreed)):
            name, types = tree.path(structure, position, "result"), (type_of(x._value) for x in (agreed, new))
            cause = "{}: {} is {} in one branch and {} in {}".format(
                who, name, *types, "the other" if len(results) == 2 else "another"
            )
            raise error(TypeError, cause, "Give them the same shape and dtype, with pb.broadcast_to or .astype.")
    return agreed


def _choose(
    who: str, functions: Sequence[Callable[..., Any]], operands: Any, run: Callable[[list[Side]], Values]
) -> Any:
    """Stages each function once, gives their results the same types, and has `run` pick among them."""
    leaves, structure = tree.flatten_arrays(operands, who, "operands")
    split = Split(who, "Pass the array as an operand and return its new value from every branch.")
    results: list[list[Array]] = []
    nestings: list[tree.Structure] = []
    padded: dict[Any, Any] = {}  # results with arrays of a run-time length, by their layout: the roomiest is last

    def traced(function: Callable[..., Any]) -> Values:
        with split.scope(np.int64(0)):
            result = function(*structure.unflatten(Array(x._read(), x._weak) for x in leaves))
            fixed = tree.padded(result, next(reversed(padded.values()), None), grows=True)
            outs, nesting = tree.flatten_arrays(fixed, who, "result")
            if fixed is not result and (layout := (nesting, *(x.shape for x in outs))) not in padded:
                padded[layout] = fixed
                if results:
                    raise _RetraceError
            nestings.append(nesting)
            if nesting != nestings[0]:
                cause = f"{who}: the branches return {tree.outline(nestings[0])} and {tree.outline(nesting)}"
                raise error(TypeError, cause, "Return the same tuples, lists and keys from each.")
            results.append([Array(x._read(), x._weak) for x in outs])
            return [x._value for x in results[-1]]

    def attempt() -> Any:
        del results[:], nestings[:]
        staged = [stage(functools.partial(traced, function), [], who) for function in functions]
        agreed = [_agreed(who, nestings[0], *column) for column in enumerate(zip(*results, strict=True))]
        for outs in results:
            for x, like in zip(outs, agreed, strict=True):
                _require_range(x, like.dtype)
        types = [type_of(like._value) for like in agreed]
        values = run([(with_output_types(program, types), captured) for program, captured in staged])
        return nestings[0].unflatten(Array(value, like._weak) for value, like in zip(values, agreed, strict=True))

    try:
        return until_settled(split, attempt, leaves)
    except RecursionError as failure:
        if is_refusal(failure):
            failure.__traceback__ = None  # one turn of the recursion says enough
        elif sum(frame.f_code is _choose.__code__ for frame, _ in traceback.walk_stack(None)) > _ENDLESS:
            cause = f"{who}: every branch is traced, so a function that calls itself in one of them never ends"
            remedy = "Write the recursion as a loop: pb.while_loop, or Python's `while` under @pb.script."
            raise error(RecursionError, cause, remedy) from None
        raise


@user_facing
def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """Returns `true_fn(*operands)` if the scalar `pred` holds, else `false_fn(*operands)`; only that one runs.

    Both are traced, and must return the same nesting, shapes and dtypes.

    >>> f = lambda x: pb.cond(x > 0, pb.sqrt, pb.negative, x)
    >>> print(pb.grad(f)(4.0), pb.grad(f)(-4.0))
    0.25 -1.0
    """
    require_functions("cond", "Write lambda: x, or choose between values with pb.where.", true_fn, false_fn)
    predicate = truth(pred, "cond")
    return _choose("cond", [true_fn, false_fn], operands, lambda sides: run_side(predicate, *sides))


@user_facing
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Returns `branches[index](*operands)`; only that one runs. An index out of range takes the first or the last.

    All are traced, and must return the same nesting, shapes and dtypes.

    >>> print(pb.switch(1, [pb.negative, pb.sqrt, pb.square], 9.0))
    3.0
    """
    remedy = "The order is (index, branches, *operands), with a list of functions as the branches."
    if not isinstance(branches, Iterable):
        raise error(TypeError, f"switch: the branches are a {type(branches).__name__}", remedy)
    functions = list(branches)
    require_functions("switch", remedy, *functions)
    if not functions:
        raise error(ValueError, "switch: there are no branches", "Give at least one function.")
    number = to_array(index) if is_array_like(index) else None
    if number is None or number.shape or number.dtype.kind not in "iu":
        found = f"a {type(index).__name__}" if number is None else type_of(number._value)
        remedy = "Convert it with .astype(pb.int64), or map over several with pb.vmap."
        raise error(TypeError, f"switch: the index must be an integer scalar, but is {found}", remedy)
    return _choose("switch", functions, operands, functools.partial(run_numbered, number._read()))
