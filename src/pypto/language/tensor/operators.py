"""The Python operators of `Tensor`."""

# `self` is always a Tensor, which mypy has no other way to be told.
# mypy: disable-error-code="misc"

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from pypto.error import type_error
from pypto.ir.dtype import INT8, INT32
from pypto.language import ops
from pypto.language.scalars import floats

if TYPE_CHECKING:
    from pypto.language.ops.operands import Operand, Scalar
    from pypto.language.tensor.tensor import Tensor

P = ParamSpec("P")
T = TypeVar("T")


class Method(Generic[P, T]):
    """An operation as a method. It is looked up at each use, since the operations are loaded after `Tensor`."""

    def __init__(self, operation: Callable[[], Callable[Concatenate[Tensor, P], T]]) -> None:
        self._operation = operation

    def __get__(self, tensor: object, _: object = None) -> Callable[P, T]:
        function: Any = self._operation()
        return function if tensor is None else MethodType(function, tensor)


def _is_operand(value: object) -> bool:
    return isinstance(value, TensorOperators) or ops.operands.is_number(value)


@functools.cache
def with_exact_number(operation: Callable[..., Tensor], divides: bool = False) -> Callable[..., Tensor]:
    """A function of PyPTO's as an operator or a method, which never wraps or truncates a number beside integers.

    The type error for a float that they cannot hold leads to torch's spelling, which promotes them.
    """

    @functools.wraps(operation)
    def call(input: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        operands, dtype = ops.operands, input.dtype
        if dtype.is_int and operands.is_number(other):
            if operands.is_float(number := operands.scalar_operand(other)):
                given = other if isinstance(other, float) else number
                if floats.is_run_time(given) or not floats.holds(given, operands.held_by(dtype)):
                    type_error(f"{dtype.label} cannot hold this float. Convert the tensor with pypto.cast")
            else:
                operands.require_held(other, dtype)
        result = operation(input, other, *args, **kwargs)
        if divides and dtype.is_int:
            operands.require_divisor(input, other)
        return result

    return call


class TensorOperators:
    """PyPTO's own. `torch_spellings` adds the rest, with `+=` and its like."""

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    __add__ = __radd__ = Method(lambda: ops.add)
    __sub__ = Method(lambda: ops.sub)
    __mul__ = __rmul__ = Method(lambda: ops.mul)
    __truediv__ = Method(lambda: ops.div)
    __mod__ = Method(lambda: with_exact_number(ops.remainder, divides=True))
    __pow__ = Method(lambda: ops.pow)
    __neg__ = Method(lambda: ops.neg)
    __lt__ = Method(lambda: with_exact_number(ops.lt))
    __le__ = Method(lambda: with_exact_number(ops.le))
    __gt__ = Method(lambda: with_exact_number(ops.gt))
    __ge__ = Method(lambda: with_exact_number(ops.ge))

    def __rsub__(self: Tensor, other: Scalar) -> Tensor:
        return ops.neg(ops.sub(self, other))

    def __rtruediv__(self: Tensor, other: Scalar) -> Tensor:
        return ops.binary.quotient(other, self)

    def __floordiv__(self: Tensor, other: Operand) -> Tensor:
        return ops.floor(ops.div(self, other))

    def __matmul__(self: Tensor, other: Tensor) -> Tensor:
        dtype = ops.operands.ANY.of(other, "the right operand of @")
        if not dtype.is_float and dtype is not INT8:
            type_error(f"@ has no result dtype for {dtype.label}. Call pypto.matmul, which takes one")
        return ops.matmul(self, other, INT32 if dtype is INT8 else dtype)

    def __pos__(self: Tensor) -> Tensor:
        return self

    # Anything at all may be tested for equality, as in `t == None`.
    def __eq__(self: Tensor, other: Any) -> Any:
        return with_exact_number(ops.eq)(self, other) if _is_operand(other) else NotImplemented

    def __ne__(self: Tensor, other: Any) -> Any:
        return with_exact_number(ops.ne)(self, other) if _is_operand(other) else NotImplemented
