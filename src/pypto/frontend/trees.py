"""Trees of tensors: the lists, tuples, dictionaries and objects in which a kernel takes and returns them.

A *path* leads from the root to a leaf. Each step is an item's key in a tuple of one, or an attribute's name: in
`batch["ids"][0].values` it is `(("ids",), (0,), "values")`. Dynamo runs these functions.
"""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from pypto.error import value_error

Step = str | tuple[Hashable]
Path = tuple[Step, ...]

_MAX_DEPTH = 32


def parts_of(value: Any) -> dict[Step, Any]:
    """Returns the items of a container, and the fields of a dataclass. Anything else is a leaf, and has none."""
    if isinstance(value, (list, tuple)):
        return {(number,): item for number, item in enumerate(value)}
    parts: dict[Step, Any] = {(key,): item for key, item in value.items()} if isinstance(value, Mapping) else {}
    if hasattr(type(value), "__dataclass_fields__"):
        parts.update({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    return parts


def kind_of(value: object) -> type:
    """Returns the class of a container's copy. A mapping that is no dictionary becomes one."""
    return dict if isinstance(value, Mapping) and not isinstance(value, dict) else type(value)


def rebuilt(kind: Any, parts: Mapping[Step, Any]) -> Any:
    """Returns a new object of a class, with these parts. No constructor checks them, or computes others from them."""
    if issubclass(kind, (list, tuple)):
        return getattr(kind, "_make", kind)([*parts.values()])
    items = {step[0]: part for step, part in parts.items() if not isinstance(step, str)}
    if kind is dict:
        return items
    made = kind.__new__(kind)
    for key, part in items.items():
        (collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict).__setitem__(made, key, part)
    for step, part in parts.items():
        if isinstance(step, str):
            object.__setattr__(made, step, part)
    return made


def mapped(change: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Returns a tree with `change(path, leaf)` for each leaf. A part in which none changed is the same object."""
    if len(path) > _MAX_DEPTH:
        value_error(f"an argument is nested more than {_MAX_DEPTH} deep, or holds itself")
    if not (old := parts_of(value)):
        return change(path, value)
    new = {step: mapped(change, part, (*path, step)) for step, part in old.items()}
    return value if all(new[step] is old[step] for step in old) else rebuilt(kind_of(value), new)


def text_of(root: str, path: Path) -> str:
    """Returns a name for the part at the end of a path, such as `batch.ids.0`."""
    return ".".join([root, *(step if isinstance(step, str) else re.sub(r"[^\w.]", "_", str(step[0])) for step in path)])
