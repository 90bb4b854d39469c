"""Runs the examples in the docstrings, which may use `np` and `pb` without importing them."""

import ast
import doctest
import operator
from pathlib import Path

import numpy as np
import pytest

import pullback as pb

SOURCE = Path(pb.__file__).parent
NEED_AN_EXAMPLE = {
    "": """grad value_and_grad jvp vjp linearize hvp jacfwd jacrev hessian stop_gradient vmap jit script checkpoint
        while_loop fori_loop scan cond switch custom_jvp custom_vjp custom_root custom_linear_solve fixed_point
        sparse_jacobian sparse_hessian minimize pure_callback debug_print profile inspect""",
    "autograd.": "record grad",
    "tree.": "leaves map ravel",
    "scipy.integrate.": "dblquad odeint quad solve_ivp",
    "scipy.linalg.": """cho_solve lstsq lu_solve solve solve_banded solve_continuous_lyapunov solve_discrete_lyapunov
        solve_sylvester solve_triangular solveh_banded""",
    "scipy.optimize.": """bisect brentq curve_fit fixed_point fsolve least_squares leastsq minimize minimize_scalar
        newton root root_scalar""",
    "scipy.sparse.linalg.": "bicgstab cg gmres splu spsolve",
}


def examples():
    """From the source, so that private functions count, and no decorator hides one."""
    for path in sorted(SOURCE.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if ">>> " in source else ():
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and ">>> " in node.value:
                yield pytest.param(node.value, path, node.lineno - 1, id=f"{path.relative_to(SOURCE)}:{node.lineno}")


@pytest.mark.parametrize(("text", "path", "line"), list(examples()))
def test_example_runs(text, path, line):
    example = doctest.DocTestParser().get_doctest(
        text, {"__name__": "__main__", "np": np, "pb": pb}, path.stem, str(path), line
    )
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    outcome = runner.run(example, out=report.append)
    assert outcome.attempted
    assert not outcome.failed, "".join(report)


def test_each_transform_and_solver_has_an_example():
    names = [prefix + name for prefix, listed in NEED_AN_EXAMPLE.items() for name in listed.split()]
    assert [name for name in names if ">>> " not in operator.attrgetter(name)(pb).__doc__] == []
