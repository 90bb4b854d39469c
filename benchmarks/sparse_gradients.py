#!/usr/bin/env python3
"""Times row-sparse gradients and updates beside PyTorch's, on a small table and a large one.

Each call gets another batch. "lookup" reads rows by index, and "product" multiplies a csr matrix by the table, which
is PyTorch's `embedding_bag`. Our gradients always have their repeated rows summed. PyTorch's are left as they come
for "gradient", and coalesced for "summed". "SGD" and "Adam" add an optimiser's step.
"lead" is PyTorch's time over ours: above 1, we are ahead. Exits 1 if the tables differ after the same steps.
"""

import argparse
import itertools
import sys
import time

import numpy as np
import torch

import pullback as pb

WIDTH, LOOKUPS, EXAMPLES, FEATURES, BATCHES, ROUNDS = 16, 4096, 256, 30, 32, 10
RATE = 0.01
OPTIMISERS = {"SGD": (pb.optim.SGD, torch.optim.SGD), "Adam": (pb.optim.Adam, torch.optim.SparseAdam)}


def make_batches(task, rows):
    random = np.random.default_rng(0)
    for _ in range(BATCHES):
        if task == "lookup":
            yield (random.integers(0, rows, LOOKUPS),)
        else:
            starts = np.append(0, random.poisson(FEATURES, EXAMPLES).cumsum())
            yield random.random(starts[-1], np.float32), random.integers(0, rows, starts[-1]), starts


def ours(task, update, table, batches, wrap):
    w = pb.asarray(table)
    w.attach_grad(stype="row_sparse")
    optimiser = OPTIMISERS[update][0]([w], RATE) if update in OPTIMISERS else None

    def step(batch):
        with pb.autograd.record():
            y = w[batch] if task == "lookup" else batch @ w
            loss = (y * y).sum()
        loss.backward()
        if optimiser:
            optimiser.step()

    inputs = [pb.asarray(*b) if task == "lookup" else pb.sparse.csr(*b, (EXAMPLES, len(table))) for b in batches]
    return wrap(step), inputs, lambda rows: np.asarray((w if optimiser else w.grad)[rows])


def pytorch(task, update, table, batches):
    w, functional = torch.tensor(table, requires_grad=True), torch.nn.functional
    optimiser = OPTIMISERS[update][1]([w], RATE) if update in OPTIMISERS else None

    def step(batch):
        w.grad = None
        if task == "lookup":
            y = functional.embedding(batch[0], w, sparse=True)
        else:
            y = functional.embedding_bag(
                batch[1], w, batch[2][:-1], mode="sum", sparse=True, per_sample_weights=batch[0]
            )
        (y * y).sum().backward()
        if update == "summed":
            w.grad = w.grad.coalesce()
        if optimiser:
            optimiser.step()

    def read(rows):
        return (w.detach() if optimiser else w.grad).index_select(0, torch.tensor(rows)).to_dense().numpy()

    return step, [list(map(torch.tensor, batch)) for batch in batches], read


def measure(step, inputs, read, rows):
    """The best round's median seconds for a step, and those rows of the result after the first."""
    step(inputs[0])
    result, times = read(rows), []
    for batch in inputs * ROUNDS:
        start = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - start)
    return np.median(np.reshape(times, (ROUNDS, -1)), axis=1).min(), result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 10_000_000])
    tables = [np.random.default_rng(1).random((n, WIDTH), np.float32) + 1 for n in parser.parse_args().rows]
    print(f"{'microseconds':20}{'rows':>12}{'PyTorch':>10}{'eager':>8}{'lead':>6}{'jit':>8}{'lead':>6}")
    for task, update, table in itertools.product(["lookup", "product"], ["gradient", "summed", *OPTIMISERS], tables):
        batches = list(make_batches(task, len(table)))
        rows = batches[0][task == "product"]
        theirs, expected = measure(*pytorch(task, update, table, batches), rows)
        line = f"{task + ', ' + update:20}{len(table):12,}{theirs * 1e6:10.0f}"
        for wrap in (lambda f: f, pb.jit):
            seconds, result = measure(*ours(task, update, table, batches, wrap), rows)
            if not np.allclose(result, expected, 1e-4, 1e-5):
                sys.exit(f"{line}: the answers differ")
            line += f"{seconds * 1e6:8.0f}{theirs / seconds:6.1f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
