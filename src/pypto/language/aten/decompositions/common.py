"""What our decompositions may use besides torch's functions: checks, gradients of their own, and run-time loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.extents import shape_of
from pypto.ir.nodes import Tile
from pypto.language import checks, grad_modes, padding, recording, tiles
from pypto.language.aten.sizes import as_torchs
from pypto.language.aten.wrappers import Wrapper, for_kernel, for_torch
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor import tensor as ours
from pypto.language.tensor.storage import Memory
from pypto.language.torch_spellings import surrogates

Decomposition = Callable[..., Any]


def require(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Makes the call raise unless every element of `condition` is true."""
    checks.require(ours.rounded(for_kernel(condition)), error, message)


def with_gradient_of(source: Callable[[], Tensor], value: Tensor) -> Tensor:
    """Returns `value`, whose gradient goes to `source()`. That is computed only if gradients are followed."""
    if not (grad_modes.is_followed.get() and value.is_floating_point()):
        return value
    return Wrapper.of(surrogates.with_gradient_of(for_kernel(source()), for_kernel(value))).reshape(value.shape)


class _Home:
    """The memory in which a loop keeps a tensor like `model`, or with `rows`, one for each iteration."""

    def __init__(self, model: Tensor, *rows: Expr) -> None:
        recorder, tile = recording.current(), ours.rounded(for_kernel(model))
        self._shape = (*map(as_torchs, shape_of(rows)), *model.shape)
        self._memory = Memory.allocate("state", recorder, tile.dtype, (*rows, *as_exprs(tile.shape)), recorder.region)

    def load(self) -> Tensor:
        return Wrapper.of(ours.Tensor.of(padding.declared(self._memory.read()))).reshape(self._shape)

    def store(self, value: Tile, *row: Expr) -> None:
        self._memory.store((*row, *ir.axes(value.shape)), value)


def repeated(
    count: int | Tensor, step: Callable[..., Sequence[Tensor]], *state: Tensor, with_history: bool = False
) -> list[Tensor]:
    """Returns `state` after `state = step(i, *state)` for each `i` below `count`, in a loop that is not unrolled.

    `with_history` adds one more result: the first tensor of the state as each step left it, stacked.
    """
    trips = to_expr(for_kernel(count).item() if isinstance(count, Tensor) else for_kernel(count))
    homes, histories = [*map(_Home, state)], [_Home(state[0], trips)] if with_history else []

    def store(values: Sequence[Tensor]) -> Tile:
        found = [ours.rounded(for_kernel(each)) for each in values]
        for home, tile in zip(homes, found, strict=True):
            home.store(tile)
        return found[0]

    store(state)
    with recording.current().repeat(trips) as i:
        counter = for_torch(ours.Tensor.of(tiles.cast(tiles.position(i, (1,)), INT64))).reshape(())
        first = store(step(counter, *(home.load() for home in homes)))
        for history in histories:
            history.store(first, i)
    return [home.load() for home in (*homes, *histories)]


def computed_in(least: torch.dtype) -> Callable[[Decomposition], Decomposition]:
    """Returns a decorator for a function of floats, which then computes in at least this dtype and rounds once."""

    def decorate(compute: Decomposition) -> Decomposition:
        @functools.wraps(compute)
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = [each for each in args if isinstance(each, Tensor)]
            dtype = torch.result_type(*tensors[:2]) if tensors[1:] else tensors[0].dtype
            dtype = dtype if dtype.is_floating_point else torch.float32
            wide = torch.promote_types(dtype, least)
            result = compute(*(each.to(wide) if isinstance(each, Tensor) else each for each in args), **kwargs)
            return result.to(dtype)

        return call

    return decorate


def widened(x: Tensor) -> Tensor:
    """Returns a 16-bit float as FP32, and any other tensor as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def along(x: Tensor, dim: int, rank: int) -> Tensor:
    """Returns a vector with axes of extent 1 after it, so that it broadcasts along `dim` of a tensor of `rank` axes."""
    return x.reshape(x.shape[0], *[1] * (rank - 1 - dim % rank))
