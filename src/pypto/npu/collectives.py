"""Collectives, sends and receives on device tensors, run by the group's CPU backend on aliases of their memory."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pypto.npu import capture, distributed_internals, internals, streams
from pypto.npu.internals import Op, map_tensors, tree_leaves

c10d = torch.ops.c10d

_OWNER = "_pypto_owner"


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _host_alias(t: torch.Tensor) -> torch.Tensor:
    """Returns a CPU alias that keeps `t`'s memory alive: the backend may use it after the caller has dropped `t`."""
    host = internals.as_host(t)
    vars(host.untyped_storage())[_OWNER] = t.untyped_storage()
    return host


def _device_alias(t: torch.Tensor) -> torch.Tensor:
    """Undoes `_host_alias`. Any other tensor stays as it is."""
    owner = vars(t.untyped_storage()).get(_OWNER) if t.layout == torch.strided else None
    if owner is None:
        return t
    return torch.empty(0, dtype=t.dtype, device=owner.device).set_(owner, t.storage_offset(), t.shape, t.stride())


@functools.cache
def _patch_work_results() -> None:
    """Makes a `Work` give device tensors. That slows CPU collectives too, so it waits for the first on the device."""
    distributed_internals.map_work_results(functools.partial(map_tensors, _device_alias))


def _call_on_host(op: Op, *args: Any) -> Any:
    capture.refuse("a collective")
    if len(places := {str(t.device) for t in _tensors_in(args)}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {', '.join(sorted(places))}")
    _patch_work_results()
    result = op(*map_tensors(_host_alias, args))
    # An operator gives its work, perhaps after its outputs, which are its first argument.
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _start(op: Op, *args: Any) -> Any:
    result = _call_on_host(op, *args)
    named = {parameter.name: value for parameter, value in zip(internals.parameters(op), args, strict=False)}
    if named.get("async_op", True):  # otherwise the caller waits at once
        streams.add_collective(distributed_internals.work_of(result))
    return result


def _finish(op: Op, *args: Any) -> Any:
    result = _call_on_host(op, *args)
    distributed_internals.work_of(result).wait()
    return result


def _start_in_place(op: Op, tensors: list[torch.Tensor], *args: Any) -> Any:
    """Starts an in-place collective. Tensors with gaps are refused, since Gloo would write over those."""
    for t in tensors:
        if not t.permute(sorted(range(t.dim()), key=t.stride, reverse=True)).is_contiguous():
            raise ValueError(f"{op} needs a tensor without gaps or overlaps. Call `contiguous()` first")
    return _start(op, tensors, *args)


def _contiguous(call: Callable[..., Any], op: Op, outputs: Any, inputs: Any, *args: Any) -> Any:
    """Calls an operator for which Gloo assumes, without checking, that both sides are contiguous."""
    _require_contiguous(op, outputs)
    return call(op, outputs, map_tensors(torch.Tensor.contiguous, inputs), *args)


def _flattened(call: Callable[..., Any], op: Op, output: torch.Tensor, source: torch.Tensor, *args: Any) -> Any:
    """Calls an operator on flat tensors. Gloo takes the ranks' parts only concatenated, and programs stack them."""
    _require_contiguous(op, output)
    return output, call(op, output.view(-1), source.contiguous().view(-1), *args)[1]


def _require_contiguous(op: Op, outputs: Any) -> None:
    if not all(t.is_contiguous() for t in _tensors_in(outputs)):
        raise ValueError(f"{op} needs a contiguous output")


def _run_all_to_all(_: Op, outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any, *args: Any) -> Any:
    """Runs `all_to_all` through one flat tensor, since Gloo takes unequal parts no other way. This waits for it."""
    sizes_out, sizes_in = [t.numel() for t in outputs], [t.numel() for t in inputs]
    received, sent = outputs[0].new_empty(sum(sizes_out)), torch.cat([t.reshape(-1) for t in inputs])
    _finish(c10d.alltoall_base_.default, received, sent, group, sizes_out, sizes_in, *args)
    for output, part in zip(outputs, received.split_with_sizes(sizes_out), strict=True):
        output.copy_(part.view(output.shape))
    return outputs, distributed_internals.finished_work(map_tensors(_host_alias, outputs))


def register() -> None:
    if not torch.distributed.is_available():
        return
    kernels: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("send", "recv_", "recv_any_source_"), _call_on_host),
        **dict.fromkeys(("allgather_", "gather_", "barrier"), _start),
        **dict.fromkeys(("allreduce_coalesced_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"), _start),
        **dict.fromkeys(("allreduce_", "broadcast_", "reduce_"), _start_in_place),
        "_allgather_base_": functools.partial(_flattened, _start),
        **dict.fromkeys(("scatter_", "alltoall_base_"), functools.partial(_contiguous, _start)),
        "alltoall_": _run_all_to_all,
        # Gloo writes the output of these only in `wait`, and never reports them complete.
        **dict.fromkeys(
            ("reduce_scatter_", "reduce_scatter_tensor_coalesced_"), functools.partial(_contiguous, _finish)
        ),
        "_reduce_scatter_base_": functools.partial(_flattened, _finish),
    }
    with warnings.catch_warnings():
        # Torch's own kernels, replaced here, look for a backend made for the device.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            op = getattr(c10d, name).default
            internals.register_kernel(op, "PrivateUse1", functools.partial(kernel, op))
    distributed_internals.serve_from_cpu_backend("npu")
    distributed_internals.keep_parameter_usage_on_host()
