"""The nodes by which a recording speaks of data and padding. `exclude_padding` replaces them all."""

from __future__ import annotations

from dataclasses import dataclass

from pypto.ir import nodes as ir


@dataclass(eq=False)
class DataExtent(ir.Get):
    """`var` is how far `tile` holds data along `axis`."""

    tile: ir.Tile
    axis: int


@dataclass(eq=False)
class AllData(ir.Node):
    """Every valid element of `tile` is data: the program says so, or else, if it `is_checked`, the call raises."""

    tile: ir.Tile
    is_checked: bool = False


@dataclass(eq=False)
class SameLength(ir.Node):
    """The call raises unless the tiles hold as much data along their axes, or one of them is always whole."""

    tiles: tuple[ir.Tile, ir.Tile]
    axes: tuple[int, int]
