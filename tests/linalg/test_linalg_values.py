"""`pb.linalg` against NumPy and SciPy: values, batches and derivatives, eager and compiled."""

import re
import types

import numpy as np
import pytest
import scipy.linalg

import pullback as pb
from tables import Table, assert_same

_rng = np.random.default_rng(0)
SHAPES = {"v": (4,), "u": (3,), "b": (4, 2), "tall": (5, 3), "wide": (3, 4), "bs": (3, 1, 4, 2), "talls": (2, 4, 2)}
INPUTS = {name: _rng.standard_normal(shape) for name, shape in SHAPES.items()} | {
    "a": _rng.standard_normal((4, 4)) / 2 + np.diag([2, 3, 4, 5]),  # neither symmetric nor triangular
    "stack": _rng.standard_normal((2, 4, 4)) / 2 + 3 * np.eye(4),
    "big": _rng.standard_normal((2, 18, 18)) / 9 + np.eye(18),
    "f": (_rng.standard_normal((4, 4)) / 4 + np.diag([1, 1.5, 2, 2.5])).astype(np.float32),
    "i": np.array([[2, 1], [1, 3]]),
    "none": np.zeros((0, 3, 3)),
    "void": np.zeros((2, 0, 0)),
    "thin": np.zeros((3, 0)),
}


def _triangular(a, b, trans=0, lower=False, unit_diagonal=False):
    a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a) if unit_diagonal else a
    a = np.tril(a) if lower else np.triu(a)
    return np.linalg.solve(a if trans in (0, "N") else a.mT, b)


def _eigen(result):
    """Results without the signs that a decomposition may choose."""
    return result[0], result[1] * result[1][..., :1, :]


def _singular(result):
    u, s, vt = result
    k, signs = s.shape[-1], result[0][..., :1, : s.shape[-1]]
    rest = u[..., k:], vt[..., k:, :].mT
    return u[..., :k] * signs, s, vt[..., :k, :].mT * signs, [x @ x.mT for x in rest]


def _complete(result):
    (q, r), k = result, min(result[1].shape[-2:])
    return q[..., :k], r, q[..., k:] @ q[..., k:].mT


def _lstsq(*args, **options):
    x, residuals, rank, s = np.linalg.lstsq(*args, **options)
    return x, residuals, np.int64(rank), s


_scipy = {"expm": scipy.linalg.expm, "cho_solve": scipy.linalg.cho_solve, "solve_triangular": _triangular}
REFERENCE = types.SimpleNamespace(linalg=types.SimpleNamespace(**vars(np.linalg) | _scipy | {"lstsq": _lstsq}))
TABLE = Table(INPUTS, REFERENCE, {"eigen": _eigen, "singular": _singular, "complete": _complete}, slack=10)
ROWS = """
L.solve(a, v), L.solve(a, b), L.solve(i, i)
L.solve(stack, v), L.solve(stack, bs), L.solve(a[None], talls), L.solve(f, f[0])
L.inv(a), L.inv(stack), L.inv(a[:1, :1]), L.inv(f)
L.solve_triangular(a, v), L.solve_triangular(a, b, "T"), L.solve_triangular(f, f, lower=True)
L.solve_triangular(stack, b, 1, True), L.solve_triangular(stack, v, unit_diagonal=True)
L.cho_solve((a, True), v), L.cho_solve((a, False), b), L.solve_triangular(big, big[0, 0])
L.cholesky(a), L.cholesky(stack, upper=True), L.cholesky(f)
L.det(a), L.det(f), L.det(i), L.det(big)
L.det(a[:3, :3]), L.det(stack[:, 1::-1, :2]), L.det(a[:1, :1])
L.slogdet(a[::-1]), L.slogdet(-stack[:, :3, :3]), L.slogdet(f)
eigen(L.eigh(a)), eigen(L.eigh(stack, "U")), L.eigvalsh(stack), eigen(L.eigh(f))
L.qr(a), L.qr(tall), L.qr(f, "r")
L.qr(wide), complete(L.qr(talls, "complete"))
singular(L.svd(a)), L.svdvals(talls), L.svd(a, compute_uv=False, hermitian=True), L.svdvals(f)
singular(L.svd(talls)), singular(L.svd(tall, False))
singular(L.svd(wide))
L.pinv(0 * i), L.pinv(talls), L.pinv(wide), L.pinv(f), L.pinv(a, hermitian=True)
L.pinv(b @ b.T[:, :3], 1e-10), L.matrix_rank(b @ b.T, rtol=1e-10), L.matrix_rank(stack, 3.0), L.matrix_rank(v)
L.lstsq(tall, tall[:, 0] ** 2), L.lstsq(wide, wide[:, :2] ** 2), L.lstsq(b, a, rcond=-1)
L.expm(-a), L.expm(stack.mT - 2 * stack), L.expm(f / 9)
L.matrix_power(a / 4, 5), L.matrix_power(stack, -2), L.matrix_power(i, 0), L.matrix_power(i, 6)
L.norm(bs), L.norm(v, 1), L.norm(b, 3, 0), L.norm(v, -np.inf), L.norm(b, 0, 1, True), L.norm(v, -1.5), L.norm(i)
L.norm(a, "fro"), L.norm(wide, "nuc"), L.norm(talls, 1, (2, 0), True), L.norm(tall, -2), L.norm(wide, np.inf)
L.vector_norm(bs, axis=(0, -1), ord=4, keepdims=True), L.vector_norm(f), L.matrix_norm(talls, keepdims=True, ord=2)
L.cond(tall), L.cond(stack, -2), L.cond(a, 1), L.cond(i * i[0, 0] * 0, "fro")
L.cross(u, tall), L.diagonal(talls, offset=-1), L.trace(stack, offset=1), L.outer(u, v), L.matmul(a, b)
L.vecdot(a, v), L.tensordot(a, b, axes=1), L.matrix_transpose(talls), L.multi_dot([u, wide, a, b])
""".replace("L.", "xp.linalg.").strip().splitlines()  # fmt: skip
EMPTY = """
L.solve(none, u), L.solve(a, a[:, :0]), L.solve(void, void), L.inv(none), L.inv(void), L.solve_triangular(void, void)
L.det(void), L.det(none), L.slogdet(void), L.cholesky(none), L.cholesky(void), L.eigh(none), L.eigh(void)
L.qr(thin), L.qr(thin.T), L.qr(thin, "complete"), L.svd(thin), L.svd(thin.T, False), L.svd(none), L.pinv(thin)
L.norm(thin), L.norm(thin, 1, 1), L.norm(thin, axis=0), L.matrix_power(void, 3), L.expm(void), L.lstsq(thin, u)[::2]
""".replace("L.", "xp.linalg.").strip().splitlines()  # fmt: skip


@pytest.mark.parametrize("row", ROWS + EMPTY)
def test_values(row):
    TABLE.check_values(row)


@pytest.mark.parametrize("row", ROWS + EMPTY)
def test_vmap(row):
    TABLE.check_vmap(row, lambda x: x + x * x.dtype.type(0.1) * (x > 0))


@pytest.mark.parametrize("row", ROWS + EMPTY)
def test_derivatives(row):
    TABLE.check_derivatives(row)


def test_every_public_name_is_covered_and_documented():
    complex_valued = {"eig", "eigvals"}  # see test_complex.py
    assert {"LinAlgError", *complex_valued, *re.findall(r"linalg\.(\w+)", " ".join(ROWS))} == set(pb.linalg.__all__)
    assert all(getattr(pb.linalg, name).__doc__ for name in pb.linalg.__all__)


def test_float16_is_computed_in_float32():
    names = ["inv", "cholesky", "det", "eigvalsh", "svdvals", "pinv", "expm", "norm", "cond"]
    half = INPUTS["f"].astype(np.float16)
    function = lambda a: [pb.linalg.solve(a, a[0]), *(getattr(pb.linalg, name)(a) for name in names)]
    wide = half.astype(float)
    expected = [np.linalg.solve(wide, wide[0]), *(getattr(REFERENCE.linalg, name)(wide) for name in names)]
    for run in (function, pb.jit(function)):
        assert_same(run(half), [x.astype(np.float16) for x in expected])


@pytest.mark.parametrize("shape", [(150, 150), (300, 70), (40, 300)])
def test_work_arrays_suffice_for_blocked_algorithms(shape):
    a = np.random.default_rng(1).standard_normal(shape)

    def rebuilt(a):
        k = min(shape)
        (u, s, vt), (w, v) = pb.linalg.svd(a), pb.linalg.eigh(a @ a.T)
        products = [pb.matmul(*pb.linalg.qr(a, mode)) for mode in ("reduced", "complete")]
        return [*products, u[:, :k] * s @ vt[:k]], v * w @ v.T, pb.linalg.svdvals(a), pb.linalg.eigvalsh(a @ a.T)

    expected = [a] * 3, a @ a.T, np.linalg.svdvals(a), np.linalg.eigvalsh(a @ a.T)
    assert_same(pb.jit(rebuilt)(a), expected, slack=1000)
