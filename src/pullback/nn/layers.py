"""Layers with a weight, initialised as PyTorch's are, and `Sequential`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from numpy.typing import ArrayLike, DTypeLike

from pullback import random
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT32, Shape
from pullback.nn.lookup import embedding
from pullback.nn.module import Module
from pullback.nn.products import conv1d, conv2d, conv3d, conv_transpose2d, linear
from pullback.nn.spatial import per_axis
from pullback.numpy.arguments import Integers, to_shape


def uniform_weights(shape: Shape, fan: float, dtype: DTypeLike) -> Array:
    """Uniform within `1 / sqrt(fan)` of zero."""
    bound = 1 / math.sqrt(fan) if fan > 0 else 0.0
    return random.uniform(-bound, bound, shape, dtype)


class _Weighted(Module):
    def __init__(self, shape: Shape, features: int, bias: bool, dtype: DTypeLike) -> None:
        fan = math.prod(to_shape(shape)[1:])
        self.weight = uniform_weights(shape, fan, dtype)
        self.bias = uniform_weights((features,), fan, dtype) if bias else None


class Linear(_Weighted):
    """`linear`, with a weight of (out_features, in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: DTypeLike = FLOAT32) -> None:
        super().__init__((out_features, in_features), out_features, bias, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: ArrayLike) -> Array:
        return linear(input, self.weight, self.bias)


def _kernel_shape(layer: Module, first: int, second: int, groups: int, kernel_size: Integers, rank: int) -> Shape:
    who = type(layer).__name__
    if groups < 1 or first % groups or second % groups:
        raise error(ValueError, f"{who}: groups={groups} must divide both in_channels and out_channels")
    return first, second // groups, *per_axis(kernel_size, rank, who, "kernel_size")


class _Conv(_Weighted):
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Integers,
        stride: Integers = 1,
        padding: Integers | str = 0,
        dilation: Integers = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        shape = _kernel_shape(self, out_channels, in_channels, groups, kernel_size, self._rank)
        super().__init__(shape, out_channels, bias, dtype)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, shape[2:]
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, input: ArrayLike) -> Array:
        convolve = {1: conv1d, 2: conv2d, 3: conv3d}[self._rank]
        return convolve(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`conv1d`, with a weight of (out_channels, in_channels // groups, kernel_size)."""

    _rank = 1


class Conv2d(_Conv):
    """`conv2d`, with a weight of (out_channels, in_channels // groups, *kernel_size)."""

    _rank = 2


class Conv3d(_Conv):
    """`conv3d`, with a weight of (out_channels, in_channels // groups, *kernel_size)."""

    _rank = 3


class ConvTranspose2d(_Weighted):
    """`conv_transpose2d`, with a weight of (in_channels, out_channels // groups, *kernel_size)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Integers,
        stride: Integers = 1,
        padding: Integers = 0,
        output_padding: Integers = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Integers = 1,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        shape = _kernel_shape(self, in_channels, out_channels, groups, kernel_size, 2)
        super().__init__(shape, out_channels, bias, dtype)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, shape[2:]
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.groups, self.dilation = groups, dilation

    def forward(self, input: ArrayLike) -> Array:
        return conv_transpose2d(
            input, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class Embedding(Module):
    """`embedding`, with a standard normal table. Row `padding_idx` starts at zero and gets no gradient.

    With `sparse`, the table's `.grad` is row-sparse, so a training step costs only the rows that it looks up.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight = random.standard_normal((num_embeddings, embedding_dim), dtype)
        if padding_idx is not None:
            self.weight[padding_idx] = 0
        if sparse:
            self.weight.attach_grad(stype="row_sparse")

    def forward(self, input: ArrayLike) -> Array:
        return embedding(input, self.weight, self.padding_idx)


class Sequential(Module):
    """Calls modules or functions in turn. They are named "0", "1" and so on, or by the keys of one dict."""

    def __init__(self, *layers: Any) -> None:
        self._names: tuple[str, ...] = ()
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else dict(enumerate(layers))
        for name, layer in named.items():
            self._add(str(name), layer)

    def _add(self, name: str, layer: Callable[[Any], Any]) -> None:
        if not callable(layer) or isinstance(layer, type):
            kind = "class" if isinstance(layer, type) else type(layer).__name__
            cause = f"Sequential: layer {name} is a {kind}, not a module or a function"
            raise error(TypeError, cause, "Write Sequential(*layers) for a list, and ReLU() for ReLU.")
        if hasattr(self, name):
            raise error(ValueError, f"Sequential: the name {name!r} is taken")
        setattr(self, name, layer)
        self._names += (name,)

    def append(self, layer: Callable[[Any], Any]) -> Self:
        """Adds a layer at the end, and returns this module."""
        self._add(str(len(self)), layer)
        return self

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])

    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        setattr(self, self._names[index], layer)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input
