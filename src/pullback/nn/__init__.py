"""Neural networks, with PyTorch's names, layouts and conventions at ties, but `axis` for `dim`."""

# ruff: noqa: I001
# fmt: off
import typing as _typing

from pullback.core import spellings as _spellings
from pullback.nn import init
from pullback.nn.activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from pullback.nn.alignment import ctc_loss
from pullback.nn.attention import MultiheadAttention, scaled_dot_product_attention
from pullback.nn.cells import GRUCell, LSTMCell, RNNCell
from pullback.nn.layers import Conv1d, Conv2d, Conv3d, ConvTranspose2d, Embedding, Linear, Sequential
from pullback.nn.lookup import embedding, one_hot
from pullback.nn.losses import (
    binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, l1_loss, mse_loss, nll_loss, smooth_l1_loss,
)
from pullback.nn.module import Module, Parameter
from pullback.nn.noise import dropout
from pullback.nn.normalisation import (
    BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm, batch_norm, group_norm, layer_norm, normalize,
    rms_norm,
)
from pullback.nn.pooling import adaptive_avg_pool2d, avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from pullback.nn.products import conv1d, conv2d, conv3d, conv_transpose2d, linear
from pullback.nn.recurrent import GRU, LSTM
from pullback.nn.resizing import interpolate
from pullback.nn.stateless import functional_call
from pullback.nn.transformer import TransformerEncoder, TransformerEncoderLayer
from pullback.nn.wrappers import (
    ELU, GELU, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, BCEWithLogitsLoss, CTCLoss, CrossEntropyLoss, Dropout, Flatten,
    HuberLoss, Identity, KLDivLoss, L1Loss, LeakyReLU, LogSoftmax, MSELoss, MaxPool1d, MaxPool2d, NLLLoss, ReLU, SiLU,
    Sigmoid, SmoothL1Loss, Softmax, Softplus, Tanh, Upsample,
)

__all__ = [
    "ELU", "GELU", "GRU", "LSTM", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "BCEWithLogitsLoss", "BatchNorm1d",
    "BatchNorm2d", "BatchNorm3d", "CTCLoss", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose2d", "CrossEntropyLoss",
    "Dropout", "Embedding", "Flatten", "GRUCell", "GroupNorm", "HuberLoss", "Identity", "KLDivLoss", "L1Loss",
    "LSTMCell", "LayerNorm", "LeakyReLU", "Linear", "LogSoftmax", "MSELoss", "MaxPool1d", "MaxPool2d", "Module",
    "MultiheadAttention", "NLLLoss", "Parameter", "RMSNorm", "RNNCell", "ReLU", "Sequential", "SiLU", "Sigmoid",
    "SmoothL1Loss", "Softmax", "Softplus", "Tanh", "TransformerEncoder", "TransformerEncoderLayer", "Upsample",
    "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "batch_norm", "binary_cross_entropy_with_logits", "conv1d",
    "conv2d", "conv3d", "conv_transpose2d", "cross_entropy", "ctc_loss", "dropout", "elu", "embedding",
    "functional_call", "gelu", "group_norm", "huber_loss", "init", "interpolate", "kl_div", "l1_loss", "layer_norm",
    "leaky_relu", "linear", "log_softmax", "max_pool1d", "max_pool2d", "mse_loss", "nll_loss", "normalize", "one_hot",
    "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu", "smooth_l1_loss", "softmax", "softplus",
]

if not _typing.TYPE_CHECKING:  # which would then take any name

    def __getattr__(name):
        raise _spellings.no_attribute(__name__, name)
