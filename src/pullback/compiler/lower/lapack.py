"""Lowers the solves and factorisations to calls of LAPACK, one for each matrix of a batch.

LAPACK stores matrices column by column and overwrites them, so most operands are copied, transposed, and most
results are transposed views. Work arrays have the documented least length, plus room for blocks of `BLOCK` columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pullback.compiler.ir import Access, Axis, Buffer, Call, Expr, If, Index, Indices, Statement, constant, expression
from pullback.compiler.lower.operations import Rule, lowers
from pullback.compiler.lower.tensors import Tensor, Writer, domain, filled, stored
from pullback.core.errors import error
from pullback.core.primitive import ALWAYS, Primitive, Work
from pullback.core.program import Op
from pullback.core.types import BOOL, FLOAT32, FLOAT64, DType, Type
from pullback.primitives import linalg

INTEGER = np.dtype(np.int32)
BLOCK = 64
_MAX_INTEGER = 2**31 - 1
_MAX_ROOM = 2**28
_PREFIXES = {(1, FLOAT32): "s", (1, FLOAT64): "d", (2, FLOAT32): "c", (2, FLOAT64): "z"}  # by parts and their dtype


class Workspace(NamedTuple):
    """An array that the routine uses and leaves, the same for every matrix."""

    length: int
    dtype: DType


class Read(NamedTuple):
    """A batch that the routine only reads. It writes those that are passed bare."""

    buffer: Buffer


Argument = str | int | Workspace | Read | Buffer


def room_for_blocks(length: int) -> int:
    """Blocks only gain speed, so a very long matrix gets narrower ones, whose size an `INTEGER` can count."""
    return max(length, min(BLOCK * length, _MAX_ROOM))


def flipped(x: Tensor) -> Tensor:
    return x.view((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda at: (*at[:-2], at[-1], at[-2]))


def _lower_triangle(x: Tensor) -> Tensor:
    """Zeros above the diagonal, unless there are NaNs, which stand for a whole matrix that was not finite."""

    def element(at: Indices) -> Expr:
        entry = x.at(at)
        below, is_nan = expression("less_equal", at[-1].expr(), at[-2].expr()), expression("not_equal", entry, entry)
        return expression("where", expression("bitwise_or", below, is_nan), entry, constant(0, x.dtype))

    return Tensor(x.type, element, cost=3)


def _factorises(primitive: Primitive) -> Callable[[Rule], Rule]:
    """As `lowers`, but matrices without entries, which LAPACK refuses, never reach the rule."""

    def without_entries(type: Type) -> Tensor:  # only a complete basis has any of its own
        identity = Tensor(Type(type.shape, BOOL), lambda at: expression("equal", at[-1].expr(), at[-2].expr()), cost=1)
        return identity.converted(type.dtype) if type.size else filled(type.shape, 0, type.dtype)

    def guarded(rule: Rule, writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
        return rule(writer, op, a) if a.type.size else [without_entries(y.type) for y in op.outputs]

    return lambda rule: lowers(primitive)(partial(guarded, rule))


def is_lenient(op: Op) -> bool:
    return op.can_fail and bool(op.params.get("lenient"))


def require(writer: Writer, op: Op, holds: Expr, axes: list[Axis]) -> None:
    assert isinstance(op.primitive, linalg.OnMatrices)
    reason, place = op.primitive.failure, op.place
    assert reason
    writer.require(holds, axes, lambda _: linalg.refusal(reason, place))


def _refuse_overflow(op: Op, symbol: str, arguments: Sequence[Argument]) -> None:
    """That includes the work arrays whose length is no argument, as the routine computes positions in them."""
    largest = max(x.length if isinstance(x, Workspace) else x for x in arguments if isinstance(x, int | Workspace))
    if largest > _MAX_INTEGER:
        cause = (
            f"{op.primitive}: the matrix is too large for compiled code: LAPACK's {symbol} needs a dimension or "
            f"workspace of {largest:,} elements, which overflows its 32-bit integers"
        )
        remedy = "Use a smaller matrix, or ask for no vectors. np.linalg on NumPy arrays often has 64-bit integers."
        raise error(ValueError, cause, remedy, op.place)


def _pointer(argument: Argument, at: Indices) -> Access:
    if isinstance(argument, str | int):
        value = np.array(ord(argument), np.uint8) if isinstance(argument, str) else np.array(argument, INTEGER)
        return Access(Buffer((), value.dtype, "constant", value), ())
    if isinstance(argument, Workspace):
        return Access(Buffer((argument.length,), argument.dtype), (Index(),))
    buffer = argument.buffer if isinstance(argument, Read) else argument
    return Access(buffer, at + (Index(),) * (len(buffer.shape) - len(at)))


def blemishes(writer: Writer, a: Tensor) -> Tensor:
    """For each matrix of a batch, the sum of `x - x`, which is 0 just if every `x` is finite."""
    differences = Tensor(a.type, lambda at: Expr("subtract", (a.at(at),) * 2, a.dtype))
    return writer.reduce(differences, range(len(a.shape))[-2:], "add")


LAPACK = "lapack"  # the rule under this key is how a back end calls the routines


def _call(writer: Writer, op: Op, routine: str, *arguments: Argument, screened: bool = True, parts: int = 1) -> None:
    writer.rules[LAPACK](writer, op, routine, arguments, screened, parts)


@lowers(LAPACK)
def _call_each(writer: Writer, op: Op, routine: str, arguments: Sequence[Argument], screened: bool, parts: int) -> None:
    """Calls a routine for each matrix of the first batch among the arguments, and checks its last argument, `info`.

    If `screened`, a matrix that is not finite is skipped, and all that the routine would have written is NaN, as it
    is after a lenient operation's failure. A complex number has 2 `parts`.
    """
    batches = [x.buffer if isinstance(x, Read) else x for x in arguments if isinstance(x, Read | Buffer)]
    a, info = stored(batches[0]), Access(Buffer((), INTEGER), ())
    symbol, price = _PREFIXES[parts, a.dtype] + routine, 200 + a.shape[-1] * math.prod(a.shape[-2:])
    _refuse_overflow(op, symbol, arguments)
    flaws = blemishes(writer, a) if screened else None

    def spoiled(at: Indices) -> list[Statement]:
        with writer.block([]) as statements:
            for x in arguments:
                if isinstance(x, Buffer):
                    filling = filled(x.shape[len(at) :], math.nan if x.dtype == a.dtype else 1, x.dtype)
                    writer.write(x, filling, lambda rest: (*at, *rest))
        return statements

    with writer.for_each(a.shape[:-2]) as at:
        with writer.block([]) as call:
            call.append(Call(symbol, [*(_pointer(x, at) for x in arguments), info], price, place=writer.place))
            succeeded = expression("equal", info.load(), constant(0, INTEGER))
            if is_lenient(op):
                call.append(If(succeeded, [], spoiled(at)))
            elif op.can_fail:
                require(writer, op, succeeded, [])
        if flaws is None:
            writer.statements += call
        else:
            writer.statements.append(If(expression("equal", flaws.at(at), constant(0, a.dtype)), call, spoiled(at)))


def _shared(writer: Writer, x: Tensor) -> Read:
    return Read(x.buffer or writer.materialise(x))


@_factorises(linalg.lu)
def _lu(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    n, factors, pivots = a.shape[-1], writer.materialise(flipped(a)), Buffer(a.shape[:-1], linalg.PIVOT)
    _call(writer, op, "getrf", n, n, factors, n, pivots)
    return [stored(factors), stored(pivots)]


@lowers(linalg.lu_solve)
def _lu_solve(writer: Writer, op: Op, factors: Tensor, pivots: Tensor, b: Tensor) -> Sequence[Tensor]:
    axes, at = domain(pivots.shape)
    regular = Tensor(
        Type(pivots.shape, BOOL), lambda at: expression("not_equal", factors.at((*at, at[-1])), constant(0, b.dtype))
    )
    if not is_lenient(op):
        require(writer, op, regular.at(at), axes)
    if not b.type.size:
        return [b]
    (n, k), x, how = b.shape[-2:], writer.materialise(flipped(b)), "NT"[op.params["transposed"]]
    _call(writer, op, "getrs", how, n, k, _shared(writer, factors), n, _shared(writer, pivots), x, n, screened=False)
    solution, nan = flipped(stored(x)), constant(math.nan, b.dtype)
    if not is_lenient(op):
        return [solution]
    solved = writer.reduce(regular, [len(at) - 1], "minimum")
    return [writer.copy(Tensor(b.type, lambda at: expression("where", solved.at(at[:-2]), solution.at(at), nan)))]


@lowers(linalg.solve_lower)
def _solve_lower(writer: Writer, op: Op, a: Tensor, b: Tensor) -> Sequence[Tensor]:
    """Read by columns, the rows of a lower triangle are its transpose: an upper one."""
    if not b.type.size:
        return [b]
    (n, k), x = b.shape[-2:], writer.materialise(flipped(b))
    _call(writer, op, "trtrs", "U", "TN"[op.params["transposed"]], "N", n, k, _shared(writer, a), n, x, n)
    return [flipped(stored(x))]


@_factorises(linalg.cholesky)
def _cholesky(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    n, factor = a.shape[-1], writer.materialise(flipped(a))
    _call(writer, op, "potrf", "L", n, factor, n)
    return [writer.copy(_lower_triangle(flipped(stored(factor))))]


@_factorises(linalg.eigh)
def _eigh(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    n, vectors = a.shape[-1], op.params["vectors"]
    v, w = writer.materialise(flipped(a)), Buffer(a.shape[:-1], a.dtype)
    work, integers = Workspace(1 + (6 + BLOCK) * n + 2 * n * n * vectors, a.dtype), Workspace(3 + 5 * n, INTEGER)
    _call(writer, op, "syevd", "NV"[vectors], "L", n, v, n, w, work, work.length, integers, integers.length)
    return [stored(w), *[flipped(stored(v))] * 2 * vectors]


@_factorises(linalg.svd)
def _svd(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    *batch, m, n = a.shape
    k, job = min(m, n), {None: "N", "reduced": "S", "complete": "A"}[op.params["vectors"]]
    shapes = {"N": ((1, 1), (1, 1)), "S": ((k, m), (n, k)), "A": ((m, m), (n, n))}[job]
    s, u, vt = (Buffer((*batch, *shape), a.dtype) for shape in ((k,), *shapes))
    work = Workspace(4 * k * k * (job != "N") + 10 * k + room_for_blocks(m + n), a.dtype)
    results, integers = (s, u, u.shape[-1], vt, vt.shape[-1]), Workspace(8 * k, INTEGER)
    _call(writer, op, "gesdd", job, m, n, writer.materialise(flipped(a)), m, *results, work, work.length, integers)
    left, right = flipped(stored(u)), flipped(stored(vt))
    return [stored(s)] if job == "N" else [left, stored(s), right, left, right]


@_factorises(linalg.qr)
def _qr(writer: Writer, op: Op, a: Tensor) -> Sequence[Tensor]:
    *batch, m, n = a.shape
    k, width = min(m, n), op.outputs[0].type.shape[-1]
    packed, scales = writer.materialise(flipped(a)), Buffer((*batch, k), a.dtype)
    work = Workspace(room_for_blocks(max(n, width)), a.dtype)
    _call(writer, op, "geqrf", m, n, packed, m, scales, work, work.length)
    q = writer.materialise(filled((*batch, width, m), 0, a.dtype))
    writer.write(q, stored(packed).view((*batch, k, m), tuple))
    _call(writer, op, "orgqr", m, width, k, q, m, Read(scales), work, work.length)
    return [flipped(stored(q)), flipped(_lower_triangle(stored(packed).view((*batch, n, width), tuple)))]


class _ComplexCall(Primitive):
    """Runs the complex `routine` that computes the primitive `of`, and gives all its operands as it leaves them.

    The first operand is a batch of matrices with their parts interleaved. `layout` has the routine's arguments,
    and None for each operand.
    """

    work, fails_on, keeps_zeros, multiple, transformable = Work.FACTORISATION, ALWAYS, False, True, False

    def infer(self, *types: Type, **params: Any) -> list[Type]:
        return list(types)


complex_call = _ComplexCall("lapack")


@lowers(complex_call)
def _complex_call(writer: Writer, op: Op, *operands: Tensor) -> Sequence[Tensor]:
    buffers = [writer.materialise(x) for x in operands]
    remaining = iter(buffers)
    arguments = [next(remaining) if x is None else x for x in op.params["layout"]]
    _call(writer, replace(op, primitive=op.params["of"]), op.params["routine"], *arguments, parts=2)
    return list(map(stored, buffers))
