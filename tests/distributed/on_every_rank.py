"""Tests that every rank runs at once. test_jobs.py starts them under mpiexec, and also runs them in a world of one.

Expected values come from one process that holds all the ranks' data, stacked along a first axis.
"""

import os
import threading
import time

import numpy as np
import pytest

import pullback as pb
from pullback import distributed as dist
from pullback.core.types import DTYPES
from pullback.distributed import world

RANK, SIZE = dist.rank(), dist.size()
ALL = np.random.default_rng(0).uniform(0.5, 1.5, (SIZE, 4, 3))
OWN = ALL[RANK]
COMPILERS = {"eager": lambda f: f, "jit": pb.jit, "mixed": lambda f: pb.jit(f) if RANK else f}

each_mode = pytest.mark.parametrize("compiled", COMPILERS.values(), ids=COMPILERS)
several = pytest.mark.skipif(SIZE == 1, reason="needs two ranks")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12, strict=True)


def every_collective(x):
    reductions = [dist.all_reduce(x, op) for op in ("mean", "max", "min")]
    return dist.all_reduce(x), *reductions, dist.all_gather(x), dist.broadcast(x, SIZE - 1)


def on_the_stack(xs):
    return xs.sum(0), xs.mean(0), xs.max(0), xs.min(0), xs, xs[-1]


def assert_values(compiled, stacks):
    results = compiled(every_collective)([xs[RANK] for xs in stacks])
    for n, xs in enumerate(stacks):
        total, *rest = on_the_stack(xs)
        for result, expected in zip(
            results, [total if xs.dtype == bool else total.astype(xs.dtype), *rest], strict=True
        ):
            np.testing.assert_allclose(result[n], np.asarray(expected), rtol=1e-7, strict=True)


@pytest.mark.parametrize("compiled", ["eager", "jit"])
def test_every_dtype(compiled):
    numbers = np.random.default_rng(1).integers(0, 127, (SIZE, 5))
    real = sorted((dtype for dtype in DTYPES if dtype.kind != "c"), key=str)
    assert_values(COMPILERS[compiled], [(numbers * SIZE).astype(dtype) for dtype in real])
    z = numbers * (1 + 2j)
    np.testing.assert_array_equal(COMPILERS[compiled](dist.all_reduce)(z[RANK]), z.sum(0), strict=True)


@each_mode
def test_narrow_integers_wrap_around_and_are_summed_in_32_bits(compiled, monkeypatch):
    """Open MPI saturates them where it uses vector instructions. MPICH does not, so the width is checked too."""
    stacks = [np.random.default_rng(2).integers(0, 2**16, (SIZE, 1000)).astype(t) for t in ("i1", "u1", "i2", "u2")]
    sent, request = set(), world.request
    monkeypatch.setattr(world, "request", lambda kind, x, *rest: sent.add(x.dtype.itemsize) or request(kind, x, *rest))
    for total, xs in zip(compiled(dist.all_reduce)([xs[RANK] for xs in stacks]), stacks, strict=True):
        np.testing.assert_array_equal(total, xs.sum(0, xs.dtype), strict=True)
    assert sent == ({4} if SIZE > 1 else set())


@several
def test_ranks_with_different_narrow_integers_disagree():
    with pytest.raises(RuntimeError, match=r"from int8.*from int16"):
        dist.all_reduce(np.ones(3, np.int16 if RANK else np.int8))


@each_mode
def test_shapes_and_nan(compiled):
    with_nan = np.where(np.eye(SIZE, 3), np.nan, 1.0)
    assert_values(
        compiled, [ALL, ALL[:, 0, 0], ALL[:, :0], ALL.transpose(0, 2, 1), with_nan, np.zeros((SIZE, 0), "f4")]
    )


def test_messages_beyond_mpis_count_are_split(monkeypatch):
    monkeypatch.setattr(world._world, "limit", 5)
    assert_values(COMPILERS["eager"], [ALL])


def test_numbers_stay_weak_and_half_means_do_not_overflow():
    total = dist.all_reduce({"loss": 0.5, "count": 3})
    assert (total["loss"] * pb.ones(1, pb.float32)).dtype == pb.float32
    assert (total["loss"], total["count"]) == (0.5 * SIZE, 3 * SIZE)
    assert dist.all_reduce(np.float16(60000), "mean") == 60000


def local_loss(collected, x, rank):
    return sum(pb.sin(y * x * (rank + 1)).sum() for y in collected)


def whole_loss(xs):
    return sum(local_loss(on_the_stack(xs * xs), xs[rank], rank) for rank in range(SIZE))


def own_loss(x):
    return local_loss(every_collective(x * x), x, RANK)


@each_mode
def test_derivatives_are_those_of_the_sum_of_all_ranks_losses(compiled):
    gradient, direction = pb.grad(whole_loss)(ALL), ALL[::-1] - 1
    close(compiled(pb.grad(own_loss))(OWN), gradient[RANK])
    close(pb.grad(compiled(own_loss))(OWN), gradient[RANK])
    slope = compiled(lambda x, v: pb.jvp(own_loss, x, v)[1])(OWN, direction[RANK])
    close(dist.all_reduce(slope), (gradient * direction).sum())
    close(compiled(lambda x, v: pb.hvp(own_loss, x, v))(OWN, direction[RANK]), pb.hvp(whole_loss, ALL, direction)[RANK])


def test_the_tape_to_second_order():
    x = pb.asarray(OWN)
    x.attach_grad()
    with pb.autograd.record():
        size = (pb.autograd.grad(own_loss(x), x, create_graph=True) ** 2).sum()
    size.backward()
    close(x.grad, pb.grad(lambda xs: (pb.grad(whole_loss)(xs) ** 2).sum())(ALL)[RANK])


@each_mode
def test_vmap(compiled):
    rows = pb.stack([pb.grad(whole_loss)(ALL[:, :, n])[RANK] for n in range(3)])
    close(compiled(pb.vmap(pb.grad(own_loss), 1))(OWN), rows)
    close(compiled(pb.vmap(dist.all_gather))(OWN), ALL.transpose(1, 0, 2))


def test_the_graph():
    graph = pb.graph.Graph()
    x = graph.input(OWN.copy())
    dist.all_gather(graph.input(np.zeros(RANK + 1)))  # not an output, so no part of the compiled graph
    (gradient,) = graph.compile([pb.graph.grad(own_loss(x), x)]).execute()
    close(gradient, pb.grad(whole_loss)(ALL)[RANK])


# Each is written for one rank's `x` and `rank`, or for all ranks' at once; `total` sums over ranks.
def until_converged(x, rank, total):
    step = lambda state: (state[0] + 1, 0.3 * pb.sin(total(state[1]) * (rank + 1)) + x)
    return pb.while_loop(lambda state: state[0] < 3, step, (0, x))[1]


def ragged_lanes(x, rank, total):
    lane = lambda trips: pb.fori_loop(0, trips, lambda _, y: pb.sin(total(y) + rank) * x, x)
    return pb.vmap(lane)(pb.arange(3)).sum(0)


def invariant_where_the_constant_is_zero(x, rank, total):
    return pb.fori_loop(0, 3, lambda _, y: y * pb.cos(total(pb.where(rank == 0, x, y))), x)


def equal_where_the_constant_is_one(x, rank, total):
    return total(x) * total(x * (rank + 1))


def dead_on_some_ranks(x, rank, total):
    looped = pb.fori_loop(0, 2, lambda _, y: pb.sin(total(y)), x)
    branched = pb.cond(total(x).max() > 0, lambda: total(x * x), lambda: x)
    return pb.where(rank == 0, total(x) ** 2 + looped + branched, x) + total(pb.cos(x)) * rank


def constant_on_some_ranks(x, rank, total):
    return x * total(pb.where(rank == 0, x, 1.0))


def checkpointed(x, rank, total):
    step = lambda y: pb.where(rank == 0, pb.sin(total(y)), y * x)
    return pb.checkpoint(step)(pb.scan(lambda y, _: (step(y), None), x, None, 4, checkpoints=2)[0])


def nested_loops(x, rank, total):
    def outer(_, y):
        inner = pb.fori_loop(0, 2, lambda _, z: pb.sin(total(z)), y)
        return pb.where(rank == 0, inner * inner, inner) + pb.where(rank == 0, total(x) * y, y)

    return pb.fori_loop(0, 2, outer, x)


@pytest.mark.parametrize(
    "f",
    [
        until_converged,
        ragged_lanes,
        invariant_where_the_constant_is_zero,
        equal_where_the_constant_is_one,
        dead_on_some_ranks,
        constant_on_some_ranks,
        checkpointed,
        nested_loops,
    ],
)
def test_programs_that_simplify_differently_on_each_rank(f):
    ranks = np.arange(SIZE, dtype=float).reshape(-1, 1, 1)
    whole = lambda xs: f(xs, ranks, lambda ys: pb.broadcast_to(ys.sum(0), ys.shape))
    own = lambda x: f(x, RANK, dist.all_reduce)
    close(pb.jit(own)(OWN), whole(pb.asarray(ALL))[RANK])
    expected = pb.grad(lambda xs: whole(xs).sum())(ALL)[RANK]
    loss = lambda x: own(x).sum()
    for gradient in (pb.grad(loss), pb.jit(pb.grad(loss)), pb.grad(pb.jit(loss))):
        close(gradient(OWN), expected)


@each_mode
def test_python_may_branch_on_the_rank(compiled):
    @compiled
    def report(x, flag):
        first = dist.broadcast(x if RANK == 0 else pb.zeros_like(x))
        pb.cond(flag, lambda: [dist.all_reduce(x), None][1], lambda: None)
        either = pb.cond(x[0, 0] == ALL[0, 0, 0], lambda: dist.all_reduce(x), lambda: dist.all_reduce(2 * x))
        return (first, either) if RANK == SIZE - 1 else None

    for _ in range(2):
        if result := report(OWN, True):
            close(pb.stack(result), np.stack([ALL[0], 2 * ALL.sum(0) - ALL[0]]))


def test_fusion_keeps_the_order():
    def f(x):
        slow, quick = pb.exp(x) * 2, x + 1
        first = dist.all_reduce(slow + pb.cumsum(x) * RANK)
        return first, dist.all_reduce(quick), slow * dist.all_reduce(x) if RANK else dist.all_reduce(slow * 0 + x)

    x = np.linspace(0, 1, 5000)
    first, second, _ = pb.jit(f)(x)
    close(first, SIZE * 2 * np.exp(x) + np.cumsum(x) * sum(range(SIZE)))
    close(second, SIZE * (x + 1))


def trained(compiled, inputs, labels, average):
    pb.random.seed(0)
    model = pb.nn.Sequential(pb.nn.Linear(5, 8), pb.nn.Tanh(), pb.nn.Linear(8, 3)).astype(pb.float64)
    optimizer = pb.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @compiled
    def step(inputs, labels):
        with pb.autograd.record():
            loss = pb.nn.cross_entropy(model(inputs), labels)
        loss.backward()
        average(model)
        optimizer.step()

    for _ in range(4):
        step(inputs, labels)
    return pb.concatenate([x.ravel() for x in model.parameters()])


@each_mode
def test_parts_of_a_batch_train_as_the_whole_does(compiled):
    random = np.random.default_rng(2)
    inputs, labels = random.normal(size=(6 * SIZE, 5)), random.integers(0, 3, 6 * SIZE)
    average = lambda model: dist.average_gradients(model, bucket_bytes=400)
    weights = trained(compiled, inputs[RANK::SIZE], labels[RANK::SIZE], average)
    close(weights, trained(lambda f: f, inputs, labels, lambda model: None))
    if compiled is not COMPILERS["mixed"]:  # whose two optimisers round differently
        assert (dist.all_gather(weights) == weights).all()


@each_mode
def test_a_row_sparse_gradient_gets_every_ranks_rows(compiled):
    table = pb.nn.Embedding(2 * SIZE + 1, 2, sparse=True)

    @compiled
    def step(rows):
        with pb.autograd.record():
            loss = table(rows).sum()
        loss.backward()
        dist.average_gradients(table)

    step(pb.asarray([2 * RANK + 1]))
    data, rows = pb.sparse.parts(table.weight.grad)
    assert rows.tolist() == list(range(1, 2 * SIZE, 2))
    assert (data == np.float32(1 / SIZE)).all()


def test_buckets_set_the_number_of_messages(monkeypatch):
    sent, call = [], world.call
    monkeypatch.setattr(world, "call", lambda asked, data, cause: sent.append(data.size) or call(asked, data, cause))
    variables = [pb.nn.Parameter(np.ones(n)) for n in (4, 6, 30, 1, 2)]
    for x in variables:
        x.grad = RANK
    dist.average_gradients(iter(variables), bucket_bytes=80)
    assert sent == [10, 30, 3] * (SIZE > 1)
    assert all((x.grad == (SIZE - 1) / 2).all() for x in variables)


@each_mode
def test_parameters_that_only_some_ranks_use(compiled):
    used, unused, frozen = (pb.nn.Parameter(np.ones(2), wanted) for wanted in (True, True, False))

    @compiled
    def step(fill):
        with pb.autograd.record():
            loss = (used * frozen * (1 if RANK else unused * 4)).sum()
        loss.backward()
        dist.average_gradients([used, unused, frozen], fill_unused=fill is not None)

    if SIZE > 1:
        with pytest.raises(RuntimeError, match="fill_unused=True"):
            step(None)
    for _ in range(2):
        unused.fresh_grad = False
        step(())
        close(unused.grad, np.full(2, 4 / SIZE))
        assert [x.fresh_grad for x in (used, unused, frozen)] == [True, True, False]


@several
@each_mode
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: dist.all_reduce(x.T if RANK else x), r"0 reached all_reduce of float64\[4, 3\]; rank 1 .*\[3, 4\]"),
        (lambda x: dist.all_reduce([x, x[:RANK], x[RANK:]]), r"all_reduce \(shapes"),
        (lambda x: dist.all_gather(x.astype(pb.int64) if RANK else x), "all_gather of int64"),
        (lambda x: dist.broadcast(x, RANK), "from rank 0.*from rank 1"),
        (lambda x: dist.all_reduce(x, "max" if RANK else "min"), "min.*max"),
        (pb.grad(lambda x: [dist.all_reduce(x), dist.all_reduce(x)][RANK > 0].sum()), "(?s)derivative of.*pb.where"),
    ],
)
def test_a_mismatch_raises_on_every_rank(compiled, f, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        compiled(f)(pb.asarray(OWN))
    assert "on_every_rank.py, line" in str(caught.value)
    assert dist.all_reduce(1) == SIZE


@several
def test_overlapping_threads_are_refused():
    from mpi4py import MPI

    refused = threading.Event()

    def attempt():
        try:
            dist.all_reduce(1)
        except RuntimeError as failure:
            assert "two threads" in str(failure)  # noqa: PT017
            refused.set()

    threads = [threading.Thread(target=attempt) for _ in range(1 if RANK else 2)]
    if RANK:
        MPI.COMM_WORLD.Barrier()
    for thread in threads:
        thread.start()
    if not RANK:
        refused.wait(60)
        MPI.COMM_WORLD.Barrier()
    for thread in threads:
        thread.join()
    assert refused.is_set() == (RANK == 0)


@several
def test_ranks_share_the_cores():
    from threadpoolctl import threadpool_info

    from pullback.backends.cpu import _runtime

    share = max(1, len(os.sched_getaffinity(0)) // SIZE)
    assert _runtime.threads() == share
    assert all(library["num_threads"] <= share for library in threadpool_info())


@each_mode
def test_nobody_passes_a_barrier_before_the_last_rank_arrives(compiled, tmp_path):
    letters = np.frombuffer(str(tmp_path).ljust(500).encode(), np.uint8)
    folder = dist.broadcast(letters).numpy().tobytes().decode().strip()
    wait = compiled(lambda: dist.barrier())
    wait()  # which compiles it
    if RANK == SIZE - 1:
        time.sleep(0.05)
    os.mkdir(os.path.join(folder, str(RANK)))
    wait()
    assert len(os.listdir(folder)) == SIZE


def test_bad_arguments():
    with pytest.raises(ValueError, match="op='avg' is not supported"):
        dist.all_reduce(OWN, "avg")
    with pytest.raises(ValueError, match=f"there is no rank {SIZE}"):
        dist.broadcast(OWN, SIZE)
    with pytest.raises(TypeError, match=r'x\["name"\] is a str'):
        dist.all_gather({"name": "text"})
    with pytest.raises(TypeError, match="all_reduce"):
        dist.average_gradients([pb.ones(2)])


def test_a_profile_makes_as_many_calls_on_each_rank(monkeypatch):
    monkeypatch.setattr("pullback.profiling._SECONDS", 0.01 * RANK)  # as if their clocks disagreed
    pb.profile(lambda x: dist.all_reduce(x), np.zeros(1))
    assert dist.all_reduce(pb.ones(1)) == SIZE
