"""Rearranges the lanes of several vectors, so that a strided access takes whole vectors from memory."""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.cpu.builder import Value


def picked(vectors: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """The vector whose lanes are these lanes of those vectors, which are as long as the result."""
    result, count = vectors[0], len(picks)
    order = [lane if source == 0 else 0 for source, lane in picks]
    for number, vector in enumerate(vectors[1:], 1):
        order = [count + lane if source == number else old for (source, lane), old in zip(picks, order, strict=True)]
        result, order = result.function.shuffle(result, order, vector), list(range(count))
    return result


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a matrix. Both sides are powers of two, and the rows are no longer than the columns."""
    f, vectors, height = rows[0].function, list(rows), len(rows)
    if rows[0].lanes == 1:
        return [f.pack(rows)]
    while vectors[0].lanes < height:
        vectors = [f.shuffle(a, range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [f.shuffle(a, range(parity, 2 * height, 2), b) for parity in (0, 1) for a, b in pairs]
    return vectors


def rows_of(columns: Sequence[Value]) -> list[Value]:
    """Undoes `transposed`."""
    f, vectors, height, width = columns[0].function, list(columns), columns[0].lanes, len(columns)
    for _ in range(width.bit_length() - 1):
        pairs = zip(vectors[: width // 2], vectors[width // 2 :], strict=True)
        halves = [[n // 2 + n % 2 * height for n in range(start, start + height)] for start in (0, height)]
        vectors = [f.shuffle(a, half, b) for a, b in pairs for half in halves]
    return [f.shuffle(vector, range(start, start + width)) for vector in vectors for start in range(0, height, width)]
