"""The private interfaces of torch's dispatcher, under plain names. Torch's own errors come out of these calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from pypto.runtime.torch_internals import suspended

Operator: TypeAlias = Any  # one overload, such as `torch.ops.aten.add.Tensor`
Handler: TypeAlias = Callable[[Operator, Sequence[Any], Mapping[str, Any]], Any]

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
mapped: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map


class Hollow(torch.Tensor):
    """A CPU tensor that has a shape, strides and a dtype, and no memory."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def make(cls, shape: Sequence[Any], strides: Sequence[Any] | None, dtype: torch.dtype) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device="cpu")  # type: ignore[arg-type]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("this stands for a kernel's tensor, whose elements torch cannot read")


class Interceptor(TorchDispatchMode):
    """Sends every operator to `handle`, factories included. The mode is off while that runs."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would load Dynamo

    def __torch_dispatch__(self, op: Operator, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            return self._handle(op, args, kwargs or {})


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Turns off all but autocast ahead of an `Interceptor`, so that composite operators reach it whole."""
    views = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView))
    with suspended(), _C.DisableTorchFunction(), _C._AutoDispatchBelowAutograd(), views:
        yield


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls a function of torch's. This frame marks an error that comes from C++ as torch's."""
    return function(*args, **kwargs)


def name_of(op: Operator) -> str:
    """Returns "add" for `aten.add.Tensor`, and "prims.add" for an operator of another namespace."""
    return str(op.overloadpacket).removeprefix("aten.")


def overload_of(op: Operator) -> str:
    return str(op._overloadname)


def outputs_of(op: Operator) -> list[str]:
    """Returns the names of the `out` parameters."""
    return [each.name for each in op._schema.arguments if each.is_out]


def may_return_operand(op: Operator) -> bool:
    """Returns whether a result may share an operand's memory."""
    return any(each.alias_info for each in op._schema.returns)


def composite_of(op: Operator, is_symbolic: bool) -> Callable[..., Any] | None:
    """Returns torch's own kernel, if that only calls other operators. Autocast sees those, as it does in eager mode.

    Where the C++ cannot take symbolic sizes, torch has a version in Python for them.
    """
    name = op.name()
    if not (_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)):
        return None

    def composite(*args: Any, **kwargs: Any) -> Any:
        with torch.overrides.enable_reentrant_dispatch():
            return call(op.decompose, args, kwargs) if is_symbolic else call(op._op_dk, (_COMPOSITE, *args), kwargs)

    return composite


def decomposition_of(op: Operator) -> Callable[..., Any] | None:
    """Returns torch's definition of an operator in Python. Those end in `prims`, which name ATen operators again."""
    from torch._decomp import decomposition_table

    found: Callable[..., Any] | None = getattr(op, "impl_aten", None) or decomposition_table.get(op)
    return found
