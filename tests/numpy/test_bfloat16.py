"""bfloat16 beyond what the table of primitives checks: promotion, rounding and the layers above the primitives."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb


@pytest.mark.parametrize(
    ("other", "expected"),
    [(2, "bfloat16"), (0.5, "bfloat16"), (np.True_, "bfloat16"), (np.int8(1), "bfloat16"), (np.int16(1), "float32"),
     (np.int64(1), "float64"), (np.float16(1), "float32"), (np.float32(1), "float32")],
)  # fmt: skip
def test_promotion(other, expected):
    x = pb.ones(2, "bfloat16")
    results = [x * other, pb.where(x > 0, other, x), pb.jit(pb.subtract)(other, x), pb.arctan2(x, other)]
    assert {y.dtype.name for y in results} == {expected} == {pb.result_type(x, other).name}


def test_rounding_is_to_the_nearest_even(transform):
    bits = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x00008001, 0x80000000, 0x7FFFFFFF, 0x7F800001])
    with np.errstate(all="ignore"):
        rounded = transform(lambda x: pb.astype(x, pb.bfloat16))(bits.astype(np.uint32).view(np.float32)).numpy()
    assert rounded[:6].view(np.uint16).tolist() == [0x3F80, 0x3F82, 0x3F81, 0x7F80, 0x0001, 0x8000]
    assert pb.isnan(rounded[6:]).all()


def test_sums_are_formed_in_32_bits(transform):
    f = lambda x: [x.sum(), x @ x, x.cumsum()[-1], x.mean() * 2048, pb.grad(lambda w: (w * x).sum())(x[0])]
    assert [(y.dtype, y.item()) for y in transform(f)(pb.ones(2048, pb.bfloat16))] == [(pb.bfloat16, 2048)] * 5


@pytest.mark.parametrize(
    "f",
    [pb.logsumexp, pb.std, pb.median, pb.sort, pb.linalg.norm, pb.linalg.inv, pb.special.gammaln, pb.special.erf,
     pb.nn.softmax, pb.nn.gelu, pb.nan_to_num, lambda x: pb.nextafter(x, 9), lambda x: x ** 2.5 + x[[1, 0]],
     lambda x: pb.fori_loop(0, 3, lambda i, c: c + x[0, 0], 0.0)],
)  # fmt: skip
def test_values_and_gradients_follow_float32(transform, f):
    both = lambda x: (f(x), pb.grad(lambda x: (f(x) ** 2).sum())(x))
    x = pb.asarray([[3.5, 0.25], [0.75, 1.5]], pb.float32)
    for got, expected in zip(transform(both)(x.astype(pb.bfloat16)), both(x), strict=True):
        assert got.dtype == pb.bfloat16
        assert abs(got - expected).max() <= 0.03 * abs(expected).max()


def test_the_checkers_accept_right_rules_and_find_wrong_ones():
    x = pb.linspace(0.5, 1.5, 5).astype(pb.bfloat16)
    pb.testing.check_grads(pb.sin, [x])
    pb.testing.check_forward(pb.sin, lambda x: np.sin(x.astype(float)), [x])
    wrong = pb.custom_jvp(pb.exp)
    wrong.defjvps(lambda t, y, x: 2 * t * y)
    with pytest.raises(AssertionError):
        pb.testing.check_grads(wrong, [x])


def test_an_optimiser_keeps_steps_too_small_for_the_weights(transform):
    w = pb.ones(3, pb.bfloat16)
    w.attach_grad()
    optimiser = pb.optim.SGD([w], lr=2.0**-10)

    def step():
        with pb.autograd.record():
            loss = w.sum()
        loss.backward()
        optimiser.step()

    compiled = transform(step)
    for _ in range(64):
        compiled()
    assert (w.dtype, w.tolist()) == (pb.bfloat16, [1 - 2.0**-4] * 3)


def test_queries_samples_and_copies():
    x = pb.random.uniform(size=2000, dtype=pb.bfloat16)
    assert x.dtype == pb.bfloat16
    assert 0 <= x.min() < x.max() < 1
    assert pb.finfo(x).eps == 2.0**-7
    assert pb.isdtype(x.dtype, ("integral", "real floating"))
    assert not pb.isdtype(x.dtype, pb.float16)
    assert pb.array_equal(pickle.loads(pickle.dumps(x)), x)


def test_it_is_imported_only_when_a_file_needs_it(tmp_path):
    pb.save(tmp_path / "x", pb.asarray([1.5, -3e38], pb.bfloat16))
    code = "import sys, pullback as pb; print('ml_dtypes' in sys.modules, (x := pb.load('x')).dtype, x[0].item())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "bfloat16", "1.5"], done.stderr
