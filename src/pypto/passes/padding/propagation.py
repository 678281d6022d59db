"""Works out the padding of each tile from that of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.expr import Expr, Var, as_expr
from pypto.ir.traverse import operands
from pypto.passes.padding.indexing import exposes, is_looked_up, padding_start
from pypto.passes.padding.locals import Locals
from pypto.passes.padding.markers import SameData
from pypto.passes.padding.masks import MaskWriter, Padding, Paddings
from pypto.passes.padding.windows import Windows, axes_in, base_of, index_in_buffer

# The operations that can accumulate, each with the combiner whose identity leaves its accumulator as it is.
COMBINERS = {"add": "add", "sub": "add", "or": "add", "xor": "add", "max": "max", "min": "min"}
COMBINERS |= {"mul": "mul", "div": "mul", "and": "and"}


class Propagation:
    """Finds each tile's padding, in one walk. The nodes that compute ends and masks go to `writer`."""

    def __init__(self, windows: Windows, locals: Locals, known: dict[Var, Expr], updates: set[ir.Tile]) -> None:
        self.writer, self.windows = MaskWriter(), windows
        self._locals, self._known, self._updates = locals, known, updates
        self._paddings: dict[ir.Tile, Paddings] = {}
        self.data_extents: dict[Var, Expr] = {}

    def value(self, expr: Expr) -> Expr:
        """`expr` without the registers whose contents are known."""
        return expr.substitute(self._known).substitute(self.data_extents)

    def of(self, tile: ir.Tile) -> Paddings:
        return self._paddings.get(tile, {})

    def end(self, tile: ir.Tile, axis: int) -> Expr:
        """How far `tile` holds data along `axis`."""
        valid, padding = self.value(tile.valid[axis]), self.of(tile).get(axis)
        return self.writer.bounded(ex.minimum(valid, padding.end)) if padding else valid

    def declare_data(self, tile: ir.Tile) -> None:
        self._paddings.pop(tile, None)

    def declare_same(self, node: SameData) -> None:
        joined = self._joined([self.of(each) for each in node.sources])
        self._paddings[node.tile] = _linear(joined) if node.adds_zeros else _always_harmful(joined)

    def define(self, tile: ir.Tile) -> None:
        self._paddings[tile] = {
            axis: padding._replace(end=self.writer.bounded(padding.end))
            for axis, padding in sorted(self._found_in(tile).items())
            if padding.holes or not ex.proves_at_most(self.value(tile.valid[axis]), padding.end)
        }

    def _found_in(self, tile: ir.Tile) -> Paddings:
        match tile:
            case ir.Load():
                return self._joined([self._loaded(tile), *(_always_harmful(self.of(x)) for x in tile.lookups)])
            case ir.Remap():
                return self._joined([self._remapped(tile), *(_always_harmful(self.of(x)) for x in tile.lookups)])
            case _ if not any(map(self.of, operands(tile))):
                return {}
            case ir.Cast(source=source) | ir.Bitcast(source=source):
                return self.of(source)
            case ir.Scan(source=source):
                return _always_harmful(self.of(source))
            case ir.Elementwise():
                axes = {axis for operand in tile.operands for axis in self.of(operand)}
                combine = self._chosen if tile.opcode == "where" else self._combined
                return {axis: padding for axis in sorted(axes) if (padding := combine(tile, axis))}
            case ir.Reduce():
                kept = self._across(tile.source, tile.axis, tile)
                return _linear(kept) if tile.combiner == "add" else _always_harmful(kept)
            case ir.Matmul():
                last = len(tile.shape) - 1
                sides = [self._across(tile.a, last, tile), self._across(tile.b, last - 1, tile)]
                return _linear(self._joined(sides))
            case ir.Sort():
                return _always_harmful(self._sorted(tile))
        assert isinstance(tile, ir.Concat)
        axes = {axis for piece in tile.pieces for axis in self.of(piece)}
        return {axis: self._concatenated(tile, axis) for axis in sorted(axes)}

    def _both(self, paddings: Sequence[Padding]) -> Padding:
        """Returns the padding of a result that holds data only where all of its operands do."""
        holes = self.writer.union(each.holes for each in paddings)
        return Padding(ex.minimum(*(each.end for each in paddings)), holes, _common_combiner(paddings))

    def _joined(self, parts: Sequence[Paddings]) -> Paddings:
        axes = sorted({axis for part in parts for axis in part})
        return {axis: self._both([part[axis] for part in parts if axis in part]) for axis in axes}

    def _mask(self, tile: ir.Tile, axis: int) -> ir.Tile:
        return self.writer.mask(tile, {axis: self.of(tile)[axis]} if axis in self.of(tile) else {})

    # Moving elements

    def _remapped(self, remap: ir.Remap) -> Paddings:
        source, paddings = remap.source, dict(self.of(remap.source))
        for axis, at in enumerate(() if remap.zero_outside else remap.index):
            valid = self.value(source.valid[axis])
            if valid != as_expr(source.shape[axis]) and exposes(remap, at, valid, self.value):
                paddings[axis] = self._both([Padding(valid), *filter(None, [paddings.get(axis)])])

        def moved_holes(axis: int) -> ir.Tile | None:
            holes = paddings[axis].holes
            return self.writer.like(remap, dtype=BOOL, source=holes, zero_outside=True) if holes else None

        return self._indexed(remap, remap.index, paddings, moved_holes)

    def _indexed(
        self, tile: ir.Tile, index: ir.Index, source: Paddings, moved_holes: Callable[[int], ir.Tile | None]
    ) -> Paddings:
        """Returns the padding of `source[index]`. A single element of padding, or one gathered, counts as data."""
        parts: list[Paddings] = []
        for number, padding in source.items():
            at = self.value(index[number])
            if is_looked_up(at) or not (axes := axes_in(at, tile.shape)):
                continue
            found, holes = padding_start(at, padding.end, tile.shape), moved_holes(number)
            if not (found and found.is_exact):
                holes = self.writer.union([holes, self.writer.past(tile, at, padding.end)])
            ends = {axis: as_expr(tile.shape[axis]) for axis in axes} | ({found.axis: found.end} if found else {})
            parts.append({axis: Padding(end, holes, padding.harmless_to) for axis, end in ends.items()})
        return self._joined(parts)

    def _concatenated(self, concat: ir.Concat, axis: int) -> Padding:
        paddings = [self.of(piece).get(axis) for piece in concat.pieces]
        given, last = [each for each in paddings if each], paddings[-1]
        combiner, size = _common_combiner(given), concat.shape[axis]
        if last and not any(each.holes for each in given):
            if axis == concat.axis and len(given) == 1:
                return Padding(last.end + (size - concat.pieces[-1].shape[axis]), None, combiner)
            if axis != concat.axis and all(each and each.end == last.end for each in paddings):
                return Padding(last.end, None, combiner)
        masks = tuple(self._mask(piece, axis) for piece in concat.pieces)
        return Padding(as_expr(size), self.writer.like(concat, dtype=BOOL, pieces=masks), combiner)

    def _across(self, source: ir.Tile, axis: int, result: ir.Tile) -> Paddings:
        """Returns the padding on the other axes, after an operation that takes in all of `axis`."""
        writer, others = self.writer, dict(self.of(source))
        left_out = others.pop(axis, None)
        for number, padding in others.items():
            if holes := padding.holes:
                if left_out and left_out.holes:
                    holes = writer.apply("and", holes, writer.apply("not", left_out.holes))
                others[number] = padding._replace(holes=writer.broadcast(writer.any_along(holes, axis), result))
        return others

    def _sorted(self, sort: ir.Sort) -> Paddings:
        """Returns the padding of a sort's result, in which padding comes after all data."""
        last = len(sort.shape) - 1
        paddings = self._across(sort.source, last, sort)
        if padding := self.of(sort.source).get(last):
            paddings[last] = Padding(padding.end)
            if padding.holes:
                mask, index = self._mask(sort.source, last), (*ir.axes(sort.shape)[:-1], ir.lookup(0).expr)
                holes = self.writer.emit(ir.Remap(BOOL, sort.shape, sort.valid, mask, index, (sort,)))
                paddings[last] = Padding(padding.end, holes)
        return paddings

    # Arithmetic

    def accumulates(self, node: ir.Elementwise, axis: int) -> bool:
        """Whether the result is the one operand wherever the other is padding, as in `total + tile`."""
        if node.opcode not in COMBINERS:
            return False
        (a, b), windows = node.operands, self.windows
        if windows.differ(a, b, (axis, axis)):
            is_free = node.opcode in ("add", "or", "xor", "max", "min")
            is_free |= node.opcode == "sub" and not windows.are_shifts(a, b, axis)
            return is_free or node in self._updates
        return (
            node.opcode in ("max", "min") and not windows.share_a_tensor(a, b, axis) and not windows.is_uniform(b, axis)
        )

    def _combined(self, node: ir.Elementwise, axis: int) -> Padding | None:
        paddings = [self.of(each)[axis] for each in node.operands if axis in self.of(each)]
        whole = [each for each in node.operands if axis not in self.of(each)]
        if self.accumulates(node, axis):
            combiner = COMBINERS[node.opcode]
            if whole:
                return paddings[0]._replace(harmless_to=combiner) if self.windows.is_uniform(whole[0], axis) else None
            has_holes = any(each.holes for each in paddings)
            holes = self.writer.apply("and", *(self._mask(x, axis) for x in node.operands)) if has_holes else None
            return Padding(ex.maximum(*(each.end for each in paddings)), holes, combiner)
        joined = self._both(paddings)
        if node.opcode in ("add", "sub"):
            # Zeros leave the other operand's data as it is, but a broadcast is no data of the padding's.
            shifts = [x for x in whole if self.windows.is_uniform(x, axis)]
            is_linear = not shifts or (shifts[0] is node.operands[0] and isinstance(shifts[0], ir.Fill))
        else:
            scales = node.opcode == "mul" or (node.opcode == "div" and node.operands[1] in whole)
            is_linear = node.opcode == "neg" or (scales and len(paddings) == 1)
        return joined if is_linear and joined.harmless_to == "add" else joined._replace(harmless_to=None)

    def _chosen(self, node: ir.Elementwise, axis: int) -> Padding:
        """Returns the padding of a `where`: that of its condition, and that of the values which it chooses."""
        condition, *values = node.operands
        test, *given = (self.of(each).get(axis) for each in node.operands)
        paddings = [each for each in given if each]
        if test:
            paddings.append(test._replace(harmless_to=None))
        joined = self._both(paddings)
        if not joined.holes and (test or all(given)) and all(each.end == joined.end for each in paddings):
            return joined
        masks = (self._mask(each, axis) for each in values)
        holes = self.writer.union([self.writer.apply("where", condition, *masks), test and test.holes])
        return Padding(test.end if test else as_expr(node.shape[axis]), holes, joined.harmless_to)

    # Locals

    def _loaded(self, load: ir.Load) -> Paddings:
        buffer, locals = load.ref.buffer, self._locals
        if not locals.is_followed(load.ref) or not (locals.paddings[buffer] or locals.partial[buffer]):
            return {}
        index = index_in_buffer(load)
        for number in locals.partial[buffer]:  # as after an in-place reshape, which is wholly valid
            if (axes := axes_in(index[number], load.shape)) and all(load.valid[axis].is_const for axis in axes):
                locals.note(buffer, number, False, "add")
        kept = locals.paddings[buffer]
        paddings = {
            number: Padding(self.writer.get(each.end) if each.end else buffer.shape[number], None, each.harmless_to)
            for number, each in kept.items()
        }

        def moved_holes(number: int) -> ir.Tile | None:
            holes = kept[number].holes
            return self.writer.like(load, dtype=BOOL, ref=ir.Ref(holes, BOOL, load.ref.shape)) if holes else None

        return self._indexed(load, index, paddings, moved_holes)

    def write(self, node: ir.Move | ir.Store | ir.Allocate) -> None:
        """Keeps a local's ends and holes in step with a write to it."""
        ref = node.ref if isinstance(node, ir.Store) else node.buffer.ref
        if not self._locals.is_followed(ref):
            return
        if isinstance(node, ir.Move):
            self._move(node)
        elif isinstance(node, ir.Store):
            self._store(node)
        else:
            for each in self._locals.paddings[node.buffer].values():
                self.writer.like(node, buffer=each.holes)

    def _move(self, move: ir.Move) -> None:
        buffer, value = move.buffer, move.value
        for axis, valid in enumerate(value.valid):
            if self.value(valid) != buffer.shape[axis]:
                self._locals.note_partial(buffer, axis)
        for axis, padding in self.of(value).items():
            self._locals.note(buffer, axis, bool(padding.holes), padding.harmless_to)
        for axis, each in self._locals.paddings[buffer].items():
            if each.end:
                self.writer.emit(ir.Set(each.end, ex.maximum(self.end(value, axis), 0)))
            if each.holes:
                self.writer.emit(ir.Move(each.holes, self._mask(value, axis)))

    def _store(self, store: ir.Store) -> None:
        buffer, value = store.ref.buffer, store.value
        if not self.of(value) and not self._locals.paddings[buffer]:
            return
        if store.mode != "set":
            self._accumulate(store)
            return
        stored: dict[int, Paddings] = {}
        for number, at in enumerate(map(self.value, index_in_buffer(store))):
            axes = range(len(value.shape)) if is_looked_up(at) else axes_in(at, value.shape)
            paddings = ((axis, self.of(value)[axis]) for axis in axes if axis in self.of(value))
            stored[number] = {
                x: each for x, each in paddings if not _is_clipped(value, x, each, at, buffer.shape[number])
            }
            for padding in stored[number].values():
                self._locals.note(buffer, number, True, padding.harmless_to)
        for number, each in self._locals.paddings[buffer].items():
            assert each.holes
            ref = ir.Ref(each.holes, BOOL, store.ref.shape)
            self.writer.like(store, ref=ref, value=self.writer.mask(value, stored[number]), promised_parallel=False)

    def _accumulate(self, store: ir.Store) -> None:
        """Clears the holes of a local wherever an accumulating store adds data to it."""
        writer, value = self.writer, store.value
        for each in self._locals.paddings[store.ref.buffer].values():
            assert each.holes
            data = writer.skipping(store, writer.mask(value, self.of(value))) if self.of(value) else store
            ref, cleared = ir.Ref(each.holes, BOOL, store.ref.shape), writer.fill(value, BOOL, False)
            writer.like(data, ref=ref, value=cleared, mode="set", promised_parallel=False)


def _is_clipped(value: ir.Tile, axis: int, padding: Padding, at: Expr, extent: Expr) -> bool:
    """Whether a store of `value` at `at`, in an axis of `extent`, leaves out all of its padding."""
    room = ex.minimum(extent - base_of(at), value.shape[axis])
    return at - base_of(at) == ir.axes(value.shape)[axis] and not padding.holes and ex.proves_at_most(room, padding.end)


def _common_combiner(paddings: Sequence[Padding]) -> str | None:
    return paddings[0].harmless_to if len({each.harmless_to for each in paddings}) == 1 else None


def _always_harmful(paddings: Paddings) -> Paddings:
    """Returns `paddings`, marked as harmless to no combiner."""
    return {axis: padding._replace(harmless_to=None) for axis, padding in paddings.items()}


def _linear(paddings: Paddings) -> Paddings:
    """Returns `paddings` after an operation that keeps zeros, such as a matmul: harmless to a sum at most."""
    return {axis: x if x.harmless_to == "add" else x._replace(harmless_to=None) for axis, x in paddings.items()}
