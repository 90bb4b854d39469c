"""Compiled results have the same bits however many threads there are."""

import hashlib
import os
import subprocess
import sys

import numpy as np

import pullback as pb


def accumulate(x, rows):
    table = pb.zeros((97, x.shape[1]), x.dtype)
    table[rows] += x
    return table


def scalar_loops(x, n):
    flat, first = x.ravel(), x[:, 0].copy()
    chain = pb.fori_loop(1, flat.size - n, lambda i, s: s + pb.sin(flat[i] * flat[i - 1]), 0.0)
    row = lambda i, s: pb.fori_loop(0, i, lambda j, s: s + pb.cos(first[i] - first[j]), s)
    return chain + pb.fori_loop(0, 10 * n, row, 0.0)


PROGRAMS = {
    "sums": lambda x, rows: (pb.sin(x).sum(), pb.exp(x).sum(0), pb.tanh(x).sum(1), pb.cumsum(x, 0), x.argmax(0)),
    "products": lambda x, rows: (x.T @ x, x @ x[:130].T, x @ x[0], x[:, 0] @ x),
    "thin product": lambda x, rows: (x[:, :7].T @ x,),
    "chain": lambda x, rows: pb.value_and_grad(lambda k: pb.sin(pb.tanh(x[:4800, :16] @ k.T) @ k).sum())(x[:256, :16]),
    "softmax": lambda x, rows: pb.value_and_grad(lambda w: pb.logsumexp(x * w, axis=1).mean())(x[0]),
    "indexing": lambda x, rows: (accumulate(x, rows), pb.grad(lambda w: pb.sin(w[rows] * x).sum())(x[:97])),
    "elementwise loop": lambda x, rows: pb.value_and_grad(
        lambda a: pb.fori_loop(0, 5, lambda i, y: pb.sin(y * a), x).sum()
    )(x[0]),
    "scalar loops": lambda x, rows: pb.value_and_grad(scalar_loops)(x, rows.max()),
}


def print_digests():
    random = np.random.default_rng(0)
    x, rows = random.standard_normal((5003, 211), np.float32), random.integers(0, 97, 5003)
    for name, program in PROGRAMS.items():
        compiled = pb.jit(program)
        for _ in range(3):
            print(name, hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in compiled(x, rows))).hexdigest())


def test_any_number_of_threads_gives_the_same_bits():
    outputs = [
        subprocess.check_output([sys.executable, __file__], env=os.environ | {"PULLBACK_NUM_THREADS": n}, text=True)
        for n in "123"
    ]
    assert outputs[0] == outputs[1] == outputs[2]
    assert len(set(outputs[0].splitlines())) == len(PROGRAMS)


if __name__ == "__main__":
    print_digests()
