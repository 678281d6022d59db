"""The parts of a mixture of experts: choosing them, sorting tokens by expert, the grouped matmul, and sorting back."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto.npu.stand_in.arguments import DType, dtype_of, integers, refuse, require, rounded, unserved
from pypto.npu.stand_in.quantization import scaled_matmul

Tensors = Sequence[Tensor] | None

_PAIRS, _ROWS, _DEPTH = -1, 0, 2  # the values of `group_type`


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None = None, k: int = 1) -> tuple[Tensor, ...]:
    """Returns each token's `k` greatest probabilities, their experts, and the rows of a `[k, T]` array of tokens."""
    if x.dim() != 2:
        raise unserved(f"logits of {x.dim()} axes. Flatten them to [tokens, experts]")
    tokens, count = x.shape
    require(1 <= k <= count, f"k must be between 1 and the {count} experts, not {k}")
    values, experts = [each[:, :k].contiguous() for each in x.float().softmax(-1).sort(descending=True, stable=True)]
    if finished is not None:
        experts = experts.masked_fill(finished.reshape(tokens, 1), count)
    rows = torch.arange(k * tokens, dtype=torch.int32, device=x.device).view(k, tokens).T.contiguous()
    return values.to(x.dtype), experts.int(), rows


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns a copy of each token for each of its experts, sorted by expert, and the place of each copy."""
    refuse(padded_mode=padded_mode)
    require(len(indices) == len(tokens), "indices needs one row for each token")
    order, k = indices.flatten().argsort(stable=True), indices.shape[1] if indices.dim() > 1 else 1
    return tokens.index_select(0, order[: num_out_tokens or None] // k), order.argsort().int()


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Returns the sum of each token's copies, weighted by `probs`. Ascend reads `restore_shape` only when padding."""
    refuse(padded_mode=padded_mode)
    copies = permuted_tokens.index_select(0, sorted_indices)
    if probs is None:
        return copies
    return (torch.unflatten(copies.float(), 0, probs.shape) * probs.float().unsqueeze(-1)).sum(1).to(copies.dtype)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Tensors = None,
    scale: Tensors = None,
    offset: Tensors = None,
    antiquant_scale: Tensors = None,
    antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Tensors = None,
    activation_quant_scale: Tensors = None,
    activation_quant_offset: Tensors = None,
    split_item: int = 0,
    group_type: int | None = None,
    group_list_type: int = 0,
    act_type: int = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DType | None = None,
    x_dtype: DType | None = None,
    weight_dtype: DType | None = None,
    scale_dtype: DType | None = None,
    per_token_scale_dtype: DType | None = None,
) -> list[Tensor]:
    """Returns `x @ weight + bias` for each group. With `split_item` 2 or 3 they are joined into a list of one."""
    refuse(offset=offset, antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset, act_type=act_type)
    refuse(activation_input=activation_input, activation_quant_scale=activation_quant_scale)
    refuse(activation_quant_offset=activation_quant_offset, x_dtype=x_dtype is not None)
    refuse(weight_dtype=weight_dtype is not None, scale_dtype=scale_dtype is not None)
    refuse(per_token_scale_dtype=per_token_scale_dtype is not None, group_list_type=group_list_type not in (0, 1))
    for each in x, weight, bias, scale, per_token_scale:
        require(not isinstance(each, Tensor), "every tensor but group_list comes in a list, as in `[x], [weight]`")
    is_int8 = all(each.dtype == torch.int8 for each in (*x, *weight))
    if not is_int8 and not all(each.is_floating_point() and each.element_size() > 1 for each in (*x, *weight)):
        raise unserved(f"a grouped matmul of {x[0].dtype} and {weight[0].dtype}, but of INT8 or of floats")
    require(is_int8 or not (scale or per_token_scale), "scales need INT8 operands")
    require(split_item in range(4), f"split_item must be 0 to 3, not {split_item}")
    if group_type is None and isinstance(group_list, list | tuple):
        group_type = _ROWS
    require(group_type in (_PAIRS, _ROWS, _DEPTH), "group_type must be -1, 0 or 2, unless group_list is a Python list")

    counts, is_joined = _counts(group_list, group_list_type), split_item >= 2
    if group_type == _DEPTH:
        require(len(x) == len(weight) == 1 and counts, "group_type 2 takes one x, one weight and a group_list")
        refuse(bias=bias, per_token_scale=per_token_scale)
        lefts, rights = _split(x[0], counts, 1), _split(weight[0], counts, 0)
    else:
        require(
            group_type == _ROWS or not (counts or is_joined), "group_type -1 takes no group_list, and joins nothing"
        )
        lefts, rights = _split(x[0], counts, 0) if counts and len(x) == 1 else x, _unstacked(weight, 2)
        require(counts in ([], [len(each) for each in lefts]), "group_list does not have the rows of the tensors in x")
    tokens = per_token_scale or ()
    tokens = _split(tokens[0], [len(each) for each in lefts], 0) if len(tokens) == 1 else tokens
    extras: tuple[Sequence[Any], ...] = _unstacked(bias, 1), _unstacked(scale, 1), tokens
    parts = [lefts, rights, *(each or [None] * len(lefts) for each in extras)]
    require(len({*map(len, parts)}) == 1, f"there are {len(lefts)} groups, and each needs one weight, bias and scale")

    dtype = x[0].dtype if output_dtype is None else dtype_of(output_dtype)
    results = [rounded(each, dtype) for each in map(scaled_matmul, *parts)]
    if not is_joined:
        return results
    if group_type == _DEPTH:
        return [torch.stack(results)]
    joined = torch.cat(results)
    return [F.pad(joined, (0, 0, 0, sum(map(len, x)) - len(joined)))]  # rows that no group has


def _counts(group_list: Tensor | Sequence[int] | None, are_counts: int) -> list[int]:
    given = integers(group_list) or []
    return given if are_counts else [end - start for start, end in itertools.pairwise([0, *given])]


def _split(x: Tensor, counts: list[int], dim: int) -> Sequence[Tensor]:
    fits = min(counts) >= 0 and sum(counts) <= x.shape[dim]
    require(fits, f"group_list makes groups of {counts} from {x.shape[dim]}. Check group_list_type")
    return torch.split(x.narrow(dim, 0, sum(counts)), counts, dim)


def _unstacked(tensors: Tensors, rank: int) -> Sequence[Tensor]:
    """Returns a tensor of `rank` for each group. They may come as one, with a leading axis."""
    return tensors[0].unbind() if tensors and len(tensors) == 1 and tensors[0].dim() > rank else tensors or ()
