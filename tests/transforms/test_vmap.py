"""`vmap`'s axes. Each primitive's batching rule is in `tests/primitives`."""

import numpy as np

import pullback as pb

A, B = np.arange(24.0).reshape(2, 3, 4), np.arange(12.0).reshape(4, 3)


def test_axes(run, close):
    close(run(pb.vmap(pb.matmul, (1, -1), 1), A, B), np.einsum("abc,cb->ab", A, B))
    close(run(pb.vmap(pb.matmul, [2, None], -1), A, B.T), np.einsum("abc,db->adc", A, B))
    close(run(pb.vmap(pb.vmap(pb.multiply, (None, 0)), (0, None)), B[0], B[:, 0]), np.outer(B[0], B[:, 0]))


def test_nested_axes(run, close):
    f = lambda p, k: {"sum": p["a"].sum() + p["b"][0] * k, "shared": k * 2, "constant": 1.0}
    mapped = pb.vmap(f, ({"a": 1, "b": (0, None)}, None), {"sum": 0, "shared": None, "constant": 0})
    expected = {"sum": A.sum((0, 2)) + 3 * B[1], "shared": 6, "constant": [1, 1, 1]}
    close(run(mapped, {"a": A, "b": (B[1], 5.0)}, 3.0), expected)


def test_keywords_are_mapped_and_shared_arguments_may_be_anything(run, close):
    mapped = pb.vmap(lambda x, name, *, y: x * len(name) + y, (0, None))
    close(run(lambda x, y: mapped(x, "abc", y=y), B, B[:, 0]), 3 * B + B[:, :1])


def test_per_example_gradients_and_the_gradient_of_their_sum(run, close):
    loss, w = lambda w, x: pb.sin(x @ w), np.array([0.1, -0.2, 0.3])
    each = np.cos(B @ w)[:, None] * B
    close(run(pb.vmap(pb.grad(loss), (None, 0)), w, B), each)
    close(run(pb.grad(lambda w: pb.vmap(loss, (None, 0))(w, B).sum()), w), each.sum(0))


def test_no_lanes(run, close):
    close(run(pb.vmap(pb.grad(lambda x: pb.sin(x).max())), B[:0]), np.zeros((0, 3)))


def test_a_shared_python_number_stays_weak(run):
    assert run(pb.vmap(pb.multiply, (0, None)), B.astype(np.float32), 0.5).dtype == np.float32
