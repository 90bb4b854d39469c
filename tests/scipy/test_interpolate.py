"""Splines and tables: SciPy's values, and derivatives that are differences of SciPy's values."""

import numpy as np
import pytest
import scipy.interpolate as theirs

import pullback as pb
from pullback.scipy import interpolate as ours

X = np.array([0.0, 0.7, 1.1, 2.0, 3.2, 3.9, 5.0])
Y = np.array([0.3, 1.0, 1.6, -0.5, 0.2, 2.0, 0.3])
AT = np.array([-0.6, 0.2, 1.3, 3.5, 4.7, 6.1])

CURVES = {
    "not-a-knot": lambda m, x, y: m.CubicSpline(x, y),
    "parabola": lambda m, x, y: m.CubicSpline(x[:3], y[:3]),
    "line": lambda m, x, y: m.CubicSpline(x[:2], y[:2]),
    "given ends": lambda m, x, y: m.CubicSpline(x, y, bc_type=((1, y[1]), (2, y[2]))),
    "natural": lambda m, x, y: m.CubicSpline(x[:3], y[:3], bc_type=("not-a-knot", "natural")),
    "periodic": lambda m, x, y: m.CubicSpline(x, y[np.arange(7) % 6], bc_type="periodic"),
    "periodic, three": lambda m, x, y: m.CubicSpline(x[:3], y[np.arange(3) % 2], bc_type="periodic"),
    "hermite": lambda m, x, y: m.CubicHermiteSpline(x, y, y * x),
    "pchip": lambda m, x, y: m.PchipInterpolator(x, y),
    "akima": lambda m, x, y: m.Akima1DInterpolator(x, y, method="makima", extrapolate=True),
    "falling": lambda m, x, y: m.PPoly(y[:6].reshape(2, 3), x[::-2]),
    "bspline": lambda m, x, y: m.BSpline(x, y, 2),
    "element": lambda m, x, y: m.BSpline.basis_element(x[:5]),
    "quadratic": lambda m, x, y: m.make_interp_spline(x, y, 2),
    "clamped": lambda m, x, y: m.make_interp_spline(x, y, bc_type=("clamped", [(2, y[0])])),
    "periodic, quartic": lambda m, x, y: m.make_interp_spline(x, y[np.arange(7) % 6], 4, bc_type="periodic"),
}
TABLES = {
    "linear": lambda m, x, y: m.interp1d(x[::-1], y, fill_value="extrapolate"),
    "filled": lambda m, x, y: m.interp1d(x, y, "cubic", bounds_error=False, fill_value=(y[0], 2.0)),
    "nearest": lambda m, x, y: m.interp1d(x, y, "nearest", fill_value="extrapolate"),
    "previous": lambda m, x, y: m.interp1d(x, y, "previous", bounds_error=False, fill_value=0.0),
    "fitpack": lambda m, x, y: m.InterpolatedUnivariateSpline(x, y, k=4, ext="const"),
    "splev": lambda m, x, y: lambda at: m.splev(at, (x, y, 2), der=1, ext=1),
    "grid": lambda m, x, y: lambda at: m.interpn((x, -x), y[:, None] * x, (at, -at / 2), "linear", False, None),
}


def close(found, expected, tol=1e-11):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(found), expected, rtol=tol, atol=tol)


def differences(f, x):
    return np.array([(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))])


@pytest.mark.parametrize("name", CURVES | TABLES)
def test_values_and_gradients_by_knots_values_and_points(name):
    build = (CURVES | TABLES)[name]
    close(build(ours, X, Y)(AT), build(theirs, X, Y)(AT))

    def total(module, v):
        return (build(module, v[:7], v[7:14])(v[14:]) * np.arange(1, 7)).sum()

    v = np.concatenate([X, Y, AT])
    close(pb.grad(lambda v: total(ours, v))(v), differences(lambda v: total(theirs, v), v), 2e-6)


@pytest.mark.parametrize("name", CURVES)
def test_calculus(name):
    curve, expected = CURVES[name](ours, X, Y), CURVES[name](theirs, X, Y)
    close(curve(AT, 2, extrapolate=False), expected(AT, 2, extrapolate=False))
    close(curve.derivative()(AT), expected.derivative()(AT))
    close(curve.antiderivative(2)(AT), expected.antiderivative(2)(AT))
    close(curve.integrate(7.5, -1), expected.integrate(7.5, -1))


@pytest.mark.parametrize("name", ["CubicSpline", "PchipInterpolator", "make_interp_spline", "interp1d"])
def test_axis_and_float32(name):
    y, at = np.sin(np.arange(42.0)).reshape(2, 7, 3), AT[1:5].reshape(2, 2)
    close(getattr(ours, name)(X, y, axis=1)(at), getattr(theirs, name)(X, y, axis=1)(at))
    assert getattr(ours, name)(X.astype("f"), Y.astype("f"))(0.5).dtype == np.float32


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_grid_with_a_falling_axis_and_vector_values(method):
    from scipy.sparse.linalg import spsolve

    arguments = (X, X[:1:-1]), np.sin(np.arange(70.0)).reshape(7, 5, 2), method, False, -1.0
    expected = theirs.RegularGridInterpolator(*arguments, solver=spsolve if method == "cubic" else None)
    points = np.stack([AT, np.roll(AT, -1)], 1)
    close(ours.RegularGridInterpolator(*arguments)(points), expected(points))


def test_design_matrix():
    t = np.r_[0, 0, X, 5, 5]
    close(ours.BSpline.design_matrix(AT, t, 2, True).toarray(), theirs.BSpline.design_matrix(AT, t, 2, True).toarray())


def test_scipys_objects_are_rebuilt():
    made = [build(theirs, X, Y) for name, build in (CURVES | TABLES).items() if name not in ("splev", "grid")]
    for given in [*made, theirs.UnivariateSpline(X, Y, s=1), theirs.RegularGridInterpolator([X], Y, "cubic", False)]:
        close(ours._from_scipy(given)(AT), given(AT))
    assert ours._from_scipy(theirs.BarycentricInterpolator(X, Y)) is None


def test_a_spline_passes_through_jit_vmap_and_a_loop():
    def total(y):
        spline = ours.CubicSpline(X, y)
        return pb.scan(lambda s, at: (s, s(at) ** 2), spline, AT)[1].sum()

    ys = np.stack([Y, Y * X])
    expected = [differences(lambda y: (theirs.CubicSpline(X, y)(AT) ** 2).sum(), y) for y in ys]
    close(pb.jit(pb.vmap(pb.grad(total)))(ys), expected, 1e-6)


def test_second_derivative_by_the_point():
    spline = ours.make_interp_spline(X, Y)
    close(pb.grad(pb.grad(lambda x: spline(x)))(1.1), theirs.make_interp_spline(X, Y)(1.1, 2))


def test_compiled_code_raises():
    look_up = pb.jit(lambda at: ours.interp1d(X, Y, "nearest")(at))
    close(look_up(0.6), Y[1])
    with pytest.raises(ValueError, match="above the interpolation range"):
        look_up(5.5)
    with pytest.raises(ValueError, match="strictly increasing"):
        pb.jit(lambda x: ours.PchipInterpolator(x, Y)(1.0))(X[::-1])


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ours.CubicSpline(X, Y[1:]), ValueError, "7 elements"),
        (lambda: ours.CubicSpline(X, X, bc_type="periodic"), ValueError, "first and last"),
        (lambda: ours.CubicSpline(X, Y * np.nan), ValueError, "finite"),
        (lambda: ours.make_interp_spline(X[:3], Y[:3]), ValueError, "derivatives"),
        (lambda: ours.BSpline(X, Y[:2], 2), ValueError, "need 4 coefficients"),
        (lambda: ours.interpn([X], Y, [6.0]), ValueError, "out of bounds"),
        (lambda: ours.interpn([X], Y, [1.0], "pchip"), NotImplementedError, "pchip"),
    ],
)
def test_refusals(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_from_spline_and_an_assigned_fill_value():
    tck = theirs.splrep(X, Y)
    close(ours.PPoly.from_spline(tck).c, theirs.PPoly.from_spline(tck).c)
    table = ours.interp1d(X, Y, bounds_error=False)
    table.fill_value = 1.0, 2.0
    close(table([-1, 9]), [1, 2])


def test_a_script_follows_scipys_spline_as_it_is_rebound_and_changed():
    spline = theirs.CubicSpline(X, Y)
    around, given = pb.script(lambda x: spline(x)), pb.script(lambda curve, x: curve(x, 1))

    def check():
        close(around(1.3), spline(1.3))
        close(given(spline, 1.3), spline(1.3, 1))

    check()
    spline.c[...] *= 2
    check()
    spline = theirs.make_interp_spline(X, X * Y)
    check()
    close(pb.grad(around)(1.3), spline(1.3, 1))
    with pytest.raises(TypeError, match=r"pb\.scipy\.interpolate\.BSpline"):
        pb.grad(lambda x: spline(x))(1.3)


def test_scipys_table_keeps_the_spline_that_it_has_fitted():
    table = theirs.interp1d(X, np.stack([Y, X]), "cubic")
    table.y[...] = 0
    close(ours._from_scipy(table)(AT[1:5]), table(AT[1:5]))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.interp1d([0, 1, 2, 3], [1, 2, np.nan, 4])([0, 1, 1.5, 3.0]),
        lambda m: m.interp1d([0, 1], [1, 1], fill_value="extrapolate")(1e20),
        lambda m: m.interp1d([0, 1, 1, 2], [1, 2, 5, 4], "nearest")([0.5, 1, 1.1, 1.5]),
        lambda m: m.interp1d([0, 1, 1, 2], [1, 2, 5, 4], "nearest-up")([0.5, 1, 1.1, 1.5]),
    ],
)
def test_tables_with_gaps_and_ties(call):
    np.testing.assert_array_equal(np.asarray(call(ours)), call(theirs))


@pytest.mark.parametrize(
    "make",
    [
        lambda m, x: m.CubicSpline(x, Y),
        lambda m, x: m.interp1d(x, Y),
        lambda m, x: m.BSpline(x, Y, 2),
        lambda m, x: m.PPoly(Y[:6] * [[1], [2]], x),
    ],
)
def test_single_precision_knots_do_not_round_a_point(make):
    knots = (X + 1e4).astype(np.float32)
    np.testing.assert_allclose(
        np.asarray(make(ours, knots)(10001.51)), make(theirs, knots.astype(float))(10001.51), 1e-12
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_table_that_ends_in_jumps_extrapolates_to_infinity():
    table = [0.0, 0.0, 1.0, 1.0], [1.0, 2.0, 3.0, 5.0]
    found, expected = (m.interp1d(*table, fill_value="extrapolate")([-1.0, 0.5, 2.0]) for m in (ours, theirs))
    np.testing.assert_array_equal(found, expected)
