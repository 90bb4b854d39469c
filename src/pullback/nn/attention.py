"""Attention. A query that the masks leave no key gets weights of zero."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from pullback import numpy as xp
from pullback.core.array import Array
from pullback.core.errors import error
from pullback.core.mixing import combines
from pullback.core.types import BOOL, FLOAT32, Shape, Value, accumulator, is_float
from pullback.nn.activations import softmax
from pullback.nn.layers import Linear, uniform_weights
from pullback.nn.module import Module
from pullback.nn.noise import dropout
from pullback.nn.products import linear
from pullback.numpy.arguments import broadcast_shapes, check_ndim
from pullback.numpy.promotion import floating
from pullback.primitives import activations
from pullback.primitives.complex_numbers import require_real
from pullback.primitives.elementwise import cast, where
from pullback.primitives.placement import gpu_of
from pullback.transforms.fusion import fuse


@fuse
def _softmax_among(scores: Value, allowed: Value, may_be_empty: bool) -> Value:
    masked = cast(where(allowed, scores, -math.inf), accumulator(scores.dtype))
    weights = cast(activations.softmax(masked, axis=scores.ndim - 1), scores.dtype)
    return where(allowed, weights, 0) if may_be_empty else weights


def _weights(query: Array, key: Array, masks: Sequence[Array], is_causal: bool, scale: float | None) -> Array:
    """A boolean mask is true where a query may attend, and a float one is added to the scores."""
    scores = (query * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)) @ xp.swapaxes(key, -1, -2)
    device = gpu_of(scores._read())
    allowed = (
        xp.tri(scores.shape[-2], scores.shape[-1], dtype=BOOL, device=device)
        if is_causal
        else xp.ones(1, BOOL, device=device)
    )
    for mask in masks:
        if broadcast_shapes("attention", mask.shape, scores.shape) != scores.shape:
            raise error(ValueError, f"attention: a mask of shape {mask.shape} does not fit scores of {scores.shape}")
        if is_float(mask.dtype):
            scores, mask = scores + mask.astype(scores.dtype), mask != -math.inf
        elif mask.dtype != BOOL:
            raise error(TypeError, f"attention: a mask must be boolean or float, not {mask.dtype}")
        allowed = allowed & mask
    if not (masks or is_causal) or not scores.size:
        return softmax(scores)
    return Array(_softmax_among(require_real(floating(scores)[0]), allowed._read(), may_be_empty=bool(masks)))


@combines("query", "key", "value", "attn_mask", "dropout_p", "scale")
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`softmax(query @ key.mT * scale + mask) @ value` on (..., length, width); `scale` defaults to `width ** -0.5`.

    A boolean mask is true where attention is allowed. `dropout_p` applies whatever the training flag says.
    With `enable_gqa`, each head of the key and value serves several consecutive heads of the query.
    """
    q, k, v = map(xp.asarray, (query, key, value))
    for x in (q, k, v):
        check_ndim("scaled_dot_product_attention", x, 3 if enable_gqa else 2)
    if enable_gqa:
        k, v = (xp.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    masks = [] if attn_mask is None else [xp.asarray(attn_mask)]
    return dropout(_weights(q, k, masks, is_causal, scale), dropout_p, training=True) @ v


def _allowing(name: str, given: ArrayLike, *shapes: Shape) -> Array:
    mask = xp.asarray(given)
    if mask.shape not in shapes:
        cause = f"MultiheadAttention: {name} has the shape {mask.shape}"
        raise error(ValueError, cause, f"It must be {' or '.join(map(str, shapes))}.")
    return ~mask if mask.dtype == BOOL else mask


class MultiheadAttention(Module):
    """Attention in `num_heads` subspaces, on (length, [batch,] embed_dim). `batch_first` swaps the first two."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: DTypeLike = FLOAT32,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise error(ValueError, f"MultiheadAttention: num_heads={num_heads} must divide embed_dim={embed_dim}")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first

        def glorot(rows: int, columns: int) -> Array:
            return uniform_weights((rows, columns), (rows + columns) / 6, dtype)

        widths = [embed_dim, kdim or embed_dim, vdim or embed_dim]
        packed = len(set(widths)) == 1
        self.in_proj_weight = glorot(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else glorot(embed_dim, width) for width in widths
        )
        self.in_proj_bias = xp.zeros(3 * embed_dim, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias[...] = 0

    def _heads(self, inputs: Sequence[Array], time: int) -> list[Array]:
        """The three projections, as ([batch,] heads, length, width)."""
        own = [weight for weight in (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is not None]
        weights = own if self.in_proj_weight is None else xp.split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else xp.split(self.in_proj_bias, 3)
        width = self.embed_dim // self.num_heads
        projected = map(linear, inputs, weights, biases)
        return [xp.moveaxis(x.reshape(*x.shape[:-1], self.num_heads, width), time, -2) for x in projected]

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Array, Array | None]:
        """Returns the output and the attention weights. A boolean mask is true where attention is NOT allowed."""
        inputs = [xp.asarray(x) for x in (query, key, value)]
        check_ndim("MultiheadAttention", inputs[0], 2, 3)
        if len({x.ndim for x in inputs}) > 1 or inputs[1].shape[:-1] != inputs[2].shape[:-1]:
            shapes = [x.shape for x in inputs]
            cause = "MultiheadAttention: the query {}, key {} and value {} do not fit".format(*shapes)
            raise error(ValueError, cause, "All have a batch axis or none has, and each key has a value.")
        time = int(self.batch_first and inputs[0].ndim == 3)
        q, k, v = self._heads(inputs, time)
        batch, pairs, masks = q.shape[:-3], (q.shape[-2], k.shape[-2]), []
        if attn_mask is not None:
            mask = _allowing("attn_mask", attn_mask, pairs, (math.prod(q.shape[:-2]), *pairs))
            masks.append(mask if mask.ndim == 2 else mask.reshape(q.shape[:-2] + pairs))
        if key_padding_mask is not None:
            masks.append(_allowing("key_padding_mask", key_padding_mask, batch + pairs[1:])[..., None, None, :])
        weights = dropout(_weights(q, k, masks, is_causal, None), self.dropout, self.training)
        attended = xp.moveaxis(weights @ v, -2, time)
        output = self.out_proj(attended.reshape(*attended.shape[:-2], self.embed_dim))
        return output, (weights.mean(axis=-3) if average_attn_weights else weights) if need_weights else None
