import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
from pullback import autograd as ag

X = np.array([0.5, 1.0, 2.0])


class QuotientAndProduct(ag.Function):
    def forward(self, x, y):
        self.save_for_backward(x, y)
        return x / y, x * y

    def backward(self, dq, dp):
        x, y = self.saved_tensors
        return dq / y + dp * y, dp * x - dq * x / y**2


class Exponential(ag.Function):
    def forward(self, x):
        self.out = pb.exp(x)
        return self.out

    def backward(self, dy):
        return dy * self.out


class InNumPy(ag.Function):
    def forward(self, x):
        self.save_for_backward(np.cos(x.numpy()))
        return np.sin(x.numpy())

    def backward(self, dy):
        return dy * self.saved_tensors[0]


def test_several_inputs_and_outputs(variable, transform):
    x, y = variable(X), variable(X + 1)

    @transform
    def step():
        with ag.record():
            quotient, _ = QuotientAndProduct()(x, y)
        quotient.backward()

    step()
    assert_allclose([x.grad, y.grad], [1 / (X + 1), -X / (X + 1) ** 2])


def test_the_rule_is_used_and_sees_train_mode(variable):
    class Scaled(ag.Function):
        def forward(self, x, name, factor):
            self.factor = factor
            return x

        def backward(self, dy):
            return dy * (self.factor if ag.is_training() else -1), None, None

    x = variable(1.0)
    with ag.record():
        y = Scaled()(x, "text", 7)
    y.backward(retain_graph=True)
    assert x.grad == 7
    y.backward(train_mode=False)
    assert x.grad == -1


def test_an_instance_is_reusable_to_any_order_and_in_any_mode(variable):
    f, x = Exponential(), variable(X)
    with ag.record():
        y = f(f(x))
    ag.grad(y, x, create_graph=True).backward()
    assert_allclose(x.grad, np.exp(np.exp(X) + X) * (np.exp(X) + 1))
    assert_allclose(pb.jit(pb.vmap(pb.jacfwd(f)))(X), np.exp(X))


def test_numpy_inside_serves_the_first_order_only(variable):
    x = variable(X)
    with ag.record():
        y = InNumPy()(x)
    y.backward(retain_graph=True)
    assert_allclose(x.grad, np.cos(X))
    with pytest.raises(TypeError, match="would drop the derivative"):
        ag.grad(y, x, create_graph=True)
    assert_allclose(y, np.sin(X))


def test_a_wrong_number_of_gradients(variable):
    class Wrong(Exponential):
        def backward(self, dy):
            return dy, dy

    with pytest.raises(TypeError, match=r"Wrong\.backward returns 2 gradients for 1 inputs"):
        ag.record()(Wrong())(variable(X)).backward()


def test_a_symbol_keeps_the_rule(variable, transform):
    symbol = ag.get_symbol(ag.record()(Exponential())(variable(X)))
    assert_allclose(transform(pb.jacrev(symbol))(-X), np.diag(np.exp(-X)))
