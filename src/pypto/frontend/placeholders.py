"""The tensors without memory that torch traces programs with. All that we use of its private side for them is here."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

ORDERED = EffectType.ORDERED  # of operators that a graph keeps, and keeps in order


def is_placeholder(value: object) -> bool:
    return isinstance(value, FakeTensor | FunctionalTensor)


def are_traced(args: Sequence[object]) -> bool:
    """Whether torch is tracing a call. One that has no tensors shows that only in the tensors that it would make."""
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    return any(map(is_placeholder, tensors or [torch.empty(0, device="cpu")]))


def tracing_suspended() -> AbstractContextManager[object]:
    """Inside, torch operators are real again, and join no graph."""
    return _disable_current_modes()


def example_of(tensor: Any) -> Any:
    """An unwritten CPU tensor with the sizes that `tensor` has in the call being traced. No size is specialised."""
    if not isinstance(tensor, torch.Tensor):
        return tensor  # for the kernel to refuse
    return torch.empty([_size_now(size) for size in tensor.shape], dtype=tensor.dtype, device="cpu")


def _size_now(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    hint: int | None = size.node.hint
    return 1 if hint is None else hint  # a size that comes from data has none, and suits only a dynamic axis


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base
