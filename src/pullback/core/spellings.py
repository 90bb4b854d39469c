"""What to write in place of the names that PyTorch, JAX and MXNet have and NumPy does not."""

from __future__ import annotations

import re
from typing import NoReturn

from pullback.core.errors import error

_KEYWORDS = {
    "dim": "axis=",
    "dims": "axis= or axes=",
    "keepdim": "keepdims=",
    "unbiased": "ddof=1",
    "requires_grad": "x.attach_grad() after making the array",
}

_CAST = "x.astype(pb.{})"
METHODS = {
    "abs": "pb.abs(x)",
    "asnumpy": "x.numpy()",
    "asscalar": "x.item()",
    "at": "y = x.copy() and then y[i] = v or y[i] += v, which transforms follow",
    "chunk": "pb.array_split(x, n, axis)",
    "clamp": "x.clip(low, high)",
    "clone": "x.copy()",
    "contiguous": "x itself: the layout never matters",
    "cpu": 'x.to_device("cpu")',
    "cuda": 'x.to_device("cuda")',
    "dim": "x.ndim",
    "double": _CAST.format("float64"),
    "exp": "pb.exp(x)",
    "expand": "pb.broadcast_to(x, shape)",
    "float": _CAST.format("float32"),
    "gather": "pb.take_along_axis(x, index, axis)",
    "log": "pb.log(x)",
    "long": _CAST.format("int64"),
    "masked_fill": "pb.where(mask, value, x)",
    "numel": "x.size",
    "permute": "x.transpose(*axes)",
    "pow": "x ** n",
    "requires_grad": "x.attach_grad() to ask for a gradient; x.grad is None without one",
    "requires_grad_": "x.attach_grad()",
    "softmax": "pb.nn.softmax(x, axis)",
    "sqrt": "pb.sqrt(x)",
    "t": "x.T",
    "to": "x.astype(dtype) or x.to_device(device)",
    "unsqueeze": "pb.expand_dims(x, axis) or x[:, None]",
    "view": "x.reshape(shape) for another shape, or x.astype(dtype) to convert the values",
}

FUNCTIONS = {
    "Tensor": "pb.Array for the class, and pb.asarray(data) to make one",
    "bmm": "x @ y",
    "cat": "pb.concatenate(arrays, axis)",
    "clamp": "pb.clip(x, low, high)",
    "from_numpy": "pb.asarray(data)",
    "gather": "pb.take_along_axis(x, index, axis)",
    "lax": "pb.scan, pb.cond, pb.while_loop and pb.fori_loop",
    "manual_seed": "pb.random.seed(n)",
    "no_grad": "nothing: only code under pb.autograd.record() is recorded, and pb.autograd.pause() stops that",
    "rand": "pb.random.rand",
    "randn": "pb.random.randn",
    "tensor": "pb.asarray(data)",
    "unsqueeze": "pb.expand_dims(x, axis)",
}


def keyword_advice(message: str) -> str:
    """For Python's complaint about a call."""
    match = re.search(r"unexpected keyword argument '(\w+)'(\. Did you mean '\w+'\?)?$", message)
    return f"Write {_KEYWORDS[match[1]]}." if match and match[1] in _KEYWORDS else ""


class Absent:
    """An attribute that arrays lack, and that says what to write. A `__getattr__` would slow down all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise error(AttributeError, f"'Array' object has no attribute {self._name!r}", f"Write {METHODS[self._name]}.")
