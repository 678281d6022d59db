"""What a program says of a tensor in `Tensor(shape, dtype, ...)`."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeVar

import torch

from pypto.error import type_error, value_error
from pypto.ir.dtype import DataType
from pypto.ir.nodes import MAX_RANK
from pypto.language.enums import StatusType, TileOpFormat
from pypto.language.recording import note_extension
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar, SymInt, is_scalar
from pypto.language.scalars.symbols import Symbol
from pypto.language.tensor.sizes import with_an_axis
from pypto.runtime.dtypes import dtype_from

T = TypeVar("T")

_NOT_DATA = "pypto.tensor takes a shape. For values, use pypto.full or pypto.arange, or pass a tensor to the kernel"

Extent = SymInt | StatusType | EllipsisType


class ZeroDim(enum.IntEnum):
    """Where a tensor of shape `[1]` counts as one with no axes, as it would be in PyTorch."""

    NO = 0
    IN_SPELLINGS = 1  # PyPTO defines its axis, as that of `vector.sum(0)`, so PyPTO's methods still see it
    IN_METHODS_TOO = 2  # as `x.sum()`

    @staticmethod
    def shared_by(marks: Iterable[ZeroDim]) -> ZeroDim:
        """Returns the mark of a tensor that may be any of several."""
        weakest, *others = sorted(marks)
        return weakest and max([weakest, *others])


@dataclass(eq=False)
class Declaration:
    shape: list[Extent]  # empty for a placeholder, and for the result of an operation
    dtype: DataType | None
    name: str
    format: TileOpFormat | None
    data_ptr: int | None = None  # of memory outside any kernel
    ori_shape: Sequence[int] | None = None  # of that memory
    zero_dim: ZeroDim = ZeroDim.NO
    # Whether it comes of a tensor that PyPTO cannot have, such as `torch.arange(4)`. Its methods then all mean torch's.
    is_torchs: bool = False
    known: Any = None  # see `known.py`

    @functools.cached_property
    def axis_symbols(self) -> dict[int, Symbol]:
        """The symbol for each axis that was declared as -1, until the tensor becomes a parameter."""
        sizes = self.ori_shape or [0] * len(self.shape)
        dynamic = (axis for axis, extent in enumerate(self.shape) if isinstance(extent, int) and extent == -1)
        return {axis: Symbol(f"{self.name or 'tensor'}_dim{axis}", sizes[axis]) for axis in dynamic}

    @property
    def symbolic_shape(self) -> list[Any]:
        symbols = {axis: SymbolicScalar.of(symbol.expr) for axis, symbol in self.axis_symbols.items()}
        return [symbols.get(axis, extent) for axis, extent in enumerate(self.shape)]


class Placement:
    """The part of a recorder's state that says where the call's tensors are."""

    device = torch.device("cpu")


def as_ours(value: T) -> T | DataType:
    """Returns PyPTO's dtype for one of torch's, and any other value as it is."""
    if not isinstance(value, torch.dtype):
        return value
    note_extension("torch_dtype")
    return dtype_from(value)


def checked_shape(shape: object) -> list[Extent]:
    if not isinstance(shape, list | tuple):
        type_error(f"a shape must be a list or tuple, not {type(shape).__name__}. {_NOT_DATA}")
    shape = with_an_axis(shape)
    if len(shape) > MAX_RANK:
        value_error(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    for position, extent in enumerate(shape):
        if extent is ... or isinstance(extent, StatusType):
            if not isinstance(shape, list):
                type_error("a shape with STATIC, DYNAMIC or `...` must be a list, not a tuple")
            if extent is ... and position != len(shape) - 1:
                value_error("`...` may only end a shape")
        elif not is_scalar(extent):
            type_error(f"an extent must be an int or a SymbolicScalar, not {type(extent).__name__}. {_NOT_DATA}")
        elif SymbolicScalar(extent).expr.high < -1:
            value_error(f"an extent cannot be {extent}; -1 marks a dynamic axis")
    return [operator.index(extent) if is_scalar(extent) and not is_run_time(extent) else extent for extent in shape]
