"""The pointwise arithmetic in front of a store or a view, which can be done in any shape."""

from __future__ import annotations

import dataclasses
from collections import Counter

from pypto.ir import nodes as ir
from pypto.ir.traverse import Substitution, operands

MAX_COPIED = 64  # nodes of a chain, over all its copies


class PointwiseChain:
    """The pointwise tiles that end in `value`, and serve one reader alone."""

    def __init__(self, value: ir.Tile, uses: Counter[ir.Tile], local: set[ir.Node]) -> None:
        self.tiles: list[ir.Tile] = []  # each ahead of its operands
        self.inputs: list[ir.Tile] = []  # the other tiles that only they read
        self._seen: Counter[ir.Tile] = Counter()
        work = [value]
        while work:
            self._seen[tile := work.pop()] += 1
            if self._seen[tile] < uses[tile] or tile not in local:
                continue
            is_pointwise = isinstance(tile, ir.Pointwise) or (isinstance(tile, ir.Remap) and tile.only_narrows)
            if is_pointwise and len(self.tiles) < MAX_COPIED:
                self.tiles.append(tile)
                work += operands(tile)
            else:
                self.inputs.append(tile)

    def reads(self, kind: type[ir.Tile]) -> bool:
        return any(isinstance(tile, kind) for tile in self._seen)

    def at(self, shape: ir.Shape, valid: ir.Index, index: ir.Index, known: dict[ir.Tile, ir.Tile]) -> list[ir.Tile]:
        """Returns tiles that end in `value[index]`, for a valid `index`. `known` has some inputs so indexed."""
        made: list[ir.Tile] = []
        inner, renamed = set(self.tiles), Substitution()
        moved = renamed.objects

        def view(tile: ir.Tile, at: ir.Index) -> ir.Tile:
            if isinstance(tile, ir.Fill):
                return dataclasses.replace(tile, shape=shape, valid=valid)
            if isinstance(tile, ir.Remap) and not tile.lookups:
                composed = tuple(x.substitute(ir.bind_axes(tile.shape, at)) for x in tile.index)
                return dataclasses.replace(tile, shape=shape, valid=valid, index=composed)
            return ir.Remap(tile.dtype, shape, valid, tile, at, loc=tile.loc)

        for tile in (x for x in self._seen if x not in inner):
            moved[tile] = view(known[tile], ir.axes(shape)) if tile in known else view(tile, index)
            made.append(moved[tile])
        for tile in reversed(self.tiles):
            if isinstance(tile, ir.Remap):
                moved[tile] = moved[tile.source]
            else:
                moved[tile] = dataclasses.replace(renamed(tile), shape=shape, valid=valid)
                made.append(moved[tile])
        return made
