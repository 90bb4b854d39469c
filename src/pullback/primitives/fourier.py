"""The discrete Fourier transform along one axis, without scaling. Its matrix is symmetric.

Eager code calls NumPy's. No library offers its routine to native callers, so each back end writes its own code for
`fourier_parts`. A length with a large prime factor first becomes Bluestein's convolution.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.core.primitive import NEVER, Params, Primitive, Work
from pullback.core.trace import unstaged
from pullback.core.types import DType, Type, Value, complex_dtype, real_dtype
from pullback.primitives.complex_numbers import compose, parts
from pullback.primitives.elementwise import multiply, scale
from pullback.primitives.kinds import Linear, Rule
from pullback.primitives.shape import embed, reshape_to, slice_axis, zeros_like

_LARGEST_PRIME = 61


def roots(exponents: Value, n: int, dtype: DType) -> Value:
    """`exp(-2 pi i exponents / n)`. Whole quarter turns are taken out first, so those are exact."""
    quarters, rest = np.divmod(4 * exponents, n)
    return (np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-0.5j * np.pi * rest / n)).astype(dtype)


def _is_smooth(n: int, largest: int) -> bool:
    """Whether it has no larger prime factor."""
    for divisor in range(2, largest + 1):
        while n % divisor == 0:
            n //= divisor
    return n == 1


@functools.cache
def radices(n: int, largest: int) -> tuple[int, ...]:
    """Factors of a length, as few and then as even as can be. Only a prime may be larger than `largest`."""
    divisors = [d for d in range(2, _LARGEST_PRIME + 1) if n % d == 0]
    choices = ((d, *radices(n // d, largest)) for d in divisors if d <= largest or d == divisors[0])
    return tuple(sorted(min(choices, key=lambda factors: (len(factors), sum(factors)), default=())))


def _by_convolution(z: Value, axis: int) -> Value:
    """As `2jk = j**2 + k**2 - (k - j)**2`, the transform is a convolution with a chirp, between two products."""
    n = z.shape[axis]
    length = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5, 9))
    chirp = roots(np.arange(n) ** 2 % (2 * n), 2 * n, np.dtype(complex))
    kernel = np.concatenate([chirp, np.zeros(length + 1 - 2 * n), chirp[:0:-1]]).conj()
    along = (-1, *(1,) * (z.ndim - axis - 1))
    spectrum, chirp = (x.astype(z.dtype).reshape(along) for x in (np.fft.fft(kernel) / length, chirp))
    transform = functools.partial(fourier, axis=axis, half=None)
    padded = resized(multiply(z, chirp), axis, length)
    convolved = transform(multiply(transform(padded, inverse=False), spectrum), inverse=True)
    return multiply(resized(convolved, axis, n), chirp)


class Half(NamedTuple):
    """The input or the output is `n` real numbers, and the other is the first `n // 2 + 1` points of a complex line.

    A real output is the real part of the transform of those points, followed by zeros. If they are `doubled`, each
    counts for its opposite as well.
    """

    real_input: bool
    n: int
    doubled: bool

    def counts(self, like: Value, axis: int) -> Value:
        """How many frequencies each point stands for, shaped to multiply an array."""
        counts = np.where(2 * np.arange(self.n // 2 + 1) % self.n, 2, 1).astype(real_dtype(like.dtype))
        return counts.reshape(-1, *(1,) * (like.ndim - axis - 1))


def resized(z: Value, axis: int, n: int) -> Value:
    """Cut, or padded with zeros."""
    if n > z.shape[axis]:
        return embed(z, window=((0, 1),) * z.ndim, shape=(*z.shape[:axis], n, *z.shape[axis + 1 :]))
    return z if n == z.shape[axis] else slice_axis(z, axis, 0, n)


def _compute(z: Value, axis: int, inverse: bool, half: Half | None) -> Value:
    if half is None:
        return np.fft.ifft(z, axis=axis, norm="forward") if inverse else np.fft.fft(z, axis=axis)
    if half.real_input:
        z = np.fft.ihfft(z, axis=axis, norm="forward") if inverse else np.fft.rfft(z, axis=axis)
        return z * half.counts(z, axis) if half.doubled else z
    z = z if half.doubled else z * (1 / half.counts(z, axis))
    return np.fft.irfft(z if inverse else z.conj(), half.n, axis, "forward")


def _infer(z: Type, axis: int, inverse: bool, half: Half | None) -> Type:
    if half is None:
        return z
    n, dtype = (half.n // 2 + 1, complex_dtype(z.dtype)) if half.real_input else (half.n, real_dtype(z.dtype))
    return Type((*z.shape[:axis], n, *z.shape[axis + 1 :]), dtype)


class _FourierParts(Primitive):
    """`fourier` as the back ends get it: on real and imaginary parts, and for a length with small factors.

    A complex one goes forwards, and so does one of a real input. That to a real output goes backwards, and is doubled.
    Both real kinds take two more operands: weights that `scale` the real and the imaginary parts of a half line.
    """

    work, fails_on, keeps_zeros, multiple, transformable = Work.SWEEP, NEVER, True, True, False

    def infer(self, x: Type, *others: Type, axis: int, half: Half | None) -> list[Type]:
        shape = _infer(x, axis, False, half).shape
        return [Type(shape, x.dtype)] * (1 if half and not half.real_input else 2)

    def eagerly(self, args: Sequence[Value], params: Params) -> list[Value]:
        with unstaged():
            return through_whole_lines(lambda x, y, axis: parts(np.fft.fft(compose(x, y), axis=axis)), *args, **params)


fourier_parts = _FourierParts("fourier_parts")


def through_whole_lines(transform: Rule, *operands: Value, axis: int, half: Half | None) -> list[Value]:
    """`fourier_parts`, given only the complex `transform(x, y, axis)`."""
    if half is None:
        return list(transform(*operands, axis))
    *given, real_weights, imaginary_weights = operands
    weights = [reshape_to(w, (*w.shape, *(1,) * (given[0].ndim - axis - 1))) for w in (real_weights, imaginary_weights)]
    if half.real_input:
        spectrum = transform(given[0], zeros_like(given[0]), axis)
        return [scale(resized(part, axis, half.n // 2 + 1), w) for part, w in zip(spectrum, weights, strict=True)]
    x, y = (resized(scale(part, w), axis, half.n) for part, w in zip(given, weights, strict=True))
    doubled = resized(half.counts(x, axis), 0, half.n)
    return [transform(multiply(y, doubled), multiply(x, doubled), axis)[1]]


class _Fourier(Linear):
    def expand(self, z: Value, axis: int, inverse: bool, half: Half | None) -> Value:
        n = half.n if half else z.shape[axis]

        def forwards(x: Value, y: Value, axis: int) -> Sequence[Value]:
            if n == 1 or 0 in x.shape:
                return x, y
            is_smooth = _is_smooth(n, _LARGEST_PRIME)
            return (
                fourier_parts(x, y, axis=axis, half=None) if is_smooth else parts(_by_convolution(compose(x, y), axis))
            )

        if (
            half is None
        ):  # swapping the parts conjugates a number and turns it by a quarter, which changes the direction
            order = -1 if inverse else 1
            x, y = parts(z)[::order]
            return compose(*forwards(x, y, axis)[::order])
        counts = half.counts(z, z.ndim - 1)
        weights = counts ** (half.doubled if half.real_input else half.doubled - 1)
        imaginary = weights * (counts - 1) * (-1 if inverse == half.real_input else 1)  # the ends have no such part
        is_direct = n > 1 and 0 not in z.shape and _is_smooth(n, _LARGEST_PRIME)
        transform = fourier_parts if is_direct else functools.partial(through_whole_lines, forwards)
        given = [z] if half.real_input else parts(z)
        results = transform(*given, weights, imaginary, axis=axis, half=half._replace(doubled=not half.real_input))
        return compose(*results) if half.real_input else results[0]


def _transpose(ct: Value, z: Type, axis: int, inverse: bool, half: Half | None) -> Value:
    return fourier(ct, axis=axis, inverse=inverse, half=half and half._replace(real_input=not half.real_input))


fourier: Linear = _Fourier(
    "fourier",
    Work.SWEEP,
    _compute,
    _infer,
    batch=lambda args, _, axis, **how: fourier(*args, axis=axis + 1, **how),
    transpose=_transpose,
)
