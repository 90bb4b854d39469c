"""Writes assignments as C++, with one constant for each expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pullback.backends.cuda.schedule import ATOMIC
from pullback.compiler.ir import Access, Assign, Axis, Buffer, Expr, Failure, Index, primitive_of
from pullback.core.errors import error
from pullback.core.types import BOOL, FLOAT32, FLOAT64, INDEX, DType, accumulator, is_float
from pullback.primitives.borrowed import Borrowed
from pullback.primitives.threefry import encrypt

NARROW = 2**30  # below this, an address or a position plus a stride fits 32 bits

_OPERATORS = {"add": "+", "bitwise_or": "|", "bitwise_xor": "^", "left_shift": "<<", "right_shift": ">>"}


class Variable(NamedTuple):
    """What an axis stands for, which is less than `limit`."""

    text: str
    limit: float


class Address(NamedTuple):
    """Element `n` of a buffer is `name[n * step]`."""

    name: str
    step: int = 1


def counter_type(limit: float) -> str:
    return "int" if limit < NARROW else "int64"


def literal(number: Any, dtype: DType) -> str:
    if not is_float(dtype):
        return f"{dtype}({int(number) % 2**64}ull)" if not -NARROW < int(number) < NARROW else f"{dtype}({int(number)})"
    if not np.isfinite(float(number)):
        return f"{dtype}(from_bits<float>({np.float32(number).view(np.uint32):#x}u))"
    return f"{dtype}({float(number)!r}{'' if dtype == FLOAT64 else 'f'})"


def _widened(value: str, dtype: DType) -> str:
    return value if accumulator(dtype) == dtype else f"float({value})"


def apply(op: str, args: Sequence[str], source: DType, dtype: DType) -> str:
    args = [_widened(x, source) for x in args]
    if op != "convert":
        primitive = primitive_of(op)  # one that takes integers too is a template in the prelude
        if isinstance(primitive, Borrowed):
            cause = f"scipy.special.{primitive.routine} runs only on the CPU, since its values come from SciPy"
            raise error(NotImplementedError, cause, "Compute this part on the CPU.")
        name = primitive.libm + "f" * (source != FLOAT64) if primitive.libm and primitive.kinds == "f" else f"op::{op}"
        value = f"{name}({', '.join(args)})"
        return value if accumulator(dtype) == dtype else f"{dtype}({value})"
    if is_float(source) and dtype.kind in "iu":
        return f"op::truncated<{dtype}>({args[0]})"
    return f"{args[0]} != 0" if dtype == BOOL else f"{dtype}({_widened(args[0], dtype)})"


class Code:
    """The lines of one kernel."""

    def __init__(
        self, locate: Callable[[Buffer], Address], receive: Callable[[Axis], Variable], failures: list[Failure]
    ) -> None:
        """`receive` is asked for an axis that nothing here binds."""
        self.lines: list[str] = []
        self.variables: dict[Axis, Variable] = {}
        self.packed: dict[Access, str] = {}  # elements that stand in a pack
        self.scale = "op::scale"  # the function for a guarded product
        self._locate, self._receive, self._failures = locate, receive, failures
        self._values: dict[Expr, str] = {}
        self._numbers, self._depth = itertools.count(), 1

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, opening: str = "", closing: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + closing)

    @contextmanager
    def loop(self, extent: int | str, start: str = "0", stride: str = "1", pragma: str = "") -> Iterator[Variable]:
        i, limit = self.name("i"), extent if isinstance(extent, int) else math.inf
        if pragma:
            self.line(f"#pragma {pragma}")
        with self.braces(f"for ({counter_type(limit)} {i} = {start}; {i} < {extent}; {i} += {stride})"):
            yield Variable(i, limit)

    @contextmanager
    def rounds(self, rounds: int, extent: int, start: str, stride: str) -> Iterator[Variable]:
        """As `loop`, unrolled, where none makes more than so many `rounds`."""
        with self.loop(rounds, pragma="unroll") as round:
            i = self.let("int", f"{start} + {round.text} * {stride}")
            with self.braces(f"if ({i} < {extent})"):
                yield Variable(i, extent)

    @contextmanager
    def unrolled(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in axes:
                self.variables[axis] = loops.enter_context(self.loop(axis.length, pragma="unroll"))
            yield

    def let(self, type: object, value: str) -> str:
        name = self.name("v")
        self.line(f"const {type} {name} = {value};")
        return name

    def variable(self, axis: Axis) -> Variable:
        if axis not in self.variables:
            self.variables[axis] = self._receive(axis)
        return self.variables[axis]

    def index(self, index: Index) -> str:
        """In 32 bits if no sum on the way can overflow them."""
        terms = [
            (self.variable(term) if isinstance(term, Axis) else Variable(self._value(term), math.inf), n)
            for term, n in index.terms
        ]
        suffix = "" if abs(index.constant) + sum(abs(n) * x.limit for x, n in terms) < NARROW else "ll"
        parts = [x.text if n == 1 and not suffix else f"{n}{suffix} * {x.text}" for x, n in terms if x.limit > 1]
        return " + ".join(parts + [f"{index.constant}{suffix}"] * (index.constant != 0 or not parts))

    def element(self, access: Access) -> str:
        if access in self.packed:
            return self.packed[access]
        name, step = self._locate(access.buffer)
        return f"{name}[{self.index(Index().plus(access.flat, step))}]"

    def evaluate(self, expr: Expr) -> str:
        self._values.clear()
        return self._value(expr)

    def assign(self, statement: Assign) -> None:
        dtype, combine = statement.target.buffer.dtype, statement.combine
        with self.unrolled(statement.axes):
            self._values.clear()
            target = self.element(statement.target)
            if not combine or combine.startswith(ATOMIC):
                value = self._value(statement.value)
            else:
                old = Expr("load", (), dtype, statement.target)
                self._values[old] = target
                value = self._compute(Expr(combine, (old, statement.value), dtype))
            if statement.starts:
                summed = [self.variables[a].text for a in statement.axes if a not in statement.result_axes]
                value = f"{' || '.join(summed) or 'false'} ? {value} : {self._value(statement.value)}"
            if statement.target.buffer.size:  # or else an index has just been refused
                atomic = combine and combine.startswith(ATOMIC) and (combine.removeprefix(ATOMIC) or "add")
                self.line(f"{atomic}_atomically(&{target}, {value});" if atomic else f"{target} = {value};")

    def _value(self, expr: Expr) -> str:
        if expr.op == "constant":
            return literal(expr.detail, expr.dtype)
        if expr not in self._values:
            self._values[expr] = self.let(expr.dtype, self._compute(expr))
        return self._values[expr]

    def _compute(self, expr: Expr) -> str:
        if expr.op == "index":
            return self.index(expr.detail)
        if expr.op == "load":
            element, zero = self.element(expr.detail), literal(0, expr.dtype)
            tests = [f"uint64({self.index(index)}) < {n}" for index, n in expr.detail.bounds]
            if not expr.detail.buffer.size:
                return zero
            return f"{' && '.join(tests)} ? {element} : {zero}" if tests else element
        if expr.op == "require":
            value, holds = map(self._value, expr.args)
            self._failures.append(expr.detail)
            self.line(f"if (!{holds}) fail(status, {len(self._failures)}, {INDEX}({value}));")
            return f"{holds} ? {value} : 0"
        if expr.op in ("where", "seldom"):
            return "{} ? {} : {}".format(*map(self._value, expr.args))
        if expr.op == "scale" and expr.dtype in (FLOAT32, FLOAT64):
            return "{}({}, {})".format(self.scale, *map(self._value, expr.args))
        if expr.op == "threefry":
            words = {op: lambda a, b, sign=sign: self.let("auto", f"{a} {sign} {b}") for op, sign in _OPERATORS.items()}
            key, counter = map(self._value, expr.args)
            return str(encrypt(SimpleNamespace(**words), lambda x, dtype: f"{dtype}({x})", key, counter))
        if fused := expr.as_multiply_add():
            x, y, z = map(self._value, (fused.x, fused.y, fused.z))
            x, z = f"-{x}" if fused.negated == "x" else x, f"-{z}" if fused.negated == "z" else z
            return f"fma{'f' * (expr.dtype == FLOAT32)}({x}, {y}, {z})"
        return apply(expr.op, list(map(self._value, expr.args)), expr.args[0].dtype, expr.dtype)
