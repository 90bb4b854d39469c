#!/usr/bin/env python3
"""Times the training step of examples/gpt2.py beside that of transformers on PyTorch, with each one's peak memory.

The model has DistilGPT2's sizes and random weights, and a step is forward, backward and AdamW in float32. Each engine
runs in a process of its own. Peak memory counts from after the imports. "lead" is the best peer's figure over ours:
above 1, we are ahead. Exits 1 if the losses disagree, which can be checked only without dropout.
"""

import argparse
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RATE, VOCABULARY = 1e-4, 50257


def write_model(options):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], options.dropout)
    # The same function as the default, in PyTorch's fused kernel.
    config = GPT2Config(n_layer=options.layers, activation_function="gelu_pytorch_tanh", **dropouts)
    GPT2LMHeadModel(config).save_pretrained(options.folder)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def pullback_step(options):
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "gpt2.py")
    return peak_bytes(), example["training_step"](example["load_model"](options.folder), RATE)


def torch_step(options):
    import torch
    from transformers import GPT2LMHeadModel

    imported, model = peak_bytes(), GPT2LMHeadModel.from_pretrained(options.folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def loss_of(tokens):
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    forward = torch.compile(loss_of) if options.worker == "torch.compile" else loss_of

    def step(tokens):
        optimizer.zero_grad()
        loss = forward(torch.from_numpy(tokens))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return imported, step


def measure(options):
    imported, step = (pullback_step if options.worker == "pullback" else torch_step)(options)
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (options.batch, options.length + 1))
    seconds, losses = [], []
    for _ in range(2 + options.steps):
        start = time.perf_counter()
        losses.append(float(step(tokens)))
        seconds.append(time.perf_counter() - start)
    timings = {"first": seconds[0], "steady": statistics.median(seconds[2:])}
    print(json.dumps({**timings, "peak": peak_bytes() - imported, "losses": losses}))


def run_worker(name, folder):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    environment["PULLBACK_CACHE_DIR"] = folder  # the first step is cold
    command = [sys.executable, *sys.argv, "--worker", name, "--folder", folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["pullback", "torch", "torch.compile"])
    for name, default in {"batch": 4, "length": 128, "layers": 6, "steps": 5, "dropout": 0.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.engines) - set(parser.get_default("engines")):
        parser.error(f"there is no engine {min(unknown)}")
    if options.worker:
        return write_model(options) if options.worker == "weights" else measure(options)

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        run_worker("weights", folder)
        for name in options.engines:
            results[name] = result = json.loads(run_worker(name, folder).splitlines()[-1])
            times = f"{result['steady'] * 1e3:.0f} ms (first {result['first']:.1f} s)"
            print(
                f"{name:14} {times} | {result['peak'] / 1e6:.0f} MB | last loss {result['losses'][-1]:.4f}", flush=True
            )
    losses = [result["losses"] for result in results.values()]
    if not options.dropout and not np.allclose(losses, losses[0], rtol=1e-3):
        return "WRONG ANSWER: the losses disagree"
    if (ours := results.pop("pullback", None)) and results:
        speed, memory = (min(peer[key] for peer in results.values()) / ours[key] for key in ("steady", "peak"))
        print(f"lead {speed:.2f} in time, {memory:.2f} in memory")
    return None


if __name__ == "__main__":
    sys.exit(main())
