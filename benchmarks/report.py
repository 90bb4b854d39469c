#!/usr/bin/env python3
"""Writes the figures of `race.py --json FILE` into docs/performance.md, as its table and chart.
The sparse rows have a table of their own, in docs/sparse_derivatives.md.

usage: report.py FILE
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt
from race import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"
SPARSE = {name for name, (_, family, _) in WORKLOADS.items() if family == "sparse"}


def compare(name, engines):
    ours = engines.pop("pullback")
    peer = min(engines, key=lambda engine: engines[engine]["steady"])
    jax = [figures for engine, figures in engines.items() if engine.startswith(("jax", "asdex"))]
    return {
        "row": name,
        "ms": ours["steady"] * 1e3,
        "peer": peer,
        "peer ms": engines[peer]["steady"] * 1e3,
        "lead": engines[peer]["steady"] / ours["steady"],
        "first ms": ours["first"] * 1e3,
        "first lead": min(figures["first"] for figures in jax) / ours["first"],
        "memory lead": min(figures["peak"] for figures in jax) / ours["peak"],
    }


def table(rows):
    template = "| {row} | {ms:.3g} | {peer} {peer ms:.3g} | **{lead:.2f}** "
    template += "| {first ms:.0f} | {first lead:.2f} | {memory lead:.1f} |"
    lead, first, memory = (geometric_mean(row[key] for row in rows) for key in ("lead", "first lead", "memory lead"))
    return "\n".join(
        [
            "| row | pullback, ms | fastest peer, ms | lead | first call, ms | its lead | lead in memory |",
            "|---|--:|--:|--:|--:|--:|--:|",
            *map(template.format_map, rows),
            f"| geometric mean | | | **{lead:.2f}** | | {first:.2f} | {memory:.1f} |",
        ]
    )


def chart(rows, path):
    """A line for each family of programs, with a dot for each program."""
    families = defaultdict(list)
    for row in rows:
        families[WORKLOADS[row["row"]][1].replace("_", " ")].append(row["lead"])
    figure, axes = plt.subplots(figsize=(7, 0.7 + 0.17 * len(families)), layout="constrained")
    for family, leads in sorted(families.items(), key=lambda item: geometric_mean(item[1])):
        colours = ["tab:blue" if lead >= 1 else "tab:red" for lead in leads]
        axes.scatter(leads, [family] * len(leads), s=22, c=colours, alpha=0.75, linewidths=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xticks=[1, 2, 5, 10, 20, 50, 100],
        xlabel="times faster than the fastest peer: one dot per program",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelsize=9)
    axes.grid(axis="y", alpha=0.25)
    figure.savefig(path, dpi=100)


def replace_table(page, rows):
    page.write_text(re.sub(r"(?m)^\| row \|.*(\n\|.*)*", table(rows), page.read_text(), count=1))


def main(file):
    rows = [compare(*item) for item in json.loads(Path(file).read_text()).items()]
    if sparse := [row for row in rows if row["row"] in SPARSE]:
        replace_table(DOCS / "sparse_derivatives.md", sparse)
    if gradients := [row for row in rows if row not in sparse]:
        replace_table(DOCS / "performance.md", gradients)
        chart(gradients, DOCS / "performance.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
