"""A short path for the operators that models call most, each of which only reads its tensors and returns a new one.

Without it torch would allocate the result, by one call into Python, and fill it through `host_call`, by another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pypto.npu import capture, internals, numerics
from pypto.npu.internals import is_any_autocast_enabled, relabelled
from pypto.npu.memory import adopt
from pypto.runtime.torch_internals import without_autocast

OPERATORS = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar maximum minimum where.self clamp
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
    eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar
    neg reciprocal sqrt rsqrt exp log sin cos erf tanh sigmoid relu silu gelu bitwise_not tril triu
    sum.dim_IntList mean.dim amax amin argmax cumsum _softmax _log_softmax
    mm bmm addmm cat clone gather index_select
"""


def _kernel(function: Callable[..., Any], otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a kernel that calls `function` on the host. `otherwise` captures, and words the errors of placement."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if capture.thread.steps is not None:
            return otherwise(*args, **kwargs)
        is_list, index = type(args[0]) is list, None  # as for `cat`
        hosts = [*args[0]] if is_list else [*args]
        for position, value in enumerate(hosts):
            if isinstance(value, Tensor) and ((here := value.get_device()) >= 0 or value.dim()):  # not a CPU scalar
                if index != here and index is not None:
                    return otherwise(*args, **kwargs)
                index, hosts[position] = here, relabelled(value, None)
        assert index is not None
        given = (hosts, *args[1:]) if is_list else hosts
        if not is_any_autocast_enabled():
            return adopt(function(*given, **kwargs), index)
        with without_autocast():  # the CPU's
            return adopt(function(*given, **kwargs), index)

    return kernel


def register() -> None:
    for name in OPERATORS.split():
        op = internals.aten_operator(name)
        function = numerics.HOST_KERNELS.get(op) or internals.public_function(name.partition(".")[0])
        internals.register_kernel(op, "PrivateUse1", _kernel(function, functools.partial(capture.run_operator, op)))

    # Torch knows of no fused attention for this device, and its definition takes a dozen operators.
    attention = torch.ops.aten.scaled_dot_product_attention.default
    in_parts = internals.composite_kernel(attention)
    fused = _kernel(numerics.HOST_KERNELS[attention], in_parts)

    def attend(*args: Any, **kwargs: Any) -> Any:
        has_dropout = len(args) > 4 and args[4] > 0  # which must draw from the device's generator
        return (in_parts if has_dropout else fused)(*args, **kwargs)

    internals.register_unless_differentiated(attention, attend)
