"""`custom_jvp` and `custom_vjp`: turns a user's function and rule into flat functions of all they use.

A rule may run long after the call, when the tracers it closes over are dead. So the handles that hold
tracers are found during the call, their values become operands, and each later run binds them afresh.
The random state is bound in the same way, so that the function and its rules draw the same numbers.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import error, is_ours
from pullback.core.staging import StagedTracer, StagingTrace
from pullback.core.trace import DerivativeTracer, ReadOnlyScope, Scope, Tracer, thread
from pullback.core.types import Derivative, Value, type_of
from pullback.functional.derivatives import Function, Nest, stop_gradient
from pullback.functional.failures import with_leniency
from pullback.primitives.complex_numbers import conjugated
from pullback.primitives.elementwise import cast
from pullback.transforms import random_state
from pullback.transforms.autodiff.forward import or_zeros
from pullback.transforms.control_flow.custom_call import Backward, ForwardRule, ReverseRule, Values, call_custom


class _Rehearsals(threading.local):
    """The functions whose rules are being tried out, since a rule usually calls its own function."""

    running: tuple[object, ...] = ()


_rehearsals = _Rehearsals()


class _FoundClosureError(Exception):
    """A call has found more traced values that it closes over, and must start again."""


class _Bindings(Scope):
    def __init__(self, call: _Call, values: Values) -> None:
        super().__init__()
        self._call = call
        self._bound = dict(zip(call.closed_over, values, strict=False))

    def read(self, handle: Array) -> Value:
        if id(handle) in self._bound:
            return self._bound[id(handle)]
        value = super().read(handle)
        while isinstance(value, DerivativeTracer) and value.trace.closed:  # a backward rule runs after its trace
            value = value.primal
        if self._call.searching and (isinstance(value, Tracer) or handle is random_state.state):
            self._call.closed_over[id(handle)] = handle
        return value

    def write(self, handle: Array, value: Value) -> None:
        if handle is not random_state.state:
            cause = f"{self._call.inputs.who}: the function or its rule writes to an array from outside it"
            raise error(RuntimeError, cause, "Return the new value instead.")
        if id(handle) in self._call.closed_over:
            self._bound[id(handle)], self._call.split.drew = value, True
        else:  # only a backward rule draws, and the call is over
            super().write(handle, value)


class _Call:
    """One call of a function with a custom rule."""

    def __init__(self, who: str, function: Function, args: Sequence[Any], nondiff_argnums: Sequence[int]) -> None:
        self.function = function
        fixed = {n: args[n] for n in sorted(nondiff_argnums)}
        self.fixed = {n: stop_gradient(x) if isinstance(x, Array) else x for n, x in fixed.items()}
        self.inputs = Nest(tuple(x for n, x in enumerate(args) if n not in self.fixed), who, "args")
        self.outputs: Nest | None = None
        self.closed_over: dict[int, Array] = {}
        self.searching = True
        self._lenient = thread.lenient  # for the rules too, whenever they run
        self.split = random_state.Split(who, "")

    @contextmanager
    def binding(self, operands: Values) -> Iterator[tuple[Any, ...]]:
        """Gives the differentiable arguments, in a scope where the closed-over handles have their values."""
        count = len(self.inputs.values)
        with _Bindings(self, operands[count:]), with_leniency(self._lenient):
            yield self.inputs.wrap(operands[:count])
        if len(self.closed_over) > len(operands) - count:
            raise _FoundClosureError(self)

    def all_arguments(self, differentiable: Sequence[Any]) -> list[Any]:
        arguments = list(differentiable)
        for n, value in self.fixed.items():
            arguments.insert(n, value)
        return arguments

    def results(self, result: Any) -> Nest:
        """The function's result, or a rule's version of it, which must have the same types."""
        outs = Nest(result, self.inputs.who, "result")
        self.outputs = first = self.outputs or outs
        outs.values = [
            cast(x, y.dtype) if weak else x for x, y, weak in zip(outs.values, first.values, outs.weak, strict=False)
        ]
        if first.structure != outs.structure or list(map(type_of, first.values)) != list(map(type_of, outs.values)):
            cause = f"{outs.who}: the function returns {_types(first)}, but its rule gives {_types(outs)} as the result"
            raise error(TypeError, cause, "The rule must return the function's own result first.")
        return outs

    def flat(self, *operands: Value) -> Values:
        with self.binding(operands) as args:
            return self.results(self.function(*self.all_arguments(args))).values

    def run(self, rule: ForwardRule | ReverseRule) -> Any:
        while True:
            with self.split.scope(np.int64(0)):
                operands = [*self.inputs.values, *(handle._read() for handle in self.closed_over.values())]
            try:
                if _rules_run_later() or any(isinstance(x, StagedTracer) for x in operands):
                    self._rehearse(rule, operands)
                outs = call_custom(self.flat, rule, operands, len(self.inputs.values))
            except _FoundClosureError as found:
                if found.args[0] is not self:
                    raise
            else:
                self.searching = False
                assert self.outputs
                return self.outputs.wrap(outs)

    def _rehearse(self, rule: ForwardRule | ReverseRule, operands: Values) -> None:
        """Traces the rule to see what it closes over. If it fails, it will fail again when it is needed."""
        code, running, outputs = getattr(self.function, "__code__", self.function), _rehearsals.running, self.outputs
        if code in running:
            return
        _rehearsals.running = (*running, code)
        try:
            with suppress(Exception), StagingTrace(self.inputs.who) as trace:
                stand_ins = [trace.input(type_of(x)) for x in operands]
                if isinstance(rule, ForwardRule):
                    rule.run(stand_ins, stand_ins[: len(self.inputs.values)])
                else:
                    outs, residuals, backward = rule.run(stand_ins)
                    backward(residuals, outs)
        finally:
            _rehearsals.running, self.outputs = running, outputs
        if len(self.inputs.values) + len(self.closed_over) > len(operands):
            raise _FoundClosureError(self)


def _types(nest: Nest) -> str:
    return str(nest.structure.unflatten(str(type_of(x)) for x in nest.values)).replace("'", "")


def _rules_run_later() -> bool:
    scope = thread.scope
    while scope and not isinstance(scope, ReadOnlyScope):
        scope = scope.parent
    return bool(scope or thread.staging)


def _pair(result: Any, who: str, expected: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise error(TypeError, f"{who}: the rule must return a pair", f"Return {expected}.")
    return result[0], result[1]


def _with_zeros(cotangents: Any, inputs: Nest) -> Any:
    """Puts zeros, nested as that part of the inputs is, wherever there is a None."""
    given, structure = tree.flatten(cotangents, none_is_leaf=True)
    try:
        zeros = structure.flatten_up_to(inputs.wrap([None] * len(inputs.values)))
    except ValueError:
        return cotangents  # `Nest.derivatives` will say how the nestings differ
    return structure.unflatten(zero if ct is None else ct for ct, zero in zip(given, zeros, strict=True))


class _Custom:
    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fun, updated=())
        positions = tuple(nondiff_argnums) if isinstance(nondiff_argnums, Iterable) else (nondiff_argnums,)
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in positions):
            cause = f"{type(self).__name__}: nondiff_argnums is {nondiff_argnums!r}"
            raise error(TypeError, cause, "Give a tuple of the arguments' positions, counted from 0.")
        self._function, self._nondiff_argnums = fun, positions
        self._rules: tuple[Function, ...] = ()

    def _rule(self, call: _Call) -> ForwardRule | ReverseRule:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        who = type(self).__name__
        if not self._rules:
            raise error(TypeError, f"{who}: the function has no rule", f"Give it one with .def{who[-3:]}(...).")
        # The rule of `pb.sin` expects no `out`, but that of a user's function expects all its arguments.
        if kwargs or (
            getattr(self._function, "__defaults__", None) and not is_ours(self._function.__code__.co_filename)
        ):
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise error(TypeError, f"{who}: a rule cannot be given keyword-only arguments", "Make them positional.")
            args = bound.args
        if (last := max(self._nondiff_argnums, default=-1)) >= len(args):
            cause = f"{who}: nondiff_argnums has {last}, but the call has {len(args)} arguments"
            raise error(TypeError, cause, "Give a tuple of the arguments' positions, counted from 0.")
        call = _Call(who, self._function, args, self._nondiff_argnums)
        with call.split:
            return call.run(self._rule(call))


class custom_jvp(_Custom):
    """Decorates a function whose derivative, in both modes, is the rule given to `defjvp`.

    Arguments at `nondiff_argnums` may be any Python values, and come first in the rule's arguments.

    >>> rounded = pb.custom_jvp(lambda x: pb.round(x))
    >>> rounded.defjvps(lambda dx, y, x: dx)  # differentiate it as if it did not round
    >>> print(rounded(2.4), pb.grad(rounded)(2.4))
    2.0 1.0
    """

    def defjvp(self, jvp: Function) -> Function:
        """`jvp(primals, tangents)` returns `(result, tangent)`, the tangent being linear in `tangents`."""
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """One rule per argument, or None for none: `jvp(tangent, result, *primals)` gives its term of the tangent."""

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            result = self(*primals)
            outs = Nest(result, "custom_jvp", "result")
            total = [or_zeros(None, out) for out in outs.values]
            for jvp, tangent in zip(jvps, tangents, strict=True):
                if jvp is not None:
                    term = outs.derivatives(jvp(tangent, result, *primals), "tangent")
                    total = [a + b for a, b in zip(total, term, strict=True)]
            return result, outs.wrap(total)

        self.defjvp(rule)

    def _rule(self, call: _Call) -> ForwardRule:
        (jvp,) = self._rules

        def run(operands: Values, tangents: Sequence[Derivative]) -> tuple[Values, Values]:
            with call.binding(operands) as args:
                result, tangent = _pair(
                    jvp(*call.fixed.values(), args, call.inputs.wrap(tangents)), "custom_jvp", "(result, tangent)"
                )
                outs = call.results(result)
                return outs.values, outs.derivatives(tangent, "tangent")

        return ForwardRule(run)


class custom_vjp(_Custom):
    """Decorates a function whose reverse mode is the pair of rules given to `defvjp`. Forward mode transposes it.

    Arguments at `nondiff_argnums` may be any Python values, and come first in the arguments of `bwd`.

    >>> clip_gradient = pb.custom_vjp(lambda x: x)
    >>> clip_gradient.defvjp(lambda x: (x, None), lambda saved, gradient: (pb.clip(gradient, -1, 1),))
    >>> print(pb.grad(lambda x: 10 * clip_gradient(x))(2.0))
    1.0
    """

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` returns `(result, saved)`; `bwd(saved, cotangent)` one cotangent or None per argument."""
        self._rules = fwd, bwd

    def _rule(self, call: _Call) -> ReverseRule:
        fwd, bwd = self._rules

        def run(operands: Values) -> tuple[Values, Values, Backward]:
            with call.binding(operands) as args:
                result, saved = _pair(fwd(*call.all_arguments(args)), "custom_vjp", "(result, saved values)")
                outs = call.results(result)
                leaves, structure = tree.flatten(saved)
                arrays = [leaf._read() for leaf in leaves if isinstance(leaf, Array)]

            def backward(residuals: Values, cotangents: Sequence[Derivative]) -> Values:
                kept = iter(residuals[len(operands) :])
                with call.binding(residuals[: len(operands)]) as args:
                    saved = structure.unflatten(
                        Array(next(kept), x._weak) if isinstance(x, Array) else x for x in leaves
                    )
                    gradients = bwd(*call.fixed.values(), saved, outs.wrap(list(map(conjugated, cotangents))))
                    if not isinstance(gradients, tuple | list) or len(gradients) != len(args):
                        cause = f"custom_vjp: bwd must return a tuple of {len(args)}, a cotangent for each argument"
                        raise error(TypeError, cause, "Write (ct,) for one argument, and None for a zero.")
                    inputs = Nest(args, "custom_vjp", "args")
                    return list(map(conjugated, inputs.derivatives(_with_zeros(tuple(gradients), inputs), "cotangent")))

            return outs.values, [*operands, *arrays], backward

        return ReverseRule(run)
