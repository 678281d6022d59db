"""The methods of `Tensor`: `t.f(...)` is `pypto.f(t, ...)`."""

# `self` is always a Tensor, which mypy has no other way to be told.
# mypy: disable-error-code="misc"

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir.dtype import E4M3, DataType
from pypto.language import ops
from pypto.language.enums import DequantScaleRoundingMode, PrecisionType
from pypto.language.operators import TensorOperators

if TYPE_CHECKING:
    from pypto.language.ops.operands import Operand, Scalar
    from pypto.language.scalar import SymInt
    from pypto.language.tensor import Tensor

INTRINSIC, HIGH_PRECISION = PrecisionType.INTRINSIC, PrecisionType.HIGH_PRECISION


def _moved(tensor: Tensor, value: Tensor) -> Tensor:
    tensor.move(value)
    return tensor


class TensorMethods(TensorOperators):
    def view(
        self: Tensor, shape: Sequence[SymInt], offsets: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None
    ) -> Tensor:
        return ops.view(self, shape, offsets, valid_shape=valid_shape)

    def assemble(self: Tensor, src: Tensor, offsets: Sequence[SymInt]) -> None:
        ops.assemble(src, offsets, self)

    def reshape(
        self: Tensor, shape: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None, inplace: bool = False
    ) -> Tensor:
        return ops.reshape(self, shape, valid_shape=valid_shape, inplace=inplace)

    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        return ops.unsqueeze(self, dim)

    def clone(self: Tensor) -> Tensor:
        return ops.clone(self)

    def sign(self: Tensor) -> Tensor:
        return ops.sign(self)

    def signbit(self: Tensor) -> Tensor:
        return ops.signbit(self)

    def relu(self: Tensor) -> Tensor:
        return ops.relu(self)

    def lrelu(self: Tensor, negative_slope: Scalar = 0.01) -> Tensor:
        return ops.lrelu(self, negative_slope)

    def ceil(self: Tensor) -> Tensor:
        return ops.ceil(self)

    def floor(self: Tensor) -> Tensor:
        return ops.floor(self)

    def trunc(self: Tensor) -> Tensor:
        return ops.trunc(self)

    def round(self: Tensor, decimals: int = 0) -> Tensor:
        return ops.round(self, decimals)

    def logical_not(self: Tensor) -> Tensor:
        return ops.logical_not(self)

    def reciprocal(self: Tensor, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
        return ops.reciprocal(self, precision_type)

    def sqrt(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.sqrt(self, precision_type)

    def rsqrt(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.rsqrt(self, precision_type)

    def exp(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.exp(self, precision_type)

    def exp2(self: Tensor) -> Tensor:
        return ops.exp2(self)

    def expm1(self: Tensor) -> Tensor:
        return ops.expm1(self)

    def sigmoid(self: Tensor) -> Tensor:
        return ops.sigmoid(self)

    def log(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.log(self, precision_type)

    def log2(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.log2(self, precision_type)

    def log10(self: Tensor, precision_type: PrecisionType = INTRINSIC) -> Tensor:
        return ops.log10(self, precision_type)

    def log1p(self: Tensor) -> Tensor:
        return ops.log1p(self)

    def sin(self: Tensor) -> Tensor:
        return ops.sin(self)

    def cos(self: Tensor) -> Tensor:
        return ops.cos(self)

    def sinh(self: Tensor) -> Tensor:
        return ops.sinh(self)

    def cosh(self: Tensor) -> Tensor:
        return ops.cosh(self)

    def tanh(self: Tensor) -> Tensor:
        return ops.tanh(self)

    def asinh(self: Tensor) -> Tensor:
        return ops.asinh(self)

    def acosh(self: Tensor) -> Tensor:
        return ops.acosh(self)

    def erfc(self: Tensor) -> Tensor:
        return ops.erfc(self)

    def add(self: Tensor, other: Operand) -> Tensor:
        return ops.add(self, other)

    def sub(self: Tensor, other: Operand) -> Tensor:
        return ops.sub(self, other)

    def mul(self: Tensor, other: Operand) -> Tensor:
        return ops.mul(self, other)

    def div(self: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
        return ops.div(self, other, precision_type)

    def remainder(self: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
        return ops.remainder(self, other, precision_type)

    def fmod(self: Tensor, other: Operand, precision_type: PrecisionType = HIGH_PRECISION) -> Tensor:
        return ops.fmod(self, other, precision_type)

    def maximum(self: Tensor, other: Operand) -> Tensor:
        return ops.maximum(self, other)

    def hypot(self: Tensor, other: Tensor) -> Tensor:
        return ops.hypot(self, other)

    def gcd(self: Tensor, other: Operand) -> Tensor:
        return ops.gcd(self, other)

    def greater(self: Tensor, other: Operand) -> Tensor:
        return ops.greater(self, other)

    def where(self: Tensor, condition: Tensor, y: Operand) -> Tensor:
        return ops.where(condition, self, y)

    def prelu(self: Tensor, weight: Tensor) -> Tensor:
        return ops.prelu(self, weight)

    def triu(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return ops.triu(self, diagonal)

    def tril(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return ops.tril(self, diagonal)

    def triu_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.triu(self, diagonal))

    def tril_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.tril(self, diagonal))

    def fill_(self: Tensor, other: Scalar) -> Tensor:
        return _moved(self, ops.full(self.shape, other, self.dtype))

    def sum(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.sum(self, dim, keepdim)

    def amax(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.amax(self, dim, keepdim)

    def amin(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.amin(self, dim, keepdim)

    def argmax(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmax(self, dim, keepdim)

    def argmin(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmin(self, dim, keepdim)

    def var(
        self: Tensor, dim: int | Sequence[int] | None = None, *, correction: float = 1, keepdim: bool = False
    ) -> Tensor:
        return ops.var(self, dim, correction, keepdim)

    def cumsum(self: Tensor, dim: int) -> Tensor:
        return ops.cumsum(self, dim)

    def cumprod(self: Tensor, dim: int) -> Tensor:
        return ops.cumprod(self, dim)

    def softmax(self: Tensor, dim: int) -> Tensor:
        return ops.softmax(self, dim)

    def topk(self: Tensor, k: int, dim: int | None = None, largest: bool = True) -> list[Tensor]:
        return ops.topk(self, k, dim, largest)

    def sort32(self: Tensor, index: int | None = None) -> Tensor:
        return ops.sort32(self, index)

    def mrgsort(self: Tensor, mergesize: int) -> Tensor:
        return ops.mrgsort(self, mergesize)

    def transpose(self: Tensor, dim0: int, dim1: int) -> Tensor:
        return ops.transpose(self, dim0, dim1)

    def permute(self: Tensor, perm: Sequence[int]) -> Tensor:
        return ops.permute(self, perm)

    def expand_clone(self: Tensor, shape: Sequence[int], *, valid_shape: Sequence[SymInt] | None = None) -> Tensor:
        return ops.expand_clone(self, shape, valid_shape=valid_shape)

    def pad(self: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
        return ops.pad(self, pad, mode, value)

    def fillpad(self: Tensor, mode: str = "constant", value: Scalar = 0) -> Tensor:
        return ops.fillpad(self, mode, value)

    def gathermask(self: Tensor, pattern_mode: int) -> Tensor:
        return ops.gathermask(self, pattern_mode)

    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        return ops.gather(self, dim, index)

    def scatter(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
        return ops.scatter(self, dim, index, src, reduce=reduce)

    def scatter_(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
        return ops.scatter_(self, dim, index, src, reduce=reduce)

    def index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
        return ops.index_add(self, dim, index, source, alpha=alpha)

    def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
        return ops.index_add_(self, dim, index, source, alpha=alpha)

    def scatter_update(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
        return ops.scatter_update(self, dim, index, src)

    def axpy_(self: Tensor, x: Tensor, alpha: Scalar = 1.0) -> Tensor:
        return ops.axpy_(self, x, alpha)

    def matmul(self: Tensor, mat2: Tensor, out_dtype: DataType, **keywords: Any) -> Tensor:
        return ops.matmul(self, mat2, out_dtype, **keywords)

    def quant_mx(
        self: Tensor,
        quant_dtype: DataType = E4M3,
        mode: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_DOWN,
        axis: int = -1,
        performance_mode: bool = True,
    ) -> Sequence[Tensor]:
        return ops.quant_mx(self, quant_dtype, mode, axis, performance_mode)
