"""`differentiable`, which makes a kernel whose calls autograd follows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch

from pypto import forks
from pypto.backends import subnormals
from pypto.error import type_error
from pypto.frontend import autograd, gradients, recording, tracers
from pypto.frontend.call_forms import CallForm, tensors_first
from pypto.frontend.decorators import JitKernel
from pypto.frontend.variants import Given
from pypto.ir.aliasing import disjoint
from pypto.runtime import routing


class DifferentiableKernel(JitKernel):
    """A call that no gradient concerns is a plain kernel's."""

    @subnormals.kept()
    def _check_and_launch(self, form: CallForm, args: tuple[Any, ...], kwargs: dict[str, Any], given: Given) -> Any:
        tensors, constants = args[: len(form)], args[len(form) :]
        if not gradients.are_tracked(tensors):
            return super()._check_and_launch(form, args, kwargs, given)
        if is_traced := tracers.are_watching(args):
            variants = self._variants_for(form)
            variant, constants, kwargs = recording.fixed_variant(self, variants, args, kwargs)
            numbers: Sequence[int] = ()
        else:
            variants, arguments = self._checked(form, args, kwargs)
            variant = variants.select(arguments)
            numbers = variant.trace.numbers.values(arguments) or ()

        def launch(tensors: Sequence[torch.Tensor]) -> Any:
            if is_traced and tracers.are_watching(tensors):
                return recording.record(self, form, variants, (*tensors, *constants), kwargs, is_fixed=True)
            return self.call_unwrapped(form, (*tensors, *constants), kwargs)

        return autograd.TrackedCall(variant.kernel, tensors, launch, numbers, is_traced).run()

    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """The backward program follows, if any argument requires a gradient."""
        with forks.importing:
            from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        forward = super().explain(*args, show=show, **kwargs)
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        if not any(tensor.requires_grad for tensor in arguments.tensors):
            return forward
        kernel, tensors = variants.select(arguments).kernel, arguments.tensors
        program = autograd.backward_of(kernel, tensors, autograd.origins_of(kernel, tensors, False)).kernel.program
        backend, extents = routing.choose(tensors[0].device).backend, kernel.signature.extents(arguments.shapes)
        return f"{forward}\n{explain(program, disjoint(len(program.parameters)), backend, extents, show)}"


def differentiable(kernel: JitKernel) -> DifferentiableKernel:
    """A kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
    if not isinstance(kernel, JitKernel):
        type_error(f"differentiable takes a kernel, not {type(kernel).__name__}. Put it above @pypto.jit")
    return kernel.copied_as(DifferentiableKernel)
