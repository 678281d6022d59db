"""What Ascend asks of the vector tile shape."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from pypto.backends.scratch import aligned
from pypto.checker.calls import OperationCall, TensorType
from pypto.checker.findings import Kind
from pypto.checker.limits.chips import BLOCK, KB, Breach, Chip
from pypto.checker.limits.operands import MOVES, sorted_axis
from pypto.ir.dtype import DataType
from pypto.language.enums import TopKAlgo

_REDUCTIONS = {"sum", "prod", "amax", "amin", "argmax", "argmin"}
_MOST_TASKS = 18_000


def _covers(call: OperationCall, axis: int) -> bool:
    return call.vector_tile[axis % call.rank] >= call.first.shape[axis]


def _last(call: OperationCall) -> int:
    return call.vector_tile[call.rank - 1]


def _is_radix(call: OperationCall) -> bool:
    return call["algo"] is TopKAlgo.RADIX_SELECT


def _stride(call: OperationCall) -> int:
    return call.first.shape[-1] // call.results[0].shape[-1]


# The operations, the test that their tile passes, and that test in words.
_RULES: list[tuple[str, Callable[[OperationCall], object], str]] = [
    ("isnan isfinite", lambda c: _last(c) % 32 == 0, "whose last size is a multiple of 32"),
    ("uniform normal", lambda c: _last(c) % 4 == 0, "whose last size is a multiple of 4"),
    ("argsort", lambda c: c.vector_tile[sorted_axis(c)] % 32 == 0, "that is a multiple of 32 on the sorted axis"),
    ("topk", lambda c: int(c["k"]) <= _last(c), "whose last size is at least k"),
    ("topk", lambda c: _is_radix(c) or min(_last(c), c.first.shape[-1]) * 4 < 22 * KB, "with rows under 22 KB"),
    ("topk", lambda c: not _is_radix(c) or _covers(c, -1), "that covers the last axis"),
    ("interleave deinterleave", lambda c: len(c.inputs) == 1 or _covers(c, -1), "that covers the last axis"),
    ("scatter_update", lambda c: _covers(c, -1), "that covers the last axis"),
    ("gather scatter scatter_ index_add_ub index_add__ub", lambda c: _covers(c, int(c["dim"])), "that covers `dim`"),
    ("online_softmax online_softmax_update", lambda c: _covers(c, 0), "that covers axis 0"),
    ("normal", lambda c: all(_covers(c, axis) for axis in range(c.rank)), "that covers the result"),
    ("one_hot", lambda c: c.vector_tile[-1] == int(c["num_classes"]), "whose last size is num_classes"),
    ("gathermask", lambda c: _last(c) % _stride(c) == 0, "whose last size is a multiple of the pattern's stride"),
]


Complaints = Iterator[tuple[str, Kind]]


def breaches(call: OperationCall, chip: Chip) -> Iterator[Breach]:
    if not (found := list(_complaints(call, chip))):
        return
    fitting = (x for x in _tiles(call) if not any(_complaints(dataclasses.replace(call, vector_tile=x), chip)))
    advice = "No tile fits. Work on a smaller view, as in `x[0:8, 0:1024]`"
    if tile := next(fitting, None):
        advice = f"Before it, call `pypto.set_vec_tile_shapes({', '.join(map(str, tile))})`"
    yield from (Breach(complaint, advice, kind) for complaint, kind in found)


def _tiles(call: OperationCall) -> Iterator[list[int]]:
    """Yields tiles to suggest: the whole operands, rounded up to blocks, then ever smaller parts of them."""
    shapes = [each.shape for each in call.inputs or call.results]
    whole = [max(sizes) or 64 for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]
    whole += [int(call["num_classes"])] if call.name == "one_hot" else []
    for start in [*whole[:-1], aligned(whole[-1], 32)], [aligned(size, 32) for size in whole], whole:
        for kept in None, *range(len(whole)):  # an axis that the tile may have to cover
            tile = [*map(int, start)]
            for axis in (axis for axis in range(len(tile)) if axis != kept):
                least = 32 if axis == len(tile) - 1 else 1
                while tile[axis] > least:
                    yield [*tile]
                    tile[axis] = 1 << (tile[axis] - 1).bit_length() - 1
            yield tile


def _complaints(call: OperationCall, chip: Chip) -> Complaints:
    tile = call.vector_tile
    if call.name in MOVES:
        is_dtype_view = call.name == "view" and any(isinstance(call[key], DataType) for key in ("dtype", "shape"))
        if is_dtype_view and tile:
            yield from _alignment(tile[-1], call.first.dtype, Kind.LIMIT)
        return
    rank = max(len(each.shape) for each in call.inputs or call.results)
    if not tile:
        yield "needs a vector tile shape", Kind.LIMIT
    elif not min(rank, 5) <= len(tile) <= 5 or min(tile) < 1:
        yield f"needs a tile of {min(rank, 5)} to 5 positive sizes, not {tile}", Kind.LIMIT
    elif rank <= len(tile):
        yield from _sizes(call, chip, rank)
        for names, holds, wanted in _RULES:
            if call.name in names.split() and not holds(call):
                yield f"needs a tile {wanted}, not {tile}", Kind.LIMIT


def _alignment(size: int, dtype: DataType, kind: Kind) -> Complaints:
    if size * dtype.bytes % BLOCK:
        verb = "needs" if kind is Kind.LIMIT else "should have"
        yield f"{verb} a last tile size that is a multiple of {BLOCK // dtype.bytes}, not {size}", kind


def _sizes(call: OperationCall, chip: Chip, rank: int) -> Complaints:
    tile = call.vector_tile[:rank]

    def axes(operand: TensorType) -> Iterator[tuple[int, int]]:
        """Each tile size beside the extent that it cuts."""
        return zip(reversed(tile), reversed(operand.shape), strict=False)

    def footprint(operand: TensorType) -> int:
        return math.prod(min(size, extent or size) for size, extent in axes(operand)) * operand.dtype.bytes

    is_reduction = call.name in _REDUCTIONS
    widest = max((each.dtype for each in call.inputs or call.results), key=lambda dtype: dtype.bytes)
    yield from _alignment(tile[-1], widest, Kind.LIMIT if is_reduction else Kind.HINT)
    if is_reduction and footprint(call.first) > 64 * KB:
        yield f"reduces tiles of at most {64 * KB} bytes, and {tile} takes {footprint(call.first)}", Kind.LIMIT
    # A lower bound, since Ascend's temporaries are not known. Pieces are joined one at a time, and stores are in place.
    is_streamed = call.name in ("concat", "index_add", "index_add_", "index_put_", "scatter_update")
    needed = max(map(footprint, call.tensors)) if is_streamed else sum(map(footprint, call.tensors))
    if needed > chip.ub:
        yield f"needs {needed} bytes for tiles of {tile}, and the vector buffer has {chip.ub}", Kind.LIMIT
    count = math.prod(-(-extent // size) for size, extent in axes((call.results or call.inputs)[-1]))
    if not is_streamed and count * (1 + len(call.inputs)) >= _MOST_TASKS:
        yield f"is cut into {count} tiles of {tile}, which compiles slowly", Kind.HINT
