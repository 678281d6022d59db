"""What Ascend asks of matmuls and convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pypto.backends.scratch import aligned
from pypto.checker.calls import OperationCall, TensorType
from pypto.checker.limits.chips import BLOCK, Breach, Chip
from pypto.checker.limits.operands import AS_ND, MATMULS
from pypto.ir.dtype import BF16, E5M2, FP32, HF8, INT8, INT32, DataType
from pypto.language.ops.epilogue import Epilogue

OPERATIONS = MATMULS | {"conv", "gather_in_l1"}

_SETTING = "pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])"  # fits every chip, dtype, bias and scale

Requirements = Iterator[tuple[object, str]]  # whether each holds, and what it is
Remedies = Iterator[tuple[object, str, str]]  # and what to write if it does not


def breaches(call: OperationCall, chip: Chip) -> Iterator[Breach]:
    if call.name == "gather_in_l1":
        return
    is_conv = call.name == "conv"
    for holds, wanted, advice in (_conv_arguments if is_conv else _arguments)(call, chip):
        if not holds:
            yield Breach(f"needs {wanted}", advice)
    for holds, wanted in (_conv_tiles if is_conv else _tiles)(call, chip):
        if not holds:
            yield Breach(f"needs {wanted}", f"Before it, call `{_conv_setting(call) if is_conv else _SETTING}`")


def _conv_setting(call: OperationCall) -> str:
    """Returns the smallest conv tiles: 16 outputs of one row, for 16 output channels."""
    c0, kernel = BLOCK // call.first.dtype.bytes, (1, *call["weight"].shape[2:])[-2:]
    rows, columns = ((size - 1) * int(gap) + 1 for size, gap in zip(kernel, [1, *call["dilations"]][-2:], strict=True))
    l1 = f"pypto.pypto_impl.TileL1Info({rows}, 1, {15 * int(call['strides'][-1]) + columns}, 16, {c0}, {c0}, 16, 1)"
    return f"pypto.set_conv_tile_shapes({l1}, pypto.pypto_impl.TileL0Info(1, 16, {c0}, 16))"


def _extra(call: OperationCall, key: str) -> Any:
    """An entry of `extend_params`, or None if it is absent or has its default."""
    value = (call["extend_params"] or {}).get(key)
    return None if getattr(value, "name", "") == "NO_RELU" or value == getattr(Epilogue, key) else value


def _arguments(call: OperationCall, chip: Chip) -> Remedies:
    factors, result, bias = call.inputs[:2], call.results[0], _extra(call, "bias_tensor")
    in_parts = "Multiply in parts, as in `pypto.matmul(a[:, 0:32768], b[0:32768, :], pypto.DT_FP32)`"
    plain = "Write `pypto.matmul(a, b, pypto.DT_FP32)`"
    yield all(each.shape[-1] <= 65535 for each in factors), "operands whose last axis is at most 65535", in_parts
    yield chip.is_950 or not _extra(call, "trans_mode"), "DAV_3510 for trans_mode", plain
    yield chip.is_950 or not bias or bias.dtype is not BF16, "DAV_3510 for a BF16 bias", _cast_bias(FP32)
    scaled = "Write `pypto.cast(pypto.matmul(a, b, pypto.DT_INT32), pypto.DT_FP32) * scale`, and cast that"
    yield (factors[0].dtype, result.dtype) != (INT8, BF16), "a result other than BF16 for INT8 operands", scaled
    yield not any(each.is_nz for each in call.inputs[2:] if call.name == "matmul"), "its bias and scale in ND", AS_ND
    for each in factors:
        if each.is_nz:
            yield each.dtype not in (FP32, E5M2, HF8), f"{each.dtype.label} operands in ND", AS_ND
            sizes = "Before it, call `pypto.set_matrix_size([m, k, n])`"
            yield len(each.shape) == 2 or call.matrix_size, "pypto.set_matrix_size for a batched NZ operand", sizes
    if call.cube_tile.enable_split_k:
        unsplit = "Write `pypto.set_cube_tile_shapes(m, k, n, enable_split_k=False)`"
        yield result.dtype in (FP32, INT32), "an FP32 or INT32 result with enable_split_k", unsplit
        is_plain = not (bias or any(_extra(call, key) for key in ("scale", "scale_tensor", "relu_type")))
        yield is_plain, "no bias, scale or ReLU with enable_split_k", unsplit


def _cast_bias(dtype: DataType) -> str:
    return f"Write `pypto.cast(bias, pypto.{dtype.name})`"


def _tiles(call: OperationCall, chip: Chip) -> Requirements:
    tile, (a, b) = call.cube_tile, call.inputs[:2]
    m, k, n = tile.m, tile.k, tile.n
    if not any(m + k + n):
        yield False, "a cube tile shape"
        return
    step = 16 if a.dtype is FP32 else 8 * BLOCK // a.dtype.bits
    for name, (inner, *outer) in ("m", m), ("k", k), ("n", n):
        sizes = [inner, *outer]
        is_nested = all(0 < inner <= size and size % inner == 0 for size in outer)
        yield is_nested, f"{name} tiles with a positive L0 size that divides the L1 size, not {sizes}"
        if name != "m" or call["a_trans"]:
            yield all(size % step == 0 for size in sizes), f"{name} tiles in multiples of {step}, not {sizes}"
    yield not a.is_nz or m[0] % 16 == 0, f"m tiles in multiples of 16 for an NZ operand, not {m}"
    yield call.name != "scaled_mm" or k[0] % 64 == 0, f"k tiles in multiples of 64, not {k}"
    yield from _l0_buffers(m[0], k[0], n[0], a, chip)
    rows, a_depth, b_depth, columns = (_padded(size, a) for size in (m[1], k[1], k[2], n[1]))
    yield _fits((rows * a_depth * a.dtype.bits + b_depth * columns * b.dtype.bits) // 8, chip.l1, "L1")
    if _extra(call, "bias_tensor"):
        yield _fits(_padded(n[0], a) * 4, chip.bias, "the bias buffer")
    if _extra(call, "scale_tensor"):
        yield _fits(_padded(n[0], a) * 8, chip.scale, "the scale buffer")


def _padded(size: int, operand: TensorType) -> int:
    return int(aligned(size, 32 if operand.dtype.bytes == 1 else 16))


def _fits(needed: int, capacity: int, buffer: str) -> tuple[bool, str]:
    return needed <= capacity, f"{needed} bytes of {buffer} for its tiles, and there are {capacity}"


def _l0_buffers(m: int, k: int, n: int, operand: TensorType, chip: Chip) -> Requirements:
    m, k, n = (_padded(size, operand) for size in (m, k, n))
    yield _fits(m * k * operand.dtype.bits // 8, chip.l0ab, "L0A")
    yield _fits(k * n * operand.dtype.bits // 8, chip.l0ab, "L0B")
    yield _fits(m * n * 4, chip.l0c, "L0C")


def _conv_arguments(call: OperationCall, chip: Chip) -> Remedies:
    image, kernel, paddings = call.first, call["weight"].shape[2:], [int(each) for each in call["paddings"]]
    in_parts = "Convolve views in a loop, as in `pypto.conv(x[:, :, i : i + 64], weight, ...)`"
    padded = "Pad outside the kernel, as in `F.pad(x, paddings)`"
    yield max(map(int, call["strides"] + call["dilations"])) <= 63, "strides and dilations of at most 63", in_parts
    yield max(kernel) <= 255, "a kernel of at most 255 on each axis", in_parts
    yield all(size < kernel[n // 2] for n, size in enumerate(paddings)), "paddings smaller than the kernel", padded
    yield all(max(each.shape) <= 10**6 for each in call.tensors), "extents of at most a million", in_parts
    if image.dtype is BF16 and (bias := _extra(call, "bias_tensor")):
        wanted = BF16 if chip.is_950 else FP32
        yield bias.dtype is wanted, f"its bias in {wanted.label} for a BF16 input", _cast_bias(wanted)


def _conv_tiles(call: OperationCall, chip: Chip) -> Requirements:
    l1, l0, image, weight = call.conv_tile.l1, call.conv_tile.l0, call.first, call["weight"]
    if min(vars(l1).values()) < 1:
        yield False, "a conv tile shape with positive sizes"
        return
    height, width = (1, *call.results[0].shape[2:])[-2:]
    c0, taps = BLOCK // image.dtype.bytes, math.prod(weight.shape[2:][-2:])
    channels = l1.tileCinFmap, l1.tileCinWeight
    yield l1.tileBatch == 1, "tileBatch to be 1"
    yield l1.tileWout % 16 == l1.tileN % 16 == 0, "tileWout and tileN in multiples of 16"
    yield l1.tileHout == 1 or width % 16 == 0, "tileHout to be 1, as the output's width is no multiple of 16"
    yield all(size % c0 == 0 for size in channels), f"tileCinFmap and tileCinWeight in multiples of {c0}"
    is_within = l1.tileHout <= height and l1.tileWout <= aligned(width, 16)
    is_within &= l1.tileN <= aligned(weight.shape[0], 16) and max(channels) <= aligned(image.shape[1], c0)
    yield is_within, "L1 tiles no larger than the extents that they cut"
    elements = l1.tileHin * l1.tileWin * l1.tileCinFmap + taps * l1.tileCinWeight * l1.tileN
    bias = _extra(call, "bias_tensor")
    yield _fits(elements * image.dtype.bytes + (l1.tileN * bias.dtype.bytes if bias else 0), chip.l1, "L1")
    if not call.conv_tile.set_l0_tile:
        return
    if min(vars(l0).values()) < 1:
        yield False, "positive L0 sizes"
        return
    yield l1.tileHout % l0.tileH == l1.tileWout % l0.tileW == 0, "tileH and tileW to divide tileHout and tileWout"
    yield l0.tileW % 16 == l0.tileN % 16 == 0, "the L0 tileW and tileN in multiples of 16"
    yield l0.tileN <= l1.tileN, "an L0 tileN no larger than the L1 tileN"
    divides = l0.tileK % c0 == 0 and all(size * taps % l0.tileK == 0 for size in channels)
    yield divides, f"a tileK that is a multiple of {c0} and divides each tileCin times the kernel's area"
    yield from _l0_buffers(l0.tileH * l0.tileW, l0.tileK, l0.tileN, image, chip)
