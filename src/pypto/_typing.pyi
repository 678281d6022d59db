"""What type checkers see of `Tensor` and of a kernel. `tools/write_stubs.py` writes the other stubs.

Torch's functions take a kernel's tensors, so to a checker `Tensor` is a subclass of `torch.Tensor`. The two checkers
need different declarations to accept `Tensor[[DYNAMIC, STATIC], DT_FP32]`, which the type system cannot express.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, Protocol, TypeAlias, Unpack, overload, runtime_checkable

import torch
from typing_extensions import ParamSpec, TypeVar

from pypto._methods import TensorMethods
from pypto.frontend.decorators import JitKernel, JitOptions
from pypto.ir import dtype
from pypto.language import enums
from pypto.language.scalars.element import Element
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar

MYPY: Literal[False]  # mypy takes this name to be true

_P = ParamSpec("_P", default=...)
_R = TypeVar("_R", default=torch.Tensor, covariant=True)  # a result, which mypy leaves unsolved for a tensor
_D = TypeVar("_D", default=Any, covariant=True)
_S = TypeVar("_S", default=Any, covariant=True)
_T = TypeVar("_T", default=Any, covariant=True)
_K = TypeVar("_K", bound=JitKernel)

Dtype: TypeAlias = dtype.DataType | torch.dtype
Scalar: TypeAlias = float | Element | SymbolicScalar | SymbolicFloat
Operand: TypeAlias = torch.Tensor | Scalar
Extents: TypeAlias = Sequence[int | SymbolicScalar] | None

if MYPY:
    # mypy reads a subscript as types. A list can be the value of a ParamSpec, and a variable of type Any is a type.
    DtypeConstant: TypeAlias = Any
    ExtentConstant: TypeAlias = Any

    class Tensor(TensorMethods, Generic[_P, _D, _S, _T]): ...

    class Kernel(JitKernel, Generic[_P, _R]):
        def __call__(self, *args: Any, **kwargs: Any) -> _R: ...  # `_P` would refuse torch's tensors
        def __get__(self, instance: object, owner: type | None = None) -> Kernel[..., _R]: ...

else:
    DtypeConstant: TypeAlias = dtype.DataType
    ExtentConstant: TypeAlias = enums.StatusType

    # Torch's tensors satisfy this protocol, so `return F.silu(x)` and a kernel's call pass.
    @runtime_checkable
    class KernelTensor(TensorMethods, Protocol):
        def __class_getitem__(cls, items: object) -> Any: ...
        def is_floating_point(self) -> bool: ...

    def _callable_protocol(cls: object) -> type[KernelTensor]: ...  # the protocol's own name could not be called
    @_callable_protocol
    class Tensor: ...

    class Kernel(JitKernel, Generic[_P, _R]):
        @overload
        def __call__(self: Kernel[_P, torch.Tensor], *args: _P.args, **kwargs: _P.kwargs) -> torch.Tensor: ...
        @overload
        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...
        def __get__(self, instance: object, owner: type | None = None) -> Kernel[..., _R]: ...

class _Decorator(Protocol):
    def __call__(self, func: Callable[_P, torch.Tensor | _R]) -> Kernel[_P, _R]: ...

@overload
def jit(func: Callable[_P, torch.Tensor | _R], **options: Unpack[JitOptions]) -> Kernel[_P, _R]:
    """Makes a function, a torch module or a method of one a kernel, compiled at its first call."""

@overload
def jit(func: None = None, **options: Unpack[JitOptions]) -> _Decorator: ...
def differentiable(kernel: _K) -> _K:
    """Returns a kernel that takes the same arguments, and whose float outputs and results join autograd's graph."""
