"""`PYPTO_NPU`: makes `npu` another name for a device that torch already has, in practice `cuda`.

Nothing is registered: a device of our own would take the GPU's place as torch's one accelerator.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import _openpto_finder
from pypto.error import PyptoRtError
from pypto.npu import api, backend, internals
from pypto.npu.devices import DeviceLike

VARIABLE = "PYPTO_NPU"
TARGETS = ("cuda", "cpu", "meta")  # the last two try a program's translation without a GPU

_target: str | None = None


def is_active() -> bool:
    return _target is not None


def device_type() -> str:
    """What `tensor.device.type` is for a tensor that the program put on `npu`."""
    return _target or "npu"


def install_if_asked() -> None:
    """Installs the redirection if the variable is set and `npu` has no meaning yet. It cannot be undone."""
    global _target
    target = os.environ.get(VARIABLE)
    if not target or is_active() or backend.is_registered():
        return
    _require_possible(target)
    _target = target
    vars(torch)["npu"] = _namespace(getattr(torch, target, torch.cpu))
    _add_methods(target)
    _accept_dispatch_key(target)
    Translation(target).__enter__()  # type: ignore[no-untyped-call]


def _require_possible(target: str) -> None:
    if target not in TARGETS:
        names = ", ".join(map(repr, TARGETS))
        raise PyptoRtError(ValueError(f"{VARIABLE} is {target!r}, and must be unset or one of {names}"))
    if _openpto_finder.real_torch_npu_exists():
        raise PyptoRtError(RuntimeError(f"{VARIABLE} is {target!r}, but `npu` belongs to the installed torch_npu"))
    if target == "cuda" and not backend.cuda_is_available():
        cause = "finds no CUDA device" if torch.version.cuda else "is built without CUDA"
        message = f"{VARIABLE} is 'cuda', but torch {torch.__version__} {cause}. Unset it to run `npu` on the CPU"
        raise PyptoRtError(RuntimeError(message))


def _translated(value: Any, target: str) -> Any:
    if isinstance(value, str) and (value == "npu" or value.startswith("npu:")):
        return target + value.removeprefix("npu")
    return value


class Translation(TorchFunctionMode):
    """Rewrites device strings. Torch offers a call to its modes before it parses them."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self._target = target

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Elsewhere a string by position may be anything, such as an einsum's subscripts.
        if func in internals.TAKE_A_DEVICE_BY_POSITION:
            args = [_translated(each, self._target) for each in args]
        kwargs = dict(kwargs or {})
        for name in ("device", "type"):
            if name in kwargs:
                kwargs[name] = _translated(kwargs[name], self._target)
        return func(*args, **kwargs)


def _namespace(runtime: ModuleType) -> ModuleType:
    """`torch.npu`: the target's own module, and the names that only Ascend has."""

    def look_up(name: str) -> Any:
        if name.startswith("__"):  # with the target's `__path__`, an import would load its submodules a second time
            raise AttributeError(name)
        return getattr(runtime, "CUDAGraph" if name == "NPUGraph" else name)

    def leave_uncapped(_: object, /, cube_num: int = -1, vector_num: int = -1) -> None:
        """Does nothing: only Ascend has cube and vector cores."""

    npu = ModuleType("torch.npu")
    vars(npu).update(__getattr__=look_up, config=api.config, get_soc_version=api.get_soc_version)
    vars(npu).update(set_device_limit=leave_uncapped, set_stream_limit=leave_uncapped)
    return npu


def _add_methods(target: str) -> None:
    def npu(self: torch.Tensor | torch.nn.Module, device: DeviceLike = None, non_blocking: bool = False) -> Any:
        name = f"{target}:{device}" if isinstance(device, int) else _translated(device or target, target)
        if torch.device(name).type != target:
            raise ValueError(f"expected an npu device, got '{device}'")
        return self.to(name, non_blocking=non_blocking)

    tensor: Any = torch.Tensor
    module: Any = torch.nn.Module
    tensor.npu = module.npu = npu
    tensor.is_npu = property(lambda self: self.device.type == target)


def _accept_dispatch_key(target: str) -> None:
    """Makes `Library.impl` register an "NPU" kernel under the target's dispatch key."""
    library: Any = torch.library.Library
    register = library.impl

    @functools.wraps(register)
    def impl(self: object, op_name: object, fn: Callable[..., Any], dispatch_key: str = "", **options: Any) -> Any:
        if dispatch_key != "NPU":
            return register(self, op_name, fn, dispatch_key, **options)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with Translation(target):  # torch suspends a mode for the length of each operator
                return fn(*args, **kwargs)

        return register(self, op_name, kernel, internals.dispatch_key_of(target), **options)

    library.impl = impl
