"""The backend's entry: writes a program's kernels as one module of Triton source, and launches them."""

from __future__ import annotations

import itertools
import linecache
import math
import weakref
from typing import Any

import numpy as np
import torch

from pypto.backends.interface import Executable
from pypto.backends.interpreter.scalars import evaluate
from pypto.backends.triton import device as support
from pypto.backends.triton.kernels import TritonKernel
from pypto.backends.triton.plan import GridLaunch, Plan
from pypto.backends.triton.scheduling import TARGET
from pypto.error import PyptoRtError
from pypto.ir import nodes as ir
from pypto.ir.aliasing import AliasPattern
from pypto.ir.expr import Expr, Var
from pypto.ir.signature import Signature
from pypto.passes.pipeline import optimise, schedule

HEADER = """import triton
import triton.language as tl

from pypto.backends.triton.device import libdevice


@triton.jit
def multiply(a, b):
    return a * b
"""

MAX_GRID = 1 << 20
PROGRAMS_PER_PROCESSOR = 4  # of those that have scratch of their own...
MAX_OWN_SCRATCH = 1 << 30  # ...as far as this many bytes go
INTERPRETED_PROGRAMS = 3

_numbers = itertools.count()
# Triton unloads a function that is dropped, and a CUDA graph that may yet replay it holds no reference.
_captured: dict[int, dict[str, Any]] = {}


def _source(plan: Plan) -> str:
    return "\n\n".join([HEADER, *(kernel.source for kernel in plan.kernels)])


def plan_for(program: ir.Program, pattern: AliasPattern) -> Plan:
    return Plan(schedule(optimise(program, pattern), TARGET))


def source_of(program: ir.Program, pattern: AliasPattern) -> str:
    return _source(plan_for(program, pattern))


def load(plan: Plan) -> dict[str, Any]:
    """Triton reads a function's source back, so the text is given a name that `inspect` can find while `plan` lives."""
    source, name = _source(plan), f"<pypto {next(_numbers)}>"
    weakref.finalize(plan, linecache.cache.pop, name, None)
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "pypto_generated"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def compile_program(program: ir.Program, pattern: AliasPattern, device: torch.device) -> Executable:
    if (device.type != "cuda") != support.INTERPRETED:
        raise PyptoRtError(
            RuntimeError(
                "the Triton backend runs CUDA tensors with TRITON_INTERPRET unset, and host tensors with "
                f"TRITON_INTERPRET=1, set before Triton is imported. These tensors are on `{device}`"
            )
        )
    plan = plan_for(program, pattern)
    functions, layout, slots = load(plan), plan.layout, Signature(program).slots
    device = torch.device("cpu") if support.INTERPRETED else device
    workers = _workers(device, layout.worker_bytes) if any(x.uses_own_scratch for x in plan.kernels) else 1

    def run(*arguments: int) -> int:
        values: dict[Any, int] = dict(zip(slots, arguments, strict=True))
        with np.errstate(all="ignore") if support.INTERPRETED else torch.cuda.device(device):
            if not support.INTERPRETED and torch.cuda.is_current_stream_capturing():
                _captured[id(functions)] = functions
            try:
                Invocation(plan, functions, device, workers, values).run(plan.steps)
            except NoRoom as failure:
                return int(failure.args[0])
        return 0

    return run


def _workers(device: torch.device, worker_bytes: int) -> int:
    if support.INTERPRETED:
        return INTERPRETED_PROGRAMS
    wanted = torch.cuda.get_device_properties(device).multi_processor_count * PROGRAMS_PER_PROCESSOR
    return max(min(wanted, MAX_OWN_SCRATCH // max(worker_bytes, 1)), 1)


class NoRoom(Exception):
    """Its argument is the bytes that could not be allocated."""


class Invocation:
    """Memory comes from torch's allocator, which keeps it for the stream until the launches have finished."""

    def __init__(
        self, plan: Plan, functions: dict[str, Any], device: torch.device, workers: int, values: dict[Any, int]
    ) -> None:
        self._layout, self._functions, self._device, self._workers = plan.layout, functions, device, workers
        self._values = values
        self._scratch = self._allocate(plan.layout.shared_bytes + workers * plan.layout.worker_bytes)
        self._table = self._scratch[: plan.layout.table_bytes].view(torch.int64)
        if plan.layout.has_registers:
            self._table.zero_()
        values[None] = self._scratch.data_ptr()

    def _allocate(self, size: int) -> torch.Tensor:
        try:
            return torch.empty(min(size, 1 << 62), dtype=torch.uint8, device=self._device)
        except RuntimeError as error:
            raise NoRoom(size) from error

    def _number(self, expr: Expr) -> int:
        """A scalar that a launch computed is fetched, which waits for the device."""
        slots = self._layout.slots
        known: dict[Var, int] = {x: int(self._table[slots[x]]) if x in slots else self._values[x] for x in expr.vars}
        return int(evaluate(expr, known))

    def run(self, steps: ir.Block) -> None:
        locals_ = []
        for step in steps:
            if isinstance(step, GridLaunch):
                self._launch(step.kernel)
            elif isinstance(step, ir.If):
                self.run(step.then if self._number(step.condition) else step.otherwise)
            elif isinstance(step, ir.Loop):
                for count in range(self._number(step.trips)):
                    self._values[step.var] = count
                    self.run(step.body)
                    if step.until and self._table[self._layout.slots[step.until]]:
                        break
            else:
                assert isinstance(step, ir.Allocate)
                size = math.prod(map(self._number, step.buffer.shape)) * step.buffer.dtype.bytes
                locals_.append(self._allocate(size).zero_())
                self._values[step.buffer] = locals_[-1].data_ptr()

    def _launch(self, kernel: TritonKernel) -> None:
        most = self._workers if kernel.uses_own_scratch else INTERPRETED_PROGRAMS if support.INTERPRETED else MAX_GRID
        arguments = (self._values[key] for key in kernel.parameters)
        grid = (min(kernel.most_programs, most),)
        self._functions[kernel.name][grid](*arguments, num_warps=kernel.warps, **support.OPTIONS)
