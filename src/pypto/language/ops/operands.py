"""What the vector operations share: checks of their arguments, and the rule for when 16-bit floats are rounded.

16-bit arithmetic is done in FP32. All of it on BF16, and the *chained* operations on FP16 (add, sub, mul and fmod),
hand the FP32 value on unrounded. Every other operation sees and gives values that its dtype can hold.
"""

from __future__ import annotations

import enum
import functools
import math
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from pypto.error import not_static, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BF16, BOOL, FLOATS, INT4, INT64, MINIFLOATS, DataType
from pypto.ir.extents import DynamicExtent
from pypto.ir.nodes import Tile
from pypto.ir.opcodes import INTEGERS
from pypto.language import argument_errors, checks, hidden, recording, tiles
from pypto.language.scalars import floats
from pypto.language.scalars.element import Element
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar, for_users
from pypto.language.scalars.kinds import NumberProxy, RunTimeNumber
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.declaration import as_ours
from pypto.language.tensor.sizes import with_an_axis
from pypto.language.tensor.tensor import Tensor, note_if_made_by_torch, require_tensor, rounded, widened
from pypto.language.tiles import Number

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Scalar: TypeAlias = float | Element | SymbolicScalar | SymbolicFloat | DynamicExtent
Operand: TypeAlias = Tensor | Scalar

OPERATION_NAMES: set[str] = set()


def _for_pypto(value: object) -> object:
    note_if_made_by_torch(value)
    return with_an_axis(as_ours(value))


def operation(function: F) -> F:
    """Marks a public operation, whose calls the recorder's observer sees."""
    OPERATION_NAMES.add(function.__name__)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        observer = recorder.observer if (recorder := recording.active()) else None
        args, kwargs = hidden.as_operands(args, kwargs)
        args, kwargs = tuple(map(_for_pypto, args)), {name: _for_pypto(value) for name, value in kwargs.items()}
        try:
            with recording.in_operator():
                return observer.call(function, args, kwargs) if observer else function(*args, **kwargs)
        except TypeError as error:
            argument_errors.add_signature(error, function, args, kwargs)
            raise

    return cast(F, call)


class DtypeSet(NamedTuple):
    """The dtypes that an operation takes."""

    description: str
    dtypes: frozenset[DataType]

    def check(self, dtype: object, what: str = "the operand") -> DataType:
        if not isinstance(dtype, DataType):
            type_error(f"{what} must be a pypto DataType, such as pypto.DT_FP32, not {dtype!r}")
        if dtype not in self.dtypes:
            type_error(f"{what} must be of {self.description}, not {dtype.label}. Convert with pypto.cast")
        return dtype

    def of(self, tensor: object, what: str = "the operand") -> DataType:
        return self.check(require_tensor(tensor, what).dtype, what)

    def shared_by(self, *operands: object) -> DataType:
        """Returns the one dtype of the tensors among `operands`."""
        dtypes = list({self.check(each.dtype): None for each in operands if isinstance(each, Tensor)})
        if not dtypes:
            type_error("at least one operand must be a pypto.Tensor. For two scalars use pypto.min, max or Python")
        if len(dtypes) > 1:
            labels = " and ".join(dtype.label for dtype in dtypes)
            type_error(f"the operands are {labels}, and nothing is promoted. Give them one dtype with pypto.cast")
        return dtypes[0]


FLOAT = DtypeSet("a float type", FLOATS)
INT = DtypeSet("an integer type", INTEGERS)
BITS = DtypeSet("an integer type or BOOL", INTEGERS | {BOOL})
NUMBER = DtypeSet("a float or integer type", FLOATS | INTEGERS)
TRUTH = DtypeSet("a float or integer type or BOOL", NUMBER.dtypes | {BOOL})
ANY = DtypeSet("a type with a known format", TRUTH.dtypes | MINIFLOATS | {INT4})


def exact(tensor: Tensor, allowed: DtypeSet) -> Tile:
    """Returns the value that a store would write, in a dtype that has arithmetic."""
    dtype = allowed.of(tensor)
    return tiles.cast(rounded(tensor), tiles.arithmetic_dtype(dtype))


def read(tensor: Tensor, allowed: DtypeSet, chained: bool = False) -> Tile:
    """Returns a tensor's value as an operand of arithmetic, unrounded if it is BF16 or the operation is `chained`."""
    return widened(tensor) if allowed.of(tensor) is BF16 or chained else exact(tensor, allowed)


def result(tile: Tile, dtype: DataType, chained: bool = False) -> Tensor:
    """Returns the outcome of arithmetic, as a tensor of `dtype`."""
    return Tensor.of(tile if dtype is BF16 or chained else tiles.cast(tile, dtype), dtype)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_ | Element | RunTimeNumber | NumberProxy | DynamicExtent)


def is_float(value: object) -> bool:
    return isinstance(value, float | SymbolicFloat)


def is_run_time(value: object) -> bool:
    """Returns whether `value` is a scalar that is known only at run time."""
    return floats.is_run_time(value.given if isinstance(value, Element) else for_users(value))


def scalar_operand(value: Any, what: str = "an operand that is not a tensor") -> Number:
    """Returns a scalar to compute with: a Python int or float, or one that is known only at run time.

    `tiles.apply` and `tiles.fill` take either, and give the same bits.
    """
    if isinstance(value := for_users(value), Element):
        given = scalar_operand(value.given, what)
        if value.is_whole and is_float(given):
            return cast(Number, truncated(value.given))
        if not isinstance(given, RunTimeNumber):
            return int(given) if value.is_whole else float(given)
        return given if value.is_whole else SymbolicFloat.of(given)
    if isinstance(value, NumberProxy):
        value = value.as_operand()
    elif is_run_time(value):
        recording.note_extension("scalar_operand")
        value = value.as_number() if isinstance(value, SymbolicScalar) else value
    return cast(Number, value) if is_run_time(value) else number(value, what)


def truncated(value: Scalar) -> Any:
    """Returns a float scalar rounded toward zero, as PyPTO's functions take it beside integers."""
    require_convertible(value, INT64)
    given = scalar_operand(value)
    return floats.integer_in(tiles.fill(given, INT64, (1,))) if isinstance(given, RunTimeNumber) else int(given)


def inspected_operand(value: object, what: str = "an operand that is not a tensor") -> Number:
    """Returns `scalar_operand`, for an operation that does better with a constant. A proxy becomes one."""
    return scalar_operand(value, what) if is_run_time(value) else number(value, what)


def number(value: Any, what: str = "an operand that is not a tensor") -> float:
    """Returns a scalar that is known while compiling, as a Python int or float."""
    if isinstance(value, Element):
        return (int if value.is_whole else float)(number(value.given, what))
    if isinstance(value, NumberProxy):
        return number(value.as_constant(), what)
    if is_run_time(value):
        not_static(f"`{value}` is known only at run time, and this operation needs the number while compiling")
    value = value.as_number() if isinstance(value, SymbolicScalar) else value
    if isinstance(value, numbers.Integral | np.bool_ | SymbolicScalar):
        if abs(whole := int(value)) > sys.float_info.max:
            value_error(f"{what} is an int of {whole.bit_length()} bits, which is too large for any dtype")
        return whole
    if not isinstance(value, numbers.Real):
        argument_errors.refuse(value, what, "an int, a float or a pypto.Element")
    return float(value)


def constant(value: Scalar | Number, dtype: DataType, like: Tile) -> Tile:
    """Returns `value` as `dtype` holds it, with the extents of `like`, in a dtype that has arithmetic."""
    require_convertible(value, dtype)
    return tiles.cast(tiles.fill(scalar_operand(value), dtype, like.shape, like.valid), tiles.arithmetic_dtype(dtype))


def require_of(value: Scalar, test: Callable[[Any], Any], message: str, error: type[Exception] = ValueError) -> None:
    """Raises unless the number passes `test`: while compiling if it is known, and otherwise from the call."""
    floats.require(value if isinstance(value, NumberProxy) else scalar_operand(value), test, error, message)


def require_convertible(value: Any, dtype: DataType, refuses_negative: bool = False) -> None:
    """Refuses a number that is not finite beside integers, since PyPTO's functions would truncate and wrap it."""
    if not dtype.is_int:
        return
    if is_float(given := cast(Any, value.given if isinstance(value, Element) else value)):
        require_of(given, lambda x: abs(x) < math.inf, f"{dtype.label} cannot hold an infinity or NaN")
    if refuses_negative and not dtype.is_signed:
        test = (lambda x: x > -1) if isinstance(value, Element) else lambda x: x >= 0  # an Element has been truncated
        require_of(given, test, f"{dtype.label} is unsigned and cannot hold a negative number")


def _within(low: int, high: int, x: Any) -> Any:
    if isinstance(x, SymbolicScalar):  # which has 64 bits, so a limit beyond those needs no test
        return (low <= ex.LOWEST or low <= x) & (high >= ex.HIGHEST or x <= high)
    return (low <= x) & (x <= high)


def in_range_of(dtype: DataType) -> Callable[[Any], Any]:
    """Returns the test of whether a number lies between the extremes of an integer dtype."""
    return functools.partial(_within, *dtype.int_range)


def held_by(dtype: DataType) -> Callable[[Any], Any]:
    """Returns the test of whether an integer dtype holds a number exactly."""
    low, high = dtype.int_range
    return lambda x: _within(low, high, x) & (x % 1 == 0)


def _range_message(value: Scalar, dtype: DataType) -> str:
    known = "a run-time number" if is_run_time(value) or isinstance(value, NumberProxy) else scalar_operand(value)
    return (
        f"{known} does not fit {dtype.label}, which holds the whole numbers from {dtype.int_range[0]} to "
        f"{dtype.int_range[1]}. Convert the tensor first, as in `t.long()` or `t.float()`"
    )


def require_held(value: Operand, dtype: DataType) -> None:
    """Refuses an operand that would have to be wrapped or truncated to meet integers of `dtype`."""
    if dtype.is_int and not isinstance(value, Tensor):
        require_of(value, held_by(dtype), _range_message(value, dtype), OverflowError)


def as_stored(value: Any, dtype: DataType) -> Any:
    """Returns a number to store as `dtype`. As in torch it must be in range, where -1 is an unsigned maximum."""
    if not dtype.is_int or not is_number(value):
        return value
    if isinstance(value, SymbolicScalar):  # which Ascend stores too, so it is neither an extension nor a float
        value = SymbolicScalar.of(value.integer.as_element(), value.is_concrete())
    low, high = dtype.int_range
    given: Any = scalar_operand(value) if isinstance(value, Element) else value
    test = functools.partial(_within, low if is_float(given) else min(low, -high), high)
    floats.require(given, test, OverflowError, _range_message(value, dtype))
    if dtype.is_signed or is_float(given):
        return value
    if is_run_time(given):
        return floats.integer_in(tiles.fill(given, dtype, (1,)))
    return given + high + 1 if floats.holds(given, lambda x: x < 0) else value


def require_divisor(dividend: Operand, divisor: Operand) -> None:
    """Raises as torch does if an integer is divided by zero. Only elements at which both are valid count."""
    message = "integer division by zero. Choose another divisor there, as in `torch.where(b == 0, 1, b)`"
    if not isinstance(divisor, Tensor):
        require_of(divisor, lambda x: x != 0, message, ZeroDivisionError)
        return
    tile = rounded(divisor)
    if isinstance(dividend, Tensor):
        common = tiles.aligned([rounded(dividend), tile])[0].valid[-len(tile.shape) :]
        tile = tiles.expand(tile, tile.shape, tuple(map(ex.minimum, tile.valid, common)))
    checks.require(tiles.cast(tile, BOOL), ZeroDivisionError, message)


def require_member(value: object, choices: type[enum.Enum], what: str) -> None:
    if not isinstance(value, choices):
        type_error(f"{what} must be a pypto.{choices.__name__}, not {value!r}")


def require_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            type_error(f"{name} must be True or False, not {flag!r}")


def require_broadcasts_to(tile: Tile, target: Tile, what: str) -> None:
    if tiles.broadcast_extents([target, tile])[0] != target.shape:
        value_error(f"{what} has shape {list(tile.shape)}, which does not broadcast to {list(target.shape)}")


def axis_of(dim: object, rank: int, what: str = "dim") -> int:
    """Returns an axis argument, counted from the front."""
    axis = to_int(dim, what)
    if not -rank <= axis < rank:
        value_error(f"{what} must be between {-rank} and {rank - 1} for a tensor of {rank} axes, got {axis}")
    return axis % rank


def replaced(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    """Returns `items` with `new` in the place of one entry."""
    return (*items[:axis], *new, *items[axis:][1:])


def masked(tile: Tile, bounds: Iterable[ex.Expr], otherwise: Number) -> Tile:
    """Returns `tile` where no bound, an expression over its axes, is negative; `otherwise` elsewhere."""
    doubtful = [bound for bound in bounds if not ex.proves_nonneg(bound)]
    if not doubtful:
        return tile
    tests = (tiles.apply("ge", tiles.position(bound, tile.shape, tile.valid), 0) for bound in doubtful)
    return tiles.apply("where", functools.reduce(functools.partial(tiles.apply, "and"), tests), tile, otherwise)
