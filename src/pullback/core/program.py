"""`Program`: a straight list of primitives on typed variables. Loops and branches hold programs as parameters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pullback.core.caching import cached_property
from pullback.core.errors import within
from pullback.core.primitive import Atom, Constant, Op, Params, Primitive, Var
from pullback.core.trace import Operand, thread
from pullback.core.types import FlatFunction, Type, Value, is_float

__all__ = ["Atom", "Constant", "Op", "Program", "Var"]
_T = TypeVar("_T")


@dataclass(eq=False)
class Program:
    """Has no free variables, does nothing but compute outside its `observables`, and is never changed once made."""

    inputs: Sequence[Var]
    ops: Sequence[Op]
    outputs: Sequence[Atom]
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    # Gives its native code, which it may share with other programs. It is called as `compile_exactly` is.
    compiler: Callable[..., FlatFunction] | None = field(default=None, repr=False)

    @property
    def input_types(self) -> list[Type]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[Type]:
        return [atom.type for atom in self.outputs]

    def derive(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """Something computed from this program, such as its derivative, built once and kept with it."""
        if key not in self._derived:
            self._derived[key] = build()
        found: _T = self._derived[key]
        return found

    def __call__(self, *args: Operand) -> list[Value]:
        """Calls the primitives in turn, so under a trace this transforms the program."""
        values: dict[Atom, Value] = dict(zip(self.inputs, args, strict=True))
        place = thread.place
        try:
            for op, dying in zip(self.ops, self.last_uses, strict=True):
                thread.place = within(place, op.place)
                result = op.primitive(*[x.value if type(x) is Constant else values[x] for x in op.inputs], **op.params)
                values.update(zip(op.outputs, op.primitive.listed(result), strict=True))
                for var in dying:
                    del values[var]
        finally:
            thread.place = place
        return [x.value if isinstance(x, Constant) else values[x] for x in self.outputs]

    @cached_property
    def last_uses(self) -> list[set[Var]]:
        """For each operation, the variables that nothing needs after it."""
        seen = set(self.outputs)
        dying = []
        for op in reversed(self.ops):
            dying.append({x for x in op.inputs if isinstance(x, Var) and x not in seen})
            seen.update(op.inputs)
        return dying[::-1]

    @cached_property
    def used(self) -> set[Atom]:
        """Everything that an operation reads or the program returns."""
        return {*self.outputs, *(x for op in self.ops for x in op.inputs)}

    @cached_property
    def observables(self) -> set[Op]:
        """The operations that are a collective or an effect, or run one."""
        return {op for op in self.ops if op.primitive.observable or any(p.observables for p in programs_in(op.params))}

    def extract(self, inputs: Sequence[Var], outputs: Sequence[Atom], keep: Collection[Op] | None = None) -> Program:
        """Only the operations that compute `outputs` from `inputs`, which may be any of the variables.

        Those in `keep`, by default the observables, stay even if they are not needed.
        """
        given, keep = set(inputs), self.observables if keep is None else keep
        needed = set(outputs) - given
        ops = []
        for op in reversed(self.ops):
            used = [var in needed for var in op.outputs]
            if any(used) or op in keep:
                kept = op.primitive.prune(op, used)
                if not given.isdisjoint(kept.outputs):
                    renamed = [Var(var.type) if var in given else var for var in kept.outputs]
                    kept = Op(kept.primitive, kept.inputs, renamed, kept.params, kept.place)
                needed.update(x for x in kept.inputs if x not in given)
                ops.append(kept)
        return Program(inputs, ops[::-1], outputs)

    def pruned(self) -> Program:
        return self.extract(self.inputs, self.outputs)

    def dependents(self, sources: Iterable[Atom]) -> set[Atom]:
        """The `sources` and every variable computed from one."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def differentiable(self, active: Sequence[bool]) -> list[bool]:
        """Which outputs may have a derivative, if the `active` inputs have."""
        reached = self.derive(
            ("derivatives", *active), lambda: self._with_derivatives(active).intersection(self.outputs)
        )
        return [x in reached for x in self.outputs]

    def nonlinear_step(self, active: Sequence[bool]) -> Primitive | None:
        """The first primitive that may keep the outputs from being linear in the `active` inputs."""

        def search() -> Primitive | None:
            reached = self._with_derivatives(active)
            flagged = ((op, [x in reached for x in op.inputs]) for op in self.ops)
            steps = (op.primitive.nonlinear_step(flags, op.params) for op, flags in flagged if any(flags))
            return next(filter(None, steps), None)

        return self.derive(("nonlinear", *active), search)

    def _with_derivatives(self, active: Sequence[bool]) -> set[Atom]:
        reached: set[Atom] = set(itertools.compress(self.inputs, active))
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                flags = op.primitive.differentiable([x in reached for x in op.inputs], op)
                reached.update(var for var in itertools.compress(op.outputs, flags) if is_float(var.type.dtype))
        return reached

    def walk(self) -> Iterator[Op]:
        """Every operation, those of inner programs too. Those of a function come once, however often it is called."""
        pending, functions = list(self.ops)[::-1], set()
        while pending:
            yield (op := pending.pop())
            if (called := op.primitive.called(op.params)) is None or called not in functions:
                functions.add(called)
                pending += [step for inner in programs_in(op.params) for step in inner.ops][::-1]

    def __str__(self) -> str:
        return self.text({})

    def text(self, named: Mapping[Var, str]) -> str:
        """A listing, in which the variables that are not `named` are numbered. The functions that it calls follow."""
        called = dict.fromkeys(filter(None, (op.primitive.called(op.params) for op in self.walk())))
        functions = {program: f"f{number}" for number, program in enumerate(called)}
        texts = (name + program._text({}, functions) for program, name in functions.items())
        return "\n".join([self._text(named, functions), *texts])

    def _text(self, named: Mapping[Var, str], functions: Mapping[Program, str]) -> str:
        names = dict(named)

        def shown(param: Any) -> Any:
            return functions.get(param) or param._text({}, functions) if isinstance(param, Program) else param

        def show(atoms: Sequence[Atom], typed: bool = False) -> str:
            return ", ".join(
                (str(x.value) if not x.type.shape else f"<{x.type}>")
                if isinstance(x, Constant)
                else names.setdefault(x, f"v{len(names)}") + f": {x.type}" * typed
                for x in atoms
            )

        lines = [f"({show(self.inputs, typed=True)}):"]
        for op in self.ops:
            params = "".join(f", {name}={shown(value)}" for name, value in op.params.items()).replace("\n", "\n  ")
            lines.append(f"  {show(op.outputs, typed=True)} = {op.primitive}({show(op.inputs)}{params})")
        return "\n".join([*lines, f"  return {show(self.outputs)}"])


def programs_in(params: Params) -> list[Program]:
    return [param for param in params.values() if isinstance(param, Program)]


def with_inner_programs(op: Op, change: Callable[[Program], Program]) -> Op:
    """The operation with each program that it holds changed, or itself if they all stay the same."""
    inner = {name: change(param) for name, param in op.params.items() if isinstance(param, Program)}
    return op if all(p is op.params[name] for name, p in inner.items()) else replace(op, params={**op.params, **inner})
