"""Writes the backward program's nodes, with Python's operators for arithmetic on tiles."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from pypto.error import GradientError
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FLOATS, FP32, FP64, INT64, MINIFLOATS, DataType
from pypto.ir.expr import ONE, Expr, Var, as_exprs
from pypto.ir.location import NOWHERE, Location
from pypto.ir.opcodes import OPCODES
from pypto.passes.copies import copy_box, zero_local

N = TypeVar("N", bound=ir.Node)

REAL_FORMATS = FLOATS | MINIFLOATS


def wide(dtype: DataType) -> DataType:
    """Returns the dtype of the gradients of `dtype`."""
    return FP64 if dtype is FP64 else FP32


def refusal(what: str, loc: Location) -> GradientError:
    remedy = "Take it out of the differentiable kernel, or write the backward pass in a torch.autograd.Function"
    return GradientError(RuntimeError(f"{what} has no derivative. {remedy}\n{loc.render()}"))


def nest_of(node: ir.Node) -> list[ir.Loop]:
    """Returns the loops of the perfect, rectangular nest that starts at `node`, outermost first."""
    if not isinstance(node, ir.Loop) or node.until:
        return []
    inner = nest_of(node.body[0]) if len(node.body) == 1 else []
    return [node, *itertools.takewhile(lambda loop: node.var not in loop.trips.vars, inner)]


class ProgramWriter:
    """Appends nodes to `block`. Each gets the source line of the forward node that is in hand."""

    def __init__(self) -> None:
        self.block: ir.Block = []
        self.loc = NOWHERE
        self._allocated: set[ir.Buffer] = set()

    def emit(self, node: N) -> N:
        node.loc = self.loc if node.loc is NOWHERE else node.loc
        self.block.append(node)
        if isinstance(node, ir.Allocate):
            self._allocated.add(node.buffer)
        return node

    @contextlib.contextmanager
    def inside(self, block: ir.Block) -> Iterator[ir.Block]:
        outer, self.block = self.block, block
        yield block
        self.block = outer

    def of(self, tile: ir.Tile) -> TileValue:
        return TileValue(self, tile)

    def tile(self, tile: ir.Tile) -> TileValue:
        return self.of(self.emit(tile))

    def create(self, buffer: ir.Buffer, like: ir.Buffer | ir.Tile | None = None) -> ir.Buffer:
        """Starts a zeroed local here, in a way that lets each iteration of a loop have its own.

        It has a tile's shape, or that of the buffer `like`, which may be one that only an allocation can have.
        """
        if not buffer.is_static and isinstance(like, ir.Buffer) and (like.is_external or like in self._allocated):
            return self.emit(ir.Allocate(buffer)).buffer
        self.block += zero_local(buffer, self.loc)
        return buffer

    def copy(self, buffer: ir.Buffer) -> ir.Buffer:
        """Returns a new local with what `buffer` holds now."""
        local = self.create(ir.Buffer(buffer.name, buffer.dtype, buffer.shape), like=buffer)
        self.emit(copy_box(local.ref, buffer.ref, self.loc))
        return local

    def get(self, register: ir.Register) -> Expr:
        return self.emit(ir.Get(Var(register.name, register.least, register.most), register)).var.expr

    def read(self, like: Var, ref: ir.Ref, index: ir.Index) -> Expr:
        """Returns an integer that `store_scalar` kept, clamped to the range of `like`, as a saved program must show."""
        value = self.emit(ir.ReadScalar(Var(like.name), ref, index)).var.expr
        return ex.maximum(ex.minimum(value, like.high), like.low)

    def store_scalar(self, ref: ir.Ref, index: ir.Index, value: Expr) -> None:
        self.emit(ir.Store(ref, index, self.emit(ir.Position(INT64, (1,), (ONE,), value))))

    def load(self, ref: ir.Ref, index: ir.Index, like: ir.Tile, lookups: tuple[ir.Tile, ...] = ()) -> TileValue:
        return self.tile(ir.Load(ref.dtype, like.shape, like.valid, ref, index, lookups))


def _binary(opcode: str, is_reflected: bool = False) -> Callable[[TileValue, TileValue | float], TileValue]:
    return lambda a, b: a.lift(b).apply(opcode, a) if is_reflected else a.apply(opcode, b)


class TileValue:
    """A tile whose operators emit nodes. The operands of an operation have one shape and one valid corner."""

    def __init__(self, writer: ProgramWriter, tile: ir.Tile) -> None:
        self.writer, self.tile = writer, tile
        self.dtype, self.shape, self.valid = tile.dtype, tile.shape, tile.valid

    def lift(self, value: TileValue | float) -> TileValue:
        if isinstance(value, TileValue):
            return value
        return self.writer.tile(
            ir.Fill(self.dtype, self.shape, self.valid, float(value) if self.dtype.is_float else value)
        )

    def apply(self, opcode: str, *others: TileValue | float, ties: ir.Ties = "shared") -> TileValue:
        operands = (self.tile, *(self.lift(each).tile for each in others))
        dtype = BOOL if OPCODES[opcode].gives_bool else operands[-1].dtype
        return self.writer.tile(ir.Elementwise(dtype, self.shape, self.valid, opcode, operands, ties))

    def only_if(self, condition: TileValue, otherwise: TileValue | float = 0) -> TileValue:
        return condition.apply("where", self, self.lift(otherwise))

    def unless(self, condition: TileValue, then: TileValue | float = 0) -> TileValue:
        return condition.apply("where", self.lift(then), self)

    def to(self, dtype: DataType) -> TileValue:
        return self if dtype is self.dtype else self.writer.tile(ir.Cast(dtype, self.shape, self.valid, self.tile))

    def position(self, value: Expr) -> TileValue:
        return self.writer.tile(ir.Position(INT64, self.shape, self.valid, value))

    def remap(self, like: ir.Tile, index: ir.Index | None = None) -> TileValue:
        """Returns a view in the shape and valid corner of `like`. By default, axes of extent 1 are broadcast."""
        own = (at * (size > 1) for at, size in zip(ir.axes(like.shape), self.shape, strict=False))
        return self.remap_to(like.shape, like.valid, index or tuple(own))

    def remap_to(self, shape: ir.Shape, valid: ir.Index, index: ir.Index) -> TileValue:
        if (shape, valid, index) == (self.shape, self.valid, ir.axes(shape)):
            return self
        return self.writer.tile(ir.Remap(self.dtype, shape, valid, self.tile, index, zero_outside=True))

    def reduce(self, combiner: ir.Combiner, axis: int) -> TileValue:
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        valid = (*self.valid[:axis], *as_exprs([1]), *self.valid[axis + 1 :])
        return self.writer.tile(ir.Reduce(self.dtype, shape, valid, combiner, self.tile, axis))

    def scan(self, combiner: ir.Combiner) -> TileValue:
        return self.writer.tile(ir.Scan(self.dtype, self.shape, self.valid, combiner, self.tile))

    def __neg__(self) -> TileValue:
        return self.apply("neg")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__, __ge__, __and__ = _binary("lt"), _binary("gt"), _binary("ge"), _binary("and")
    eq, ne = _binary("eq"), _binary("ne")
