"""Computes a block of a matmul's right operand, for the library to pack or to multiply.

`compute_b(record, outer, inner, top, bottom, left, right, block, pitch)` fills rows of the block. Its columns run along
the axis on which the operand's memory lies. A row has room for whole vectors.
"""

from __future__ import annotations

from pypto.backends.cpu.codegen.groups import Outlined
from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.matmul.operands import OperandFunction, in_order
from pypto.backends.cpu.matmul.panels import Panels
from pypto.backends.cpu.matmul.specialisation import Specialiser, Unrolling, divisors, unrolling_for
from pypto.schedule import terms

_MIN_SEGMENT = 4


def outline(module: Module, operand: terms.ComputedInput, panels: Panels) -> Outlined:
    writer = _BlockWriter(module, operand, panels)
    writer.write()
    return Outlined(module.add(writer.f), writer.b.frame)


class _BlockWriter:
    def __init__(self, module: Module, operand: terms.ComputedInput, panels: Panels) -> None:
        self.f, self._dtype, self._panels = NativeFunction(module), panels.for_computed_b.scheme.source, panels
        self.b = b = OperandFunction(self.f, operand, self._dtype, panels.scheme.lanes)
        self._top, self._bottom, self._left, self._right = self.f.integers(4)
        self._block, self._pitch = self.f.pointer(), self.f.integer()
        self._down, self._along = (b.n, b.k) if panels.by_columns else (b.k, b.n)

    def write(self) -> None:
        b = self.b
        unroll, steps = unrolling_for(b.term, self._along, b.lanes), divisors(b.term, self._along)
        alignment = tasks.COMPUTED_STEP if self._panels.by_columns else self._panels.width
        conditions = (condition for term in terms.subterms(b.term) for condition in getattr(term, "mask", ()))
        has_edges = any({self._along, self._down} <= condition.vars for condition in conditions)
        can_unroll = (
            alignment % unroll.length == 0
            and not has_edges
            and all(x % b.lanes == 0 or b.lanes % x == 0 for x in steps)
        )
        if can_unroll or not steps or (steps[0] < _MIN_SEGMENT and alignment % unroll.length):
            self._unrolled(unroll if alignment % unroll.length == 0 else Unrolling(b.lanes, 1, b.lanes))
        else:
            self._by_segments(steps[0])

    def _unrolled(self, unroll: Unrolling) -> None:
        f, b, along = self.f, self.b, self._along
        step = b.variable("step", (along.high + 1) // unroll.length - 1)
        whole, rest = b.unrolled_terms(along, step.expr * unroll.length, unroll, {}), b.specialised({})
        # What the next call for these rows will read, or for these columns if the rows are those of K.
        ahead = tasks.STEPS if self._panels.by_columns else self._panels.width
        end = self._right & -unroll.length
        with f.loop(self._top, self._bottom) as b.frame.values[self._down]:
            out = (self._block + (b.frame.values[self._down] - self._top) * self._pitch).at(-self._left, self._dtype)
            b.hoist(whole, {step})
            if along.high + 1 >= unroll.length:
                with f.loop(self._left, end, unroll.length) as first:
                    b.frame.values[step] = first / unroll.length
                    b.prefetch(whole, {step: step.expr + ahead // unroll.length}, level=2)
                    for number, vector in enumerate(in_order(b.vectors(whole), unroll)):
                        out.at(first + number * b.lanes, self._dtype).store(vector)
            with f.loop(end, self._right, b.lanes) as first:
                out.at(first, self._dtype).store(b.partial_vector(rest, along, first, self._right - first))

    def _by_segments(self, length: int) -> None:
        """Emits loops for a convolution's windows: by row of the image, then by tap, then by channel.

        The masks at the image's edges then stay the same through the innermost loop.
        """
        f, b, lanes = self.f, self.b, self.b.lanes
        taps = max([1, *(each for each in divisors(b.term, self._down) if each <= tasks.STEPS // 4)])
        segment, within = b.variable("segment", self._along.high // length), b.variable("within", length - 1)
        channel, tap = b.variable("channel", self._down.high // taps), b.variable("tap", taps - 1)
        b.specialise, fetched = Specialiser(within), b.variable("fetched", length - 1)
        term = b.specialised(
            {self._along: segment.expr * length + within.expr, self._down: channel.expr * taps + tap.expr}
        )
        with f.loop(self._left / length, self._right.ceil_div(length)) as b.frame.values[segment]:
            start = b.frame.values[segment] * length
            end = (self._right - start).min(length)
            with f.loop((self._left - start).max(0), end, lanes) as first, f.loop(0, taps) as b.frame.values[tap]:
                column = start + first - self._left
                rows = ((each - b.frame.values[tap]).ceil_div(taps) for each in (self._top, self._bottom))
                vector = b.partial_lanes(within, first, end - first)
                assert vector.active
                for conditions in (x.mask for x in terms.subterms(term) if isinstance(x, terms.Access | terms.Masked)):
                    vector.holds([each for each in conditions if channel not in each.vars])  # here, and not in the loop
                with f.loop(next(rows), next(rows)) as b.frame.values[channel]:
                    row = b.frame.values[channel] * taps + b.frame.values[tap] - self._top
                    place = (self._block + row * self._pitch).at(column, self._dtype)
                    masked.store_masked(place, vector.value(term), vector.active)
                    b.frame.values[fetched] = first
                    b.prefetch([term], {within: fetched.expr + 2 * self._panels.width}, level=2, along=within)
