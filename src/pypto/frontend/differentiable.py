"""`differentiable`, which makes a kernel whose calls autograd follows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from pypto import forks
from pypto.error import type_error
from pypto.frontend.call_forms import tensors_first
from pypto.frontend.decorators import JitKernel
from pypto.frontend.parameters import Arguments
from pypto.frontend.variant_cache import Variant
from pypto.frontend.variants import Variants
from pypto.ir.aliasing import disjoint
from pypto.language import grad_modes
from pypto.runtime import routing
from pypto.torch_bridge import autograd, backward
from pypto.tracing.guards.traced_numbers import Origin


class DifferentiableVariants(Variants):
    def _trace(self, arguments: Arguments, changing: Sequence[Origin]) -> Variant:
        with grad_modes.followed():
            return super()._trace(arguments, changing)


class DifferentiableKernel(JitKernel):
    """A call that no gradient concerns is a plain kernel's."""

    _variants_class, is_differentiable = DifferentiableVariants, True

    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """The backward program follows, if any argument requires a gradient."""
        with forks.importing:
            from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        forward = super().explain(*args, show=show, **kwargs)
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        if not any(tensor.requires_grad for tensor in arguments.tensors):
            return forward
        kernel, tensors = variants.select(arguments).kernel, arguments.tensors
        program = backward.backward_of(kernel, tensors, autograd.origins_of(kernel, tensors)).kernel.program
        backend, extents = routing.choose(tensors[0].device).backend, kernel.signature.extents(arguments.shapes)
        return f"{forward}\n{explain(program, disjoint(len(program.parameters)), backend, extents, show)}"


def differentiable(kernel: JitKernel) -> DifferentiableKernel:
    """A kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
    if not isinstance(kernel, JitKernel):
        type_error(f"differentiable takes a kernel, not {type(kernel).__name__}. Put it above @pypto.jit")
    return kernel.copied_as(DifferentiableKernel)
