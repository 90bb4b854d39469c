"""The encoder of Vaswani and others, "Attention is all you need", 2017."""

from __future__ import annotations

import copy
from collections.abc import Callable

from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.types import FLOAT32
from pullback.nn.activations import gelu, relu
from pullback.nn.attention import MultiheadAttention
from pullback.nn.layers import Linear
from pullback.nn.module import Module
from pullback.nn.normalisation import LayerNorm
from pullback.nn.wrappers import Dropout
from pullback.numpy.arguments import check_option

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"relu": relu, "gelu": gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and then two linear layers, each added to its input, on (length, [batch,] d_model).

    `activation` is "relu", "gelu" or a function. Each sum is normalised or, with `norm_first`, each part's input.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Array], Array] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        if not callable(activation):
            check_option("activation", activation, *_ACTIVATIONS)
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype)
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]
        self.norm_first = norm_first

    def forward(
        self,
        src: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool = False,
    ) -> Array:
        """A boolean mask is true where attention is NOT allowed. `is_causal` needs no mask."""

        def attend(x: Array) -> Array:
            attended, _ = self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)
            return xp.asarray(self.dropout1(attended))

        def feed_forward(x: Array) -> Array:
            return xp.asarray(self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x))))))

        x = xp.asarray(src)
        for part, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x


class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer` in turn, which start with equal weights, and then `norm` if there is one.

    `enable_nested_tensor` and `mask_check` choose between PyTorch's implementations, and change nothing here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        if num_layers < 1:
            raise error(ValueError, f"TransformerEncoder: num_layers={num_layers} must be at least 1")
        self.layers = [copy.deepcopy(encoder_layer) for _ in range(num_layers)]
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: ArrayLike,
        mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool | None = None,
    ) -> Array:
        """Every layer gets the same masks."""
        x = xp.asarray(src)
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal))
        return x if self.norm is None else xp.asarray(self.norm(x))
