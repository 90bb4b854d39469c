"""Trains logistic regression on a libsvm file, in which each line is a label and some `feature:value` pairs.

The examples form a csr matrix and the weights have a row-sparse gradient, so a step costs the features that its
batch mentions, however many there are in all. Batches differ in that number, and share one compiled step.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np

import pullback as pb

MAX_FEATURES = 2**28  # the weights, and Adam's two moments of them, are dense


def read_libsvm(path):
    """The values, features and row starts of a csr matrix, and the labels."""
    values, features, starts, labels = [], [], [0], []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            labels.append(float(fields[0]))
            for feature, value in (field.split(":") for field in fields[1:]):
                features.append(int(feature))
                values.append(float(value))
        except ValueError:
            raise ValueError(f"line {number} is not a label followed by feature:value pairs.") from None
        if not all(0 <= feature < MAX_FEATURES for feature in features[starts[-1] :]):
            raise ValueError(f"line {number} has a feature outside 0 to {MAX_FEATURES - 1}.")
        if not all(map(math.isfinite, [labels[-1], *values[starts[-1] :]])):
            raise ValueError(f"line {number} has a number that is not finite.")
        starts.append(len(values))
    if not labels:
        raise ValueError("there are no examples.")
    return np.array(values, np.float32), np.array(features, int), np.array(starts), np.array(labels)


def train(x, y, epochs, batch_size=64):
    """The weights and the bias. `y` holds zeros and ones."""
    weights, bias = pb.zeros(x.shape[1], pb.float32), pb.zeros((), pb.float32)
    weights.attach_grad(stype="row_sparse")
    optimiser = pb.optim.Adam([weights, bias], lr=0.05)

    @pb.jit
    def step(x, y):
        with pb.autograd.record():
            loss = pb.nn.binary_cross_entropy_with_logits(x @ weights + bias, y)
        loss.backward()
        optimiser.step()
        return loss

    random = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        batches = np.array_split(random.permutation(len(y)), math.ceil(len(y) / batch_size))
        losses = [step(x[rows], y[rows]).item() for rows in batches]
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
    return weights, bias


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="a libsvm file with two different labels")
    parser.add_argument("test", nargs="?", type=Path, help="another, to measure the accuracy on")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args(arguments)
    files = {}
    for name in ["train", "test"] if options.test else ["train"]:
        try:
            files[name] = read_libsvm(path := getattr(options, name))
        except (OSError, ValueError) as problem:
            sys.exit(f"{path}: {getattr(problem, 'strerror', problem)}")
    classes = np.unique(np.concatenate([labels for *_, labels in files.values()]))
    if len(classes) != 2:
        sys.exit(f"logistic regression needs two different labels, and there are {len(classes)}.")

    width = 1 + max(features.max(initial=0) for _, features, _, _ in files.values())
    data = {
        name: (pb.sparse.csr(*parts, (len(labels), width)), (labels == classes[1]).astype(np.float32))
        for name, (*parts, labels) in files.items()
    }
    weights, bias = train(*data["train"], options.epochs)
    for name, (x, y) in data.items():
        print(f"{name} accuracy: {((x @ weights + bias > 0) == y).mean().item():.2%} of {len(y)} examples")


if __name__ == "__main__":
    main()
