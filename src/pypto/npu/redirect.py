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
from pypto.npu import api, backend, devices, internals
from pypto.npu.devices import DeviceLike

VARIABLE = "PYPTO_NPU"
TARGETS = ("cuda", "cpu", "meta")  # the last two try a program's translation without a GPU
_ASCEND_ONLY = "amp config conv matmul get_soc_version set_compile_mode set_option"


def is_active() -> bool:
    return devices.device_type != "npu"


def install_if_asked() -> None:
    """Installs the redirection if the variable is set and `npu` has no meaning yet. It cannot be undone."""
    target = os.environ.get(VARIABLE)
    if not target or is_active() or backend.is_registered():
        return
    _require_possible(target)
    devices.device_type = target
    vars(torch)["npu"] = _namespace(getattr(torch, target, torch.cpu))
    _add_methods(target)
    _accept_dispatch_key(target)
    Translation("npu", target).__enter__()  # type: ignore[no-untyped-call]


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


def translated(value: Any, source: str, target: str) -> Any:
    """Returns the name of a `target` device for that of a `source` device, and any other value as it is."""
    if isinstance(value, torch.device) and value.type == source:
        return torch.device(target, value.index)
    if isinstance(value, str) and value.partition(":")[0] == source:
        return target + value.removeprefix(source)
    return value


class Translation(TorchFunctionMode):
    """Rewrites device strings. Torch offers a call to its modes before it parses them."""

    def __init__(self, source: str, target: str) -> None:
        super().__init__()
        self._source, self._target = source, target

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Elsewhere a string by position may be anything, such as an einsum's subscripts.
        if func in internals.TAKE_A_DEVICE_BY_POSITION:
            args = [translated(each, self._source, self._target) for each in args]
        kwargs = dict(kwargs or {})
        for name in ("device", "type"):
            if name in kwargs:
                kwargs[name] = translated(kwargs[name], self._source, self._target)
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
    vars(npu).update({name: getattr(api, name) for name in _ASCEND_ONLY.split()}, __getattr__=look_up)
    vars(npu).update(set_device_limit=leave_uncapped, set_stream_limit=leave_uncapped)
    return npu


def _add_methods(target: str) -> None:
    def npu(self: torch.Tensor | torch.nn.Module, device: DeviceLike = None, non_blocking: bool = False) -> Any:
        name = f"{target}:{device}" if isinstance(device, int) else translated(device or target, "npu", target)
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
            with Translation("npu", target):  # torch suspends a mode for the length of each operator
                return fn(*args, **kwargs)

        return register(self, op_name, kernel, internals.dispatch_key_of(target), **options)

    library.impl = impl
