"""The `Tensor` object: its declaration, its attributes, and the ways in which its contents change."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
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
from pypto.language.scalar import SymbolicScalar, SymInt, from_expr, is_scalar, to_exprs
from pypto.language.storage import Memory, Storage, static_shape
from pypto.language.variable import TileType, Variable

MAX_RANK = 16

Extent = SymInt | StatusType | EllipsisType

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
        self.last_use = 0
        self.is_changed = False
        # After a run-time branch or loop a name may stand for any of several objects. It then gets an object of
        # its own, with the id of the real one in a register, and writes are passed on within the family.
        self.identity: ir.Register | None = None
        self.family: weakref.WeakValueDictionary[int, Tensor] | None = None  # by id: a set would call `==`
        self.origin: tuple[Storage, Index] | None = None  # of a view: what it was taken from, and where
        self._policies: dict[CachePolicy, bool] = {}
        self._storage: Storage | None = None
        self._birth = (recording, recording.region) if (recording := recorder.active()) else None

    def __class_getitem__(cls, items: object) -> Self:
        fields: dict[str, Any] = {}
        kinds = {"shape": list | tuple, "dtype": DataType, "format": TileOpFormat, "name": str}
        for item in items if isinstance(items, tuple) and not all(map(is_scalar, items)) else (items,):
            if isinstance(item, dict):
                fields |= {key: item[key] for key in kinds if key in item}
            fields |= {key: item for key, kind in kinds.items() if isinstance(item, kind)}  # type: ignore[arg-type]
        return cls(**fields)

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
        recording = recorder.active()
        if self._storage is None or (recording and self._storage.recorder is not recording):
            self._storage = self._declare(recording or recorder.current())
        if recording:
            self.last_use = next(recording.clock)
        return self._storage

    def _declare(self, recording: recorder.Recorder) -> Storage:
        name, dtype = self.name or "local", self.declared_dtype or FP32
        computed = self._storage is not None and not self.declared_shape
        if recorder.active() and (computed or self.data_ptr is not None):
            runtime_error(f"`{name}` holds data from outside this kernel. Pass it as a parameter")
        home = self._birth[1] if self._birth and self._birth[0] is recording else recording.top
        with recording.inside(home):
            shape = to_exprs(self.declared_shape, "the shape of a local tensor")
            if any(extent.high < 0 for extent in shape):
                value_error(f"the shape of `{name}` has -1, which only a parameter may have")
            if all(extent.is_const and extent.const > 0 for extent in shape):
                return Variable(name, recording, home, TileType(dtype, static_shape(shape, name)) if shape else None)
            buffer = ir.Buffer(name, dtype, tuple(ex.maximum(extent, 0) for extent in shape))
            return Memory(name, recording, recording.emit(ir.Allocate(buffer)).buffer.ref, home)

    @property
    def shape(self) -> list[Any]:
        """An int for each static axis and a SymbolicScalar for each dynamic one."""
        if self._storage is None:
            return [SymbolicScalar("?") if isinstance(x, int) and x == -1 else x for x in self.declared_shape]
        return [] if self.is_empty() else [from_expr(extent) for extent in self._storage.shape]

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
        return self._storage.dtype if self._storage and not self.is_empty() else self.declared_dtype or FP32

    @property
    def format(self) -> TileOpFormat:
        return self.declared_format or TileOpFormat.TILEOP_ND

    def is_empty(self) -> bool:
        """Whether this is a placeholder that nothing has been moved into."""
        if isinstance(self._storage, Variable):
            return self._storage.state.type is None and not self._storage.state.conflict
        return self._storage is None and not self.declared_shape

    def copy(self, name: str = "") -> Tensor:
        """A new, unwritten tensor of the same shape, dtype and format."""
        return Tensor(self.shape, self.dtype, name, self.format)

    def set_cache_policy(self, policy: CachePolicy, value: bool) -> None:
        self._policies[policy] = bool(value)

    def get_cache_policy(self, policy: CachePolicy) -> bool:
        return self._policies.get(policy, False)

    def shares_memory_with(self, other: Tensor) -> bool:
        """Whether this is an in-place reshape of `other`, or of the same memory."""
        mine, theirs = self._storage, other._storage
        if not isinstance(mine, Memory):
            return False
        if isinstance(theirs, Variable):
            return theirs.holds(mine.ref.buffer)
        return isinstance(theirs, Memory) and theirs.ref.buffer is mine.ref.buffer

    def move(self, other: Tensor) -> None:
        """Replaces the value. A local takes the shape and dtype of `other`; an argument's memory is written."""
        if not isinstance(other, Tensor):
            type_error(f"only a Tensor can be moved into a tensor, not {type(other).__name__}. Try pypto.full")
        if other is self:
            return
        source, used = other.storage, self.last_use
        if self.data_ptr is not None:
            recorder.require_kernel("writing to a tensor")
        if self._storage is None and any(isinstance(extent, SymbolicScalar) for extent in self.declared_shape):
            self.declared_shape = []  # nothing was stored in it, so it need never have that size
        target = self.storage
        if isinstance(target, Memory) and isinstance(source, Memory):
            target.copy_from(source)
        elif isinstance(target, Variable) and isinstance(source, Memory) and target.can_become(source):
            self._storage = source
        else:
            target.assign(source.read(), source.dtype)
        if isinstance(target, Variable):
            self.declared_format, self.origin, self.last_use = other.declared_format, other.origin, used
        self._pass_on()

    def store(self, index: Index, value: Tile, mode: ir.StoreMode = "set", lookups: Sequence[Tile] = ()) -> None:
        """Writes `value` at `index`, which is over its axes and `ir.lookup(k)`. Stray elements are dropped."""
        self.storage.store(index, value, mode, lookups)
        self.origin = None
        self._pass_on()

    def identity_now(self) -> Expr:
        return recorder.current().get(self.identity) if self.identity else ex.as_expr(self.id)

    def relatives(self) -> list[Tensor]:
        """The members of its family, oldest first, or just itself."""
        return sorted(self.family.values(), key=lambda member: member.id) if self.family else [self]

    def _pass_on(self) -> None:
        self.is_changed = True
        for other in self.relatives():
            if other is not self and (self.identity or other.identity):
                with only_if(recorder.current(), ex.is_zero(self.identity_now() - other.identity_now())):
                    other.storage.assign(self.storage.read(), self.dtype)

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
