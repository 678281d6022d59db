"""The two forms that a variable takes when one tile no longer describes it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pypto.error import not_static
from pypto.ir import nodes as ir
from pypto.ir.expr import as_exprs
from pypto.ir.location import Location
from pypto.ir.names import derived
from pypto.language import tiles
from pypto.language.recording import current, emit
from pypto.language.regions import Region, TileType
from pypto.language.tensor.storage import Memory


class Slot(NamedTuple):
    """Memory for a tile: a buffer, and a register for the valid extent of each static axis."""

    buffer: ir.Buffer
    valid: dict[int, ir.Register]

    @classmethod
    def of(cls, name: str, kind: TileType) -> Slot:
        buffer = ir.Buffer(name, kind.dtype, as_exprs(kind.shape), addressed=False)
        static = ((axis, size) for axis, size in enumerate(kind.shape) if isinstance(size, int))
        return cls(buffer, {axis: ir.Register(derived("valid", name), 0, size) for axis, size in static})

    def valid_extents(self) -> ir.Index:
        whole = enumerate(self.buffer.shape)
        return tuple(current().get(self.valid[axis]) if axis in self.valid else extent for axis, extent in whole)

    def write(self, value: ir.Tile) -> None:
        emit(ir.Move(self.buffer, tiles.cast(value, self.buffer.dtype)))
        for axis, (extent, whole) in enumerate(zip(value.valid, self.buffer.shape, strict=True)):
            if axis in self.valid:
                emit(ir.Set(self.valid[axis], extent))
            elif extent != whole:
                not_static(f"`{self.buffer.name}` is kept with only a part of a dynamic axis valid", whole.vars)


class Reference(NamedTuple):
    """An elided copy: `memory` was moved into a variable, whose reads and stores go straight to it."""

    memory: Memory  # which lists those reads and stores
    region: Region  # of the move
    loc: Location
    is_on_every_path: bool

    def materialise(self, slot: Slot) -> None:
        """Inserts the copy after all, because the variable has another value on some path."""
        recorder = self.memory.recorder
        open_loops = {each for each in recorder.region.outward(until=self.region) if each.kind == "loop"}
        copy_in = [self.region]
        for access, region in self.memory.accesses or ():
            if open_loops.intersection(region.outward()):
                # In a later iteration this access must see the other value, so it goes to the slot too.
                access.ref, slot.buffer.addressed = dataclasses.replace(access.ref, buffer=slot.buffer), True
            elif isinstance(access, ir.Store):
                # The copy lands ahead of any unfinished statement, so an arm of one that stored must copy again.
                copy_in += (each for each in region.outward(until=self.region) if each.parent and each.parent.is_open)
        for region in dict.fromkeys(each.actual for each in copy_in):
            with recorder.inside(region, self.loc):
                slot.write(self.memory.read())
