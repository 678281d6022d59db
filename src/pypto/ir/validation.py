"""Checks a program that was read from a file, for what the recorder ensures by construction and the verifier assumes.

Compiled code omits each bounds check that the ranges of variables prove needless, so a false range would let it leave
its memory. So a variable's range must follow from its definition, and a value that cannot be proved to be in its range
is clamped, which changes nothing in a program that was recorded.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from pypto.ir import exchanges
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, FP32, FP64, INT4
from pypto.ir.expr import ZERO, Expr, Var, as_expr, as_exprs, proves_at_most
from pypto.ir.extents import DynamicExtent, largest
from pypto.ir.opcodes import INTEGERS, NUMBERS
from pypto.ir.sizes import is_possible
from pypto.ir.traverse import buffer_read, buffer_written, defined_variable
from pypto.ir.verifier import Rules, verify

MAX_DEPTH = 200  # of loops and branches
MAX_AXES = 64
MAX_COUNT = 1 << 39  # of a static array's elements, or a nest's iterations. More would not end in any useful time


def validate(program: ir.Program) -> None:
    """Makes the program safe to compile, in place, or raises `ValueError` or the verifier's error."""
    _require("the program", _program_rules(program))
    _Validator({size.var for size in program.dynamic_axes}).block(program.body, set(program.parameters), 0, trips=1)
    extents: dict[Expr, None] = {}
    for node in ir.walk(program.body):
        if isinstance(node, ir.Tile):
            node.valid = tuple(map(_inside, node.valid, as_exprs(node.shape)))
            extents |= {size.expr: None for size in node.shape if isinstance(size, DynamicExtent)}
        elif isinstance(node, ir.Set):
            node.value = ex.maximum(ex.minimum(node.value, node.register.most), node.register.least)
        elif isinstance(node, ir.Loop):
            node.private = frozenset()  # the passes find it again
    if (are_possible := ex.minimum(1, *map(is_possible, extents))) != ex.ONE:
        number = 1 + max((x.number for x in ir.walk(program.body) if isinstance(x, ir.Check)), default=-1)
        program.body.insert(0, ir.Check(are_possible, "ValueError", ("the kernel cannot take these sizes",), number))
    verify(program)


def _inside(valid: Expr, extent: Expr) -> Expr:
    return valid if valid == extent else ex.clamp(valid, extent)


def _require(subject: str, rules: Rules) -> None:
    for holds, rule in rules:
        if not holds:
            raise ValueError(f"{subject} breaks the rule that {rule}")


def _program_rules(program: ir.Program) -> Rules:
    parameters, sizes = program.parameters, {size.var for size in program.dynamic_axes}
    yield not program.scalars, "it takes only tensors"
    yield len(set(parameters)) == len(parameters), "no parameter comes twice"
    yield all(_allows(var, ZERO, as_expr(ir.MAX_EXTENT)) for var in sizes), "a dynamic axis may have any size"
    for buffer in parameters:
        yield buffer.is_external and all(x.vars <= sizes for x in buffer.shape), "arguments give parameters their sizes"
        yield from _buffer_rules(buffer)


def _allows(var: Var, least: Expr, most: Expr) -> bool:
    """Whether the range of `var` has all the values from `least` to `most`."""
    return type(var) is Var and proves_at_most(var.least, least) and proves_at_most(most, var.most)


def _may_be_between(low: int, value: Expr, high: int) -> bool:
    return max(low, value.low) <= min(high, value.high)


def _fits_in_memory(shape: ir.Index) -> bool:
    static = [extent.const for extent in shape if extent.is_const]
    return 0 < len(shape) <= MAX_AXES and min(static, default=0) >= 0 and math.prod(filter(None, static)) <= MAX_COUNT


def _buffer_rules(buffer: ir.Buffer) -> Rules:
    yield _fits_in_memory(buffer.shape) and not buffer.strides, "a buffer is dense, and of a size that memory can have"


class _Validator:
    def __init__(self, sizes: set[Var]) -> None:
        self._sizes = sizes
        self._seen: set[object] = set()

    def block(self, block: ir.Block, outer: set[ir.Buffer], depth: int, trips: int) -> None:
        """Checks a block that runs at least `trips` times. `outer` has the scoped buffers that exist around it."""
        _require("a block", iter([(depth <= MAX_DEPTH, f"at most {MAX_DEPTH} are nested")]))
        live = set(outer)
        for node in block:
            _require(f"a {type(node).__name__}", self._rules(node, live, trips))
            for inner in ir.blocks_of(node):
                self.block(inner, live, depth + 1, trips * _least_trips(node))
        _require("a block", iter([(not any(x.is_external for x in live - outer), "it closes each window")]))

    def _rules(self, node: ir.Node, live: set[ir.Buffer], trips: int) -> Rules:
        for each in filter(None, (node, defined_variable(node), isinstance(node, ir.Allocate) and node.buffer)):
            yield each not in self._seen, "each node, and what it defines, stands in one place"
            self._seen.add(each)
        if isinstance(node, ir.Allocate | exchanges.Open):
            live.add(node.buffer if isinstance(node, ir.Allocate) else node.window)
        for buffer in filter(None, (buffer_read(node), buffer_written(node))):
            is_scratch = not buffer.is_external and all(x.vars <= self._sizes for x in buffer.shape)
            yield buffer in live or is_scratch, "its buffers are in scope"
            yield from _buffer_rules(buffer)
        if isinstance(node, ir.Tile):
            yield all(x.vars <= self._sizes for x in as_exprs(node.shape)), "arguments give a tile its shape"
        if isinstance(node, exchanges.Close):
            live.remove(node.window)
        yield trips * _least_trips(node) <= MAX_COUNT, "a loop can end"
        yield (
            not any(isinstance(var, ir.Placeholder) for x in _scalars(node) for var in x.vars),
            "only an index has axes",
        )
        yield from _range_rules(node)
        yield from _type_rules(node)


def _least_trips(node: ir.Node) -> int:
    return max(node.trips.low, 1) if isinstance(node, ir.Loop) and not node.until else 1


def _scalars(node: ir.Node) -> Iterator[Expr]:
    """Yields a node's expressions, other than those that are evaluated for each element."""
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        is_elementwise = isinstance(node, ir.Tile | ir.Store) and field.name in ("index", "value")
        parts = value.shape if isinstance(value, ir.Ref | ir.Buffer) else value if type(value) is tuple else (value,)
        yield from (part for part in parts if isinstance(part, Expr) and not is_elementwise)


def _range_rules(node: ir.Node) -> Rules:
    match node:
        case ir.Tile():
            yield _fits_in_memory(as_exprs(node.shape)), "a tile has a size that memory can have"
            pairs = zip(node.valid, node.shape, strict=True)
            yield (
                all(_may_be_between(0, valid, largest(extent)) for valid, extent in pairs),
                "valid extents lie within the shape",
            )
        case ir.Loop():
            natural = Var.below("", node.trips)
            yield _allows(node.var, natural.least, natural.most), "a counter has the range of its trips"
            yield not node.until or node.until.least <= 0 < node.until.most, "`until` may be 0 or 1"
        case ir.ReadScalar():
            low, high = node.ref.dtype.int_range
            ends = as_exprs((low, high) if high <= ex.HIGHEST else (ex.LOWEST, ex.HIGHEST))
            yield _allows(node.var, *ends), "a scalar has the range of its dtype"
        case ir.Get(register=register):
            yield _allows(node.var, *as_exprs([register.least, register.most])), "a read has its register's range"
        case ir.Set(register=register):
            yield _may_be_between(register.least, node.value, register.most), "a value is in its register's range"
        case exchanges.Member():
            yield _allows(node.var, ZERO, as_expr(exchanges.MAX_PES - 1)), "it may be any PE"


def _without(shape: ir.Shape, axis: int) -> ir.Shape:
    return shape[:axis] + shape[axis + 1 :]


def _type_rules(node: ir.Node) -> Rules:
    if isinstance(node, ir.Load | ir.Store | ir.ReadScalar | ir.Print) and (ref := node.ref):
        is_scalar = isinstance(node, ir.Print) and not ref.shape
        yield is_scalar or _fits_in_memory(ref.shape), "a view has a size that memory can have"
        yield (ref.dtype.bits == 4) == (ref.buffer.dtype.bits == 4) or not ref.buffer.is_external, "packing is kept"
    match node:
        case ir.Fill(dtype=dtype, value=value) if dtype not in (FP32, FP64):
            low, high = dtype.int_range
            yield low <= value <= high and value == int(value), "its dtype holds its value"
        case ir.Elementwise(opcode="where", operands=(condition, *_)):
            yield condition.dtype is BOOL, "a condition is BOOL"
        case ir.Concat() | ir.Reduce():
            pieces = node.pieces if isinstance(node, ir.Concat) else (node.source,)
            yield (
                0 <= node.axis < len(node.shape) and all(len(x.shape) == len(node.shape) for x in pieces),
                "it has the axis",
            )
            yield {_without(x.shape, node.axis) for x in pieces} == {_without(node.shape, node.axis)}, "other axes stay"
        case ir.Sort(source=source):
            yield node.shape[:-1] == source.shape[:-1] and node.shape[-1] <= source.shape[-1], "it keeps the rows"
            yield proves_at_most(node.valid[-1], source.valid[-1]), "it gives positions of valid elements"
        case ir.Matmul(a=a, b=b):
            yield len(a.shape) == len(b.shape) >= 2 and node.shape == (*a.shape[:-1], b.shape[-1]), "it is M by N"
        case ir.Store(mode="add" | "mul"):
            yield node.ref.dtype in NUMBERS or node.ref.dtype.is_float, "it combines numbers"
        case ir.ReadScalar():
            yield node.ref.dtype in INTEGERS | {BOOL, INT4}, "a scalar is an integer"
            yield len(node.index) == len(node.ref.shape), "an index has an entry for each axis"
        case ir.Allocate():
            yield not node.buffer.is_external, "it makes a local"
        case ir.Print(ref=ir.Ref(shape=shape)):
            yield len(node.valid) == len(shape), "it shows each axis"
        case exchanges.Transfer(window=window, tensor=tensor):
            yield (
                (window.is_external, window.dtype, window.shape) == (True, tensor.dtype, as_exprs(tensor.shape)),
                "a window has its tensor's type",
            )
            yield len(node.offsets) == len(node.extents) == len(window.shape), "a box has each axis"
