"""Records checks: conditions that a call tests as it runs, and raises if they fail."""

from __future__ import annotations

from pypto.error import builtin_name
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved, within
from pypto.ir.dtype import INT64
from pypto.ir.expr import Expr
from pypto.ir.opcodes import result_range
from pypto.language import tiles
from pypto.language.recording import emit

_MAX_DEPTH = 8  # of the operations that a range is followed through


def require(condition: Expr | ir.Tile, error: type[Exception], *message: str | Expr) -> None:
    """Makes the call raise `error` unless `condition` is non-zero, or is a BOOL tile whose valid elements are true."""
    if isinstance(condition, Expr) and (condition := ex.truth(condition)) == ex.ONE:
        return
    emit(ir.Check(condition, builtin_name(error), message))


def require_in_range(
    index: ir.Tile, low: Expr | int, high: Expr | int, *message: str | Expr, error: type[Exception] = IndexError
) -> None:
    """Makes the call raise `error` unless `low <= index < high` for each valid element."""
    low, high = ex.as_exprs([low, high])
    least, most = _value_range(index, _MAX_DEPTH)
    doubts = [("ge", low)] * (not ex.proves_at_most(low, least)) + [("lt", high)] * (
        not ex.proves_at_most(most, high - 1)
    )
    if doubts:
        wide = tiles.cast(index, INT64)
        first, *other = (
            tiles.apply(opcode, wide, tiles.cast(tiles.position(bound, index.shape, index.valid), INT64))
            for opcode, bound in doubts
        )
        require(tiles.apply("and", first, *other) if other else first, error, *message)


def _value_range(tile: ir.Tile, depth: int) -> tuple[Expr, Expr]:
    """The least and the greatest value that a valid element of an integer tile can have."""
    low, high = tile.dtype.int_range
    least, most = ex.as_exprs([low, high] if high <= ex.HIGHEST else [ex.LOWEST, ex.HIGHEST])
    match tile if depth else None:
        case ir.Fill(value=value):
            return ex.as_expr(int(value)), ex.as_expr(int(value))
        case ir.Position(value=value):
            return ex.as_expr(value.low), ex.as_expr(value.high)
        case ir.Sort(source=source):
            return ex.ZERO, source.valid[-1] - 1
        case ir.Remap(source=source, index=index):
            first, last = _value_range(source, depth - 1)
            reads_zeros = unproved(within(index, source.valid))  # outside its source
            return (ex.minimum(first, 0), ex.maximum(last, 0)) if reads_zeros else (first, last)
        case ir.Cast(source=source) if source.dtype.is_int:
            first, last = _value_range(source, depth - 1)
            if least.const <= first.low and last.high <= most.const:
                return first, last
        case ir.Elementwise(opcode="min" | "max" as opcode, operands=operands):
            firsts, lasts = zip(*(_value_range(each, depth - 1) for each in operands), strict=True)
            return ex.build(opcode, *firsts), ex.build(opcode, *lasts)
        case ir.Concat(pieces=pieces):
            firsts, lasts = zip(*(_value_range(each, depth - 1) for each in dict.fromkeys(pieces)), strict=True)
            return ex.minimum(*firsts, 0), ex.maximum(*lasts, 0)
        case ir.Elementwise(opcode=opcode, operands=operands) if tile.dtype.is_int and high <= ex.HIGHEST:
            ranges = (_value_range(each, depth - 1) for each in operands)
            least, most = ex.as_exprs(result_range(opcode, tile.dtype, *((a.low, b.high) for a, b in ranges)))
    return least, most
