"""Times the first training step of two convolutional networks, in fresh processes, beside JAX's.

usage: waiting.py [--one-core] [name ...]   where "waiting" names them all

A step is the forward pass with batch normalisation, the backward pass and the optimiser, in float32. A cold step finds
the disk cache empty, and a warm one finds what the cold one left. Both trace, compile or load, and run once; importing
the package is left out. "lead" is JAX's cold time over ours. Exits 1 if the losses disagree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import nn

STEPS, CLASSES = 4, 10
RATE, MOMENTUM = 1e-3, 0.9


class Stage(nn.Module):
    """A convolution and its batch normalisation."""

    def __init__(self, before, after, size=3, stride=1):
        self.convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm2d(after)

    def forward(self, x):
        return self.norm(self.convolution(x))


class Residual(nn.Module):
    def __init__(self, before, after):
        stride = after // before
        self.first, self.second = Stage(before, after, 3, stride), Stage(after, after)
        self.shortcut = Stage(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return nn.relu(self.second(nn.relu(self.first(x))) + self.shortcut(x))


class ResNet20(nn.Module):
    def __init__(self):
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.stem, self.head = Stage(3, 16), nn.Linear(64, CLASSES)
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))

    def forward(self, x):
        return self.head(self.blocks(nn.relu(self.stem(x))).mean((2, 3)))


def double(before, after):
    return nn.Sequential(Stage(before, after), nn.ReLU(), Stage(after, after), nn.ReLU())


class Level(nn.Module):
    """One level of a U-Net, with all the coarser ones inside it."""

    def __init__(self, before, width, below):
        self.down = double(before, width)
        self.inner = Level(width, 2 * width, below - 1) if below > 1 else double(width, 2 * width)
        self.enlarge, self.up = nn.ConvTranspose2d(2 * width, width, 2, 2), double(2 * width, width)

    def forward(self, x):
        x = self.down(x)
        return self.up(pb.concatenate([x, self.enlarge(self.inner(nn.max_pool2d(x, 2)))], axis=1))


def unet():
    return nn.Sequential(Level(3, 16, 3), nn.Conv2d(16, CLASSES, 1))


# The model, the shapes of its images and labels, and whether it learns by Adam or else by SGD with momentum
NETWORKS = {
    "resnet20": (ResNet20, (32, 3, 32, 32), (32,), False),
    "unet": (unet, (4, 3, 64, 64), (4, 64, 64), True),
}


def pullback_step(model, adam):
    parameters = model.parameters()
    optimizer = pb.optim.Adam(parameters, RATE) if adam else pb.optim.SGD(parameters, RATE, MOMENTUM)

    @pb.jit
    def step(images, labels):
        with pb.autograd.train_mode():
            loss, gradients = pb.value_and_grad(lambda model: nn.cross_entropy(model(images), labels))(model)
        optimizer.step(gradients)
        return loss

    return step


def jax_step(model, adam):
    """The same model, from the same weights."""
    import jax
    import jax.numpy as jnp

    names = {id(weight): name for name, weight in model.named_parameters()}
    norms = {id(m): name for name, m in model.named_modules() if isinstance(m, nn.BatchNorm2d)}

    def loss_of(weights, running, images, labels):
        running = dict(running)

        def apply(m, x):
            own = {key: weights[names[id(w)]] for key in ("weight", "bias") if (w := getattr(m, key, None)) is not None}
            bias = own["bias"][:, None, None] if "bias" in own else 0
            match m:
                case nn.Sequential():
                    for layer in m:
                        x = apply(layer, x)
                    return x
                case nn.ConvTranspose2d():
                    spread = jnp.einsum("nchw,cdij->ndhiwj", x, own["weight"])
                    return spread.reshape(len(x), -1, 2 * x.shape[2], 2 * x.shape[3]) + bias
                case nn.Conv2d():
                    padding = [(own["weight"].shape[-1] // 2,) * 2] * 2
                    return (
                        jax.lax.conv(jnp.pad(x, [(0, 0)] * 2 + padding), own["weight"], (m.stride,) * 2, "VALID") + bias
                    )
                case nn.BatchNorm2d():
                    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
                    running[norms[id(m)]] = (
                        0.9 * running[norms[id(m)]] + 0.1 * jnp.stack([mean, variance])[:, 0, :, 0, 0]
                    )
                    return (x - mean) * jax.lax.rsqrt(variance + m.eps) * own["weight"][:, None, None] + bias
                case nn.ReLU():
                    return jax.nn.relu(x)
                case Stage():
                    return apply(m.norm, apply(m.convolution, x))
                case Residual():
                    return jax.nn.relu(apply(m.second, jax.nn.relu(apply(m.first, x))) + apply(m.shortcut, x))
                case ResNet20():
                    features = apply(m.blocks, jax.nn.relu(apply(m.stem, x))).mean((2, 3))
                    return apply(m.head, features)
                case nn.Linear():
                    return x @ own["weight"].T + own["bias"]
                case Level():
                    x = apply(m.down, x)
                    pooled = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
                    return apply(m.up, jnp.concatenate([x, apply(m.enlarge, apply(m.inner, pooled))], 1))
            return x

        scores = jax.nn.log_softmax(apply(model, images), 1)
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean(), running

    @jax.jit
    def update(weights, running, first, second, count, images, labels):
        (loss, running), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, running, images, labels)
        each, count = jax.tree.map, count + 1
        moves = first = each(lambda m, g: MOMENTUM * m + (1 - MOMENTUM if adam else 1) * g, first, gradients)
        if adam:
            second = each(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
            unbiased = lambda m, v: m / (1 - MOMENTUM**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8)
            moves = each(unbiased, first, second)
        return loss, each(lambda w, move: w - RATE * move, weights, moves), running, first, second, count

    weights = {name: np.asarray(weight) for name, weight in model.named_parameters()}
    running = {norms[id(m)]: np.array([m.running_mean, m.running_var]) for m in model.modules() if id(m) in norms}
    zeros = jax.tree.map(np.zeros_like, weights)
    state = jax.device_put([weights, running, zeros, zeros if adam else None, np.float32(0)])

    def step(images, labels):
        loss, *state[:] = jax.block_until_ready(update(*state, images, labels))
        return loss

    return step


def measure(engine, name):
    build, image_shape, label_shape, adam = NETWORKS[name]
    pb.random.seed(0)
    step = {"pullback": pullback_step, "jax": jax_step}[engine](build(), adam)
    random = np.random.default_rng(0)
    images, labels = random.normal(size=image_shape).astype(np.float32), random.integers(0, CLASSES, label_shape)
    times, losses = [], []
    for _ in range(STEPS if engine == "pullback" else 2):
        wall, processor = time.perf_counter(), time.process_time()
        losses.append(float(step(images, labels)))
        times.append((time.perf_counter() - wall, time.process_time() - processor))
    print(json.dumps({"first": times[0], "steady": min(times[1:]), "losses": losses[:2]}))


def in_fresh_process(engine, name, cache):
    command = [sys.executable, Path(__file__), "--worker", engine, name]
    done = subprocess.run(command, env=os.environ | {"PULLBACK_CACHE_DIR": cache}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed on {name}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--one-core", action="store_true", help="and take the lead in processor time")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return measure(options.worker, *options.names)
    if options.one_core:
        os.environ["PULLBACK_NUM_THREADS"] = "1"
    names = [name for name in NETWORKS if not options.names or {name, "waiting"} & set(options.names)]
    if names:
        titles = "cold", "warm", "steady", "JAX cold", "JAX steady"
        print(f"{'wall (CPU), s':14}" + "".join(f"{title:>16}" for title in titles) + f"{'lead':>7}")
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, peer = (in_fresh_process(engine, name, cache) for engine in ("pullback", "pullback", "jax"))
        times = cold["first"], warm["first"], min(cold["steady"], warm["steady"]), peer["first"], peer["steady"]
        lead = peer["first"][options.one_core] / cold["first"][options.one_core]
        print(f"{name:14}" + "".join(f"{wall:9.2f} ({cpu:4.2f})" for wall, cpu in times) + f"{lead:7.2f}", flush=True)
        if warm["losses"] != cold["losses"] or not np.allclose(cold["losses"], peer["losses"], rtol=1e-3):
            return f"WRONG ANSWER: the losses are {cold['losses']}, then {warm['losses']}, and JAX's {peer['losses']}"
    return None


if __name__ == "__main__":
    sys.exit(main())
