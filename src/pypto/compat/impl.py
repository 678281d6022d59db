"""`pypto.pypto_impl`: the few names of Ascend's native module that programs use."""

from __future__ import annotations

from pypto.frontend.builder import reset as Reset
from pypto.language import tiles
from pypto.language.enums import ConvReLuType, LogBaseType
from pypto.language.ops.operands import scalar_operand
from pypto.language.options import TileL0Info, TileL1Info
from pypto.language.options import set_defaults as SetGlobalConfig
from pypto.language.scalars.element import Element
from pypto.language.tensor.tensor import Tensor, widened
from pypto.runtime.kernel import CompileClock
from pypto.tools import run_directory


def ScalarDivS(tensor: Tensor, element: Element, reverse_operand: bool = False) -> Tensor:
    """Returns `tensor / element`, or `element / tensor` when reversed."""
    operands = widened(tensor), scalar_operand(element)
    return Tensor.of(tiles.apply("div", *(reversed(operands) if reverse_operand else operands)), tensor.dtype)


def LogTopFolder() -> str:
    """Returns the run directory."""
    return str(run_directory.path())


def GetCompilerMonitorTotalElapsed() -> float:
    """Returns the seconds that this process has spent compiling."""
    return CompileClock.seconds
