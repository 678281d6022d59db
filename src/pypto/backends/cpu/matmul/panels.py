"""The inner loops of a matmul: reading B, packing both operands, and multiplying in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from pypto.backends.cpu.llvm import masked
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.values import Cell, Pointer, Value, iota, join
from pypto.backends.cpu.matmul.instructions import Scheme
from pypto.backends.cpu.matmul.prefetch import LINE, STATE_BYTES, Lookahead
from pypto.backends.cpu.runtime import transpose
from pypto.ir.dtype import INT8, INT16, INT32, INT64

UNROLL = 4
FETCHED_BYTES = 512  # how far ahead along its rows B is fetched, when it is read in place


class Part(NamedTuple):
    """A block of B: its start, its stride that is not 1, its extents, and the end of the readable memory."""

    start: Pointer
    stride: Value
    depth: Value
    columns: Value
    end: Value


@dataclass(frozen=True)
class Panels:
    """The packed layouts. A panel of A is a few rows of `steps` words; one of B has `vectors` vectors a step."""

    scheme: Scheme
    by_columns: bool  # B has unit stride along K
    vectors: int
    steps: int
    columns: int  # of a block of B, and of C
    last_vectors: int = 1  # that go together in a last panel that is not full
    gathers_a: bool = False  # the offsets of A's rows and steps come from tables

    @property
    def packs_a(self) -> bool:
        """Whether the micro-kernel needs a copy of A, because its words are not the source's elements."""
        return self.scheme.source is not self.scheme.total

    @property
    def prefetches(self) -> int:
        """Of B, in each turn of the micro-kernel. That keeps up with twelve rows."""
        return max(2, UNROLL * self.step_bytes // LINE // 2)

    @property
    def for_computed_b(self) -> Panels:
        """The panels for a B that the kernel computes, and widens too unless a word holds several elements."""
        scheme = self.scheme
        return replace(self, scheme=replace(scheme, source=scheme.element)) if scheme.group == 1 else self

    @property
    def width(self) -> int:
        return self.vectors * self.scheme.lanes

    @property
    def vector_bytes(self) -> int:
        return self.scheme.lanes * self.scheme.word.bytes

    @property
    def a_pitch(self) -> int:
        """The bytes in a row of A. An extra cache line holds its INT8 bias, and spreads rows over cache sets."""
        return self.steps * self.scheme.word.bytes + LINE

    @property
    def c_pitch(self) -> int:
        return self.columns * self.scheme.word.bytes + LINE

    @property
    def step_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    def b_pitch(self, depth: Value) -> Value:
        """The bytes in a panel of B, which is padded to whole squares."""
        return depth.ceil_div(self.square_depth) * (self.square_depth // self.scheme.group * self.step_bytes)

    @property
    def square_depth(self) -> int:
        """Elements along K in a square that is transposed."""
        return self.vector_bytes // self.scheme.source.bytes

    def pack_a(self, module: Module) -> str:
        """Emits `(source, stride, rows, depth, panel)`, which packs A. Rows are zero-padded to whole squares."""
        f, scheme = NativeFunction(module), self.scheme
        source, (stride, rows, depth), panel = f.pointer(), f.integers(3), f.pointer()
        chunk = self.square_depth
        whole = depth & -chunk
        with f.loop(0, rows) as row:
            start, out = source + row * stride, panel + row * self.a_pitch
            total = f.cell(f.constant(0, scheme.total, scheme.lanes))

            def put(elements: Value, at: Value) -> None:
                words = scheme.words(elements)
                out.at(at, scheme.element).store(words)
                if scheme.is_biased:
                    total.set(scheme.accumulate(total.get(), words, words.constant(0x80808080)))

            with f.loop(0, whole, chunk) as at:
                put(start.at(at, scheme.source).load(scheme.source, chunk), at)
            with f.when(whole < depth):
                present = iota(f, INT32, chunk) < (depth - whole).convert(INT32).splat(chunk)
                put(masked.load_masked(start.at(whole, scheme.source), scheme.source, present), whole)
            if scheme.is_biased:
                (out + (self.a_pitch - LINE)).store(total.get().folded(Value.__add__))
        return module.add(f)

    def _block(
        self, b: Part, start: Pointer, rows: Value, row_bytes: Value, shape: tuple[int, int], ragged: Value
    ) -> Iterator[Pointer]:
        """Yields the address of each row of a block of `shape`.

        Nobody reads the results of columns past the last, so any memory of B's will do for them. Only a block that
        would leave B, or run past K, is copied and padded.
        """
        f = NativeFunction.of(start)
        place, stride = f.cell(start.as_int()), f.cell(b.stride)
        with f.when(ragged | (start.as_int() + b.stride * (shape[0] - 1) + shape[1] > b.end)):
            place.set(transpose.staged(start, b.stride, rows, row_bytes, shape).as_int())
            stride.set(shape[1])
        row, distance = Pointer.of(place.get()), stride.get()
        for _ in range(shape[0]):
            yield row
            row = row + distance

    def across(self, b: Part, step: Value, column: Value) -> list[Value]:
        """Loads one step of one panel, from a B with unit stride along N."""
        scheme, size = self.scheme, self.scheme.source.bytes
        first = step * scheme.group
        start, left = b.start + first * b.stride + column * size, b.depth - first
        shape = scheme.group, self.width * size
        rows = list(self._block(b, start, left, (b.columns - column) * size, shape, left < scheme.group))
        starts = (number * scheme.lanes * size for number in range(self.vectors))
        return [scheme.interleave([(row + at).load(scheme.source, scheme.lanes) for row in rows]) for at in starts]

    def down(self, b: Part, first: Value, column: Value, ahead: Value | int) -> list[Value]:
        """Loads and transposes the square at `first` and `column`, from a B with unit stride along K."""
        scheme, size = self.scheme, self.scheme.source.bytes
        start, left = b.start + column * b.stride + first * size, b.depth - first
        shape = scheme.lanes, self.vector_bytes
        raw = []
        for row in self._block(b, start, b.columns - column, left * size, shape, left < self.square_depth):
            raw.append(row.load(scheme.word, scheme.lanes))
            (row + ahead).prefetch(level=2)
        return [words for each in transpose.square(raw) for words in scheme.expand(each)]

    def prefetch_across(self, b: Part, step: Value, column: Value, distance: int) -> None:
        scheme, size = self.scheme, self.scheme.source.bytes
        for row in range(scheme.group):
            start = b.start + ((step + distance) * scheme.group + row) * b.stride + column * size
            for offset in range(0, self.width * size, LINE):
                (start + offset).prefetch()

    def pack_b(self, module: Module) -> str:
        """Emits `(*part, panels, pitch)`, which packs a block of B into panels `pitch` bytes apart."""
        f, scheme = NativeFunction(module), self.scheme
        b, panels, pitch = f.record(Part), f.pointer(), f.integer()
        if self.by_columns:
            with f.loop(0, b.columns, scheme.lanes) as column, f.loop(0, b.depth, self.square_depth) as first:
                out = (panels + column / self.width * pitch).at(column % self.width, scheme.word)
                out = out + first / scheme.group * self.step_bytes
                for number, words in enumerate(self.down(b, first, column, b.stride * scheme.lanes)):
                    (out + number * self.step_bytes).store(words)
        else:
            with f.loop(0, b.depth.ceil_div(scheme.group)) as step, f.loop(0, b.columns, self.width) as column:
                self.prefetch_across(b, step, column, 8 // scheme.group)
                out = panels + column / self.width * pitch + step * self.step_bytes
                for number, words in enumerate(self.across(b, step, column)):
                    (out + number * self.vector_bytes).store(words)
        return module.add(f)

    def packed_rows(self, a: Pointer, rows: int) -> list[Pointer]:
        return [a + row * self.a_pitch for row in range(rows)]

    def accumulating(
        self,
        c: Pointer,
        a: list[Pointer],
        vectors: int,
        is_first: Value,
        run: Callable[[Accumulators], None],
        is_last: bool = True,
    ) -> None:
        """Holds a tile of C in registers while `run` adds to it. The last run takes off the bias of each row of `a`."""
        f, scheme, rows = NativeFunction.of(c), self.scheme, len(a)
        places = [[c + (row * self.c_pitch + n * self.vector_bytes) for n in range(vectors)] for row in range(rows)]
        totals = [[f.cell(f.constant(0, scheme.total, scheme.lanes)) for _ in row] for row in places]
        pairs = [(row, *pair) for row in range(rows) for pair in zip(places[row], totals[row], strict=True)]
        with f.when(~is_first):
            for _, place, total in pairs:
                total.set(place.load(scheme.total, scheme.lanes))
        run(Accumulators(self, a, totals))
        for row, place, total in pairs:
            value = total.get()
            if scheme.is_biased and is_last:
                value = value - (a[row] + (self.a_pitch - LINE)).load(INT32).splat(scheme.lanes)
            place.store(value)

    def multiply_packed(self, module: Module, rows: int, vectors: int) -> str:
        """Emits the micro-kernel: `(starts of A's rows, offsets of its steps, b, c, steps, is_first, lookaheads)`."""
        f, scheme = NativeFunction(module), self.scheme
        (starts, offsets, b, c), (steps, is_first), states = f.pointers(4), f.integers(2), f.pointer()
        of_a, of_b = Lookahead(states), Lookahead(states + STATE_BYTES)
        a = self.packed_rows(starts.load_pointer(), rows) if self.packs_a else f.load_all(starts, *[Pointer] * rows)

        def run(tile: Accumulators) -> None:
            def take(step: Value, ahead: int) -> None:
                start = b + step * self.step_bytes
                places = (start + (ahead * self.step_bytes + n * self.vector_bytes) for n in range(vectors))
                words = [place.load(scheme.word, scheme.lanes) for place in places]
                if self.gathers_a:
                    tile.add(offsets.at(step, INT64).at(ahead, INT64).load(INT64), 0, words)
                else:
                    tile.add(step * scheme.word.bytes, ahead, words)

            in_squares = scheme.element is INT8 and "i8mm" in f.processor.features and rows % 2 == 0
            if in_squares:
                tile.swap_squares()
            with f.loop(0, steps & -UNROLL, UNROLL) as step:
                of_a.turn(2)
                of_b.turn(self.prefetches)
                if in_squares:
                    for ahead in range(0, UNROLL, 2):
                        tile.add_squares(step + ahead, b + (step + ahead) * self.step_bytes)
                elif scheme.element is INT16:  # unrolled, its integer sums would be reordered into spills
                    with f.loop(step, step + UNROLL) as each:
                        take(each, 0)
                else:
                    for ahead in range(UNROLL):
                        take(step, ahead)
            if in_squares:
                tile.swap_squares()
            with f.loop(steps & -UNROLL, steps) as step:
                take(step, 0)

        self.accumulating(c, a, vectors, is_first.ne(0), run)
        of_a.save()
        of_b.save()
        return module.add(f)

    def multiply_in_place(self, module: Module, rows: int) -> str:
        """Emits `(*part, a, c, is_first)`, which multiplies by an unpacked B. It adds in the micro-kernel's order."""
        f, scheme, size = NativeFunction(module), self.scheme, self.scheme.source.bytes
        b, a, c, is_first = f.record(Part), self.packed_rows(f.pointer(), rows), f.pointer(), f.integer()
        if self.by_columns:
            with f.loop(0, b.columns, scheme.lanes) as column:

                def run_down(tile: Accumulators) -> None:
                    with f.loop(0, b.depth, self.square_depth) as first:
                        # Near the end of these rows, what comes next is the start of the following ones.
                        is_near_end = (b.depth - first) * size <= FETCHED_BYTES
                        ahead = is_near_end.choose(b.stride * scheme.lanes - b.depth * size, 0) + FETCHED_BYTES
                        for step, words in enumerate(self.down(b, first, column, ahead)):
                            tile.add(first * scheme.element.bytes, step, [words])

                self.accumulating(c.at(column, scheme.word), a, 1, is_first.ne(0), run_down)
            return module.add(f)
        # A band of rows at a time, so that B is read in long runs.
        steps, band = b.depth.ceil_div(scheme.group), 8 // scheme.group
        with f.loop(0, steps.max(1), band) as top, f.loop(0, b.columns, self.width) as column:

            def run_across(tile: Accumulators) -> None:
                with f.loop(top, (top + band).min(steps)) as step:
                    self.prefetch_across(b, step, column, band)
                    tile.add(step * scheme.word.bytes, 0, self.across(b, step, column))

            self.accumulating(c.at(column, scheme.word), a, self.vectors, is_first.ne(0) & top.eq(0), run_across, False)
        if scheme.is_biased:
            with f.loop(0, b.columns, scheme.lanes) as column:
                self.accumulating(c.at(column, scheme.word), a, 1, f.i64(0).ne(0), lambda _: None)
        return module.add(f)


class Accumulators(NamedTuple):
    panels: Panels
    a: list[Pointer]
    totals: list[list[Cell]]

    def add(self, offset: Value, steps: int, b: list[Value]) -> None:
        """Multiplies `b` by the word of each row of A that lies `steps` past `offset`, which is in bytes."""
        scheme = self.panels.scheme
        for start, row in zip(self.a, self.totals, strict=True):
            word = (start + offset).at(steps, scheme.word).load(scheme.total).splat(scheme.lanes).bitcast(scheme.word)
            for total, words in zip(row, b, strict=True):
                total.set(scheme.accumulate(total.get(), word, words))

    def swap_squares(self) -> None:
        """Shuffles the totals from rows of four columns to the 2 x 2 squares of Arm's `smmla`, or back."""
        for upper, lower in zip(self.totals[::2], self.totals[1::2], strict=True):
            for first, second in zip(upper, lower, strict=True):
                x, y = first.get(), second.get()
                first.set(x.shuffle([0, 1, 4, 5], y))
                second.set(x.shuffle([2, 3, 6, 7], y))

    def add_squares(self, step: Value, b: Pointer) -> None:
        """Multiplies two steps at once, from packed panels."""
        panels, word = self.panels, self.panels.scheme.word
        rows = [start.at(step, word).load(word, 2) for start in self.a]
        for vector in range(len(self.totals[0])):
            now, then = ((b + (vector * panels.vector_bytes + at)).load(word, 4) for at in (0, panels.step_bytes))
            columns = now.shuffle([0, 4, 1, 5], then), now.shuffle([2, 6, 3, 7], then)
            for number, row in enumerate(self.totals):
                operands = join(rows[number & -2 :][:2]).bitcast(INT8), columns[number % 2].bitcast(INT8)
                row[vector].set(row[vector].get().intrinsic("aarch64.neon.smmla.v4i32.v16i8", *operands))
