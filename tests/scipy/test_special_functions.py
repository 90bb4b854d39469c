"""`pb.scipy.special`: SciPy's values, and mpmath's derivatives at points where the usual formulas fail."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special

import pullback as pb
from primitives.table import borrowed
from pullback.scipy import special


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def upper_gamma(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def upper_beta(a, b, x):
    return lower_beta(b, a, 1 - x)


def inverse(function, name):
    def solve(*args):
        start = mp.mpf(getattr(scipy.special, name)(*map(float, args)))
        return mp.findroot(lambda x: function(*args[:-1], x) / args[-1] - 1, (start, start * (1 - 1e-12)))

    return solve


def regular(sign):
    return lambda n, x: x ** int(n) / mp.fac2(2 * n + 1) * mp.hyp0f1(n + 1.5, sign * x * x / 4)


def spherical(function):
    return lambda n, x: mp.sqrt(mp.pi / 2) / mp.sqrt(x) * function(n + 0.5, x)


def boxcox(x, power):
    return mp.expm1(power * mp.log(x)) / power if power else mp.log(x)


def log_of_inverse_boxcox(y, power):
    return mp.log1p(power * y) / power if power else y


def jacobi(kind):
    return lambda u, m: mp.ellipfun(kind, u, m=m)


# A name, with the number of the result if there are several: its definition, and points.
CASES = {
    "jv": (mp.besselj, [(1, 0), (2, 0), (2.5, 1e-3), (-3, -2), (40, 3), (0.3, 500)]),
    "yv": (mp.bessely, [(0.5, 1e-3), (-1.3, 4), (2.2, 300)]),
    "iv": (mp.besseli, [(1, 0), (2, -3), (0.3, 1e-4), (7.5, 600)]),
    "ive": (lambda v, x: mp.besseli(v, x) * mp.exp(-abs(x)), [(1, -2), (0.5, 39), (0.5, 42), (3, 1e6)]),
    "kv": (mp.besselk, [(0.5, 1), (0.01, 1e-8), (-2.5, 0.1), (30.5, 2), (1.5, 600)]),
    "kve": (lambda v, x: mp.besselk(v, x) * mp.exp(x), [(0.3, 1e-3), (2.5, 45), (2.5, 1e6)]),
    "y0": (lambda x: mp.bessely(0, x), [(1e-6,), (50,)]),
    "y1": (lambda x: mp.bessely(1, x), [(1e-6,), (50,)]),
    "i0": (lambda x: mp.besseli(0, x), [(0,), (-30,)]),
    "i1": (lambda x: mp.besseli(1, x), [(0,), (-30,)]),
    "k0": (lambda x: mp.besselk(0, x), [(1e-6,), (200,)]),
    "k1": (lambda x: mp.besselk(1, x), [(1e-6,), (200,)]),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [(-0.5,), (1e9,)]),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [(-0.5,), (1e9,)]),
    "k0e": (lambda x: mp.besselk(0, x) * mp.exp(x), [(1e-3,), (1e9,)]),
    "k1e": (lambda x: mp.besselk(1, x) * mp.exp(x), [(1e-3,), (1e9,)]),
    "airy 0": (mp.airyai, [(0,), (-20,), (15,)]),
    "airy 3": (lambda x: mp.airybi(x, 1), [(0,), (-20,)]),
    "spherical_jn": (regular(-1), [(0, 0), (1, 0), (2, 0), (0, 1e-9), (3, -0.999), (3, -1), (40, 2), (1, 300)]),
    "spherical_in": (regular(1), [(1, 0), (0, 1e-9), (3, -7), (2, 300)]),
    "spherical_yn": (spherical(mp.bessely), [(0, 1e-3), (3, -2), (2, 300)]),
    "spherical_kn": (spherical(mp.besselk), [(0, 1e-3), (3, -2), (2, 300)]),
    "gammainc": (lower_gamma, [(2, 3), (1e-3, 1e-5), (0.5, 40), (30, 1), (1e4, 1.01e4)]),
    "gammaincc": (upper_gamma, [(0.1, 1.2), (3.5, 500)]),
    "gammaincinv": (inverse(lower_gamma, "gammaincinv"), [(0.2, 1e-6), (50, 0.9)]),
    "gammainccinv": (inverse(upper_gamma, "gammainccinv"), [(2.5, 1e-30)]),
    "betainc": (lower_beta, [(2, 3, 0.4), (0.01, 0.02, 0.999), (0.5, 1e4, 1e-4), (300, 200, 0.58), (40, 2, 1e-3)]),
    "betaincc": (upper_beta, [(2.5, 60, 0.9)]),
    "betaincinv": (inverse(lower_beta, "betaincinv"), [(0.5, 7, 1e-4)]),
    "betainccinv": (inverse(upper_beta, "betainccinv"), [(3, 20, 1e-9)]),
    "zeta": (mp.zeta, [(0,), (-2,), (-0.26,), (-31.5,), (1 + 1e-6,), (50,)]),
    "zeta of two": (mp.zeta, [(1.001, 0.01), (3, 1e5), (30, 2.5)]),
    "expi": (mp.ei, [(-30,), (1e-8,), (0.3725,), (700,)]),
    "exp1": (mp.e1, [(1e-8,), (500,)]),
    "expn": (mp.expint, [(0, 0.5), (1, 1e-3), (2, 40), (9, 1)]),
    "ellipk": (mp.ellipk, [(0,), (1e-9,), (-1e6,), (1 - 1e-12,)]),
    "ellipkm1": (lambda p: mp.elliprf(0, p, 1), [(1,), (1e-100,)]),
    "ellipe": (mp.ellipe, [(0,), (-1e6,), (1 - 1e-12,)]),
    "ellipkinc": (mp.ellipf, [(1, 0), (np.pi / 2, 0.5), (-7, 0.99), (1.2, 1), (0, 0.5)]),
    "ellipeinc": (mp.ellipe, [(1, 0), (np.pi / 2, 0.5), (11, -3), (1.2, 1)]),
    "elliprf": (mp.elliprf, [(1, 1, 1), (1e-8, 2, 1e5)]),
    "elliprd": (mp.elliprd, [(1, 1, 1), (1e-8, 2, 1e5)]),
    "ellipj 0": (jacobi("sn"), [(0.7, 1e-9), (9, 0.9)]),
    "ellipj 1": (jacobi("cn"), [(-3, 0.5)]),
    "ellipj 2": (jacobi("dn"), [(0.7, 1e-9), (9, 0.9)]),
    "rgamma": (mp.rgamma, [(0,), (-3,), (0.5,), (120,)]),
    "factorial": (mp.factorial, [(0.5,), (20,)]),
    "binom": (mp.binomial, [(5, 2), (1, 3), (0, 4), (-2.5, 3), (4, -1), (1e10, 2), (900, 400)]),
    "comb": (mp.binomial, [(7.5, 2)]),
    "boxcox": (boxcox, [(3, 0), (3, 1e-12), (1, 2), (1e-5, -2)]),
    "boxcox1p": (lambda x, power: boxcox(1 + x, power), [(1e-12, 0.5), (4, 0), (4, 2)]),
    "inv_boxcox": (lambda *at: mp.exp(log_of_inverse_boxcox(*at)), [(2, 0), (2, 0.06), (2, 0.07), (-1, -3)]),
    "inv_boxcox1p": (lambda *at: mp.expm1(log_of_inverse_boxcox(*at)), [(1e-12, 2), (2, 0)]),
    "kl_div": (lambda x, y: x * mp.log(x / y) - x + y, [(1e-9, 3), (2, 2.5)]),
    "huber": (lambda d, r: r * r / 2 if abs(r) < d else d * (abs(r) - d / 2), [(1, 0), (2, -3)]),
    "pseudo_huber": (lambda d, r: d * d * (mp.hypot(1, r / d) - 1), [(1, 0), (2, -3e6)]),
}
FIXED_ORDER = {"jv", "yv", "iv", "ive", "expn", *(name for name in CASES if name.startswith("spherical"))}


def look_up(module, case):
    name, _, part = case.partition(" ")
    return (lambda *args: getattr(module, name)(*args)[int(part)]) if part.isdigit() else getattr(module, name)


def columns(case):
    return list(np.array(CASES[case][1], float).T)


def partial(f, position):
    return pb.grad(lambda *args: f(*args).sum(), position)


def exact(f, point, positions):
    """Central differences at 80 digits, with steps in proportion to small arguments."""
    if not positions:
        return f(*point)
    at, step = positions[0], mp.mpf(1e-20) * min(abs(point[positions[0]]) or 1, 1)
    up, down = (exact(f, [*point[:at], point[at] + h, *point[at + 1 :]], positions[1:]) for h in (step, -step))
    return (up - down) / (2 * step)


def close(found, expected, tolerance, floor=0.0):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tolerance, atol=floor)


@pytest.mark.parametrize("case", CASES)
def test_values_and_two_derivatives(case):
    f, (definition, points), args = look_up(special, case), CASES[case], columns(case)
    close(f(*args), look_up(scipy.special, case)(*args), 1e-12)
    moving = range(case in FIXED_ORDER, len(args))
    for positions in [*zip(moving), *itertools.product(moving, moving[-1:])]:
        with mp.workdps(80):
            expected = np.array([float(mp.re(exact(definition, list(map(mp.mpf, p)), positions))) for p in points])
        derivative = partial(partial(f, positions[1]) if positions[1:] else f, positions[0])
        found = np.asarray(derivative(*args))
        vanishes = (abs(expected) < 1e-20) & (abs(found) < 1e-15) & np.isin(args, (0, 1)).any(0)
        close(found[~vanishes], expected[~vanishes], 1e-11 if len(positions) == 1 else 1e-8)


def test_compiled_code_calls_the_same_routines():
    x = np.linspace(0.05, 0.95, 11)  # enough for vector code and a remainder

    def call_all(x):
        for primitive in borrowed():
            kinds = primitive.takes.replace("z", "dd").replace("o", "")
            args = [x * 3 // 1 if kind == "n" else x + 0.01 * n for n, kind in enumerate(kinds)]
            yield primitive.name, pb.Array(primitive(*(arg._read() for arg in args)))

    found = pb.jit(lambda x: dict(call_all(x)))(x)
    for name, expected in call_all(pb.asarray(x)):
        np.testing.assert_allclose(np.asarray(found[name]), np.asarray(expected), rtol=1e-13, err_msg=name)


@pytest.mark.parametrize("case", ["kv", "iv", "spherical_jn", "gammainc", "betainc", "ellipkinc", "binom"])
def test_compiled_lanes_in_forward_mode(case):
    f, args = look_up(special, case), columns(case)
    position = int(case.startswith(("spherical", "ellip")))
    close(pb.jit(pb.vmap(pb.jacfwd(f, position)))(*args), np.asarray(partial(f, position)(*args)), 1e-11, 1e-300)


EDGES = np.array([-np.inf, -2.5, -1, 0, 0.5, 1, 3, np.inf, np.nan])


@pytest.mark.parametrize("case", CASES)
def test_edges_of_the_domain(case):
    *others, _ = CASES[case][1][0]
    expected = look_up(scipy.special, case)(*others, EDGES)
    expected[-1] = np.nan  # for which SciPy's comb gives 0
    close(look_up(special, case)(*others, EDGES), expected, 1e-12)


@pytest.mark.parametrize("name", ["spherical_jn", "spherical_yn", "spherical_in", "spherical_kn"])
def test_spherical_derivative_and_negative_order(name):
    n, x = np.arange(-1, 4)[:, None], np.array([0.2, 1.0, 9.0])
    close(getattr(special, name)(n, x, derivative=True), getattr(scipy.special, name)(n, x, derivative=True), 1e-12)


@pytest.mark.parametrize("k", [0, -1, 1, 3])
def test_lambertw(k):
    x = np.array([1e-300, -1e-300, -1e-5, -0.2, -0.36, -0.37, -5, 0.1, 3, 1e300])
    for z in (x, x * (1 + 0.5j), x[2:] - 1e-30j):
        expected = np.array([complex(mp.lambertw(point, k)) for point in z])
        w, slope = pb.jvp(lambda z: special.lambertw(z, k), (z,), (np.ones_like(z),))
        close(w, expected, 1e-14)
        close(slope, expected / z / (1 + expected), 1e-13)
        assert np.array_equal(np.asarray(w.imag == 0), expected.imag == 0)
    close(special.lambertw([0, np.inf, np.nan], k), scipy.special.lambertw([0, np.inf, np.nan], k), 1e-15)


def test_lambertw_compiled_at_zero():
    """Its series is x - x**2 + ..."""
    slope = pb.grad(lambda x: special.lambertw(x).real)
    close(pb.stack(pb.jit(pb.value_and_grad(slope))(0.0)), [1, -2], 1e-15)


def test_counts_are_whole():
    n, k = np.arange(-1, 12)[:, None], np.arange(-1, 6)
    close(special.factorial(n), scipy.special.factorial(n), 0)
    close(special.comb(n, k), scipy.special.comb(n, k), 0)
    close(special.comb(n[1:], k[1:], repetition=True), scipy.special.comb(n[1:], k[1:], repetition=True), 0)


def test_logsumexp_with_weights():
    a, b = np.array([[1000.0, 1001, np.inf], [-1, 0, 2]]), np.array([[1, -2, 0], [3, 0, 1.0]])
    options = {"axis": 1, "b": b, "return_sign": True}
    close(pb.stack(special.logsumexp(a, **options)), scipy.special.logsumexp(a, **options), 1e-15)
    by_a, by_b = pb.grad(lambda a, b: special.logsumexp(a, b=b), (0, 1))(a[1], b[1])
    close(by_b, np.exp(a[1]) / (b[1] @ np.exp(a[1])), 1e-15)
    close(by_a, b[1] * np.asarray(by_b), 1e-15)


def test_outside_the_domain_a_derivative_is_nan():
    for f in (special.exp1, special.k0, lambda x: special.ellipk(1 - x), lambda x: special.boxcox(x, 2)):
        assert np.isnan(pb.grad(f)(-1.0).item())


def test_a_pole_has_no_finite_slope():
    for f in (lambda x: special.zeta(x, 2), lambda x: special.zeta(2, -x), special.zeta, special.ellipk):
        assert not np.isfinite(pb.grad(f)(1.0).item())


def test_scipys_own_names_in_a_script_and_under_grad():
    def f(x):
        return scipy.special.lambertw(x).real + scipy.special.spherical_jn(1, x) * scipy.special.comb(4, 2, exact=True)

    close(pb.grad(pb.script(f))(2.0), (f(2 + 1e-5) - f(2 - 1e-5)) / 2e-5, 1e-8)
    close(pb.grad(lambda x: scipy.special.expi(x))(1.0), np.e, 1e-15)
    with pytest.raises(TypeError, match=r"pb\.scipy\.special\.spherical_jn"):
        pb.grad(lambda x: scipy.special.spherical_jn(1, x))(2.0)


def test_float32_and_refusals():
    x = np.float32(0.5)
    assert special.ellipk(x).dtype == special.jv(1, x).dtype == special.lambertw(x).real.dtype == np.float32
    for f in (special.yn, special.kn, special.spherical_jn, special.expn):
        with pytest.raises(NotImplementedError, match="by its order"):
            pb.grad(f)(2.0, 3.0)
    with pytest.raises(NotImplementedError, match="`exact`"):
        special.comb(4, 2, exact=True)
    with pytest.raises(TypeError, match="complex"):
        special.expi(1j)


@pytest.mark.parametrize("name", ["jv", "yv", "iv", "ive"])
def test_bessel_functions_by_their_order(name):
    points = [(0, 1), (0.5, 22), (1, 1e-8), (-3, 0.1), (-10.2, 5), (40, 30), (2.5, 300)]
    f, args = getattr(special, name), list(np.array(points).T)
    by_order = partial(f, 0)
    for positions, derivative in [((0,), by_order), ((0, 0), partial(by_order, 0)), ((0, 1), partial(by_order, 1))]:
        with mp.workdps(80):
            expected = [float(exact(CASES[name][0], list(map(mp.mpf, p)), positions)) for p in points]
        close(derivative(*args), expected, 1e-11 if len(positions) == 1 else 1e-8)
    assert np.isnan(by_order(1.0, -1.0).item())  # where the neighbouring orders are complex


def test_mixed_derivative_of_a_tail_at_its_end():
    """`betainc(1, b, x)` is `1 - (1 - x)**b`, and `gammainc(1, x)` changes with its parameter like `x * log(x)`."""
    for first, second in [(1, 2), (2, 1)]:
        close(partial(partial(special.betainc, first), second)(1.0, 2.5, 0.0), 1, 1e-14)
    close(partial(partial(special.betainc, 0), 2)(2.5, 1.0, 1.0), 1, 1e-14)
    assert not np.isfinite(partial(partial(special.gammainc, 0), 1)(1.0, 0.0).item())


def test_a_python_weight_keeps_float32():
    assert special.logsumexp(np.ones(3, np.float32), b=2).dtype == np.float32
