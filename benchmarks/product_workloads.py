"""Large matrix products: thin ones, square ones, and the chains of them in attention."""

import numpy as np
from workloads import ALL_PEERS, normal, workload


def layer(e, rows, terms, columns, dtype):
    def f(operands):
        x, w = operands
        return e.xp.tanh(x @ w).sum()

    return e.jit(e.value_and_grad(f)), [normal(e, 0, (rows, terms), (terms, columns), dtype=dtype, scale=terms**-0.25)]


def attention(e, batch, length, width, dtype, causal=False):
    mask = e.array(np.triu(np.full((length, length), -np.inf, dtype), 1))

    def f(operands):
        q, k, v = operands
        scores = q @ e.xp.swapaxes(k, -1, -2) / width**0.5
        return ((e.softmax(scores + mask if causal else scores) @ v) ** 2).sum()

    return e.jit(e.value_and_grad(f)), [normal(e, 0, *[(*batch, length, width)] * 3, dtype=dtype)]


@workload("products", ALL_PEERS)
def thin_product(e):
    """The gradient of 8 rows that go through a matrix of 240 MB."""

    def f(x, w):
        return e.xp.tanh(x @ w).sum()

    return e.jit(e.value_and_grad(f)), normal(e, 0, (8, 30_000), (30_000, 2000), scale=0.07)


@workload("products", ALL_PEERS)
def square_product(e):
    return layer(e, 1024, 1024, 1024, np.float64)


@workload("products", ALL_PEERS)
def oblong_product(e):
    return layer(e, 1999, 1100, 1500, np.float64)


@workload("products", ALL_PEERS)
def attention_heads(e):
    """4 sequences of 512 tokens, with 8 heads."""
    return attention(e, (4, 8), 512, 64, np.float32)


@workload("products", ALL_PEERS)
def causal_attention(e):
    return attention(e, (2, 6), 512, 32, np.float64, causal=True)


@workload("products", ALL_PEERS)
def long_attention(e):
    """One head on 3,000 tokens."""
    return attention(e, (), 3000, 48, np.float32, causal=True)
