"""What `extend_params` asks to be done to a matmul's result before it leaves the accumulator: bias, ReLU and scale."""

from __future__ import annotations

import struct
from dataclasses import dataclass, fields, replace
from typing import Any

from pypto.error import runtime_error, type_error, value_error
from pypto.ir.dtype import FP32, INT8, INT32, INT64, UINT64, DataType
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.enums import ConvReLuType, ReLuType, TransMode
from pypto.language.ops.layout import pad
from pypto.language.ops.operands import is_number, is_run_time, number, require_member, scalar_operand
from pypto.language.scalars.floats import holds
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded
from pypto.language.tiles import Number

TF32_MASK = -1 << 13  # keeps the sign, the exponent and 10 bits of mantissa

_BY_COLUMN = ("bias_tensor", "scale_tensor")
_LEAST_SCALE = 1e-6  # anything smaller stands for "no scale"


@dataclass
class Epilogue:
    """The entries of `extend_params`."""

    bias_tensor: Tensor | None = None
    relu_type: ReLuType | ConvReLuType = ReLuType.NO_RELU
    scale: Number = 0.0
    scale_tensor: Tensor | None = None
    trans_mode: TransMode = TransMode.CAST_NONE

    @classmethod
    def parse(cls, extend_params: object) -> Epilogue:
        if not isinstance(extend_params, dict | None):
            type_error(f"extend_params must be a dict, not {type(extend_params).__name__}")
        given, keys = extend_params or {}, [field.name for field in fields(cls)]
        if unknown := [key for key in given if key not in keys]:
            type_error(f"extend_params has no key {unknown[0]!r}. The keys are {', '.join(keys)}")
        return cls(**{key: value for key, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if not isinstance(self.relu_type, ReLuType | ConvReLuType):
            type_error(f"relu_type must be a ReLuType, or a ConvReLuType for conv, not {self.relu_type!r}")
        require_member(self.trans_mode, TransMode, "trans_mode")
        if not is_number(self.scale):
            type_error(f"scale must be a float, not {type(self.scale).__name__}. Pass a tensor as scale_tensor")
        is_off = not is_run_time(self.scale) and not holds(self.scale, lambda x: abs(number(x)) >= _LEAST_SCALE)
        self.scale = 0.0 if is_off else scalar_operand(self.scale)
        for key in _BY_COLUMN:
            if (tensor := getattr(self, key)) is not None and require_tensor(tensor, key).is_empty():
                setattr(self, key, None)

    @property
    def is_scaled(self) -> bool:
        return self.scale_tensor is not None or isinstance(self.scale, RunTimeNumber) or abs(self.scale) >= _LEAST_SCALE

    def _by_columns(self) -> dict[str, Tensor]:
        return {key: tensor for key in _BY_COLUMN if (tensor := getattr(self, key)) is not None}

    @property
    def widths(self) -> set[int]:
        return {tensor.shape[-1] for tensor in self._by_columns().values()}

    def widened(self, columns: int) -> Epilogue:
        """Returns this epilogue for more columns, whose bias and scale are zero."""
        padded: dict[str, Any] = {key: pad(x, [0, columns - x.shape[-1]]) for key, x in self._by_columns().items()}
        return replace(self, **padded)

    def finish(self, sums: Tile, out_dtype: DataType) -> Tile:
        """Returns the result for an accumulator of shape `[..., M, N]`."""
        if self.bias_tensor is not None:
            bias = _by_column(self.bias_tensor, "bias_tensor", sums, batched=len(sums.shape) == 3)
            sums = add_bias(sums, bias)
        sums = self.activate(sums)
        if self.is_scaled:
            sums = tiles.apply("mul", tiles.cast(sums, FP32), self._factor(sums))
        return tiles.cast(sums, out_dtype, saturate=out_dtype is INT8)

    def activate(self, sums: Tile) -> Tile:
        return tiles.apply("max", sums, 0) if self.relu_type in (ReLuType.RELU, ConvReLuType.RELU) else sums

    def _factor(self, sums: Tile) -> Tile | float:
        """Returns the scale, cut to the precision that Ascend's hardware holds it in."""
        if self.scale_tensor is None and isinstance(self.scale, RunTimeNumber):
            word = tiles.bitcast(tiles.fill(self.scale, FP32, (1,)), INT32)
            return tiles.bitcast(tiles.apply("and", word, TF32_MASK), FP32)
        if self.scale_tensor is None:
            (bits,) = struct.unpack("i", struct.pack("f", self.scale))
            return float(struct.unpack("f", struct.pack("i", bits & TF32_MASK))[0])
        words = _by_column(self.scale_tensor, "scale_tensor", sums, batched=True)
        if words.dtype not in (INT64, UINT64):
            value_error(f"scale_tensor must be UINT64 or INT64 holding the bits of FP32s, not {words.dtype.label}")
        return tiles.bitcast(tiles.apply("and", tiles.cast(words, INT32), TF32_MASK), FP32)


def add_bias(sums: Tile, bias: Tile) -> Tile:
    if not (bias.dtype.is_float if sums.dtype.is_float else bias.dtype is INT32):
        value_error(f"bias_tensor must be INT32 for INT8 operands and a float for the others, not {bias.dtype.label}")
    return tiles.apply("add", sums, tiles.cast(bias, sums.dtype))


def _by_column(tensor: Tensor, what: str, sums: Tile, batched: bool) -> Tile:
    """Returns one value for each column of `sums`, and where `batched` allows it, for each batch."""
    tile, (*batch, _, columns) = rounded(tensor, what), sums.shape
    *own, last = tile.shape
    rows = [*batch, 1] if batched else [1]
    if (
        last != columns
        or len(own) not in (1, len(rows))
        or any(a not in (1, b) for a, b in zip(own[::-1], rows[::-1], strict=False))
    ):
        choices = f"[1, {columns}]" + (f" or {[*rows, columns]}" if len(rows) > 1 else "")
        runtime_error(f"{what} must have shape {choices}, got {list(tile.shape)}")
    return tile
