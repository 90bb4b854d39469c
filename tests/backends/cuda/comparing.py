"""Runs a function on the GPU, and compares it with the CPU back end."""

import numpy as np

import pullback as pb
from pullback.core import tree
from pullback.core.types import is_complex, is_float, real_dtype


def to_gpu(nested):
    leaves, structure = tree.flatten(nested)
    return structure.unflatten(pb.asarray(x, device="cuda") for x in leaves)


def from_gpu(nested):
    leaves = tree.flatten(nested)[0]
    assert {x.device for x in leaves} == {"cuda"}
    return [x.numpy() for x in leaves]


def on_gpu(f, *args):
    """The leaves of the result, as NumPy arrays."""
    return from_gpu(pb.jit(f)(*to_gpu(args)))


def assert_close(results, expected, slack=1):
    for got, wanted in zip(results, map(np.asarray, tree.flatten(expected)[0]), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if is_float(got.dtype):
            tolerance = {2: 8e-3, 4: 1e-5, 8: 1e-12}[real_dtype(got.dtype).itemsize]
            got, wanted = (x.astype(complex if is_complex(x.dtype) else float) for x in (got, wanted))
            np.testing.assert_allclose(
                got, wanted, 0, slack * tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            )
        else:
            np.testing.assert_array_equal(got, wanted)


def agrees(f, *args, slack=1):
    assert_close(on_gpu(f, *args), pb.jit(f)(*args), slack)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def training_step(model, lr):
    optimiser = pb.optim.Adam(model.parameters(), lr=lr)

    @pb.jit
    def step(x, labels):
        with pb.autograd.record():
            loss = pb.nn.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss

    return step
