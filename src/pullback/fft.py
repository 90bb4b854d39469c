"""Discrete Fourier transforms, under the names of NumPy and the array API standard.

Floats of up to 32 bits give complex64, and all other real dtypes complex128. `n` or `s` cuts the input, or pads it
with zeros. `norm` names the direction that divides by the length; with "ortho" both divide by its root.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import SupportsIndex

from numpy.typing import ArrayLike, DTypeLike

import pullback.numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.tracebacks import user_facing
from pullback.core.types import Value, complex_dtype, is_complex, real_dtype
from pullback.numpy.arguments import Integers, check_option, integer, integers, refuse_out, to_axes, to_axis, to_dtype
from pullback.numpy.conversion import read
from pullback.primitives.elementwise import cast, multiply
from pullback.primitives.fourier import Half, fourier, resized

# fmt: off
__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]
# fmt: on

_Length = SupportsIndex | None
_Several = Sequence[SupportsIndex] | None


def _length(n: SupportsIndex) -> int:
    length = integer(n, "the length of a Fourier transform")
    if length < 1:
        raise error(ValueError, f"a Fourier transform cannot have the length {length}", "It needs at least one point.")
    return length


def _along(x: Value, steps: Sequence[tuple[_Length, int]], norm: str | None, inverse: bool, half: str | None) -> Value:
    """Transforms axes to lengths. The last axis may have `half` a spectrum as its "input" or its "output".

    The other side is then real: a real input starts with that axis, and a real output ends with it.
    """
    check_option("norm", norm, None, "backward", "ortho", "forward")
    if half == "output" and is_complex(x.dtype):
        raise error(TypeError, f"this Fourier transform takes real numbers, not {x.dtype}", "Use fft or fftn.")
    dtype, points = complex_dtype(x.dtype), 1
    z = cast(x, real_dtype(dtype) if half == "output" else dtype)
    for position in range(len(steps))[:: 1 if half == "input" else -1]:
        (wanted, axis), halved = steps[position], half if position == len(steps) - 1 else None
        n = _length((2 * (z.shape[axis] - 1) if halved == "input" else z.shape[axis]) if wanted is None else wanted)
        z, points = resized(z, axis, n // 2 + 1 if halved == "input" else n), points * n
        kind = Half(real_input=halved == "output", n=n, doubled=halved == "input") if halved else None
        z = fourier(z, axis=axis, inverse=inverse, half=kind)
    if points > 1 and (norm == "ortho" or (norm == "forward") != inverse):
        z = multiply(z, points**-0.5 if norm == "ortho" else 1 / points)
    return z


def _once(
    a: ArrayLike, n: _Length, axis: SupportsIndex, norm: str | None, out: None, inverse: bool, half: str | None = None
) -> Array:
    refuse_out(out)
    x = read(a)
    return Array(_along(x, [(n, to_axis(axis, x.ndim))], norm, inverse, half))


def _several(
    a: ArrayLike, s: _Several, axes: _Several, norm: str | None, out: None, inverse: bool, half: str | None = None
) -> Array:
    refuse_out(out)
    x = read(a)
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    chosen = [to_axis(axis, x.ndim) for axis in integers(axes, "an axis")]
    lengths = [None] * len(chosen) if s is None else integers(s, "a length")
    if len(lengths) != len(chosen) or (half and not chosen):
        cause = f"a Fourier transform got {len(lengths)} lengths for {len(chosen)} axes"
        raise error(ValueError, cause, "Give one length for each axis; a real transform needs at least one.")
    steps = [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, chosen, strict=True)]
    return Array(_along(x, steps, norm, inverse, half))


def _opposite(norm: str | None) -> str | None:
    return {None: "forward", "backward": "forward", "forward": "backward"}.get(norm, norm)


@user_facing
def fft(a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None) -> Array:
    """The spectrum along one axis."""
    return _once(a, n, axis, norm, out, inverse=False)


@user_facing
def ifft(a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None) -> Array:
    """The inverse of `fft`."""
    return _once(a, n, axis, norm, out, inverse=True)


@user_facing
def rfft(a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None) -> Array:
    """The first `n // 2 + 1` elements of the spectrum of real numbers, which settle the rest."""
    return _once(a, n, axis, norm, out, inverse=False, half="output")


@user_facing
def irfft(
    a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None
) -> Array:
    """The inverse of `rfft`. The result has the length `n`, by default an even one."""
    return _once(a, n, axis, norm, out, inverse=True, half="input")


@user_facing
def hfft(a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None) -> Array:
    """The real spectrum of a signal with Hermitian symmetry, given the first half of that."""
    return irfft(xp.conj(a), n, axis, _opposite(norm), out)


@user_facing
def ihfft(
    a: ArrayLike, n: _Length = None, axis: SupportsIndex = -1, norm: str | None = None, out: None = None
) -> Array:
    """The inverse of `hfft`."""
    return xp.conj(rfft(a, n, axis, _opposite(norm), out))


@user_facing
def fftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: str | None = None, out: None = None) -> Array:
    """`fft` along several axes, by default all."""
    return _several(a, s, axes, norm, out, inverse=False)


@user_facing
def ifftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: str | None = None, out: None = None) -> Array:
    """The inverse of `fftn`."""
    return _several(a, s, axes, norm, out, inverse=True)


@user_facing
def rfftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: str | None = None, out: None = None) -> Array:
    """`fftn` of real numbers, halved along the last of the axes."""
    return _several(a, s, axes, norm, out, inverse=False, half="output")


@user_facing
def irfftn(a: ArrayLike, s: _Several = None, axes: _Several = None, norm: str | None = None, out: None = None) -> Array:
    """The inverse of `rfftn`."""
    return _several(a, s, axes, norm, out, inverse=True, half="input")


@user_facing
def fft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: str | None = None, out: None = None
) -> Array:
    """`fftn`, by default along the last two axes."""
    return fftn(a, s, axes, norm, out)


@user_facing
def ifft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: str | None = None, out: None = None
) -> Array:
    """`ifftn`, by default along the last two axes."""
    return ifftn(a, s, axes, norm, out)


@user_facing
def rfft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: str | None = None, out: None = None
) -> Array:
    """`rfftn`, by default along the last two axes."""
    return rfftn(a, s, axes, norm, out)


@user_facing
def irfft2(
    a: ArrayLike, s: _Several = None, axes: _Several = (-2, -1), norm: str | None = None, out: None = None
) -> Array:
    """`irfftn`, by default along the last two axes."""
    return irfftn(a, s, axes, norm, out)


@combines("d")
def _frequencies(turns: Array, n: int, d: ArrayLike, dtype: DTypeLike | None) -> Array:
    frequencies = turns / xp.multiply(d, n)
    return frequencies.astype(to_dtype(dtype, frequencies.dtype))


def fftfreq(
    n: SupportsIndex, d: ArrayLike = 1.0, device: str | None = None, *, dtype: DTypeLike | None = None
) -> Array:
    """The frequency of each element of `fft`, in cycles per unit, for `n` samples that lie `d` apart."""
    n = _length(n)
    return _frequencies((xp.arange(n, device=device) + n // 2) % n - n // 2, n, d, dtype)


def rfftfreq(
    n: SupportsIndex, d: ArrayLike = 1.0, device: str | None = None, *, dtype: DTypeLike | None = None
) -> Array:
    """The frequency of each element of `rfft`."""
    n = _length(n)
    return _frequencies(xp.arange(n // 2 + 1, device=device), n, d, dtype)


def _shifted(x: ArrayLike, axes: Integers | None, direction: int) -> Array:
    a = xp.asarray(x)
    chosen = to_axes(axes, a.ndim)
    return xp.roll(a, [direction * (a.shape[axis] // 2) for axis in chosen], chosen) if chosen else a.copy()


@user_facing
def fftshift(x: ArrayLike, axes: Integers | None = None) -> Array:
    """Moves the frequency 0 to the middle of the axes, by default all."""
    return _shifted(x, axes, 1)


@user_facing
def ifftshift(x: ArrayLike, axes: Integers | None = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
