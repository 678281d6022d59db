"""The operators that are decomposed before AOTAutograd parts the forward graph from the backward one."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pypto.language.aten.decompositions.common import widened

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, is_training: bool | None) -> Any:
    """Draws the mask as eager mode does on a CPU, in a node that needs nothing of `x` and so parts no program."""
    if is_training is False or not 0 < p < 1 or x.is_complex():
        return NotImplemented
    order = x.dim_order()  # in which eager mode draws
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute([*map(order.index, range(x.dim()))])
    return x * mask * (1 / (1 - p)), mask


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, eps: float
) -> tuple[Tensor, ...]:
    """Outside training it is one scale and one shift, as in eager mode. Freezing computes those once."""
    scale = (widened(variance) + eps).rsqrt() * (1 if weight is None else weight)
    shift, shape = (0 if bias is None else bias) - mean * scale, [-1, *[1] * (x.dim() - 2)]
    return (x * scale.view(shape) + shift.view(shape)).to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sums: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Computes the weights again. It leaves `log_sums` unread, which would cost the forward graph a second matmul."""
    sharing = query.shape[1] // key.shape[1]  # heads of the query for each of the key
    keys, values = (widened(each).repeat_interleave(sharing, 1) for each in (key, value))
    grad, factor = widened(grad), 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale
    scores = widened(query) @ keys.mT * factor
    if is_causal:
        rows, columns = (torch.arange(count, device=scores.device) for count in scores.shape[2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(-1), -math.inf)
    weights = aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    slopes = grad @ values.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) * factor
    shared = (each.unflatten(1, (-1, sharing)).sum(2) for each in (slopes.mT @ widened(query), weights.mT @ grad))
    # In torch's layout, with the heads inside the positions
    return tuple(each.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2) for each in (slopes @ keys, *shared))


DECOMPOSITIONS = {
    aten.native_dropout.default: _dropout,
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward,
}
