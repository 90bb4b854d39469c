import numpy as np
import pytest

import pullback as pb
from pullback.graph import Graph, grad, loop


def in_a_loop(x):
    def describe(d):
        d.add_output(pb.nn.dropout(d.add_input_assignable(x)), "last")
        d.set_loop_condition(d.counter < 1)

    return loop(describe)[0]


@pytest.mark.parametrize("f", [pb.nn.dropout, pb.vmap(pb.nn.dropout), in_a_loop])
def test_each_execution_has_a_fresh_mask_which_its_gradient_shares(f):
    pb.random.seed(0)
    graph = Graph()
    x = graph.input(np.ones(200))
    with pb.autograd.train_mode():
        y = f(x)
    compiled = graph.compile([y, grad(y.sum(), x)])
    (first, gradient), (second, _) = compiled.execute(), compiled.execute()
    assert set(first.tolist()) == {0, 2}
    assert first.tolist() == gradient.tolist() != second.tolist()
