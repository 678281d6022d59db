"""Fused attention, in the forms that `transformers` calls. With `torch_npu` present, its models need this."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

_GIVEN_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END = 0, 2, 3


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
    actual_seq_qlen: Sequence[int] = (),
    actual_seq_kvlen: Sequence[int] = (),
    sparse_mode: int = _GIVEN_MASK,
) -> tuple[torch.Tensor]:
    """The output alone, for `BSND`, or for `TND` with the end of each sequence. A true mask element hides a key."""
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
