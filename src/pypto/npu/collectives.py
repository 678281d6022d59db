"""Collectives on device tensors, through the process group's CPU backend."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from pypto.npu import capture, host_call, internals
from pypto.npu.internals import Op

# Not `send` and `recv`: waiting inside `isend` or `irecv` could deadlock.
_COLLECTIVES = (
    *("allreduce_", "broadcast_", "reduce_", "gather_", "scatter_", "allgather_", "_allgather_base_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "alltoall_", "alltoall_base_"),
)


def _run_to_completion(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Wait, because the backend holds only aliases, and nothing later on the device would wait for it."""
    capture.refuse("a collective")
    result = host_call.run(op, *args, **kwargs)
    internals.wait_for_collective(result[-1] if isinstance(result, tuple) else result)
    return result


def register() -> None:
    if not torch.distributed.is_available():
        return
    with warnings.catch_warnings():
        # Torch's own kernels, replaced here, look for a backend made for the device.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _COLLECTIVES:
            op = getattr(torch.ops.c10d, name).default
            internals.register_kernel(op, "PrivateUse1", functools.partial(_run_to_completion, op))
