"""Records the primitives. Operations check their arguments and then compose these."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from pypto.error import not_static, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FLOATS, FP32, FP64, INT32, INT64, MINIFLOATS, DataType
from pypto.ir.expr import ONE, ZERO, Expr, as_exprs
from pypto.ir.extents import DynamicExtent, Size
from pypto.ir.nodes import Index, Shape, Tile
from pypto.ir.opcodes import ARITHMETIC, INTEGERS, OPCODES, Rounding
from pypto.ir.verifier import ACCUMULATORS
from pypto.language.padding import require_same_length
from pypto.language.recording import agree, current, emit, refuse_shapes
from pypto.language.scalars.kinds import RunTimeNumber

WHOLE_NUMBERS = INTEGERS | {BOOL}

Number: TypeAlias = float | RunTimeNumber


def fill(value: Number | Size, dtype: DataType, shape: Shape, valid: Index | None = None) -> Tile:
    """Returns `value` converted to `dtype`: floats round to nearest, and integers truncate and wrap."""
    valid = valid or as_exprs(shape)
    if isinstance(value, RunTimeNumber | DynamicExtent):
        number = value.tile() if isinstance(value, RunTimeNumber) else cast(position(value.expr, (1,)), INT64)
        return expand(_converted(number, dtype), shape, valid)
    if dtype not in ARITHMETIC:
        return _narrowed(fill(value, FP32, shape, valid), dtype)
    if dtype.is_int and not math.isfinite(value):
        value_error(f"{dtype.label} cannot hold {value}")
    value = float(value) if dtype.is_float else bool(value) if dtype is BOOL else dtype.wrap(int(value))
    return emit(ir.Fill(dtype, shape, valid, value))


def _narrowed(wide: Tile, dtype: DataType) -> Tile:
    return cast(wide, dtype, Rounding.TRUNC if dtype is DataType.DT_INT4 else Rounding.EVEN)


def _converted(number: Tile, dtype: DataType) -> Tile:
    """Takes the steps that `fill` takes with a constant, so that the bits are the same."""
    if dtype not in ARITHMETIC:
        return _narrowed(_converted(number, FP32), dtype)
    if dtype.is_float and number.dtype is INT64:
        number = cast(number, FP64)
    elif dtype.is_int and number.dtype.is_float:
        # The hardware does not wrap, so whole turns are taken off first. Each step is exact.
        rest = apply("sub", number, apply("mul", apply("rint", apply("mul", number, 2.0**-64)), 2.0**64))
        number = cast(apply("where", apply("lt", rest, 2.0**63), rest, -(2.0**63)), INT64, Rounding.TRUNC)
    return cast(number, dtype)


def position(value: Expr, shape: Shape, valid: Index | None = None) -> Tile:
    """Returns the tile of an expression over its axes and run-time scalars: INT32 if its range allows, else INT64."""
    low, high = INT32.int_range
    dtype = INT32 if low <= value.low and value.high <= high else INT64
    return emit(ir.Position(dtype, shape, valid or as_exprs(shape), value))


def remap(
    source: Tile, shape: Shape, valid: Index, index: Index, lookups: Sequence[Tile] = (), zero_outside: bool = False
) -> Tile:
    """Returns `source[index]`, with `index` over `ir.axes(shape)` and `ir.lookup(k)`. Lookups broadcast to `shape`."""
    if (shape, valid, index) == (source.shape, source.valid, ir.axes(shape)):
        return source
    return emit(ir.Remap(source.dtype, shape, valid, source, index, conform(lookups, shape, valid), zero_outside))


def conform(tiles: Sequence[Tile], shape: Shape, valid: Index) -> tuple[Tile, ...]:
    return tuple(expand(tile, shape, valid) for tile in tiles)


def expand(tile: Tile, shape: Shape, valid: Index | None = None) -> Tile:
    """Broadcasts `tile` to `shape`, with these valid extents, by default all. Padding that this exposes is zero."""
    trailing = ir.axes(shape)[len(shape) - len(tile.shape) :]
    index = tuple(at if extent > 1 else ZERO for at, extent in zip(trailing, tile.shape, strict=True))
    return remap(tile, shape, valid or as_exprs(shape), index)


def leader_on(tiles: Sequence[Tile], axis: int) -> Tile | None:
    """Returns the first tile that is not stretched along `axis`, or None if they do not broadcast there."""
    leader = tiles[0]
    for tile in tiles[1:]:
        ours, theirs = leader.shape[axis], tile.shape[axis]
        if ours == 1 != theirs:
            leader = tile
        elif theirs != 1 and not agree(ours, theirs):
            # A dynamic axis with one element is stretched too, in a variant where it is static.
            if not (single := next((x for x in (ours, theirs) if current().sizes.hint(x) == 1), None)):
                return None
            not_static("an axis of one element is broadcast", ex.as_expr(single).vars)
    return leader


def broadcast_extents(tiles: Sequence[Tile]) -> tuple[Shape, Index]:
    """Returns the common shape, and on each axis the valid extent of the first tile that is not stretched there."""
    rank = max(len(tile.shape) for tile in tiles)
    shape, valid = [], []
    for axis in range(-rank, 0):
        present = [tile for tile in tiles if len(tile.shape) >= -axis]
        if not (leader := leader_on(present, axis)):
            refuse_shapes(
                f"the shapes {' and '.join(['{}'] * len(tiles))} do not broadcast: on each axis the extents must be "
                "equal, or 1. They line up from the last axis, so reduce with `keepdim=True`, or add an axis, as in "
                "`t[:, None]`",
                *(tile.shape for tile in tiles),
            )
        shape.append(leader.shape[axis])
        valid.append(leader.valid[axis])
    return tuple(shape), tuple(valid)


def common_extents(given: Sequence[Tile]) -> tuple[Shape, Index]:
    """Returns the shape that PyTorch's operands broadcast to, and how far all are valid. Their lengths must agree."""
    shape, _ = broadcast_extents(given)
    valid = []
    for axis in range(-len(shape), 0):
        long = [x for x in given if len(x.shape) >= -axis and x.shape[axis] == shape[axis]]
        for a, b in itertools.combinations(long if shape[axis] > 1 else (), 2):
            require_same_length(a, axis, b, axis)
        valid.append(ex.minimum(*(each.valid[axis] for each in long)))
    return shape, tuple(valid)


def aligned(given: Sequence[Tile]) -> list[Tile]:
    """Broadcasts the tiles to one shape, as PyTorch's operands, valid only where all are."""
    return list(conform(given, *common_extents(given)))


def apply(opcode: str, *operands: Tile | Number | Size) -> Tile:
    """Applies an entry of `OPCODES`. Tiles broadcast, and a number takes the dtype of the last tile."""
    given = [operand for operand in operands if isinstance(operand, Tile)]
    shape, valid = broadcast_extents(given)
    dtype = given[-1].dtype
    aligned = tuple(expand(x, shape, valid) if isinstance(x, Tile) else fill(x, dtype, shape, valid) for x in operands)
    return emit(ir.Elementwise(BOOL if OPCODES[opcode].gives_bool else dtype, shape, valid, opcode, aligned))


def cast(tile: Tile, dtype: DataType, rounding: Rounding = Rounding.EVEN, saturate: bool = False) -> Tile:
    return tile if dtype is tile.dtype else emit(ir.Cast(dtype, tile.shape, tile.valid, tile, rounding, saturate))


def bitcast(tile: Tile, dtype: DataType) -> Tile:
    return tile if dtype is tile.dtype else emit(ir.Bitcast(dtype, tile.shape, tile.valid, tile))


def detach(tile: Tile) -> Tile:
    return emit(ir.Bitcast(tile.dtype, tile.shape, tile.valid, tile)) if tile.dtype in FLOATS | MINIFLOATS else tile


def permute(tile: Tile, order: Sequence[int]) -> Tile:
    """Axis `i` of the result is axis `order[i]` of `tile`."""
    shape = tuple(tile.shape[axis] for axis in order)
    index = tuple(ir.axes(shape)[list(order).index(axis)] for axis in range(len(order)))
    return remap(tile, shape, tuple(tile.valid[axis] for axis in order), index)


def transpose(tile: Tile, first: int, second: int) -> Tile:
    order = list(range(len(tile.shape)))
    order[first], order[second] = order[second], order[first]
    return permute(tile, order)


def along_last(tile: Tile, axis: int, compute: Callable[[Tile], Tile]) -> Tile:
    """Applies `compute`, which works on the last axis, to `axis`."""
    return transpose(compute(transpose(tile, axis, -1)), axis, -1)


def insert_axis(tile: Tile, axis: int) -> Tile:
    shape = (*tile.shape[:axis], 1, *tile.shape[axis:])
    index = ir.axes(shape)
    return remap(tile, shape, (*tile.valid[:axis], ONE, *tile.valid[axis:]), index[:axis] + index[axis + 1 :])


def drop_axis(tile: Tile, axis: int) -> Tile:
    """Removes an axis of extent 1, unless it is the only one."""
    if len(tile.shape) == 1:
        return tile
    shape = tile.shape[:axis] + tile.shape[axis + 1 :]
    index = ir.axes(shape)
    return remap(tile, shape, tile.valid[:axis] + tile.valid[axis + 1 :], (*index[:axis], ZERO, *index[axis:]))


def reshape(tile: Tile, shape: Shape, valid: Index | None = None) -> Tile:
    """Keeps each element's declared place in row-major order."""
    return remap(tile, shape, valid or as_exprs(shape), ir.reshaped(tile.shape, shape))


def repack(tile: Tile, shape: Shape, valid: Index) -> Tile:
    """Lays the valid elements, in row-major order, into the valid corner; a `reshape` if their counts differ."""
    declared = ir.reshaped(tile.shape, shape)
    if _is_prefix(tile.shape, tile.valid) and _is_prefix(shape, valid):
        return remap(tile, shape, valid, declared)
    counts_agree = ex.is_zero(ex.product(tile.valid) - ex.product(valid))
    packed = ir.unflatten(ir.flatten(ir.axes(shape), valid), tile.valid)
    return remap(
        tile, shape, valid, tuple(ex.select(counts_agree, a, b) for a, b in zip(packed, declared, strict=True))
    )


def _is_prefix(shape: Shape, valid: Index) -> bool:
    """Returns whether the valid elements are the first ones in row-major order."""
    partial = [axis for axis, extent in enumerate(shape) if extent > 1 and valid[axis] != ex.as_expr(extent)]
    return not partial or all(extent == 1 for extent in shape[: partial[-1]])


def concat(pieces: Sequence[Tile], axis: int) -> Tile:
    """Places the pieces at their declared extents. The result is wholly valid."""
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    axis %= len(shape)
    whole = tuple(expand(piece, (*shape[:axis], piece.shape[axis], *shape[axis + 1 :])) for piece in pieces)
    return emit(ir.Concat(pieces[0].dtype, tuple(shape), as_exprs(shape), whole, axis))


def reduce(combiner: ir.Combiner, tile: Tile, axis: int) -> Tile:
    """Reduces one axis, which stays with extent 1."""
    axis %= len(tile.shape)
    shape = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
    valid = (*tile.valid[:axis], ONE, *tile.valid[axis + 1 :])
    return emit(ir.Reduce(tile.dtype, shape, valid, combiner, tile, axis))


def scan(combiner: ir.Combiner, tile: Tile) -> Tile:
    return emit(ir.Scan(tile.dtype, tile.shape, tile.valid, combiner, tile))


def sort(tile: Tile, count: Size, descending: bool) -> Tile:
    """Returns the positions of the first `count` elements of each row in stable order, or of as many as are valid."""
    valid = (*tile.valid[:-1], ex.minimum(tile.valid[-1], count))
    return emit(ir.Sort(INT32, (*tile.shape[:-1], count), valid, tile, descending))


def matmul(a: Tile, b: Tile) -> Tile:
    """Returns `[..., M, K] @ [..., K, N]` over the smaller valid K, in FP32, FP64 or INT32. Batch axes broadcast."""
    leaders = [leader_on([a, b], axis) or a for axis in range(len(a.shape) - 2)]
    batch = tuple(leader.shape[axis] for axis, leader in enumerate(leaders))
    valid = tuple(leader.valid[axis] for axis, leader in enumerate(leaders))
    if a.shape[-1] != b.shape[-2]:  # they are equal by a condition on the sizes
        b = expand(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]), (*b.valid[:-2], a.valid[-1], b.valid[-1]))
    depth = ex.minimum(a.valid[-1], b.valid[-2])
    a = expand(a, (*batch, *a.shape[-2:]), (*valid, a.valid[-2], depth))
    b = expand(b, (*batch, *b.shape[-2:]), (*valid, depth, b.valid[-1]))
    shape = (*batch, a.shape[-2], b.shape[-1])
    return emit(ir.Matmul(ACCUMULATORS[a.dtype], shape, (*valid, a.valid[-2], b.valid[-1]), a, b))


def stores_made_by(write: Callable[[], object]) -> list[ir.Store]:
    """Records a write, and gives its nodes, which may be several: a tensor can stand for either of two memories."""
    block = current().region.nodes
    start = len(block)
    write()
    return [node for node in ir.walk(block[start:]) if isinstance(node, ir.Store)]


@contextlib.contextmanager
def ties_to(winner: ir.Ties) -> Iterator[None]:
    """Sets which operand gets the gradient at a tie, for each `max` and `min` recorded inside. Torch's differ."""
    block = current().region.nodes
    start = len(block)
    yield
    for node in (node for node in block[start:] if isinstance(node, ir.Elementwise | ir.Reduce)):
        if (node.combiner if isinstance(node, ir.Reduce) else node.opcode) in ("max", "min"):
            node.ties = winner


def arithmetic_dtype(dtype: DataType) -> DataType:
    """Returns the dtype in which arithmetic on `dtype` is done."""
    return FP32 if dtype.is_float and dtype is not FP64 else dtype
