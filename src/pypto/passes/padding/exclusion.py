"""Makes each operation that padding would change leave it out.

    scores = bias + x[0:8]      is valid on 8 elements, of which the first `n` hold data
    pypto.amax(scores, 0)       reduces a view of `scores` that is valid up to `n`

Where the data is no corner of the tile, as after a `concat` or a `where`, a mask of the holes is computed beside the
tile, and the operation reads its identity there.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.opcodes import identity
from pypto.ir.traverse import with_blocks
from pypto.passes.dead_code import slice_of
from pypto.passes.padding.locals import Locals
from pypto.passes.padding.markers import AllData, DataExtent, NoHoles, SameData, SameLength
from pypto.passes.padding.masks import Padding
from pypto.passes.padding.propagation import COMBINERS, Propagation
from pypto.passes.padding.windows import Windows
from pypto.passes.registers import known_reads

_HOLES = (
    "this needs the data of a tile in one corner, and padding lies between its elements, as after pypto.concat or "
    "pypto.reshape of a partial tile. Use torch.cat and `reshape(...)` without a list, or state a valid_shape"
)


def exclude_padding(body: ir.Block) -> ir.Block:
    """Returns `body` with padding left out and its markers replaced. Its nodes are changed in place."""
    nodes = list(ir.walk(body))
    markers = DataExtent, AllData, NoHoles, SameData
    if all(node.is_full if isinstance(node, ir.Tile) else not isinstance(node, markers) for node in nodes):
        return body
    known, locals, updates = known_reads(body, inlines_branches=False), Locals(body), set(updates_in(nodes))
    windows = Windows(body, lambda expr: expr.substitute(known))
    while True:  # a write to a local must know of the padding that any other write brings
        locals.has_grown, exclusion = False, Exclusion(Propagation(windows, locals, known, updates))
        result = exclusion.block(body)
        if not locals.has_grown:
            break
    for node, fields in exclusion.changes.items():
        vars(node).update(fields)
    return slice_of(result, lambda node: isinstance(node, ir.Check) or node not in exclusion.writer.added)


def updates_in(nodes: list[ir.Node]) -> Iterator[ir.Tile]:
    """The operations that give a local its next value from its last, as in `product = product * tile`."""
    for move in (node for node in nodes if isinstance(node, ir.Move)):
        if isinstance(update := _unconverted(move.value), ir.Elementwise):
            old = _unconverted(update.operands[0])
            if isinstance(old, ir.Load) and old.ref.buffer is move.buffer:
                yield update


def _unconverted(tile: ir.Tile) -> ir.Tile:
    while isinstance(tile, ir.Cast):
        tile = tile.source
    return tile


class Exclusion:
    """One walk of the rewrite. `changes` collects the new operands of the nodes that must leave padding out."""

    def __init__(self, paddings: Propagation) -> None:
        self._paddings, self.writer = paddings, paddings.writer
        self.changes: dict[ir.Node, dict[str, object]] = {}

    def block(self, block: ir.Block) -> ir.Block:
        writer = self.writer
        outer, writer.block = writer.block, []
        for node in block:
            writer.loc = node.loc
            match node:
                case DataExtent():
                    end = self._paddings.data_extents[node.var] = self._extent(node)
                    writer.emit(ir.Set(node.register, end))
                    writer.emit(ir.Get(node.var, node.register))
                case AllData():
                    self._paddings.declare_data(node.tile)
                case NoHoles():
                    self._no_holes(node)
                case SameData():
                    self._paddings.declare_same(node)
                case SameLength():
                    self._same_length(node)
                case ir.Tile():
                    self._exclude(node)
                    writer.block.append(node)
                    self._paddings.define(node)
                case ir.Store():
                    self._store(node)
                case _:
                    if isinstance(node, ir.Check):
                        self._exclude(node)
                    writer.block.append(with_blocks(node, self.block))
                    if isinstance(node, ir.Move | ir.Allocate):
                        self._paddings.write(node)
        result, writer.block = writer.block, outer
        return result

    def _exclude(self, node: ir.Node) -> None:
        of = self._paddings.of
        match node:
            case ir.Reduce(source=source, axis=axis) if padding := self._harmful(source, axis, node.combiner):
                source = self._without_holes(source, padding, node.combiner)
                self.changes[node] = {"source": self.writer.narrowed(source, axis, padding.end)}
            case ir.Scan(source=source) if padding := self._harmful(source, len(node.shape) - 1, node.combiner):
                self.changes[node] = {"source": self._without_holes(source, padding, node.combiner)}
            case ir.Sort(source=source) if padding := of(source).get(last := len(node.shape) - 1):
                is_nan_last = source.dtype.is_float and not node.descending
                behind = math.nan if is_nan_last else identity("max" if node.descending else "min", source.dtype)
                mask = self.writer.mask(source, {last: padding})
                self.changes[node] = {"source": self.writer.replacing(source, mask, behind)}
            case ir.Matmul():
                self._matmul(node)
            case ir.Elementwise() if node.opcode in COMBINERS and any(map(of, node.operands)):
                self.changes[node] = {"operands": tuple(self._term(node, each) for each in node.operands)}
            case ir.Check(condition=ir.Tile() as condition) if of(condition):
                is_padding = self.writer.mask(condition, of(condition))
                self.changes[node] = {"condition": self.writer.apply("or", condition, is_padding)}

    def _harmful(self, tile: ir.Tile, axis: int, combiner: str) -> Padding | None:
        padding = self._paddings.of(tile).get(axis)
        return padding if padding and padding.harmless_to != combiner else None

    def _without_holes(self, tile: ir.Tile, padding: Padding, combiner: str) -> ir.Tile:
        return self.writer.replacing(tile, padding.holes, identity(combiner, tile.dtype)) if padding.holes else tile

    def _matmul(self, node: ir.Matmul) -> None:
        last = len(node.shape) - 1
        sides = {"a": (node.a, last), "b": (node.b, last - 1)}
        harmful = {name: padding for name, side in sides.items() if (padding := self._harmful(*side, "add"))}
        if harmful:
            depth, self.changes[node] = ex.minimum(*(each.end for each in harmful.values())), {}
            for name, (tile, axis) in sides.items():
                tile = self._without_holes(tile, harmful[name], "add") if name in harmful else tile
                self.changes[node][name] = self.writer.narrowed(tile, axis, depth)

    def _term(self, node: ir.Elementwise, operand: ir.Tile) -> ir.Tile:
        """Returns `operand` with the combiner's identity in its padding, on the axes along which `node` accumulates."""
        combiner, paddings = COMBINERS[node.opcode], self._paddings.of(operand)
        harmful = {x: each for x, each in paddings.items() if each.harmless_to != combiner}
        if harmful := {axis: each for axis, each in harmful.items() if self._paddings.accumulates(node, axis)}:
            return self.writer.replacing(operand, self.writer.mask(operand, harmful), identity(combiner, operand.dtype))
        return operand

    def _store(self, store: ir.Store) -> None:
        """Emits `store` without the elements whose index is padding. Padding that it accumulates is the identity."""
        writer, of, value = self.writer, self._paddings.of, store.value
        if strays := writer.union(writer.mask(each, of(each)) for each in store.lookups if of(each)):
            store = writer.skipping(store, strays)
        harmful = {axis: each for axis, each in of(value).items() if each.harmless_to != store.mode}
        if harmful and store.mode != "set":
            value = writer.replacing(value, writer.mask(value, harmful), identity(store.mode, value.dtype))
        writer.block.append(store if value is store.value else dataclasses.replace(store, value=value))
        self._paddings.write(store)

    def _extent(self, node: DataExtent) -> ex.Expr:
        end, padding = self._paddings.end(node.tile, node.axis), self._paddings.of(node.tile).get(node.axis)
        if node.is_tight and padding and padding.holes:
            return ex.minimum(end, self.writer.end_of_data(padding.holes, node.axis))
        return end

    def _no_holes(self, node: NoHoles) -> None:
        paddings = self._paddings.of(node.tile)
        if holes := self.writer.union(paddings[axis].holes for axis in node.axes if axis in paddings):
            self.writer.emit(ir.Check(self.writer.apply("not", holes), "ValueError", (_HOLES,)))

    def _same_length(self, node: SameLength) -> None:
        """Emits a check that two operands hold as much data, unless the same tensors cut both short or one is whole."""
        windows = self._paddings.windows
        first, second = map(windows.partial, node.tiles, node.axes)
        if windows.differ(*node.tiles, node.axes) or not (first <= second or second <= first):
            a, b = map(self._paddings.end, node.tiles, node.axes)
            if a != b:
                message = "the operands hold ", a, " and ", b, f" elements along axis {node.axes[0]}, which must agree"
                self.writer.emit(ir.Check(ex.is_zero(a - b), "RuntimeError", message))
