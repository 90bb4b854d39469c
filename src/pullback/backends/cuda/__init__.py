"""The CUDA back end.

`rules` replaces the lowerings that suit only a CPU. Fusion then makes loop nests, which `schedule` deals out to blocks
and threads and `launches` cuts into kernels. `emitter` writes those as CUDA C++ on top of `prelude.cuh`, and
`executable` launches them. Only `driver` and `libraries` touch CuPy or a GPU, and not before they are called.
"""
