"""What the CPU backend makes of a kernel, told by source line."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import torch

from pypto import forks
from pypto.backends.cpu.codegen import kernels, memory
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.processor import host
from pypto.backends.cpu.runtime import arena
from pypto.backends.cpu.scheduling import target_for
from pypto.backends.scratch import aligned, room_for
from pypto.error import value_error
from pypto.ir import names
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.exchanges import ClearCounters, Create, Exchange, Signal, Wait
from pypto.ir.expr import Expr, as_expr, as_exprs, product
from pypto.ir.extents import Size
from pypto.ir.location import Location
from pypto.ir.printer import print_program
from pypto.ir.signature import Signature
from pypto.ir.traverse import loops_around
from pypto.passes.pipeline import optimise
from pypto.runtime import routing
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Nest, Pack, Schedule
from pypto.schedule.pipeline import schedule
from pypto.schedule.printer import print_schedule
from pypto.schedule.target import Target
from pypto.tools import sources, units
from pypto.tools.lines import MAX_SOURCE_WIDTH
from pypto.tools.reasons import Reason, Reasons, has_little_work, is_inspected, remedy_for

LISTINGS = ("ir", "llvm", "assembly", "triton", "schedule")
BUFFERS_LISTED = 5


def explain(
    program: ir.Program, pattern: AliasPattern, backend: str, extents: Sequence[int], show: str | Collection[str] = ()
) -> str:
    """Returns the text of `kernel.explain`. `extents` are the call's dynamic sizes, and `show` names listings."""
    show = [show] if isinstance(show, str) else show
    if unknown := [name for name in show if name not in LISTINGS]:
        value_error(f"explain can show {', '.join(map(repr, LISTINGS))}, but not {unknown[0]!r}")
    # The account by source line is of the CPU's threads and scratch.
    sections = [] if backend == "triton" else ["\n".join(Explanation(program, pattern, extents).lines()) + "\n"]
    target = target_for(host())
    if backend == "triton" or "triton" in show:
        routing.require_triton()
        with forks.importing:
            from pypto.backends.triton import compiler, device, plan

        target = plan.target_for(device.DEFAULT_GPU) if backend == "triton" else target
        sections.append(f"== Triton ==\n{compiler.source_of(program, pattern)}")
    for listing in ("ir", "schedule"):
        sections += _after_each_pass(program, pattern, target, listing) if listing in show else ()
    if "llvm" in show or "assembly" in show:
        module = kernels.generate(schedule_for(host(), program, pattern), host())
        sections += [f"== LLVM IR ==\n{module.text()}"] if "llvm" in show else []
        sections += [f"== Assembly ==\n{machine_code.assembly(module)}"] if "assembly" in show else []
    return "\n".join(sections)


def _after_each_pass(program: ir.Program, pattern: AliasPattern, target: Target, listing: str) -> list[str]:
    sections = [f"== IR as recorded ==\n{print_program(program, locations=True)}"] if listing == "ir" else []

    def note(name: str, result: ir.Program | Schedule) -> None:
        if listing == "ir" and isinstance(result, ir.Program):
            sections.append(f"== IR after {name} ==\n{print_program(result, locations=True)}")
        elif listing == "schedule" and isinstance(result, Schedule):
            sections.append(f"== Schedule after {name} ==\n{print_schedule(result)}")

    schedule(optimise(program, pattern, note), target, note)
    return sections


class Explanation:
    def __init__(self, program: ir.Program, pattern: AliasPattern, extents: Sequence[int]) -> None:
        self._schedule = schedule_for(host(), program, pattern)
        self._layout = memory.HostScratch(self._schedule)
        self._reasons = Reasons(self._schedule, host())
        self._sizes = dict(zip(Signature(program).size_variables, as_exprs(extents), strict=True))
        self._inner_levels = {loop for nest in self._schedule.nests.values() for loop in nest.loops[1:]}

    def lines(self) -> Iterator[str]:
        program, aliases = self._schedule.program, self._schedule.aliases
        parameters = (f"{names.listed(x.name)}: {x.dtype.label}{self._shape(x.shape)}" for x in program.parameters)
        yield f"kernel {program.name}({', '.join(parameters)})"
        for buffer in program.parameters:
            if (other := aliases.group(buffer)) is not buffer:
                yield f"`{buffer.name}` overlaps `{other.name}` in this call, which can limit fusion and threads"
        yield ""
        yield from self._block(program.body) if program.body else ["it writes no argument, so it does nothing"]
        yield ""
        yield from self._scratch()

    def _extent(self, extent: Expr) -> str:
        """Returns an extent's value in this call, or else its bound."""
        extent = extent.substitute(self._sizes)
        return str(extent.const) if extent.is_const else f"<={extent.high}" if extent.high < 1 << 24 else "?"

    def _in_this_call(self, size: Size) -> int:
        return as_expr(size).substitute(self._sizes).const

    def _shape(self, extents: Sequence[Expr]) -> str:
        return f"[{', '.join(map(self._extent, extents))}]"

    def _block(self, block: ir.Block) -> Iterator[str]:
        """Yields a block's lines. Repeated nodes, as from an unrolled Python loop, are listed once with a count."""
        for lines, repeats in itertools.groupby(filter(None, (list(self._node(node)) for node in block))):
            count = len(list(repeats))
            yield from (f"{lines[0]}  ({count} times)", *lines[1:]) if count > 1 else lines

    def _node(self, node: ir.Node) -> Iterator[str]:
        match node:
            case Group():
                yield self._group(node)
                for loc, operations in sources.operations(node).items():
                    yield f"    {_quoted(loc)}  -> {', '.join(operations)}"
                yield from (f"    * {reason.text}" for reason in self._reasons.of_group(node))
            case ir.Loop():
                yield _quoted(node.loc)
                yield from _indented([*self._loop(node), *self._block(node.body)])
            case ir.If():
                then, otherwise = list(self._block(node.then)), list(self._block(node.otherwise))
                if then or otherwise:
                    yield f"{_quoted(node.loc)}  -> a run-time branch"
                    yield from _indented(then)
                    yield from ["otherwise:", *_indented(otherwise)] if otherwise else ()
            case ir.Print(ref=None):  # the last of those that one call makes
                yield f"{_quoted(node.loc)}  -> prints, and nothing is fused across it"
            case Pack():
                when = "at the first call" if node.kept_at else "if the loop is long enough"
                yield f"packs the right operand of the matmul at {sources.place(node.loc)}, {when}"
            case Exchange() if action := _action(node):
                yield f"{_quoted(node.loc)}  -> {action}"
            case ir.Copy():
                source, target = map(sources.tensor, (node.source, node.target))
                yield f"{_quoted(node.loc)}  -> copies all of {source} to {target}"
            case ir.Allocate():
                action = "allocates and zeroes {} each time" if node.buffer.addressed else "takes scratch for {}"
                yield f"{_quoted(node.loc)}  -> {action.format(sources.tensor(node.buffer))}"

    def _trips(self, loop: ir.Loop) -> str:
        trips = loop.trips.substitute(self._sizes)
        count = f"{'at most ' * bool(loop.until)}{units.counted(trips.const, 'iteration')}, "
        return count if trips.is_const and trips.const != ir.ENDLESS else ""

    def _loop(self, loop: ir.Loop) -> Iterator[str]:
        reasons = self._reasons.of_loop(loop)
        yield f"# {self._trips(loop)}{self._verdict(loop, reasons)}"
        in_verdict = 1 if loop in self._schedule.why_serial else 0
        yield from (f"* {reason.text}" for reason in reasons[in_verdict:])
        if remedy := remedy_for(reasons):
            yield f"* remedy: {remedy}"

    def _verdict(self, loop: ir.Loop, reasons: list[Reason]) -> str:
        if loop in self._inner_levels:
            return "parallel together with the loop around it"
        nest = self._schedule.nests.get(loop)
        return _how_parallel(nest) if nest else f"in order: {reasons[0].text}"

    def _group(self, group: Group) -> str:
        head, column = group.head, max((stage.column for stage in group.stages), key=lambda axis: axis.limit)
        if isinstance(head, terms.MatmulResult):
            a, b = (*head.extents[:-1], head.depth), (head.depth, head.extents[-1])
            what = f"matmul {self._shape(a)} @ {self._shape(b)}"
        else:
            extents = product(axis.extent for axis in group.rows), column.extent
            what = f"transpose to {self._shape(head.extents)}" if head else f"loop nest over {self._shape(extents)}"
        notes = [f"{len(group.sweeps)} passes along each row"] if len(group.sweeps) > 1 else []
        if not group.rows_are_independent:
            notes.append("on one thread because rows may write the same place")
        return ", ".join([what, *notes])

    def _room(self, buffer: ir.Buffer) -> int | None:
        """Returns a buffer's bytes in this call, or None if they depend on data."""
        shape = tuple(extent.substitute(self._sizes) for extent in buffer.shape)
        return int(room_for(shape, buffer.dtype)) if all(extent.is_const for extent in shape) else None

    def _most_allocated(self, block: ir.Block, among: Collection[ir.Buffer]) -> int:
        """Returns the most bytes that these buffers take at once. Each lives to the end of its block."""
        held = most = 0
        for node in block:
            if isinstance(node, ir.Allocate) and node.buffer in among:
                held += self._room(node.buffer) or 0
            most = max(most, held, *(held + self._most_allocated(inner, among) for inner in ir.blocks_of(node)))
        return most

    def _scratch(self) -> Iterator[str]:
        layout, body, nests = self._layout, self._schedule.program.body, self._schedule.nests
        allocations = [(node, loops) for node, loops in loops_around(body) if isinstance(node, ir.Allocate)]
        is_private = {buffer: owner is not None for buffer, owner in layout.owners.items()}
        is_private |= {node.buffer: any(loop in nests for loop in loops) for node, loops in allocations}
        if not (layout.shared_bytes or layout.worker_bytes or allocations):
            yield "scratch: none"
            return
        shared, each = (
            self._in_this_call(size) + self._most_allocated(body, {x for x in is_private if is_private[x] is kind})
            for size, kind in ((layout.shared_bytes, False), (layout.worker_bytes, True))
        )
        sizes, threads = {x: self._room(x) for x in is_private}, units.counted(torch.get_num_threads(), "thread")
        more = ", and more that depends on data" * (None in sizes.values())
        yield f"scratch: {units.size(shared)} shared, and {units.size(each)} for each of up to {threads}{more}"
        writers = {node.buffer: node.loc for node, _ in allocations}
        writers |= {stage.target.buffer: stage.loc for group in self._schedule.groups for stage in group.stages}
        largest = sorted(sizes.items(), key=lambda item: math.inf if item[1] is None else item[1], reverse=True)
        for buffer, size in largest[:BUFFERS_LISTED]:
            whose, amount = "per thread" if is_private[buffer] else "shared", "?" if size is None else units.size(size)
            origin = f"written at {sources.place(writers[buffer])}" if buffer in writers else "a packed matmul operand"
            name = f"{names.described(buffer.name)}, " * (buffer in writers and buffer.name not in names.UNNAMED)
            yield f"    {amount:>10}  {whose:<10}  {buffer.dtype.label}{self._shape(buffer.shape)}, {name}{origin}"
        if working := self._in_this_call(layout.worker_bytes - aligned(layout.private.size, arena.PAGE)):
            yield f"    {units.size(working):>10}  per thread  rows in flight, and room for matmul, transpose and sort"


def _action(node: Exchange) -> str | None:
    """Returns what an exchange does, in words. None for a transfer, which is listed with its group."""
    match node:
        case Create():
            return "zeroes a symmetric tensor, and waits until every PE has"
        case Signal():
            return "signals every PE" if node.pe is None else "signals"
        case Wait():
            return "waits"
    return "zeroes the counters" if isinstance(node, ClearCounters) else None


def _how_parallel(nest: Nest) -> str:
    if has_little_work(nest):
        return "independent, but too little work to wake a second thread"
    if is_inspected(nest):
        return "parallel if a check before the loop finds that no iteration writes what another touches"
    return "parallel: no iteration writes what another touches"


def _quoted(loc: Location) -> str:
    return f"{sources.place(loc)}  {units.shortened(loc.text, MAX_SOURCE_WIDTH)}".rstrip()


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
