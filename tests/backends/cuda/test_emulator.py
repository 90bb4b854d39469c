"""The emulator notices the faults that it is there for."""

from importlib import resources

import numpy as np
import pytest

from backends.cuda import emulator
from pullback.backends.cuda import driver

PRELUDE = resources.files("pullback.backends.cuda").joinpath("prelude.cuh").read_text()


def run(body, blocks=2, together=False):
    """What the kernel leaves in `out`, which has an element for each thread, and as many again."""
    head = 'extern "C" __global__ void __launch_bounds__(64) kernel0(Status* status, int64* out) {'
    source = f"{PRELUDE}{head} Team<true> grid{{status, 0}}; int t = threadIdx.x, i = 64 * blockIdx.x + t; {body} }}"
    module = emulator.Module()
    module.load(emulator.build_kernels(source, "-O0"))
    with emulator.emulating():
        status, out = driver.upload(np.zeros(32, int)), driver.upload(np.zeros(128 * blocks, int))
        module.get_function("kernel0")((blocks,), (64,), (status, out), enable_cooperative_groups=together)
        return driver.download(out, (64 * blocks,), np.dtype(int)).tolist()


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_a_missing_barrier_in_a_block_shows(barrier):
    result = run(f"__shared__ int seen[64]; seen[t] = i; {barrier} out[i] = seen[t ^ 1];")
    assert (result == [i ^ 1 for i in range(128)]) == bool(barrier)


@pytest.mark.parametrize("barrier", ["grid.wait();", "__syncthreads();"])
def test_a_missing_barrier_in_a_grid_shows_and_blocks_share_no_memory(barrier):
    body = f"__shared__ int own; own = blockIdx.x; out[128 + i] = i; {barrier} out[i] = out[128 + (i ^ 64)] + own;"
    assert (run(body, together=True) == [(i ^ 64) + i // 64 for i in range(128)]) == (barrier == "grid.wait();")


@pytest.mark.parametrize(
    "body", ["if (t < 40) __syncthreads();", "if (t) out[i] = __shfl_down_sync(~0u, t, 1);", "if (i < 64) grid.wait();"]
)
def test_threads_that_part_ways_are_reported(body):
    with pytest.raises(AssertionError, match="threads diverged"):
        run(body, together=True)
    assert run("out[i] = __shfl_down_sync(~0u, t, 31);", blocks=1) == [31, *range(1, 32), 63, *range(33, 64)]
