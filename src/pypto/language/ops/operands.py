"""What the vector operations share: checks of their arguments, and the rule for when 16-bit floats are rounded.

16-bit arithmetic is done in FP32. All of it on BF16, and the *chained* operations on FP16 (add, sub, mul and fmod),
hand the FP32 value on unrounded. Every other operation sees and gives values that its dtype can hold.
"""

from __future__ import annotations

import enum
import functools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BF16, BOOL, FLOATS, INT4, MINIFLOATS, DataType
from pypto.ir.nodes import Tile
from pypto.ir.opcodes import INTEGERS
from pypto.language import floats, misfits, recorder, tiles
from pypto.language.declaration import as_ours
from pypto.language.element import Element
from pypto.language.floats import SymbolicFloat
from pypto.language.scalar import SymbolicScalar, to_int
from pypto.language.tensor import Tensor, require_tensor, rounded, widened
from pypto.language.tiles import Number, RunTimeNumber

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Scalar: TypeAlias = float | Element | SymbolicScalar | SymbolicFloat
Operand: TypeAlias = Tensor | Scalar

OPERATION_NAMES: set[str] = set()


def operation(function: F) -> F:
    """Marks a public operation, whose calls the recorder's observer sees."""
    OPERATION_NAMES.add(function.__name__)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        observer = recording.observer if (recording := recorder.active()) else None
        args, kwargs = tuple(map(as_ours, args)), {name: as_ours(value) for name, value in kwargs.items()}
        try:
            return observer.call(function, args, kwargs) if observer else function(*args, **kwargs)
        except TypeError as error:
            misfits.add_signature(error, function, args, kwargs)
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
        """The one dtype of the tensors among `operands`."""
        dtypes = list(dict.fromkeys(self.of(each) for each in operands if isinstance(each, Tensor)))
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
    """The value that a store would write, in a dtype that has arithmetic."""
    dtype = allowed.of(tensor)
    return tiles.cast(rounded(tensor), tiles.arithmetic_dtype(dtype))


def read(tensor: Tensor, allowed: DtypeSet, chained: bool = False) -> Tile:
    """An operand of arithmetic."""
    return widened(tensor) if allowed.of(tensor) is BF16 or chained else exact(tensor, allowed)


def result(tile: Tile, dtype: DataType, chained: bool = False) -> Tensor:
    """The outcome of arithmetic, as a tensor of `dtype`."""
    return Tensor.of(tile if dtype is BF16 or chained else tiles.cast(tile, dtype), dtype)


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_ | Element | RunTimeNumber) or _is_proxy(value)


def _is_proxy(value: object) -> bool:
    """A proxy stands for a number. `as_operand()` may give a run-time one; `int()` and `float()` give a constant."""
    return hasattr(value, "as_operand")


def is_float(value: Number) -> bool:
    return isinstance(value, float | SymbolicFloat)


def is_run_time(value: object) -> bool:
    """Whether it is a scalar that `number` cannot give."""
    return floats.is_run_time(value.given if isinstance(value, Element) else value)


def scalar_operand(value: Any, what: str = "an operand that is not a tensor") -> Number:
    """A scalar that is only computed with: a Python int or float, or one that is known only at run time.

    `tiles.apply` and `tiles.fill` take either, and give the same bits.
    """
    if isinstance(value, Element):
        given = scalar_operand(value.given, what)
        if not isinstance(given, RunTimeNumber):
            return int(given) if value.is_whole else float(given)
        if not value.is_whole:
            return SymbolicFloat.of(given)
        return math.trunc(given) if isinstance(given, SymbolicFloat) else given
    if _is_proxy(value):
        value = value.as_operand()
    elif is_run_time(value):
        recorder.note_extension("a run-time scalar as an operand", "Make a tensor of it with pypto.full")
        if isinstance(value, SymbolicScalar):
            value.warn_if_truncated()
    return cast(Number, value) if is_run_time(value) else number(value, what)


def inspected_operand(value: object, what: str = "an operand that is not a tensor") -> Number:
    """`scalar_operand`, for an operation that does better with a constant. A proxy becomes one."""
    return scalar_operand(value, what) if is_run_time(value) else number(value, what)


def number(value: Any, what: str = "an operand that is not a tensor") -> float:
    """A scalar that is known while compiling, as a Python int or float."""
    if isinstance(value, Element):
        return (int if value.is_whole else float)(number(value.given, what))
    if _is_proxy(value):
        return float(value) if is_float(value.as_operand()) else int(value)
    if is_run_time(value):
        type_error(f"`{value}` is known only at run time, and this operation needs the number while compiling")
    if isinstance(value, numbers.Integral | np.bool_ | SymbolicScalar):
        return int(value)
    if not isinstance(value, numbers.Real):
        misfits.refuse(value, what, "an int, a float or a pypto.Element")
    return float(value)


def constant(value: Number, dtype: DataType, like: Tile) -> Tile:
    """`value` as `dtype` holds it, with the extents of `like`, in a dtype that has arithmetic."""
    return tiles.cast(tiles.fill(value, dtype, like.shape, like.valid), tiles.arithmetic_dtype(dtype))


def require_holdable_sign(value: Number, dtype: DataType) -> None:
    if not isinstance(value, RunTimeNumber) and value < 0 and dtype.is_int and not dtype.is_signed:
        value_error(f"{dtype.label} is unsigned and cannot hold {value}")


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
    """An axis argument, counted from the front."""
    axis = to_int(dim, what)
    if not -rank <= axis < rank:
        value_error(f"{what} must be between {-rank} and {rank - 1} for a tensor of {rank} axes, got {axis}")
    return axis % rank


def replaced(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    """`items` with `new` in the place of one entry."""
    return (*items[:axis], *new, *items[axis:][1:])


def masked(tile: Tile, bounds: Iterable[ex.Expr], otherwise: Number) -> Tile:
    """`tile` where no bound, an expression over its axes, is negative; `otherwise` elsewhere."""
    doubtful = [bound for bound in bounds if not ex.proves_nonneg(bound)]
    if not doubtful:
        return tile
    tests = (tiles.apply("ge", tiles.position(bound, tile.shape, tile.valid), 0) for bound in doubtful)
    return tiles.apply("where", functools.reduce(functools.partial(tiles.apply, "and"), tests), tile, otherwise)
