"""Matmuls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pypto.error import runtime_error, value_error
from pypto.ir import dtype as dt
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FLOATS, FP32, INT8, INT32, DataType
from pypto.ir.extents import Size
from pypto.ir.nodes import Tile
from pypto.language import recording, tiles
from pypto.language.enums import CompStage, TransMode
from pypto.language.ops.epilogue import TF32_MASK, Epilogue
from pypto.language.ops.movement import blocked_shape
from pypto.language.ops.operands import ANY, operation, require_flags
from pypto.language.options.stack import lookup
from pypto.language.tensor.margins import Margins
from pypto.language.tensor.storage import tile_shape
from pypto.language.tensor.tensor import Tensor, rounded

MX_GROUP = 32  # elements that share a scale; the scales are stored in pairs

_FP8 = frozenset({dt.E4M3, dt.E5M2})
_MATMUL_DTYPES = FLOATS | _FP8 | dt.FP4S | {dt.HF8, INT8}


@operation
def matmul(
    input: Tensor,
    mat2: Tensor,
    out_dtype: DataType,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """`[..., M, K] @ [..., K, N]` over the valid K, summed in FP32 (INT32 for INT8) and rounded once.

    The operands have one rank, from 2 to 4, and their batch axes broadcast. `extend_params` may hold a `bias_tensor`,
    a `relu_type`, a `scale` or `scale_tensor`, which apply in that order, and a `trans_mode` that rounds FP32 to TF32.
    """
    require_flags(a_trans=a_trans, b_trans=b_trans, c_matrix_nz=c_matrix_nz)
    epilogue = _epilogue(extend_params, out_dtype, c_matrix_nz)
    a, b, blocked = _operands(input, mat2, a_trans, b_trans)
    _check_dtypes(a.dtype, b.dtype, _MATMUL_DTYPES, out_dtype, epilogue)
    sums = tiles.matmul(*(_multiplicand(tile, epilogue.trans_mode) for tile in (a, b)))
    return _finished(sums, blocked, epilogue, out_dtype)


@operation
def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    out_dtype: DataType,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    scale_a_trans: bool = False,
    scale_b_trans: bool = False,
    c_matrix_nz: bool = False,
    extend_params: Mapping[str, Any] | None = None,
) -> Tensor:
    """`matmul` of FP8 or FP4_E2M1 operands in which every 32 elements along K share an FP8E8M0 scale.

    With `G = ceil(K / 64)`, `scale_a` is `[M, G, 2]` and `scale_b` is `[G, N, 2]`, the same for all batches.
    `scale_a_trans` and `scale_b_trans` swap their first two axes.
    """
    require_flags(a_trans=a_trans, b_trans=b_trans, c_matrix_nz=c_matrix_nz)
    require_flags(scale_a_trans=scale_a_trans, scale_b_trans=scale_b_trans)
    epilogue = _epilogue(extend_params, out_dtype, c_matrix_nz)
    a, b, blocked = _operands(mat_a, mat_b, a_trans, b_trans)
    _check_dtypes(a.dtype, b.dtype, _FP8 | {dt.E2M1}, out_dtype, epilogue)
    a = _block_scaled(a, -1, scale_a, "scale_a", groups_first=scale_a_trans)
    b = _block_scaled(b, -2, scale_b, "scale_b", groups_first=not scale_b_trans)
    return _finished(tiles.matmul(a, b), blocked, epilogue, out_dtype)


@operation
def transposed_batchmatmul(tensor_a: Tensor, tensor_b: Tensor, out_dtype: DataType) -> Tensor:
    """`[M, B, K]` times `[B, K, N]` gives `[M, B, N]`: a batched matmul whose batch axis is in the middle."""
    epilogue = _epilogue(None, out_dtype)
    a, b = rounded(tensor_a, "tensor_a"), rounded(tensor_b, "tensor_b")
    if len(a.shape) != 3 or len(b.shape) != 3 or a.shape[1:] != b.shape[:2]:
        runtime_error(f"expected shapes [M, B, K] and [B, K, N], got {list(a.shape)} and {list(b.shape)}")
    _check_dtypes(a.dtype, b.dtype, FLOATS, out_dtype, epilogue)
    sums = tiles.matmul(tiles.transpose(a, 0, 1), b)
    return Tensor.of(tiles.transpose(epilogue.finish(sums, out_dtype), 0, 1))


def _epilogue(extend_params: object, out_dtype: object, c_matrix_nz: bool = False) -> Epilogue:
    ANY.check(out_dtype, "out_dtype")
    if c_matrix_nz:
        value_error("a product is always in the ND format. Leave c_matrix_nz False")
    return Epilogue.parse(extend_params)


def _operands(left: Tensor, right: Tensor, a_trans: bool, b_trans: bool) -> tuple[Tile, Tile, ir.Shape]:
    """Returns the operands as `[..., M, K]` and `[..., K, N]`, and M and N with their NZ margins."""
    a, b = rounded(left, "the first operand"), rounded(right, "the second operand")
    if min(len(a.shape), len(b.shape)) < 2:
        return *_oriented(a, b, a_trans, b_trans), ()
    m, a_depth = tile_shape(blocked_shape(left)[-2:], left.name)[:: -1 if a_trans else 1]
    b_depth, n = tile_shape(blocked_shape(right)[-2:], right.name)[:: -1 if b_trans else 1]
    a_axis, b_axis = -2 if a_trans else -1, -1 if b_trans else -2
    if (a_depth == 0) != (b_depth == 0) and a.valid[a_axis] != b.valid[b_axis]:
        runtime_error(f"K differs between {left.shape} and {right.shape}: it is 0 in only one of them")
    if a.shape[a_axis] != b.shape[b_axis] and a_depth == b_depth:  # a margin's zeros add nothing to the sum
        depth = min(a.shape[a_axis], b.shape[b_axis])
        a, b = (_with_extents(tile, {axis: depth}) for tile, axis in ((a, a_axis), (b, b_axis)))
    return *_oriented(a, b, a_trans, b_trans), (max(m, 1), max(n, 1))  # an empty axis is one invalid element


def _with_extents(tile: Tile, extents: dict[int, Size]) -> Tile:
    """Returns `tile`, cut or filled up with valid zeros on these axes."""
    shape, valid = list(tile.shape), list(tile.valid)
    for axis, extent in extents.items():
        valid[axis] = ex.as_expr(extent) if extent > shape[axis] else ex.minimum(valid[axis], extent)
        shape[axis] = extent
    return tiles.remap(tile, tuple(shape), tuple(valid), ir.axes(tuple(shape)), zero_outside=True)


def _finished(sums: Tile, blocked: ir.Shape, epilogue: Epilogue, out_dtype: DataType) -> Tensor:
    """Applies the epilogue. If a bias or a scale counts the margin's columns, they become part of the result."""
    if blocked == sums.shape[-2:]:
        return Tensor.of(epilogue.finish(sums, out_dtype))
    wider = _with_extents(sums, {-2: blocked[0], -1: blocked[1]})
    if blocked[1] != sums.shape[-1] and blocked[1] in epilogue.widths:
        return Tensor.of(epilogue.finish(wider, out_dtype))
    result = epilogue.finish(sums, out_dtype)
    recording.current().state(Margins)[result] = epilogue.widened(int(blocked[1])).finish(wider, out_dtype)
    return Tensor.of(result)


def _oriented(a: Tile, b: Tile, a_trans: bool, b_trans: bool) -> tuple[Tile, Tile]:
    """Returns the operands as `[..., M, K]` and `[..., K, N]`."""
    shapes = a.shape, b.shape
    if len(a.shape) != len(b.shape) or not 2 <= len(a.shape) <= 4:
        message = "the operands must both have 2, 3 or 4 axes, got {} and {}. Use pypto.reshape or pypto.unsqueeze"
        recording.refuse_shapes(message, *shapes, refuse=runtime_error)
    a = tiles.transpose(a, -2, -1) if a_trans else a
    b = tiles.transpose(b, -2, -1) if b_trans else b
    if not recording.agree(a.shape[-1], b.shape[-2]):
        depths = " and ".join(str(recording.current().sizes.hint(x)) for x in (a.shape[-1], b.shape[-2]))
        message = (
            f"K differs between {{}} and {{}}, with {a_trans=} and {b_trans=}: {depths}. "
            "For `[M, K]` and `[N, K]`, use pypto.transpose on the second, or pypto.matmul with `b_trans=True`"
        )
        recording.refuse_shapes(message, *shapes, refuse=runtime_error)
    if not all(tiles.leader_on([a, b], axis) for axis in range(len(a.shape) - 2)):
        message = "the batch axes of {} and {} do not broadcast: on each the extents must be equal, or 1"
        recording.refuse_shapes(message, *shapes, refuse=runtime_error)
    return a, b


def _check_dtypes(a: DataType, b: DataType, allowed: frozenset[DataType], out: DataType, epilogue: Epilogue) -> None:
    if a is not b and {a, b} != _FP8:
        value_error(f"the operands are {a.label} and {b.label}. Give them one dtype with pypto.cast")
    if a not in allowed:
        value_error(f"the operands must be {_listed(allowed)}, not {a.label}")
    if epilogue.trans_mode is not TransMode.CAST_NONE and a is not FP32:
        runtime_error(f"trans_mode rounds FP32 operands, but these are {a.label}. Leave it out")
    plain, scaled = (frozenset({INT32}), dt.HALVES | {INT8}) if a is INT8 else (FLOATS, frozenset({INT8}))
    if a in dt.FP4S and lookup("host.compile_stage") != CompStage.ALL_COMPLETE.value:
        plain |= {INT32}  # Ascend compiles this, and what it would compute is unknown
    if out not in (scaled if epilogue.is_scaled else plain):
        value_error(
            f"{a.label} operands give {_listed(plain)}, or with a scale in extend_params {_listed(scaled)}; "
            f"out_dtype is {out.label}, {'with' if epilogue.is_scaled else 'without'} a scale"
        )


def _listed(dtypes: frozenset[DataType]) -> str:
    return " or ".join(sorted(dtype.label for dtype in dtypes))


def _multiplicand(tile: Tile, mode: TransMode) -> Tile:
    if tile.dtype in dt.MINIFLOATS:
        return tiles.cast(tile, dt.BF16)  # which holds all their values
    return tile if mode is TransMode.CAST_NONE else _to_tf32(tile, ties_to_even=mode is TransMode.CAST_RINT)


def _to_tf32(tile: Tile, ties_to_even: bool) -> Tile:
    bits, step = tiles.bitcast(tile, INT32), -TF32_MASK
    nudged = tiles.apply("add", bits, step // 2 - ties_to_even)
    if ties_to_even:
        nudged = tiles.apply("add", nudged, tiles.apply("min", tiles.apply("and", bits, step), 1))
    # The carry could turn a NaN into a number.
    is_nan = tiles.apply("ne", tile, tile)
    return tiles.apply("where", is_nan, tile, tiles.bitcast(tiles.apply("and", nudged, TF32_MASK), FP32))


def _block_scaled(operand: Tile, k_axis: int, scale: Tensor, what: str, groups_first: bool) -> Tile:
    """Returns the FP32 numbers that `operand` and its scales stand for."""
    codes, axes = rounded(scale, what), ir.axes(operand.shape)
    other_axis, order = -3 - k_axis, -1 if groups_first else 1
    expected = (*(operand.shape[other_axis], -(-operand.shape[k_axis] // (2 * MX_GROUP)))[::order], 2)
    if codes.shape != expected:
        runtime_error(f"{what} must have shape {list(expected)}, got {list(codes.shape)}. Check {what}_trans")
    if codes.dtype is not dt.E8M0:
        value_error(f"{what} must be FP8E8M0, not {codes.dtype.label}")
    group = axes[k_axis] // MX_GROUP
    index = (*(axes[other_axis], group // 2)[::order], group % 2)
    factors = tiles.remap(tiles.cast(codes, FP32), operand.shape, operand.valid, index)
    return tiles.apply("mul", tiles.cast(operand, FP32), factors)
