"""The meaning of each node. A tile is held as the array of its valid corner."""

from __future__ import annotations

import ctypes
import functools
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pypto.backends import peers, printing, subnormals
from pypto.backends.interface import Executable, error_of
from pypto.backends.interpreter import elementwise
from pypto.backends.interpreter.formats import cast, numpy_dtype
from pypto.backends.interpreter.scalars import evaluate
from pypto.error import PyptoRtError
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.dtype import FP32, FP64, HALVES, DataType
from pypto.ir.exchanges import Exchange, Member, Open
from pypto.ir.expr import Expr, Var
from pypto.ir.opcodes import Rounding, identity
from pypto.ir.signature import Signature
from pypto.ir.sizes import byte_count

Array = NDArray[Any]

_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def interpret(program: ir.Program, _: AliasPattern) -> Executable:
    def run(*arguments: int) -> int:
        with np.errstate(all="ignore"), subnormals.kept():
            Machine(program, arguments).run(program.body)
        return 0

    return run


def as_numbers(values: Array, dtype: DataType) -> Array:
    return cast(values, dtype, FP32, Rounding.EVEN, False) if dtype in HALVES else values


class Machine:
    def __init__(self, program: ir.Program, arguments: Sequence[int]) -> None:
        signature = Signature(program)
        given = dict(zip(signature.slots, arguments, strict=True))
        self.scalars: dict[Var, Any] = {var: np.int64(given[var]) for var in signature.variables}
        self.registers: dict[ir.Register, Any] = defaultdict(np.int64)
        self.tiles: dict[ir.Tile, Array] = {}
        self.memory: dict[ir.Buffer, Array] = {}
        for buffer in signature.pointers:
            self._bind(buffer, given[buffer])

    def run(self, block: ir.Block) -> None:
        for node in block:
            self.step(node)

    def step(self, node: ir.Node) -> None:
        match node:
            case ir.Tile():
                extents = self._extents(node.valid)
                values = np.asarray(self._compute(node, extents)).astype(numpy_dtype(node.dtype), copy=False)
                self.tiles[node] = np.broadcast_to(values, extents)
            case ir.Store():
                self._store(node)
            case ir.Move():
                value = self.tiles[node.value]
                whole = np.zeros(self._extents(node.buffer.shape), value.dtype)
                whole[tuple(map(slice, value.shape))] = value
                self.memory[node.buffer] = whole.reshape(-1).view(np.uint8)
            case ir.Allocate():
                self.memory.pop(node.buffer, None)
            case ir.Copy():
                target, source = self._bytes(node.target), self._bytes(node.source)
                target[: source.size] = source[: target.size]
            case ir.ReadScalar():
                self.scalars[node.var] = self._load(node.ref, node.index, self.scalars, ()).astype(np.int64)
            case ir.Get():
                self.scalars[node.var] = self.registers[node.register]
            case ir.Set():
                self.registers[node.register] = evaluate(node.value, self.scalars)
            case ir.Print(purpose="debug"):
                print(self.shown(node), end="")
            case ir.Check():
                condition = node.condition
                if not (self.tiles[condition].all() if isinstance(condition, ir.Tile) else self._scalar(condition)):
                    raise error_of(node, self._extents(node.values))
            case Exchange():
                self._exchange(node)
            case ir.Loop():
                for count in range(self._scalar(node.trips)):
                    self.scalars[node.var] = np.int64(count)
                    self.run(node.body)
                    if node.until and self.registers[node.until]:
                        break
            case ir.If():
                self.run(node.then if self._scalar(node.condition) else node.otherwise)

    def _exchange(self, node: Exchange) -> None:
        result = peers.thread.perform(node.site, self._extents(node.scalars))
        if isinstance(node, Member):
            self.scalars[node.var] = np.int64(result)
        elif isinstance(node, Open):
            self._bind(node.window, result)

    def _bind(self, buffer: ir.Buffer, address: int) -> None:
        size = self._size(buffer)
        self.memory[buffer] = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)

    def corner(self, ref: ir.Ref, valid: ir.Index) -> Array:
        if ref.buffer.strides:
            shape = self._extents(valid)
            places = {ir.axis(n, shape[n]): at for n, at in enumerate(np.indices(shape, np.int64, sparse=True))}
            return self._load(ref, ir.axes(shape), ChainMap(places, self.scalars), shape)
        extents = self._extents(ref.shape), self._extents(valid)
        return printing.corner(self._bytes(ref.buffer), ref.dtype, ref.buffer.is_packed, *extents)

    def words(self, text: Sequence[str | Expr]) -> list[str]:
        return [part if isinstance(part, str) else str(self._scalar(part)) for part in text]

    def shown(self, node: ir.Print, **layout: Any) -> str:
        array = printing.numbers(self.corner(node.ref, node.valid), node.ref.dtype) if node.ref else None
        return printing.formatted(self.words(node.text), array, **layout)

    def _compute(self, node: ir.Tile, extents: tuple[int, ...]) -> Any:
        match node:
            case ir.Fill():
                return np.array(node.value, numpy_dtype(node.dtype))
            case ir.Position():
                return evaluate(node.value, self._grid(node, ()))
            case ir.Load():
                return self._load(node.ref, node.index, self._grid(node, node.lookups), extents)
            case ir.Remap():
                source, grid = self.tiles[node.source], self._grid(node, node.lookups)
                index = [np.broadcast_to(evaluate(at, grid), extents) for at in node.index]
                tests = [(at >= 0) & (at < n) for at, n in zip(index, source.shape, strict=True)]
                inside = np.logical_and.reduce(tests)
                result = np.zeros(extents, source.dtype)
                result[inside] = source[tuple(at[inside] for at in index)]
                return result
            case ir.Concat():
                return np.concatenate([self.tiles[piece] for piece in node.pieces], node.axis)
            case ir.Elementwise():
                return elementwise.apply(node.opcode, *(self.tiles[operand] for operand in node.operands))
            case ir.Cast():
                return cast(self.tiles[node.source], node.source.dtype, node.dtype, node.rounding, node.saturate)
            case ir.Bitcast():
                return np.ascontiguousarray(self.tiles[node.source]).view(numpy_dtype(node.dtype))
            case ir.Reduce():
                source, start = self.tiles[node.source], identity(node.combiner, node.dtype)
                # Sums are the yardstick of every summation order, so they carry more digits.
                wide = np.float64 if node.dtype.is_float and node.combiner == "add" else source.dtype
                return _COMBINERS[node.combiner].reduce(source, node.axis, wide, keepdims=True, initial=start)
            case ir.Scan():
                source = self.tiles[node.source]
                return _COMBINERS[node.combiner].accumulate(source, -1, np.float64 if node.dtype.is_float else None)
            case ir.Sort():
                return self._sort(self.tiles[node.source], node.descending)[..., : extents[-1]]
            case ir.Matmul():
                # FP64 holds every sum of INT8 products exactly.
                a, b = (as_numbers(self.tiles[x], x.dtype).astype(np.float64) for x in (node.a, node.b))
                return a @ b if node.dtype in (FP32, FP64) else (a @ b).astype(np.int64)
        raise NotImplementedError(type(node).__name__)

    @staticmethod
    def _sort(rows: Array, descending: bool) -> Array:
        if not descending:
            return np.argsort(rows, -1, kind="stable")
        # Reversed twice, so that equal elements keep their order.
        return np.asarray(rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], -1, kind="stable"))[..., ::-1]

    def _scalar(self, expr: Expr) -> int:
        return int(evaluate(expr, self.scalars))

    def _extents(self, exprs: ir.Index) -> tuple[int, ...]:
        return tuple(map(self._scalar, exprs))

    def _grid(self, tile: ir.Tile, lookups: tuple[ir.Tile, ...]) -> ChainMap[Var, Any]:
        """The scalars, with the axes and lookups of each valid element of `tile`."""
        positions = np.indices(self._extents(tile.valid), np.int64, sparse=True)
        bound = {ir.axis(number, tile.shape[number]): at for number, at in enumerate(positions)}
        bound |= {ir.lookup(number): self.tiles[each].astype(np.int64) for number, each in enumerate(lookups)}
        return ChainMap(bound, self.scalars)

    def _size(self, buffer: ir.Buffer) -> int:
        return self._scalar(buffer.bytes if buffer.is_external else byte_count(buffer))

    def _bytes(self, buffer: ir.Buffer) -> Array:
        if buffer not in self.memory:
            try:
                self.memory[buffer] = np.zeros(size := self._size(buffer), np.uint8)
            except MemoryError:
                raise PyptoRtError(MemoryError(f"could not allocate {size:,} bytes for `{buffer.name}`")) from None
        return self.memory[buffer]

    def _elements(self, ref: ir.Ref) -> Array:
        raw = self._bytes(ref.buffer)
        return raw[: raw.size - raw.size % ref.dtype.bytes].view(numpy_dtype(ref.dtype))

    @staticmethod
    def _address(
        ref: ir.Ref, index: ir.Index, grid: Any, extents: tuple[int, ...], writing: bool
    ) -> tuple[Array, Array]:
        """Which elements are in bounds, and the flat positions of those."""
        tests = (evaluate(bound, grid) >= 0 for bound in ref.bounds(index, writing))
        inside = np.broadcast_to(functools.reduce(np.logical_and, tests), extents)
        return inside, np.broadcast_to(evaluate(ref.offset(index), grid), extents)[inside]

    def _load(self, ref: ir.Ref, index: ir.Index, grid: Any, extents: tuple[int, ...]) -> Array:
        inside, flat = self._address(ref, index, grid, extents, writing=False)
        memory = self._elements(ref)
        result = np.zeros(extents, memory.dtype)
        result[inside] = memory[flat // 2] >> flat % 2 * 4 & 15 if ref.buffer.is_packed else memory[flat]
        return result

    def _store(self, node: ir.Store) -> None:
        value, dtype = self.tiles[node.value], node.ref.dtype
        inside, flat = self._address(node.ref, node.index, self._grid(node.value, node.lookups), value.shape, True)
        memory, values = self._elements(node.ref), value[inside]
        if node.ref.buffer.is_packed:
            for half in (0, 1):
                chosen = flat % 2 == half
                places = flat[chosen] // 2
                memory[places] = memory[places] & (0xF0 >> 4 * half) | values[chosen] << 4 * half
        elif node.mode == "set":
            memory[flat] = values
        elif dtype not in HALVES:
            _COMBINERS[node.mode].at(memory, flat, values)
        else:
            while flat.size:  # each round takes the first update of every element, and rounds it
                places, first = np.unique(flat, return_index=True)
                combined = _COMBINERS[node.mode](as_numbers(memory[places], dtype), as_numbers(values[first], dtype))
                memory[places] = cast(combined, FP32, dtype, Rounding.EVEN, False)
                flat, values = np.delete(flat, first), np.delete(values, first)
