"""One element of a tile as an expression over loop variables, with every index map composed down to memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.bounds import Mask, extremes, stride_of, unproved
from pypto.ir.dtype import BOOL, INT32, INT64, DataType
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.extents import Size, largest
from pypto.ir.location import NOWHERE, Location
from pypto.ir.opcodes import OPCODES, Range, Rounding, result_range, wrapped_range


@dataclass(eq=False)
class Term:
    dtype: DataType
    loc: Location = field(default=NOWHERE, kw_only=True)  # of the user's arithmetic or view, for reports

    @property
    def args(self) -> tuple[Term, ...]:
        return ()

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return ()

    @property
    def cost(self) -> int:
        """Roughly, the vector instructions that this takes, without its arguments."""
        return 1

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*(arg.vars for arg in self.args), *(expr.vars for expr in self.exprs))

    @property
    def inputs(self) -> tuple[Term, ...]:
        """Its arguments, and the terms that serve as its indices."""
        picked = {var for expr in self.exprs for var in expr.vars if isinstance(var, Indirect)}
        return *(var.term for var in sorted(picked, key=lambda var: -var.age)), *self.args

    @cached_property
    def int_range(self) -> Range:
        """Bounds on an integer term, whatever memory holds."""
        match self if self.dtype.is_int else None:
            case Constant(value=value):
                return wrapped_range(self.dtype, (int(value), int(value)))
            case IndexValue(value=expr):
                return wrapped_range(self.dtype, (expr.low, expr.high))
            case Apply(opcode=opcode):
                return result_range(opcode, self.dtype, *(x.int_range for x in self.args))
            case Select() | Convert() if self.args[0].dtype.is_int:
                return wrapped_range(self.dtype, *(x.int_range for x in self.args))
            case Masked(source=source):
                return wrapped_range(self.dtype, source.int_range, (0, 0))
        return self.dtype.int_range


class Indirect(ir.Lookup):
    """An index that is the value of a term, as in a gather. Its `vars` include the term's."""

    __slots__ = ("term",)

    def __init__(self, term: Term) -> None:
        low, high = term.int_range
        super().__init__("picked", *((low, high) if high <= ex.HIGHEST else ()))
        self.term, self.vars = term, self.vars | term.vars


@dataclass(eq=False)
class Constant(Term):
    value: float


@dataclass(eq=False)
class IndexValue(Term):
    value: Expr

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(eq=False)
class Access(Term):
    """`ref[index]`. Where the mask fails, a read gives zero and a write is skipped."""

    ref: ir.Ref
    index: ir.Index
    mask: Mask

    @property
    def buffer(self) -> ir.Buffer:
        return self.ref.buffer

    @cached_property
    def address(self) -> Expr:
        """The offset in elements. Divisions and remainders that a reshape left are cancelled where they can be."""
        flat = self.ref.offset(self.index)
        joined = _without_remainders(_without_remainders(flat, self.ref.shape), self.ref.shape)  # of a remainder too
        is_simpler = len(joined.terms) < len(flat.terms) or all(isinstance(x, Var) for x, _ in joined.terms)
        return joined if is_simpler else flat

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.address, *self.mask)


def _without_remainders(flat: Expr, extents: ir.Index) -> Expr:
    """Writes each `a % b` as `a - a // b * b`. That is wrong only if `b` is 0, and then `extents` has no element."""
    for atom, weight in flat.terms:
        parts = ex.factors(atom)
        remainders = (x for x in parts if isinstance(x, Op) and x.kind == "mod")
        if remainder := next(
            (x for x in remainders if x.args[1] in extents or (x is atom and x.args[1].is_const)), None
        ):
            parts.remove(remainder)
            (dividend, divisor), scale = remainder.args, ex.product(x.expr for x in parts) * weight
            flat += (dividend - dividend // divisor * divisor - remainder.expr) * scale
    return flat


@dataclass(eq=False)
class Apply(Term):
    opcode: str
    operands: tuple[Term, ...]

    @property
    def args(self) -> tuple[Term, ...]:
        return self.operands

    @property
    def cost(self) -> int:
        return OPCODES[self.opcode].cost


@dataclass(eq=False)
class Unary(Term):
    source: Term

    @property
    def args(self) -> tuple[Term, ...]:
        return (self.source,)


@dataclass(eq=False)
class Convert(Unary):
    rounding: Rounding = Rounding.EVEN
    saturate: bool = False

    @property
    def cost(self) -> int:
        return 2 if self.dtype.bytes >= self.source.dtype.bytes else 8


@dataclass(eq=False)
class Reinterpret(Unary):
    pass


@dataclass(eq=False)
class Masked(Unary):
    """The source, or zero where the mask fails."""

    mask: Mask

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.mask


@dataclass(eq=False)
class Select(Term):
    """`first` where the condition is not negative, and else `second`: an element of a concatenation."""

    condition: Expr
    first: Term
    second: Term

    @property
    def args(self) -> tuple[Term, ...]:
        return self.first, self.second

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(eq=False)
class Fold(Unary):
    """The source, combined over `var in range(extent)`."""

    combiner: ir.Combiner
    var: Var
    extent: Expr

    @cached_property
    def vars(self) -> frozenset[Var]:
        return (self.source.vars - {self.var}) | self.extent.vars


@dataclass(eq=False)
class TableLookup(Term):
    """A small code, looked up: `entry`, with `index` set to `code`. The table has an entry for each value of `index`.

    Those are the signed or unsigned integers of up to 8 bits. The entry may read a codebook, or a group's scale.
    """

    code: Term
    index: Var
    entry: Term

    @property
    def args(self) -> tuple[Term, ...]:
        return self.code, self.entry

    @cached_property
    def vars(self) -> frozenset[Var]:
        return self.code.vars | (self.entry.vars - {self.index})


@dataclass(eq=False)
class StridedTile:
    """A tile that can be read in place: `ref`'s element `start + sum(position * stride)`."""

    access: Access
    start: Expr
    strides: ir.Index
    ranges: dict[Var, Expr]  # the positions that `access` is written over, with their extents


@dataclass(eq=False)
class RoutineInput:
    """An operand of a library routine. Unless it `fits` in its buffer, a zero-padded copy is made and read instead."""

    direct: StridedTile
    unit_axis: int
    fits: Expr
    padded: StridedTile | None

    @property
    def term(self) -> Term:
        return self.direct.access

    @property
    def ranges(self) -> dict[Var, Expr]:
        return self.direct.ranges

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.direct.access, self.padded.access) if self.padded else (self.direct.access,)


@dataclass(eq=False)
class ComputedInput:
    """A matmul's right operand that is never stored. Its memory is nearest to dense along `unit_axis`."""

    term: Term
    ranges: dict[Var, Expr]  # its positions, with their extents
    unit_axis: int

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.term,)


@dataclass(eq=False)
class GatheredInput(RoutineInput):
    """A matmul's left operand whose address is a part for the row plus a part for K, as a convolution's windows are.

    Each part is in a table of offsets in bytes, and takes the place of that stride.
    """

    tables: tuple[Access, Access]

    @property
    def parts(self) -> tuple[Term, ...]:
        return (self.direct.access, *self.tables)


@dataclass(eq=False)
class RoutineResult(Term):
    """An element of what a library routine computes, a block at a time. It is always a stage's whole value."""

    name: ClassVar[str]
    operands: tuple[RoutineInput | ComputedInput, ...]
    shape: ir.Shape
    extents: ir.Index
    position: ir.Index

    @property
    def args(self) -> tuple[Term, ...]:
        return tuple(part for operand in self.operands for part in operand.parts)

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*(at.vars for at in self.position))


@dataclass(eq=False)
class MatmulResult(RoutineResult):
    """An element of a matmul. The first operand has unit stride along K, and the second along K or N."""

    name = "matmul"
    depth: Expr
    declared_depth: Size  # of the operands' shapes

    @property
    def max_depth(self) -> int:
        return largest(self.declared_depth)


@dataclass(eq=False)
class TransposeResult(RoutineResult):
    """An element of a transpose. Its one operand has unit stride along the last axis but one."""

    name = "transpose"


def subterms(*roots: Term, into_routines: bool = True) -> Iterator[Term]:
    """Each term below the roots once, those that serve as indices too."""
    seen: set[Term] = set()
    work = list(reversed(roots))
    while work:
        if (term := work.pop()) not in seen:
            seen.add(term)
            yield term
            if into_routines or not isinstance(term, RoutineResult):
                work += reversed(term.inputs)


def masked(term: Term, mask: Mask) -> Term:
    if isinstance(term, Access) and mask:
        return Access(term.dtype, term.ref, term.index, unproved(term.mask + mask), loc=term.loc)
    return Masked(term.dtype, term, mask) if mask else term


def strided_tile(term: Term, ranges: dict[Var, Expr], shape: ir.Shape) -> StridedTile | None:
    """Returns `term` as a strided tile, or None if it is not one.

    An axis of extent 1 could have any stride, and gets 1.
    """
    if not isinstance(term, Access) or term.buffer.is_packed or any(isinstance(var, Indirect) for var in term.vars):
        return None
    strides = []
    for var, size in zip(ranges, shape, strict=True):
        stride = stride_of(term.address, var, frozenset(ranges)) if size > 1 else ex.ONE
        if stride is None or stride.high < 0:
            return None
        strides.append(stride)
    if not all(extremes(condition, ranges) for condition in term.mask):
        return None
    return StridedTile(term, term.address.substitute(dict.fromkeys(ranges, ex.ZERO)), tuple(strides), ranges)


def chosen(condition: Expr, first: Callable[[], Term], second: Callable[[], Term]) -> Term:
    if ex.proves_nonneg(condition) or ex.proves_nonneg(-1 - condition):
        return first() if ex.proves_nonneg(condition) else second()
    term = first()
    return Select(term.dtype, condition, term, second())


def spread(term: Term, var: Var) -> int:
    """Roughly, the bytes of memory that `term` passes over as `var` takes its first steps."""
    steps, total = min(var.high, 32), 0
    for access in (each for each in subterms(term) if isinstance(each, Access) and var in each.vars):
        # A variable without a useful bound is taken to be a size, of 256.
        others = {x: ex.as_expr(256 if x.high >= ir.MAX_EXTENT else max(x.low, 0)) for x in access.vars}
        first, last = (access.address.substitute(others | {var: ex.as_expr(at)}) for at in (0, steps))
        total += min(abs((last - first).const) * access.dtype.bytes * 32 // max(steps, 1), 1 << 11)
    return total if steps else ex.HIGHEST


def holds_throughout(mask: Mask, ranges: dict[Var, Expr]) -> Expr:
    """Returns 1 if a linear mask holds at every position. Both ends are tested, in case one wraps."""
    return ex.minimum(1, *(ex.is_nonneg(end) for condition in mask for end in extremes(condition, ranges) or ()))


def sort_key(value: Term, descending: bool) -> Term:
    """Returns a signed integer key that is greatest for the value that sorts first."""
    dtype = INT64 if value.dtype.bytes == 8 else INT32
    lowest, highest = (Constant(dtype, end) for end in dtype.int_range)
    key: Term
    if value.dtype.is_float:
        # Adding zero turns -0.0 into 0.0. The bits of a negative number count the wrong way.
        bits = Reinterpret(dtype, Apply(value.dtype, "add", (value, Constant(value.dtype, 0.0))))
        flip = Apply(dtype, "and", (Apply(dtype, "shr", (bits, Constant(dtype, dtype.bits - 1))), highest))
        key = Apply(dtype, "where", (Apply(BOOL, "ne", (value, value)), highest, Apply(dtype, "xor", (bits, flip))))
    elif value.dtype.bytes < dtype.bytes:
        key = Convert(dtype, value)
    else:
        key = value if value.dtype is dtype else Apply(dtype, "xor", (Reinterpret(dtype, value), lowest))
    return key if descending else Apply(dtype, "not", (key,))
