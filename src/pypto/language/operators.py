"""The Python operators of `Tensor`."""

# `self` is always a Tensor, which mypy has no other way to be told.
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pypto.error import type_error
from pypto.ir.dtype import INT8, INT32
from pypto.language import ops

if TYPE_CHECKING:
    from pypto.language.ops.operands import Operand, Scalar
    from pypto.language.tensor import Tensor


def _is_operand(value: object) -> bool:
    return isinstance(value, TensorOperators) or ops.operands.is_number(value)


class TensorOperators:
    """None changes a tensor: `t += u` binds the name to a new one."""

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    def __add__(self: Tensor, other: Operand) -> Tensor:
        return ops.add(self, other)

    def __radd__(self: Tensor, other: Scalar) -> Tensor:
        return ops.add(self, other)

    def __sub__(self: Tensor, other: Operand) -> Tensor:
        return ops.sub(self, other)

    def __rsub__(self: Tensor, other: Scalar) -> Tensor:
        return ops.neg(ops.sub(self, other))

    def __mul__(self: Tensor, other: Operand) -> Tensor:
        return ops.mul(self, other)

    def __rmul__(self: Tensor, other: Scalar) -> Tensor:
        return ops.mul(self, other)

    def __truediv__(self: Tensor, other: Operand) -> Tensor:
        return ops.div(self, other)

    def __rtruediv__(self: Tensor, other: Scalar) -> Tensor:
        return ops.binary.quotient(other, self)

    def __floordiv__(self: Tensor, other: Operand) -> Tensor:
        return ops.floor(ops.div(self, other))

    def __mod__(self: Tensor, other: Operand) -> Tensor:
        return ops.remainder(self, other)

    def __pow__(self: Tensor, other: Operand) -> Tensor:
        return ops.pow(self, other)

    def __matmul__(self: Tensor, other: Tensor) -> Tensor:
        dtype = ops.operands.ANY.of(other, "the right operand of @")
        if not dtype.is_float and dtype is not INT8:
            type_error(f"@ has no result dtype for {dtype.label}. Call pypto.matmul, which takes one")
        return ops.matmul(self, other, INT32 if dtype is INT8 else dtype)

    def __neg__(self: Tensor) -> Tensor:
        return ops.neg(self)

    def __pos__(self: Tensor) -> Tensor:
        return self

    def __lt__(self: Tensor, other: Operand) -> Tensor:
        return ops.lt(self, other)

    def __le__(self: Tensor, other: Operand) -> Tensor:
        return ops.le(self, other)

    def __gt__(self: Tensor, other: Operand) -> Tensor:
        return ops.gt(self, other)

    def __ge__(self: Tensor, other: Operand) -> Tensor:
        return ops.ge(self, other)

    # Anything at all may be tested for equality, as in `t == None`.
    def __eq__(self: Tensor, other: Any) -> Any:
        return ops.eq(self, other) if _is_operand(other) else NotImplemented

    def __ne__(self: Tensor, other: Any) -> Any:
        return ops.ne(self, other) if _is_operand(other) else NotImplemented
