"""The private interfaces of `torch.distributed` that `hccl` and the collectives rest on. See also `internals`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pypto.npu.internals import CPU

_C: Any = torch._C
_dist: Any = torch.distributed


# Backends and groups


def register_gloo_as(name: str, device_types: list[str]) -> None:
    """Have the backend `name` make one Gloo backend for all of `device_types`."""
    _dist.Backend.register_backend(name, _create_gloo, extended_api=True, devices=device_types)


def _create_gloo(group: Any, _backend_options: object) -> Any:
    gloo = _dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)
    gloo.options.group_name = group.group_id
    gloo.options.global_ranks_in_group = group.global_ranks_in_group
    return gloo


def add_backend_method(method: Callable[..., Any]) -> None:
    """Adds `method` to torch's own classes. A Python subclass would be forgotten once only C++ held the object."""
    # The second wraps every backend under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    for backend_class in (_dist.ProcessGroupGloo, _dist.distributed_c10d._ProcessGroupWrapper):
        setattr(backend_class, method.__name__, method)


def group_name_of(backend: Any) -> str:
    return str(getattr(backend, "wrapped_pg", backend).options.group_name)


def complete_new_groups() -> None:
    """Give a CPU backend and a default one to the groups that are made from a `device:backend` list."""
    c10d = _dist.distributed_c10d
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_and_complete(*args: Any, **kwargs: Any) -> Any:
        group, store = create(*args, **kwargs)
        if type(group) is _dist.ProcessGroup and ":" in _dist.get_backend(group):
            _complete(group, _dist.BackendConfig(_dist.get_backend(group)).get_device_backend_map())
        return group, store

    c10d._new_process_group_helper = create_and_complete


def _complete(group: Any, backends: dict[str, str]) -> None:
    kinds = _dist.ProcessGroup.BackendType
    if "cpu" not in backends and backends.get("npu") == "hccl":
        group._register_backend(CPU, kinds.CUSTOM, group._get_backend(torch.device("npu")))
    # Torch makes Gloo the default only while nobody has registered a backend, and otherwise sets none.
    if group.name() == "undefined" and "gloo" in backends.values():
        group._set_default_backend(kinds.GLOO)
    elif group.name() == "undefined" and "hccl" in backends.values():
        group._set_default_backend(kinds.CUSTOM)


def serve_from_cpu_backend(device_type: str) -> None:
    """Have a group that has no backend for `device_type` answer with its CPU one, which does the work anyway."""
    get_backend = _dist.ProcessGroup._get_backend

    def get_backend_or_cpu(self: Any, device: torch.device) -> Any:
        is_missing = device.type == device_type and all(each.type != device_type for each in self._device_types)
        return get_backend(self, CPU if is_missing else device)

    _dist.ProcessGroup._get_backend = get_backend_or_cpu


# Work


def work_of(result: Any) -> Any:
    """The `Work` that a `c10d` operator gave, alone or after its outputs."""
    return _dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def finished_work(result: Any) -> Any:
    """A `Work` that is complete and gives `result`, in the form that a `c10d` operator returns."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def map_work_results(convert: Callable[[Any], Any]) -> None:
    """Pass what a `Work` gives, directly or through its future, through `convert`."""
    result, get_future = _dist.Work.result, _dist.Work.get_future
    _dist.Work.result = lambda self: convert(result(self))
    _dist.Work.get_future = lambda self: get_future(self).then(lambda done: convert(done.value()))


# DistributedDataParallel


class _UsageMapOnHost(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Allocates the reducer's map of used parameters on the host. That is its only INT32 tensor."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_map = func is torch.ops.aten.empty.memory_format and kwargs.get("dtype") == torch.int32
        if is_map and kwargs.get("device", CPU).type == "npu":
            kwargs = {**kwargs, "device": CPU}
        return func(*args, **kwargs)


def keep_parameter_usage_on_host() -> None:
    """Keeps the reducer's map of used parameters on the host. Its copy to the device would need pinned memory."""

    def on_host(method: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            with _UsageMapOnHost():  # type: ignore[no-untyped-call]
                method(*args, **kwargs)

        return call

    for allocator in ("__init__", "_set_static_graph"):
        setattr(_dist.Reducer, allocator, on_host(getattr(_dist.Reducer, allocator)))
