"""Torch's private interfaces, under plain names. Those of Dynamo are in `dynamo_internals.py` and `old_dynamo.py`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch._functorch import pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._guards import CompileContext
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad, profiler
from torch.fx._symbolic_trace import _maybe_revert_all_patches
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C

# Capture, transforms and modes

is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_transformed: Callable[[], bool] = _C._are_functorch_transforms_active
# `make_fx` and every other dispatch mode, `torch.jit.trace`, and `torch.func`. A warm call asks these itself.
MODE_TESTS: tuple[Callable[[], object], ...] = (_C._len_torch_dispatch_stack, is_jit_tracing, is_transformed)
# Capture before dispatch is slow to ask about, but always comes with a torch function mode.
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
# A module and an attribute of it, which a warm call reads directly.
IS_PROFILING: tuple[object, str] = profiler, "_is_profiler_enabled"
DUAL_LEVEL: tuple[object, str] = forward_ad, "_current_level"  # negative outside forward AD


def is_pre_dispatch() -> bool:
    key = _C.DispatchKey.PreDispatch
    return _C._dispatch_tls_is_dispatch_key_included(key) and not _C._dispatch_tls_is_dispatch_key_excluded(key)


def needs_dispatcher(args: Sequence[object]) -> bool:
    """Whether a call must go through torch's dispatcher, for torch to see it."""
    return any(is_on() for is_on in MODE_TESTS) or is_pre_dispatch() or any(map(is_placeholder, args))


def is_capturing() -> bool:
    proxy = _C._TorchDispatchModeKey.PROXY
    mode = _C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy)  # type: ignore[no-untyped-call]
    return bool(mode or is_jit_tracing())


def tensors_are_fake() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def graph_is_private() -> bool:
    """Whether the graph is one that `torch.compile` keeps to itself. The user may save any other."""
    return CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def may_be_mapped() -> bool:
    """Whether `torch.func` is at work, or may come to transform the graph that is being captured."""
    return is_transformed() or (is_capturing() and not graph_is_private())


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Suspends every mode and transform, so that torch's operators are real again, and join no graph."""
    with contextlib.ExitStack() as stack:
        if state := _C._get_tracing_state():
            _C._set_tracing_state(None)
            stack.callback(_C._set_tracing_state, state)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(_maybe_revert_all_patches())  # of `Module`, while `make_fx` is at work
        stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        yield


without_overrides: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction  # of modes and of subclasses
without_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast
is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
with_overrides: Callable[[], AbstractContextManager[None]] = _C._EnableTorchFunction


def has_autocast_rule(name: str, backend: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{backend}"))


def has_own_overrides(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class has a `__torch_function__` that is neither torch's own nor switched off."""
    override: Any = type(tensor).__torch_function__
    return getattr(override, "__func__", override) not in (_DEFAULT_OVERRIDE, _C._disabled_torch_function_impl)


_DEFAULT_OVERRIDE = vars(torch.Tensor)["__torch_function__"].__func__


def hidden_from_dynamo(function: F) -> F:
    """Keeps Dynamo from compiling the function and what it calls. `torch.compiler.disable` would load Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Modules

MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # in which `Module.__getattr__` looks, in its order
detect_causal_mask = torch.nn.modules.transformer._detect_is_causal_mask


def hook_tables(module: torch.nn.Module, kind: str) -> list[tuple[dict[str, Any], str]]:
    """Returns where torch keeps the hooks of a kind, such as "forward_pre": those for all modules, and this one's."""
    return [(vars(torch.nn.modules.module), f"_global_{kind}_hooks"), (vars(module), f"_{kind}_hooks")]


def hook_takes_keywords(module: torch.nn.Module, kind: str, number: int) -> bool:
    return any(number in scope.get(f"{name}_with_kwargs", ()) for scope, name in hook_tables(module, kind))


# Tensors without memory


def is_placeholder(value: object) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    is_wrapper = is_transformed() and _C._functorch.is_functorch_wrapped_tensor(value)
    return is_wrapper or isinstance(value, FakeTensor | FunctionalTensor)


def is_plain_fake(value: object) -> bool:
    """Whether a value is the placeholder of a tensor with memory of its own."""
    return isinstance(value, FakeTensor) and value.layout is torch.strided and not value.is_nested


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what `torch.func` has wrapped in a tensor. Under `vmap` that holds all the samples."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def example_of(tensor: Any) -> Any:
    """Returns an unwritten CPU tensor with the sizes that `tensor` has in the captured call. None is specialised."""
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.layout is not torch.strided:
        return tensor  # for the kernel to refuse
    # A size that comes from data has no hint, and suits only a dynamic axis.
    sizes = [1 if (hint := hint_of(size)) is None else hint for size in tensor.shape]
    return torch.empty(sizes, dtype=tensor.dtype, device="cpu")


def hint_of(number: Any) -> Any:
    """Returns the value that a symbol has in the captured call, or None. The graph is not specialised to it."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def specialised(number: Any) -> Any:
    """Returns a symbol's value, and has the graph serve that value only."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) or torch.compiler.is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # with sympy, which is slow to load

        return guard_scalar(number)
    return number


def may_vary(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and size.node.maybe_as_int() is None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that `tensor` is a view of, or `tensor` itself."""
    is_inferring = isinstance(tensor, FunctionalTensor) and torch.is_inference_mode_enabled()
    base: torch.Tensor | None = getattr(tensor, "_inference_mode_base" if is_inferring else "_base")
    return tensor if base is None else base


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number that a tensor shares with its views alone, while it lives."""
    with without_overrides():
        return int(tensor.untyped_storage()._cdata) if _C._has_storage(tensor) else id(tensor)


share_storage: Callable[[torch.Tensor, torch.Tensor], bool] = _C._is_alias_of


# How a tensor is stored, for `tensor_readers.py`


def impl_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


def storage_address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def dispatch_keys(tensor: torch.Tensor) -> int:
    return int(_C._dispatch_keys(tensor).raw_repr())


def lazily_negated(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()


def python_tensor_bytes() -> int:
    return int(_C.TensorBase.__basicsize__)


# Autograd

# What `torch.autograd.graph.increment_version` calls. A warm call cannot spare the time of that wrapper.
mark_written: Callable[[Iterable[torch.Tensor]], None] = _C._increment_version


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def function_of(node: object) -> type | None:
    """Returns the `torch.autograd.Function` that made a node of autograd's graph, if one did."""
    return getattr(node, "_forward_cls", None)


unpack_dual: Callable[..., Any] = forward_ad.unpack_dual


def has_tangent(tensor: torch.Tensor) -> bool:
    is_on = forward_ad._current_level >= 0 and not is_below_autograd()
    return is_on and unpack_dual(tensor).tangent is not None


def call_seeing_tangents(tensors: Iterable[object], function: Callable[..., T], *args: Any) -> T:
    """Calls `function`, with Python told of forward mode if a tensor has a tangent. A graph enters it only in C++."""
    is_hidden = forward_ad._current_level < 0 and any(
        isinstance(x, torch.Tensor) and x.is_floating_point() and unpack_dual(x, level=0).tangent is not None
        for x in tensors
    )
    if not is_hidden:
        return function(*args)
    forward_ad._current_level = 0
    try:
        return function(*args)
    finally:
        forward_ad._current_level = -1


# Turns forward mode on or off. Torch turns it off in a Function's `jvp`, even for the levels outside.
forward_mode: Callable[[bool], AbstractContextManager[None]] = forward_ad._set_fwd_grad_enabled


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Calls `function.apply` as an operator's own rule does: `torch.func` comes to that rule once for each level."""
    if not is_transformed():
        return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]
    with enable_single_level_autograd_function():
        return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def follow_base(tensor: torch.Tensor) -> None:
    """Lets a view take on its base's new history. One from `chunk`, or made under `no_grad`, would raise when used."""
    if tensor._is_view():
        _C._autograd._set_creation_meta(tensor, _C._autograd.CreationMeta.DEFAULT)


def is_taking_gradient() -> bool:
    """Whether this is inside `torch.func.grad` or `vjp`."""
    return any(each.key() == _C._functorch.TransformType.Grad for each in _C._functorch.get_interpreter_stack() or ())


# `is_grads_batched` has a `vmap` of its own, older than that of `torch.func`. The outermost has level 1.
is_batch_of_gradients: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def unbatched(gradients: torch.Tensor) -> torch.Tensor:
    """Returns a batch of gradients, with the samples along its first axis."""
    return torch._remove_batch_dim(gradients, 1, 1, 0)


def as_batch_of_gradients(tensor: torch.Tensor) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, 1)


# An operator's rules

below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowAutograd


def is_below_autograd() -> bool:
    """Whether this is inside an operator's implementation, after its own rule for autograd."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality))


def _without(key: object) -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(key))
    return guard


def keep_in_order(library: Any, name: str) -> None:
    """Has graphs keep the operator, and keep it in order with others like it."""
    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def replace_when_compiled(library: Any, name: str, rule: Callable[..., None]) -> None:
    """Has `torch.compile` and `run_decompositions` call `rule` for the operator, as they rid a graph of writes."""

    def replace(mode: FunctionalTensorMode, _: object, __: object, args: Any, kwargs: Any) -> None:
        with mode:
            rule(*args, **kwargs)

    torch.library.register_torch_dispatch(f"{library.ns}::{name}", FunctionalTensorMode, replace, lib=library)


def check_before_transforms(library: Any, name: str, check: Callable[..., None]) -> None:
    """Has the operator call `check` while its tensors are as the caller gave them, if `torch.func` is at work."""
    key = "FuncTorchDynamicLayerFrontMode"
    transformed = torch.library.get_kernel(f"{library.ns}::{name}", key)

    def rule(keys: Any, *args: Any) -> Any:
        check(*args)
        return transformed.call_boxed(keys, *args)

    library.impl(name, rule, key, with_keyset=True)


@contextlib.contextmanager
def below_vmap(tensors: Sequence[torch.Tensor]) -> Iterator[list[tuple[torch.Tensor, int | None]]]:
    """Yields what the innermost `vmap` has wrapped in each tensor, and the axis that it maps, if any."""
    level = pyfunctorch.retrieve_current_functorch_interpreter().level()
    unwrapped = [_C._functorch._unwrap_batched(tensor, level) for tensor in tensors]
    with _without(_C.DispatchKey.FuncTorchBatched):
        yield unwrapped


def below_functionalize() -> AbstractContextManager[None]:
    return _without(_C.DispatchKey.Functionalize)


is_functional: Callable[[torch.Tensor], bool] = torch._is_functional_tensor
# Whether what `functionalize` holds for a view is a view, which knows its offset, and no copy.
views_are_kept: Callable[[], bool] = _C._functionalization_reapply_views_tls


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns what `functionalize` now holds for a tensor."""
    if not is_functional(tensor):
        return tensor
    torch._functionalize_sync(tensor)
    return torch._from_functional_tensor(tensor)


def set_value(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Tells `functionalize` of a write."""
    torch._functionalize_replace(tensor, value)
    torch._functionalize_commit_update(tensor)
    torch._functionalize_sync(tensor)
