"""Turns an operator call into a step that can run later: outputs are allocated now, and nothing is computed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from pypto.npu import devices, host_call, internals
from pypto.npu.internals import Op, map_tensors, tree_leaves, tree_map

Step = Callable[[], object]


class _Capturing(threading.local):
    steps: list[Step] | None = None  # while capturing


thread = _Capturing()

_META = torch.device("meta")


def refuse(what: str) -> None:
    """Raises if this thread is capturing."""
    if thread.steps is not None:
        raise _not_capturable(what)


def _not_capturable(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot be captured in an NPUGraph: tensors hold no results until `replay()`. "
        "Move it out of the capture"
    )


def run_or_defer(step: Callable[..., object], *args: Any) -> None:
    if thread.steps is None:
        step(*args)
    else:
        thread.steps.append(functools.partial(step, *_detached(args)))


def run_operator(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator. During a capture it only allocates the results, and defers the run."""
    if thread.steps is None or internals.is_view(op):
        return host_call.run(op, *args, **kwargs)
    fresh: list[torch.Tensor | None] = []
    if internals.is_in_place(op):
        result = args[0] if internals.has_result(op) else None
    else:
        result, fresh = _allocate_results(op, args, kwargs)
    thread.steps.append(functools.partial(_replay, op, _detached(args), _detached(kwargs), fresh))
    return result


def _replay(op: Op, args: Any, kwargs: Any, fresh: list[torch.Tensor | None]) -> None:
    result = host_call.run(op, *args, **kwargs)
    for target, value in zip(fresh, tree_leaves(result), strict=False):
        if target is not None and value is not None:
            internals.as_host(target).copy_(internals.as_host(value))


def _allocate_results(op: Op, args: Any, kwargs: Any) -> tuple[Any, list[torch.Tensor | None]]:
    """Returns `op`'s result, shaped by its meta kernel, and for each leaf of it the tensor to fill, if it is new."""
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # (meta, device), by the id of meta

    def to_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
            originals[id(meta)] = meta, value
            return meta
        return _META if isinstance(value, torch.device) else value

    try:
        meta_result = host_call.overload_for(op, args)(*tree_map(to_meta, args), **tree_map(to_meta, kwargs))
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) or internals.depends_on_data(op):
            raise _not_capturable(f"{op}, whose result needs the data to take shape,") from error
        raise
    for meta, t in originals.values():
        if meta.shape != t.shape:  # an `out` argument
            t.resize_(meta.shape)
    index = devices.index_of(next((t.device for _, t in originals.values()), kwargs.get("device")))
    fresh: list[torch.Tensor | None] = []

    def to_device(meta: Any) -> Any:
        if meta is None or id(meta) in originals:
            fresh.append(None)
            return None if meta is None else originals[id(meta)][1]
        if not isinstance(meta, torch.Tensor):
            raise _not_capturable(f"{op}, which gives a Python value,")
        t = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=torch.device("npu", index))
        fresh.append(_detached(t))
        return t

    return tree_map(to_device, meta_result), fresh


def _detached(value: Any) -> Any:
    """Detaches each tensor, so that a step keeps the memory and the layout that the tensor has now."""
    return map_tensors(torch.Tensor.detach, value)
