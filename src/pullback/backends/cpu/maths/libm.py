"""Calls the C library or SciPy one slot at a time, for the functions and arguments that have no vector kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.backends.cpu.builder import Register
from pullback.backends.cpu.maths.floats import call_helper
from pullback.primitives.borrowed import Borrowed


def _slot_by_slot(call: Callable[[Sequence[Register]], Register], operands: Sequence[Register]) -> Register:
    """A loop, so that the code does not grow with the width."""
    function, kind, width = operands[0].function, operands[0].kind, operands[0].width
    if width == 1:
        return call(operands)
    buffers = [function.alloca(kind, width) for _ in operands]
    for buffer, operand in zip(buffers, operands, strict=True):
        function.store(buffer, operand)
    with function.loop(function.constant("i64", 0), width) as slot:
        pointers = [function.offset(buffer, kind, slot) for buffer in buffers]
        function.store(pointers[0], call([function.load(pointer, kind) for pointer in pointers]))
    return function.load(buffers[0], kind, width)


def each_slot(name: str, *operands: Register) -> Register:
    """Nothing reads errno, so the calls count as pure."""
    function, kind = operands[0].function, operands[0].kind
    symbol = name + "f" if kind == "float" else name
    return _slot_by_slot(lambda numbers: function.call(symbol, kind, 1, numbers, pure=True), operands)


def from_scipy(primitive: Borrowed, operands: Sequence[Register]) -> Register:
    """On x86-64 and AArch64, C passes and returns a complex number as it does two doubles."""

    def call(numbers: Sequence[Register]) -> Register:
        f, takes, symbol = numbers[0].function, primitive.takes, primitive.symbol
        args = list(numbers)
        if takes[0] == "n":
            args[0] = f.call("llvm.fptosi.sat.i64.f64", "i64", 1, args[:1], pure=True)
        if results := [f.alloca("double") for _ in range(takes.count("o"))]:
            f.call(symbol, "void", 1, args + results)
            return f.load(results[primitive.kept], "double")
        args.append(f.constant("i32", 0))  # Cython's flag for overridden methods, which a function ignores
        if takes == "z":
            pair = f.call(symbol, "{ double, double }", 1, args, pure=True)
            return f.pure("double", 1, f"extractvalue {pair}, {primitive.kept}")
        return f.call(symbol, "double", 1, args, pure=True)

    values = operands[0].function.unify(*operands)
    return call_helper(f"scipy.{primitive.name}", lambda *xs: _slot_by_slot(call, xs), values, "noinline")
