"""Short Fourier transforms as straight code, on complex numbers that are pairs of expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pullback.compiler.ir import Access, Buffer, Expr, Index, constant
from pullback.compiler.ir import expression as e
from pullback.compiler.lower.batches import BatchLoop
from pullback.core.types import Value, complex_dtype
from pullback.primitives.fourier import roots

_WRITTEN_OUT = 13  # a larger prime gets a loop over its results


class Complex(NamedTuple):
    x: Expr
    y: Expr

    def plus(self, other: Complex) -> Complex:
        return Complex(e("add", self.x, other.x), e("add", self.y, other.y))

    def minus(self, other: Complex) -> Complex:
        return Complex(e("subtract", self.x, other.x), e("subtract", self.y, other.y))

    def scaled(self, factor: Expr) -> Complex:
        return Complex(e("multiply", self.x, factor), e("multiply", self.y, factor))

    def conjugate(self) -> Complex:
        return Complex(self.x, e("negative", self.y))

    def swapped(self) -> Complex:
        return Complex(self.y, self.x)

    def turned(self) -> Complex:
        """Times -i."""
        return Complex(self.y, e("negative", self.x))

    def times(self, other: Complex) -> Complex:
        return self.scaled(other.x).plus(self.turned().scaled(e("negative", other.y)))


def table(numbers: Value) -> Callable[..., Complex]:
    """Looks up one of these complex numbers, from its indices."""
    parts = [Buffer(part.shape, part.dtype, "constant", part.copy()) for part in (numbers.real, numbers.imag)]
    return lambda *at: Complex(*(Access(part, at).load() for part in parts))


class Butterflies:
    """Writes them in the body of a loop."""

    def __init__(self, loop: BatchLoop) -> None:
        self._loop, self._complex = loop, complex_dtype(loop.dtype)

    def let(self, z: Complex) -> Complex:
        """The same number, computed here and once."""
        held = self._loop.scratch((2,))
        places = [Access(held, (Index(part),)) for part in range(2)]
        for place, value in zip(places, z, strict=True):
            self._loop.writer.assign(place, value, [])
        return Complex(*(place.load() for place in places))

    def transform(self, zs: Sequence[Complex]) -> Iterator[tuple[Index, Complex]]:
        """Each frequency and its amplitude. The caller's statements may land in a loop over the frequencies."""
        n, zs = len(zs), list(map(self.let, zs))
        if n <= _WRITTEN_OUT or _least_factor(n) < n:
            yield from ((Index(k), z) for k, z in enumerate(self._straight(zs)))
            return
        sums, differences = self._folded(zs)
        yield Index(), _total([zs[0], *sums])
        steps = np.arange(1, n // 2 + 1)
        weight = table(roots(np.outer(steps, steps), n, self._complex))
        with self._loop.writer.for_each((n // 2,)) as (k,):
            row = [weight(k, Index(j)) for j in range(n // 2)]
            low, high = self._mirrored(zs[0], sums, differences, row)
            yield k.plus(1), low
            yield Index(n - 1).plus(k, -1), high

    def _straight(self, zs: Sequence[Complex]) -> list[Complex]:
        """Cooley and Tukey's splitting, down to primes."""
        n = len(zs)
        radix = 4 if n % 4 == 0 and n > 4 else _least_factor(n)
        if n == 2:
            return [self.let(zs[0].plus(zs[1])), self.let(zs[0].minus(zs[1]))]
        if radix == n:
            sums, differences = self._folded(zs)
            rows = ([self._root(j * k, n) for j in range(1, n // 2 + 1)] for k in range(1, n // 2 + 1))
            low, high = zip(*(self._mirrored(zs[0], sums, differences, row) for row in rows), strict=True)
            return [self.let(_total([zs[0], *sums])), *low, *high[::-1]]
        rest = n // radix
        first = [self._straight(zs[j::rest]) for j in range(rest)]
        second = [self._straight([self._rotated(first[j][k], j * k, n) for j in range(rest)]) for k in range(radix)]
        return [second[k % radix][k // radix] for k in range(n)]

    def _root(self, exponent: int, n: int) -> Complex:
        root = roots(np.array(exponent), n, self._complex)
        return Complex(constant(root.real, self._loop.dtype), constant(root.imag, self._loop.dtype))

    def _rotated(self, z: Complex, exponent: int, n: int) -> Complex:
        if 4 * exponent % n:
            return self.let(z.times(self._root(exponent, n)))
        for _ in range(4 * exponent // n):
            z = z.turned()
        return z

    def _folded(self, zs: Sequence[Complex]) -> tuple[list[Complex], list[Complex]]:
        """The even and odd parts of an odd number of points, which meet only cosines and only sines."""
        pairs = [(zs[j], zs[-j]) for j in range(1, len(zs) // 2 + 1)]
        return [self.let(a.plus(b)) for a, b in pairs], [self.let(a.minus(b)) for a, b in pairs]

    def _mirrored(
        self, first: Complex, sums: Sequence[Complex], differences: Sequence[Complex], row: Sequence[Complex]
    ) -> tuple[Complex, Complex]:
        """The amplitudes at a frequency, whose roots of unity are the `row`, and at its opposite."""
        even = self.let(_total([first, *(z.scaled(root.x) for z, root in zip(sums, row, strict=True))]))
        odd = self.let(_total([z.scaled(root.y) for z, root in zip(differences, row, strict=True)])).turned()
        return self.let(even.minus(odd)), self.let(even.plus(odd))


def _total(terms: Sequence[Complex]) -> Complex:
    return terms[0] if len(terms) == 1 else _total(terms[:-1]).plus(terms[-1])


def _least_factor(n: int) -> int:
    return next(factor for factor in range(2, n + 1) if n % factor == 0)
