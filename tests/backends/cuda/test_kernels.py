"""Each way of sharing out a loop gives the CPU's result, and the kernels are of the kind that the manual promises."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from backends.cuda.comparing import agrees, assert_close, from_gpu, normal, on_gpu, to_gpu


def source(f, *args):
    return pb.inspect(f, *args).source("cuda").partition('extern "C"')[2]


def test_sums_along_every_axis():
    f = lambda *xs: [(x.sum(), x.sum(0), x.max(1), x.argmin(-1)) for x in xs]
    agrees(f, *(1 + normal(*shape) for shape in [(3, 40_001), (20_011, 5), (150, 402), (7, 90, 130)]))


def test_rows_share_a_block_and_move_whole_packs():
    f, x = pb.value_and_grad(lambda x: pb.logsumexp(x, -1).mean()), normal(130, 1000)
    agrees(f, x)
    assert all(word in source(f, x) for word in ("Pack<float32, 4>", "__shared__", "across_block"))


def test_rows_too_long_for_shared_memory():
    agrees(lambda x: pb.nn.softmax(pb.nn.softmax(x, -1) * x, -1), normal(130, 5200, dtype=np.float64))


def test_unaligned_slices_are_not_packed():
    agrees(lambda x: (x[:, 1:1025] * x[:, 4:1028], x[::2, :1024] + 1, x[:, 1027:3:-1] * 2), normal(40, 1030))


def test_a_short_batch_of_heavy_work_fills_the_grid():
    f = lambda x: (y := pb.tanh(x).reshape(4, 150, 150), y.sum(1), y.max(2), (y * y).sum())
    agrees(f, normal(4, 22_500))


def test_halves_are_summed_in_float32():
    assert on_gpu(lambda x: x.sum(), np.full(200_000, 0.25, np.float16)) == [50_000]


def test_only_huge_arrays_have_64_bit_positions():
    def positions(n):
        text = source(lambda x: (x * pb.arange(n).astype(np.float32)).sum() + x, np.float32(1))
        return set(re.findall(r"for \((\w+) i\d+ = int\(blockIdx", text))

    assert (positions(2**29), positions(2**33)) == ({"int"}, {"int64"})
    assert re.search(r"\[65536ll \* ", source(lambda x: pb.sin(x[:, None] + x), np.ones(65_536, np.float32)))


def test_64_bit_positions_give_the_same_results(monkeypatch):
    for module in ("emitter", "expressions"):
        monkeypatch.setattr(f"pullback.backends.cuda.{module}.NARROW", 4)
    agrees(lambda x: (pb.nn.softmax(x, -1), pb.pad(x, 1) * 2, x.max(0), x + x[0]), normal(70, 600))


def test_lanes_whose_saved_states_do_not_fit_a_thread():
    f = lambda x: pb.scan(lambda y, _: (pb.sin(y) + 0.1 * x, None), x, None, length=600)[0].sum()
    agrees(pb.grad(f), normal(300, dtype=np.float64))
    assert re.search(r"scratch \+ .* \+ threadIdx\.x", source(pb.grad(f), normal(300, dtype=np.float64)))


def test_threads_share_a_compiled_function():
    f, xs = pb.jit(pb.grad(halvings)), [np.array([2.0**n, 2.0]) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(from_gpu(list(pool.map(f, to_gpu(xs)))), list(map(f, xs)))


def test_scatters():
    index, updates = np.random.default_rng(0).integers(0, 50, 3000), normal(3000, 24)

    def f(index, updates):
        written = pb.zeros((50, 24), np.float32)
        written[index] = updates
        return written, pb.scatter_add(written, index, updates), pb.bincount(index, minlength=50)

    agrees(f, index, updates)
    assert "add_atomically" in source(f, index, updates)


def test_long_sorts_and_running_totals():
    ties = np.where(normal(2, 1301) > 2, np.nan, normal(2, 1301, seed=1).round(1))
    got = on_gpu(lambda x, y: (pb.argsort(x), y.cumsum(0)), ties, normal(9001, 3, dtype=np.float64))
    assert_close(got, [np.argsort(ties, stable=True), normal(9001, 3, dtype=np.float64).cumsum(0)])


@pytest.mark.parametrize("dtype", [pb.bfloat16, pb.float16, pb.float32, pb.float64])
@pytest.mark.usefixtures("as_if_large")
def test_products_of_every_layout(dtype):
    def f(a, b, batch):
        products = a @ b, b.T @ a.T, a[1:, 2:] @ b[2:, :-1], a[::2, ::-1] @ b, batch @ b, batch.mT @ batch
        return *products, pb.einsum("bik,bjk->jbi", batch, batch), pb.einsum("bik,bij->kj", batch, batch)

    agrees(f, normal(40, 24, dtype=dtype), normal(24, 33, dtype=dtype), normal(3, 20, 24, dtype=dtype))


def test_large_products_and_convolutions_go_to_cublas(log):
    agrees(
        lambda x, w: pb.nn.conv2d(x, w, padding=1), normal(4, 8, 16, 16, dtype="f2"), normal(16, 8, 3, 3, dtype="f2")
    )
    assert "cublasGemmStridedBatchedEx" in log()


def test_wide_and_singular_matrices():
    agrees(lambda a: (pb.linalg.svdvals(a), pb.linalg.pinv(a)), normal(2, 3, 5, dtype=np.float64), slack=100)
    for f in (pb.linalg.cholesky, pb.linalg.inv, lambda a: pb.linalg.solve_triangular(a, a, lower=True)):
        with pytest.raises(np.linalg.LinAlgError, match=r"test_kernels\.py|comparing\.py"):
            on_gpu(f, np.zeros((3, 3)))


def launches(log):
    return [name for name in log if name in ("kernel", "cooperative")]


def series(x):
    step = lambda state, i: ((state[0] * x, state[1] + i * pb.sin(state[0])), None)
    return pb.scan(step, (x, x), pb.arange(300.0))[0][1].sum()


def halvings(x):
    return pb.while_loop(lambda x: x.sum() > 1, lambda x: x * 0.5 + 0.01 * pb.sin(x) * x, x).sum()


def test_a_loop_over_lanes_runs_forward_and_backward_in_one_kernel(log):
    agrees(pb.grad(series), np.linspace(0.1, 0.9, 700))
    assert launches(log()) == ["kernel"]


def test_a_loop_with_a_small_state_runs_in_one_kernel(log):
    agrees(pb.value_and_grad(halvings), np.array([1e3, 2.0]))
    assert launches(log()) == ["kernel"]


def test_a_loop_whose_condition_needs_all_lanes_never_asks_the_host(log):
    agrees(pb.grad(halvings), np.random.default_rng(0).uniform(0, 1e-2, 6000))
    assert "cooperative" in log()
    assert not launches(log()[log().index("download") :])


def test_stacks_grow_and_later_calls_start_with_the_room(log):
    def f(x, trips):
        return pb.fori_loop(0, trips, lambda i, y: pb.sin(y) + 0.5 * y, x).sum()

    gradient, x = pb.jit(pb.grad(f)), normal(2048, dtype=np.float64)
    for trips in (3, 150):
        assert_close(from_gpu(gradient(to_gpu(x), trips)), gradient(x, trips))
    with pytest.raises(MemoryError, match="no room"):
        gradient(to_gpu(x), 10**9)
    assert_close(from_gpu(gradient(to_gpu(x), 3)), gradient(x, 3))
    log().clear()
    gradient(to_gpu(x), 150)
    assert log().count("download") == 1  # of the status, once for each attempt


def test_second_derivatives_and_stacks_between_calls():
    x = np.array([30.0, 2.0])
    agrees(pb.hessian(halvings), x)
    assert_close(from_gpu(pb.grad(pb.jit(halvings))(to_gpu(x))), pb.grad(halvings)(x))


@pytest.mark.usefixtures("as_if_large")
def test_loops_and_branches_around_library_calls():
    def f(w, x):
        step = lambda x: pb.cond(x.sum() > 0, lambda: 0.5 * pb.tanh(x @ w), lambda: -0.5 * x)
        x = pb.while_loop(lambda x: abs(x).max() > 0.1, step, x)
        return pb.scan(lambda x, _: (x @ w, None), x, None, length=3)[0].sum()

    agrees(pb.value_and_grad(f), 0.2 * normal(16, 16, dtype=np.float64), normal(16, 16, dtype=np.float64, seed=1))


@pytest.mark.usefixtures("as_if_large")
def test_a_program_of_fixed_shape_replays_as_one_graph(log):
    f = pb.jit(pb.value_and_grad(lambda w, x: pb.tanh(pb.tanh(x @ w) @ w).sum()))
    for seed in range(8):
        args = normal(16, 16, seed=seed), normal(32, 16, seed=seed)
        assert_close(from_gpu(f(*to_gpu(args))), f(*args))
    assert log()[-3:] == ["graph", "download", "download"]


def test_a_bad_index_raises_even_if_a_loop_then_could_not_end():
    def f(table, index):
        return pb.while_loop(lambda x: (x < 1).any(), lambda x: x + table[index], pb.zeros(index.shape))

    table, index = np.arange(3.0), np.ones(40_000, int)
    agrees(f, table, index)
    index[31_000] = 7
    with pytest.raises(IndexError, match=r"index 7 is out of range for an axis of length 3 \(test_kernels\.py"):
        on_gpu(f, table, index)


@pytest.mark.parametrize("size", [1, 20, 1100])
@pytest.mark.usefixtures("as_if_large")
def test_ctrl_c_stops_a_loop(size, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    f = pb.jit(lambda x, step: pb.while_loop(lambda x: x.min() < 3, lambda x: x + step, x))
    x = pb.zeros(size, device="cuda")
    with monkeypatch.context() as patch:
        patch.setattr("time.sleep", interrupt)
        with pytest.raises(KeyboardInterrupt):
            f(x, 0.0)
    assert f(x, 1.0).tolist() == [3] * size


def test_a_zero_cotangent_hides_an_infinite_partial_derivative():
    """The first attempt has no guards, so the second must start from the same totals."""
    f = pb.value_and_grad(lambda x, w: pb.where(x > 0, pb.sqrt(x * w), 0).sum(), (0, 1))
    x = np.maximum(normal(40_000, dtype=np.float64), 0)
    roots = np.sqrt(2 * x)
    expected = roots.sum(), np.divide(1, roots, np.zeros_like(x), where=x > 0), roots.sum() / 4
    assert_close(on_gpu(f, x, 2.0), expected)
    assert "Attempt" in source(f, x, 2.0)


def test_random_numbers_in_a_body_that_may_run_twice():
    f, x = pb.grad(lambda x: (pb.nn.dropout(pb.tanh(x), 0.5, True) ** 2).sum()), normal(64, 512)
    assert "Attempt" in source(f, x)
    (gradient,), y = on_gpu(f, x), np.tanh(x)
    assert 0.48 < (gradient == 0).mean() < 0.52
    assert_close([gradient], np.where(gradient, 8 * y * (1 - y * y), 0))


def test_many_short_rows_take_a_warp_each():
    f, x = lambda x: pb.nn.softmax(x, -1), normal(4100, 128)
    agrees(f, x)
    assert "threads = 32;" in source(f, x)
