"""Runs the passes in order."""

from __future__ import annotations

from collections.abc import Mapping

from pullback.compiler.coalesce import coalesce
from pullback.compiler.fuse import fuse
from pullback.compiler.ir import Machine, Routine
from pullback.compiler.lower import lower
from pullback.compiler.segments import cut
from pullback.compiler.simplify import simplify
from pullback.core.program import Program


def build_routine(program: Program, machine: Machine, donated: Mapping[int, int]) -> Routine:
    routine = lower(simplify(program), machine, donated)
    coalesce(routine)
    fuse(routine, machine)
    cut(routine.body)
    return routine
