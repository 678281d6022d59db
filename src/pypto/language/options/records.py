"""The records that describe tiles."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self, SupportsIndex

from pypto.error import type_error, value_error

Sizes = Iterable[SupportsIndex]


def sizes(what: str, values: Sizes) -> list[int]:
    """Returns `values` as plain ints. Any size will do, since tiles are only hints."""
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        type_error(f"{what} takes integer sizes, not {values!r}")


@dataclass
class _IntRecord:
    """Built with every field or with none, which leaves them zero."""

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        given, wanted = len(args) + len(kwargs), len(fields(cls))
        if 0 < given < wanted:
            raise TypeError(f"{cls.__name__} takes all {wanted} of its fields or none, not {given}")
        return super().__new__(cls)

    def __setattr__(self, name: str, value: SupportsIndex) -> None:
        super().__setattr__(name, operator.index(value))


@dataclass
class TileL1Info(_IntRecord):
    """The part of a convolution that Ascend keeps in its L1 buffer."""

    tileHin: int = 0
    tileHout: int = 0
    tileWin: int = 0
    tileWout: int = 0
    tileCinFmap: int = 0
    tileCinWeight: int = 0
    tileN: int = 0
    tileBatch: int = 0


@dataclass
class TileL0Info(_IntRecord):
    """The part of a convolution that Ascend keeps in its L0 buffers."""

    tileH: int = 0
    tileW: int = 0
    tileK: int = 0
    tileN: int = 0


@dataclass(init=False)
class CubeTile:
    """Matmul tiles, `[L0, L1]` for each axis. `k` ends with an L1 size per operand; a single one serves both."""

    m: list[int]
    k: list[int]
    n: list[int]
    enable_split_k: bool

    def __init__(self, m: Sizes, k: Sizes, n: Sizes, enable_split_k: bool = False) -> None:
        self.m, self.k, self.n = (sizes("a cube tile", axis) for axis in (m, k, n))
        if len(self.m) != 2 or len(self.k) not in (2, 3) or len(self.n) != 2:
            value_error(f"a cube tile takes 2 sizes for m, 2 or 3 for k and 2 for n, not {self.m}, {self.k}, {self.n}")
        self.k = [*self.k[:2], self.k[-1]]
        self.enable_split_k = bool(enable_split_k)


@dataclass
class ConvTile:
    """Convolution tiles. `set_l0_tile` says whether the program chose `l0`."""

    l1: TileL1Info
    l0: TileL0Info
    set_l0_tile: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.l1, TileL1Info) and isinstance(self.l0, TileL0Info)):
            type_error(f"a conv tile takes a TileL1Info and a TileL0Info, not {self.l1!r} and {self.l0!r}")
