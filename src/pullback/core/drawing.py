"""Pictures of a program: Graphviz source, and an SVG for notebooks that needs no Graphviz."""

from __future__ import annotations

import html
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from pullback.core.program import Atom, Constant, Program, Var

_COLOURS = {"input": "#cfe8fc", "constant": "#eeeeee", "operation": "#ffffff", "output": "#d5f2d0"}
_CHARACTER, _HEIGHT, _GAP = 7.3, 38, 26  # in pixels, for a monospace font of 12


class _Box(NamedTuple):
    kind: str
    lines: tuple[str, str]
    sources: list[int]  # earlier boxes


def _boxes(program: Program, names: Mapping[Var, str]) -> list[_Box]:
    boxes: list[_Box] = []
    makers: dict[Atom, int] = {}

    def add(kind: str, title: str, made: list[Atom], sources: list[int]) -> None:
        makers.update(dict.fromkeys(made, len(boxes)))
        printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in title)
        kind = "output" if any(x in program.outputs for x in made) else kind
        boxes.append(_Box(kind, (printable, ", ".join(str(x.type) for x in made)), sources))

    def maker(x: Atom) -> int:
        if isinstance(x, Constant) and x not in makers:
            add("constant", "constant" if x.type.shape else str(x.value), [x], [])
        return makers[x]

    for position, var in enumerate(program.inputs):
        add("input", names.get(var, f"input {position}"), [var], [])
    for op in program.ops:
        named = ", ".join(names[var] for var in op.outputs if var in names)
        title = f"{named} = {op.primitive}" if named else str(op.primitive)
        add("operation", title, list(op.outputs), list(map(maker, op.inputs)))
    for x in program.outputs:
        maker(x)
    return boxes


def to_dot(program: Program, names: Mapping[Var, str]) -> str:
    """Graphviz source with a box for each input, constant and operation. Variables show their `names`."""
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fontname=monospace]']
    for number, box in enumerate(_boxes(program, names)):
        # Graphviz reads HTML entities and backslash sequences in a label.
        label = "\\n".join(html.escape(line).replace("\\", "\\\\") for line in box.lines)
        lines.append(f'  n{number} [label="{label}", fillcolor="{_COLOURS[box.kind]}"]')
        lines += [f"  n{source} -> n{number}" for source in box.sources]
    return "\n".join([*lines, "}"])


def _rows(boxes: list[_Box]) -> list[int]:
    """An operation stands below all its operands, and an input or constant just above its first use."""
    rows: list[int] = []
    first_use: dict[int, int] = {}
    for box in boxes:
        rows.append(1 + max((rows[source] for source in box.sources), default=-1))
        for source in box.sources:
            first_use[source] = min(rows[-1], first_use.get(source, rows[-1]))
    return [
        row if box.sources else first_use.get(n, 1) - 1 for n, (box, row) in enumerate(zip(boxes, rows, strict=True))
    ]


def to_svg(program: Program, names: Mapping[Var, str]) -> str:
    """The picture that `to_dot` describes, laid out in rows."""
    boxes = _boxes(program, names)
    rows = _rows(boxes)
    widths = [max(map(len, box.lines)) * _CHARACTER + 16 for box in boxes]
    tops = [_GAP + row * (_HEIGHT + _GAP) for row in rows]
    centres, ends = [0.0] * len(boxes), dict.fromkeys(rows, float(_GAP))
    for n in sorted(range(len(boxes)), key=lambda n: not boxes[n].sources):
        centres[n] = ends[rows[n]] + _GAP + widths[n] / 2
        ends[rows[n]] = centres[n] + widths[n] / 2
    edges, shapes = [], []
    for box, row, x, y, width in zip(boxes, rows, centres, tops, widths, strict=True):
        for source in box.sources:
            start, top = centres[source], tops[source] + _HEIGHT
            # An edge that skips rows bends around the boxes between.
            bend = (start + x) / 2 if rows[source] == row - 1 else min(start, x) - max(width, widths[source]) - _GAP
            edges.append(f'<path d="M{start:.0f} {top}Q{bend:.0f} {(top + y) // 2} {x:.0f} {y}"/>')
        shapes.append(
            f'<rect x="{x - width / 2:.0f}" y="{y}" width="{width:.0f}" height="{_HEIGHT}" rx="6"'
            f' fill="{_COLOURS[box.kind]}" stroke="#555"/>'
        )
        for line, down in zip(box.lines, itertools.count(16, 14), strict=False):
            shapes.append(f'<text x="{x:.0f}" y="{y + down}">{html.escape(line)}</text>')
    size = f'width="{max(ends.values(), default=0) + _GAP:.0f}" height="{max(tops, default=0) + _HEIGHT + _GAP}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12" text-anchor="middle">'
        f'<g fill="none" stroke="#888">{"".join(edges)}</g>{"".join(shapes)}</svg>'
    )
