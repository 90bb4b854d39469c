"""Fourier transforms for a GPU: a matrix product for each small factor of the length, in the order of Stockham."""

from __future__ import annotations

import functools
import math

import numpy as np

from pullback.compiler.lower.programs import lower_program
from pullback.compiler.lower.tensors import Tensor, Writer
from pullback.compiler.rewrite.complex_numbers.pairs import Pair, product
from pullback.core.program import Op
from pullback.core.staging import stage_closed
from pullback.core.types import Value, complex_dtype
from pullback.primitives.contraction import contract
from pullback.primitives.fourier import radices, roots, through_whole_lines
from pullback.primitives.shape import move_axis, reshape_to

_RADIX = 16  # primes are gathered into factors up to this


def _by_factors(x: Value, y: Value, axis: int) -> list[Value]:
    """Between steps, `done` transforms of the length `rest` remain for each line, and lie side by side."""
    z = Pair(x, y).each(lambda part: move_axis(part, axis, part.ndim - 1))
    shape, lines, rest, done = z.x.shape, math.prod(z.x.shape[:-1]), x.shape[axis], 1

    def root_parts(exponents: Value, n: int) -> Pair:
        numbers = roots(exponents, n, complex_dtype(x.dtype))
        return Pair(numbers.real.copy(), numbers.imag.copy())

    step = functools.partial(contract, labels=((4, 1), (0, 1, 2, 3), (0, 2, 4, 3)))
    for radix in radices(rest, _RADIX):
        digits, rest = np.arange(radix), rest // radix
        z = z.each(functools.partial(reshape_to, shape=(lines, radix, rest, done)))
        z = product(root_parts(np.outer(digits, digits), radix), z, step)
        if rest > 1:
            z = product(z, root_parts(np.outer(np.arange(rest), digits)[..., None], rest * radix))
        done *= radix
    return [move_axis(reshape_to(part, shape), x.ndim - 1, axis) for part in (z.x, z.y)]


def lower(writer: Writer, op: Op, *operands: Tensor) -> list[Tensor]:
    transform = functools.partial(through_whole_lines, _by_factors, **op.params)
    return lower_program(writer, stage_closed(transform, [x.type for x in operands]), list(operands))
