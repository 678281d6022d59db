"""`torch_npu.contrib.transfer_to_npu`, whose import sends a program that was written for CUDA to `npu`."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from pypto.npu import api, hccl, redirect


def install() -> None:
    warnings.warn("transfer_to_npu: from now on `cuda` means `npu`, and `nccl` means `hccl`", stacklevel=2)
    vars(torch.jit)["script"] = lambda obj, *_, **__: obj
    if redirect.is_active():  # `npu` names a GPU already
        return
    members = {name: getattr(api, name) for name in api.__all__}  # CUDA's submodules call the patched classes
    vars(torch.cuda).update({name: x for name, x in members.items() if callable(x)}, CUDAGraph=api.NPUGraph)
    tensor: Any = torch.Tensor
    module: Any = torch.nn.Module
    tensor.cuda, tensor.is_cuda, module.cuda = tensor.npu, tensor.is_npu, module.npu
    redirect.Translation("cuda", "npu").__enter__()  # type: ignore[no-untyped-call]
    torch.serialization.register_package(15, lambda _: None, _restore)  # ahead of CUDA's, which has 20
    for owner in torch.autocast, torch.amp.GradScaler:
        _translate_arguments(owner, "__init__", "cuda", "npu")
    for name in "custom_fwd", "custom_bwd":
        _translate_arguments(torch.amp, name, "cuda", "npu")
    if dist.is_available():
        vars(dist)["is_nccl_available"] = hccl.is_hccl_available
        for name in "init_process_group", "new_group":
            _translate_arguments(dist, name, "nccl", "hccl")


def _restore(storage: Any, location: str) -> Any:
    on_npu = redirect.translated(location, "cuda", "npu")
    return None if on_npu == location else storage.to(device=torch.device(on_npu))


def _translate_arguments(owner: object, name: str, source: str, target: str) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        keywords = {key: redirect.translated(value, source, target) for key, value in kwargs.items()}
        return function(*(redirect.translated(value, source, target) for value in args), **keywords)

    setattr(owner, name, call)
