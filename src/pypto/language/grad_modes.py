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
from pypto.language.recording import emit

is_followed = contextvars.ContextVar("is_followed", default=False)
_first_node = contextvars.ContextVar[int]("first_node")


def is_off() -> bool:
    if is_followed.get():
        _require_no_hidden_function()
    return is_followed.get() and not torch.is_grad_enabled()


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """One trace serves calls in every mode. So it starts in grad mode, and any other is the kernel's own doing."""
    with contextlib.ExitStack() as stack:
        stack.callback(is_followed.reset, is_followed.set(True))
        stack.callback(_first_node.reset, _first_node.set(_next_node()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())  # so that nothing but a Function makes a node
        yield
        _require_no_hidden_function()


_next_node = torch._C._autograd._get_sequence_nr  # counts the nodes of autograd that this thread has made


def _require_no_hidden_function() -> None:
    """Code that is not rewritten, such as a module's, calls `Function.apply` unseen, and its `backward` is lost."""
    if _next_node() != _first_node.get():
        message = "a module or a library has applied an autograd.Function, whose gradient a kernel would lose"
        raise GradientError(
            RuntimeError(f"{message}. Call `apply` or `checkpoint` from the kernel or a plain function")
        )


def off_if(is_detached: bool) -> contextlib.AbstractContextManager[object]:
    """For a write through a view. Through a detached one, it is as under `no_grad`."""
    return torch.no_grad() if is_detached else contextlib.nullcontext()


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
