"""Reads and writes by masks and by positions."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from pypto.error import value_error
from pypto.language.aten.decompositions.common import along, require
from pypto.language.aten.table import decomposition


@decomposition("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    counts = mask.flatten().cumsum(0)
    require(counts[-1] <= source.numel(), "masked_scatter has fewer elements in its source than ones in its mask")
    if not source.numel():
        return x
    return torch.where(mask, source.flatten()[(counts - 1).clamp(0, source.numel() - 1)].view(x.shape), x)


@decomposition("index_reduce")
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        value_error(f"reduce must be 'prod', 'mean', 'amax' or 'amin', got {reduce!r}")
    target, source = torch.atleast_1d(x, source)
    wanted = [index.numel() if axis == dim % target.dim() else size for axis, size in enumerate(target.shape)]
    if index.dim() > 1 or list(source.shape) != wanted:
        value_error(f"index_reduce takes a vector of indices, and a source of shape {wanted}: got {list(source.shape)}")
    require((index >= 0) & (index < target.shape[dim]), "an index of index_reduce is out of range", IndexError)
    places = along(index.flatten(), dim, target.dim()).expand(source.shape)
    return target.scatter_reduce(dim, places, source, reduce, include_self=include_self).view(x.shape)


@decomposition("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.numel() != source.numel():
        value_error(f"put takes as many values as indices, got {source.numel()} and {index.numel()}")
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@decomposition("repeat_interleave.Tensor")
def positions_repeated(repeats: Tensor, *, output_size: int) -> Tensor:
    ends = repeats.cumsum(0)
    require((repeats >= 0) & (ends[-1] == output_size), "repeats must add up to output_size, and none be negative")
    marks = ends.new_zeros(output_size + 1).index_add(0, ends, torch.ones_like(ends))
    return marks[:-1].cumsum(0).to(repeats.dtype)


@decomposition("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    is_set = x.flatten() != 0
    slots = torch.where(is_set, is_set.cumsum(0) - 1, size).clamp(max=size)  # the last slot takes what is not wanted
    flat = slots.new_full([size + 1], -1).scatter(0, slots, torch.arange(x.numel()))[:-1]
    places = torch.stack([flat // step % extent for step, extent in zip(x.contiguous().stride(), x.shape, strict=True)])
    return torch.where(flat >= 0, places, fill_value).T


@decomposition("combinations")
def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if x.dim() != 1 or r < 0:
        value_error(f"combinations takes a vector and a count, got the shape {list(x.shape)} and {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = list(choose(range(len(x)), r))
    return x[torch.tensor(places)] if r and places else x.new_empty([0, r] if r else [0])


@decomposition("embedding_renorm_")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return weight.index_put_(
        (indices.flatten(),), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )


@decomposition("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    (result := x.clone()).diagonal(offset, dim1, dim2).copy_(source)
    return result


@decomposition("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, *_: int | None) -> Any:
    """Leaves all but an empty source to torch's decomposition."""
    return x.clone() if any(type(size) is int and not size for size in source.shape) else NotImplemented
