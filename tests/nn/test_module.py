"""Modules as trees, their modes and their saved state."""

import copy
import dataclasses
import functools
import inspect
import pickle

import numpy as np
import pytest

import pullback as pb
from pullback import autograd, nn

X = np.array([[1.0, 2.0], [3.0, 5.0], [-1.0, 0.5]])


class Scale(nn.Module):
    def __init__(self, w, label="scale"):
        self.w, self.label = w, label

    def forward(self, x):
        return self.w * x


@dataclasses.dataclass
class Extra:
    shift: object
    repeats: int = 2


class Tangled(nn.Module):
    """Computes `a**3 * b * x + 2 * shift`, and counts its calls."""

    def __init__(self):
        super().__init__()
        first = Scale(np.array(2.0))
        self.blocks = [first, {"again": first, "tied": Scale(first.w), "other": Scale(np.array(5.0))}]
        self.extra, self.unhashable, self.method = Extra(pb.asarray(7.0)), {1, 2}, self.shifted
        self.calls = pb.asarray(0)
        self.register_buffer("last", 0.0)
        first.parent = self

    def shifted(self, x):
        return x + self.extra.repeats * self.extra.shift

    def forward(self, x):
        self.calls += 1
        for block in (self.blocks[0], *self.blocks[1].values()):
            x = block(x)
        self.last[...] = x
        return self.method(x)


def values(module):
    return {name: x.tolist() for name, x in module.named_parameters()}


GRADIENT = {"extra.shift": 2, "blocks.0.w": 60, "blocks.1.other.w": 8}


def test_a_gradient_is_a_module_with_ties_summed_and_buffers_updated(transform):
    model, gradient_of = Tangled(), transform(pb.grad(lambda m: m(1.0)))
    for calls in (1, 2):
        gradient = gradient_of(model)
        assert (type(gradient), values(gradient)) == (Tangled, GRADIENT)
        assert (model.calls, model.last) == (calls, 40)
    assert gradient.blocks[0] is gradient.blocks[1]["again"]
    assert gradient.blocks[0].w is gradient.blocks[1]["tied"].w
    assert gradient.blocks[0].parent is gradient


@pytest.mark.parametrize("clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_parameters_come_with_gradients_attached(clone, transform):
    @transform
    def backward(model):
        with autograd.record():
            y = model(1.0)
        y.backward()

    backward(model := clone(Tangled()))
    assert {name: x.grad.item() for name, x in model.named_parameters()} == GRADIENT


def test_a_module_is_a_function_for_every_transform():
    class Pair(nn.Module):
        def __init__(self):
            self.inner = Scale(np.array(3.0))

        def forward(self, x, y):
            return x * y, pb.jvp(self.inner, x, y)[1]

    assert [[x.item() for x in pair] for pair in pb.jvp(Pair(), (2.0, 5.0), (1.0, 1.0))] == [[10, 15], [7, 3]]
    assert pb.jit(lambda v: pb.linearize(Pair(), (2.0, 5.0))[1]((v, v)))(1.0) == (7, 3)
    scale = Scale(np.array(3.0))
    assert (pb.grad(scale)(1.0), pb.jacfwd(scale)(1.0), pb.hessian(scale)(1.0)) == (3, 3, 0)
    assert pb.vmap(scale)(X).tolist() == (3 * X).tolist()
    compiled = pb.jit(scale)
    assert compiled(1.0) == 3
    scale.w += 1
    assert compiled(1.0) == 4
    scale.w = np.array([5.0, 6.0])
    assert compiled(1.0).tolist() == [5, 6]


def test_a_module_is_an_argument_for_every_transform(transform):
    def run(stacked, one):
        doubled = pb.fori_loop(0, 3, lambda _, m: Scale(m(2.0)), one)
        return (
            pb.vmap(lambda m: m(10.0))(stacked),
            pb.scan(lambda x, m: (m(x), None), 1.0, stacked)[0],
            pb.cond(one.w > 0, lambda m: m(1.0), lambda m: m(-1.0), doubled),
            pb.jvp(lambda m: m(m(1.0)), one, one)[1],
            pb.hessian(lambda m: m(m(1.0)))(one).w.w,
        )

    results = transform(run)(Scale(np.array([2.0, 3.0])), Scale(np.array(5.0)))
    assert [x.tolist() for x in results] == [[20, 30], 6, 40, 50, 2]


def test_functions_among_the_attributes_follow_the_module(transform):
    class Indirect(nn.Module):
        def __init__(self):
            self.inner, self.compiled = Scale(np.array(2.0)), pb.jit(Scale(np.array(3.0)))
            weights = [self.inner.w]
            self.terms = [
                lambda x: self.inner(x),
                lambda x, layer=self.inner: layer(x),
                lambda x: weights[0] * x,
                functools.partial(Scale.forward, self.inner),
                pb.grad(self.inner.forward),
                pb.jit(self.inner),
            ]

    model = Indirect()
    gradient = transform(pb.grad(lambda m: m.compiled(sum(term(1.0) for term in m.terms))))(model)
    assert values(gradient) == {"inner.w": 18, "compiled.w": 12}
    assert values(pb.fori_loop(0, 2, lambda _, m: m, model)) == values(model)


def test_jit_compiles_again_only_for_other_constants():
    seen = []
    compiled = pb.jit(lambda m: seen.append(m.label) or m(1.0))
    for w, label in enumerate([1, 1, True, 1.0, [1], [1], [2]]):
        assert compiled(Scale(np.array(float(w)), label)) == w
    assert repr(seen) == "[1, True, 1.0, [1], [2]]"


def test_the_flag_decides_until_a_mode_is_set_and_jit_follows():
    traces = []

    class Noisy(nn.Module):
        def forward(self, x):
            traces.append(self.training)
            return nn.dropout(x, 1.0)

    model = nn.Sequential(Noisy(), nn.Identity())
    for call in (model, pb.jit(model), lambda x, f=pb.jit(lambda m, x: m(x)): f(model, x)):  # noqa: B008
        for repeat in range(2):
            traces.clear()
            for mode, expected in ((None, [1, 0]), (True, [0, 0]), (False, [1, 1])):
                model.train(mode)
                with autograd.train_mode():
                    flagged = call(1.0)
                assert [call(1.0), flagged] == expected
            assert call is model or bool(traces) != bool(repeat)
    assert not autograd.is_training()


def test_dropout_scales_and_its_gradient_uses_the_same_mask(transform):
    @transform
    def step(x):
        with autograd.record():
            y = nn.dropout(x, 0.75)
        y.backward()
        return y

    pb.random.seed(0)
    x = nn.Parameter(np.ones(4000, np.float16))
    first, second = step(x).numpy(), step(x).numpy()
    assert (second.dtype, set(second)) == (np.float16, {0, 4})
    assert abs((second == 0).mean() - 0.75) < 0.03
    assert x.grad.tolist() == second.tolist() != first.tolist()
    with pytest.raises(ValueError, match="between 0 and 1"):
        nn.dropout(x, 1.5)


def test_a_state_dict_is_a_snapshot_and_loads_in_place():
    model = Tangled()
    saved, weight = model.state_dict(), model.blocks[0].w
    assert {"calls", "last", "blocks.0.w", "blocks.1.again.w", "blocks.1.tied.w"} < set(saved)
    model(1.0)
    weight += 1
    del saved["blocks.0.w"]
    model.load_state_dict(saved)
    assert (model.calls, weight, weight.grad) == (0, 2, 0)
    assert model.blocks[0].w is weight


def test_a_bad_state_dict_names_every_fault_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = values(model)
    state = {"0.weight": np.zeros((3, 2)), "0.bias": np.zeros(4), "2.bias": np.zeros(1)}
    with pytest.raises(
        ValueError, match=r"'1.weight' is missing; '1.bias' is missing; '2.bias' is unexpected; '0.bias' has"
    ):
        model.load_state_dict(state)
    assert values(model) == before
    del state["0.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.bias", "1.weight", "1.bias"], ["2.bias"])
    assert (model[0].weight.dtype, model[0].weight.any()) == (np.float32, False)


def test_astype_makes_an_independent_copy_with_the_same_ties():
    model = Tangled().eval()
    half = model.astype(np.float16)
    assert half(np.float16(1)).dtype == half.blocks[0].w.grad.dtype == np.float16
    assert (values(half), half.calls, model.calls) == (values(model), 1, 0)


def test_sequential_is_a_sequence_and_prints_its_arrays():
    model = nn.Sequential(nn.Linear(2, 3), pb.tanh).append(nn.Flatten(0))
    x = X.astype(np.float32)
    assert model(x).tolist() == model[1:](model[0](x)).tolist()
    assert (len(model), model(x).shape) == (3, (9,))
    assert repr(model) == "Sequential()\n  0: Linear(weight=float32[3, 2], bias=float32[3])\n  2: Flatten()"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Module()(X), NotImplementedError, "no forward"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, "is a list"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "is a class"),
        (lambda: nn.Softmax(dim=1), TypeError, "dim"),
        (lambda: nn.Conv2d(3, 4, 1, groups=2), ValueError, "must divide"),
        (lambda: nn.Embedding(3, 2)([-1]), IndexError, "-1 is out of range"),
        (lambda: pb.jit(nn.Embedding(3, 2))(np.array([-1])), IndexError, "out of range"),
        (lambda: nn.Embedding(3, 2)([1.0]), TypeError, "expected integers"),
        (lambda: nn.cross_entropy(X, [0, 1, 2]), IndexError, "2 is out of range"),
        (lambda: pb.jit(nn.cross_entropy)(X, np.arange(3)), IndexError, "2 is out of range"),
        (lambda: nn.cross_entropy(X, [0, 1]), ValueError, "do not fit"),
        (lambda: nn.mse_loss(X[:, :1], X[:, 0]), ValueError, "but the target"),
        (lambda: nn.LayerNorm(3)(X), ValueError, "does not end in"),
        (lambda: nn.BatchNorm1d(2, dtype=float).train()(X[:1]), ValueError, "more than one value"),
        (lambda: nn.BatchNorm2d(2)(X), ValueError, "4 dimensions"),
        (lambda: nn.GRU(2, 4)(X, np.zeros(4)), ValueError, "initial state"),
        (lambda: nn.MultiheadAttention(2, 1, dtype=float)(X, X, X, attn_mask=X), ValueError, "attn_mask has"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message + r".*test_module\.py"):
        call()


def test_help_shows_the_arguments_of_a_layer():
    class Scaled(nn.Softmax):
        def __init__(self, scale):
            super().__init__()

    names = lambda f: list(inspect.signature(f).parameters)
    assert names(nn.Linear) == ["in_features", "out_features", "bias", "dtype"]
    assert (names(nn.Softmax), names(Scaled)) == (["axis"], ["scale"])
    assert names(nn.Linear(1, 1)) == ["args", "kwargs"]
