"""Where the contents of a `Tensor` are during a trace."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from pypto.error import not_static, runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.extents import is_dynamic
from pypto.ir.names import derived
from pypto.ir.nodes import Index, Shape, Tile
from pypto.ir.sizes import is_countable
from pypto.language import checks, grad_modes, tiles
from pypto.language.recording import Recorder, agree, current, emit, refuse_shapes, require_kernel
from pypto.language.regions import Region, TileType
from pypto.language.tensor import copying
from pypto.language.tensor.margins import Margins

Access = TypeVar("Access", ir.Load, ir.Store, ir.ReadScalar)

_WRITING_NO_MEMORY = Tile, ir.ReadScalar, ir.Get, ir.Set
_RECENT_NODES = 64


def tile_shape(shape: Index, name: str) -> Shape:
    """Returns the shape of a tensor as that of a tile, whose extents follow from the arguments' sizes."""
    sizes = []
    for axis, extent in enumerate(shape):
        if (size := current().tile_extent(extent)) is None:
            not_static(
                f"axis {axis} of `{name}` is dynamic, and computing needs a shape that follows from those of a jit "
                f"kernel's arguments. Take tiles of it with pypto.view or a slice, inside a pypto.loop: `for i in "
                f"pypto.loop(0, {name}.shape[{axis}], 64)` takes `i : i + 64` on that axis, and may overhang",
                extent.vars,
            )
        sizes.append(size)
    return tuple(sizes)


class Storage(ABC):
    """Indices are over the axes of the tile that is loaded or stored, as in the IR."""

    name: str
    recorder: Recorder

    @property
    @abstractmethod
    def dtype(self) -> DataType: ...

    @property
    @abstractmethod
    def shape(self) -> Index: ...

    @property
    def is_static(self) -> bool:
        return all(extent.is_const for extent in self.shape)

    @property
    def is_tile(self) -> bool:
        """Whether it is read and moved as one tile. A dynamic shape is, once the kernel computes on whole axes."""
        sizes = self.recorder.sizes
        return self.is_static or (sizes.has_whole_axes and sizes.covers(*self.shape))

    def valid(self) -> Index:
        return self.shape

    def tile_type(self) -> TileType | None:
        """Returns the dtype and the shape, or None if the contents cannot be read as one tile."""
        is_tile = self.is_tile and ex.ZERO not in self.shape
        return TileType(self.dtype, tile_shape(self.shape, self.name)) if is_tile else None

    def resolved(self) -> Storage:
        """Returns where reads and stores go at this point of the kernel."""
        return self

    def read(self) -> Tile:
        """Returns the whole value. That of a 16-bit tensor may still be the unrounded FP32 result of arithmetic."""
        # A tile has no empty axis, so an empty tensor becomes one element that is not valid.
        shape = tuple(max(extent, 1) for extent in tile_shape(self.shape, self.name))
        return self.load(shape, self.valid(), ir.axes(shape))

    @abstractmethod
    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        """Returns a snapshot of some elements. Lookups broadcast to `shape`."""

    @abstractmethod
    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes some elements. Lookups broadcast to the shape of `value`."""

    @abstractmethod
    def element(self, index: Index) -> Expr:
        """Returns one element, as a run-time scalar."""

    @abstractmethod
    def assign(self, value: Tile, dtype: DataType) -> None:
        """Replaces the whole value. `value` may be FP32 that stands for a 16-bit `dtype`."""

    def receive(self, source: Storage) -> None:
        """Takes the value of `source`, as `Tensor.move` does."""
        self.assign(source.read(), source.dtype)

    @abstractmethod
    def alias(self, shape: Index, dtype: DataType) -> Storage:
        """Returns the same bytes with another shape and dtype."""


@dataclass(eq=False)
class Memory(Storage):
    """An argument, a local of run-time size, or an in-place reshape: a type fixed for good, and wholly valid."""

    name: str
    recorder: Recorder
    ref: ir.Ref
    lifetime: Region
    is_alias: bool = False
    is_loaded: bool = False
    is_stored_to: bool = False
    accesses: list[tuple[ir.Load | ir.Store | ir.ReadScalar, Region]] | None = None  # if something wants a record

    @classmethod
    def allocate(cls, name: str, recorder: Recorder, dtype: DataType, shape: Index, home: Region) -> Memory:
        with recorder.inside(home):
            return cls(name, recorder, recorder.emit(ir.Allocate(ir.Buffer(name, dtype, shape))).buffer.ref, home)

    @property
    def dtype(self) -> DataType:
        return self.ref.dtype

    @property
    def shape(self) -> Index:
        return self.ref.shape

    @property
    def is_live(self) -> bool:
        return self.lifetime.actual.is_open

    def _live_ref(self) -> ir.Ref:
        if not self.is_live:
            runtime_error(
                f"`{self.name}` has a run-time size, so it ends with the loop or branch at {self.lifetime.loc}. "
                "Declare it before that"
            )
        return self.ref

    def _emit(self, node: Access) -> Access:
        if self.accesses is not None:
            self.accesses.append((node, self.recorder.region))
        return emit(node)

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        lookups, self.is_loaded = tiles.conform(lookups, shape, valid), True
        return self._emit(ir.Load(self.dtype, shape, valid, self._live_ref(), index, lookups))

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        require_kernel("writing to a tensor")
        value = grad_modes.stored(value, mode, lambda: self.load(value.shape, value.valid, index, lookups))
        self._emit(ir.Store(self._live_ref(), index, value, mode, tiles.conform(lookups, value.shape, value.valid)))
        self.is_stored_to = True

    def element(self, index: Index) -> Expr:
        # Reading an element again gives the same scalar, which is what makes `x[t[i] : t[i] + 4]` four long.
        recent = itertools.islice(reversed(self.recorder.region.nodes), _RECENT_NODES)
        for node in itertools.takewhile(lambda node: isinstance(node, _WRITING_NO_MEMORY), recent):
            if isinstance(node, ir.ReadScalar) and (node.ref, node.index) == (self.ref, index):
                return node.var.expr
        low, high = self.dtype.int_range
        var = Var(self.name, low, high) if high <= ex.HIGHEST else Var(self.name)
        return self._emit(ir.ReadScalar(var, self._live_ref(), index)).var.expr

    def assign(self, value: Tile, dtype: DataType) -> None:
        """Stores from the origin, or in row-major order if the shapes differ and the sizes agree."""
        self.require_dtype(dtype)
        if is_dynamic(value.shape):
            self.store(*self._conformed(tiles.cast(value, dtype)))
            return
        value = self.recorder.state(Margins).stored_in(self.shape, tiles.cast(value, dtype))
        shape = as_exprs(value.shape)
        copying.warn_if_reordered(self.name, self.shape, shape, self.recorder)
        surplus = ex.product(self.shape) - math.prod(value.shape)

        def store_in(target: Memory) -> None:
            target.store(ir.axes(value.shape), value)

        if len(shape) != len(self.shape):
            if self.is_alias and surplus.is_const and surplus.const and value.is_full:
                self._refuse_shape(shape)
            store_in(self.alias(shape, dtype))
        else:
            is_relaid = self.changes_layout(shape, value.valid)
            self.recorder.either(is_relaid, lambda: store_in(self.alias(shape, dtype)), lambda: store_in(self))

    def _conformed(self, value: Tile) -> tuple[Index, Tile]:
        """Returns how to store a value of dynamic shape in all of this memory. As in torch, it must broadcast to it."""
        shape = tile_shape(self.shape, self.name)

        def fits(axis: int) -> bool:
            size, length = value.shape[axis], self.recorder.tile_extent(value.valid[axis])
            if size in (1, shape[axis]):
                return True
            return agree(size if length is None else length, shape[axis])  # a partial tile may overhang

        if len(value.shape) > len(shape) or not all(map(fits, range(-len(value.shape), 0))):
            if agree(math.prod(value.shape), math.prod(shape)):  # as with static shapes, in row-major order
                copying.warn_if_reordered(self.name, self.shape, as_exprs(value.shape), self.recorder)
                return ir.axes(shape), tiles.reshape(value, shape)
            if single := [x for x in value.shape if not isinstance(x, int) and self.recorder.sizes.hint(x) == 1]:
                not_static("an axis of one element is broadcast", single[0].expr.vars)
            refuse_shapes("a value of shape {} cannot be written to all of a tensor of shape {}", value.shape, shape)
        valid = [ex.as_expr(size) for size in shape]
        for axis in range(-len(value.shape), 0):
            valid[axis] = valid[axis] if value.shape[axis] == 1 else value.valid[axis]
        return ir.axes(shape), tiles.expand(value, shape, tuple(valid))

    def changes_layout(self, shape: Index, valid: Index) -> Expr:
        """Returns 1 if a move lays out a value of this rank anew: it is as large, with rows of another length."""
        differences = [(mine, ex.truth(mine - theirs)) for mine, theirs in zip(self.shape[1:], shape[1:], strict=True)]
        is_as_large = ex.is_zero(ex.product(self.shape) - ex.product(shape))
        if any(mine.is_const and differs == ex.ONE for mine, differs in differences):
            return is_as_large
        # A tile that overhangs dynamic axes may happen to have as many, but it is then partial.
        is_whole = ex.is_zero(ex.product(valid) - ex.product(shape))
        return ex.minimum(is_as_large, is_whole, ex.maximum(0, *(differs for _, differs in differences)))

    def receive(self, source: Storage) -> None:
        if not isinstance(source, Memory) or (source.is_static and not self._is_one_copy_from(source)):
            super().receive(source)
            return
        self.require_dtype(source.dtype)
        recorder, target, origin = require_kernel("writing to a tensor"), self._live_ref(), source._live_ref()
        copying.warn_if_reordered(self.name, self.shape, source.shape, recorder)
        if source.is_stored_to:
            # A cache that is handed on after each update, which only a bare `Copy` lets the passes drop.
            copying.copy_whole(recorder, target, origin)
        else:
            copying.move(recorder, target, origin)

    def _is_one_copy_from(self, source: Memory) -> bool:
        sizes = {ex.product(self.shape), ex.product(source.shape)}
        return len(sizes) == 1 or not self.is_static

    def require_dtype(self, dtype: DataType) -> None:
        if dtype is not self.dtype:
            type_error(
                f"`{self.name}` is {self.dtype.label} and the value is {dtype.label}. Convert it with pypto.cast"
            )

    def _refuse_shape(self, shape: Index) -> NoReturn:
        value_error(f"a value of shape {list(shape)} cannot be moved into `{self.name}`, of shape {list(self.shape)}")

    def alias(self, shape: Index, dtype: DataType) -> Memory:
        # Bounds are tested by the size of a row, and of the whole if that is static, so those must not wrap.
        counted = shape if all(extent.is_const for extent in shape) else shape[1:]
        checks.require(is_countable(counted), OverflowError, f"`{self.name}` is given a shape that no memory has")
        ref, scope = ir.Ref(self._live_ref().buffer, dtype, shape), self.recorder.scalars.scope_of(shape)
        lifetime = scope if self.lifetime.actual in scope.outward() else self.lifetime
        return Memory(self.name, self.recorder, ref, lifetime, is_alias=True, accesses=self.accesses)


@dataclass(eq=False)
class DynamicView(Storage):
    """A view whose shape is known only at run time. It is read in place, by index."""

    name: str
    recorder: Recorder
    source: Storage
    offsets: Index
    extents: Index
    valid_extents: Index

    @property
    def dtype(self) -> DataType:
        return self.source.dtype

    @property
    def shape(self) -> Index:
        return self.extents

    def valid(self) -> Index:
        return self.valid_extents

    def _shifted(self, index: Index) -> Index:
        return tuple(at + offset for at, offset in zip(index, self.offsets, strict=True))

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        return self.source.load(shape, valid, self._shifted(index), lookups)

    def element(self, index: Index) -> Expr:
        return self.source.element(self._shifted(index))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        message = f"`{self.name}` is a view of run-time shape, which can only be viewed again or gathered from"
        not_static(message, (var for extent in self.extents for var in extent.vars))

    store = assign = alias = _refuse


@dataclass(eq=False)
class Choice(Storage):
    """One of two memories, as a run-time condition picked."""

    name: str
    recorder: Recorder
    condition: Expr
    record: ir.Register  # of the condition, for where that is out of scope
    then: Storage
    otherwise: Storage

    @classmethod
    def between(cls, name: str, condition: Expr, then: Storage, otherwise: Storage) -> Choice:
        record = emit(ir.Set(ir.Register(derived("choice", name), 0, 1), condition)).register
        return cls(name, then.recorder, condition, record, then, otherwise)

    @property
    def dtype(self) -> DataType:
        return self.then.dtype

    @property
    def shape(self) -> Index:
        return tuple(self._pick(a, b) for a, b in zip(self.then.shape, self.otherwise.shape, strict=True))

    def _pick(self, a: Expr, b: Expr) -> Expr:
        if a == b:
            return a
        is_visible = self.recorder.scalars.is_in_scope(self.condition)
        return ex.select(self.condition if is_visible else self.recorder.get(self.record), a, b)

    def _in_each_arm(self, write: Callable[[Storage], None]) -> None:
        self.recorder.either(self._pick(ex.ONE, ex.ZERO), lambda: write(self.then), lambda: write(self.otherwise))

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        chosen = tiles.apply("ne", tiles.position(self._pick(ex.ONE, ex.ZERO), shape, valid), 0)
        return tiles.apply(
            "where", chosen, *(x.load(shape, valid, index, lookups) for x in (self.then, self.otherwise))
        )

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        self._in_each_arm(lambda memory: memory.store(index, value, mode, lookups))

    def element(self, index: Index) -> Expr:
        return self._pick(self.then.element(index), self.otherwise.element(index))

    def assign(self, value: Tile, dtype: DataType) -> None:
        self._in_each_arm(lambda memory: memory.assign(value, dtype))

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        arms = (memory.alias(shape, dtype) for memory in (self.then, self.otherwise))
        return Choice(self.name, self.recorder, self.condition, self.record, *arms)
