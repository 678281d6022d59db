"""Every private or experimental interface of torch that the device rests on. A new torch breaks here first.

Those of `torch.distributed` are in `distributed_internals`.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils import _pytree

_C: Any = torch._C

Op: TypeAlias = "torch._ops.OpOverload[..., Any]"

CPU = torch.device("cpu")

# Operators take and give tensors inside lists, tuples and dicts.
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)


# Registration


def backend_slot_is_free() -> bool:
    return bool(_C._get_privateuse1_backend_name() == "privateuseone") and not hasattr(torch, "privateuseone")


def register_backend(name: str, module: ModuleType) -> None:
    """Make `name` a device type and `module` its `torch.<name>`, out of the way of programs that do not ask for it."""
    _require_capsule_layout()
    _keep_backward_on_the_calling_thread()
    _freeze_default_accelerator(name)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module)


class _SingleThreadedEngine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return self._engine.run_backward(*args, **kwargs)


def _keep_backward_on_the_calling_thread() -> None:
    # The engine starts a thread per device at its first backward, and from then on refuses to work in a forked
    # child. Letting that first one happen now, while there is no device, means that it never starts any.
    with torch.inference_mode(False), torch.enable_grad():
        torch.autograd.backward(-torch.zeros((), device=CPU, requires_grad=True))
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _SingleThreadedEngine(variable._execution_engine)


def _freeze_default_accelerator(name: str) -> None:
    # A registered backend becomes "the accelerator", which DataLoader, DataParallel, torch.distributed and user
    # code then pick unasked. Python keeps the answers it had; C++ does not, so `device=0` still means our device.
    accelerator, accelerator_or_cpu = _C._accelerator_getAccelerator(), _C._get_accelerator()
    _C._accelerator_getAccelerator = lambda: accelerator
    _C._get_accelerator = lambda check=False: accelerator_or_cpu

    find = torch._utils._get_available_device_type

    def find_another() -> str | None:
        found: str | None = find()  # type: ignore[no-untyped-call]
        return None if found == name else found

    for holder in ("torch._utils", "torch.nn.parallel.data_parallel"):
        vars(sys.modules[holder])["_get_available_device_type"] = find_another


def replace_generator_class(replacement: type) -> None:
    vars(torch)["Generator"] = replacement
    # TorchScript knows its built-ins by identity.
    torch.jit._builtins._register_builtin(replacement, "aten::Generator")


def add_operators(namespace: str, functions: Mapping[str, Any], explain: Callable[[str], str]) -> None:
    """Makes functions members of `torch.ops.<namespace>`. `explain` words the error for a name that it lacks."""

    class Namespace(torch._ops._OpNamespace):
        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                raise AttributeError(explain(f"torch.ops.{namespace}.{name}")) from None

    vars(operators := getattr(torch.ops, namespace)).update(functions)
    operators.__class__ = Namespace


# Another name for a device

# `Module.to` reads its arguments with `_parse_to`.
TAKE_A_DEVICE_BY_POSITION = (torch.device, torch.Tensor.to, _C._nn._parse_to)


def dispatch_key_of(device_type: str) -> str:
    return str(_C._dispatch_key_for_device(device_type))


# Two names for the same memory

_DL_CPU, _DL_EXT_DEV = 1, 12  # DLPack's device types. Torch reads the second as PrivateUse1

# DLPack refuses or alters the others (bits8, int4, ...), so they cross as integers of the same size.
_DLPACK_DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.complex128}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


# All of memory, as words. A call through ctypes would cost more than the rest of `relabelled`.
_WORDS = memoryview((ctypes.c_char * (sys.maxsize & ~7)).from_address(0)).cast("B").cast("Q")
_to_dlpack, _from_dlpack = _C._to_dlpack, _C._from_dlpack
_POINTER = object.__basicsize__  # a capsule's pointer follows the header of the object


def _require_capsule_layout() -> None:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of, capsule = prototype(("PyCapsule_GetPointer", ctypes.pythonapi)), _to_dlpack(torch.empty(1, device=CPU))
    if sys.byteorder != "little" or _WORDS[(id(capsule) + _POINTER) // 8] != pointer_of(capsule, b"dltensor"):
        raise RuntimeError("this Python lays out its capsules in an unknown way")


def relabelled(t: torch.Tensor, index: int | None) -> torch.Tensor:
    """`t`'s elements as a tensor on device `index`, or with None on the CPU. It keeps their memory alive."""
    if t.dtype not in _DLPACK_DTYPES:
        return relabelled(t.view(_INTEGER_OF_SIZE[t.element_size()]), index).view(t.dtype).detach()
    capsule = _to_dlpack(t)
    # The second word of a `DLTensor` has the device's type and index.
    _WORDS[_WORDS[(id(capsule) + _POINTER) // 8] // 8 + 1] = _DL_CPU if index is None else _DL_EXT_DEV | index << 32
    result: torch.Tensor = _from_dlpack(capsule)
    return _copy_lazy_bits(t, result) if t.is_conj() or t.is_neg() else result


def as_host(t: torch.Tensor) -> torch.Tensor:
    """`t`'s whole storage as a CPU tensor, which does not keep that memory alive and cannot grow."""
    storage = t.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    host = torch.empty(0, dtype=t.dtype, device=CPU).set_(alias, t.storage_offset(), t.shape, t.stride())
    return _copy_lazy_bits(t, host)


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether more than one tensor uses `storage`. Its Python object counts as a user too."""
    return bool(_C._storage_Use_Count(storage._cdata) > 2)


def _copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if source.is_conj():
        _C._set_conj(target, True)
    if source.is_neg():
        _C._set_neg(target, True)
    return target


# The dispatcher

# `require_true(tensor, message)` raises unless its one element is true. Unlike `if`, it can be compiled and captured.
require_true = torch._assert_async

_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_AUTOCAST_KEYS = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)


@functools.cache
def _library(namespace: str) -> Any:
    """Returns a namespace's library. Registrations last as long as their library, so it is cached."""
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def aten_operator(name: str) -> Op:
    """Returns the operator for a name such as `add.Tensor`, or `neg` for the default overload."""
    packet, _, overload = name.partition(".")
    op: Op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def register_kernel(op: Op, key: str, kernel: Callable[..., Any]) -> None:
    _library(op.namespace).impl(op, kernel, key)


def register_fallback(key: str, kernel: Callable[..., Any]) -> None:
    """Have `kernel(op, *args, **kwargs)` serve every operator that has none of its own for `key`."""
    _library("_").fallback(kernel, key)


class Parameter(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool


@functools.cache
def parameters(op: Op) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, str(a.type) == "Tensor", a.alias_info is not None and a.alias_info.is_write)
        for a in op._schema.arguments
    )


def is_view(op: Op) -> bool:
    """Whether `op` only gives memory another name or another shape."""
    return op.is_view or torch.Tag.inplace_view in op.tags


def is_in_place(op: Op) -> bool:
    return op._schema.name.endswith("_") and parameters(op)[0].is_written and len(op._schema.returns) <= 1


def has_result(op: Op) -> bool:
    return bool(op._schema.returns)


def depends_on_data(op: Op) -> bool:
    """Whether `op` gives a Python value, or a tensor whose shape its inputs' values decide."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def cpu_kernel(op: Op) -> Callable[..., Any]:
    """`op`'s CPU kernel, which takes tensors of any device if it only looks at their metadata."""
    return functools.partial(op._handle.redispatch_boxed, _CPU_KEYS)  # `op.redispatch`, without a frame of Python's


def composite_kernel(op: Op) -> Callable[..., Any]:
    """Torch's definition of `op` in terms of other operators, whatever has been registered over it."""
    return functools.partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def public_function(name: str) -> Callable[..., Any]:
    """The function for an ATen operator, which parses its arguments faster than the operator does."""
    function: Callable[..., Any] = getattr(_C._VariableFunctions, name, None) or getattr(_C._nn, name)
    return function


def register_unless_differentiated(op: Op, kernel: Callable[..., Any]) -> None:
    """Gives a composite operator a kernel. Torch's definition still serves gradients, fake tensors and modes."""
    composite, forward_ad = composite_kernel(op), torch.autograd.forward_ad
    plain = _C.DispatchKeySet(_C.DispatchKey.AutogradPrivateUse1).add(_C.DispatchKey.PrivateUse1).raw_repr()

    def for_autograd(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_plain = keys.raw_repr() == plain and not torch.is_grad_enabled() and forward_ad._current_level < 0
        return (kernel if is_plain else composite)(*args, **kwargs)

    _library(op.namespace).impl(op, for_autograd, "AutogradPrivateUse1", with_keyset=True)
    register_kernel(op, "PrivateUse1", kernel)


is_any_autocast_enabled = _C._is_any_autocast_enabled


def autocast_suspended() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)
    return guard
