"""A launch as a value, and the hook that lets a thread take its kernels' launches instead of running them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from pypto.ir.views import View

# What `torch.autograd.graph.increment_version` calls. A warm call cannot spare the time of that wrapper.
mark_written: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version


def view_of(tensor: torch.Tensor) -> View | None:
    return None if tensor.is_contiguous() else View(tuple(tensor.shape), tensor.stride(), tensor.element_size())


def span_of(tensor: torch.Tensor) -> int:
    """The bytes from its first to its last."""
    return view.span if (view := view_of(tensor)) else tensor.nbytes


class Operands(NamedTuple):
    """A tensor for each parameter of a program, the shape in which the program sees it, and its run-time numbers."""

    tensors: Sequence[torch.Tensor]
    shapes: Sequence[Sequence[int]]
    numbers: Sequence[int] = ()

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device if self.tensors else torch.device("cpu")


class Launch(NamedTuple):
    """A compiled kernel, bound to the memory of `tensors`. It can be run any number of times."""

    tensors: Sequence[torch.Tensor]
    written: Sequence[bool]
    execute: Callable[[], None]

    def run(self) -> None:
        mark_written(list(itertools.compress(self.tensors, self.written)))
        self.execute()


Hook = Callable[[Launch], None]


class _Hooked(threading.local):
    hook: Hook | None = None
    is_accounted = False


thread = _Hooked()


class Accounted:
    """Inside, kernels on this thread ignore autograd, which the caller has told of the launch."""

    def __enter__(self) -> None:
        self._outer, thread.is_accounted = thread.is_accounted, True

    def __exit__(self, *_: object) -> None:
        thread.is_accounted = self._outer


def submit(launch: Launch) -> None:
    (thread.hook or Launch.run)(launch)
