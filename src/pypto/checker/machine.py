"""The interpreter, with a shadow beside every value that says where it went wrong."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pypto.backends.interpreter.formats import Array
from pypto.backends.interpreter.machine import Machine
from pypto.backends.interpreter.scalars import evaluate
from pypto.checker import flow
from pypto.checker.findings import Finding, Iteration, Kind
from pypto.checker.ledger import CLEAN, PADDING_MARK, UNDEFINED, UNWRITTEN_MARK, Ledger
from pypto.checker.memory import Cells, ShadowMemory, width
from pypto.checker.races import Races
from pypto.error import CheckError
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.exchanges import Close, Exchange
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.names import described
from pypto.ir.traverse import buffer_written, operands, written_in

_MARKS = {
    PADDING_MARK: (Kind.PADDING, "this reads the padding of `{}`"),
    UNWRITTEN_MARK: (Kind.UNWRITTEN, "this reads elements of `{}` that nothing has written"),
}


class ShadowMachine(Machine):
    def __init__(
        self, program: ir.Program, arguments: Sequence[int], pattern: AliasPattern, kinds: Collection[Kind]
    ) -> None:
        super().__init__(program, arguments)
        self._program = program
        self._ledger = Ledger(kinds)
        self._races = Races(self._ledger)
        # These three have entries only for what is not clean.
        self._tile_codes: dict[ir.Tile, Array] = {}
        self._scalar_codes: dict[Var, int] = {}
        self._register_codes: dict[ir.Register, int] = {}
        self._control = CLEAN  # the code of the conditions and trip counts that led here
        self._shadow = ShadowMemory(program)
        spans = [(buffer, arguments[n], self._size(buffer)) for n, buffer in enumerate(program.parameters)]
        for group in {sharing.group for sharing in pattern}:
            self._shadow.place([span for span, sharing in zip(spans, pattern, strict=True) if sharing.group == group])

    def check(self, results: int) -> list[Finding]:
        returned = self._program.parameters[::-1][:results]
        for buffer in returned:
            self._mark_unwritten(buffer)
        try:
            with np.errstate(all="ignore"):
                self.run(self._program.body)
        except CheckError:
            return self._ledger.findings()
        written = written_in(self._program.body)
        for buffer in written.intersection(returned):
            self._report_gaps(buffer)
        for buffer in self._program.parameters:
            if buffer in written and not self._shadow.is_clean(buffer):
                self._confirm_contents(buffer, f"reaches {described(buffer.name)}")
        return self._ledger.findings()

    def _mark_unwritten(self, buffer: ir.Buffer) -> None:
        area = self._shadow.area(buffer)
        area.codes = area.blank() + UNWRITTEN_MARK

    def _report_gaps(self, result: ir.Buffer) -> None:
        cells = self._whole(result)
        codes = cells.read()
        if (is_gap := codes == UNWRITTEN_MARK).any():
            first = [int(at) for at in np.unravel_index(is_gap.argmax(), self._extents(result.shape))]
            store = next(node for node in ir.walk(self._program.body) if buffer_written(node) is result)
            self._ledger.report(
                Kind.UNWRITTEN, store.loc, f"`{result.name}` is returned with nothing written at {first}"
            )
            cells.write(np.where(is_gap, CLEAN, codes))

    def _confirm_contents(self, buffer: ir.Buffer, consequence: str) -> None:
        codes, shape = self._whole(buffer).read(), self._extents(buffer.shape)
        for code, flat in zip(*np.unique(codes, return_index=True), strict=True):
            if code != CLEAN:
                self._ledger.confirm(int(code), f"{consequence} at {[int(at) for at in np.unravel_index(flat, shape)]}")

    def step(self, node: ir.Node) -> None:
        match node:
            case ir.Tile():
                super().step(node)
                self._define(node)
            case ir.Store(value=ir.Fill(undefined=True)):  # zeros a result, which is still unwritten
                super().step(node)
            case ir.Store():
                self._checked_store(node)
            case ir.Move():
                self._move(node)
            case ir.Allocate():
                super().step(node)
                self._shadow.place([(node.buffer, 0, self._size(node.buffer))])
                self._mark_unwritten(node.buffer)
            case ir.Copy():
                super().step(node)
                self._copy(node)
            case ir.ReadScalar():
                super().step(node)
                _note(self._scalar_codes, node.var, int(self._read(node, self.scalars, ())))
            case ir.Get():
                super().step(node)
                races = (loop.get(node) for loop in self._races.loops)
                _note(self._scalar_codes, node.var, max([self._register_codes.get(node.register, CLEAN), *races]))
            case ir.Set():
                for loop in self._races.loops:
                    loop.set(node.register, self._scalar(node.value) != self.registers[node.register])
                super().step(node)
                _note(self._register_codes, node.register, max(self._code([node.value]), self._control))
            case Exchange():
                self._checked_exchange(node)
            case ir.Check():
                self._check(node)
            case ir.Loop():
                with self._steered_by(node.trips):
                    self._loop(node)
            case ir.If():
                with self._steered_by(node.condition):
                    super().step(node)

    # Scalars and control

    def _code(self, exprs: Iterable[Expr]) -> int:
        if not self._scalar_codes:
            return CLEAN
        return max((flow.scalar_code(expr, self.scalars, self._scalar_codes) for expr in exprs), default=CLEAN)

    @contextlib.contextmanager
    def _steered_by(self, expr: Expr) -> Iterator[None]:
        outer = self._control
        self._control = max(outer, self._code([expr]))
        yield
        self._control = outer

    def _check(self, node: ir.Check) -> None:
        try:
            super().step(node)
        except CheckError as error:
            kind, text = Kind.INDEX if isinstance(error, IndexError) else Kind.RAISES, "".join(self.words(node.message))
            self._ledger.report(kind, node.loc, f"this raises {node.error}: {text}")
            raise

    def _loop(self, node: ir.Loop) -> None:
        trips = self._scalar(node.trips)
        # If a suspect bound skips the loop, no store carries its code to an output, so it is reported here.
        if trips <= 0:
            self._confirm_bound(node, self._code([node.trips]))
        if not node.progression:  # not the user's loop
            super().step(node)
            return
        start, step = self._extents(node.progression)
        outer = self._ledger.iterations
        with self._races.watching(node) if node.promised_parallel else contextlib.nullcontext() as parallel:
            for count in range(trips):
                self.scalars[node.var], index = count, start + count * step
                self._ledger.iterations = [*outer, Iteration(node.loc, index)]
                if parallel:
                    parallel.indices.append(index)
                self.run(node.body)
                if node.until:
                    self._control = max(self._control, code := self._register_codes.get(node.until, CLEAN))
                    if self.registers[node.until]:
                        self._confirm_bound(node, code)
                        break
        self._ledger.iterations = outer

    def _confirm_bound(self, loop: ir.Loop, code: int) -> None:
        for buffer in self._program.parameters if code else ():
            if buffer in written_in(loop.body):
                self._ledger.confirm(code, f"bounds a loop that writes `{buffer.name}`")

    def _checked_exchange(self, node: Exchange) -> None:
        """Runs an exchange. Shadows cannot follow data to another rank, so what is sent is checked as an output."""
        if code := max(self._code(node.scalars), self._control):
            self._ledger.confirm(code, "steers an exchange with other ranks")
        super().step(node)
        if isinstance(node, Close) and not self._shadow.is_clean(node.window):
            self._confirm_contents(node.window, "is put into symmetric memory")
            self._shadow.area(node.window).codes = None

    # Tiles

    def _codes(self, tile: ir.Tile) -> Array:
        return np.broadcast_to(self._tile_codes.get(tile, np.int32(CLEAN)), self.tiles[tile].shape)

    def _define(self, node: ir.Tile) -> None:
        extents = self.tiles[node].shape
        codes: Any
        match node:
            case ir.Fill():
                codes = CLEAN
            case ir.Position():
                codes = self._code([node.value])
            case ir.Load():
                codes = self._read(node, self._grid(node, node.lookups), extents)
            case ir.Remap(hides_padding=True):
                codes = self._codes(node.source)
                cut = tuple(axis for axis, extent in enumerate(extents) if extent < codes.shape[axis])
                codes = codes.max(cut, keepdims=True)
            case ir.Elementwise(hides_padding=True):
                codes = self._codes(node.operands[-1])
            case ir.Remap():
                codes = np.maximum(self._remapped(node), self._addressing(node))
            case _:
                codes = self._computed(node)
        codes = np.maximum(codes, self._code(node.valid), dtype=np.int32)
        if codes.any():
            self._tile_codes[node] = codes
        else:
            self._tile_codes.pop(node, None)

    def _addressing(self, node: ir.Load | ir.Remap | ir.Store | ir.ReadScalar) -> Array:
        """The codes of whatever chose the elements that the node touches."""
        lookups = () if isinstance(node, ir.ReadScalar) else node.lookups
        return functools.reduce(np.maximum, [np.array(self._code(node.index), np.int32), *map(self._codes, lookups)])

    def _remapped(self, node: ir.Remap) -> Array:
        extents, grid, held = self.tiles[node].shape, self._grid(node, node.lookups), self.tiles[node.source].shape
        index = [evaluate(at, grid) for at in node.index]
        is_valid, codes = _within(index, held, extents), np.zeros(extents, np.int32)
        if node.source in self._tile_codes:
            codes[is_valid] = self._codes(node.source)[tuple(np.broadcast_to(at, extents)[is_valid] for at in index)]
        if node.zero_outside or is_valid.all():
            return codes
        is_stray = ~_within(index, self._extents(as_exprs(node.source.shape)), extents)
        if is_stray.any():
            codes[is_stray] = self._stray_read(node, grid, is_stray, f"a tile of shape {list(node.source.shape)}")
        if (is_padding := ~is_valid & ~is_stray).any():
            message = f"this reads the padding of a tile of shape {list(node.source.shape)}, valid {list(held)}"
            codes[is_padding] = self._ledger.suspect(Kind.PADDING, node.loc, message)
        return codes

    def _computed(self, node: ir.Tile) -> Array:
        """Returns a computed tile's codes. A finite result clears a NaN's code, and a NaN in an input has none."""
        severity = flow.severity(self.tiles[node], node.dtype)
        codes: Array = np.zeros((), np.int32)
        if any(operand in self._tile_codes for operand in operands(node)):
            codes = flow.spread(node, self._codes, self.tiles)
            codes = np.where((codes < UNDEFINED) & (severity == flow.FINITE), CLEAN, codes)
        if isinstance(node, ir.Bitcast) or not severity.any():
            return codes
        given = flow.spread(node, lambda tile: flow.severity(self.tiles[tile], tile.dtype), self.tiles)
        return self._blame_if_worse(node, severity, given, codes)

    def _blame_if_worse(self, node: ir.Node, severity: Array, given: Array, codes: Array) -> Array:
        is_new = (severity > given) & (codes == CLEAN)
        if not is_new.any():
            return codes
        message = f"{_operation(node)} gives {'NaN' if severity[is_new][0] == flow.NAN else 'an infinity'}"
        return np.where(is_new, self._ledger.suspect(Kind.NON_FINITE, node.loc, message), codes)

    # Memory

    def _cells(self, ref: ir.Ref, flat: Array) -> Cells:
        if ref.buffer not in self._shadow:
            self._shadow.place([(ref.buffer, 0, self._size(ref.buffer))])
        return self._shadow.cells(ref, flat)

    def _whole(self, buffer: ir.Buffer, size: int | None = None) -> Cells:
        """The elements in the first `size` bytes, by default all."""
        if buffer.strides:
            shape, strides = self._extents(buffer.shape), self._extents(buffer.strides)
            return self._cells(buffer.ref, np.dot(strides, np.indices(shape).reshape(len(shape), -1)))
        return self._cells(
            buffer.ref, np.arange(8 * (self._size(buffer) if size is None else size) // width(buffer.ref))
        )

    def _fetch(self, node: ir.Node, buffer: ir.Buffer, cells: Cells) -> Array:
        codes = cells.read()
        for mark, (kind, message) in _MARKS.items():
            if (is_marked := codes == mark).any():
                codes[is_marked] = self._ledger.suspect(kind, node.loc, message.format(buffer.name))
        return codes

    def _read(self, node: ir.Load | ir.ReadScalar, grid: Any, extents: tuple[int, ...]) -> Array:
        inside, flat = self._address(node.ref, node.index, grid, extents, False)
        buffer, cells, codes = node.ref.buffer, self._cells(node.ref, flat), np.zeros(extents, np.int32)
        codes[inside] = self._races.read(node, buffer, cells, self._fetch(node, buffer, cells))
        if not inside.all():
            codes[~inside] = self._stray_read(node, grid, ~inside, self._describe(node.ref))
        return np.asarray(np.maximum(codes, self._addressing(node)))

    def _describe(self, ref: ir.Ref) -> str:
        return f"`{ref.buffer.name}`, of shape {list(self._extents(ref.shape))}"

    def _stray_read(self, node: ir.Load | ir.Remap | ir.ReadScalar, grid: Any, is_stray: Array, source: str) -> int:
        is_gather = not isinstance(node, ir.ReadScalar) and node.lookups
        kind, verb = (Kind.INDEX, "gathers") if is_gather else (Kind.OUT_OF_RANGE, "reads")
        return self._ledger.suspect(kind, node.loc, f"this {verb} {_first(node.index, grid, is_stray)} from {source}")

    def _checked_store(self, node: ir.Store) -> None:
        ref, value, grid = node.ref, self.tiles[node.value], self._grid(node.value, node.lookups)
        inside, flat = self._address(ref, node.index, grid, value.shape, True)
        is_stray = ~inside & (self.tiles[node.lookups[0]] >= 0) if node.skips_negative else ~inside
        if is_stray.any():
            kind, verb = (Kind.INDEX, "scatters") if node.lookups else (Kind.OVERHANG, "stores")
            message = f"this {verb} to {_first(node.index, grid, is_stray)}, outside {self._describe(ref)}"
            self._ledger.report(kind, node.loc, message)
        empty = [extent for extent, size in zip(node.value.valid, value.shape, strict=True) if size == 0]
        if ref.buffer.is_external and empty and all(self._code([extent]) for extent in empty):
            self._ledger.confirm(self._code(empty), f"decides how much of `{ref.buffer.name}` is written")

        places = flat // 2 if ref.buffer.is_packed else flat
        before = self._elements(ref)[places]
        super().step(node)
        after, cells = self._elements(ref)[places], self._cells(ref, flat)
        codes = np.maximum(np.maximum(self._codes(node.value), self._addressing(node)), self._control)[inside]
        if node.mode != "set":
            given = np.maximum(flow.severity(before, ref.dtype), flow.severity(value[inside], ref.dtype))
            codes = np.maximum(codes, self._fetch(node, ref.buffer, cells))
            codes = self._blame_if_worse(node, flow.severity(after, ref.dtype), given, codes)
        cells.write(self._races.write(node, ref.buffer, cells, before != after, codes), node.mode != "set")

    def _move(self, node: ir.Move) -> None:
        buffer, value = node.buffer, node.value
        before = self._elements(buffer.ref)
        super().step(node)
        codes = np.full(self._extents(as_exprs(value.shape)), PADDING_MARK, np.int32)
        if isinstance(value, ir.Fill) and value.undefined:
            codes[...] = UNWRITTEN_MARK
        else:
            codes[tuple(map(slice, self.tiles[value].shape))] = np.maximum(self._codes(value), self._control)
        cells = self._whole(buffer)
        cells.write(self._races.write(node, buffer, cells, before != self._elements(buffer.ref), codes.ravel()))

    def _copy(self, node: ir.Copy) -> None:
        """Copies the shadow, with no race check: each iteration that updates a cache harmlessly copies it all."""
        if self._control == CLEAN and self._shadow.is_clean(node.source) and self._shadow.is_clean(node.target):
            return
        size = min(self._size(node.target), self._size(node.source))
        codes = self._fetch(node, node.source, self._whole(node.source, size))
        self._whole(node.target, size).write(np.maximum(codes, self._control))


def _note(codes: dict[Any, int], key: object, code: int) -> None:
    if code == CLEAN:
        codes.pop(key, None)
    else:
        codes[key] = code


def _within(index: Sequence[Any], limits: Sequence[int], extents: tuple[int, ...]) -> Array:
    tests = ((at >= 0) & (at < limit) for at, limit in zip(index, limits, strict=True))
    return np.broadcast_to(functools.reduce(np.logical_and, tests), extents)


def _first(index: ir.Index, grid: Any, chosen: Array) -> list[int]:
    return [int(np.broadcast_to(evaluate(at, grid), chosen.shape)[chosen][0]) for at in index]


def _operation(node: ir.Node) -> str:
    match node:
        case ir.Elementwise():
            return f"`{node.opcode}`"
        case ir.Cast():
            return f"rounding to {node.dtype.label}"
        case ir.Store():
            return f"accumulating into `{node.ref.buffer.name}`"
    return "the matrix product" if isinstance(node, ir.Matmul) else "the reduction"
