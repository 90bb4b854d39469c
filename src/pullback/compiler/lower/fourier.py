"""Lowers `fourier_parts` for a CPU, to a routine that all transforms of one type call, as its code is long.

`fourier_passes` has the complex transform. A real one of even length is a complex one of half that, whose real and
imaginary parts are the even and the odd points. All passes over a line run before the next line starts, while it is in
the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from pullback.compiler.ir import Access, Axis, Buffer, Index, Indices, Routine, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.loops.vectorise import FIRST_CACHE_BYTES
from pullback.compiler.lower.batches import BatchLoop
from pullback.compiler.lower.butterflies import Complex, table
from pullback.compiler.lower.fourier_passes import Across, Along, Line, Reals, line_of, plan, store
from pullback.compiler.lower.operations import lowers
from pullback.compiler.lower.tensors import Tensor, Writer
from pullback.core.program import Op
from pullback.core.types import complex_dtype
from pullback.primitives.fourier import Half, fourier_parts, roots

_STRIP_BYTES = 256  # of a row
_SHORT_LINE = 1 << 16  # points, up to which each thread takes lines of its own


def _is_halved(n: int) -> bool:
    return n % 2 == 0 and n > 2


def _weighted(z: Complex, weights: Complex) -> Complex:
    return Complex(e("scale", z.x, weights.x), e("scale", z.y, weights.y))


def _untangled(z: Complex, opposite: Complex, turn: Complex) -> Complex:
    """Twice the sum of the even part of a spectrum and its odd part, turned."""
    mirrored = opposite.conjugate()
    return z.plus(mirrored).plus(z.minus(mirrored).turned().times(turn))


def _from_real(passes: Across | Along, n: int, source: Reals, weights: Line, target: Line) -> None:
    writer, dtype, m = passes.writer, passes.dtype, n // 2
    if not _is_halved(n):
        passes.transform(n, lambda j: Complex(source(j), constant(0, dtype)), z := passes.line(n))
        with passes.points(m + 1) as k:
            store(writer, target(k), _weighted(z(k), weights(k)))
        return
    z, turn = passes.line(m + 1), table(roots(np.arange(m + 1), n, complex_dtype(dtype)))
    passes.transform(m, lambda j: Complex(source(Index().plus(j, 2)), source(Index(1).plus(j, 2))), z)
    store(writer, z(Index(m)), z(Index()))  # the spectrum repeats
    with passes.points(m + 1) as k:
        twice = _untangled(z(k), z(Index(m).plus(k, -1)), turn(k))
        store(writer, target(k), _weighted(twice.scaled(constant(0.5, dtype)), weights(k)))


def _to_real(passes: Across | Along, n: int, source: Line, weights: Line, target: Reals) -> None:
    """A transform goes backwards if the parts of its source and of its target are swapped."""
    writer, m = passes.writer, n // 2

    def point(k: Index) -> Complex:
        return _weighted(source(k), weights(k))

    if not _is_halved(n):
        z = passes.line(n)
        with passes.points(m + 1) as k:
            store(writer, z(k), point(k))
        with passes.points(m) as k:
            store(writer, z(Index(n - 1).plus(k, -1)), point(k.plus(1)).conjugate())
        passes.transform(n, lambda k: z(k).swapped(), line_of(passes.reals(n), target))
        return
    z, turn = passes.line(m), table(-roots(np.arange(m), n, complex_dtype(passes.dtype)).conj())
    with passes.points(m) as k:
        store(writer, z(k), _untangled(point(k), point(Index(m).plus(k, -1)), turn(k)).swapped())
    passes.transform_to_pairs(m, z, target)


def _one_line(
    passes: Across | Along, n: int, half: Half | None, lines: Sequence[Reals], weights: Sequence[Reals]
) -> None:
    """The `lines` are the parts of the source, and then those of the target."""
    if half is None:
        passes.transform(n, line_of(*lines[:2]), line_of(*lines[2:]))
    elif half.real_input:
        _from_real(passes, n, lines[0], line_of(*weights), line_of(*lines[1:]))
    else:
        _to_real(passes, n, line_of(*lines[:2]), line_of(*weights), lines[2])


def _line_at(buffer: Buffer, axis: int, at: Indices) -> Reals:
    return lambda j: Access(buffer, (*at[:axis], j, *at[axis + 1 :])).load()


def _crowds_the_cache(x: Buffer, axis: int) -> bool:
    """Whether the points of a column lie a round distance apart, and so compete for a few of its sets."""
    step, row = (count * x.dtype.itemsize for count in (x.strides[axis], x.shape[-1]))
    return step % (2 * _STRIP_BYTES) == row % _STRIP_BYTES == 0 and step * x.shape[axis] > FIRST_CACHE_BYTES


def _in_strips(writer: Writer, sources: Sequence[Buffer], targets: Sequence[Buffer], axis: int, width: int) -> None:
    """Copies out a strip of columns that is several vectors wide, transforms it in place, and copies it back."""
    shape, dtype = sources[0].shape, sources[0].dtype
    n, strip = shape[axis], _STRIP_BYTES // dtype.itemsize
    strips = BatchLoop(writer, (*shape[:axis], 1, *shape[axis + 1 : -1], shape[-1] // strip), axis, dtype)
    held = [strips.scratch((strip // width, n + 1, width)) for _ in sources]  # a spare row makes the distances odd

    def copy(buffers: Sequence[Buffer], back: bool) -> None:
        for buffer, own in zip(buffers, held, strict=True):
            slots, vector = BatchLoop(writer, (width,), 0, dtype), Axis(strip // width)
            column = slots.at[0].plus(Index.of(vector), width).plus(strips.at[-1], strip)
            with slots.running(), writer.for_each((n,)) as (j,):
                near = Access(own, (Index.of(vector), j, *slots.at)).load()
                far = _line_at(buffer, axis, (*strips.at[:-1], column))(j)
                target, source = (far, near) if back else (near, far)
                writer.assign(target.detail, source, [vector])

    with strips.running():
        copy(sources, back=False)
        slots = BatchLoop(writer, (width,), 0, dtype)
        with writer.for_each((strip // width,)) as (vector,), slots.running():
            line = line_of(*(_line_at(own, 1, (vector, Index(), *slots.at)) for own in held))
            Across(slots).transform(n, line, line)
        copy(targets, back=True)


def _routine(writer: Writer, op: Op) -> Routine:
    axis, half = op.params["axis"], op.params["half"]
    inputs = [Buffer(x.type.shape, x.type.dtype, "input") for x in op.inputs]
    outputs = [Buffer(y.type.shape, y.type.dtype, "output") for y in op.outputs]
    sources, shape, dtype = inputs[:-2] if half else inputs, inputs[0].shape, inputs[0].dtype
    weights = [_line_at(buffer, 0, ()) for buffer in inputs[len(sources) :]]
    n, others = half.n if half else shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    points = n // 2 if half and _is_halved(n) else n
    _, across, rows = plan((*shape[:axis], points, *shape[axis + 1 :]), axis, dtype, writer.machine)
    loop = BatchLoop(writer, others, across, dtype)

    def lines(buffers: Sequence[Buffer], at: Indices = loop.at) -> list[Reals]:
        return [_line_at(buffer, axis, at) for buffer in buffers]

    if rows > 1 and n > _SHORT_LINE:
        with writer.for_each(others) as at:
            along = Along(writer, dtype, rows, functools.partial(Buffer, dtype=dtype))
            _one_line(along, n, half, lines(sources + outputs, at), weights)
    elif half is None and across == len(shape) - 1 != axis and _crowds_the_cache(inputs[0], axis):
        _in_strips(writer, inputs, outputs, axis, loop.width)
    elif rows == 1 and loop.width > 1 and sources[0].strides[axis] == 1:
        with loop.running():
            passes = Across(loop)
            given, results = ([passes.reals(x.shape[axis]) for x in buffers] for buffers in (sources, outputs))
            passes.copy_in_blocks(shape[axis], given, lines(sources))
            _one_line(passes, n, half, given + results, weights)
            passes.copy_in_blocks(outputs[0].shape[axis], lines(outputs), results)
    else:
        with loop.running():
            direct = Along(writer, dtype, rows, loop.scratch) if rows > 1 else Across(loop)
            _one_line(direct, n, half, lines(sources + outputs), weights)
    return Routine(inputs, outputs, {}, writer.statements)


@lowers(fourier_parts)
def _fourier(writer: Writer, op: Op, *operands: Tensor) -> list[Tensor]:
    if (key := (fourier_parts, operands[0].type, *op.params.values())) not in writer.routines:
        writer.routines[key] = _routine(Writer(writer.machine, writer.rules), op)
    return writer.invoke(writer.routines[key], operands, [y.type for y in op.outputs])
