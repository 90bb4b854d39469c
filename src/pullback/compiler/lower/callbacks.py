"""Lowers the calls of Python."""

from __future__ import annotations

from pullback.compiler.ir import Access, Buffer, Callback, Index
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.tensors import Tensor, Writer, stored
from pullback.core.program import Op
from pullback.core.types import INDEX
from pullback.transforms.callbacks import callback, effect

_PRICE = 5_000  # in simple operations
_TURN = Buffer((), INDEX)  # every call counts as writing to this one cell, so no pass can change their order


def _copied(writer: Writer, x: Tensor) -> list[Buffer]:
    if x.length is None:
        return [writer.materialise(x)]
    stack = writer.copy(x).buffer
    assert stack
    return [writer.materialise(x.length), stack]


@lowers(callback, effect)
def _call_python(writer: Writer, op: Op, *args: Tensor) -> list[Tensor]:
    """Python sees only copies, so the values around it can stay in registers."""
    operands = [buffer for x in args for buffer in _copied(writer, x)]
    results = [Buffer(y.type.shape, y.type.dtype) for y in op.outputs]
    pointers = [Access(b, (Index(),) * len(b.shape)) for b in (*operands, *results, _TURN)]
    call = Callback("python", pointers, _PRICE, op.params["function"], len(operands), place=writer.place)
    writer.statements.append(call)
    return list(map(stored, results))
