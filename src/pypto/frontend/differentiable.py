"""`differentiable`, which makes a kernel whose calls autograd follows."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from pypto import checker
from pypto.error import type_error
from pypto.frontend.call_forms import tensors_first
from pypto.frontend.decorators import BoundKernel, JitKernel
from pypto.language.locations import with_short_tracebacks
from pypto.runtime.kernel import Operands
from pypto.tools.display import Report
from pypto.torch_bridge import autograd, backward


class DifferentiableKernel(JitKernel):
    """A kernel with a derived backward pass. A call that needs no gradient runs as a plain kernel's does."""

    is_differentiable = True

    @with_short_tracebacks
    def check(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> list[checker.Finding]:
        """Returns the faults of the call, and then those of its backward pass if any argument requires a gradient."""
        findings = super().check(*args, target=target, **kwargs)
        if any(each.kind is checker.Kind.RAISES for each in findings) or not (found := self._derived(args, kwargs)):
            return findings
        derived, operands = found
        known = {each.identity for each in findings}
        return findings + [each for each in derived.faults(operands) if each.identity not in known]

    @with_short_tracebacks
    def explain(self, /, *args: Any, show: str | Collection[str] = (), **kwargs: Any) -> str:
        """Explains the call, and then its backward program if any argument requires a gradient."""
        forward = super().explain(*args, show=show, **kwargs)
        if not (found := self._derived(args, kwargs)):
            return forward
        derived, operands = found
        return Report(f"{forward}\n{derived.kernel.explain(derived.disjoint, operands.device, operands.shapes, show)}")

    def _derived(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[backward.Backward, Operands] | None:
        """Returns the backward pass of a call, and the operands of the forward one, if it needs a backward pass."""
        variants, arguments = self._checked(*tensors_first(args, kwargs, self._names))
        arguments = variants.with_hidden((variant := variants.select(arguments)).trace, arguments)
        kernel, tensors = variant.kernel, arguments.tensors
        if not (tracked := [number for number, tensor in enumerate(tensors) if tensor.requires_grad]):
            return None
        derived = backward.backward_of(kernel, tracked, autograd.origins_of(kernel, tensors))
        return derived, variants.bind(kernel, variant.trace, arguments)


def differentiable(kernel: JitKernel) -> DifferentiableKernel:
    """Returns a kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
    if isinstance(kernel, BoundKernel):
        return BoundKernel(differentiable(kernel.kernel), kernel.instance)  # type: ignore[return-value]
    if not isinstance(kernel, JitKernel):
        type_error(f"differentiable takes a kernel, not {type(kernel).__name__}. Put it above @pypto.jit")
    return kernel.copied_as(DifferentiableKernel)
