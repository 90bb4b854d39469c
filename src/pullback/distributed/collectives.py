"""The collectives that users call. Each takes any nesting of arrays, and sends it in few, large messages."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pullback import numpy as xp
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.devices import CPU
from pullback.core.errors import error
from pullback.core.trace import thread
from pullback.core.types import BOOL, FLOAT64, INDEX, DType, Type, Value, accumulator, type_of
from pullback.distributed.primitive import run
from pullback.distributed.world import size
from pullback.numpy.conversion import join
from pullback.primitives.elementwise import cast
from pullback.primitives.placement import beside, moved
from pullback.primitives.shape import reshape_to, slice_axis

_BUCKET_BYTES = 25 << 20
_NO_CAUSE = np.int64(0)
_OF_ALL: dict[str, Callable[..., Array]] = {"max": xp.max, "min": xp.min}


def _buckets(types: Sequence[Type], limit: int) -> list[list[int]]:
    """Groups of positions with one dtype, each of at most `limit` bytes unless it is a single array."""
    buckets: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for position, x in enumerate(types):
        bucket, room = filling.get(x.dtype, ([], -1))
        if room < x.size * x.dtype.itemsize:
            buckets.append(bucket := [])
            room = limit
        bucket.append(position)
        filling[x.dtype] = bucket, room - x.size * x.dtype.itemsize
    return buckets


def _digest(what: object) -> str:
    return f"{zlib.crc32(repr(what).encode()):08x}"


def _exchanged(values: Sequence[Value], kind: str, name: str, root: int = 0, limit: int = _BUCKET_BYTES) -> list[Value]:
    """Messages pass through the CPU's memory, so outside `jit` they are put together there."""
    results, lead, operands = list(values), (size(),) * (kind == "gather"), values
    if size() == 1:
        return [reshape_to(x, lead + x.shape) for x in values]
    values = values if thread.staging else [moved(x, CPU) for x in values]
    for bucket in _buckets([type_of(x) for x in values], limit):
        shapes = [values[n].shape for n in bucket]
        if len(bucket) == 1:
            results[bucket[0]] = run(values[bucket[0]], _NO_CAUSE, kind, root, name)[0]
            continue
        counts = [type_of(values[n]).size for n in bucket]
        packed = join([reshape_to(values[n], (count,)) for n, count in zip(bucket, counts, strict=True)], 0)
        whole = run(packed, _NO_CAUSE, kind, root, f"{name} (shapes {_digest(shapes)})")[0]
        for n, shape, count, stop in zip(bucket, shapes, counts, itertools.accumulate(counts), strict=True):
            results[n] = reshape_to(slice_axis(whole, len(lead), stop - count, count), lead + shape)
    return list(map(beside, results, operands))


def _total_dtype(dtype: DType, mean: bool) -> DType:
    if mean and dtype.kind in "biu":
        return FLOAT64
    return INDEX if dtype == BOOL else dtype


def _totals(arrays: Sequence[Array], name: str, mean: bool, limit: int = _BUCKET_BYTES) -> list[Array]:
    """The sum is formed in the accumulator's dtype, so a mean of 16-bit floats does not overflow on the way."""
    dtypes = [_total_dtype(x.dtype, mean) for x in arrays]
    wide = [cast(x._read(), accumulator(dtype)) for x, dtype in zip(arrays, dtypes, strict=True)]
    sums = map(Array, _exchanged(wide, "sum", name, limit=limit))
    return [xp.astype(x / size() if mean else x, dtype, copy=False) for x, dtype in zip(sums, dtypes, strict=True)]


def _like(results: Sequence[Array], arrays: Sequence[Array], structure: tree.Structure) -> Any:
    return structure.unflatten(Array(y._read(), x._weak) for y, x in zip(results, arrays, strict=True))


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "max" or "min" of `x` over the ranks, element by element, on every rank."""
    if op not in ("sum", "mean", *_OF_ALL):
        raise error(ValueError, f"all_reduce: op={op!r} is not supported", "Use 'sum', 'mean', 'max' or 'min'.")
    arrays, structure = tree.flatten_arrays(x, "all_reduce", "x")
    name = "all_reduce" + f" ({op})" * (op != "sum")
    if op in _OF_ALL:  # MPI's own are careless of NaN, and the derivative needs to know who won
        gathered = _exchanged([x._read() for x in arrays], "gather", name)
        return _like([_OF_ALL[op](Array(each), axis=0) for each in gathered], arrays, structure)
    return _like(_totals(arrays, name, op == "mean"), arrays, structure)


def all_gather(x: Any) -> Any:
    """Every rank's `x`, stacked along a new first axis, on every rank."""
    arrays, structure = tree.flatten_arrays(x, "all_gather", "x")
    return structure.unflatten(map(Array, _exchanged([x._read() for x in arrays], "gather", "all_gather")))


def broadcast(x: Any, root: int = 0) -> Any:
    """The `root` rank's `x`, on every rank. The others pass arrays of the same shapes and dtypes."""
    if not 0 <= (root := operator.index(root)) < size():
        raise error(ValueError, f"broadcast: there is no rank {root}", f"Give a root from 0 to {size() - 1}.")
    arrays, structure = tree.flatten_arrays(x, "broadcast", "x")
    results = _exchanged([x._read() for x in arrays], "broadcast", f"broadcast from rank {root}", root)
    return _like(list(map(Array, results)), arrays, structure)


def barrier() -> None:
    """Waits until every rank has called it."""
    _exchanged([np.int32(0)], "sum", "barrier")


def average_gradients(params: Any, bucket_bytes: int = _BUCKET_BYTES, fill_unused: bool = False) -> None:
    """Replaces each fresh `.grad` of a module, or any nesting of variables, with its mean over the ranks.

    The same gradients must be fresh on every rank. With `fill_unused` the others count as zero, and all become fresh.
    """
    leaves = tree.flatten(list(params) if isinstance(params, Iterator) else params)[0]
    variables = [x for x in {id(x): x for x in leaves}.values() if isinstance(x, Array) and x.grad is not None]
    if not variables:
        remedy = 'Pass the model or its parameters. For the result of pb.grad, use all_reduce(grads, "mean").'
        raise error(TypeError, "average_gradients: none of these arrays has a gradient attached", remedy)
    chosen = [x.fresh_grad or (fill_unused and x._get("_variable").request != "null") for x in variables]
    variables = list(itertools.compress(variables, chosen))
    gradients = [x.grad.detach() if x.fresh_grad else xp.zeros(x.shape, x.dtype, device=x.device) for x in variables]
    name = f"average_gradients (fresh {_digest(chosen)})"
    # A rank without any fresh gradient still reports, or it would meet the others at its next step.
    means = _totals(gradients or [xp.zeros(0)], name, True, operator.index(bucket_bytes))
    for x, mean in zip(variables, means, strict=False):
        x.grad = mean
