"""Rows scaled to fill a large GPU, and the engines moved there: `race.py --module benchmarks/gpu.py gpu`.

`gpu_copy` moves as many bytes as `gpu_elementwise` must, and 0.99 times as many as `gpu_softmax_loss`, so its time over
theirs is their share of the copy bandwidth. No engine may round float32 to use the tensor cores.
"""

import functools

import engines
from workloads import WORKLOADS, normal

PEERS = ("jax", "torch.compile")


class Pullback(engines.Pullback):
    def __init__(self):
        super().__init__("cuda")

    def wait(self, result):
        import cupy

        cupy.cuda.get_current_stream().synchronize()


class Jax(engines.Jax):
    def __init__(self):
        super().__init__()
        self.jax.config.update("jax_platforms", "cuda")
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


engines.ENGINES.update({"pullback": Pullback, "jax": Jax, "torch.compile": TorchCompile})
WORKLOADS["gpu_copy"] = copy, "gpu", PEERS
scaled("elementwise", 16, [0])
scaled("softmax_loss", 11, [0, 1])
scaled("power_series", 16, [0], ["jax"])
scaled("adaptive_ensemble", 64, [0, 1], ["jax"])
scaled("perceptron", 64, [1, 2])
scaled("convnet", 8, [1, 2])
scaled("transformer_block", 16, [1])
