"""What our decompositions may use besides torch's functions: checks, gradients of their own, and run-time loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import as_exprs
from pypto.language import checks, grad_modes, padding, recording, tiles
from pypto.language.aten.stand_ins import StandIn, for_kernel, for_torch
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
    return _like(value, surrogates.with_gradient_of(for_kernel(source()), for_kernel(value)))


def _like(model: Tensor, tensor: ours.Tensor) -> Tensor:
    return StandIn.of(tensor).reshape(model.shape)


def repeated(count: int | Tensor, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> list[Tensor]:
    """Returns `state` after `state = step(i, *state)` for each `i` below `count`, in a loop that is not unrolled."""
    recorder = recording.current()
    first = [ours.rounded(for_kernel(each)) for each in state]
    homes = [Memory.allocate("state", recorder, each.dtype, as_exprs(each.shape), recorder.region) for each in first]

    def load() -> list[Tensor]:
        return [
            _like(each, ours.Tensor.of(padding.declared(home.read()))) for each, home in zip(state, homes, strict=True)
        ]

    def store(values: Sequence[Tensor]) -> None:
        for home, tile in zip(homes, [ours.rounded(for_kernel(each)) for each in values], strict=True):
            home.store(ir.axes(tile.shape), tile)

    store(state)
    with recorder.repeat(to_expr(for_kernel(count).item() if isinstance(count, Tensor) else for_kernel(count))) as i:
        counter = for_torch(ours.Tensor.of(tiles.cast(tiles.position(i, (1,)), INT64)))
        store(step(counter.reshape(()), *load()))
    return load()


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
