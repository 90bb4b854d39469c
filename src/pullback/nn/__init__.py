"""Neural networks, with PyTorch's names, layouts and conventions at ties, but `axis` for `dim`."""

from pullback.nn.activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from pullback.nn.pooling import adaptive_avg_pool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from pullback.nn.products import conv1d, conv2d, conv_transpose2d, linear

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "gelu",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
