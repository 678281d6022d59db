"""The reports that a program asks for, through options and the environment, while a kernel is traced."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pypto.language import options
from pypto.tools import notice

Tensors = Sequence[torch.Tensor | None]


class Verification(NamedTuple):
    tolerance: tuple[float, float]
    saves_tensors: bool
    tensor_folder: str  # absolute, or empty for the run directory
    goldens: Tensors = ()
    data: Tensors = ()


class Requests(NamedTuple):
    verification: Verification | None
    timeline: bool
    device_trace: bool
    program_dump: bool
    compile_notice: bool


NO_REQUESTS = Requests(None, timeline=False, device_trace=False, program_dump=False, compile_notice=False)


def is_verifying() -> bool:
    return bool(options.lookup("verify.enable_pass_verify"))


def in_force() -> Requests:
    verification = None
    if is_verifying():
        rtol, atol = options.lookup("verify.pass_verify_error_tol")
        saves, folder = (options.lookup(f"verify.pass_verify_save_tensor{suffix}") for suffix in ("", "_dir"))
        verification = Verification((rtol, atol), saves, folder and os.path.abspath(folder))
    return Requests(
        verification,
        timeline=options.lookup("debug.runtime_debug_mode") == 1,
        device_trace=os.environ.get("DUMP_DEVICE_PERF", "").lower() == "true",
        program_dump=options.lookup("debug.compile_debug_mode") == 1,
        compile_notice=notice.is_enabled(),
    )


_registered: list[tuple[Tensors, Tensors]] = []


def register(data: Tensors, goldens: Tensors) -> None:
    _registered[:] = [(data, goldens)]


def take_registered() -> tuple[Tensors, Tensors]:
    """The data and the goldens. They serve one compilation, whether or not that verifies."""
    return _registered.pop() if _registered else ((), ())
