"""Turns tiles into stages.

A tile without memory of its own is *lazy*: it is evaluated where it is used, which makes a view free. That is sound
until something writes what it reads, so the lazy tiles still needed by then are stored first:

    a = x[0:8] + 1      lazy
    x[0:8] = 0          `a` is stored first, since it is used below
    out[0:8] = a * 2    one stage, which reads the stored `a`
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import Mask, stride_of, unproved, within
from pypto.ir.dtype import FP32, INT32, INT64, DataType
from pypto.ir.expr import ONE, ZERO, Expr, Var, as_exprs
from pypto.ir.extents import Size, is_dynamic
from pypto.ir.location import NOWHERE, Location
from pypto.ir.traverse import operands, use_counts, written_in
from pypto.passes.causes import Intermediate, Need
from pypto.passes.independence import Independence
from pypto.passes.inlining import computes_operand, is_transpose, spreads_columns, stored_tiles
from pypto.schedule import terms
from pypto.schedule.nodes import Axis, Column, Schedule, Stage
from pypto.schedule.overlap import is_in_place
from pypto.schedule.target import Target
from pypto.schedule.terms import Access, ComputedInput, RoutineInput, StridedTile, Term

_FEW_ROWS = 16  # a matmul with no more may be a GEMV, which reads only strided operands


def lower(program: ir.Program, independence: dict[Var, Independence], target: Target) -> Schedule:
    lowering = Lowering(program, target)
    lowered = dataclasses.replace(program, body=lowering.block(program.body))
    return Schedule(lowered, independence, lowering.scopes, lowering.temporaries)


class Lifetimes:
    """Numbers the nodes in program order, and knows the last use of each tile."""

    def __init__(self, body: ir.Block) -> None:
        self.start: dict[ir.Node, int] = {}
        self.end: dict[ir.Node, int] = {}
        self.last_use: dict[ir.Tile, int] = {}
        self._number(body)

    def _number(self, block: ir.Block) -> None:
        for node in block:
            self.start[node] = len(self.start)
            self.last_use.update(dict.fromkeys(operands(node), self.start[node]))
            for inner in ir.blocks_of(node):
                self._number(inner)
            self.end[node] = len(self.start) - 1

    def outlives(self, tile: ir.Tile, writer: ir.Node) -> bool:
        """Whether `tile` may be used after `writer` has written. A branch's writes are each tested later."""
        return self.last_use.get(tile, 0) > (self.start[writer] if isinstance(writer, ir.Loop) else self.end[writer])


class Lowering:
    def __init__(self, program: ir.Program, target: Target) -> None:
        self._aliases, self._target = program.aliases, target
        self._wants_memory, self._lifetimes = stored_tiles(program.body, target), Lifetimes(program.body)
        self._splits = _splits_of_matmuls(program.body) if target.splits_matmul_rows else {}
        self.scopes: dict[ir.State, ir.Loop] = {}
        self.temporaries: dict[ir.Buffer, Intermediate] = {}
        self._homes: dict[ir.Tile, ir.Buffer] = {}
        self._reads: dict[ir.Tile, frozenset[ir.Buffer]] = {}  # the memory that each lazy tile reads
        self._pending: dict[ir.Buffer, set[ir.Tile]] = defaultdict(set)  # those that a write may have to store
        self._axes: dict[tuple[int, Expr], Axis] = {}
        self._terms: dict[tuple[ir.Tile, ir.Index], Term] = {}
        self._known: set[Expr] = set()  # conditions that hold, though no range shows it
        self._loop: ir.Loop | None = None
        self._view: Location | None = None  # the gather or the like through which terms are being made
        self._out: ir.Block = []

    def block(self, block: ir.Block) -> ir.Block:
        outer, self._out, stored = self._out, [], len(self._homes)
        for node in block:
            if isinstance(node, ir.Tile):
                self._define(node)
            else:
                self._protect(node)
                self._statement(node)
        while len(self._homes) > stored:  # on a path round this block, they are still lazy
            self._await(self._homes.popitem()[0])
        result, self._out = self._out, outer
        return result

    def _define(self, tile: ir.Tile) -> None:
        if tile in self._homes:  # a split of a matmul's rows
            return
        if tile in self._wants_memory:
            self._store(tile, self._wants_memory[tile])
            return
        own = {self._aliases.group(tile.ref.buffer)} if isinstance(tile, ir.Load) else set()
        self._reads[tile] = frozenset(own).union(*(self._reads[x] for x in operands(tile) if x not in self._homes))
        self._await(tile)

    def _await(self, tile: ir.Tile) -> None:
        for memory in self._reads.get(tile, ()):
            self._pending[memory].add(tile)

    def _protect(self, writer: ir.Node) -> None:
        """Stores the lazy tiles that read what `writer` overwrites, and that are used after it."""
        lifetimes, written = self._lifetimes, map(self._aliases.group, written_in([writer]))
        readers = {tile for memory in written for tile in self._pending.pop(memory, ()) if tile not in self._homes}
        for tile in sorted(readers, key=lifetimes.start.__getitem__):
            if lifetimes.outlives(tile, writer):
                self._store(tile, Need.OVERWRITTEN, writer.loc)
            elif lifetimes.last_use.get(tile, 0) > lifetimes.start[writer]:
                self._await(tile)

    def _statement(self, node: ir.Node) -> None:
        match node:
            case ir.Store():
                self._write(node)
            case ir.Move(buffer=buffer, value=value):
                if buffer.addressed and not value.is_full:
                    value = ir.Remap(value.dtype, value.shape, buffer.shape, value, ir.axes(value.shape), loc=node.loc)
                self._write(ir.Store(buffer.ref, ir.axes(value.shape), value, loc=node.loc))
            case ir.Check(condition=ir.Tile() as condition):
                self._out.append(dataclasses.replace(node, condition=self._all_true(condition, node.loc)))
            case ir.Loop():
                self._out.append(self._lower_loop(node))
            case ir.If():
                self._out.append(ir.If(node.condition, self.block(node.then), self.block(node.otherwise), loc=node.loc))
            case _:
                self._out.append(node)

    def _all_true(self, condition: ir.Tile, loc: Location) -> Expr:
        """A scalar that is 0 if some valid element of `condition` is false."""
        tile: ir.Tile = ir.Cast(INT32, condition.shape, condition.valid, condition, loc=loc)
        axes = [axis for axis, extent in enumerate(tile.valid) if extent != ONE]
        for axis in reversed(axes or [0]):
            shape, valid = list(tile.shape), list(tile.valid)
            shape[axis], valid[axis] = 1, ONE
            self._store(tile := ir.Reduce(INT32, tuple(shape), tuple(valid), "min", tile, axis, loc=loc), Need.WHOLE)
        least = Var("all_true", 0, INT32.int_range[1])
        self._out.append(ir.ReadScalar(least, self._homes[tile].ref, (ZERO,) * len(tile.shape), loc=loc))
        return least.expr

    def _lower_loop(self, loop: ir.Loop) -> ir.Loop:
        result, outer = dataclasses.replace(loop), self._loop
        self.scopes |= dict.fromkeys(loop.private, result)
        self._loop = result
        result.body, self._loop = self.block(loop.body), outer
        return result

    def _axis(self, place: int, extent: Expr) -> Axis:
        if (place, extent) not in self._axes:
            var = Column.below("column", extent) if place < 0 else Var.below(f"row{place}", extent)
            self._axes[place, extent] = Axis(var, extent)
        return self._axes[place, extent]

    def _domain(self, extents: ir.Index, column: int = -1) -> tuple[tuple[Axis, ...], Axis, ir.Index]:
        """The rows and the column of a loop nest over `extents`, and the position that it is at."""
        self._terms = {}
        rows: list[Axis] = []
        position = []
        for number, extent in enumerate(extents):
            is_column = number == column % len(extents)
            axis = self._axis(-1 if is_column else len(rows), extent)
            position.append(axis.var.expr if extent.high > 1 else ZERO)
            if not is_column and extent != ONE:
                rows.append(axis)
        return tuple(rows), self._axis(-1, extents[column]), tuple(position)

    def _temporary(self, dtype: DataType, shape: ir.Shape, holds: Intermediate) -> ir.Buffer:
        buffer = ir.Buffer("tile", dtype, as_exprs(shape))
        self.temporaries[buffer] = holds
        if self._loop:
            self.scopes[buffer] = self._loop
        return buffer

    def _stage(
        self, loc: Location, buffer: ir.Buffer, extents: ir.Index, value: Callable[[ir.Index], Term], **kind: Any
    ) -> None:
        """Emits a stage that writes `value` to the first `extents` of a temporary."""
        rows, column, at = self._domain(extents)
        self._out.append(Stage(rows, column, Access(buffer.dtype, buffer.ref, at, ()), value(at), loc=loc, **kind))

    def _store(self, tile: ir.Tile, need: Need, cause: Location = NOWHERE) -> None:
        held = self._splits.get(tile, tile)
        # A window takes one column of many rows at a time. A gap keeps those from falling in the same set of the cache.
        gap = 64 // tile.dtype.bytes if need is Need.MARGINS and tile.shape[-1] * tile.dtype.bytes % 512 == 0 else 0
        buffer = self._temporary(tile.dtype, (*held.shape[:-1], held.shape[-1] + gap), Intermediate(tile, need, cause))
        match tile:
            case ir.Remap() if need is Need.MARGINS:
                self._pad(tile, buffer)
            case ir.Concat():
                self._concat(tile, buffer)
            case ir.Reduce():
                self._reduce(tile, buffer)
            case ir.Scan(source=source, combiner=combiner):
                self._stage(
                    tile.loc, buffer, tile.valid, lambda at: self._term(source, at), kind="scan", combiner=combiner
                )
            case ir.Sort():
                self._sort(tile, buffer)
            case ir.Matmul(a=a, b=b):
                pair = (
                    self._gathered(a) or self._operand(a, (-1,)),
                    self._operand(b, (-1, -2), computes_operand(tile, self._target)),
                )
                sizes = tile.dtype, pair, tile.shape, tile.valid
                self._stage(
                    tile.loc, buffer, held.valid, lambda at: terms.MatmulResult(*sizes, at, a.valid[-1], a.shape[-1])
                )
            case _ if is_transpose(tile, self._target):
                single = (self._operand(tile, (-2,)),)
                self._stage(
                    tile.loc,
                    buffer,
                    tile.valid,
                    lambda at: terms.TransposeResult(tile.dtype, single, tile.shape, tile.valid, at),
                )
            case _:
                self._stage(tile.loc, buffer, tile.valid, lambda at: self._term(tile, at))
        self._homes[held] = buffer

    def _part(self, tile: ir.Tile, buffer: ir.Buffer, corner: Sequence[Size], part: ir.Tile) -> None:
        """Emits the stage that writes a part of `tile`."""
        rows, column, at = self._domain(part.valid)
        target = Access(tile.dtype, buffer.ref, tuple(map(Expr.__add__, at, corner)), ())
        self._out.append(Stage(rows, column, target, self._term(part, at), loc=tile.loc))

    def _concat(self, tile: ir.Concat, buffer: ir.Buffer) -> None:
        corner: list[Size] = [0] * len(tile.shape)
        for piece in tile.pieces:
            self._part(tile, buffer, corner, piece)
            corner[tile.axis] += piece.shape[tile.axis]

    def _pad(self, tile: ir.Remap, buffer: ir.Buffer) -> None:
        """Writes the zeros, and then the source in its own shape, so that it joins the group that computes it."""
        assert tile.margins
        for axis, (before, inner) in enumerate(zip(tile.margins, tile.source.shape, strict=True)):
            for start, size in (0, before), (inner + before, tile.shape[axis] - inner - before):
                shape = (*tile.source.shape[:axis], size, *tile.shape[axis + 1 :])
                corner = [*tile.margins[:axis], start, *[0] * (len(shape) - axis - 1)]
                if size != 0:
                    self._part(tile, buffer, corner, ir.Fill(tile.dtype, shape, as_exprs(shape), 0))
        self._part(tile, buffer, tile.margins, tile.source)

    def _reduce(self, tile: ir.Reduce, buffer: ir.Buffer) -> None:
        source, axis = tile.source, tile.axis
        if all(extent == 1 for extent in source.shape[axis + 1 :]):
            rows, column, at = self._domain(source.valid, axis)
            target = Access(tile.dtype, buffer.ref, (*at[:axis], ZERO, *at[axis + 1 :]), ())
            self._out.append(Stage(rows, column, target, self._term(source, at), "reduce", tile.combiner, loc=tile.loc))
            return
        var = Var.below("step", source.valid[axis])

        def fold(at: ir.Index) -> Term:
            element = self._term(source, (*at[:axis], var.expr, *at[axis + 1 :]))
            return terms.Fold(tile.dtype, element, tile.combiner, var, source.valid[axis])

        self._stage(tile.loc, buffer, tile.valid, fold)

    def _sort(self, tile: ir.Sort, buffer: ir.Buffer) -> None:
        source = tile.source
        keys = self._temporary(
            INT64 if source.dtype.bytes == 8 else INT32, source.shape, Intermediate(tile, Need.SORT_KEYS)
        )
        self._stage(tile.loc, keys, source.valid, lambda at: terms.sort_key(self._term(source, at), tile.descending))
        rows, column, at = self._domain(source.valid)
        target, row = Access(INT32, buffer.ref, (*at[:-1], ZERO), ()), Access(keys.dtype, keys.ref, at, ())
        self._out.append(Stage(rows, column, target, row, "sort", count=tile.shape[-1], loc=tile.loc))

    def _whole_term(self, tile: ir.Tile) -> tuple[Term, dict[Var, Expr]]:
        """Returns the term for any element of `tile`, and the variables of its position, with their extents."""
        self._terms = {}
        ranges = {Var.below("at", extent): extent for extent in tile.valid}
        at = tuple(var.expr if size > 1 else ZERO for var, size in zip(ranges, tile.shape, strict=True))
        self._known.update(extent - 1 - var.expr for var, extent in ranges.items())  # even if its range is too wide
        return self._term(tile, at), ranges

    def _gathered(self, tile: ir.Tile) -> terms.GatheredInput | None:
        """Returns a matmul's left operand by tables of offsets, if it has no strides and would else be copied."""
        if self._target.masks_operands or tile.dtype is not FP32 or tile.shape[-2] <= _FEW_ROWS:
            return None
        term, ranges = self._whole_term(tile)
        *batch, row, step = ranges
        if not isinstance(term, Access) or term.mask or terms.strided_tile(term, ranges, tile.shape):
            return None
        parts = [term.address.split(frozenset({var}))[0] for var in (row, step)]
        rest = term.address - parts[0] - parts[1]
        strides = [stride_of(rest, var, frozenset(ranges)) for var in batch]
        is_apart = all(part.vars & ranges.keys() <= {var} for part, var in zip(parts, (row, step), strict=True))
        if not is_apart or None in strides or any(isinstance(var, terms.Indirect) for var in term.vars):
            return None
        tables = []
        for part, var, size in zip(parts, (row, step), tile.shape[-2:], strict=True):
            table = self._temporary(INT64, (size,), Intermediate(tile, Need.OFFSETS))
            rows, column, at = self._domain((ranges[var],))
            offset = terms.IndexValue(INT64, part.substitute({var: at[0]}) * tile.dtype.bytes)
            self._out.append(Stage(rows, column, Access(INT64, table.ref, at, ()), offset, loc=tile.loc))
            tables.append(Access(INT64, table.ref, (var.expr,), ()))
        start = rest.substitute(dict.fromkeys(batch, ZERO))
        window = StridedTile(term, start, (*filter(None, strides), ZERO, ONE), ranges)
        return terms.GatheredInput(window, -1, ONE, None, (tables[0], tables[1]))

    def _operand(
        self, tile: ir.Tile, unit_axes: tuple[int, ...], may_compute: bool = False
    ) -> RoutineInput | ComputedInput:
        """Returns `tile` as a routine's operand, with unit stride on one of `unit_axes`. It is copied if need be."""
        term, ranges = self._whole_term(tile)
        window = terms.strided_tile(term, ranges, tile.shape)
        unit = next((x for x in unit_axes if window and window.strides[x] == ONE), None)
        if (may_compute or self._target.masks_operands) and unit is None:
            *_, k, n = ranges
            return ComputedInput(term, ranges, -2 if terms.spread(term, k) < terms.spread(term, n) else -1)
        if window is None or unit is None:
            copy = self._copy(tile, tile.valid, unit_axes[0], ranges, Need.LAYOUT)
            return RoutineInput(copy, unit_axes[0], ONE, None)
        fits = terms.holds_throughout(window.access.mask, ranges)
        if fits == ONE or self._target.masks_operands:
            return RoutineInput(window, unit, ONE, None)
        needed = (ex.select(fits, ZERO, tile.valid[0]), *tile.valid[1:])
        return RoutineInput(window, unit, fits, self._copy(tile, needed, unit, ranges, Need.PADDED))

    def _copy(
        self, tile: ir.Tile, extents: ir.Index, unit_axis: int, ranges: dict[Var, Expr], need: Need
    ) -> StridedTile:
        def laid_out(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return values if unit_axis == -1 else ir.swapped(values)

        buffer = self._temporary(tile.dtype, laid_out(tile.shape), Intermediate(tile, need))
        self._stage(tile.loc, buffer, laid_out(extents), lambda at: self._term(tile, laid_out(at)))
        access = Access(tile.dtype, buffer.ref, laid_out(tuple(var.expr for var in ranges)), ())
        strides = tuple(stride_of(access.address, var, frozenset(ranges)) or ZERO for var in ranges)
        return StridedTile(access, ZERO, strides, ranges)

    def _write(self, store: ir.Store) -> None:
        stage = self._writing_stage(store)
        group = self._aliases.group(stage.target.buffer)
        if any(
            self._aliases.group(x.buffer) is group and not is_in_place(stage, x, self._aliases) for x in stage.reads
        ):
            for tile in (store.value, *store.lookups):
                if tile not in self._homes:
                    self._store(tile, Need.OVERLAPPING, store.loc)
            stage = self._writing_stage(store)
        self._out.append(stage)

    def _writing_stage(self, store: ir.Store) -> Stage:
        rows, column, at = self._domain(store.value.valid)
        ref, index = store.ref, self._index(store.index, store.value.shape, store.lookups, at)
        target = Access(ref.dtype, ref, index, unproved(ref.bounds(index, writing=True)))
        combiner = None if store.mode == "set" else store.mode
        return Stage(rows, column, target, self._term(store.value, at), "map", combiner, loc=store.loc)

    def _index(self, index: ir.Index, shape: ir.Shape, lookups: tuple[ir.Tile, ...], at: ir.Index) -> ir.Index:
        values = ir.bind_axes(shape, at)
        for number, tile in enumerate(lookups):
            values[ir.lookup(number)] = terms.Indirect(self._term(tile, at)).expr
        return tuple(each.substitute(values) for each in index)

    def _term(self, tile: ir.Tile, at: ir.Index) -> Term:
        """Returns the term for the element at `at`. Outside the valid corner it is garbage, but safe to evaluate."""
        if (tile, at) not in self._terms:
            self._terms[tile, at] = self._element(tile, at)
        return self._terms[tile, at]

    def _mask(self, conditions: list[Expr]) -> Mask:
        return unproved(each for each in conditions if each not in self._known)

    def _piece(self, tile: ir.Concat, at: ir.Index, number: int) -> Term:
        """Returns the term for a concat's element. `at` counts from the start of piece `number`."""
        piece = tile.pieces[number]
        if number == len(tile.pieces) - 1:
            return self._term(piece, at)
        rest = tuple(x - piece.shape[axis] if axis == tile.axis else x for axis, x in enumerate(at))
        return terms.chosen(
            -1 - rest[tile.axis], lambda: self._term(piece, at), lambda: self._piece(tile, rest, number + 1)
        )

    def _element(self, tile: ir.Tile, at: ir.Index) -> Term:
        if home := self._homes.get(tile):
            return Access(tile.dtype, home.ref, at, self._mask(within(at, tile.valid)), loc=self._view or NOWHERE)
        match tile:
            case ir.Fill():
                return terms.Constant(tile.dtype, tile.value)
            case ir.Position():
                return terms.IndexValue(tile.dtype, self._index((tile.value,), tile.shape, (), at)[0])
            case ir.Load():
                ref, index = tile.ref, self._index(tile.index, tile.shape, tile.lookups, at)
                # One load of a whole tensor serves every line that names it.
                loc = self._view or (NOWHERE if tile.index == ir.axes(tile.shape) else tile.loc)
                return Access(tile.dtype, ref, index, self._mask(ref.bounds(index, writing=False)), loc=loc)
            case ir.Remap():
                index = self._index(tile.index, tile.shape, tile.lookups, at)
                bounds = within(index, tile.source.valid)
                if is_dynamic(tile.shape) and tile.is_inside and not self._mask(within(at, tile.valid)):
                    self._known.update(bounds)
                outer, self._view = self._view, tile.loc if spreads_columns(tile) else self._view
                source, self._view = self._term(tile.source, index), outer
                return terms.masked(source, self._mask(bounds))
            case ir.Elementwise():
                arguments = tuple(self._term(x, at) for x in tile.operands)
                return terms.Apply(tile.dtype, tile.opcode, arguments, loc=tile.loc)
            case ir.Cast():
                source = self._term(tile.source, at)
                return terms.Convert(tile.dtype, source, tile.rounding, tile.saturate, loc=tile.loc)
            case ir.Concat():
                return self._piece(tile, at, 0)
            case ir.Bitcast():
                source = self._term(tile.source, at)
                return source if source.dtype is tile.dtype else terms.Reinterpret(tile.dtype, source)
        raise AssertionError(f"{type(tile).__name__} always has memory")


def _splits_of_matmuls(body: ir.Block) -> dict[ir.Tile, ir.Tile]:
    """Returns the matmuls whose one reader splits their rows. Each is stored in that shape, to head the same group."""
    uses, views = use_counts(body), (x for x in ir.walk(body) if isinstance(x, ir.Remap))
    return {x.source: x for x in views if isinstance(x.source, ir.Matmul) and uses[x.source] == 1 and x.splits_rows}
