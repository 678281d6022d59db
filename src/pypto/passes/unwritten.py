"""Zeroes each result that a program may read before writing it, or leave partly unwritten.

A result is allocated uninitialised. The boxes that are sure to be written are followed through the program: a store
gives one, a loop stretches it along the axis on which it advances, and neighbours join. For example

    for i in range(div(n + 63, 64)):
        store &out, [@0 + 64*i, @1], valid [min(n - 64*i, 64), 8]

writes rows `64*i` up to `min(64*i + 64, n)`, so the loop writes rows 0 up to `n`, and nothing is added. If the proof
depends on sizes, as with `div(n, 64)` trips, each call tests them. Otherwise each call zeroes the result first.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.aliasing import Sharing
from pypto.ir.expr import ONE, ZERO, Expr, Op, Var, proves_at_most
from pypto.ir.location import NOWHERE
from pypto.ir.signature import Signature
from pypto.ir.traverse import buffer_read, buffer_written, variables_of
from pypto.passes.copies import flat
from pypto.passes.independence import Footprint
from pypto.passes.simplify import simplify

_CHUNK = 4096
_MAX_BOXES, _MAX_ENDS = 16, 8  # that are followed; forgetting a box is safe


def zero_unwritten(program: ir.Program, count: int) -> ir.Program:
    """`program`, with the zeroing that its last `count` parameters need."""
    first = len(program.parameters) - count
    results, sizes = program.parameters[first:], set(Signature(program).variables)
    if all(_is_filled(program.body, result, sizes) == ONE for result in results):
        return program
    # This shows the valid extents that loops carry in registers. It must hold however the arguments overlap.
    pattern = tuple(Sharing(number if number >= first else 0, number) for number in range(first + count))
    simple, start = simplify(dataclasses.replace(program, pattern=pattern)).body, ir.Block()
    for result in results:
        if (is_filled := _is_filled(simple, result, sizes)) != ONE:
            loop = _zeroing(result, program.body)
            start.append(loop if is_filled == ZERO else ir.If(1 - is_filled, [loop], [], loc=loop.loc))
    return dataclasses.replace(program, body=start + program.body)


def _zeroing(result: ir.Buffer, body: ir.Block) -> ir.Loop:
    loc = next((node.loc for node in ir.walk(body) if buffer_written(node) is result), NOWHERE)
    ref, shape = flat(result.ref), (_CHUNK,)
    var = Var.below("zeroed", trips := (ref.shape[0] + _CHUNK - 1) // _CHUNK)
    zeros = ir.Fill(result.dtype, shape, ex.as_exprs(shape), 0, undefined=True, loc=loc)
    store = ir.Store(ref, (var.expr * _CHUNK + ir.axes(shape)[0],), zeros, loc=loc)
    return ir.Loop(var, trips, [zeros, store], loc=loc)


class Interval(NamedTuple):
    """An interval from `start` up to the least of `ends`, and to the end of the axis if there is none."""

    start: Expr
    ends: frozenset[Expr]

    def reaches(self, at: Expr) -> bool:
        return all(proves_at_most(at, end) for end in self.ends)


class WrittenBox(NamedTuple):
    """Elements that have been written, provided that no condition is 0."""

    ref: ir.Ref
    spans: tuple[Interval, ...]
    conditions: frozenset[Expr] = frozenset()

    def with_span(self, axis: int, span: Interval) -> WrittenBox:
        return self._replace(spans=(*self.spans[:axis], span, *self.spans[axis + 1 :]))

    @property
    def vars(self) -> frozenset[Var]:
        exprs = [*self.conditions, *(each for span in self.spans for each in (span.start, *span.ends))]
        return frozenset[Var]().union(*(each.vars for each in exprs))

    @property
    def covers_buffer(self) -> Expr:
        """An expression that is 1 if the box is all of the buffer, and else 0."""
        buffer, tests = self.ref.buffer, list(self.conditions)
        if self.ref.dtype.bits != buffer.dtype.bits:
            return ZERO
        if self.ref != flat(buffer.ref):
            tests.append(ex.at_most(ex.product(buffer.shape), ex.product(self.ref.shape)))
        for span, extent in zip(self.spans, self.ref.shape, strict=True):
            tests += [ex.at_most(span.start, ZERO), *(ex.at_most(extent, end) for end in span.ends)]
        return ex.minimum(ONE, *tests)

    def covers(self, other: WrittenBox) -> bool:
        if self.covers_buffer == ONE:
            return True
        return (self.ref == other.ref and self.conditions <= other.conditions) and all(
            (mine.start == ZERO or proves_at_most(mine.start, theirs.start))
            and all(any(proves_at_most(each, end) for each in theirs.ends) for end in mine.ends)
            for mine, theirs in zip(self.spans, other.spans, strict=True)
        )


class _ReadTooSoon(Exception):
    """The program may read an element of the result that it has not written."""


def _is_filled(body: ir.Block, result: ir.Buffer, sizes: set[Var]) -> Expr:
    """An expression over `sizes` that is 1 only if nothing of the result's first contents is read or left."""
    try:
        boxes = _written(body, result, [])
    except _ReadTooSoon:
        return ZERO
    is_empty = ONE if ZERO in result.shape else ZERO
    return ex.maximum(is_empty, *(box.covers_buffer for box in boxes if box.vars <= sizes))


def _written(block: ir.Block, result: ir.Buffer, before: list[WrittenBox]) -> list[WrittenBox]:
    """The boxes that `block` writes. Those of `before` have been written when it starts."""
    boxes: list[WrittenBox] = []
    for node in block:
        adds = isinstance(node, ir.Store) and node.mode != "set" and node.ref.buffer is result
        if (adds or buffer_read(node) is result) and not any(x.covers(_read(node, result)) for x in before + boxes):
            raise _ReadTooSoon
        for box in _written_by(node, result, before + boxes):
            boxes = _joined(boxes, box)[-_MAX_BOXES:]
    return boxes


def _written_by(node: ir.Node, result: ir.Buffer, before: list[WrittenBox]) -> Iterator[WrittenBox]:
    match node:
        case ir.Store(mode="set", lookups=()) if node.ref.buffer is result:
            yield from _stored(node)
        case ir.Copy() if node.target is result:
            yield _when(_all_of(result), ex.at_most(result.bytes, node.source.bytes))
        case ir.If():
            then, otherwise = (_written(arm, result, before) for arm in ir.blocks_of(node))
            for boxes, others, test in ((then, otherwise, ex.truth), (otherwise, then, ex.is_zero)):
                yield from (x if any(y.covers(x) for y in others) else _when(x, test(node.condition)) for x in boxes)
        case ir.Loop() if (boxes := _written(node.body, result, before)) and not node.until:
            inner = variables_of([node])
            yield from (x for box in boxes for x in _repeated(box, node, inner) if inner.isdisjoint(x.vars))


def _all_of(buffer: ir.Buffer) -> WrittenBox:
    return WrittenBox(buffer.ref, (Interval(ZERO, frozenset()),) * len(buffer.shape))


def _when(box: WrittenBox, *conditions: Expr) -> WrittenBox:
    return box._replace(conditions=box.conditions.union(conditions) - {ONE})


def _read(node: ir.Node, result: ir.Buffer) -> WrittenBox:
    """A box around all that `node` reads."""
    tile = node.value if isinstance(node, ir.Store) else node
    if not isinstance(node, ir.Load | ir.Store) or not isinstance(tile, ir.Tile) or node.ref != result.ref:
        return _all_of(result)
    lows, highs = Footprint(node.ref, node.index, ir.bind_axes(tile.shape, tile.valid), False).box()
    ends = (frozenset(_least_of(high + 1, is_exact=True) or [high + 1]) for high in highs)
    return WrittenBox(node.ref, tuple(map(Interval, map(_linear, lows), ends)))


def _stored(store: ir.Store) -> Iterator[WrittenBox]:
    """The store's box, if each axis of the tile runs along an axis of its own."""
    tile, spans = store.value, []
    unused = {
        at: valid for at, valid, size in zip(ir.axes(tile.shape), tile.valid, tile.shape, strict=True) if size > 1
    }
    for at, extent in zip(store.index, store.ref.shape, strict=True):
        along, start = at.split(frozenset(ir.bind_axes(tile.shape, tile.valid)))
        if along != ZERO and along not in unused:
            return
        spans.append(_span(start, start + unused.pop(along, ONE), extent))
    # Where the tile has one row, that may not be valid.
    others = [*unused.values(), *(valid for valid, size in zip(tile.valid, tile.shape, strict=True) if size == 1)]
    yield _when(WrittenBox(store.ref, tuple(spans)), *(ex.at_most(ONE, valid) for valid in others))


def _span(start: Expr, end: Expr, extent: Expr) -> Interval:
    ends = frozenset(_least_of(end)) or frozenset({end})
    return Interval(_linear(start), frozenset(each for each in ends if not proves_at_most(extent, each)))


def _least_of(value: Expr, is_exact: bool = False) -> list[Expr]:
    """Returns expressions whose least is `value`, or less unless `is_exact`. Empty if there would be too many."""
    for atom, weight in value.terms:
        if isinstance(atom, Op) and atom.kind in ("min", "max"):
            is_least = (atom.kind == "min") == (weight > 0)
            if is_least or not is_exact:  # a `max` lists its constant last
                rest, args = value - atom.expr * weight, atom.args if is_least else atom.args[:1]
                parts = [_least_of(rest + arg * weight, is_exact) for arg in args]
                return [x for part in parts for x in part] if all(parts) and sum(map(len, parts)) <= _MAX_ENDS else []
    return [_linear(value)]


def _linear(value: Expr) -> Expr:
    """`value`, with each `a % b` as `a - a // b * b`, so that the parts of a `loop_unroll` are seen to meet."""
    for atom, weight in value.terms:
        match atom:
            case Op("mod", (a, b)) if b.low > 0:
                return _linear(value + (a - a // b * b - atom.expr) * weight)
    return value


def _repeated(box: WrittenBox, loop: ir.Loop, inner: set[Var]) -> Iterator[WrittenBox]:
    """Yields what the loop writes if each iteration writes `box`. The caller drops any that mention `inner`."""
    var = loop.var
    for axis, span in enumerate(box.spans):
        start = span.start.substitute({var: ZERO})
        step, moving = span.start.substitute({var: ONE}) - start, frozenset(x for x in span.ends if var in x.vars)
        is_steady = inner.isdisjoint(step.vars) and span.start == start + step * var.expr
        if is_steady and step != ZERO and ex.proves_nonneg(step) and Interval(start, moving).reaches(span.start + step):
            whole = _span(start, start + step * loop.trips, box.ref.shape[axis])
            yield box.with_span(axis, Interval(start, whole.ends | span.ends - moving))
            return
    for count in (ZERO, loop.trips - 1):  # as under `is_loop_begin` or `is_loop_end`
        conditions = (each.substitute({var: count}) for each in box.conditions)
        yield _when(box._replace(conditions=frozenset()), ex.at_most(ONE, loop.trips), *conditions)


def _joined(boxes: list[WrittenBox], new: WrittenBox) -> list[WrittenBox]:
    if ZERO in new.conditions or any(box.covers(new) for box in boxes):
        return boxes
    for box in boxes:
        if union := _union(box, new) or _union(new, box):
            return _joined([each for each in boxes if each is not box], union)
    return [*boxes, new]


def _union(first: WrittenBox, second: WrittenBox) -> WrittenBox | None:
    """Returns two boxes as one, if they differ on one axis, where the second continues the first."""
    if (first.ref, first.conditions) == (second.ref, second.conditions):
        match [(axis, a, b) for axis, (a, b) in enumerate(zip(first.spans, second.spans, strict=True)) if a != b]:
            case [(axis, a, b)] if proves_at_most(a.start, b.start):
                if Interval(a.start, a.ends - b.ends).reaches(b.start):
                    return first.with_span(axis, Interval(a.start, b.ends))
    return None
