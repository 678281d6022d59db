"""Fused floating-point operators. Each computes in FP32 and rounds once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

_GIVEN_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END = 0, 2, 3


def _halves(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    if x.shape[dim] % 2:
        raise ValueError(f"axis {dim} of shape {list(x.shape)} is split in two, so its length must be even")
    low, high = x.float().tensor_split(2, dim)
    return low, high


def npu_swiglu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    gate, up = _halves(x, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def npu_rms_norm(x: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and in FP32 the reciprocal root mean square of each row."""
    wide = x.float()
    reciprocal = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * reciprocal * gamma.float()).to(x.dtype), reciprocal


def npu_rotary_mul(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = _halves(x, -1)
    return (x.float() * cos.float() + torch.cat((-high, low), -1) * sin.float()).to(x.dtype)


def npu_fusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    input_layout: str,
    pse: None = None,
    padding_mask: None = None,
    atten_mask: torch.Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    *,
    actual_seq_qlen: Sequence[int] = (),  # in TND, where each sequence ends
    actual_seq_kvlen: Sequence[int] = (),
    sparse_mode: int = _GIVEN_MASK,
) -> tuple[torch.Tensor]:
    """Returns attention's output alone, in the layouts that `transformers` calls. A true mask element hides a key."""
    if input_layout not in ("BSND", "TND") or sparse_mode not in (_GIVEN_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END):
        raise ValueError(f"expected BSND or TND with sparse_mode 0, 2 or 3, got {input_layout} with {sparse_mode}")
    if pse is not None or padding_mask is not None:
        raise ValueError("pse and padding_mask are not supported")
    if query.shape[-2] != head_num:
        raise ValueError(f"head_num is {head_num}, and the query has {query.shape[-2]} heads")

    def attend(*operands: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.float().transpose(-2, -3) for x in operands)
        visible = None if atten_mask is None else atten_mask.logical_not()
        if sparse_mode != _GIVEN_MASK:
            rows, columns = q.shape[-2], k.shape[-2]
            diagonal = columns - rows if sparse_mode == _CAUSAL_FROM_END else 0
            visible = q.new_ones(rows, columns, dtype=torch.bool).tril(diagonal)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible, dropout_p=1 - keep_prob, scale=scale, enable_gqa=True
        )
        return out.transpose(-2, -3).to(query.dtype).contiguous()

    if input_layout == "BSND":
        return (attend(query, key, value),)
    spans = zip(itertools.pairwise((0, *actual_seq_qlen)), itertools.pairwise((0, *actual_seq_kvlen)), strict=True)
    return (torch.cat([attend(query[a:b], key[c:d], value[c:d]) for (a, b), (c, d) in spans]),)
