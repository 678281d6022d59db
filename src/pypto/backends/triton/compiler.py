"""The backend's entry: writes a program's kernels as one module of Triton source, and launches them."""

from __future__ import annotations

import functools
import itertools
import linecache
import sys
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime.errors import InterpreterError, OutOfResources

from pypto.backends import printing
from pypto.backends.interface import CheckFailedError, lack_of_memory
from pypto.backends.interpreter.scalars import evaluate
from pypto.backends.triton import cache
from pypto.backends.triton import device as support
from pypto.backends.triton.kernels import TritonKernel, strides_of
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

from pypto.backends.triton.device import add_fp32, check, libdevice, sort
"""

MAX_GRID = 1 << 20
PROGRAMS_PER_PROCESSOR = 4  # of those that have scratch of their own...
MAX_OWN_SCRATCH = 1 << 30  # ...as far as this many bytes go
INTERPRETED_PROGRAMS = 3
MAX_SHRINKAGE = 16

_numbers = itertools.count()
# Triton unloads a function that is dropped, and a CUDA graph that may yet replay it holds no reference.
_captured: dict[int, Loaded] = {}


Clock = Callable[[], int]  # gives the nanoseconds that a launch took, once the device has finished it


def _source(plan: Plan) -> str:
    return "\n\n".join([HEADER, *plan.helpers.values(), *(kernel.source for kernel in plan.kernels)])


def plan_for(program: ir.Program, pattern: AliasPattern, gpu: support.Gpu = support.DEFAULT_GPU) -> Plan:
    return Plan(schedule(optimise(program, pattern), target_for(gpu)), gpu)


def source_of(program: ir.Program, pattern: AliasPattern) -> str:
    return _source(plan_for(program, pattern))


def _executed(plan: Plan) -> dict[str, Any]:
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
    return TritonExecutable(program, pattern, device)


class Loaded(NamedTuple):
    """A plan, with the function of each of its kernels on the device."""

    plan: Plan
    functions: dict[TritonKernel, Any]


class TritonExecutable:
    def __init__(self, program: ir.Program, pattern: AliasPattern, device: torch.device) -> None:
        self.device, self.program, self._pattern, self._slots = device, program, pattern, Signature(program).slots
        if not support.INTERPRETED:
            cache.make_private()
        with self._on_device():
            self._gpu, self.processors = support.current_gpu(), support.count_processors()
        self.plan = plan_for(program, pattern, self._gpu)
        self._specialised: set[ir.Buffer | Var] = {*program.parameters, *strides_of(program)}
        accesses = (x for x in ir.walk(program.body) if isinstance(x, ir.Load | ir.Store | ir.ReadScalar))
        self._wide_refs = list(dict.fromkeys(x.ref for x in accesses if x.ref.dtype.bytes > 1))
        self._loaded: dict[frozenset[object], Loaded] = {}

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else np.errstate(all="ignore")

    def load(self, *arguments: int) -> Loaded:
        """Returns all the kernels that a call may launch, so that none fails to load after another has run.

        They are compiled for the arguments that are multiples of 16. Only Triton knows how much shared memory that
        takes, so a plan that does not fit is made again with smaller blocks.
        """
        values = dict(zip(self._slots, arguments, strict=True))
        unaligned = frozenset(slot for slot in self._specialised if values[slot] % 16)
        for ref in (x for x in self._wide_refs if x.buffer in unaligned and values[x.buffer] % x.dtype.bytes):
            message = f"the argument for `{ref.buffer.name}` is read as {ref.dtype.label}, and a GPU needs its address"
            raise PyptoRtError(ValueError(f"{message} to be a multiple of {ref.dtype.bytes}. Pass its clone"))
        while unaligned not in self._loaded:
            plan, namespace = self.plan, _executed(self.plan)
            try:
                with self._on_device():
                    functions = {x: _compiled(namespace[x.name], x, unaligned) for x in plan.kernels}
                self._loaded[unaligned] = Loaded(plan, functions)
            except OutOfResources as error:
                if self._gpu.shrinkage >= MAX_SHRINKAGE:
                    message = f"kernel `{self.program.name}` does not fit this GPU, even in the smallest blocks"
                    raise PyptoRtError(RuntimeError(message)) from error
                self._gpu = self._gpu._replace(shrinkage=2 * self._gpu.shrinkage)
                self.plan = plan_for(self.program, self._pattern, self._gpu)
        return self._loaded[unaligned]

    def __call__(self, *arguments: int, clocks: list[tuple[TritonKernel, Clock]] | None = None) -> int:
        """Runs the program. With `clocks`, each launch is timed and appends its clock."""
        loaded = self.load(*arguments)
        with self._on_device():
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
                _captured[id(loaded)] = loaded
            try:
                Invocation(self, loaded, dict(zip(self._slots, arguments, strict=True)), clocks).run(loaded.plan.steps)
            except NoRoom as failure:
                raise lack_of_memory(self.program, failure.args[0]) from failure.__cause__
            except InterpreterError as error:
                if isinstance(error.__cause__, CheckFailedError):
                    raise error.__cause__.for_user(self.program) from None
                raise
        return 0


def _compiled(function: Any, kernel: TritonKernel, unaligned: Collection[object]) -> Any:
    """Compiles and loads a kernel, with as many of its stages as shared memory has room for."""
    if support.INTERPRETED:
        return function
    samples, stages = [3 if key in unaligned else 16 for key in kernel.parameters], kernel.stages
    while True:
        binary = function.warmup(*samples, grid=(1,), num_warps=kernel.warps, num_stages=stages, **support.OPTIONS)
        try:
            binary[1, 1, 1]  # asking for a launcher loads it
            return binary
        except OutOfResources:
            if not (stages := stages - 1):
                raise


class NoRoom(Exception):
    """An allocation has failed. The argument is its bytes."""


class Invocation:
    """One run of a plan. Its memory is torch's, whose allocator keeps it until the stream's launches finish."""

    def __init__(
        self,
        executable: TritonExecutable,
        loaded: Loaded,
        values: dict[Any, int],
        clocks: list[tuple[TritonKernel, Clock]] | None,
    ) -> None:
        self._executable, self._functions, self._layout = executable, loaded.functions, loaded.plan.layout
        self._values, self._clocks = values, clocks
        self._memories: dict[DeviceAllocation | ir.Buffer, torch.Tensor] = {}
        values |= {var: self._number(lines) for lines, var in self._layout.lines.items()}
        room = MAX_OWN_SCRATCH // max(self._number(self._layout.size(DeviceAllocation.OWN, 1)), 1)
        self._most_with_scratch = max(min(executable.processors * PROGRAMS_PER_PROCESSOR, room), 1)

    def _allocate(self, key: DeviceAllocation | ir.Buffer, size: int) -> torch.Tensor:
        device = self._executable.device
        try:
            memory = torch.empty(min(size, TOO_MANY), dtype=torch.uint8, device=device)
        except RuntimeError as error:
            if device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError):
                raise  # CUDA reports here what earlier launches have met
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
        start = functools.partial(self._start, kernel, programs, [self._values[key] for key in kernel.parameters])
        if self._clocks is None:
            start()
        else:
            self._clocks.append((kernel, _timed(start, self._executable.device)))

    def _start(self, kernel: TritonKernel, programs: int, arguments: list[int]) -> None:
        self._functions[kernel][programs, 1, 1](*arguments)


def _timed(start: Callable[[], None], device: torch.device) -> Clock:
    if device.type != "cuda":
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
