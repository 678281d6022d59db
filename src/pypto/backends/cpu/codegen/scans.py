"""Running sums and products, a vector at a time."""

from __future__ import annotations

from pypto.backends.cpu.llvm.builder import NativeFunction
from pypto.backends.cpu.llvm.values import Value, join
from pypto.backends.maths import combine
from pypto.ir.dtype import FP64
from pypto.ir.opcodes import identity
from pypto.schedule.nodes import Stage


class RunningTotal:
    """What a scan has combined so far, in every lane. A total of floats is kept in FP64."""

    def __init__(self, f: NativeFunction, stage: Stage, lanes: int | None) -> None:
        self._combiner = stage.combiner or "add"
        self._dtype = dtype = FP64 if stage.value.dtype.is_float else stage.value.dtype
        lanes = lanes and min(lanes, f.processor.vector_bytes // dtype.bytes)
        self._identity = f.constant(identity(self._combiner, dtype), dtype, lanes)
        self._total = f.cell(self._identity)

    def after(self, value: Value) -> Value:
        """Takes in the next elements, and gives the total after each."""
        lanes, total = self._identity.lanes, self._total.get()
        if lanes is None:
            self._total.set(combine(self._combiner, total, value))
            return self._total.get()
        results = []
        for piece in value.pieces(lanes):
            prefixes = self._prefixes(piece.convert(self._dtype), lanes)
            results.append(combine(self._combiner, total, prefixes).convert(value.dtype))
            total = combine(self._combiner, total, prefixes.shuffle([lanes - 1] * lanes))
        self._total.set(total)
        return join(results)

    def _prefixes(self, value: Value, lanes: int) -> Value:
        """Returns prefix totals by Sklansky's network. Lanes share one tree, so no term >= 0 ever lowers a sum."""
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            lower_ends = [lane // half * half - 1 if lane & half else lanes + lane for lane in range(lanes)]
            value = combine(self._combiner, value.shuffle(lower_ends, self._identity), value)
        return value
