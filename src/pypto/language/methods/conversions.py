"""Takes a tensor's elements out to Python. A known tensor gives what torch's would, and any other run-time numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from pypto.error import runtime_error
from pypto.ir.expr import as_exprs
from pypto.language import ops, recording
from pypto.language.scalars.positions import to_int
from pypto.language.tensor import known
from pypto.language.tensor.tensor import Tensor, evaluated
from pypto.language.torch_spellings.requirements import torch_shape

# The class's own methods, which refuse a tensor that has no values yet. `PROTOCOLS` takes their place.
_REFUSE_TRUTH, _REFUSE_ARRAY, _FORMAT = Tensor.__bool__, Tensor.__array__, Tensor.__format__


def item(self: Tensor) -> Any:
    """The only element, as a run-time scalar. That of a tensor made from constants is Python's own number."""
    if known.is_known(self) and all(size == 1 for size in torch_shape(self)):
        return known.value_of(self).item()
    return ops.elements.only_element(self)


def tolist(self: Tensor) -> Any:
    """The elements in nested lists, each as `item` gives it."""
    if known.is_known(self):
        return known.value_of(self).tolist()
    sizes = [to_int(each, "each extent of a tensor that becomes a list") for each in torch_shape(self)]
    for axis in range(len(sizes)) if all(sizes) else ():
        ops.indexing.require_whole(self, axis, "Read `t[i]` in `for i in pypto.loop(t.valid_shape[0])`")

    def nested(index: list[int]) -> Any:
        if len(index) < len(sizes):
            return [nested([*index, at]) for at in range(sizes[len(index)])]
        return ops.elements.element(self, as_exprs(index or [0]), is_detached=True)

    return nested([])


def _refuse(what: str) -> Callable[[Tensor], Any]:
    def refuse(_: Tensor) -> Any:
        raise TypeError(f"'Tensor' object cannot be interpreted as {what}")

    return refuse


def _array(tensor: Any, dtype: Any = None, copy: object = None) -> Any:
    array = tensor.__array__(dtype)
    array.flags.writeable = bool(copy)  # a write would not reach the kernel's tensor
    return array


def _if_known(convert: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if known.is_known(self):
            return convert(known.value_of(self), *args, **kwargs)
        return otherwise(self, *args, **kwargs)

    return method


def _truth(self: Tensor) -> bool:
    is_evaluated = recording.evaluator() and all(size == 1 for size in self.shape)
    return bool(self.item()) if is_evaluated else _REFUSE_TRUTH(self)


def _evaluated_array(self: Tensor, dtype: Any = None, copy: object = None) -> Any:
    return _REFUSE_ARRAY(self) if (elements := evaluated(self)) is None else _array(elements, dtype, copy)


def _formatted(self: Tensor, spec: str) -> str:
    elements = evaluated(self) if spec else None
    return format(elements.item(), spec) if elements is not None and elements.size == 1 else _FORMAT(self, spec)


def _is_on(kind: str) -> property:
    return property(lambda self: getattr(self.device, "type", None) == kind, doc=f"Whether the device is `{kind}`.")


def _moved_to(kind: str) -> Callable[..., Any]:
    def method(self: Tensor, *_: object, **__: object) -> Tensor:
        if not (known.is_known(self) or getattr(self.device, "type", None) == kind):
            runtime_error(f"`{kind}()` would move a tensor, and a kernel's tensors are all where it runs. Leave it out")
        return self

    method.__doc__ = f"This tensor itself. The kernel must run on `{kind}`."
    return method


_DEVICES = "cpu", "cuda", "npu"

# What torch's tensors say of their memory.
PLACEMENT = {
    **{kind: _moved_to(kind) for kind in _DEVICES},
    **{f"is_{kind}": _is_on(kind) for kind in (*_DEVICES, "meta", "mps", "xpu")},
    **dict.fromkeys(["is_nested", "is_sparse", "is_quantized", "is_mkldnn"], False),
    "layout": torch.strided,
}
PROTOCOLS = {
    "__bool__": _if_known(bool, _truth),
    "__array__": _if_known(_array, _evaluated_array),
    "__format__": _if_known(format, _formatted),
    "__int__": _if_known(int, _refuse("an integer")),
    "__index__": _if_known(operator.index, _refuse("an integer")),
    "__float__": _if_known(float, _refuse("a real number")),
}
