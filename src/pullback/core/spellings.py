"""What to write in place of the names that PyTorch, JAX and MXNet have and NumPy does not."""

from __future__ import annotations

import re
from typing import NoReturn

from pullback.core.errors import error

_KEYWORDS = {
    "ctx": 'device="cpu" or device="cuda"',
    "dim": "axis=",
    "dims": "axis= or axes=",
    "end_dim": "end_axis=",
    "in_dims": "in_axes=",
    "inplace": "the call without it: jit reuses memory by itself",
    "keepdim": "keepdims=",
    "learning_rate": "lr=",
    "out_dims": "out_axes=",
    "padding_mode": "pb.pad(x, widths, mode) before a layer with padding=0",
    "requires_grad": "x.attach_grad() after making the array",
    "set_to_none": "the call without it",
    "start_dim": "start_axis=",
    "unbiased": "ddof=1 for unbiased=True, and ddof=0 for unbiased=False",
}

_CAST = "x.astype(pb.{})"
METHODS = {
    "abs": "pb.abs(x)",
    "add_": "x += y",
    "as_in_context": "x.to_device(device)",
    "asnumpy": "x.numpy()",
    "asscalar": "x.item()",
    "at": "y = x.copy() and then y[i] = v or y[i] += v, which transforms follow",
    "block_until_ready": "x itself: reading an array waits for it",
    "bool": "x.astype(bool)",
    "chunk": "pb.array_split(x, n, axis)",
    "clamp": "x.clip(low, high)",
    "clamp_": "x[...] = x.clip(low, high)",
    "clone": "x.copy()",
    "context": "x.device",
    "contiguous": "x itself: the layout never matters",
    "copy_": "x[...] = y",
    "cos": "pb.cos(x)",
    "cpu": 'x.to_device("cpu")',
    "cuda": 'x.to_device("cuda")',
    "dim": "x.ndim",
    "div_": "x /= y",
    "double": _CAST.format("float64"),
    "eq": "x == y",
    "exp": "pb.exp(x)",
    "expand": "pb.broadcast_to(x, shape)",
    "expand_as": "pb.broadcast_to(x, y.shape)",
    "fill_": "x[...] = value",
    "float": _CAST.format("float32"),
    "gather": "pb.take_along_axis(x, index, axis)",
    "half": "x.astype(pb.float16)",
    "int": "x.astype(pb.int32)",
    "log": "pb.log(x)",
    "log_softmax": "pb.nn.log_softmax(x, axis)",
    "long": _CAST.format("int64"),
    "masked_fill": "pb.where(mask, value, x)",
    "matmul": "x @ y",
    "mm": "x @ y",
    "mul_": "x *= y",
    "norm": "pb.linalg.norm(x)",
    "normal_": "pb.nn.init.normal_(x)",
    "numel": "x.size",
    "permute": "x.transpose(*axes)",
    "pow": "x ** n",
    "relu": "pb.nn.relu(x)",
    "requires_grad": 'x.attach_grad() to ask for a gradient, and x.attach_grad("null") to freeze it',
    "requires_grad_": "x.attach_grad()",
    "sigmoid": "pb.nn.sigmoid(x)",
    "sin": "pb.sin(x)",
    "softmax": "pb.nn.softmax(x, axis)",
    "split": "pb.split(x, n, axis), where n counts the pieces and is not their size",
    "sqrt": "pb.sqrt(x)",
    "sub_": "x -= y",
    "t": "x.T",
    "tanh": "pb.tanh(x)",
    "to": "x.astype(dtype) or x.to_device(device)",
    "topk": "pb.topk(x, k)",
    "type_as": "x.astype(y.dtype)",
    "unbind": "pb.unstack(x, axis=axis)",
    "uniform_": "pb.nn.init.uniform_(x)",
    "unsqueeze": "pb.expand_dims(x, axis) or x[:, None]",
    "view": "x.reshape(shape) for another shape, or x.astype(dtype) to convert the values",
    "view_as": "x.reshape(y.shape)",
    "zero_": "x[...] = 0",
}

FUNCTIONS = {
    "Tensor": "pb.Array for the class, and pb.asarray(data) to make one",
    "bmm": "x @ y",
    "cat": "pb.concatenate(arrays, axis)",
    "clamp": "pb.clip(x, low, high)",
    "compile": "pb.jit",
    "from_numpy": "pb.asarray(data)",
    "func": "pb itself, as in pb.grad and pb.vmap",
    "gather": "pb.take_along_axis(x, index, axis)",
    "gluon": "pb.nn and pb.optim",
    "lax": "pb.scan, pb.cond, pb.while_loop and pb.fori_loop",
    "manual_seed": "pb.random.seed(n)",
    "mm": "x @ y",
    "nd": "pb itself, as in pb.array(data)",
    "no_grad": "nothing: only code under pb.autograd.record() is recorded, and pb.autograd.pause() stops that",
    "norm": "pb.linalg.norm(x)",
    "rand": "pb.random.rand",
    "randint": "pb.random.randint",
    "randn": "pb.random.randn",
    "randn_like": "pb.random.randn(*x.shape, dtype=x.dtype)",
    "randperm": "pb.random.permutation",
    "relu": "pb.nn.relu",
    "sigmoid": "pb.nn.sigmoid",
    "softmax": "pb.nn.softmax",
    "tensor": "pb.asarray(data)",
    "tree_map": "pb.tree.map",
    "tree_util": "pb.tree",
    "unsqueeze": "pb.expand_dims(x, axis)",
}

_NO_KEYS = "pb.random.seed(n) once, and then pb.random.normal(size=shape) and the like: there are no keys"
_IN_SUBMODULES = {
    "pullback": FUNCTIONS,
    "pullback.nn": {
        "BCELoss": "nn.BCEWithLogitsLoss(), and leave out the sigmoid before it",
        "Block": "nn.Module",
        "Conv2D": "nn.Conv2d(in_channels, out_channels, kernel_size)",
        "Dense": "nn.Linear(in_features, out_features)",
        "Dropout2d": "x * nn.dropout(pb.ones((*x.shape[:2], 1, 1), x.dtype), p)",
        "HybridBlock": "nn.Module",
        "ModuleDict": "a plain dict",
        "ModuleList": "a plain list",
        "ParameterDict": "a plain dict",
        "ParameterList": "a plain list",
        "binary_cross_entropy": "nn.binary_cross_entropy_with_logits, and leave out the sigmoid before it",
        "functional": "nn itself, as in nn.relu(x)",
        "pad": "pb.pad(x, widths), with a pair for every axis, from the first",
        "tanh": "pb.tanh",
        "utils": "pb.optim.clip_grad_norm_ to clip, and pb.tree.ravel for all parameters as a vector",
    },
    "pullback.random": {"PRNGKey": _NO_KEYS, "key": _NO_KEYS, "split": _NO_KEYS},
}

_NEW_MODEL = "model = model.{}, which is a copy, and make the optimiser afterwards"
MODULE_METHODS = {
    "add_module": "setattr(model, name, layer)",
    "collect_params": "model.parameters()",
    "cpu": _NEW_MODEL.format('to_device("cpu")'),
    "cuda": _NEW_MODEL.format('to_device("cuda")'),
    "double": _NEW_MODEL.format("astype(pb.float64)"),
    "float": _NEW_MODEL.format("astype(pb.float32)"),
    "half": _NEW_MODEL.format("astype(pb.float16)"),
    "hybridize": "pb.jit(model)",
    "initialize": "nothing: a layer has its first values once it is made",
    "register_parameter": "self.name = nn.Parameter(data)",
    "requires_grad_": 'p.attach_grad("null") for each parameter p to freeze it, or p.attach_grad() to train it',
    "to": _NEW_MODEL.format("to_device(device) or model.astype(dtype)"),
}


def no_attribute(module: str, name: str) -> AttributeError:
    """For the `__getattr__` of one of our packages."""
    advice = _IN_SUBMODULES[module].get(name)
    return AttributeError(f"module {module!r} has no attribute {name!r}" + (f". Write {advice}." if advice else ""))


def keyword_advice(message: str) -> str:
    """For Python's complaint about a call. A module's `forward` has whatever names its author chose."""
    if ".forward()" in message:
        return ""
    match = re.search(r"unexpected keyword argument '(\w+)'(\. Did you mean '\w+'\?)?$", message)
    return f"Write {_KEYWORDS[match[1]]}." if match and match[1] in _KEYWORDS else ""


class Absent:
    """An attribute that arrays lack, and that says what to write. A `__getattr__` would slow down all the others."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise error(AttributeError, f"'Array' object has no attribute {self._name!r}", f"Write {METHODS[self._name]}.")

    def __set__(self, instance: object, value: object) -> NoReturn:
        self.__get__(instance, type(instance))
