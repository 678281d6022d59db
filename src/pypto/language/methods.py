"""The methods of `Tensor`: `t.f(...)` is `pypto.f(t, ...)`."""

# `self` is always a Tensor, which mypy has no other way to be told.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from pypto.ir.dtype import DataType
from pypto.language import ops
from pypto.language.operators import TensorOperators

if TYPE_CHECKING:
    from pypto.language.ops.operands import Operand, Scalar
    from pypto.language.scalar import SymInt
    from pypto.language.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")


class _Method(Generic[P, T]):
    """An operation as a method. It is looked up at each use, since the operations are loaded after `Tensor`."""

    def __init__(self, operation: Callable[[], Callable[Concatenate[Tensor, P], T]]) -> None:
        self._operation = operation

    def __get__(self, tensor: object, _: object = None) -> Callable[P, T]:
        function: Any = self._operation()
        return function if tensor is None else MethodType(function, tensor)


def _moved(tensor: Tensor, value: Tensor) -> Tensor:
    tensor.move(value)
    return tensor


class TensorMethods(TensorOperators):
    reshape = _Method(lambda: ops.reshape)
    unsqueeze = _Method(lambda: ops.unsqueeze)
    clone = _Method(lambda: ops.clone)
    sign = _Method(lambda: ops.sign)
    signbit = _Method(lambda: ops.signbit)
    relu = _Method(lambda: ops.relu)
    lrelu = _Method(lambda: ops.lrelu)
    ceil = _Method(lambda: ops.ceil)
    floor = _Method(lambda: ops.floor)
    trunc = _Method(lambda: ops.trunc)
    round = _Method(lambda: ops.round)
    logical_not = _Method(lambda: ops.logical_not)
    reciprocal = _Method(lambda: ops.reciprocal)
    sqrt = _Method(lambda: ops.sqrt)
    rsqrt = _Method(lambda: ops.rsqrt)
    exp = _Method(lambda: ops.exp)
    exp2 = _Method(lambda: ops.exp2)
    expm1 = _Method(lambda: ops.expm1)
    sigmoid = _Method(lambda: ops.sigmoid)
    log = _Method(lambda: ops.log)
    log2 = _Method(lambda: ops.log2)
    log10 = _Method(lambda: ops.log10)
    log1p = _Method(lambda: ops.log1p)
    sin = _Method(lambda: ops.sin)
    cos = _Method(lambda: ops.cos)
    sinh = _Method(lambda: ops.sinh)
    cosh = _Method(lambda: ops.cosh)
    tanh = _Method(lambda: ops.tanh)
    asinh = _Method(lambda: ops.asinh)
    acosh = _Method(lambda: ops.acosh)
    erfc = _Method(lambda: ops.erfc)
    mul = _Method(lambda: ops.mul)
    div = _Method(lambda: ops.div)
    remainder = _Method(lambda: ops.remainder)
    fmod = _Method(lambda: ops.fmod)
    maximum = _Method(lambda: ops.maximum)
    hypot = _Method(lambda: ops.hypot)
    gcd = _Method(lambda: ops.gcd)
    greater = _Method(lambda: ops.greater)
    prelu = _Method(lambda: ops.prelu)
    triu = _Method(lambda: ops.triu)
    tril = _Method(lambda: ops.tril)
    sum = _Method(lambda: ops.sum)
    amax = _Method(lambda: ops.amax)
    amin = _Method(lambda: ops.amin)
    cumsum = _Method(lambda: ops.cumsum)
    cumprod = _Method(lambda: ops.cumprod)
    softmax = _Method(lambda: ops.softmax)
    sort32 = _Method(lambda: ops.sort32)
    mrgsort = _Method(lambda: ops.mrgsort)
    transpose = _Method(lambda: ops.transpose)
    expand_clone = _Method(lambda: ops.expand_clone)
    fillpad = _Method(lambda: ops.fillpad)
    gathermask = _Method(lambda: ops.gathermask)
    gather = _Method(lambda: ops.gather)
    scatter = _Method(lambda: ops.scatter)
    scatter_ = _Method(lambda: ops.scatter_)
    index_add = _Method(lambda: ops.index_add)
    index_add_ = _Method(lambda: ops.index_add_)
    scatter_update = _Method(lambda: ops.scatter_update)
    axpy_ = _Method(lambda: ops.axpy_)
    quant_mx = _Method(lambda: ops.quant_mx)

    def view(
        self: Tensor, shape: Sequence[SymInt], offsets: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None
    ) -> Tensor:
        return ops.view(self, shape, offsets, valid_shape=valid_shape)

    def assemble(self: Tensor, src: Tensor, offsets: Sequence[SymInt]) -> None:
        ops.assemble(src, offsets, self)

    def add(self: Tensor, other: Operand) -> Tensor:
        return ops.add(self, other)

    def sub(self: Tensor, other: Operand) -> Tensor:
        return ops.sub(self, other)

    def where(self: Tensor, condition: Tensor, y: Operand) -> Tensor:
        return ops.where(condition, self, y)

    def triu_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.triu(self, diagonal))

    def tril_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.tril(self, diagonal))

    def fill_(self: Tensor, other: Scalar) -> Tensor:
        return _moved(self, ops.full(self.shape, other, self.dtype))

    def argmax(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmax(self, dim, keepdim)

    def argmin(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmin(self, dim, keepdim)

    def var(
        self: Tensor, dim: int | Sequence[int] | None = None, *, correction: float = 1, keepdim: bool = False
    ) -> Tensor:
        return ops.var(self, dim, correction, keepdim)

    def topk(self: Tensor, k: int, dim: int | None = None, largest: bool = True) -> list[Tensor]:
        return ops.topk(self, k, dim, largest)

    def permute(self: Tensor, perm: Sequence[int]) -> Tensor:
        return ops.permute(self, perm)

    def pad(self: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
        return ops.pad(self, pad, mode, value)

    def matmul(self: Tensor, mat2: Tensor, out_dtype: DataType, **keywords: Any) -> Tensor:
        return ops.matmul(self, mat2, out_dtype, **keywords)
