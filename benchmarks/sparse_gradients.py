#!/usr/bin/env python3
"""Times row-sparse gradients and updates beside PyTorch's, on a small table and a large one.

Each call gets another batch. "lookup" reads rows by index, and "product" multiplies a csr matrix by the table, which
is PyTorch's `embedding_bag`. Our gradients have their repeated rows summed; PyTorch's are left as they come.
"lead" is PyTorch's time over ours: above 1, we are ahead. Exits 1 if the tables differ after the same steps.
"""

import argparse
import itertools
import statistics
import sys
import time

import numpy as np
import torch

import pullback as pb

WIDTH, LOOKUPS, EXAMPLES, FEATURES, BATCHES = 16, 4096, 256, 30, 32
RATE = 0.01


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
    optimiser = {"SGD": pb.optim.SGD, "Adam": pb.optim.Adam}[update]([w], RATE) if update else None

    def step(batch):
        with pb.autograd.record():
            y = w[batch] if task == "lookup" else batch @ w
            loss = (y * y).sum()
        loss.backward()
        if optimiser:
            optimiser.step()

    inputs = [pb.asarray(*b) if task == "lookup" else pb.sparse.csr(*b, (EXAMPLES, len(table))) for b in batches]
    return wrap(step), inputs, lambda rows: np.asarray((w if update else w.grad)[rows])


def pytorch(task, update, table, batches):
    w, functional = torch.tensor(table, requires_grad=True), torch.nn.functional
    optimiser = {"SGD": torch.optim.SGD, "Adam": torch.optim.SparseAdam}[update]([w], RATE) if update else None

    def step(batch):
        w.grad = None
        if task == "lookup":
            y = functional.embedding(batch[0], w, sparse=True)
        else:
            y = functional.embedding_bag(
                batch[1], w, batch[2][:-1], mode="sum", sparse=True, per_sample_weights=batch[0]
            )
        (y * y).sum().backward()
        if optimiser:
            optimiser.step()

    def read(rows):
        return (w.detach() if update else w.grad).index_select(0, torch.tensor(rows)).to_dense().numpy()

    return step, [list(map(torch.tensor, batch)) for batch in batches], read


def measure(step, inputs, read, rows):
    """The median seconds of a step, and those rows of the result after the first."""
    step(inputs[0])
    result, times = read(rows), []
    for batch in inputs * 4:
        start = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 10_000_000])
    tables = [np.random.default_rng(1).random((n, WIDTH), np.float32) + 1 for n in parser.parse_args().rows]
    print(f"{'microseconds':20}{'rows':>12}{'PyTorch':>10}{'eager':>8}{'lead':>6}{'jit':>8}{'lead':>6}")
    for task, update, table in itertools.product(["lookup", "product"], [None, "SGD", "Adam"], tables):
        batches = list(make_batches(task, len(table)))
        rows = batches[0][task == "product"]
        theirs, expected = measure(*pytorch(task, update, table, batches), rows)
        line = f"{task + ', ' + (update or 'gradient'):20}{len(table):12,}{theirs * 1e6:10.0f}"
        for wrap in (lambda f: f, pb.jit):
            seconds, result = measure(*ours(task, update, table, batches, wrap), rows)
            if not np.allclose(result, expected, 1e-4, 1e-5):
                sys.exit(f"{line}: the answers differ")
            line += f"{seconds * 1e6:8.0f}{theirs / seconds:6.1f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
