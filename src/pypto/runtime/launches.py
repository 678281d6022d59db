"""The one way in which a kernel is launched, by `jit`, the builder, saved programs and backward passes alike.

    operands = bind(kernel, tensors, shapes)  # allocates the results
    launch = prepare(kernel, operands)        # finds how the tensors lie in memory, and the executable for that
    launch.submit()                           # runs it, or hands it to this thread's hook

`frontend/warm_calls.py` takes one `Launch` as its model, and writes these steps out for the calls that are like it.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from pypto.backends.interface import Executable
from pypto.error import PyptoRtError
from pypto.ir.aliasing import AliasPattern
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.kernel import Kernel, Operands
from pypto.runtime.results import Shapes, as_returned
from pypto.runtime.torch_tensors import require_plain, with_lazy_computed


class FromGraph(NamedTuple):
    """What a torch graph gives a call besides its arguments. Such a call returns its results as they are."""

    results: Sequence[torch.Tensor] | None  # if it has allocated them
    hidden: Sequence[torch.Tensor] = ()
    key: Hashable = ()  # which says what those are


Given = FromGraph | None


class Launch(NamedTuple):
    """An executable, bound to the memory of `tensors`. It can be run any number of times."""

    kernel: Kernel
    executable: Executable
    pattern: AliasPattern
    tensors: Sequence[torch.Tensor]  # one for each parameter, results included
    arguments: Sequence[int]  # of the executable
    before: Sequence[Callable[[], None]] = ()  # further steps of each run
    after: Sequence[Callable[[], None]] = ()

    @property
    def returned(self) -> Any:
        """What the kernel's call returns."""
        return as_returned(self.tensors[len(self.tensors) - self.kernel.results.count :])

    def submit(self) -> Any:
        """Runs the launch, unless this thread's hook takes it. Returns what the call returns."""
        (thread.hook or Launch.run)(self)
        return self.returned

    def run(self) -> None:
        torch_internals.mark_written(list(itertools.compress(self.tensors, self.kernel.signature.written)))
        for step in self.before:
            step()
        self.kernel.run(self.executable, self.arguments)
        for step in self.after:
            step()


def bind(
    kernel: Kernel,
    arguments: Sequence[torch.Tensor],
    shapes: Shapes,
    device: torch.device,
    numbers: Sequence[int] = (),
    given: Sequence[torch.Tensor] | None = None,
) -> Operands:
    """Returns a call's operands: its arguments, with lazy ones computed, and then its results, unless `given`."""
    types, arguments = kernel.results, with_lazy_computed(arguments, kernel.signature)
    types.require_one_size_a_name(shapes)
    wanted = types.shapes(shapes)
    if given is not None and not types.describe(given, wanted):
        message = f"the results of `{kernel.program.name}` no longer have the types that torch captured it with"
        raise PyptoRtError(RuntimeError(f"{message}. Call torch.compiler.reset()"))
    results = given or types.allocate(wanted, device)
    pairs = zip(results, types.buffers, strict=True)
    extents = [dtypes.extents_of(require_plain(result, "a result"), buffer.dtype) for result, buffer in pairs]
    return Operands([*arguments, *results], [*shapes, *extents], device, numbers)


def prepare(
    kernel: Kernel, operands: Operands, is_simulated: bool = False, pattern: AliasPattern | None = None
) -> Launch:
    """Returns the launch for these operands, compiled now if need be. A caller that knows the `pattern` passes it."""
    pattern = pattern or kernel.pattern(operands.tensors)
    executable = kernel.executable_for(pattern, operands.device, is_simulated)
    return Launch(kernel, executable, pattern, operands.tensors, kernel.arguments(operands))


Hook = Callable[[Launch], None]


class _Launching(threading.local):
    hook: Hook | None = None
    ignores_autograd = False


thread = _Launching()


class Intercepted:
    """Sends this thread's launches to `hook`. Kernels ignore autograd meanwhile, since the caller answers for it."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def __enter__(self) -> None:
        self._outer = thread.hook, thread.ignores_autograd
        thread.hook, thread.ignores_autograd = self._hook, True

    def __exit__(self, *_: object) -> None:
        thread.hook, thread.ignores_autograd = self._outer
