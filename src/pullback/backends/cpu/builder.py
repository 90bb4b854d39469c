"""Writes LLVM IR as text, which is several times quicker than building llvmlite's object tree.

A `Register` is a scalar (`width == 1`) or a vector. Operations accept any mix of the two, and Python
numbers, and splat what they must. Pure instructions are numbered, so asking twice emits once.
"""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

_FLOAT_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 10000}'


class Register:
    """An SSA value or a constant, scalar or vector. The operators read integers as signed and never fuse roundings."""

    __slots__ = ("function", "kind", "number", "ref", "type", "width")

    def __init__(self, function: Function, kind: str, width: int, ref: str, number: float | None = None) -> None:
        self.function = function
        self.kind = kind  # the LLVM type of one slot: "i1", "i64", "float", "ptr", ...
        self.width = width
        self.ref = ref
        self.number = number  # of a constant, the value in every slot
        self.type = type_name(kind, width)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOAT_SUFFIXES

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def _arithmetic(self, name: str, a: Operand, b: Operand) -> Register:
        return self.function.binary("f" + name if self.is_float else name, a, b)

    def _compare(self, name: str, other: Operand) -> Register:
        return self.function.compare(("o" if self.is_float else "s") + name, self, other)

    def __add__(self, other: Operand) -> Register:
        return self._arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Register:
        return self._arithmetic("mul", self, other)

    def __truediv__(self, other: Operand) -> Register:
        return self.function.binary("fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Register:
        return self.function.binary("fdiv", other, self)

    def __neg__(self) -> Register:
        return self.function.pure(self.kind, self.width, f"fneg {self}") if self.is_float else 0 - self

    def __and__(self, other: Operand) -> Register:
        return self.function.binary("and", self, other)

    def __or__(self, other: Operand) -> Register:
        return self.function.binary("or", self, other)

    def __xor__(self, other: Operand) -> Register:
        return self.function.binary("xor", self, other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.function.binary("shl", self, other)

    def __rshift__(self, other: Operand) -> Register:
        return self.function.binary("ashr", self, other)

    def __lt__(self, other: Operand) -> Register:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Register:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Register:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Register:
        return self._compare("ge", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Operand) -> Register:
        return self.function.compare("oeq" if self.is_float else "eq", self, other)

    def differs(self, other: Operand) -> Register:
        return self.function.compare("une" if self.is_float else "ne", self, other)


Operand = Register | float


def type_name(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


def type_suffix(kind: str, width: int) -> str:
    """The type as the names of overloaded intrinsics spell it."""
    return ("" if width == 1 else f"v{width}") + _FLOAT_SUFFIXES.get(kind, kind)


class Module:
    """Declarations, constants and functions by symbol, in the order they were added."""

    def __init__(self) -> None:
        self.symbols: dict[str, str] = {}
        self.exported: dict[str, str] = {}  # for the symbols that other units may use, their declarations

    def __str__(self) -> str:
        return "\n".join(self.symbols.values()) + "\n"

    def units(self, lines: int, most: int = 1 << 30) -> list[str]:
        """Modules to be compiled apart and linked, of about so many lines, or longer if there would be over `most`.

        Each has its own copy of what is private.
        """
        lines = max(lines, sum(text.count("\n") for text in self.symbols.values()) // most)
        groups: list[list[str]] = []
        room = 0
        for symbol in self.exported:
            if room <= 0:
                groups.append([])
                room = lines
            groups[-1].append(symbol)
            room -= sum(text.count("\n") for text in self._closure([symbol]))
        return ["\n".join(self._closure(group)) + "\n" for group in groups]

    def _closure(self, roots: Sequence[str]) -> list[str]:
        texts, pending = {symbol: self.symbols[symbol] for symbol in roots}, list(roots)
        while pending:
            for symbol in re.findall(r"@([\w.]+)", texts[pending.pop()]):
                if symbol not in texts:
                    texts[symbol] = self.exported.get(symbol) or self.symbols[symbol]
                    pending.append(symbol)
        return list(texts.values())


class _Loop(NamedTuple):
    first_name: int  # the number of the first register inside it
    entrance: int  # a line just before it, to which instructions can be added
    hoisted: dict[str, Register]


class Function:
    """One function being written. Instructions go to the end of the current block."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.block = "entry"
        self._parameters: list[str] = []
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._numbered: dict[str, Register] = {}
        self._names = 0
        self._loops: list[_Loop] = []

    def name(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def parameter(self, kind: str, width: int = 1, attributes: str = "") -> Register:
        value = Register(self, kind, width, self.name())
        self._parameters.append(f"{value.type} {attributes} {value.ref}")
        return value

    def define(self, symbol: str, result: str, attributes: str = "", linkage: str = "internal") -> None:
        """Adds the finished function to the module."""
        signature = f"{result} @{symbol}({', '.join(self._parameters)}) nounwind"
        # Tuning for one model of processor adds a second scheduling pass, which takes long and gains nothing.
        head = f'define {linkage} {signature} {attributes} "tune-cpu"="generic" {{'
        self.module.symbols[symbol] = "\n".join([head, "entry:", *self._allocas, *self._lines, "}"])
        if not linkage:
            self.module.exported[symbol] = f"declare {signature}"

    def define_shared(self, prefix: str, attributes: str = "noinline", linkage: str = "") -> str:
        """Adds a function without a result under a name made from its text, so that equal ones compile once."""
        text = "\n".join([*self._parameters, *self._allocas, *self._lines])
        symbol = f"{prefix}.{hashlib.sha256(text.encode()).hexdigest()[:24]}"
        self.define(symbol, "void", attributes, linkage)
        return symbol

    def mark(self) -> int:
        """Names the next instruction, for `erase`."""
        return len(self._lines)

    def erase(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._lines[mark] = ""

    def constant(self, kind: str, number: float, width: int = 1) -> Register:
        if kind == "i64" and type(number) is int and abs(number) < 1 << 63:  # most are: the parts of addresses
            text = str(number)
        elif kind in _FLOAT_SUFFIXES:
            with np.errstate(over="ignore"):
                number = float(np.float32(number)) if kind == "float" else float(number)
            text = "0x" + struct.pack(">d", number).hex()
        else:
            half = 1 << (int(kind[1:]) - 1)
            number = int(number) & 1 if kind == "i1" else (int(number) + half) % (2 * half) - half
            text = str(number)
        return Register(self, kind, width, text if width == 1 else f"splat ({kind} {text})", number)

    def effect(self, text: str) -> None:
        """Emits an instruction that has no result."""
        self._lines.append("  " + text)

    def impure(self, kind: str, width: int, text: str) -> Register:
        """Emits an instruction that touches memory or has effects, so is never shared."""
        value = Register(self, kind, width, self.name())
        self._lines.append(f"  {value.ref} = {text}")
        return value

    def pure(self, kind: str, width: int, text: str) -> Register:
        if text not in self._numbered:
            self._numbered[text] = self.impure(kind, width, text)
        return self._numbered[text]

    def is_invariant(self, value: Register) -> bool:
        """Whether there is a loop around this point, and the value was computed before the innermost one."""
        return bool(self._loops) and value.ref[0] == "%" and int(value.ref[2:]) < self._loops[-1].first_name

    @contextmanager
    def before_loop(self) -> Iterator[None]:
        """Puts pure instructions on invariant values just before the innermost loop."""
        loop, inside = self._loops[-1], (self._lines, self._numbered)
        self._lines, self._numbered = [], loop.hoisted
        yield
        hoisted, (self._lines, self._numbered) = self._lines, inside
        self._lines[loop.entrance] += "".join(f"\n{line}" for line in hoisted)

    def opaque(self, value: Register) -> Register:
        """The same integer, at no cost, but LLVM's passes do not see how it was computed."""
        return self.call(f"llvm.expect.{value.kind}", value.kind, 1, [value, self.constant(value.kind, 0)], pure=True)

    def splat(self, value: Register, width: int) -> Register:
        if value.width == width:
            return value
        if value.number is not None:
            return self.constant(value.kind, value.number, width)
        first = self.insert(Register(self, value.kind, width, "poison"), value, 0)
        text = f"shufflevector {first}, {first.type} poison, <{width} x i32> zeroinitializer"
        return self.pure(value.kind, width, text)

    def unify(self, *operands: Operand, width: int = 1) -> list[Register]:
        """The operands as values of one width; numbers take the kind of the first value."""
        values = [x for x in operands if isinstance(x, Register)]
        width = max(width, *[x.width for x in values])
        kind = values[0].kind
        return [self.splat(x, width) if isinstance(x, Register) else self.constant(kind, x, width) for x in operands]

    def binary(self, opcode: str, a: Operand, b: Operand) -> Register:
        x, y = self.unify(a, b)
        return self.pure(x.kind, x.width, f"{opcode} {x}, {y.ref}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> Register:
        x, y = self.unify(a, b)
        return self.pure("i1", x.width, f"{'fcmp' if x.is_float else 'icmp'} {predicate} {x}, {y.ref}")

    def select(self, condition: Register, a: Operand, b: Operand) -> Register:
        """At least one of `a` and `b` is a value."""
        x, y = self.unify(a, b, width=condition.width)
        if condition.number is not None:
            return x if condition.number else y
        return self.pure(x.kind, x.width, f"select {condition}, {x}, {y}")

    def cast(self, opcode: str, value: Register, kind: str) -> Register:
        return self.pure(kind, value.width, f"{opcode} {value} to {type_name(kind, value.width)}")

    def extract(self, vector: Register, slot: int | Register) -> Register:
        if vector.width == 1:
            return vector
        position = slot if isinstance(slot, Register) else f"i32 {slot}"
        return self.pure(vector.kind, 1, f"extractelement {vector}, {position}")

    def insert(self, vector: Register, value: Register, slot: int) -> Register:
        return self.pure(vector.kind, vector.width, f"insertelement {vector}, {value}, i32 {slot}")

    def shuffle(self, vector: Register, slots: Sequence[int], second: Register | None = None) -> Register:
        """The vector of those slots, or the scalar if there is one. The slots of `second` come after the first's."""
        if len(slots) == 1:
            return self.extract(vector, slots[0])
        order, other = ", ".join(f"i32 {slot}" for slot in slots), second or f"{vector.type} poison"
        return self.pure(vector.kind, len(slots), f"shufflevector {vector}, {other}, <{len(slots)} x i32> <{order}>")

    def pack(self, values: Sequence[Register]) -> Register:
        """The vector of these scalars."""
        if len(values) == 1:
            return values[0]
        vector = Register(self, values[0].kind, len(values), "poison")
        for slot, value in enumerate(values):
            vector = self.insert(vector, value, slot)
        return vector

    def call(self, symbol: str, kind: str, width: int, arguments: Sequence[Register], pure: bool = False) -> Register:
        """Calls a function, declaring it unless the module has it already. `kind` may be "void"."""
        result = type_name(kind, width)
        if symbol not in self.module.symbols:
            attributes = "nounwind willreturn memory(none)" if pure else "nounwind"
            parameters = ", ".join(x.type for x in arguments)
            self.module.symbols[symbol] = f"declare {result} @{symbol}({parameters}) {attributes}"
        text = f"call {result} @{symbol}({', '.join(map(str, arguments))})"
        if kind == "void":
            self.effect(text)
            return Register(self, kind, 1, "")
        return (self.pure if pure else self.impure)(kind, width, text)

    def intrinsic(self, name: str, *operands: Operand) -> Register:
        """An LLVM intrinsic whose operands and result have one type: "fma", "fabs", "smin", ..."""
        values = self.unify(*operands)
        kind, width = values[0].kind, values[0].width
        return self.call(f"llvm.{name}.{type_suffix(kind, width)}", kind, width, values, pure=True)

    def any(self, mask: Register) -> Register:
        if mask.width == 1:
            return mask
        return self.call(f"llvm.vector.reduce.or.{type_suffix('i1', mask.width)}", "i1", 1, [mask], pure=True)

    def alloca(self, kind: str, count: int = 1, align: int = 8) -> Register:
        value = Register(self, "ptr", 1, self.name())
        self._allocas.append(f"  {value.ref} = alloca [{count} x {kind}], align {align}")
        return value

    def variable(self, initial: Register) -> Register:
        """The address of a scalar that holds the constant `initial` when the function starts."""
        pointer = self.alloca(initial.kind)
        self._allocas.append(f"  store {initial}, {pointer}")
        return pointer

    def offset(self, pointer: Register, kind: str, index: Register | int) -> Register:
        if isinstance(index, int):
            index = self.constant("i64", index)
        return pointer if index.number == 0 else self.pure("ptr", 1, f"getelementptr {kind}, {pointer}, {index}")

    def load(self, pointer: Register, kind: str, width: int = 1) -> Register:
        return self.impure(kind, width, f"load {type_name(kind, width)}, {pointer}, align 1")

    def store(self, pointer: Register, value: Register) -> None:
        self.effect(f"store {value}, {pointer}, align 1")

    def phi(self, *incoming: tuple[Register, str]) -> Register:
        first = incoming[0][0]
        edges = ", ".join(f"[{value.ref}, %{block}]" for value, block in incoming)
        return self.impure(first.kind, first.width, f"phi {first.type} {edges}")

    def start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self.block = block

    @contextmanager
    def region(self) -> Iterator[None]:
        """Code that may not run: what it computes is not shared with the code after it."""
        size = len(self._numbered)
        yield
        while len(self._numbered) > size:
            self._numbered.popitem()

    @contextmanager
    def when(self, condition: Register, rare: bool = False) -> Iterator[None]:
        """Runs the enclosed code if the scalar `condition` holds."""
        then, after = self.name("then"), self.name("after")
        self.effect(f"br {condition}, label %{then}, label %{after}{_RARELY * rare}")
        self.start(then)
        with self.region():
            yield
        self.effect(f"br label %{after}")
        self.start(after)

    def either(self, condition: Register, *sides: Callable[[], None], rare: bool = False) -> None:
        """Runs the code that the first of two functions emits if the scalar `condition` holds, else the second's."""
        labels, after = [self.name("then"), self.name("else")], self.name("after")
        self.effect(f"br {condition}, label %{labels[0]}, label %{labels[1]}{_RARELY * rare}")
        for label, side in zip(labels, sides, strict=True):
            self.start(label)
            with self.region():
                side()
            self.effect(f"br label %{after}")
        self.start(after)

    @contextmanager
    def loop(self, start: Register, stop: Register | int | Callable[[], Register], step: int = 1) -> Iterator[Register]:
        """Runs the enclosed code for each i64 in `range(start, stop, step)`, which must not be empty.

        If `stop` is a function, it emits the test for another round.
        """
        head, latch, after = self.name("loop"), self.name("latch"), self.name("after")
        following, before = Register(self, "i64", 1, self.name()), self.block
        self._loops.append(_Loop(self._names, self.mark(), {}))
        self._lines.append("")
        self.effect(f"br label %{head}")
        self.start(head)
        with self.region():
            counter = self.phi((start, before), (following, latch))
            yield counter
            self.effect(f"br label %{latch}")
            self.start(latch)
            self.effect(f"{following.ref} = add nsw {counter}, {step}")
            again = stop() if callable(stop) else following < stop
            self.effect(f"br {again}, label %{head}, label %{after}")
        self._loops.pop()
        self.start(after)
