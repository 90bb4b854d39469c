#!/usr/bin/env python3
"""Times uncompiled code beside eager PyTorch: operations, forward and backward, and whole training steps.

"tape" is `autograd.record`, and "grad" is `pb.grad` without `jit`. Each figure after PyTorch's time is our time over
that: below 1, we are ahead. In a "changing" row each step has a new shape.
Exits 1 if any answers differ.
"""

import argparse
import functools
import gc
import itertools
import os
import sys
import time
import timeit

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("names", nargs="*", help="run only the rows whose names contain one of these")
parser.add_argument("--one-core", action="store_true", help="use one thread, and count processor time")
parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
OPTIONS = parser.parse_args()
if OPTIONS.one_core:
    os.environ.update(dict.fromkeys(["PULLBACK_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "1"))

import numpy as np  # noqa: E402
import torch  # noqa: E402

import pullback as pb  # noqa: E402

B, DTYPE, ROUNDS = OPTIONS.batch, OPTIONS.dtype, 3
CLOCK = time.process_time if OPTIONS.one_core else time.perf_counter
RANDOM = np.random.default_rng(0)
TOKENS, IMAGES, SCORES = (B, 64, 256), (B, 32, 32, 32), (B, 4, 64, 64)
TABLE_ROWS = 200_000  # a parameter with so many has a sparse gradient


class Ours:
    F, optim, array, swap = pb.nn, pb.optim, staticmethod(pb.asarray), staticmethod(pb.swapaxes)
    lookup, sparse_adam = staticmethod(pb.nn.embedding), pb.optim.Adam


class Theirs:
    F, optim, array, swap = torch.nn.functional, torch.optim, staticmethod(torch.tensor), staticmethod(torch.swapaxes)
    lookup, sparse_adam = staticmethod(functools.partial(F.embedding, sparse=True)), torch.optim.SparseAdam


def normal(*shape):
    return np.asarray(RANDOM.standard_normal(shape), DTYPE)


def batch_norm(F, x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


# A function of the library's `nn` and some operands, and the operands: arrays of labels, or shapes of random floats.
OPERATIONS = {
    "relu": (lambda F, x: F.relu(x), TOKENS),
    "sigmoid": (lambda F, x: F.sigmoid(x), TOKENS),
    "silu": (lambda F, x: F.silu(x), TOKENS),
    "gelu": (lambda F, x: F.gelu(x), TOKENS),
    "gelu, tanh": (lambda F, x: F.gelu(x, approximate="tanh"), TOKENS),
    "softmax": (lambda F, x: F.softmax(x, -1), SCORES),
    "cross_entropy": (lambda F, x, y: F.cross_entropy(x, y), (16 * B, 1000), RANDOM.integers(0, 1000, 16 * B)),
    "layer_norm": (lambda F, x, w, b: F.layer_norm(x, (256,), w, b), TOKENS, (256,), (256,)),
    "batch_norm": (batch_norm, IMAGES, (32,), (32,)),
    "batch_norm, 1d": (batch_norm, (16 * B, 512), (512,), (512,)),
    "dropout": (lambda F, x: F.dropout(x, 0.1, training=True), TOKENS),
    "max_pool2d": (lambda F, x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "avg_pool2d": (lambda F, x: F.avg_pool2d(x, 2), IMAGES),
    "linear": (lambda F, x, w, b: F.linear(x, w, b), TOKENS, (256, 256), (256,)),
    "conv2d": (lambda F, x, w: F.conv2d(x, w, padding=1), IMAGES, (32, 32, 3, 3)),
    "conv2d, stride 2": (lambda F, x, w: F.conv2d(x, w, stride=2, padding=1), IMAGES, (64, 32, 3, 3)),
    "conv2d, depthwise": (lambda F, x, w: F.conv2d(x, w, padding=1, groups=32), IMAGES, (32, 1, 3, 3)),
    "attention": (lambda F, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), *[(B, 4, 128, 32)] * 3),
}


def operation(name):
    """Calls that each give the result and the gradients: PyTorch's, the tape's and that of `pb.grad`."""
    f, *given = OPERATIONS[name]
    floats = [normal(*x) for x in given if isinstance(x, tuple)]
    labels = [x for x in given if not isinstance(x, tuple)]
    tensors, arrays = [torch.tensor(x, requires_grad=True) for x in floats], list(map(pb.asarray, floats))
    their_labels, our_labels = list(map(torch.tensor, labels)), list(map(pb.asarray, labels))
    seed = normal(*f(Theirs.F, *tensors, *their_labels).shape)
    their_seed, our_seed = torch.tensor(seed), pb.asarray(seed)
    for x in arrays:
        x.attach_grad()

    def theirs():
        y = f(Theirs.F, *tensors, *their_labels)
        return [y.detach(), *torch.autograd.grad(y, tensors, their_seed)]

    def tape():
        with pb.autograd.record():
            y = f(pb.nn, *arrays, *our_labels)
        y.backward(our_seed)
        return [y, *(x.grad for x in arrays)]

    def grad():
        y, pullback = pb.vjp(lambda *xs: f(pb.nn, *xs, *our_labels), *arrays)
        return [y, *pullback(our_seed)]

    return theirs, tape, grad


# In a model, `new(*shape)` gives the next parameter, and `lib` is `Ours` or `Theirs`.


def mlp(lib, new, x):
    for width in (512, 512):
        x = lib.F.relu(lib.F.linear(x, new(width, x.shape[-1]), new(width)))
    return lib.F.linear(x, new(10, 512), new(10))


def transformer(lib, new, tokens, width=128, heads=4):
    F, (batch, length) = lib.F, tokens.shape
    dense = lambda x, outputs: F.linear(x, new(outputs, x.shape[-1]), new(outputs))
    norm = lambda x: F.layer_norm(x, (width,), new(width), new(width))
    x = F.embedding(tokens, new(1000, width)) + new(128, width)[:length]
    for _ in range(2):
        h = norm(x)
        q, k, v = (lib.swap(dense(h, width).reshape(batch, length, heads, -1), 1, 2) for _ in range(3))
        x = x + dense(lib.swap(F.scaled_dot_product_attention(q, k, v, is_causal=True), 1, 2).reshape(x.shape), width)
        x = x + dense(F.gelu(dense(norm(x), 4 * width)), width)
    return dense(norm(x), 1000).reshape(-1, 1000)


def convolved(lib, new, x, channels, size, stride=1, groups=1):
    weight = new(channels, x.shape[1] // groups, size, size)
    return batch_norm(lib.F, lib.F.conv2d(x, weight, None, stride, size // 2, 1, groups), new(channels), new(channels))


def lenet(lib, new, x):
    for channels in (32, 64):
        x = lib.F.max_pool2d(lib.F.relu(lib.F.conv2d(x, new(channels, x.shape[1], 3, 3), new(channels))), 2)
    x = x.reshape(len(x), -1)
    return lib.F.linear(lib.F.relu(lib.F.linear(x, new(128, x.shape[1]), new(128))), new(10, 128), new(10))


def embeddings(lib, new, tokens):
    x = lib.lookup(tokens, new(TABLE_ROWS, 32)).reshape(len(tokens), -1)
    return lib.F.linear(lib.F.relu(lib.F.linear(x, new(128, x.shape[1]), new(128))), new(10, 128), new(10))


def classified(lib, new, x):
    return lib.F.linear(lib.F.adaptive_avg_pool2d(x, 1).reshape(x.shape[:2]), new(10, x.shape[1]), new(10))


def resnet(lib, new, x):
    x = lib.F.relu(convolved(lib, new, x, 16, 3))
    for channels, stride in [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1)]:
        y = convolved(lib, new, lib.F.relu(convolved(lib, new, x, channels, 3, stride)), channels, 3)
        x = lib.F.relu(y + (x if stride == 1 else convolved(lib, new, x, channels, 1, stride)))
    return classified(lib, new, x)


def mobilenet(lib, new, x):
    x = lib.F.silu(convolved(lib, new, x, 16, 3))
    for channels, stride in [(24, 2), (24, 1), (48, 2), (48, 1)]:
        wide = 4 * x.shape[1]
        y = lib.F.silu(convolved(lib, new, x, wide, 1))
        y = convolved(lib, new, lib.F.silu(convolved(lib, new, y, wide, 3, stride, wide)), channels, 1)
        x = x + y if stride == 1 else y
    return classified(lib, new, x)


def sgd(lib, weights):
    return [lib.optim.SGD(weights, 0.01, momentum=0.9)]


def plain_sgd(lib, weights):
    return [lib.optim.SGD(weights, 0.01)]


def adam(lib, weights):
    return [lib.optim.AdamW(weights)]


def sparse_adam(lib, weights):
    return [lib.sparse_adam(weights[:1]), lib.optim.Adam(weights[1:])]


def tokens(count, *shape):
    return RANDOM.integers(0, count, shape)


def near(*lengths):
    """Each shape within a quarter of this one, in a random order."""
    shapes = list(itertools.product(*(range(n - n // 4, n + n // 4 + 1) for n in lengths)))
    return [shapes[n] for n in RANDOM.permutation(len(shapes))]


# A model, its optimisers, and what makes its batches.
STEPS = {
    "step: mlp": (mlp, adam, lambda: [normal(8 * B, 784)]),
    "step: transformer": (transformer, adam, lambda: [tokens(1000, B, 64)]),
    "step: lenet": (lenet, adam, lambda: [normal(2 * B, 1, 28, 28)]),
    "step: resnet": (resnet, sgd, lambda: [normal(B, 3, 32, 32)]),
    "step: mobilenet": (mobilenet, sgd, lambda: [normal(B, 3, 32, 32)]),
    "step: sparse, SGD": (embeddings, plain_sgd, lambda: [tokens(TABLE_ROWS, 16 * B, 16) for _ in range(8)]),
    "step: sparse, Adam": (embeddings, sparse_adam, lambda: [tokens(TABLE_ROWS, 16 * B, 16) for _ in range(8)]),
    "changing: transformer": (transformer, adam, lambda: [tokens(1000, *shape) for shape in near(B, 64)[:200]]),
    "changing: resnet": (resnet, sgd, lambda: [normal(n, 3, h, w) for n, h, w in near(B, 32, 32)[:200]]),
}


def step(name):
    """Calls that each train on the next batch, and give the loss from before."""
    model, make_optimisers, make_batches = STEPS[name]
    batches, start = make_batches(), []

    def initial(*shape):
        start.append(normal(*shape) / np.array(np.prod(shape[1:]), DTYPE) ** 0.5)
        return torch.tensor(start[-1])

    model(Theirs, initial, torch.tensor(batches[0]))
    labels = tokens(10, max(x.size for x in batches))

    def trainer(lib, weights):
        inputs, targets = itertools.cycle(list(map(lib.array, batches))), lib.array(labels)

        def loss(weights):
            each = iter(weights)
            logits = model(lib, lambda *shape: next(each), next(inputs))
            return lib.F.cross_entropy(logits, targets[: len(logits)])

        return weights, make_optimisers(lib, weights), loss

    def theirs(weights, optimisers, loss):
        (value := loss(weights)).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return [value.detach()]

    def tape(weights, optimisers, loss):
        with pb.autograd.record():
            value = loss(weights)
        value.backward()
        for optimiser in optimisers:
            optimiser.step()
        return [value]

    def grad(weights, optimisers, loss):
        value, gradients = pb.value_and_grad(loss)(weights)
        optimisers[0].step(gradients)
        return [value]

    def variable(value):
        x = pb.asarray(value)
        x.attach_grad(stype="row_sparse" if len(x) == TABLE_ROWS else "default")
        return x

    calls = [
        functools.partial(theirs, *trainer(Theirs, [torch.tensor(w, requires_grad=True) for w in start])),
        functools.partial(tape, *trainer(Ours, list(map(variable, start)))),
    ]
    if model is embeddings:  # only the tape gives a dense table a sparse gradient
        return calls
    return [*calls, functools.partial(grad, *trainer(Ours, list(map(pb.asarray, start))))]


def agree(name, expected, found):
    for a, b in zip(map(np.asarray, expected), map(np.asarray, found), strict=True):
        if name == "dropout":  # the two draw different numbers
            a, b = np.mean(a**2), np.mean(b**2)
        if not np.abs(a - b).max() <= (0.03 if name == "dropout" else 1e-3) * np.abs(a).max():
            return False
    return True


def seconds(call, count):
    """The times of so many calls. The threads of whatever ran before are first given time to fall asleep."""
    time.sleep(0 if OPTIONS.one_core else 0.1)
    return timeit.repeat(call, "gc.enable()", CLOCK, count, 1, {"gc": gc})


def main():
    print(f"{'':22}{'PyTorch, ms':>12}{'tape':>8}{'grad':>8}")
    for name in [*OPERATIONS, *STEPS]:
        if OPTIONS.names and not any(part in name for part in OPTIONS.names):
            continue
        calls = step(name) if name in STEPS else operation(name)
        for _ in range(2):  # the second loss of a step checks the first update
            expected, *results = [call() for call in calls]
            if not all(agree(name, expected, found) for found in results):
                sys.exit(f"{name}: the answers differ")
        count = int(np.clip(OPTIONS.seconds / ROUNDS / min(seconds(call, 1)[0] for call in calls), 2, 30))
        times = np.array([[seconds(call, count) for call in calls] for _ in range(ROUNDS)])
        # Where shapes change, every step counts, so that a rare compilation would show.
        theirs, *ours = times.mean((0, 2)) if name.startswith("changing") else np.median(times, 2).min(0)
        print(f"{name:22}{theirs * 1e3:12.2f}" + "".join(f"{t / theirs:8.2f}" for t in ours), flush=True)


if __name__ == "__main__":
    main()
