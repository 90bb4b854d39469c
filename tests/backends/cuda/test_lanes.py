"""Loops over independent lanes run inside one kernel, where each lane stops in its own time."""

import numpy as np
import pytest

import pullback as pb
from backends.cuda.comparing import agrees, assert_close, from_gpu, normal, on_gpu, to_gpu
from transforms.ragged_programs import LANES, USES, arguments, by_vmap, halvings


def kernels(f, *args):
    """The source of each."""
    return pb.inspect(f, *args).source("cuda").split('extern "C"')[1:]


def looping(f, *args):
    """How many kernels hold a loop of unknown length. In none may blocks wait for each other."""
    found = kernels(f, *args)
    assert not any("grid." in text for text in found)
    return sum("for (int64 t" in text for text in found)


@pytest.mark.parametrize("f", LANES[:-1])
def test_forward_and_backward_share_a_kernel(f):
    both = USES["gradient of the sum"](by_vmap, f)
    agrees(both, *arguments(700), slack=100)
    assert looping(both, *arguments(700)) == 1


@pytest.mark.parametrize("use", USES)
def test_every_derivative(use):
    agrees(USES[use](by_vmap, halvings), *arguments(300), slack=100)


def test_gradients_of_lanes_are_one_launch(log):
    agrees(by_vmap(pb.value_and_grad(halvings, (0, 1))), *arguments(2001))
    assert [name for name in log() if name in ("kernel", "cooperative")] == ["kernel"]


def test_each_lane_keeps_its_length_from_kernel_to_kernel():
    assert looping(USES["gradient through all lanes"](by_vmap, halvings), *arguments(3000)) == 2


def test_a_wide_lane_takes_a_block():
    f, args = by_vmap(pb.grad(halvings, 1)), (np.ones(1), abs(normal(20, 600, dtype=np.float64)) ** 4)
    agrees(f, *args)
    assert (looping(f, *args), "across_block" in kernels(f, *args)[0]) == (1, True)


def test_lanes_too_large_for_a_block_share_the_grid():
    f, args = by_vmap(pb.grad(halvings, 1)), (np.ones(1), abs(normal(2, 6000, dtype=np.float64)) * [[1e-2], [1e-3]])
    agrees(f, *args)
    assert any("grid." in text for text in kernels(f, *args))


def test_lanes_of_lanes():
    w, xs = arguments(600)
    agrees(by_vmap(by_vmap(pb.grad(halvings))), w, xs.reshape(20, 30, 2))
    inner = lambda w, xs: pb.while_loop(
        lambda s: s > 1, lambda s: s / 4 + 0.01 * by_vmap(halvings)(w, s * xs).sum(), xs[0, 0]
    )
    agrees(by_vmap(pb.grad(inner)), w, xs.reshape(100, 6, 2), slack=100)


def test_lanes_inside_a_loop_over_all_of_them():
    def descend(w, xs):
        return pb.fori_loop(
            0, 3, lambda _, w: w - 1e-3 * USES["gradient of the sum"](by_vmap, halvings)(w, xs)[1][0], w
        )

    agrees(descend, *arguments(700), slack=100)


@pytest.mark.parametrize("inside", [False, True])
def test_one_long_lane_grows_the_stack(inside):
    f = pb.vmap(pb.grad(lambda x: pb.while_loop(lambda y: y > 1, lambda y: y - 1 + 0.01 * pb.sin(y), x)))
    xs = np.full(3000, 2.5)
    xs[2345] = 400
    agrees((lambda xs: pb.fori_loop(0, 2, lambda _, x: x + f(x) / f(x).max(), xs)) if inside else f, xs)


def test_a_bad_index_in_one_lane_raises_and_ends_the_loops():
    f = pb.vmap(lambda table, i: pb.while_loop(lambda x: x < 3, lambda x: x + table[i], 0.0), (None, 0))
    table, index = np.arange(3.0), np.ones(3000, int)
    agrees(f, table, index)
    index[2345] = 7  # a refused index reads the table's zero
    with pytest.raises(IndexError, match=r"index 7 is out of range for an axis of length 3 \(test_lanes\.py"):
        on_gpu(f, table, index)


def test_ctrl_c_stops_every_lane(monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    f = pb.jit(pb.vmap(lambda step: pb.while_loop(lambda x: x < 3, lambda x: x + step, 0.0)))
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", interrupt)
        with pytest.raises(KeyboardInterrupt):
            f(to_gpu(np.arange(3000.0) % 2))
    assert_close(from_gpu(f(to_gpu(np.ones(3000)))), np.full(3000, 3.0))


def test_a_count_that_only_the_run_knows():
    f = pb.value_and_grad(lambda x, n: pb.fori_loop(0, n, lambda i, y: pb.sin(y) + x / (i + 1), x).sum())
    agrees(f, abs(normal(3000)), 7)
    assert looping(f, normal(3000), 7) == 1


def test_lanes_that_share_a_clock():
    def f(x, end):
        step = lambda s: (s[0] * 1.3 + 0.1, s[1] + pb.cos(s[0]) * pb.sin(s[1]))
        t, y = pb.while_loop(lambda s: s[0] < end, step, (0.0, x))
        return t * (y * y).sum()

    args = normal(3000, dtype=np.float64), 5.0
    agrees(pb.value_and_grad(f), *args)
    assert looping(pb.value_and_grad(f), *args) == 2  # the clock's, and the lanes'


def test_lanes_without_elements():
    f = pb.vmap(lambda n, x, y: pb.fori_loop(0, n, lambda i, _: y, x), (0, None, None))
    agrees(f, np.arange(17), np.zeros(0), np.zeros(0))
