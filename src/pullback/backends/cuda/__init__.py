"""The CUDA back end.

`rules` replaces the lowerings that suit only a CPU. Fusion then makes loop nests, which `schedule` deals out to blocks
and threads (`trips` does so for loops of unknown length) and `launches` cuts into kernels. `emitter` writes those as
CUDA C++ on top of `prelude.cuh`, and `executable` launches them. `values` has the arrays that users hold. Nothing
touches CuPy or a GPU before it is called.
"""
