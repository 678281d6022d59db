"""The backend's entry: writes a program's kernels as one module of Triton source, and launches them."""

from __future__ import annotations

import itertools
import linecache
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime.errors import InterpreterError

from pypto.backends import printing
from pypto.backends.interface import CheckFailedError
from pypto.backends.interpreter.scalars import evaluate
from pypto.backends.triton import cache
from pypto.backends.triton import device as support
from pypto.backends.triton.kernels import TritonKernel
from pypto.backends.triton.memory import DeviceAllocation
from pypto.backends.triton.plan import GridLaunch, HostPrint, Plan, target_for
from pypto.error import PyptoRtError
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.expr import Expr, Var
from pypto.ir.signature import Signature
from pypto.ir.sizes import TOO_MANY, byte_count
from pypto.passes.pipeline import optimise
from pypto.schedule.pipeline import schedule

HEADER = """import triton
import triton.language as tl

from pypto.backends.triton.device import check, libdevice, sort
"""

MAX_GRID = 1 << 20
PROGRAMS_PER_PROCESSOR = 4  # of those that have scratch of their own...
MAX_OWN_SCRATCH = 1 << 30  # ...as far as this many bytes go
INTERPRETED_PROGRAMS = 3

_numbers = itertools.count()
# Triton unloads a function that is dropped, and a CUDA graph that may yet replay it holds no reference.
_captured: dict[int, dict[str, Any]] = {}


Clock = Callable[[], int]  # gives the nanoseconds that a launch took, once the device has finished it


def _source(plan: Plan) -> str:
    return "\n\n".join([HEADER, *plan.helpers.values(), *(kernel.source for kernel in plan.kernels)])


def plan_for(program: ir.Program, pattern: AliasPattern, gpu: support.Gpu = support.DEFAULT_GPU) -> Plan:
    return Plan(schedule(optimise(program, pattern), target_for(gpu)), gpu)


def source_of(program: ir.Program, pattern: AliasPattern) -> str:
    return _source(plan_for(program, pattern))


def load(plan: Plan) -> dict[str, Any]:
    """Executes the plan's source. Triton reads it back with `inspect`, so it is in `linecache` while `plan` lives."""
    source, name = _source(plan), f"<pypto {next(_numbers)}>"
    weakref.finalize(plan, linecache.cache.pop, name, None)
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "pypto_generated"}
    exec(compile(source, name, "exec", dont_inherit=True), namespace)
    return namespace


def compile_program(program: ir.Program, pattern: AliasPattern, device: torch.device) -> TritonExecutable:
    if (device.type != "cuda") != support.INTERPRETED:
        raise PyptoRtError(
            RuntimeError(
                "the Triton backend runs CUDA tensors with TRITON_INTERPRET unset, and host tensors with "
                f"TRITON_INTERPRET=1, set before Triton is imported. These tensors are on `{device}`"
            )
        )
    return TritonExecutable(program, pattern, torch.device("cpu") if support.INTERPRETED else device)


class TritonExecutable:
    def __init__(self, program: ir.Program, pattern: AliasPattern, device: torch.device) -> None:
        self.device, self._program, self._slots = device, program, Signature(program).slots
        if not support.INTERPRETED:
            cache.make_private()
        with self._on_device():
            self.plan = plan_for(program, pattern, support.current_gpu())
        self.functions = load(self.plan)
        processors = 1 if support.INTERPRETED else torch.cuda.get_device_properties(device).multi_processor_count
        self.most_with_scratch = processors * PROGRAMS_PER_PROCESSOR

    def _on_device(self) -> Any:
        return np.errstate(all="ignore") if support.INTERPRETED else torch.cuda.device(self.device)

    def __call__(self, *arguments: int, clocks: list[tuple[TritonKernel, Clock]] | None = None) -> int:
        """Runs the program. With `clocks`, each launch is timed and appends its clock."""
        with self._on_device():
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
                _captured[id(self.functions)] = self.functions
            try:
                Invocation(self, dict(zip(self._slots, arguments, strict=True)), clocks).run(self.plan.steps)
            except NoRoom as failure:
                return int(failure.args[0])
            except InterpreterError as error:
                if isinstance(error.__cause__, CheckFailedError):
                    raise error.__cause__.for_user(self._program) from None
                raise
        return 0


class NoRoom(Exception):
    """An allocation has failed. The argument is its bytes."""


class Invocation:
    """One run of a plan. Its memory is torch's, whose allocator keeps it until the stream's launches finish."""

    def __init__(
        self, executable: TritonExecutable, values: dict[Any, int], clocks: list[tuple[TritonKernel, Clock]] | None
    ) -> None:
        self._executable, self._layout, self._values, self._clocks = executable, executable.plan.layout, values, clocks
        self._memories: dict[DeviceAllocation | ir.Buffer, torch.Tensor] = {}
        values |= {var: self._number(lines) for lines, var in self._layout.lines.items()}
        room = MAX_OWN_SCRATCH // max(self._number(self._layout.size(DeviceAllocation.OWN, 1)), 1)
        self._most_with_scratch = max(min(executable.most_with_scratch, room), 1)

    def _allocate(self, key: DeviceAllocation | ir.Buffer, size: int) -> torch.Tensor:
        try:
            memory = torch.empty(min(size, TOO_MANY), dtype=torch.uint8, device=self._executable.device)
        except RuntimeError as error:
            raise NoRoom(size) from error
        self._memories[key], self._values[key] = memory, memory.data_ptr()
        return memory

    def _provide(self, allocation: DeviceAllocation, programs: int = 1) -> torch.Tensor:
        size = self._number(self._layout.size(allocation, programs))
        if allocation not in self._memories or len(self._memories[allocation]) < size:
            memory = self._allocate(allocation, size)
            if allocation is DeviceAllocation.SHARED and self._layout.has_registers:
                memory[: self._layout.table_bytes].zero_()
        return self._memories[allocation]

    def _fetch(self, key: Var | ir.Register) -> int:
        """Returns a scalar that a launch computed. This waits for the device."""
        table = self._provide(DeviceAllocation.SHARED)[: self._layout.table_bytes].view(torch.int64)
        return int(table[self._layout.slots[key]])

    def _number(self, expr: Expr) -> int:
        known = {var: self._fetch(var) if var in self._layout.slots else self._values[var] for var in expr.vars}
        return int(evaluate(expr, known))

    def run(self, steps: ir.Block) -> None:
        for step in steps:
            if isinstance(step, GridLaunch):
                self._launch(step.kernel)
            elif isinstance(step, HostPrint):
                self._print(step)
            elif isinstance(step, ir.If):
                self.run(step.then if self._number(step.condition) else step.otherwise)
            elif isinstance(step, ir.Loop):
                for count in range(self._number(step.trips)):
                    self._values[step.var] = count
                    self.run(step.body)
                    if step.until and self._fetch(step.until):
                        break
            else:
                assert isinstance(step, ir.Allocate)
                self._allocate(step.buffer, self._number(byte_count(step.buffer))).zero_()
        for step in (step for step in steps if isinstance(step, ir.Allocate)):
            del self._memories[step.buffer]

    def _print(self, step: HostPrint) -> None:
        node, elements = step.node, None
        if node.ref and step.copy:
            memory, ref = self._memories[step.copy].cpu().numpy(), node.ref
            shape, valid = ([self._number(extent) for extent in each] for each in (ref.shape, node.valid))
            elements = printing.numbers(
                printing.corner(memory, ref.dtype, ref.buffer.is_packed, shape, valid), ref.dtype
            )
        text = (part if isinstance(part, str) else self._number(part) for part in node.text)
        print(printing.formatted(text, elements), end="", file=sys.stdout)

    def _launch(self, kernel: TritonKernel) -> None:
        most = self._most_with_scratch if DeviceAllocation.OWN in kernel.parameters else MAX_GRID
        programs = max(min(self._number(kernel.programs), INTERPRETED_PROGRAMS if support.INTERPRETED else most), 1)
        for allocation in (key for key in kernel.parameters if isinstance(key, DeviceAllocation)):
            self._provide(allocation, programs)
        arguments, launch = [self._values[key] for key in kernel.parameters], self._executable.functions[kernel.name]

        def start() -> None:
            launch[programs,](*arguments, num_warps=kernel.warps, num_stages=kernel.stages, **support.OPTIONS)

        if self._clocks is None:
            start()
        else:
            self._clocks.append((kernel, _timed(start)))


def _timed(start: Callable[[], None]) -> Clock:
    if support.INTERPRETED:
        began = time.perf_counter_ns()
        start()
        return (time.perf_counter_ns() - began).__int__
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    before.record()
    start()
    after.record()

    def clock() -> int:
        after.synchronize()
        return int(before.elapsed_time(after) * 1e6)

    return clock
