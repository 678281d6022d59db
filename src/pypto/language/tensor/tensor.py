"""`Tensor`, the object that users hold. `language/methods/` gives it its methods and operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Self

from pypto.backends import printing
from pypto.error import type_error
from pypto.ir.dtype import FP32, DataType
from pypto.ir.expr import ONE, as_exprs
from pypto.ir.extents import Size
from pypto.ir.nodes import Index, Tile, axes
from pypto.language import argument_errors, grad_modes, recording, tiles
from pypto.language.enums import CachePolicy, TileOpFormat
from pypto.language.scalars.integers import SymbolicScalar, from_expr, is_scalar
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.declaration import Declaration, Extent, Placement, ZeroDim, as_ours, checked_shape
from pypto.language.tensor.sizes import NoSizes, Sizes
from pypto.language.tensor.storage import Memory, Storage
from pypto.language.tensor.variable import Variable

_FIELD_KINDS: dict[str, type | tuple[type, ...]] = {
    "shape": (list, tuple),
    "dtype": DataType,
    "format": TileOpFormat,
    "name": str,
}


def _declared(field: str, doc: str) -> Any:
    return property(attrgetter(f"declared.{field}"), lambda self, new: setattr(self.declared, field, new), doc=doc)


class Rank(int):
    """`t.dim` is a property in PyPTO, and a method in PyTorch."""

    in_torch: int

    def __call__(self) -> int:
        recording.note_extension("dim_call")
        return self.in_torch


class Tensor(TensorObject):
    """A tensor variable. In a signature it describes an argument; in a kernel it declares an unwritten local."""

    name: str = _declared("name", "The name in listings and messages.")
    data_ptr: int | None = _declared("data_ptr", "The address of the torch tensor that `from_torch` was given.")
    ori_shape: Sequence[int] | None = _declared("ori_shape", "The shape of the tensor that `from_torch` was given.")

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
        dtype = as_ours(dtype)
        if not isinstance(dtype, DataType | None) or not isinstance(format, TileOpFormat | None):
            type_error(f"expected a pypto DataType and TileOpFormat, got {dtype!r} and {format!r}")
        extents = [] if shape is None else checked_shape(shape)
        self.declared = Declaration(extents, dtype, name, format, data_ptr, ori_shape)
        self.contents = Contents(self.declared, self)
        self.id, self._device = self.contents.identity.number, device
        self._policies: dict[CachePolicy, bool] = {}

    def __class_getitem__(cls, items: object) -> TensorAnnotation:
        fields: dict[str, Any] = {}
        for item in map(as_ours, items if isinstance(items, tuple) and not all(map(is_scalar, items)) else (items,)):
            if isinstance(item, dict):
                fields |= {key: item[key] for key in _FIELD_KINDS if key in item}
            fields |= {key: item for key, kind in _FIELD_KINDS.items() if isinstance(item, kind)}
        return TensorAnnotation(**fields)

    @classmethod
    def holding(cls, storage: Storage, format: TileOpFormat | None = None) -> Self:
        """Returns a new tensor whose contents are `storage`."""
        tensor = cls(name=storage.name, format=format)
        tensor.contents.storage = storage
        return tensor

    @classmethod
    def of(cls, tile: Tile, dtype: DataType | None = None, format: TileOpFormat | None = None) -> Self:
        """Returns a new tensor. With a 16-bit `dtype`, `tile` may be FP32, which is rounded only when needed."""
        tile = grad_modes.recorded(tile)
        return cls.holding(Variable.of(tile, dtype or tile.dtype), format)

    @classmethod
    def view_of(cls, tile: Tile, base: Tensor, at: Tile | Index, format: TileOpFormat | None = None) -> Self:
        """Returns a new tensor that would share the memory of `base` in PyTorch. `at` is as for `ViewState.attach`."""
        tensor = cls.of(tile, format=format)
        if recording.active():
            tensor.contents.sharing.attach(tile, base.contents, at, grad_modes.is_off(), grad_modes.stops())
        return tensor

    @property
    def storage(self) -> Storage:
        """The storage, for an operation that reads or writes it. Asking counts as a use."""
        return self.contents.use()

    def _typed_by(self) -> Storage | None:
        """Returns the storage that gives the shape and dtype, or None while the declaration is all that there is."""
        return self.contents.present() or (None if self.declared.shape else self.contents.storage)

    @property
    def shape(self) -> list[Any]:
        """An int for each static axis and a SymbolicScalar for each dynamic one."""
        if (storage := self._typed_by()) is None:
            return Sizes(self.declared.symbolic_shape)
        kind = NoSizes if self.declared.zero_dim and storage.shape == (ONE,) else Sizes
        return kind([] if self.is_empty() else map(from_expr, storage.shape))

    @property
    def device(self) -> Any:
        """In a kernel, the device of the call's tensors."""
        recorder = recording.active()
        return recorder.state(Placement).device if recorder else self._device

    @device.setter
    def device(self, device: object) -> None:
        self._device = device

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        """The run-time extents of the corner that holds data."""
        if not recording.active() and self.contents.storage is None:
            return [SymbolicScalar(extent) for extent in self.shape]
        return [] if self.is_empty() else [SymbolicScalar.of(extent) for extent in self.storage.valid()]

    @property
    def dim(self) -> int:
        """The number of axes. It can also be called, as in PyTorch."""
        rank = Rank(len(self.shape))
        rank.in_torch = ndim(self)
        return rank

    @property
    def dtype(self) -> DataType:
        """The type of the elements. It compares equal to torch's dtype for them."""
        storage = self._typed_by()
        return storage.dtype if storage and not self.is_empty() else self.declared.dtype or FP32

    @property
    def format(self) -> TileOpFormat:
        """The layout that the tensor has on Ascend."""
        return self.declared.format or TileOpFormat.TILEOP_ND

    def as_position(self) -> object:
        """Returns the element of an integer tensor with no axes, which may be an index, or else this tensor."""
        return self.item() if zero_dim_of(self) is ZeroDim.IN_METHODS_TOO and self.dtype.is_int else self

    def is_empty(self) -> bool:
        """Returns whether this is a placeholder that nothing has been moved into."""
        return self.contents.is_placeholder

    def copy(self, name: str = "") -> Tensor:
        """Returns a new, unwritten tensor of the same shape, dtype and format."""
        return Tensor(self.shape, self.dtype, name, self.format)

    def set_cache_policy(self, policy: CachePolicy, value: bool) -> None:
        """Keeps a hint for Ascend's caches, which changes nothing here."""
        self._policies[policy] = bool(value)

    def get_cache_policy(self, policy: CachePolicy) -> bool:
        """Returns what `set_cache_policy` was given."""
        return self._policies.get(policy, False)

    def move(self, other: Tensor) -> None:
        """Replaces the value. A local takes the shape and dtype of `other`; an argument's memory is written."""
        if not isinstance(other, Tensor):
            type_error(f"only a Tensor can be moved into a tensor, not {type(other).__name__}. Try pypto.full")
        if other is not self:
            if (recorder := recording.active()) and recorder.observer:
                recorder.observer.note_move(other, self)
            self.contents.move(other.contents)

    def __bool__(self) -> NoReturn:
        type_error(
            "a Tensor is not a condition. Select elements with pypto.where, or read one, as in `t[0] > 0`. For `and`, "
            "`or`, `not`, `max` and `min`, use pypto.logical_and, logical_or, logical_not, maximum and minimum"
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # NumPy would otherwise read it row by row, like a list.
        type_error("NumPy cannot hold a kernel's tensor. Use the operations of pypto")

    def __format__(self, spec: str) -> str:
        return type_error(f"a Tensor has no format `{spec}`. {argument_errors.ELEMENTS_REMEDY}") if spec else str(self)

    def __repr__(self) -> str:
        if isinstance(storage := self.contents.storage, Variable) and storage.state.conflict:
            return f"Tensor({self.name!r})"
        if storage and (elements := evaluated(self)) is not None:
            with recording.activated(storage.recorder):
                heading = (
                    f"Tensor({self.shape if ndim(self) else []}, {self.dtype}, valid_shape={list(elements.shape)}) "
                )
            return printing.formatted([heading], elements)
        return f"Tensor({self.shape}, {self.dtype}, {self.name!r})"

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    if TYPE_CHECKING:  # what our own code uses of the table of methods. Users' checkers read `_typing.pyi`

        def _binary(self, other: Any) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __eq__(self, other: object) -> Any: ...
        def __getitem__(self, key: object) -> Any: ...
        def __setitem__(self, key: object, value: object) -> None: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __len__(self) -> int: ...
        def __getattr__(self, name: str) -> Callable[..., Any]: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _binary
        __ne__, __pos__ = __eq__, __neg__


class TensorAnnotation(Tensor):
    """What `Tensor[shape, dtype]` gives."""

    def to_tensor(self, name: str = "") -> Tensor:
        return Tensor(self.declared.shape, self.declared.dtype, name or self.name, self.declared.format)


def evaluated(tensor: Tensor) -> Any:
    """Returns the valid elements of a tensor of an eager call as an array, even after the call, or else None."""
    if (own := tensor.contents.storage) is None or tensor.is_empty() or not own.recorder.evaluator:
        return None
    with recording.activated(own.recorder):
        if not (evaluator := recording.evaluator()):
            return None
        if isinstance(storage := tensor.contents.resolved(), Memory):
            elements = evaluator.elements(storage.ref)
        else:  # with static extents, since reading a dynamic axis whole would change how the kernel goes on
            valid = [max(evaluator.scalar(extent), 0) for extent in storage.valid()]
            shape = tuple(max(extent, 1) for extent in valid)
            elements = evaluator.elements(storage.load(shape, as_exprs(valid), axes(shape)))
        return elements if ndim(tensor) or not elements.size else elements.reshape(())


def require_tensor(value: object, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        argument_errors.refuse(value, what, "a pypto.Tensor")
    return value


def empty_tensor(sizes: Sequence[Size], dtype: DataType) -> Tensor:
    """Returns a tensor of a shape that has a 0. A tile has no empty axis, so it gets one element that is not valid."""
    shape = tuple(max(size, 1) if isinstance(size, int) else size for size in sizes)
    result = Tensor.of(tiles.fill(0, dtype, shape, as_exprs(sizes)))
    result.declared.is_torchs = True
    return result


def note_if_made_by_torch(value: object) -> None:
    """Has a check for Ascend report an operand such as `torch.ones(4)`, which Ascend lets only Python read."""
    for each in value if isinstance(value, list | tuple) else [value]:
        if isinstance(each, Tensor) and each.declared.known:
            recording.note_extension("torch_factory")


def zero_dim_of(tensor: Tensor) -> ZeroDim:
    """Returns where a tensor of shape `[1]` counts as having no axes. A move may since have given it another shape."""
    mark = tensor.declared.zero_dim
    return mark if mark and tensor.shape == [1] else ZeroDim.NO


def ndim(tensor: Tensor) -> int:
    """Returns the number of axes that PyTorch would count."""
    return 0 if zero_dim_of(tensor) else len(tensor.shape)


def rounded(tensor: Tensor, what: str = "the operand") -> Tile:
    """Returns the tensor's value in its own dtype."""
    storage = require_tensor(tensor, what).storage
    return tiles.cast(storage.read(), storage.dtype)


def widened(tensor: Tensor, what: str = "the operand") -> Tile:
    """Returns the value for arithmetic. That of a 16-bit float is FP32, unrounded if earlier arithmetic left it so."""
    storage = require_tensor(tensor, what).storage
    return tiles.cast(storage.read(), tiles.arithmetic_dtype(storage.dtype))
