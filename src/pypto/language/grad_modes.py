"""`torch.no_grad()` and its like inside a differentiable kernel, where they stop the gradient of what is recorded."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import torch

is_followed = contextvars.ContextVar("is_followed", default=False)


def is_off() -> bool:
    return is_followed.get() and not torch.is_grad_enabled()


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """One trace serves calls in every mode. So it starts in grad mode, and any other is the kernel's own doing."""
    token = is_followed.set(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        is_followed.reset(token)
