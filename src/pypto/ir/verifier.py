"""Checks the rules that passes and backends rely on. A failure is the compiler's fault, never the user's."""

from __future__ import annotations

from collections.abc import Iterator

from pypto.error import CHECK_ERRORS, InternalError
from pypto.ir import nodes as ir
from pypto.ir.dtype import BF16, BOOL, FP16, FP32, FP64, INT8, INT32
from pypto.ir.exchanges import Create, OnTensor
from pypto.ir.expr import ONE, Expr, as_exprs
from pypto.ir.opcodes import INTEGERS, NUMBERS, OPCODES
from pypto.ir.printer import Printer
from pypto.ir.signature import Signature
from pypto.ir.traverse import defined_variable, operands, variables

ACCUMULATORS = {FP16: FP32, BF16: FP32, FP32: FP32, FP64: FP64, INT8: INT32}

Rules = Iterator[tuple[bool, str]]


def verify(program: ir.Program) -> None:
    _verify_block(program.body, set(Signature(program).variables))


def _verify_block(block: ir.Block, visible: set[object]) -> None:
    defined: list[object] = []
    for node in block:
        used = [node.tensor] if isinstance(node, OnTensor) and not isinstance(node, Create) else []
        in_scope = visible.issuperset([*operands(node), *variables(node), *used])
        for holds, rule in [(in_scope, "operands are in scope"), *_rules(node)]:
            if not holds:
                text = type(node).__name__ if ir.blocks_of(node) else Printer().statement(node)
                raise InternalError(f"invalid IR: `{text}` breaks the rule that {rule}\n{node.loc.render()}")
        defined.append(node.tensor if isinstance(node, Create) else defined_variable(node) or node)
        visible.add(defined[-1])
        for inner in ir.blocks_of(node):
            _verify_block(inner, visible)
        if isinstance(node, ir.Loop):
            visible.remove(node.var)
    visible.difference_update(defined)


def _alike(a: ir.Tile, b: ir.Tile) -> bool:
    return a.shape == b.shape and a.valid == b.valid


def _indexing(index: ir.Index, rank: int, lookups: tuple[ir.Tile, ...], over: ir.Tile) -> Rules:
    bound = {*ir.bind_axes(over.shape, over.valid), *map(ir.lookup, range(len(lookups)))}
    used = {var for at in index for var in at.vars if isinstance(var, ir.Placeholder)}
    yield len(index) == rank, "an index has an entry for each axis"
    yield used <= bound, "an index uses its own axes and lookups"
    yield all(_alike(tile, over) and tile.dtype in INTEGERS for tile in lookups), "lookups are integers in its shape"


def _rules(node: ir.Node) -> Rules:
    if isinstance(node, ir.Tile):
        yield (
            len(node.shape) == len(node.valid) > 0 and all(size > 0 for size in node.shape),
            "a tile has axes, none empty",
        )
    match node:
        case ir.Position():
            yield node.dtype in INTEGERS, "a position is an integer"
            yield from _indexing((node.value,), 1, (), node)
        case ir.Load():
            yield node.dtype is node.ref.dtype, "a load keeps the dtype"
            yield from _indexing(node.index, len(node.ref.shape), node.lookups, node)
        case ir.Remap():
            yield node.dtype is node.source.dtype, "a remap keeps the dtype"
            yield from _indexing(node.index, len(node.source.shape), node.lookups, node)
        case ir.Store():
            yield node.value.dtype is node.ref.dtype, "a store keeps the dtype"
            yield from _indexing(node.index, len(node.ref.shape), node.lookups, node.value)
        case ir.Move():
            same = node.buffer.dtype is node.value.dtype and node.buffer.shape == as_exprs(node.value.shape)
            yield same and not node.buffer.is_external, "a move fills a local of the value's type"
        case ir.Loop(until=ir.Register()):
            yield any(isinstance(x, ir.Set) and x.register is node.until for x in node.body), "the body sets `until`"
        case ir.Check():
            yield isinstance(node.condition, Expr) or node.condition.dtype is BOOL, "a check is of truth values"
            yield node.error in CHECK_ERRORS, "a check raises a built-in exception"
        case ir.Concat():
            yield node.is_full, "a concat is wholly valid"
            yield all(piece.is_full and piece.dtype is node.dtype for piece in node.pieces), "pieces are whole"
            yield sum(piece.shape[node.axis] for piece in node.pieces) == node.shape[node.axis], "pieces fill the axis"
        case ir.Elementwise():
            opcode, last = OPCODES[node.opcode], node.operands[-1]
            data = node.operands[1:] if node.opcode == "where" else node.operands
            yield len(node.operands) == opcode.arity, "an opcode gets its number of operands"
            yield all(_alike(operand, node) for operand in node.operands), "operands have the result's extents"
            yield last.dtype in opcode.dtypes and {x.dtype for x in data} == {last.dtype}, "the dtypes suit the opcode"
            yield node.dtype is (BOOL if opcode.gives_bool else last.dtype), "the result has the opcode's dtype"
        case ir.Cast():
            yield _alike(node, node.source) and node.dtype is not node.source.dtype, "a cast changes the dtype alone"
        case ir.Bitcast():
            yield _alike(node, node.source) and node.dtype.bytes == node.source.dtype.bytes, "a bitcast keeps the size"
        case ir.Reduce():
            kept = tuple(ONE if axis == node.axis else extent for axis, extent in enumerate(node.source.valid))
            yield node.valid == kept and node.shape[node.axis] == 1, "a reduction keeps the other axes"
            yield node.dtype is node.source.dtype and node.dtype in NUMBERS, "a reduction is of numbers"
        case ir.Scan():
            yield _alike(node, node.source) and node.dtype is node.source.dtype in NUMBERS, "a scan is of numbers"
        case ir.Sort():
            yield node.valid[:-1] == node.source.valid[:-1] and node.dtype is INT32, "a sort gives positions by row"
            yield node.source.dtype in NUMBERS, "a sort is of numbers"
        case ir.Matmul():
            a, b = node.a, node.b
            yield a.dtype is b.dtype, "the operands have one dtype"
            yield ACCUMULATORS.get(a.dtype) is node.dtype, "a matmul has its accumulator's dtype"
            yield a.valid[-1] == b.valid[-2] and a.valid[:-2] == b.valid[:-2], "the operands agree on batch and K"
            yield node.valid == (*a.valid[:-1], b.valid[-1]), "a matmul is valid on M and N"
