"""What a launch becomes under `torch.vmap`, `torch.func.functionalize` and torch's compilers: other launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from pypto.error import value_error
from pypto.frontend import tracers
from pypto.frontend.definitions import users_line
from pypto.frontend.torch_tensors import LAZY_AND_WRITTEN, is_lazy
from pypto.language.recorder import warn
from pypto.runtime.kernel import Kernel

Tensors = Sequence[torch.Tensor]
Flags = Sequence[bool]
Launching = Callable[[Tensors, Flags], None]  # takes the tensors, and which of them are outputs
Transform = Callable[[Kernel, Tensors, Flags, Launching], None]


def _argument(kernel: Kernel, number: int) -> str:
    return f"the argument for `{kernel.program.parameters[number].name}` of `{kernel.program.name}`"


def _refuse(kernel: Kernel, number: int, fault: str) -> NoReturn:
    value_error(f"{_argument(kernel, number)} {fault}\n{users_line().render()}")


def vmap(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """A launch for each sample."""
    with tracers.below_vmap(tensors) as unwrapped:
        batches = {number: x.movedim(axis, 0) for number, (x, axis) in enumerate(unwrapped) if axis is not None}
        if not batches:
            return launch(tensors, is_output)
        size = len(next(iter(batches.values())))
        outputs = [number for number, is_target in enumerate(is_output) if is_target]
        for number in outputs:
            if number not in batches or (size > 1 and batches[number].stride(0) == 0 and batches[number].numel()):
                remedy = "Make it from a mapped tensor, as `x.new_empty(shape)` does"
                _refuse(kernel, number, f"is written under vmap, and is one tensor for all samples. {remedy}")
        for sample in range(size):
            launch([batches[n][sample] if n in batches else x for n, x in enumerate(tensors)], is_output)
    return None


def functionalize(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """A launch on copies of the outputs, which become their new values. What shares their memory shares the copies'."""
    values = [tracers.value_of(tensor) for tensor in tensors]
    is_replaced = [flag and tracers.is_functional(tensor) for tensor, flag in zip(tensors, is_output, strict=True)]
    with tracers.below_functionalize():
        for group in _sharing_with_outputs(tensors, is_replaced):
            if all(tensors[number] is tensors[group[0]] for number in group):
                copies = [values[group[0]].clone()] * len(group)
            elif tracers.views_are_kept() and len({values[number].dtype for number in group}) == 1:
                copies = _copied_together([values[number] for number in group])
            else:
                _refuse(kernel, group[0], "shares memory with another in a way that functionalize loses. Pass a clone")
            for number, copy in zip(group, copies, strict=True):
                values[number] = copy
        launch(values, is_output)
    for tensor, value in itertools.compress(zip(tensors, values, strict=True), is_replaced):
        tracers.set_value(tensor, value)


def _end(view: torch.Tensor) -> int:
    """One past its last element in its storage."""
    reach = sum((extent - 1) * stride for extent, stride in zip(view.shape, view.stride(), strict=True))
    return view.storage_offset() + (reach + 1 if view.numel() else 0)  # type: ignore[return-value]


def _copied_together(views: Tensors) -> list[torch.Tensor]:
    """Copies of views of one storage, which overlap as those do."""
    first = min(view.storage_offset() for view in views)
    memory = views[0].new_empty(max(map(_end, views)) - first)
    copies = [memory.as_strided(view.shape, view.stride(), view.storage_offset() - first) for view in views]
    for copy, view in zip(copies, views, strict=True):
        once = tuple(slice(None if stride else 1) for stride in view.stride())  # an expanded axis cannot be written
        copy[once] = view[once]
    return copies


def by_value(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """An input that shares an output's memory must see the writes, so it is declared an output too.

    Torch's compilers keep outputs in one memory only if they have one base, which `detach` does not preserve.
    """
    rebased, declared = list(tensors), list(is_output)
    for group in _sharing_with_outputs(tensors, is_output):
        outputs_first = [tracers.base_of(tensors[number]) for number in sorted(group, key=lambda n: not is_output[n])]
        base = max((each for each in outputs_first if each.dtype is outputs_first[0].dtype), key=torch.numel)
        for number in group:
            if (view := _as_view_of(base, tensors[number])) is not None:
                rebased[number], declared[number] = view, True
            elif tracers.graph_is_recorded():  # and so once, though torch runs the model twice
                message = "shares memory with another, and torch.compile will part them. Pass views of one dtype"
                warn(f"{_argument(kernel, number)} {message}, or a clone", users_line())
    for number, tensor in enumerate(rebased):
        if declared[number] and is_lazy(tensor):
            _refuse(kernel, number, LAZY_AND_WRITTEN)
    launch([torch.ops.openpto.computed(x) if is_lazy(x) else x for x in rebased], declared)


def _as_view_of(base: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor | None:
    if tracers.base_of(tensor) is base:
        return tensor
    start = tensor.storage_offset() - base.storage_offset()
    if not (base.is_contiguous() and base.dtype is tensor.dtype and start >= 0 and _end(tensor) <= _end(base)):
        return None
    with tracers.tracking_views():
        if not tensor.is_contiguous():
            return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return base.view(-1)[start : start + tensor.numel()].view(tensor.shape)


def _sharing_with_outputs(tensors: Tensors, is_output: Flags) -> list[tuple[int, ...]]:
    """For each storage that is written, the numbers of the tensors in it."""
    outputs = itertools.compress(tensors, is_output)
    return sorted({tuple(n for n, x in enumerate(tensors) if tracers.share_storage(x, each)) for each in outputs})
