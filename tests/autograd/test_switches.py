"""The flags without a block."""

import pytest

import pullback as pb
from pullback import autograd


def test_recording_is_switched_on_and_off():
    x = pb.nn.Parameter(3.0)
    with autograd.pause():  # which restores the flags if the test fails
        assert [autograd.set_recording(True), autograd.set_recording(True)] == [False, True]
        assert not autograd.is_training()
        y = x * x
        assert autograd.set_recording(False)
        constant = x * x
        autograd.set_recording(True)
        y = y * constant
        y.backward()
    assert not autograd.is_recording()
    assert x.grad == 6 * 9


def test_a_block_restores_what_was_set_inside_it():
    x = pb.nn.Parameter(3.0)
    with autograd.record():
        with autograd.record():
            assert [autograd.set_recording(False), autograd.set_training(False)] == [True, True]
            assert not autograd.is_training()
            constant = 2 * x
        assert autograd.is_training()
        y = constant * x
    assert autograd.grad(y, x) == 6


@pytest.mark.parametrize("switch", [autograd.set_recording, autograd.set_training])
@pytest.mark.parametrize("around", [pb.jit, pb.grad])
def test_a_transform_refuses_them(switch, around):
    with pytest.raises(RuntimeError, match=r"(?s)cannot be called inside.*Use a block"):
        around(lambda x: x * switch(True))(1.0)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("options", "slope"), [({}, 2), ({"train_mode": False}, 1)])
def test_grad_sets_the_training_flag_for_custom_rules(options, slope, create_graph):
    class Moody(autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, dy):
            return dy * (1 + autograd.is_training())

    x = pb.nn.Parameter(3.0)
    with autograd.record():
        y = Moody()(x)
    assert autograd.grad(y, x, create_graph=create_graph, **options) == slope
