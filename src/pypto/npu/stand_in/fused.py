"""Fused floating-point operators. Each computes in FP32 and rounds once."""

from __future__ import annotations

import torch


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
