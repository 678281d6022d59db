"""The kernel behind `pypto.jit(module)`. A trace follows this file as it does the program's own."""

from typing import Any

import torch


def forward(self: Any, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> object:
    return self(*args, **kwargs)
