"""Gives a store the shape of what it is computed from, so that nothing in between needs memory.

A store of a concat becomes a store of each piece. A store of a reshape becomes one in the shape of the source, through
a reshaped `Ref`, and so can join the group that computes the source. The arithmetic in between, the *epilogue*, is
done in the new shape too.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ONE, ZERO, as_exprs
from pypto.ir.traverse import buffer_read, buffer_written, operands, replaced, use_counts
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.pointwise_chains import MAX_COPIED, PointwiseChain
from pypto.passes.tuning import Tuning

MIN_PIECE_COLUMNS = 16  # narrower pieces would leave the vectors of an epilogue part empty


def align_stores(program: ir.Program, tuning: Tuning) -> ir.Program:
    nodes, memory = list(ir.walk(program.body)), program.aliases.group
    accesses = Counter(memory(x) for node in nodes for x in (buffer_read(node), buffer_written(node)) if x)
    reads = _read_late(nodes, program.aliases)  # a store over these would need a copy of them, in any other shape
    uses, changes = use_counts(program.body), dict[ir.Node, ir.Block]()
    for block in ir.all_blocks(program.body):
        local = set(block)
        for node in block:
            if isinstance(node, ir.Store) and is_box(node) and memory(node.ref.buffer) not in reads[node.value]:
                epilogue = PointwiseChain(node.value, uses, local)
                # Iterations that see one memory in two shapes cannot be proved independent.
                may_reshape = block is program.body or accesses[memory(node.ref.buffer)] == 1
                stores = _by_pieces(node, epilogue) or (_before_reshape(node, epilogue) if may_reshape else None)
                if stores := stores or (_before_squeeze(node, epilogue) if tuning.stores_by_rows else None):
                    changes[node] = stores
    body = replaced(program.body, changes.get)
    return remove_dead_code(dataclasses.replace(program, body=body)) if changes else program


def _read_late(nodes: list[ir.Node], aliases: ir.Aliases) -> dict[ir.Tile, frozenset[ir.Buffer]]:
    """The memory that each tile is computed from, not looking past matmuls and reductions, which are stored."""
    reads: dict[ir.Tile, frozenset[ir.Buffer]] = {}
    for tile in (node for node in nodes if isinstance(node, ir.Tile)):
        own = frozenset([aliases.group(tile.ref.buffer)] if isinstance(tile, ir.Load) else [])
        reads[tile] = (
            own if isinstance(tile, ir.Matmul | ir.Reduce) else own.union(*map(reads.__getitem__, operands(tile)))
        )
    return reads


def is_box(store: ir.Store) -> bool:
    """Whether `store` writes its value as it is, at some corner."""
    axes = ir.axes(store.value.shape)
    steps = (ZERO,) * (len(store.index) - len(axes)) + axes
    if store.lookups or len(steps) != len(store.index):
        return False
    corner = (at - step for at, step in zip(store.index, steps, strict=True))
    return not any(isinstance(var, ir.Placeholder) for at in corner for var in at.vars)


def _by_pieces(store: ir.Store, epilogue: PointwiseChain) -> ir.Block | None:
    concats = [x for x in epilogue.inputs if isinstance(x, ir.Concat)]
    if not concats or epilogue.reads(ir.Matmul):  # a matmul takes its epilogue only whole
        return None
    axis, shapes = concats[0].axis, [piece.shape for piece in concats[0].pieces]
    is_narrow = axis == len(shapes[0]) - 1 and min(shape[axis] for shape in shapes) < MIN_PIECE_COLUMNS
    if len(shapes) * len(epilogue.tiles) > MAX_COPIED or (is_narrow and epilogue.reads(ir.Elementwise)):
        return None
    alike = [x for x in concats if x.axis == axis and [piece.shape for piece in x.pieces] == shapes]
    nodes: ir.Block = []
    starts = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    for number, (shape, start) in enumerate(zip(shapes, starts, strict=False)):
        index = tuple(at + start if n == axis else at for n, at in enumerate(ir.axes(shape)))
        valid = list(_in_bounds(store, concats[0].pieces[number]))
        valid[axis] = ex.clamp(valid[axis] - start, shape[axis])
        tiles = epilogue.at(shape, tuple(valid), index, {x: x.pieces[number] for x in alike})
        places = tuple(at.substitute(ir.bind_axes(store.value.shape, index)) for at in store.index)
        nodes += [*tiles, dataclasses.replace(store, index=places, value=tiles[-1])]
    return nodes


def _in_bounds(store: ir.Store, piece: ir.Tile) -> ir.Index:
    """The store's valid extents. A concat makes padding valid, so there they are cut to the room in the target."""
    value, rank = store.value, len(store.value.shape)
    padded = piece.source.valid if isinstance(piece, ir.Remap) and piece.source.shape == piece.shape else piece.valid
    rooms = (
        extent - (at - step)
        for extent, at, step in zip(store.ref.shape[-rank:], store.index[-rank:], ir.axes(value.shape), strict=True)
    )
    return tuple(
        ex.clamp(room, valid) if valid.is_const and not own.is_const else valid
        for room, valid, own in zip(rooms, value.valid, padded, strict=True)
    )


def _before_reshape(store: ir.Store, epilogue: PointwiseChain) -> ir.Block | None:
    value = store.value
    reshape = next((x for x in epilogue.inputs if isinstance(x, ir.Remap) and _is_computed_reshape(x)), None)
    if reshape is None or store.ref.buffer.strides or store.ref.buffer.is_packed:
        return None
    source = reshape.source
    kept = next(n for n, pair in enumerate(itertools.zip_longest(source.shape, value.shape)) if pair[0] != pair[1])
    count = len(value.shape) - kept  # of the axes that change, which must be stored whole
    if not count or kept == len(source.shape):
        return None
    whole = as_exprs(value.shape[kept:])
    is_stored_whole = (
        store.ref.shape[-count:] == value.valid[kept:] == whole and store.index[-count:] == ir.axes(value.shape)[kept:]
    )
    if not is_stored_whole or store.ref.capacity != ex.product(store.ref.shape):
        return None
    valid, index = (*value.valid[:kept], *as_exprs(source.shape[kept:])), ir.reshaped(value.shape, source.shape)
    tiles = epilogue.at(source.shape, valid, index, {reshape: source})
    ref = dataclasses.replace(store.ref, shape=(*store.ref.shape[:-count], *valid[kept:]))
    places = (*store.index[:-count], *ir.axes(source.shape)[kept:])
    return [*tiles, dataclasses.replace(store, ref=ref, index=places, value=tiles[-1])]


def _before_squeeze(store: ir.Store, epilogue: PointwiseChain) -> ir.Block | None:
    """Returns `store` with the reduced axis kept, so that it can join the reduction's group. None if it has none."""
    value, squeezes = store.value, (x for x in epilogue.inputs if isinstance(x, ir.Remap) and _is_computed_reshape(x))
    if not any(x.source.shape == (*value.shape, 1) for x in squeezes):
        return None
    tiles = epilogue.at((*value.shape, 1), (*value.valid, ONE), ir.axes(value.shape), {})
    return [*tiles, dataclasses.replace(store, value=tiles[-1])]


def _is_computed_reshape(remap: ir.Remap) -> bool:
    is_view = (
        isinstance(source := remap.source, ir.Remap)
        and source.index != ir.axes(source.shape)[:-2] + ir.axes(source.shape)[:-3:-1]
    )
    is_computed = not (is_view or isinstance(source, ir.Load | ir.Fill))  # a transpose is computed too
    return is_computed and remap.source.shape != remap.shape and remap.is_reshape
