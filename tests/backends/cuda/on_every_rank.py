"""Tests that two ranks run at once, which test_calls.py starts. Expected values come from all the ranks' data."""

import numpy as np
import pytest

import pullback as pb
from backends.cuda.comparing import assert_close, from_gpu, to_gpu
from pullback import distributed as dist

RANK, ALL = dist.rank(), np.random.default_rng(0).uniform(0.5, 1.5, (2, 4, 3))


@pytest.mark.parametrize("compiled", [lambda f: f, pb.jit, pb.jit if RANK else lambda f: f])
def test_collectives_and_their_derivatives(compiled):
    def f(x):
        gradient = pb.grad(lambda x: (dist.all_reduce(x) * x).sum())(x)
        return dist.all_reduce([x, x[0], x[:0]]), dist.all_gather(x), dist.broadcast(x, 1), gradient

    total = ALL.sum(0)
    assert_close(from_gpu(compiled(f)(to_gpu(ALL[RANK]))), [total, total[0], total[:0], ALL, ALL[1], 2 * total])


def test_each_array_of_a_message_stays_on_its_device():
    there, here = dist.all_reduce([to_gpu(ALL[RANK]), pb.asarray(ALL[RANK])])
    assert (there.device, here.device) == ("cuda", "cpu")


def test_a_compiled_training_step(transform):
    w, unused = to_gpu(np.ones(3)), to_gpu(np.ones(2))
    for x in (w, unused):
        x.attach_grad()
    optimiser = pb.optim.SGD([w, unused], lr=1.0)

    @transform
    def step(x):
        with pb.autograd.record():
            loss = (x * w).sum()
        loss.backward()
        dist.average_gradients([w, unused], fill_unused=True)
        optimiser.step()

    for _ in range(2):
        step(to_gpu(ALL[RANK]))
    assert_close(from_gpu([w, unused, unused.grad]), [1 - ALL.sum((0, 1)), np.ones(2), np.zeros(2)])


def test_a_rank_whose_stack_fills_does_not_repeat_a_collective():
    @pb.jit
    def f(x, trips):
        square = lambda x: pb.fori_loop(0, trips, lambda i, y: y * y, x).sum()
        return dist.all_reduce(pb.grad(square)(dist.all_reduce(x)))

    assert_close(from_gpu(f(to_gpu(np.full(2048, 0.5)), 70 * RANK)), np.full(2048, 1 + 2.0**70))


def test_ranks_that_disagree_both_raise():
    with pytest.raises(RuntimeError, match="same collectives in the same order"):
        pb.jit(dist.all_reduce)(to_gpu(np.ones(2 + RANK)))
