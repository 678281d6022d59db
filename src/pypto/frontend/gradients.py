"""What a launch owes autograd. A plain kernel has no derivative, so no gradient may be lost at it in silence."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from pypto.error import GradientError, runtime_error
from pypto.frontend import tracers, warned
from pypto.frontend.definitions import users_line
from pypto.runtime.kernel import Kernel

_REMEDY = "derive its gradient with pypto.differentiable"
LOST = "lost gradient"  # the topic of the warning


def is_tracked(tensor: torch.Tensor) -> bool:
    has_derivative = (tensor.requires_grad and torch.is_grad_enabled()) or tracers.has_tangent(tensor)
    return has_derivative and not tracers.is_below_autograd()


def are_tracked(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(is_tracked, tensors))


@contextlib.contextmanager
def accounted(owner: object, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Brackets a launch of `kernel`, which is a variant of `owner`. `launcher` knows when this has nothing to do."""
    name, signature = kernel.program.name, kernel.signature
    named = list(zip((each.name for each in signature.pointers), tensors, strict=False))
    targets = [(parameter, x) for parameter, x in itertools.compress(named, signature.written) if is_tracked(x)]
    for parameter, tensor in targets:
        if tracers.has_tangent(tensor) or tracers.is_transformed():
            runtime_error(
                f"`{name}` would overwrite `{parameter}`, whose derivative is being taken. Write into a new tensor, "
                f"or {_REMEDY}\n{users_line().render()}"
            )
    if sources := [parameter for parameter, x in itertools.compress(named, signature.read) if is_tracked(x)]:
        message = f"`{name}` reads `{sources[0]}`, which requires a gradient, and none will flow through a kernel"
        message += f". Pass `.detach()` or use torch.no_grad() if none is wanted, or {_REMEDY}"
        warned.by(owner).once(message, users_line(), LOST)
        warned.by(kernel).add(LOST)  # where the launcher looks
    yield
    for parameter, tensor in targets:
        if not (base := tracers.base_of(tensor)).is_leaf:
            message = f"no gradient can flow through a tensor that `{name}` overwrote as `{parameter}`"
            message += f". Write into a new tensor, or {_REMEDY}\n{users_line().render()}"
            _Overwritten.apply(base, message)  # type: ignore[no-untyped-call]


class _Overwritten(torch.autograd.Function):
    """Ends a tensor's history, which describes values that it no longer has."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, message: str) -> torch.Tensor:
        ctx.message = message
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.ops.openpto.refuse_gradient(gradient, ctx.message), None


def dead_end(tensor: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
    """`tensor`, which depends on `sources` in a way that raises if it is differentiated."""
    result: torch.Tensor = _DeadEnd.apply(tensor, message, *sources)  # type: ignore[no-untyped-call]
    return result


class _DeadEnd(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise GradientError(RuntimeError(ctx.message))


def _refuse_gradient(_: torch.Tensor, message: str) -> torch.Tensor:
    raise GradientError(RuntimeError(message))


# An operator, because `torch.compile` traces a backward pass that may never be run.
_library = torch.library.Library("openpto", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("refuse_gradient(Tensor gradient, str message) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_library.impl("refuse_gradient", lambda gradient, _: torch.empty_like(gradient), "Meta")  # type: ignore[no-untyped-call]
