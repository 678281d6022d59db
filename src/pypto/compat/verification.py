"""The calls with which programs ask for a verification. They have no effect without `enable_pass_verify`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pypto.error import PyptoRtError, VerifyError
from pypto.frontend.call_forms import Wrapped
from pypto.ir.expr import Expr
from pypto.language import options, recording
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.tensor import Tensor
from pypto.tools import printing, requests

Data = Sequence[torch.Tensor | Tensor | None]
Options = Mapping[str, object] | None


def set_verify_golden_data(in_out_tensors: Data | None = None, goldens: Data | None = None) -> None:
    """Takes the data and the expected values of the next kernel's parameters: CPU tensors, or None to skip one."""
    requests.register(_tensors(in_out_tensors, "in_out_tensors"), _tensors(goldens, "goldens"))


def _tensors(entries: object, what: str) -> requests.Tensors:
    if not isinstance(entries, list | tuple | None):
        raise PyptoRtError(TypeError(f"{what} must be a list of tensors, not {type(entries).__name__}"))
    tensors = [entry.source if isinstance(entry, Wrapped) else entry for entry in entries or ()]
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor | None):
            raise PyptoRtError(TypeError(f"each of {what} must be a torch.Tensor or a result of pypto.from_torch"))
        if tensor is not None and not tensor.is_cpu:
            raise PyptoRtError(ValueError(f"{what} must be on the CPU, not on `{tensor.device}`. Pass `.cpu()`"))
    return tensors


def pass_verify_print(*values: object, cond: SymInt = 1) -> None:
    """Prints run-time values, with nothing between them, whenever verification gets here and `cond` is not 0."""
    if requests.is_verifying() and recording.active():
        printing.record([*printing.parts_of(values, ""), "\n"], cond, "verify")


def pass_verify_save(tensor: Tensor, fname: str, cond: SymInt = 1, **scalars: SymInt) -> None:
    """Saves a tensor's valid part during verification. `$key` in `fname` stands for `scalars[key]`."""
    if not isinstance(tensor, Tensor):
        raise VerifyError(TypeError(f"pass_verify_save takes a pypto.Tensor, not {type(tensor).__name__}"))
    # The longest key wins, so that `$row` is not `$r` followed by `ow`.
    keys = [re.escape(key) for key in sorted(scalars, key=len, reverse=True)]
    pieces = re.split(rf"\$({'|'.join([*keys, '[A-Za-z0-9_]+'])})", str(fname))
    if missing := [key for key in pieces[1::2] if key not in scalars]:
        message = f"nothing fills the placeholder `${missing[0]}` in {fname!r}. Pass `{missing[0]}=...`"
        raise VerifyError(ValueError(message))
    if requests.is_verifying() and recording.active():
        name: list[str | Expr] = [to_expr(scalars[x], f"`{x}`") if n % 2 else x for n, x in enumerate(pieces)]
        printing.record([*name, tensor], cond, "save")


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
