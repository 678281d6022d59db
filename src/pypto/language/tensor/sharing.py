"""Which tensors share memory at each point of a kernel, and what happens when one of them is read or written."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Protocol

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.ir.names import derived
from pypto.ir.nodes import Index, Tile
from pypto.language import checks, grad_modes, recording, tiles
from pypto.language.tensor.storage import Storage
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import Link, SharedView, contiguous_strides, index_in, strides_of

# What a tensor that a loop or branch merged may turn out to be. Each needs more care than the one before.
OWN_VALUE, SNAPSHOT, SHARED = range(3)


class Holder(Protocol):
    """`Contents`, as far as its sharing is concerned."""

    sharing: ViewState

    @property
    def last_write(self) -> int: ...
    @property
    def has_other_names(self) -> bool: ...
    def use(self) -> Storage: ...
    def resolved(self) -> Storage: ...
    def store(self, index: Index, value: Tile, mode: ir.StoreMode = ..., lookups: Sequence[Tile] = ...) -> None: ...


class ViewState:
    """One tensor's ties to the tensor that it is a view of, and to those that are views of it."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self.base: Holder | None = None
        self.is_snapshot = False  # of memory that the program can still see, and PyTorch would have written
        self.merged: Merged | None = None
        self._views: weakref.WeakSet[ViewState] = weakref.WeakSet()

    def attach(self, tile: Tile, base: Holder, at: Tile | Index, is_detached: bool, stops: ir.Stops = None) -> None:
        """Makes this a view of `base`, shared if that is.

        `at` is the index at which `tile` was loaded from `base`, or else the whole of `base`, from which it was made.
        """
        index, is_loaded = (index_in(tile, at), False) if isinstance(at, Tile) else (at, True)
        source, outer, recorder = base.resolved(), base.sharing, recording.current()
        base_strides = outer.link.strides if outer.link else contiguous_strides(source.shape)
        if (strides := strides_of(tile.shape, index, source.shape, base_strides)) is not None:
            birth, kind = recorder.clock.tick(), (source.dtype, source.shape)
            is_shared, place = bool(outer.link and outer.link.is_shared), (recorder.region, recorder.here())
            self.link = Link(tile, index, strides, kind, birth, *place, is_loaded, is_shared, is_detached, stops)
            self.base = base
            outer._views.add(self)

    def detach(self) -> None:
        self.link = self.base = None

    @property
    def is_seen(self) -> bool:
        """Whether this is a view, and anything but it can still read or write its base."""
        base = self.base
        return base is not None and (base.has_other_names or len(base.sharing._views) > 1 or base.sharing.is_seen)

    @property
    def is_stale(self) -> bool:
        """Whether the base has been written since the view was made."""
        if not (self.link and self.base):
            return False
        return self.base.last_write > self.link.birth or self.base.sharing.is_stale

    def shared_link(self) -> Link | None:
        """Returns the link of a shared view. A view whose base nothing else can reach becomes a plain local."""
        link = self.link
        if link and link.is_shared and not (link.is_pinned or self.is_seen or self.is_stale):
            self.detach()
        return self.link if link and link.is_shared else None

    def through_base(self, is_passed_on: bool = False) -> Storage | None:
        """Returns the storage that reads a shared view from its base, or None if its own snapshot is to be read.

        If `is_passed_on`, this is a snapshot without a name, such as `x[0]` in `x[0].view(2, 2)`.
        """
        link = self.link if is_passed_on and self.is_seen else self.shared_link()
        if not (link and self.base):
            return None
        source = self.base.resolved()
        if not self.base.has_other_names:
            source = self.base.sharing.through_base(is_passed_on=True) or source
        if (source.tile_type() or not isinstance(source, Variable)) and (source.dtype, source.shape) == link.base_type:
            if self._can_follow(link):
                link.is_pinned = True
                return SharedView(link, source)
            self._require_fresh(link)
        return None  # a local that has taken a value of another type is no longer the memory that was viewed

    @staticmethod
    def _can_follow(link: Link) -> bool:
        return link.index is not None and all(map(recording.current().scalars.is_in_scope, link.exprs))

    def _require_fresh(self, link: Link) -> None:
        """Refuses a view that cannot be read anew, if its base has changed or a loop may yet change it."""

        def check() -> None:
            if self.is_stale:
                link.refuse("this view's base has been written since, and the view cannot follow it here")

        check()
        recorder = recording.current()
        if any(region.kind == "loop" for region in recorder.region.outward(until=link.region)):
            recorder.final_checks.append(check)

    def share(self) -> None:
        """Makes a snapshot share its base's memory from now on, as it always would in PyTorch."""
        if self.merged:
            self.merged.require_at_most(OWN_VALUE, "this updates")
        if self.link and self.is_seen:
            self.link.is_shared = True

    def require_writable(self, link: Link) -> None:
        if not self._can_follow(link):
            link.refuse("a write cannot reach this view's base from here")
        axes = zip(link.strides, link.tile.shape, link.tile.valid, strict=True)
        if any(stride == 0 and extent > 1 and valid.high > 1 for stride, extent, valid in axes):
            link.refuse("several elements of this view are one element of its base, so it cannot be written")

    def write_through(self, index: Index, value: Tile, mode: ir.StoreMode, lookups: Sequence[Tile]) -> None:
        """Stores to a shared view."""
        link, base = self.link, self.base
        assert link and base
        self.require_writable(link)
        valid, in_base = link.in_base(value.shape, value.valid, index)
        base.sharing.share()
        value = tiles.bitcast(tiles.expand(value, value.shape, valid), link.base_type[0])
        with grad_modes.off(link.stops) if link.is_detached else contextlib.nullcontext():
            base.store(in_base, value, mode, lookups)

    def kind(self) -> Expr:
        """Returns `OWN_VALUE`, `SNAPSHOT` or `SHARED`."""
        if self.merged:
            return recording.current().get(self.merged.kind)
        return ex.as_expr(OWN_VALUE if not self.is_seen else SHARED if self.shared_link() else SNAPSHOT)


class Merged:
    """The views among the tensors that a loop or branch merges. The merged tensor is a copy, which shares nothing."""

    def __init__(self, name: str) -> None:
        self.kind = ir.Register(derived("identity", name), OWN_VALUE, SHARED)
        self.name, self._views = name, list[ViewState]()
        self.may_be_visible = False  # on some path it is an argument, or a view of what the program can still see

    def put(self, sharing: ViewState, kind: Expr, is_visible: bool) -> None:
        self.may_be_visible |= is_visible
        recording.emit(ir.Set(self.kind, kind))
        self._views += sharing.merged._views if sharing.merged else [sharing] * (kind == ex.as_expr(SHARED))

    def copy(self) -> Merged:
        """Returns a copy for one read of the phi, which may be written again while that tensor lives."""
        result = Merged(self.name)
        recording.emit(ir.Set(result.kind, recording.current().get(self.kind)))
        result._views, result.may_be_visible = list(dict.fromkeys(self._views)), self.may_be_visible
        return result

    def require_at_most(self, kind: int, action: str) -> None:
        checks.require(
            ex.at_most(recording.current().get(self.kind), ex.as_expr(kind)),
            RuntimeError,
            f"{action} `{self.name}`, a view that a run-time loop or branch has rebound, and which is a copy since. "
            "Use the view on each path, or take its `clone()`",
        )

    def require_fresh(self) -> None:
        if any(view.is_stale for view in self._views):
            self.require_at_most(SNAPSHOT, "the base has been written, and this reads")
