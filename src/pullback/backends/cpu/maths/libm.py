"""Calls the C library one lane at a time, for the functions and arguments that have no vector kernel."""

from __future__ import annotations

from pullback.backends.cpu.builder import Value


def each_lane(name: str, *operands: Value) -> Value:
    """A loop, so that the code does not grow with the lane count. Nothing reads errno, so the calls count as pure."""
    function, kind, lanes = operands[0].function, operands[0].kind, operands[0].lanes
    symbol = name + "f" if kind == "float" else name
    if lanes == 1:
        return function.call(symbol, kind, 1, operands, pure=True)
    buffers = [function.alloca(kind, lanes) for _ in operands]
    for buffer, operand in zip(buffers, operands, strict=True):
        function.store(buffer, operand)
    with function.loop(function.constant("i64", 0), lanes) as lane:
        slots = [function.offset(buffer, kind, lane) for buffer in buffers]
        function.store(slots[0], each_lane(name, *(function.load(slot, kind) for slot in slots)))
    return function.load(buffers[0], kind, lanes)
