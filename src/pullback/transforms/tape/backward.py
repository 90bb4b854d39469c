"""Backward passes over a tape."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pullback.core.array import Array, Variable, to_array
from pullback.core.errors import error
from pullback.core.primitive import Pullback
from pullback.core.trace import TapeTracer, thread
from pullback.core.types import Type, Value, is_complex, is_float, type_of
from pullback.primitives.complex_numbers import conjugated
from pullback.primitives.corners import corner, faint_slope
from pullback.primitives.elementwise import add_terms, cast, scale
from pullback.primitives.placement import beside, home
from pullback.primitives.shape import broadcast_to, full, zeros_like
from pullback.primitives.sparse import store_like
from pullback.transforms.autodiff.reverse import Node, Source, Step, backpropagate, released
from pullback.transforms.callbacks import silenced_params
from pullback.transforms.tape.leaks import warn_of_leaks
from pullback.transforms.tape.overwriting import begin_writing
from pullback.transforms.tape.recording import Leaf, Recording, current_tape, derive, recording, unrecorded


def arrays_of(given: Any, who: str, name: str) -> list[Array]:
    """One array, or a sequence of them, as a list."""
    arrays = list(given) if isinstance(given, Iterable) and not hasattr(given, "shape") else [given]
    for x in arrays:
        if not isinstance(x, Array):
            cause = f"{who}: {name} must be pullback arrays, but one is a {type(x).__name__}"
            raise error(TypeError, cause, "Give an array, or a list of them; pb.asarray makes one.")
    return arrays


def recorded(arrays: Sequence[Array], who: str, name: str) -> list[TapeTracer]:
    with recording(thread.training, wary=False):
        values = [x._read() for x in arrays]
    for value in values:
        if not current_tape().owns(value):
            inside = f" inside this {thread.trace.name}" if thread.trace else ""
            raise error(
                RuntimeError,
                f"{who}: {name} of type {type_of(value)} is not a variable and was not recorded from one{inside}",
                f"Call .attach_grad() on the inputs, then compute it under `with pb.autograd.record():`{inside}.",
            )
    return values


def _seed(head: Value, given: Any, who: str) -> Value:
    if not is_float(head.dtype):
        raise error(TypeError, f"{who}: a head is {type_of(head)}, which has no derivative", "Use a float array.")
    if given is None:
        if is_complex(head.dtype):
            raise error(TypeError, f"{who}: a head is {type_of(head)}", "Use a real loss, or give its gradient.")
        return full(head.shape, 1, head.dtype)
    seed = to_array(np.array(given) if isinstance(given, list | tuple) else given)._read()
    if seed.shape not in (head.shape, ()):
        cause = f"{who}: a head has the shape {head.shape}, but its gradient has {seed.shape}"
        raise error(ValueError, cause, "The two shapes must be equal.")
    return broadcast_to(conjugated(cast(seed, head.dtype)), head.shape)


def _seeds(heads: Sequence[Value], given: Any, who: str) -> list[Value]:
    if given is None:
        given = [None] * len(heads)
    elif not isinstance(given, list | tuple):
        given = [given]
    if len(given) != len(heads):
        cause = f"{who}: there are {len(heads)} heads but {len(given)} head gradients"
        raise error(ValueError, cause, "Give a list with an array, or None for ones, for each head.")
    return [beside(_seed(head, seed, who), head) for head, seed in zip(heads, given, strict=True)]


def ancestors(sources: Iterable[Source], since: float = 1) -> list[Any]:
    """The steps and leaves that these come from, earliest first. The search ends at steps before the order `since`."""
    waiting = [node for node, _ in sources]
    found = set(waiting)
    while waiting:
        for source in waiting.pop().sources:
            if source and source[0] not in found and source[0].order <= since:
                found.add(source[0])
                waiting.append(source[0])
    return sorted(found, key=lambda node: -node.order)


def _crossing(who: str) -> Exception:
    name = thread.trace.name if thread.trace else "a transform"
    return error(
        RuntimeError,
        f"{who}: inside {name}, the pass reaches an array that was recorded outside it",
        f"Pass x.detach() for that array, or run the backward pass outside {name}.",
    )


def _forget_views() -> None:
    """A variable that is assigned to under `record` reads as that step only until the step is freed."""
    if isinstance(scope := thread.scope, Recording):
        scope.views.clear()
        scope.loans.clear()


def _is_trained(source: Source) -> bool:
    node = source[0]
    return type(node) is Leaf and node.variable is not None and node.variable.request != "null"


def backward(heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True) -> None:
    """Stores in `.grad` the gradient of the heads by each variable that they were recorded from.

    `heads` is an array or a list, and `head_grads` has an array for each, or None for ones. The graph is
    freed on the way, unless `retain_graph`. `train_mode` is the training flag while custom rules run.
    """
    tracers = recorded(arrays_of(heads, "backward", "heads"), "backward", "a head")
    warn_of_leaks([y.source for y in tracers], _is_trained)
    if not retain_graph:
        _forget_views()
    with unrecorded(bool(train_mode)):
        seeds = _seeds(tracers, head_grads, "backward")
        reached: dict[Any, Value] = backpropagate([y.source for y in tracers], seeds, not retain_graph)
        totals: dict[int, tuple[Array, Value]] = {}
        for leaf, ct in reached.items():
            if leaf.variable is None:
                raise _crossing("backward")
            buffer, request, ct = leaf.variable.grad, leaf.variable.request, conjugated(ct)
            ct = home(ct, buffer._value)
            if id(buffer) in totals:
                totals[id(buffer)] = buffer, add_terms(totals[id(buffer)][1], ct)
            elif request != "null":
                totals[id(buffer)] = buffer, add_terms(buffer._read(), ct) if request == "add" else ct
        if thread.watch:
            thread.watch.returned([total for _, total in totals.values()])
        flag = begin_writing([leaf.variable for leaf in reached if leaf.variable.request != "null"])
        for buffer, total in totals.values():
            buffer._write(total)
            buffer._set("_flag", flag)


def _depends_on_record(step: Step) -> bool:
    return any(source and not isinstance(x, Type) for x, source in zip(step.operands, step.sources, strict=True))


class _PartialPass:
    """A pass that visits only the steps between the heads and some targets, and leaves `.grad` alone."""

    def __init__(self, heads: Sequence[TapeTracer], targets: Sequence[Variable | Source], retain: bool, create: bool):
        self._retain, self._create = retain, create
        self.totals: dict[Variable | Source, Value] = dict.fromkeys(targets)
        self._heads = [y.source for y in heads]
        self._leading: set[Node] = set()  # the steps that come from a target
        variables = [x for x in targets if isinstance(x, Variable)]
        since = 1 if variables else max((x[0].order for x in targets if isinstance(x, tuple)), default=1)
        for node in ancestors(self._heads, since):
            if isinstance(node, Step):
                if node.pullback is released or (node.active and any(map(self._leads, node.sources))):
                    self._leading.add(node)
            elif node.variable is None and any(x.grad._born < current_tape().level for x in variables):
                raise _crossing("grad")

    def _is_target(self, source: Source) -> bool:
        return source in self.totals or (type(node := source[0]) is Leaf and node.variable in self.totals)

    def _leads(self, source: Source | None) -> bool:
        return source is not None and (source[0] in self._leading or self._is_target(source))

    def _collect(self, target: Any, ct: Value) -> None:
        if ct is not None and target in self.totals:
            self.totals[target] = ct if self.totals[target] is None else add_terms(self.totals[target], ct)

    def _choose(self, step: Step, cotangent: Any) -> Pullback | None:
        for position, ct in enumerate(cotangent if step.results else [cotangent]):
            if (step, position) in self.totals:  # a copy, as the pass may go on to overwrite it
                self._collect((step, position), ct.copy() if isinstance(ct, np.ndarray) else ct)
        if step not in self._leading:
            return None
        rederive = self._create and step.pullback is not released and _depends_on_record(step)
        return self._rederive(step) if rederive else step.pullback

    def _rederive(self, step: Step) -> Pullback | None:
        """The step's pullback as a function of its recorded operands, where the saved one has their values."""
        join, pairs = functools.partial(TapeTracer, current_tape()), list(zip(step.operands, step.sources, strict=True))
        args = [join(zeros_like(x) if isinstance(x, Type) else x, source) if source else x for x, source in pairs]
        active = [self._leads(source) and is_float(x.dtype) for x, source in pairs]
        if step.primitive is corner:  # from here on, a pass through it may be that of a second derivative
            step.pullback = faint_slope.vjp(step.operands, active, {})[1]
        return derive(step.primitive, args, active, silenced_params(step.params))[1]

    def run(self, seeds: Sequence[Value]) -> None:
        warn_of_leaks(self._heads, self._is_target)
        rederiving, thread.rederiving = thread.rederiving, self._create
        try:
            reached: dict[Any, Value] = backpropagate(self._heads, seeds, not self._retain, self._choose)
        finally:
            thread.rederiving = rederiving
        for leaf, ct in reached.items():
            self._collect(leaf.variable, ct)
            self._collect((leaf, 0), ct)


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> Any:
    """The gradient of the heads by one variable or recorded array, or a list of them. `.grad` is left alone.

    With `create_graph` the gradients are recorded, so that they can be differentiated again, and the
    graph is retained by default. `train_mode` is the training flag while custom rules run.

    >>> x = pb.asarray(2.0)
    >>> x.attach_grad()
    >>> with pb.autograd.record():
    ...     y = x**3
    >>> print(pb.autograd.grad(y, x))
    12.0
    """
    outs = recorded(arrays_of(heads, "grad", "heads"), "grad", "a head")
    arrays = arrays_of(variables, "grad", "variables")
    inputs = recorded(arrays, "grad", "an input")
    if not all(x.source[0].active for x in inputs):
        cause = "grad: an input was recorded as a constant, so no derivative by it was kept"
        raise error(RuntimeError, cause, "Call .attach_grad() on it before it is used.")
    targets = [x._get("_variable") or value.source for x, value in zip(arrays, inputs, strict=True)]
    retain = bool(create_graph if retain_graph is None else retain_graph)
    if not retain:
        _forget_views()
    with (recording if create_graph else unrecorded)(bool(train_mode)):
        sweep = _PartialPass(outs, targets, retain, bool(create_graph))
        sweep.run(_seeds(outs, head_grads, "grad"))
        gradients = []
        for array, x, target in zip(arrays, inputs, targets, strict=True):
            total = beside(zeros_like(x), x) if sweep.totals[target] is None else conjugated(sweep.totals[target])
            if create_graph and not (current_tape().owns(total) and total.source[0].active):
                total = add_terms(total, scale(x, 0))  # a constant gradient has the derivative zero
            gradients.append(
                Array(store_like(home(total, x), (target.grad if isinstance(target, Variable) else array)._value))
            )
    if thread.watch:
        thread.watch.returned([gradient._value for gradient in gradients])
    return gradients[0] if isinstance(variables, Array) else gradients
