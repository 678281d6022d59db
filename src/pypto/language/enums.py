"""The enumerations of the language, apart from `DataType`. Programs see their numbers, so each is spelled out."""

from __future__ import annotations

import enum
import functools
from typing import TYPE_CHECKING

from pypto.ir.dtype import NumberedEnum


class RunMode(enum.IntEnum):
    NPU = 0
    SIM = 1

    # An IntEnum would print as a bare number.
    def __str__(self) -> str:
        return f"RunMode.{self.name}"

    __repr__ = __str__


class StatusType(enum.Enum):
    """Whether an extent in an annotation may change without a recompilation."""

    DYN = "DYN"
    DYNAMIC = "DYNAMIC"
    STATIC = "STATIC"

    def __repr__(self) -> str:
        return str(self)


class TileOpFormat(NumberedEnum):
    TILEOP_ND = 0
    TILEOP_NZ = 1


class CastMode(NumberedEnum):
    CAST_NONE = 0
    CAST_RINT = 1  # ties go to the even neighbour
    CAST_ROUND = 2  # ties go away from zero
    CAST_FLOOR = 3
    CAST_CEIL = 4
    CAST_TRUNC = 5
    CAST_ODD = 6


class SaturationMode(NumberedEnum):
    ON = 0
    OFF = 1


class PrecisionType(NumberedEnum):
    INTRINSIC = 0
    HIGH_PRECISION = 1


class OpType(NumberedEnum):
    EQ = 0
    NE = 1
    LT = 2
    LE = 3
    GT = 4
    GE = 5


class OutType(NumberedEnum):
    BOOL = 0
    BIT = 1


class ScatterMode(NumberedEnum):
    NONE = 0
    ADD = 1
    MULTIPLY = 2


class ReduceMode(NumberedEnum):
    ATOMIC_ADD = 0


class AtomicRMWMode(NumberedEnum):
    ADD = 0
    MAX = 1
    MIN = 2


class AtomicType(NumberedEnum):
    SET = 0
    ADD = 1


class TopKAlgo(NumberedEnum):
    MERGE_SORT = 0
    RADIX_SELECT = 1


class ReLuType(NumberedEnum):
    NO_RELU = 0
    RELU = 1


class ConvReLuType(NumberedEnum):
    NO_RELU = 0
    RELU = 1


class TransMode(NumberedEnum):
    CAST_NONE = 0
    CAST_RINT = 1
    CAST_ROUND = 2


class DequantScaleRoundingMode(NumberedEnum):
    ROUND_UP = 0
    ROUND_DOWN = 1


class LogBaseType(NumberedEnum):
    LOG_E = 0
    LOG_2 = 1
    LOG_10 = 2


class CachePolicy(NumberedEnum):
    NONE_CACHEABLE = 1


class CompStage(NumberedEnum):
    ALL_COMPLETE = 0
    TENSOR_GRAPH = 1
    TILE_GRAPH = 2
    EXECUTE_GRAPH = 3
    CODEGEN_INSTRUCTION = 4
    CODEGEN_BINARY = 5


class SatStatus(NumberedEnum):
    SAT = 0
    UNSAT = 1
    UNKNOWN = 2


class PassConfigKey(NumberedEnum):
    KEY_DUMP_GRAPH = 0


@functools.total_ordering
class LogLevel(NumberedEnum):
    DEBUG = 0
    INFO = 1
    WARN = 2
    ERROR = 3
    FATAL = 4
    EVENT = 5
    NONE = 6

    def __lt__(self, other: LogLevel) -> bool:
        return self.value < other.value if isinstance(other, LogLevel) else NotImplemented


STATIC, DYNAMIC, DYN = StatusType.STATIC, StatusType.DYNAMIC, StatusType.DYN
ROUND_UP, ROUND_DOWN = DequantScaleRoundingMode.ROUND_UP, DequantScaleRoundingMode.ROUND_DOWN

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    _ENUMS = {name for name, value in list(vars().items()) if isinstance(value, enum.EnumType | enum.Enum)}
    __all__ = sorted(_ENUMS - {"NumberedEnum", "ConvReLuType", "LogBaseType"})  # `pypto_impl` has the last two
