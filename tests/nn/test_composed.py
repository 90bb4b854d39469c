"""What the comparison with PyTorch leaves open: higher derivatives, lanes, modules as trees, and bad input."""

import itertools
import warnings

import numpy as np
import pytest

import pullback as pb
from pullback import autograd, nn

rng = np.random.default_rng(0)
TARGETS = np.array([[1, 1], [2, 0]])


def normal(*shape):
    return rng.standard_normal(shape)


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: nn.ctc_loss(x, TARGETS, [4, 3], [2, 1]), (4, 2, 3)),
        (lambda x: nn.ctc_loss(x, TARGETS, [2, 2], [2, 1], zero_infinity=True), (2, 2, 3)),
        (lambda x: nn.group_norm(x, 2), (2, 4, 3)),
        (lambda x: nn.interpolate(x, 3, mode="area") ** 2, (1, 1, 5)),
        (lambda x: nn.huber_loss(x, 0.2), (6,)),
        (lambda x: nn.kl_div(x[0], pb.exp(x[1])), (2, 3)),
        (lambda x: nn.nll_loss(x**2, [1, -100]), (2, 3)),
        (lambda x: pb.topk(x, 2).values ** 2, (2, 4)),
    ],
)
def test_second_derivatives_and_lanes(f, shape):
    xs = normal(2, *shape)
    pb.testing.check_grads(f, (xs[0],), order=2)
    np.testing.assert_allclose(pb.vmap(f)(xs), [f(x).numpy() for x in xs])


def test_ctc_loss_sums_over_every_alignment():
    scores = normal(4, 3)
    scores[1, 2] = -np.inf
    paths = [p for p in itertools.product(range(3), repeat=4) if [k for k, _ in itertools.groupby(p) if k] == [2, 1]]
    weights = np.exp([scores[range(4), path].sum() for path in paths])
    loss, gradient = pb.value_and_grad(nn.ctc_loss)(scores, [2, 1], 4, 2, reduction="sum")
    np.testing.assert_allclose(loss, -np.log(weights.sum()))
    np.testing.assert_allclose(gradient, -np.tensordot(weights / weights.sum(), np.eye(3)[paths], 1), atol=1e-15)
    assert nn.ctc_loss(scores, [1, 1, 1], 4, 3) == np.inf


@pytest.mark.parametrize("loss", [nn.cross_entropy, lambda x, y: nn.nll_loss(nn.log_softmax(x), y)])
def test_a_loss_on_the_rows_that_a_traced_mask_chooses(loss):
    x, labels, mask = normal(5, 3), np.array([0, 2, 1, 1, 0]), np.array([True, True, False, True, False])
    compiled = pb.jit(pb.value_and_grad(lambda x, rows, others: loss(x[rows], pb.asarray(labels)[others])))
    chances = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    value, gradient = compiled(x, mask, mask)
    np.testing.assert_allclose(value, -np.log(chances[mask, labels[mask]]).mean())
    np.testing.assert_allclose(gradient, (chances - np.eye(3)[labels]) * mask[:, None] / 3)
    for others in (~mask, np.arange(5) == 0):
        with pytest.raises(ValueError, match="length"):
            compiled(x, mask, others)


@pytest.mark.parametrize("dtype", [pb.float16, pb.float32])
def test_narrow_floats_stay_narrow(dtype):
    x = pb.asarray(normal(2, 2, 3), dtype)
    results = [nn.interpolate(x, 4, mode=mode) for mode in ("nearest", "linear")]
    results += [f(x, abs(x)) for f in (nn.l1_loss, nn.huber_loss, nn.smooth_l1_loss, nn.kl_div)]
    results += [nn.group_norm(x, 2), nn.nll_loss(x[0], [0, 1]), nn.ctc_loss(x, TARGETS, [2, 2], [1, 1])]
    assert [y.dtype for y in results] == [dtype] * len(results)


X = np.zeros((4, 2, 3))
LAYER = nn.Linear(3, 2, dtype=float)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.GroupNorm(3, 4), ValueError, "num_groups=3 must divide the 4 channels"),
        (lambda: nn.interpolate(X), ValueError, "either size or scale_factor"),
        (lambda: nn.interpolate(X, 2, mode="bilinear"), ValueError, "then 2 spatial axes"),
        (lambda: nn.interpolate(X, scale_factor=0.1), ValueError, "at least one element"),
        (lambda: nn.interpolate(X, 2, align_corners=True), ValueError, "has no align_corners"),
        (lambda: nn.Upsample(2, antialias=True), TypeError, "antialias"),
        (lambda: nn.conv3d(X, np.ones((1, 1, 1, 1, 1))), ValueError, "depth, height, width"),
        (lambda: nn.LSTMCell(3, 2)(X[0], (X[0], X[0])), ValueError, r"must be \(2, 2\)"),
        (lambda: nn.one_hot([0, -1], 3), IndexError, "-1 is out of range"),
        (lambda: pb.jit(nn.one_hot)(TARGETS), ValueError, "Give num_classes"),
        (lambda: pb.topk(X, 4), ValueError, "k=4 is out of range"),
        (lambda: nn.l1_loss(X[0, :, :1], X[0, :, 0]), ValueError, "Give both one shape"),
        (lambda: nn.nll_loss(X[0], [0, 3]), IndexError, "3 is out of range"),
        (lambda: nn.ctc_loss(X, TARGETS, [5, 4], [1, 1]), IndexError, "input_lengths: 5 is out of range"),
        (lambda: nn.ctc_loss(X, TARGETS, [4, 4], [2, 2]), ValueError, "holds the blank"),
        (lambda: nn.ctc_loss(X, [1, 2, 1], [4, 4], [1, 1]), ValueError, "do not add up"),
        (lambda: nn.init.ones_(LAYER.bias[:1]), ValueError, "is a slice"),
        (lambda: nn.init.zeros_(None), TypeError, "without a bias"),
        (lambda: nn.init.xavier_normal_(LAYER.bias), ValueError, "at least 2 dimensions"),
        (lambda: nn.init.trunc_normal_(LAYER.bias, a=1, b=0), ValueError, "nothing lies between"),
        (lambda: nn.functional_call(LAYER, {"weigth": X}, X), pb.SurpriseWarning, "no array 'weigth'"),
        (lambda: nn.functional_call(LAYER, {"bias": X}, X, strict=True), ValueError, "no entry for 'weight'"),
        (lambda: pb.tree.map(pb.add, {"a": 1}, {"a": 1, "b": 2}), ValueError, r'leaf at tree\["b"\]'),
        (lambda: pb.tree.ravel(LAYER)[1](np.ones(7)), ValueError, "has 8 elements"),
        (lambda: pb.tree.ravel([0.5, 2**53 + 1]), ValueError, "integer is too large"),
        (lambda: pb.jit(lambda n: pb.tree.ravel([0.5, n])[0])(np.int64(-(2**60))), ValueError, "integer is too large"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("shape", [(3, 2, 2), (5, 2)])
def test_orthogonal_and_eye(shape):
    matrix = nn.init.orthogonal_(pb.zeros(shape), 2).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix.numpy())[1], 2)
    np.testing.assert_array_equal(nn.init.eye_(matrix.copy()), np.eye(*matrix.shape))


def network():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).astype(float)


def test_children_and_apply():
    class Tied(nn.Module):
        def __init__(self):
            self.first = network()
            self.more = [self.first, nn.ReLU(), {"last": self.first[0]}]
            self.method = self.forward

    model, order = Tied(), []
    assert [name for name, _ in model.named_children()] == ["first", "more.1", "more.2.last"]
    assert model.first.children() == list(model.first)
    assert model.apply(order.append) is model
    assert order == [*model.first, model.first, model.more[1], model]


def test_trees_of_modules():
    one, other = network().train(), network().eval()
    mean = pb.tree.map(lambda a, b: (a + b) / 2, one, other)
    np.testing.assert_allclose(mean[0].weight, (one[0].weight + other[0].weight) / 2)
    assert mean[1].running_mean is one[1].running_mean
    assert list(map(id, pb.tree.leaves(one))) == list(map(id, one.parameters()))

    vector, unravel = pb.tree.ravel({"z": np.float32(2), "layer": LAYER, "none": None})
    np.testing.assert_array_equal(vector, [*LAYER.weight.numpy().ravel(), *LAYER.bias.numpy(), 2])
    assert unravel(vector)["z"].dtype == np.float32
    gradient = pb.grad(lambda v: unravel(v)["layer"](np.array([1.0, 2, 3])).sum())(vector)
    assert gradient.tolist() == [1, 2, 3, 1, 2, 3, 1, 1, 0]


def test_functional_call(transform):
    x, weight = normal(4, 3), normal(2, 3)
    loss = lambda w: nn.functional_call(LAYER, {"weight": w}, x).sum()
    value, gradient = transform(pb.value_and_grad(loss))(weight)
    np.testing.assert_allclose(value, (x @ weight.T + LAYER.bias.numpy()).sum())
    np.testing.assert_allclose(gradient, np.tile(x.sum(0), (2, 1)))


def test_functional_call_with_buffers_ties_and_another_module():
    x, model, other, mean = normal(4, 3), network().train(), network().train(), pb.zeros(2)
    nn.functional_call(model, ({"1.running_mean": mean}, {"0.bias": np.ones(2)}), (x,))
    np.testing.assert_allclose(mean, 0.1 * (x @ model[0].weight.numpy().T + 1).mean(0))
    assert not model[1].running_mean.any()
    np.testing.assert_allclose(nn.functional_call(model, other, kwargs={"input": x}, strict=True), other(x))

    twice = nn.Sequential(layer := nn.Linear(1, 1, False, dtype=float), layer)
    weight = nn.Parameter([[3.0]])
    with autograd.record():
        y = nn.functional_call(twice, {"1.weight": weight}, np.ones(1))
    y.backward()
    assert (y.item(), weight.grad.item()) == (9, 6)
    with pytest.raises(ValueError, match="is tied"):
        nn.functional_call(twice, {"0.weight": weight, "1.weight": weight + 1}, np.ones(1))


def test_float64_in_a_float32_network_warns_once(transform):
    class Noisy(nn.Module):
        def __init__(self):
            self.first, self.norm, self.last = nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 2)

        def forward(self, x):
            x = self.first(x) + pb.random.randn(2)
            x = self.norm(x)
            return self.last(x)

    model = transform(Noisy())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [model(np.ones(2, np.float32)).dtype for _ in range(2)] == [np.float64] * 2
    (warning,) = caught
    assert warning.category is pb.SurpriseWarning
    assert (warning.filename, warning.lineno) == (__file__, Noisy.forward.__code__.co_firstlineno + 2)
    assert ".astype(pb.float32)" in str(warning.message)


def test_which_dtypes_warn():
    layer = nn.Conv1d(1, 1, 1)
    for dtype in (np.float64, np.int64):
        with pytest.raises(pb.SurpriseWarning, match="a float32 layer is computing in float64"):
            layer(np.ones((1, 2), dtype))
    assert layer(np.ones((1, 2), np.uint8)).dtype == np.float32
    assert layer.astype(float)(np.ones((1, 2), np.float32)).dtype == np.float64


@pytest.mark.parametrize("factor", [1.1, 2.2])
def test_nearest_follows_the_factor_even_where_the_size_is_a_multiple(factor):
    image = np.arange(16.0).reshape(1, 1, 4, 4)
    old = (np.arange(int(4 * factor)) / factor).astype(int)
    np.testing.assert_array_equal(nn.interpolate(image, scale_factor=factor), image[..., old[:, None], old])


def test_nearest_on_an_axis_too_long_for_float32():
    length = 2**25 + 7
    signal = np.zeros((1, 1, length), np.int8)
    signal[..., np.arange(1, 10, 2) * length // 10] = 1
    assert nn.interpolate(signal, 5, mode="nearest-exact").tolist() == [[[1] * 5]]
