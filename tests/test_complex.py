"""Complex numbers: values against NumPy, derivatives against differences, and compiled code against both."""

import itertools

import numpy as np
import pytest
import scipy.linalg

import pullback as pb

ELEMENTARY = ["sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "abs", "sign", "reciprocal", "square"]
ELEMENTARY += ["conj", "angle", *map("".join, itertools.product(["", "arc"], ["sin", "cos", "tan"], ["", "h"]))]


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]


def assert_close(got, expected, tolerance=1e-11):
    got, expected = (list(x) if isinstance(x, tuple | list) else [x] for x in (got, expected))
    for a, b in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def check(f, expected, *args):
    """The values, two orders of derivatives in both modes, and then the same compiled."""
    args = list(map(pb.asarray, args))
    assert_close(f(*args), expected)
    pb.testing.check_grads(f, args)

    def everything(*args):
        out, pullback = pb.vjp(f, *args)
        return [*(out if isinstance(out, list | tuple) else [out]), *pullback(out)]

    assert_close(pb.jit(everything)(*args), everything(*args), 1e-9)


@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_derivatives(name):
    z = 1.5 * sample(9)
    assert_close(getattr(pb, name)(z), getattr(np, name)(z))
    pb.testing.check_grads(getattr(pb, name), [z])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_compiled_elementary_functions_are_accurate_everywhere(dtype):
    """On both sides of each branch cut, near the branch points, and at tiny and huge sizes."""
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny * 8, 1e-12, 1e-4, 0.3, 0.6, 0.8, 0.999, 1, 1.001, 2.5, 30, 1e12, limits.max / 8]
    line = np.array([*sizes, *(-np.array(sizes))], limits.dtype)
    z = np.array(list(itertools.product(line, line))).view(dtype).ravel()
    functions = {name: (getattr(pb, name), getattr(np, name)) for name in ELEMENTARY}
    series = lambda z: sum(-((-z) ** k) / k for k in range(1, 8))
    functions["log1p"] = pb.log1p, lambda z: np.where(abs(z) < 1e-3, series(z), np.log1p(z))  # NumPy's cancels
    functions["divide"] = (lambda z: z / z[::-1][np.arange(z.size) // 3],) * 2
    del functions["square"], functions["exp2"]  # by their nature, these lose accuracy at large arguments
    results = pb.jit(lambda z: {name: ours(z) for name, (ours, _) in functions.items()})(z)
    with np.errstate(all="ignore"):
        for name, (_, theirs) in functions.items():
            expected = theirs(z.astype(np.clongdouble))
            errors = abs(np.asarray(results[name]) - expected)
            wrong = (abs(expected) < limits.max) & ~(errors <= 12 * limits.eps * abs(expected) + limits.tiny)
            assert not wrong.any(), (name, z[wrong][:4], results[name][wrong][:4], expected[wrong][:4])


def assigned(xp, z):
    z = z.copy()
    z[[0, 2], 1] = z[1, :2] * 2j
    z[1:, ::2] += 1.5
    return z


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, z: [z / z[0], z ** z[1], 2**z, z**3, z**-2.5, z**1j, 1j - z, z.real * z, z.imag + z.astype(complex)],
        lambda xp, z: [
            z.sum(0),
            z.prod(),
            z.prod(0),
            z.cumsum(1),
            z.cumprod(1),
            z.mean(),
            z.var(0),
            z.std(),
            z[:0].prod(0),
        ],
        lambda xp, z: [
            z @ z.T,
            xp.vdot(z, z**2),
            xp.vecdot(z, z[0]),
            xp.einsum("ij,kj,k", z, z, z[:, 0]),
            z @ z[0].real,
        ],
        lambda xp, z: [
            z[[2, 0, 0], 1:],
            xp.where(z.real > 0, z, 1j),
            xp.concatenate([z, z.real]),
            xp.pad(z, 1),
            assigned(xp, z),
        ],
        lambda xp, z: [
            xp.correlate(z[0], z[1, :2]),
            xp.convolve(z[0], z[1]),
            xp.cov(z),
            xp.nanvar(z),
            xp.polyval(z[0], z),
        ],
        lambda xp, z: [
            xp.linspace(z[0], 2j, 3),
            xp.trapezoid(z),
            xp.average(z, 0, [1, 2, 3]),
            xp.nan_to_num(z),
            xp.round(z, 1),
        ],
    ],
    ids=["arithmetic", "reductions", "products", "indexing", "statistics", "curves"],
)
def test_functions(f):
    z = sample(3, 5)
    check(lambda z: f(pb, z), f(np, z), z)


def positive(a):
    return a @ a.conj().T + 1.0 * np.eye(len(a))


def halves_of_svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return [s, (u * np.arange(len(s))) @ vh, abs(u), xp.linalg.svdvals(a)]


MATRIX_FUNCTIONS = {
    "solve": lambda xp, a: [xp.linalg.solve(a, a[0]), xp.linalg.inv(a), xp.linalg.matrix_power(a, -2)],
    "det": lambda xp, a: [xp.linalg.det(a), xp.linalg.det(a[:3, :3]), *xp.linalg.slogdet(a)],
    "cholesky": lambda xp, a: [xp.linalg.cholesky(positive(a)), xp.linalg.cholesky(positive(a), upper=True)],
    "eigh": lambda xp, a: [(lambda w, v: (v * w**2) @ v.conj().T)(*xp.linalg.eigh(a)), xp.linalg.eigvalsh(a, "U")],
    "eig": lambda xp, a: [(lambda w, v: abs(v) ** 2 @ w)(*xp.linalg.eig(a)), (xp.linalg.eigvals(a) ** 3).sum()],
    "svd": lambda xp, a: halves_of_svd(xp, a[:, :2]) + halves_of_svd(xp, a[:3]),
    "qr": lambda xp, a: [*xp.linalg.qr(a[:, :2]), *xp.linalg.qr(a[:3]), xp.linalg.qr(a[:, :2], "complete")[1]],
    "pinv": lambda xp, a: [xp.linalg.pinv(a[:2]), *xp.linalg.lstsq(a[:, :2], a[:, 3])[:2]],
    "norm": lambda xp, a: (
        [xp.linalg.norm(a, p) for p in (None, 1, "nuc")] + [xp.linalg.norm(a[0], 3), xp.linalg.cond(a)]
    ),
}


@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_linalg(name):
    f, a = MATRIX_FUNCTIONS[name], sample(4, 4)
    check(lambda a: f(pb, a), f(np, a), a)
    narrow = a.astype(np.complex64)
    assert_close(
        pb.jit(pb.vmap(lambda a: f(pb, a)))(narrow[None]),
        [np.asarray(y)[None] for y in f(pb, pb.asarray(narrow))],
        1e-3,
    )


def test_the_functions_that_scipy_has():
    def f(library, a):
        solves = [library.solve_triangular(a, a[0], trans, lower) for trans in "NTC" for lower in (False, True)]
        return [*solves, library.expm(a), *(library.cho_solve((a, lower), a[0]) for lower in (False, True))]

    a = sample(3, 3) * (1 - np.eye(3)) + 2 * np.eye(3)
    check(lambda a: f(pb.linalg, a), f(scipy.linalg, a), a)


def test_matrices_that_are_singular_empty_or_not_finite(transform):
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        transform(pb.linalg.inv)(np.ones((2, 2), complex))
    assert_close(transform(pb.linalg.svd)(np.ones((2, 0), complex))[0], np.eye(2, dtype=complex))
    values = transform(pb.linalg.eigvals)(np.array([[[np.nan, 0], [0, 1]], [[0, -1], [1, 0]]]))
    assert pb.isnan(values[0]).all()
    assert_close(np.sort(values[1].imag), np.array([-1.0, 1.0]))


def test_loops_and_branches():
    def f(z):
        step = lambda c, x: (pb.cond(x.real > 0, lambda: pb.sin(c) * x, lambda: c + x.conj()), c * c)
        last, squares = pb.scan(step, 0.5j, z)
        return pb.while_loop(lambda s: abs(s) < 20, lambda s: s * (2 + z[0] / 9) + last, squares.sum())

    c, total, z = 0.5j, 0, sample(4)
    for x in z:
        c, total = np.sin(c) * x if x.real > 0 else c + x.conj(), total + c * c
    while abs(total) < 20:
        total = total * (2 + z[0] / 9) + c
    check(f, total, z)
    assert_close(pb.vjp(pb.jit(f), z)[1](1j), pb.vjp(f, z)[1](1j))  # the stacks cross between two native calls
    lanes, loss = sample(3, 4), lambda z: abs(f(z))
    assert_close(pb.jit(pb.vmap(pb.grad(loss)))(lanes), np.stack([pb.grad(loss)(z) for z in lanes]))
    assert_close(pb.jit(lambda z: pb.hvp(loss, z, z))(z), pb.hvp(loss, z, z))


def by_tape(f, z):
    z = pb.array(z)
    z.attach_grad()
    with pb.autograd.record():
        y = f(z)
    y.backward()
    return z.grad


def by_graph(f, z):
    graph = pb.graph.Graph()
    x = graph.input(z)
    return graph.compile([pb.graph.grad(f(x), x)]).execute()[0]


def test_a_gradient_is_the_direction_of_steepest_ascent():
    z, c = sample(3), 2 - 3j
    f, expected = lambda z: (c * z).real.sum() + pb.vdot(z, z).real, np.conj(c) + 2 * z
    ways = [pb.grad(f), pb.jit(pb.grad(f)), pb.grad(pb.jit(f)), pb.jacrev(f), lambda z: by_tape(f, z)]
    ways += [pb.jit(lambda z: by_tape(f, z)), lambda z: by_graph(f, z), lambda z: pb.autograd.grad_and_loss(f)(z)[0][0]]
    for gradient in ways:
        assert_close(gradient(z), expected)
    assert_close(pb.hvp(f, z, 1j * z), 2j * z)
    assert_close(pb.hvp(lambda z: pb.linalg.norm(z) ** 2, np.array([0, 1j]), np.array([1j, 0])), np.array([2j, 0]))


def test_cotangents_are_conjugated_and_tangents_are_not():
    z, v = sample(3), sample(3, seed=1)
    assert_close(pb.jvp(pb.sin, z, v)[1], np.cos(z) * v)
    assert_close(pb.linearize(pb.sin, z)[1](v), np.cos(z) * v)
    assert_close(pb.vjp(pb.sin, z)[1](v), [np.cos(z).conj() * v])
    x = pb.asarray(z)
    x.attach_grad()
    with pb.autograd.record():
        first = pb.autograd.grad(pb.sin(x), x, v, create_graph=True)
    assert_close(first, np.cos(z).conj() * v)
    first.backward(v)
    assert_close(x.grad, -np.sin(z).conj() * v * v.conj())


def test_custom_rules():
    backward = pb.custom_vjp(pb.sin)
    backward.defvjp(lambda z: (pb.sin(z), z), lambda z, ct: (ct * pb.cos(z).conj(),))
    forward = pb.custom_jvp(pb.sin)
    forward.defjvps(lambda t, out, z: t * pb.cos(z))
    z = sample(3)
    check(lambda z: backward(1j * z) * forward(z), np.sin(1j * z) * np.sin(z), z)


def test_python_numbers_are_weak(transform):
    f = transform(lambda x, c: x * c)
    assert [f(pb.ones(1, dtype), 2j).dtype for dtype in ("bfloat16", "float32", "int8", "complex64")] == [
        pb.complex64, pb.complex64, pb.complex128, pb.complex64,
    ]  # fmt: skip
    assert [complex(f(pb.asarray(2.0), c)) for c in (1j, 3 + 1j)] == [2j, 6 + 2j]


def test_tests_and_the_zero_rule(transform):
    z = np.array([complex(np.inf, np.nan), complex(0, np.nan), 1.5e308 + 1.5e308j, 0, 1j])
    f = lambda xp, z: [xp.isinf(z), xp.isnan(z), xp.isfinite(z), z == 1j, z != 0, z.astype(bool), xp.isclose(z[3:], 1j)]
    assert_close(transform(lambda z: f(pb, z))(pb.asarray(z)), f(np, z))
    guarded = pb.grad(lambda z: pb.where(z != 0, pb.log(z), 0).real.sum())
    assert_close(transform(guarded)(z[3:]), z[3:])


def test_state_is_updated(transform):
    state = pb.asarray(sample(3))

    def turn():
        state[...] = state * 1j

    step = transform(turn)
    step(), step(), step()
    assert_close(state, -1j * sample(3))


@pytest.mark.parametrize(
    "f",
    [lambda z: z < 1, lambda z: z >= z, lambda z: pb.maximum(z, z), pb.max, pb.argmin, pb.sort, pb.floor, pb.median,
     pb.special.erf, pb.special.expit, pb.nn.relu, pb.nn.softmax, pb.logsumexp, lambda z: z.clip(0, 1), pb.fft.rfft,
     lambda z: z.astype(float), lambda z: pb.zeros(2).fill(z), pb.grad(pb.sum), pb.jacfwd(abs), pb.jacrev(pb.sin),
     lambda z: by_tape(pb.sum, z), lambda z: pb.optim.SGD([z], 0.1), lambda z: pb.random.normal(z),
     lambda z: pb.minimize(pb.linalg.norm, z)],
)  # fmt: skip
def test_what_needs_real_numbers_says_so(transform, f):
    with pytest.raises(TypeError, match=r"complex.*test_complex\.py"):
        transform(f)(pb.asarray([1j, 2]))


def test_saving(tmp_path):
    z = sample(2, 3)
    given = [pb.asarray(z).T, z.astype(np.complex64), z[0, 0], z[:0], pb.jit(lambda c: c)(1j), complex(np.inf, -2)]
    pb.save(tmp_path / "z", given)
    loaded = pb.load(tmp_path / "z")
    assert_close(loaded, given, 0)
    assert (loaded[4] * np.float32(1)).dtype == pb.complex64
    assert type(loaded[5]) is complex


def test_log1p_and_expm1_are_accurate_near_zero(transform):
    z = np.array([1e-20 + 2e-20j, -3e-9j])
    np.testing.assert_allclose(transform(pb.log1p)(z).real, (z - z * z / 2).real, rtol=1e-14)
    np.testing.assert_allclose(transform(pb.expm1)(z).real, (z + z * z / 2).real, rtol=1e-14)


def test_sparse_matrices(transform):
    a, z = sample(3, 4) * np.eye(3, 4, 1), sample(4)
    f = lambda a, z: abs(a @ z + a.sum(1)).sum()
    assert_close(transform(pb.value_and_grad(f, 1))(pb.asarray(a).tostype("csr"), z), pb.value_and_grad(f, 1)(a, z))
    by_matrix = transform(pb.grad(lambda a: abs(a @ z).sum()))(pb.asarray(a.real).tostype("csr"))
    assert_close(by_matrix.tostype("default"), pb.grad(lambda a: abs(a @ z).sum())(a.real))


def test_checkpoints():
    f = lambda z, **options: abs(pb.scan(lambda c, x: (pb.sin(c) * x, None), 0.5j, z, **options)[0])
    assert_close(pb.jit(pb.grad(lambda z: f(z, checkpoints=2)))(sample(6)), pb.grad(f)(sample(6)))
