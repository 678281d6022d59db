"""The value of `Tensor.shape`."""

from __future__ import annotations

import math
from typing import Any


class Sizes(list[Any]):
    """A list in PyPTO, and a tuple in PyTorch. It joins and equals both, so `x.shape == (4, 8)` is never misleading."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return super().__eq__(list(other) if isinstance(other, tuple) else other)

    def __ne__(self, other: object) -> bool:
        return super().__ne__(list(other) if isinstance(other, tuple) else other)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Sizes(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return Sizes([*self, *other]) if isinstance(other, list | tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Sizes([*other, *self]) if isinstance(other, tuple) else NotImplemented

    def numel(self) -> Any:
        return math.prod(self)
