"""The methods and operators that PyPTO defines, and the arguments for which it defines each."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pypto.error import type_error
from pypto.ir.dtype import BOOL, INT8, INT32
from pypto.language import checks, ops, recording
from pypto.language.methods import conversions, torch_indexing
from pypto.language.ops import operands
from pypto.language.ops.operands import ANY, FLOAT, INT, NUMBER, TRUTH, DtypeSet, Operand, Scalar, as_stored, is_number
from pypto.language.scalars import floats
from pypto.language.scalars.element import Element
from pypto.language.scalars.integers import SymInt, is_quotient, is_scalar
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.tensor import Tensor, zero_dim_of
from pypto.language.torch_spellings.arguments import AnyFunction
from pypto.language.torch_spellings.empties import has_empty_axis, is_empty

Test = Callable[..., bool]


class OwnMethod(NamedTuple):
    """A method as PyPTO has it. Calls that fit the operation's signature and pass `accepts` have this meaning."""

    operation: AnyFunction
    accepts: Test = lambda *_: True  # is given the value of every parameter, in order
    is_defined_on_empty: bool = False  # where torch's is not
    as_torchs: AnyFunction | None = None  # for a tensor that is torch's own, if no spelling has this name


def _of(kind: DtypeSet) -> Test:
    """Returns the test that all the tensors have one dtype, which is of `kind`."""

    def accepts(*arguments: object) -> bool:
        dtypes = {each.dtype for each in arguments if isinstance(each, Tensor)}
        return len(dtypes) == 1 and dtypes <= kind.dtypes

    return accepts


_floats, _numbers = _of(FLOAT), _of(NUMBER)


def _is_float_beside_integers(input: Tensor, other: Operand) -> bool:
    return not isinstance(other, Tensor) and input.dtype.is_int and operands.is_float(operands.scalar_operand(other))


def _needs_no_promotion(input: Tensor, other: Operand, *_: object) -> bool:
    return _numbers(input, other) and not _is_float_beside_integers(input, other)


def _compares_exactly(input: Tensor, other: Operand) -> bool:
    """Returns whether the dtype stays. Integers meet a float only if it is known to be one of their values."""
    if not _is_float_beside_integers(input, other):
        return _numbers(input, other)
    number = other if isinstance(other, float) else operands.scalar_operand(other)
    return not floats.is_run_time(number) and bool(floats.holds(number, operands.held_by(input.dtype)))


def _accepts_fmod(input: Tensor, other: Operand, *_: object) -> bool:
    if not (input.dtype.is_float and is_number(other)) or operands.is_run_time(other):
        return _needs_no_promotion(input, other)
    return bool(floats.holds(other.given if isinstance(other, Element) else other, lambda x: abs(x) < math.inf))


def _accepts_pow(base: Tensor, other: Operand, *_: object) -> bool:
    dtypes = {each.dtype for each in (base, other) if isinstance(each, Tensor)}
    return dtypes <= NUMBER.dtypes and (len(dtypes) == 1 or not dtypes <= INT.dtypes)


def _accepts_prelu(input: Tensor, weight: Tensor) -> bool:
    return _floats(input, weight) and bool(weight.shape == (input.shape[1:2] or [1]))


def _accepts_where(input: Tensor, condition: Tensor, other: Operand) -> bool:
    return condition.dtype is BOOL and (not isinstance(other, Tensor | Element) or other.dtype is input.dtype)


def _accepts_fill(input: Tensor, value: Operand) -> bool:
    is_tile = all(isinstance(extent, int) and extent > 0 for extent in input.shape)
    return is_tile and is_number(value) and (not isinstance(value, Element) or value.dtype is input.dtype)


def _accepts_var(input: Tensor, dim: object, correction: object, _: object) -> bool:
    return not isinstance(dim, bool) and is_number(correction) and not has_empty_axis(input.shape)


def _accepts_pad(input: Tensor, widths: Sequence[int], mode: str, value: Scalar) -> bool:
    crops = any(floats.holds(width, lambda x: x < 0) is True for width in widths if is_number(width))
    return mode == "constant" and not crops and (is_scalar(value) or not _is_float_beside_integers(input, value))


def _accepts_reshape(input: Tensor, shape: Sequence[SymInt], *_: object) -> bool:
    """Returns whether the old shape and the new have axes and elements, which PyPTO's tensors always do."""
    if not shape or has_empty_axis(input.shape):
        return False
    if not is_empty(input) or not all(isinstance(extent, int) for extent in shape):
        return True
    count, wanted = math.prod(input.shape), math.prod(shape)  # of a tile with an axis that stands for an empty one
    return bool(wanted and count % wanted == 0)


def _accepts_unsqueeze(input: Tensor, dim: object) -> bool:
    return not (zero_dim_of(input) is ZeroDim.IN_METHODS_TOO and isinstance(dim, int) and dim in (0, -1))


def _has_slices(input: Tensor, dim: object, *_: object) -> bool:
    """Returns whether the slices of `input` along `dim` have elements."""
    if not has_empty_axis(shape := tuple(input.shape)):
        return True
    return not has_empty_axis(operands.replaced(shape, operands.axis_of(dim, len(shape))))


def _with_number_checked(operation: Callable[..., Tensor], divides: bool = False) -> Callable[..., Tensor]:
    """Returns `operation`, made to raise for an int that integers cannot hold, and for a zero if it `divides`."""

    @functools.wraps(operation)
    def call(input: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
        if is_number(other):
            operands.require_held(other, input.dtype)
        result = operation(input, other, *args, **kwargs)
        if divides and input.dtype.is_int:
            operands.require_divisor(input, other)
        return result

    return call


def _with_index_checked(operation: Callable[..., Tensor], error: type[Exception]) -> Callable[..., Tensor]:
    """Returns `operation`, made to raise as torch's method does for an index outside the tensor."""

    @functools.wraps(operation)
    def call(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = input.storage.shape
        axis = operands.axis_of(dim, len(shape))
        message = f"an index of {operation.__name__} is out of range for axis {axis}, of size ", shape[axis]
        checks.require_in_range(ops.gathering.indices_of(index), 0, shape[axis], *message, error=error)
        return operation(input, dim, index, *args, **kwargs)

    return call


def _scattering(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    checked = _with_index_checked(operation, RuntimeError)

    @functools.wraps(operation)
    def call(input: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
        return checked(input, dim, index, as_stored(src, input.dtype), reduce=reduce)

    return call


class TopK(list[Tensor]):
    """The list that PyPTO gives, with the names that PyTorch has for its items."""

    __slots__ = ()

    @classmethod
    def _make(cls, items: Iterable[Tensor]) -> TopK:
        return cls(items)

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("values", "indices"):
            raise AttributeError(f"the result of topk has `values` and `indices`, but no {name!r}")
        recording.note_extension("topk_field", name)
        return self[name == "indices"]


# These methods have other parameters than their operations. One without a docstring takes its operation's.


def view(
    self: Tensor, shape: Sequence[SymInt], offsets: Sequence[SymInt], *, valid_shape: Sequence[SymInt] | None = None
) -> Tensor:
    return ops.view(self, shape, offsets, valid_shape=valid_shape)


def assemble(self: Tensor, src: Tensor, offsets: Sequence[SymInt]) -> None:
    """Writes the valid part of `src` into this tensor at `offsets`, clipped to this tensor."""
    ops.assemble(src, offsets, self)


def where(self: Tensor, condition: Tensor, y: Operand) -> Tensor:
    """This tensor where the BOOL `condition` holds, else `y`."""
    is_integer = is_scalar(y) and not is_quotient(y)  # a float promotes the tensor
    return ops.where(condition, self, as_stored(y, self.dtype) if is_integer else y)


def triu_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
    """`triu` in place."""
    self.move(ops.triu(self, diagonal))
    return self


def tril_(self: Tensor, diagonal: SymInt = 0) -> Tensor:
    """`tril` in place."""
    self.move(ops.tril(self, diagonal))
    return self


def fill_(self: Tensor, other: Scalar) -> Tensor:
    """Sets every element to `other`, and returns this tensor."""
    self.move(ops.full(self.shape, as_stored(other, self.dtype), self.dtype))
    return self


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
    return ops.pad(self, pad, mode, as_stored(value, self.dtype))


def subtracted_from(self: Tensor, other: Scalar) -> Tensor:
    """`other - self`, as `-(self - other)`."""
    return ops.neg(ops.sub(self, other))


def divided_into(self: Tensor, other: Scalar) -> Tensor:
    """`other / self`. Integers give FP32."""
    return ops.binary.quotient(other, self)


def floored_quotient(self: Tensor, other: Operand) -> Tensor:
    """`floor(self / other)`. Integers give FP32."""
    return ops.floor(ops.div(self, other))


def inferred_matmul(self: Tensor, other: Tensor) -> Tensor:
    """`matmul` in the operands' dtype, or in INT32 for INT8."""
    dtype = ANY.of(other, "the right operand of @")
    if not dtype.is_float and dtype is not INT8:
        type_error(f"@ has no result dtype for {dtype.label}. Call pypto.matmul, which takes one")
    return ops.matmul(self, other, INT32 if dtype is INT8 else dtype)


def positive(self: Tensor) -> Tensor:
    """This tensor itself."""
    return self


def length(self: Tensor) -> int:
    """The extent of the first axis."""
    return operator.index(ops.indexing.length(self))


def _operations(names: str, *rules: Any) -> dict[str, OwnMethod]:
    """Returns the entries for which `t.f(...)` is `pypto.f(t, ...)`."""
    return {name: OwnMethod(getattr(ops, name), *rules) for name in names.split()}


def _comparison(operation: Callable[..., Tensor]) -> OwnMethod:
    return OwnMethod(_with_number_checked(operation), _compares_exactly)


_remainder = OwnMethod(_with_number_checked(ops.remainder, divides=True), _needs_no_promotion)

OWN_METHODS: dict[str, OwnMethod] = {
    **_operations("clone transpose triu tril matmul lrelu sort32 mrgsort expand_clone fillpad gathermask"),
    **_operations("scatter_update axpy_ quant_mx"),
    **_operations("reciprocal sqrt rsqrt exp sigmoid log log2 log10 log1p erfc hypot cumprod softmax", _floats),
    **_operations("sin cos sinh cosh tanh asinh acosh", _floats),
    **_operations("sign signbit relu ceil floor trunc round exp2 expm1", _numbers),
    **_operations("amax amin", _numbers, True),
    **_operations("logical_not sum cumsum", _of(TRUTH)),
    **_operations("add sub mul div", _needs_no_promotion),
    **_operations("gcd", _of(INT)),
    **_operations("prelu", _accepts_prelu),
    **_operations("reshape", _accepts_reshape),
    **_operations("unsqueeze", _accepts_unsqueeze),
    **{each.__name__: OwnMethod(each) for each in (view, assemble, triu_, tril_, topk)},
    "remainder": _remainder,
    "fmod": OwnMethod(_with_number_checked(ops.fmod, divides=True), _accepts_fmod),
    "maximum": _comparison(ops.maximum),
    "greater": _comparison(ops.greater),
    "gather": OwnMethod(_with_index_checked(ops.gather, RuntimeError), _has_slices),
    "index_add": OwnMethod(_with_index_checked(ops.index_add, IndexError), _has_slices),
    "index_add_": OwnMethod(_with_index_checked(ops.index_add_, IndexError), _has_slices),
    "scatter": OwnMethod(_scattering(ops.scatter), _has_slices),
    "scatter_": OwnMethod(_scattering(ops.scatter_), _has_slices),
    "where": OwnMethod(where, _accepts_where),
    "fill_": OwnMethod(fill_, _accepts_fill),
    "argmax": OwnMethod(argmax, _numbers, is_defined_on_empty=True),
    "argmin": OwnMethod(argmin, _numbers, is_defined_on_empty=True),
    "var": OwnMethod(var, _accepts_var),
    "permute": OwnMethod(permute, lambda _, order: len(order) > 0),
    "pad": OwnMethod(pad, _accepts_pad),
    "item": OwnMethod(conversions.item),
    "tolist": OwnMethod(conversions.tolist),
    **dict.fromkeys(["__add__", "__radd__"], OwnMethod(ops.add, _needs_no_promotion)),
    **dict.fromkeys(["__mul__", "__rmul__"], OwnMethod(ops.mul, _needs_no_promotion)),
    "__sub__": OwnMethod(ops.sub, _needs_no_promotion),
    "__rsub__": OwnMethod(subtracted_from, _needs_no_promotion),
    "__truediv__": OwnMethod(ops.div, _needs_no_promotion),
    "__rtruediv__": OwnMethod(divided_into, _needs_no_promotion),
    "__floordiv__": OwnMethod(floored_quotient, _needs_no_promotion),
    "__mod__": _remainder,
    "__pow__": OwnMethod(ops.pow, _accepts_pow),
    "__matmul__": OwnMethod(
        inferred_matmul, lambda a, b: 2 <= a.dim == b.dim <= 4 and not (b.dtype.is_int and b.dtype is not INT8)
    ),
    "__neg__": OwnMethod(ops.neg),
    "__pos__": OwnMethod(positive),
    **{f"__{name}__": _comparison(getattr(ops, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "__getitem__": OwnMethod(ops.indexing.read, as_torchs=torch_indexing.read),
    "__setitem__": OwnMethod(torch_indexing.write_after_autocast, as_torchs=torch_indexing.write),
    "__iter__": OwnMethod(ops.indexing.rows, as_torchs=torch_indexing.rows),
    "__len__": OwnMethod(length, as_torchs=torch_indexing.length),
}
