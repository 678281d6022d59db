"""The Python values that names hold: tensors, scalars and anything else, perhaps nested in containers."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pypto.ir.expr import Expr
from pypto.ir.nodes import Tile
from pypto.language.scalar import SymbolicScalar, is_scalar
from pypto.language.storage import Storage
from pypto.language.tensor import Tensor
from pypto.language.variable import TileType, Variable

UNBOUND: Any = object()
SCALAR = "a scalar"


def is_absent(value: object) -> bool:
    return value is UNBOUND or value is None


def content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def layout(value: Any) -> tuple[object, ...] | None:
    """Equal for containers whose items correspond. None for what is no container."""
    kind = type(value)
    if kind is dict:
        return kind, *value
    return (
        (kind, len(value)) if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")) else None
    )


def items(container: Any) -> Sequence[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def rebuild(like: Any, new: Sequence[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, new, strict=True))
    return getattr(like, "_make", type(like))(new)


def each_leaf(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with every leaf changed, in order. A container in which nothing changed stays the same object."""
    if not layout(value):
        return change(value)
    old = items(value)
    new = [each_leaf(change, item) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(value, new)


def leaves(value: Any) -> list[Any]:
    return [leaf for item in items(value) for leaf in leaves(item)] if layout(value) else [value]


def carried_as(leaf: object) -> TileType | str | None:
    """What a loop would hold the leaf in: a tile of some type, or a register. None if it cannot."""
    if isinstance(leaf, Tensor):
        return leaf.static_type()
    return SCALAR if is_scalar(leaf) else None


def same(old: Any, new: Any) -> bool:
    """Whether a loop that starts from the leaf `old` and leaves `new` has nothing to hand on."""
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return new.restates(old)
    if is_scalar(old) and is_scalar(new):
        return SymbolicScalar(old).expr == SymbolicScalar(new).expr
    return isinstance(old, float) and isinstance(new, float) and old == new


@dataclass
class Snapshot:
    """A tensor as it was at the end of one path."""

    tensor: Tensor
    storage: Storage
    identity: Expr
    type: TileType | None
    tile: Tile | None  # of a variable, whose state is about to be rewound

    def value(self) -> Tile:
        return self.tile or self.storage.read()


def freeze(value: Any) -> Any:
    """`value` as it is now, with a `Snapshot` for each tensor in it."""

    def snapshot(leaf: object) -> object:
        if not isinstance(leaf, Tensor) or leaf.is_empty():
            return leaf
        storage, kind = leaf.contents(), leaf.static_type()
        tile = storage.peek() if kind and isinstance(storage, Variable) else None
        return Snapshot(leaf, storage, leaf.identity_now(), kind, tile)

    return each_leaf(snapshot, value)
