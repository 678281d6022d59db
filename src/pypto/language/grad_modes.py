"""`torch.no_grad()` and its like inside a differentiable kernel.

As in torch, what is computed there has no gradient, and what is updated in place there keeps the one that it had.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch

from pypto.error import GradientError
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.recorder import emit

is_followed = contextvars.ContextVar("is_followed", default=False)


def is_off() -> bool:
    """Whether this is under `no_grad`. Refuses an `autograd.Function` that the front end did not see called."""
    if not is_followed.get() or torch.is_grad_enabled():
        return False
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):  # only a Function turns that off
        message = "the gradient of an autograd.Function or a reentrant checkpoint would be lost here"
        raise GradientError(RuntimeError(f"{message}. Call it from the kernel or a plain function, not from a module"))
    return True


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """One trace serves calls in every mode. So it starts in grad mode, and any other is the kernel's own doing."""
    token = is_followed.set(True)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        is_followed.reset(token)


def recorded(tile: Tile) -> Tile:
    """A tile that has just been computed, as the mode leaves it."""
    return tiles.detach(tile) if is_off() else tile


def with_gradient_of(source: Tile, value: Tile) -> Tile:
    """`value`, whose gradient goes to `source` instead: a `where` that chooses one, and gives ties to the other."""
    always = tiles.fill(True, BOOL, value.shape, value.valid)
    operands = always, tiles.detach(value), tiles.expand(tiles.cast(source, value.dtype), value.shape, value.valid)
    return emit(ir.Elementwise(value.dtype, value.shape, value.valid, "where", operands, "second"))


def stored(value: Tile, mode: ir.StoreMode, load_old: Callable[[], Tile]) -> Tile:
    """What to store in place of `value`. `load_old` gives the elements that it goes to."""
    if not (value.dtype.is_float and is_off()):
        return value
    if mode == "set":
        return with_gradient_of(load_old(), value)
    if mode != "add":
        raise GradientError(RuntimeError("under no_grad, a scatter can only set or add. Scatter into a detached clone"))
    return tiles.detach(value)
