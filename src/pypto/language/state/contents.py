"""What one `Tensor` object holds while a kernel is recorded, and the two ways of changing it: move and store."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pypto.error import runtime_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32
from pypto.ir.nodes import Index, Tile
from pypto.language import recorder
from pypto.language.declaration import Declaration
from pypto.language.regions import Region, TileType
from pypto.language.scalar import to_exprs
from pypto.language.state.branches import only_if
from pypto.language.state.identity import Identity
from pypto.language.state.resizing import Resized, move_into_parameter
from pypto.language.state.variable import Variable
from pypto.language.state.view_writes import ViewWrites, warn_if_update_is_lost
from pypto.language.storage import Memory, Storage, static_shape


class Contents:
    """A tensor gets its storage when it is first used, and anew in each kernel that uses it."""

    def __init__(self, declared: Declaration) -> None:
        self.declared, self.identity = declared, Identity(self)
        self.storage: Storage | None = None
        self.origin: tuple[Storage, Index] | None = None  # of a view: what it was taken from, and where
        self.base: Contents | None = None  # of an in-place reshape: what it was made from
        self.is_view = False  # a snapshot that a PyTorch user may take for another name for its source
        self._view_writes: ViewWrites | None = None
        self._last_use = 0  # by the recorder's clock
        self._birth = (recording, recording.region) if (recording := recorder.active()) else None
        if recording:
            recording.note_tensor(self.identity)

    def use(self) -> Storage:
        """Where an operation's reads and stores go at this point of the kernel."""
        if recording := recorder.active():
            self._last_use = next(recording.clock)
        return self.resolved()

    def resolved(self) -> Storage:
        """The same, without counting as a use."""
        return self._own().resolved()

    def _own(self) -> Storage:
        self.storage = self.present() or self._declare(recorder.current())
        return self.storage

    def present(self) -> Storage | None:
        """The storage, unless that is left over from another kernel."""
        recording = recorder.active()
        if recording and self.storage and self.storage.recorder is not recording:
            return None
        return self.storage.in_force() if isinstance(self.storage, Resized) else self.storage

    def _declare(self, recording: recorder.Recorder, as_placeholder: bool = False) -> Storage:
        declared = self.declared
        name, dtype = str(declared.name or "local"), declared.dtype or FP32
        computed = self.storage is not None and not declared.shape and not as_placeholder
        if recorder.active() and (computed or declared.data_ptr is not None):
            runtime_error(f"`{name}` holds data from outside this kernel. Pass it as a parameter")
        home = self._birth[1] if self._birth and self._birth[0] is recording else recording.top
        if as_placeholder or not declared.shape:
            return Variable(name, recording, home)
        with recording.inside(home):
            shape = to_exprs(declared.shape, "the shape of a local tensor")
            if any(extent.high < 0 for extent in shape):
                value_error(f"the shape of `{name}` has -1, which only a parameter may have")
            if math.prod(extent.const for extent in shape if extent.is_const) > ir.MAX_EXTENT:
                value_error(f"`{name}`, of shape {list(shape)}, does not fit in memory")
            if all(extent.is_const and extent.const > 0 for extent in shape):
                return Variable(name, recording, home, TileType(dtype, static_shape(shape, name)))
            variable = Variable(name, recording, home)
            variable.refer_to(Memory.allocate(name, recording, dtype, tuple(ex.maximum(x, 0) for x in shape), home))
            return variable

    def move(self, other: Contents) -> None:
        source, declared = other.use(), self.declared
        if declared.data_ptr is not None:
            recorder.require_kernel("writing to a tensor")
        if not self.present() and not all(isinstance(x, int) and x > 0 for x in declared.shape or [0]):
            # Nothing was stored in it, so it need never have the size that it was declared with.
            self.storage = self._declare(recorder.current(), as_placeholder=True)
        target, aliases = self._own(), self._aliases()
        if isinstance(target, Resized) or (isinstance(target, Memory) and not target.is_alias):
            self.storage = move_into_parameter(target, source)
        else:
            target.receive(source)
        if isinstance(target, Variable):
            declared.format = other.declared.format
            self.origin = other.origin if target.home.actual is target.recorder.region else None
        self._repeat_write(aliases, Contents._own)

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes `value` at `index`, which is over its axes and `ir.lookup(k)`. Stray elements are dropped."""
        self.use().store(index, value, mode, lookups)
        self.origin = None
        self._repeat_write(self._aliases(), Contents.resolved)

    def note_write_into_view(self) -> None:
        if isinstance(self.storage, Variable) and not self.storage.referent:
            self._view_writes = self._view_writes or ViewWrites(self.storage)
            self._view_writes.add()

    def note_update_into(self, result: Contents) -> None:
        """`result` is what `+=` or its like gave for this tensor."""
        if isinstance(self.storage, Memory) and self.storage.ref.buffer.is_external and (tile := result.latest_tile()):
            warn_if_update_is_lost(self.storage, tile)

    def _aliases(self) -> list[Contents]:
        return [other for other in self.identity.may_be() if other.tile_type() == self.tile_type() is not None]

    def _repeat_write(self, aliases: list[Contents], storage_of: Callable[[Contents], Storage]) -> None:
        """Gives the new value to each alias that, at run time, is this very tensor."""
        recording = recorder.current()
        self.identity.last_write = recording.last_write = now = next(recording.clock)
        if self.is_view:
            self.note_write_into_view()
        for alias in aliases:
            target, kind, alias.identity.last_write = storage_of(alias), self.tile_type(), now
            if kind == alias.tile_type() or (kind and isinstance(target, Variable)):
                with only_if(recording, ex.is_zero(self.identity.at_run_time() - alias.identity.at_run_time())):
                    source = self.resolved()
                    target.assign(source.read(), source.dtype)
        if self.base is not None:
            self.base._repeat_write(self.base._aliases(), Contents.resolved)

    @property
    def is_placeholder(self) -> bool:
        if isinstance(self.storage, Variable):
            return self.storage.is_placeholder
        return self.storage is None and not self.declared.shape

    @property
    def is_local(self) -> bool:
        """Whether a move replaces its value, where that of an argument or an in-place reshape writes memory."""
        return isinstance(self._own(), Variable)

    @property
    def is_stored_where_moved(self) -> bool:
        """Whether storing every element would be the same as a move. Not so while a local stands for an alias."""
        own = self._own()
        if isinstance(own, Variable):
            return own.referent is None or not own.referent.is_static
        return isinstance(own, Memory)

    def tile_type(self) -> TileType | None:
        storage = self.resolved()
        return None if isinstance(storage, Memory) and not storage.is_live else storage.tile_type()

    def latest_tile(self) -> Tile | None:
        """The tile that a local was last given, if that is known."""
        return self.storage.latest if isinstance(self.storage, Variable) else None

    @property
    def buffer(self) -> ir.Buffer | None:
        """The buffer that holds the value, if stores fill it."""
        storage = self.resolved()
        if isinstance(storage, Variable):
            return storage.addressed_buffer
        return storage.ref.buffer if isinstance(storage, Memory) else None

    def is_exposed_in(self, body: Region, began: int) -> bool:
        """Whether the loop body, opened at the time `began`, has used what this held before it."""
        return self._last_use > began and (not isinstance(self.storage, Variable) or self.storage in body.exposed)

    def _memory(self) -> Memory | None:
        storage = self.storage.referent if isinstance(self.storage, Variable) else self.storage
        storage = storage.memory if isinstance(storage, Resized) else storage
        return storage if isinstance(storage, Memory) else None

    def _lives_in(self, buffer: ir.Buffer) -> bool:
        if memory := self._memory():
            return memory.ref.buffer is buffer
        return isinstance(self.storage, Variable) and buffer in self.storage.buffers

    def shares_memory_with(self, other: Contents) -> bool:
        """Whether this is an in-place reshape of `other`, or of the same memory."""
        memory = self._memory()
        return memory is not None and other._lives_in(memory.ref.buffer)

    def is_conversion_of(self, other: Contents) -> bool:
        """Whether this is `other` reshaped or cast, so that doing the same to it again would change nothing."""
        if self.shares_memory_with(other):
            return True
        tile = None if self.identity.last_write else self.latest_tile()
        while isinstance(tile, ir.Cast) or (isinstance(tile, ir.Remap) and _is_reshape(tile)):
            tile = tile.source
        if not isinstance(tile, ir.Load) or tile.index != ir.axes(tile.shape) or not other._lives_in(tile.ref.buffer):
            return False
        # Casts that come back to the same type may have rounded.
        kind = other.tile_type()
        return kind is not None and kind.shape == tile.shape and kind != self.tile_type()


class TensorObject:
    """All that this package knows of `Tensor`, which is built on it."""

    contents: Contents


def _is_reshape(node: ir.Remap) -> bool:
    same_size = math.prod(node.shape) == math.prod(node.source.shape)
    return same_size and node.is_full and node.index == ir.reshaped(node.source.shape, node.shape)
