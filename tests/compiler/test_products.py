"""Blocked products of every layout, with ragged tiles, panels and stretches, for several vector widths."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import pullback as pb
from pullback.backends.cpu import llvm

LENGTHS = [[4, 5, 7, 16, 19], [16, 17, 31, 33, 64, 77], [100, 130, 257, 300, 401], [800, 1031, 2100]]
SHORT_LENGTHS = [[2, 3, 4, 5], [4, 5, 6, 7, 9], [10, 12, 15], [8, 13, 20, 47]]
DTYPES = ["float32", "float32", "float64", "float16", "int32"]


def random_product(rng, choices=LENGTHS):
    """Subscripts and operands. Entries are small integers, so every order of summing gives the same result."""
    lengths, roles = {}, []
    sizes = [0, *rng.permutation([[0, 1, 3], [1, 1, 2], [1, 2, 2], [1, 1, 3], [0, 2, 2]][rng.integers(5)])]
    for letters, size in zip(["a", "bc", "de", "fg"], sizes, strict=True):
        roles.append(letters[: rng.integers(letters != "a", len(letters) + 1)])
        total = rng.choice(choices[size]) if letters != "a" else 3
        first = rng.integers(2, 6) if len(roles[-1]) == 2 else 1
        lengths |= dict(zip(rng.permutation(list(roles[-1])), [-(-total // first), first], strict=False))
    batch, rows, columns, summed = roles
    groups = batch + rows + summed, batch + summed + columns, batch + rows + columns
    left, right, out = ("".join(rng.permutation(list(own))) if rng.random() < 0.6 else own for own in groups)
    dtype = rng.choice(DTYPES)
    operands = [rng.integers(-1, 2, [lengths[label] for label in own]).astype(dtype) for own in (left, right)]
    return f"{left},{right}->{out}", operands


@pytest.fixture(params=["host", "wide", "narrow"])
def target(request, monkeypatch):
    host = llvm.host_target()
    if request.param == "narrow":
        features = "+neon" if platform.machine() != "x86_64" else "+sse4.2"
        host = replace(host, cpu="generic", features=features, wide=False)
    monkeypatch.setattr(llvm, "host_target", lambda: replace(host, wide=request.param == "wide"))
    return request.param


@pytest.mark.parametrize("lengths", [LENGTHS, SHORT_LENGTHS], ids=["long", "short"])
@pytest.mark.parametrize("seed", range(25))
def test_random_product(seed, target, lengths):
    subscripts, operands = random_product(np.random.default_rng([seed, len(target), ord(target[0])]), lengths)
    expected = np.einsum(subscripts, *(x.astype(float) for x in operands), optimize=True).astype(operands[0].dtype)
    got = pb.jit(lambda a, b: pb.einsum(subscripts, a, b))(*operands)
    np.testing.assert_array_equal(got, expected, err_msg=subscripts, strict=True)


@pytest.mark.parametrize("seed", range(5))
def test_random_convolution(seed, target):
    rng = np.random.default_rng([seed, ord(target[0])])
    channels, filters, width = rng.choice([3, 16, 50]), rng.choice([5, 16, 37]), rng.choice([7, 8, 16, 28, 32, 70])
    x, w = (rng.integers(-1, 2, shape).astype("f4") for shape in [(3, channels, 9, width), (filters, channels, 3, 3)])
    stride = int(rng.choice([1, 1, 2]))

    def both_ways(x, w):
        y, pullback = pb.vjp(lambda x, w: pb.nn.conv2d(x, w, stride=stride, padding=1), x, w)
        return y, *pullback(y)

    for got, expected in zip(pb.jit(both_ways)(x, w), both_ways(x, w), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("ik,kj->ij", (7, 4201), (4201, 301)),  # streams, in two chunks
        ("ki,kj->ij", (1003, 333), (1003, 5)),
        ("ki,kj->ij", (300, 1024), (300, 530)),  # several blocks of panels
        ("ik,jk->ij", (1100, 401), (70, 401)),  # and of tiles
        ("ki,kj->ij", (1100, 1001), (1100, 2)),
        ("bik,bkj->bij", (2, 1100, 501), (2, 501, 3)),
        ("bhik,bhkj->bihj", (2, 3, 33, 20), (2, 3, 20, 17)),
    ],
)
def test_large_product(subscripts, left, right, target):
    a, b = (np.random.default_rng(0).integers(-1, 2, shape).astype(float) for shape in (left, right))
    got = pb.jit(lambda a, b: pb.einsum(subscripts, a, b))(a, b)
    np.testing.assert_array_equal(got, np.einsum(subscripts, a, b, optimize=True))


@pytest.mark.parametrize("seed", range(8))
def test_a_few_vectors_through_the_matrix_of_a_loop(seed, target):
    rng = np.random.default_rng([seed, len(target), ord(target[0])])
    few, (n, m) = [(), (), (1,), (3,)][seed % 4], rng.choice([16, 17, 33, 100, 401], 2)
    matrix, xs = (rng.integers(-1, 2, shape).astype(DTYPES[seed % 3]) for shape in ((n, m), (3, *few, n)))
    through = lambda matrix: pb.scan(lambda _, x: (None, (x @ matrix) @ matrix.T), None, xs)[1]
    ys, (gradient,) = pb.jit(lambda matrix: (lambda y, pull: (y, pull(xs)))(*pb.vjp(through, matrix)))(matrix)
    np.testing.assert_array_equal(ys, xs @ matrix @ matrix.T)
    np.testing.assert_array_equal(gradient, 2 * xs.reshape(-1, n).T @ (xs.reshape(-1, n) @ matrix))
