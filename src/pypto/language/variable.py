"""Local tensors, which are variables: `move` changes the value, and may change the type.

A variable is just its current tile for as long as straight-line code can see that. It gets a *slot* (a buffer, and
a register for each valid extent) when a loop or branch comes between a write and a read, or when it is addressed.

Moving an in-place reshape in copies nothing: the variable *borrows* that memory. If paths with other values turn
out to meet this one, the copy is made after all.
"""

from __future__ import annotations

import dataclasses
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
from pypto.language.storage import Memory, Storage, static_shape


class TileType(NamedTuple):
    dtype: DataType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype.label}{list(self.shape)}"


class State(NamedTuple):
    type: TileType | None  # None for a placeholder, and for a run-time shape
    assigned_in: Region  # the innermost region that is sure to have assigned it
    is_written: bool
    conflict: str = ""  # why it cannot be used


class Slot(NamedTuple):
    buffer: ir.Buffer
    valid: tuple[ir.Register, ...]


class Loan(NamedTuple):
    memory: Memory
    region: Region  # where it was moved in
    loc: Location
    is_sole: bool  # no path gives the variable another value


class Variable(Storage):
    def __init__(self, name: str, recorder: Recorder, home: Region, declared: TileType | None = None) -> None:
        self.name, self.recorder, self.home = name, recorder, home
        self.state = State(declared, home, is_written=False)
        self._slots: dict[TileType, Slot] = {}
        self._ever_written = False
        self._known: tuple[Tile, Region] | None = None
        self._loan: Loan | None = None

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
    def borrowed(self) -> Memory | None:
        return self._loan.memory if self._loan and not self.state.conflict else None

    @property
    def dtype(self) -> DataType:
        return self.borrowed.dtype if self.state.type is None and self.borrowed else self.type.dtype

    @property
    def shape(self) -> Index:
        return self.borrowed.shape if self.state.type is None and self.borrowed else as_exprs(self.type.shape)

    def valid(self) -> Index:
        self._note_read()
        if self._known and self._sees(self._known[1]):
            return self._known[0].valid
        return tuple(map(self.recorder.get, self._slot().valid))

    def resolved(self) -> Storage:
        if self._loan and self._is_certain(self._loan):
            self._note_read()
            return self._loan.memory
        self._repay()
        return self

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
        return self._memory().element(index)

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        self._change(self.state._replace(is_written=True))
        return self._memory().alias(shape, dtype)

    def assign(self, value: Tile, dtype: DataType) -> None:
        self._end_loan()
        region, new = self.recorder.region, TileType(dtype, value.shape)
        if self._slots or region is not self.home.actual:
            self._keep_for_other_paths()
            self._write(self._slot(new), value)
        self._change(State(new, region, is_written=True))
        self._known = value, region

    def receive(self, source: Storage) -> None:
        loan = self._loan
        if loan and isinstance(source, Memory) and source.ref == loan.memory.ref and loan.region.actual.is_open:
            return
        if loan and self._must_write_through(loan):
            loan.memory.receive(source)
        elif isinstance(source, Memory) and source.is_alias:
            self.borrow(source)
        elif isinstance(source, Memory) and not source.is_static:
            copy = Memory.allocate(
                self.name, self.recorder, source.dtype, source.shape, self.recorder.scope_of(source.shape)
            )
            copy.receive(source)
            self.borrow(copy)
        else:
            super().receive(source)

    def borrow(self, memory: Memory) -> None:
        """Makes this another name for `memory`."""
        region, previous = self.recorder.region, self._loan
        again = previous is not None and previous.is_sole and previous.memory.ref == memory.ref
        is_sole = again or not self.state.is_written or region is self.home.actual
        kind = None
        if memory.is_static and all(shape := static_shape(memory.shape, self.name)):
            kind = TileType(memory.dtype, shape)
        if again:
            self._loan = None
        self._end_loan()
        if kind and self._slots:  # a read that is already recorded may come next, round a loop
            self.assign(memory.read(), memory.dtype)
        else:
            if not is_sole:
                self._keep_for_other_paths()
            self._change(State(kind, region, is_written=True))
        self._known = None
        self._loan = Loan(dataclasses.replace(memory, accesses=[]), region, self.recorder.here(), is_sole)

    def settle_in(self, region: Region) -> None:
        """Makes now any copy that might later be wanted in `region`, which is about to be rearranged."""
        if self._loan and self._loan.memory.is_static and region in self._loan.region.outward():
            self._repay()

    @property
    def addressed_buffer(self) -> ir.Buffer | None:
        return self._slots[self.type].buffer if self._is_addressed else None

    def holds(self, buffer: ir.Buffer) -> bool:
        return any(slot.buffer is buffer for slot in self._slots.values())

    def _is_certain(self, loan: Loan) -> bool:
        """Whether every path to this point leaves the variable borrowing."""
        if self.state.conflict or loan.region.actual.is_open:
            return not self.state.conflict
        # The rest of an open loop may yet assign something that comes round to here.
        may_come_round = any(each.kind == "loop" and each.is_open for each in loan.region.outward(until=self.home))
        return loan.is_sole and not (may_come_round and loan.memory.is_static)

    def _must_write_through(self, loan: Loan) -> bool:
        """Memory of run-time shape fits no slot, so it cannot be exchanged on only some paths."""
        between = [each for each in self.recorder.region.outward(until=loan.region) if each.kind != "once"]
        if loan.memory.is_static or not loan.region.actual.is_open or not between:
            return False
        return not loan.memory.is_alias or any(each.kind == "loop" and self in each.exposed for each in between)

    def _end_loan(self) -> None:
        if self._loan and self._loan.region.actual is self.recorder.region:
            self._loan = None
            self.state = self.state._replace(type=self.state.type if self._slots else None)
        self._repay()

    def _repay(self) -> None:
        """Copies the borrowed memory after all, and turns to the copy the accesses that a later move can reach."""
        loan, self._loan = self._loan, None
        if loan is None or not loan.memory.is_static or not loan.memory.is_live:
            return
        slot = self._slot(TileType(loan.memory.dtype, static_shape(loan.memory.shape, self.name)))
        loops = {each for each in self.recorder.region.outward(until=loan.region) if each.kind == "loop"}
        places = [loan.region]
        for node, region in loan.memory.accesses or ():
            if loops.intersection(region.outward()):
                node.ref, slot.buffer.addressed = dataclasses.replace(node.ref, buffer=slot.buffer), True
            elif isinstance(node, ir.Store):  # it may be in an unfinished statement, which comes after the first copy
                places += (each for each in region.outward(until=loan.region) if each.parent and each.parent.is_open)
        for region in dict.fromkeys(each.actual for each in places):
            with self.recorder.inside(region, loan.loc):
                self._write(slot, loan.memory.read())

    def _keep_for_other_paths(self) -> None:
        if self.state.type and not self.state.conflict:
            self._slot()
        self._known = None

    @property
    def _is_addressed(self) -> bool:
        return self.type in self._slots and self._slots[self.type].buffer.addressed

    def _sees(self, region: Region) -> bool:
        """Whether what `region` recorded is the latest here: no back edge or join lies between."""
        if (region := region.actual) is self.recorder.region:
            return True
        return region.is_open and all(each.kind != "loop" for each in self.recorder.region.outward(until=region))

    def _warn_if_unwritten(self, loc: Location) -> None:
        if not self._ever_written:
            warn(f"`{self.name}` is read, but nothing in the kernel writes it", loc)

    def _note_read(self) -> None:
        if self.state.assigned_in is not self.recorder.region:
            for region in self.recorder.region.outward(until=self.state.assigned_in):
                region.exposed.setdefault(self, self.state.type)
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
