"""Typed constants."""

from __future__ import annotations

from typing import Any

import numpy as np

from pypto.error import type_error
from pypto.ir.dtype import BOOL, INT4, DataType
from pypto.language.scalars.kinds import NumberProxy, RunTimeNumber
from pypto.language.tensor.declaration import as_ours


class Element:
    """A scalar operand with a dtype of its own. `given` is its value before it is made an int or a float."""

    def __init__(self, dtype: DataType, value: float | RunTimeNumber) -> None:
        if not isinstance(dtype := as_ours(dtype), DataType):
            type_error(f"the dtype of an Element must be a DataType, not {type(dtype).__name__}")
        if not isinstance(value, int | float | np.integer | np.floating | RunTimeNumber | NumberProxy):
            type_error(f"the value of an Element must be an int or a float, not {type(value).__name__}")
        self._dtype: DataType = dtype
        self.given: Any = value
        self.is_whole = dtype.is_int or dtype in (BOOL, INT4)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def value(self) -> float:
        return int(self.given) if self.is_whole else float(self.given)

    def __repr__(self) -> str:
        return f"Element({self._dtype}, {self.given if isinstance(self.given, RunTimeNumber) else self.value})"
