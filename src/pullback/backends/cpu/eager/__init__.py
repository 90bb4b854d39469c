"""Kernels for eager code on large arrays. They take their lengths at run time, so a new shape compiles nothing.

`plans` cuts a fusible into `sweeps`, `convolutions` and `matrices` have the products, and `tasks` runs them all.
"""

from pullback.backends.cpu.eager import matrices
from pullback.backends.cpu.eager.convolutions import convolve
from pullback.backends.cpu.eager.plans import Plan

__all__ = ["Plan", "convolve", "matrices"]
