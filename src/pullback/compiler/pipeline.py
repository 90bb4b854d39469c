"""Runs the passes in order."""

from __future__ import annotations

from collections.abc import Mapping

from pullback.compiler.ir import Machine, Routine
from pullback.compiler.loops.coalesce import coalesce
from pullback.compiler.loops.fuse import fuse
from pullback.compiler.loops.refills import shorten_refills
from pullback.compiler.loops.segments import cut
from pullback.compiler.loops.skips import skip_zero_terms
from pullback.compiler.loops.swaps import resolve_swaps
from pullback.compiler.loops.trips import schedule_trips
from pullback.compiler.lower.routines import lower
from pullback.compiler.rewrite.chains import chains_in_blocks
from pullback.compiler.rewrite.clocks import split_off_clocks
from pullback.compiler.rewrite.entries import list_entries
from pullback.compiler.rewrite.groups import group_lanes
from pullback.compiler.rewrite.simplify import simplify
from pullback.core.program import Program

_READINGS = 1 << 20  # of a clock; a longer loop may have been written so as to take no memory


def rewrite(program: Program) -> Program:
    program = list_entries(simplify(group_lanes(program)))
    return split_off_clocks(program, lambda loop: loop.length is not None and loop.length <= _READINGS)


def build_routine(program: Program, machine: Machine, donated: Mapping[int, int]) -> Routine:
    """For a program that has been through `rewrite`."""
    routine = lower(chains_in_blocks(program), machine, donated, swaps=True)
    for function in routine.with_callees():
        coalesce(function)
        shorten_refills(function)
        fuse(function, machine)
        schedule_trips(function, machine)
        skip_zero_terms(function.body)
        resolve_swaps(function.body)
        cut(function.body)
    return routine
