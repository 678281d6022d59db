"""Typed constants."""

from __future__ import annotations

import numpy as np

from pypto.error import type_error
from pypto.ir.dtype import BOOL, INT4, DataType
from pypto.language.declaration import as_ours


class Element:
    """A scalar operand with a dtype of its own."""

    def __init__(self, dtype: DataType, value: float) -> None:
        if not isinstance(dtype := as_ours(dtype), DataType):
            type_error(f"the dtype of an Element must be a DataType, not {type(dtype).__name__}")
        if not isinstance(value, int | float | np.integer | np.floating):
            type_error(f"the value of an Element must be an int or a float, not {type(value).__name__}")
        self._dtype: DataType = dtype
        self._value: float = int(value) if dtype.is_int or dtype in (BOOL, INT4) else float(value)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def value(self) -> float:
        return self._value

    def __repr__(self) -> str:
        return f"Element({self._dtype}, {self._value})"
