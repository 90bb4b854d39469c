"""An error ends at the user's line, and names a remedy that works."""

import dataclasses
import math
import os
import subprocess
import sys
import traceback

import numpy as np
import pytest
import scipy.optimize

import pullback as pb
from pullback.core import spellings

X = np.ones((2, 3))


def misfit(x):
    return (x @ x).sum()


def frames(call, kind=ValueError):
    with pytest.raises(kind) as caught:
        call()
    return traceback.extract_tb(caught.value.__traceback__)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        pb.grad,
        pb.jit,
        pb.script,
        pb.hessian,
        lambda f: pb.jit(pb.value_and_grad(f)),
        lambda f: lambda x: pb.vmap(f)(x[None]),
        lambda f: lambda x: pb.fori_loop(0, 2, lambda i, total: total + f(x), 0.0),
    ],
)
def test_a_traceback_holds_only_the_users_frames(transform):
    found = frames(lambda: transform(misfit)(pb.asarray(X)))
    assert {frame.filename for frame in found} == {__file__}
    assert found[-1].line == "return (x @ x).sum()"


@pytest.mark.parametrize("transform", [pb.grad, pb.script])
def test_all_frames_show_on_request(transform, monkeypatch):
    monkeypatch.setenv("PULLBACK_FULL_TRACEBACK", "1")
    assert any(frame.name == "matmul" for frame in frames(lambda: transform(misfit)(X)))


def test_an_uncaught_error_ends_at_the_users_line(tmp_path):
    (tmp_path / "mine.py").write_text("import pullback as pb\npb.linalg.inv(pb.ones((2, 3)))\n")
    done = subprocess.run([sys.executable, tmp_path / "mine.py"], capture_output=True, text=True)
    files = [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File")]
    assert list(map(os.path.basename, files)) == ["mine.py"]
    assert done.returncode == 1


def filled(x, zeros=np.zeros):
    y = zeros(2)
    y[0] = x
    return (y * y).sum()


@pytest.mark.parametrize("transform", [pb.grad, pb.jit])
def test_filling_a_numpy_array(transform):
    with pytest.raises(ValueError, match=r"(?s)cannot hold .*test_tracebacks.py, line .*pb\.zeros.*pb\.script"):
        transform(filled)(3.0)


def test_the_remedies_for_filling_work():
    assert pb.grad(filled)(3.0, pb.zeros) == pb.grad(pb.script(filled))(3.0) == 6


def test_recursion_through_a_branch():
    def factorial(n):
        return pb.cond(n > 0, lambda: n * factorial(n - 1), lambda: 1.0)

    with pytest.raises(RecursionError, match=r"(?s)calls itself.*while_loop") as caught:
        pb.jit(factorial)(3.0)
    assert len(traceback.extract_tb(caught.value.__traceback__)) < 5


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda x: x.sum(dim=0), "axis="),
        (lambda x: pb.mean(x, 0, keepdim=True), "keepdims="),
        (lambda x: pb.nn.softmax(x, dim=0), "axis="),
        (lambda x: pb.concatenate([x, x], dim=0), "axis="),
        (lambda x: pb.linalg.norm(x, dim=0), "axis="),
        (lambda x: x.var(unbiased=False), "ddof=0 for unbiased=False"),
        (lambda x: pb.zeros(2, requires_grad=True), "attach_grad"),
        (lambda x: pb.array([1.0], requires_grad=True), "attach_grad"),
        (lambda x: x.view(6), "reshape"),
        (lambda x: x.unsqueeze(0), "expand_dims"),
        (lambda x: pb.cat([x, x]), "concatenate"),
        (lambda x: x.sum().item(), "Return the value"),
        (lambda x: math.exp(x.sum()), r"pb\.script"),
        (lambda x: x if x.sum() else -x, r"pb\.script"),
        (lambda x: np.array([x, x]), r"pb\.array"),
    ],
)
def test_a_refusal_says_what_to_write(mistake, remedy):
    with pytest.raises((TypeError, AttributeError), match=remedy):
        pb.jit(mistake)(X)


def test_a_keyword_that_the_users_function_lacks_gets_no_advice():
    with pytest.raises(TypeError, match=r"'dim'$"):
        pb.grad(misfit)(X, dim=0)


class Calling(pb.nn.Module):
    def __init__(self, f):
        self.f = f

    def forward(self, x):
        return self.f(x)


def test_a_keyword_that_the_users_module_lacks_gets_no_advice():
    with pytest.raises(TypeError, match=r"'dim'$"):
        Calling(misfit)(X, dim=0)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int = 0


class UnprintableError(Exception):
    def __str__(self):
        return self.missing


@pytest.mark.parametrize("transform", [pb.grad, pb.jit, pb.vmap, pb.script, Calling])
@pytest.mark.parametrize("make", [FrozenError, UnprintableError, lambda: ValueError(UnprintableError())])
def test_the_users_own_exception_comes_out(transform, make):
    mine = make()

    def failing(x):
        raise mine

    with pytest.raises(type(mine)) as caught:
        transform(failing)(X)
    assert caught.value is mine


def test_an_error_of_scipys_survives_arguments_that_cannot_be_searched():
    (cycle := []).append(cycle)
    with pytest.raises(ValueError, match=r"different signs$"):
        pb.grad(lambda x: x * scipy.optimize.brentq(lambda z, _: z * z + 1, 0, 1, (cycle,)))(1.0)


def test_an_error_with_no_python_caller():
    code = "import atexit, pullback as pb; atexit.register(pb.sum, [1.0], 3)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "axis 3" in shown
    assert "call stack" not in shown


def test_foreign_names_are_still_absent():
    x = pb.ones(2)
    assert not any(hasattr(x, name) or name in dir(x) for name in spellings.METHODS)
    assert not any(hasattr(pb, name) for name in spellings.FUNCTIONS)


def test_a_bfloat16_tensor():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([1.5], dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="from_dlpack"):
        pb.asarray(tensor)
    assert pb.from_dlpack(tensor).astype(pb.float64)[0] == 1.5
