"""What a launch becomes under `torch.vmap`, `torch.func.functionalize` and torch's compilers: other launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from pypto.error import value_error
from pypto.runtime import torch_internals
from pypto.runtime.kernel import Kernel
from pypto.runtime.torch_tensors import LAZY_AND_WRITTEN, end_of, is_lazy, may_overlap
from pypto.torch_bridge import backward, gradients
from pypto.tracing.definitions import users_line

Tensors = Sequence[torch.Tensor]
Flags = Sequence[bool]
Launching = Callable[..., None]  # takes the tensors, which of them are outputs, and any further arguments
Transform = Callable[[Kernel, Tensors, Flags, Launching], None]


def _argument(kernel: Kernel, number: int) -> str:
    return f"the argument for `{kernel.program.parameters[number].name}` of `{kernel.program.name}`"


def _refuse(kernel: Kernel, number: int, fault: str) -> NoReturn:
    value_error(f"{_argument(kernel, number)} {fault}\n{users_line().render()}")


def vmap(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """Launches once for each sample, or a derived kernel once for all."""
    with torch_internals.below_vmap(tensors) as unwrapped:
        # A tensor that is passed twice stays one, which is the only overlap that a derivative follows.
        moved = {(id(x), axis): x.movedim(axis, 0) if axis else x for x, axis in unwrapped if axis is not None}
        batches = {number: moved[id(x), axis] for number, (x, axis) in enumerate(unwrapped) if axis is not None}
        if not batches:
            return launch(tensors, is_output)
        size = len(next(iter(batches.values())))
        outputs = [number for number, is_target in enumerate(is_output) if is_target]
        for number in outputs:
            if number not in batches or (size > 1 and batches[number].stride(0) == 0 and batches[number].numel()):
                remedy = "Make it from a mapped tensor, as `x.new_empty(shape)` does"
                _refuse(kernel, number, f"is written under vmap, and is one tensor for all samples. {remedy}")
        if backward.launch_batch(kernel, tensors, batches):
            return None
        written = {id(batches[number]): batches[number] for number in outputs}
        # In `backward`, each write to a slice would copy the gradient of the whole batch, and each read would too.
        is_stacked = size > 0 and _can_be_stacked([x for x, _ in unwrapped], is_output)
        rows = {id(x): x.unbind() if is_stacked else [x[n] for n in range(size)] for x in moved.values()}
        rows |= {key: [row.clone() for row in rows[key]] for key in written if is_stacked}
        for sample in range(size):
            launch([rows[id(batches[n])][sample] if n in batches else x for n, x in enumerate(tensors)], is_output)
        for key, batch in written.items() if is_stacked else ():
            batch.copy_(torch.stack(rows[key]))
    return None


def _can_be_stacked(tensors: Tensors, is_output: Flags) -> bool:
    """Whether autograd follows a launch, and it may as well write copies of its outputs."""
    outputs = [*itertools.compress(tensors, is_output)]
    if not gradients.are_tracked(tensors) or any(
        x.requires_grad and torch_internals.base_of(x).is_leaf for x in outputs
    ):
        return False
    pairs = ((x, output) for x in tensors for output in outputs if x is not output)
    return not any(torch_internals.share_storage(*map(torch_internals.unwrapped, pair)) for pair in pairs)


def keep_from_folding(outputs: Tensors) -> None:
    """Makes the readers of a launch's outputs depend on a write, in a graph that is captured in forward mode.

    `torch.func.linearize` runs ahead of time each node that depends on no tangent and no write. A launch gives no
    value to depend on.
    """
    if getattr(*torch_internals.DUAL_LEVEL) >= 0 and torch_internals.is_capturing():
        for output in outputs:
            output.copy_(output)


def functionalize(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """Launches on copies of the outputs, which become their new values. An input that overlaps one is copied too."""
    values = [torch_internals.value_of(tensor) for tensor in tensors]
    is_replaced = [
        flag and torch_internals.is_functional(tensor) for tensor, flag in zip(tensors, is_output, strict=True)
    ]
    with torch_internals.below_functionalize():
        for group in _sharing_with_outputs(tensors, is_replaced):
            if all(tensors[number] is tensors[group[0]] for number in group):
                copies = [values[group[0]].clone()] * len(group)
            elif torch_internals.views_are_kept() and len({values[number].dtype for number in group}) == 1:
                copies = _copied_together([values[number] for number in group])
            else:
                _refuse(kernel, group[0], "shares memory with another in a way that functionalize loses. Pass a clone")
            for number, copy in zip(group, copies, strict=True):
                values[number] = copy
        launch(values, is_output)
    for tensor, value in itertools.compress(zip(tensors, values, strict=True), is_replaced):
        torch_internals.set_value(tensor, value)


def _copied_together(views: Tensors) -> list[torch.Tensor]:
    """Returns copies of views of one storage, which overlap as those do."""
    first = min(view.storage_offset() for view in views)
    memory = views[0].new_empty(max(map(end_of, views)) - first)

    def copy_of(view: torch.Tensor) -> torch.Tensor:
        return memory.as_strided(view.shape, view.stride(), view.storage_offset() - first)

    for view in views:
        once = tuple(slice(None if stride else 1) for stride in view.stride())  # an expanded axis cannot be written
        copy_of(view)[once] = view[once]
    return [*map(copy_of, views)]


def by_value(kernel: Kernel, tensors: Tensors, is_output: Flags, launch: Launching) -> None:
    """Launches with one base tensor in the place of all the tensors that share written memory. `views_in` undoes this.

    Torch's compilers would copy an input that must see the writes, and may give each mention a memory of its own. So
    `kernel(x[:4], x[2:])` passes `x`, an empty tensor, and the dtype, offset, shape and strides of the two views.
    """
    passed, declared, names, places = list(tensors), list(is_output), list[str](), list[Any]()
    for group in _sharing_with_outputs(tensors, is_output):
        bases = [torch_internals.base_of(tensors[number]) for number in sorted(group, key=lambda n: not is_output[n])]
        base = max(bases, key=lambda each: each.numel() * each.element_size())
        inside = [number for number in group if _lies_in(base, tensors[number])]
        for number in group:
            if is_lazy(tensors[number]):
                _refuse(kernel, number, LAZY_AND_WRITTEN)
            if number not in inside and _is_entangled(number, group, tensors, is_output):
                _refuse(kernel, number, "shares memory with another in a way that torch.compile loses. Pass a clone")
        for number, x in ((n, tensors[n]) for n in inside if len(inside) > 1):
            passed[number], declared[number] = (base, True) if number == inside[0] else (base.new_empty(0), False)
            start = x.storage_offset() * x.element_size() - base.storage_offset() * base.element_size()
            names.append(str(x.dtype).removeprefix("torch."))
            places += [number, inside[0], start, x.dim(), *x.shape, *x.stride()]
    views = (" ".join(names), places) if names else ()
    launch([torch.ops.openpto.computed(x) if is_lazy(x) else x for x in passed], declared, *views)


def views_in(tensors: Tensors, is_output: Flags, dtypes: str, places: Sequence[int]) -> tuple[Tensors, Flags]:
    """Rebuilds the tensors that `by_value` was given. Equal views are one tensor again, and all count as outputs."""

    def view(holder: int, dtype: torch.dtype, start: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        base = tensors[holder]
        if (dtype, start, shape, strides) == (base.dtype, 0, base.shape, base.stride()):
            return base
        typed = base if dtype is base.dtype else base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        return typed.as_strided(shape, strides, (start + base.storage_offset() * base.element_size()) // dtype.itemsize)

    views, flags, numbers, made = list(tensors), list(is_output), iter(places), dict[Any, torch.Tensor]()
    for name in dtypes.split():
        number, holder, start, rank = itertools.islice(numbers, 4)
        shape, strides = tuple(itertools.islice(numbers, rank)), tuple(itertools.islice(numbers, rank))
        place = holder, getattr(torch, name), start, shape, strides
        views[number] = made[place] = made[place] if place in made else view(*place)
        flags[number] = True
    return views, flags


def _is_entangled(number: int, group: Sequence[int], tensors: Tensors, is_output: Flags) -> bool:
    """Whether a copy of this tensor would miss a write, or hide one. An output is copied with all of its base."""
    if not is_output[number]:
        return any(is_output[n] and may_overlap(tensors[number], tensors[n]) for n in group)
    own = torch_internals.base_of(tensors[number])
    others = (torch_internals.base_of(tensors[n]) if is_output[n] else tensors[n] for n in group if n != number)
    return any(each is not own and may_overlap(own, each) for each in others)


def _lies_in(base: torch.Tensor, tensor: torch.Tensor) -> bool:
    if torch_internals.base_of(tensor) is base:
        return True
    ours, theirs = tensor.element_size(), base.element_size()
    starts_inside = tensor.storage_offset() * ours >= base.storage_offset() * theirs
    return base.is_contiguous() and starts_inside and end_of(tensor) * ours <= end_of(base) * theirs


def _sharing_with_outputs(tensors: Tensors, is_output: Flags) -> list[tuple[int, ...]]:
    """Returns for each written storage the numbers of the tensors in it."""
    outputs = itertools.compress(tensors, is_output)
    return sorted(
        {tuple(n for n, x in enumerate(tensors) if torch_internals.share_storage(x, each)) for each in outputs}
    )
