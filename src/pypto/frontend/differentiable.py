"""`differentiable`, which makes a kernel whose calls autograd follows."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

import torch

from pypto import forks
from pypto.backends import subnormals
from pypto.error import type_error
from pypto.frontend import autograd, gradients, launcher, recording, tracers
from pypto.frontend.call_forms import CallForm, tensors_first
from pypto.frontend.decorators import JitKernel
from pypto.frontend.parameters import Arguments
from pypto.frontend.traced_numbers import Origin
from pypto.frontend.variant_cache import Variant
from pypto.frontend.variants import Given, Variants
from pypto.ir.aliasing import disjoint
from pypto.language import grad_modes
from pypto.runtime import launches, routing


class DifferentiableVariants(Variants):
    def _trace(self, arguments: Arguments, changing: Sequence[Origin]) -> Variant:
        with grad_modes.followed():
            return super()._trace(arguments, changing)


class DifferentiableKernel(JitKernel):
    """A call that no gradient concerns is a plain kernel's."""

    _variants_class = DifferentiableVariants

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any], receiver: int | None = None) -> Any:
        """A warm launcher finds the variant, which is most of the cost of a small call."""
        warm = self._warm if receiver is None else self._warm_methods.get(receiver, launcher.refuse)
        if not (torch.is_grad_enabled() and (found := launcher.deferred(warm, args, kwargs))):
            return super()._call_slowly(args, kwargs, receiver)
        (launch, results), execution = found, cast(launcher.Execution, found[0].execute)
        kernel, returned = execution.kernel, autograd.as_tuple(results)
        first = len(launch.tensors) + len(kernel.signature.sizes)
        numbers = execution.arguments[first : first + len(kernel.program.scalars)]

        def run(_: Sequence[torch.Tensor]) -> Any:
            launches.submit(launch)
            return results

        tensors = launch.tensors[: len(launch.tensors) - len(returned)]
        return autograd.TrackedCall(kernel, tensors, run, numbers, execution.pattern).run()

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

        pattern = None if is_traced else variant.kernel.pattern(tensors)
        return autograd.TrackedCall(variant.kernel, tensors, launch, numbers, pattern).run()

    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """The backward program follows, if any argument requires a gradient."""
        with forks.importing:
            from pypto.tools.explanation import explain  # with LLVM, which is slow to load

        forward = super().explain(*args, show=show, **kwargs)
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        if not any(tensor.requires_grad for tensor in arguments.tensors):
            return forward
        kernel, tensors = variants.select(arguments).kernel, arguments.tensors
        origins = autograd.origins_of(kernel, tensors, kernel.pattern(tensors))
        program = autograd.backward_of(kernel, tensors, origins).kernel.program
        backend, extents = routing.choose(tensors[0].device).backend, kernel.signature.extents(arguments.shapes)
        return f"{forward}\n{explain(program, disjoint(len(program.parameters)), backend, extents, show)}"


def differentiable(kernel: JitKernel) -> DifferentiableKernel:
    """A kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
    if not isinstance(kernel, JitKernel):
        type_error(f"differentiable takes a kernel, not {type(kernel).__name__}. Put it above @pypto.jit")
    return kernel.copied_as(DifferentiableKernel)
