"""A habit from PyTorch, JAX or MXNet that means something else here is remarked on, with a remedy that works."""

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
    with pytest.warns(pb.SurpriseWarning, match=r"(state_dict|detach)\(\) gave .*test_habits.py.*PyTorch"):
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
@pytest.mark.parametrize("arguments", [(X.sum(),), (np.sum, X), (np.sum, 2.0)])
def test_a_transform_given_values(name, arguments):
    with pytest.raises(TypeError, match=rf"Write pb.{name}\(f\)\(x\)"):
        getattr(pb, name)(*arguments)
