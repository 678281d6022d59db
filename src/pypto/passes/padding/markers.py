"""Marker nodes, with which operations declare or ask what is data. `exclude_padding` replaces them all."""

from __future__ import annotations

from dataclasses import dataclass

from pypto.ir import nodes as ir


@dataclass(eq=False)
class DataExtent(ir.Get):
    """`var` is how far `tile` holds data along `axis`. It may take in trailing holes, unless it `is_tight`."""

    tile: ir.Tile
    axis: int
    is_tight: bool = False


@dataclass(eq=False)
class AllData(ir.Node):
    """Every valid element of `tile` is data: the program says so, or else it `is_checked` by a `NoHoles`."""

    tile: ir.Tile
    is_checked: bool = False


@dataclass(eq=False)
class NoHoles(ir.Node):
    """The call raises if padding lies between the data of `tile` along one of `axes`."""

    tile: ir.Tile
    axes: tuple[int, ...]


@dataclass(eq=False)
class SameData(ir.Node):
    """`tile` holds data just where all of `sources` do. It has their elements, or else zeros if it `adds_zeros`."""

    tile: ir.Tile
    sources: tuple[ir.Tile, ...]
    adds_zeros: bool


@dataclass(eq=False)
class SameLength(ir.Node):
    """The call raises unless the tiles hold as much data along their axes, or one of them is always whole."""

    tiles: tuple[ir.Tile, ir.Tile]
    axes: tuple[int, int]
