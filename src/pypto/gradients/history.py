"""Keeps every version of a buffer that a loop reads much of and writes little of, in the room that the writes take.

A log has the place and the old value of each element that is written. A *version* is a length of the log. Exchanging
an entry with what the buffer holds undoes its write, and exchanging it again redoes it, so a copy of the buffer can be
wound to any version.
"""

from __future__ import annotations

from pypto.gradients.tapes import Path, Tape, TapeLayout, allocated
from pypto.gradients.writing import ProgramWriter
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, ZERO, Expr, Var
from pypto.ir.extents import is_dynamic
from pypto.ir.names import derived
from pypto.passes.copies import flat

Write = ir.Store | ir.Move

WINDING = "winding"  # the label of the loops of `wind`
_CHUNK = 4096  # elements that are numbered at a time
_DYNAMIC_WIDTH = 64


class BufferHistory:
    """The undo log of `buffer` during one statement. `writes` has each write, with the loops around it."""

    def __init__(self, buffer: ir.Buffer, depth: int, writes: dict[Write, Path]) -> None:
        self.buffer, self.depth, self.writes = buffer, depth, writes
        self.versions: dict[ir.Node, Tape] = {}  # as each of these nodes found it. None of them writes it
        counts = [write.value.elements for write in writes if not is_dynamic(write.value.shape)]
        self._width = min(counts, default=_DYNAMIC_WIDTH)  # of an entry of the log
        self._version = ir.Register(derived("history", buffer.name), 0, ir.MAX_EXTENT)

    def _entries(self, write: Write) -> Expr:
        return (ex.product(write.value.shape) + (self._width - 1)) // self._width

    def open(self, writer: ProgramWriter, layout: TapeLayout, buffer: ir.Buffer) -> None:
        """Starts the log, ahead of the statement. `buffer` is the one that the replay writes."""
        if not self.writes:
            return
        entries = sum((ex.product(layout.extents(path)) * self._entries(x) for x, path in self.writes.items()), ZERO)
        name = self._version.name
        self._places, self._values = (
            allocated(writer, ir.Buffer(name, dtype, (entries * self._width,))).ref for dtype in (INT64, buffer.dtype)
        )
        # Loading these through a store's index shows its places, even a scatter's. What is out of bounds gives 0.
        self._numbers = writer.create(ir.Buffer(name, INT64, buffer.shape), like=buffer)
        var = Var.below("chunk", trips := (buffer.ref.capacity + (_CHUNK - 1)) // _CHUNK)
        at = var.expr * _CHUNK + ir.axes((_CHUNK,))[0]
        with writer.inside([]) as body:
            numbers = writer.emit(ir.Position(INT64, (_CHUNK,), (ONE * _CHUNK,), at + 1))
            writer.emit(ir.Store(flat(self._numbers.ref), (at,), numbers))
        writer.emit(ir.Loop(var, trips, body))
        writer.emit(ir.Set(self._version, ZERO))

    def record(self, writer: ProgramWriter, write: Write) -> None:
        """Logs what `write` is about to replace."""
        shape, version = write.value.shape, self.version(writer)
        if isinstance(write, ir.Store):
            valid, ref, index, lookups = write.value.valid, write.ref, write.index, write.lookups
        else:
            valid, ref, index, lookups = write.buffer.shape, write.buffer.ref, ir.axes(shape), ()
        at = version * self._width + ir.flatten(ir.axes(shape), shape)
        for log, source in (self._places, ir.Ref(self._numbers, INT64, ref.shape)), (self._values, ref):
            writer.emit(ir.Store(log, (at,), writer.emit(ir.Load(log.dtype, shape, valid, source, index, lookups))))
        writer.emit(ir.Set(self._version, version + self._entries(write)))

    def version(self, writer: ProgramWriter) -> Expr:
        return writer.get(self._version)

    def close(self, writer: ProgramWriter, buffer: ir.Buffer) -> None:
        """Copies the buffer to `past`, after the statement. That copy is what `wind` changes."""
        self.past = writer.copy(buffer)

    def wind(self, writer: ProgramWriter, wanted: Expr) -> None:
        """Makes `past` hold version `wanted`."""
        now, shape, past = self.version(writer), (self._width,), flat(self.past.ref)
        var = Var.below("entry", trips := ex.maximum(now - wanted, wanted - now))
        entry = ex.select(ex.at_most(wanted, now), now - 1 - var.expr, now + var.expr)
        at, place = (entry * self._width + ir.axes(shape)[0],), (ir.lookup(0).expr - 1,)
        with writer.inside([]) as body:
            places = writer.emit(ir.Load(INT64, shape, (ONE * self._width,), self._places, at))
            logged, held = writer.load(self._values, at, places), writer.load(past, place, places, (places,))
            writer.emit(ir.Store(past, place, logged.tile, "set", (places,)))
            writer.emit(ir.Store(self._values, at, held.tile))
        writer.emit(ir.Loop(var, trips, body, WINDING))
        writer.emit(ir.Set(self._version, wanted))
