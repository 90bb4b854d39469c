"""Rows scaled to fill a large GPU, and the engines moved there: `race.py --module benchmarks/gpu.py gpu`.

The copy bandwidth is that of the fastest engine on `gpu_copy`. No engine may round float32 to use the tensor cores.
"""

import functools
import os

import engines
from workloads import WORKLOADS, normal

PEERS = ("jax", "torch.compile")
BYTES = {"gpu_copy": 2 * 4 << 26, "gpu_elementwise": 2 * 4 << 26, "gpu_softmax_loss": 3 * 4 * 11 * 4096 * 1000}  # moved
SHARE = 0.85  # of the copy bandwidth: the target of the rows in `BYTES` on an H100, as `LEADS` are of the others
LEADS = {"gpu_power_series": 5, "gpu_adaptive_ensemble": 5}
LEADS |= dict.fromkeys(("gpu_perceptron", "gpu_convnet", "gpu_transformer_block"), 0.9)


class Pullback(engines.Pullback):
    def __init__(self):
        super().__init__("cuda")

    def wait(self, result):
        import cupy

        cupy.cuda.get_current_stream().synchronize()


class Jax(engines.Jax):
    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it wants three quarters of the GPU's memory
        super().__init__()
        self.jax.config.update("jax_platforms", "cuda,cpu")  # Equinox's checks call back to the CPU
        self.jax.config.update("jax_default_matmul_precision", "highest")


class TorchCompile(engines.TorchCompile):
    def __init__(self):
        super().__init__()
        self.array = functools.partial(self.xp.tensor, device="cuda")
        self.xp.backends.cudnn.allow_tf32 = False

    def wait(self, result):
        self.xp.cuda.synchronize()


def scaled(name, times, batched, peers=PEERS):
    """Registers a row again, with the arguments at the positions `batched` repeated along their first axes."""

    def build(e):
        f, args = WORKLOADS[name][0](e)
        return f, [e.xp.concatenate([x] * times) if n in batched else x for n, x in enumerate(args)]

    WORKLOADS[f"gpu_{name}"] = build, "gpu", peers


def copy(e):
    return e.jit(e.forward(e.xp.negative) if hasattr(e, "forward") else e.xp.negative), normal(e, 0, (1 << 26,))


def summarise(figures):
    """Sets each row that gave the right answer beside its target."""
    times = {name: {engine: row[engine]["steady"] for engine in row} for name, row in figures.items()}
    bandwidth = BYTES["gpu_copy"] / min(times.pop("gpu_copy").values()) if "gpu_copy" in times else None
    if bandwidth:
        print(f"copy bandwidth: {bandwidth / 1e9:.4g} GB/s")
    for name, row in times.items():
        ours = row.pop("pullback", None)
        if ours and bandwidth and name in BYTES:
            share = BYTES[name] / ours / bandwidth
            print(f"{name}: {share:.1%} of it, target {SHARE:.0%}: {'met' if share >= SHARE else 'MISSED'}")
        if ours and row and name in LEADS:
            lead = min(row.values()) / ours
            print(f"{name}: lead {lead:.2f}, target {LEADS[name]}: {'met' if lead >= LEADS[name] else 'MISSED'}")


engines.ENGINES.update({"pullback": Pullback, "jax": Jax, "torch.compile": TorchCompile})
WORKLOADS["gpu_copy"] = copy, "gpu", PEERS
scaled("elementwise", 16, [0])
scaled("softmax_loss", 11, [0, 1])
scaled("power_series", 16, [0])
scaled("adaptive_ensemble", 64, [0, 1], ["jax"])  # PyTorch cannot map a data-dependent loop over lanes
scaled("perceptron", 64, [1, 2])
scaled("convnet", 8, [1, 2])
scaled("transformer_block", 16, [1])
