"""The steps of paged attention: gathering rows through a block table, and a softmax taken piece by piece."""

from __future__ import annotations

from pypto.error import type_error, value_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, FP32, FP64, INT64
from pypto.ir.expr import ZERO
from pypto.ir.nodes import Tile
from pypto.language import tiles
from pypto.language.ops.operands import Scalar, is_number, operation, scalar_operand
from pypto.language.scalars.integers import SymInt
from pypto.language.scalars.positions import to_int
from pypto.language.tensor.tensor import Tensor, require_tensor, rounded


@operation
def gather_in_ub(param: Tensor, indices: Tensor, block_table: Tensor, block_size: int, axis: int) -> Tensor:
    """The rows of a paged cache `[rows, D]` that hold the tokens `indices[0]`. `axis` must be -2.

    Token `t` is row `t % block_size` of page `block_table[0, t // block_size]`. If `param` is a view of an argument,
    the rows may lie past the view's end.
    """
    if to_int(axis, "axis") != -2:
        value_error(f"only rows can be gathered, so axis must be -2, got {axis}")
    return _gather_rows(param, indices, block_table, block_size, _width(param, "param"))


@operation
def gather_in_l1(
    src: Tensor, indices: Tensor, block_table: Tensor, block_size: int, size: int, is_b_matrix: bool, is_trans: bool
) -> Tensor:
    """The first `size` columns of `gather_in_ub`. The two flags are hints to Ascend, and transpose nothing."""
    if not 1 <= to_int(size, "size") <= (width := to_int(_width(src, "src"), "the width of src")):
        value_error(f"size must be between 1 and the {width} columns of src, got {size}")
    return _gather_rows(src, indices, block_table, block_size, size)


def _width(cache: Tensor, what: str) -> SymInt:
    if require_tensor(cache, what).dim != 2:
        value_error(f"{what} must be [rows, D], got {cache.shape}. Use pypto.reshape with inplace=True")
    width: SymInt = cache.shape[1]
    return width


def _gather_rows(cache: Tensor, indices: Tensor, block_table: Tensor, block_size: int, width: SymInt) -> Tensor:
    rows = _physical_rows(indices, block_table, to_int(block_size, "block_size"))
    shape = (rows.shape[0], to_int(width, "the number of columns"))
    valid = (rows.valid[0], ex.minimum(cache.storage.valid()[1], shape[1]))
    memory, (top, left) = cache.contents.origin or (cache.storage, (ZERO, ZERO))
    return Tensor.of(memory.load(shape, valid, (top + ir.lookup(0).expr, left + ir.axes(shape)[1]), [rows]))


def _physical_rows(indices: Tensor, block_table: Tensor, block_size: int) -> Tile:
    """Returns a column with the row of the cache for each token."""
    for what, tensor in ("indices", indices), ("block_table", block_table):
        if require_tensor(tensor, what).dim != 2 or not tensor.dtype.is_int or tensor.storage.shape[0] != ex.ONE:
            value_error(f"{what} must be one row of integers, [1, n], got {tensor.dtype.label}{tensor.shape}")
    if block_size < 1:
        value_error(f"block_size must be positive, got {block_size}")
    tokens = tiles.transpose(rounded(indices), 0, 1)
    pages = block_table.storage.load(tokens.shape, tokens.valid, (ZERO, ir.lookup(0).expr // block_size), [tokens])
    starts = tiles.apply("mul", tiles.cast(pages, INT64), block_size)
    return tiles.apply("add", starts, tiles.apply("fmod", tiles.cast(tokens, INT64), block_size))


@operation
def online_softmax(scores: Tensor, scale: Scalar) -> tuple[Tensor, Tensor, Tensor]:
    """`(exp(z - m), m, s)` for `z = scores * scale`, where `m` is the maximum and `s` the sum of exponentials.

    Keys are rows and queries are columns, so `m` and `s` are `[1, Q]`. The exponentials are BF16, not normalised.
    """
    if not is_number(scale):
        type_error(f"scale must be a float, not {type(scale).__name__}")
    (tile,) = _matrices(scores=scores)
    scaled = tiles.apply("mul", tile, scalar_operand(scale))
    peak = tiles.reduce("max", scaled, 0)
    weights = _exp_below(scaled, peak)
    return Tensor.of(tiles.cast(weights, BF16)), Tensor.of(peak), Tensor.of(tiles.reduce("add", weights, 0))


@operation
def online_softmax_update(
    previous_max: Tensor,
    previous_sum: Tensor,
    previous_output: Tensor,
    current_max: Tensor,
    current_sum: Tensor,
    current_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Merges two pieces of a softmax, each a maximum and a sum `[1, Q]` and an output `[D, Q]` not yet divided."""
    both = _matrices(
        previous_max=previous_max,
        previous_sum=previous_sum,
        previous_output=previous_output,
        current_max=current_max,
        current_sum=current_sum,
        current_output=current_output,
    )
    old, new = both[:3], both[3:]
    row = (1, old[2].shape[1])
    if (shapes := [tile.shape for tile in both]) != [row, row, old[2].shape] * 2:
        value_error(f"each piece must be [1, Q], [1, Q] and [D, Q], got {list(map(list, shapes))}")
    peak = tiles.apply("max", old[0], new[0])
    old_weight, new_weight = _exp_below(old[0], peak), _exp_below(new[0], peak)
    total, output = (
        tiles.apply("add", tiles.apply("mul", before, old_weight), tiles.apply("mul", after, new_weight))
        for before, after in zip(old[1:], new[1:], strict=True)
    )
    return Tensor.of(peak), Tensor.of(total), Tensor.of(output)


def _matrices(**tensors: Tensor) -> list[Tile]:
    for what, tensor in tensors.items():
        if require_tensor(tensor, what).dim != 2 or tensor.dtype not in (FP32, FP64):
            value_error(f"{what} must be FP32 with 2 axes, got {tensor.dtype.label}{tensor.shape}")
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        value_error(f"{', '.join(tensors)} must have one dtype. Convert them with pypto.cast")
    return list(map(rounded, tensors.values()))


def _exp_below(tile: Tile, peak: Tile) -> Tile:
    return tiles.apply("exp", tiles.apply("sub", tile, peak))
