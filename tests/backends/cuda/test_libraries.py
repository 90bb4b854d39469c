"""Solves and factorisations against NumPy's, and every call of NVIDIA's libraries against their headers."""

import ctypes
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import pullback as pb
from backends.cuda import stand_ins
from backends.cuda.comparing import agrees, from_gpu, normal, on_gpu, to_gpu
from pullback import linalg
from pullback.backends.cuda import libraries, small_matrices, sparse
from pullback.backends.cuda.libraries import load_library  # before a stand-in takes its place


def matrices(*shape, dtype):
    a = normal(*shape, dtype=float) + 1j * normal(*shape, dtype=float, seed=1)
    return (a if np.dtype(dtype).kind == "c" else a.real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def solves(a, b, xp=pb):
    """Its own inverse makes `a` positive definite, and its transposes take every path through the solves."""
    factor = xp.linalg.cholesky(a @ adjoint(a) + xp.eye(a.shape[-1], dtype=a.dtype))
    if xp is np:
        return np.linalg.solve(a, b), np.linalg.det(a), factor, *(np.linalg.solve(x, b) for x in (factor, factor.mT))
    lower, upper = linalg.solve_triangular(factor, b, lower=True), linalg.solve_triangular(factor.mT, b)
    return linalg.solve(a, b), linalg.det(a), factor, lower, upper


def decompositions(a):
    """What does not depend on the choice of signs and phases."""
    results = []
    for x in (a, a.mT):
        (u, s, vt), (left, _, right), (q, r) = linalg.svd(x, full_matrices=False), linalg.svd(x), linalg.qr(x)
        k = s.shape[-1]
        results += [
            (u * s[..., None, :]) @ vt - x,
            (left[..., :k] * s[..., None, :]) @ right[..., :k, :] - x,
            q @ r - x,
        ]
        results += [y @ adjoint(y) - pb.eye(y.shape[-1], dtype=a.dtype) for y in (left, right)]
    w, v = linalg.eigh(square := adjoint(a) @ a)
    results += [square @ v - v * w[..., None, :], linalg.svdvals(a.mT)[..., ::-1] ** 2 - linalg.eigvalsh(square)]
    return pb.stack([abs(x).max() for x in results])


def called(log):
    return {name for name in log() if name.startswith("cu")}


@pytest.mark.parametrize(
    ("stack", "n", "dtype"),
    [((), 9, "f"), ((2, 3), 9, "d"), ((), 3, "D"), ((5,), 3, "F"), ((), 4, "d"), ((40,), 3, "f")],
)
def test_solves(stack, n, dtype, log, monkeypatch):
    monkeypatch.setattr(libraries, "BATCH", 4)
    a, b = matrices(*stack, n, n, dtype=dtype), matrices(*stack, n, 2, dtype=dtype)
    for got, wanted in zip(on_gpu(solves, a, b), solves(a, b, np), strict=True):
        assert got.dtype == dtype
        assert abs(got - wanted).max() <= 2000 * np.finfo(dtype).eps * abs(wanted).max()
    names = called(log)
    assert bool(names) == (n > small_matrices.LARGEST or dtype in "FD")
    assert all(name.endswith("Batched") == bool(stack) for name in names)


@pytest.mark.parametrize(("stack", "dtype"), [((), "D"), ((3,), "F"), ((2,), "d")])
def test_decompositions(stack, dtype):
    (errors,) = on_gpu(decompositions, matrices(*stack, 4, 3, dtype=dtype))
    assert errors.max() < 200 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", ["f", "D"])
def test_eig(dtype):
    a = matrices(2, 4, 4, dtype=dtype)
    w, v, alone = on_gpu(lambda a: (*linalg.eig(a), linalg.eigvals(a)), a)
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(a @ v, v * w[:, None], atol=tolerance)
    np.testing.assert_allclose(np.linalg.norm(v, axis=-2), 1, tolerance)
    for x in (w, alone):
        assert abs(x[:, None] - np.linalg.eigvals(a)[..., None]).min(-1).max() < tolerance


def test_gradients():
    def loss(a, z):
        radius = abs(linalg.eigvals(z)).max() + abs(linalg.inv(z + 1j)).sum()
        return linalg.solve(a, a[0]).sum() ** 2 + linalg.solve(a[:3, :3], a[1, :3]).sum() + radius

    agrees(pb.grad(loss, (0, 1)), matrices(9, 9, dtype="d"), matrices(2, 2, dtype="d"), slack=100)


@pytest.mark.parametrize(("n", "dtype"), [(3, "f"), (9, "d"), (2, "D")])
def test_one_bad_matrix_of_a_stack(n, dtype):
    f = lambda a, b, c: (
        linalg.inv(a),
        linalg.cholesky(b),
        linalg.solve_triangular(c, c[0], lower=True),
        linalg.eigh(a),
    )
    good, f = np.stack([np.eye(n, dtype=dtype) + 0.125] * 3), pb.jit(f)
    bad = good.copy()
    bad[1, -1, 0], bad[1, 0, 0] = np.inf, 0
    for result in from_gpu(f(*to_gpu([bad] * 3))):
        assert np.isfinite(result[::2]).all()
        assert np.isnan(result[1]).all()
    bad[1] = np.diag(np.arange(n)[::-1])
    for position, reason in enumerate(["singular", "not positive definite", "singular"]):
        with pytest.raises(np.linalg.LinAlgError, match=rf"{reason} \(test_libraries.py"):
            f(*to_gpu([bad if k == position else good for k in range(3)]))


def test_many_lanes_cost_few_calls_and_one_wait(log):
    a = matrices(2 * libraries.BATCH + 5, 2, 2, dtype="D")
    np.testing.assert_allclose(on_gpu(pb.vmap(linalg.inv), a)[0], np.linalg.inv(a), 1e-9)
    calls = log()
    assert calls.count("cublasZgetrfBatched") == calls.count("cublasZgetrsBatched") == 3
    assert "download" not in calls[: calls.index("cublasZgetrsBatched") + 3]


def test_small_solves_stay_inside_a_loop(log):
    def steps(a, x):
        step = lambda x, _: (pb.tanh(linalg.solve(a + pb.diag(x * x), x) + linalg.cholesky(a)[-1]), None)
        return pb.scan(step, x, None, length=5)[0].sum()

    a = normal(40, 3, 3, dtype=float)
    agrees(pb.vmap(pb.grad(steps, (0, 1))), a @ a.mT + np.eye(3), normal(40, 3, dtype=float), slack=100)
    assert not called(log)


def test_fourier_transforms(as_if_large):
    x, z = normal(3, 67, dtype=float), matrices(20, 48, dtype="F")
    results = on_gpu(lambda x, z: (pb.fft.rfft(x), pb.fft.ifft2(z)), x, z)
    np.testing.assert_allclose(results[0], np.fft.rfft(x), atol=1e-12)
    np.testing.assert_allclose(results[1], np.fft.ifft2(z), atol=1e-7)
    np.testing.assert_allclose(from_gpu(pb.fft.fft(to_gpu(z[0])))[0], np.fft.fft(z[0]), atol=1e-5)


def test_products_share_the_copy_of_an_operand(as_if_large, monkeypatch):
    read, multiply = [], libraries.multiply

    def spy(product, *memory):
        read.append([pointer.buffer for pointer in product.pointers])
        multiply(product, *memory)

    def f(x, w, v):
        heads = x.swapaxes(1, 2)
        return pb.tanh(heads @ w), pb.fori_loop(0, 2, lambda _, y: heads @ y.mT @ heads, heads), heads @ v

    monkeypatch.setattr(libraries, "multiply", spy)
    args = normal(2, 16, 3, 16), normal(2, 3, 16, 16), normal(2, 3, 16, 16, seed=1)
    agrees(f, *args, slack=10)
    assert len(read) == 6
    assert read[0][1] == read[-1][1]


def _declarations():
    from cuda import pathfinder

    files = {"cublas": "cublas_api.h", "cusolver": "cusolver*.h", "cusparse": "cusparse.h", "cudart": "library_types.h"}
    folders = {name: pathfinder.find_nvidia_header_directory(name) for name in files}
    if not all(folders.values()):
        pytest.skip("NVIDIA's headers come with the cuda extra")
    text = "".join(path.read_text() for name in files for path in Path(folders[name]).glob(files[name]))
    return " ".join(re.sub(r"//.*|/\*[\s\S]*?\*/", "", text).split())


def test_calls_match_the_headers(log, as_if_large, monkeypatch):
    """Widths are compared with the prototypes, and order through the stand-ins, whose parameters have their names."""
    headers = _declarations()
    monkeypatch.setattr(sparse, "LIBRARY_TERMS", 1)
    monkeypatch.setattr(small_matrices, "LARGEST", 0)
    for stack, dtype in (((), "f"), ((), "D"), ((2,), "d"), ((2,), "F")):
        f = lambda a: (solves(a[..., :3, :], a.mT), decompositions(a), linalg.eig(a[..., :3, :]))
        on_gpu(f, matrices(*stack, 4, 3, dtype=dtype))
    on_gpu(lambda a, x: (a @ x, a @ x[0], x @ x), scipy.sparse.eye_array(64, format="csr"), np.eye(64))
    assert len(called(log)) > 30
    for name, number in vars(stand_ins).items():
        assert not name.startswith("CU") or re.search(rf"\b{name} ?= ?{number}\b", headers), name
    widths = {"int": ctypes.c_int, "signed char": ctypes.c_int8, "size_t": ctypes.c_size_t}
    widths |= dict.fromkeys(["int64_t", "long long int"], ctypes.c_int64)
    for name, args in stand_ins.seen.items():
        assert hasattr(load_library(re.match("cublas|cusolver|cusparse", name)[0]), name)
        parameters = re.search(rf"\b{name} ?\(([^()]*)\)", headers)[1].replace("const ", "").split(",")
        parsed = [re.fullmatch(r" ?([\w ]+?) ?([* ]+)(\w+)(\[\])? ?", text).groups() for text in parameters]
        for (type, stars, _, _), argument in zip(parsed, args, strict=True):
            is_enum = re.search(rf"enum \w* ?{{[^}}]*}} ?{type.removesuffix('_t')}(_t)?;", headers)
            wanted = widths.get(type, ctypes.c_int if is_enum else ctypes.c_void_p)
            if hasattr(argument, "_obj"):
                assert "*" in stars
                assert isinstance(argument._obj, wanted | ctypes.Array), (name, type)
            else:
                assert isinstance(argument, ctypes.c_void_p if "*" in stars else wanted), (name, type)
        routine = stand_ins.parse(name)[1]
        if routine.endswith("_bufferSize"):  # it gets what the routine itself does under the same name
            own = stand_ins.seen[name.removesuffix("_bufferSize")]
            names = list(inspect.signature(getattr(stand_ins.OnDevice, routine[:-11])).parameters)[1:]
            for (_, stars, parameter, _), argument in zip(parsed, args, strict=True):
                assert "*" in stars or argument.value == own[names.index(parameter)].value, (name, parameter)
        elif len(args) > 1:
            stand_in = getattr(stand_ins.OnHost, routine, None) or getattr(stand_ins.OnDevice("f"), routine)
            assert list(inspect.signature(stand_in).parameters) == [x[2] for x in parsed], name
