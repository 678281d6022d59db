"""`torch.npu.amp`: torch's mixed precision, with the device filled in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from pypto.npu import devices


class autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__(devices.device_type, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Torch's scaler. Without `dynamic`, only `update(new_scale)` changes the scale."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__(devices.device_type, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._is_dynamic = dynamic

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self.get_scale() if new_scale is None and not self._is_dynamic else new_scale)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    decorate = functools.partial(torch.amp.custom_fwd, device_type=devices.device_type, cast_inputs=cast_inputs)
    return decorate if fwd is None else decorate(fwd)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    return torch.amp.custom_bwd(bwd, device_type=devices.device_type)
