"""A launch as a value, and the hook that lets a thread take its kernels' launches instead of running them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

# What `torch.autograd.graph.increment_version` calls. A warm call cannot spare the time of that wrapper.
mark_written: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version


class Operands(NamedTuple):
    """A tensor for each parameter of a program, and the shape in which the program sees it."""

    tensors: Sequence[torch.Tensor]
    shapes: Sequence[Sequence[int]]

    @property
    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors]

    @property
    def sizes(self) -> list[int]:
        return [tensor.nbytes for tensor in self.tensors]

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


thread = _Hooked()


def submit(launch: Launch) -> None:
    (thread.hook or Launch.run)(launch)
