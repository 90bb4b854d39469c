"""A habit from PyTorch, JAX or MXNet that means something else here is remarked on, with a remedy that works."""

import re
import warnings

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim

X = np.arange(4.0).reshape(2, 2)


@pytest.fixture(autouse=True)
def no_other_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def halve_the_state(model):
    state = model.state_dict()
    for value in state.values():
        value *= 0.5
    return state


def assign_to_the_state(model):
    model.state_dict()["weight"][0] = 1


def initialise_a_detached_weight(model):
    nn.init.zeros_(model.weight.detach())


@pytest.mark.parametrize("write", [halve_the_state, assign_to_the_state, initialise_a_detached_weight])
def test_a_write_that_would_reach_the_weights_in_pytorch(write):
    model = nn.Linear(2, 2, bias=False, dtype=pb.float64)
    write(model)
    with pytest.warns(pb.SurpriseWarning, match=r"(state_dict|detach)\(\) gave .*test_porting.py.*PyTorch"):
        model(X)


def test_an_edited_state_can_be_loaded():
    model = nn.Linear(2, 2, dtype=pb.float64)
    before = model(X)
    model.load_state_dict(halve_the_state(model))
    np.testing.assert_allclose(model(X), before / 2)


def test_a_copy_or_an_old_state_may_be_written():
    model = nn.Linear(2, 2, dtype=pb.float64)
    model.weight.detach().copy()[...] = 0
    total = model.state_dict()
    model.weight[...] = X
    total["weight"] += 1
    np.testing.assert_array_equal(model.weight, X)


@pytest.mark.parametrize("name", ["learning_rate", "momentum", "weight_decay"])
def test_an_option_set_as_an_attribute(name):
    class Mine(optim.SGD):
        pass

    with pytest.warns(pb.SurpriseWarning, match=f"does not read .{name}"):
        setattr(optim.SGD([pb.ones(2)]), name, 0.5)
    setattr(Mine([pb.ones(2)]), name, 0.5)


def test_a_transpose_that_is_meant_as_a_swap():
    x, order = pb.asarray(X), (0, 1)
    with pytest.warns(pb.SurpriseWarning, match="swapaxes"):
        np.testing.assert_array_equal(x.transpose(0, 1), X)
    with pytest.warns(pb.SurpriseWarning, match="swapaxes"):
        x.transpose(-2, -1)
    np.testing.assert_array_equal(x.transpose(*order), X)
    np.testing.assert_array_equal(x.transpose(1, 0), X.T)


def test_printing_without_a_place_for_the_value():
    with pytest.raises(ValueError, match="for each"):
        pb.debug_print("x is", X)


@pytest.mark.parametrize("name", ["grad", "value_and_grad", "jacfwd", "jacrev", "hessian", "vmap", "jit"])
@pytest.mark.parametrize("arguments", [(X.sum(),), (np.sum, X), (np.sum, 2.0), (np.sum, {"w": X})])
def test_a_transform_given_values(name, arguments):
    with pytest.raises(TypeError, match=rf"Write pb.{name}\(f\)\(x\)"):
        getattr(pb, name)(*arguments)


def without_brackets(x):
    with pb.autograd.record:
        pass


def freeze(x):
    x.requires_grad = False


def set_data(x):
    x.data = X


def set_mode(x):
    nn.ReLU().training = False


def import_functional(x):
    import pullback.nn.functional  # noqa: F401


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda x: None, "`return`"),
        (lambda x: x.size(0), "x.shape[axis]"),
        (lambda x: x.zero_(), "x[...] = 0"),
        (lambda x: pb.array(X, requires_grad=True), "attach_grad()"),
        (lambda x: pb.zeros(2, 3), "pb.zeros((2, 3))"),
        (lambda x: pb.max(x, x), "pb.maximum"),
        (lambda x: pb.vmap(pb.sin, in_dims=0), "in_axes="),
        (lambda x: pb.random.PRNGKey(0), "pb.random.seed"),
        (lambda x: optim.Adam([x], learning_rate=1), "lr="),
        (lambda x: optim.Adam([x], amsgrad=True), "Its arguments are (params, lr, "),
        (lambda x: nn.Conv2d(1, 1, 1, padding_mode="reflect"), "pb.pad"),
        (lambda x: nn.Softmax(dim=1), "axis="),
        (lambda x: nn.ReLU(x), "Make the layer first"),
        (lambda x: nn.ModuleList([]), "a plain list"),
        (lambda x: nn.Linear(2, 2).to("cpu"), "model = model.to_device"),
        (lambda x: next(nn.Linear(2, 2).parameters()), "parameters()[0]"),
        (lambda x: nn.cross_entropy(x, x[0]), "pb.int64"),
        (without_brackets, "record()"),
        (freeze, 'attach_grad("null")'),
        (set_data, "x[...] = v"),
        (set_mode, "model.eval()"),
        (import_functional, "from pullback import nn"),
    ],
)
def test_an_error_says_what_to_write(mistake, remedy):
    with pytest.raises((TypeError, ValueError, AttributeError, ImportError), match=re.escape(remedy)) as caught:
        pb.value_and_grad(lambda x: pb.grad(mistake)(x).sum())(X)
    assert str(caught.value).count(remedy) == 1


@pytest.mark.parametrize("mistake", [lambda x: np.array(X, requires_grad=True), lambda x: [x].to("cpu")])
def test_errors_of_other_libraries_are_left_alone(mistake):
    with pytest.raises((TypeError, AttributeError), match=r"'(requires_grad|to)'$"):
        pb.grad(mistake)(X)
