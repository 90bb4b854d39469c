"""Chains of products that run one block at a time. The limits are lowered, so that small arrays are cut."""

import re

import numpy as np
import pytest
import scipy.special

import pullback as pb
from pullback.compiler import pipeline
from pullback.compiler.lower.blocks import in_blocks
from pullback.compiler.rewrite import chains


@pytest.fixture(params=["stored", "recomputed"])
def phases(request, monkeypatch):
    """The `in_blocks` operations of what the test compiles."""
    limits = {"_ANCHOR_BYTES": 1 << 14, "_BLOCK_BYTES": (1 << 13,), "_FEWEST_TASKS": 2, "_ENOUGH_TASKS": 2, "_GAIN": 0}
    for name, limit in (limits | {"_RECOMPUTED_BYTES": 0 if request.param == "recomputed" else 1 << 60}).items():
        monkeypatch.setattr(chains, name, limit)
    found = []

    def recording(program):
        program = chains.chains_in_blocks(program)
        found.extend(op for op in program.walk() if op.primitive is in_blocks)
        return program

    monkeypatch.setattr(pipeline, "chains_in_blocks", recording)
    return found


def softmax(x, axis=-1):
    powers = pb.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def masked(q, k, v):
    visible = np.tri(q.shape[-2], k.shape[-2], dtype=bool)
    return (pb.nn.softmax(pb.where(visible, q @ k.mT / 3, -np.inf)) @ v) ** 2


def mixing_the_heads(q, k, v):
    """The way back needs all blocks of the way there."""
    heads = softmax(q @ k.mT * 0.3) @ v
    return pb.sin(heads / pb.sqrt((heads**2).mean()))


def by_columns(q, k, v):
    return pb.tanh(v.mT @ softmax(k @ q.mT, -2))


def with_its_transpose(q, k, v):
    scores = q @ k.mT
    return pb.tanh((scores * scores.mT) @ v / 50)


def with_a_global_maximum(q, k, v):
    scores = q @ k.mT * 0.3
    return pb.exp(scores - scores.max()) @ v


def in_a_loop(q, k, v):
    return pb.fori_loop(0, 2, lambda _, x: pb.nn.softmax(x @ k.mT) @ v, q) ** 2


@pytest.mark.parametrize(
    ("f", "queries", "keys"),
    [
        (masked, (2, 3, 64, 16), (2, 1, 40, 16)),
        (mixing_the_heads, (3, 64, 16), (3, 64, 16)),
        (by_columns, (96, 16), (48, 16)),
        (with_its_transpose, (4, 32, 16), (4, 32, 16)),
        (with_a_global_maximum, (96, 16), (50, 16)),
        (in_a_loop, (2, 48, 16), (2, 48, 16)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_value_and_gradients_are_those_of_eager_code(phases, f, queries, keys, request):
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(shape) for shape in (queries, keys, keys)]
    both = pb.value_and_grad(lambda operands: f(*operands).sum())
    for got, expected in zip(pb.tree.leaves(pb.jit(both)(operands)), pb.tree.leaves(both(operands)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-11)
    assert phases or request.config.getoption("device") != "cpu"


def test_the_large_array_can_be_returned_and_a_nan_stays_in_its_row(phases):
    q, k, v = np.random.default_rng(1).standard_normal((3, 2, 64, 16)).astype("f4")
    q[1, 5, 3] = np.nan

    def f(q, k, v):
        weights = pb.nn.softmax(q @ k.mT)
        return weights, weights @ v

    weights = scipy.special.softmax(q @ k.mT, -1)
    for got, expected in zip(pb.jit(f)(q, k, v), (weights, weights @ v), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("f", [masked, mixing_the_heads])
def test_the_scores_of_attention_are_not_stored(f):
    x = pb.zeros((4, 2048, 16), "float32")
    report = pb.inspect(pb.grad(lambda operands: f(*operands).sum()), [x, x, x])
    assert int(re.search(r"share (\d+) bytes", report.buffers)[1]) < 4 * 2048 * 2048 * 4 // 4


def random_chain(seed, q, k, v):
    """Steps that keep rows apart, mixed with ones that need all rows or cannot be cut."""
    rng, small, large = np.random.default_rng(seed), [q, k, v], [q @ k.mT / 4]

    def pick(arrays):
        return arrays[-1] if rng.random() < 0.6 else arrays[rng.integers(len(arrays))]

    steps = [
        lambda s, x, axis: large.append(s - s.max(axis, keepdims=True)),
        lambda s, x, axis: large.append(pb.tanh(s * pick(large))),
        lambda s, x, axis: large.append(s.mT if axis else s[..., ::-1, :]),
        lambda s, x, axis: large.append(x @ pick(small).mT / 4 + s),
        lambda s, x, axis: large.append(pb.sin(s.reshape(-1, 32)).reshape(s.shape)),
        lambda s, x, axis: small.append(pb.tanh(s @ x / 8)),
        lambda s, x, axis: small.append(x / (1 + (x * x).mean(axis, keepdims=True))),
    ]
    for step in rng.integers(len(steps), size=5):
        steps[step](pick(large), pick(small), [-1, -1, -2, 0, None][rng.integers(5)])
    return pb.sin(large[-1] @ small[-1] / 4).sum() + pick(small).sum()


@pytest.mark.parametrize("seed", range(3))
def test_random_chain(phases, seed):
    operands = list(np.random.default_rng(seed).standard_normal((3, 3, 32, 16)))
    both = pb.value_and_grad(lambda operands: random_chain(seed, *operands))
    for got, expected in zip(pb.tree.leaves(pb.jit(both)(operands)), pb.tree.leaves(both(operands)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-8, atol=1e-10)
