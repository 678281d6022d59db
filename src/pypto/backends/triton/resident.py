"""Writes one block of a resident run: each stage is a few Triton statements, and each local a Triton value."""

from __future__ import annotations

import copy
import math
from collections import Counter
from typing import NamedTuple

from pypto.backends.maths import combine
from pypto.backends.triton.blocks import Accumulation, digits, gathered, reduced, sorted_positions
from pypto.backends.triton.code import TlCell, TlValue
from pypto.backends.triton.device import Gpu
from pypto.backends.triton.elements import Binding, Elements, all_of, masked
from pypto.backends.triton.matmul import multiply
from pypto.backends.triton.residency import MAX_ELEMENTS, Dimension, Residency, Role, require
from pypto.backends.triton.tiling import least_depth
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, FP64, INT32
from pypto.ir.expr import ZERO, Expr, Var
from pypto.ir.extents import largest
from pypto.ir.opcodes import identity
from pypto.schedule import terms
from pypto.schedule.nodes import Schedule, Stage
from pypto.schedule.terms import Access, Term

MAX_RECOMPUTED, MAX_RECOMPUTED_DEPTH = 5, 256  # times that a streamed matmul is computed, and its K


class Deferred(NamedTuple):
    """A streamed tile: the stage that computes it, and the locals as they were then."""

    stage: Stage
    locals: dict[ir.Buffer, Local]


Local = TlValue | TlCell | Deferred


class ResidentElements(Elements):
    writer: ResidentWriter
    stage: Stage
    locals: dict[ir.Buffer, Local]

    def is_in_memory(self, term: Term) -> bool:
        return isinstance(term, Access) and term.buffer not in self.writer.residency.held

    def read(self, access: Access, masked_by: object = ()) -> TlValue:
        if self.is_in_memory(access):
            return super().read(access, masked_by)  # type: ignore[arg-type]
        local = self.locals[access.buffer]
        if isinstance(local, Deferred):
            return self._or_zero(self._recomputed(local, access), access.mask)
        return self._or_zero(self._picked(local.get() if isinstance(local, TlCell) else local, access), access.mask)

    def _picked(self, block: TlValue, access: Access) -> TlValue:
        """Returns the elements of a held block that `access` reads: the block, its transpose, or a gather."""
        axes, lanes = self.writer.axes_of(access.buffer), self.writer.shape_of(access.buffer)
        index = {axis: access.index[number] for number, axis in axes.items() if lanes[axis] > 1}
        whole = {axis: self._whole_axis(at) for axis, at in index.items()}
        picks = {axis: self.number(at) for axis, at in index.items() if whole[axis] is None}
        is_transposed = any(wanted == 1 - axis for axis, wanted in whole.items())
        if len(index) == 1 and picks:
            ((axis, pick),) = picks.items()
            is_transposed = bool(pick.shape and pick.shape[axis] == 1 < pick.shape[1 - axis])
        if is_transposed:
            block, picks = block.transposed(), {1 - axis: pick for axis, pick in picks.items()}
        require(not picks or block.dtype is not BOOL)
        require(len(picks) < 2 or all(not x.shape or x.shape[1 - axis] == 1 for axis, x in picks.items()))
        for axis, pick in picks.items():
            block = gathered(block, pick, axis) if block.shape else block
        return block

    def _whole_axis(self, at: Expr) -> int | None:
        binding = self.bindings.get(at.atom) if isinstance(at.atom, Var) else None
        return binding.whole_axis if binding else None

    def _recomputed(self, local: Deferred, access: Access) -> TlValue:
        stage, bindings = local.stage, {}
        for own, at in zip(stage.target.index, access.index, strict=True):
            if isinstance(var := own.atom, Var):
                is_plain = isinstance(at.atom, Var) and at.atom in self.bindings
                binding = self.bindings[at.atom] if is_plain else Binding(self.number(at), self.active(at.vars))  # type: ignore[index]
                inside = [binding.value >= 0, self.below(binding.value, stage.ranges[var])] if access.mask else []
                bindings[var] = binding._replace(active=all_of([binding.active, *inside]))
        key = stage, *((x.value.name, x.active and x.active.name) for x in bindings.values())
        return self.code.once(key, lambda: self.writer.recompute(local, bindings))

    def _fold(self, fold: terms.Fold) -> TlValue:
        """Emits a fold as a reduction down the rows of one block, if the stage leaves that axis free."""
        dimension = self.writer.residency.of(self.stage, fold.var)
        if dimension.role is not Role.WHOLE or self.code.shape[0] > 1 or dimension.lanes * self.code.shape[1] > 1 << 14:
            return super()._fold(fold)
        steps = self.lanes(0, dimension.lanes, fold.extent)._replace(whole_axis=0)
        with self.code.shaped(dimension.lanes, self.code.shape[1]):
            block = self.bound({fold.var: steps}).value(fold.source)
            return reduced(fold.combiner, masked(steps.active, block, identity(fold.combiner, fold.dtype)).filled(), 0)


class ResidentWriter:
    def __init__(self, outer: Elements, residency: Residency, schedule: Schedule, gpu: Gpu, block: TlValue) -> None:
        self._outer, self.residency, self._schedule, self._gpu, self._code = outer, residency, schedule, gpu, outer.code
        pieces = digits(block, [block.constant(cut.pieces) for cut in residency.cuts])
        self._starts = {cut: piece * cut.lanes for cut, piece in zip(residency.cuts, pieces, strict=True)}
        self._locals: dict[ir.Buffer, Local] = {}
        self._recomputed: Counter[Stage] = Counter()
        self.warps = 4
        writes = Counter(stage.target.buffer for stage in residency.stages)
        for buffer in (x for x in writes if x in residency.held and (x not in schedule.temporaries or writes[x] > 1)):
            require(all(each.role is not Role.STREAMED for each in self._dimensions(buffer)))
            zeros = self._code.constant(0, buffer.dtype).broadcast(self.shape_of(buffer))
            self._locals[buffer] = self._code.cell(zeros, buffer.name)

    def _dimensions(self, buffer: ir.Buffer) -> list[Dimension]:
        return [self.residency.of(buffer, axis) for axis in range(len(buffer.shape))]

    def axes_of(self, buffer: ir.Buffer) -> dict[int, int]:
        return self.residency.axes_of(self._dimensions(buffer))

    def shape_of(self, buffer: ir.Buffer) -> tuple[int, int]:
        lanes = {axis: self.residency.of(buffer, number).lanes for number, axis in self.axes_of(buffer).items()}
        return lanes.get(0, 1), lanes.get(1, 1)

    def _elements(self, stage: Stage, locals: dict[ir.Buffer, Local]) -> ResidentElements:
        elements = ResidentElements(self._code, self._outer.memory, self._outer.values)
        elements.writer, elements.stage, elements.locals = self, stage, locals
        return elements

    def stage(self, stage: Stage) -> None:
        buffer = stage.target.buffer
        is_held = buffer in self.residency.held
        if is_held and any(each.role is Role.STREAMED for each in self._dimensions(buffer)):
            self._defer(stage)
            return
        column = self.residency.of(stage, stage.column.var)
        if is_held and isinstance(self._locals.get(buffer), TlCell) and stage.kind == "map":
            bindings, shape = self._over_local(stage), self.shape_of(buffer)
        else:
            bindings, shape = self._over_stage(stage)
        self.warps = max(self.warps, 8 if math.prod(shape) >= self._large_block else 4)
        with self._code.shaped(*shape):
            if column.role is Role.STREAMED and stage.column.var not in bindings:
                self._stream(stage, bindings, column)
            else:
                self._whole(self._elements(stage, self._locals).bound(bindings), stage)

    @property
    def _large_block(self) -> int:
        """The elements of a block that need eight warps. With four, one matmul feeds the next from registers."""
        sizes = {matmul.operands[0].term.dtype.bytes for matmul in self.residency.matmuls}
        return MAX_ELEMENTS if sizes and max(sizes) < 4 else MAX_ELEMENTS // 4

    def _defer(self, stage: Stage) -> None:
        memory = {self._schedule.aliases.group(access.buffer) for access in stage.reads}
        require(stage.kind == "map" and not stage.combiner and memory.isdisjoint(self.residency.written))
        then = copy.copy(self._locals)
        for buffer in dict.fromkeys(access.buffer for access in stage.reads):
            if isinstance(cell := then.get(buffer), TlCell):
                then[buffer] = cell.get()
        self._locals[stage.target.buffer] = Deferred(stage, then)

    def recompute(self, local: Deferred, bindings: dict[Var, Binding]) -> TlValue:
        stage, shape = local.stage, self._code.shape
        if isinstance(head := stage.value, terms.MatmulResult):
            self._recomputed[stage] += 1
            require(self._recomputed[stage] <= MAX_RECOMPUTED and head.max_depth <= MAX_RECOMPUTED_DEPTH)
            row, column = (each.value.shape or (1, 1) for each in self._position(head, bindings)[-2:])
            if row[1] > 1 or column[0] > 1:
                return self.recompute(local, {var: each.transposed() for var, each in bindings.items()}).transposed()
            shape = row[0], column[1]
        with self._code.shaped(*shape):
            return self._value(self._elements(stage, local.locals), stage, bindings)

    def _binding(self, dimension: Dimension, axis: int | None, extent: Expr) -> Binding:
        start = self._starts.get(dimension)
        if axis is None:
            start = start or self._code.constant(0)
            return Binding(start, None if extent.low >= dimension.size else self._outer.below(start, extent))
        binding = self._outer.lanes(axis, dimension.lanes, extent, start if dimension.pieces > 1 else None)
        is_short = extent.high < dimension.size and not binding.active  # so there are whole pieces past its end
        return Binding(binding.value, self._outer.below(binding.value, extent) if is_short else binding.active, axis)

    def _over_stage(self, stage: Stage) -> tuple[dict[Var, Binding], tuple[int, int]]:
        """Returns the lanes of the stage's variables, and its block's shape. A streamed column is left unbound."""
        own = [*stage.rows, stage.column]
        dimensions = [self.residency.of(stage, axis.var) for axis in own]
        axes, bindings, shape = self.residency.axes_of(dimensions), {}, [1, 1]
        require(stage.kind == "map" or (axes.get(len(own) - 1, 1) == 1 and len(axes.keys() - {len(own) - 1}) <= 1))
        for number, ((var, extent), dimension) in enumerate(zip(own, dimensions, strict=True)):
            if number in axes:
                shape[axes[number]] = dimension.lanes
            if dimension.role is Role.STREAMED:
                require(var is stage.column.var)
            else:
                bindings[var] = self._binding(dimension, axes.get(number), extent)
        return bindings, (shape[0], shape[1])

    def _over_local(self, stage: Stage) -> dict[Var, Binding]:
        """The stage's variables in the lanes of the local that it writes, perhaps at an offset."""
        buffer, bindings = stage.target.buffer, dict[Var, Binding]()
        axes, extents = self.axes_of(buffer), dict((*stage.rows, stage.column))
        for number, (at, dimension) in enumerate(zip(stage.target.index, self._dimensions(buffer), strict=True)):
            moving, offset = at.split(frozenset(extents))
            var = moving.atom if moving.terms else Var("place")
            require(isinstance(var, Var) and var not in bindings)
            assert isinstance(var, Var)
            if offset == ZERO and moving.terms:
                bindings[var] = self._binding(dimension, axes.get(number), extents[var])
            elif number in axes:
                lanes, start = self._code.lanes(axes[number], dimension.lanes), self._outer.number(offset)
                value, extent = lanes.to(start.dtype) - start, extents.get(var, ZERO + 1)
                bindings[var] = Binding(value, (value >= 0) & self._outer.below(value, extent))
            else:
                require(not moving.terms)
        return {var: self._binding(Dimension(), None, x) for var, x in extents.items() if x.high <= 1} | bindings

    def _whole(self, elements: ResidentElements, stage: Stage) -> None:
        column, code = elements.bindings[stage.column.var], self._code
        value = self._value(elements, stage, elements.bindings)
        if stage.kind == "sort":
            require(value.dtype is INT32 and stage.target.buffer in self.residency.held)
            positions = sorted_positions(value, column, largest(stage.count))
            require(positions.shape == self.shape_of(stage.target.buffer))
            self._locals[stage.target.buffer] = positions
        elif stage.kind == "reduce":
            (total := Accumulation(code, stage, is_one_block=True)).add(value, column)
            self._write_total(elements, stage, total)
        else:
            self._write(
                elements, stage, Accumulation(code, stage, True).add(value, column) if stage.kind == "scan" else value
            )

    def _stream(self, stage: Stage, rows: dict[Var, Binding], dimension: Dimension) -> None:
        """Emits a stage as a loop along its streamed columns. A wide matmul is refused: a grid suits it better."""
        code, (var, extent) = self._code, stage.column
        require(stage.kind != "sort" and not isinstance(stage.value, terms.MatmulResult))
        total = None if stage.kind == "map" else Accumulation(code, stage, is_one_block=False)
        self._outer.memory.barrier()
        with code.loop(0, self._outer.number(extent), dimension.lanes, "column") as start:
            column = self._outer.lanes(1, dimension.lanes, extent, start)
            elements = self._elements(stage, self._locals).bound(rows | {var: column})
            value = self._value(elements, stage, elements.bindings)
            value = total.add(value, column) if total else value
            if stage.kind != "reduce":
                self._write(elements, stage, value)
        if total and stage.kind == "reduce":
            self._write_total(self._elements(stage, self._locals).bound(rows), stage, total)

    def _write_total(self, elements: ResidentElements, stage: Stage, total: Accumulation) -> None:
        result, row = total.result(), elements.bound({stage.column.var: Binding(self._code.constant(0))})
        with self._code.shaped(self._code.shape[0], 1):
            self._write(row, stage, result)

    def _write(self, elements: ResidentElements, stage: Stage, value: TlValue) -> None:
        target, combiner = stage.target, stage.combiner if stage.kind == "map" else None
        if target.buffer not in self.residency.held:
            elements.write(target, value, combiner)
        elif isinstance(cell := self._locals.get(target.buffer), TlCell):
            value = combine(combiner, cell.get(), value) if combiner else value
            mask = elements.write_mask(target) if target.buffer.addressed else None  # else nothing reads the rest
            cell.set(mask.where(value, cell.get()) if mask else value)
        else:
            rows, columns = shape = self.shape_of(target.buffer)
            is_transposed = shape != self._code.shape
            require(not is_transposed or self._code.shape == (columns, rows))
            self._locals[target.buffer] = value.transposed() if is_transposed else value

    def _position(self, head: terms.MatmulResult, bindings: dict[Var, Binding]) -> list[Binding]:
        first = Binding(self._code.constant(0))
        return [bindings[at.atom] if isinstance(at.atom, Var) else first for at in head.position]

    def _value(self, elements: ResidentElements, stage: Stage, bindings: dict[Var, Binding]) -> TlValue:
        head, (rows, columns) = stage.value, self._code.shape
        if not isinstance(head, terms.MatmulResult):
            return (elements if bindings is elements.bindings else elements.bound(bindings)).value(head)
        position = self._position(head, bindings)
        empty = all_of(x.active for var, x in bindings.items() if var.high == 0)
        if empty:  # an axis of one position may have none, and then nothing may be read
            position[-1] = position[-1]._replace(active=all_of([position[-1].active, empty]))
            position[-2] = position[-2]._replace(active=all_of([position[-2].active, empty]))
        shapes = [each.value.shape or (1, 1) for each in position]
        require(shapes == [*[(1, 1)] * (len(shapes) - 2), (rows, 1), (1, columns)])
        depth = self.residency.of(stage, list(head.operands[0].ranges)[-1])
        stretch = self._stretch(head, depth)
        is_one_block = depth.role is Role.WHOLE and stretch == depth.lanes
        return multiply(elements, head, position, stretch, is_held=is_one_block)

    def _stretch(self, matmul: terms.MatmulResult, depth: Dimension) -> int:
        """Returns the length of K for one `tl.dot`: all of it, if shared memory has room for two such stages."""
        (rows, columns), dtype = self._code.shape, matmul.operands[0].term.dtype
        if min(rows, columns) == 1:
            return max(min(depth.lanes, 8192 // max(rows, columns)), 1)
        if dtype is FP64:
            return 1
        require(min(rows, columns) >= 16)
        room = self._gpu.shared_bytes // self._gpu.shrinkage // (1 + (len(self.residency.matmuls) > 1))
        least = least_depth(dtype)
        is_large = rows * max(columns, depth.lanes) >= MAX_ELEMENTS  # so the operands get few registers
        stretch = least if dtype is FP32 else min(max(depth.lanes, least), 64 if is_large else 256)
        while stretch > least and 2 * (rows + columns) * stretch * dtype.bytes > room:
            stretch //= 2
        stages = 2 if is_large or dtype is FP32 else min(room // ((rows + columns) * stretch * dtype.bytes), 3)
        self._code.stages = stages if self._code.stages is None else min(self._code.stages, stages)
        return stretch
