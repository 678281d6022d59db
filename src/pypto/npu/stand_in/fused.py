"""Norms, rotations and activations. Each computes in FP32 and rounds once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from pypto.npu.stand_in.arguments import matmul, require, unserved


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    require(x.shape[dim] % 2 == 0, f"axis {dim} is split in two, so its length must be even")
    return x.float().tensor_split(2, dim)


def npu_swiglu(x: Tensor, /, dim: int = -1) -> Tensor:
    gate, up = _halves(x, dim)
    return (F.silu(gate) * up).to(x.dtype)


def npu_gelu(x: Tensor, /, *, approximate: str = "none") -> Tensor:
    return F.gelu(x.float(), approximate=approximate).to(x.dtype)


def npu_rms_norm(x: Tensor, /, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Normalises over all the axes of `gamma`. Returns the result, and the FP32 reciprocal root mean square."""
    rank = gamma.dim()
    require(x.shape[-rank:] == gamma.shape, "gamma must have the shape of the input's last axes")
    wide = x.float()
    reciprocal = torch.rsqrt(wide.square().mean(tuple(range(-rank, 0)), keepdim=True) + epsilon)
    return (wide * reciprocal * gamma.float()).to(x.dtype), reciprocal


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the two results of `npu_rms_norm` for the rounded sum, and then that sum."""
    total = (x1.float() + x2.float()).to(x1.dtype)
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_rotary_mul(
    x: Tensor, /, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """`x * r1 + turn(x) * r2`, where `r1` is the cosine, `r2` the sine, and `turn` makes `(-b, a)` of each pair."""
    if rotary_mode not in ("half", "interleave"):
        raise unserved(f"the rotary_mode {rotary_mode!r}. Use 'half' or 'interleave'")
    if rotate is not None:
        turned = matmul(x, rotate)
    elif rotary_mode == "half":
        a, b = _halves(x, -1)
        turned = torch.cat((-b, a), -1)
    else:
        a, b = _halves(torch.unflatten(x, -1, (-1, 2)), -1)
        turned = torch.cat((-b, a), -1).flatten(-2)
    return (x.float() * r1.float() + turned * r2.float()).to(x.dtype)


def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """Rotates `query` and `key` in place. `cos` and `sin` have one head, so broadcasting serves every layout."""
    require(layout in ("BSND", "SBND", "BNSD", "TND"), f"the layout must be BSND, SBND, BNSD or TND, not {layout!r}")
    if cos.shape[-1] != query.shape[-1]:
        raise unserved("a `cos` that is narrower than a head")
    new_query, new_key = [npu_rotary_mul(x, cos, sin, rotary_mode) for x in (query, key)]
    return query.copy_(new_query), key.copy_(new_key)
