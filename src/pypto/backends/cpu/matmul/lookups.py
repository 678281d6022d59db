"""Quantised weights as small codes that are looked up: the pass that finds them, and the choice of their instructions.

In `(codes - 8) * scale`, the 32 weights of a group have 16 values between them. So the arithmetic can be done once, on
a vector of all the codes, and each vector of weights is then a permutation of that table.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pypto.backends.cpu.llvm.values import Value
from pypto.backends.cpu.matmul.specialisation import Specialiser
from pypto.backends.cpu.processor import Processor
from pypto.ir.dtype import BOOL, FP32, HALVES, INT4, MINIFLOATS, UINT8, UINT32, UNSIGNED_OF_SIZE
from pypto.ir.expr import Expr, Var
from pypto.schedule import terms
from pypto.schedule.nodes import Schedule
from pypto.schedule.target import Target
from pypto.schedule.terms import Access, Apply, Constant, Convert, IndexValue, Reinterpret, TableLookup, Term

_SMALLEST_GROUP = 16  # of neighbouring weights that share a table
_GATHER_COST, _DECODE_COST = 3, 8  # instructions for each lane of a gather, and for a vector of 4- or 8-bit floats


def find_lookups(schedule: Schedule, _: Target) -> None:
    """Writes as a `TableLookup` each part of a computed operand in which neighbours differ only by a small code."""
    for group in schedule.groups:
        if isinstance(matmul := group.head, terms.MatmulResult):
            a, b = matmul.operands
            if isinstance(b, terms.ComputedInput):
                b = dataclasses.replace(b, term=_with_lookups(b.term, list(b.ranges)[b.unit_axis]))
                sweep = group.sweeps[0]
                sweep[0] = dataclasses.replace(sweep[0], value=dataclasses.replace(matmul, operands=(a, b)))


def code_bits(term: Term) -> int:
    """Returns the bits that hold every value of `term`, its sign included. 0 unless it is an integer of at most 8."""
    low, high = term.int_range
    bits = max(high, ~low).bit_length() + (low < 0)
    return bits if bits <= 8 and (term.dtype.is_int or term.dtype in (BOOL, INT4)) else 0


def _with_lookups(operand: Term, axis: Var) -> Term:
    neighbour, specialise = Var("neighbour", 0, _SMALLEST_GROUP - 1), Specialiser(axis)

    @functools.cache
    def dominators(term: Term) -> list[Term]:
        """The terms through which all that differs between neighbours reaches `term`, from the lowest up to itself."""
        if any(neighbour in expr.substitute({axis: neighbour.expr}).vars for expr in term.exprs):
            return [term]
        chains = [chain for each in term.inputs if (chain := dominators(each))]
        return [*(x for x in chains[0] if all(x in chain for chain in chains)), term] if chains else []

    def lookups(term: Term) -> dict[Term, Term]:
        indices = {x for each in dominators(term) if isinstance(each, Access) for x in each.inputs}
        codes = {x: code for x in dominators(term)[:-1] if (code := _as_integer(x)).dtype.is_int and code_bits(code)}
        if not codes:
            return {x: found for each in term.inputs if dominators(each) for x, found in visit(each).items()}
        # The lowest leaves most of the work to the table. A codebook's own index makes its table a plain load.
        chosen = min(codes, key=lambda x: (code_bits(codes[x]), x not in indices))
        code, size = codes[chosen], 1 << code_bits(codes[chosen])
        least = -size // 2 if code.int_range[0] < 0 else 0
        index = Var("code", least, least + size - 1)
        value = IndexValue(code.dtype, index.expr)
        entry = specialise(term, {}, {chosen: value if code is chosen else Reinterpret(chosen.dtype, value)})
        return {term: TableLookup(term.dtype, code, index, entry, loc=term.loc)}

    visit = functools.cache(lookups)
    return specialise(operand, {}, visit(operand))


def _as_integer(term: Term) -> Term:
    """Returns the bits of a 4- or 8-bit format that has no arithmetic, and any other term as it is."""
    if term.dtype not in (*MINIFLOATS, INT4):
        return term
    return Apply(UINT8, "and", (Reinterpret(UINT8, term), Constant(UINT8, (1 << term.dtype.bits) - 1)))


@dataclasses.dataclass(eq=False)
class Permutation(Term):
    """The lanes of the vectors in `table` that the low `bits` of `code` number. A short table repeats."""

    code: Term
    bits: int
    table: tuple[Term, ...]

    @property
    def args(self) -> tuple[Term, ...]:
        return self.code, *self.table


class _Step(NamedTuple):
    """A way to get a vector of `term`. Its cost leaves out the steps that it needs."""

    term: Term
    cost: float
    is_table: bool


class Lookups:
    """Turns the lookups of an operand into permutations, or back into arithmetic where that is cheaper.

    An *entry* here is the whole operand, with each lookup's index in place of its code.
    """

    def __init__(self, operand: Term, specialise: Specialiser, lane: Var, processor: Processor) -> None:
        found = [x for x in terms.subterms(operand) if isinstance(x, TableLookup)]
        self._specialise, self._lane, self._processor = specialise, lane, processor
        self._codes = {x.index: x.code for x in found}
        entry = specialise(operand, {}, {x: x.entry for x in found})
        self._entry = specialise(entry, {}, {x: cast for x in terms.subterms(entry) if (cast := _without_half(x))})

    def computed(self) -> Term:
        """Returns the operand with no table."""
        return self._closed(self._entry, {}, set())

    def chosen(self, places: Sequence[dict[Var, Expr]], shortcut: Callable[[Term], Term] | None) -> list[Term]:
        """Returns the operand for each of the vectors at `places`. Those with one entry share its tables."""
        entries = [self._specialise(self._entry, place) for place in places]
        short = {x: shortcut(x) if shortcut else x for x in dict.fromkeys(entries)}
        tables = {x: self._tables(short[x], uses) for x, uses in Counter(entries).items()}
        return [self._closed(short[x], place, tables[x]) for x, place in zip(entries, places, strict=True)]

    def _tables(self, entry: Term, uses: int) -> set[Term]:
        """Returns the parts of `entry` that cost less to look up than to compute, in each of `uses` vectors."""
        lanes = self._lane.high + 1

        def cost_of_table(term: Term) -> float:
            index, *others = self._codes.keys() & term.vars
            fills_lanes = lanes == self._processor.lanes and term.dtype.bytes <= 4 and term.dtype is not BOOL
            if others or self._lane in term.vars or not fills_lanes:
                return math.inf
            # What follows from the index alone is constant, and a read at the index itself is a plain load.
            steps = (x for x in terms.subterms(term) if index in x.vars and (x.inputs if x.exprs else x.vars - {index}))
            vectors = math.ceil((index.high - index.low + 1) / lanes)
            filling = vectors * sum(_cost(x, lanes) for x in steps)
            return _permutation_cost(self._processor, vectors) + 2 * (term.dtype.bytes < 4) + filling / uses

        @functools.cache
        def cheapest(term: Term) -> frozenset[_Step]:
            if term.vars.isdisjoint(self._codes):
                return frozenset()
            computed = frozenset({_Step(term, _cost(term, lanes), False)}).union(*map(cheapest, term.inputs))
            looked_up = frozenset({_Step(term, cost_of_table(term), True)})
            return min(looked_up, computed, key=lambda steps: math.fsum(step.cost for step in steps))

        return {step.term for step in cheapest(entry) if step.is_table}

    def _closed(self, entry: Term, place: dict[Var, Expr], tables: set[Term]) -> Term:
        """Returns `entry` with the codes at `place` for its indices. Its parts in `tables` become permutations."""
        specialise, lanes = self._specialise, self._lane.high + 1
        codes = {index: specialise(code, place) for index, code in self._codes.items() if index in entry.vars}
        replaced: dict[Term, Term] = {}
        for term in terms.subterms(entry):
            if isinstance(term, IndexValue) and term.value.atom in codes:
                replaced[term] = codes[term.value.atom]
            elif term in tables and self._lane in codes[index := next(x for x in codes if x in term.vars)].vars:
                size = index.high - index.low + 1
                slots = ((first + self._lane.expr - index.low) % size + index.low for first in range(0, size, lanes))
                table = tuple(specialise(term, {index: slot}) for slot in slots)
                replaced[term] = Permutation(term.dtype, codes[index], size.bit_length() - 1, table)
        return specialise(entry, {index: specialise.picked(code) for index, code in codes.items()}, replaced)


def _without_half(term: Term) -> Term | None:
    """Returns `term` as one cast, if it widens a 16-bit float that holds a small integer exactly."""
    match term:
        case Convert(source=Convert(source=small) as half) if term.dtype is FP32 and half.dtype in HALVES:
            return Convert(FP32, small) if code_bits(small) else None
    return None


def _cost(term: Term, lanes: int) -> int:
    """Roughly, the instructions for a vector of `term`, without its arguments. A read is a gather."""
    if isinstance(term, Access):
        return _GATHER_COST * lanes
    return _DECODE_COST if isinstance(term, Convert) and term.source.dtype in MINIFLOATS else term.cost


def _reach(processor: Processor) -> int:
    """The vectors of a table that one instruction can choose among."""
    return 4 if processor.is_arm else 2 if processor.has_avx512 else 1


def _permutation_cost(processor: Processor, vectors: int) -> float:
    """Roughly, the instructions that `permuted` takes for a table of so many vectors. SSE2 has no such instruction."""
    each = 2 + min(vectors, 4) if processor.is_arm else {16: 1, 8: 2, 4: math.inf}[processor.lanes]
    count = math.ceil(vectors / _reach(processor))
    return count * each + (count - 1) + (count.bit_length() - 1)  # then the selects, and the tests of their bits


def permuted(table: Sequence[Value], index: Value) -> Value:
    """Returns the lanes of `table` that the low bits of `index` number."""
    dtype, processor = table[0].dtype, index.function.processor
    if dtype is not FP32:
        word = UNSIGNED_OF_SIZE[dtype.bytes]
        wide = permuted([x.bitcast(word).convert(UINT32).bitcast(FP32) for x in table], index)
        return wide.bitcast(UINT32).convert(word).bitcast(dtype)
    size, half = len(table) * processor.lanes, len(table) // 2
    if len(table) > _reach(processor):
        is_upper = index << 32 - (size // 2).bit_length() < 0
        return is_upper.where(permuted(table[half:], index), permuted(table[:half], index))
    # Without the fence, LLVM would permute both factors of a table, and multiply afterwards.
    first, *others = (x.intrinsic(f"arithmetic.fence.{x.suffix}") for x in table)
    if processor.is_arm:
        places = (index & size - 1) * 0x04040404 + 0x03020100  # of each lane's four bytes
        start, *rest = (x.bitcast(UINT8) for x in (first, *others, places))
        return start.intrinsic(f"aarch64.neon.tbl{len(table)}.v16i8", *rest).bitcast(FP32)
    name = {8: "avx2.permps", 16: "avx512.permvar.sf.512", 32: "avx512.vpermi2var.ps.512"}[size]
    return first.intrinsic(f"x86.{name}", index, *others)
