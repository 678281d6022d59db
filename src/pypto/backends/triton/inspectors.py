"""Settles on the device how far down a nest is independent: one program lists the boxes, and a grid compares them."""

from __future__ import annotations

from pypto.backends.triton.code import TlValue
from pypto.backends.triton.elements import all_of, masked
from pypto.backends.triton.kernels import KernelWriter, LaunchContext, TritonKernel
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import INT64
from pypto.ir.expr import ONE, Expr
from pypto.schedule.nodes import Nest, Touch

MAX_BOXES = 1 << 16  # a nest with more than its log holds runs in order
_FEW_BOXES, _ELEMENTS_PER_BOX = 4096, 256
_SIDE = 32


class Inspection:
    """The two launches that inspect a nest, and their log.

    The log has a row for each field of a box: its memory, whether it is written, the iteration, the two corners. The
    nest's slots in the table hold the depth and the number of boxes.
    """

    def __init__(self, context: LaunchContext, nest: Nest, sizes: set[ex.Var]) -> None:
        self._context, self.nest, self.levels = context, nest, len(nest.loops)
        touches = [node for node in ir.walk([nest.inspector]) if isinstance(node, Touch)]
        self.rank = max((len(touch.shape) for touch in touches), default=0)
        # Boxes that stay apart are limited by the memory that they lie in, and those of a regular nest by its trips.
        spans = (ex.product(x.shape) for x in touches)
        elements = (x // _ELEMENTS_PER_BOX if x.vars <= sizes else ex.as_expr(MAX_BOXES) for x in spans)
        most = ex.minimum(ex.maximum(_FEW_BOXES, *elements), MAX_BOXES)
        count = _count([nest.inspector], sizes)
        self.room = most if count is None else ex.clamp(count, MAX_BOXES)
        self.log = ir.Buffer("boxes", INT64, (self.room * (2 + self.levels + 2 * self.rank),))

    def listing(self, name: str) -> TritonKernel:
        return _Lister(self._context, name).write(self)

    def comparing(self, name: str) -> TritonKernel:
        writer = KernelWriter(self._context, name)
        code = writer.code
        count = code.emit(f"tl.load({writer.slot(self.nest, 1)})", INT64, None, "count")
        room = writer.elements.number(self.room)

        def field(number: TlValue | int, boxes: TlValue) -> TlValue:
            return writer.memory.load(self.log, [room * number, boxes], INT64, boxes < count)

        with code.loop(writer.program * _SIDE, count, writer.programs * _SIDE, "first") as first:
            a = first + code.lanes(0, _SIDE).convert(INT64)
            with code.loop(first, count, _SIDE, "second") as second, code.shaped(_SIDE, _SIDE):
                b = second + code.lanes(1, _SIDE).convert(INT64)
                may_meet = (a < count) & (b < count) & field(0, a).eq(field(0, b)) & (field(1, a) | field(1, b)).ne(0)
                meets, cell = code.cell(may_meet, "meets"), code.cell(count.constant(self.levels).filled(), "level")
                with code.loop(2 + self.levels, 2 + self.levels + self.rank, hint="low") as low:
                    high = low + self.rank
                    meets.set(meets.get() & (field(low, a) <= field(high, b)) & (field(low, b) <= field(high, a)))
                with code.loop(0, self.levels, hint="loop") as loop:
                    differs = meets.get() & field(loop + 2, a).ne(field(loop + 2, b))
                    cell.set(differs.where(cell.get().basic("smaller", loop), cell.get()))
                level = cell.get()
                code.do(f"tl.atomic_min({writer.slot(self.nest)}, tl.min({level}))")
        return writer.finish((self.room + (_SIDE - 1)) // _SIDE)


def _count(block: ir.Block, sizes: set[ex.Var]) -> Expr | None:
    """Returns the most boxes that `block` lists, if the host can tell."""
    total = ex.ZERO
    for node in block:
        inner = _count([each for arm in ir.blocks_of(node) for each in arm], sizes)
        if inner is None or (isinstance(node, ir.Loop) and inner != ex.ZERO and not node.trips.vars <= sizes):
            return None
        total += inner * ex.clamp(node.trips, MAX_BOXES) if isinstance(node, ir.Loop) and inner != ex.ZERO else inner
        total = ex.minimum(total + isinstance(node, Touch), MAX_BOXES)
    return total


class _Lister(KernelWriter):
    def write(self, inspection: Inspection) -> TritonKernel:
        self._inspection, nest = inspection, inspection.nest
        self._count = self.code.cell(self.code.constant(0), "count")
        self.take_registers([nest.inspector])
        self.node(nest.inspector)
        count, room = self._count.get(), self.elements.number(inspection.room)
        for number, value in enumerate((count.constant(inspection.levels), count)):
            self.code.do(f"tl.store({self.slot(nest, number)}, {(count <= room).where(value, count.constant(0))})")
        return self.finish(ONE)

    def node(self, node: ir.Node, first: TlValue | int = 0, step: TlValue | int = 1) -> None:
        if not isinstance(node, Touch):
            super().node(node)
            return
        inspection, count, zero = self._inspection, self._count.get(), self.code.constant(0)
        shape, low, high = ([self.elements.number(x) for x in exprs] for exprs in (node.shape, node.low, node.high))
        # A box whose ends have wrapped may reach anywhere.
        may_wrap = [x.floor < ex.LOWEST or y.ceiling > ex.HIGHEST for x, y in zip(node.low, node.high, strict=True)]
        ends = zip(low, high, may_wrap, strict=True)
        low = [masked(~((a > b) & (b - a >= 0)) if wraps else None, a.basic("larger", zero), 0) for a, b, wraps in ends]
        high = [b.basic("smaller", extent - 1) for b, extent in zip(high, shape, strict=True)]
        iteration = [self.elements.values[loop.var] for loop in inspection.nest.loops]
        padding = [zero] * (inspection.rank - len(shape))
        fields = [zero.constant(node.memory), zero.constant(node.is_write), *iteration, *low, *padding, *high, *padding]
        with self.code.suite(f"if {all_of(a <= b for a, b in zip(low, high, strict=True))}"):
            place = count.derive(f"{self.argument(inspection.log)} + {count}")
            room = self.elements.number(inspection.room)
            for number, value in enumerate(fields):
                self.code.do(f"tl.store({place} + {room * number}, {value}, mask={count < room})")
            self._count.set(count + 1)
