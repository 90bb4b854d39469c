"""Gradients through Fourier transforms: real and complex, in one and two dimensions, and inside loops."""

import functools

import numpy as np
from workloads import LOOP_PEERS, WORKLOADS, normal

PEERS = ("jax", "torch")


def phase_retrieval(e, shape, dtype):
    """The phase of a wave, from the amplitudes of its far field."""
    xp = e.xp

    def f(phase, amplitude, seen):
        return ((abs(xp.fft.fft2(amplitude * xp.exp(1j * phase), norm="ortho")) - seen) ** 2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, shape, shape, shape, dtype=dtype)


def deconvolution(e, shape, dtype):
    """A real image and the kernel that blurred it."""
    fft = e.xp.fft

    def f(params, seen):
        image, kernel = params
        return ((fft.irfft2(fft.rfft2(image) * fft.rfft2(kernel), shape) - seen) ** 2).mean()

    return e.jit(e.value_and_grad(f)), [normal(e, 0, shape, shape, dtype=dtype), *normal(e, 1, shape, dtype=dtype)]


def spectra(e, shape, dtype):
    """The logarithms of the power in windowed frames of a signal."""

    def f(frames, window):
        z = e.xp.fft.rfft(frames * window)
        return e.xp.log(1.0 + z.real**2 + z.imag**2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, shape, shape[-1:], dtype=dtype)


def split_step(e, shape, dtype):
    """The potential of a nonlinear Schroedinger equation, through 50 steps."""
    xp = e.xp
    squares = sum(k**2 for k in np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"))
    drift = e.array(np.exp(-1j * squares).astype(np.result_type(dtype, np.complex64)))

    def f(potential, start):
        def step(psi, _):
            psi = psi * xp.exp(0.01j * (potential + psi.real**2 + psi.imag**2))
            return xp.fft.ifftn(drift * xp.fft.fftn(psi)), None

        return (e.scan(step, start + 0j, None, length=50)[0].real ** 2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, shape, shape, dtype=dtype)


def burgers(e, shape, dtype):
    """The start of a real pseudospectral solver, through 200 steps."""
    fft, k = e.xp.fft, e.array(np.fft.rfftfreq(shape[-1]).astype(dtype))

    def f(start):
        def step(u, _):
            return fft.irfft((fft.rfft(u) - 0.05j * k * fft.rfft(u * u)) / (1.0 + 0.1 * k * k), shape[-1]), None

        return (e.scan(step, start, None, length=200)[0] ** 2).mean()

    return e.jit(e.value_and_grad(f)), normal(e, 0, shape, dtype=dtype, scale=0.1)


for build, shape, dtype in [
    (phase_retrieval, (256, 256), np.float64),
    (phase_retrieval, (512, 512), np.float32),
    (phase_retrieval, (250, 301), np.float32),
    (deconvolution, (256, 256), np.float32),
    (deconvolution, (360, 480), np.float64),
    (spectra, (500, 400), np.float32),
    (split_step, (1024,), np.float64),
    (split_step, (1009,), np.float32),
    (split_step, (128, 128), np.float32),
    (burgers, (256,), np.float64),
    (burgers, (3000,), np.float32),
]:
    name = f"{build.__name__}_{'x'.join(map(str, shape))}"
    WORKLOADS[name] = (
        functools.partial(build, shape=shape, dtype=dtype),
        "fourier",
        LOOP_PEERS if build in (split_step, burgers) else PEERS,
    )
