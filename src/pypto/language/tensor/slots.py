"""The two forms that a variable takes when one tile no longer describes it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from pypto.ir import nodes as ir
from pypto.ir.expr import as_exprs
from pypto.ir.location import Location
from pypto.language import tiles
from pypto.language.recording import emit
from pypto.language.regions import Region, TileType
from pypto.language.tensor.storage import Memory


class Slot(NamedTuple):
    """Memory for a tile: a buffer, and a register for each valid extent."""

    buffer: ir.Buffer
    valid: tuple[ir.Register, ...]

    @classmethod
    def of(cls, name: str, kind: TileType) -> Slot:
        buffer = ir.Buffer(name, kind.dtype, as_exprs(kind.shape), addressed=False)
        return cls(buffer, tuple(ir.Register(f"{name}_valid", 0, extent) for extent in kind.shape))

    def write(self, value: ir.Tile) -> None:
        emit(ir.Move(self.buffer, tiles.cast(value, self.buffer.dtype)))
        for register, extent in zip(self.valid, value.valid, strict=True):
            emit(ir.Set(register, extent))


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
