"""The `Tensor` object: its declaration, its attributes, and the ways in which its contents change."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NoReturn, Self

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, DataType
from pypto.ir.expr import Expr
from pypto.ir.nodes import Index, Tile
from pypto.language import ops, recorder, tiles
from pypto.language.branches import only_if
from pypto.language.enums import CachePolicy, StatusType, TileOpFormat
from pypto.language.methods import TensorMethods
from pypto.language.resizing import Resized, move_into_parameter
from pypto.language.scalar import Symbol, SymbolicScalar, SymInt, from_expr, is_scalar, to_exprs
from pypto.language.storage import Memory, Storage, static_shape
from pypto.language.variable import TileType, Variable

MAX_RANK = 16

Extent = SymInt | StatusType | EllipsisType

_FIELD_KINDS: dict[str, type | tuple[type, ...]] = {
    "shape": (list, tuple),
    "dtype": DataType,
    "format": TileOpFormat,
    "name": str,
}
_ids = itertools.count()


def _checked_shape(shape: object) -> list[Extent]:
    if not isinstance(shape, list | tuple):
        type_error(f"a shape must be a list or tuple, not {type(shape).__name__}")
    if len(shape) > MAX_RANK:
        value_error(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    for position, extent in enumerate(shape):
        if extent is ... or isinstance(extent, StatusType):
            if not isinstance(shape, list):
                type_error("a shape with STATIC, DYNAMIC or `...` must be a list, not a tuple")
            if extent is ... and position != len(shape) - 1:
                value_error("`...` may only end a shape")
        elif not is_scalar(extent):
            type_error(f"an extent must be an int or a SymbolicScalar, not {type(extent).__name__}")
        elif SymbolicScalar(extent).expr.high < -1:
            value_error(f"an extent cannot be {extent}; -1 marks a dynamic axis")
    return [from_expr(SymbolicScalar(extent).expr) if is_scalar(extent) else extent for extent in shape]


def _is_reshape(node: ir.Remap) -> bool:
    same_size = math.prod(node.shape) == math.prod(node.source.shape)
    return same_size and node.is_full and node.index == ir.reshaped(node.source.shape, node.shape)


class Tensor(TensorMethods):
    """A tensor variable. In a signature it describes an argument; in a kernel it declares an unwritten local."""

    def __init__(
        self,
        shape: Sequence[Extent] | None = None,
        dtype: DataType | None = None,
        name: str = "",
        format: TileOpFormat | None = None,
        data_ptr: int | None = None,
        device: object = None,
        ori_shape: Sequence[int] | None = None,
    ) -> None:
        if not isinstance(dtype, DataType | None) or not isinstance(format, TileOpFormat | None):
            type_error(f"expected a pypto DataType and TileOpFormat, got {dtype!r} and {format!r}")
        self.declared_shape = [] if shape is None else _checked_shape(shape)
        self.declared_dtype, self.declared_format = dtype, format
        self.name, self.id = name, next(_ids)
        self.data_ptr, self.device, self.ori_shape = data_ptr, device, ori_shape
        self.last_use = self.last_write = 0  # by the recorder's clock
        # After a run-time branch or loop a name may stand for any of several objects. It then gets an object of
        # its own, with the id of the real one in a register, and writes are passed on within the family.
        self.identity: ir.Register | None = None
        self.family: weakref.WeakValueDictionary[int, Tensor] | None = None  # by id: a set would call `==`
        self.origin: tuple[Storage, Index] | None = None  # of a view: what it was taken from, and where
        self.base: Tensor | None = None  # of an in-place reshape: what it was made from
        self._policies: dict[CachePolicy, bool] = {}
        self._storage: Storage | None = None
        self._birth = (recording, recording.region) if (recording := recorder.active()) else None
        if recording and recording.census is not None:
            recording.census[self.id] = self

    def __class_getitem__(cls, items: object) -> TensorAnnotation:
        fields: dict[str, Any] = {}
        for item in items if isinstance(items, tuple) and not all(map(is_scalar, items)) else (items,):
            if isinstance(item, dict):
                fields |= {key: item[key] for key in _FIELD_KINDS if key in item}
            fields |= {key: item for key, kind in _FIELD_KINDS.items() if isinstance(item, kind)}
        return TensorAnnotation(**fields)

    @classmethod
    def holding(cls, storage: Storage, format: TileOpFormat | None = None) -> Self:
        tensor = cls(name=storage.name, format=format)
        tensor._storage = storage
        return tensor

    @classmethod
    def of(cls, tile: Tile, dtype: DataType | None = None, format: TileOpFormat | None = None) -> Self:
        """A new tensor. With a 16-bit `dtype`, `tile` may be FP32, which is rounded when something needs that."""
        recording = recorder.current()
        variable = Variable("tile", recording, recording.region)
        variable.assign(tile, dtype or tile.dtype)
        return cls.holding(variable, format)

    def become(self, storage: Storage) -> None:
        """Makes this declaration a parameter."""
        self._storage = storage

    @property
    def storage(self) -> Storage:
        """The contents, for an operation that uses them."""
        if recording := recorder.active():
            self.last_use = next(recording.clock)
        return self.contents()

    def contents(self) -> Storage:
        """The same, without counting as a use."""
        return self._own().resolved()

    def _own(self) -> Storage:
        self._storage = self._present() or self._declare(recorder.current())
        return self._storage

    def _present(self) -> Storage | None:
        """The storage, unless that is left over from another kernel."""
        recording = recorder.active()
        if recording and self._storage and self._storage.recorder is not recording:
            return None
        return self._storage.in_force() if isinstance(self._storage, Resized) else self._storage

    def _declare(self, recording: recorder.Recorder, as_placeholder: bool = False) -> Storage:
        name, dtype = str(self.name or "local"), self.declared_dtype or FP32
        computed = self._storage is not None and not self.declared_shape and not as_placeholder
        if recorder.active() and (computed or self.data_ptr is not None):
            runtime_error(f"`{name}` holds data from outside this kernel. Pass it as a parameter")
        home = self._birth[1] if self._birth and self._birth[0] is recording else recording.top
        if as_placeholder or not self.declared_shape:
            return Variable(name, recording, home)
        with recording.inside(home):
            shape = to_exprs(self.declared_shape, "the shape of a local tensor")
            if any(extent.high < 0 for extent in shape):
                value_error(f"the shape of `{name}` has -1, which only a parameter may have")
            if math.prod(extent.const for extent in shape if extent.is_const) > ir.MAX_EXTENT:
                value_error(f"`{name}`, of shape {list(shape)}, does not fit in memory")
            if all(extent.is_const and extent.const > 0 for extent in shape):
                return Variable(name, recording, home, TileType(dtype, static_shape(shape, name)))
            variable = Variable(name, recording, home)
            variable.borrow(Memory.allocate(name, recording, dtype, tuple(ex.maximum(x, 0) for x in shape), home))
            return variable

    @functools.cached_property
    def axis_symbols(self) -> dict[int, Symbol]:
        """What stands for each axis that was declared as -1, until this becomes a parameter."""
        sizes = self.ori_shape or [0] * len(self.declared_shape)
        dynamic = (axis for axis, extent in enumerate(self.declared_shape) if isinstance(extent, int) and extent == -1)
        return {axis: Symbol(f"{self.name or 'tensor'}_dim{axis}", sizes[axis]) for axis in dynamic}

    @property
    def shape(self) -> list[Any]:
        """An int for each static axis and a SymbolicScalar for each dynamic one."""
        if (storage := self._present() or (None if self.declared_shape else self._storage)) is None:
            symbols = {axis: SymbolicScalar.of(symbol.expr) for axis, symbol in self.axis_symbols.items()}
            return [symbols.get(axis, extent) for axis, extent in enumerate(self.declared_shape)]
        return [] if self.is_empty() else [from_expr(extent) for extent in storage.shape]

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        """The run-time extents of the corner that holds data."""
        if not recorder.active() and self._storage is None:
            return [SymbolicScalar(extent) for extent in self.shape]
        return [] if self.is_empty() else [SymbolicScalar.of(extent) for extent in self.storage.valid()]

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DataType:
        storage = self._present() or (None if self.declared_shape else self._storage)
        return storage.dtype if storage and not self.is_empty() else self.declared_dtype or FP32

    @property
    def format(self) -> TileOpFormat:
        return self.declared_format or TileOpFormat.TILEOP_ND

    @property
    def is_local(self) -> bool:
        """Whether a move replaces its value, where that of an argument or an in-place reshape writes memory."""
        return isinstance(self._own(), Variable)

    def is_empty(self) -> bool:
        """Whether this is a placeholder that nothing has been moved into."""
        if isinstance(self._storage, Variable):
            return self._storage.is_placeholder
        return self._storage is None and not self.declared_shape

    @property
    def is_declaration(self) -> bool:
        """Whether it has only been declared, and nothing has used it."""
        return self._storage is None

    def copy(self, name: str = "") -> Tensor:
        """A new, unwritten tensor of the same shape, dtype and format."""
        return Tensor(self.shape, self.dtype, name, self.format)

    def set_cache_policy(self, policy: CachePolicy, value: bool) -> None:
        self._policies[policy] = bool(value)

    def get_cache_policy(self, policy: CachePolicy) -> bool:
        return self._policies.get(policy, False)

    def static_type(self) -> TileType | None:
        """None unless it has one static shape and dtype, and can be read here."""
        storage = self.contents()
        if isinstance(storage, Variable):
            return None if storage.state.conflict else storage.state.type
        if not storage.is_static or (isinstance(storage, Memory) and not storage.is_live):
            return None
        return TileType(storage.dtype, shape) if all(shape := static_shape(storage.shape, storage.name)) else None

    def is_inherited_by(self, body: recorder.Region, began: int) -> bool:
        """Whether the loop body, opened at the time `began`, has used what this held before it."""
        return self.last_use > began and (not isinstance(self._storage, Variable) or self._storage in body.exposed)

    def _memory(self) -> Memory | None:
        storage = self._storage.borrowed if isinstance(self._storage, Variable) else self._storage
        storage = storage.memory if isinstance(storage, Resized) else storage
        return storage if isinstance(storage, Memory) else None

    @property
    def storage_buffer(self) -> ir.Buffer | None:
        """The buffer that holds the value, if stores fill it."""
        storage = self.contents()
        if isinstance(storage, Variable):
            return storage.addressed_buffer
        return storage.ref.buffer if isinstance(storage, Memory) else None

    def _lives_in(self, buffer: ir.Buffer) -> bool:
        if memory := self._memory():
            return memory.ref.buffer is buffer
        return isinstance(self._storage, Variable) and self._storage.holds(buffer)

    def shares_memory_with(self, other: Tensor) -> bool:
        """Whether this is an in-place reshape of `other`, or of the same memory."""
        memory = self._memory()
        return memory is not None and other._lives_in(memory.ref.buffer)

    def latest_tile(self) -> Tile | None:
        """The tile that a local was last given, if that is known."""
        return self._storage.latest if isinstance(self._storage, Variable) else None

    def restates(self, other: Tensor) -> bool:
        """Whether this is `other` reshaped or cast, so that doing the same to it again would change nothing."""
        if self.shares_memory_with(other):
            return True
        tile = None if self.last_write else self.latest_tile()
        while isinstance(tile, ir.Cast) or (isinstance(tile, ir.Remap) and _is_reshape(tile)):
            tile = tile.source
        if not isinstance(tile, ir.Load) or tile.index != ir.axes(tile.shape) or not other._lives_in(tile.ref.buffer):
            return False
        # Casts that come back to the same type may have rounded.
        kind = other.static_type()
        return kind is not None and kind.shape == tile.shape and kind != self.static_type()

    def move(self, other: Tensor) -> None:
        """Replaces the value. A local takes the shape and dtype of `other`; an argument's memory is written."""
        if not isinstance(other, Tensor):
            type_error(f"only a Tensor can be moved into a tensor, not {type(other).__name__}. Try pypto.full")
        if other is self:
            return
        source = other.storage
        if self.data_ptr is not None:
            recorder.require_kernel("writing to a tensor")
        if not self._present() and not all(isinstance(x, int) and x > 0 for x in self.declared_shape or [0]):
            # Nothing was stored in it, so it need never have the size that it was declared with.
            self._storage = self._declare(recorder.current(), as_placeholder=True)
        target, twins = self._own(), self._possible_twins()
        if isinstance(target, Resized) or (isinstance(target, Memory) and not target.is_alias):
            self._storage = move_into_parameter(target, source)
        else:
            target.receive(source)
        if isinstance(target, Variable):
            self.declared_format = other.declared_format
            self.origin = other.origin if target.home.actual is target.recorder.region else None
        self._pass_on(twins, Tensor._own)

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes `value` at `index`, which is over its axes and `ir.lookup(k)`. Stray elements are dropped."""
        self.storage.store(index, value, mode, lookups)
        self.origin = None
        self._pass_on(self._possible_twins(), Tensor.contents)

    def identity_now(self) -> Expr:
        return recorder.current().get(self.identity) if self.identity else ex.as_expr(self.id)

    def relatives(self) -> list[Tensor]:
        """The members of its family, oldest first, or just itself."""
        return sorted(self.family.values(), key=lambda member: member.id) if self.family else [self]

    def _possible_twins(self) -> list[Tensor]:
        """The relatives that may turn out to be this very object."""
        others = [x for x in self.relatives() if x is not self and (self.identity or x.identity)]
        return [other for other in others if other.static_type() == self.static_type() is not None]

    def _pass_on(self, twins: list[Tensor], storage_of: Callable[[Tensor], Storage]) -> None:
        recording = recorder.current()
        self.last_write = next(recording.clock)
        for twin in twins:
            target, kind, twin.last_write = storage_of(twin), self.static_type(), self.last_write
            if kind == twin.static_type() or (kind and isinstance(target, Variable)):
                with only_if(recording, ex.is_zero(self.identity_now() - twin.identity_now())):
                    target.assign(self.contents().read(), self.dtype)
        if self.base is not None:
            self.base._pass_on(self.base._possible_twins(), Tensor.contents)

    def __getitem__(self, key: object) -> Any:
        return ops.indexing.read(self, key)

    def __setitem__(self, key: object, value: Tensor | SymInt) -> None:
        ops.indexing.write(self, key, value)

    def __iter__(self) -> NoReturn:
        type_error("a Tensor cannot be iterated over. Index it inside a pypto.loop")

    def __bool__(self) -> NoReturn:
        type_error("a Tensor is not a condition. Select elements with pypto.where, or read one, as in `t[0] > 0`")

    def __repr__(self) -> str:
        if isinstance(self._storage, Variable) and self._storage.state.conflict:
            return f"Tensor({self.name!r})"
        return f"Tensor({self.shape}, {self.dtype}, {self.name!r})"

    __hash__ = object.__hash__


class TensorAnnotation(Tensor):
    """What `Tensor[shape, dtype]` gives."""

    def to_tensor(self, name: str = "") -> Tensor:
        return Tensor(self.declared_shape, self.declared_dtype, name or self.name, self.declared_format)


def require_tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        type_error(f"{what} must be a pypto.Tensor, not {type(value).__name__}")
    return value


def rounded(tensor: Tensor, what: str = "the operand") -> Tile:
    """The tensor's value in its own dtype."""
    storage = require_tensor(tensor, what).storage
    return tiles.cast(storage.read(), storage.dtype)


def widened(tensor: Tensor, what: str = "the operand") -> Tile:
    """The value for arithmetic: that of a 16-bit float is FP32, unrounded if earlier arithmetic left it so."""
    storage = require_tensor(tensor, what).storage
    return tiles.cast(storage.read(), tiles.arithmetic_dtype(storage.dtype))
