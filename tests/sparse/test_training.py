"""Row-sparse gradients update only their rows, in place."""

import tracemalloc

import numpy as np
import pytest

import pullback as pb
from pullback import autograd, nn, optim

BATCHES = np.array([[1, 4, 4], [4, 0, 6], [1, 1, 1], [6, 2, 0]])


def backward(loss, scaler=None):
    with autograd.record():
        head = scaler.scale(loss()) if scaler else loss()
    head.backward()


def momentum(w, g, state, step):
    state[0] = 0.9 * state[0] + g + 0.01 * w
    return w - 0.1 * state[0]


def adam_w(w, g, state, step):
    state[0], state[1] = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    return 0.999 * w - 0.1 * state[0] / (1 - 0.9**step) / (np.sqrt(state[1] / (1 - 0.999**step)) + 1e-8)


RULES = {
    momentum: lambda w: optim.SGD(w, 0.1, momentum=0.9, weight_decay=0.01),
    adam_w: lambda w: optim.AdamW(w, 0.1),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_optimisers_update_only_the_rows_touched(holes, stype, rule, transform):
    table, states = holes((8, 3)), np.zeros((8, 2, 3))
    w = pb.asarray(table).tostype(stype)
    w.attach_grad(stype="row_sparse")
    optimiser = RULES[rule]([w])

    @transform
    def step(batch):
        backward(lambda: ((w[batch] - 1) ** 2).sum())
        optimiser.step()

    for count, batch in enumerate(BATCHES, 1):
        step(batch)
        for row, times in zip(*np.unique(batch, return_counts=True), strict=True):
            table[row] = rule(table[row], 2 * times * (table[row] - 1), states[row], count)
        np.testing.assert_allclose(w, table, 1e-9)
    assert {x.stype for x in optimiser.state_dict().values() if x.ndim} == {w.stype} == {stype}


@pytest.mark.on_cpu
@pytest.mark.parametrize("update", ["by hand", "Adam"])
def test_a_step_allocates_no_table_and_changes_no_snapshot(update, transform):
    layer = nn.Embedding(300_000, 4, padding_idx=0, sparse=True).astype(pb.float16)
    w, before = layer.weight, layer.weight.detach()
    optimiser, scaler = optim.Adam(layer.parameters(), 0.5), optim.GradScaler(4.0)

    @transform
    def step(batch):
        backward(lambda: layer(batch).sum(), scaler)
        optim.clip_grad_norm_([w], 100.0, np.inf), optim.clip_grad_norm_([w], 100.0), optim.clip_grad_value_([w], 4)
        if update == "Adam":
            scaler.step(optimiser)
        else:
            layer.weight -= 0.125 * w.grad

    step(BATCHES[0])
    tracemalloc.start()
    address = w.numpy().ctypes.data
    step(BATCHES[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    assert w.numpy().ctypes.data == address
    moved = np.zeros(w.shape)
    moved[[1, 4, 6]] = [[0.5], [1], [0.5 if update == "by hand" else 0.372]]
    np.testing.assert_allclose(before.numpy().astype(float) - w.numpy(), moved, atol=5e-3)


def test_a_step_that_fails_or_overflows_changes_nothing(transform):
    w = pb.ones((8, 2))
    w.attach_grad(stype="row_sparse")
    optimiser, scaler = optim.SGD([w], 1.0), optim.GradScaler(2.0)

    @transform
    def step(batch, factor):
        backward(lambda: w[batch].sum() * factor, scaler)
        scaler.step(optimiser)

    step(np.array([2, 2]), 1.0)
    step(np.array([2, 3]), np.inf)
    with pytest.raises(IndexError):
        step(np.array([2, 8]), 1.0)
    assert w[:, 0].tolist() == [1, 1, -1, 1, 1, 1, 1, 1]
