"""A whole kernel as one native function, with a function of its own for each group and each parallel nest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from pypto.backends.cpu.codegen import estimates, groups, host, printing
from pypto.backends.cpu.codegen.exchanges import ExchangeWriter
from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.codegen.groups import Outlined
from pypto.backends.cpu.codegen.inspectors import outline_estimator, outline_inspector
from pypto.backends.cpu.codegen.memory import HostScratch
from pypto.backends.cpu.codegen.routines import RoutineCalls, pack_ahead
from pypto.backends.cpu.codegen.statements import Statements
from pypto.backends.cpu.llvm.builder import Module, NativeFunction
from pypto.backends.cpu.llvm.float_mode import keeping_subnormals
from pypto.backends.cpu.llvm.values import Pointer, Value
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.runtime import threads
from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL, INT64
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import Expr
from pypto.ir.signature import Signature
from pypto.ir.sizes import TOO_MANY, byte_count
from pypto.ir.traverse import variables_of
from pypto.schedule.nodes import Group, Nest, Pack, Schedule, work_of

ENTRY = "kernel"


def generate(schedule: Schedule, processor: Processor) -> Module:
    program, layout, module = schedule.program, HostScratch(schedule), Module(processor)
    f, signature = NativeFunction(module, returns="i64"), Signature(program)
    frame = Frame(f, variables_of(program.body).union(signature.variables), None)
    frame.receive(signature)
    workers = host.thread_count(f) if work_of(program.body) >= 2 * threads.GRAIN else f.i64(1)
    parts = layout.shared_bytes, layout.worker_bytes
    shared, each = (frame.size(min(part, TOO_MANY) if isinstance(part, int) else part) for part in parts)
    if isinstance(shared, int) and isinstance(each, int):
        most_workers: Value | int = (TOO_MANY - shared) // max(each, 1)
    else:
        most_workers = (f.i64(TOO_MANY) - shared) / (f.i64(0) + each).max(1)
    size = (workers > most_workers).choose(TOO_MANY, workers * each + shared)
    needs_arena = bool(layout.shared_bytes or layout.worker_bytes)
    arena = host.acquire(f, size) if needs_arena else f.zeros()
    with f.when(arena.as_int().eq(0)):
        f.leave(size)
    frame.buffers |= {buffer: arena + frame.size(offset) for buffer, offset in layout.shared.offsets.items()}
    status = f.stack(host.STATUS_BYTES)
    f.store_all(status, [0, 0])
    body = Body(frame, program.body, schedule, layout, Resources(arena + shared, workers, status))
    body.held += [(f.library(host.RELEASE), arena)] if needs_arena else []
    body.block(program.body)
    body.leave()
    module.add(keeping_subnormals(f), ENTRY)
    return module


class Resources(NamedTuple):
    """A function's resources: its worker's scratch, the threads that it may use, and where a failure goes."""

    scratch: Pointer
    threads: Value
    status: Pointer


class Body(Statements):
    def __init__(
        self, frame: Frame, block: ir.Block, schedule: Schedule, layout: HostScratch, resources: Resources
    ) -> None:
        super().__init__(frame, block)
        self._schedule, self._layout, self._resources = schedule, layout, resources
        self._records: dict[tuple[int, bool], Pointer] = {}
        self._poller = host.Poller(frame.function, resources.status)
        self._exchanges = ExchangeWriter(frame, resources.status, self.leave)
        self.held: list[tuple[str, Pointer]] = []  # memory, with the routine that gives it back

    def leave(self) -> None:
        """Gives back what memory is held, and returns."""
        for release, memory in self.held:
            self.f.call(release, memory)
        self._return()

    def _return(self) -> None:
        self.f.leave(self._resources.status.load(INT64))

    def loop(self, loop: ir.Loop, trips: Value) -> None:
        may_go_on = functools.partial(self._poller.may_go_on, work_of(loop.body))
        with self._iterations(loop, trips, may_go_on) as self.frame.values[loop.var]:
            self.block(loop.body)

    def _iterations(self, loop: ir.Loop, trips: Value, may_go_on: Callable[[], Value]) -> AbstractContextManager[Value]:
        return self.counting(loop, trips, may_go_on)

    def _record(self, callee: Frame, is_second: bool = False) -> Pointer:
        """Returns a filled record for `callee`. Records of about one size share memory, but a matmul needs two."""
        size = 64 << (len(callee.captures) // 8).bit_length()
        if (key := (size, is_second)) not in self._records:
            self._records[key] = self.f.stack(size)
        self.frame.fill(self._records[key], callee)
        return self._records[key]

    def block(self, block: ir.Block) -> None:
        with ExitStack() as to_the_end:
            for node in block:
                if isinstance(node, ir.Allocate):
                    to_the_end.enter_context(self._allocated(node.buffer))
                else:
                    self.node(node)
                self.f.split_block()

    @contextmanager
    def _allocated(self, buffer: ir.Buffer) -> Iterator[None]:
        size = self.frame.scalar(byte_count(buffer))
        memory = (
            self.f.call_pointer("calloc", size.max(1), 1) if buffer.addressed else host.acquire(self.f, size.max(1))
        )
        self.frame.buffers[buffer] = memory
        with self.f.when(memory.as_int().eq(0)):
            self._resources.status.atomic("xchg", size.max(1))
        with self.f.when(memory.as_int().ne(0)):
            self.held.append(("free" if buffer.addressed else self.f.library(host.RELEASE), memory))
            yield
            self.f.call(*self.held.pop())

    def node(self, node: ir.Node) -> None:
        if isinstance(node, Group):
            self._group(node)
        elif isinstance(node, Pack):
            pack_ahead(self.frame, node, self._resources.threads)
        elif isinstance(node, ir.Print):
            printing.write(self.frame, node, self._resources.status)
        elif isinstance(node, ir.Check):
            self._check(node)
        elif isinstance(node, Exchange):
            self._exchanges.write(node)
        elif isinstance(node, ir.Copy):
            target, source = (self.frame.scalar(buffer.bytes) for buffer in (node.target, node.source))
            places = self.frame.pointer(node.target), self.frame.pointer(node.source)
            self.f.call("llvm.memmove.p0.p0.i64", *places, target.min(source), self.f.constant(0, BOOL))
        elif isinstance(node, ir.Loop) and node in self._schedule.nests:
            self._nest(self._schedule.nests[node])
            if any(isinstance(each, ir.Check) for each in ir.walk(node.body)):
                with self.f.when(host.shared_word(self.f, self._resources.status).ne(0)):
                    self.leave()
        else:
            super().node(node)

    def _check(self, check: ir.Check) -> None:
        assert isinstance(check.condition, Expr)
        with self.f.when(self.frame.scalar(check.condition).eq(0)):
            host.fail(self.f, check.number, [self.frame.scalar(x) for x in check.values], self._resources.status)
            self.leave()

    def _group(self, group: Group) -> None:
        f, frame, resources = self.f, self.frame, self._resources
        symbol, callee = groups.outline(f.module, group)
        call = f.symbol(symbol), self._record(callee)
        scratch = resources.scratch + frame.size(self._layout.private.size)
        workers = scratch, frame.size(self._layout.worker_bytes), resources.threads
        if head := group.head:
            calls = RoutineCalls(frame, functools.partial(self._record, is_second=True))
            calls.run(
                head, group.pack, self._schedule.program.in_order, (*call, int(group.columns_are_independent), *workers)
            )
            return
        rows = math.prod((frame.scalar(axis.extent) for axis in group.rows), start=f.i64(1))
        columns = frame.scalar(group.sweeps[0][0].column.extent)
        if group.work >= 2 * threads.GRAIN and group.rows_are_independent:
            costs = frame.scalar(estimates.row_cost(group)), int(group.columns_are_independent)
            f.call(f.library("threads.spread"), *call, rows, columns, *costs, *workers)
        else:
            f.call(symbol, call[1], 0, rows, 0, columns, scratch, scratch, 0)

    def _nest(self, nest: Nest) -> None:
        """Emits a nest. Workers take whole iterations if there are enough; else each group is spread over threads."""
        f, resources, inner = self.f, self._resources, nest.loops[-1].body
        verdict, work = f.stack(16), f.cell(0)
        f.store_all(verdict, [0, 0])
        if work_of([nest.loops[0]]) >= 2 * threads.GRAIN:
            with f.when(resources.threads > 1):
                work.set(self._estimate(nest.loops[0]))
            with f.when(work.get() >= 2 * threads.GRAIN):
                symbol, callee = outline_inspector(f.module, nest)
                f.call(symbol, self._record(callee), resources.status, work.get(), verdict)
        can_spread = any(
            (isinstance(node, Group) and node.work >= 8 * threads.GRAIN) or node in self._schedule.nests
            for node in ir.walk(inner)
        )
        symbol, callee = self._outline_nest(nest)
        plan = verdict, work.get(), int(can_spread)
        workers = resources.scratch, self.frame.size(self._layout.worker_bytes), resources.threads, resources.status
        f.call(f.library("threads.share"), f.symbol(symbol), self._record(callee), *plan, *workers)

    def _estimate(self, loop: ir.Loop) -> Value:
        estimate = estimates.Estimate(self._schedule, loop)
        work = self.frame.scalar(estimate.closed)
        if estimate.steps:
            symbol, callee = outline_estimator(self.f.module, estimate.steps)
            work += self.f.call_int(symbol, self._record(callee), self._resources.status)
        return work

    def _outline_nest(self, nest: Nest) -> Outlined:
        root = nest.loops[0]
        f = NativeFunction(self.f.module)
        record, scratch, workers, status, level, chunk, counter = f.record(threads.NestArguments)
        frame = Frame(f, variables_of([root]), record)
        own = (x for x, owner in self._layout.owners.items() if owner is root)
        frame.buffers = {x: scratch + frame.size(self._layout.private.offsets[x]) for x in own}
        body = NestBody(frame, [root], self._schedule, self._layout, Resources(scratch, workers, status))
        body.write(nest, threads.Tickets(f, level, chunk, counter))
        return Outlined(f.module.add(f), frame)


class NestBody(Body):
    """One worker's code for a nest: all of the outer levels, and the iterations that it draws of the shared one."""

    def write(self, nest: Nest, tickets: threads.Tickets) -> None:
        self._levels, self._tickets = nest.loops, tickets
        self._is_packed = {x: self.f.cell(0) for x in nest.loops[-1].body if isinstance(x, Pack) and x.once_in}
        self.loop(nest.loops[0], self.frame.scalar(nest.loops[0].trips))

    def _return(self) -> None:
        self.f.leave()

    def loop(self, loop: ir.Loop, trips: Value) -> None:
        for pack, is_packed in self._is_packed.items():
            if pack.once_in is loop:
                is_packed.set(0)
        super().loop(loop, trips)

    def node(self, node: ir.Node) -> None:
        if isinstance(node, Pack) and node.once_in:
            with self.f.when(self._is_packed[node].get().eq(0)):
                super().node(node)
                self._is_packed[node].set(1)
        else:
            super().node(node)

    def _iterations(self, loop: ir.Loop, trips: Value, may_go_on: Callable[[], Value]) -> AbstractContextManager[Value]:
        if loop not in self._levels:
            return super()._iterations(loop, trips, may_go_on)
        return self._tickets.loop(self._levels.index(loop) + 1, trips, may_go_on)
