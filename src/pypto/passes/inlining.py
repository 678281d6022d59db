"""Decides which tiles get memory. The rest are recomputed, element by element, where they are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, HALVES
from pypto.ir.expr import Var
from pypto.ir.opcodes import OPCODES
from pypto.ir.traverse import operands
from pypto.passes.target import Target

_REPEATEDLY = ("once", "again")  # two made-up readers, which mark a tile as read more than once
_BY_ROWS, _EITHER_WAY = "rows", "rows or columns"  # readers that are products, by the layout that they accept
_MAX_INPUTS = 24  # tiles in memory that one expression reads
_CHEAP_SCALAR = 14  # instructions, which each row may repeat: a division and a square root, say


def is_free(tile: ir.Tile) -> bool:
    """Whether doing it again costs no more than reading its result would."""
    if tile.shape == (1,) and _left_after(tile, _CHEAP_SCALAR) >= 0:
        return True
    if isinstance(tile, ir.Cast):
        return (tile.source.dtype in HALVES and tile.dtype is FP32) or _is_constant(tile)
    if isinstance(tile, ir.Load | ir.Remap):
        return not tile.lookups
    return isinstance(tile, ir.Fill | ir.Position | ir.Bitcast)


def _is_constant(tile: ir.Tile) -> bool:
    return isinstance(tile, ir.Fill) or (isinstance(tile, ir.Cast) and _is_constant(tile.source))


def _left_after(tile: ir.Tile, budget: int) -> int:
    """What is left of `budget` once `tile` is computed from scalars. Negative if it is spent, or `tile` needs more."""
    if isinstance(tile, ir.Fill | ir.Position):
        return budget
    if not isinstance(tile, ir.Elementwise | ir.Cast | ir.Bitcast):
        return -1
    budget -= OPCODES[tile.opcode].cost if isinstance(tile, ir.Elementwise) else 1
    for operand in operands(tile):
        budget = _left_after(operand, budget) if budget >= 0 else budget
    return budget


def _long_axes(tile: ir.Tile) -> list[Var]:
    return [ir.axis(number, extent) for number, extent in enumerate(tile.shape) if extent > 1]


def _merges_columns(remap: ir.Remap) -> bool:
    """Whether a step along a row may move to another row of the source, as in a reshape."""
    return not remap.lookups and any(at.slope(last) is None for last in _long_axes(remap)[-1:] for at in remap.index)


def _is_contiguous(tile: ir.Tile) -> bool:
    if not isinstance(tile, ir.Load) or tile.lookups or len(tile.shape) != len(tile.ref.shape):
        return False
    return tile.valid[1:] == tile.ref.shape[1:] and tile.index[1:] == ir.axes(tile.shape)[1:]


def is_transpose(tile: ir.Tile, target: Target) -> bool:
    """Whether the source's last axis becomes the last but one, in a permutation that is worth doing in blocks."""
    if not isinstance(tile, ir.Remap) or not 2 <= len(tile.shape) <= 4 or min(tile.shape[-2:]) < target.min_transpose:
        return False
    axes = ir.axes(tile.shape)
    return set(tile.index) == set(axes) and tile.index[-1] == axes[-2]


def _with_loops(block: ir.Block, loop: ir.Loop | None = None) -> Iterator[tuple[ir.Node, ir.Loop | None]]:
    for node in block:
        yield node, loop
        for inner in ir.blocks_of(node):
            yield from _with_loops(inner, node if isinstance(node, ir.Loop) else loop)


def stored_tiles(body: ir.Block, target: Target) -> set[ir.Tile]:
    """Walks backward, finding the stages that would compute each tile. A costly tile with several gets memory."""
    loops = dict(_with_loops(body))
    readers: dict[ir.Tile, set[Hashable]] = defaultdict(set)
    depths: dict[ir.Node, int] = defaultdict(int)
    stored: set[ir.Tile] = set()
    for node in reversed(loops):
        mine: set[Hashable] = {node}
        if isinstance(node, ir.Tile):
            theirs = readers.pop(node, set())
            layouts = theirs & {_BY_ROWS, _EITHER_WAY}
            if (
                isinstance(node, ir.Concat | ir.Reduce | ir.Scan | ir.Sort | ir.Matmul)
                or (len(theirs) > 1 and not is_free(node))
                or (layouts and isinstance(node, ir.Cast))
                or (is_transpose(node, target) and layouts != {_EITHER_WAY})
                or depths[node] > target.inline_depth
            ):
                stored.add(node)
            elif node not in stored:
                mine = theirs
        for position, operand in enumerate(operands(node)):
            if isinstance(node, ir.Remap) and position == 0:
                readers[operand] |= _through(node, mine)
                if _merges_columns(node) and not _is_contiguous(operand):
                    stored.add(operand)
            elif isinstance(node, ir.Matmul):
                readers[operand] |= {*_REPEATEDLY, _EITHER_WAY if position else _BY_ROWS}
            else:
                readers[operand] |= {(node, position)} if isinstance(node, ir.Concat) else mine
            if loops[operand] is not loops[node]:
                readers[operand].update(_REPEATEDLY)
            depths[operand] = max(depths[operand], 1 if node in stored else depths[node] + 1)
    _store_wide(loops, stored)
    return stored


def _store_wide(nodes: Iterable[ir.Node], stored: set[ir.Tile]) -> None:
    """A shallow expression may still be wide, and compile time grows faster than the size of one."""
    inputs: dict[ir.Tile, set[ir.Tile]] = {}
    for tile in (node for node in nodes if isinstance(node, ir.Tile)):
        found = set[ir.Tile]().union(*(inputs[operand] for operand in operands(tile)))
        if len(found) > _MAX_INPUTS:
            stored.add(tile)
        inputs[tile] = {tile} if tile in stored or isinstance(tile, ir.Load) else found


def _through(remap: ir.Remap, readers: set[Hashable]) -> set[Hashable]:
    """The readers of a remap's source. A gather or a broadcast may read one element many times."""
    used = frozenset().union(*(at.vars for at in remap.index))
    if readers & {_BY_ROWS, _EITHER_WAY}:
        keeps_place = remap.index[-2:] == ir.axes(remap.shape)[-2:]
        return readers if keeps_place else {*_REPEATEDLY, _BY_ROWS}
    if remap.lookups or not used.issuperset(_long_axes(remap)):
        return set(_REPEATEDLY)
    return {(remap, reader) for reader in readers} if len(readers) == 1 else set(_REPEATEDLY)
