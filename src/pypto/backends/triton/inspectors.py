"""Settles on the device how far down a nest is independent: one program lists the boxes, and a grid compares them."""

from __future__ import annotations

from pypto.backends.triton.code import TlValue
from pypto.backends.triton.elements import all_of
from pypto.backends.triton.kernels import DeviceScratch, KernelWriter, TritonKernel
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import as_expr
from pypto.passes.schedule import Nest, Touch

MAX_BOXES = 1 << 16  # a nest with more runs in order
_SIDE = 64


class Inspection:
    """The log has a row for each field of a box: its memory, whether it is written, the iteration, the two corners.

    The nest's slots in the table hold the depth and the number of boxes.
    """

    def __init__(self, layout: DeviceScratch, nest: Nest) -> None:
        self.layout, self.nest, self.levels = layout, nest, len(nest.loops)
        self.rank = max((len(x.shape) for x in ir.walk([nest.inspector]) if isinstance(x, Touch)), default=0)
        self.log = ir.Buffer("boxes", INT64, (as_expr((2 + self.levels + 2 * self.rank) * MAX_BOXES),))

    def listing(self, name: str) -> TritonKernel:
        return _Lister(self.layout, name).write(self)

    def comparing(self, name: str) -> TritonKernel:
        writer = KernelWriter(self.layout, name)
        code = writer.code
        count = code.emit(f"tl.load({writer.slot(self.nest, 1)})", INT64, False, "count")

        def boxes(start: TlValue, axis: int) -> tuple[TlValue, list[TlValue]]:
            numbers = start + code.lanes(axis, _SIDE)
            fields = range(2 + self.levels + 2 * self.rank)
            return numbers < count, [
                writer.memory.load(self.log, numbers + n * MAX_BOXES, INT64, numbers < count) for n in fields
            ]

        with code.loop(writer.program * _SIDE, count, writer.programs * _SIDE, "first") as first:
            has_a, a = boxes(first, 0)
            with code.loop(first, count, _SIDE, "second") as second, code.shaped(_SIDE, _SIDE):
                has_b, b = boxes(second, 1)
                lows = range(2 + self.levels, 2 + self.levels + self.rank)
                overlaps = (test for n in lows for test in (a[n] <= b[n + self.rank], b[n] <= a[n + self.rank]))
                meets = all_of([has_a, has_b, a[0].eq(b[0]), (a[1] | b[1]).ne(0), *overlaps])
                level = count.constant(self.levels)
                for number in reversed(range(self.levels)):
                    level = (a[2 + number].ne(b[2 + number]) & (meets or has_a)).where(count.constant(number), level)
                code.do(f"tl.atomic_min({writer.slot(self.nest)}, tl.min({level}))")
        return writer.finish(most_programs=MAX_BOXES // _SIDE)


class _Lister(KernelWriter):
    def write(self, inspection: Inspection) -> TritonKernel:
        self._inspection, nest = inspection, inspection.nest
        self._count = self.code.cell(self.code.constant(0), "count")
        self.take_registers([nest.inspector])
        self.node(nest.inspector)
        count = self._count.get()
        for number, value in enumerate((count.constant(inspection.levels), count)):
            self.code.do(f"tl.store({self.slot(nest, number)}, {(count <= MAX_BOXES).where(value, count.constant(0))})")
        return self.finish(most_programs=1)

    def node(self, node: ir.Node, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        if not isinstance(node, Touch):
            super().node(node)
            return
        inspection, count, zero = self._inspection, self._count.get(), self.code.constant(0)
        shape, low, high = ([self.elements.number(x) for x in exprs] for exprs in (node.shape, node.low, node.high))
        # A box whose ends have wrapped may reach anywhere.
        low = [((a > b) & (b - a >= 0)).where(zero, a.basic("larger", zero)) for a, b in zip(low, high, strict=True)]
        high = [b.basic("smaller", extent - 1) for b, extent in zip(high, shape, strict=True)]
        iteration = [self.elements.values[loop.var] for loop in inspection.nest.loops]
        padding = [zero] * (inspection.rank - len(shape))
        fields = [zero.constant(node.memory), zero.constant(node.is_write), *iteration, *low, *padding, *high, *padding]
        with self.code.suite(f"if {all_of(a <= b for a, b in zip(low, high, strict=True))}"):
            place = count.derive(f"{self.argument(inspection.log)}.to(tl.pointer_type(tl.int64)) + {count}")
            for number, value in enumerate(fields):
                self.code.do(f"tl.store({place} + {number * MAX_BOXES}, {value}, mask={count < MAX_BOXES})")
            self._count.set(count + 1)
