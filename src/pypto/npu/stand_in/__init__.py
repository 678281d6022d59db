"""What `import torch_npu` and `import torchair` give where the real packages are absent."""

from __future__ import annotations

import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

import torch

import _openpto_finder
from pypto.error import missing_name
from pypto.npu import api, backend, internals, redirect
from pypto.npu.stand_in import attention, experts, formats, fused, profiler, quantization, torchair, transfer
from pypto.npu.stand_in.arguments import MARKERS

OPERATORS = {
    name: function
    for family in (attention, experts, formats, fused, quantization)
    for name, function in vars(family).items()
    if name.startswith(("npu_", "get_npu_"))
}
_TRANSFER = "torch_npu.contrib.transfer_to_npu"


def complete_torch() -> None:
    """Adds what Ascend's torch has without `import torch_npu`, once there is a `torch.npu`."""
    for function in OPERATORS.values():
        function.default = function  # the one overload
    internals.add_operators("npu", OPERATORS, _lacking)
    _explain_missing_names(api, "torch.npu")
    sys.modules.update(_submodules("torch.npu"))


def _submodules(path: str) -> dict[str, ModuleType]:
    npu = vars(torch)["npu"]
    return {path: npu, **{f"{path}.{name}": getattr(npu, name) for name in ("amp", "random") if hasattr(npu, name)}}


def _lacking(path: str) -> str:
    return f"`{path}` is not in OpenPTO's stand-in for Ascend's packages. docs/npu.md lists what is"


def _explain_missing_names(module: ModuleType, path: str) -> None:
    def look_up(name: str) -> NoReturn:
        raise missing_name(_lacking(f"{path}.{name}"), module.__name__)

    vars(module)["__getattr__"] = look_up


class _Submodules:
    """Finds and loads the one submodule whose import does something, and explains any that is missing."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == _TRANSFER:
            return ModuleSpec(name, cls)  # type: ignore[arg-type]
        is_ours = getattr(sys.modules.get(name.partition(".")[0]), "__doc__", None) is __doc__
        if is_ours and not _openpto_finder.is_probe():
            raise ModuleNotFoundError(_lacking(name), name=name)
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """Asks for an ordinary module."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        transfer.install()


def populate(module: ModuleType) -> None:
    """Fill in the empty module that the import system has made."""
    _require_device()
    {"torch_npu": _populate_torch_npu, "torchair": torchair.populate}[module.__name__](module)
    module.__doc__ = __doc__
    _explain_missing_names(module, module.__name__)
    if _Submodules not in sys.meta_path:
        sys.meta_path.append(_Submodules)


def _populate_torch_npu(torch_npu: ModuleType) -> None:
    contrib = ModuleType("torch_npu.contrib")
    contrib.__path__ = []
    for module, name in (contrib, "contrib"), (profiler, "profiler"):
        _explain_missing_names(module, f"torch_npu.{name}")
    submodules = {"npu": vars(torch)["npu"], "profiler": profiler, "contrib": contrib}
    version = f"{torch.__version__.partition('+')[0]}+openpto"
    vars(torch_npu).update(OPERATORS | MARKERS | submodules, Format=formats.Format, __version__=version)
    sys.modules.update(
        {f"torch_npu.{name}": module for name, module in submodules.items()} | _submodules("torch_npu.npu")
    )


def _require_device() -> None:
    """Registers the device even beside a GPU, since this import, unlike `import pypto`, asks for it by name."""
    if backend.is_registered() or redirect.is_active():
        return
    if not backend.can_register():
        raise ImportError("torch_npu needs torch's PrivateUse1 device, and another backend has it", name="torch_npu")
    if backend.gpu_is_available():
        warnings.warn(
            "importing torch_npu makes 'npu', which runs on the CPU, torch's accelerator; "
            "backward passes on the GPU may fail in this process. PYPTO_NPU=cuda puts 'npu' on a CUDA device",
            RuntimeWarning,
            stacklevel=4,
        )
    backend.register()
    complete_torch()
