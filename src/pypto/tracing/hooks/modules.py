"""A call of a torch module inside a kernel: its hooks and its `forward`, which are followed as any helper is."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from pypto.error import GradientError, runtime_error
from pypto.language import grad_modes
from pypto.language.recording import note_extension
from pypto.language.tensor.tensor import Tensor
from pypto.runtime import torch_internals
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.reach import names_in
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.hooks import accesses
from pypto.tracing.hooks.uses import call_from_kernel, reads_of


class CalledModules:
    """Whether a trace has called any."""

    any = False


def call(_: object, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Models `Module.__call__`."""
    trace = active()
    assert trace
    note_extension("module")
    trace.state(CalledModules).any = True
    if reads_of(trace).is_tracked(module):
        reads_of(trace).note(module, ("type", None), partial(type, module), type(module))
    if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
        runtime_error(f"this `{type(module).__name__}` is not initialised yet. Call it once outside the kernel")
    if grad_modes.is_followed.get() and (_hooks(trace, module, "backward") or _hooks(trace, module, "backward_pre")):
        message = f"a `{type(module).__name__}` has a backward hook, which a derived backward pass would not call"
        raise GradientError(RuntimeError(f"{message}. Remove it, or call that module outside the kernel"))
    for hook, takes_keywords in _hooks(trace, module, "forward_pre"):
        if takes_keywords:
            args, kwargs = _run_hook(hook, module, args, kwargs) or (args, kwargs)
        elif (changed := _run_hook(hook, module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = call_from_kernel(accesses.attribute(module, "forward"), *args, **kwargs)
    for hook, takes_keywords in _hooks(trace, module, "forward"):
        changed = _run_hook(hook, module, args, *[kwargs] * takes_keywords, result)
        result = result if changed is None else changed
    return result


def is_torch_code(method: types.MethodType) -> bool:
    """Whether a method is a module's, and names nothing of PyPTO. One that does may be written for Ascend."""
    if not (isinstance(method.__self__, torch.nn.Module) and isinstance(method.__func__, types.FunctionType)):
        return False
    function = inspect.unwrap(method.__func__)
    return isinstance(function, types.FunctionType) and not any(
        _is_ours(function.__globals__.get(name)) for name in names_in(function.__code__).globals
    )


def _is_ours(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] == "pypto"
    return str((value if isinstance(value, type | types.FunctionType) else type(value)).__module__).startswith("pypto.")


def with_torchs_meaning(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method, in which the tensors that it is given are torch's own: `ids // 2` is then an integer."""
    given = leaves([*args, *kwargs.values()])
    lent = [each.declared for each in given if isinstance(each, Tensor) and not each.declared.is_torchs]
    for each in lent:
        each.is_torchs = True
    try:
        return method(*args, **kwargs)
    finally:
        for each in lent:
            each.is_torchs = False


def _hooks(trace: Trace, module: torch.nn.Module, kind: str) -> list[tuple[Callable[..., Any], bool]]:
    """Returns the hooks of one kind in torch's order, each with whether it takes the call's keywords."""
    reads, found = reads_of(trace), []
    for scope, name in torch_internals.hook_tables(module, kind):
        if scope is not vars(module) or reads.is_tracked(module):
            reads.table(scope, name)
        found += [(hook, torch_internals.hook_takes_keywords(module, kind, n)) for n, hook in scope[name].items()]
    return found


def _run_hook(hook: Callable[..., Any], /, *args: Any) -> Any:
    """Calls a hook. It may keep tensors, which each call then stores. Any other effect would happen just once."""
    before = Checkpoint({"hook": hook})
    result = call_from_kernel(hook, *args)
    for change in before.mutations():
        if not any(isinstance(each, Tensor) for each in leaves(change.new)):
            runtime_error(
                f"a hook of `{type(args[0]).__name__}` changes `{change.text}`, and in a kernel it runs only while "
                "compiling. Let it keep tensors alone, remove it, or call that module outside the kernel"
            )
    return result
