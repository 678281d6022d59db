"""The calls with which programs ask for a verification report. They are checked, and the report is not written."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.error import PyptoRtError, VerifyError
from pypto.language import options
from pypto.language.scalar import SymInt
from pypto.language.tensor import Tensor

Data = Sequence[torch.Tensor | Tensor | None]
Options = Mapping[str, object] | None


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "enable_pass_verify is set, but no verification report is written, goldens are not compared, and "
        "pass_verify_print and pass_verify_save give no output. The kernel runs normally",
        stacklevel=1,
    )


def warn_if_enabled() -> None:
    if options.lookup("verify.enable_pass_verify"):
        _warn_once()


def set_verify_golden_data(in_out_tensors: Data | None = None, goldens: Data | None = None) -> None:
    """Takes the data and the expected values of a kernel's parameters: CPU tensors, or None to skip one."""
    for what, entries in (("in_out_tensors", in_out_tensors), ("goldens", goldens)):
        if not isinstance(entries, list | tuple | None):
            raise PyptoRtError(TypeError(f"{what} must be a list of tensors, not {type(entries).__name__}"))
        for entry in entries or ():
            if entry is None:
                continue
            if not isinstance(entry, torch.Tensor | Tensor) or entry.device is None:
                raise PyptoRtError(TypeError(f"each of {what} must be a torch.Tensor or a result of pypto.from_torch"))
            if str(entry.device) != "cpu":
                raise PyptoRtError(ValueError(f"{what} must be on the CPU, not on `{entry.device}`. Pass `.cpu()`"))
    warn_if_enabled()


def pass_verify_print(*values: object, cond: SymInt = 1) -> None:
    """Asks for run-time values in the verification report."""
    warn_if_enabled()


def pass_verify_save(tensor: Tensor, fname: str, cond: SymInt = 1, **scalars: SymInt) -> None:
    """Asks for a tensor to be saved beside the verification report. `$key` in `fname` stands for `scalars[key]`."""
    if not isinstance(tensor, Tensor):
        raise VerifyError(TypeError(f"pass_verify_save takes a pypto.Tensor, not {type(tensor).__name__}"))
    for key in re.findall(r"\$(\w+)", str(fname)):
        if not key.startswith(tuple(scalars)):
            raise VerifyError(ValueError(f"nothing fills the placeholder `${key}` in {fname!r}. Pass `{key}=...`"))
    warn_if_enabled()


def verify(
    func: Callable[..., object],
    inputs: Data,
    outputs: Data,
    goldens: Data,
    *args: Any,
    codegen_options: Options = None,
    host_options: Options = None,
    pass_options: Options = None,
    verify_options: Options = None,
    **kwargs: Any,
) -> None:
    """Calls `func(inputs, outputs, *args, **kwargs)` under these options, with verification on."""
    with options.options(
        codegen_options=codegen_options,
        host_options=host_options,
        pass_options=pass_options,
        verify_options={**(verify_options or {}), "enable_pass_verify": True},
    ):
        set_verify_golden_data([*inputs, *outputs], goldens)
        func(inputs, outputs, *args, **kwargs)
