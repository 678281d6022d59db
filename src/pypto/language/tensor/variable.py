"""The storage of a local tensor. It is a variable: a move changes its value, and may change its type.

In straight-line code a variable is just its latest tile, and records nothing. It gets a `Slot` when a loop or branch
comes between a write and a read, or when a part of it is stored to. When memory is moved into it, it holds a
`Reference` and copies nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.location import Location
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.recording import Recorder, current, emit, warn
from pypto.language.regions import Region, TileType, VariableState
from pypto.language.tensor.slots import Reference, Slot
from pypto.language.tensor.storage import Memory, Storage, tile_shape


class Variable(Storage):
    """`home` is the region in which it was declared."""

    def __init__(self, name: str, recorder: Recorder, home: Region, declared: TileType | None = None) -> None:
        self.name, self.recorder, self.home = name, recorder, home
        self.state = VariableState(declared, home, is_written=False)
        self._slots: dict[TileType, Slot] = {}
        self._ever_written = self._is_aliased = False
        self._known: tuple[Tile, Region] | None = None  # its value, and where that was last assigned or read
        self._reference: Reference | None = None
        self._last_read: tuple[int, Region] | None = None  # by the recorder's clock

    @classmethod
    def of(cls, tile: Tile, dtype: DataType, name: str = "tile") -> Variable:
        recorder = current()
        variable = cls(name, recorder, recorder.region)
        variable.assign(tile, dtype)
        return variable

    @property
    def type(self) -> TileType:
        if self.state.conflict:
            runtime_error(self.state.conflict)
        if self.state.type is None:
            runtime_error(
                f"`{self.name}` has a run-time shape, and other memory on each path that leads here. Use one on all"
                if self.state.is_written
                else f"`{self.name}` has no shape or value yet: move a tensor into it first"
            )
        return self.state.type

    @property
    def is_placeholder(self) -> bool:
        return self.state.type is None and not self.state.is_written

    @property
    def latest(self) -> Tile | None:
        """The tile that was last assigned or read, unless stores may have changed it."""
        is_addressed = any(slot.buffer.addressed for slot in self._slots.values())
        return self._known[0] if self._known and not is_addressed else None

    @property
    def referent(self) -> Memory | None:
        return self._reference.memory if self._reference and not self.state.conflict else None

    @property
    def dtype(self) -> DataType:
        return self.referent.dtype if self.state.type is None and self.referent else self.type.dtype

    @property
    def shape(self) -> Index:
        return self.referent.shape if self.state.type is None and self.referent else as_exprs(self.type.shape)

    def valid(self) -> Index:
        self._note_read()
        if self._known and self._is_current(self._known[1]):
            return self._known[0].valid
        return self._slot().valid_extents()

    def resolved(self) -> Storage:
        if self._reference and self._reaches_here(self._reference):
            self._note_read()
            return self._reference.memory
        self._materialise()
        return self

    def read(self) -> Tile:
        self._note_read()
        if not self.state.is_written:
            self.recorder.final_checks.append(functools.partial(self._warn_if_unwritten, self.recorder.here()))
        return self.peek()

    def peek(self, is_use: bool = True) -> Tile:
        """Returns the value, even if it is unwritten: a merge takes it whether or not anything will use it."""
        if is_use:
            self._note_value_used()
        if self._known and self._is_current(self._known[1]) and not self._is_addressed:
            return self._known[0]
        slot, (dtype, shape) = self._slot(), self.type
        valid = slot.valid_extents()
        self._known = emit(ir.Load(dtype, shape, valid, slot.buffer.ref, ir.axes(shape))), self.recorder.region
        return self._known[0]

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        if self._is_addressed:
            self._note_value_used()
            return self._memory().load(shape, valid, index, lookups)
        return tiles.remap(tiles.cast(self.read(), self.dtype), shape, valid, index, lookups)

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        self._memory().store(index, value, mode, lookups)
        self._change(self.state._replace(is_written=True))

    def element(self, index: Index) -> Expr:
        self._note_value_used()
        return self._memory().element(index)

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        self._change(self.state._replace(is_written=True))
        self._is_aliased = True
        return self._memory().alias(shape, dtype)

    def tile_type(self) -> TileType | None:
        return None if self.state.conflict else self.state.type

    def assign(self, value: Tile, dtype: DataType) -> None:
        self._end_reference()
        region, new = self.recorder.region, TileType(dtype, value.shape)
        if self._slots or region is not self.home.actual:
            self._keep_for_other_paths()
            self._slot(new).write(value)
        self._change(VariableState(new, region, is_written=True))
        self._known = value, region
        if self.recorder.evaluator and value.dtype is not dtype:
            self.recorder.evaluator.note_unrounded(self)

    def round(self) -> None:
        """Rounds a value that arithmetic has left in FP32."""
        if self._known and self.state.type and self._known[0].dtype is not self.dtype:
            self._known = tiles.cast(self._known[0], self.dtype), self._known[1]

    def receive(self, source: Storage) -> None:
        held = self._reference
        if held and isinstance(source, Memory) and source.ref == held.memory.ref and held.region.actual.is_open:
            return
        if held and self._must_write_through(held):
            held.memory.receive(source)
        elif isinstance(source, Memory) and source.is_alias:
            self.refer_to(source)
        elif isinstance(source, Memory) and not source.is_tile:
            scope = self.recorder.scalars.scope_of(source.shape)
            copy = Memory.allocate(self.name, self.recorder, source.dtype, source.shape, scope)
            copy.receive(source)
            self.refer_to(copy)
        else:
            super().receive(source)

    def refer_to(self, memory: Memory) -> None:
        """Makes this another name for `memory`."""
        region, held = self.recorder.region, self._reference
        is_repeated = held is not None and held.is_on_every_path and held.memory.ref == memory.ref
        is_on_every_path = is_repeated or not self.state.is_written or region is self.home.actual
        kind = memory.tile_type()
        if is_repeated:
            self._reference = None
        self._end_reference()
        if kind and self._slots:  # a read of the slot is recorded already, and the next iteration may reach it
            self.assign(memory.read(), memory.dtype)
        else:
            if not is_on_every_path:
                self._keep_for_other_paths()
            self._change(VariableState(kind, region, is_written=True))
        self._known = None
        logged = dataclasses.replace(memory, accesses=[])
        self._reference = Reference(logged, region, self.recorder.here(), is_on_every_path)

    def materialise_in(self, region: Region) -> None:
        """Makes now any copy that might later be inserted in `region`, whose nodes are about to be rearranged."""
        if self._reference and self._reference.memory.is_tile and region in self._reference.region.outward():
            self._materialise()

    @property
    def addressed_buffer(self) -> ir.Buffer | None:
        return self._slots[self.type].buffer if self._is_addressed else None

    @property
    def buffers(self) -> list[ir.Buffer]:
        return [slot.buffer for slot in self._slots.values()]

    def _reaches_here(self, reference: Reference) -> bool:
        """Returns whether the variable holds `reference` on every path to this point."""
        if self.state.conflict or reference.region.actual.is_open:
            return not self.state.conflict
        # The rest of an open loop may yet assign another value, which its next iteration would bring here.
        is_in_loop = any(each.kind == "loop" and each.is_open for each in reference.region.outward(until=self.home))
        return reference.is_on_every_path and not (is_in_loop and reference.memory.is_tile)

    def _must_write_through(self, reference: Reference) -> bool:
        """Returns whether a move must overwrite the memory: that of run-time shape fits no slot for the other paths."""
        between = [each for each in self.recorder.region.outward(until=reference.region) if each.kind != "once"]
        if reference.memory.is_tile or not reference.region.actual.is_open or not between:
            return False
        return not reference.memory.is_alias or any(each.kind == "loop" and self in each.exposed for each in between)

    def _end_reference(self) -> None:
        """Drops the reference ahead of a new value. It is copied, unless the new value replaces it on every path."""
        if self._reference and self._reference.region.actual is self.recorder.region:
            self._reference = None
            self.state = self.state._replace(type=self.state.type if self._slots else None)
        self._materialise()

    def _materialise(self) -> None:
        reference, self._reference = self._reference, None
        if reference and reference.memory.is_tile and reference.memory.is_live:
            shape = tile_shape(reference.memory.shape, self.name)
            reference.materialise(self._slot(TileType(reference.memory.dtype, shape)))

    def _keep_for_other_paths(self) -> None:
        """Puts the present value in its slot, where the paths that skip the coming assignment will find it."""
        if self.state.type and not self.state.conflict:
            self._slot()
        self._known = None

    @property
    def _is_addressed(self) -> bool:
        return self.type in self._slots and self._slots[self.type].buffer.addressed

    def _is_current(self, region: Region) -> bool:
        """Returns whether what `region` recorded is the latest here: no back edge or merge lies between."""
        if (region := region.actual) is self.recorder.region:
            return True
        return region.is_open and all(each.kind != "loop" for each in self.recorder.region.outward(until=region))

    def _warn_if_unwritten(self, loc: Location) -> None:
        if not (self._ever_written or self.recorder.is_one_path):
            warn(f"`{self.name}` is read, but nothing in the kernel writes it", loc)

    def _note_value_used(self) -> None:
        self._last_read = self.recorder.clock.tick(), self.recorder.region

    def is_read_after(self, time: int, region: Region) -> bool:
        """Returns whether anything may see a write that `region` made at `time`, if only in the next iteration."""
        if self._last_read is None:
            return self._is_aliased
        loops = {each for each in region.outward(until=self.home) if each.kind == "loop"}
        return self._is_aliased or self._last_read[0] > time or not loops.isdisjoint(self._last_read[1].outward())

    @property
    def is_read_in_open_loop(self) -> bool:
        return any(region.kind == "loop" and self in region.exposed for region in self.recorder.region.outward())

    def _note_read(self) -> None:
        if self.state.assigned_in is not self.recorder.region:
            for region in self.recorder.region.outward(until=self.state.assigned_in):
                region.exposed.setdefault(self, self.state.type)
            if any(region.is_one_path for region in self.home.outward(until=self.recorder.region)):
                runtime_error(
                    f"`{self.name}` was made in a loop that branches with pypto.cond, and is used after that loop. "
                    "Declare a tensor before the loop and move the value into it"
                )

    def _change(self, state: VariableState) -> None:
        if self.home is not self.recorder.region:
            for region in self.recorder.region.outward(until=self.home):
                region.changed.setdefault(self, self.state)
        self.state, self._ever_written = state, True

    def _memory(self) -> Memory:
        self._note_read()
        buffer = self._slot().buffer
        buffer.addressed = True
        return Memory(self.name, self.recorder, buffer.ref, self.recorder.top)

    def _slot(self, wanted: TileType | None = None) -> Slot:
        """Makes the slot on first use. Until then every assignment was at home, so that is where it is filled."""
        dtype, shape = wanted = wanted or self.type
        if wanted not in self._slots:
            slot = Slot.of(self.name, wanted)
            with self.recorder.inside(self.home):
                known = self._known[0] if self._known and not self._slots else None
                slot.write(known or emit(ir.Fill(dtype, shape, as_exprs(shape), 0, undefined=True)))
            self._slots[wanted] = slot
        return self._slots[wanted]
