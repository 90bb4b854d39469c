"""The many lanes of a nested search run in groups, on the threads."""

import numpy as np
import pytest

import pullback as pb


def halvings(n, weights):
    """Sums over the odd numbers of the Collatz sequence from `n`, and counts them."""

    def step(state):
        n, count, total = state
        odd = pb.while_loop(lambda m: m % 2 == 0, lambda m: m / 2, 3 * n + 1)
        return odd, count + 1, total + pb.sin(weights * odd).sum()

    return pb.while_loop(lambda state: state[0] > 1, step, (n, 0, 0.0))[1:]


def by_hand(n, weights):
    count = total = 0
    while n > 1:
        n = 3 * n + 1
        while n % 2 == 0:
            n /= 2
        count, total = count + 1, total + np.sin(weights * n).sum()
    return count, total


@pytest.mark.parametrize(("lanes", "width"), [(512, 3), (1001, 600)])
def test_each_lane_has_its_own_result(lanes, width):
    starts, weights = 1.0 + 2 * np.arange(lanes), np.linspace(0, 1e-3, width)
    results = pb.jit(pb.vmap(halvings, (0, None)))(starts, weights)
    np.testing.assert_allclose(np.transpose(results), [by_hand(n, weights) for n in starts], atol=1e-9)


@pytest.mark.on_cpu
def test_the_threads_take_whole_groups():
    kernels = pb.inspect(pb.vmap(halvings, (0, None)), np.ones(1024), np.ones(600)).kernels
    assert kernels.count("parallel") == 1
    assert "< 16" in kernels.partition("parallel")[2]
