"""Arrays whose lengths are known only at run time. Read `recipes` first.

Each function here takes over from its namesake that is marked `any_length`, when that one meets such a length.
"""

# ruff: noqa: F401, I001
# fmt: off
from pullback.lengths.composed import (
    average, bincount, diag, diagonal, eye, median, meshgrid, quantile, roll, take_along_axis, tri, tril, triu,
)
from pullback.lengths.curves import convolve, correlate, interp, linspace
from pullback.lengths.indexing import assign, getitem, scatter_add, take, update_in_place
from pullback.lengths.joining import array_equal, column_stack, concatenate, diff, hstack, stack, vstack
from pullback.lengths.padding import pad as padded
from pullback.lengths.positions import argsort, argwhere, flatnonzero, isin, nonzero, searchsorted, sort, unique
from pullback.lengths.products import dot, einsum, inner, matmul, outer, tensordot, vdot, vecdot
from pullback.lengths.reductions import (
    all, any, argmax, argmin, cumprod, cumsum, euclidean_norm, extreme_or_bound, log_softmax, logsumexp, max, mean, min,
    prod, softmax, std, sum, var, vector_norm,
)
from pullback.lengths.repeating import kron, pad, repeat, tile
from pullback.lengths.shapes import (
    arange, broadcast_to, expand_dims, flip, full, moveaxis, numbered, ravel, reshape, squeeze, swapaxes, transpose,
)
