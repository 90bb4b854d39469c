"""The generator, its state, and how the state behaves under each transform."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback.primitives.threefry import threefry

# Key, counter and result as pairs of words, from the known-answer tests of Random123.
PUBLISHED = [
    ((0x00000000, 0x00000000), (0x00000000, 0x00000000), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]


def seeded(f, *args):
    """The result from seed 5, and the state afterwards."""
    pb.random.seed(5)
    return np.asarray(f(*args)), pb.random.get_state().tolist()


def all_differ(x):
    return len(np.unique(x)) == np.size(x)


def test_threefry_gives_the_published_values(transform):
    words = np.array(PUBLISHED, np.uint64)
    key, counter, expected = (words[..., 0] | words[..., 1] << 32).T
    got = transform(lambda k, c: pb.Array(threefry(k._read(), c._read())))(pb.asarray(key), pb.asarray(counter))
    assert got.tolist() == expected.tolist()


def test_a_seed_is_the_key_of_the_stream():
    pb.random.seed(0)
    assert pb.random.random().item() == (0x99BA4EFE_6B200159 >> 11) / 2**53


def test_one_long_draw_equals_several_short_ones():
    parts = seeded(lambda: pb.concatenate([pb.random.random(n) for n in (1, 0, 30_000, 30_000, 9_999)]))
    whole = seeded(pb.random.random, 70_000)
    np.testing.assert_array_equal(whole[0], parts[0])
    assert whole[1] == parts[1]


def test_a_saved_state_resumes():
    pb.random.seed(2**64 - 1)
    pb.random.random(3)
    saved = pb.random.get_state()
    expected = pb.random.normal(size=4).tolist()
    for form in (saved, saved.numpy(), saved.tolist()):
        pb.random.seed()
        pb.random.set_state(form)
        assert pb.random.normal(size=4).tolist() == expected


def in_scan():
    return pb.scan(lambda c, _: (c, pb.stack([pb.random.random(2), pb.random.random(2)])), 0, length=3)[1]


def in_fori():
    return pb.fori_loop(0, 3, lambda i, x: pb.where(pb.arange(3) == i, pb.random.random(), x), pb.zeros(3))


def in_while():
    def body(state):
        return state[0] + 1, pb.concatenate([state[1][1:], pb.random.random(1)])

    return pb.while_loop(lambda state: (state[0] < 3) | (pb.random.random() < 0.7), body, (0, pb.zeros(3)))[1]


def in_cond():
    return pb.cond(pb.random.random() < 2, lambda: pb.random.random(3), lambda: pb.zeros(3))


def in_vmap():
    return pb.vmap(lambda x: pb.random.random(2))(pb.zeros(3))


def nested():
    def trip(carry, _):
        return carry, pb.concatenate([in_cond(), pb.jit(pb.random.random)()[None], in_vmap()[:, 0]])

    return pb.vmap(lambda _: pb.scan(trip, 0, length=2)[1])(pb.zeros(2))


def ragged():
    return pb.vmap(lambda _: in_while())(pb.zeros(4))


@pytest.mark.parametrize(
    "f", [lambda: pb.random.random(3), in_scan, in_fori, in_while, in_cond, in_vmap, nested, ragged]
)
def test_numbers_are_fresh_everywhere_and_the_same_when_compiled(f):
    compiled = pb.jit(f)
    eager, eager_state = seeded(lambda: pb.stack([f(), f()]))
    native, native_state = seeded(lambda: pb.stack([compiled(), compiled()]))
    assert all_differ(eager)
    np.testing.assert_array_equal(native, eager)
    assert native_state == eager_state


def test_only_a_construct_that_draws_and_succeeds_advances_the_state():
    def failing(i, x):
        return pb.random.random(2)

    pb.random.seed(1)
    pb.vmap(lambda x: pb.fori_loop(0, 2, lambda i, y: y + 1, x))(pb.zeros(2))
    with pytest.raises(TypeError, match="changes state"):
        pb.fori_loop(0, 2, failing, 0.0)
    assert pb.random.get_state().tolist() == [1, 0]
    in_scan()
    assert pb.random.get_state().tolist() == [1, 1]


def test_lanes_can_seed_themselves():
    def sample(seed):
        pb.random.seed(seed)
        return pb.random.random(2)

    expected = [sample(seed).tolist() for seed in (3, 4)]
    assert pb.vmap(sample)(pb.asarray([3, 4])).tolist() == expected
    assert pb.jit(sample)(3).tolist() == expected[0]


@pytest.mark.parametrize("derivative", [pb.grad, pb.jacfwd, lambda f: pb.jit(pb.grad(f))])
def test_a_derivative_sees_the_numbers_that_the_value_saw(derivative):
    def f(x):  # linear, so its value at ones is the sum of its gradient
        return pb.scan(lambda y, _: (y * pb.random.random(2), None), x, length=4)[0].sum()

    np.testing.assert_allclose(seeded(derivative(f), pb.ones(2))[0].sum(), seeded(f, pb.ones(2))[0])


def test_threads_that_share_a_compiled_function_have_their_own_streams():
    compiled, barrier = pb.jit(lambda: pb.random.random(4)), threading.Barrier(4)

    def work(seed):
        if seed is not None:
            pb.random.seed(seed)
        barrier.wait()
        return [compiled().tolist() for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert all_differ(list(pool.map(work, [None] * 4)))
        results = list(pool.map(work, [5] * 4))
    assert results == [seeded(pb.random.random, (20, 4))[0].tolist()] * 4


def test_a_new_thread_starts_from_the_latest_seed():
    def in_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(pb.random.random, 3).result()

    assert seeded(in_new_thread)[0].tolist() == seeded(in_new_thread)[0].tolist()


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda: pb.random.seed(-1), ValueError),
        (lambda: pb.random.seed(np.int8(-1)), ValueError),
        (lambda: pb.random.seed(2**64), ValueError),
        (lambda: pb.random.seed(0.5), TypeError),
        (lambda: pb.random.set_state(np.zeros(2)), TypeError),
    ],
)
def test_bad_seeds_and_states_are_refused(call, kind):
    with pytest.raises(kind, match=r"test_streams\.py"):
        call()
