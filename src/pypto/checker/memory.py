"""The shadows of buffers. Arguments that overlap share one, and so do all the dtypes in which a buffer is seen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pypto.backends.interpreter.formats import Array
from pypto.checker.ledger import CLEAN
from pypto.ir import nodes as ir


@dataclass(eq=False)
class Area:
    """A stretch of memory, cut into cells so that no access covers just a part of one."""

    size: int
    cell_bits: int
    codes: Array | None = None  # None while every cell is clean

    def blank(self) -> Array:
        return np.zeros(self.size, np.int32)


class Cells(NamedTuple):
    """What an access touches: a row of cell numbers for each element."""

    area: Area
    numbers: Array

    def read(self) -> Array:
        if self.area.codes is None:
            return np.zeros(len(self.numbers), np.int32)
        return self.of(self.area.codes)

    def write(self, codes: Array, combining: bool = False) -> None:
        if self.area.codes is None:
            if not codes.any():
                return
            self.area.codes = self.area.blank()
        if combining:
            np.maximum.at(self.area.codes, self.numbers, codes[:, None])
        else:
            self.area.codes[self.numbers] = codes[:, None]

    def of(self, table: Array) -> Array:
        """Each element's greatest entry in a table that has one for each cell of the area."""
        return np.asarray(table[self.numbers].max(1, initial=CLEAN))


def width(ref: ir.Ref) -> int:
    """The bits that an element takes."""
    return 4 if ref.buffer.is_packed else 8 * ref.dtype.bytes


class ShadowMemory:
    def __init__(self, program: ir.Program) -> None:
        self._places: dict[ir.Buffer, tuple[Area, int]] = {}  # with the offset in bits
        self._narrowest: dict[ir.Buffer, int] = {}
        for node in ir.walk(program.body):
            if isinstance(node, ir.Load | ir.Store | ir.ReadScalar):
                self._narrowest[node.ref.buffer] = min(self._cell_bits(node.ref.buffer), width(node.ref))

    def __contains__(self, buffer: ir.Buffer) -> bool:
        return buffer in self._places

    def _cell_bits(self, buffer: ir.Buffer) -> int:
        return self._narrowest.get(buffer, width(buffer.ref))

    def place(self, spans: Sequence[tuple[ir.Buffer, int, int]]) -> None:
        """Gives buffers one new, clean area. Each span has an address and a size in bytes."""
        base, end = min(start for _, start, _ in spans), max(start + size for _, start, size in spans)
        cell_bits = math.gcd(*(math.gcd(self._cell_bits(buffer), 8 * (start - base)) for buffer, start, _ in spans))
        area = Area(8 * (end - base) // cell_bits, cell_bits)
        self._places |= {buffer: (area, 8 * (start - base)) for buffer, start, _ in spans}

    def area(self, buffer: ir.Buffer) -> Area:
        return self._places[buffer][0]

    def is_clean(self, buffer: ir.Buffer) -> bool:
        return buffer not in self or self.area(buffer).codes is None

    def cells(self, ref: ir.Ref, flat: Array) -> Cells:
        area, offset = self._places[ref.buffer]
        count = width(ref) // area.cell_bits
        return Cells(area, flat[:, None] * count + np.arange(count) + offset // area.cell_bits)
