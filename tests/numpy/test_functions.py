"""Each expression is evaluated with NumPy and with pullback as `xp`, then batched, then differentiated."""

import re
import types

import numpy as np
import pytest
import scipy.special

import pullback as pb
from numpy_rows import EVERYDAY, SHAPED_BY_DATA
from tables import leaves

_rng = np.random.default_rng(0)
SHAPES = {"s": (), "u": (3,), "v": (4,), "w": (4,), "m": (3, 4), "n": (4, 2), "q": (3, 3), "t": (2, 3, 4), "z": (0, 3)}
INPUTS = {name: np.asarray(_rng.uniform(0.1, 0.9, shape)) for name, shape in SHAPES.items()} | {
    "f": _rng.standard_normal((3, 4)).astype(np.float32),
    "h": _rng.standard_normal((3, 4)).astype(np.float16),
    "i": _rng.integers(-100, 100, (3, 4), np.int8),
    "j": np.array([2, 0, -1, 2]),
    "k": np.array(1),
    "c": _rng.integers(0, 256, (3, 4), np.uint8),
    "b": _rng.random((3, 4)) < 0.5,
    "g": np.array([np.nan, np.inf, -np.inf, 1.5], np.float32),
}

UNARY = """abs absolute acos arccos arcsin arcsinh arctan arctanh asin asinh atan atanh cbrt ceil cos cosh deg2rad exp
exp2 expm1 fabs floor isfinite isinf isnan log log10 log1p log2 logical_not negative positive rad2deg reciprocal rint
sign sin sinh sqrt square tan tanh trunc"""
BINARY = """add arctan2 atan2 divide divmod equal floor_divide greater greater_equal hypot less less_equal logaddexp
logical_and logical_or logical_xor maximum minimum mod multiply not_equal pow power remainder subtract true_divide"""
BITS = "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor left_shift right_shift"
REDUCTIONS = "all amax amin any count_nonzero logsumexp max mean min prod std sum var"

TABLE = """
xp.acosh(1 + m), xp.arccosh(1 + m), xp.invert(i), xp.bitwise_invert(b), xp.bitwise_not(c)
-m, +m, abs(i), ~b, m + v, 2 - m, m * f, 1 / m, i // 7, 7 % i, divmod(m, v), divmod(2.0, m), 2**m, m**v
i & c, True | b, i ^ 5, c << 2, i >> 1, m < v, m <= 0.5, 0.5 > m, i >= c, i == 3, b != b
np.ones(4) + m, np.float64(2) * f, np.ones(3) @ m, np.ones(4) < m, [1, 2, 3, 4] * m, np.int8(3) ** c
m**2, m**3, m**2.0, m**-1, m**-3, m**0.5, m**0, m**1, m**8, m**9, m**2.5
i**2, i**3, i**2.0, i**0.5, h**5, h**-2, f**-4, g**2, g**0, g**-1, g**0.5
xp.round(10 * m), xp.around(m, 2), (100 * f).round(-1), xp.round(i, -1), xp.round(i, 1)
xp.clip(m, 0.3, 0.6), m.clip(v, w), m.clip(max=0.5), xp.clip(f, min=0), xp.clip(c, -5, 300), xp.clip(i, 0.5, None)
xp.where(b, m, v), xp.where(m > 0.5, 1, f), xp.where(i, 1.0, 0), xp.where(True, c, i)
xp.nan_to_num(g), xp.nan_to_num(g, nan=1, posinf=2, neginf=3), xp.nan_to_num(i), xp.nan_to_num(m)
xp.isnan(g), xp.isinf(g), xp.isfinite(g), xp.logaddexp(g, g[:, None]), xp.maximum(g, 0)
xp.isclose(g, g[:, None]), xp.isclose(g, g, equal_nan=True), xp.isclose(f, 0.5, atol=0.3), xp.isclose(c, i, 0.5)
xp.allclose(m, m + 1e-9), xp.allclose(m, v), xp.array_equal(m, m), xp.array_equal(m, v), xp.array_equal(g, g, True)
m.sum(), m.mean(0), m.var(1, ddof=1), m.std(keepdims=True), xp.std(m, correction=1), m.max(1), m.min(), m.prod(0)
b.any(0), b.all(1), i.sum(dtype=xp.int8), f.mean(dtype=xp.float64), s.sum(), m.sum(())
z.sum(0), z.prod(0), z.any(0), z.all(0), z.max(1), z.mean(0), z.var(0), z.cumsum(0)
xp.argmax(m), xp.argmin(m, 1), t.argmax(-2, keepdims=True), t.argmin(keepdims=True), b.argmax(1), g.argmax()
xp.cumsum(m), m.cumsum(1), xp.cumprod(m, 0), c.cumprod(-1), b.cumsum(0), s.cumsum(), i.cumsum(dtype=xp.float32)
xp.matmul(m, n), m @ v, u @ m, v @ w, t @ n, t @ v, u @ t, t[:, None] @ t.mT, t[:1] @ t.mT, z.T @ z, z @ u
i @ c.T, b @ b.T, h @ h.T, f @ v
xp.dot(m, n), v.dot(w), xp.dot(t, v), xp.dot(q, t), xp.dot(s, m), xp.dot(f, 2)
xp.inner(t, m), xp.inner(m, s), xp.outer(m, v), xp.vecdot(t, v), xp.vecdot(t, m[:1]), xp.vecdot(m, u, axis=0)
xp.tensordot(t, m), xp.tensordot(m, n, 1), xp.tensordot(u, v, 0), xp.tensordot(t, n, ([0, -1], [1, 0]))
xp.cross(u, q), xp.cross(m, u, axisa=0), xp.cross(q, q.T, axis=0), xp.cross(t, u, 1, 0, 1)
xp.einsum("ij,jk", m, n), xp.einsum("ij, jk -> ki", m, n), xp.einsum("ji", m), xp.einsum("aB", m), xp.einsum("ij->", i)
xp.einsum("ii", q), xp.einsum("ii->i", q), xp.einsum("ii,ij->j", q, m), xp.einsum("iii->i", q * u[:, None, None])
xp.einsum("...j,...j", t, m), xp.einsum("i...,i->...", m, u), xp.einsum("a...b->b...", t), xp.einsum(",i", s, v)
xp.einsum("ij,ij->ij", m[:1], m[:, :1]), xp.einsum("ij,j->i", m[:, :1], v), xp.einsum("ij,kl->i", m, n)
xp.einsum("i,ij,jk,lk", u, m, n, n), xp.einsum("j,j,j->j", v, w, v), xp.einsum("i,j,k->kij", u, v, w)
xp.einsum(m, [0, 1], n, [1, 2]), xp.einsum(t, [..., 30], v, [30], [...]), xp.einsum("ij,j", f, v, optimize="greedy")
xp.trace(q), t.trace(1, 1, 2), xp.trace(i), xp.diagonal(t, -1, 2, 0), m.diagonal(9), xp.diag(m, 1)
xp.diag(u), xp.diag(u, 2), xp.diag(g, -1), xp.diag(b[0]), xp.tril(t), xp.triu(m, 1), xp.tril(v, -1), xp.triu(b)
xp.reshape(t, (4, -1)), t.reshape(6, 4), t.reshape([-1]), m.reshape((2, 6), order="F"), z.reshape(-1, 1), s.reshape(())
xp.ravel(t), m.ravel("F"), m.flatten(), xp.copy(m), m.copy(), xp.astype(f, xp.float16), (9 * f).astype(int)
xp.transpose(t), t.transpose(1, 0, 2), t.transpose((2, 0, -2)), t.T, xp.permute_dims(t, (1, 2, 0))
xp.swapaxes(t, 0, -1), t.swapaxes(1, 1), xp.matrix_transpose(t), xp.moveaxis(t, 0, -1), xp.moveaxis(t, (0, 1), (2, 0))
xp.squeeze(t[:1, :, :1]), t[:1, :1].squeeze(1), xp.expand_dims(m, -1), xp.expand_dims(m, (3, 0))
xp.broadcast_to(v, (2, 3, 4)), xp.broadcast_arrays(u[:, None], v, 1), xp.atleast_1d(s), xp.atleast_2d(s, v, t)
xp.shape(m), xp.ndim([[1]]), xp.size(t), xp.size(t, -1), list(m), tuple(v)
xp.concatenate([m, f]), xp.concat((m, q), axis=-1), xp.concatenate([m, v], None), xp.concatenate([z, q])
xp.stack([v, w]), xp.stack((m, f, i), axis=-1), xp.stack([s, 2]), xp.stack(m, 1), xp.stack([i, c], dtype=xp.float32)
xp.hstack([v, s]), xp.hstack([m, q]), xp.vstack([v, m]), xp.column_stack([u, m]), xp.unstack(t, axis=1)
xp.split(m, 2, axis=1), xp.split(v, [1, 3, 9]), xp.split(v, [3, -3]), xp.flip(t), xp.flip(t, (0, -1)), xp.flip(z)
xp.roll(m, 5), xp.roll(m, -1, 1), xp.roll(t, (1, 2), (0, 2)), xp.roll(m, 1, (0, 1)), xp.roll(z, 1, 0), xp.roll(v, k)
xp.tile(v, 2), xp.tile(m, (2, 1, 2)), xp.tile(t, (2, 0)), xp.repeat(m, 2), m.repeat(3, 0), m.repeat([1, 0, 2], 0)
xp.pad(m, 1), xp.pad(m, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4))), xp.pad(i, (1, 2), constant_values=7)
xp.pad(m, (2, 5), "edge"), xp.pad(m, (7, 1), "reflect"), xp.pad(m, (0, 6), "symmetric"), xp.pad(v, 9, "wrap")
xp.diff(m), xp.diff(m, 2, 0), xp.diff(b), xp.diff(v, 9), xp.diff(v, 0), xp.diff(m, prepend=0, append=q)
xp.take(m, j), m.take([[0], [1]], 1), xp.take(v, 2), xp.take(v, i, mode="wrap"), xp.take(v, i, mode="clip")
xp.take_along_axis(m, j[None], 0), xp.take_along_axis(m, j[:3, None], 1), xp.take_along_axis(m, j, None)
t[1], t[:, ::-2, None], t[..., 1:3], t[k], t[:, k, 1:], t[k, :, j], m[j, j], m[j[:, None], j], v[k + xp.arange(2)]
xp.asarray([[s, 1], [2 * s, 3]]), xp.array([v, w], xp.float32), xp.array([f[0, 0], 0.5]), xp.array(v, ndmin=3)
xp.asarray(1), xp.asarray([True]), xp.array([]), xp.array(range(3)), xp.array([1.7], int), xp.asarray(2**63)
xp.zeros(3), xp.ones((2, 0), bool), xp.full((2, 4), v), xp.full(2, 7), xp.full(2, s), xp.full((), 1e9, xp.float16)
xp.zeros_like(i), xp.ones_like(f, int), xp.full_like(i, 2.5), xp.ones_like(0.5), xp.zeros_like(f, shape=2)
xp.empty((2, 3)).shape, xp.empty_like(m).shape, xp.eye(3), xp.eye(2, 4, 1, int), xp.identity(2), xp.tri(3, 4, -1)
xp.arange(4), xp.arange(9, 2, -3), xp.arange(0, 1, 0.1), xp.arange(3, 1), xp.arange(1, 5, dtype=xp.float16)
xp.arange(2.5), xp.arange(255, 256, dtype=xp.uint8), xp.arange(9, 0, -2, dtype=xp.uint8), xp.arange(600)
xp.linspace(0, 1), xp.linspace(s, v, 3, axis=1), xp.linspace(0, f[0], 4, False, True), xp.linspace(2, 3, 1)
xp.linspace(-3, 3, 5, dtype=int), xp.linspace(0, 1, 0), xp.meshgrid(u, v, j), xp.meshgrid(u), xp.meshgrid()
xp.meshgrid(u, v, indexing="ij"), xp.meshgrid(u, v, sparse=True)
"""
ROWS = [
    *TABLE.strip().splitlines(),
    *(f"xp.{name}(m), xp.{name}(f)" for name in UNARY.split()),
    *(f"xp.{name}(m, v), xp.{name}(f, 0.5)" for name in BINARY.split()),
    *(f"xp.{name}(i, c % 8), xp.{name}(c, 3)" for name in BITS.split()),
    *(f"xp.{name}(t), xp.{name}(t, (-1, 0), keepdims=True), xp.{name}(f, 1)" for name in REDUCTIONS.split()),
]
CONSTANTS = """bool bool_ e float16 float32 float64 inf int8 int16 int32 int64 nan newaxis pi uint8 uint16
uint32 uint64"""
CONSTANTS += " complex64 complex128"
TESTED_APART = """
result_type broadcast_shapes can_cast isdtype from_dlpack __array_api_version__ __array_namespace_info__
fill_diagonal put_along_axis roots iscomplexobj isrealobj real_if_close
"""
REFERENCE = types.SimpleNamespace(**vars(np), logsumexp=scipy.special.logsumexp)


def parse(row):
    """The row as a function of `xp` and the inputs that it names, and those inputs."""
    names = [name for name in compile(row, "row", "eval").co_names if name in INPUTS]
    function = eval(f"lambda xp, {', '.join(names)}: ({row})", {"np": np})
    return lambda xp, *args: function(REFERENCE if xp is np else xp, *args), [INPUTS[name] for name in names]


@pytest.mark.parametrize("row", ROWS)
def test_values(row, agrees, transform):
    function, args = parse(row)
    agrees(function, *args, transform=transform)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", [row for row in ROWS if parse(row)[1]])
def test_vmap(row, same):
    function, args = parse(row)
    lanes = [args, [np.roll(x, 1) for x in args]]
    batched = pb.vmap(lambda *xs: leaves(function(pb, *xs)))(*map(np.stack, zip(*lanes, strict=True)))
    expected = [leaves(function(np, *lane)) for lane in lanes]
    same(batched, [np.stack(results) for results in zip(*expected, strict=True)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", [row for row in ROWS if any(x.dtype == float for x in parse(row)[1])])
def test_derivatives_match_finite_differences_of_numpy(row):
    function, args = parse(row)
    rng = np.random.default_rng(1)
    directions = [rng.standard_normal(x.shape) if x.dtype == float else None for x in args]

    def total(xp, step):
        moved = [xp.asarray(x) if d is None else x + step * d for x, d in zip(args, directions, strict=True)]
        results = [xp.nan_to_num(xp.ravel(y)) for y in leaves(function(xp, *moved))]
        return sum((y * np.cos(np.arange(y.size))).sum() for y in results if y.dtype == float) + 0 * step

    along = lambda step: total(pb, step)
    expected = pytest.approx((total(np, 1e-6) - total(np, -1e-6)) / 2e-6, rel=1e-6, abs=1e-6)
    assert pb.grad(along)(0.0).item() == expected
    assert pb.jvp(along, 0.0, 1.0)[1].item() == expected


@pytest.mark.parametrize("name", CONSTANTS.split())
def test_constants(name):
    assert getattr(pb, name) is getattr(np, name)


def test_result_type():
    for operands in [(np.int8, np.uint8), ("float16", 1.0), (INPUTS["i"], 1), (INPUTS["b"], 1.0), (float, np.float32)]:
        assert pb.result_type(*operands) == np.result_type(*operands)


def test_every_public_name_is_covered_and_documented():
    covered = {
        *re.findall(r"xp\.(\w+)", " ".join(ROWS + EVERYDAY + SHAPED_BY_DATA)),
        *CONSTANTS.split(),
        *TESTED_APART.split(),
    }
    assert sorted(covered) == sorted(pb.numpy.__all__)
    assert all(getattr(pb, name).__doc__ for name in covered - set(CONSTANTS.split()))


def test_methods_are_declared_as_installed():
    from pullback.core.array_methods import ArrayMethods

    declared = set(vars(ArrayMethods)) | set(ArrayMethods.__annotations__)
    assert declared - {"__annotations__", "__doc__", "__module__", "__slots__"} == set(pb.numpy.methods.members())


@pytest.mark.parametrize("name", [*REDUCTIONS.split(), "argmax", "cumsum", "cumprod"])
@pytest.mark.parametrize("input", "hicb")
def test_reductions_of_narrow_dtypes(name, input, agrees):
    if name == "logsumexp" and input != "h":
        agrees(lambda xp, x: scipy.special.logsumexp(1.0 * x) if xp is np else pb.logsumexp(x), INPUTS[input])
    else:
        agrees(parse(f"xp.{name}({input}, 0)")[0], INPUTS[input])
