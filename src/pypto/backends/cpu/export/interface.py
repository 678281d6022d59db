"""The C function that stands for a kernel: its parameters, and the codes that it returns."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from pypto.backends.cpu.export.weights import WeightsLayout
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.expr import Var


class Status(IntEnum):
    OK = 0
    ERROR_SIZE = 1
    ERROR_NO_MEMORY = 2
    ERROR_OVERLAP = 3
    ERROR_PROCESSOR = 4
    ERROR_NULL = 5
    ERROR_CHECK = 6
    ERROR_WEIGHTS = 7
    ERROR_FILE = 8


class SizeParameter(NamedTuple):
    buffer: ir.Buffer
    axis: int

    @property
    def var(self) -> Var:
        var = self.buffer.shape[self.axis].atom
        assert isinstance(var, Var)
        return var


@dataclass(frozen=True)
class CInterface:
    """The C function's parameters: a pointer to the `weights` if there are any, `pointers`, and then `sizes`."""

    program: ir.Program
    pattern: AliasPattern
    arity: int  # the parameters that follow so many are what the kernel returns
    equal_axes: Sequence[Sequence[tuple[int, int]]]  # by parameter and axis
    constants: Mapping[str, object]
    weights: Mapping[ir.Buffer, memoryview] = field(default_factory=dict)  # the parameters that are in a file

    @functools.cached_property
    def layout(self) -> WeightsLayout:
        return WeightsLayout([*self.weights])

    @property
    def pointers(self) -> list[ir.Buffer]:
        return [each for each in self.program.parameters if each not in self.weights]

    @property
    def sizes(self) -> list[SizeParameter]:
        buffers = self.program.parameters[: self.arity]
        return [SizeParameter(x, axis) for x in buffers for axis, size in enumerate(x.shape) if not size.is_const]
