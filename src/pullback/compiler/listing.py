"""A routine as text for people: its loops, with the user's lines that each kernel came from, and its buffers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from pullback.compiler import ir
from pullback.compiler.ir import Access, Axis, Buffer, Expr, Index, Routine, Statement, walk
from pullback.compiler.loops.memory import is_kernel, plan_memory
from pullback.core.errors import Place
from pullback.core.types import Type

_INFIX = {"add": "+", "add_terms": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "equal": "=="}


def _lines_of(statement: Statement) -> str:
    """Such as "fit.py, lines 3, 4"."""
    assigns = [s for s in walk([statement]) if isinstance(s, ir.Assign)]
    details = (e.detail for s in assigns for e in s.expressions)
    places = {s.place for s in assigns} | {detail for detail in details if isinstance(detail, Place)}
    files: dict[str, list[int]] = {}
    for file, line in sorted(filter(None, places)):
        files.setdefault(os.path.basename(file), []).append(line)
    return "; ".join(f"{file}, line{'s' * (len(ns) > 1)} {', '.join(map(str, ns))}" for file, ns in files.items())


class Listing:
    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self._names: dict[Axis | Buffer, str] = {}
        self._counts: Counter[str] = Counter()
        for buffer in (*routine.inputs, *routine.outputs):
            self._name(buffer)
        self._functions = {callee: f"f{n}" for n, callee in enumerate(routine.with_callees()[-2::-1])}
        lines = list(self._block(routine.body, outermost=True))
        for callee, name in self._functions.items():
            lines.append(f"function {name}({', '.join(map(self._name, (*callee.inputs, *callee.outputs)))}):")
            lines += ["  " + line for line in self._block(callee.body, outermost=True)]
        self.kernels = "\n".join(lines)

    @property
    def buffers(self) -> str:
        plan, lines = plan_memory(self._routine.body), []
        for buffer, name in self._names.items():
            if isinstance(buffer, Buffer) and (buffer.role != "temporary" or buffer in plan.offsets):
                stacked = buffer.role == "stack"
                where = f" at {plan.offsets[buffer]}" if buffer in plan.offsets else " a trip" * stacked
                type = Type(buffer.shape[stacked:], buffer.dtype, stacked)
                lines.append(f"{name}: {type}, {buffer.bytes} bytes{where}")
        return "\n".join([*lines, f"intermediate values share {plan.arena_bytes} bytes"])

    def _fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def _name(self, x: Axis | Buffer) -> str:
        if x not in self._names:
            self._names[x] = self._fresh("i" if isinstance(x, Axis) else "t" if x.role == "temporary" else x.role)
        return self._names[x]

    def _index(self, index: Index) -> str:
        terms = [(self._name(x) if isinstance(x, Axis) else self._expr(x), n) for x, n in index.terms]
        parts = [x if n == 1 else f"{n}*{x}" for x, n in terms if x != "0"]
        return "+".join(parts + [str(index.constant)] * bool(index.constant or not parts)).replace("+-", "-")

    def _access(self, access: Access) -> str:
        kept = [index for d, index in enumerate(access.indices) if d not in access.buffer.dropped]
        subscript = f"[{', '.join(map(self._index, kept))}]" if kept else ""
        return self._name(access.buffer) + subscript + "?" * bool(access.bounds)

    def _expr(self, expr: Expr) -> str:
        if expr.op == "load":
            return self._access(expr.detail)
        if expr.op in ("index", "constant"):
            return self._index(expr.detail) if expr.op == "index" else str(expr.detail)
        args = list(map(self._expr, expr.args))
        if expr.op in _INFIX:
            return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
        return f"{expr.dtype if expr.op == 'convert' else expr.op}({', '.join(args)})"

    def _block(self, block: Sequence[Statement], outermost: bool = False) -> Iterator[str]:
        for statement in block:
            kernel = outermost and is_kernel(statement)
            if kernel:
                yield f"# {self._fresh('kernel ')}: {_lines_of(statement)}"
            yield self._heading(statement)
            for position, inner in enumerate(statement.blocks):
                yield from ["else:"] * position
                yield from ("  " + line for line in self._block(inner, outermost and not kernel))

    def _heading(self, s: Statement) -> str:
        if isinstance(s, ir.Assign):
            unrolled = "".join(f" for {self._name(axis)} < {axis.extent}" for axis in s.axes)
            return f"{self._access(s.target)} {s.combine or ''}= {self._expr(s.value)}{unrolled}"
        if isinstance(s, ir.For):
            name = self._fresh("i")
            self._names.update((axis, name if axis in s.axes else "0") for axis in (*s.axes, *s.zeroed))
            manner = [f"{s.slot.extent} lanes" if s.slot else "", "parallel" * s.parallel]
            manner.append(f"chunk {self._name(s.part[0])} of {s.part[1]}" if s.part else "")
            return ", ".join([f"for {name} < {s.extent}", *filter(None, manner)]) + ":"
        if isinstance(s, ir.Repeat):
            span = f"{self._expr(s.start)} to {self._expr(s.trips)}".removeprefix("0 to ")
            manner = [f"{s.width} lanes"] if s.width > 1 else ["backwards"] * s.reverse
            return ", ".join([f"repeat {self._name(s.counter)}", span, *manner]) + ":"
        if isinstance(s, ir.If):
            return f"if {self._expr(s.condition)}:"
        if isinstance(s, ir.Prefetch):
            return f"prefetch {self._access(s.element)}"
        if isinstance(s, ir.Grow):
            return f"grow {self._name(s.stack.buffer)} to {self._expr(s.entries)}"
        if isinstance(s, ir.Commit | ir.Segment):
            return "commit" if isinstance(s, ir.Commit) else "segment:"
        assert isinstance(s, ir.Call)
        name = self._functions[s.routine] if isinstance(s, ir.Invoke) else s.symbol
        return f"{name}({', '.join(map(self._access, s.pointers))})"
