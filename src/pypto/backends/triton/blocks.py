"""What is done to a whole block: reductions, scans, gathers and sorts along one of its axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pypto.backends.maths import combine
from pypto.backends.triton.code import Code, TlValue, type_of
from pypto.backends.triton.device import INTERPRETED
from pypto.backends.triton.elements import LONG_SUM, Binding, masked
from pypto.backends.triton.tiling import power_of_two
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64, INT32, INT64, DataType
from pypto.ir.expr import LOWEST
from pypto.ir.opcodes import identity
from pypto.schedule.nodes import Stage

FEW_PICKS = 32
_COMBINERS = {
    "mul": "a * b",
    "max": "tl.maximum(a, b, tl.PropagateNan.ALL)",
    "min": "tl.minimum(a, b, tl.PropagateNan.ALL)",
}


def digits(number: TlValue, extents: Sequence[TlValue]) -> list[TlValue]:
    """The index at row-major position `number`. No divisor is 0, as an empty range has no positions."""
    found = []
    for extent in reversed(extents[1:]):
        found.append(number % extent.to(number.dtype))
        number = number / extent.to(number.dtype)
    return [number, *reversed(found)][: len(extents)]


def reduced(combiner: ir.Combiner, block: TlValue, axis: int = 1) -> TlValue:
    """Returns `block` reduced along `axis`, keeping NaN.

    Triton's own `max` and `min` ignore NaN. Its interpreter is slow with any other combiner, so there NaN is put back.
    """
    code, (rows, columns) = block.code, block.shape or (1, 1)
    if (rows, columns)[axis] == 1:
        return block
    keeps_nan = combiner in ("max", "min") and block.dtype.is_float
    if combiner == "mul" or (keeps_nan and not INTERPRETED):
        code.helpers[f"{combiner}_of"] = f"@triton.jit\ndef {combiner}_of(a, b):\n    return {_COMBINERS[combiner]}\n"
        call = f"tl.reduce({block}, {axis}, {combiner}_of, keep_dims=True)"
    else:
        call = f"tl.{'sum' if combiner == 'add' else combiner}({block}, {axis}, keep_dims=True)"
    call += f".to({type_of(block.dtype)})" * (block.dtype.bits < 32)
    result = code.pure(call, block.dtype, (rows, 1) if axis else (1, columns), "total")
    if keeps_nan and INTERPRETED:
        return reduced("max", block.ne(block).convert(INT32), axis).ne(0).where(block.constant(math.nan), result)
    return result


class Accumulation:
    """A reduction or a scan along the columns. Unless the row `is_one_block`, it is made ahead of their loop.

    A scan may go on from the total `so_far`. With `only_total` it is run as a reduction, in its own precision.
    """

    def __init__(
        self, code: Code, stage: Stage, is_one_block: bool, so_far: TlValue | None = None, only_total: bool = False
    ) -> None:
        self._combiner, self._dtype = stage.combiner or "add", stage.value.dtype
        self._scans = stage.kind == "scan" and not only_total
        is_long = stage.column.limit > LONG_SUM * code.shape[1] and self._combiner == "add"
        self._wide: DataType = FP64 if self._dtype.is_float and (stage.kind == "scan" or is_long) else self._dtype
        self._last = start = so_far or code.constant(identity(self._combiner, self._wide), self._wide)
        shape = (code.shape[0], 1) if self._scans else code.shape
        self._total = None if is_one_block else code.cell(start.broadcast(shape), "total")

    def add(self, value: TlValue, column: Binding) -> TlValue:
        """Takes in one block, and returns a scan's results for it."""
        combiner, total = self._combiner, self._total
        self._last = value = masked(column.active, value.to(self._wide), identity(combiner, self._wide)).filled()
        if self._scans:
            name = "cumsum" if combiner == "add" else "cumprod"
            running = value.derive(f"tl.{name}({value}, 1).to({type_of(value.dtype)})")
            value, self._last = reduced(combiner, value), combine(combiner, total.get(), running) if total else running
        if total:
            total.set(combine(combiner, total.get(), value))
        return self._last.to(self._dtype) if self._scans else value

    def total(self) -> TlValue:
        return reduced(self._combiner, self._total.get() if self._total else self._last)

    def result(self) -> TlValue:
        return self.total().to(self._dtype)


def gathered(block: TlValue, index: TlValue, axis: int) -> TlValue:
    """`block[index]` along an axis. An index out of range gives any element."""
    own, picks = block.shape or (1, 1), index.shape or (1, 1)
    if own[axis] == 1:
        return block
    across = max(own[1 - axis], picks[1 - axis])
    source, result = ((across, each[1]) if axis else (each[0], across) for each in (own, picks))
    index = (index.to(INT32) & own[axis] - 1).broadcast(result)
    block = block.broadcast(source)
    if (copies := picks[axis] // own[axis]) > 1:  # Triton 3.6 to 3.8 crash on an index that is wider than its source
        repeated = f"tl.broadcast_to(tl.expand_dims({block}, {axis}), {(*source[:axis], copies, *source[axis:])})"
        block = block.code.pure(f"tl.reshape({repeated}, {result})", block.dtype, result)
    return block.code.pure(f"tl.gather({block}, {index}, {axis})", block.dtype, result)


def sorted_positions(keys: TlValue, column: Binding, count: int) -> TlValue:
    """Where each row's `count` greatest INT32 keys are, in stable order. Each key is packed with its position."""
    code, width = keys.code, min(power_of_two(count), keys.code.shape[1])
    packed = keys.convert(INT64) << 32 | (0xFFFFFFFF - column.value.to(INT64))
    packed = masked(column.active, packed, LOWEST).filled()
    if count > FEW_PICKS:
        best = packed.derive(f"sort({packed}, descending=True)")
        best = best if width == code.shape[1] else gathered(best, code.lanes(1, width), 1)
    else:
        left, picks = code.cell(packed, "left"), code.cell(code.constant(0).broadcast((code.shape[0], width)), "picks")
        with code.loop(0, count, hint="pick") as pick:
            greatest = reduced("max", left.get())
            picks.set(code.lanes(1, width).eq(pick.to(INT32)).where(greatest, picks.get()))
            left.set(masked(left.get().ne(greatest), left.get(), LOWEST))
        best = picks.get()
    return ~best.to(INT32)
