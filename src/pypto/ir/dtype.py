"""Element types."""

from __future__ import annotations

import enum


class NumberedEnum(enum.Enum):
    """An enum that converts with `int()` and prints as `Class.MEMBER`, but is no int."""

    def __int__(self) -> int:
        return int(self.value)

    def __repr__(self) -> str:
        return str(self)

    # Members are singletons, and these are hashed on every kernel call: skip Enum's hash of the name.
    __hash__ = object.__hash__


TORCH_DTYPES: dict[DataType, object] = {}  # torch's dtypes, which `runtime/dtypes.py` enters


class DataType(NumberedEnum):
    DT_INT4 = 0
    DT_INT8 = 1
    DT_INT16 = 2
    DT_INT32 = 3
    DT_INT64 = 4
    DT_FP8 = 5
    DT_FP16 = 6
    DT_FP32 = 7
    DT_BF16 = 8
    DT_HF4 = 9
    DT_HF8 = 10
    DT_UINT8 = 11
    DT_UINT16 = 12
    DT_UINT32 = 13
    DT_UINT64 = 14
    DT_BOOL = 15
    DT_DOUBLE = 16
    DT_FP8E4M3 = 17
    DT_FP8E5M2 = 18
    DT_FP8E8M0 = 19
    DT_FP4_E2M1X2 = 20
    DT_FP4_E1M2X2 = 21
    DT_FP4_E2M1 = 22
    DT_FP4_E1M2 = 23
    DT_BOTTOM = 24

    def __eq__(self, other: object) -> bool:
        """A dtype equals its torch counterpart, so that `x.dtype == torch.float32` is not silently false."""
        return self is other or TORCH_DTYPES.get(self, self) is other or NotImplemented

    __hash__ = object.__hash__

    @property
    def label(self) -> str:
        return self.name.removeprefix("DT_")

    @property
    def bytes(self) -> int:
        """The size of one element; 1 for the 4-bit types too."""
        return _BYTES.get(self, 1)

    @property
    def bits(self) -> int:
        return 4 if self in NIBBLES else 8 * self.bytes

    @property
    def is_float(self) -> bool:
        """Whether arithmetic on the dtype is floating-point. The 8- and 4-bit formats are storage only."""
        return self in FLOATS

    @property
    def is_int(self) -> bool:
        return self in SIGNED or self in UNSIGNED

    @property
    def is_signed(self) -> bool:
        return self in SIGNED

    @property
    def int_range(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        if self is BOOL:
            return 0, 1
        if self.is_signed or self is INT4:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def wrap(self, value: int) -> int:
        """`value` reduced into this integer type's range."""
        low, high = self.int_range
        return (value - low) % (high - low + 1) + low


BOOL = DataType.DT_BOOL
INT4, INT8, INT16 = DataType.DT_INT4, DataType.DT_INT8, DataType.DT_INT16
INT32, INT64 = DataType.DT_INT32, DataType.DT_INT64
UINT8, UINT16, UINT32, UINT64 = DataType.DT_UINT8, DataType.DT_UINT16, DataType.DT_UINT32, DataType.DT_UINT64
FP16, BF16, FP32, FP64 = DataType.DT_FP16, DataType.DT_BF16, DataType.DT_FP32, DataType.DT_DOUBLE
E4M3, E5M2, E8M0, HF8 = DataType.DT_FP8E4M3, DataType.DT_FP8E5M2, DataType.DT_FP8E8M0, DataType.DT_HF8
E2M1, E1M2 = DataType.DT_FP4_E2M1, DataType.DT_FP4_E1M2
E2M1X2, E1M2X2 = DataType.DT_FP4_E2M1X2, DataType.DT_FP4_E1M2X2

SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
HALVES = frozenset({FP16, BF16})
SMALL_INTEGERS = frozenset({BOOL, INT4, INT8, UINT8})  # which either half holds exactly
FLOATS = HALVES | {FP32, FP64}
FP4S = frozenset({E2M1, E1M2, E2M1X2, E1M2X2})
NIBBLES = FP4S | {INT4}
MINIFLOATS = FP4S | {E4M3, E5M2, E8M0, HF8}

_BYTES = {
    **dict.fromkeys([INT16, UINT16, FP16, BF16], 2),
    **dict.fromkeys([INT32, UINT32, FP32], 4),
    **dict.fromkeys([INT64, UINT64, FP64], 8),
}

SIGNED_OF_SIZE = {dtype.bytes: dtype for dtype in SIGNED}
UNSIGNED_OF_SIZE = {dtype.bytes: dtype for dtype in UNSIGNED}
