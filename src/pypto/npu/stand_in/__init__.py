"""What `import torch_npu` and `import torchair` give where the real packages are absent."""

from __future__ import annotations

import sys
import warnings
from types import ModuleType

import torch

from pypto.npu import backend, redirect
from pypto.npu.stand_in import formats, fused, hif8, profiler, quantization, torchair


def populate(module: ModuleType) -> None:
    """Fill in the empty module that the import system has made."""
    _require_device()
    {"torch_npu": _populate_torch_npu, "torchair": torchair.populate}[module.__name__](module)


def _populate_torch_npu(torch_npu: ModuleType) -> None:
    submodules = {"npu": vars(torch)["npu"], "profiler": profiler}
    for family in (formats, fused, quantization):
        vars(torch_npu).update({name: x for name, x in vars(family).items() if name.startswith(("npu_", "get_npu_"))})
    vars(torch_npu).update(submodules, Format=formats.Format, hifloat8=hif8.hifloat8, __doc__=__doc__)
    sys.modules.update({f"torch_npu.{name}": module for name, module in submodules.items()})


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
