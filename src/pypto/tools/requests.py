"""The reports that a program asks for, through options and the environment, while a kernel is traced."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pypto.language import options
from pypto.tools import notice, reports

Tensors = Sequence[torch.Tensor | None]


class Verification(NamedTuple):
    tolerance: tuple[float, float]
    saves_tensors: bool
    tensor_folder: str  # absolute, or empty for the run directory
    goldens: Tensors = ()
    data: Tensors = ()


class Requests(NamedTuple):
    verification: Verification | None = None
    timelines: tuple[reports.Timeline, ...] = ()
    program_dump: bool = False
    compile_notice: bool = False


def is_verifying() -> bool:
    return bool(options.lookup("verify.enable_pass_verify"))


def in_force() -> Requests:
    verification = None
    if is_verifying():
        rtol, atol = options.lookup("verify.pass_verify_error_tol")
        saves, folder = (options.lookup(f"verify.pass_verify_save_tensor{suffix}") for suffix in ("", "_dir"))
        verification = Verification((rtol, atol), saves, folder and os.path.abspath(folder))
    timelines = {
        reports.swimlane: options.lookup("debug.runtime_debug_mode") == 1,
        reports.device_trace: os.environ.get("DUMP_DEVICE_PERF", "").lower() == "true",
    }
    dumps = options.lookup("debug.compile_debug_mode") == 1
    return Requests(verification, tuple(x for x in timelines if timelines[x]), dumps, notice.is_enabled())


_registered: list[tuple[Tensors, Tensors]] = []


def register(data: Tensors, goldens: Tensors) -> None:
    _registered[:] = [(data, goldens)]


def take_registered() -> tuple[Tensors, Tensors]:
    """Returns and forgets the data and the goldens. They serve one compilation, whether or not that verifies."""
    return _registered.pop() if _registered else ((), ())
