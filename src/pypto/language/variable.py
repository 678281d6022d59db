"""Local tensors, which are variables: `move` changes the value, and may change the type.

A variable is just its current tile for as long as straight-line code can see that. It gets a *slot* (a buffer, and
a register for each valid extent) when a loop or branch comes between a write and a read, or when it is addressed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, as_exprs
from pypto.ir.location import Location
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.recorder import Recorder, Region, emit, warn
from pypto.language.storage import Memory, Storage, read_scalar


class TileType(NamedTuple):
    dtype: DataType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype.label}{list(self.shape)}"


class State(NamedTuple):
    type: TileType | None
    assigned_in: Region  # the innermost region that is sure to have assigned it
    is_written: bool
    conflict: str = ""  # why it cannot be used


class Slot(NamedTuple):
    buffer: ir.Buffer
    valid: tuple[ir.Register, ...]


class Variable(Storage):
    def __init__(self, name: str, recorder: Recorder, home: Region, declared: TileType | None = None) -> None:
        self.name, self.recorder, self.home = name, recorder, home
        self.state = State(declared, home, is_written=False)
        self._slots: dict[TileType, Slot] = {}
        self._ever_written = False
        self._known: tuple[Tile, Region] | None = None

    @property
    def type(self) -> TileType:
        if self.state.conflict or self.state.type is None:
            runtime_error(
                self.state.conflict or f"`{self.name}` has no shape or value yet: move a tensor into it first"
            )
        return self.state.type

    @property
    def dtype(self) -> DataType:
        return self.type.dtype

    @property
    def shape(self) -> Index:
        return as_exprs(self.type.shape)

    def valid(self) -> Index:
        return self.read().valid

    def read(self) -> Tile:
        self._note_read()
        if not self.state.is_written:
            self.recorder.final_checks.append(functools.partial(self._warn_if_unwritten, self.recorder.here()))
        return self.peek()

    def peek(self) -> Tile:
        """The value, for a reader that may never look at it."""
        if self._known and self._sees(self._known[1]) and not self._is_addressed:
            return self._known[0]
        slot, (dtype, shape) = self._slot(), self.type
        valid = tuple(map(self.recorder.get, slot.valid))
        self._known = emit(ir.Load(dtype, shape, valid, slot.buffer.ref, ir.axes(shape))), self.recorder.region
        return self._known[0]

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        if self._is_addressed:
            return self._memory().load(shape, valid, index, lookups)
        return tiles.remap(tiles.cast(self.read(), self.dtype), shape, valid, index, lookups)

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        self._memory().store(index, value, mode, lookups)
        self._change(self.state._replace(is_written=True))

    def element(self, index: Index) -> Expr:
        return read_scalar(self._memory().ref, index)

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        self._change(self.state._replace(is_written=True))
        return self._memory().alias(shape, dtype)

    def assign(self, value: Tile, dtype: DataType) -> None:
        region, new = self.recorder.region, TileType(dtype, value.shape)
        if self._slots or region is not self.home.actual:
            if self.state.type and not self.state.conflict:
                self._slot()  # the value so far, for the paths that skip this assignment
            self._known = None
            self._write(self._slot(new), value)
        self._change(State(new, region, is_written=True))
        self._known = value, region

    def holds(self, buffer: ir.Buffer) -> bool:
        return any(slot.buffer is buffer for slot in self._slots.values())

    def can_become(self, memory: Memory) -> bool:
        """Whether moving `memory` in makes this another name for it: an in-place reshape, moved on every path."""
        regions = self.recorder.region.outward(until=self.home)
        return memory.is_alias and (not self.state.is_written or all(region.kind == "once" for region in regions))

    @property
    def _is_addressed(self) -> bool:
        return self.type in self._slots and self._slots[self.type].buffer.addressed

    def _sees(self, region: Region) -> bool:
        """Whether what `region` recorded is the latest here: no back edge or join lies between."""
        between = self.recorder.region.outward(until=region.actual)
        reached = region.actual is self.recorder.region or region.actual.is_open
        return reached and all(each.kind != "loop" for each in between)

    def _warn_if_unwritten(self, loc: Location) -> None:
        if not self._ever_written:
            warn(f"`{self.name}` is read, but nothing in the kernel writes it", loc)

    def _note_read(self) -> None:
        if self.state.assigned_in is not self.recorder.region:
            for region in self.recorder.region.outward(until=self.state.assigned_in):
                region.exposed.setdefault(self, self.type)
            if any(region.replayed for region in self.home.outward(until=self.recorder.region)):
                runtime_error(
                    f"`{self.name}` was made in a loop that branches with pypto.cond, and is used after that loop. "
                    "Declare a tensor before the loop and move the value into it"
                )

    def _change(self, state: State) -> None:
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
            buffer = ir.Buffer(self.name, dtype, as_exprs(shape), addressed=False)
            slot = Slot(buffer, tuple(ir.Register(f"{self.name}_valid", 0, extent) for extent in shape))
            with self.recorder.inside(self.home):
                known = self._known[0] if self._known and not self._slots else None
                self._write(slot, known or emit(ir.Fill(dtype, shape, as_exprs(shape), 0, undefined=True)))
            self._slots[wanted] = slot
        return self._slots[wanted]

    @staticmethod
    def _write(slot: Slot, value: Tile) -> None:
        emit(ir.Move(slot.buffer, tiles.cast(value, slot.buffer.dtype)))
        for register, extent in zip(slot.valid, value.valid, strict=True):
            emit(ir.Set(register, extent))


Outcome = dict[Variable, State]


def rewind(arm: Region) -> Outcome:
    """Gives the variables back the types that they had before `arm`, and says what it left them with."""
    outcome = {variable: variable.state for variable in arm.changed}
    for variable, before in arm.changed.items():
        # What was never written has no type worth restoring, and another iteration may have filled it.
        variable.state = before if before.is_written else variable.state._replace(assigned_in=before.assigned_in)
    return outcome


def join(outcomes: Sequence[Outcome], region: Region, where: str) -> None:
    """Merges the states left by alternative paths, all rewound, that meet in `region`."""
    for variable in {variable: None for outcome in outcomes for variable in outcome}:
        states = [outcome.get(variable, variable.state) for outcome in outcomes]
        types = {state.type: None for state in states if state.is_written}
        conflict = next((state.conflict for state in states if state.conflict), "")
        if len(types) > 1:
            conflict = (
                f"`{variable.name}` is {' or '.join(map(str, types))}, depending on the branch taken at {where}. "
                "Give it one shape and dtype on every path"
            )
        always = all(state.assigned_in is not variable.state.assigned_in for state in states)
        variable.state = State(next(iter(types)), region if always else variable.state.assigned_in, True, conflict)


def close_loop(body: Region) -> None:
    """Checks that what the next iteration reads has the type that this one left."""
    for variable, before in body.changed.items():
        state, read_as = variable.state, body.exposed.get(variable)
        if read_as and (state.conflict or read_as != state.type):
            runtime_error(state.conflict or changing_type(variable.name, read_as, state.type, body))
        if state.type == before.type:
            variable.state = state._replace(assigned_in=before.assigned_in)


def changing_type(name: str, before: object, after: object, body: Region) -> str:
    return (
        f"`{name}` is read as {before} in the loop at {body.loc}, but the body leaves it {after}. "
        "What one iteration hands to the next must keep its shape and dtype"
    )
