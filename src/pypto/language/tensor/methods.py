"""The methods of `Tensor`: `t.f(...)` is `pypto.f(t, ...)`."""

# `self` is always a Tensor, which mypy has no other way to be told.
# mypy: disable-error-code="misc"

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pypto.ir.dtype import DataType
from pypto.language import checks, ops, recording
from pypto.language.scalars.integers import is_quotient, is_scalar
from pypto.language.tensor.operators import Method, TensorOperators, with_exact_number

if TYPE_CHECKING:
    from pypto.language.ops.operands import Operand, Scalar
    from pypto.language.scalars.integers import SymInt
    from pypto.language.tensor.tensor import Tensor


def _moved(tensor: Tensor, value: Tensor) -> Tensor:
    tensor.move(value)
    return tensor


@functools.cache
def _with_index_checked(operation: Callable[..., Tensor], error: type[Exception]) -> Callable[..., Tensor]:
    """A function of PyPTO's as a method, which raises as torch's does for an index outside the tensor."""

    @functools.wraps(operation)
    def call(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = input.storage.shape
        axis = ops.operands.axis_of(dim, len(shape))
        message = f"an index of {operation.__name__} is out of range for axis {axis}, of size ", shape[axis]
        checks.require_in_range(ops.gathering.indices_of(index), 0, shape[axis], *message, error=error)
        return operation(input, dim, index, *args, **kwargs)

    return call


class TopK(list["Tensor"]):
    """The list that PyPTO gives, with the names that PyTorch has for its items."""

    __slots__ = ()

    @classmethod
    def _make(cls, items: Iterable[Tensor]) -> TopK:
        return cls(items)

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("values", "indices"):
            raise AttributeError(f"the result of topk has `values` and `indices`, but no {name!r}")
        recording.note_extension(f"`.{name}` of the result of topk", "Unpack the list, or index it")
        return self[name == "indices"]


class TensorMethods(TensorOperators):
    reshape = Method(lambda: ops.reshape)
    unsqueeze = Method(lambda: ops.unsqueeze)
    clone = Method(lambda: ops.clone)
    sign = Method(lambda: ops.sign)
    signbit = Method(lambda: ops.signbit)
    relu = Method(lambda: ops.relu)
    lrelu = Method(lambda: ops.lrelu)
    ceil = Method(lambda: ops.ceil)
    floor = Method(lambda: ops.floor)
    trunc = Method(lambda: ops.trunc)
    round = Method(lambda: ops.round)
    logical_not = Method(lambda: ops.logical_not)
    reciprocal = Method(lambda: ops.reciprocal)
    sqrt = Method(lambda: ops.sqrt)
    rsqrt = Method(lambda: ops.rsqrt)
    exp = Method(lambda: ops.exp)
    exp2 = Method(lambda: ops.exp2)
    expm1 = Method(lambda: ops.expm1)
    sigmoid = Method(lambda: ops.sigmoid)
    log = Method(lambda: ops.log)
    log2 = Method(lambda: ops.log2)
    log10 = Method(lambda: ops.log10)
    log1p = Method(lambda: ops.log1p)
    sin = Method(lambda: ops.sin)
    cos = Method(lambda: ops.cos)
    sinh = Method(lambda: ops.sinh)
    cosh = Method(lambda: ops.cosh)
    tanh = Method(lambda: ops.tanh)
    asinh = Method(lambda: ops.asinh)
    acosh = Method(lambda: ops.acosh)
    erfc = Method(lambda: ops.erfc)
    mul = Method(lambda: ops.mul)
    div = Method(lambda: ops.div)
    remainder = Method(lambda: with_exact_number(ops.remainder, divides=True))
    fmod = Method(lambda: with_exact_number(ops.fmod, divides=True))
    maximum = Method(lambda: with_exact_number(ops.maximum))
    hypot = Method(lambda: ops.hypot)
    gcd = Method(lambda: ops.gcd)
    greater = Method(lambda: with_exact_number(ops.greater))
    prelu = Method(lambda: ops.prelu)
    triu = Method(lambda: ops.triu)
    tril = Method(lambda: ops.tril)
    sum = Method(lambda: ops.sum)
    amax = Method(lambda: ops.amax)
    amin = Method(lambda: ops.amin)
    cumsum = Method(lambda: ops.cumsum)
    cumprod = Method(lambda: ops.cumprod)
    softmax = Method(lambda: ops.softmax)
    sort32 = Method(lambda: ops.sort32)
    mrgsort = Method(lambda: ops.mrgsort)
    transpose = Method(lambda: ops.transpose)
    expand_clone = Method(lambda: ops.expand_clone)
    fillpad = Method(lambda: ops.fillpad)
    gathermask = Method(lambda: ops.gathermask)
    gather = Method(lambda: _with_index_checked(ops.gather, RuntimeError))
    index_add = Method(lambda: _with_index_checked(ops.index_add, IndexError))
    index_add_ = Method(lambda: _with_index_checked(ops.index_add_, IndexError))
    scatter_update = Method(lambda: ops.scatter_update)
    axpy_ = Method(lambda: ops.axpy_)
    quant_mx = Method(lambda: ops.quant_mx)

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
        is_integer = is_scalar(y) and not is_quotient(y)  # a float promotes the tensor
        return ops.where(condition, self, ops.operands.as_stored(y, self.dtype) if is_integer else y)

    def scatter(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
        scatter = _with_index_checked(ops.scatter, RuntimeError)
        return scatter(self, dim, index, ops.operands.as_stored(src, self.dtype), reduce=reduce)

    def scatter_(self: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
        scatter = _with_index_checked(ops.scatter_, RuntimeError)
        return scatter(self, dim, index, ops.operands.as_stored(src, self.dtype), reduce=reduce)

    def triu_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.triu(self, diagonal))

    def tril_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
        return _moved(self, ops.tril(self, diagonal))

    def fill_(self: Tensor, other: Scalar) -> Tensor:
        return _moved(self, ops.full(self.shape, ops.operands.as_stored(other, self.dtype), self.dtype))

    def argmax(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmax(self, dim, keepdim)

    def argmin(self: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        return ops.argmin(self, dim, keepdim)

    def var(
        self: Tensor, dim: int | Sequence[int] | None = None, *, correction: float = 1, keepdim: bool = False
    ) -> Tensor:
        return ops.var(self, dim, correction, keepdim)

    def topk(self: Tensor, k: int, dim: int | None = None, largest: bool = True) -> list[Tensor]:
        return TopK(ops.topk(self, k, dim, largest))

    def permute(self: Tensor, perm: Sequence[int]) -> Tensor:
        return ops.permute(self, perm)

    def pad(self: Tensor, pad: Sequence[int], mode: str = "constant", value: Scalar = 0) -> Tensor:
        return ops.pad(self, pad, mode, ops.operands.as_stored(value, self.dtype))

    def matmul(self: Tensor, mat2: Tensor, out_dtype: DataType, **keywords: Any) -> Tensor:
        return ops.matmul(self, mat2, out_dtype, **keywords)
