"""What one `Tensor` object holds during a trace, and the two ways of changing it: move and store."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

from pypto.error import runtime_error, value_error
from pypto.ir import expr as ex
from pypto.ir import names
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32
from pypto.ir.nodes import Index, Tile
from pypto.language import grad_modes, recording, tiles
from pypto.language.argument_errors import KernelTensor
from pypto.language.regions import Region, TileType
from pypto.language.scalars.positions import to_exprs
from pypto.language.tensor.branches import only_if
from pypto.language.tensor.declaration import Declaration
from pypto.language.tensor.identity import Identity
from pypto.language.tensor.lost_writes import SnapshotWrites, refuse_if_unread
from pypto.language.tensor.resizing import Resized, after_move
from pypto.language.tensor.sharing import SNAPSHOT, ViewState
from pypto.language.tensor.storage import Memory, Storage, tile_shape
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import SharedView


class Contents:
    """A tensor gets its storage when it is first used, and anew in each kernel that uses it."""

    def __init__(self, declared: Declaration, owner: TensorObject) -> None:
        self.declared, self.identity, self._owner = declared, Identity(self), weakref.ref(owner)
        self.storage: Storage | None = None
        self._name = ""  # the first that the kernel bound it to
        self.origin: tuple[Storage, Index] | None = None  # of a view: what it was taken from, and where
        self.base: Contents | None = None  # of an in-place reshape: what it was made from
        self.sharing = ViewState()
        self._snapshot_writes: SnapshotWrites | None = None
        self.is_merged = False  # with another value, by a loop or branch
        self._last_use = 0  # by the recorder's clock
        self._birth = (recorder, recorder.region) if (recorder := recording.active()) else None
        if recorder:
            recorder.note_tensor(self.identity)

    def note_name(self, name: str) -> None:
        """Names the tensor for messages, unless it has a name."""
        self._name = self._name or name
        if name and isinstance(self.storage, Variable) and self.storage.name in names.UNNAMED:
            self.storage.name = name
            for buffer in filter(None, [*self.storage.buffers, (memory := self._memory()) and memory.ref.buffer]):
                buffer.name = name if buffer.name in names.UNNAMED else buffer.name

    def use(self) -> Storage:
        """Returns where an operation's reads and stores go at this point of the kernel."""
        if recorder := recording.active():
            self._last_use = recorder.clock.tick()
            if self.sharing.merged and self.present():
                self.sharing.merged.require_fresh()
        return self.resolved()

    def resolved(self) -> Storage:
        """Returns the storage that `use` would, without counting as a use."""
        own = self._own()
        return (self.sharing.link and self.sharing.through_base()) or own.resolved()

    @property
    def is_used(self) -> bool:
        """Whether an operation or a merge has been given this tensor."""
        return bool(self._last_use) or self.is_merged

    @property
    def last_write(self) -> int:
        return self.identity.last_write

    @property
    def has_other_names(self) -> bool:
        """Whether the program can reach this value, other than through a view of it."""
        return self._owner() is not None or self._memory() is not None or bool(self.identity.may_be())

    def _own(self) -> Storage:
        self.storage = self.present() or self._declare(recording.current())
        return self.storage

    def present(self) -> Storage | None:
        """Returns the storage, unless that is left over from another kernel."""
        recorder = recording.active()
        if recorder and self.storage and self.storage.recorder is not recorder:
            return None
        return self.storage.in_force() if isinstance(self.storage, Resized) else self.storage

    def _declare(self, recorder: recording.Recorder, as_placeholder: bool = False) -> Storage:
        declared = self.declared
        name, dtype = str(declared.name or self._name or "local"), declared.dtype or FP32
        computed = self.storage is not None and not declared.shape and not as_placeholder
        if recording.active() and (computed or declared.data_ptr is not None):
            runtime_error(f"`{name}` holds data from outside this kernel. Pass it as a parameter")
        home = self._birth[1] if self._birth and self._birth[0] is recorder else recorder.top
        if as_placeholder or not declared.shape:
            return Variable(name, recorder, home)
        with recorder.inside(home):
            shape = to_exprs(declared.shape, "the shape of a local tensor")
            if any(extent.high < 0 for extent in shape):
                value_error(f"the shape of `{name}` has -1, which only a parameter may have")
            if math.prod(extent.const for extent in shape if extent.is_const) > ir.MAX_EXTENT:
                value_error(f"`{name}`, of shape {list(shape)}, does not fit in memory")
            if all(extent.is_const and extent.const > 0 for extent in shape):
                return Variable(name, recorder, home, TileType(dtype, tile_shape(shape, name)))
            variable = Variable(name, recorder, home)
            variable.refer_to(Memory.allocate(name, recorder, dtype, tuple(ex.maximum(x, 0) for x in shape), home))
            return variable

    def move(self, other: Contents) -> None:
        source, declared = other.use(), self.declared
        if declared.data_ptr is not None:
            recording.require_kernel("writing to a tensor")
        if self.sharing.shared_link() and isinstance(view := self.resolved(), SharedView):
            if (source.dtype, source.shape) != (view.dtype, view.shape):
                value_error(
                    f"a view of {view.tile_type()} shares its memory, so it cannot take a value of "
                    f"{source.tile_type() or 'run-time shape'}. Bind the value to a name, or convert it"
                )
            value = tiles.cast(source.read(), source.dtype)
            self.store(ir.axes(value.shape), value)
            return
        if source.dtype.is_float and grad_modes.is_off():
            old, new = self.present() and self.resolved(), grad_modes.recorded(source.read())
            new = grad_modes.with_gradient_of(old.read(), new) if old and old.tile_type() == source.tile_type() else new
            source = Variable.of(new, source.dtype)
        self._before_own_write()
        if self.sharing.is_snapshot and source.tile_type() != self.tile_type():
            self.sharing.is_snapshot = False  # no memory changes its type, so the program takes it for a variable
        if not self.present() and not all(isinstance(x, int) and x > 0 for x in declared.shape or [0]):
            # Nothing was stored in it, so it need never have the size that it was declared with.
            self.storage = self._declare(recording.current(), as_placeholder=True)
        target, aliases = self._own(), self._aliases()
        if isinstance(target, Resized) or (isinstance(target, Memory) and not target.is_alias):
            (target.memory if isinstance(target, Resized) else target).receive(source)
            self.storage = after_move(target, source)
        else:
            target.receive(source)
        if isinstance(target, Variable):
            declared.format = other.declared.format
            self.origin = other.origin if target.home.actual is target.recorder.region else None
        self._repeat_write(aliases, Contents._own)

    @property
    def memory_shape(self) -> Index:
        """The shape, or that of the argument if a move has given this another."""
        return (self._memory() or self.resolved()).shape if not self.sharing.link else self.resolved().shape

    def fill(self, other: Contents, broadcast: Callable[[], None]) -> None:
        """Has `broadcast` write `other` all over this memory. An input then reads as `other`, as after a move."""
        own = self._own()
        memory = own.memory if isinstance(own, Resized) else own
        is_input = isinstance(memory, Memory) and not memory.is_alias and memory.is_loaded
        self.storage = memory
        broadcast()
        if is_input and isinstance(memory, Memory):
            self.storage = after_move(own if isinstance(own, Resized) else memory, other.use())

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes `value` at `index`, which is over its axes and `ir.lookup(k)`. Stray elements are dropped."""
        if self.sharing.shared_link() and isinstance(self.use(), SharedView):
            self.sharing.write_through(index, value, mode, lookups)
            if isinstance(snapshot := self._own(), Variable) and snapshot.is_read_in_open_loop:
                snapshot.assign(self.resolved().read(), snapshot.dtype)  # for the reads from before it was shared
            return
        self._before_own_write()
        self.use().store(index, value, mode, lookups)
        self.origin = None
        self._repeat_write(self._aliases(), Contents.resolved)

    def _before_own_write(self) -> None:
        """Checks that this tensor may be written, and cuts a snapshot's link to its base."""
        sharing = self.sharing
        if sharing.merged:
            sharing.merged.require_at_most(SNAPSHOT, "this writes")
        if link := sharing.shared_link():
            sharing.require_writable(link)
        sharing.is_snapshot |= sharing.is_seen
        sharing.detach()

    def _note_write_into_snapshot(self) -> None:
        if isinstance(self.storage, Variable) and not self.storage.referent:
            self._snapshot_writes = self._snapshot_writes or SnapshotWrites(self.storage)
            self._snapshot_writes.add()

    @property
    def is_visible(self) -> bool:
        """Whether PyTorch would let anything else see an update of this tensor."""
        memory, merged = self._memory(), self.sharing.merged
        is_argument = memory is not None and memory.ref.buffer.is_external
        return is_argument or self.sharing.is_seen or (merged is not None and merged.may_be_visible)

    def note_update_into(self, result: Contents) -> None:
        """Notes that `+=` or its like gave `result` and left this tensor as it was. Something must read `result`."""
        if merged := self.sharing.merged:
            merged.require_at_most(SNAPSHOT, "this updates")
        if self.is_visible and (tile := result.latest_tile()):
            named = self._memory() or (None if self.sharing.is_snapshot else merged)
            refuse_if_unread(tile, named.name if named else None)

    def _aliases(self) -> list[Contents]:
        others = (other for other in self.identity.may_be() if not other.sharing.shared_link())  # which `Merged` checks
        return [other for other in others if other.tile_type() == self.tile_type() is not None]

    def _repeat_write(self, aliases: list[Contents], storage_of: Callable[[Contents], Storage]) -> None:
        """Gives the new value to each alias that, at run time, is this very tensor."""
        recorder = recording.current()
        self.identity.last_write = now = recorder.clock.tick_write()
        if self.sharing.is_snapshot:
            self._note_write_into_snapshot()
        for alias in aliases:
            target, kind, alias.identity.last_write = storage_of(alias), self.tile_type(), now
            if kind == alias.tile_type() or (kind and isinstance(target, Variable)):
                with only_if(recorder, ex.is_zero(self.identity.at_run_time() - alias.identity.at_run_time())):
                    source = self.resolved()
                    target.assign(source.read(), source.dtype)
        if self.base is not None:
            if link := self.base.sharing.shared_link():
                link.refuse("an in-place reshape of a view is a copy of it, so it cannot be written")
            self.base._before_own_write()
            self.base._repeat_write(self.base._aliases(), Contents.resolved)

    @property
    def is_placeholder(self) -> bool:
        if isinstance(self.storage, Variable):
            return self.storage.is_placeholder
        return self.storage is None and not self.declared.shape

    @property
    def is_local(self) -> bool:
        """Whether a move replaces its value, where that of an argument or an in-place reshape writes memory."""
        return isinstance(self.present(), Variable | None) and not self.sharing.shared_link()

    @property
    def is_stored_where_moved(self) -> bool:
        """Whether storing every element would be the same as a move. Not so while a local stands for an alias."""
        own = self._own()
        if isinstance(own, Variable):
            return own.referent is None or not own.referent.is_tile
        return isinstance(own, Memory)

    def tile_type(self) -> TileType | None:
        storage = self.resolved()
        return None if isinstance(storage, Memory) and not storage.is_live else storage.tile_type()

    def latest_tile(self) -> Tile | None:
        """Returns the tile that a local was last given, if that is known."""
        return self.storage.latest if isinstance(self.storage, Variable) else None

    @property
    def buffer(self) -> ir.Buffer | None:
        """The buffer that holds the value, if stores fill it."""
        storage = self.resolved()
        if isinstance(storage, Variable):
            return storage.addressed_buffer
        return storage.ref.buffer if isinstance(storage, Memory) else None

    def is_exposed_in(self, body: Region, began: int) -> bool:
        """Returns whether the loop body, opened at the time `began`, has used what this held before it."""
        is_own = isinstance(self.storage, Variable) and self.storage not in body.exposed
        return self._last_use > began and not (is_own and not self.sharing.shared_link())

    def _memory(self) -> Memory | None:
        storage = self.storage.referent if isinstance(self.storage, Variable) else self.storage
        storage = storage.memory if isinstance(storage, Resized) else storage
        return storage if isinstance(storage, Memory) else None

    def _lives_in(self, buffer: ir.Buffer) -> bool:
        if memory := self._memory():
            return memory.ref.buffer is buffer
        return isinstance(self.storage, Variable) and buffer in self.storage.buffers

    def shares_memory_with(self, other: Contents) -> bool:
        """Returns whether this is an in-place reshape of `other`, or of the same memory."""
        memory = self._memory()
        return memory is not None and other._lives_in(memory.ref.buffer)

    def is_conversion_of(self, other: Contents) -> bool:
        """Returns whether this is `other` reshaped or cast, so that doing the same to it again would change nothing."""
        if self.shares_memory_with(other):
            return True
        tile = None if self.identity.last_write else self.latest_tile()
        while isinstance(tile, ir.Cast) or (isinstance(tile, ir.Remap) and tile.is_full and tile.is_reshape):
            tile = tile.source
        if not isinstance(tile, ir.Load) or tile.index != ir.axes(tile.shape) or not other._lives_in(tile.ref.buffer):
            return False
        # Casts that come back to the same type may have rounded.
        kind = other.tile_type()
        return kind is not None and kind.shape == tile.shape and kind != self.tile_type()


class TensorObject(KernelTensor):
    """All that this package knows of `Tensor`, which is built on it."""

    contents: Contents
