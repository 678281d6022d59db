"""Packs the right operand of a matmul once, ahead of the loops through which it stays the same, or of all launches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from pypto.backends.cpu.matmul import dispatch
from pypto.backends.cpu.processor import Processor
from pypto.backends.scratch import ALIGNMENT, aligned
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import UINT8
from pypto.ir.frozen import FrozenProgram
from pypto.ir.traverse import variables_of
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Pack, Schedule, memory_written
from pypto.schedule.target import Target

# Packing ahead pays if the copy stays in L2, if each iteration has few rows to spread its own packing over, or if there
# are many iterations.
SMALL_BYTES, FEW_ROWS, FEW_TRIPS, MANY_TRIPS = 512 << 10, 64, 3, 16


def packing_pass(processor: Processor) -> Callable[[Schedule, Target], None]:
    def pack_operands(schedule: Schedule, _: Target) -> None:
        if isinstance(schedule.program, FrozenProgram):
            _pack_frozen_operands(schedule.program, schedule.groups, processor)
        _pack_invariant_operands(schedule, processor)

    return pack_operands


def _pack_frozen_operands(program: FrozenProgram, groups: list[Group], processor: Processor) -> None:
    packs, end = list[Pack](), 0
    frozen, kept = {program.parameters[number] for number in program.frozen}, program.parameters[-1]
    for group in groups:
        if isinstance(matmul := group.head, terms.MatmulResult) and (placing := _placing(matmul)):
            size, start = dispatch.packed_bytes(processor, matmul) * math.prod(matmul.shape[:-2]), end + ALIGNMENT
            is_fixed = placing[0] in frozen and all(each.is_const for each in placing[1])
            is_fixed &= all(stride != ex.ZERO for stride in placing[1][1 : len(matmul.shape) - 1])  # else B is repeated
            if is_fixed and isinstance(size, int) and 0 < size <= kept.bytes.const - start:
                group.pack = Pack(matmul, kept, ex.ONE, kept_at=start, kept_bytes=size, loc=group.loc)
                packs.append(group.pack)
                end = start + int(aligned(size))
    for pack, following in itertools.pairwise(packs):
        pack.following = following
    program.body[:0] = packs


def _pack_invariant_operands(schedule: Schedule, processor: Processor) -> None:
    nest_of = {loop: nest for nest in schedule.nests.values() for loop in nest.loops[1:]}

    def visit(block: ir.Block, loops: list[ir.Loop], may_move: int) -> None:
        """Considers each matmul in `block`. Packing may be hoisted out of the innermost `may_move` loops."""
        for node in list(block):
            if isinstance(node, ir.Loop):
                homes[node] = block
                visit(node.body, [*loops, node], may_move + 1)
            elif isinstance(node, Group) and isinstance(node.head, terms.MatmulResult) and not node.pack:
                consider(node, node.head, loops, may_move)
            for arm in ir.blocks_of(node) if isinstance(node, ir.If) else ():
                visit(arm, loops, 0)

    def consider(group: Group, matmul: terms.MatmulResult, loops: list[ir.Loop], may_move: int) -> None:
        size, placing = dispatch.packed_bytes(processor, matmul), _placing(matmul)
        if not (size and placing) or math.prod(matmul.shape[:-2]) > 1:
            return
        for depth in range(len(loops) - may_move, len(loops)):
            loop = loops[depth]
            varying, written = changed_by(loop)
            if schedule.aliases.group(placing[0]) not in written and not any(x.vars & varying for x in placing[1]):
                trips = ex.product(ex.clamp(x.trips, MANY_TRIPS) for x in loops[depth:] if not x.trips.vars & varying)
                is_small = ex.at_most(*ex.as_exprs([size, SMALL_BYTES]))
                is_cheap = ex.ONE if matmul.shape[-2] <= FEW_ROWS else is_small
                pays = ex.at_most(ex.select(is_cheap, *ex.as_exprs([FEW_TRIPS, MANY_TRIPS])), trips)
                if pays != ex.ZERO:
                    buffer = ir.Buffer("packed", UINT8, (ex.as_expr(size),))
                    group.pack = pack = Pack(matmul, buffer, pays, loc=group.loc)
                    if nest := nest_of.get(loop):
                        pack.once_in = loop
                        nest.loops[-1].body.insert(0, pack)
                    else:
                        homes[loop].insert(homes[loop].index(loop), pack)
                    if depth:
                        schedule.scopes[pack.buffer] = loops[depth - 1]
                return

    changed_by = functools.cache(lambda loop: (variables_of([loop]), memory_written(loop.body, schedule.aliases)))
    homes: dict[ir.Loop, ir.Block] = {}
    visit(schedule.program.body, [], 0)


def _placing(matmul: terms.MatmulResult) -> tuple[ir.Buffer, ir.Index] | None:
    """Returns the right operand's buffer, and all that says which elements it has. None unless it is read there."""
    operand = matmul.operands[1]
    if not isinstance(operand, terms.RoutineInput) or operand.padded is not None:
        return None
    tile = operand.direct
    return tile.access.buffer, (tile.start, *tile.strides, matmul.extents[-1], matmul.depth, *matmul.extents[:-2])
