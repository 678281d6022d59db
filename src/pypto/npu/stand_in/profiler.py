"""`torch_npu.profiler`: torch's own profiler under Ascend's names. It writes Chrome traces, not Ascend's reports."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch.profiler import ProfilerAction, schedule

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = enum.Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = enum.Enum("ExportType", "Text Db")
AiCMetrics = enum.Enum("AiCMetrics", "AiCoreNone PipeUtilization ArithmeticUtilization Memory L2Cache")


class _ExperimentalConfig(SimpleNamespace):
    """Settings for Ascend's hardware counters, of which the host has none."""


class profile(torch.profiler.profile):
    """Torch's profiler. It records CPU activity for any `activities`, since the device's work runs there."""

    def __init__(
        self,
        *,
        activities: Iterable[object] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def tensorboard_trace_handler(
    dir_name: str = ".", worker_name: str | None = None, analyse_flag: bool = True, async_mode: bool = False
) -> Callable[[torch.profiler.profile], None]:
    """Write each trace into `dir_name`. The last two arguments steer Ascend's report generator."""
    handler: Callable[[torch.profiler.profile], None] = torch.profiler.tensorboard_trace_handler(dir_name, worker_name)
    return handler


_OURS = (name for name, value in list(vars().items()) if getattr(value, "__module__", "") == __name__)
__all__ = ["ProfilerAction", "schedule", *_OURS]
