"""`hccl`, the name under which Ascend programs ask `torch.distributed` for a backend. Gloo serves it."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist

from pypto.npu import devices, distributed_internals

NAME = "hccl"


def is_hccl_available() -> bool:
    return True


def get_hccl_comm_name(backend: object, rank: int, init_comm: bool = True) -> str:
    """The `group_name` of the backend's process group, which is the same on every rank and needs no set-up."""
    return distributed_internals.group_name_of(backend)


def register(*, with_npu: bool) -> None:
    """Make the name known, for `npu` tensors too if that device exists. Safe to call again."""
    if not (dist.is_available() and dist.is_gloo_available()):
        return
    is_ours = getattr(dist, "is_hccl_available", None) is is_hccl_available
    if NAME in dist.Backend.backend_list and not is_ours:
        return  # Intel Gaudi's backend has the same name
    # This makes it the default backend only of a device that has none, which is `npu`.
    distributed_internals.register_gloo_as(NAME, ["cpu", "cuda", "npu"] if with_npu else ["cpu", "cuda"])
    if not is_ours:
        distributed_internals.add_backend_method(get_hccl_comm_name)
        distributed_internals.complete_new_groups()
        init_process_group = _accepting_npu_device_id(dist.init_process_group)
        for module in (dist, dist.distributed_c10d):
            vars(module).update(is_hccl_available=is_hccl_available, init_process_group=init_process_group)


def _accepting_npu_device_id(init_process_group: Any) -> Any:
    """Wraps `init_process_group` to drop an `npu` device_id, which torch would refuse and Gloo does not need."""
    signature = inspect.signature(init_process_group)

    @functools.wraps(init_process_group)
    def init_unbound(*args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(*args, **kwargs).arguments
        device = arguments.get("device_id")
        if isinstance(device, torch.device) and device.type == "npu":
            devices.index_of(device)  # raises if there is no such device
            arguments.update(device_id=None, backend=arguments.get("backend") or NAME)
        elif NAME in str(arguments.get("backend")).lower():
            arguments.update(device_id=None)
        init_process_group(**arguments)

    return init_unbound
