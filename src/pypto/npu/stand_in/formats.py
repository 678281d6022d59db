"""Memory formats, which here are only a tag."""

from __future__ import annotations

import enum

import torch

from pypto.npu import devices
from pypto.runtime.torch_tensors import is_nz, tag_nz


class Format(enum.IntEnum):
    UNDEFINED, NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z = range(-1, 5)
    NDHWC, FRACTAL_NZ, NCDHW = 27, 29, 30


def get_npu_format(tensor: torch.Tensor) -> Format:
    if tensor.device.type != devices.device_type:
        raise RuntimeError(f"only npu tensors have a format, and this one is on {tensor.device}; call .npu() first")
    return Format.FRACTAL_NZ if is_nz(tensor) else Format.ND


def npu_format_cast(tensor: torch.Tensor, /, acl_format: int, customize_dtype: object = None) -> torch.Tensor:
    """`tensor` if it has that format, otherwise a contiguous copy that has. NZ's block width never shows."""
    if acl_format not in (Format.ND, Format.FRACTAL_NZ):
        raise ValueError(f"format {acl_format!r} is not supported; use 2 (ND) or 29 (FRACTAL_NZ)")
    if get_npu_format(tensor) == acl_format:
        return tensor
    result = tensor.clone(memory_format=torch.contiguous_format)
    if acl_format == Format.FRACTAL_NZ:
        tag_nz(result)
    return result
