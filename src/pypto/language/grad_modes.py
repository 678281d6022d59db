"""`torch.no_grad()` and its like inside a differentiable kernel.

As in torch, what is computed there has no gradient, and what is updated in place there keeps the one that it had.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator

import torch

from pypto.error import GradientError
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.recording import emit

is_followed = contextvars.ContextVar("is_followed", default=False)
_stops_tangents = contextvars.ContextVar("stops_tangents", default=False)
_first_node = contextvars.ContextVar[int]("first_node")


def is_off() -> bool:
    if is_followed.get():
        _require_no_hidden_function()
    return is_followed.get() and not torch.is_grad_enabled()


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Traces in grad mode, whatever the caller's mode: one trace serves them all, so any other is the kernel's own."""
    with contextlib.ExitStack() as stack:
        stack.callback(is_followed.reset, is_followed.set(True))
        stack.callback(_first_node.reset, _first_node.set(_next_node()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())  # so that nothing but a Function makes a node
        yield
        _require_no_hidden_function()


_next_node = torch._C._autograd._get_sequence_nr  # counts the nodes of autograd that this thread has made


def _require_no_hidden_function() -> None:
    """Refuses a `Function.apply` from code that is not rewritten, such as a library's: its `backward` would be lost."""
    if _next_node() != _first_node.get():
        message = "code that is not rewritten has applied an autograd.Function, whose gradient a kernel would lose"
        raise GradientError(
            RuntimeError(f"{message}. Call `apply` or `checkpoint` from the kernel or a plain function")
        )


@contextlib.contextmanager
def off(stops: ir.Stops = None) -> Iterator[None]:
    """Turns grad mode off. By default tangents stop too, as in a Function's `forward`, and unlike under `no_grad`."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        stack.callback(_stops_tangents.reset, _stops_tangents.set(_stops_tangents.get() or not stops))
        yield


def stops() -> ir.Stops:
    """Returns what stops here, if grad mode is off."""
    return None if _stops_tangents.get() or torch.is_inference_mode_enabled() else "gradient"


def recorded(tile: Tile) -> Tile:
    """Returns a tile that has just been computed, with no gradient if grad mode is off."""
    return stopped(tile, stops()) if is_off() else tile


def stopped(tile: Tile, stops: ir.Stops) -> Tile:
    if (stop := tiles.detach(tile)) is not tile and isinstance(stop, ir.Bitcast):
        stop.stops = stops
    return stop


def with_gradient_of(source: Tile, value: Tile) -> Tile:
    """Returns `value`, with its gradient sent to `source`: a `where` that chooses one, and gives ties to the other."""
    always = tiles.fill(True, BOOL, value.shape, value.valid)
    stop = recorded(value) if is_off() else tiles.detach(value)
    operands = always, stop, tiles.expand(tiles.cast(source, value.dtype), value.shape, value.valid)
    return emit(ir.Elementwise(value.dtype, value.shape, value.valid, "where", operands, "second"))


def with_slopes(value: Tile, slopes: Iterable[tuple[Tile, Tile]]) -> Tile:
    """Returns `value`, whose derivative by each `x` of the pairs `(x, slope)` is that slope, element by element.

    A `mul` that gives ties to `x` leaves the slope to be differentiated where a backward program multiplies by it.
    """
    linear = tiles.fill(0.0, value.dtype, value.shape, value.valid)
    for x, slope in slopes:
        term = tiles.apply("mul", tiles.cast(slope, value.dtype), tiles.cast(x, value.dtype))
        assert isinstance(term, ir.Elementwise)
        term.ties = "second"
        linear = tiles.apply("add", linear, term)
    return with_gradient_of(linear, value)


def stored(value: Tile, mode: ir.StoreMode, load_old: Callable[[], Tile]) -> Tile:
    """Returns what to store in place of `value`. `load_old` gives the elements that it goes to."""
    if not (value.dtype.is_float and is_off()):
        return value
    if mode == "set":
        return with_gradient_of(load_old(), value)
    if mode != "add":
        raise GradientError(RuntimeError("under no_grad, a scatter can only set or add. Scatter into a detached clone"))
    return recorded(value)
