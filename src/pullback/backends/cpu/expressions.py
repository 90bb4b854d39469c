"""Emits assignments: unrolls their axes, and evaluates their expressions with constants folded.

Folding here sees single elements, so the zeros of a unit vector or a padded slice remove the work on them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from pullback.backends.cpu import maths
from pullback.backends.cpu.addressing import Memory, Position, position_of
from pullback.backends.cpu.arithmetic import float_divmod, instructions_for
from pullback.backends.cpu.builder import Register
from pullback.backends.cpu.formats import register_kind
from pullback.backends.cpu.maths import libm
from pullback.backends.cpu.maths.floats import replace_rare
from pullback.backends.cpu.speculation import KEEPS_NAN, Suspects
from pullback.compiler.ir import Access, Assign, Axis, Buffer, Expr, Failure, Index, MultiplyAdd, primitive_of
from pullback.compiler.loops.vectorise import step
from pullback.core.types import FLOAT64, INDEX, DType, is_float
from pullback.primitives.borrowed import Borrowed

_DIVISIONS = ("floor_divide", "remainder")
_INLINED_CALLS = 16  # per function; past this, maths functions are called, to bound the compile time


def _only_term(index: Index) -> Expr | None:
    """The expression that the index merely stands for, if it does."""
    term = index.terms[0][0] if index.terms else None
    return term if isinstance(term, Expr) and index == Index(0, ((term, 1),)) else None


class Evaluator:
    def __init__(self, memory: Memory, fail: Callable[[Register, Failure, Register], None]) -> None:
        """`fail(condition, failure, value)` emits code that stops the program if the condition holds."""
        self.memory, self.f, self._fail = memory, memory.f, fail
        self.positions: dict[Axis, Position] = {}
        self.looping = False
        self.fresh: Register | None = None  # in an overlapping vector, the slots that have not run before
        self.guarded: set[Buffer] = set()  # the buffers that only those slots may change
        self.suspects: Suspects | None = None  # if set, guarded products lose their guards
        self._values: dict[Expr, Register] = {}
        self._runs: dict[Access, Axis] = {}  # the loads that an unrolled axis takes through neighbouring elements
        self._inlined = 0

    def assign(self, statement: Assign) -> None:
        buffer = statement.target.buffer
        summed = [axis not in statement.result_axes for axis in statement.axes]
        unrolled = [axis for axis in statement.axes if axis.length > 1 and self.memory.width > 1]
        self._runs = {
            load: axis for axis in unrolled for load in statement.loads if step(load, [axis]) == 1 == load.buffer.width
        }
        rereads = statement.combine or statement.rereads
        stores: list[tuple[Position, Register]] = []
        for point in itertools.product(*(range(axis.length) for axis in statement.axes)):
            self.positions.update(zip(statement.axes, map(Position, point), strict=True))
            self._values.clear()
            at = self.address(statement.target)
            combine = None if statement.starts and not any(itertools.compress(point, summed)) else statement.combine
            if statement.combine and at.uniform and self.memory.width > 1:
                value = self._across_slots(statement.combine, self._evaluate(statement.value), buffer.dtype)
                if combine:
                    value = self._apply(combine, [self.memory.load(buffer, at), value], buffer.dtype, buffer.dtype)
            elif combine:
                old = Expr("load", (), buffer.dtype, statement.target)
                summing = combine == "add" and is_float(buffer.dtype)
                value = self._evaluate(Expr("add_terms" if summing else combine, (old, statement.value), buffer.dtype))
            else:
                value = self._evaluate(statement.value)
            if self.fresh and buffer in self.guarded:
                value = self.f.select(self.fresh, value, self.memory.load(buffer, at))
            if at.step > 1 and not (rereads or at.scattered or any(summed)):
                stores.append((at, value))
            else:
                self.memory.store(buffer, at, value)
        self.memory.store_all(buffer, stores)

    def evaluate(self, expr: Expr) -> Register:
        self._values.clear()
        return self._evaluate(expr)

    def evaluate_from(self, known: Mapping[Expr, Register], exprs: Iterable[Expr]) -> list[Register]:
        self._values = dict(known)
        return list(map(self._evaluate, exprs))

    def pointer(self, access: Access) -> Register:
        self._values.clear()
        return self.memory.pointer(access.buffer, self.address(access))

    def address(self, access: Access) -> Position:
        buffer, total = access.buffer, Position(step=int(access.buffer.width > 1))
        for index, stride in zip(access.indices, buffer.strides, strict=True):
            if stride:
                total.add(self._position(index), stride * buffer.width)
        return total

    def _position(self, index: Index) -> Position:
        total = Position(index.constant)
        for term, n in index.terms:
            total.add(self.positions[term] if isinstance(term, Axis) else position_of(self._evaluate(term)), n)
        return total

    def _digit(self, expr: Expr) -> Position | None:
        """A quotient or remainder that needs no division, since only the constant of an index leaves anything over."""
        if expr.op not in _DIVISIONS or expr.dtype != INDEX or expr.args[1].op != "constant":
            return None
        dividend, divisor = expr.args[0], int(expr.args[1].detail)
        if dividend.op == "index" and (inner := _only_term(dividend.detail)):
            dividend = inner
        at = self._position(dividend.detail) if dividend.op == "index" else self._digit(dividend)
        if at is None or divisor <= 0 or at.step or any(n % divisor for _, n in at.terms):
            return None
        if expr.op == "remainder":
            return Position(at.constant % divisor)
        return Position(at.constant // divisor, 0, [(value, n // divisor) for value, n in at.terms])

    def _evaluate(self, expr: Expr) -> Register:
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Register:
        op, dtype = expr.op, expr.dtype
        if op == "load":
            buffer, at = expr.detail.buffer, self.address(expr.detail)
            if not expr.detail.bounds:
                if axis := self._runs.get(expr.detail):
                    first = Position(at.constant - self.positions[axis].constant, at.step, at.terms)
                    self.memory.preload(buffer, first, axis.length)
                return self.memory.load(buffer, at)
            return self.memory.load_within(buffer, at, [(self._position(index), n) for index, n in expr.detail.bounds])
        if op == "constant":
            return self.f.constant(register_kind(dtype), expr.detail)
        if op == "index":
            return self.memory.value(self._position(expr.detail))
        if op in _DIVISIONS and (digit := self._digit(expr)):
            return self.memory.value(digit)
        if (fused := expr.as_multiply_add()) and (result := self._fused(fused, op)):
            return result
        args = [self._evaluate(arg) for arg in expr.args]
        if op == "require":
            return self._require(args[0], args[1], expr.detail, dtype)
        if op == "where":
            return self.f.select(*args)
        if op == "seldom":
            return replace_rare(args[0], [self.f.splat(args[2], max(x.width for x in args))], lambda: [args[1]])[0]
        return self._apply(op, args, expr.args[0].dtype, dtype)

    def _fused(self, fused: MultiplyAdd, op: str) -> Register | None:
        z, x, y = map(self._evaluate, (fused.z, fused.x, fused.y))
        if 1 in (x.number, y.number) or (None not in (x.number, y.number) and 0 in (x.number, y.number)):
            return None  # the product is exact, and will fold
        if z.number == 0 and op == "add_terms":
            return None
        result = self.f.intrinsic("fmuladd", -x if fused.negated == "x" else x, y, -z if fused.negated == "z" else z)
        return self._followed((x, y, z), result)

    def _followed(self, args: Sequence[Register], result: Register, unguarded: bool = False) -> Register:
        if self.suspects:
            self.suspects.follow(args, result, unguarded)
        return result

    def _apply(self, op: str, args: Sequence[Register], source: DType, dtype: DType) -> Register:
        numbers, formats, primitive = [arg.number for arg in args], self.memory.formats, primitive_of(op)
        approximate = primitive.libm and not instructions_for(op, FLOAT64)  # NumPy's last bits may not be ours
        if None not in numbers and not approximate and op != "bitwise_or":
            operands = [(source if is_float(source) else INDEX).type(n).astype(source) for n in numbers]
            result = primitive.eagerly(operands, {"dtype": dtype} if op == "convert" else {})
            return self.f.constant(register_kind(dtype), result)
        if op == "convert":
            return formats.convert(args[0], source, dtype)
        if op in ("scale", "multiply", "add_terms"):
            for number, other in zip(numbers, reversed(args), strict=True):
                if number == (0 if op == "add_terms" else 1):
                    return other
                if op == "scale" and number == 0:
                    return self.f.constant(other.kind, 0)
                if op == "scale" and number is not None and number - number == 0:
                    op = "multiply"
        if operation := instructions_for(op, source):
            unguarded = op == "scale" and self.suspects is not None
            result = formats.rounded(self.f.binary("fmul contract", *args) if unguarded else operation(*args), dtype)
            return self._followed(args, result, unguarded) if op in KEEPS_NAN else result
        if op in _DIVISIONS:
            return formats.rounded(float_divmod(args[0], args[1], self._maths("fmod", args))[op == "remainder"], dtype)
        if isinstance(primitive, Borrowed):
            return libm.from_scipy(primitive, args)
        assert primitive.libm, f"{op} needs a name in libm, an `expand` or instructions"
        return formats.rounded(self._maths(primitive.libm, args), dtype)

    def _maths(self, name: str, args: Sequence[Register]) -> Register:
        self._inlined += self.looping
        return maths.apply(name, *args, inline=self.looping and self._inlined <= _INLINED_CALLS)

    def _require(self, value: Register, holds: Register, failure: Failure, dtype: DType) -> Register:
        f = self.f
        if holds.number:
            return value
        refused = ~holds & self.fresh if self.fresh and holds.width > 1 else ~holds
        refused = self.memory.among_active(refused) if refused.width > 1 else refused
        self._fail(refused, failure, self.memory.formats.convert(value, dtype, INDEX))
        return f.select(holds, value, 0) if self.fresh or holds.number is not None else value

    def _across_slots(self, combine: str, vector: Register, dtype: DType) -> Register:
        f = self.f
        vector = f.splat(vector, self.memory.width)
        while vector.width > 1:
            half = vector.width // 2
            parts = [f.shuffle(vector, range(start, start + half)) for start in (0, half)]
            vector = self._apply(combine, parts, dtype, dtype)
        return vector
