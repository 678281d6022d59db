"""The dtypes, ranks, formats and other arguments that each operation takes on Ascend."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import TypeVar

from pypto.checker.calls import OperationCall, TensorType
from pypto.checker.limits.chips import BLOCK, Breach, Chip, listed
from pypto.ir import dtype as dt
from pypto.ir.dtype import BF16, BOOL, FP16, FP32, HF8, INT4, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, DataType
from pypto.language.enums import TopKAlgo
from pypto.language.scalars.element import Element

T = TypeVar("T")
Dtypes = Set[DataType]

MOVES = frozenset({"view", "assemble", "atomic_add", "reshape", "unsqueeze"})
MATMULS = frozenset({"matmul", "scaled_mm", "transposed_batchmatmul"})
COMPARISONS = "eq ne lt le gt ge greater"


def by_name(table: Mapping[str, T]) -> dict[str, T]:
    """Spreads out a table whose keys list several operations."""
    return {name: entry for names, entry in table.items() for name in names.split()}


_NONE: Dtypes = frozenset()
_REAL = {FP32, FP16, BF16}
_USUAL = _REAL | {INT16, INT32}
_BYTES = {INT8, UINT8}
_WORDS = _BYTES | {INT16, UINT16, INT32, UINT32}
_NUMBERS = _REAL | dt.SIGNED | dt.UNSIGNED
_FP8 = {dt.E4M3, dt.E5M2, dt.E8M0}

# What every chip takes, and what the 950 adds. The others have no limit beyond their meaning.
_DTYPES: dict[str, tuple[Dtypes, Dtypes]] = by_name(
    {
        "add sub amax amin where": (_USUAL, _BYTES),
        "mul div remainder neg relu ceil floor trunc round expm1 copysign clip cumsum": (_USUAL, _NONE),
        "maximum minimum": (_USUAL, _WORDS),
        "abs": (_REAL, {INT8, INT16, INT32}),
        "sign signbit index_add index_add_": (_USUAL | {INT8}, _NONE),
        "triu tril": (_USUAL | {INT8}, {UINT16, UINT32}),
        "pow exp2 scatter scatter_": (_USUAL | _BYTES, _NONE),
        "floor_div": (_REAL | _BYTES | {INT32}, _NONE),
        "ceil_div": ({INT32}, _NONE),
        "gcd": (_BYTES | {INT16, INT32}, _NONE),
        "fmod isnan argmax argmin hypot expand_exp_dif": (_REAL, _NONE),
        "sin cos axpy_ argsort": ({FP32, FP16}, _NONE),
        COMPARISONS: ({FP32, FP16}, {INT16}),
        "logical_and": (_USUAL | _BYTES | {BOOL}, _NONE),
        "logical_not full zeros ones expand_clone": (_REAL | _WORDS | {BOOL}, _NONE),
        "bitwise_and bitwise_or bitwise_xor": (_WORDS, _NONE),
        "bitwise_not": (_WORDS | {BOOL}, _NONE),
        "bitwise_left_shift bitwise_right_shift": ({INT16, UINT16}, _WORDS),
        "sum": (_USUAL - {FP16}, _NONE),
        "prod": ({FP32, INT16, INT32}, _NONE),
        "topk": ({FP32}, _REAL | _WORDS),
        "pad fillpad interleave deinterleave": (_REAL | _WORDS, _NONE),
        "transpose": (_REAL | _WORDS, _FP8 | {HF8}),
        "permute": (_NUMBERS | {BOOL}, _FP8 | {HF8}),
        "concat index_put_": (_NUMBERS, _NONE),
        "one_hot": (dt.SIGNED, _NONE),
        "gather gathermask": (_USUAL | {UINT16, UINT32}, _NONE),
        "index_select": (_REAL | _WORDS, _FP8 | {BOOL}),
        "index_add_ub index_add__ub": (_USUAL, _NONE),
        "scatter_update": (_USUAL | _BYTES, _FP8 | {HF8}),
    }
)

_CASTS: dict[DataType, tuple[Dtypes, Dtypes]] = {
    FP32: ({FP16, BF16, INT16, INT32, INT64}, {dt.E4M3, dt.E5M2, HF8}),
    FP16: ({FP32, INT16, INT32} | _BYTES, {HF8}),
    BF16: ({FP32, INT32}, dt.FP4S | {FP16}),
    INT64: ({FP32, INT32}, _NONE),
    INT32: ({FP32, FP16, INT16, INT64}, {UINT8, UINT16}),
    INT16: ({FP32, FP16}, {UINT8, INT32, UINT32}),
    INT8: ({FP16}, {INT16, INT32}),
    UINT8: ({FP16}, {UINT16}),
    UINT32: (_NONE, {UINT8, UINT16, INT16}),
    **dict.fromkeys([dt.E4M3, dt.E5M2, HF8], (_NONE, frozenset({FP32}))),
    **dict.fromkeys(dt.FP4S, (_NONE, frozenset({BF16}))),
}

_RANKS = by_name(
    {"triu tril permute transpose conv index_add index_add_ index_add_ub index_add__ub": 5, "one_hot": 3, "fillpad": 2}
)

# The operations that need DAV_3510, and what the others can do instead.
_ONLY_950 = by_name(
    {
        "scaled_mm quant_mx": "Use INT8 and FP32 scales, as in `pypto.quantize(x, scale, pypto.DT_INT8, -1)`",
        "uniform normal": "Draw outside the kernel, as in `kernel(torch.rand(shape).npu(), out)`",
        "interleave": "Write `pypto.concat([a.unsqueeze(-1), b.unsqueeze(-1)], -1)`, and reshape that",
        "deinterleave": "Write `pypto.gathermask(x, 1), pypto.gathermask(x, 2)`",
        "online_softmax": "Write `pypto.exp(z - pypto.amax(z, 0, keepdim=True))`, with `z = scores * scale`",
        "online_softmax_update": "Scale each part by `pypto.exp(its_max - pypto.maximum(previous_max, current_max))`",
        "topk": "Write `pypto.topk(x, k)`",
    }
)

AS_ND = "Pass `torch_npu.npu_format_cast(x, torch_npu.Format.ND)`"
_FULL = "Make a tensor of it, as in `pypto.full(x.shape, value, x.dtype)`"
_TRANSPOSE = "Make that axis the last, as in `pypto.transpose(x, dim, -1)`"


def _convert(name: str, dtype: DataType) -> str:
    return f"Write `pypto.cast({name}, pypto.{dtype.name})`"


def _swaps_unsupported_axes(call: OperationCall) -> bool:
    low, high = sorted(int(call[dim]) % call.rank for dim in ("dim0", "dim1"))
    allowed = {4: {(0, 2), (1, 2), (1, 3), (2, 3)}, 5: {(3, 4)}}.get(call.rank)
    return allowed is not None and low != high and (low, high) not in allowed


def _bounds_differ(call: OperationCall) -> bool:
    return len({isinstance(bound, TensorType) for bound in (call["min"], call["max"]) if bound is not None}) > 1


def _bound_stretches_twice(call: OperationCall) -> bool:
    stretched = (zip(((1,) * call.rank + x.shape)[-call.rank :], call.first.shape, strict=True) for x in call.inputs)
    return any(sum(have != want for have, want in axes) > 1 for axes in stretched)


def _mixes_narrow_integers(call: OperationCall) -> bool:
    dtypes = {each.dtype for each in call.inputs}
    return bool(dtypes & _REAL and dtypes - _REAL - {INT32})


def _wraps_number(call: OperationCall) -> bool:
    if not call.first.dtype.is_int:
        return False
    low, high = call.first.dtype.int_range
    return any(type(value) is int and not low <= value <= high for value in call.arguments.values())


def _choices(call: OperationCall) -> Dtypes:
    return {each.dtype for each in (call["input"], call["other"]) if isinstance(each, TensorType | Element)}


def sorted_axis(call: OperationCall) -> int:
    return (-1 if call["dim"] is None else int(call["dim"])) % call.rank


# The operations, the test that a call fails, what to say of it, and what to do instead.
_RULES: list[tuple[str, Callable[[OperationCall], object], str, str]] = [
    (
        "add sub mul div remainder pow floor_div ceil_div gcd bitwise_and bitwise_or bitwise_xor "
        "bitwise_left_shift bitwise_right_shift",
        lambda c: any(isinstance(value, Element) for value in c.arguments.values()),
        "takes no pypto.Element",
        "Pass a Python number, as in `pypto.mul(x, 2.0)`",
    ),
    (
        f"where pow hypot expand_exp_dif logical_and {COMPARISONS}",
        lambda c: len({len(each.shape) for each in c.inputs}) > 1,
        "needs operands of one rank",
        "Add the missing axes, as in `pypto.unsqueeze(y, 0)`",
    ),
    (
        "where",
        lambda c: isinstance(c["input"], float) != isinstance(c["other"], float) and _choices(c) - {FP32},
        "counts a Python float as FP32, unlike the other choice",
        "Give it that dtype, as in `pypto.where(mask, x, pypto.Element(x.dtype, 0.0))`",
    ),
    (COMPARISONS, lambda c: isinstance(c["other"], int), "takes no Python int", "Write a float, as in `x > 0.0`"),
    (
        "maximum minimum",
        lambda c: len(c.inputs) == 1 and c.first.dtype in _WORDS - _USUAL,
        "takes no scalar beside this dtype",
        _FULL,
    ),
    (
        "view",
        lambda c: c.results[0]._replace(is_nz=c.first.is_nz).splits_nz_blocks,
        f"cuts an NZ tensor only into blocks of 16 rows by {BLOCK} bytes",
        "Round the shape up, as in `pypto.view(w, [16, 32], offsets, valid_shape=[rows, columns])`",
    ),
    ("clip", _bounds_differ, "needs two scalar bounds or two tensors", _FULL),
    (
        "clip",
        _bound_stretches_twice,
        "broadcasts a bound along one axis only",
        "Write `pypto.expand_clone(bound, x.shape)`",
    ),
    ("pow", _mixes_narrow_integers, "mixes floats with no integer but INT32", _convert("n", INT32)),
    ("argsort", lambda c: (c.rank, sorted_axis(c)) == (4, 0), "cannot sort axis 0 of 4", _TRANSPOSE),
    ("topk", lambda c: sorted_axis(c) != c.rank - 1, "works on the last axis only", _TRANSPOSE),
    (
        "topk",
        lambda c: c.first.dtype is not FP32 and c["algo"] is not TopKAlgo.RADIX_SELECT,
        "merge-sorts only FP32",
        _convert("x", FP32),
    ),
    (
        "pad",
        lambda c: any(map(int, c["padding"][::2])),
        "pads only the right and the bottom",
        "Write `pypto.concat([pypto.zeros(x.shape[0], left, dtype=x.dtype), x], 1)`",
    ),
    (
        "pad",
        lambda c: len(c["padding"]) != min(2 * c.rank, 4),
        "takes 2 widths for one axis, and 4 for more",
        "Give the widths of the last two axes, as in `pypto.pad(x, [0, right, 0, bottom])`",
    ),
    (
        "transpose",
        _swaps_unsupported_axes,
        "cannot swap these two axes at this rank",
        "List the axes, as in `pypto.permute(x, [1, 0, 2, 3])`",
    ),
    (
        "concat",
        lambda c: not 2 <= len(c.inputs) <= 128,
        "joins 2 to 128 pieces",
        "Write `pypto.assemble(piece, offsets, out)`",
    ),
    (
        "index_select",
        lambda c: len(c["index"].shape) > 2,
        "takes an index of 1 or 2 axes",
        "Write `pypto.reshape(index, [-1])`",
    ),
    (
        "scatter scatter_",
        lambda c: isinstance(c["src"], float) and not math.isfinite(c["src"]),
        "takes only a finite scalar",
        _FULL,
    ),
    (
        "index_put_",
        lambda c: c["accumulate"] and c.first.dtype not in _USUAL | {INT8},
        f"accumulates only {listed(_USUAL | {INT8})}",
        _convert("values", INT32),
    ),
    (
        "scatter_update",
        lambda c: c["index"].dtype not in (INT16, INT32, INT64),
        "takes an index of INT16, INT32 or INT64",
        _convert("index", INT32),
    ),
    (
        "quant_mx",
        lambda c: c["quant_dtype"] in dt.FP4S and c.first.dtype not in dt.HALVES,
        "makes FP4 only of FP16 or BF16",
        _convert("x", BF16),
    ),
    (
        "quant_mx",
        lambda c: c.first.shape[int(c["axis"])] % 64,
        "needs a multiple of 64 elements on its axis",
        "Pad it, as in `pypto.pad(x, [0, -x.shape[-1] % 64, 0, 0])`",
    ),
    ("div", _wraps_number, "wraps a number that its dtype cannot hold", _convert("x", FP32)),
    (
        "matmul",
        lambda c: c.first.dtype in dt.FP4S,
        "compiles for FP4 operands, and computes nothing",
        "Give them scales, as in `pypto.scaled_mm(a, b, pypto.DT_FP32, scale_a, scale_b)`",
    ),
]


def breaches(call: OperationCall, chip: Chip) -> Iterator[Breach]:
    is_radix = call["algo"] is TopKAlgo.RADIX_SELECT
    if not chip.is_950 and (is_radix if call.name == "topk" else call.name in _ONLY_950):
        yield Breach("has no RADIX_SELECT" if is_radix else "does not exist", _ONLY_950[call.name])
        return
    yield from _dtypes(call, chip)
    if any(math.prod(each.shape) >= 1 << 31 for each in call.tensors):
        yield Breach(
            "takes fewer than 2**31 elements in a tensor",
            "Write `kernel(x[:half], out[:half])`",
        )
    if call.name not in MOVES:
        shaped = call.inputs if call.name == "one_hot" else call.tensors[: max(len(call.inputs), 1)]
        if (rank := max(len(each.shape) for each in shaped)) > (most := _RANKS.get(call.name, 4)):
            yield Breach(f"takes at most {most} axes, not {rank}", "Write `pypto.reshape(x, [-1, x.shape[-1]])`")
        if call.name not in MATMULS | {"gather_in_l1"} and any(each.is_nz for each in call.inputs):
            yield Breach("takes no operand in the NZ format", AS_ND)
    for names, is_broken, complaint, advice in _RULES:
        if call.name in names.split() and is_broken(call):
            yield Breach(complaint, advice)


def _on(chip: Chip, entry: tuple[Dtypes, Dtypes]) -> Dtypes:
    return entry[0] | entry[1] if chip.is_950 else entry[0]


def _dtypes(call: OperationCall, chip: Chip) -> Iterator[Breach]:
    present = {each.dtype for each in call.tensors}
    dtype = (call.results[0] if call.name == "where" else call.first).dtype
    if not chip.is_950 and present & dt.MINIFLOATS:
        yield Breach(f"takes no {listed(present & dt.MINIFLOATS)}", "Use DAV_3510, or pass `x.to(torch.bfloat16)`")
    elif call.name == "cast":
        choices = _on(chip, _CASTS.get(dtype, (_NONE, _NONE)))
        is_nibble_cast = present == {FP16, INT4} and not chip.is_950
        if call["dtype"] not in choices | {dtype} and not is_nibble_cast:
            advice = _conversion(dtype, {call["dtype"]}, chip)
            yield Breach(f"cannot turn {dtype.label} into {call['dtype'].label}", advice)
    elif call.name in _DTYPES and dtype not in (choices := _on(chip, _DTYPES[call.name])):
        yield Breach(f"takes no {dtype.label}", f"It takes {listed(choices)}. {_conversion(dtype, choices, chip)}")
    elif dt.FP64 in present and call.name not in MOVES:
        yield Breach(f"takes no {dt.FP64.label}", _conversion(dt.FP64, {FP32}, chip))


def _conversion(source: DataType, goals: Dtypes, chip: Chip) -> str:
    """Returns the advice to convert to one of `goals`, by the fewest casts that the chip has. It avoids narrowing."""
    if source is BOOL:
        queue = [(FP32, "pypto.where(x, 1.0, 0.0)")]
    elif goals == {BOOL}:
        return "Write `x != 0.0`"
    else:
        queue = [(source, "x")]
    for dtype, code in queue:
        if dtype in goals:
            return f"Write `{code}`"
        reached = _on(chip, _CASTS.get(dtype, (_NONE, _NONE))) - {seen for seen, _ in queue}
        steps = sorted(reached, key=lambda each: (each.is_float != source.is_float, -each.bits, each.name))
        queue += [(each, f"pypto.cast({code}, pypto.{each.name})") for each in steps]
    goal = max(goals, key=lambda each: (each.is_float == source.is_float, each.bits, each.name))
    return f"No casts lead there. Convert outside the kernel, as in `x.to({dt.TORCH_DTYPES.get(goal, 'torch.uint8')})`"
