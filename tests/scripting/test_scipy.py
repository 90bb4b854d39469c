"""Scripts that use SciPy's sparse matrices, and other libraries through callbacks."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.sparse as sp
import scipy.special
import scipy.stats
from scipy.integrate import ode
from scipy.sparse.linalg import LinearOperator, cg, gmres, lsqr, spilu, splu, spsolve

import pullback as pb
from pullback.scipy import sparse

X = np.array([0.5, -1.0, 2.0])
ARRAY = sp.csr_array([[4.0, 1, 0], [0, 3, 2], [1, 0, 5]])
MATRIX = sp.csr_matrix(ARRAY)


def in_place(x):
    matrix = same = sp.diags_array(x).tocsr()
    matrix *= 2
    matrix.data /= x[0]
    return same @ x + sp.kron(sp.eye_array(1), sp.diags_array(np.arange(3.0))) @ x


def older_classes(x):
    line = sp.spdiags([x, -np.ones(3)], [0, 1], 3, 3) + MATRIX
    grid = (sp.kron(sp.eye(2), line**2) + sp.kron(sp.diags([x[0]], [1]), sp.identity(3))).tocsr()
    degrees = np.asarray(grid.sum(axis=1)).ravel()
    y = x.copy()
    y *= line
    return spsolve(grid + sp.diags(degrees), grid * np.ones(6))[:3] + line.tocsr()[0] * y + (ARRAY * line) @ x


def iterative(x):
    def stencil(v):
        out = (4 + x) * v
        for i in range(2):
            out[i] -= v[i + 1]
            out[i + 1] -= v[i]
        return out

    y, info = cg(LinearOperator((3, 3), stencil, dtype=float), np.ones(3), rtol=1e-13)
    if info != 0:
        raise RuntimeError("no convergence")
    a = (MATRIX + sp.diags(x)).tocsc()
    factors = spilu(a)
    return gmres(a, y, rtol=1e-13, M=LinearOperator(a.shape, lambda v: factors.solve(v)))[0]


FACTORS = splu(ARRAY[[2, 0, 1]].tocsc())


def factorised_outside(x):
    y = FACTORS.solve(FACTORS.solve(x * x), "T")
    return gmres(ARRAY, y, rtol=1e-13, M=LinearOperator((3, 3), FACTORS.solve))[0]


def dense_algebra(x):
    a = scipy.linalg.toeplitz(x) + 6 * np.eye(3)
    y = scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), scipy.linalg.sqrtm(a)[0])
    return scipy.linalg.lu_solve(scipy.linalg.lu_factor(ARRAY.toarray()), y)


@pytest.mark.parametrize("f", [in_place, older_classes, iterative, factorised_outside, dense_algebra])
def test_programs_give_what_scipy_does(f):
    steps = 1e-6 * np.eye(3)
    expected = np.stack([(f(X + step) - f(X - step)) / 2e-6 for step in steps], 1)
    np.testing.assert_allclose(pb.script(f)(X), f(X))
    np.testing.assert_allclose(pb.jacrev(pb.script(f))(X), expected, atol=1e-7)


def iterated(x):
    return lsqr(ARRAY, x)[0]


def test_a_function_that_we_lack_is_named():
    with pytest.raises(TypeError, match="SciPy's lsqr is not supported on traced values"):
        pb.script(iterated)(X)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: sp.spdiags(x, 0, 3, 3), "sparse.spdiags"),
        (scipy.linalg.toeplitz, "linalg.toeplitz"),
        (lambda x: cg(ARRAY, x), "sparse.linalg.cg"),
        (lambda x: sp.diags(x), "sparse.diags"),
        (lambda x: scipy.optimize.brentq(lambda y: y - x[0], -9, 9), "optimize.brentq"),
        (lambda x: scipy.optimize.minimize(lambda y: (y[0] - x[0]) ** 2, [0.0]).fun, "optimize.minimize"),
        (lambda x: scipy.integrate.odeint(lambda y, t: -x[0] * y, [1.0], [0, 1])[1, 0], "integrate.odeint"),
        (
            lambda x: scipy.integrate.solve_ivp(lambda t, y: [-x[0] * y[0]], (0, 1), [1.0]).y[0, 1],
            "integrate.solve_ivp",
        ),
        (lambda x: scipy.integrate.quad(lambda t: t * x[0], 0, 1)[0], "integrate.quad"),
        (lambda x: scipy.special.factorial(x), "special.factorial"),
        (lambda x: scipy.stats.norm.logpdf(x), "stats.norm"),
    ],
)
def test_outside_a_script_our_function_is_named(f, name):
    with pytest.raises((TypeError, ValueError, AttributeError, SystemError), match=f"Call pb.scipy.{name},"):
        pb.grad(f)(X)


def test_operators_outside_scripts_follow_scipy():
    ours = same = sparse.diags_array(X)
    np.testing.assert_allclose((MATRIX * ours).toarray(), (MATRIX * sp.diags_array(X)).toarray())
    ours *= 6
    ours /= 2
    np.testing.assert_allclose(same.toarray(), np.diag(3 * X))


def dawson(x):
    if x[0] > 1:
        raise KeyError("too large")
    return scipy.special.dawsn(x)


def called(x):
    for _ in range(2):
        x = pb.pure_callback(dawson, x, x)
    return x


def called_inside(x):
    step, table = 1.0, np.arange(3.0)
    y = pb.pure_callback(lambda v: scipy.special.dawsn(v + step + table), x, x)
    step = table[0] = 5.0
    return y


def closed_over(x):
    return pb.pure_callback(lambda: x, x)


def test_a_callback_runs_as_plain_python():
    script = pb.script(called)
    np.testing.assert_allclose(script(X), dawson(dawson(X)))
    with pytest.raises(KeyError, match="too large"):
        script(X + 1)
    np.testing.assert_allclose(pb.script(called_inside)(X), scipy.special.dawsn(X + 1 + np.arange(3)))
    with pytest.raises(TypeError, match="reads a traced value from around it"):
        pb.script(closed_over)(X)


def stepped(rate, start=1.0):
    solver, states = ode(lambda _, y: -rate * y).set_integrator("dopri5").set_initial_value([start]), np.zeros(12)
    for n in range(12):
        states[n] = solver.integrate(solver.t + 0.1)[0]
    return states


def test_an_ode_object_takes_only_constants():
    np.testing.assert_allclose(pb.script(lambda x: x[0] * stepped(2.0))(X), X[0] * stepped(2.0))
    for f in (lambda x: stepped(x[0]), lambda x: stepped(2.0, x[0])):
        with pytest.raises(TypeError, match=r"(?s)ode is not supported on traced values.*line.*solve_ivp"):
            pb.script(f)(X)
    with pytest.raises((TypeError, ValueError), match=r"pb\.scipy\.integrate\.solve_ivp"):
        pb.grad(lambda rate: stepped(rate).sum())(2.0)
