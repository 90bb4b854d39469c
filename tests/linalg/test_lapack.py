"""The 32-bit integers with which compiled code calls LAPACK."""

import ctypes

import numpy as np
import pytest

import pullback as pb
from pullback import linalg
from pullback.backends.cpu import library

pytestmark = pytest.mark.on_cpu


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (linalg.eigh, (33_000, 33_000)),
        (linalg.svd, (24_000, 24_000)),
        (linalg.svdvals, (2**31, 1)),
        (linalg.qr, (1, 2**31)),
        (lambda b: linalg.solve(b[:, :100], b), (100, 2**31)),
    ],
)
def test_what_overflows_is_refused_before_it_runs(function, shape, dtype):
    with pytest.raises(ValueError, match=r"too large for compiled code.* overflows its 32-bit integers \(test_lapack"):
        pb.jit(lambda x: function(pb.broadcast_to(x, shape)))(dtype(1))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_long_matrix_needs_no_room_that_overflows(dtype):
    compiled = pb.inspect(lambda x: linalg.svdvals(pb.broadcast_to(x, (2**26, 2))), dtype(1))
    assert "gesdd" in compiled.kernels


def declared_with(monkeypatch, integer):
    """Makes SciPy's routines seem to have been declared with that type, and returns an `address` without a memory."""
    found = library._from_scipy
    renamed = lambda pointer, signature: (pointer, signature.replace("int *", f"{integer} *"))
    monkeypatch.setattr(library, "_from_scipy", lambda routine: renamed(*found(routine)))
    return library.address.__wrapped__


@pytest.mark.parametrize("integer", ["int64_t", "long", "npy_int64"])
def test_a_scipy_with_wider_integers_is_refused(monkeypatch, integer):
    with pytest.raises(RuntimeError, match=rf"32-bit integers, but this SciPy's dgetrf is void \({integer}"):
        declared_with(monkeypatch, integer)("dgetrf")


def test_an_alias_of_int_is_measured(monkeypatch):
    expected = library.address("dgetrf")
    assert declared_with(monkeypatch, "__pyx_t_5scipy_6linalg_13cython_lapack_blas_int")("dgetrf") == expected


def test_an_alias_of_a_wider_integer_is_measured(monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 3)
    def version(major, minor, patch):
        major[0], minor[0], patch[0] = 3, 12, 0

    pointer = ctypes.cast(version, ctypes.c_void_p).value
    monkeypatch.setattr(library, "_from_scipy", lambda routine: (pointer, "void (blas_int *, blas_int *)"))
    with pytest.raises(RuntimeError, match="32-bit integers"):
        library.address.__wrapped__("dgetrf")
