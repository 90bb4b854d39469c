"""The derivative transforms that users call: nested arguments and checks around the two modes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback.core import tree
from pullback.core.array import Array, is_array_like, to_array
from pullback.core.errors import error
from pullback.core.trace import Trace, alive, thread, unwinding
from pullback.core.tracebacks import user_facing
from pullback.core.types import Derivative, Type, Value, is_float, type_of
from pullback.functional.control import require_transformable
from pullback.functional.scope import DerivativeScope
from pullback.primitives import elementwise
from pullback.primitives.complex_numbers import conjugated
from pullback.primitives.placement import beside, home
from pullback.primitives.sparse import store_like
from pullback.transforms.autodiff.forward import ForwardTrace, or_zeros
from pullback.transforms.autodiff.linearity import transposed
from pullback.transforms.autodiff.reverse import FlatPullback, ReverseTrace, record

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class Nest:
    """Nested arrays, taken apart. It can rebuild the nesting around other values, or read a nesting like it."""

    def __init__(self, nested: Any, who: str, root: str) -> None:
        arrays, self.structure = tree.flatten_arrays(nested, who, root)
        self.who, self.root = who, root
        self.values = [alive(x._read()) for x in arrays]
        self.weak = [x._weak for x in arrays]

    def name(self, position: int) -> str:
        return tree.path(self.structure, position, self.root)

    def wrap(self, values: Sequence[Value]) -> Any:
        """None stands for zeros."""
        if thread.watch:
            thread.watch.returned(values)
        return self.structure.unflatten(map(Array, map(or_zeros, values, self.values), self.weak))

    def gradients(self, cotangents: Sequence[Derivative]) -> Any:
        """Each is stored as its array is."""
        pairs = zip(cotangents, self.values, strict=True)
        return self.wrap([store_like(home(or_zeros(ct, x), x), x) for ct, x in pairs])

    def require_floats(self) -> None:
        for position, x in enumerate(self.values):
            if not is_float(x.dtype):
                kind = "boolean" if x.dtype.kind == "b" else "integer"
                raise error(
                    TypeError,
                    f"{self.who}: {self.name(position)} is {type_of(x)}, and {kind} values have no derivative",
                    "Use floats (2.0 instead of 2, or .astype(pb.float64)), or leave it out of what is differentiated.",
                )

    def require_real(self, remedy: str) -> None:
        for position, x in enumerate(self.values):
            if x.dtype.kind == "c":
                raise error(TypeError, f"{self.who}: {self.name(position)} must be real, but is {type_of(x)}", remedy)

    def derivatives(self, nested: Any, kind: str) -> list[Value]:
        """The values of a tangent or cotangent of these arrays, in their dtypes."""
        given = Nest(nested, self.who, kind)
        if given.structure != self.structure:
            nestings = f"{tree.outline(given.structure)}, but {self.root} as {tree.outline(self.structure)}"
            raise error(TypeError, f"{self.who}: the {kind} is nested as {nestings}", "Give one array for each.")
        for position, (d, x) in enumerate(zip(given.values, self.values, strict=True)):
            if d.shape != x.shape:
                cause = f"{self.who}: {self.name(position)} has the shape {x.shape}, but its {kind} has {d.shape}"
                raise error(ValueError, cause, "The two shapes must be equal.")
        return [beside(elementwise.cast(d, x.dtype), x) for d, x in zip(given.values, self.values, strict=True)]


class Differentiated:
    """One call of `f` on nested `inputs`, in either mode. Afterwards it has `outputs` and `aux`."""

    outputs: Nest
    aux: Any
    met_programs: bool  # after `reverse`

    def __init__(self, who: str, f: Function, inputs: Any, has_aux: bool, root: str = "args") -> None:
        self.who, self.f, self.has_aux = who, f, has_aux
        self.inputs = Nest(inputs, who, root)
        self.inputs.require_floats()

    def _run(self, trace: Trace, *tracers: Value) -> list[Value]:
        def plain(x: Any) -> Any:
            if not isinstance(x, Array):
                return x
            return Array(value.primal if trace.owns(value := x._read()) else value, x._weak)

        with DerivativeScope(trace) as scope:
            result = self.f(self.inputs.wrap(tracers))
            if self.has_aux:
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise error(
                        TypeError, f"{self.who}: with has_aux the function must return a pair", "Return (result, aux)."
                    )
                result, (leaves, structure) = result[0], tree.flatten(tree.padded(result[1]))
                self.aux = structure.unflatten(map(plain, leaves))
            self.outputs = Nest(result, self.who, "result")
            scope.check(self.outputs.values)
        return self.outputs.values

    @unwinding
    def forward(self, tangents: Sequence[Derivative]) -> list[Value]:
        with ForwardTrace(self.who) as trace:
            self.outputs.values, d_outs = trace.split(self._run(trace, *map(trace.join, self.inputs.values, tangents)))
        return d_outs

    @unwinding
    def reverse(self) -> FlatPullback:
        with ReverseTrace(self.who) as trace:
            active = [True] * len(self.inputs.values)
            outs, pullback = record(trace, functools.partial(self._run, trace), self.inputs.values, active)
        self.outputs.values, self.met_programs = outs, trace.met_programs
        return pullback

    def reverse_for_users(self) -> FlatPullback:
        """`reverse`, with complex cotangents as users know them."""
        pullback = self.reverse()
        return lambda cotangents: list(map(conjugated, pullback(list(map(conjugated, cotangents)))))

    def result(self) -> Any:
        return self.outputs.wrap(self.outputs.values)

    def and_aux(self, *results: Any) -> tuple[Any, ...]:
        return (*results, self.aux) if self.has_aux else results


def select_arguments(who: str, f: Function, argnums: Argnums, args: Any, kwargs: Any, has_aux: bool) -> Differentiated:
    """`f` as a function of the arguments at `argnums`: one of them, or a tuple."""
    single = not isinstance(argnums, Sequence)
    numbers = [operator.index(n) for n in (argnums if isinstance(argnums, Sequence) else [argnums])]
    if not all(-len(args) <= n < len(args) for n in numbers) or len({n % len(args) for n in numbers}) < len(numbers):
        cause = f"{who}: argnums={argnums} does not fit a call with {len(args)} positional arguments"
        raise error(TypeError, cause, "Pass what is differentiated by position, and name each position once.")

    def partial(chosen: Any) -> Any:
        everything = list(args)
        for n, value in zip(numbers, [chosen] if single else chosen, strict=True):
            everything[n] = value
        return f(*everything, **kwargs)

    if single:
        return Differentiated(who, partial, args[numbers[0]], has_aux, f"args[{numbers[0]}]")
    return Differentiated(who, partial, tuple(args[n] for n in numbers), has_aux, f"(the arguments {tuple(numbers)})")


def require_scalar(outputs: Nest) -> None:
    outs, is_leaf = outputs.values, outputs.structure.is_leaf()
    if not is_leaf or outs[0].shape or not is_float(outs[0].dtype):
        found: Type | str = type_of(outs[0]) if is_leaf else tree.outline(outputs.structure)
        cause = f"{outputs.who}: the function must return a float scalar, but returns {found}"
        if found == "None":
            raise error(TypeError, cause, "End it with a `return` statement.")
        raise error(
            TypeError,
            cause,
            "Reduce it with .sum() or .mean(), use pb.jacrev for every derivative, or has_aux=True for more results.",
        )
    outputs.require_real("Return a real loss, such as abs(z) ** 2 or z.real; pb.jvp takes complex results.")


def _gradient(call: Differentiated) -> Any:
    pullback, outs = call.reverse_for_users(), call.outputs.values
    require_scalar(call.outputs)
    return call.inputs.gradients(pullback([beside(outs[0].dtype.type(1), outs[0])]))


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a scalar function by the argument, or tuple of arguments, at `argnums`.

    With `has_aux`, `f` returns `(scalar, aux)` and the new function `(gradient, aux)`.

    >>> print(pb.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0])))
    [2. 4.]
    """
    require_transformable("grad", f, argnums)

    @functools.wraps(f)
    @user_facing
    def gradient(*args: Any, **kwargs: Any) -> Any:
        call = select_arguments("grad", f, argnums, args, kwargs, has_aux)
        result = _gradient(call)
        return (result, call.aux) if has_aux else result

    return gradient


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """As `grad`, but returns `(value, gradient)`, or `((value, aux), gradient)`.

    >>> value, slope = pb.value_and_grad(lambda x: x**3)(2.0)
    >>> print(value, slope)
    8.0 12.0
    """
    require_transformable("value_and_grad", f, argnums)

    @functools.wraps(f)
    @user_facing
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        call = select_arguments("value_and_grad", f, argnums, args, kwargs, has_aux)
        result = _gradient(call)
        return (call.result(), call.aux) if has_aux else call.result(), result

    return value_and_gradient


def _argument_list(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)


@user_facing
def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `f(*primals)`, and a function that gives the gradients of any weighted sum of that result.

    That function takes a weight for each element of the result (a cotangent), and returns a tuple with a gradient for
    each argument. With `has_aux`, `f` returns `(result, aux)`, and `aux` comes back third.

    >>> squares, pull_back = pb.vjp(lambda x: x**2, np.array([1.0, 2.0]))
    >>> (gradient,) = pull_back(np.array([1.0, 10.0]))
    >>> print(gradient)
    [ 2. 40.]
    """
    call = Differentiated("vjp", lambda args: f(*args), primals, has_aux)
    pullback = call.reverse_for_users()
    gradients = lambda ct: call.inputs.gradients(pullback(call.outputs.derivatives(ct, "cotangent")))
    return call.and_aux(call.result(), gradients)


@user_facing
def jvp(f: Function, inputs: Any, v: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `f` at `inputs` and its derivative in the direction `v`.

    For several arguments, make `inputs` and `v` tuples or lists. Anything else counts as one argument.
    With `has_aux`, `f` returns `(result, aux)`, and `aux` comes back third.

    >>> value, slope = pb.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))  # move x, and hold y
    >>> print(value, slope)
    6.0 3.0
    """
    call = Differentiated("jvp", lambda args: f(*args), _argument_list(inputs), has_aux)
    tangents = call.forward(call.inputs.derivatives(_argument_list(v), "tangent"))
    return call.and_aux(call.result(), call.outputs.wrap(tangents))


@user_facing
def linearize(f: Function, inputs: Any) -> tuple[Any, Function]:
    """Runs `f` once at `inputs`. Returns the result and `jvp_fn(v)`, which gives what `jvp` would without `f`.

    >>> value, slope_along = pb.linearize(lambda x: x**2, 3.0)
    >>> print(value, slope_along(1.0), slope_along(0.5))
    9.0 6.0 3.0
    """
    call = Differentiated("linearize", lambda args: f(*args), _argument_list(inputs), has_aux=False)
    push = transposed("linearize", call.reverse(), call.outputs.values, call.inputs.values, call.met_programs)
    return call.result(), lambda v: call.outputs.wrap(push(call.inputs.derivatives(_argument_list(v), "tangent")))


@user_facing
def hvp(f: Function, x: Any, v: Any) -> Any:
    """The Hessian of the scalar function `f` at its one argument `x`, times `v`, without forming the Hessian.

    >>> print(pb.hvp(lambda x: np.sum(x**3), np.array([1.0, 2.0]), np.ones(2)))  # 6 * x * v
    [ 6. 12.]
    """
    call = Differentiated("hvp", lambda x: _gradient(Differentiated("hvp", f, x, False, "x")), x, False, "x")
    tangents = call.forward(call.inputs.derivatives(v, "tangent"))
    return call.outputs.wrap(tangents)


def stop_gradient(x: Any) -> Any:
    """The same nested values, which every derivative treats as constants.

    >>> print(pb.grad(lambda x: x * pb.stop_gradient(x))(3.0))
    3.0
    """

    def stopped(leaf: Any) -> Any:
        if not is_array_like(leaf):
            return leaf
        array = to_array(leaf)
        return Array(elementwise.stop_gradient(array._read()), array._weak)

    leaves, structure = tree.flatten(x)
    return structure.unflatten(map(stopped, leaves))
