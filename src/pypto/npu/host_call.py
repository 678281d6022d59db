"""Runs an operator for device tensors, by calling its CPU kernel on aliases of their memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pypto.npu import devices, internals, memory, numerics, rng
from pypto.npu.internals import CPU, Op

# Parameters that may be CPU tensors beside device tensors, as they may with CUDA.
_HOST_PARAMETERS = frozenset({"indices", "input_lengths", "target_lengths", "batch_sizes", "found_inf"})


def run(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    call = _Call(op)
    parameters = internals.parameters(op)
    host_args = [call.to_host(value, parameter) for value, parameter in zip(args, parameters, strict=False)]
    host_kwargs = {}
    for parameter in parameters[len(args) :]:
        if parameter.name in kwargs or parameter.name == "generator":
            host_kwargs[parameter.name] = call.to_host(kwargs.get(parameter.name), parameter)

    kernel = overload_for(op, args)
    return call.finish(numerics.HOST_KERNELS.get(kernel, kernel)(*host_args, **host_kwargs))


def overload_for(op: Op, args: Sequence[Any]) -> Any:
    """Returns `op`, or its overload packet if torch has unwrapped a tensor argument into a number."""
    given = zip(args, internals.parameters(op), strict=False)
    has_number = any(p.is_tensor and isinstance(value, int | float | complex) for value, p in given)
    return op.overloadpacket if has_number else op


class _Call:
    """The host aliases of one call. It forms no cycle, so that they are freed without the garbage collector."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._index: int | None = None
        self._aliases: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # (host, device), by the id of host
        self._hosts: dict[int, torch.Tensor] = {}  # by the id of the device tensor
        self._outputs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def to_host(self, value: Any, parameter: internals.Parameter) -> Any:
        """Returns an argument as the CPU kernel should see it."""
        if isinstance(value, torch.Tensor):
            return self._tensor_to_host(value, parameter)
        if isinstance(value, list | tuple):
            return [self.to_host(item, parameter) for item in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self._index = devices.index_of(value)
            return CPU
        if value is None and parameter.name == "generator":
            return rng.generator
        return value

    def _tensor_to_host(self, t: torch.Tensor, parameter: internals.Parameter) -> torch.Tensor:
        if t.is_cpu:
            if parameter.name in _HOST_PARAMETERS or (t.dim() == 0 and not parameter.is_written):
                return t
            raise self._misplaced(parameter, t, "npu")
        if self._index is None:
            self._index = t.get_device()
        elif self._index != t.get_device():
            raise self._misplaced(parameter, t, f"npu:{self._index}")

        # Kernels tell `x.add_(x)` from a harmful overlap by identity, so a tensor has one alias.
        host = self._hosts.get(id(t))
        if host is None:
            # An alias cannot grow, so an empty output is replaced by a tensor that can.
            grows = parameter.is_written and t.numel() == 0
            host = torch.empty(t.shape, dtype=t.dtype, device=CPU) if grows else internals.as_host(t)
            self._hosts[id(t)] = host
            self._aliases[id(host)] = host, t
        if parameter.is_written:
            self._outputs.append((host, t))
        return host

    def _misplaced(self, parameter: internals.Parameter, t: torch.Tensor, expected: str) -> RuntimeError:
        return RuntimeError(
            f"Expected all tensors to be on the same device, but '{parameter.name}' of {self._op} is on {t.device} "
            f"and others are on {expected}"
        )

    def finish(self, result: Any) -> Any:
        """Gives the device outputs the shapes that the kernel gave their aliases. Returns its result on the device."""
        for host, t in self._outputs:
            if host.untyped_storage().data_ptr() != t.untyped_storage().data_ptr() and host.numel() > 0:
                if t.untyped_storage().nbytes():  # an empty view, whose base must see the result
                    internals.as_host(t.resize_(host.shape)).copy_(host)
                else:
                    t.set_(memory.adopt(host, t.get_device()).untyped_storage(), 0, host.shape, host.stride())
            elif host.shape != t.shape or host.stride() != t.stride():
                t.set_(t.untyped_storage(), t.storage_offset(), host.shape, host.stride())
        return self._to_device(result)

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            items = [self._to_device(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if not isinstance(value, torch.Tensor):
            return value
        if alias := self._aliases.get(id(value)):
            return alias[1]
        storage = value.untyped_storage()
        if not storage.resizable():
            # A view of an alias must share the device tensor's storage, which keeps that memory alive.
            for _, t in self._aliases.values():
                if t.untyped_storage().data_ptr() == storage.data_ptr():
                    view = t.new_empty(0, dtype=value.dtype)
                    return view.set_(t.untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return memory.adopt(value, devices.index_of(self._index))
