"""Decides which tiles get memory. The rest are recomputed, element by element, where they are used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP32, HALVES
from pypto.ir.expr import ONE, Var
from pypto.ir.extents import nominal_count
from pypto.ir.opcodes import OPCODES
from pypto.ir.traverse import loops_around, operands
from pypto.passes.causes import Need
from pypto.passes.tuning import Tuning

_REPEATEDLY = ("once", "again")  # two made-up readers, which mark a tile as read more than once
_BY_ROWS, _EITHER_WAY = "rows", "rows or columns"  # readers that are matmuls, by the layout that they accept
_WHOLE = (ir.Reduce, ir.Scan, ir.Sort, ir.Matmul)
_LARGE = 1 << 18  # elements
_CODEBOOK = 256  # entries, at most
_SPARSE = 16  # a gather that takes one element in so many
_MAX_SHARERS = 8  # matmuls that each unpack the same weights again, as one for each nibble of a word
_MAX_INPUTS = 24  # tiles in memory that one expression reads
_CHEAP_SCALAR = 14  # instructions, which each row may repeat: a division and a square root, say


def is_free(tile: ir.Tile) -> bool:
    """Whether recomputing `tile` costs no more than reading its result would."""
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


def spreads_columns(remap: ir.Remap) -> bool:
    """Whether neighbours in a row may lie apart in the source."""
    steps = [[at.slope(last) for at in remap.index] for last in _long_axes(remap)[-1:]]
    return bool(remap.lookups) or any(set(step[:-1]) - {0} or step[-1] not in (0, 1) for step in steps)


def _is_contiguous(tile: ir.Tile) -> bool:
    if not isinstance(tile, ir.Load) or tile.lookups or len(tile.shape) != len(tile.ref.shape):
        return False
    if tile.ref.buffer.strides:
        return False
    return tile.valid[1:] == tile.ref.shape[1:] and tile.index[1:] == ir.axes(tile.shape)[1:]


def is_transpose(tile: ir.Tile, tuning: Tuning) -> bool:
    """Whether the source's last axis becomes the last but one, in a permutation that is worth doing in blocks."""
    if not tuning.min_transpose or not 2 <= len(tile.shape) <= 4 or min(tile.shape[-2:]) < tuning.min_transpose:
        return False
    axes = ir.axes(tile.shape)
    if isinstance(tile, ir.Load) and tile.ref.buffer.strides[-2:-1] == (ONE,) and tile.ref == tile.ref.buffer.ref:
        corner = [at - axis for at, axis in zip(tile.index[::-1], axes[::-1], strict=False)]
        return not any(isinstance(var, ir.Placeholder) for at in corner for var in at.vars)
    return isinstance(tile, ir.Remap) and set(tile.index) == set(axes) and tile.index[-1] == axes[-2]


class _InPlace(NamedTuple):
    """A matmul, as a reader that computes its right operand an element at a time."""

    matmul: ir.Matmul


def computes_operand(matmul: ir.Matmul, tuning: Tuning) -> bool:
    return nominal_count(matmul.b.shape[-2:]) >= tuning.computed_operand


def is_unpacked(tile: ir.Tile) -> bool:
    """Whether `tile` is large and expands from less memory, as dequantised weights do. It is then recomputed."""
    seen, work, size = {tile}, [tile], 0
    while work and len(seen) < _MAX_INPUTS * 4:
        if isinstance(each := work.pop(), _WHOLE) or (isinstance(each, ir.Load) and not _reads_codebook(each)):
            size += each.elements * each.dtype.bits
        else:
            work += (fresh := [x for x in operands(each) if x not in seen])
            seen.update(fresh)
    return not work and tile.elements >= _LARGE and size < tile.elements * tile.dtype.bits


def _reads_codebook(load: ir.Load) -> bool:
    return bool(load.lookups) and ex.product(load.ref.shape).high <= _CODEBOOK


def _has_few_pieces(concat: ir.Concat) -> bool:
    """Whether `concat` may stay inline, although each element may have to evaluate all of its pieces."""
    is_short = concat.axis == len(concat.shape) - 1 and concat.shape[-1] <= 128
    return len(concat.pieces) <= (8 if is_short else 2)


def _stays_in_place(tile: ir.Tile, readers: set[Hashable]) -> bool:
    if not readers or not all(isinstance(each, _InPlace) for each in readers) or isinstance(tile, _WHOLE):
        return False
    if isinstance(tile, ir.Concat) and not _has_few_pieces(tile):
        return False
    if len(readers) == 1 or is_free(tile) or _is_cast_load(tile):
        return True
    return len(readers) <= _MAX_SHARERS and all(is_unpacked(x.matmul.b) for x in readers if isinstance(x, _InPlace))


def _is_cast_load(tile: ir.Tile) -> bool:
    source = tile.source if isinstance(tile, ir.Cast) else None
    while isinstance(source, ir.Remap) and not source.lookups:
        source = source.source
    return isinstance(source, ir.Load)


def stored_tiles(body: ir.Block, tuning: Tuning) -> dict[ir.Tile, Need]:
    """Returns the tiles that get memory, each with the reason.

    A backward walk finds each tile's *readers*: the stages that would compute it if it were inlined. In `e = exp(x);
    out = e / sum(e)`, both the sum and the store read `e`, which is costly, so it is stored. The load of `x` is free to
    repeat, and never is.
    """
    loops = dict(loops_around(body))
    readers: dict[ir.Tile, set[Hashable]] = defaultdict(set)
    depths: dict[ir.Node, int] = defaultdict(int)
    stored: dict[ir.Tile, Need] = {}
    for node in reversed(loops):
        mine: set[Hashable] = {node}
        is_in_place = False
        if isinstance(node, ir.Tile):
            theirs = readers.pop(node, set())
            is_in_place = _stays_in_place(node, theirs) and node not in stored and depths[node] <= tuning.inline_depth
            if not is_in_place and (matmuls := {each for each in theirs if isinstance(each, _InPlace)}):
                theirs = theirs - matmuls | {*_REPEATEDLY, _EITHER_WAY}
            layouts = theirs & {_BY_ROWS, _EITHER_WAY}
            if is_in_place:
                mine = theirs
            elif isinstance(node, (ir.Concat, *_WHOLE)) or (is_transpose(node, tuning) and layouts != {_EITHER_WAY}):
                stored[node] = Need.WHOLE
            elif isinstance(node, ir.Remap) and (need := _need_of_view(node, theirs, tuning)):
                stored[node] = need
            elif (len(theirs) > 1 and not is_free(node)) or (layouts and isinstance(node, ir.Cast)):
                stored[node] = Need.OPERAND if layouts else Need.SHARED
            elif depths[node] > tuning.inline_depth:
                stored[node] = Need.LARGE
            elif node not in stored:
                mine = theirs
        for position, operand in enumerate(operands(node)):
            if is_in_place:
                repeats = isinstance(node, ir.Remap) and position == 0 and not _is_cheap_to_repeat(node)
                readers[operand] |= set(_REPEATEDLY) if repeats else mine
            elif isinstance(node, ir.Matmul) and position and computes_operand(node, tuning):
                readers[operand].add(_InPlace(node))
            elif isinstance(node, ir.Remap) and position == 0:
                is_routine = node in stored and is_transpose(node, tuning)  # which reads its operand from memory
                readers[operand] |= set(_REPEATEDLY) if is_routine else _through(node, mine)
                if _merges_columns(node) and not _is_contiguous(operand):
                    stored[operand] = Need.RESHAPED
            elif isinstance(node, ir.Matmul):
                readers[operand] |= {*_REPEATEDLY, _EITHER_WAY if position else _BY_ROWS}
            else:
                readers[operand] |= {(node, position)} if isinstance(node, ir.Concat) else mine
            rights = (x.matmul.b for x in readers[operand] if isinstance(x, _InPlace))
            if loops[operand] != loops[node] and not any(map(is_unpacked, rights)):
                readers[operand].update(_REPEATEDLY)
            depths[operand] = max(depths[operand], 1 if node in stored else depths[node] + 1)
    _store_wide(loops, stored)
    return stored


def _need_of_view(view: ir.Remap, readers: set[Hashable], tuning: Tuning) -> Need | None:
    """Returns why a view that is read many times gets memory, although it computes nothing."""
    if len(readers) < 2 or tuning.masks_operands:
        return None
    if view.margins:
        is_stored_anyway = not is_free(view.source) or isinstance(view.source, ir.Remap)
        return (
            Need.MARGINS
            if _BY_ROWS in readers or (is_stored_anyway and view.shape[-1] == view.source.shape[-1])
            else None
        )
    is_small_transpose = view.index == ir.swapped(ir.axes(view.shape)) if len(view.shape) == 3 else False
    return Need.SHARED if is_small_transpose and readers == {*_REPEATEDLY} and spreads_columns(view) else None


def _is_cheap_to_repeat(remap: ir.Remap) -> bool:
    """Whether `remap` reads each element of its source once, or its source is packed words that a cast has widened."""
    is_widened = remap.dtype.is_int and _is_cast_load(remap.source)
    return is_widened or (not remap.lookups and remap.elements <= remap.source.elements)


def _store_wide(nodes: Iterable[ir.Node], stored: dict[ir.Tile, Need]) -> None:
    """Adds to `stored` the tiles that read too many inputs. Compile time is superlinear in an expression's size."""
    inputs: dict[ir.Tile, set[ir.Tile]] = {}
    for tile in (node for node in nodes if isinstance(node, ir.Tile)):
        found = set[ir.Tile]().union(*(inputs[operand] for operand in operands(tile)))
        if len(found) > _MAX_INPUTS:
            stored.setdefault(tile, Need.LARGE)
        inputs[tile] = {tile} if tile in stored or isinstance(tile, ir.Load) else found


def _through(remap: ir.Remap, readers: set[Hashable]) -> set[Hashable]:
    """The readers of a remap's source. A gather or a broadcast may read one element many times."""
    used = frozenset().union(*(at.vars for at in remap.index))
    if readers & {_BY_ROWS, _EITHER_WAY}:
        keeps_place = remap.index[-2:] == ir.axes(remap.shape)[-2:]
        return readers if keeps_place else {*_REPEATEDLY, _BY_ROWS}
    if remap.lookups and _SPARSE * remap.elements <= remap.source.elements:
        return set()  # the few elements that it takes are computed again
    if remap.lookups or not used.issuperset(_long_axes(remap)):
        return set(_REPEATEDLY)
    return {(remap, reader) for reader in readers} if len(readers) == 1 else set(_REPEATEDLY)
