"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call for inference."""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from pypto.language.aten.table import decomposition

_KEY_PADDING = 1  # the `mask_type` of a mask of [batch, keys]


@decomposition("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As in torch's kernel, any element of `mask` that is not zero hides a key."""
    projections = map(functional.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = q @ k.mT / math.sqrt(width // heads)
    if mask is not None:
        is_by_batch = mask_type == _KEY_PADDING and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None] if is_by_batch else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


@decomposition("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor:
    """`rest` has a weight and a bias for each of two norms and two linear layers, and then any mask and its type."""
    norms, feed_forward, (mask, mask_type) = rest[:4], rest[4:8], (*rest[8:], None, None)[:2]
    attention = in_weight, in_bias, out_weight, out_bias

    def attended(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *attention, mask, False, True, mask_type)[0]

    def fed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *feed_forward[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *feed_forward[2:])

    for block, (weight, bias) in ((attended, norms[:2]), (fed_forward, norms[2:])):
        norm = functools.partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
