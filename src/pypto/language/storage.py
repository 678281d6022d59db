"""Where the contents of a `Tensor` are while a kernel is recorded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.nodes import Index, Shape, Tile
from pypto.language import tiles
from pypto.language.recorder import Recorder, Region, emit, require_kernel


def static_shape(shape: Index, name: str) -> Shape:
    for axis, extent in enumerate(shape):
        if not extent.is_const:
            value_error(
                f"axis {axis} of `{name}` is dynamic, and computing needs a static shape. "
                "Take tiles of it with pypto.view or a slice, inside a pypto.loop"
            )
    return tuple(extent.const for extent in shape)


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

    def valid(self) -> Index:
        return self.shape

    def read(self) -> Tile:
        """The whole value. That of a 16-bit tensor may still be the unrounded FP32 result of arithmetic."""
        # A tile has no empty axis, so an empty tensor becomes one element that is not valid.
        shape = tuple(max(extent, 1) for extent in static_shape(self.shape, self.name))
        return self.load(shape, self.valid(), ir.axes(shape))

    @abstractmethod
    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        """A snapshot of some elements. Lookups broadcast to `shape`."""

    @abstractmethod
    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes some elements. Lookups broadcast to the shape of `value`."""

    @abstractmethod
    def element(self, index: Index) -> Expr:
        """One element, as a run-time scalar."""

    @abstractmethod
    def assign(self, value: Tile, dtype: DataType) -> None:
        """`move`. `value` may be FP32 that stands for a 16-bit `dtype`."""

    @abstractmethod
    def alias(self, shape: Index, dtype: DataType) -> Storage:
        """The same bytes, seen otherwise."""


def read_scalar(ref: ir.Ref, index: Index) -> Expr:
    low, high = ref.dtype.int_range
    var = Var(ref.buffer.name, low, high) if high <= ex.HIGHEST else Var(ref.buffer.name)
    return emit(ir.ReadScalar(var, ref, index)).var.expr


@dataclass(eq=False)
class Memory(Storage):
    """An argument, a local of run-time size, or an in-place reshape: a type fixed for good, and wholly valid."""

    name: str
    recorder: Recorder
    ref: ir.Ref
    lifetime: Region
    is_alias: bool = False

    @property
    def dtype(self) -> DataType:
        return self.ref.dtype

    @property
    def shape(self) -> Index:
        return self.ref.shape

    def _live_ref(self) -> ir.Ref:
        if not self.lifetime.actual.is_open and self.lifetime is not self.recorder.top:
            runtime_error(
                f"`{self.name}` has a run-time size, so it ends with the loop or branch at {self.lifetime.loc}"
            )
        return self.ref

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        return emit(ir.Load(self.dtype, shape, valid, self._live_ref(), index, tiles.conform(lookups, shape, valid)))

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        lookups = tiles.conform(lookups, value.shape, value.valid)
        require_kernel("writing to a tensor").emit(ir.Store(self._live_ref(), index, value, mode, lookups))

    def element(self, index: Index) -> Expr:
        return read_scalar(self._live_ref(), index)

    def assign(self, value: Tile, dtype: DataType) -> None:
        self.require_dtype(dtype)
        size = ex.product(self.shape)
        in_order = len(value.shape) != len(self.shape) or size == ex.as_expr(math.prod(value.shape))
        if in_order and size.is_const and size.const != math.prod(value.shape):
            self._refuse_shape(as_exprs(value.shape))
        target = self.alias(as_exprs(value.shape), dtype) if in_order else self
        target.store(ir.axes(value.shape), tiles.cast(value, dtype))

    def copy_from(self, other: Memory) -> None:
        """`move` of one whole buffer into another, which costs nothing where the launch finds them to be one."""
        self.require_dtype(other.dtype)
        sizes = [ex.product(each.shape) for each in (self, other)]
        if len(self.shape) == len(other.shape) and all(size.is_const for size in sizes) and sizes[0] != sizes[1]:
            self.assign(other.read(), other.dtype)
        elif all(size.is_const for size in sizes) and sizes[0] != sizes[1]:
            self._refuse_shape(other.shape)
        else:
            require_kernel("writing to a tensor").emit(ir.Copy(self._live_ref().buffer, other._live_ref().buffer))

    def require_dtype(self, dtype: DataType) -> None:
        if dtype is not self.dtype:
            type_error(
                f"`{self.name}` is {self.dtype.label} and the value is {dtype.label}. Convert it with pypto.cast"
            )

    def _refuse_shape(self, shape: Index) -> NoReturn:
        value_error(f"a value of shape {list(shape)} cannot be moved into `{self.name}`, of shape {list(self.shape)}")

    def alias(self, shape: Index, dtype: DataType) -> Memory:
        lifetime = self.lifetime if all(extent.is_const for extent in shape) else self.recorder.scope_of(shape)
        lifetime = max(lifetime, self.lifetime, key=lambda region: sum(1 for _ in region.outward()))
        return Memory(self.name, self.recorder, ir.Ref(self._live_ref().buffer, dtype, shape), lifetime, is_alias=True)


@dataclass(eq=False)
class Window(Storage):
    """A view whose shape is known only at run time. It cannot be a tile, so it is read in place, by index."""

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
        value_error(f"`{self.name}` is a view of run-time shape, which can only be viewed again or gathered from")

    store = assign = alias = _refuse


@dataclass(eq=False)
class Choice(Storage):
    """One of two memories, as a run-time condition picked."""

    name: str
    recorder: Recorder
    condition: Expr
    then: Storage
    otherwise: Storage

    @property
    def dtype(self) -> DataType:
        return self.then.dtype

    @property
    def shape(self) -> Index:
        return tuple(self._pick(a, b) for a, b in zip(self.then.shape, self.otherwise.shape, strict=True))

    def _pick(self, a: Expr, b: Expr) -> Expr:
        self.recorder.require_in_scope(self.condition)
        return ex.select(self.condition, a, b)

    def _in_each_arm(self, method: str, *arguments: object) -> None:
        arms = []
        for memory in (self.then, self.otherwise):
            arms.append(self.recorder.open("arm"))
            getattr(memory, method)(*arguments)
            self.recorder.close(arms[-1])
        emit(ir.If(self._pick(ex.ONE, ex.ZERO), arms[0].nodes, arms[1].nodes))

    def load(self, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = ()) -> Tile:
        chosen = tiles.apply("ne", tiles.position(self._pick(ex.ONE, ex.ZERO), shape, valid), 0)
        return tiles.apply(
            "where", chosen, *(x.load(shape, valid, index, lookups) for x in (self.then, self.otherwise))
        )

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        self._in_each_arm("store", index, value, mode, lookups)

    def element(self, index: Index) -> Expr:
        return self._pick(self.then.element(index), self.otherwise.element(index))

    def assign(self, value: Tile, dtype: DataType) -> None:
        self._in_each_arm("assign", value, dtype)

    def alias(self, shape: Index, dtype: DataType) -> Storage:
        arms = (memory.alias(shape, dtype) for memory in (self.then, self.otherwise))
        return Choice(self.name, self.recorder, self.condition, *arms)
