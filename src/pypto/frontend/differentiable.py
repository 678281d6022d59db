"""`differentiable`, which makes a kernel whose calls autograd follows."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pypto.error import type_error
from pypto.frontend.call_forms import tensors_first
from pypto.frontend.decorators import BoundKernel, JitKernel
from pypto.torch_bridge import autograd, backward


class DifferentiableKernel(JitKernel):
    """A kernel with a derived backward pass. A call that needs no gradient runs as a plain kernel's does."""

    is_differentiable = True

    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """Explains the call, and then its backward program if any argument requires a gradient."""
        forward = super().explain(*args, show=show, **kwargs)
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        arguments = variants.with_hidden((variant := variants.select(arguments)).trace, arguments)
        if not any(tensor.requires_grad for tensor in arguments.tensors):
            return forward
        kernel, tensors = variant.kernel, arguments.tensors
        tracked = [number for number, tensor in enumerate(tensors) if tensor.requires_grad]
        derived = backward.backward_of(kernel, tracked, autograd.origins_of(kernel, tensors))
        return f"{forward}\n{derived.kernel.explain(derived.disjoint, tensors[0].device, arguments.shapes, show)}"


def differentiable(kernel: JitKernel) -> DifferentiableKernel:
    """Returns a kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
    if isinstance(kernel, BoundKernel):
        return BoundKernel(differentiable(kernel.kernel), kernel.instance)  # type: ignore[return-value]
    if not isinstance(kernel, JitKernel):
        type_error(f"differentiable takes a kernel, not {type(kernel).__name__}. Put it above @pypto.jit")
    return kernel.copied_as(DifferentiableKernel)
